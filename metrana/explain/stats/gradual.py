"""What happens slowly: a decline, which is a change, and the curvature of a learning curve, which is none."""

import math
from typing import NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import BLOCKS, FEWEST_BUCKETS, MAD_OF_NORMAL, Statistic, log_p
from metrana.explain.stats.periods import Periods, effects_within_buckets
from metrana.explain.stats.population import Floats, Ints, Mask, Population, centred, time_buckets
from metrana.explain.stats.verdicts import Assessment

_SMALLEST_BLOCK = 20  # episodes; the means of smaller blocks are too noisy to have a peak
# The least depth of a decline, in standard deviations of single episodes and in those of the blocks' means about a
# smooth curve. Lower ones report shallower declines, and more of the wandering of healthy runs.
_LEAST_DEPTH, _LEAST_DEPTH_IN_BLOCK_NOISE = 0.6, 6.0
# The part of its size that a change must have at the window's start. More would lose faults that take time to build.
_PRESENT_AT_START = 0.7


class Decline(NamedTuple):
    periods: Periods  # the peak as the history, and the lower half of the decline as the window
    log_p: float  # corrected for having picked both


def deepest_decline(population: Population, rows: Ints) -> Decline | None:
    """A slow decline becomes its own trend, so no window deviates from it. It is measured from the peak instead."""
    block = time_buckets(population.step[rows], max(len(rows) // BLOCKS, _SMALLEST_BLOCK))
    if not len(rows) or block[-1] < FEWEST_BUCKETS:
        return None
    values, sizes = population.value[rows], np.bincount(block)
    bucket = time_buckets(population.step[rows], _SMALLEST_BLOCK // 2)
    residuals = centred(values, bucket)
    means = np.bincount(block, values) / sizes
    low = int((np.maximum.accumulate(means) - means).argmax())
    high = int(means[: low + 1].argmax())
    depth, block_noise = means[high] - means[low], _noise_about_a_smooth_curve(means)
    least = max(_LEAST_DEPTH * residuals.std(), _LEAST_DEPTH_IN_BLOCK_NOISE * block_noise, 1e-6 * np.abs(values).max())
    if depth <= least:
        return None
    # A curriculum lowers the mean by its mix alone.
    effects = effects_within_buckets(population, rows, bucket)
    if depth - effects[block == high].mean() + effects[block == low].mean() <= least:
        return None
    peak = np.isin(block, _run_around(high, means > means[high] - depth / 8))
    fallen = np.isin(block, _run_around(low, means < means[high] - depth / 2))
    variance = sum(max(residuals[side].var(), residuals.var()) / side.sum() for side in (peak, fallen))
    z = (values[peak].mean() - values[fallen].mean()) / max(math.sqrt(variance), 1e-6 * depth)
    periods = Periods(population, rows[peak], rows[fallen], rows[:0], trend=False)
    return Decline(periods, log_p(z) + math.log(len(means) ** 2 / 2))


def _noise_about_a_smooth_curve(means: Floats) -> float:
    """A standard deviation, from the median second difference, so that the corners of the decline do not count."""
    return float(np.median(np.abs(np.diff(means, 2))) / MAD_OF_NORMAL / np.sqrt(6)) if len(means) > 2 else 0.0


def _run_around(place: int, is_inside: Mask) -> Ints:
    """The consecutive places that are inside and include this one."""
    run = np.cumsum(~is_inside)
    return np.flatnonzero(is_inside & (run == run[place]))


def start_or_peak_and_end(steps: Ints, values: Floats, fewest: int) -> list[tuple[int, int]]:
    """Two ranges of steps that sum up a curve: its start, or its peak if it has lost much since, and its end."""
    block = time_buckets(steps, max(len(steps) // (BLOCKS // 2), fewest))
    means = np.bincount(block, values) / np.bincount(block)
    # A peak is the luckiest of the blocks, so a small loss from it says nothing.
    has_lost_much = means.max() - means[-1] > max(np.ptp(means) / 3, 4 * _noise_about_a_smooth_curve(means))
    ends = (steps[block == one][[0, -1]].tolist() for one in (means.argmax() if has_lost_much else 0, block[-1]))
    return [(first, last) for first, last in ends]


def is_only_a_plateau(found: Assessment) -> bool:
    """A curve that levels off stays below its trend for good. A long fall of all episodes begins with a step down."""
    periods = found.periods
    assert periods is not None
    if found.findings or found.direction > 0 or periods.has_widened or len(periods.window) <= 2 * len(periods.recent):
        return False
    mean, start = found.statistic(periods.rows, periods.bucket, periods.start), periods.start
    before, after = mean.part(start - 3, start), mean.part(start, start + 3)
    standard_error = math.sqrt(sum(side.unit_variance / side.weight.sum() for side in (before, after)))
    is_lower = periods.values[periods.split :].mean() < periods.population.value[periods.recent].mean()
    return not is_lower and before.mean - after.mean < 2 * standard_error


def is_only_curvature(found: Assessment) -> bool:
    """Over a long window any curve leaves its tangent. A change, unlike that, is there from the window's start."""
    periods = found.periods
    assert periods is not None
    if 3 * len(periods.window) < periods.split:
        return False
    statistics = [found.statistic(periods.rows, periods.bucket, periods.start)]
    whole = periods.test(statistics[0]).error
    if found.findings and found.findings[0].tested_as == "rate":
        # A slice's gap also changes when the others learn, so its own mean must agree.
        inside = periods.holds(found.findings[0].clauses)
        statistics.append(mean := Statistic.of_mean(periods.x, periods.bucket[inside], periods.values[inside]))
        # Learning does not bend a slice down by a whole standard deviation.
        if mean.part(periods.start * 3 // 4, periods.start).mean - mean.part(periods.start).mean > periods.spread:
            return False
    at_start = (periods.test(one.part(0, periods.start + max(periods.start // 8, 1))) for one in statistics)
    return any(
        one.error * np.sign(whole) < _PRESENT_AT_START * abs(whole) - math.sqrt(one.forecast.variance)
        for one in at_start
    )
