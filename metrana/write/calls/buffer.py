"""What has been logged and not yet taken by the flusher."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from metrana.model.series import SeriesIdentity
from metrana.store.records.batch import Batch, RunPoints, StreamName, now_micros
from metrana.store.records.columns import Ints, Points, grouped, join_arrays, stretch_starts

# An entry is (kind, weight, *fields). The fields of points are the bytes of their six columns, which is the copy
# that lets the caller reuse its arrays.
Entry = tuple[Any, ...]
STEPS, EPISODES, RUN_POINTS, NUMBERED, ENVIRONMENT_ATTRIBUTE, RUN_ATTRIBUTE, TAG, DESCRIPTION, NEW_RL_STEP = range(9)

# Weights are in points of 48 bytes.
ENTRY_WEIGHT = 8
WAKE_WEIGHT = 250_000  # at which the flusher starts early
MAX_WEIGHT = 1_000_000  # at which a call waits for it
_POINTS_WORTH_TRANSPOSING = 20_000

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
        self.streams: list[StreamName] = []
        self.run_series: list[SeriesIdentity] = []
        self._entries: list[Entry] = []
        self._added = self._taken = 0
        self._began_at = 0

    @property
    def weight(self) -> int:
        return self._added - self._taken

    def add(self, entries: Sequence[Entry], *, begins_rl_step: bool = False) -> None:
        """One call's entries go in together, so that no batch holds half a call."""
        if begins_rl_step:
            entries = (NEW_RL_STEP, 2, now_micros()), *entries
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
        if early and (last := _last_rl_step(entries, self.weight // 2)):
            self._began_at = entries[last][2]
            del entries[last:]
        del self._entries[: len(entries)]
        kinds = defaultdict(list)
        for entry in entries:
            kinds[entry[0]].append(entry)
        self._taken += sum(entry[1] for entry in entries)
        del entries
        batch = Batch(
            numbered=list({stream for entry in kinds[NUMBERED] for stream in entry[2]}),
            environment_attributes=[entry[2] for entry in kinds[ENVIRONMENT_ATTRIBUTE]],
            run_attributes=[entry[2] for entry in kinds[RUN_ATTRIBUTE]],
            tags=[entry[2] for entry in kinds[TAG]],
            descriptions=dict(entry[2] for entry in kinds[DESCRIPTION]),
        )
        if kinds[STEPS]:
            batch.steps = self._stream_points(batch, kinds.pop(STEPS))
        if kinds[EPISODES]:
            batch.episodes = self._stream_points(batch, kinds.pop(EPISODES))
        if kinds[RUN_POINTS]:
            batch.run_points = RunPoints(*_columns(kinds.pop(RUN_POINTS)))
            batch.run_series = {key: self.run_series[key] for key in set(batch.run_points.series.tolist())}
        return batch, began_at

    def _stream_points(self, batch: Batch, entries: list[Entry]) -> Points:
        points = _transposed(entries) or grouped(Points(*_columns(entries)))
        keys = points.environment[stretch_starts(points.environment)].tolist()
        batch.streams.update({key: self.streams[key] for key in keys})
        return points


def _last_rl_step(entries: list[Entry], most_weight: int) -> int | None:
    """Where the last RL step begins, unless it weighs more than that."""
    for index in reversed(range(len(entries))):
        if (most_weight := most_weight - entries[index][1]) < 0:
            break
        if entries[index][0] == NEW_RL_STEP:
            return index
    return None


def _transposed(entries: list[Entry]) -> Points | None:
    """Where large calls repeat the same environments and shape, a transposition groups them faster than a sort."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry[2]].append(entry)
    total = sum(len(streams) // 8 * len(calls) for streams, calls in alike.items())
    if total < _POINTS_WORTH_TRANSPOSING * len(alike):
        return None
    rows = {}
    for streams in alike:
        keys = np.frombuffer(streams, np.int64)
        rows[streams] = keys[stretch_starts(keys)]
    if len(np.unique(join_arrays(list(rows.values())))) < sum(map(len, rows.values())):
        return None
    table, start = np.empty((6, total), dtype=np.int64), 0
    for streams, calls in alike.items():
        count, size = len(rows[streams]), len(streams) // 8 * len(calls)
        targets = [column[start : start + size].reshape(count, len(calls), -1) for column in table]
        targets[0][:] = rows[streams][:, None, None]
        for target, pieces in zip(targets[1:], list(zip(*calls, strict=True))[3:], strict=True):
            target[:] = np.frombuffer(b"".join(pieces), np.int64).reshape(len(calls), count, -1).swapaxes(0, 1)
        start += size
    return Points(*table[:5], table[5].view(np.float64))  # type: ignore[call-arg]


def _columns(entries: list[Entry]) -> list[Any]:
    *integers, values = (b"".join(pieces) for pieces in list(zip(*entries, strict=True))[2:])
    entries.clear()
    return [*(np.frombuffer(column, np.int64) for column in integers), np.frombuffer(values, np.float64)]
