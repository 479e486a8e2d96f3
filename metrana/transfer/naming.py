"""Which files make one run, and what it is called."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pandas as pd

from metrana.model.series import SeriesIdentity
from metrana.transfer.chunks import ABSENT, Chunk, Codebook, RunSeries
from metrana.transfer.configs import Config, yaml_config
from metrana.transfer.finding import TRAINERS_TABLES, configs_of, home_of, partition_of
from metrana.transfer.job import Job, origin_of
from metrana.transfer.readers.stable_baselines import MONITOR_SUFFIX
from metrana.transfer.readers.tabular import DOWNLOAD_NAME, SPINNING_UP, open_table
from metrana.transfer.table_points import table_chunks

# By series and environment: the first and the last position that a table has.
Spans = dict[tuple[RunSeries, str | None], tuple[float, float]]

_NAMED_BY_FOLDER = ("progress.csv", *TRAINERS_TABLES)
_SHARD = re.compile(r"(?:part|chunk|shard)[-_.]?\d|[0-9a-f]{32}-\d")
_REPETITION = re.compile(r"(?i)seed|(?<![a-z])(?:run|trial|rep|s)[-_ ]?\d")


def folder_jobs(logs: dict[Path, str], root: Path, base: Job) -> list[Job]:
    """A job for each folder. A data set's partitions are one folder, and so are a trainer's checkpoints."""
    jobs: dict[Path, Job] = {}
    for path, kind in logs.items():
        rest, cells = partition_of(path, root, base.options) if kind == "table" else (path, {})
        if (home := home_of(rest, kind)) not in jobs:
            jobs[home] = replace(base, home=home, origin=origin_of(home), codebook=Codebook())
            jobs[home].files, jobs[home].partitions, jobs[home].prefixes = {}, {}, {}
        jobs[home].files.setdefault(kind, []).append(path)
        jobs[home].partitions.update({path: cells} if cells else {})
    for (home, job), name in zip(jobs.items(), _distinct_names(list(jobs)), strict=True):
        if logs.get(root) in ("table", "phantom"):  # a file that is imported alone
            download = DOWNLOAD_NAME.fullmatch(root.name)
            if job.destination.has_had(root.stem, root.name) or not (download or root.name.lower() in TRAINERS_TABLES):
                name = root.stem
            elif download and download[1] != ".":
                name = download[1]
        job.config = yaml_config(configs_of(home, root, logs), job.options.encoding)
        job.name_is_chosen = job.given_name is not None and len(jobs) == 1
        job.run_name = name if job.given_name is None else job.given_name + f"/{name}" * (len(jobs) > 1)
        # Tune and Spinning Up keep an experiment's runs in one folder.
        is_trial = "tune" in job.files and any(home.parent.glob("experiment_state*.json"))
        if job.experiment is None and (is_trial or (re.search(r"_s\d+$", home.name) and (home / SPINNING_UP).exists())):
            job.experiment = home.parent.name or None
    return list(jobs.values())


def runs_of(job: Job, formats: Sequence[str], *, alone: bool) -> Iterator[tuple[str, list[Path], Job]]:
    """A folder's files by format and run, each with its job. Read each before taking the next."""

    def into(name: str, files: Iterable[Path]) -> str:
        """Unless the user has named it, the run that these very files went to before, whatever it is called by now."""
        rows = (row for path in files for row in job.destination.earlier.get(job.source(path), ()))
        names = [row.run for row in rows if row.origin == job.origin and job.given_name is None]
        return name if not names or name in names else names[-1]

    def by_run(runs: dict[Path, str]) -> Iterable[tuple[str, list[Path]]]:
        groups: dict[str, list[Path]] = {}
        for path, run in runs.items():
            groups.setdefault(into(run, [path]), []).append(path)
        return groups.items()

    def config_for(run: str) -> Config:
        """Of several logs in one folder, nothing says which its config describes."""
        return job.config if run == job.run_name else {}

    apart = _runs_of_monitors(job, name := str(job.run_name))
    job.files = {kind: rest for kind, paths in job.files.items() if (rest := [p for p in paths if p not in apart])}
    shared = [kind for kind in formats if kind in job.files and kind != "table"]
    job.run_name = into(name, [path for kind in shared or job.files for path in job.files[kind]])
    yield from ((kind, job.files[kind], job) for kind in shared)
    for run, paths in by_run(apart):
        yield "monitor", paths, replace(job, run_name=run, files={"monitor": paths}, config=config_for(run))
    for run, paths in by_run(dict(_runs_of_tables(job, name, alone))):
        yield "table", paths, replace(job, run_name=run, rewind_to=None, config=config_for(run))


def _runs_of_monitors(job: Job, folder_name: str) -> dict[Path, str]:
    """The monitor files that get runs of their own. Those of one job's environments differ in name only by a number."""

    def log_of(path: Path) -> str:
        name = path.name.removesuffix(MONITOR_SUFFIX).removesuffix(".").removesuffix(".csv")
        return name if _REPETITION.search(name) else re.sub(r"(?:^|[-_. ]|(?<=[a-z]{3}))\d+$", "", name)

    paths, has_had = job.files.get("monitor", ()), job.destination.has_had
    apart = bool(paths) and len(set(map(log_of, paths if job.name_is_chosen else job.monitor_files()))) > 1
    runs = {path: f"{folder_name}/{log_of(path)}" for path in paths if log_of(path)}
    return {p: run for p, run in runs.items() if has_had(run, p.name) or (apart and not has_had(folder_name, p.name))}


def _runs_of_tables(job: Job, folder_name: str, alone: bool) -> Iterator[tuple[Path, str]]:
    """Tables share their folder's run unless their curves would mix. A table stays in a run that has had it."""
    tables, shared, has_had = job.files.get("table", ()), job.run_name or folder_name, job.destination.has_had
    apart = not alone and _would_mix([path for path in tables if not DOWNLOAD_NAME.fullmatch(path.name)], job, shared)
    stems = Counter(path.stem for path in tables)
    for path in tables:
        log = path.stem if stems[path.stem] == 1 else path.name
        is_apart = apart and path.name.lower() not in _NAMED_BY_FOLDER
        if download := DOWNLOAD_NAME.fullmatch(path.name):
            log, is_apart = download[1], download[1] != "." and not alone
        separate, source = f"{folder_name}/{log}", job.source(path)
        yield path, separate if has_had(separate, source) or (is_apart and not has_had(shared, source)) else shared


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents' as tell it from the others."""
    parts, depths = [folder.parts[1:] or ("imported",) for folder in folders], [1] * len(folders)
    while True:
        names = ["/".join(part[-depth:]) for part, depth in zip(parts, depths, strict=True)]
        if len(counts := Counter(names)) == len(names):
            return names
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]


def _would_mix(tables: Sequence[Path], job: Job, run: str) -> bool:
    """Whether a table has a series of another log in the run, or of another table in the same environment."""
    earlier = {path for path in tables if job.destination.has_had(run, path.name)}
    new = {path for path in tables if path.name.lower() not in _NAMED_BY_FOLDER} - earlier
    stored = job.destination.series_of(run) if len(job.files) > 1 or not job.name_is_chosen else set()
    if not new or are_shards(tables, job) or (len(tables) == 1 and not stored):
        return False
    streams: defaultdict[tuple[SeriesIdentity, str | None], dict[Path, tuple[float, float]]] = defaultdict(dict)
    for path in tables:
        codebook, spans = Codebook(), Spans()
        # The reading that follows gives the warnings.
        with warnings.catch_warnings(record=True), open_table(path, job.unwatched) as (_, layout, blocks):
            for chunk in table_chunks(blocks, layout, codebook):
                extend_spans(spans, chunk, codebook)
        for (series, environment), span in spans.items():
            if series.run is None or job.name_is_chosen:
                streams[series.identity, environment][path] = span
    stored -= {series for (series, _), files in streams.items() if earlier & files.keys()}
    return any((key[0] in stored and new & files.keys()) or not are_parts(files) for key, files in streams.items())


def extend_spans(spans: Spans, chunk: Chunk, codebook: Codebook) -> None:
    positions = pd.Series(chunk["episode"] * 2.0**24 + chunk["step"])
    ends = positions.groupby([chunk["series"], chunk["environment"]]).agg(["min", "max"])
    for (code, environment), low, high in ends.itertuples():
        key = codebook.series.keys[code], None if environment == ABSENT else codebook.environments.keys[environment]
        before = spans.get(key, (low, high))
        spans[key] = (min(low, before[0]), max(high, before[1]))


def are_shards(tables: Sequence[Path], job: Job) -> bool:
    return all(path in job.partitions or _SHARD.match(path.name) for path in tables)


def name_pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def are_parts(spans: dict[Path, tuple[float, float]]) -> bool:
    """Parts of one log differ in name only by a number, which is no seed, and each starts after the one before."""
    return all(
        name_pattern(first.name) == name_pattern(second.name)
        and not _REPETITION.search(first.name)
        and spans[first][1] < spans[second][0]
        for first, second in pairwise(sorted(spans, key=spans.__getitem__))
    )
