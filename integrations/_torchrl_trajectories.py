"""Which environment each step of a TorchRL batch belongs to, whatever the batch's layout.

A batch may hold a row for each environment, a padded row for each trajectory, or several workers' steps end to end.
All are read as one list of steps, which is cut into *sequences*: one environment's steps in order. A sequence goes to
the environment whose open trajectory it carries on, by TorchRL's trajectory ids.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError

# In place of the id of an environment's open trajectory:
_UNKNOWN = -2  # the batch has no ids, or the id is about to change because one agent is done
_LOST = -3  # some of its steps were not recorded, so the rest must be left out too
_OUTDATED = -4  # the trajectories have been renumbered, and it is none of them

_MOST_CLOSED_IDS = 100_000  # more would notice a slower asynchronous worker, and take more memory

_WORKERS_TAKE_TURNS = (
    "The batches come from workers that take turns, which at first looked like resets, so each worker's open episodes "
    "got no results. Pass asynchronous=True to the hook."
)
_CUT_BY_SET_TRUNCATED = (
    "set_truncated marked steps as ends that were not, in a layout that does not show where an environment's steps "
    "stop, so a few episodes were stored cut short. Leave out split_trajs and cat_results, or set_truncated."
)


@dataclass
class StepFlags:
    """What a batch says of each of its steps, row after row."""

    row_length: int
    real: np.ndarray  # not padding
    done: np.ndarray  # the environment's episode ends
    terminated: np.ndarray
    truncated: np.ndarray
    agent_was_done: np.ndarray  # some agent was done before the step, so it is not an episode's first
    agent_is_done: np.ndarray  # TorchRL begins a new trajectory id after each such step
    ids: np.ndarray | None
    env_index: np.ndarray | None
    is_split: bool  # by `split_trajs`, or perhaps so
    row_is_trajectory: bool  # for certain, since some rows are padded
    states: Callable[[np.ndarray, bool], list[int]]  # a hash of what was observed before these steps, or after them


@dataclass
class Placement:
    """A batch's steps by environment. Each array has a row for each entry of `slots`."""

    slots: np.ndarray
    index: np.ndarray  # `[N, T]`: places in the list of steps, or -1
    after_reset: np.ndarray  # the environment's open episode was given up
    doubtful: np.ndarray | None = None  # each row's last step, left out of `index`, if its truncation may be false
    continued: set[int] = field(default_factory=set)  # slots that carry on a trajectory; it has all that were in doubt
    warning: str | None = None


class _Closed(NamedTuple):
    """A trajectory that is thought to be over."""

    cause: str  # what it means if it comes again
    state: int | None  # in which it stopped, if that is known


class Trajectories:
    """Follows the environments from one batch to the next.

    Attributes:
        sets_truncated: Whether the collector has been seen to mark each batch's last step as truncated.
    """

    def __init__(self, asynchronous: bool) -> None:
        self.sets_truncated = False
        self._asynchronous = asynchronous
        self._open: dict[int, int] = {}  # by slot, the id of its open trajectory
        self._doubtful: set[int] = set()  # the slots whose latest step may or may not have ended its trajectory
        self._closed: dict[int, _Closed] = {}  # by id
        self._step_count = self._sequence_length = self._highest_id = 0  # of the previous batch
        self._last_states: dict[int, int] = {}  # by slot, where batches are split by trajectory
        self._false_ends = 0

    def lose_open_episodes(self) -> None:
        """Call when a batch was placed but not recorded."""
        self._close(self._open, "")
        self._open, self._doubtful = dict.fromkeys(self._open, _LOST), set()

    def place(self, flags: StepFlags, after_reset: bool) -> Placement:
        """`after_reset` says that every environment begins a new episode, whatever the ids say."""
        if after_reset:
            self._open, self._closed = dict.fromkeys(self._open, _LOST), {}
        return self._place_rows(flags) or self._place_sequences(flags, after_reset)

    def _place_rows(self, flags: StepFlags) -> Placement | None:
        """The usual case, with no loop over environments: each row carries on that row of the previous batch."""
        is_usual = (
            (len(flags.real), flags.row_length) == (self._step_count, self._sequence_length)
            and not (flags.is_split or self._asynchronous or self._doubtful or flags.agent_is_done.any())
            and flags.real.all()
            and not flags.truncated[flags.row_length - 1 :: flags.row_length].all()
        )
        if flags.ids is None or not is_usual:
            return None
        ids, done = flags.ids.reshape(-1, flags.row_length), flags.done.reshape(-1, flags.row_length)
        slots, open_ids = (np.fromiter(column, int) for column in (self._open.keys(), self._open.values()))
        if (
            slots.max(initial=0) >= len(ids)
            or (ids[slots, 0] != open_ids).any()
            or ((ids[:, 1:] != ids[:, :-1]) != done[:, :-1]).any()
            or not self._closed.keys().isdisjoint(ids[:, 0].tolist())
        ):
            return None
        (slots,) = (~done[:, -1]).nonzero()
        self._open = dict(zip(slots.tolist(), ids[slots, -1].tolist(), strict=True))
        return Placement(np.arange(len(ids)), np.arange(ids.size).reshape(ids.shape), np.zeros(len(ids), dtype=bool))

    def _place_sequences(self, flags: StepFlags, after_reset: bool) -> Placement:
        warning = None
        if flags.ids is None:
            slots, sequences = _by_row_or_index(flags)
            carries_on = [slot in self._open and not after_reset for slot in slots]
            stale = [on and self._open[slot] == _LOST for slot, on in zip(slots, carries_on, strict=True)]
        else:
            self._follow_renumbering(flags, flags.ids)
            sequences = self._cut(flags, flags.ids)
            first_ids = flags.ids[[steps[0] for steps in sequences]].tolist()
            mid_episode = flags.agent_was_done[[steps[0] for steps in sequences]].tolist()
            matched = self._match(first_ids, mid_episode)
            carries_on = [slot is not None and self._open[slot] != _LOST for slot in matched]
            stale = [
                not on and (slot is not None or is_late or first in self._closed)
                for on, slot, is_late, first in zip(carries_on, matched, mid_episode, first_ids, strict=True)
            ]
            warning = self._learn_from([first for first, old in zip(first_ids, stale, strict=True) if old])
            slots = self._fill(matched)
        continued = {slot for slot, on, old in zip(slots, carries_on, stale, strict=True) if on and not old}
        self.sets_truncated |= not continued.isdisjoint(self._doubtful)
        ended = {slot: self._open.pop(slot, _LOST) for slot in self._doubtful - continued}
        given_up = {slot: self._open[slot] for slot in slots if slot in self._open and slot not in continued}
        self._close(ended, _CUT_BY_SET_TRUNCATED)
        self._close(given_up, _WORKERS_TAKE_TURNS)
        kept = [_after_first_end(steps, flags) if old else steps for steps, old in zip(sequences, stale, strict=True)]
        doubtful = self._note_open(flags, slots, sequences, kept)
        rows = [steps[:-1] for steps in kept] if doubtful is not None else kept
        reset = np.array([slot in given_up for slot in slots])
        return Placement(np.array(slots), _padded(rows), reset, doubtful, continued, warning)

    def _follow_renumbering(self, flags: StepFlags, ids: np.ndarray) -> None:
        """With several workers, `split_trajs` shifts the ids of all but the first, by another amount in each batch.

        An open trajectory is then known by its state: it begins with the observation that it stopped at.
        """
        if not flags.is_split or self._asynchronous:
            return
        (places,) = flags.real.nonzero()
        starts = np.flatnonzero(np.r_[True, np.diff(ids[places]) != 0])
        first_ids = ids[places[starts]].tolist()
        by_state: dict[int, dict[int, int]] = {}  # the trajectories that begin in a state: their starts, and their ids
        for state, start, first in zip(flags.states(places[starts], False), starts.tolist(), first_ids, strict=True):
            by_state.setdefault(state, {})[start] = first
            if first in self._closed and self._closed[first].state not in (None, state):
                del self._closed[first]  # another trajectory has its number now
        highest, self._highest_id = self._highest_id, max(first_ids)
        if min(first_ids) > highest:  # nothing but new ids means a reset
            return
        for slot, known in list(self._open.items()):
            fitting = by_state.get(self._last_states.get(slot, 0), {})
            if known < 0 or known in fitting.values():
                continue
            if fitting and slot not in self._doubtful:
                usual_start = slot * self._sequence_length
                self._open[slot] = fitting.pop(min(fitting, key=lambda start: abs(start - usual_start)))
            elif known in first_ids:
                self._open[slot] = _OUTDATED

    def _cut(self, flags: StepFlags, ids: np.ndarray) -> list[np.ndarray]:
        """The sequences, each as places in the list of steps."""
        (places,) = flags.real.nonzero()
        ids, mid_episode = ids[places], flags.agent_was_done[places]
        after_end, new_id = np.r_[False, flags.done[places[:-1]]], np.r_[True, ids[1:] != ids[:-1]]
        begins = new_id & (after_end == mid_episode)  # a trajectory stops without an end, or starts without a reset
        begins[0] = True
        if not flags.row_is_trajectory:
            begins[1:] |= np.diff(places // flags.row_length) > 0
        length = self._sequence_length if len(places) == self._step_count else 0
        begins |= new_id & np.isin(ids, [*self._open.values(), *(self._closed if self._doubtful else ())])
        # Where an episode ends with the batch, nothing marks the next environment's start. But all take as many steps.
        length = math.gcd(len(places), length, *begins.nonzero()[0].tolist())
        is_even = bool(new_id[::length].all()) and (length > 1 or flags.real.all())
        begins[::length] |= is_even
        self._step_count, self._sequence_length = len(places), length if is_even else 0
        return [places[start:stop] for start, stop in pairwise([*begins.nonzero()[0].tolist(), len(places)])]

    def _match(self, first_ids: list[int], mid_episode: list[bool]) -> list[int | None]:
        """For each sequence, the slot whose open trajectory it carries on, if any."""
        size, slot_of = len(first_ids), {known: slot for slot, known in self._open.items()}
        matched = [slot_of.get(first) for first in first_ids]
        waiting = [slot for slot, known in self._open.items() if known == _UNKNOWN]
        for position in np.flatnonzero(mid_episode).tolist():
            fitting = [slot for slot in waiting if slot % size == position] if self._asynchronous else [position]
            matched[position] = fitting[0] if len(fitting) == 1 and fitting[0] in self._open else None
        return matched

    def _fill(self, matched: list[int | None]) -> list[int]:
        """Give the other sequences slots too: if they are free, those beside the slots of their neighbours."""
        size = len(matched)
        taken = {slot for slot in matched if slot is not None}
        if self._asynchronous:  # the other open trajectories are other workers'
            taken |= {slot for slot, known in self._open.items() if known != _LOST} - self._doubtful
        free_blocks = (first for first in count(0, size) if taken.isdisjoint(range(first, first + size)))
        shifts = [slot - position for position, slot in enumerate(matched) if slot is not None]
        shift = max(shifts[0], 0) if shifts else next(free_blocks)
        slots = []
        for position, slot in enumerate(matched):
            if slot is None:
                slot = next(free for free in count(shift + position) if free not in taken)
                taken.add(slot)
            slots.append(slot)
        return slots

    def _learn_from(self, returned: list[int]) -> str | None:
        """These trajectories were thought to be over. The result says why."""
        causes = {self._closed[known].cause for known in returned if known in self._closed}
        self._asynchronous |= _WORKERS_TAKE_TURNS in causes
        self._false_ends += _CUT_BY_SET_TRUNCATED in causes
        if self._false_ends > 1:  # once is enough to learn a layout, but not the turns of workers
            raise MetranaValidationError("set_truncated hides the true ends of an asynchronous collector's episodes.")
        return max(filter(None, causes), default=None)

    def _note_open(
        self, flags: StepFlags, slots: list[int], sequences: list[np.ndarray], kept: list[np.ndarray]
    ) -> np.ndarray | None:
        """Note each slot's trajectory after this batch. The result is `Placement.doubtful`."""
        last = np.array([steps[-1] for steps in sequences])
        if flags.is_split:
            self._last_states.update(zip(slots, flags.states(last, True), strict=True))
        # `set_truncated` marks every last step. Only the next batch's ids show which of them were ends.
        doubtful = flags.ids is not None and bool(flags.truncated[last].all()) and not flags.terminated[last].all()
        goes_on = ~(flags.terminated[last] if doubtful else flags.done[last])
        ids = np.full(len(last), _UNKNOWN) if flags.ids is None else flags.ids[last]
        ids = np.where(flags.agent_is_done[last] & ~flags.done[last], _UNKNOWN, ids)
        for slot, steps, is_open, known in zip(slots, kept, goes_on.tolist(), ids.tolist(), strict=True):
            if not is_open:
                self._open.pop(slot, None)
            else:
                self._open[slot] = known if len(steps) else _LOST
        self._doubtful = {slot for slot in slots if doubtful and self._open.get(slot, _LOST) != _LOST}
        if not doubtful or flags.ids is None:
            return None
        earlier = flags.real & flags.truncated & ~flags.terminated
        earlier[last] = False
        if not self.sets_truncated:  # if the layout is not known yet, one of these may be a sequence's last step too
            (places,) = earlier.nonzero()
            states = flags.states(places, True) if flags.is_split else [None] * len(places)
            for known, state in zip(flags.ids[places].tolist(), states, strict=True):
                self._closed[known] = _Closed(_CUT_BY_SET_TRUNCATED, state)
        return np.array([steps[-1] if len(steps) else -1 for steps in kept])

    def _close(self, ids_by_slot: dict[int, int], cause: str) -> None:
        for slot, known in ids_by_slot.items():
            if known >= 0:
                self._closed[known] = _Closed(cause, self._last_states.get(slot))
        if len(self._closed) > _MOST_CLOSED_IDS:
            self._closed = dict(islice(self._closed.items(), _MOST_CLOSED_IDS // 2, None))


def _by_row_or_index(flags: StepFlags) -> tuple[list[int], list[np.ndarray]]:
    (places,) = flags.real.nonzero()
    owners = places // flags.row_length if flags.env_index is None else flags.env_index[places]
    slots, counts = np.unique(owners, return_counts=True)
    return slots.tolist(), np.split(places[np.argsort(owners, kind="stable")], counts.cumsum()[:-1])


def _after_first_end(steps: np.ndarray, flags: StepFlags) -> np.ndarray:
    (ends,) = flags.done[steps].nonzero()
    return steps[ends[0] + 1 if len(ends) else len(steps) :]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    lengths = np.array([len(row) for row in rows])
    index = np.full((len(rows), lengths.max()), -1)
    index[np.arange(index.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    return index
