"""Points as columns: the form in which steps reach the store, and in which points of every scale leave it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.model.arrays import Flags, Floats, Ints, join_arrays

# A *stream* is one series in one environment. Its *code* is a number for each of the two, in one integer.
SERIES_SHIFT = 34  # bits for the environment, which leaves 29 for the series
ENVIRONMENT_MASK = 2**SERIES_SHIFT - 1


class Points(NamedTuple):
    """On the way to the store, `value` may be `[N, S]`: the values of S series that share these positions."""

    stream: Ints  # codes, made of the store's ids unless these are the points of a `NamedPoints`
    episode: Ints
    env_step: Ints
    rl_step: Ints
    timestamp: Ints
    value: Floats

    def take(self, selection: slice | Ints | Flags) -> "Points":
        if isinstance(selection, slice):
            return Points._make(column[selection] for column in self)
        indexes = selection.nonzero()[0] if selection.dtype == bool else selection
        return Points._make(column.take(indexes, axis=0) for column in self)

    def in_series(self, series_ids: Ints | int) -> "Points":
        """For points whose codes so far hold only their environments' ids."""
        return self._replace(stream=self.stream | series_ids << SERIES_SHIFT)

    @property
    def series_id(self) -> Ints:
        return self.stream >> SERIES_SHIFT

    @property
    def environment_id(self) -> Ints:
        return self.stream & ENVIRONMENT_MASK

    @property
    def width(self) -> int:
        return self.value.shape[1] if self.value.ndim == 2 else 1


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


def no_points() -> Points:
    nothing = np.empty(0, dtype=np.int64)
    return Points(nothing, nothing, nothing, nothing, nothing, np.empty(0))


def concatenate(parts: Iterable[Points]) -> Points:
    """The columns cannot be written to."""
    return Points(*(join_arrays(column) for column in zip(*parts, strict=True)))


def joined_columns(entries: list[tuple[Any, ...]]) -> list[Any]:
    """The columns of buffer entries whose fields are the bytes of int64 columns, then of a float64 one."""
    *integers, values = (b"".join(pieces) for pieces in list(zip(*entries, strict=True))[2:])
    entries.clear()
    return [*(np.frombuffer(column, np.int64) for column in integers), np.frombuffer(values, np.float64)]


def grouped(points: Points) -> Points:
    """The points with each stream's together, their order otherwise kept."""
    keys = points.stream
    if (keys[1:] >= keys[:-1]).all():
        return points
    if (span := keys - keys.min()).max() < 2**16:
        keys = span.astype(np.uint16)  # which NumPy sorts in linear time
    return points.take(np.argsort(keys, kind="stable"))


def first_out_of_order(points: Points) -> int | None:
    """The first point that fails to advance in (episode, env_step), or goes back in RL step, in its stream."""
    episode, env_step, rl_step = points.episode, points.env_step, points.rl_step
    advances = (episode[1:] > episode[:-1]) | ((episode[1:] == episode[:-1]) & (env_step[1:] > env_step[:-1]))
    advances &= rl_step[1:] >= rl_step[:-1]
    advances |= points.stream[1:] != points.stream[:-1]
    return None if advances.all() else int(advances.argmin()) + 1
