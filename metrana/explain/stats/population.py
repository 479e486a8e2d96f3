"""A run's episodes as arrays, and the slices into which their attributes, labels and environments cut them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Loosely typed, since NumPy's stubs take every `bincount` for one of integers.
Floats = NDArray[Any]
Ints = NDArray[Any]
Mask = NDArray[np.bool_]
Level = str | int | bool  # a value of a category

# A column with more values is searched for sets of them, as environments are. Testing each alone would cost more, and
# would miss a fault that is spread over several.
MOST_CATEGORIES = 40
# The thresholds that are tried for a number. The best is then moved to where it fits, so more would only cost time.
_QUANTILES = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])


@dataclass(frozen=True)
class Column:
    """Something known of each episode. With `levels`, `values` are places in it; without, they are numbers.

    A missing value is -1 or NaN, and -2 is one of another kind.
    A `member` column says whether the set under `name` holds `levels[0]`.
    """

    name: str
    values: Floats | Ints
    levels: Sequence[Level] | None = None
    source: Literal["attribute", "label", "member", "environment"] = "attribute"

    @property
    def is_wide(self) -> bool:
        """Whether it is searched for sets of its values, and not clause by clause."""
        return self.source == "environment" or len(self.levels or ()) > MOST_CATEGORIES


class Clause(NamedTuple):
    """A test of one column. `value` is a number, a level's place, or for `in` a tuple of places."""

    column: int
    operator: Literal["<", ">=", "==", "!=", "in"]
    value: Any


Slice = tuple[Clause, ...]


class ClauseIndex(NamedTuple):
    """All the single clauses that are searched, arranged so that one pass over the episodes sums every clause.

    Each column is cut into bins. A clause is a range of bins, less another range for `!=`.
    """

    clauses: list[Clause]
    column: Ints  # of each clause
    ranges: Ints  # [4, clauses]: the first bin and the end of the range, then the same of what is left out
    searched: list[int]  # the columns that have bins
    bins: Ints  # [searched, episodes], a byte each, from 0 in each column
    first_bins: Ints  # `ranges` number the bins through all columns: the first of each, and the total

    @property
    def is_below(self) -> Mask:
        return np.array([clause.operator == "<" for clause in self.clauses], dtype=bool)

    def totals(self, by_bin: Floats) -> Floats:
        """From sums for each bin, on the last axis, to sums for each clause."""
        running = np.zeros((*by_bin.shape[:-1], by_bin.shape[-1] + 1))
        np.cumsum(by_bin, axis=-1, out=running[..., 1:])
        first, end, skipped_first, skipped_end = (running.take(edge, axis=-1) for edge in self.ranges)
        return end - first - (skipped_end - skipped_first)

    def sums(self, bins: Ints, weights: Floats | None = None) -> Floats:
        """The count, or the sum of `weights`, in each clause over some episodes' `bins`."""
        by_bin = [np.bincount(one, weights, size) for one, size in zip(bins, np.diff(self.first_bins), strict=True)]
        return self.totals(np.concatenate([np.zeros(0), *by_bin]))

    def sums_by_bucket(self, bins: Ints, bucket: Ints, *weights: Floats) -> list[Floats]:
        """As `sums`, with a row for each bucket: the count, and then the sum of each of `weights`."""
        buckets, widest = int(bucket[-1]) + 1, int(np.diff(self.first_bins).max())
        tables, row_starts = np.empty((1 + len(weights), buckets, self.first_bins[-1])), bucket * widest
        for of_column, first, end in zip(bins, self.first_bins, self.first_bins[1:], strict=False):
            cell = row_starts + of_column
            for table, each in zip(tables, (None, *weights), strict=True):
                table[:, first:end] = np.bincount(cell, each, buckets * widest).reshape(buckets, -1)[:, : end - first]
        return [self.totals(table) for table in tables]


@dataclass(frozen=True)
class Population:
    """Episodes in the order of the RL step in which they ended. `columns[0]` is the environment."""

    step: Ints
    value: Floats
    columns: Sequence[Column]

    @property
    def environment(self) -> Ints:
        return self.columns[0].values

    def between(self, first: int, last: int) -> Ints:
        return np.arange(np.searchsorted(self.step, first), np.searchsorted(self.step, last, side="right"))

    def holds(self, clauses: Slice, rows: Ints | slice = slice(None)) -> Mask:
        inside = np.ones(len(self.step[rows]), dtype=bool)
        for column, operator, value in clauses:
            values = self.columns[column].values[rows]
            if operator == "in":
                inside &= np.isin(values, value)
            elif operator == "!=":
                inside &= (values != value) & (values >= 0)
            else:
                inside &= {"<": np.less, ">=": np.greater_equal, "==": np.equal}[operator](values, value)
        return inside

    @cached_property
    def wide_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.is_wide]

    @cached_property
    def clause_index(self) -> ClauseIndex:
        clauses: list[Clause] = []
        ranges, searched, bins, first_bins = [], [], [], [0]
        for index, column in enumerate(self.columns):
            if column.is_wide:
                continue
            binned, count, tests = _bin_numbers(column.values) if column.levels is None else _bin_categories(column)
            if not len(binned) or binned.min() == binned.max():
                continue
            for operator, value, *edges in tests:
                clauses.append(Clause(index, operator, value))
                ranges.append([first_bins[-1] + edge for edge in (*edges, 0, 0)[:4]])
            searched.append(index)
            bins.append(binned.astype(np.uint8, copy=False))
            first_bins.append(first_bins[-1] + count)
        return ClauseIndex(
            clauses,
            np.array([clause.column for clause in clauses], dtype=int),
            np.array(ranges, dtype=int).reshape(-1, 4).T,
            searched,
            np.array(bins, dtype=np.uint8).reshape(len(bins), len(self.step)),
            np.array(first_bins),
        )


def _bin_numbers(values: Floats) -> tuple[Ints, int, list[tuple[Any, ...]]]:
    """Each episode's bin, the number of bins, and for each clause its operator, its value and its range of bins."""
    is_missing = np.isnan(values)
    known = np.sort(values)[: len(values) - np.count_nonzero(is_missing)]
    distinct = known[np.append(True, known[1:] != known[:-1])] if len(known) else known
    few = len(distinct) <= MOST_CATEGORIES
    edges = distinct[1:] if few else np.unique(known[(_QUANTILES * len(known)).astype(int)])
    missing = len(edges) + 1
    tests: list[tuple[Any, ...]] = []
    for place, edge in enumerate(edges.tolist(), start=1):
        tests += [("<", edge, 0, place), (">=", edge, place, missing)]
    if few:
        tests = [("==", value, place, place + 1) for place, value in enumerate(distinct.tolist())] + tests
    binned = is_missing * np.uint8(missing)
    for edge in edges:  # for so few edges, four times as quick as `searchsorted`
        binned += (values >= edge).view(np.uint8)
    return binned, missing + 1, tests


def _bin_categories(column: Column) -> tuple[Ints, int, list[tuple[Any, ...]]]:
    """As `_bin_numbers`. The first bin is for a missing value, and the last for one of another kind."""
    count = len(column.levels or ())
    tests: list[tuple[Any, ...]] = [("==", level, level + 1, level + 2) for level in range(count)]
    if count > 2:
        tests += [("!=", level, 1, count + 1, level + 1, level + 2) for level in range(count)]
    if column.source != "label" and (column.values == -1).any():
        tests.append(("==", -1, 0, 1))
    return np.where(column.values < -1, count + 1, column.values + 1), count + 2, tests


def time_buckets(step: Ints, least: int) -> Ints:
    """Numbers the episodes' RL steps from 0, joining neighbours until they hold about `least` episodes."""
    if not len(step):
        return np.zeros(0, dtype=int)
    starts = np.flatnonzero(np.append(True, step[1:] != step[:-1]))
    sizes = np.diff(starts, append=len(step))
    # By its middle episode, so that a large step is not joined to a small one before it.
    group = (starts + sizes // 2) // max(least, 1)
    return np.repeat(np.cumsum(np.append(0, group[1:] != group[:-1])), sizes)


def bucket_sizes(bucket: Ints, buckets: int | None = None) -> Ints:
    """The episodes in each bucket. `bucket` is in ascending order, here and below."""
    if buckets is None:
        buckets = int(bucket[-1]) + 1 if len(bucket) else 0
    edges = bucket.searchsorted(np.arange(buckets + 1))
    return edges[1:] - edges[:-1]


def bucket_sums(values: Floats, sizes: Ints) -> Floats:
    """The sum in each bucket, given their sizes. `bincount` is ten times as slow, since it cannot use the order."""
    sums, is_filled = np.zeros(len(sizes)), sizes > 0
    sums[is_filled] = np.add.reduceat(values, (sizes.cumsum() - sizes)[is_filled], dtype=float)
    return sums


def bucket_means(values: Floats, bucket: Ints) -> Floats:
    """0 for an empty bucket."""
    sizes = bucket_sizes(bucket)
    return bucket_sums(values, sizes) / np.maximum(sizes, 1)


def centred(values: Floats, bucket: Ints) -> Floats:
    """Each value less the mean of its bucket."""
    sizes = bucket_sizes(bucket)
    return values - (bucket_sums(values, sizes) / np.maximum(sizes, 1)).repeat(sizes)


def centred_in_groups(values: Floats, group: Ints) -> Floats:
    """As `centred`, for groups in any order."""
    return values - (np.bincount(group, values) / np.maximum(np.bincount(group), 1))[group]


def mixed_within_buckets(counts: Floats, sizes: Floats) -> Mask:
    """Whether each slice has other episodes beside it in its buckets, and so does not merely tell the time.

    `counts` has a row for each bucket and a column for each slice. `sizes` are the buckets' own.
    """
    within, total = (counts * (1 - counts / sizes[:, None])).sum(axis=0), counts.sum(axis=0)
    # Of the variance of being in the slice. A higher part would also refuse a slice that grows during the window.
    return within > 0.4 * total * (1 - total / sizes.sum())
