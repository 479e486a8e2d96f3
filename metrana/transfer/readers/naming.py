"""Which files make one run, and what it is called."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from metrana.model.errors import MetranaWarning
from metrana.transfer.chunks import Codebook
from metrana.transfer.destination import Destination
from metrana.transfer.import_job import Job
from metrana.transfer.problems import Place
from metrana.transfer.readers.finding import Folder, partition_of
from metrana.transfer.readers.monitor import SUFFIX
from metrana.transfer.readers.table_layout import Options
from metrana.transfer.readers.table_points import table_chunks
from metrana.transfer.readers.tabular import DOWNLOAD_NAME, TRAINER_STATE, open_table

# Trainers give these tables one name in every run's folder.
_FOLDERS_OWN = ("progress.csv", "progress.json", "progress.txt", TRAINER_STATE, "wandb-history.jsonl")
_SHARD = re.compile(r"(?:part|chunk|shard)[-_.]?\d|[0-9a-f]{32}-\d")
_REPETITION = re.compile(r"(?i)seed|(?<![a-z])(?:run|trial|rep|s)[-_ ]?\d")


def named_folders(found: list[Folder], root: Path, options: Options, store: Destination) -> list[tuple[Folder, str]]:
    """Each folder with its run's name. A data set's partitions are one folder, and so are a trainer's checkpoints."""
    homes: dict[Path, Folder] = {}
    for folder in found:
        for kind, path in ((kind, path) for kind, paths in folder.files.items() for path in paths):
            home, cells = partition_of(path, root, options) if kind == "table" and root.is_dir() else (folder.path, {})
            # The first release made a run of each partition.
            earlier = store.earlier.get(path.name, ()) if cells else ()
            if any(row.origin == folder.origin or row.name.endswith(folder.path.name) for row in earlier):
                home, cells = folder.path, {}
            if path.name == TRAINER_STATE and re.fullmatch(r"checkpoint-\d+", home.absolute().name):
                home = home.absolute().parent
            gathered = homes.setdefault(Path(os.path.abspath(home)), Folder(home, {}, {}))
            gathered.files.setdefault(kind, []).append(path)
            gathered.partitions.update({path: cells} if cells else {})
    for folder in homes.values():
        # Each checkpoint repeats the log so far.
        states = [path for path in folder.files.get("table", ()) if path.name == TRAINER_STATE]
        for path in sorted(states, key=os.path.getsize)[:-1]:
            folder.files["table"].remove(path)
            Place(str(path)).warn("left out: a later checkpoint holds the same log, and more")
    folders, names = list(homes.values()), _distinct_names(list(homes))
    if not root.is_dir() and folders[0].files.keys() <= {"table", "phantom"}:
        download = DOWNLOAD_NAME.fullmatch(root.name)
        if store.has_had(root.stem, root.name) or not (download or root.name in _FOLDERS_OWN[1:]):
            names = [root.stem]
        elif download and download[1] != ".":
            names = [download[1]]
    return list(zip(folders, names, strict=True))


def runs_of_monitors(job: Job, folder_name: str) -> dict[Path, str]:
    """The monitor files that get runs of their own. Those of one job's environments differ in name only by a number."""

    def log_of(path: Path) -> str:
        name = path.name.removesuffix(SUFFIX).removesuffix(".").removesuffix(".csv")
        return name if _REPETITION.search(name) else re.sub(r"(?:^|[-_. ]|(?<=[a-z]{3}))\d+$", "", name)

    paths, has_had = job.files.get("monitor", ()), job.destination.has_had
    apart = bool(paths) and len(set(map(log_of, paths if job.name_is_chosen else job.monitor_files()))) > 1
    own = {path: f"{folder_name}/{log_of(path)}" for path in paths if log_of(path)}
    return {p: run for p, run in own.items() if has_had(run, p.name) or (apart and not has_had(folder_name, p.name))}


def runs_of_tables(job: Job, folder_name: str, alone: bool) -> Iterator[tuple[Path, str]]:
    """Tables share their folder's run unless their curves would mix. A table stays in a run that has had it."""
    tables, shared, has_had = job.files.get("table", ()), job.run_name or folder_name, job.destination.has_had
    apart = not alone and _would_mix([path for path in tables if not DOWNLOAD_NAME.fullmatch(path.name)], job, shared)
    stems = Counter(path.stem for path in tables)
    for path in tables:
        own, wants_own = path.stem if stems[path.stem] == 1 else path.name, apart and path.name not in _FOLDERS_OWN
        if download := DOWNLOAD_NAME.fullmatch(path.name):
            own, wants_own = download[1], download[1] != "." and not alone
        own, source = f"{folder_name}/{own}", job.source(path)
        yield path, own if has_had(own, source) or (wants_own and not has_had(shared, source)) else shared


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
    new = {path for path in tables if path.name not in _FOLDERS_OWN} - earlier
    stored = job.destination.series_of(run) if len(job.files) > 1 or not job.name_is_chosen else set()
    are_shards = all(path in job.partitions or _SHARD.match(path.name) for path in tables)
    if not new or are_shards or (len(tables) == 1 and not stored):
        return False
    spans: defaultdict[Any, dict[Path, tuple[float, float]]] = defaultdict(dict)  # by series and environment
    codebook, quiet = Codebook(), replace(job, advance=lambda _: None)
    for path in tables:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MetranaWarning)  # the reading that follows gives them
            with open_table(path, quiet) as (_, layout, blocks):
                for chunk in table_chunks(blocks, layout, codebook):
                    at = pd.Series(chunk["episode"] * 2.0**24 + chunk["step"])
                    ends = at.groupby([chunk["series"], chunk["environment"]]).agg(["min", "max"])
                    for (code, environment), low, high in ends.itertuples():
                        if (key := codebook.series.keys[code]).run is None or job.name_is_chosen:
                            of_stream = spans[key.identity, environment]
                            before = of_stream.get(path, (low, high))
                            of_stream[path] = (min(low, before[0]), max(high, before[1]))
    stored -= {series for (series, _), files in spans.items() if earlier & files.keys()}
    return any(
        (series in stored and new & files.keys()) or not _are_parts(files) for (series, _), files in spans.items()
    )


def _are_parts(spans: dict[Path, tuple[float, float]]) -> bool:
    """Parts of one log differ in name only by a number, which is no seed, and each starts after the one before."""
    return all(
        re.sub(r"\d+", "0", first.name) == re.sub(r"\d+", "0", second.name)
        and not _REPETITION.search(first.name)
        and spans[first][1] < spans[second][0]
        for first, second in pairwise(sorted(spans, key=spans.__getitem__))
    )
