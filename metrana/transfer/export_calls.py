"""The calls that take runs out of a store."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from metrana.model.errors import MetranaValidationError
from metrana.store.access import open_for_reading
from metrana.store.location import StoreLike, StoreLocation
from metrana.transfer.destination import Transferred, open_destination, transaction
from metrana.transfer.problems import option, progress_bar
from metrana.transfer.whole_runs.archive import file_names, write_archive
from metrana.transfer.whole_runs.contents import StoredRun, stored_runs
from metrana.transfer.whole_runs.csv_export import write_csv

EXPORT_FORMATS = ("parquet", "csv")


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
        _check_free(target, overwrite, location)
        with _snapshot(location, workspace_name, project_name, runs, siblings=format == "parquet") as chosen:
            target.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.TemporaryDirectory(prefix=".metrana-", dir=target.parent) as scratch,
                progress_bar(progress, "Exporting", sum(run.size for run in chosen), " points") as bar,
            ):
                made = Path(scratch, "new")
                (write_csv if format == "csv" else write_archive)(chosen, made, bar.update)
                if target.exists():
                    _check_free(target, overwrite, location)
                    target.rename(Path(scratch, "old"))
                made.rename(target)
    except OSError as error:
        raise MetranaValidationError(f"cannot export to {target}: {error}") from error
    return [Transferred(run.name, run.size) for run in chosen]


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
        _snapshot(here, workspace_name, project_name, runs, siblings=True) as chosen,
        open_destination(there, workspace_name, project_name, replace) as project,
        progress_bar(progress, "Copying", sum(run.size for run in chosen), " points") as bar,
    ):
        project.restore(chosen, bar.update)
    return project.outcome()


@contextmanager
def _snapshot(
    location: StoreLocation, workspace: str, project: str, runs: str | Sequence[str] | None, *, siblings: bool
) -> Iterator[list[StoredRun]]:
    names = [runs] if isinstance(runs, str) else None if runs is None else list(runs)
    with transaction(open_for_reading(location), location) as connection:
        yield stored_runs(connection, workspace, project, names, siblings=siblings)


def _check_free(target: Path, overwrite: bool, location: StoreLocation) -> None:
    if target.is_dir() and not set(os.listdir(target)) <= file_names():
        raise MetranaValidationError(
            f"{target} is a folder with other files in it. Name a new one, such as runs.parquet"
        )
    if target.exists() and not (target.is_dir() or target.is_file()):
        raise MetranaValidationError(f"{target} is not a regular file")
    if location.path is not None and target.resolve() == location.path.resolve():
        raise MetranaValidationError(f"{target} is the store itself")
    if not overwrite and (target.is_file() or (target.is_dir() and os.listdir(target))):
        raise MetranaValidationError(f"{target} exists. To replace it, use {option('--overwrite', 'overwrite=True')}")
