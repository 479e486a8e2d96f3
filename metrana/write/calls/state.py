"""What one writer's logging calls share.

Each kind of call is a function, in a file of its own, that takes `Calls` first and runs under the writer's lock. It
checks everything before it changes anything.
"""

from collections.abc import Sequence
from time import time_ns
from typing import Any, TypeVar

import numpy as np

from metrana.model.arrays import Ints
from metrana.store.ids import SeriesLimit
from metrana.store.records.kind import Entry
from metrana.write.calls.buffer import Buffer
from metrana.write.calls.streams import Past, Streams

_T = TypeVar("_T")


class Calls:
    def __init__(self, buffer: Buffer, past: Past) -> None:
        self.buffer = buffer
        self.past = past
        self.limit = SeriesLimit()
        self.streams = Streams(buffer.names, past, self.limit)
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

    def settle(self) -> None:
        """At a flush that was asked for: let each memory that has a `settle(calls)` buffer what it holds back."""
        self._tell("settle")

    def end(self) -> None:
        """Before the last batch: settle, then call each memory's `end(calls)`."""
        self.settle()
        self._tell("end")

    def _tell(self, method: str) -> None:
        for memory in list(self._memories.values()):
            if hasattr(memory, method):
                getattr(memory, method)(self)

    def latest_of(self, names: Sequence[str]) -> Ints:
        """Each environment's latest RL step and episode, stored or not yet, as two rows; -1 for none."""
        pairs = [list(map(max, self.past.environment(name), self.streams.latest(name))) for name in names]
        return np.array(pairs, dtype=np.int64).reshape(-1, 2).T

    def now(self) -> int:
        """Microseconds that never go back, since the later of two calls must win."""
        self._logged_at = max(time_ns() // 1000 + self.clock_offset, self._logged_at + 1)
        return self._logged_at

    def add(self, entries: Sequence[Entry], rl_step: int | None = None) -> None:
        """Buffer one call's entries. `rl_step` is the highest that it was given."""
        if is_new := rl_step is not None and (self.highest_rl_step is None or rl_step > self.highest_rl_step):
            self.highest_rl_step = rl_step
        self.buffer.add(entries, begins_rl_step=is_new)
