"""The search for slices that might have changed. It looks at the window; `verdicts` then consults the history."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.forecasts import chernoff_scores, log_p
from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import Clause, Floats, Ints, Mask, Slice, centred

FEWEST_IN_SLICE = 5
_FINALISTS = 4
_WORTH_TESTING = 3.5  # as a normal score
_LARGEST_SET = 500
_LOG_BANDS = math.log(8)  # about how many distinct bands a number has for each of its thresholds
_BAND_GAIN = 12  # what a band must add to the squared score of the best threshold


class Candidate(NamedTuple):
    clauses: Slice
    log_comparisons: float  # the logarithm of the number of slices like it that were searched
    z: float | None = None  # for a set of values, the joint score of its members


def negative_log_likelihood(forecast_errors: Floats, inside: Mask) -> float:
    """Minus the log likelihood of the window's episodes, given one mean for the slice and one for the rest."""
    errors = centred(forecast_errors, inside.astype(int))
    return (
        len(forecast_errors)
        / 2
        * math.log(max(float(errors @ errors), 1e-6 * len(errors) * forecast_errors.var(), 1e-100))
    )


def of_attributes(periods: Periods) -> list[Candidate]:
    """The slices of one or two clauses whose episodes were most surprising."""
    clause_index = periods.population.clause_index
    if not clause_index.clauses:
        return []
    search, rivals, found = _Search(periods), _log_comparisons(periods), []
    for places in dict.fromkeys([*search.singles(), *search.pairs(-1, _FINALISTS), *search.pairs(1, _FINALISTS // 2)]):
        clauses = refined(
            periods, tuple(clause_index.clauses[place] for place in places), periods.window, periods.forecast_errors
        )
        # Pairs that differ by a neighbouring threshold are nearly one test.
        found.append(Candidate(clauses, rivals if len(clauses) == 1 else max(2 * rivals - 2, rivals + 1)))
    for places in search.bands():
        clauses = refined(
            periods, tuple(clause_index.clauses[place] for place in places), periods.window, periods.forecast_errors
        )
        found.append(Candidate(clauses, rivals + _LOG_BANDS))
    return list(dict.fromkeys(found))


class _Search:
    """Scores every clause on the window's forecast_errors, alone and within another. Clauses go by their place in `clause_index`."""

    def __init__(self, periods: Periods) -> None:
        self._periods, self._cuts, self._bins = (
            periods,
            periods.population.clause_index,
            periods.bins[:, periods.split :],
        )
        self._errors = periods.forecast_errors / max(float(periods.forecast_errors.std()), 1e-50)
        bucket = periods.bucket[periods.split :] - periods.start
        by_bucket = self._cuts.sums_by_bucket(self._bins, bucket)
        self._count, self._total = by_bucket.sum(axis=0), self._cuts.sums(self._bins, self._errors)
        # A clause that mostly tells the time, such as one on a counter, would say when and not where.
        mixed = (by_bucket * (1 - by_bucket / np.bincount(bucket)[:, None])).sum(axis=0)
        self._is_usable = mixed > 0.4 * self._count * (1 - self._count / len(bucket))
        self._z = _split_scores(self._count, self._total, self._errors) * self._is_usable
        self._within: dict[int, tuple[Floats, Floats]] = {}

    def singles(self) -> Iterator[tuple[int, ...]]:
        others = len(self._errors) - self._count
        inside = self._total / np.maximum(self._count, 1)
        outside = (self._errors.sum() - self._total) / np.maximum(others, 1)
        # A slice and its complement tie. Take the one that moved, or that fell if both did. The forecast of the whole
        # may be off, so take the smaller one too.
        moved = np.abs(inside) - 0.1 * inside > np.abs(outside) - 0.1 * outside
        for side in (moved, self._count < others):
            best = _best_of_each_column(np.abs(self._z) * side, self._cuts.column)[:_FINALISTS]
            yield from ((place,) for place in best if abs(self._z[place]) > _WORTH_TESTING)

    def pairs(self, sign: int, anchors: int) -> Iterator[tuple[int, ...]]:
        # Each clause must earn its place by more than the best of so many would by chance.
        earned = math.sqrt(2 * _log_comparisons(self._periods) + 7)
        for anchor in _best_of_each_column(sign * self._z - 1.5, self._cuts.column)[:anchors]:
            for way in (0, 1):
                second = int((sign * self._scores_within(anchor)[way]).argmax())
                if sign * self._scores_within(anchor)[0][second] < earned - 0.7:
                    continue
                first = int((sign * self._scores_within(second)[way]).argmax())
                second = int((sign * self._scores_within(first)[way]).argmax())
                if min(sign * self._scores_within(a)[0][b] for a, b in ((first, second), (second, first))) > earned:
                    yield min(first, second), max(first, second)

    def bands(self) -> Iterator[tuple[int, int]]:
        """The best range between two thresholds of one number, which neither threshold alone need show."""
        below = np.flatnonzero(self._cuts.is_below & self._is_usable)
        low, high = (
            below[side] for side in np.nonzero(np.triu(self._cuts.column[below, None] == self._cuts.column[below], 1))
        )
        count = self._count[high] - self._count[low]
        z = _split_scores(count, self._total[high] - self._total[low], self._errors) * (2 * count < len(self._errors))
        if len(z):
            best = int(np.abs(z).argmax())
            single = np.abs(self._z[self._cuts.column == self._cuts.column[low[best]]]).max()
            if z[best] ** 2 > max(single**2 + _BAND_GAIN, _WORTH_TESTING**2):
                yield int(low[best]) + 1, int(high[best])  # each `<` is followed by its `>=`

    def _scores_within(self, place: int) -> tuple[Floats, Floats]:
        """How each clause splits the episodes of this one; and how much more than it splits all of them."""
        if place not in self._within:
            inside = self._periods.population.holds((self._cuts.clauses[place],), self._periods.window)
            bins, own = self._bins[:, inside], self._errors[inside]
            z, part = (
                _split_scores(self._cuts.sums(bins), self._cuts.sums(bins, own), own) * self._is_usable,
                inside.mean(),
            )
            self._within[place] = z, np.where(z != 0, z - self._z * math.sqrt(part), 0.0)
        return self._within[place]


def _log_comparisons(periods: Periods) -> float:
    # A slice and its complement are one test.
    return math.log(max(len(periods.population.clause_index.clauses) / 2, 2))


def _split_scores(count: Floats, total: Floats, values: Floats) -> Floats:
    """Each slice's mean less that of the other values, over the standard error that values of variance 1 would give."""
    others = len(values) - count
    excess = total - count * values.sum() / max(len(values), 1)
    usable = (count >= FEWEST_IN_SLICE) & (others >= FEWEST_IN_SLICE)
    return np.where(usable, excess * np.sqrt(len(values) / np.maximum(count * others, 1)), 0.0)


def _best_of_each_column(scores: Floats, column: Ints) -> list[int]:
    order = np.argsort(-scores, kind="stable")
    _, firsts = np.unique(column[order], return_index=True)
    return [int(place) for place in order[np.sort(firsts)] if scores[place] > 0]


def refined(periods: Periods, clauses: Slice, rows: Ints, outcome: Floats) -> Slice:
    """Moves each threshold to the roundest number that separates the outcomes of these rows about as well as any."""
    population, moved = periods.population, list(clauses)
    for place, clause in enumerate(moved):
        if clause.operator not in ("<", ">="):
            continue
        # Among the episodes that pass the other clause, so that its own effect does not count.
        passing = population.holds((*moved[:place], *moved[place + 1 :]), rows)
        own, values = (
            outcome[passing] - outcome[passing].mean(),
            population.columns[clause.column].values[rows[passing]],
        )
        sign = np.sign(own[population.holds((clause,), rows[passing])].sum())
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        values, running = values[order], np.cumsum(own[order])
        gaps = np.flatnonzero(values[1:] > values[:-1])
        count, total = gaps + 1, running[gaps]
        if clause.operator == ">=" and len(gaps):
            count, total = len(values) - count, running[-1] - total
        gain = np.maximum(total * sign, 0) ** 2 * len(own) / (count * (len(own) - count))
        gain[count < FEWEST_IN_SLICE] = 0
        if not gain.any():
            continue
        best = int(gain.argmax())
        worse = np.flatnonzero(gain < gain[best] - max(own @ own - gain[best], 0) / len(own))
        first, last = worse[worse < best].max(initial=-1) + 1, worse[worse > best].min(initial=len(gaps)) - 1
        moved[place] = clause._replace(value=_roundest(values[gaps[first]], values[gaps[last] + 1]))
    return tuple(moved)


def _roundest(above: float, up_to: float) -> float:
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
    """The slices that do better or worse than the rest, and of which there was most surprisingly more or less."""
    clause_index, split = periods.population.clause_index, periods.split
    if not clause_index.clauses:
        return []
    size = len(periods.window)
    first = max(split - 4 * size, 0)
    earlier, middle = slice(first, (first + split) // 2), slice((first + split) // 2, split)
    old, recent, now = (clause_index.sums(periods.bins[:, part]) for part in (earlier, middle, slice(split, None)))
    count = old + recent + now
    pooled = count / (len(periods.rows) - first)
    before = (old + recent) / (split - first)
    variance = np.maximum(pooled * (1 - pooled), 1e-12)
    drift = recent / max(split - middle.start, 1) - old / max(middle.start - first, 1)
    z = (now / size - before) / np.sqrt(variance * (1 / size + 1 / (split - first)) + drift**2 / 4)
    gap = clause_index.sums(periods.bins[:, first:], centred(periods.values, periods.bucket)[first:])
    matters = np.abs(gap) > 3 * periods.spread * np.sqrt(np.maximum(count * (1 - pooled), 1))
    # Of a slice and its complement, name the one that grew, unless that is most of the episodes.
    scores = np.where(matters, np.abs(z), 0) * (1 + 0.02 * (z > 0) + 0.03 * (np.minimum(before, now / size) < 0.5))
    in_window = (np.arange(first, len(periods.rows)) >= split).astype(float)
    return [
        Candidate(
            refined(periods, (clause_index.clauses[place],), periods.rows[first:], in_window), _log_comparisons(periods)
        )
        for place in _best_of_each_column(scores, clause_index.column)[:_FINALISTS]
        if scores[place] > _WORTH_TESTING
    ]


def of_sets(periods: Periods) -> list[Candidate]:
    """Sets of environments, or of the values of a column that has many, whose members each left their own history."""
    return [candidate for column in periods.population.wide_columns for candidate in _sets_of(periods, column)]


class _Leaders(NamedTuple):
    """The members that stand furthest out."""

    size: int
    z: float
    log_comparisons: float

    @property
    def is_evidence(self) -> bool:
        return log_p(self.z) + self.log_comparisons <= math.log(0.05)


def _best_size(scores: Floats, total: int) -> _Leaders:
    """How many of these falling scores make the strongest case, given all the sets of that size among `total`."""
    sizes = np.arange(1, len(scores) + 1)
    rivals = -scipy.special.betaln(sizes + 1, total - sizes + 1) - np.log(total + 1) + np.log(sizes * (sizes + 1))
    joint = np.cumsum(scores) / np.sqrt(sizes)
    best = int((scipy.special.log_ndtr(-joint) + rivals).argmin())
    return _Leaders(best + 1, float(joint[best]), float(rivals[best]))


def _sets_of(periods: Periods, column: int) -> Iterator[Candidate]:
    members = periods.members(column)
    total = len(members.codes)
    largest = min(total // 2, _LARGEST_SET)
    for sign in (-1, 1):
        order = np.flatnonzero((sign * members.z > 1) & (members.codes >= 0))
        if total < 2 or not len(order):
            continue
        own, moved, count = sign * members.z[order], sign * members.error[order], members.episodes[order]
        # Heavy tails can only lower the scores, so they are not worth measuring unless these suffice.
        if not _best_size(np.sort(own)[::-1][:largest], total).is_evidence:
            continue
        pool = centred(periods.adjusted, periods.bucket)
        scores = np.minimum(members.tail(own, sign), chernoff_scores(sign * pool, moved, count))
        ranked = np.argsort(-scores)[:largest]
        order, own, moved, count, scores = (each[ranked] for each in (order, own, moved, count, scores))
        size, z, log_comparisons = best = _best_size(scores, total)
        if not best.is_evidence:
            continue
        # A policy that learns is always gaining some prompts and losing others.
        if members.is_routine(size, float(np.median(moved[:size]))):
            continue
        # Failures may be new and still strike at random. Given several episodes each, they must gather in the set.
        gathered = chernoff_scores(sign * pool[periods.split :], moved[:size], count[:size]).sum() / math.sqrt(size)
        if members.episodes.mean() >= 2 and log_p(gathered) + log_comparisons > math.log(0.01):
            continue
        # Those that made the case are the most extreme, so the typical fault and its extent are estimated anew.
        likely = (np.arange(len(order)) < size).astype(float)
        for _ in range(8):
            apart = (likely * moved) @ count / (likely @ count) * own / moved
            likely = scipy.special.expit(apart * (own - apart / 2) + scipy.special.logit(likely.sum() / total))
            likely[0] = 1
        chosen = members.codes[order[(likely > 0.5) | (scores > math.sqrt(2 * math.log(total)) + 1.5)]]
        yield Candidate((Clause(column, "in", tuple(sorted(chosen.tolist()))),), log_comparisons, sign * z)
