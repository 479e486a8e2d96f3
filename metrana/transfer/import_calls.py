"""The calls that import."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace as changed
from pathlib import Path

import pandas as pd

from metrana.model.errors import MetranaValidationError
from metrana.store.location import StoreLike, StoreLocation
from metrana.transfer.destination import Destination, Transferred, open_for_import
from metrana.transfer.files.cells import frame_blocks
from metrana.transfer.import_job import Job
from metrana.transfer.problems import ANOTHER_NAME, Place, progress_bar
from metrana.transfer.readers import evaluations, monitor, phantom, tabular, tensorboard, tune, verl
from metrana.transfer.readers.finding import ARCHIVE, Folder, discover
from metrana.transfer.readers.naming import named_folders, runs_of_monitors, runs_of_tables
from metrana.transfer.readers.table_layout import ROLES, Options, find_layout
from metrana.transfer.readers.table_points import table_chunks
from metrana.transfer.whole_runs.archive import read_archive
from metrana.write.calls.validation import check_name

# In the order in which they run: a rewind must not move another format's points, and evaluations go by the monitors.
_READERS: dict[str, Callable[[Sequence[Path], Job], None]] = {
    "tune": tune.read,
    "tensorboard": tensorboard.read,
    "monitor": monitor.read,
    "evaluations": evaluations.read,
    "phantom": phantom.read,
    "verl": verl.read,
}
IMPORT_FORMATS = ("tune", "monitor", "tensorboard", "phantom", "table", "evaluations", "verl")


def import_path(
    path: str | os.PathLike[str],
    *,
    store: StoreLike = None,
    run_name: str | None = None,
    project_name: str = "default",
    workspace_name: str = "default",
    experiment_name: str | None = None,
    format: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    labels: Sequence[str] = (),
    metrics: Sequence[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    replace: bool = False,
    progress: bool | None = None,
) -> list[Transferred]:
    """Import a log file, or every log under a folder, in one transaction. Each log becomes a run.

    Importing again adds only what is new. On an error the store is left as it was.

    Args:
        path: A file, a folder, or a Parquet export.
        store, project_name, workspace_name, experiment_name: Where the runs go, as for `metrana.init`.
        run_name: By default the folder's name. Where there are several runs, it is put before each one's name.
        format: One of `IMPORT_FORMATS`. By default each file's is detected.
        columns: For tables, a role such as `"episode"` to the column that has it, or to None if none has.
        labels: For tables, columns that become labels.
        metrics: For wide tables, the columns to import. By default, all that hold numbers and have no role.
        separator, decimal, encoding: For text files in which they cannot be detected.
        replace: Delete a run of the same name first.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        Each run, with the number of points that it gained.

    Examples:
        >>> pd.DataFrame({"step": [0, 1], "loss": [0.9, 0.7]}).to_csv("ppo.csv", index=False)
        >>> metrana.transfer.import_path("ppo.csv")
        [Transferred(run='ppo', points=2)]
    """
    if format is not None and format not in IMPORT_FORMATS:
        raise MetranaValidationError(f"format must be one of {', '.join(IMPORT_FORMATS)}, not {format!r}")
    options = _options(columns, labels, metrics, experiment_name, separator, decimal, encoding)
    root, location = Path(path).expanduser(), StoreLocation.of(store)
    try:
        folders = discover(root, format, options)
        with (
            open_for_import(location, workspace_name, project_name, replace) as destination,
            progress_bar(progress, "Importing", sum(folder.size for folder in folders), "B") as bar,
        ):
            named = named_folders(folders, root, options, destination)
            for folder, name in named:
                if ARCHIVE in folder.files:
                    _restore(folder, run_name, destination, bar.update)
                    continue
                chosen = run_name is not None and len(named) == 1
                name = name if run_name is None else run_name if chosen else f"{run_name}/{name}"
                experiment = experiment_name or folder.experiment
                job = Job(destination, options, bar.update, name, chosen, experiment, folder.origin, folder.files)
                _read(changed(job, partitions=folder.partitions), name, run_name is None, alone=not root.is_dir())
    except (OSError, UnicodeError) as error:
        raise MetranaValidationError(f"cannot import {root}: {error}") from error
    return destination.outcome()


def import_frame(
    frame: pd.DataFrame,
    run_name: str | None = None,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
    experiment_name: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    labels: Sequence[str] = (),
    metrics: Sequence[str] = (),
    replace: bool = False,
    progress: bool | None = None,
) -> list[Transferred]:
    """Import a DataFrame of points, long or wide, as `import_path` would a table. Named index levels count as columns.

    Args:
        frame: The points, with a column such as `step` or `episode` that says where each stands.
        run_name: Needed unless the frame has a column `run`.
        store, project_name, workspace_name, experiment_name, columns, labels, metrics, replace, progress:
            As for `import_path`.

    Returns:
        Each run, with the number of points that it gained.

    Examples:
        >>> metrana.transfer.import_frame(pd.DataFrame({"episode": [0, 1], "episode_reward": [9.0, 21.0]}), "ppo")
        [Transferred(run='ppo', points=2)]
    """
    if not isinstance(frame, pd.DataFrame):
        raise MetranaValidationError(f"frame must be a pandas DataFrame, not {type(frame).__name__}")
    options = _options(columns, labels, metrics, experiment_name)
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    place = Place("the frame", "row")
    layout = find_layout([str(name) for name in frame.columns], options, place)
    with (
        open_for_import(StoreLocation.of(store), workspace_name, project_name, replace) as destination,
        progress_bar(progress, "Importing", len(frame), " rows") as bar,
    ):
        job = Job(destination, options, bar.update, run_name, run_name is not None, experiment_name)
        with job.feed(None, place) as feed:
            for chunk in table_chunks(frame_blocks(frame, place, bar.update), layout, job.codebook):
                feed.add(chunk)
    return destination.outcome()


def _options(
    columns: Mapping[str, str | None] | None,
    labels: Sequence[str],
    metrics: Sequence[str],
    experiment: str | None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Options:
    if experiment is not None:
        check_name("experiment_name", experiment)
    separator = "\t" if separator in (r"\t", "tab") else separator
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise MetranaValidationError(f"separator must be one character, or 'tab', not {separator!r}")
    if decimal not in (None, ".", ","):
        raise MetranaValidationError(f"decimal must be '.' or ',', not {decimal!r}")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise MetranaValidationError(f"encoding: {encoding!r} is not a known text encoding") from None
    encoding = None if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding  # the default covers it
    role_of = {name: role for role, names in ROLES.items() for name in (role, *names)}
    if unknown := [role for role in columns or {} if role not in role_of]:
        raise MetranaValidationError(f"columns: {unknown[0]!r} is not a role. The roles are {', '.join(ROLES)}.")
    roles = {role_of[role]: column for role, column in (columns or {}).items()}
    labels, metrics = ([names] if isinstance(names, str) else list(names) for names in (labels, metrics))
    return Options(roles, labels, metrics, separator, decimal, encoding)


def _read(job: Job, name: str, by_default: bool, *, alone: bool) -> None:
    """Import one folder. Under a name `by_default`, a file goes to the run that it went to before."""

    def into(name: str, files: Iterable[Path]) -> str:
        return job.destination.run_with(job.origin, list(map(job.source, files)), name) if by_default else name

    def by_run(runs: Iterable[tuple[Path, str]]) -> Iterable[tuple[str, list[Path]]]:
        groups: dict[str, list[Path]] = {}
        for path, run in runs:
            groups.setdefault(into(run, [path]), []).append(path)
        return groups.items()

    apart = runs_of_monitors(job, name)
    job.files = {kind: rest for kind, paths in job.files.items() if (rest := [p for p in paths if p not in apart])}
    job.run_name = into(
        name, [path for kind in _READERS for path in job.files.get(kind, ())] or job.files.get("table", ())
    )
    for kind, read in _READERS.items():
        if kind in job.files:
            read(job.files[kind], job)
    for run, paths in by_run(apart.items()):
        monitor.read(paths, changed(job, run_name=run, files={"monitor": paths}))
    for run, paths in by_run(runs_of_tables(job, name, alone)):
        tabular.read(paths, changed(job, run_name=run, rewind_to=None))
    job.destination.finish_targets()


def _restore(folder: Folder, run_name: str | None, destination: Destination, advance: Callable[[int], object]) -> None:
    runs = read_archive(folder.path)
    if run_name is not None and runs:
        if sum(run.sibling_of is None for run in runs) > 1:
            raise Place(str(folder.path)).error(f"it holds several runs, so do without {ANOTHER_NAME}")
        old = runs[0].name
        names = {
            run.name: run_name + (run.name.removeprefix(old) if run.name.startswith(old) else f".{run.name}")
            for run in runs
        }
        for run in runs:
            run.name, run.sibling_of = names[run.name], names.get(run.sibling_of or "")
    for run in runs:
        run.verify()
    bytes_per_point = folder.size / max(sum(run.size for run in runs), 1)
    destination.restore(runs, lambda points: advance(int(points * bytes_per_point)))
