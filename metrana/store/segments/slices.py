"""Statistics of a part of a segment's values, in SQL."""

import math
import sqlite3
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import sqlalchemy as sa

from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, Template
from metrana.store.segments.sparse import MASK_BITS, lengthen_one

# In these templates {0} and {1} are the two columns of values, {2} and {3} the slice's ends, and {4} the size.
_POSTGRES_SLICE = (
    "(SELECT {statistic} FROM (SELECT v, place, min(v) OVER () AS low FROM {points} AS points(v, place) "
    "WHERE abs(v) < 'Infinity') AS finite)"
)
_POSTGRES_FULL = "unnest(coalesce({0}[{2} + 1:{3}]::float8[], {1}[{2} + 1:{3}])) WITH ORDINALITY"
_POSTGRES_BIT = f"(a[2 + i / {MASK_BITS}]::int >> mod(i, {MASK_BITS})) & 1 = 1"
_POSTGRES_SHORT = (  # `sparse.py` describes the form
    f"(SELECT a[CASE WHEN {_POSTGRES_BIT} THEN CASE WHEN cardinality(a) = words + 2 THEN words + 2 ELSE 1 + words + "
    f"(SELECT count(*) FROM generate_series(0, at.i) AS earlier(i) WHERE {_POSTGRES_BIT}) END ELSE 1 END], i "
    f"FROM (SELECT coalesce({{0}}::float8[], {{1}}) AS a, ({{4}} - 1) / {MASK_BITS} + 1 AS words OFFSET 0) AS short, "
    "generate_series({2}, {3} - 1) AS at(i))"
)
_POSTGRES_SLICE_STATISTICS = {
    "count": "count(v)",
    "total": "sum(v)",
    "low": "min(v)",
    "high": "max(v)",
    "excess": "sum(v - low)",
    "m2": "var_pop(v - low) * count(v)",
    "first": "(array_agg(v ORDER BY place))[1]",
    "last": "(array_agg(v ORDER BY place DESC))[1]",
}


def slice_statistic(
    dialect: Dialect, name: str, segment: sa.FromClause, start: Expression, stop: Expression
) -> Expression:
    """A statistic of the finite ones among a segment's points `start` to `stop - 1`; NULL or 0 if there is none."""
    c = segment.c
    if dialect.name == "postgresql":
        short, full = (
            _POSTGRES_SLICE.format(statistic=_POSTGRES_SLICE_STATISTICS[name], points=points)
            for points in (_POSTGRES_SHORT, _POSTGRES_FULL)
        )
        template = f"CASE WHEN coalesce(cardinality({{0}}), cardinality({{1}})) < {{4}} THEN {short} ELSE {full} END"
        return Template(template, c.values32, c.values64, sa.cast(start, sa.Integer), sa.cast(stop, sa.Integer), c.size)
    function = getattr(sa.func, f"metrana_slice_{name}")
    return function(sa.func.coalesce(c.values32, c.values64), c.size, c.non_finite, start, stop, type_=sa.Double)


def register(connection: sqlite3.Connection) -> None:
    """Give a SQLite connection the functions that `slice_statistic` calls."""
    for name, statistic in _SLICE_STATISTICS.items():
        connection.create_function(f"metrana_slice_{name}", 5, _over_slice(statistic))


def _excess(values: Sequence[float]) -> float:
    low = min(values)
    return sum([value - low for value in values])


def _m2(values: Sequence[float]) -> float:
    low, mean = min(values), _excess(values) / len(values)
    return sum([(value - low - mean) ** 2 for value in values])


_SLICE_STATISTICS: dict[str, Callable[[Sequence[float]], float]] = {
    "count": len,
    "total": sum,
    "low": min,
    "high": max,
    "excess": _excess,
    "m2": _m2,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


@lru_cache(maxsize=1024)
def _reader(count: int, width: int) -> Callable[[bytes, int], tuple[float, ...]]:
    return struct.Struct(f"<{count}{'f' if width == 4 else 'd'}").unpack_from


@lru_cache(maxsize=4)  # a segment's slices are asked for one after another
def _short_values(packed: bytes, size: int) -> list[float]:
    width = packed[-1]
    return lengthen_one(_reader(len(packed) // width, width)(packed, 0), size)


def _over_slice(statistic: Callable[[Sequence[float]], float]) -> Callable[..., float | None]:
    def function(packed: bytes, size: int, non_finite: int, start: int, stop: int) -> float | None:
        values: Sequence[float]
        if len(packed) % 4:
            values = _short_values(packed, size)[start:stop]
        else:
            width = len(packed) // size
            values = _reader(stop - start, width)(packed, start * width)
        if non_finite:
            values = list(filter(math.isfinite, values))
        return statistic(values) if values else None

    return function
