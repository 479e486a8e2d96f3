"""Integers from Python as the rows of a statement."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from metrana.model.arrays import Ints

# From a table of integers to a statement that selects integers, none NULL. It must depend on nothing else.
Search = Callable[[sa.FromClause], sa.Select[Any]]

_ROWS_PER_STATEMENT = 10_000  # more would take fewer statements, each with a longer text to parse
_PLACEHOLDER = "THE_LISTED_ROWS"


class _Uncached(sa.TextClause):
    inherit_cache = False  # no two are alike, and each may be large


class _Listed(_Uncached):
    inherit_cache = False
    arrays: tuple[Ints, ...]


@compiles(_Listed)
def _as_values(rows: _Listed, *_: object, **__: object) -> str:
    return _values(rows.arrays)


@compiles(_Listed, "postgresql")
def _as_arrays(rows: _Listed, *_: object, **__: object) -> str:
    """Postgres parses arrays ten times as quickly as VALUES."""
    arrays = ", ".join(f"'{{{str(column.tolist())[1:-1]}}}'::bigint[]" for column in rows.arrays)
    names = ", ".join(f"column{place + 1}" for place in range(len(rows.arrays)))
    return f"SELECT * FROM unnest({arrays}) AS listed({names})"


def listed(*columns: Ints) -> sa.Subquery:
    """A table of one row at least. Its numbers are written out, since both databases limit parameters."""
    rows = _Listed("")
    rows.arrays = tuple(np.asarray(column, dtype=np.int64) for column in columns)
    return _rows_of(rows, len(columns)).subquery()


def in_lists(*columns: Ints) -> Iterator[sa.Subquery]:
    """Any number of rows, as tables for a statement each."""
    return (listed(*part) for part in _in_parts(columns))


def search_listed(connection: sa.Connection, search: Search, *columns: Ints) -> Ints:
    """What a search finds for these rows, in no order, with a row of the array for each selected column.

    Its SQL is built only once, since that takes longer than all the rest of a small batch.
    """
    dialect: Any = type(connection.dialect)
    before, after, width = _compiled(search, len(columns), dialect)
    texts = (connection.exec_driver_sql(before + _values(part) + after).scalar() for part in _in_parts(columns))
    return np.fromstring(",".join(filter(None, texts)), np.int64, sep=",").reshape(-1, width).T


@functools.lru_cache(maxsize=64)
def _compiled(search: Search, width: int, dialect: type[sa.Dialect]) -> tuple[str, str, int]:
    selected = search(_rows_of(_Uncached(_PLACEHOLDER), width).subquery()).subquery().c
    # All in one text, since `sqlite3` gives up the GIL for every row that it fetches.
    texts: list[Any] = [sa.cast(column, sa.Text) for column in selected]
    comma: Any = sa.literal_column("','", sa.Text)  # SQLAlchemy 2.0 would leave a parameter here, even if asked not to
    row = functools.reduce(lambda left, right: left + comma + right, texts)
    text = sa.select(sa.func.aggregate_strings(row, comma)).compile(
        dialect=dialect(), compile_kwargs={"literal_binds": True}
    )
    before, after = str(text).split(_PLACEHOLDER)
    return before, after, len(selected)


def _rows_of(rows: sa.TextClause, width: int) -> sa.TextualSelect:
    """Both databases give the columns of VALUES these names."""
    return rows.columns(*(sa.column(f"column{place}", sa.BigInteger) for place in range(1, width + 1)))


def _values(columns: tuple[Ints, ...]) -> str:
    row = f"({','.join(['%d'] * len(columns))})"
    return "VALUES " + ",".join([row] * len(columns[0])) % tuple(np.stack(columns, axis=1).ravel().tolist())


def _in_parts(columns: tuple[Ints, ...]) -> Iterator[tuple[Ints, ...]]:
    for start in range(0, len(columns[0]), _ROWS_PER_STATEMENT):
        yield tuple(column[start : start + _ROWS_PER_STATEMENT] for column in columns)
