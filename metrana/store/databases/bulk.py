"""Many rows in few statements. Rows are given as columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats
from metrana.store.databases.database import Rows, quoted
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import Expression

_T = TypeVar("_T")


def insert_rows(
    connection: sa.Connection, table: sa.Table, rows: Rows, on_conflict: str = "", *, key: Sequence[str] = ()
) -> None:
    """`on_conflict` is SQL that follows `ON CONFLICT (key)`. The default key is the primary one."""
    if _has_any(rows):
        database_of(connection).insert_rows(connection, table, rows, _conflict_clause(table, on_conflict, key))


def copy_rows(connection: sa.Connection, table: sa.Table, rows: Rows, on_conflict: str = "") -> None:
    """As `insert_rows`, but quicker on Postgres as long as no row conflicts. Arrays must be in binary COPY form."""
    if _has_any(rows):
        database_of(connection).copy_rows(connection, table, rows, _conflict_clause(table, on_conflict))


def delete_rows(connection: sa.Connection, table: sa.Table, keys: Rows) -> None:
    """Delete the rows that have these keys."""
    if _has_any(keys):
        database_of(connection).delete_rows(connection, table, keys)


def read_rows(connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]:
    """The rows, in no order, of a statement that selects only integers and text. It is quick beside a busy thread."""
    return database_of(connection).read_rows(connection, statement)


def read_columns(connection: sa.Connection, statement: sa.SelectBase) -> list[NDArray[Any]]:
    """An array for each selected column, of rows in no order. It takes about 100 bytes a value while it works.

    A column's SQL type decides. Integers must not be NULL. Floats are exact but for the sign of 0, and NaN for NULL.
    Binary values come end to end, as bytes. Any other type gives Python's strings or integers. Fence a statement whose
    floats take long to compute, or SQLite computes each several times.
    """
    return database_of(connection).read_columns(connection, statement)


def aggregate_for_each(
    connection: sa.Connection,
    rows: sa.FromClause,
    index: Expression,
    search: sa.Select[Any],
    aggregates: Sequence[Expression],
) -> Floats:
    """For each of `rows`, the aggregates of what a correlated search finds, with NaN for NULL.

    `index` numbers the rows from 0. A join with GROUP BY would give the same, but both databases would sort it first.
    """
    floats = [sa.cast(column, sa.Double) for column in (index, *aggregates)]
    table = database_of(connection).read_floats_for_each(connection, rows, search, floats).reshape(-1, len(floats))
    return table[np.argsort(table[:, 0]), 1:]


def in_batches(connection: sa.Connection, statement: sa.Select[Any], size: int) -> Iterator[Sequence[Any]]:
    """A statement's rows, `size` at a time, in bounded memory."""
    with connection.execute(statement, execution_options={"yield_per": size}) as result:
        yield from result.partitions(size)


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


def _has_any(rows: Rows) -> bool:
    return len(next(iter(rows.values()), ())) > 0


def _conflict_clause(table: sa.Table, action: str, key: Sequence[str] = ()) -> str:
    return f" ON CONFLICT ({quoted(table, key or table.primary_key.columns.keys())}) {action}" if action else ""
