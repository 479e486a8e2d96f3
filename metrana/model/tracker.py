"""Episode bookkeeping over arrays: which episode and step each entry is, and what the ended episodes add up to.

It does no I/O. Its results do not depend on how the steps are cut into blocks.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.summaries import SummaryLayout
from metrana.model.totals import EpisodeBins, Slots, Tally

SAME_STEP, NEXT_STEP, DISABLED = AUTORESET_MODES = ("SameStep", "NextStep", "Disabled")


class Ended(NamedTuple):
    """The episodes that ended in one block, in the order of time. Each array has an entry for each."""

    row: Ints  # where its last step is in the block's arrays
    column: Ints
    episode: Ints
    length: Ints
    truncated: np.ndarray  # cut short, and not also terminated
    whole: np.ndarray  # seen from its first step


class Steps(NamedTuple):
    """What each entry of one block is. The arrays are `[T, N]`."""

    episode: Ints  # meaningful only where `stepped`, like `env_step`
    env_step: Ints
    stepped: np.ndarray  # a step of an episode, and neither padding nor a reset
    ended: Ended
    bins: EpisodeBins


class SavedEpisodes(NamedTuple):
    """A copy of all that a tracker knows of some slots."""

    episode: Ints
    length: Ints
    whole: np.ndarray
    restarting: np.ndarray
    totals: dict[Hashable, Tally]
    aggregates: dict[SummaryLayout, Aggregates]


_STATE = SavedEpisodes._fields[:-2]
_NO_NUMBERS, _NO_FLAGS = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool)
_NONE_ENDED = Ended(_NO_NUMBERS, _NO_NUMBERS, _NO_NUMBERS, _NO_NUMBERS, _NO_FLAGS, _NO_FLAGS)


def autoreset_mode(given: object, argument: str = "autoreset") -> str:
    """One of `AUTORESET_MODES`, from any spelling of it or from Gymnasium's `AutoresetMode`."""
    text = getattr(given, "value", given)
    spelled = text.lower().replace("_", "").replace("-", "") if isinstance(text, str) else None
    for mode in AUTORESET_MODES:
        if spelled == mode.lower():
            return mode
    shown = repr(text[:100]) if isinstance(text, str) else f"a {type(given).__name__}"
    raise MetranaValidationError(f"{argument} must be 'NextStep', 'SameStep' or 'Disabled', not {shown}.")


class EpisodeTracker:
    """Numbers episodes and steps, and keeps running totals over episodes. A slot follows one environment.

    Call `advance` with a block of steps, then `add` each thing to be totalled over those steps, then read `totals`.
    Agents share their environment's slot: each has totals under keys of its own, `present` where it acted.

    Attributes:
        episode: For each slot, the episode that its next step belongs to.
        length: That episode's steps so far, and so the next `env_step`.
        whole: Whether that episode has been seen from its first step.
        restarting: Whether its next entry is only a reset, as under next-step autoreset.
        aggregates: Those of its observations and actions so far.
    """

    def __init__(self) -> None:
        self.episode, self.length = _NO_NUMBERS, _NO_NUMBERS
        self.whole, self.restarting = _NO_FLAGS, _NO_FLAGS
        self._totals: dict[Hashable, Tally] = {}
        self.aggregates: dict[SummaryLayout, Aggregates] = {}
        self._free: list[int] = []  # the next to be used is last

    def allocate(self, first_episodes: Sequence[int] | Ints) -> Ints:
        """A slot for each of some environments, at the start of these episodes."""
        count = len(first_episodes)
        if count > len(self._free):
            self._grow(max(count - len(self._free), len(self.episode) // 2))
        start = len(self._free) - count
        slots = np.array(self._free[start:][::-1], dtype=np.int64)
        del self._free[start:]
        self.episode[slots], self.length[slots] = first_episodes, 0
        self.whole[slots], self.restarting[slots] = True, False
        return slots

    def release(self, slots: Ints) -> None:
        self._clear(slots)
        self._free += slots[::-1].tolist()

    def save(self, slots: Slots) -> SavedEpisodes:
        totals = {key: tally.take(slots) for key, tally in self._totals.items() if tally.counts[slots].any()}
        aggregates = {layout: one.take(slots) for layout, one in self.aggregates.items() if one.counts[slots].any()}
        return SavedEpisodes._make([*(getattr(self, name)[slots].copy() for name in _STATE), totals, aggregates])

    def restore(self, slots: Slots, saved: SavedEpisodes) -> None:
        """Put back what `save` gave, in the same slots or in others, of this tracker or of another."""
        for name in _STATE:
            getattr(self, name)[slots] = getattr(saved, name)
        self._clear(slots)
        for key, kept in saved.totals.items():
            tally = self._running_total(key, kept.how)
            tally.values[slots], tally.counts[slots] = kept.values, kept.counts
        for layout, aggregates in saved.aggregates.items():
            self._running_aggregates(layout).put(slots, aggregates)

    def reset(self, slots: Slots, *, from_step: int = 0) -> None:
        """Begin an episode in these slots, abandoning any that are open.

        An episode that is joined after `from_step` steps is not whole, and so has no totals.
        """
        self.episode[slots] += self.length[slots] > 0  # a reset that no step followed uses up no number
        self.length[slots], self.whole[slots], self.restarting[slots] = from_step, from_step == 0, False
        self._clear(slots)

    def split(self, slots: Ints, episodes: Ints) -> None:
        """Give the rest of these slots' open episodes new numbers. Neither part is whole."""
        self.episode[slots], self.whole[slots] = episodes, False

    def advance(
        self,
        slots: Slots,
        terminated: np.ndarray,
        truncated: np.ndarray,
        valid: np.ndarray | None = None,
        *,
        next_step_reset: bool = False,
        first_unused: Ints | None = None,
        accept: Callable[[Steps], None] | None = None,
    ) -> Steps:
        """Take a block of `[T, N]` flags, with at least one row.

        Args:
            slots: The slot of each column, each at most once.
            terminated: True at the last step of an episode that reached its end.
            truncated: True at the last step of one that was cut short.
            valid: False where an entry is padding. Padding is as if it were not there, even as a reset.
            next_step_reset: Whether the entry after an episode's last step is only a reset.
            first_unused: For each column, the lowest number that a new episode may take.
            accept: Is shown the result first. If it raises, the tracker stays as it was.
        """
        stepped = np.ones(terminated.shape, dtype=bool) if valid is None else valid.copy()
        done = (terminated | truncated) & stepped
        restarting = None
        if next_step_reset:
            resets, restarting = _next_step_resets(self.restarting[slots], stepped, done)
            stepped &= ~resets
            done &= stepped
        current, length, whole = self.episode[slots], self.length[slots], self.whole[slots]
        if first_unused is not None:
            current = np.where(length > 0, current, np.maximum(current, first_unused))
        taken = _running_count(stepped)
        env_step = taken + (length - 1)
        length = length + taken[-1]
        if done.any():
            rows, columns = done.nonzero()
            earlier_ends = _running_count(done) - done
            episode = current + earlier_ends
            if first_unused is not None:
                episode += (earlier_ends > 0) * np.maximum(first_unused - current - 1, 0)
            # Each end takes the steps so far off the count of all that follow it.
            spent = _running_maximum(np.where(done, env_step + 1, 0))
            env_step[1:] -= spent[:-1]
            places = earlier_ends[rows, columns]
            facts = episode[rows, columns], env_step[rows, columns] + 1, ~terminated[rows, columns]
            ended = Ended(rows, columns, *facts, whole[columns] | (places > 0))
            bins = EpisodeBins(slots, stepped, earlier_ends, columns, places)
            current, length, whole = episode[-1] + done[-1], length - spent[-1], whole | (spent[-1] > 0)
        else:
            episode, ended = np.repeat(current[None], len(stepped), axis=0), _NONE_ENDED
            bins = EpisodeBins(slots, stepped, None, _NO_NUMBERS, _NO_NUMBERS)
        steps = Steps(episode, env_step, stepped, ended, bins)
        if accept:
            accept(steps)
        self.episode[slots], self.length[slots], self.whole[slots] = current, length, whole
        if restarting is not None:
            self.restarting[slots] = restarting
        if len(ended.column):
            self._close_totals(bins)
        return steps

    def end(self, slots: Ints, truncated: bool) -> Steps:
        """End these slots' episodes, for a trainer that says so only after their last step. The result has no rows."""
        columns, zeros = np.arange(len(slots)), np.zeros_like(slots)
        facts = self.episode[slots], self.length[slots], np.full(len(slots), truncated), self.whole[slots]
        self.episode[slots] += 1
        self.length[slots], self.whole[slots] = 0, True
        nothing = np.zeros((0, len(slots)), dtype=bool)
        self._close_totals(bins := EpisodeBins(slots, nothing, None, columns, zeros))
        no_numbers = nothing.astype(np.int64)
        return Steps(no_numbers, no_numbers, nothing, Ended(zeros - 1, columns, *facts), bins)

    def add(
        self, steps: Steps, key: Hashable, values: np.ndarray, present: np.ndarray | None = None, how: str = "sum"
    ) -> None:
        """Add values to the totals `key` of their episodes. `steps` must be the latest block of its slots.

        Args:
            present: False where there is no value, as when an agent did not act.
            how: "sum", "mean", "min", "max", "first" or "last"; always the same for one key.
        """
        steps.bins.add(key, self._running_total(key, how), values, present)

    def add_steps(self, steps: Steps, layout: SummaryLayout, values: np.ndarray, present: np.ndarray | None) -> None:
        """As `add`, for `[T, N, ...]` observations or actions. The ended episodes' aggregates are in `steps.bins`."""
        steps.bins.add_steps(layout, self._running_aggregates(layout), values, present)

    def add_reduced(self, steps: Steps, reduced: Reduced) -> None:
        steps.bins.add_reduced(self._running_aggregates(reduced.layout), reduced)

    @staticmethod
    def totals(steps: Steps) -> dict[Hashable, tuple[np.ndarray, np.ndarray]]:
        """For each key, the totals of the episodes that ended in a block, and which of them are known.

        A total is known if its episode is whole and had a value.
        """
        ended = steps.bins.ended_totals
        return {key: (tally.reduced(), (tally.counts > 0) & steps.ended.whole) for key, tally in ended.items()}

    def sum_so_far(self, key: Hashable, slots: Slots) -> np.ndarray:
        """The sum `key` of each slot's open episode; 0 where it has had no value."""
        return self._running_total(key, "sum").values[slots]

    def _grow(self, added: int) -> None:
        def longer(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros(added, array.dtype)])

        size = len(self.episode)
        self._free[:0] = range(size + added - 1, size - 1, -1)
        for name in _STATE:
            setattr(self, name, longer(getattr(self, name)))
        self._totals = {key: Tally(longer(t.values), longer(t.counts), t.how) for key, t in self._totals.items()}
        for layout, aggregates in self.aggregates.items():
            self.aggregates[layout] = Aggregates.joined([aggregates, Aggregates.empty(layout, added)])

    def _clear(self, slots: Slots) -> None:
        for tally in self._totals.values():
            tally.clear(slots)
        for aggregates in self.aggregates.values():
            aggregates.clear(slots)

    def _running_aggregates(self, layout: SummaryLayout) -> Aggregates:
        if layout not in self.aggregates:
            self.aggregates[layout] = Aggregates.empty(layout, len(self.episode))
        return self.aggregates[layout]

    def _close_totals(self, bins: EpisodeBins) -> None:
        # Agents come and go, so the keys that no open episode has any more are dropped.
        self._totals = {key: tally for key, tally in self._totals.items() if np.count_nonzero(tally.counts)}
        self.aggregates = {layout: one for layout, one in self.aggregates.items() if np.count_nonzero(one.counts)}
        bins.close_totals(self._totals, self.aggregates)

    def _running_total(self, key: Hashable, how: str) -> Tally:
        if (tally := self._totals.get(key)) is None:
            tally = self._totals[key] = Tally.empty(len(self.episode), how)
        return tally


def _next_step_resets(restarting: np.ndarray, valid: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which entries are only resets, and which columns' next entry will be one."""
    if len(valid) == 1:
        return valid & restarting, np.where(valid[0], done[0] & ~restarting, restarting)
    # A reset's own flags mean nothing, so in a streak of flagged entries, ends and resets take turns.
    seen = _running_count(valid)
    streak = seen - _running_maximum(np.where(valid & ~done, seen, -restarting.astype(np.int64)))
    pending = (streak & 1).astype(bool)
    return valid & np.concatenate([restarting[None], pending[:-1]]), pending[-1]


def _running_count(flags: np.ndarray) -> Ints:
    return _down_the_rows(np.add, flags.astype(np.int64, order="C"))


def _running_maximum(numbers: Ints) -> Ints:
    return _down_the_rows(np.maximum, numbers)


def _down_the_rows(combine: np.ufunc, numbers: Ints) -> Ints:
    """Accumulate in place. NumPy goes a column at a time, which is slow where the rows are few and wide."""
    if len(numbers) > max(numbers.shape[1] // 16, 1):
        return combine.accumulate(numbers, axis=0, out=numbers)
    for above, row in pairwise(numbers):
        combine(above, row, out=row)
    return numbers
