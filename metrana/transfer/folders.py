"""Importing the logs under a path, a folder at a time, so that a file that cannot be read costs only itself."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from metrana.model.errors import MetranaError
from metrana.transfer.finding import ARCHIVE
from metrana.transfer.job import Job, origin_of
from metrana.transfer.named_runs import choose_prefixes
from metrana.transfer.naming import folder_jobs, runs_of
from metrana.transfer.problems import REPLACE, Place, UnreadableFileError, warn
from metrana.transfer.readers import completions, phantom, stable_baselines, tabular, tensorboard, tune
from metrana.transfer.whole_runs.archive import archived_runs


def _read_archive(files: Sequence[Path], job: Job) -> None:
    runs = archived_runs(files[0].parent, job.given_name)
    bytes_per_point = sum(path.stat().st_size for path in files) / max(sum(run.size for run in runs), 1)
    job.destination.restore(runs, lambda points: job.advance(int(points * bytes_per_point)))


# In the order in which they run: a rewind must not move another format's points, and evaluations go by the monitors.
_READERS: dict[str, Callable[[Sequence[Path], Job], None]] = {
    ARCHIVE: _read_archive,
    "tune": tune.read,
    "tensorboard": tensorboard.read,
    "monitor": stable_baselines.read_monitors,
    "evaluations": stable_baselines.read_evaluations,
    "phantom": phantom.read,
    "verl": completions.read_verl,
    "trl": completions.read_trl,
    "table": tabular.read,
}


def import_logs(logs: dict[Path, str], root: Path, base: Job) -> None:
    """`logs` are the files under `root`, each with its format. If none can be read, the first one's error is raised."""
    jobs = [_without(job, _imported_under_older_parsing(job)) for job in folder_jobs(logs, root, base)]
    choose_prefixes(jobs, alone=root in logs)
    if root in logs:
        return _read(jobs[0], alone=True)
    errors = [error for job in jobs for error in _read_what_is_readable(job)]
    is_fatal = bool(errors) and not base.destination.outcome()
    for error in errors[is_fatal:]:
        warn(f"left out: {error}")
    if is_fatal:
        raise errors[0]


def _read(job: Job, *, alone: bool = False) -> None:
    for kind, files, run_job in runs_of(job, list(_READERS), alone=alone):
        _READERS[kind](files, run_job)
    job.destination.finish_targets()


def _read_what_is_readable(job: Job) -> list[UnreadableFileError]:
    errors: dict[Path, UnreadableFileError] = {}
    while (rest := _without(job, errors)).files:
        try:
            with job.destination.savepoint():
                _read(rest.unwatched if errors else rest)
            break
        except UnreadableFileError as error:
            if list(job.files) == [ARCHIVE] and not job.destination.replaces:  # whose files are one whole
                return [error]
            if error.path not in rest.paths:
                raise
            # Trying each file alone finds the other bad ones, without reading the whole folder again for each.
            errors |= {error.path: error} | ({} if errors else _errors_of_single_files(_without(job, [error.path])))
    for path, cause in errors.items():
        # The run that this file gave its points to would be deleted, and they would not come back.
        if job.destination.replaces and job.source(path) in job.destination.ledger:
            raise cause
    return list(errors.values())


def _errors_of_single_files(job: Job) -> dict[Path, UnreadableFileError]:
    errors = {}
    for path in job.paths:
        with warnings.catch_warnings(record=True), suppress(MetranaError), job.destination.savepoint(keep=False):
            try:
                _read(_without(job.unwatched, set(job.paths) - {path}))
            except UnreadableFileError as error:
                errors.update({path: error} if error.path == path else {})
    return errors


def _without(job: Job, paths: Collection[Path]) -> Job:
    files = {kind: [path for path in of_kind if path not in paths] for kind, of_kind in job.files.items()}
    return replace(job, files={kind: of_kind for kind, of_kind in files.items() if of_kind})


def _imported_under_older_parsing(job: Job) -> set[Path]:
    """Read as they are read today, these files could give other runs or other points, beside the stored ones."""
    runs: dict[Path, str] = {}
    for path in job.paths:
        for row in (row for row in job.destination.earlier.get(path.name, ()) if row.has_older_parsing):
            is_its_partition = path in job.partitions and row.run.endswith(path.parent.name)
            is_from_here = row.origin == origin_of(path.parent) or is_its_partition
            if row.run == job.run_name or (is_from_here and row.run.startswith(job.given_name or "")):
                runs[path] = row.run
    for run in dict.fromkeys(runs.values()):
        job.destination.report_unchanged(run)
        paths = [path for path in runs if runs[path] == run]
        how = f"To import the files afresh, delete that run, or use {REPLACE}"
        cause = f"an older version, which read files differently, imported it into the run {run!r}. {how}"
        Place(paths[0]).warn(f"left out{f', with {len(paths) - 1} more' * (len(paths) > 1)}: {cause}")
    return set(runs)
