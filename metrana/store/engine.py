"""Connections to a store."""

import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.model.extras import needs_extra
from metrana.store import schema, sqlite_functions
from metrana.store.location import StoreLocation

OLDEST_SQLITE = (3, 26, 0)
_BUSY_TIMEOUT_SECS = 30.0


def open_for_reading(location: StoreLocation) -> sa.Engine:
    """An engine that cannot write, on which each transaction sees one snapshot. It never creates a store."""
    if location.path is not None and not location.path.exists():
        raise MetranaStoreError(f"there is no store at {location}. Pass store=, or set METRANA_URL.")
    return _checked(_engine(location, writing=False), location, writing=False)


def open_for_writing(location: StoreLocation) -> sa.Engine:
    """An engine with one connection, on a store that is created or upgraded if need be."""
    if location.path is not None:
        try:
            location.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MetranaStoreError(f"cannot create the store {location}: {error}") from error
    return _checked(_engine(location, writing=True), location, writing=True)


def _checked(engine: sa.Engine, location: StoreLocation, *, writing: bool) -> sa.Engine:
    try:
        (schema.create_or_upgrade if writing else schema.check)(engine, location)
        if writing and location.path is not None:
            # Only now: the journal mode is written to the file, which might not have been a store.
            raw = engine.raw_connection()
            raw.cursor().execute("PRAGMA journal_mode = WAL")
            raw.close()
    except BaseException as error:
        engine.dispose()
        if isinstance(error, sa.exc.DBAPIError | sqlite3.Error):
            raise MetranaStoreError(f"cannot open the store {location}: {getattr(error, 'orig', error)}") from error
        raise
    return engine


def _engine(location: StoreLocation, *, writing: bool) -> sa.Engine:
    pool = {"pool_size": 1, "max_overflow": 0} if writing else {"pool_size": 5, "max_overflow": 40}
    if location.path is not None:
        return _sqlite_engine(location.path, writing, pool)
    with needs_extra("postgres"):
        import psycopg  # noqa: F401
    if writing:
        return sa.create_engine(location.url, **pool)
    engine = sa.create_engine(
        location.url,
        isolation_level="REPEATABLE READ",
        pool_pre_ping=True,
        execution_options={"postgresql_readonly": True},
        **pool,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Compiling these statements takes longer than running them.
        connection.execute("SET jit = off")
        connection.commit()

    return engine


def _sqlite_engine(path: Path, writing: bool, pool: dict[str, int]) -> sa.Engine:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        oldest = ".".join(map(str, OLDEST_SQLITE))
        raise MetranaStoreError(f"this Python has SQLite {sqlite3.sqlite_version}; {oldest} or later is needed")

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'rwc' if writing else 'ro'}",
            uri=True,
            timeout=_BUSY_TIMEOUT_SECS,
            isolation_level=None,
            check_same_thread=False,
        )
        if writing:
            connection.execute("PRAGMA page_size = 16384")
            connection.execute("PRAGMA synchronous = NORMAL")
        else:
            connection.execute("PRAGMA mmap_size = 2147418112")
            connection.execute("PRAGMA cache_size = -65536")
            sqlite_functions.register(connection)
        return connection

    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, **pool)

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    return engine
