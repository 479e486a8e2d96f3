"""A window with its history, and their values adjusted for the effects that the history shows."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import numpy as np

from metrana.explain.stats.forecasts import Deviation, Statistic, deviation, is_abrupt
from metrana.explain.stats.population import Floats, Ints, Mask, Population, Slice, bucket_means, centred, time_buckets
from metrana.explain.stats.sets import Members, members_of

# Episodes. Smaller buckets date a change more exactly, but their variances are too rough to test with.
SMALLEST_BUCKET = 8
# Standard deviations of the episodes. With enough episodes any difference is significant; one below this is ignored.
NEGLIGIBLE = 0.03
_MOST_BUCKETS = 160  # of a history; more would cost time, and the forecast pools them into 20 blocks anyway
# Standard deviations. A lower limit resists outliers better, but takes more from a real fault in a few episodes.
_WINSOR_LIMIT = 3
# The range that a change is described from. A longer one is less noisy, but on a rising curve it is out of date.
_RECENT_STEPS, _RECENT_EPISODES = 10, 40
# A drift is judged on the last two sixths of a history; shorter parts are noisier, and longer ones miss a recent start.
# It needs this score, and may speed up this many times. More would take a curriculum's sudden jump for its drift.
_DRIFT_PARTS, _DRIFT_SCORE, _DRIFT_SPEED_UP = 6, 3.0, 3.0

Kind = Literal["rate", "mix"]  # a slice did worse or better, or there was more or less of it


class Periods:
    """The episodes of a history, then those of a window: `rows[:split]` and `rows[split:]`.

    The window's first bucket is `start`, and `x` is each bucket's mean RL step. `ahead` holds some episodes after the
    window. Without `trend`, the history is too short or too far off to extrapolate, and its mean is the forecast.
    """

    def __init__(self, population: Population, history: Ints, window: Ints, ahead: Ints, *, trend: bool = True) -> None:
        self.population, self.ahead, self.trend = population, ahead, trend
        self.rows, self.split = np.concatenate([history, window]), len(history)
        self._bucket_size = max(SMALLEST_BUCKET, min(len(history) // _MOST_BUCKETS, len(window) // 4))
        before, within = (time_buckets(population.step[rows], self._bucket_size) for rows in (history, window))
        self.start = int(before[-1]) + 1
        self.bucket = np.concatenate([before, within + self.start])
        self.x = bucket_means(population.step[self.rows], self.bucket)
        self.values = population.value[self.rows]
        self._members: dict[int, Members] = {}

    @property
    def history(self) -> Ints:
        return self.rows[: self.split]

    @property
    def window(self) -> Ints:
        return self.rows[self.split :]

    @cached_property
    def recent(self) -> Ints:
        """The last whole RL steps of the history, about as many as the window has: a sentence's "before"."""
        # An earlier change may have been cut out of the history, and a named range cannot have a hole.
        history = self.history[np.flatnonzero(np.diff(self.history) > 1).max(initial=-1) + 1 :]
        if not self.trend:
            return history
        steps, (first, last) = self.population.step[history], self.population.step[self.window[[0, -1]]]
        width = min(last - first + 1, max(_RECENT_STEPS, (steps[-1] - steps[0]) // 4))
        return history[steps >= min(steps[-1] - width + 1, steps[-_RECENT_EPISODES:][0])]

    @cached_property
    def has_widened(self) -> bool:
        """Whether the episodes of a bucket lie twice as far apart in the window as they did, as when a part fails."""
        distances = np.abs(centred(self.values, self.bucket))
        return bool(distances[self.split :].mean() > 2 * distances[: self.split].mean())

    @cached_property
    def bins(self) -> Ints:
        return self.population.clause_index.bins.take(self.rows, axis=1)

    @cached_property
    def spread(self) -> float:
        """The standard deviation of the episodes within buckets. It is never 0, so that it can divide."""
        return max(float(centred(self.values, self.bucket).std()), 1e-9 * float(np.abs(self.values).max()), 1e-30)

    def without(self, clauses: Slice) -> "Periods | None":
        """The same periods without a slice. None if too few episodes are left."""
        parts = [rows[~self.population.holds(clauses, rows)] for rows in (self.history, self.window, self.ahead)]
        if min(len(parts[0]), len(parts[1])) < SMALLEST_BUCKET:
            return None
        return Periods(self.population, *parts, trend=self.trend)

    def holds(self, clauses: Slice) -> Mask:
        return self.population.holds(clauses, self.rows)

    def test(self, statistic: Statistic, *, least_variance: float = 0.0, scale: float | None = None) -> Deviation:
        negligible = NEGLIGIBLE * (self.spread if scale is None else scale)
        return deviation(statistic, self.start, trend=self.trend, least_variance=least_variance, negligible=negligible)

    def test_mean(self, values: Floats, inside: Mask | None = None) -> Deviation:
        chosen = np.isfinite(values) if inside is None else inside & np.isfinite(values)
        mean = Statistic.of_mean(self.x, self.bucket[chosen], values[chosen])
        scale = float(np.sqrt(mean.unit_variance)) + 1e-9 * abs(mean.mean)
        found = self.test(mean, least_variance=self._cluster_variance(values) if chosen.all() else 0.0, scale=scale)
        # A line may run past the best or the worst value that any episode has had, and nobody expects that.
        expected = float(np.clip(found.expected, values[chosen].min(), values[chosen].max())) if chosen.any() else 0.0
        return found._replace(expected=expected, error=found.error + found.expected - expected)

    def test_share(self, inside: Mask) -> Deviation:
        share = Statistic.of_share(self.x, self.bucket, inside)
        return self.test(share, least_variance=self._cluster_variance(inside), scale=0.1)

    def _cluster_variance(self, values: Floats | Mask) -> float:
        """The variance of the window's total that comes from which environments it happened to draw.

        A batch of prompts is a cluster sample: all the answers to one prompt count as one draw.
        """
        environment = self.population.environment[self.rows]
        drawn = environment[self.split :]
        left_out = 1 - np.count_nonzero(np.bincount(drawn)) / np.count_nonzero(np.bincount(environment))
        if not left_out:
            return 0.0
        sums = np.bincount(drawn, values[self.split :] - values[self.split :].mean())
        # The episodes just before count too, since a share of 0 has no variance of its own.
        earlier = slice(max(self.split - len(drawn), 0), self.split)
        before = np.bincount(environment[earlier], values[earlier] - values[earlier].mean())
        return float(left_out * max(sums @ sums, before @ before))

    def is_abrupt(self, kind: Kind | None, clauses: Slice) -> bool:
        """Whether the change looks more like a step than like a ramp. The arguments are those of `statistic_of`."""
        if not self.trend:
            return True
        rows, end = np.concatenate([self.rows, self.ahead]), len(self.x)
        bucket = np.concatenate([self.bucket, time_buckets(self.population.step[self.ahead], self._bucket_size) + end])
        statistic = statistic_of(self.population, rows, bucket, kind, clauses, self.start)
        return is_abrupt(statistic, self.start, end, deviation(statistic.part(0, end), self.start))

    def continues_a_drift(self, values: Floats, direction: float) -> bool:
        """Whether the mean of these values was already moving this way, at about the pace of the window's start."""
        length, known = max(self.start // _DRIFT_PARTS, 1), np.isfinite(values)
        if not self.trend or 2 * length > self.start:
            return False
        mean = Statistic.of_mean(self.x, self.bucket[known], values[known] * direction)
        edges = [self.start + place * length for place in (-2, -1, 0, 1)]
        early, late, now = parts = list(map(mean.part, edges, edges[1:]))
        if not all(part.weight.sum() for part in parts) or now.centre <= late.centre:
            return False
        pace_before, pace_now = ((b.mean - a.mean) / (b.centre - a.centre) for a, b in ((early, late), (late, now)))
        noise = np.sqrt(sum(part.unit_variance / part.weight.sum() for part in (early, late)))
        return bool(late.mean - early.mean > _DRIFT_SCORE * noise and pace_now < _DRIFT_SPEED_UP * pace_before)

    @cached_property
    def _attribute_effects(self) -> Floats:
        residuals = centred(self.values, self.bucket)[: self.split]
        return fitted_effects(self.bins, residuals, len(self.rows))

    @cached_property
    def adjusted(self) -> Floats:
        """The values less the usual effects of attributes and environments. A change of mix does not move these."""
        values = self.values - self._attribute_effects
        wide = [self.population.columns[column].values[self.rows] + 2 for column in self.population.wide_columns]
        return values - fitted_effects(wide, centred(values, self.bucket)[: self.split], len(values))

    @cached_property
    def winsorised(self) -> Floats:
        """`adjusted`, clipped around each bucket's mean. A few outliers would otherwise hide a shift of many."""
        residuals = centred(self.adjusted, self.bucket)
        # The outliers moved the mean of their bucket too, so it is taken again after clipping them.
        middle = self.adjusted - residuals + winsorise(residuals)
        middle -= centred(middle, self.bucket)
        limit = _WINSOR_LIMIT * residuals.std()
        return np.clip(self.adjusted, middle - limit, middle + limit)

    @cached_property
    def _attribute_trends(self) -> Floats:
        """What each attribute's own speed of learning adds to an episode."""
        if not self.trend:
            return np.zeros(len(self.rows))
        time = self.x[self.bucket] - self.x[self.bucket[: self.split]].mean()
        residuals = centred(self.adjusted, self.bucket)[: self.split]
        return fitted_effects(self.bins, residuals, len(time), np.minimum(time, 2 * time[self.split - 1]))

    @cached_property
    def forecast_errors(self) -> Floats:
        """For each episode of the window, its value less its forecast."""
        values = self.adjusted - self._attribute_trends
        # Learning curves are not straight, so each attribute's effect is fitted again on the end of the history.
        latest = slice(max(self.split - 3 * len(self.window), 0), None)
        residuals = centred(values, self.bucket)[latest.start : self.split]
        values[latest] -= fitted_effects(self.bins[:, latest], residuals, len(values[latest]))
        line = self.test_mean(values).forecast
        # Clipped, so that one or two outliers do not draw the search to whatever they happen to share.
        return winsorise(values[self.split :] - line.at(self.x)[self.bucket[self.split :]])

    def members(self, column: int) -> Members:
        """How far each environment, or each value of another wide column, is from its own forecast."""
        if column not in self._members:
            values = centred(self.values - self._attribute_effects - self._attribute_trends, self.bucket)
            codes = self.population.columns[column].values[self.rows]
            self._members[column] = members_of(codes, values, self.split, (1e-3 * self.spread) ** 2)
        return self._members[column]


def statistic_of(
    population: Population, rows: Ints, bucket: Ints, kind: Kind | None, clauses: Slice, start: int
) -> Statistic:
    """What shows a change of this kind: a slice's gap for `rate`, its share for `mix`, and for None the mean."""
    x = bucket_means(population.step[rows], bucket)
    if kind == "rate":
        return Statistic.of_gap(x, bucket, population.value[rows], population.holds(clauses, rows), start)
    if kind == "mix":
        return Statistic.of_share(x, bucket, population.holds(clauses, rows))
    return Statistic.of_mean(x, bucket, population.value[rows])


def winsorise(values: Floats) -> Floats:
    """The values, clipped to a few standard deviations around their mean."""
    mean, limit = values.mean(), _WINSOR_LIMIT * values.std()
    return np.clip(values, mean - limit, mean + limit)


def fitted_effects(groupings: Iterable[Ints], residuals: Floats, size: int, covariate: Floats | None = None) -> Floats:
    """An additive random-effects fit: in each group of each grouping, a constant or a multiple of `covariate`.

    Each is shrunk towards 0. The groupings and the covariate have `size` rows, of which the first have the residuals.
    The fit is given for all.
    """
    known, fit, variance = len(residuals), np.zeros(size), residuals.var()
    squares, products = (
        (None, residuals) if covariate is None else (covariate[:known] ** 2, residuals * covariate[:known])
    )
    for groups in groupings:
        seen = groups[:known].astype(np.intp)
        weight, total = np.bincount(seen, squares), np.bincount(seen, products)
        count = np.count_nonzero(weight)
        between = (total**2 / np.maximum(weight, 1e-100)).sum()
        # A grouping is used only if its sum of squares is three standard deviations above what chance gives.
        if count < 2 or 2 * count > known or between <= variance * (count + 3 * np.sqrt(2 * count)):
            continue
        within = max(variance * known - between, 0) / (known - count)
        prior = max(between - within * count, 1e-100) / weight.sum()
        effects = np.zeros(int(groups.max()) + 1)
        effects[: len(total)] = total / np.maximum(weight + within / prior, 1e-100)
        effect = effects.take(groups) if covariate is None else effects.take(groups) * covariate
        fit += effect
        residuals = residuals - effect[:known]
        products, variance = residuals if covariate is None else residuals * covariate[:known], residuals.var()
    return fit


def effects_within_buckets(population: Population, rows: Ints, bucket: Ints) -> Floats:
    """What its attributes add to each episode: a regression within buckets, so that it takes no credit for time.

    `fitted_effects` alone understates the effect of an attribute that drifts, since the buckets' means hold most of it.
    """
    index, residuals = population.clause_index, centred(population.value[rows], bucket)
    regressors = []
    for place, bins in zip(index.searched, index.bins, strict=True):
        if (effect := fitted_effects([bins[rows]], residuals, len(rows))).any():
            regressors.append(effect)
            numbers = population.columns[place].values[rows]
            if population.columns[place].levels is None and np.isfinite(numbers).all():
                regressors.append(winsorise(numbers / np.abs(numbers).max()))
    if not regressors:
        return np.zeros(len(rows))
    within = np.array([centred(one, bucket) for one in regressors])
    return np.linalg.lstsq(within @ within.T, within @ residuals, rcond=1e-9)[0] @ regressors
