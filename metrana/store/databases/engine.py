"""Connections to a store."""

import contextlib
import os
import sqlite3
import time
import weakref
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.model.extras import needs_extra
from metrana.store.databases import network, sqlite_functions
from metrana.store.formats import revisions as schema
from metrana.store.location import StoreLocation

OLDEST_SQLITE = (3, 26, 0)
BUSY_TIMEOUT_SECS = 30.0
ONLY_READS = "metrana_only_reads"  # an execution option: a writing engine's transaction then takes no write lock

# libpq's own defaults wait for minutes or for ever. A URL's parameters override these.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_SQLITE_OPENING_SECS = 120.0

_engines: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()


def open_for_reading(location: StoreLocation) -> sa.Engine:
    """An engine that cannot write, on which each transaction sees one snapshot. It never creates a store."""
    if location.path is not None and not location.path.exists():
        raise schema.NoStoreError(f"there is no store at {location}. Pass store=, or set METRANA_URL.")
    return _checked(_engine(location, "ro"), location, writing=False)


def open_for_writing(location: StoreLocation) -> sa.Engine:
    """An engine with one connection, on a store that is created or upgraded if need be."""
    if location.path is not None:
        try:
            location.path.parent.mkdir(parents=True, exist_ok=True)
            if network.is_on_network(location.path):
                network.HostLease(location.path).acquire()
        except OSError as error:
            raise MetranaStoreError(f"cannot create the store {location}: {error}") from error
    _checked(_engine(location, "rwc"), location, writing=True).dispose()
    return join_for_writing(location)


def join_for_writing(location: StoreLocation) -> sa.Engine:
    """An engine with one connection, for a store that is known to exist. It neither connects yet nor creates."""
    return _engine(location, "rw")


def cause_of(error: BaseException) -> str:
    """What the database said, without the statement and its parameters."""
    return " ".join(str(getattr(error, "orig", None) or error).split()) or type(error).__name__


def _checked(engine: sa.Engine, location: StoreLocation, *, writing: bool) -> sa.Engine:
    try:
        if not writing:
            schema.check(engine, location)
        elif location.path is None:
            schema.create_or_upgrade(engine, location)
        else:
            _prepare_sqlite(engine, location, "delete" if network.is_on_network(location.path) else "wal")
    except BaseException as error:
        engine.dispose()
        if isinstance(error, sa.exc.DBAPIError | sqlite3.Error):
            raise MetranaStoreError(f"cannot open the store {location}: {cause_of(error)}") from error
        raise
    return engine


def _prepare_sqlite(engine: sa.Engine, location: StoreLocation, journal_mode: str) -> None:
    # A change of journal mode does not wait for a lock, and many processes may be making one store.
    deadline = time.monotonic() + _SQLITE_OPENING_SECS
    while True:
        try:
            with engine.connect().execution_options(**{ONLY_READS: True}) as connection:
                current = schema.is_current(connection, location)
            # Only now: the journal mode is written to the file, which might not have been a store.
            with contextlib.closing(engine.raw_connection()) as raw:
                raw.cursor().execute(f"PRAGMA journal_mode = {journal_mode}")
            if not current:
                schema.create_or_upgrade(engine, location)
            return
        except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
            if "locked" not in cause_of(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _engine(location: StoreLocation, mode: str) -> sa.Engine:
    pool = {"pool_size": 5, "max_overflow": 40} if mode == "ro" else {"pool_size": 1, "max_overflow": 0}
    if location.path is not None:
        engine = _sqlite_engine(location.path, mode, pool)
    else:
        engine = _postgres_engine(location.url, mode != "ro", pool)
    _engines.add(engine)
    return engine


def _postgres_engine(url: sa.URL, writing: bool, pool: dict[str, int]) -> sa.Engine:
    with needs_extra("postgres"):
        import psycopg  # noqa: F401
    timeouts = {name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query}
    if writing:
        # The run's lock orders writers, and each statement must see what the one before it committed.
        return sa.create_engine(url, connect_args=timeouts, isolation_level="READ COMMITTED", **pool)
    engine = sa.create_engine(
        url,
        connect_args=timeouts,
        isolation_level="REPEATABLE READ",
        pool_pre_ping=True,
        execution_options={"postgresql_readonly": True},
        **pool,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # Compiling these statements takes longer than running them.
        connection.execute("SET jit = off")
        # The builders ask for a loop, with LATERAL, where one is right. Any other would be a bad guess, and quadratic.
        connection.execute("SET enable_nestloop = off")
        connection.commit()

    return engine


def _sqlite_engine(path: Path, mode: str, pool: dict[str, int]) -> sa.Engine:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        oldest = ".".join(map(str, OLDEST_SQLITE))
        raise MetranaStoreError(f"this Python has SQLite {sqlite3.sqlite_version}; {oldest} or later is needed")
    if path.is_dir():
        raise MetranaStoreError(f"{path} is a folder. A SQLite store is a file, such as {path / 'metrana.db'}.")
    on_network = network.is_on_network(path)
    if on_network:
        network.warn_once(path)

    def connect() -> sqlite3.Connection:
        if mode == "ro":
            return _connect_reader(path, on_network)
        connection = _connect(path, f"mode={mode}")
        connection.execute("PRAGMA page_size = 16384")
        connection.execute(f"PRAGMA synchronous = {'FULL' if on_network else 'NORMAL'}")
        connection.execute("PRAGMA cache_size = -16384")
        connection.execute("PRAGMA journal_size_limit = 67108864")
        return connection

    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, **pool)

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        reads = mode == "ro" or connection.get_execution_options().get(ONLY_READS)
        connection.exec_driver_sql("BEGIN" if reads else "BEGIN IMMEDIATE")

    @sa.event.listens_for(engine, "checkout")
    def drop_if_outdated(connection: "_Connection", *_: object) -> None:
        if connection.frozen_at is not None and connection.frozen_at != _file_state(path):
            raise sa.exc.DisconnectionError

    return engine


class _Connection(sqlite3.Connection):
    frozen_at: object = None  # the state of a file that was opened as one that cannot change


def _connect(path: Path, parameters: str) -> _Connection:
    return sqlite3.connect(
        f"{path.as_uri()}?{parameters}",
        uri=True,
        timeout=BUSY_TIMEOUT_SECS,
        isolation_level=None,
        check_same_thread=False,
        factory=_Connection,
    )


def _connect_reader(path: Path, on_network: bool) -> sqlite3.Connection:
    connection = _connect(path, "mode=ro")
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        # To read a WAL database SQLite makes two files beside it. Where it cannot, and there is no log to miss,
        # the file alone is the whole store.
        connection.close()
        state = _file_state(path)
        writable = os.access(path.resolve().parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
        if "locked" in str(error) or writable or any(state[1:]):
            raise
        connection = _connect(path, "mode=ro&immutable=1")
        connection.frozen_at = state
    connection.execute(f"PRAGMA mmap_size = {0 if on_network else 2147418112}")
    connection.execute("PRAGMA cache_size = -65536")
    sqlite_functions.register(connection)
    return connection


def _file_state(path: Path) -> tuple[int, ...]:
    """When the file last changed, and the sizes of its log and its journal."""
    logs = [Path(f"{path.resolve()}{suffix}") for suffix in ("-wal", "-journal")]
    return path.stat().st_mtime_ns, *(log.stat().st_size if log.exists() else 0 for log in logs)


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes it holds locks that it does not, even on a new connection.
    for engine in list(_engines):
        if engine.dialect.name == "sqlite":
            engine.pool.dispose()


def _after_fork_in_child() -> None:
    for engine in list(_engines):
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
