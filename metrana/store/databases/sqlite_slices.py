"""Statistics of a part of a segment's values, as functions for SQLite."""

import math
import sqlite3
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

from metrana.store.sparse import lengthen_one


def register(connection: sqlite3.Connection) -> None:
    """Give a SQLite connection the functions that `SqliteDialect.slice_statistic` calls."""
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
