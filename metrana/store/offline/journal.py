"""A writer's batches in an offline folder: *frames*, appended to numbered *parts*.

When a part is full, or its writer closes, the writer *seals* it: `<n>.positions` says how long the part is, and where
it left the run's series. A sync deletes a sealed part once the store has all of it. The seal stays, for resumes.
The last part of a killed job is never sealed, and may end in half a frame.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from metrana.store.offline.files import IncompleteError, publish_file, write_at
from metrana.store.offline.positions import Positions
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope

# Larger parts make fewer files. But a sync frees their space later, and a resume after a kill must decode the last.
PART_BYTES = 8 << 20
PART_FRAMES = 1000

_MAGIC = b"\xffmtframe"
_PREFIX = struct.Struct("<8sI")  # the magic, and the checksum of the rest of the frame
_HEADER = struct.Struct("<Qqq")  # the batch's length, its sequence number, and when it was sealed


class Frame(NamedTuple):
    start: int
    end: int
    sequence: int
    sealed_at: int


class Standing(NamedTuple):
    """Where a writer stands after some of its frames."""

    sequence: int = 0
    rewinds: int = 0  # the same in all the frames of a part
    heard_at: int = 0
    status: str | None = None
    closed: bool = False

    def after(self, envelope: Envelope) -> "Standing":
        sequence, heard_at = max(self.sequence, envelope.sequence), max(self.heard_at, envelope.sealed_at)
        return Standing(sequence, envelope.rewinds, heard_at, envelope.status, envelope.closing)


class Seal(NamedTuple):
    length: int
    standing: Standing


class Part(NamedTuple):
    folder: Path  # the writer's
    number: int

    @property
    def path(self) -> Path:
        return self.folder / f"{self.number:06d}.batches"

    @property
    def seal_path(self) -> Path:
        return self.path.with_suffix(".positions")

    @property
    def next(self) -> "Part":
        return Part(self.folder, self.number + 1)

    def seal(self) -> Seal | None:
        try:
            with self.seal_path.open("rb") as file:
                length, standing = json.loads(file.readline())
            return Seal(length, Standing(*standing))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise IncompleteError(f"{self.seal_path} is half-written or damaged") from None

    def positions(self) -> bytes:
        return self.seal_path.read_bytes().partition(b"\n")[2]

    def frames(self, start: int) -> Iterator[tuple[Frame, bytes]]:
        """The whole frames from this offset on, each with its batch. Where one does not adjoin the last, is damage."""
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                data = file.read()
        except FileNotFoundError:
            return
        at = 0
        while 0 <= (at := data.find(_MAGIC, at)) <= len(data) - _PREFIX.size - _HEADER.size:
            body = at + _PREFIX.size + _HEADER.size
            length, sequence, sealed_at = _HEADER.unpack_from(data, at + _PREFIX.size)
            checked = memoryview(data)[at + _PREFIX.size : min(body + length, len(data))]
            if body + length <= len(data) and zlib.crc32(checked) == _PREFIX.unpack_from(data, at)[1]:
                yield Frame(start + at, start + body + length, sequence, sealed_at), data[body : body + length]
                at = body + length
            else:
                at += 1

    def read(self, frame: Frame) -> tuple[Envelope, Batch]:
        with self.path.open("rb") as file:
            body = file.seek(frame.start + _PREFIX.size + _HEADER.size)
            return wire.decode(file.read(frame.end - body))


class Appender:
    """The one process that adds to a writer's subfolder. It carries on after any other, as a restarted relay must."""

    _length: int  # of the current part
    _frames: int

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._standing = Standing()
        self._begin(Part(folder, 1))
        while seal := self._part.seal():
            self._standing = seal.standing
            self._begin(self._part.next)
        for frame, data in self._part.frames(0):
            self._note(*wire.decode(data), frame.end)
        self._must_seal = self._part.path.exists()

    def append(self, envelope: Envelope, batch: Batch) -> bool:
        """False if the batch is there already."""
        if 0 < envelope.sequence <= self._standing.sequence:
            return False
        is_full = self._length >= PART_BYTES or self._frames >= PART_FRAMES
        if self._must_seal or is_full or (self._frames and envelope.rewinds != self._standing.rewinds):
            self._seal()
        body = wire.encode(envelope, batch)
        checked = _HEADER.pack(len(body), envelope.sequence, envelope.sealed_at) + body
        frame = _PREFIX.pack(_MAGIC, zlib.crc32(checked)) + checked
        try:
            write_at(self._part.path, self._length, frame)
        except BaseException:
            # A sync may have read what did get written, so those bytes must not change.
            self._must_seal = self._length > 0 or self._part.path.exists()
            raise
        self._note(envelope, batch, self._length + len(frame))
        return True

    def finish(self) -> None:
        if self._frames:
            self._seal()

    def _note(self, envelope: Envelope, batch: Batch, end: int) -> None:
        self._standing, self._length, self._frames = self._standing.after(envelope), end, self._frames + 1
        self._positions.add_batch(batch)

    def _seal(self) -> None:
        header = json.dumps(Seal(self._length, self._standing)).encode()
        publish_file(self._part.seal_path, header + b"\n" + self._positions.encode())
        self._begin(self._part.next)

    def _begin(self, part: Part) -> None:
        self._part, self._positions = part, Positions(by_rl_step=True)
        self._length = self._frames = 0
        self._must_seal = False
