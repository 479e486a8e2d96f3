"""Integers from Python as the rows of a statement."""

from collections.abc import Iterator

import numpy as np
import sqlalchemy as sa

from metrana.store.records.columns import Ints

_ROWS_PER_STATEMENT = 10_000


class _Uncached(sa.TextClause):
    inherit_cache = False  # no two are alike, and each may be large


def listed(*columns: Ints) -> sa.Subquery:
    """A table of one row at least. Its numbers are written out, since both databases limit parameters."""
    row = f"({','.join(['%d'] * len(columns))})"
    text = ",".join([row] * len(columns[0])) % tuple(np.stack(columns, axis=1).ravel().tolist())
    names = (sa.column(f"column{place}", sa.BigInteger) for place in range(1, len(columns) + 1))
    return _Uncached(f"VALUES {text}").columns(*names).subquery()


def in_lists(*columns: Ints) -> Iterator[sa.Subquery]:
    """Any number of rows, as tables for a statement each."""
    for start in range(0, len(columns[0]), _ROWS_PER_STATEMENT):
        yield listed(*(column[start : start + _ROWS_PER_STATEMENT] for column in columns))
