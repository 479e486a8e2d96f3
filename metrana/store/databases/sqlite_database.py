"""`Database` for SQLite: locks, journal modes, time limits and bulk statements."""

import contextlib
import functools
import json
import sqlite3
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats
from metrana.model.errors import MetranaStoreError, MetranaWarning
from metrana.store.databases import network, sqlite_columns
from metrana.store.databases.database import ONLY_READS, Database, Mode, Rows, cause_of, quoted
from metrana.store.databases.expressions import Expression
from metrana.store.databases.joins import indexed_join
from metrana.store.databases.sqlite_connections import Connection, connect_reader, connect_writer, file_state
from metrana.store.databases.sqlite_dialect import SqliteDialect
from metrana.store.databases.sqlite_values import execute_values
from metrana.store.location import StoreLocation
from metrana.store.tables import numbers

OLDEST_SQLITE = (3, 26, 0)

# Waits for another process that is setting the store up. Longer ones suit a slow disk, and report a stuck one later.
_OPENING_SECS = 120.0
_CREATION_SECS = 30.0


class Sqlite(Database):
    dialect = SqliteDialect()
    holds_other_tables = False

    def engine(
        self, location: StoreLocation, mode: Mode, pool: Mapping[str, int], stand_in: Callable[[], Path] | None = None
    ) -> sa.Engine:
        path = _file(location)
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            oldest = ".".join(map(str, OLDEST_SQLITE))
            raise MetranaStoreError(f"this Python has SQLite {sqlite3.sqlite_version}; {oldest} or later is needed")
        if path.is_dir():
            raise MetranaStoreError(f"{path} is a folder. A SQLite store is a file, such as {path / 'metrana.db'}.")
        if on_network := network.is_on_network(path):
            network.warn_once(path)

        def connect() -> Connection:
            if mode != "read":
                return connect_writer(path, on_network, create=mode == "create")
            state = file_state(path) if stand_in else None
            if stand_in is None or (file := stand_in()) == path:
                return connect_reader(path, on_network)
            connection = connect_reader(file, on_network)
            connection.frozen_at = state
            return connection

        engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, **pool)

        @sa.event.listens_for(engine, "begin")
        def begin(connection: sa.Connection) -> None:
            reads = mode == "read" or connection.get_execution_options().get(ONLY_READS)
            connection.exec_driver_sql("BEGIN" if reads else "BEGIN IMMEDIATE")

        @sa.event.listens_for(engine, "checkout")
        def drop_if_outdated(connection: Connection, *_: object) -> None:
            if connection.frozen_at is not None and connection.frozen_at != file_state(path):
                raise sa.exc.DisconnectionError

        return engine

    def check_setup(self, connection: sa.Connection, location: StoreLocation) -> None:
        if not indexes_keyed_joins():
            message = f"SQLite {sqlite3.sqlite_version} does not index metrana's joins, so large queries will be slow."
            warnings.warn(message, MetranaWarning, stacklevel=2)

    @contextlib.contextmanager
    def time_limit(self, connection: sa.Connection, seconds: float | None) -> Iterator[None]:
        driver: Any = connection.connection.driver_connection
        if seconds is not None:
            deadline = time.monotonic() + seconds
            driver.set_progress_handler(lambda: time.monotonic() > deadline, 20_000)
        try:
            yield
        finally:
            driver.set_progress_handler(None, 0)

    def is_timeout(self, error: sa.exc.DBAPIError) -> bool:
        return str(error.orig) == "interrupted"

    def is_too_complex(self, error: sa.exc.DBAPIError) -> bool:
        signs = ("parser stack overflow", "tree is too large", "too many", "recursion limit")  # they share one code
        return any(sign in str(error.orig).lower() for sign in signs)

    def prepare(self, engine: sa.Engine, location: StoreLocation, migrate: Callable[[], None]) -> None:
        path = _file(location)
        path.parent.mkdir(parents=True, exist_ok=True)
        if on_network := network.is_on_network(path):
            network.HostLease(path).acquire()
        # A change of journal mode does not wait for a lock, and many processes may be making one store.
        deadline = time.monotonic() + _OPENING_SECS
        while True:
            try:
                # The mode is written to the file, so one that has tables must first prove to be a store.
                with engine.connect().execution_options(**{ONLY_READS: True}) as connection:
                    has_tables = bool(sa.inspect(connection).get_table_names())
                if has_tables:
                    migrate()
                with contextlib.closing(engine.raw_connection()) as raw:
                    raw.cursor().execute(f"PRAGMA journal_mode = {'delete' if on_network else 'wal'}")
                return None if has_tables else migrate()
            except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
                if "locked" not in cause_of(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def lock_format(self, connection: sa.Connection, location: StoreLocation) -> None:
        """A writing transaction holds the whole file."""

    def hold_table(self, connection: sa.Connection, name: str, *, alone: bool) -> None:
        """A reader's snapshot includes the tables' definitions."""

    def wait_for_creation(self, engine: sa.Engine, location: StoreLocation, created: Callable[[], bool]) -> None:
        # A reader cannot wait for a write lock. A creator has just set the journal mode, so its file has a page.
        deadline = time.monotonic() + _CREATION_SECS
        while time.monotonic() < deadline:
            status = _file(location).stat()
            if time.time() - status.st_mtime > (_CREATION_SECS if status.st_size else 1.0) or created():
                break
            time.sleep(0.05)

    def vacuum(self, engine: sa.Engine, location: StoreLocation) -> int:
        def size() -> int:
            return sum(file.stat().st_size for file in (_file(location), Path(f"{location}-wal")) if file.exists())

        before = size()
        # The engine would begin a transaction, in which neither statement can run.
        with contextlib.closing(engine.raw_connection()) as connection:
            try:
                connection.cursor().execute("VACUUM")
                connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
            except sqlite3.Error as error:
                raise MetranaStoreError(f"cannot reclaim space in {location}, which is unchanged: {error}") from error
        return before - size()

    def stored_size(self, column: Expression) -> Expression:
        return sa.func.length(column)

    def release_log(self, engine: sa.Engine) -> None:
        with contextlib.closing(engine.raw_connection()) as connection:
            connection.cursor().execute("PRAGMA wal_checkpoint(PASSIVE)")

    def insert_rows(self, connection: sa.Connection, table: sa.Table, rows: Rows, tail: str) -> None:
        # An error rolls the whole transaction back, so OR FAIL spares SQLite a journal for undoing the one statement.
        head = f"INSERT OR FAIL INTO {table.name} ({quoted(table, rows)}) "
        execute_values(connection, head, [*rows.values()], tail)

    def delete_rows(self, connection: sa.Connection, table: sa.Table, keys: Rows) -> None:
        head = f"DELETE FROM {table.name} WHERE ({quoted(table, keys)}) IN ("
        execute_values(connection, head, [*keys.values()], ")")

    def read_rows(self, connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]:
        """As one JSON array, since `sqlite3` gives up the GIL for every row that it fetches."""
        rows = sa.select(sa.func.json_group_array(sa.func.json_array(*statement.subquery().c)))
        return list(map(tuple, json.loads(connection.execute(rows).scalar_one())))

    def read_columns(self, connection: sa.Connection, statement: sa.SelectBase) -> list[NDArray[Any]]:
        return sqlite_columns.read_columns(connection, statement)

    def read_floats_for_each(
        self, connection: sa.Connection, rows: sa.FromClause, search: sa.Select[Any], floats: Sequence[Expression]
    ) -> Floats:
        return sqlite_columns.read_floats_for_each(connection, rows, search, floats)


@functools.cache
def indexes_keyed_joins() -> bool:
    """Whether this SQLite plans `indexed_join` as intended. Nothing promises that it will."""
    with contextlib.closing(sqlite3.connect(":memory:")) as probe:
        probe.execute(f"CREATE TABLE {numbers.name} (n INTEGER PRIMARY KEY)")
        one = f"(SELECT n + 0 AS k FROM {numbers.name} WHERE n = 1 GROUP BY 1 LIMIT 9 OFFSET 0)"
        join = indexed_join(f"{one} AS l", f"{one} AS r", "r.k = l.k + 0", width=1, outer=True)
        return any("AUTOMATIC" in step[-1] for step in probe.execute(f"EXPLAIN QUERY PLAN SELECT * FROM {join}"))


def _file(location: StoreLocation) -> Path:
    assert location.path is not None
    return location.path
