"""A window beside its history, with what the history already knew taken out of both."""

from functools import cached_property

import numpy as np

from metrana.explain.stats.forecasts import Deviation, Statistic, deviation, is_abrupt
from metrana.explain.stats.members import Members, members_of
from metrana.explain.stats.population import Floats, Ints, Mask, Population, Slice, centred, time_buckets

SMALLEST_BUCKET = 8  # episodes
NEGLIGIBLE = 0.03  # standard deviations
_MOST_BUCKETS = 160
WINSOR_LIMIT = 3


class Periods:
    """The episodes of a history, then those of a window: `rows[:split]` and `rows[split:]`, or buckets about `start`.

    `ahead` holds some episodes after the window. Without `trend` the history is too far off to be extrapolated.
    """

    def __init__(self, population: Population, history: Ints, window: Ints, ahead: Ints, *, trend: bool = True) -> None:
        self.population, self.ahead, self.trend = population, ahead, trend
        self.rows, self.split = np.concatenate([history, window]), len(history)
        self._least = max(SMALLEST_BUCKET, min(len(history) // _MOST_BUCKETS, len(window) // 4))
        before, within = (time_buckets(population.step[rows], self._least) for rows in (history, window))
        self.start = int(before[-1]) + 1
        self.bucket = np.concatenate([before, within + self.start])
        self.x = np.bincount(self.bucket, population.step[self.rows]) / np.bincount(self.bucket)
        self.values = population.value[self.rows]
        self._members: dict[int, Members] = {}

    @property
    def history(self) -> Ints:
        return self.rows[: self.split]

    @property
    def window(self) -> Ints:
        return self.rows[self.split :]

    @cached_property
    def bins(self) -> Ints:
        return self.population.clause_index.bins.take(self.rows, axis=1)

    @cached_property
    def spread(self) -> float:
        """The standard deviation of episodes about their contemporaries. It is never 0, so that it can divide."""
        return max(float(centred(self.values, self.bucket).std()), 1e-9 * float(np.abs(self.values).max()), 1e-30)

    def without(self, clauses: Slice) -> "Periods | None":
        parts = [rows[~self.population.holds(clauses, rows)] for rows in (self.history, self.window, self.ahead)]
        if min(len(parts[0]), len(parts[1])) < SMALLEST_BUCKET:
            return None
        return Periods(self.population, *parts, trend=self.trend)

    def holds(self, clauses: Slice) -> Mask:
        return self.population.holds(clauses, self.rows)

    def test(self, statistic: Statistic, *, least_noise: float = 0.0, scale: float | None = None) -> Deviation:
        negligible = NEGLIGIBLE * (self.spread if scale is None else scale)
        return deviation(statistic, self.start, trend=self.trend, least_noise=least_noise, negligible=negligible)

    def test_mean(self, values: Floats, inside: Mask | None = None) -> Deviation:
        chosen = np.isfinite(values) if inside is None else inside & np.isfinite(values)
        statistic = Statistic.of_mean(self.x, self.bucket[chosen], values[chosen])
        scale = float(np.sqrt(statistic.unit_variance)) + 1e-9 * abs(statistic.mean)
        found = self.test(statistic, least_noise=self._noise_of_drawing(values) if chosen.all() else 0.0, scale=scale)
        # A line may run past the best or the worst that any episode has had, which is no figure to report.
        expected = float(np.clip(found.expected, values[chosen].min(), values[chosen].max())) if chosen.any() else 0.0
        return found._replace(expected=expected, error=found.error + found.expected - expected)

    def test_share(self, inside: Mask) -> Deviation:
        statistic = Statistic.of_share(self.x, self.bucket, inside)
        return self.test(statistic, least_noise=self._noise_of_drawing(inside), scale=0.1)

    def _noise_of_drawing(self, values: Floats | Mask) -> float:
        """If a window has only some environments, as a batch of prompts does, each one's episodes are one draw."""
        environment = self.population.environment[self.rows]
        drawn = environment[self.split :]
        left_out = 1 - np.count_nonzero(np.bincount(drawn)) / np.count_nonzero(np.bincount(environment))
        if not left_out:
            return 0.0
        sums = np.bincount(drawn, values[self.split :] - values[self.split :].mean())
        # The episodes just before count too, since a share of 0 has no spread of its own.
        recent = slice(max(self.split - len(drawn), 0), self.split)
        before = np.bincount(environment[recent], values[recent] - values[recent].mean())
        return float(left_out * max(sums @ sums, before @ before))

    def is_abrupt(self, kind: str, clauses: Slice) -> bool:
        if not self.trend:
            return True
        rows = np.concatenate([self.rows, self.ahead])
        end = len(self.x)
        bucket = np.concatenate([self.bucket, time_buckets(self.population.step[self.ahead], self._least) + end])
        statistic = statistic_of(self.population, rows, bucket, kind, clauses, self.start)
        return is_abrupt(statistic, self.start, end, deviation(statistic.part(0, end), self.start))

    @cached_property
    def _by_attributes(self) -> Floats:
        return fitted_effects(list(self.bins), centred(self.values, self.bucket)[: self.split], np.ones(len(self.rows)))

    @cached_property
    def adjusted(self) -> Floats:
        """The values less the usual effects of attributes and environments, which a change of mix leaves alone."""
        values = self.values - self._by_attributes
        wide = [self.population.columns[column].values[self.rows] + 2 for column in self.population.wide_columns]
        return values - fitted_effects(wide, centred(values, self.bucket)[: self.split], np.ones(len(values)))

    @cached_property
    def winsorised(self) -> Floats:
        """`adjusted` with its extremes drawn in. A few disasters would otherwise drown a shift of many episodes."""
        errors = centred(self.adjusted, self.bucket)
        limit = WINSOR_LIMIT * errors.std()
        # The disasters moved the mean of their bucket too, so it is taken again without them.
        middle = self.adjusted - errors + np.clip(errors, -limit, limit)
        middle -= centred(middle, self.bucket)
        return np.clip(self.adjusted, middle - limit, middle + limit)

    @cached_property
    def _trends(self) -> Floats:
        """What each attribute's own speed of learning adds."""
        if not self.trend:
            return np.zeros(len(self.rows))
        time = self.x[self.bucket] - self.x[self.bucket[: self.split]].mean()
        errors = centred(self.adjusted, self.bucket)[: self.split]
        return fitted_effects(list(self.bins), errors, np.minimum(time, 2 * time[self.split - 1]))

    @cached_property
    def forecast_errors(self) -> Floats:
        """For each episode of the window, its value less its forecast."""
        values = self.adjusted - self._trends
        # Curves bend, so the latest part of the history has the last word on each attribute's effect.
        recent = slice(max(self.split - 3 * len(self.window), 0), None)
        errors = centred(values, self.bucket)[recent.start : self.split]
        values[recent] -= fitted_effects(list(self.bins[:, recent]), errors, np.ones(len(values[recent])))
        line = self.test_mean(values).forecast
        errors = values[self.split :] - line.at(self.x)[self.bucket[self.split :]]
        # So that one or two disasters do not draw the search to whatever they happen to share.
        return np.clip(errors, *(errors.mean() + side * WINSOR_LIMIT * errors.std() for side in (-1, 1)))

    def members(self, column: int) -> Members:
        if column not in self._members:
            values = centred(self.values - self._by_attributes - self._trends, self.bucket)
            codes = self.population.columns[column].values[self.rows]
            self._members[column] = members_of(codes, values, self.split, (1e-3 * self.spread) ** 2)
        return self._members[column]


def statistic_of(population: Population, rows: Ints, bucket: Ints, kind: str, clauses: Slice, start: int) -> Statistic:
    """What shows a change of this kind: a slice's gap for `rate`, its share for `mix`, else the mean."""
    x = np.bincount(bucket, population.step[rows]) / np.bincount(bucket)
    if kind == "rate":
        return Statistic.of_gap(x, bucket, population.value[rows], population.holds(clauses, rows), start)
    if kind == "mix":
        return Statistic.of_share(x, bucket, population.holds(clauses, rows))
    return Statistic.of_mean(x, bucket, population.value[rows])


def fitted_effects(groupings: list[Ints], errors: Floats, covariate: Floats) -> Floats:
    """An additive fit of `errors` by a multiple of `covariate` in each group, shrunk towards 0.

    The groupings and the covariate may run on past the errors, and the fit is given for all of them.
    """
    known = len(errors)
    errors, fit, own, squares = errors.copy(), np.zeros(len(covariate)), covariate[:known], covariate[:known] ** 2
    products, variance = errors * own, errors.var()
    for groups in groupings:
        size, seen = int(groups.max()) + 1, groups[:known].astype(np.intp)
        weight, total = np.bincount(seen, squares, minlength=size), np.bincount(seen, products, minlength=size)
        count = np.count_nonzero(weight)
        between = (total**2 / np.maximum(weight, 1e-100)).sum()
        if count < 2 or 2 * count > known or between <= variance * (count + 3 * np.sqrt(2 * count)):
            continue
        within = max(variance * known - between, 0) / (known - count)
        prior = max(between - within * count, 1e-100) / weight.sum()
        effect = (total / np.maximum(weight + within / prior, 1e-100))[groups] * covariate
        fit += effect
        errors -= effect[:known]
        products, variance = errors * own, errors.var()
    return fit
