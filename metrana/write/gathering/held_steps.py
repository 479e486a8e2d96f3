"""One episode's observations or actions, held as they came and reduced later, many episodes at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from metrana.model.aggregates import Aggregates
from metrana.model.arrays import Ints
from metrana.model.summaries import Bounds, SummaryLayout
from metrana.write.episodes.step_block import Result

# For each environment and name. More would take memory, and less would reduce long episodes in many small calls.
_MOST_HELD_BYTES = 65_536
_OBJECT_BYTES, _BYTES_OBJECT_BYTES = 128, 48  # that an array and a `bytes` take besides their contents

Packing = tuple[np.dtype, tuple[int, ...]]  # the type and the shape of arrays that are held as bytes

_FIRST = np.zeros(1, dtype=np.int64)


class HeldSteps:
    """Append a copy of each step's value to `values`, and call `fold` once it is longer than `room`.

    Attributes:
        folded: The aggregates of the earlier steps, if there are any.
        is_spoilt: Whether the values were not numbers of one shape, so that the episode gets no summary.
        packing: If there is one, `values` are the bytes of such arrays, which are quicker to make and to join.
    """

    __slots__ = ("bounds", "folded", "is_spoilt", "name", "packing", "room", "values")

    def __init__(self, name: Result, bounds: Bounds | None, example: Any, packing: Packing | None = None) -> None:
        self.name, self.bounds, self.packing = name, bounds, packing
        self.values: list[Any] = []
        self.room = _MOST_HELD_BYTES // (_OBJECT_BYTES + getattr(example, "nbytes", 0))
        self.folded: tuple[SummaryLayout, Aggregates] | None = None
        self.is_spoilt = False

    @property
    def weight(self) -> int:
        """About how many 8-byte values it takes."""
        if not self.values or type(first := self.values[0]) is int:
            return len(self.values)
        size = _BYTES_OBJECT_BYTES + len(first) if self.packing else _OBJECT_BYTES + getattr(first, "nbytes", 0)
        return len(self.values) * size // 8

    def unpack(self) -> None:
        """Hold arrays from now on, so that values of any kind may follow."""
        self.values, self.packing = list(_stacked(self.values, self.packing)), None

    def fold(self) -> None:
        values, self.values = self.values, []
        if not values or self.is_spoilt:
            return
        reduced = _reduced(self, values, _FIRST)
        if reduced is None or (self.folded is not None and self.folded[0] != reduced[0]):
            self.is_spoilt, self.folded = True, None
        elif self.folded is None:
            self.folded = reduced[0], Aggregates.empty(reduced[0], 1)
        if self.folded is not None and reduced is not None:
            self.folded[1].add(slice(None), reduced[1])


def aggregates_of(episodes: Iterable[tuple[int, HeldSteps]]) -> Iterator[tuple[SummaryLayout, Ints, Aggregates]]:
    """Each comes with its episode's index, and each result with the indexes of its rows."""
    alike: dict[tuple[Result, Bounds | None, Packing | None], list[tuple[int, HeldSteps]]] = defaultdict(list)
    apart: list[tuple[int, HeldSteps]] = []
    for index, held in episodes:
        is_plain = held.values and held.folded is None and not held.is_spoilt
        (alike[held.name, held.bounds, held.packing] if is_plain else apart).append((index, held))
    for group in alike.values():
        indexes, each = zip(*group, strict=True)
        starts = np.cumsum([0, *(len(held.values) for held in each[:-1])])
        if reduced := _reduced(each[0], list(chain.from_iterable(held.values for held in each)), starts):
            yield reduced[0], np.array(indexes), reduced[1]
        else:
            apart += group
    for index, held in apart:
        held.fold()
        if held.folded is not None:
            yield held.folded[0], np.array([index]), held.folded[1]


def _reduced(held: HeldSteps, values: list[Any], starts: Ints) -> tuple[SummaryLayout, Aggregates] | None:
    try:
        steps = _stacked(values, held.packing)
    except ValueError:  # their shapes differ
        return None
    if steps.dtype.kind not in "biuf" or not steps.size:
        return None
    layout = SummaryLayout.of(*held.name, steps.shape[1:], steps.dtype == np.uint8, held.bounds)
    return layout, Aggregates.of_runs(layout, steps, starts)


def _stacked(values: list[Any], packing: Packing | None) -> np.ndarray:
    if packing is None:
        return np.array(values)
    return np.frombuffer(b"".join(values), packing[0]).reshape(len(values), *packing[1])
