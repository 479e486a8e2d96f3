"""Points as columns, the form in which they enter and leave segments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Points(NamedTuple):
    """Points of one series. Each environment's stand together, in the order in which they were logged."""

    environment: Ints
    episode: Ints
    env_step: Ints
    rl_step: Ints
    timestamp: Ints
    value: Floats

    def take(self, selection: Any) -> "Points":
        return Points(*(column[selection] for column in self))


def split_values(values: Floats) -> tuple[list[float | None], list[int | None]]:
    """The `value` and `bits` columns of plain point rows."""
    plain: list[float | None] = values.tolist()
    bits: list[int | None] = [None] * len(plain)
    is_nan = np.isnan(values)
    for index in np.flatnonzero(is_nan | ((values == 0) & np.signbit(values))).tolist():
        bits[index] = int(values.view(np.int64)[index])
        plain[index] = None if is_nan[index] else 0.0
    return plain, bits


def join_values(plain: Sequence[float | None], bits: Sequence[int | None]) -> Floats:
    """The inverse of `split_values`."""
    values = np.array(plain, dtype=np.float64)
    for index, pattern in enumerate(bits):
        if pattern is not None:
            values.view(np.int64)[index] = pattern
    return values
