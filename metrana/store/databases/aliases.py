"""Aliases of tables that serve one call after another.

SQLAlchemy copies every column of a table for each alias, which is much of the time that a small query takes.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import sqlalchemy as sa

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
    """As `table.alias()`."""
    if (taken := _taken.get()) is None:
        return table.alias()
    taken[table] += 1
    return _numbered(table, taken[table])


@lru_cache(maxsize=1024)
def _numbered(table: sa.Table, _number: int) -> sa.FromClause:
    alias = table.alias()
    alias.c.keys()  # makes the columns now, before other threads share it
    return alias
