"""What one writer's logging calls share.

Each kind of call is a function, in a file of its own, that takes `Calls` first and runs under the writer's lock. It
checks everything before it changes anything.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from time import time_ns
from typing import Any, Protocol, TypeVar

import numpy as np

from metrana.model.arrays import Ints
from metrana.store.ids import SeriesLimit
from metrana.store.records.kind import Entry
from metrana.write.calls.buffer import Buffer
from metrana.write.calls.streams import Past, Streams

_T = TypeVar("_T")


class Cause(Enum):
    """Why a round of `log_rollout` calls is stored before all its agents are known to have come."""

    FLUSH = auto()  # the user asked for it
    AUTOMATIC = auto()  # a timer, a signal or another call needed it, so the user is not to blame for what follows


class WaitingRound(Protocol):
    """The `log_rollout` calls of some agents for one rollout, whose steps have no numbers until the others come."""

    evaluation: bool
    afterwards: list[Callable[[], None]]  # is run just after the steps have been numbered

    @property
    def names(self) -> frozenset[str]:
        """Its environments."""

    def is_overdue(self) -> bool:
        """Whether the timed flush should stop waiting for more agents."""

    def store(self, calls: "Calls", cause: Cause | None) -> None:
        """Number and store it as it stands."""


class Calls:
    """The state of one writer's logging calls: its buffer, its streams' positions, and steps that have no number yet.

    Such steps wait in an adapter's backlog or in a `WaitingRound`. A call that depends on an environment's position
    uses `catch_up` or `after_steps` first.

    Attributes:
        collect_backlogs: Has the adapters' backlogs drained.
        note_values: Once an episode has had traces, `traces.blocks.note_values`, which looks for NaNs.
        nans_before_traces: Until then, its arguments for attributes, which are logged before their episode's steps.
        recorded_ids: The environments that adapters record.
    """

    def __init__(self, buffer: Buffer, past: Past, collect_backlogs: Callable[[], None]) -> None:
        self.collect_backlogs = collect_backlogs
        self.note_values: Callable[..., None] | None = None
        self.nans_before_traces: list[tuple[Any, ...]] = []
        self.recorded_ids: set[str] = set()
        self.waiting_rounds: list[WaitingRound] = []
        self.buffer = buffer
        self.past = past
        self.limit = SeriesLimit()
        self.streams = Streams(buffer, past, self.limit)
        self.highest_rl_step: int | None = None  # of those that this writer was given
        self.resumed_at_rl_step: int | None = None
        self.clock_offset = 0  # microseconds by which the store is ahead of this host
        self._memories: dict[type, Any] = {}
        self._logged_at = 0

    def memory(self, kind: type[_T]) -> _T:
        """This writer's one instance of the class, for what a kind of call keeps from one call to the next."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        return self._memories[kind]

    def catch_up(self, env_ids: Collection[str]) -> None:
        """Have all the steps that these environments have taken so far numbered now."""
        if not self.recorded_ids.isdisjoint(env_ids):
            self.collect_backlogs()
        self.store_rounds(Cause.AUTOMATIC, lambda waiting: not waiting.names.isdisjoint(env_ids))

    def after_steps(self, env_ids: Collection[str], action: Callable[[], None]) -> None:
        """Run the action once these environments' steps so far have their numbers, which is usually at once.

        It waits with a round that has all of them, since an agent that is still to come may change those numbers.
        """
        self.collect_backlogs()
        rounds = [waiting for waiting in self.waiting_rounds if not waiting.names.isdisjoint(env_ids)]
        if len(rounds) == 1 and rounds[0].names.issuperset(env_ids):
            rounds[0].afterwards.append(action)
        else:
            self.store_rounds(Cause.AUTOMATIC, rounds.__contains__)
            action()

    def store_rounds(self, cause: Cause | None, chosen: Callable[[WaitingRound], bool] = lambda _: True) -> None:
        for waiting in list(filter(chosen, self.waiting_rounds)):
            waiting.store(self, cause)

    def bound_memory(self) -> None:
        """Between calls, from time to time."""
        if self.streams.environments.is_eviction_due:
            self.streams.evict_idle(self.highest_rl_step or 0)

    def end(self) -> None:
        """Before the last batch: store what waits, then call the `end(calls)` of each memory that has one."""
        self.store_rounds(None)
        with contextlib.ExitStack() as ends:  # one that raises must not keep the others from running
            for memory in reversed(list(self._memories.values())):
                if hasattr(memory, "end"):
                    ends.callback(memory.end, self)

    def latest_of(self, names: Sequence[str]) -> Ints:
        """Each environment's latest RL step and episode, stored or not yet, as two rows; -1 for none."""
        rl_step, *episodes = self.streams.latest(names)
        latest = np.array([rl_step, np.maximum(*episodes)])
        if self.past.shared or self.past.handed_out:
            stored = np.array([self.past.environment(name) for name in names], dtype=np.int64)
            np.maximum(latest, stored.reshape(-1, 2).T, out=latest)
        return latest

    def now(self) -> int:
        """Microseconds that never go back, since the later of two calls must win."""
        self._logged_at = max(time_ns() // 1000 + self.clock_offset, self._logged_at + 1)
        return self._logged_at

    def add(self, entries: Sequence[Entry], rl_step: int | None = None) -> None:
        """Buffer one call's entries. `rl_step` is the highest that it was given."""
        if is_new := rl_step is not None and (self.highest_rl_step is None or rl_step > self.highest_rl_step):
            self.highest_rl_step = rl_step
        self.buffer.add(entries, begins_rl_step=is_new)
