"""A temporary file for the earlier steps of running episodes, most of which are never read again.

Nobody knows which episodes will be the worst until they end, so all their steps must wait somewhere. With thousands of
environments that is hundreds of megabytes.
"""

import logging
import os
import tempfile
import weakref
from collections import defaultdict


class SpillFile:
    """It has no name, so it goes with the process. Room is given out in powers of two, and used again."""

    def __init__(self) -> None:
        self.descriptor = -1
        self.free_offsets: dict[int, list[int]] = defaultdict(list)  # by the size of the room
        self._end = 0
        self._has_failed = not hasattr(os, "pwrite")

    def spill(self, chunk: bytearray) -> "SpilledChunk | bytearray":
        """Once the disk has refused a chunk, it and all later ones stay in memory."""
        if self._has_failed:
            return chunk
        room = 1 << (len(chunk) - 1).bit_length()
        if free := self.free_offsets[room]:
            offset = free.pop()
        else:
            offset, self._end = self._end, self._end + room
        try:
            if self.descriptor < 0:
                file = tempfile.TemporaryFile(prefix="metrana-traces-", buffering=0)  # noqa: SIM115
                self.descriptor = file.fileno()
                weakref.finalize(self, file.close).atexit = False  # a run is closed at exit, and reads it then
            if os.pwrite(self.descriptor, chunk, offset) < len(chunk):
                raise OSError("it is full")
        except OSError as error:
            self._has_failed = True
            message = "The traces of running episodes stay in memory, as the temporary folder cannot take them (%s)."
            logging.getLogger("metrana").warning(message, error)
            return chunk
        return SpilledChunk(self, offset, len(chunk), free)


class SpilledChunk:
    """`bytes()` reads it back, from any thread."""

    __slots__ = ("_file", "_free_offsets", "_offset", "_size")

    def __init__(self, file: SpillFile, offset: int, size: int, free_offsets: list[int]) -> None:
        self._file, self._offset, self._size, self._free_offsets = file, offset, size, free_offsets

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return os.pread(self._file.descriptor, self._size, self._offset)

    def __del__(self) -> None:
        self._free_offsets.append(self._offset)
