"""Renaming and deleting runs, and reclaiming their space. `metrana` exports these."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.model.limits import MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.store.databases.engine import open_for_reading, open_for_writing
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.runs import housekeeping
from metrana.store.runs.rows import RunRow
from metrana.write.calls.validation import check_name

__all__ = ["delete_run", "reclaim_space", "rename_run"]


def rename_run(
    run_name: str,
    new_name: str,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
) -> None:
    """Rename a run, and its siblings such as `<run_name>.rewound-1`. Its writers, if it has any, carry on.

    Raises `MetranaRunAlreadyExistsError` and changes nothing if one of the new names is taken.
    """
    check_name("new_name", new_name, MAX_RUN_NAME_LENGTH)
    with _family(run_name, store, project_name, workspace_name) as (connection, family):
        housekeeping.rename_family(connection, family, new_name)


def delete_run(
    run_name: str,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
    force: bool = False,
) -> list[str]:
    """Delete a run and its siblings for good, and return their names. A running run is refused without `force`."""
    with _family(run_name, store, project_name, workspace_name) as (connection, family):
        housekeeping.delete_family(connection, family, force=force)
    return [member.name for member in family]


def reclaim_space(store: StoreLike = None) -> int:
    """Rewrite the store without its unused space, and return the bytes freed. Writers wait or spool meanwhile."""
    location = StoreLocation.of(store)
    with _existing(location) as engine:
        if location.path is None:
            return max(housekeeping.vacuum_postgres(engine), 0)
        return max(housekeeping.vacuum_sqlite(engine, location.path), 0)


@contextmanager
def _existing(location: StoreLocation) -> Iterator[sa.Engine]:
    open_for_reading(location).dispose()  # a writer would create a mistyped store
    engine = open_for_writing(location)
    try:
        yield engine
    except sa.exc.DBAPIError as error:
        raise MetranaStoreError(f"cannot change the store {location}: {error.orig}") from error
    finally:
        engine.dispose()


@contextmanager
def _family(name: str, store: StoreLike, project: str, workspace: str) -> Iterator[tuple[sa.Connection, list[RunRow]]]:
    check_name("run_name", name, 2 * MAX_RUN_NAME_LENGTH)  # a sibling's name is longer than its run's
    check_name("project_name", project, MAX_SCOPE_NAME_LENGTH)
    check_name("workspace_name", workspace, MAX_SCOPE_NAME_LENGTH)
    with _existing(StoreLocation.of(store)) as engine, engine.begin() as connection:
        yield connection, housekeeping.lock_family(connection, name, project, workspace)
