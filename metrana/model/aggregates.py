"""Aggregates of observations or actions over some steps, from which an episode's summary is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.summaries import SummaryLayout

Rows = slice | Ints | np.ndarray

# How each column is combined, and what it holds before any step: the least, the greatest, then up to three sums.
_COMBINE = (np.minimum, np.maximum, np.add, np.add, np.add)
EMPTY = (np.inf, -np.inf, 0.0, 0.0, 0.0)

_CACHED_BYTES = 1_500_000  # reduced at a time: more would leave the processor's cache, and less take more calls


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
        columns = []
        with np.errstate(all="ignore"):
            for combine, column in zip(_COMBINE, steps.columns, strict=False):
                dtype = np.float64 if combine is np.add else None
                if len(starts) == 1:  # several times quicker
                    columns.append(combine.reduce(column, axis=0, dtype=dtype, keepdims=True))
                else:
                    columns.append(combine.reduceat(column, starts, axis=0, dtype=dtype))
        return cls(np.diff(starts, append=len(values)), columns)

    @classmethod
    def of_columns(cls, layout: SummaryLayout, values: np.ndarray) -> "Aggregates":
        """A row for each column of `[T, N, ...]`. T must be small, since float32 values are summed as float32."""
        rows, size = values.shape[:2]
        is_plain = not layout.is_image and len(layout.statistics) == 3  # its steps' columns are just its values
        exact = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        types = [exact, exact, values.dtype if is_plain and values.dtype == np.float32 else np.float64, float, float]
        columns = [np.empty((size, layout.width), dtype) for dtype in types[: len(layout.statistics)]]
        at_once = max(_CACHED_BYTES // values[:, 0].nbytes, 1)
        with np.errstate(all="ignore"):
            for start in range(0, size, at_once):
                some = values[:, start : start + at_once]
                steps = [some] * 3 if is_plain else cls.of_steps(layout, some.reshape(-1, *some.shape[2:])).columns
                for combine, column, given in zip(_COMBINE, columns, steps, strict=False):
                    out = column[start : start + at_once]
                    combine.reduce(given.reshape(rows, *out.shape), axis=0, dtype=out.dtype, out=out)
            if columns[2].itemsize < 8 and len(at := np.flatnonzero(~np.isfinite(columns[2]).all(axis=1))):
                columns[2] = columns[2].astype(np.float64)  # the sum may only have overflowed
                columns[2][at] = values[:, at].reshape(rows, len(at), -1).sum(axis=0, dtype=np.float64)
        return cls(np.full(size, rows), columns)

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
        if self.columns[0].itemsize < 8 and not np.can_cast(other.columns[0].dtype, np.float32):
            self.columns[:2] = [column.astype(np.float64) for column in self.columns[:2]]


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
