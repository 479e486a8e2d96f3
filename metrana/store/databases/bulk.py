"""Many rows in few statements.

`sqlite3` gives up the GIL for every row that it executes or fetches, and beside a busy thread getting it back takes
5 ms. So rows go in as multi-row VALUES, and come out joined into one text.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

Rows = Mapping[str, Any]  # a column's name -> its values, as a list or an array

_T = TypeVar("_T")
_STATEMENT_ROWS = (4096, 512, 64)  # few sizes, so that compiled statements are used again
_OLD_VARIABLE_LIMIT = 999
_COPY_TYPES = {"BIGINT": "int8", "INTEGER": "int4", "DOUBLE PRECISION": "float8"}


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Rows, on_conflict: str = "") -> None:
    """Insert rows given as columns. `on_conflict` is SQL that follows `ON CONFLICT (the key)`."""
    if not len(next(iter(rows.values()), ())):
        return
    names = ", ".join(f'"{name}"' for name in rows)
    head = f"INSERT INTO {table.name} ({names})"
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    tail = f" ON CONFLICT ({key}) {on_conflict}" if on_conflict else ""
    if connection.dialect.name == "postgresql":
        arrays = _postgres_arrays(connection, table, rows)
        connection.exec_driver_sql(f"{head} SELECT * FROM {arrays}{tail}", tuple(map(_as_list, rows.values())))
    else:
        _execute_values(connection, f"{head} VALUES ", list(rows.values()), tail)


def copy_rows(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    """Insert numbers and binary values by the fastest way. Postgres arrays must be in binary COPY form."""
    if connection.dialect.name != "postgresql":
        insert_rows(connection, table, rows)
        return
    names = ", ".join(f'"{name}"' for name in rows)
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(f"COPY {table.name} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types([_COPY_TYPES.get(_type_name(connection, table.c[name]), "bytea") for name in rows])
        for row in zip(*map(_as_list, rows.values()), strict=True):
            copy.write_row(row)


def delete_rows(connection: sa.Connection, table: sa.Table, keys: Rows) -> None:
    """Delete the rows that have these keys."""
    if not len(next(iter(keys.values()))):
        return
    head = f"DELETE FROM {table.name} WHERE ({', '.join(keys)}) IN (SELECT * FROM "
    if connection.dialect.name == "postgresql":
        arrays = _postgres_arrays(connection, table, keys)
        connection.exec_driver_sql(f"{head}{arrays})", tuple(map(_as_list, keys.values())))
    else:
        _execute_values(connection, f"{head}(VALUES ", list(keys.values()), "))")


def read_rows(connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]:
    """The rows, in no order, of a statement that selects integers and text, none of them NULL."""
    if connection.dialect.name == "postgresql":
        return [tuple(row) for row in connection.execute(statement)]
    columns = list(statement.subquery().c)
    is_text = [isinstance(column.type, sa.String) for column in columns]
    shown = [sa.func.hex(column) if text else column for column, text in zip(columns, is_text, strict=True)]
    row = sa.func.printf(",".join("%s" if text else "%d" for text in is_text), *shown)
    joined = connection.scalar(sa.select(sa.func.group_concat(row)))
    if joined is None:
        return []
    fields = joined.split(",")
    decoders = [_from_hex if text else int for text in is_text]
    return list(zip(*(map(decode, fields[i :: len(columns)]) for i, decode in enumerate(decoders)), strict=True))


def among(column: sa.ColumnElement[Any], ids: Iterable[int]) -> sa.ColumnElement[bool]:
    """`column IN (ids)` for any number of integers, which are written out so as to need no variables."""
    return column.op("IN", is_comparison=True)(sa.literal_column(f"({','.join(str(int(i)) for i in ids) or 'NULL'})"))


def in_groups(items: Sequence[_T], size: int = 900) -> Iterator[Sequence[_T]]:
    """Slices that are short enough to be bound in one statement on any SQLite."""
    return (items[start : start + size] for start in range(0, len(items), size))


def as_columns(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> dict[str, list[Any]]:
    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    return {name: list(column) for name, column in zip(names, columns, strict=True)}


def replacing(*names: str) -> str:
    """An `on_conflict` that takes the new values of these columns."""
    return "DO UPDATE SET " + ", ".join(f'"{name}" = excluded."{name}"' for name in names)


def replacing_older(table: sa.Table) -> str:
    """An `on_conflict` by which the row that was logged later wins."""
    names = [column.name for column in table.c if not column.primary_key]
    return f"{replacing(*names)} WHERE excluded.logged_at >= {table.name}.logged_at"


def _from_hex(text: str) -> str:
    return bytes.fromhex(text).decode()


def _as_list(column: Any) -> list[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else column


def _type_name(connection: sa.Connection, column: sa.Column[Any]) -> str:
    return column.type.compile(connection.dialect).partition(" COLLATE")[0]


def _postgres_arrays(connection: sa.Connection, table: sa.Table, rows: Rows) -> str:
    return f"unnest({', '.join(f'%b::{_type_name(connection, table.c[name])}[]' for name in rows)})"


def _literal(column: Any) -> str | None:
    """SQL for a column that is all NULL, 0 or 1, which saves binding it."""
    if not isinstance(column, np.ndarray):
        return "NULL" if column[0] is None and column.count(None) == len(column) else None
    if column.dtype.kind == "i" and len(column) > 64 and column[0] in (0, 1):
        return str(column[0]) if column.tobytes() == column[:1].tobytes() * len(column) else None
    return None


def _variable_limit(connection: sa.Connection) -> int:
    driver: Any = connection.connection.driver_connection
    if hasattr(driver, "getlimit"):
        return int(driver.getlimit(9))  # SQLITE_LIMIT_VARIABLE_NUMBER
    return 32766 if sqlite3.sqlite_version_info >= (3, 32) else _OLD_VARIABLE_LIMIT


def _execute_values(connection: sa.Connection, head: str, columns: list[Any], tail: str) -> None:
    count = len(columns[0])
    literals = [None, *map(_literal, columns[1:])]
    row = f"({','.join(literal or '?' for literal in literals)})"
    bound = [column for column, literal in zip(columns, literals, strict=True) if literal is None]
    most = _variable_limit(connection) // len(bound)
    sizes = [min(size, most) for size in _STATEMENT_ROWS]
    driver: Any = connection.connection.driver_connection
    start = 0
    while start < count:
        size = next((size for size in sizes if size <= count - start), count - start)
        parameters: list[Any] = [None] * (size * len(bound))
        for index, column in enumerate(bound):
            parameters[index :: len(bound)] = _as_list(column[start : start + size])
        driver.execute(f"{head}{','.join([row] * size)}{tail}", parameters)
        start += size
