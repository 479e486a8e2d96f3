"""The search of a window for slices that might have changed, and for the best way to describe each.

Only the window's forecast errors count here. `verdicts` then tests each candidate against its history.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import (
    Clause,
    Floats,
    Ints,
    Mask,
    Slice,
    centred,
    centred_in_groups,
    mixed_within_buckets,
)
from metrana.explain.stats.sets import changed_sets, fallen_camp

FEWEST_IN_SLICE = 5  # episodes; a smaller slice is a list of accidents
_FINALISTS = 4  # of each kind of search. Each costs a full test, and the true slice is seldom further down.
_WORTH_TESTING = 3.5  # a lower score would not survive the correction for the search
_LOG_BANDS = math.log(8)  # about how many distinct bands a number has for each of its thresholds
_BAND_GAIN = 12  # what a band must add to the squared score of the best threshold, to pay for its second threshold
# A set is described by an attribute that 75% of its members have, if chance would give that at most 1% of the time.
_LEAST_SHARING, _CHANCE = 0.75, 0.01


class Candidate(NamedTuple):
    clauses: Slice
    log_comparisons: float  # the logarithm of the number of slices like it that were searched
    z: float | None = None  # for a set of members, their joint score


def negative_log_likelihood(errors: Floats, inside: Mask) -> float:
    """Of normal errors, with one mean for the slice and one for the rest."""
    residuals = centred_in_groups(errors, inside.astype(int))
    return len(errors) / 2 * math.log(max(float(residuals @ residuals), 1e-6 * len(errors) * errors.var(), 1e-100))


def of_attributes(periods: Periods) -> list[Candidate]:
    """The slices of one or two clauses whose episodes are furthest from their forecasts."""
    index = periods.population.clause_index
    if not index.clauses:
        return []

    def slice_of(places: tuple[int, ...]) -> Slice:
        clauses = tuple(index.clauses[place] for place in places)
        return _with_round_thresholds(periods, clauses, periods.window, periods.forecast_errors)

    search, single = _ClauseSearch(periods), _log_comparisons(periods)
    # Pairs that differ by a neighbouring threshold are nearly one test, so there are fewer than the square of singles.
    pair = max(2 * single - 2, single + 1)
    best = dict.fromkeys([*search.singles(), *search.pairs(-1, _FINALISTS), *search.pairs(1, _FINALISTS // 2)])
    found = [Candidate(slice_of(places), single if len(places) == 1 else pair) for places in best]
    found += [Candidate(slice_of(places), single + _LOG_BANDS) for places in search.bands()]
    return list(dict.fromkeys(found))


class _ClauseSearch:
    """Scores every clause in the window, alone and within another. A clause goes by its place in the `ClauseIndex`."""

    def __init__(self, periods: Periods) -> None:
        self._periods, self._index = periods, periods.population.clause_index
        self._bins = periods.bins[:, periods.split :]
        self._errors = periods.forecast_errors / max(float(periods.forecast_errors.std()), 1e-50)
        bucket = periods.bucket[periods.split :] - periods.start
        (counts,) = self._index.sums_by_bucket(self._bins, bucket)
        self._count, self._total = counts.sum(axis=0), self._index.sums(self._bins, self._errors)
        # A clause that mostly tells the time, such as one on a counter, would say when and not where.
        self._is_usable = mixed_within_buckets(counts, np.bincount(bucket))
        self._z = _two_sample_scores(self._count, self._total, self._errors) * self._is_usable
        self._within: dict[int, tuple[Floats, Floats]] = {}

    def singles(self) -> Iterator[tuple[int, ...]]:
        others = len(self._errors) - self._count
        inside = self._total / np.maximum(self._count, 1)
        outside = (self._errors.sum() - self._total) / np.maximum(others, 1)
        # A slice and its complement have the same score. Take the one that moved, or that fell if both did. The
        # forecast for all episodes may be off, so take the smaller one too.
        moved = np.abs(inside) - 0.1 * inside > np.abs(outside) - 0.1 * outside
        for side in (moved, self._count < others):
            best = _best_of_each_column(np.abs(self._z) * side, self._index.column)[:_FINALISTS]
            yield from ((place,) for place in best if abs(self._z[place]) > _WORTH_TESTING)

    def pairs(self, sign: int, starts: int) -> Iterator[tuple[int, ...]]:
        """From each of the best single clauses, it chooses each clause of a pair in turn, given the other."""
        # Within the other clause, each must score more than the best of so many clauses would by chance.
        needed = math.sqrt(2 * _log_comparisons(self._periods) + 7)
        for start in _best_of_each_column(sign * self._z - 1.5, self._index.column)[:starts]:
            for way in (0, 1):
                second = int((sign * self._scores_within(start)[way]).argmax())
                # The first choice gets some slack, since the next two improve on it.
                if sign * self._scores_within(start)[0][second] < needed - 0.7:
                    continue
                first = int((sign * self._scores_within(second)[way]).argmax())
                second = int((sign * self._scores_within(first)[way]).argmax())
                if min(sign * self._scores_within(a)[0][b] for a, b in ((first, second), (second, first))) > needed:
                    yield min(first, second), max(first, second)

    def bands(self) -> Iterator[tuple[int, int]]:
        """The best range between two thresholds of one number, which neither threshold alone need show."""
        below = np.flatnonzero(self._index.is_below & self._is_usable)
        is_same_column = self._index.column[below, None] == self._index.column[below]
        low, high = (below[side] for side in np.nonzero(np.triu(is_same_column, 1)))
        count, total = self._count[high] - self._count[low], self._total[high] - self._total[low]
        z = _two_sample_scores(count, total, self._errors) * (2 * count < len(self._errors))
        if len(z):
            best = int(np.abs(z).argmax())
            single = np.abs(self._z[self._index.column == self._index.column[low[best]]]).max()
            if z[best] ** 2 > max(single**2 + _BAND_GAIN, _WORTH_TESTING**2):
                yield int(low[best]) + 1, int(high[best])  # each `<` is followed by its `>=`

    def _scores_within(self, place: int) -> tuple[Floats, Floats]:
        """Each clause's score among the episodes of this one; and the same less what its score among all predicts."""
        if place not in self._within:
            inside = self._periods.population.holds((self._index.clauses[place],), self._periods.window)
            rows = np.flatnonzero(inside)
            bins, errors = self._bins.take(rows, axis=1), self._errors[rows]
            z = _two_sample_scores(self._index.sums(bins), self._index.sums(bins, errors), errors) * self._is_usable
            self._within[place] = z, np.where(z != 0, z - self._z * math.sqrt(inside.mean()), 0.0)
        return self._within[place]


def _log_comparisons(periods: Periods) -> float:
    # A slice and its complement are one test.
    return math.log(max(len(periods.population.clause_index.clauses) / 2, 2))


def _two_sample_scores(count: Floats, total: Floats, values: Floats) -> Floats:
    """Each slice's mean less that of the other values, over the standard error that values of variance 1 would give."""
    others = len(values) - count
    excess = total - count * values.sum() / max(len(values), 1)
    usable = (count >= FEWEST_IN_SLICE) & (others >= FEWEST_IN_SLICE)
    return np.where(usable, excess * np.sqrt(len(values) / np.maximum(count * others, 1)), 0.0)


def _best_of_each_column(scores: Floats, column: Ints) -> list[int]:
    order = np.argsort(-scores, kind="stable")
    _, firsts = np.unique(column[order], return_index=True)
    return [int(place) for place in order[np.sort(firsts)] if scores[place] > 0]


def _with_round_thresholds(periods: Periods, clauses: Slice, rows: Ints, outcome: Floats) -> Slice:
    """Moves each threshold to the roundest number that separates the outcomes of these rows about as well as any."""
    population, moved = periods.population, list(clauses)
    for place, clause in enumerate(moved):
        if clause.operator not in ("<", ">="):
            continue
        # Among the episodes that pass the other clause, so that the other's effect does not count.
        passing = population.holds((*moved[:place], *moved[place + 1 :]), rows)
        excess = outcome[passing] - outcome[passing].mean()
        values = population.columns[clause.column].values[rows[passing]]
        sign = np.sign(excess[population.holds((clause,), rows[passing])].sum())
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        values, running = values[order], np.cumsum(excess[order])
        gaps = np.flatnonzero(values[1:] > values[:-1])
        count, total = gaps + 1, running[gaps]
        if clause.operator == ">=" and len(gaps):
            count, total = len(values) - count, running[-1] - total
        # The sum of squares that a threshold in each gap explains.
        gain = np.maximum(total * sign, 0) ** 2 * len(excess) / (count * (len(excess) - count))
        gain[count < FEWEST_IN_SLICE] = 0
        if not gain.any():
            continue
        best = int(gain.argmax())
        # Within one residual variance of the best is within about one standard error.
        worse = np.flatnonzero(gain < gain[best] - max(excess @ excess - gain[best], 0) / len(excess))
        first, last = worse[worse < best].max(initial=-1) + 1, worse[worse > best].min(initial=len(gaps)) - 1
        moved[place] = clause._replace(value=roundest(values[gaps[first]], values[gaps[last] + 1]))
    return tuple(moved)


def roundest(above: float, up_to: float) -> float:
    """The number with the fewest digits that is greater than `above` and at most `up_to`."""
    if above < 0 <= up_to:
        return 0.0
    middle = float(above) / 2 + float(up_to) / 2
    if math.isfinite(middle):
        for digits in range(17):
            for near in (middle, up_to):
                if above < (rounded := float(f"{near:.{digits}e}")) <= up_to:
                    return rounded
    return float(up_to)


def of_mixes(periods: Periods) -> list[Candidate]:
    """The slices that do better or worse than the rest, and whose share of the episodes changed most."""
    index, split = periods.population.clause_index, periods.split
    if not index.clauses:
        return []
    size = len(periods.window)
    # The end of the history, in two halves whose difference shows how fast each share drifts.
    first = max(split - 4 * size, 0)
    earlier, later = slice(first, (first + split) // 2), slice((first + split) // 2, split)
    old, recent, now = (index.sums(periods.bins[:, part]) for part in (earlier, later, slice(split, None)))
    count = old + recent + now
    pooled = count / (len(periods.rows) - first)
    before = (old + recent) / (split - first)
    variance = np.maximum(pooled * (1 - pooled), 1e-12)
    drift = recent / max(split - later.start, 1) - old / max(later.start - first, 1)
    z = (now / size - before) / np.sqrt(variance * (1 / size + 1 / (split - first)) + drift**2 / 4)
    gap = index.sums(periods.bins[:, first:], centred(periods.values, periods.bucket)[first:])
    matters = np.abs(gap) > 3 * periods.spread * np.sqrt(np.maximum(count * (1 - pooled), 1))
    # A slice ties with its complement. The small bonuses name the one that grew, unless that is most of the episodes.
    scores = np.where(matters, np.abs(z), 0) * (1 + 0.02 * (z > 0) + 0.03 * (np.minimum(before, now / size) < 0.5))
    rows, in_window = periods.rows[first:], (np.arange(first, len(periods.rows)) >= split).astype(float)
    return [
        Candidate(_with_round_thresholds(periods, (index.clauses[place],), rows, in_window), _log_comparisons(periods))
        for place in _best_of_each_column(scores, index.column)[:_FINALISTS]
        if scores[place] > _WORTH_TESTING
    ]


def of_sets(periods: Periods) -> list[Candidate]:
    """Sets of environments, or of the values of a column that has many, whose members each left their own history."""
    residuals = centred(periods.adjusted, periods.bucket)
    return [
        Candidate((Clause(column, "in", found.codes),), found.log_comparisons, found.z)
        for column in periods.population.wide_columns
        for found in (
            *changed_sets(periods.members(column), residuals, periods.split),
            fallen_camp(periods.members(column), periods.values[periods.split :]),
        )
        if found
    ]


def widened(periods: Periods, clauses: Slice) -> Slice:
    """One clause that contains this pair or set, if the episodes that it adds changed too. Or else `clauses`.

    A broken grader zeroes a whole source of prompts, but only those that the policy had solved show a fall. The best
    fit is then a list of prompts, or the source with a second condition, and the true answer is the source.
    """
    inside = periods.population.holds(clauses, periods.window)
    if clauses[0].operator == "in":
        simpler = _shared_by_members(periods, clauses[0], inside)
    else:
        simpler = [(clause,) for clause in clauses] if len(clauses) > 1 else []
    return next((wider for wider in simpler if _added_episodes_changed(periods, inside, wider)), clauses)


def _shared_by_members(periods: Periods, members: Clause, inside: Mask) -> list[Slice]:
    """The clause that most of a set's members pass, if a binomial test says that this is no accident."""
    index, bins = periods.population.clause_index, periods.bins[:, periods.split :]
    if not index.clauses or not inside.any():
        return []
    codes = periods.population.columns[members.column].values[periods.window]
    _, member, episodes = np.unique(codes, return_inverse=True, return_counts=True)
    weight, size = 1 / episodes[member], len(np.unique(codes[inside]))
    passing = np.floor(index.sums(bins[:, inside], weight[inside]) + 1e-6).astype(int)
    share = np.clip(index.sums(bins, weight) / len(episodes), 0, 1)
    chance = np.where(passing >= _LEAST_SHARING * size, scipy.special.bdtrc(passing - 1, size, share), 1.0)
    best = int(chance.argmin())
    if chance[best] * len(index.clauses) > _CHANCE:
        return []
    return [_with_round_thresholds(periods, (index.clauses[best],), periods.window, periods.forecast_errors)]


def _added_episodes_changed(periods: Periods, inside: Mask, wider: Slice) -> bool:
    """Whether the episodes that `wider` adds lost at least half as much as those `inside`, or half of what they had."""
    around = periods.population.holds(wider, periods.window)
    added, others = around & ~inside, ~around & ~inside
    if not inside.any() or others.sum() < around.sum():
        return False
    if not added.any():
        return True
    errors = periods.forecast_errors - periods.forecast_errors[others].mean()
    shift = errors[inside].mean()
    # Signed so that the change is a fall.
    values, lost = -np.sign(shift) * periods.values, np.sign(shift) * errors[added].mean()
    left = values[periods.split :][added].mean() - values.min()
    return bool(lost >= abs(shift) / 2 or left <= max(lost, abs(shift) / 10))
