"""A distribution of values as bins that can be merged, with exact counts of NaN and the infinities."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from metrana.model.arrays import Floats

# Values are cut at the multiples of a power of two, into at most this many bins. Any coarser such grid then takes
# whole bins, so merged counts are exact. More would draw a finer picture, at about 10 bytes a bin.
GRID_BINS = 128
# They are also cut around each of these shares, so that one outlier does not leave all the rest in one bin.
_CUT_SHARES = np.arange(1, 40) / 40
MAX_BINS = 10_000  # ready-made ones
_BIN_BYTES = 24


class Bins(NamedTuple):
    """Bins that hold something. A bin's values are taken to be spread evenly from its `low` to its `high`."""

    low: Floats
    high: Floats
    counts: Floats

    @classmethod
    def joined(cls, several: Sequence["Bins"]) -> "Bins":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    def pack(self) -> bytes:
        """With like bytes side by side, which compress far better."""
        return zstandard.compress(np.array(self, "<f8").view(np.uint8).reshape(-1, 8).T.tobytes(), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "Bins":
        if not 0 <= zstandard.frame_content_size(data) <= MAX_BINS * _BIN_BYTES:
            raise ValueError("a histogram has too many bins")
        planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(8, -1)
        return cls(*planes.T.copy().view("<f8").reshape(3, -1))

    def counts_between(self, edges: Floats) -> Floats:
        """As `np.histogram` would count the values. A bin that an edge cuts is shared out by width."""
        first = np.searchsorted(edges, self.low, "right") - 1
        last = np.searchsorted(edges, self.high, "right") - 1
        first[self.low == edges[-1]] -= 1  # the last bin includes its upper edge
        touched = last - first + 1
        source = np.repeat(np.arange(len(first)), touched)
        target = np.arange(len(source)) - np.repeat(np.cumsum(touched) - touched - first, touched)
        is_inside = (target >= 0) & (target < len(edges) - 1)
        source, target = source[is_inside], target[is_inside]
        low, high = self.low[source], self.high[source]
        shares = _share_below(edges[target + 1], low, high) - _share_below(edges[target], low, high)
        is_point = (low == high) & (target == first[source])
        weights = self.counts[source] * np.where(is_point, 1.0, shares * (low < high))
        return np.bincount(target, weights, len(edges) - 1).astype(np.float64)

    def quantiles(self, shares: Floats) -> Floats:
        """For each share, the least value that so many of the values do not exceed."""
        ends, wanted = np.unique([self.low, self.high]), shares * self.counts.sum() * (1 - 1e-12)

        def count_up_to(values: Floats) -> Floats:
            return _share_below(values[:, None], self.low, self.high) @ self.counts

        lower, upper = np.full(len(shares), -1), np.full(len(shares), len(ends) - 1)
        while (upper - lower > 1).any():
            middle = (lower + upper + 1) // 2
            is_enough = count_up_to(ends[middle]) >= wanted
            lower, upper = np.where(is_enough, lower, middle), np.where(is_enough, middle, upper)
        left, right = ends[np.maximum(lower, 0)], ends[upper]
        # The count rises evenly between two neighbouring ends, and then jumps by the values that equal the second.
        at_left = count_up_to(left)
        before_jump = count_up_to(right) - ((self.low == right[:, None]) & (self.low == self.high)) @ self.counts
        is_between = (before_jump > wanted) & (before_jump > at_left)
        along = np.divide(wanted - at_left, before_jump - at_left, out=np.ones(len(shares)), where=is_between)
        return np.where(is_between, left * (1 - along) + right * along, right)

    def thinned(self, count: int) -> "Bins":
        """So many of the bins, chosen evenly by value and weight, to stand for all of them."""
        order, total = np.argsort(self.low / 2 + self.high / 2), self.counts.sum()
        chosen = order[np.searchsorted(np.cumsum(self.counts[order]), (np.arange(count) + 0.5) / count * total)]
        return Bins(self.low[chosen], self.high[chosen], np.full(count, total / count))


def _share_below(value: Floats, low: Floats, high: Floats) -> Floats:
    """Of each bin, the share that does not exceed the value. Halves keep a width from overflowing."""
    width = high / 2 - low / 2
    within = (np.clip(value, low, high) / 2 - low / 2) / np.where(width > 0, width, 1)
    return np.where(value >= high, 1.0, within)


class Histogram(NamedTuple):
    """`size` counts the finite values. The statistics are theirs, and None if there is none."""

    size: float
    nan: int
    inf: int
    neg_inf: int
    low: float | None
    high: float | None
    mean: float | None
    std: float | None
    data: bytes  # its `Bins`, packed


def grid_edges(low: float, high: float, most_bins: int) -> Floats:
    """The finest multiples of a power of two that cover the range in so many bins, which must be two or more."""
    largest, span = max(abs(low), abs(high)), high / most_bins - low / most_bins
    least = max(span, math.ulp(largest)) if low < high else max(largest / 1024, math.ulp(0)) if largest else 1.0
    width = math.ldexp(0.5, math.frexp(least)[1])
    while high // width - low // width >= most_bins and width < 2.0**1023:
        width *= 2
    with np.errstate(over="ignore"):
        return np.nan_to_num(np.arange(int(low // width), int(high // width) + 2) * width)


def pooled_moments(means: Floats, stds: Floats | float, weights: Floats | None = None) -> tuple[float, float]:
    """The mean and the standard deviation of groups of values taken together, with no overflow."""
    scale = math.ldexp(0.5, math.frexp(max(np.abs(means).max(), np.max(stds)))[1])
    scaled = means / scale
    mean = np.clip(np.average(scaled, weights=weights), scaled.min(), scaled.max())
    variance = np.average((scaled - mean) ** 2 + (stds / scale) ** 2, weights=weights)
    return float(mean) * scale, math.sqrt(variance) * scale


def histogram_of_values(values: np.ndarray) -> Histogram:
    ordered = np.sort(values, axis=None).astype(np.float64, copy=False)  # NaN sorts last
    start, (stop, first_nan) = int(ordered.searchsorted(-np.inf, "right")), ordered.searchsorted([np.inf, np.nan])
    non_finite = len(ordered) - int(first_nan), int(first_nan - stop), start
    if not len(finite := ordered[start:stop]):
        return Histogram(0.0, *non_finite, None, None, None, None, Bins(finite, finite, finite).pack())
    low, high = float(finite[0]), float(finite[-1])
    marks = finite[np.ceil(_CUT_SHARES * len(finite) * (1 - 1e-12)).astype(np.int64) - 1]
    before = finite.searchsorted(np.append(grid_edges(low, high, GRID_BINS), marks))
    cuts = np.unique(np.concatenate([[0, len(finite)], before, finite.searchsorted(marks, "right")]))
    bins = Bins(finite[cuts[:-1]], finite[cuts[1:] - 1], np.diff(cuts).astype(np.float64))
    return Histogram(float(len(finite)), *non_finite, low, high, *pooled_moments(finite, 0.0), bins.pack())


def histogram_of_bins(bins: Bins, sums: tuple[float, float] | None) -> Histogram:
    """`sums` are those of the values and of their squares. Without them the bins' middles stand for the values."""
    if not len(bins.counts):
        return Histogram(0.0, 0, 0, 0, None, None, None, None, bins.pack())
    size = float(bins.counts.sum())
    mean, std = pooled_moments(bins.low / 2 + bins.high / 2, 0.0, bins.counts)
    if sums is not None and math.isfinite(variance := sums[1] / size - (sums[0] / size) * (sums[0] / size)):
        mean, std = sums[0] / size, math.sqrt(max(variance, 0))
    return Histogram(size, 0, 0, 0, float(bins.low[0]), float(bins.high[-1]), mean, std, bins.pack())
