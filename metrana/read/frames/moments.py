"""Sums, means and standard deviations of groups in NumPy, which give what SQL gives for the same values."""

from typing import NamedTuple

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.store.public_tables import HUGE

NAMES = frozenset({"min", "max", "sum", "avg", "std", "count"})

_SHRINK = 2.0**-600  # brings any float to where its square is finite; as a power of two it rounds nothing


class Moments(NamedTuple):
    """For each group of values, a few numbers from which larger groups' statistics follow without the values.

    Deviations are measured from the group's least value, or 1e9 ± 1 would lose its digits. The last three columns are
    of the values times `scale`, which is 1 unless the group has a value whose square could overflow.
    """

    size: Floats
    low: Floats
    high: Floats
    scale: Floats
    total: Floats
    excess: Floats  # the sum of value - low
    m2: Floats  # the sum of squared deviations from the mean

    @classmethod
    def of_each(cls, values: Floats) -> "Moments":
        """Each value as a group of its own."""
        ones, zeros = np.ones(len(values)), np.zeros(len(values))
        return cls(size=ones, low=values, high=values, scale=ones, total=values, excess=zeros, m2=zeros)

    def pooled(self, group: Ints) -> "Moments":
        """Join the rows that have the same `group`. Groups are numbered from 0, and each has a row."""

        def add_up(column: Floats) -> Floats:
            return np.bincount(group, column).astype(np.float64, copy=False)

        size = add_up(self.size)
        low, high = np.full(len(size), np.inf), np.full(len(size), -np.inf)
        np.minimum.at(low, group, self.low)
        np.maximum.at(high, group, self.high)
        scale = np.where((low < -HUGE) | (high > HUGE), _SHRINK, 1.0)
        with np.errstate(all="ignore"):
            rescale = scale[group] / self.scale
            row_means = self.low * scale[group] - (low * scale)[group] + self.excess * rescale / self.size
            excess = add_up(row_means * self.size)
            between_rows = self.size * (row_means - (excess / size)[group]) ** 2
            m2 = add_up(self.m2 * rescale * rescale + between_rows)
            return Moments(size, low, high, scale, add_up(self.total * rescale), excess, m2)

    def statistic(self, name: str) -> Floats:
        """One of `NAMES` for each group. The deviation is a sample's, and NaN for a single value."""
        with np.errstate(all="ignore"):
            if name == "std":
                return np.sqrt(self.m2 / (self.size - 1)) / self.scale
            if name == "avg":
                # Rounding must not take the mean of the largest floats to infinity.
                return np.clip(self.total / self.size / self.scale, self.low, self.high)
            if name == "sum":
                return self.total / self.scale
        return {"min": self.low, "max": self.high, "count": self.size}[name]
