"""Joins whose plan we choose, and aliases for them. A store has no statistics that planners could trust."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from metrana.store.databases.expressions import Expression, unindexed
from metrana.store.tables import numbers


class _OrderedJoin(sa.Join):
    inherit_cache = True


def join_in_order(left: sa.FromClause, table: sa.FromClause, *conditions: Expression) -> sa.FromClause:
    """An inner join that searches a table for each row of `left`."""
    return _OrderedJoin(left, table, sa.and_(*conditions))


class _KeyedJoin(sa.Join):
    inherit_cache = True


def join_by_keys(
    left: sa.FromClause, computed: sa.Subquery, keys: Mapping[str, Expression], *, outer: bool = False
) -> sa.FromClause:
    """A join on a subquery's integer keys that is never quadratic. On Postgres a setting sees to that."""
    on = sa.and_(*(computed.c[name] == unindexed(value) for name, value in keys.items()))
    return _KeyedJoin(left, computed, on, isouter=outer)


def _sides(join: sa.Join, compiler: Any, options: dict[str, Any]) -> tuple[str, str, str]:
    options.pop("asfrom", None)
    if linter := options.get("from_linter"):
        linter.edges.update((left, right) for left in join.left._from_objects for right in join.right._from_objects)
    left, right = (compiler.process(side, asfrom=True, **options) for side in (join.left, join.right))
    return left, right, compiler.process(join.onclause, **options)


@compiles(_OrderedJoin, "sqlite")
def _ordered_on_sqlite(join: _OrderedJoin, compiler: Any, **options: Any) -> str:
    return "{} CROSS JOIN {} ON {}".format(*_sides(join, compiler, options))


@compiles(_OrderedJoin, "postgresql")
def _ordered_on_postgres(join: _OrderedJoin, compiler: Any, **options: Any) -> str:
    left, right, on = _sides(join, compiler, options)
    return f"{left} CROSS JOIN LATERAL (SELECT * FROM {right} WHERE {on} OFFSET 0) AS {right.split()[-1]}"


@compiles(_KeyedJoin, "sqlite")
def _keyed_on_sqlite(join: _KeyedJoin, compiler: Any, **options: Any) -> str:
    return indexed_join(*_sides(join, compiler, options), width=len(join.right.c), outer=join.isouter)


def indexed_join(left: str, right: str, on: str, *, width: int, outer: bool) -> str:
    """A join for which SQLite builds an index on `right`, a subquery of `width` columns.

    SQLite has no hint for that, and does it only if it expects many rows on both sides, so each side gains a branch
    that looks large and is empty. `sqlite_database.py` checks that this works with the SQLite at hand.
    """

    def padded(rows: str, width: int) -> str:
        nothing = f"SELECT {', '.join(['NULL'] * width)} FROM {numbers.name} AS a, {numbers.name} AS b WHERE 0"
        return f"({rows} UNION ALL {nothing} LIMIT -1 OFFSET 0)"

    inner = f"{padded(f'SELECT * FROM {right}', width)} AS {right.split()[-1]}"
    return f"{left} CROSS JOIN {padded('SELECT 1', 1)} {'LEFT' if outer else 'CROSS'} JOIN {inner} ON {on}"


_taken: ContextVar[Counter[sa.Table] | None] = ContextVar("aliases_taken", default=None)


@contextmanager
def reusing_aliases() -> Iterator[None]:
    """The aliases of one block all differ, but another block gets the same ones: do not combine their statements."""
    token = _taken.set(Counter())
    try:
        yield
    finally:
        _taken.reset(token)


def alias_of(table: sa.Table) -> sa.FromClause:
    """As `table.alias()`, but reused from call to call: copying its columns is much of a small query's time."""
    if (taken := _taken.get()) is None:
        return table.alias()
    taken[table] += 1
    return _numbered(table, taken[table])


@lru_cache(maxsize=1024)
def _numbered(table: sa.Table, _number: int) -> sa.FromClause:
    alias = table.alias()
    alias.c.keys()  # makes the columns now, before other threads share it
    return alias
