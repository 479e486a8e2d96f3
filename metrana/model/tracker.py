"""Episode bookkeeping over arrays: which episode and step each entry is, and what the ended episodes add up to.

It does no I/O. Its results do not depend on how the steps are cut into calls.
"""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.totals import Bins, RunningTotal

SAME_STEP, NEXT_STEP, DISABLED = AUTORESET_MODES = ("SameStep", "NextStep", "Disabled")

_ALL = slice(None)
_CLOCK = ("episode", "length", "running", "whole", "restarting")


class Ended(NamedTuple):
    """The episodes that ended in one call, in the order of time. Each array has an entry for each."""

    row: np.ndarray  # where its last step is in the call's arrays
    column: np.ndarray
    episode: np.ndarray
    length: np.ndarray
    truncated: np.ndarray  # cut short, and not also terminated
    whole: np.ndarray  # seen from its first step


class Steps(NamedTuple):
    """What each entry of one call is. The arrays are shaped like the call's, `[N]` or `[T, N]`."""

    episode: np.ndarray  # meaningful only where `stepped`, like `env_step`
    env_step: np.ndarray
    stepped: np.ndarray  # a step of an episode: not padding, a reset, or part of an abandoned episode
    sampled: np.ndarray  # stepped, in an episode that `step_every` keeps
    resets: np.ndarray  # the environment reset itself here
    ended: Ended

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many steps were taken."""
        return int(np.count_nonzero(self.stepped))


_NO_NUMBERS, _NO_FLAGS = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool)
_NONE_ENDED = Ended(_NO_NUMBERS, _NO_NUMBERS, _NO_NUMBERS, _NO_NUMBERS, _NO_FLAGS, _NO_FLAGS)


def autoreset_mode(given: Any, argument: str = "autoreset") -> str:
    """One of `AUTORESET_MODES`, from any spelling of it or from Gymnasium's `AutoresetMode`."""
    spelled = str(getattr(given, "value", given)).lower().replace("_", "").replace("-", "")
    for mode in AUTORESET_MODES:
        if spelled == mode.lower():
            return mode
    raise MetranaValidationError(f"{argument} must be 'NextStep', 'SameStep' or 'Disabled', not {given!r}.")


class EpisodeTracker:
    """Numbers the episodes and steps of some environments, and keeps running totals over their episodes.

    Call `advance` with a step or a rollout, then `add` each thing to be totalled over those steps, then read `totals`.
    Agents share their environment's clock: each has totals under keys of its own, `present` where it acted.

    Args:
        first_episodes: Each environment's first unused episode number.
        autoreset: What follows an episode's end. "SameStep": the next episode's first step. "NextStep": one entry
            that is only a reset. "Disabled": nothing that counts, until `reset`.
        running: Whether the environments are at the start of an episode. If not, they wait as after `abandon`.
        step_every: Mark as `sampled` the episodes where `(episode + slot) % step_every == 0`.
        first_slot: The slot of the first environment, for that rule.

    Attributes:
        episode: For each environment, the episode that its next step belongs to.
        length: That episode's steps so far, and so the next `env_step`.
        running: Whether its steps count.
        whole: Whether that episode has been seen from its first step.
        restarting: Under "NextStep", whether its next entry is a reset.
    """

    def __init__(
        self,
        first_episodes: Any = (),
        *,
        autoreset: Any = SAME_STEP,
        running: bool = True,
        step_every: int = 1,
        first_slot: int = 0,
    ) -> None:
        self.autoreset = autoreset_mode(autoreset)
        self.episode = np.array(first_episodes, dtype=np.int64)
        size = len(self.episode)
        self.length = np.zeros(size, dtype=np.int64)
        self.running = np.full(size, running)
        self.whole = np.ones(size, dtype=bool)
        self.restarting = np.zeros(size, dtype=bool)
        self._step_every, self._first_slot = step_every, first_slot
        self._totals: dict[Hashable, RunningTotal] = {}
        self._ended = _NONE_ENDED
        self._bins = Bins(_ALL, np.zeros((0, size), dtype=bool), None, _NO_NUMBERS, _NO_NUMBERS)

    def __len__(self) -> int:
        return len(self.episode)

    def grow(self, first_episodes: Any, *, running: bool = True) -> None:
        """Add environments after those that there are."""
        added = EpisodeTracker(first_episodes, running=running)
        for name in _CLOCK:
            setattr(self, name, np.concatenate([getattr(self, name), getattr(added, name)]))
        for total in self._totals.values():
            total.grow(len(added))

    def reset(self, where: Any = _ALL, *, from_step: Any = 0) -> None:
        """Begin an episode in these environments, abandoning any that are open.

        An episode that is joined after `from_step` steps is not whole, and so has no totals.
        """
        self.abandon(where)
        self.length[where] = from_step
        self.whole[where] = np.equal(from_step, 0)
        self.running[where] = True
        self.restarting[where] = False

    def abandon(self, where: Any = _ALL) -> None:
        """Drop these environments' episodes, and ignore their steps until they are reset or reset themselves."""
        self.episode[where] += self.length[where] > 0  # a reset that no step followed uses up no number
        self.length[where] = 0
        self.running[where] = False
        self.whole[where] = True
        for total in self._totals.values():
            total.clear(where)

    def advance(
        self,
        terminated: Any,
        truncated: Any = None,
        valid: Any = None,
        *,
        slots: Any = None,
        accept: Callable[[Steps], None] | None = None,
    ) -> Steps:
        """Take one step, `[N]`, or a rollout, `[T, N]`.

        Args:
            terminated: True at the last step of an episode that reached its end.
            truncated: True at the last step of one that was cut short.
            valid: False where an entry is padding. Padding is as if it were not there, even as a reset.
            slots: The environment of each column, each at most once. By default all of them, in order.
            accept: Is shown the result first. If it raises, the tracker stays as it was.
        """
        own = _ALL if slots is None else np.asarray(slots)
        before = [(name, getattr(self, name)[own].copy()) for name in _CLOCK] if accept else ()
        steps, bins = self._move_clock(own, terminated, truncated, valid)
        try:
            if accept:
                accept(steps)
        except Exception:
            for name, values in before:
                getattr(self, name)[own] = values
            raise
        self._open_bins(bins, steps.ended)
        return steps

    def end(self, where: Any = _ALL, truncated: Any = False) -> Steps:
        """End these environments' episodes, for a trainer that says so only after their last step.

        `truncated` is one flag, or one for each of the tracker's environments. The result has no rows.
        """
        chosen = np.zeros(len(self), dtype=bool)
        chosen[where] = True
        (columns,) = (chosen & self.running).nonzero()
        flags = np.broadcast_to(np.asarray(truncated, dtype=bool), len(self))[columns]
        zeros = np.zeros_like(columns)
        ended = Ended(zeros - 1, columns, self.episode[columns], self.length[columns], flags, self.whole[columns])
        self.episode[columns] += 1
        self.length[columns] = 0
        self.whole[columns] = True
        self.running[columns] = self.autoreset != DISABLED
        self.restarting[columns] = self.autoreset == NEXT_STEP
        nothing = np.zeros((0, len(self)), dtype=bool)
        self._open_bins(Bins(_ALL, nothing, None, columns, zeros), ended)
        return Steps(nothing.astype(np.int64), nothing.astype(np.int64), nothing, nothing, nothing, ended)

    def add(self, key: Hashable, values: Any, present: Any = None, how: str = "sum") -> None:
        """Add values, shaped like the latest `advance`'s arrays, to the totals `key` of their episodes.

        Args:
            present: False where there is no value, as when an agent did not act.
            how: "sum", "mean", "min", "max", "first" or "last".
        """
        self._total(key).add(self._bins, values, present, how)

    def spoil(self, key: Hashable, where: Any = True) -> None:
        """Withhold the total `key` from the episodes of these entries of the latest `advance`: it lacks a step."""
        self._total(key).spoil(self._bins, where)

    def totals(self) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
        """For each key, the totals of the episodes that the latest call ended, and which of them are known.

        A total is known if its episode is whole, had a value, and was not spoiled.
        """
        if not len(self._ended.column):
            return {}
        results = {key: total.of_ended() for key, total in self._totals.items()}
        return {key: (values, known & self._ended.whole) for key, (values, known) in results.items()}

    def so_far(self, key: Hashable) -> np.ndarray:
        """The total `key` of each environment's open episode; 0 where it has had no value."""
        return self._totals[key].of_open() if key in self._totals else np.zeros(len(self))

    def _move_clock(self, own: Any, terminated: Any, truncated: Any, valid: Any) -> tuple[Steps, Bins]:
        terminated = np.asarray(terminated, dtype=bool)
        single = terminated.ndim == 1
        terminated = np.atleast_2d(terminated)
        valid = np.ones(terminated.shape, dtype=bool) if valid is None else np.array(valid, dtype=bool, ndmin=2)
        done = (terminated if truncated is None else terminated | np.asarray(truncated, dtype=bool)) & valid
        stepped, done, resets = self._sort_entries(own, valid, done)

        taken = _running_count(stepped)
        env_step = taken + (self.length[own] - 1)
        if done.any():
            rows, columns = done.nonzero()
            earlier_ends = _running_count(done) - done
            episode = self.episode[own] + earlier_ends
            # Each end takes the steps so far off the count of all that follow it.
            spent = _running_maximum(np.where(done, env_step + 1, 0))
            env_step[1:] -= spent[:-1]
            is_first = earlier_ends[rows, columns] == 0
            ended = Ended(
                rows,
                columns,
                episode[rows, columns],
                env_step[rows, columns] + 1,
                ~terminated[rows, columns],
                self.whole[own][columns] | ~is_first,
            )
            self.length[own] += taken[-1] - spent[-1]
            self.episode[own] = episode[-1] + done[-1]
            self.whole[own] |= spent[-1] > 0
            bins = Bins(own, stepped, earlier_ends, columns, earlier_ends[rows, columns])
        else:
            episode, ended = np.repeat(self.episode[None, own], len(stepped), axis=0), _NONE_ENDED
            if len(taken):
                self.length[own] += taken[-1]
            bins = Bins(own, stepped, None, _NO_NUMBERS, _NO_NUMBERS)

        sampled = stepped
        if self._step_every > 1:
            slot = np.arange(self._first_slot, self._first_slot + len(self))[own]
            sampled = stepped & ((episode + slot) % self._step_every == 0)
        if single:
            return Steps(episode[0], env_step[0], stepped[0], sampled[0], resets[0], ended), bins
        return Steps(episode, env_step, stepped, sampled, resets, ended), bins

    def _sort_entries(self, own: Any, valid: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which entries are steps, which of those are last steps, and where the environments reset themselves."""
        if not len(valid):
            return valid, done, done
        running, stepped, resets = self.running[own], valid, done
        if self.autoreset == DISABLED:
            stepped = valid & running & (_running_count(done) == done)
            self.running[own] = running & ~done.any(axis=0)
            return stepped, done & stepped, np.zeros_like(done)
        if self.autoreset == NEXT_STEP:
            resets = self._next_step_resets(own, valid, done)
            stepped = valid & ~resets
        if not running.all():
            stepped = stepped & (running | (_running_count(resets) > resets))
            self.running[own] = running | resets.any(axis=0)
        return stepped, done & stepped, resets

    def _next_step_resets(self, own: Any, valid: np.ndarray, done: np.ndarray) -> np.ndarray:
        restarting = self.restarting[own].copy()
        if len(valid) == 1:
            self.restarting[own] = np.where(valid[0], done[0] & ~restarting, restarting)
            return valid & restarting
        # A reset's own flags mean nothing, so in a streak of flagged entries, ends and resets take turns.
        seen = _running_count(valid)
        streak = seen - _running_maximum(np.where(valid & ~done, seen, -restarting.astype(np.int64)))
        pending = (streak & 1).astype(bool)
        self.restarting[own] = pending[-1]
        return valid & np.concatenate([restarting[None], pending[:-1]])

    def _open_bins(self, bins: Bins, ended: Ended) -> None:
        self._bins, self._ended = bins, ended
        if len(ended.column):  # agents come and go, and their keys must not pile up
            self._totals = {key: total for key, total in self._totals.items() if not total.is_empty()}
        for total in self._totals.values():
            total.hand_over(bins)

    def _total(self, key: Hashable) -> RunningTotal:
        if key not in self._totals:
            self._totals[key] = RunningTotal(len(self))
            self._totals[key].hand_over(self._bins)
        return self._totals[key]


def _running_count(flags: np.ndarray) -> np.ndarray:
    return _down_the_rows(np.add, flags.astype(np.int64, order="C"))


def _running_maximum(numbers: np.ndarray) -> np.ndarray:
    return _down_the_rows(np.maximum, numbers)


def _down_the_rows(combine: np.ufunc, numbers: np.ndarray) -> np.ndarray:
    """Accumulate in place. NumPy goes a column at a time, which is slow where the rows are few and wide."""
    if len(numbers) > max(numbers.shape[1] // 16, 1):
        return combine.accumulate(numbers, axis=0, out=numbers)
    for above, row in pairwise(numbers):
        combine(above, row, out=row)
    return numbers
