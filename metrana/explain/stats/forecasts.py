"""Tests of a window against a history: of a mean, of a slice's gap from the rest, or of its share of the episodes.

The policy learns, slices learn at different speeds and episodes are correlated, so sampling noise says too little.
A quantity has changed only if it left the line through its own history by more than that history ever strayed.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.population import Floats, Ints, Mask, centred

BLOCKS = 20
FEWEST_BUCKETS = 5  # of a history that can show a trend and a spread about it
_TINY = 1e-100
_BLUR = 0.15


class Statistic(NamedTuple):
    """A quantity at each bucket: it is `total / weight`, and `noise` is the sampling variance of `total`."""

    x: Floats
    weight: Floats
    total: Floats
    noise: Floats

    @classmethod
    def of_mean(cls, x: Floats, bucket: Ints, values: Floats) -> "Statistic":
        count = np.bincount(bucket, minlength=len(x)).astype(float)
        squares = np.bincount(bucket, centred(values, bucket) ** 2, minlength=len(x))
        pooled = squares.sum() / max(np.maximum(count - 1, 0).sum(), 1)
        noise = np.where(count > 1, squares * count / np.maximum(count - 1, 1), pooled * count)
        return cls(x, count, np.bincount(bucket, values, minlength=len(x)), noise)

    @classmethod
    def of_share(cls, x: Floats, bucket: Ints, inside: Mask) -> "Statistic":
        return cls.of_mean(x, bucket, inside.astype(float))

    @classmethod
    def of_gap(cls, x: Floats, bucket: Ints, values: Floats, inside: Mask, start: int) -> "Statistic":
        """The slice's mean less that of the other episodes of the same bucket."""
        contrast, errors = gap_errors(bucket, values, inside, start)
        sums = (contrast**2, contrast * centred(values, bucket), (contrast * errors) ** 2)
        return cls(x, *(np.bincount(bucket, each, minlength=len(x)) for each in sums))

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
        return float(self.noise.sum() / max(self.weight.sum(), _TINY))


def gap_errors(bucket: Ints, values: Floats, inside: Mask, start: int) -> tuple[Floats, Floats]:
    """Each episode's weight in the gap, and its distance from its own side, before bucket `start` and from it on."""
    contrast, errors = centred(inside.astype(float), bucket), centred(values, bucket)
    split = np.searchsorted(bucket, start)
    for period in (slice(split), slice(split, None)):
        own = contrast[period]
        errors[period] -= own * (own @ errors[period] / max(float(own @ own), _TINY))
    return contrast, errors


class Forecast(NamedTuple):
    """A line through the buckets from `first_bucket` to the window, and how far off it may be there."""

    level: float
    slope: float
    centre: float
    reach: float  # the x beyond which the line is held level
    variance: float
    freedom: float
    first_bucket: int

    def at(self, x: Floats) -> Floats:
        return self.level + self.slope * (np.minimum(x, self.reach) - self.centre)


class Deviation(NamedTuple):
    """How the window differs from its forecast. `z` is a normal score, and 0 if the quantity only levelled off."""

    expected: float
    error: float
    z: float
    forecast: Forecast


def deviation(
    statistic: Statistic, start: int, *, trend: bool = True, least_noise: float = 0.0, negligible: float = 0.0
) -> Deviation:
    """Tests the buckets from `start` on against those before.

    `least_noise` is a floor for the window's sampling variance, and `negligible` an error that is never of interest.
    """
    history, window = statistic.part(0, start), statistic.part(start)
    weight = float(window.weight.sum())
    if weight <= 0 or history.weight.sum() <= 0:
        return Deviation(window.mean, 0.0, 0.0, Forecast(window.mean, 0.0, 0.0, 0.0, np.inf, 1.0, 0))
    noise = max(float(window.noise.sum()), least_noise)
    used = np.flatnonzero(history.weight > 0)
    lengths = [len(used) >> halvings for halvings in range(4 if trend else 1)]
    lines = [
        _forecast(history, used[-length:], window, noise, negligible, trend)
        for length in lengths
        if length >= FEWEST_BUCKETS or length == len(used)
    ]
    # The length is chosen by the history alone, so the choice cannot favour a finding.
    best = min(lines, key=lambda line: line.variance * scipy.special.stdtrit(line.freedom, 1e-5) ** 2)
    expected = float(best.at(window.x) @ window.weight / weight)
    error = window.mean - expected
    z = float(np.sign(error)) * float(normal_scores(abs(error) / np.sqrt(max(best.variance, _TINY)), best.freedom))
    if trend:
        z = float(np.sign(z)) * min(abs(z), _most_credible_score(history, window, error))
    return Deviation(expected, error, z, best)


def _forecast(
    history: Statistic, buckets: Ints, window: Statistic, noise: float, negligible: float, trend: bool
) -> Forecast:
    count = min(BLOCKS, len(buckets))
    block = np.arange(len(buckets)) * count // len(buckets)
    weight, total = np.bincount(block, history.weight[buckets]), np.bincount(block, history.total[buckets])
    x, y = np.bincount(block, (history.x * history.weight)[buckets]) / weight, total / weight
    whole, window_weight = weight.sum(), window.weight.sum()
    unit = history.noise[buckets].sum() / whole
    centre, level = x @ weight / whole, y @ weight / whole
    x = x - centre
    sloped = trend and count >= FEWEST_BUCKETS
    spread = max(weight @ x**2, _TINY)
    slope = (weight * x) @ y / spread if sloped else 0.0
    residuals = (y - level - slope * x) * np.sqrt(weight)
    freedom = max(count - 1 - sloped, 1)
    strayed = residuals @ residuals / freedom

    # A slope that the history barely shows is mostly noise, and would be extrapolated as such.
    trust = slope**2 / max(slope**2 + max(strayed, unit) / spread, _TINY)
    reach = history.x[buckets[-1]] + (history.x[buckets[-1]] - history.x[buckets[0]]) / 2 + 1
    lever = np.minimum(window.x, reach) @ window.weight / window_weight - centre
    leverage = 1 / whole + trust * lever**2 / spread
    sampling = max(noise / window_weight, unit) / window_weight + unit * leverage

    # What the blocks stray beyond sampling noise. If it persists from block to block, a window does not average it out.
    excess = max(strayed - unit * (1 + 0.5 * np.sqrt(2 / freedom)), 0.0) * count / whole
    correlation = residuals[1:] @ residuals[:-1] / max(residuals @ residuals, _TINY)
    persistence = float(np.clip(2 * (correlation + 2 / count), 0, 1))
    averaged = min(whole / count / window_weight, 1.0)
    drift = excess * (1 + 1.5 * persistence) * (averaged + persistence * (1 - averaged) + leverage * whole / count)
    variance = sampling + drift + negligible**2
    # Satterthwaite's degrees of freedom: the sampling part is known well, the drift only from these blocks.
    sampling_freedom = max(whole + window_weight - len(buckets), 3) * 4
    vagueness = (drift**2 / freedom + sampling**2 / sampling_freedom) / max(variance**2, _TINY)
    return Forecast(level, slope * trust, centre, reach, variance, 1 / max(vagueness, 1e-6), int(buckets[0]))


def _most_credible_score(history: Statistic, window: Statistic, error: float) -> float:
    """A curve that flattens leaves its trend too. But it stays at its level, with no step where the window begins."""
    backwards = np.cumsum(history.weight[::-1])
    length = int(np.searchsorted(backwards, window.weight.sum())) + 1
    recent = history.part(max(len(backwards) - length, 0))
    variance = sum(part.unit_variance / part.weight.sum() for part in (recent, window))
    if (window.mean - recent.mean) * np.sign(error) > max(2 * np.sqrt(variance), 0.3 * abs(error)):
        return np.inf
    # On a steep curve, a real fall may not undo the learning of the window's own length.
    sides = history.part(max(len(backwards) - max(3 * length // 2, 3), 0)), window
    if min(np.count_nonzero(side.weight) for side in sides) < 2:
        return 0.0
    edge = (history.x[-1] + window.x[0]) / 2
    (before, before_variance), (after, after_variance) = (_line_at(side, edge) for side in sides)
    step, noise = (after - before) * np.sign(error), np.sqrt(before_variance + after_variance) + _TINY
    return float(1.7 * step / noise) if step > max(1.5 * noise, 0.6 * abs(error) - noise) else 0.0


def _line_at(statistic: Statistic, x: float) -> tuple[float, float]:
    """The value at `x` of the line through a statistic, and its sampling variance."""
    offset = statistic.x - statistic.centre
    spread, lever = max(float(statistic.weight @ offset**2), _TINY), x - statistic.centre
    variance = statistic.unit_variance * (1 / statistic.weight.sum() + lever**2 / spread)
    return float(statistic.mean + lever * (statistic.total @ offset) / spread), variance


def normal_scores(t: Any, freedom: float) -> Floats:
    """The normal scores with the same tails as these positive scores of Student's distribution."""
    tail, far = scipy.special.stdtr(freedom, -t), np.sqrt(freedom * np.log1p(np.minimum(t, 1e100) ** 2 / freedom))
    return np.where(tail > 1e-300, -scipy.special.ndtri(tail), far)


def log_p(z: float) -> float:
    """The logarithm of a normal score's two-sided p-value."""
    return float(scipy.special.log_ndtr(-abs(z)) + np.log(2))


def chernoff_scores(pool: Floats, means: Floats, counts: Floats) -> Floats:
    """Normal scores for means of `counts` draws from `pool` being as high as `means`, by Chernoff's bound.

    For normal values these are the usual scores. Where rare disasters are part of the pool they are much lower.
    """
    scale = max(float(pool.std()), _TINY)
    rounded = np.rint((pool - pool.mean()) / scale * 20).astype(int)
    frequency = np.bincount(rounded - rounded.min())
    seen = np.flatnonzero(frequency)
    values, tilts = (seen + rounded.min()) / 20, np.geomspace(0.005, 20, 56)
    values = values - values @ frequency[seen] / len(pool)
    # Each value is blurred by a part of its size, since the next disaster may be a little worse than the last.
    exponents = np.outer(tilts, values) + np.outer(tilts, _BLUR * values) ** 2 / 2
    largest = exponents.max(axis=1)
    cumulants = np.log(np.exp(exponents - largest[:, None]) @ frequency[seen] / len(pool)) + largest
    rate = (np.outer(np.maximum(means / scale, 0), tilts) - cumulants).max(axis=1)
    return np.sqrt(2 * counts * np.maximum(rate, 0))


def is_abrupt(statistic: Statistic, start: int, end: int, found: Deviation) -> bool:
    """Whether a step within buckets `start` to `end` fits better than any gradual bend, as learning and curricula make.

    The statistic may run on past `end`: a bend that has only just begun shows in what follows.
    """
    width = end - start
    if not _has_an_edge(statistic, start, max(width // 4, 1), found.error):
        return False
    first = max(start - max(width, 3), 0)
    near = statistic.part(first, end + max(width, 3))
    excess = (near.total - near.weight * found.forecast.at(near.x)) * np.sign(found.error)
    sums, weights = np.append(0, np.cumsum(excess)), np.append(0, np.cumsum(near.weight))
    stride, count = max(width // 12, 1), len(excess)
    begins, ends = np.arange(max(start - first - 1, 0), end - first, stride)[:, None], np.arange(count, 0, -stride)
    boxes = np.maximum(sums[ends] - sums[begins], 0) ** 2 / np.maximum(weights[ends] - weights[begins], _TINY)
    step = np.where(ends > begins, boxes, 0).max()
    knots = np.arange(-1, end - first - 1, stride)[:, None]
    for length in (0.25, 0.5, 1, 2, 4, 8):
        ramps = np.clip((np.arange(count) - knots) / max(length * width, 4 * max(length, 1)), 0, 1)
        ramps = np.concatenate([ramps, ramps**2, ramps**2 * (3 - 2 * ramps)])
        bend = (np.maximum(ramps @ excess, 0) ** 2 / np.maximum(ramps**2 @ near.weight, _TINY)).max()
        # A short ramp is so like a step that noise alone can favour it.
        if bend - step > (8 if length < 2 else 4) * near.unit_variance + 1e-9 * step:
            return False
    return True


def _has_an_edge(statistic: Statistic, start: int, span: int, error: float) -> bool:
    """False if the rise across `start` is clearly no greater than the rises just before and after it."""
    parts = [
        statistic.part(max(start + place * span, 0), max(start + (place + 1) * span, 0)) for place in (-2, -1, 0, 1)
    ]
    if not all(part.weight.sum() for part in parts[:3]):
        return True
    has_all = parts[3].weight.sum() > 0
    factors = list(zip((0.5, -1.5, 1.5, -0.5) if has_all else (1, -2, 1), parts, strict=False))
    edge = sum(factor * part.mean for factor, part in factors) * np.sign(error)
    variance = sum(factor**2 * part.unit_variance / part.weight.sum() for factor, part in factors)
    return bool(edge > 0.4 * abs(error) - np.sqrt(variance))
