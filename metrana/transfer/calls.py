"""The public calls: import, export and copy."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from metrana.model.errors import MetranaValidationError
from metrana.store.location import StoreLike, StoreLocation
from metrana.transfer.destination import Transferred, open_destination, open_for_import
from metrana.transfer.files.cells import Block, rows_per_block
from metrana.transfer.finding import discover
from metrana.transfer.folders import import_logs
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import Place, progress_bar
from metrana.transfer.readers.tabular import feed_rows
from metrana.transfer.table_points import Options, find_layout, table_chunks
from metrana.transfer.whole_runs import archive
from metrana.transfer.whole_runs.contents import stored_runs
from metrana.transfer.whole_runs.downloading import download_export
from metrana.transfer.whole_runs.exporting import check_free, write_csv

IMPORT_FORMATS = ("tune", "monitor", "tensorboard", "phantom", "table", "evaluations", "verl", "trl")
EXPORT_FORMATS = ("parquet", "csv")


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

    Importing again adds only what is new. A folder's files that cannot be read are left out, each with a warning. On an
    error the store is left as it was.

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
    options = Options(columns or {}, labels, metrics, separator, decimal, encoding)
    root, location = Path(path).expanduser(), StoreLocation.of(store)
    try:
        logs = discover(root, format, options)
        with (
            open_for_import(location, workspace_name, project_name, replace) as destination,
            progress_bar(progress, "Importing", sum(map(os.path.getsize, logs)), "B") as bar,
        ):
            import_logs(logs, root, Job(destination, options, bar.update, run_name, experiment_name))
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
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    options, header = Options(columns or {}, labels, metrics), [str(name) for name in frame.columns]
    layout, size = find_layout(header, options, place := Place("the frame", "row")), rows_per_block(len(header))
    with (
        open_for_import(StoreLocation.of(store), workspace_name, project_name, replace) as destination,
        progress_bar(progress, "Importing", len(frame), " rows") as bar,
    ):
        job = Job(destination, options, bar.update, run_name, experiment_name, run_name, run_name is not None)

        def blocks() -> Iterator[Block]:
            for rows in (range(len(frame))[at : at + size] for at in range(0, len(frame), size)):
                yield Block(place, header, frame.iloc[rows.start : rows.stop], np.array(rows))
                bar.update(len(rows))

        with Feed(job, place) as feed:
            feed_rows(table_chunks(blocks(), layout, job.codebook), layout, feed)
    return destination.outcome()


def export_runs(
    runs: str | Sequence[str] | None,
    path: str | os.PathLike[str],
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
    format: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> list[Transferred]:
    """Write runs, as they are at one moment, to `path`. It appears only once it is whole.

    Args:
        runs: A name, a list of names, or None for the whole project.
        path: The folder or the file to make.
        store, project_name, workspace_name: Where the runs are, as for `metrana.init`.
        format: `"parquet"` makes a folder that `import_path` restores without loss, sibling runs included. `"csv"`
            makes one file, of the points alone. The default is CSV for a path that ends in `.csv`, else Parquet.
        overwrite: Replace a CSV file or an earlier export at `path`.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        Each run that was written, with its number of points.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     run.log("loss", 0.5)
        >>> metrana.transfer.export_runs("ppo", "ppo.csv")
        [Transferred(run='ppo', points=1)]
    """
    target, location = Path(os.path.abspath(os.path.expanduser(path))), StoreLocation.of(store)
    format = format or ("csv" if target.suffix.lower() == ".csv" else "parquet")
    if format not in EXPORT_FORMATS:
        raise MetranaValidationError(f"format must be one of {', '.join(EXPORT_FORMATS)}, not {format!r}")
    try:
        check_free(target, overwrite, location)
        if location.is_server:
            with _draft_of(target, overwrite, location) as draft:
                return download_export(location, workspace_name, project_name, runs, format, draft)
        with (
            stored_runs(location, workspace_name, project_name, runs, siblings=format == "parquet") as chosen,
            _draft_of(target, overwrite, location) as draft,
            progress_bar(progress, "Exporting", sum(run.size for run in chosen), " points") as bar,
        ):
            (write_csv if format == "csv" else archive.write)(chosen, draft, bar.update)
    except OSError as error:
        raise MetranaValidationError(f"cannot export to {target}: {error}") from error
    return [Transferred(run.name, run.size) for run in chosen]


@contextlib.contextmanager
def _draft_of(target: Path, overwrite: bool, location: StoreLocation) -> Iterator[Path]:
    """A path to write to, which takes the target's place once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".metrana-", dir=target.parent) as scratch:
        yield (draft := Path(scratch, "new"))
        if target.exists():
            check_free(target, overwrite, location)
            target.rename(Path(scratch, "old"))
        draft.rename(target)


def copy_runs(
    runs: str | Sequence[str] | None,
    source: StoreLike,
    destination: StoreLike,
    *,
    project_name: str = "default",
    workspace_name: str = "default",
    replace: bool = False,
    progress: bool | None = None,
) -> list[Transferred]:
    """Copy runs and their siblings from one store to the same project of another, in one transaction.

    A run that is there already is passed over if it is the same, and refused if it is not.

    Args:
        runs: A name, a list of names, or None for the whole project.
        source, destination: Each a SQLite file or a Postgres URL. The source is left as it is.
        project_name, workspace_name: The project, in both stores.
        replace: Delete a run of the same name in `destination` first.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        Each run, with the number of points copied: 0 if it was there already.

    Examples:
        >>> with metrana.init("ppo", store="laptop.db") as run:
        ...     run.log("loss", 0.5)
        >>> metrana.transfer.copy_runs("ppo", "laptop.db", "shared.db")
        [Transferred(run='ppo', points=1)]
    """
    here, there = StoreLocation.of(source), StoreLocation.of(destination)
    if here == there:
        raise MetranaValidationError(f"source and destination are the same store, {here}")
    with (
        stored_runs(here, workspace_name, project_name, runs) as chosen,
        open_destination(there, workspace_name, project_name, replace) as project,
        progress_bar(progress, "Copying", sum(run.size for run in chosen), " points") as bar,
    ):
        project.restore(chosen, bar.update)
    return project.outcome()
