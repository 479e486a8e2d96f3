"""Sorting any number of points in bounded memory, through a temporary file."""

import bisect
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from metrana.transfer import chunks
from metrana.transfer.chunks import POINT, Chunk

STREAM_ORDER = ("series", "environment", "episode", "step")
_SAMPLES_PER_CHUNK = 128


class Sorter:
    """Takes chunks, then gives them back ordered by `keys`. Equal points keep the order in which they came."""

    def __init__(self, file: IO[bytes], keys: Sequence[str]) -> None:
        self._file, self._keys = file, list(keys)
        self._waiting: list[Chunk] = []
        self._stretches: list[range] = []  # of the file, each sorted
        self._samples: list[Chunk] = []
        self.count = 0

    def add(self, chunk: Chunk) -> None:
        self._waiting.append(chunk)
        self.count += len(chunk)
        if self.count - self._spilled >= chunks.CHUNK_POINTS:
            self._spill()

    def __iter__(self) -> Iterator[Chunk]:
        """Points with equal keys are always in one chunk."""
        if not self._stretches:
            if self.count:
                yield self._sorted(self._waiting)
            return
        self._spill()
        starts = [stretch.start for stretch in self._stretches]
        bounds = self._sorted(self._samples)[_SAMPLES_PER_CHUNK::_SAMPLES_PER_CHUNK]
        for bound in [*bounds[self._keys].tolist(), (math.inf,)]:
            parts = []
            for index, stretch in enumerate(self._stretches):
                start = starts[index]
                if start < stretch.stop and self._key_at(start) < bound:
                    starts[index] = bisect.bisect_left(range(stretch.stop), bound, lo=start, key=self._key_at)
                    parts.append(self._read(start, starts[index]))
            if parts:
                yield self._sorted(parts)

    @property
    def _spilled(self) -> int:
        return self._stretches[-1].stop if self._stretches else 0

    def _spill(self) -> None:
        if self.count > self._spilled:
            chunk, self._waiting = self._sorted(self._waiting), []
            self._file.write(chunk.view(np.uint8).data)
            self._stretches.append(range(self._spilled, self.count))
            self._samples.append(chunk[:: max(chunks.CHUNK_POINTS // _SAMPLES_PER_CHUNK, 1)].copy())

    def _read(self, start: int, stop: int) -> Chunk:
        self._file.seek(start * POINT.itemsize)
        return np.frombuffer(self._file.read((stop - start) * POINT.itemsize), POINT)

    def _key_at(self, index: int) -> tuple[Any, ...]:
        point = self._read(index, index + 1)[0]
        return tuple(int(point[key]) for key in self._keys)

    def _sorted(self, parts: list[Chunk]) -> Chunk:
        return in_order(chunks.join(parts), self._keys)


def in_order(chunk: Chunk, keys: Sequence[str]) -> Chunk:
    """A stable sort in memory."""
    columns = [chunk[key] - chunk[key].min() for key in keys]
    sizes = [int(column.max()) + 1 for column in columns]
    if math.prod(sizes) >= 2**63:
        return chunk.take(np.lexsort(columns[::-1]))
    # One packed key sorts several times faster.
    return chunk.take(np.argsort(np.ravel_multi_index(columns, sizes), kind="stable"))


@contextmanager
def sorter(keys: Sequence[str] = STREAM_ORDER) -> Iterator[Sorter]:
    with tempfile.TemporaryFile(prefix="metrana-") as file:
        yield Sorter(file, keys)
