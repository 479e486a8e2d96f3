"""Aggregates of observations or actions over some steps, from which an episode's summary is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.summaries import SummaryLayout

Rows = slice | Ints | np.ndarray

# How each column is combined, and what it holds before any step: the least, the greatest, then up to three sums.
_COMBINE = (np.minimum, np.maximum, np.add, np.add, np.add)
EMPTY = (np.inf, -np.inf, 0.0, 0.0, 0.0)

_CACHED_BYTES = 3_000_000  # reduced at a time: more would leave the processor's cache, and less take more calls
_LARGE_RUN = 1500  # values, from which a call for each run of steps is quicker than one `reduceat`


@dataclass(slots=True)
class Aggregates:
    """A row for each of some episodes, or parts of episodes. A NaN in a step stays a NaN in its component.

    Attributes:
        counts: The steps of each row.
        columns: An array `[rows, components]` for each of the layout's statistics: the least values, the greatest, the
            sums, the sums of squares and the counts of steps at a bound. Sums are float64. The others are float32
            where that is exact.
    """

    counts: Ints
    columns: list[np.ndarray]

    @classmethod
    def empty(cls, layout: SummaryLayout, rows: int) -> "Aggregates":
        shape, kinds = (rows, layout.width), range(len(layout.statistics))
        columns = [np.full(shape, EMPTY[kind], np.float32 if kind < 2 else np.float64) for kind in kinds]
        return cls(np.zeros(rows, dtype=np.int64), columns)

    @classmethod
    def of_steps(cls, layout: SummaryLayout, values: np.ndarray) -> "Aggregates":
        """A row for each step of `[steps, ...]`. It may share their memory, and is only to be read."""
        flat, counts = values.reshape(len(values), -1), np.ones(len(values), dtype=np.int64)
        with np.errstate(all="ignore"):  # a NaN is data, and not our warning to give
            if layout.is_image:
                columns = [flat.min(axis=1), flat.max(axis=1), flat.mean(axis=1, dtype=np.float64)]
                return cls(counts, [column[:, None] for column in columns])
            columns = [flat, flat, flat]
            if "std" in layout.statistics:
                columns.append(np.square(flat, dtype=np.float64))
            if layout.bounds:
                # In the action's own type, since an action that was clipped to 0.1 as a float32 is not 0.1.
                low, high = np.array(layout.bounds, flat.dtype if flat.dtype.kind == "f" else np.float64)
                columns.append((flat <= low) | (flat >= high))
        return cls(counts, columns)

    @classmethod
    def of_runs(cls, layout: SummaryLayout, values: np.ndarray, starts: Ints) -> "Aggregates":
        """A row for each run of consecutive steps of `[steps, ...]`, from one of `starts` to the next."""
        steps = cls.of_steps(layout, values)
        if len(starts) == len(values):
            return steps
        columns, edges = [], [*starts.tolist(), len(values)]
        with np.errstate(all="ignore"):
            for combine, column in zip(_COMBINE, steps.columns, strict=False):
                dtype = np.float64 if combine is np.add else None
                if len(starts) == 1 or column.size >= _LARGE_RUN * len(starts):
                    runs = [combine.reduce(column[start:stop], 0, dtype) for start, stop in pairwise(edges)]
                    columns.append(np.array(runs))
                else:
                    columns.append(combine.reduceat(column, starts, axis=0, dtype=dtype))
        return cls(np.diff(edges), columns)

    @classmethod
    def joined(cls, parts: Sequence["Aggregates"]) -> "Aggregates":
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(np.concatenate([part.counts for part in parts]), list(map(np.concatenate, columns)))

    def take(self, rows: Rows) -> "Aggregates":
        """A copy of some rows."""
        rows = np.arange(len(self.counts))[rows] if isinstance(rows, slice) else rows
        return Aggregates(self.counts[rows], [column[rows] for column in self.columns])

    def clear(self, rows: Rows) -> None:
        self.counts[rows] = 0
        for column, empty in zip(self.columns, EMPTY, strict=False):
            column[rows] = empty

    def put(self, rows: Rows, other: "Aggregates") -> None:
        self._widen_for(other)
        self.counts[rows] = other.counts
        for column, given in zip(self.columns, other.columns, strict=True):
            column[rows] = given

    def add(self, rows: Rows, other: "Aggregates") -> None:
        """Combine each row of `other` into one of these, which are distinct."""
        self._widen_for(other)
        self.counts[rows] += other.counts
        with np.errstate(all="ignore"):
            for combine, column, given in zip(_COMBINE, self.columns, other.columns, strict=False):
                if isinstance(rows, slice):
                    combine(column[rows], given, out=column[rows])
                else:
                    column[rows] = combine(column[rows], given)

    def add_columns(self, rows: slice, layout: SummaryLayout, values: np.ndarray) -> None:
        """Combine each column of `[T, N, ...]` into one of these rows. T must be small, as for `_reduced_columns`."""
        if not np.can_cast(values.dtype, np.float32):
            self._widen()
        self.counts[rows] += len(values)
        copies = 8 if "std" in layout.statistics else 1  # an action is also held as float64, and compared
        at_once = max(_CACHED_BYTES // (values[:, 0].nbytes * copies), 1)
        bounds = np.array(layout.bounds or (), values.dtype if values.dtype.kind == "f" else np.float64)
        bounds = np.repeat(bounds[:, None], min(at_once, values.shape[1]), axis=1)  # a narrow broadcast is slow
        columns = [column[rows] for column in self.columns]
        with np.errstate(all="ignore"):
            for start in range(0, values.shape[1], at_once):
                some = slice(start, start + at_once)
                parts = _reduced_columns(layout, values[:, some], bounds)
                for combine, column, part in zip(_COMBINE, columns, parts, strict=False):
                    combine(column[some], part, out=column[some])

    def has_nan(self) -> np.ndarray:
        return np.isnan(self.columns[0]).any(axis=1)

    def has_non_finite(self) -> np.ndarray:
        return (self.counts > 0) & ~(np.isfinite(self.columns[0]) & np.isfinite(self.columns[1])).all(axis=1)

    def summaries(self) -> np.ndarray:
        """`[rows, statistics * components]`, as float32 unless the steps' values needed more."""
        (low, high, *sums), counts = self.columns, self.counts[:, None]
        with np.errstate(all="ignore"):
            mean, *others = (total / counts for total in sums)
            is_constant = (low == high) & np.isfinite(low)  # rounding must not hide that a component is stuck
            if others:
                others[0] = np.where(is_constant, 0, np.sqrt(np.maximum(others[0] - mean * mean, 0)))
            columns = [low, high, np.where(is_constant, low, mean), *others]
            return np.concatenate(columns, axis=1, dtype=np.result_type(low, np.float32))

    def _widen_for(self, other: "Aggregates") -> None:
        if not np.can_cast(other.columns[0].dtype, np.float32):
            self._widen()

    def _widen(self) -> None:
        if self.columns[0].itemsize < 8:
            self.columns[:2] = [column.astype(np.float64) for column in self.columns[:2]]


def _reduced_columns(layout: SummaryLayout, values: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    """The columns of `Aggregates` for `[T, N, ...]`. T must be below 256, and small: float32 is summed as float32."""
    steps = values.reshape(*values.shape[:2], -1)
    if layout.is_image:
        means = steps.mean(axis=2, dtype=np.float64)
        return [part[:, None] for part in (steps.min(axis=(0, 2)), steps.max(axis=(0, 2)), means.sum(axis=0))]
    parts = [np.minimum.reduce(steps), np.maximum.reduce(steps)]
    if "std" in layout.statistics:
        doubles = steps.astype(np.float64)
        parts += [np.add.reduce(doubles), np.einsum("tnc,tnc->nc", doubles, doubles)]
    elif steps.dtype == np.float32 and np.isfinite(total := np.add.reduce(steps)).all():
        parts.append(total)
    else:  # a float32 sum may only have overflowed
        parts.append(np.add.reduce(steps, dtype=np.float64))
    if layout.bounds:
        low, high = bounds[:, : steps.shape[1]]
        parts.append(np.add.reduce(((steps <= low) | (steps >= high)).view(np.uint8), dtype=np.uint8))
    return parts


class Reduced(NamedTuple):
    """Steps of a block that were aggregated before it was logged, as on a GPU.

    Each row of `aggregates` is some steps of one episode, and no two are of the same. `rows` and `columns` give the
    place in the block of one of its steps.
    """

    layout: SummaryLayout
    rows: Ints
    columns: Ints
    aggregates: Aggregates


def non_finite_components(layout: SummaryLayout, summary: Any) -> Iterator[tuple[str, float]]:
    """Each component of one summary that had a NaN or an infinity, with that value."""
    low, high = summary[: layout.width], summary[layout.width : 2 * layout.width]
    worst = np.where(np.isfinite(high), low, high)
    return ((layout.components[at], float(worst[at])) for at in np.flatnonzero(~np.isfinite(worst)))
