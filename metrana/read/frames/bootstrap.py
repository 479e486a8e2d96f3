"""A statistic across runs, with a percentile bootstrap interval."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import QueryValueError
from metrana.read import checks

RESAMPLES = 2000  # more would steady the interval's ends, and take longer in proportion
_POSITIONS_AT_A_TIME = 2000  # which, times the resamples, makes 32 MB

# Each statistic is the mean of the runs that remain when this many are dropped from either end.
_TRIMMED = {"iqm": lambda count: count // 4, "mean": lambda count: 0, "median": lambda count: (count - 1) // 2}


@dataclass(frozen=True)
class Estimate:
    """How the runs' values at one position become a value and an interval."""

    statistic: str
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        if checks.text(self.statistic, "statistic") not in _TRIMMED:
            raise QueryValueError(f"statistic must be one of {', '.join(_TRIMMED)}, not {self.statistic!r}")
        if not 0 < checks.number(self.confidence, "confidence") < 1:
            raise QueryValueError(f"confidence must be between 0 and 1, not {self.confidence}")
        checks.integer(self.seed, "seed")

    def of(self, values: Floats) -> tuple[Floats, Ints]:
        """For each row of runs' values, NaN where a run has none: its value, low and high; and its number of runs."""
        counts = np.count_nonzero(~np.isnan(values), axis=1)
        # Sorting puts the absent runs last, and makes the interval independent of the runs' order.
        values, result = np.sort(values, axis=1), np.full((len(values), 3), np.nan)
        with np.errstate(all="ignore"):
            for count in np.unique(counts[counts > 0]).tolist():
                result[counts == count] = self._bootstrap(values[counts == count, :count])
        return result, counts.astype(np.int64)

    def _bootstrap(self, values: Floats) -> Floats:
        """Every position takes the same resamples, so that the band is smooth.

        The values are sorted, so a resample's sorted picks say which of them it keeps at every position. Its statistic
        is then a weighted sum, and all of them one product of matrices.
        """
        if (count := values.shape[1]) == 1:
            return np.repeat(values, 3, axis=1)
        kept = slice(_TRIMMED[self.statistic](count), count - _TRIMMED[self.statistic](count))
        picks, weights = _resamples(count, kept.start, self.seed)
        tails = [(1 - self.confidence) / 2, (1 + self.confidence) / 2]
        bounds = []
        for part in np.array_split(values, -(-len(values) // _POSITIONS_AT_A_TIME)):
            resampled = part @ weights.T
            for row in np.flatnonzero(np.isinf(part).any(axis=1)):  # zero times infinity is no weight, but NaN
                resampled[row] = _means(part[row][picks])
            bounds.append(np.quantile(resampled, tails, axis=1).T)
        estimates = np.column_stack([_means(values[:, kept]), np.concatenate(bounds)])
        return np.clip(estimates, values[:, :1], values[:, -1:])  # or rounding would give equal runs an interval


@lru_cache(maxsize=4)  # the groups of a sweep are equally large
def _resamples(count: int, trimmed: int, seed: int) -> tuple[Ints, Floats]:
    """For each resample, the sorted runs that it keeps, and each run's weight in its mean."""
    picks = np.sort(np.random.default_rng(seed).integers(count, size=(RESAMPLES, count)), axis=1)
    picks = picks[:, trimmed : count - trimmed]
    places = picks + count * np.arange(RESAMPLES)[:, None]
    return picks, np.bincount(places.ravel(), minlength=RESAMPLES * count).reshape(RESAMPLES, count) / picks.shape[1]


def _means(rows: Floats) -> Floats:
    """Where a row's sum overflows, its values are divided first."""
    means = rows.mean(axis=1)
    return np.where(np.isfinite(means), means, (rows / rows.shape[1]).sum(axis=1))
