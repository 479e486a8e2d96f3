"""Running totals over episodes, for the episode tracker."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.arrays import Ints
from metrana.model.device_aggregates import reduce_groups
from metrana.model.summaries import SummaryLayout

Slots = slice | Ints  # places in a tracker's arrays; a slice has a start and a stop, and no step

# Values in one row of a block, from which a pass for each row is quicker than sorting the steps by episode.
_WIDE_ROW = 4096
_ROWS_AT_ONCE = 32  # of such a block. More would round a sum more, and have more columns in which an episode ends.


class Tally(NamedTuple):
    """One quantity in each of some episodes: its total so far, and how many values went into that."""

    values: np.ndarray
    counts: Ints
    how: str

    @classmethod
    def empty(cls, size: int, how: str) -> "Tally":
        return cls(np.zeros(size), np.zeros(size, dtype=np.int64), how)

    def reduced(self) -> np.ndarray:
        return self.values / np.maximum(self.counts, 1) if self.how == "mean" else self.values

    def take(self, slots: Slots) -> "Tally":
        return Tally(self.values[slots].copy(), self.counts[slots].copy(), self.how)

    def clear(self, slots: Slots) -> None:
        self.values[slots] = self.counts[slots] = 0


class EpisodeBins:
    """Sorts the entries of one block of steps by episode, and holds the totals of the episodes that ended in it.

    There is a bin for each column's open episode, then one for each episode that ended, then one for what is no step.

    Args:
        slots: The environment of each column.
        stepped: `[T, N]`, the entries that are steps.
        earlier_ends: `[T, N]`, how many episodes ended in an entry's column before it; None if none did.
        columns: The column of each episode that ended.
        places: How many ended in that column before it.
    """

    def __init__(
        self, slots: Slots, stepped: np.ndarray, earlier_ends: Ints | None, columns: Ints, places: Ints
    ) -> None:
        self.slots = slots
        self.ended_totals: dict[Hashable, Tally] = {}
        self.ended_aggregates: dict[SummaryLayout, Aggregates] = {}
        self.summarised: set[SummaryLayout] = set()  # those to which this block has added
        self._width, self._ended = stepped.shape[1], len(columns)
        self._unused = self._width + self._ended
        self._stepped, self._earlier_ends, self._columns, self._places = stepped, earlier_ends, columns, places

    def close_totals(self, open_totals: dict[Hashable, Tally], aggregates: dict[SummaryLayout, Aggregates]) -> None:
        """Move what was totalled before this block to the episodes that end in it."""
        (carried,) = (self._places == 0).nonzero()
        slots = self._slots_of(self._columns[carried])
        for layout, running in aggregates.items():
            if np.count_nonzero(running.counts[slots]):
                self.ended_aggregates_of(layout).put(carried, running.take(slots))
                running.clear(slots)
        for key, tally in open_totals.items():
            if np.count_nonzero(counts := tally.counts[slots]):
                ended = self.ended_totals[key] = Tally.empty(self._ended, tally.how)
                ended.values[carried], ended.counts[carried] = tally.values[slots], counts
                tally.clear(slots)

    def add(self, key: Hashable, running: Tally, values: np.ndarray, present: np.ndarray | None) -> None:
        """Add a block's values to the open episodes' totals, `running`, and to those of the ended ones."""
        ended = self.ended_totals.get(key) or Tally.empty(self._ended, running.how)
        values, slots, width = values.reshape(self._of_entries.shape), self.slots, self._width
        if present is None:
            bins, sizes = self._of_entries, self._sizes
        else:
            bins = np.where(present.ravel(), self._of_entries, self._unused)
            sizes = np.bincount(bins, minlength=self._unused + 1)
        if running.how in ("sum", "mean"):
            # `bincount` adds one value after another, so a sum has the same bits wherever the blocks were cut.
            order = self._each_then_entries if present is None else np.concatenate([np.arange(self._unused + 1), bins])
            weights = np.concatenate([running.values[slots], ended.values, [0.0], values], dtype=float)
            totals: np.ndarray = np.bincount(order, weights)
        else:
            before = np.concatenate([running.values[slots], ended.values, [0.0]])
            had_values = np.concatenate([running.counts[slots], ended.counts, [0]]) > 0
            totals = _selected(before, had_values, bins, values.astype(np.float64), running.how)
        running.values[slots] = totals[:width]
        running.counts[slots] += sizes[:width]
        if self._ended:
            self.ended_totals[key] = Tally(totals[width:-1], ended.counts + sizes[width:-1], running.how)

    def ended_aggregates_of(self, layout: SummaryLayout) -> Aggregates:
        if layout not in self.ended_aggregates:
            self.ended_aggregates[layout] = Aggregates.empty(layout, self._ended)
        return self.ended_aggregates[layout]

    def add_steps(
        self, layout: SummaryLayout, running: Aggregates, values: np.ndarray, present: np.ndarray | None
    ) -> None:
        """Add a block's `[T, N, ...]` values to the aggregates of the open episodes and of the ended ones."""
        counted = self._stepped if present is None else self._stepped & present
        bins = self._of_entries.reshape(counted.shape)
        if not isinstance(values, np.ndarray):  # a tensor on a GPU
            used = np.unique(bins[counted])
            groups = np.where(counted, used.searchsorted(bins), len(used)).ravel()
            self._add_to_bins(layout, running, used, reduce_groups(layout, values.flatten(0, 1), groups, len(used)))
        elif values[0].size >= _WIDE_ROW:
            for start in range(0, len(values), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                self._add_wide(layout, running, values[rows], bins[rows], counted[rows])
        else:
            self._add_sorted(layout, running, values, bins, *counted.T.nonzero())

    def add_reduced(self, running: Aggregates, reduced: Reduced) -> None:
        bins = self._of_entries.reshape(self._stepped.shape)[reduced.rows, reduced.columns]
        self._add_to_bins(reduced.layout, running, bins, reduced.aggregates)

    def _add_wide(
        self, layout: SummaryLayout, running: Aggregates, values: np.ndarray, bins: Ints, counted: np.ndarray
    ) -> None:
        unbroken = (counted & (bins == bins[0])).all(axis=0)
        if len(values) > 2 and unbroken.mean() > 0.75:
            self._add_columns(layout, running, values, bins[0], unbroken)
            (broken,) = (~unbroken).nonzero()
            at, rows = counted.T[broken].nonzero()
            self._add_sorted(layout, running, values, bins, broken[at], rows)
        else:
            for row in range(len(values)):
                self._add_row(layout, running, Aggregates.of_steps(layout, values[row]), bins[row], counted[row])

    def _add_columns(
        self, layout: SummaryLayout, running: Aggregates, values: np.ndarray, bins: Ints, unbroken: np.ndarray
    ) -> None:
        """As `_add_row`, for the columns that are all steps of one episode. In place, it needs no large new arrays."""
        (others,) = (~unbroken | (bins >= self._width)).nonzero()
        if isinstance(self.slots, slice) and 4 * len(others) < len(bins):
            before = running.take(slots := self._slots_of(others))
            running.add_columns(self.slots, layout, values)
            running.put(slots, before)
            self.summarised.add(layout)
            at = others[unbroken[others]]
            values, bins, unbroken = values[:, at], bins[at], unbroken[at]
        if len(bins):
            parts = Aggregates.empty(layout, len(bins))
            parts.add_columns(slice(None), layout, values)
            self._add_to_bins(layout, running, np.where(unbroken, bins, self._unused), parts)

    def _add_sorted(
        self, layout: SummaryLayout, running: Aggregates, values: np.ndarray, bins: Ints, columns: Ints, rows: Ints
    ) -> None:
        """Add these entries, which are in the order of their columns."""
        if len(in_order := bins[rows, columns]):
            starts = np.flatnonzero(np.append(True, in_order[1:] != in_order[:-1]))
            runs = Aggregates.of_runs(layout, values[rows, columns], starts)
            self._add_to_bins(layout, running, in_order[starts], runs)

    def _add_row(
        self, layout: SummaryLayout, running: Aggregates, step: Aggregates, bins: Ints, counted: np.ndarray
    ) -> None:
        """All columns are added to in place, and the few that should not have been are then put back."""
        self.summarised.add(layout)
        (others,) = (~counted | (bins >= self._width)).nonzero()
        if 2 * len(others) > len(bins):
            self._add_to_bins(layout, running, np.where(counted, bins, self._unused), step)
        elif len(others):
            before = running.take(slots := self._slots_of(others))
            running.add(self.slots, step)
            running.put(slots, before)
            self._add_to_bins(layout, running, np.where(counted, bins, self._unused)[others], step.take(others))
        else:
            running.add(self.slots, step)

    def _add_to_bins(self, layout: SummaryLayout, running: Aggregates, bins: Ints, parts: Aggregates) -> None:
        self.summarised.add(layout)
        is_open = bins < self._width
        if is_open.any():
            running.add(self._slots_of(bins[is_open]), parts.take(is_open))
        if (has_ended := ~is_open & (bins < self._unused)).any():
            self.ended_aggregates_of(layout).add(bins[has_ended] - self._width, parts.take(has_ended))

    def _slots_of(self, columns: Ints) -> Ints:
        return columns + self.slots.start if isinstance(self.slots, slice) else self.slots[columns]

    @cached_property
    def _of_entries(self) -> Ints:
        """The bin of each entry, row after row."""
        bins = columns = np.arange(self._width)
        if self._earlier_ends is not None:
            by_place = np.tile(columns, (int(self._places.max()) + 2, 1))
            by_place[self._places, self._columns] = np.arange(self._width, self._unused)
            bins = by_place[self._earlier_ends, columns]
        return np.where(self._stepped, bins, self._unused).ravel()

    @cached_property
    def _sizes(self) -> Ints:
        return np.bincount(self._of_entries, minlength=self._unused + 1)

    @cached_property
    def _each_then_entries(self) -> Ints:
        return np.concatenate([np.arange(self._unused + 1), self._of_entries])


def _selected(before: np.ndarray, had_values: np.ndarray, bins: Ints, values: np.ndarray, how: str) -> np.ndarray:
    """Each bin's least, greatest, first or last value, counting the one that it had before."""
    totals = before.copy()
    if how == "last":
        totals[bins] = values  # of repeated indices, the last one stays
        return totals
    totals[bins[::-1].copy()] = values[::-1].copy()
    totals[had_values] = before[had_values]
    if how != "first":
        with np.errstate(invalid="ignore"):  # a NaN is data, and not our warning to give
            {"min": np.minimum, "max": np.maximum}[how].at(totals, bins, values)
    return totals
