"""The calls that import."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from metrana.model.errors import MetranaValidationError
from metrana.store.location import StoreLike, StoreLocation
from metrana.transfer.archive import read_archive
from metrana.transfer.block import Block, frame_blocks
from metrana.transfer.destination import Destination, open_destination
from metrana.transfer.discovery import ARCHIVE, Folder, default_names, discover
from metrana.transfer.job import Job, Options
from metrana.transfer.outcome import Transferred, progress_bar
from metrana.transfer.problems import ANOTHER_NAME, Place
from metrana.transfer.readers import monitor, phantom, table, tensorboard, tune
from metrana.transfer.readers.columns import checked_roles, find_layout
from metrana.write.calls.validation import check_name

_READERS: dict[str, Callable[[Sequence[Path], Job], None]] = {
    "tune": tune.read,
    "monitor": monitor.read,
    "tensorboard": tensorboard.read,
    "phantom": phantom.read,
    "table": table.read,
}
IMPORT_FORMATS = tuple(_READERS)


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
    """Import a file, or everything under a folder, in one transaction. The files of one folder are one run.

    Importing again adds only what is new. On an error the store is left as it was.

    Args:
        run_name: By default the folder's name. Where there are several runs, it is put before each one's name.
        format: One of `IMPORT_FORMATS`. By default each file's is detected.
        columns: For tables, a role such as `"episode"` to the column that has it, or to None if none has.
        labels: For tables, columns that become labels.
        metrics: For wide tables, the columns to import. By default, all that hold numbers and have no role.
        separator, decimal, encoding: For text files in which they cannot be detected.
        replace: Delete a run of the same name first.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    if format is not None and format not in _READERS:
        raise MetranaValidationError(f"format must be one of {', '.join(_READERS)}, not {format!r}")
    options = _options(columns, labels, metrics, experiment_name, separator, decimal, encoding)
    root, location = Path(path).expanduser(), StoreLocation.of(store)
    try:
        folders = discover(root, format, options)
        size = sum(file.stat().st_size for folder in folders for file in _files(folder))
        with (
            open_destination(location, workspace_name, project_name, replace) as destination,
            progress_bar(progress, "Importing", size, "B") as bar,
        ):
            for folder, name in zip(folders, default_names([folder.path for folder in folders]), strict=True):
                if ARCHIVE in folder.files:
                    _restore(folder, run_name, destination, bar.update)
                    continue
                if not root.is_dir() and folder.files.keys() <= {"table", "phantom"}:
                    name = root.stem
                origin = hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()
                sources = [file.name for file in _files(folder)]
                if run_name is None:
                    name = destination.run_with(origin, sources, name) or name
                else:
                    name = run_name if len(folders) == 1 else f"{run_name}/{name}"
                chosen = run_name is not None and len(folders) == 1
                experiment = experiment_name or _experiment_of(folder)
                job = Job(destination, options, bar.update, name, chosen, experiment, origin, sources)
                for kind, read in _READERS.items():
                    if kind in folder.files:
                        read(folder.files[kind], job)
                destination.finish_targets()
    except OSError as error:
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

    `run_name` is needed unless the frame has a column `run`.
    """
    if not isinstance(frame, pd.DataFrame):
        raise MetranaValidationError(f"frame must be a pandas DataFrame, not {type(frame).__name__}")
    options = _options(columns, labels, metrics, experiment_name)
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    place = Place("the frame", "row")
    layout = find_layout([str(name) for name in frame.columns], options, place)
    with (
        open_destination(StoreLocation.of(store), workspace_name, project_name, replace) as destination,
        progress_bar(progress, "Importing", len(frame), " rows") as bar,
    ):

        def blocks() -> Iterator[Block]:
            for block in frame_blocks(frame, place):
                yield block
                bar.update(len(block.lines))

        job = Job(destination, options, bar.update, run_name, run_name is not None, experiment_name)
        table.read_blocks(None, place, layout, blocks(), job)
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
    labels, metrics = ([names] if isinstance(names, str) else list(names) for names in (labels, metrics))
    return Options(checked_roles(columns or {}), labels, metrics, separator, decimal, encoding)


def _files(folder: Folder) -> list[Path]:
    return [file for files in folder.files.values() for file in files]


def _experiment_of(folder: Folder) -> str | None:
    """Tune keeps an experiment's state in the folder above its trials."""
    above = Path(os.path.abspath(folder.path)).parent
    return above.name if "tune" in folder.files and any(above.glob("experiment_state*.json")) else None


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
    bytes_per_point = sum(file.stat().st_size for file in _files(folder)) / max(sum(run.size for run in runs), 1)
    destination.restore(runs, lambda points: advance(int(points * bytes_per_point)))
