"""Opening a store: unchanged for reading, and in the current format for writing."""

import contextlib
import sqlite3
from collections.abc import Iterator

import sqlalchemy as sa

from metrana.model.errors import Advice, MetranaStoreError
from metrana.store.databases.database import ONLY_READS, cause_of
from metrana.store.databases.engine import database_at, new_engine
from metrana.store.formats import older_stores, revisions
from metrana.store.formats.upgrading import PROGRESS_AFTER_SECS, create_or_upgrade
from metrana.store.location import StoreLocation

_NAME_THE_STORE = Advice("Pass store=, or set METRANA_URL.", "Use --store. For a store to try things on: metrana demo")


def open_for_reading(location: StoreLocation) -> sa.Engine:
    """An engine that cannot write, and shows the tables of the current format. Each transaction sees one snapshot."""
    engine = open_in_any_format(location)
    with _opening(engine, location):
        return older_stores.in_current_format(engine, location)


def open_in_any_format(location: StoreLocation) -> sa.Engine:
    """As `open_for_reading`, but with the store's own tables.

    It is for a look at the runs and their writers, which every format has, before a write that would upgrade the store.
    """
    if location.path is not None and not location.path.exists():
        raise revisions.NoStoreError(f"there is no store at {location}.", advice=_NAME_THE_STORE)
    engine, database = new_engine(location, "read"), database_at(location)

    def exists() -> bool:
        with engine.connect() as connection:
            return revisions.find_revision(connection, location) is not None

    with _opening(engine, location):
        if not exists():
            database.wait_for_creation(engine, location, exists)
            if not exists():
                raise revisions.NoStoreError(f"there is no store in {location}: nothing has been logged to it")
        with engine.connect() as connection:
            database.check_setup(connection, location)
    return engine


def open_for_writing(location: StoreLocation, *, progress_after_secs: float | None = PROGRESS_AFTER_SECS) -> sa.Engine:
    """An engine with one connection, on a store that is created or upgraded if need be."""
    engine, database = new_engine(location, "create"), database_at(location)

    def migrate() -> None:
        if create_or_upgrade(engine, location, progress_after_secs):
            older_stores.discard_private_copy(location)

    with _opening(engine, location):
        database.prepare(engine, location, migrate)
        with engine.connect().execution_options(**{ONLY_READS: True}) as connection:
            database.check_setup(connection, location)
    engine.dispose()
    return new_engine(location, "write")


@contextlib.contextmanager
def _opening(engine: sa.Engine, location: StoreLocation) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        engine.dispose()
        if isinstance(error, sa.exc.DBAPIError | sqlite3.Error | OSError):
            raise MetranaStoreError(f"cannot open the store {location}: {cause_of(error)}") from error
        raise
