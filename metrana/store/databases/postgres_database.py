"""Postgres.

Every setting lasts for one transaction, and no statement is prepared, so that a pooler such as PgBouncer can hand the
connection to another program in between.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats
from metrana.model.errors import MetranaWarning
from metrana.model.extras import needs_extra
from metrana.store import tables
from metrana.store.databases.database import Database, Mode, Rows, as_list, quoted
from metrana.store.databases.expressions import Expression
from metrana.store.databases.postgres_copy import encode_copy
from metrana.store.databases.postgres_dialect import PostgresDialect
from metrana.store.location import StoreLocation

OLDEST_POSTGRES = 12

# libpq's own defaults wait for minutes or for ever. A URL's parameters override these.
_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_SETTINGS = {"extra_float_digits": "3"}  # with fewer, floats come back rounded
_READING_SETTINGS = {
    "jit": "off",  # compiling our statements takes longer than running them
    "enable_nestloop": "off",  # we ask for a loop, with LATERAL, where one is right; any other would be quadratic
    # Until a growing table is analysed, the first few rows of an index would be found by reading and sorting them all.
    "enable_bitmapscan": "off",
}
_FORMAT_LOCK = int.from_bytes(b"metrana", "big")
_IN_BINARY = "metrana_in_binary"  # an execution option
_NO_SEPARATOR: Expression = sa.literal_column("''")
_COPY_ROWS = 20_000  # at a time, so that other threads get their turn
_SCHEMA_OF_STORE = "(SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass('mt_version'))"


class Postgres(Database):
    dialect = PostgresDialect()
    holds_other_tables = True

    def engine(self, location: StoreLocation, mode: Mode, pool: Mapping[str, int]) -> sa.Engine:
        with needs_extra("postgres"):
            import psycopg  # noqa: F401
        url, reading = location.url.difference_update_query(["schema", "client_encoding"]), mode == "read"
        timeouts = {name: value for name, value in _TIMEOUTS.items() if name not in url.query}
        engine = sa.create_engine(
            url,
            connect_args={**timeouts, "client_encoding": "utf8", "prepare_threshold": None},
            # The run's lock orders writers, and each of their statements must see what the writer before committed.
            isolation_level="REPEATABLE READ" if reading else "READ COMMITTED",
            pool_pre_ping=reading,
            execution_options={"postgresql_readonly": True} if reading else {},
            **pool,
        )
        settings = {**_SETTINGS, **(_READING_SETTINGS if reading else {})}
        if location.schema is not None:
            settings["search_path"] = _identifier(location.schema)
        statement = "; ".join(f"SET LOCAL {name} = {value}" for name, value in settings.items())
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(statement))
        sa.event.listen(engine, "do_execute", _execute_in_binary)
        return engine

    def check_setup(self, connection: sa.Connection, location: StoreLocation) -> None:
        question = f"current_setting('server_encoding'), quote_ident(current_schema()), {_SCHEMA_OF_STORE}"
        encoding, first, actual = connection.exec_driver_sql(f"SELECT {question}").one()
        if actual not in (None, first):
            _warn(
                f"the store {location} is in the schema {actual}, although the search path begins with {first}. To "
                f"choose, add schema={actual} or schema={first} to the URL's parameters."
            )
        if encoding not in ("UTF8", "SQL_ASCII"):
            _warn(
                f"the database of {location} is in {encoding}. A name or a text that this encoding lacks will keep "
                "its batch, and all later ones, in the spool. Use a database in UTF8."
            )
        if (version := int((connection.dialect.server_version_info or (OLDEST_POSTGRES,))[0])) < OLDEST_POSTGRES:
            _warn(f"{location} is on Postgres {version}; metrana needs {OLDEST_POSTGRES} or later.")

    @contextlib.contextmanager
    def time_limit(self, connection: sa.Connection, seconds: float | None) -> Iterator[None]:
        if seconds is not None:
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {min(int(seconds * 1000) + 1, 2**31 - 1):d}")
        yield

    def is_timeout(self, error: sa.exc.DBAPIError) -> bool:
        return getattr(error.orig, "sqlstate", None) == "57014"

    def is_too_complex(self, error: sa.exc.DBAPIError) -> bool:
        return str(getattr(error.orig, "sqlstate", "")).startswith("54") or "number of parameters" in str(error.orig)

    def prepare(self, engine: sa.Engine, location: StoreLocation, migrate: Callable[[], None]) -> None:
        migrate()

    def lock_format(self, connection: sa.Connection, location: StoreLocation) -> None:
        connection.exec_driver_sql("SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_FORMAT_LOCK)))
        # New tables go to the first schema of the search path, and the store may be in a later one.
        path = f"coalesce({_SCHEMA_OF_STORE}, current_setting('search_path'))"
        connection.exec_driver_sql(f"SELECT set_config('search_path', {path}, true)")
        if location.schema is not None and not sa.inspect(connection).has_schema(location.schema):
            connection.exec_driver_sql(f"CREATE SCHEMA {_identifier(location.schema)}")

    def hold_table(self, connection: sa.Connection, name: str, *, alone: bool) -> None:
        connection.exec_driver_sql(f"LOCK TABLE {name} IN ACCESS {'EXCLUSIVE' if alone else 'SHARE'} MODE")

    def wait_for_creation(self, engine: sa.Engine, location: StoreLocation, created: Callable[[], bool]) -> None:
        with engine.connect() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(_FORMAT_LOCK)))

    def vacuum(self, engine: sa.Engine, location: StoreLocation) -> int:
        """CLUSTER rewrites a table as VACUUM FULL does, but within a transaction, to which the settings belong."""
        freed = 0
        for name in tables.metadata.tables:
            with engine.begin() as connection:
                size = sa.select(sa.func.pg_total_relation_size(sa.text(f"'{name}'")))
                freed += connection.execute(size).scalar_one()
                key = sa.inspect(connection).get_pk_constraint(name)["name"]
                rewrite = f"CLUSTER {name} USING {_identifier(key or '')}; ANALYZE {name}"
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '30s'; {rewrite}")
                freed -= connection.execute(size).scalar_one()
        return freed

    def stored_size(self, column: Expression) -> Expression:
        return sa.func.pg_column_size(column)

    def release_log(self, engine: sa.Engine) -> None:
        """The server recycles its log by itself."""

    def insert_rows(self, connection: sa.Connection, table: sa.Table, rows: Rows, tail: str) -> None:
        head = f"INSERT INTO {table.name} ({quoted(table, rows)}) SELECT * FROM "
        _execute_arrays(connection, table, head, rows, tail)

    def copy_rows(self, connection: sa.Connection, table: sa.Table, rows: Rows, tail: str) -> None:
        from psycopg.errors import UniqueViolation

        try:
            with connection.begin_nested() if tail else contextlib.nullcontext():
                _copy(connection, table, rows)
        except UniqueViolation:
            if not tail:
                raise
            self.insert_rows(connection, table, rows, tail)

    def delete_rows(self, connection: sa.Connection, table: sa.Table, keys: Rows) -> None:
        head = f"DELETE FROM {table.name} WHERE ({quoted(table, keys)}) IN (SELECT * FROM "
        _execute_arrays(connection, table, head, keys, ")")

    def read_rows(self, connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]:
        return list(map(tuple, connection.execute(statement).all()))

    def read_columns(self, connection: sa.Connection, statement: sa.SelectBase) -> list[NDArray[Any]]:
        """Each column of numbers comes as one binary value."""
        columns = list(statement.subquery().c)
        sent = connection.execute(sa.select(*map(_gathered, columns)), execution_options={_IN_BINARY: True}).one()
        return [_as_array(column, values) for column, values in zip(columns, sent, strict=True)]

    def read_floats_for_each(
        self, connection: sa.Connection, rows: sa.FromClause, search: sa.Select[Any], floats: Sequence[Expression]
    ) -> Floats:
        joined: Expression = functools.reduce(lambda left, right: left.op("||")(right), map(_float_bytes, floats))
        of_one = search.add_columns(joined)
        statement = sa.select(sa.func.string_agg(of_one.scalar_subquery(), _NO_SEPARATOR)).select_from(rows)
        return _as_array(floats[0], connection.scalar(statement, execution_options={_IN_BINARY: True}))


def _float_bytes(value: Expression) -> Expression:
    return sa.func.float8send(sa.func.coalesce(value, sa.literal_column("'NaN'")))


def _gathered(column: Expression) -> Expression:
    if isinstance(column.type, sa.Float):
        return sa.func.string_agg(_float_bytes(column), _NO_SEPARATOR)
    if isinstance(column.type, sa.Integer):
        return sa.func.string_agg(sa.func.int8send(column), _NO_SEPARATOR)
    if isinstance(column.type, sa.LargeBinary):
        return sa.func.string_agg(column, _NO_SEPARATOR)
    return sa.func.array_agg(column, type_=sa.types.NullType())


def _as_array(column: Expression, gathered: Any) -> NDArray[Any]:
    if isinstance(column.type, sa.LargeBinary):
        return np.frombuffer(gathered or b"", np.uint8)
    if not isinstance(column.type, sa.Float | sa.Integer):
        return np.array(gathered or [], dtype=object)
    number = "f8" if isinstance(column.type, sa.Float) else "i8"
    return np.frombuffer(gathered or b"", f">{number}").astype(number)


def _execute_in_binary(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
    """As text, a binary value would be spelled out in hexadecimal. False leaves the statement to SQLAlchemy."""
    if in_binary := _IN_BINARY in context.execution_options:
        cursor.execute(statement, parameters, binary=True)
    return in_binary


def _warn(message: str) -> None:
    warnings.warn(message, MetranaWarning, stacklevel=2)


def _identifier(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""').replace("%", "%%"))


def _type_name(connection: sa.Connection, column: sa.Column[Any]) -> str:
    return column.type.compile(connection.dialect).partition(" COLLATE")[0]


def _execute_arrays(connection: sa.Connection, table: sa.Table, head: str, rows: Rows, tail: str) -> None:
    arrays = ", ".join(f"%b::{_type_name(connection, table.c[name])}[]" for name in rows)
    connection.exec_driver_sql(f"{head}unnest({arrays}){tail}", tuple(map(as_list, rows.values())))


def _copy(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    driver: Any = connection.connection.driver_connection
    types = {name: _type_name(connection, table.c[name]) for name in rows}
    for start in range(0, len(next(iter(rows.values()))), _COPY_ROWS):
        names, data = encode_copy({name: (types[name], rows[name][start : start + _COPY_ROWS]) for name in rows})
        statement = f"COPY {table.name} ({quoted(table, names)}) FROM STDIN (FORMAT BINARY)"
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            copy.write(data)
