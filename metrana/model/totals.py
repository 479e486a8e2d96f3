"""Running totals over episodes, for the episode tracker."""

from functools import cached_property
from typing import Any

import numpy as np


class Bins:
    """Sorts the entries of one call by episode.

    There is a bin for each column's open episode, then one for each episode that ended, then one for what is no step.

    Args:
        slots: The environment of each column.
        stepped: `[T, N]`, the entries that are steps.
        earlier_ends: `[T, N]`, how many episodes ended in an entry's column before it; None if none did.
        columns: The column of each episode that ended.
        places: How many ended in that column before it.
    """

    def __init__(
        self, slots: Any, stepped: np.ndarray, earlier_ends: np.ndarray | None, columns: np.ndarray, places: np.ndarray
    ) -> None:
        self.slots = slots
        self.shape = stepped.shape
        self.width, self.ended = stepped.shape[1], len(columns)
        self.unused = self.width + self.ended
        (self.carried,) = (places == 0).nonzero()  # the ended episodes that were open before the call
        self.carried_slots = columns[self.carried] if isinstance(slots, slice) else slots[columns[self.carried]]
        self._stepped, self._earlier_ends, self._columns, self._places = stepped, earlier_ends, columns, places

    @cached_property
    def of_entries(self) -> np.ndarray:
        """The bin of each entry, row after row."""
        bins = own = np.arange(self.width)
        if self._earlier_ends is not None:
            by_place = np.tile(own, (int(self._places.max()) + 2, 1))
            by_place[self._places, self._columns] = np.arange(self.width, self.unused)
            bins = by_place[self._earlier_ends, own]
        return np.where(self._stepped, bins, self.unused).ravel()

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_entries, minlength=self.unused + 1)

    @cached_property
    def each_then_entries(self) -> np.ndarray:
        return np.concatenate([np.arange(self.unused + 1), self.of_entries])

    def where(self, chosen: Any) -> np.ndarray:
        """The bin of each entry, with those not chosen put among what is no step."""
        flags = np.broadcast_to(np.asarray(chosen, dtype=bool), self.shape)
        return np.where(flags.ravel(), self.of_entries, self.unused)


class _Tally:
    """For each of some episodes: the total so far, how many values went into it, and whether one is missing."""

    def __init__(self, size: int) -> None:
        self.values = np.zeros(size)
        self.counts = np.zeros(size, dtype=np.int64)
        self.spoiled = np.zeros(size, dtype=bool)


_NO_EPISODES = _Tally(0)


class RunningTotal:
    """One quantity's total in each environment's open episode, and in the episodes that the latest call ended."""

    def __init__(self, size: int) -> None:
        self._open, self._ended = _Tally(size), _NO_EPISODES
        self._how = "sum"

    def grow(self, added: int) -> None:
        for name, array in vars(self._open).items():
            setattr(self._open, name, np.concatenate([array, np.zeros(added, array.dtype)]))

    def clear(self, slots: Any) -> None:
        for array in vars(self._open).values():
            array[slots] = 0

    def is_empty(self) -> bool:
        return not (np.count_nonzero(self._open.counts) or np.count_nonzero(self._open.spoiled))

    def hand_over(self, bins: Bins) -> None:
        """Begin a call: what was totalled so far goes to the episodes that end in it."""
        self._ended = _Tally(bins.ended) if bins.ended else _NO_EPISODES
        if bins.ended:
            for name, array in vars(self._open).items():
                getattr(self._ended, name)[bins.carried] = array[bins.carried_slots]
            self.clear(bins.carried_slots)

    def add(self, bins: Bins, values: Any, present: Any, how: str) -> None:
        self._how = how
        values = np.asarray(values).reshape(bins.of_entries.shape)
        index = bins.of_entries if present is None else bins.where(present)
        sizes = bins.sizes if present is None else np.bincount(index, minlength=bins.unused + 1)
        if how in ("sum", "mean"):
            # `bincount` adds one value after another, so a sum has the same bits wherever the calls were cut.
            order = bins.each_then_entries if present is None else np.concatenate([np.arange(bins.unused + 1), index])
            weights = np.concatenate([self._open.values[bins.slots], self._ended.values, [0.0], values], dtype=float)
            totals: np.ndarray = np.bincount(order, weights)
        else:
            totals = self._chosen(bins, index, values.astype(np.float64), how)
        self._open.values[bins.slots] = totals[: bins.width]
        self._open.counts[bins.slots] += sizes[: bins.width]
        if bins.ended:
            self._ended.values = totals[bins.width : -1]
            self._ended.counts += sizes[bins.width : -1]

    def spoil(self, bins: Bins, where: Any) -> None:
        hit = np.zeros(bins.unused + 1, dtype=bool)
        hit[bins.where(where)] = True
        self._open.spoiled[bins.slots] |= hit[: bins.width]
        self._ended.spoiled |= hit[bins.width : -1]

    def of_ended(self) -> tuple[np.ndarray, np.ndarray]:
        return self._reduced(self._ended), (self._ended.counts > 0) & ~self._ended.spoiled

    def of_open(self) -> np.ndarray:
        return self._reduced(self._open).copy()

    def _reduced(self, tally: _Tally) -> np.ndarray:
        return tally.values / np.maximum(tally.counts, 1) if self._how == "mean" else tally.values

    def _chosen(self, bins: Bins, index: np.ndarray, values: np.ndarray, how: str) -> np.ndarray:
        """Each bin's least, greatest, first or last value, counting what it had before."""
        before = np.concatenate([self._open.values[bins.slots], self._ended.values, [0.0]])
        totals = before.copy()
        if how == "last":
            totals[index] = values  # of repeated indices, the last one stays
            return totals
        totals[index[::-1].copy()] = values[::-1].copy()
        had_values = np.concatenate([self._open.counts[bins.slots], self._ended.counts, [0]]) > 0
        totals[had_values] = before[had_values]
        if how != "first":
            with np.errstate(invalid="ignore"):  # a NaN is data, and not our warning to give
                {"min": np.minimum, "max": np.maximum}[how].at(totals, index, values)
        return totals
