"""What has been logged and not yet taken by the flusher."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from metrana.model.series import SeriesIdentity
from metrana.store.batch import Batch, RunPoints, StreamName, now_micros
from metrana.store.points import Ints, Points, grouped, stretch_starts

# An entry is (kind, weight, *fields). The fields of points are the bytes of their six columns, which is the copy
# that lets the caller reuse its arrays.
Entry = tuple[Any, ...]
STEPS, EPISODES, RUN_POINTS, NUMBERED, ENVIRONMENT_ATTRIBUTE, RUN_ATTRIBUTE, TAG, DESCRIPTION = range(8)

# Weights are in points of 48 bytes.
ENTRY_WEIGHT = 8
WAKE_WEIGHT = 250_000  # at which the flusher starts early
MAX_WEIGHT = 1_000_000  # at which a call waits for it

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

    def add(self, entries: Sequence[Entry]) -> None:
        """One call's entries go in together, so that no batch holds half a call."""
        if not self._entries:
            self._began_at = now_micros()
        self._entries += entries
        for entry in entries:
            self._added += entry[1]

    def take(self) -> tuple[Batch, int]:
        """Everything so far, and when its first call was made."""
        began_at, entries = self._began_at, self._entries[:]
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
        points = grouped(Points(*_columns(entries)))
        keys = points.environment[stretch_starts(points.environment)].tolist()
        batch.streams.update({key: self.streams[key] for key in keys})
        return points


def _columns(entries: list[Entry]) -> list[Any]:
    *integers, values = (b"".join(pieces) for pieces in list(zip(*entries, strict=True))[2:])
    entries.clear()
    return [*(np.frombuffer(column, np.int64) for column in integers), np.frombuffer(values, np.float64)]
