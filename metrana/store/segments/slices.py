"""Statistics of a part of a segment's values, in SQL."""

import math
import sqlite3
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import sqlalchemy as sa

from metrana.store.databases.dialects import Dialect, Expression, _Template

_POSTGRES_SLICE = (
    "(SELECT {statistic} FROM (SELECT v, place, min(v) OVER () AS low FROM "
    "unnest(coalesce({{0}}[{{2}} + 1:{{3}}]::float8[], {{1}}[{{2}} + 1:{{3}}])) WITH ORDINALITY AS points(v, place) "
    "WHERE abs(v) < 'Infinity') AS finite)"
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
        template = _POSTGRES_SLICE.format(statistic=_POSTGRES_SLICE_STATISTICS[name])
        return _Template(template, c.values32, c.values64, sa.cast(start, sa.Integer), sa.cast(stop, sa.Integer))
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


def _over_slice(statistic: Callable[[Sequence[float]], float]) -> Callable[..., float | None]:
    def function(packed: bytes, size: int, non_finite: int, start: int, stop: int) -> float | None:
        width = len(packed) // size
        values: Sequence[float] = _reader(stop - start, width)(packed, start * width)
        if non_finite:
            values = list(filter(math.isfinite, values))
        return statistic(values) if values else None

    return function
