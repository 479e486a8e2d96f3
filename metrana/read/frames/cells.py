"""Grouping and reducing in NumPy, which gives what SQL gives for the same values."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.read.frames.moments import Moments
from metrana.store.public_tables import HUGE

_TABLE_ENTRIES_PER_ROW = 4  # up to here keys are numbered through a table of all that could be, which beats sorting


class Cells:
    """Rows, grouped by some integer keys. A *cell* is the rows with the same keys. Cells are in their order."""

    def __init__(self, keys: Sequence[Ints], rows: int) -> None:
        self.of_row, self.keys = _grouped(keys) if keys and rows else (np.zeros(rows, dtype=np.int64), list(keys))
        self.sizes = np.bincount(self.of_row)

    def reduced(self, values: Floats, names: Sequence[str]) -> list[Floats]:
        """Each cell's aggregations or summary functions of its values, which must be finite."""
        if not len(values):
            return [np.empty(0) for _ in names]
        is_huge = max(-values.min(), values.max()) > HUGE
        moments = ordered = None
        columns = []
        for name in names:
            if name == "std" or (is_huge and name in ("sum", "avg")):
                moments = moments or Moments.of_each(values).pooled(self.of_row)
                columns.append(moments.statistic(name))
            elif name == "median" or name.startswith("p"):
                ordered = self._sorted(values) if ordered is None else ordered
                columns.append(self._quantile(ordered, 50 if name == "median" else int(name[1:])))
            else:
                columns.append(self._simple(values, name))
        return columns

    def _simple(self, values: Floats, name: str) -> Floats:
        if name in ("sum", "avg"):
            return np.bincount(self.of_row, values) / (self.sizes if name == "avg" else 1)
        if name == "count":
            return self.sizes.astype(np.float64)
        choose, of_rows = np.minimum if name in ("min", "first") else np.maximum, values
        if name in ("first", "last"):
            of_rows = np.arange(len(values), dtype=np.float64)
        chosen = np.full(len(self.sizes), np.inf if choose is np.minimum else -np.inf)
        choose.at(chosen, self.of_row, of_rows)
        return chosen if of_rows is values else values[chosen.astype(np.int64)]

    def _sorted(self, values: Floats) -> Floats:
        """By cell, and within each by value."""
        narrow = self.of_row.astype(np.min_scalar_type(len(self.sizes)))  # NumPy sorts 16 bits in linear time
        ordered = values[np.argsort(narrow, kind="stable")]
        for start, stop in pairwise([0, *np.cumsum(self.sizes).tolist()]):
            ordered[start:stop].sort()
        return ordered

    def _quantile(self, ordered: Floats, percent: int) -> Floats:
        below, hundredths = np.divmod((self.sizes - 1) * percent, 100)
        below += np.cumsum(self.sizes) - self.sizes
        low, high = ordered[below], ordered[below + (hundredths > 0)]
        with np.errstate(all="ignore"):
            return np.where(low == high, low, low * (1 - hundredths / 100) + high * (hundredths / 100))


def _grouped(keys: Sequence[Ints]) -> tuple[Ints, list[Ints]]:
    """Each row's place among the distinct combinations of the keys, and those in order."""
    least = [int(key.min()) for key in keys]
    spans = [int(key.max()) - low + 1 for key, low in zip(keys, least, strict=True)]
    if math.prod(spans) <= _TABLE_ENTRIES_PER_ROW * len(keys[0]):
        entry = keys[0] - least[0]
        for key, low, span in zip(keys[1:], least[1:], spans[1:], strict=True):
            entry *= span
            entry += key
            entry -= low
        table = np.zeros(math.prod(spans), dtype=bool)
        table[entry] = True
        present, places = np.flatnonzero(table), np.empty(len(table), dtype=np.int64)
        places[present] = np.arange(len(present))
        return places[entry], [
            offsets + low for offsets, low in zip(np.unravel_index(present, spans), least, strict=True)
        ]
    if len(keys) == 1:
        distinct, codes = np.unique(keys[0], return_inverse=True)
        return codes, [distinct]
    (earlier, earlier_keys), (last, (last_keys,)) = _grouped(keys[:-1]), _grouped(keys[-1:])
    codes, (pairs,) = _grouped([earlier * len(last_keys) + last])
    return codes, [*(key[pairs // len(last_keys)] for key in earlier_keys), last_keys[pairs % len(last_keys)]]
