"""Functions that a reading connection adds to SQLite. `postgres_dialect.py` gives their Postgres equivalents."""

import math
import sqlite3
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from metrana.store.databases import sqlite_columns, sqlite_slices
from metrana.store.tables import HUGE

SHRINK = 2.0**-600  # brings any float to where its square is finite


def register(connection: sqlite3.Connection) -> None:
    """Make the functions available on this connection."""
    sqlite_slices.register(connection)
    sqlite_columns.register(connection)
    connection.create_function("metrana_quantile", 2, _quantile)
    connection.create_function("metrana_float", 1, _float)
    aggregates: dict[str, tuple[int, Any]] = {
        "first": (3, _First),
        "last": (3, _Last),
        "pooled_std": (4, _PooledStd),
        "std": (1, _Std),
        "sorted": (1, _Sorted),
    }
    for name, (arguments, aggregate) in aggregates.items():
        connection.create_aggregate(f"metrana_{name}", arguments, aggregate)


def _float(data: bytes | None) -> float | None:
    """SQLite turns a NaN into NULL."""
    return struct.unpack(">f" if len(data) == 4 else ">d", data)[0] if data else None


class _First:
    def __init__(self) -> None:
        self.rows: list[tuple[int, int, float]] = []

    def step(self, episode: int, env_step: int, value: float | None) -> None:
        if value is not None:
            self.rows.append((episode, env_step, value))

    def finalize(self) -> float | None:
        return min(self.rows)[2] if self.rows else None


class _Last(_First):
    def finalize(self) -> float | None:
        return max(self.rows)[2] if self.rows else None


class _PooledStd:
    """The sample deviation of points that are known only by (count, low, excess, m2) of their parts."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, float, float, float]] = []

    def step(self, count: int, low: float, excess: float, m2: float) -> None:
        if count:
            self.parts.append((count, low, excess, m2))

    def finalize(self) -> float | None:
        points = sum([part[0] for part in self.parts])
        if points < 2:
            return None
        lows = [part[1] for part in self.parts]
        scale = _scale_for(lows)
        origin = min(lows) * scale
        means = [(count, low * scale - origin + excess * scale / count) for count, low, excess, _ in self.parts]
        mean = sum([count * part for count, part in means]) / points
        between = sum([count * (part - mean) * (part - mean) for count, part in means])
        within = sum([part[3] for part in self.parts]) * scale * scale
        return math.sqrt((between + within) / (points - 1)) / scale


def _scale_for(values: Sequence[float]) -> float:
    return SHRINK if max(values) > HUGE or min(values) < -HUGE else 1.0


class _Values(list[Any]):
    step = list.append  # no Python frame for each row

    def present(self) -> list[float]:
        return [value for value in self if value is not None]


class _Std(_Values):
    def finalize(self) -> float | None:
        values = self.present()
        if len(values) < 2:
            return None
        scale = _scale_for(values)
        origin = min(values) * scale
        shifted = [value * scale - origin for value in values]
        mean = sum(shifted) / len(values)
        return math.sqrt(sum([(value - mean) * (value - mean) for value in shifted]) / (len(values) - 1)) / scale


class _Sorted(_Values):
    def finalize(self) -> bytes | None:
        values = np.array(self, dtype=np.float64)  # NULL becomes NaN
        return np.sort(values[~np.isnan(values)]).tobytes() or None


def _quantile(packed: bytes | None, percent: int) -> float | None:
    """Of the values that `_Sorted` gave."""
    if packed is None:
        return None
    values = memoryview(packed).cast("d")
    below, hundredths = divmod((len(values) - 1) * percent, 100)
    if hundredths == 0 or values[below] == values[below + 1]:
        return values[below]
    return values[below] * (1 - hundredths / 100) + values[below + 1] * (hundredths / 100)
