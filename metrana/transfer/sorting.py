"""Sorting any number of points in bounded memory, through a temporary file."""

import bisect
import math
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from metrana.transfer import chunks
from metrana.transfer.chunks import POINT, Chunk

STREAM_ORDER = ("series", "environment", "episode", "step")
# More samples make the chunks that come back more even in size, and take more memory.
_SAMPLES_PER_CHUNK = 128


class Sorter:
    """Takes chunks, then gives them back ordered by `keys`. Equal points keep the order in which they came."""

    def __init__(self, keys: Sequence[str] = STREAM_ORDER) -> None:
        self._keys, self._file = list(keys), tempfile.TemporaryFile(prefix="metrana-")  # noqa: SIM115
        self._waiting: list[Chunk] = []
        self._sorted_ranges: list[tuple[range, Chunk]] = []  # of the file, each sorted, with a sample of its points

    def __del__(self) -> None:
        self._file.close()

    def add(self, chunk: Chunk) -> None:
        self._waiting += [chunk] if len(chunk) else []
        if sum(map(len, self._waiting)) >= chunks.CHUNK_POINTS:
            self._spill()

    def __iter__(self) -> Iterator[Chunk]:
        """Points with equal keys are always in one chunk."""
        if self._waiting:
            self._spill()
        if not self._sorted_ranges:
            return
        unread, samples = map(list, zip(*self._sorted_ranges, strict=True))
        bounds = in_order(chunks.join(samples), self._keys)[_SAMPLES_PER_CHUNK::_SAMPLES_PER_CHUNK]
        for bound in [*bounds[self._keys].tolist(), (math.inf,)]:
            parts = []
            for index, rest in enumerate(unread):
                if rest and self._key_at(rest.start) < bound:
                    count = bisect.bisect_left(rest, bound, key=self._key_at)
                    parts.append(self._read(rest.start, count))
                    unread[index] = rest[count:]
            if parts:
                yield in_order(chunks.join(parts), self._keys)

    def _spill(self) -> None:
        chunk, self._waiting = in_order(chunks.join(self._waiting), self._keys), []
        start, gap = self._file.tell() // POINT.itemsize, max(chunks.CHUNK_POINTS // _SAMPLES_PER_CHUNK, 1)
        self._file.write(chunk.view(np.uint8).data)
        self._sorted_ranges.append((range(start, start + len(chunk)), chunk[::gap].copy()))

    def _read(self, start: int, count: int) -> Chunk:
        self._file.seek(start * POINT.itemsize)
        return np.frombuffer(self._file.read(count * POINT.itemsize), POINT)

    def _key_at(self, index: int) -> tuple[int, ...]:
        return tuple(self._read(index, 1)[self._keys].item())


def in_order(chunk: Chunk, keys: Sequence[str]) -> Chunk:
    """A stable sort in memory."""
    columns = [chunk[key] - chunk[key].min() for key in keys]
    sizes = [int(column.max()) + 1 for column in columns]
    if math.prod(sizes) >= 2**63:
        return chunk.take(np.lexsort(columns[::-1]))
    # One packed key sorts several times faster.
    return chunk.take(np.argsort(np.ravel_multi_index(columns, sizes), kind="stable"))
