"""What has been logged and not yet taken by the flusher."""

import struct
from collections import defaultdict
from collections.abc import Sequence

from metrana.model.arrays import Ints
from metrana.model.clock import now_micros
from metrana.store.names import Names
from metrana.store.records.batch import Batch
from metrana.store.records.kind import ENTRY_WEIGHT, Entry

# Weights are amounts of memory, counted in points. Larger batches are quicker for each point, and take more memory.
WAKE_WEIGHT = 250_000  # at which the flusher starts early
MAX_WEIGHT = 1_000_000  # at which a call waits for it. It waits at half of this if no RL step would be cut.

_NEW_RL_STEP = None  # in place of a kind, in an entry that only marks the place

pack_int = struct.Struct("q").pack
pack_float = struct.Struct("d").pack


def column_bytes(column: int | Ints, count: int) -> bytes:
    """A column of `count` points, from one integer for all or from one for each."""
    return pack_int(column) * count if isinstance(column, int) else column.tobytes()


def text_weight(text: str | None) -> int:
    return ENTRY_WEIGHT + len(text or "") // 24


class Buffer:
    """Callers add under their own lock. The flusher takes none, so a signal handler can always wait for it."""

    def __init__(self) -> None:
        self.names = Names()
        self._entries: list[Entry] = []
        self._added = self._taken = self._batched = self._rl_step_at = 0
        self._began_at = 0

    @property
    def weight(self) -> int:
        return self._added - self._taken

    @property
    def is_mostly_whole(self) -> bool:
        """Whether most of it is whole RL steps, so that an early batch would cut no segment."""
        return self._added - self._rl_step_at <= self.weight // 2

    def mark(self) -> int:
        """A number that identifies the entries so far, for `has_batched`."""
        return self._added

    def has_batched(self, mark: int) -> bool:
        """Whether those entries have all become batches, which no longer depend on `names`."""
        return self._batched >= mark

    def add(self, entries: Sequence[Entry], *, begins_rl_step: bool = False) -> None:
        """One call's entries go in together, so that no batch holds half a call."""
        if begins_rl_step:
            entries = (_NEW_RL_STEP, 2, now_micros()), *entries
            self._rl_step_at = self._added
        if not self._entries:
            self._began_at = now_micros()
        self._entries += entries
        for entry in entries:
            self._added += entry[1]

    def take(self, *, early: bool = False) -> tuple[Batch, int]:
        """Everything so far, and when its first call was made.

        An `early` batch leaves out the RL step under way, if that is the lesser part, so as not to cut its segments.
        """
        began_at, entries = self._began_at, self._entries[:]
        if early and self.is_mostly_whole and (last := _last_rl_step(entries)):
            self._began_at = entries[last][2]
            del entries[last:]
        del self._entries[: len(entries)]
        kinds = defaultdict(list)
        for entry in entries:
            kinds[entry[0]].append(entry)
        self._taken += sum(entry[1] for entry in entries)
        del entries
        kinds.pop(_NEW_RL_STEP, None)
        batch = Batch(*[kind.gather(alike, self.names) for kind, alike in kinds.items()])
        self._batched = self._taken
        return batch, began_at


def _last_rl_step(entries: list[Entry]) -> int:
    return next((index for index in reversed(range(len(entries))) if entries[index][0] is _NEW_RL_STEP), 0)
