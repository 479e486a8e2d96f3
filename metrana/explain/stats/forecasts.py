"""The test of a statistic in a window against the trend of its history: a mean, a slice's gap, or a slice's share.

The policy learns, slices learn at different speeds and episodes are correlated, so sampling error understates the
noise. The test fits a line to the history, and its prediction interval includes the history's scatter about that line.
"""

from typing import NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.population import Floats, Ints, Mask, bucket_sizes, bucket_sums, centred

# A history is pooled into this many blocks. More give a better estimate of their scatter, but are more correlated.
BLOCKS = 20
FEWEST_BUCKETS = 5  # of a history that can show a trend and the scatter about it
MAD_OF_NORMAL = 0.6745  # the median absolute deviation of a standard normal variable
_TINY = 1e-100
# The next outlier may be somewhat worse than the worst so far. More smoothing forgives more, real faults included.
_SMOOTHING = 0.15


class Statistic(NamedTuple):
    """A statistic in each bucket, at the RL step `x`. It is `total / weight`, and `variance` is that of `total`."""

    x: Floats
    weight: Floats
    total: Floats
    variance: Floats

    @classmethod
    def of_mean(cls, x: Floats, bucket: Ints, values: Floats) -> "Statistic":
        count = bucket_sizes(bucket, len(x))
        total = bucket_sums(values, count)
        squares = bucket_sums((values - (total / np.maximum(count, 1)).repeat(count)) ** 2, count)
        pooled = squares.sum() / max(np.maximum(count - 1, 0).sum(), 1)
        variance = np.where(count > 1, squares * count / np.maximum(count - 1, 1), pooled * count)
        return cls(x, count.astype(float), total, variance)

    @classmethod
    def of_share(cls, x: Floats, bucket: Ints, inside: Mask) -> "Statistic":
        return cls.of_mean(x, bucket, inside.astype(float))

    @classmethod
    def of_gap(cls, x: Floats, bucket: Ints, values: Floats, inside: Mask, start: int) -> "Statistic":
        """The slice's mean less that of the other episodes of the same bucket."""
        return cls.of_regression(x, bucket, gap_regression(bucket, values, inside, start))

    @classmethod
    def of_regression(cls, x: Floats, bucket: Ints, regression: "GapRegression") -> "Statistic":
        contrast, values, influence = regression
        sizes = bucket_sizes(bucket, len(x))
        return cls(x, *(bucket_sums(each, sizes) for each in (contrast**2, contrast * values, influence**2)))

    def part(self, first: int, end: int | None = None) -> "Statistic":
        return Statistic(*(field[first:end] for field in self))

    @property
    def mean(self) -> float:
        return float(self.total.sum() / max(self.weight.sum(), _TINY))

    @property
    def centre(self) -> float:
        return float(self.x @ self.weight / max(self.weight.sum(), _TINY))

    @property
    def unit_variance(self) -> float:
        """For a mean, the variance of one episode."""
        return float(self.variance.sum() / max(self.weight.sum(), _TINY))


class GapRegression(NamedTuple):
    """A regression on being in a slice, within buckets. Each field has a number for each episode."""

    contrast: Floats  # the regressor
    values: Floats  # less their bucket's mean
    influence: Floats  # the regressor times the residual


def gap_regression(bucket: Ints, values: Floats, inside: Mask, start: int) -> GapRegression:
    """It is fitted once before the bucket `start`, and once from there on."""
    contrast, values = centred(inside.astype(float), bucket), centred(values, bucket)
    split, influence = np.searchsorted(bucket, start), np.empty(len(values))
    for period in (slice(split), slice(split, None)):
        regressor = contrast[period]
        gap = regressor @ values[period] / max(float(regressor @ regressor), _TINY)
        influence[period] = regressor * (values[period] - regressor * gap)
    return GapRegression(contrast, values, influence)


class Forecast(NamedTuple):
    """A line through the end of a history, and the variance of the window's error if nothing has changed."""

    level: float
    slope: float
    centre: float
    reach: float  # the x beyond which the line is held level
    variance: float
    freedom: float  # the degrees of freedom of `variance`

    def at(self, x: Floats) -> Floats:
        return self.level + self.slope * (np.minimum(x, self.reach) - self.centre)


class Deviation(NamedTuple):
    """How the window differs from its forecast. `z` is 0 if the statistic only levelled off."""

    expected: float
    error: float  # the window's value less `expected`
    z: float
    forecast: Forecast


def deviation(
    statistic: Statistic, start: int, *, trend: bool = True, least_variance: float = 0.0, negligible: float = 0.0
) -> Deviation:
    """Tests the buckets from `start` on against those before.

    `least_variance` is a floor for the variance of the window's total. An error as small as `negligible` never counts.
    """
    history, window = statistic.part(0, start), statistic.part(start)
    weight = float(window.weight.sum())
    if weight <= 0 or history.weight.sum() <= 0:
        return Deviation(window.mean, 0.0, 0.0, Forecast(window.mean, 0.0, 0.0, 0.0, np.inf, 1.0))
    variance = max(float(window.variance.sum()), least_variance)
    used = np.flatnonzero(history.weight > 0)
    # Lines through the whole history, and through its last half, quarter and eighth, where a curve is straighter.
    lengths = [len(used) >> halvings for halvings in range(4 if trend else 1)]
    lines = [
        _forecast(history, used[-length:], window, variance, negligible, trend)
        for length in lengths
        if length >= FEWEST_BUCKETS or length == len(used)
    ]
    # The one with the narrowest prediction interval. The window's mean has no say, so this cannot favour a finding.
    best = min(lines, key=lambda line: line.variance * scipy.special.stdtrit(line.freedom, 1e-5) ** 2)
    expected = float(best.at(window.x) @ window.weight / weight)
    error = window.mean - expected
    size = float(normal_scores(abs(error) / np.sqrt(max(best.variance, _TINY)), best.freedom))
    if trend:
        size = min(size, _score_against_levelling_off(history, window, error))
    return Deviation(expected, error, float(np.sign(error)) * size, best)


def _forecast(
    history: Statistic, buckets: Ints, window: Statistic, window_variance: float, negligible: float, trend: bool
) -> Forecast:
    """Weighted least squares on the means of blocks of these buckets."""
    count = min(BLOCKS, len(buckets))
    block = np.arange(len(buckets)) * count // len(buckets)
    weight, total = np.bincount(block, history.weight[buckets]), np.bincount(block, history.total[buckets])
    x, y = np.bincount(block, (history.x * history.weight)[buckets]) / weight, total / weight
    history_weight, window_weight = weight.sum(), window.weight.sum()
    unit_variance = history.variance[buckets].sum() / history_weight
    centre, level = x @ weight / history_weight, y @ weight / history_weight
    x = x - centre
    has_slope = trend and count >= FEWEST_BUCKETS
    x_squares = max(weight @ x**2, _TINY)
    slope = (weight * x) @ y / x_squares if has_slope else 0.0
    residuals = (y - level - slope * x) * np.sqrt(weight)
    freedom = max(count - 1 - has_slope, 1)
    residual_variance = residuals @ residuals / freedom

    # A slope that the history barely shows is mostly noise, so it is shrunk towards 0.
    shrinkage = slope**2 / max(slope**2 + max(residual_variance, unit_variance) / x_squares, _TINY)
    # No learning curve goes on for ever, so the line is extended by at most half its length.
    reach = history.x[buckets[-1]] + (history.x[buckets[-1]] - history.x[buckets[0]]) / 2 + 1
    distance = np.minimum(window.x, reach) @ window.weight / window_weight - centre
    leverage = 1 / history_weight + shrinkage * distance**2 / x_squares
    sampling = max(window_variance / window_weight, unit_variance) / window_weight + unit_variance * leverage

    # The variance of the blocks beyond sampling error. The more autocorrelated, the less a window averages it out.
    excess = max(residual_variance - unit_variance * (1 + 0.5 * np.sqrt(2 / freedom)), 0.0) * count / history_weight
    autocorrelation = residuals[1:] @ residuals[:-1] / max(residuals @ residuals, _TINY)
    # Residuals about a fitted line understate their autocorrelation, so it is corrected for that bias and doubled.
    persistence = float(np.clip(2 * (autocorrelation + 2 / count), 0, 1))
    averaged = min(history_weight / count / window_weight, 1.0)
    kept = averaged + persistence * (1 - averaged) + leverage * history_weight / count
    drift = excess * (1 + 1.5 * persistence) * kept
    variance = sampling + drift + negligible**2
    # Satterthwaite's degrees of freedom: the sampling part is known well, the drift only from these blocks.
    sampling_freedom = max(history_weight + window_weight - len(buckets), 3) * 4
    over_freedom = (drift**2 / freedom + sampling**2 / sampling_freedom) / max(variance**2, _TINY)
    return Forecast(level, slope * shrinkage, centre, reach, variance, 1 / max(over_freedom, 1e-6))


def _score_against_levelling_off(history: Statistic, window: Statistic, error: float) -> float:
    """A limit for the score. A curve that flattens leaves its trend too, but keeps its level and has no step."""
    backwards = np.cumsum(history.weight[::-1])
    length = int(np.searchsorted(backwards, window.weight.sum())) + 1
    recent = history.part(max(len(backwards) - length, 0))
    variance = sum(part.unit_variance / part.weight.sum() for part in (recent, window))
    if (window.mean - recent.mean) * np.sign(error) > max(2 * np.sqrt(variance), 0.3 * abs(error)):
        return np.inf
    # On a steep curve a real fall may leave the window above the recent level. A line on each side of the window's
    # start then shows it, as in a regression discontinuity, and must account for most of the error.
    sides = history.part(max(len(backwards) - max(3 * length // 2, 3), 0)), window
    if min(np.count_nonzero(side.weight) for side in sides) < 2:
        return 0.0
    edge = (history.x[-1] + window.x[0]) / 2
    (before, before_variance), (after, after_variance) = (_line_at(side, edge) for side in sides)
    step, noise = (after - before) * np.sign(error), np.sqrt(before_variance + after_variance) + _TINY
    # The ends of two short lines are noisy, and this is only a supporting test, so its score is scaled up.
    return float(1.7 * step / noise) if step > max(1.5 * noise, 0.6 * abs(error) - noise) else 0.0


def _line_at(statistic: Statistic, x: float) -> tuple[float, float]:
    """The value at `x` of the line through a statistic, and its sampling variance."""
    offset = statistic.x - statistic.centre
    x_squares, distance = max(float(statistic.weight @ offset**2), _TINY), x - statistic.centre
    variance = statistic.unit_variance * (1 / statistic.weight.sum() + distance**2 / x_squares)
    return float(statistic.mean + distance * (statistic.total @ offset) / x_squares), variance


def normal_scores(t: Floats | float, freedom: float) -> Floats:
    """The normal scores with the same tails as these positive values of Student's t."""
    tail, far = scipy.special.stdtr(freedom, -t), np.sqrt(freedom * np.log1p(np.minimum(t, 1e100) ** 2 / freedom))
    return np.where(tail > 1e-300, -scipy.special.ndtri(tail), far)


def log_p(z: float) -> float:
    """The logarithm of a normal score's two-sided p-value."""
    return float(scipy.special.log_ndtr(-abs(z)) + np.log(2))


def chernoff_scores(pool: Floats, means: Floats, counts: Floats) -> Floats:
    """Normal scores for the mean of `counts` draws from `pool` exceeding the pool's own by `means`.

    They come from Chernoff's bound. For normal values they are the usual scores; with outliers they are much lower.
    """
    scale = max(float(pool.std()), _TINY)
    # A histogram of the pool, in twentieths of a standard deviation.
    rounded = np.rint((pool - pool.mean()) / scale * 20).astype(int)
    frequency = np.bincount(rounded - rounded.min())
    seen = np.flatnonzero(frequency)
    values, tilts = (seen + rounded.min()) / 20, np.geomspace(0.005, 20, 56)
    values = values - values @ frequency[seen] / len(pool)
    exponents = np.outer(tilts, values) + np.outer(tilts, _SMOOTHING * values) ** 2 / 2
    largest = exponents.max(axis=1)
    cumulants = np.log(np.exp(exponents - largest[:, None]) @ frequency[seen] / len(pool)) + largest
    rate = (np.outer(np.maximum(means / scale, 0), tilts) - cumulants).max(axis=1)
    return np.sqrt(2 * counts * np.maximum(rate, 0))


def is_abrupt(statistic: Statistic, start: int, end: int, found: Deviation) -> bool:
    """Whether a step within the buckets `start` to `end` fits as well as any ramp, such as learning and curricula make.

    The statistic may run on past `end`, where a ramp that has only just begun would show.
    """
    width = end - start
    if not _has_a_discontinuity(statistic, start, max(width // 4, 1), found.error):
        return False
    first = max(start - max(width, 3), 0)
    near = statistic.part(first, end + max(width, 3))
    excess = (near.total - near.weight * found.forecast.at(near.x)) * np.sign(found.error)
    sums, weights = np.append(0, np.cumsum(excess)), np.append(0, np.cumsum(near.weight))
    # The sum of squares that the best step explains, over all its beginnings and ends.
    stride, count = max(width // 12, 1), len(excess)
    begins, ends = np.arange(max(start - first - 1, 0), end - first, stride)[:, None], np.arange(count, 0, -stride)
    steps = np.maximum(sums[ends] - sums[begins], 0) ** 2 / np.maximum(weights[ends] - weights[begins], _TINY)
    by_step = np.where(ends > begins, steps, 0).max()
    # The same for straight, quadratic and S-shaped ramps of several lengths.
    knots = np.arange(-1, end - first - 1, stride)[:, None]
    for length in (0.25, 0.5, 1, 2, 4, 8):
        ramps = np.clip((np.arange(count) - knots) / max(length * width, 4 * max(length, 1)), 0, 1)
        ramps = np.concatenate([ramps, ramps**2, ramps**2 * (3 - 2 * ramps)])
        by_ramp = (np.maximum(ramps @ excess, 0) ** 2 / np.maximum(ramps**2 @ near.weight, _TINY)).max()
        # A short ramp is so like a step that noise alone can favour it, so it must win by more.
        if by_ramp - by_step > (8 if length < 2 else 4) * near.unit_variance + 1e-9 * by_step:
            return False
    return True


def _has_a_discontinuity(statistic: Statistic, start: int, span: int, error: float) -> bool:
    """False if the difference across `start` is clearly no greater than the differences just before and after it."""
    edges = [max(start + place * span, 0) for place in range(-2, 3)]
    parts = list(map(statistic.part, edges, edges[1:]))
    if not all(part.weight.sum() for part in parts[:3]):
        return True
    # A contrast that is 0 for a line and 1 for a unit step.
    contrast = list(zip((0.5, -1.5, 1.5, -0.5) if parts[3].weight.sum() else (1, -2, 1), parts, strict=False))
    step = sum(factor * part.mean for factor, part in contrast) * np.sign(error)
    variance = sum(factor**2 * part.unit_variance / part.weight.sum() for factor, part in contrast)
    return bool(step > 0.4 * abs(error) - np.sqrt(variance))
