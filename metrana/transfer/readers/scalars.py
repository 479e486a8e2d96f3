"""What the readers of logs that come one value at a time share."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from metrana.model.limits import MAX_ATTRIBUTE_NESTING, MAX_POSITION
from metrana.transfer import points
from metrana.transfer.points import NO_TIME, POINT, Chunk


class Pending(list[tuple[int, int, int, int, int, int, float, int]]):
    """Points as tuples in the order of POINT's fields."""

    @property
    def is_full(self) -> bool:
        return len(self) >= points.CHUNK_POINTS // 4

    def drain(self) -> Chunk:
        chunk = np.array(self, dtype=POINT)
        self.clear()
        return chunk


def leaves(name: str, value: Any, *, into_lists: bool, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The plain values inside a JSON value, with their keys joined by `/`."""
    if isinstance(value, Mapping) or (into_lists and isinstance(value, list)):
        if depth < MAX_ATTRIBUTE_NESTING:
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from leaves(f"{name}/{key}" if name else str(key), inner, into_lists=into_lists, depth=depth + 1)
    else:
        yield name, value


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return np.inf if number > 0 else -np.inf


def milliseconds(seconds: Any) -> int:
    is_time = isinstance(seconds, int | float) and 0 < seconds * 1000 <= MAX_POSITION
    return round(seconds * 1000) if is_time else NO_TIME
