"""A slow fall. It becomes its own trend, so no window shows it, and it is measured from the curve's peak instead."""

import numpy as np

from metrana.explain.stats.forecasts import BLOCKS, FEWEST_BUCKETS
from metrana.explain.stats.periods import Periods, fitted_effects
from metrana.explain.stats.population import Floats, Ints, Population, centred, time_buckets

_SMALLEST_BLOCK = 20  # episodes
_LEAST_SPREADS = 1.0  # of single episodes
_LEAST_ROUGHNESS = 6.0  # times what a block's mean strays from its neighbours'


def deepest_slide(population: Population, rows: Ints) -> Periods | None:
    """The peak as the history, and the lower half of the fall as the window. None if no fall is deep enough."""
    block = time_buckets(population.step[rows], max(len(rows) // BLOCKS, _SMALLEST_BLOCK))
    if not len(rows) or block[-1] < FEWEST_BUCKETS:
        return None
    values, sizes = population.value[rows], np.bincount(block)
    errors = centred(values, time_buckets(population.step[rows], _SMALLEST_BLOCK // 2))
    means = np.bincount(block, values) / sizes
    low = int((np.maximum.accumulate(means) - means).argmax())
    high = int(means[: low + 1].argmax())
    depth = means[high] - means[low]
    least = max(_LEAST_SPREADS * errors.std(), _LEAST_ROUGHNESS * _roughness(means), 1e-6 * np.abs(values).max())
    if depth <= least:
        return None
    # A curriculum lowers the mean by its mix alone.
    effects = fitted_effects(list(population.clause_index.bins.take(rows, axis=1)), errors, np.ones(len(rows)))
    if depth - effects[block == high].mean() + effects[block == low].mean() <= least:
        return None
    peak = _around(high, means > means[high] - depth / 8)
    fallen = _around(low, means < means[high] - depth / 2)
    return Periods(population, rows[np.isin(block, peak)], rows[np.isin(block, fallen)], rows[:0], trend=False)


def _roughness(means: Floats) -> float:
    """As a standard deviation. A median, so that the fall's own corners do not count."""
    return float(np.median(np.abs(np.diff(means, 2))) / 0.6745 / np.sqrt(6))


def _around(place: int, is_inside: np.ndarray) -> Ints:
    """The unbroken stretch of places that has this one."""
    stretch = np.cumsum(~is_inside)
    return np.flatnonzero(is_inside & (stretch == stretch[place]))
