"""Traces as bytes.

In memory, a step is one row: its env step, its RL step, then the values of the traces that were logged together. A
stored part is one zstd frame, which holds a line of JSON that describes its sections, and then each section's rows
turned on their side. Like bytes then lie together, and compress well. Reading one runs no code.
"""

import json
import math
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import zstandard

from metrana.model.errors import MetranaStoreError

MAX_STEP_BYTES = 64_000_000  # of all the traces of one environment at one step
MAX_RESET_STATE_BYTES = 1_000_000
MAX_TRACES = 10_000  # logged together
MAX_LAYOUT_BYTES = 4_000_000  # of their names, labels and shapes
POSITION_BYTES = 16  # of the env step and the RL step, with which a row begins

# Before compression; a part passes it by at most one step. Larger parts compress better, and cost a reader more memory.
_PART_BYTES = 4_000_000
_MAX_HEADER_BYTES = 16_000_000  # these two are above anything that those limits let a writer make
_MAX_PART_BYTES = 100_000_000
_WORTH_A_BLOCK = 2048  # bytes of one plane: for fewer, a zstd block's table would cost more than it saves
_NUMERIC_TYPE = re.compile(r"[<>|][biufc]\d{1,2}")


class DamagedTraceError(MetranaStoreError):
    """These bytes are not a part of a trace."""


class Field(NamedTuple):
    name: str  # with its labels
    dtype: str
    shape: tuple[int, ...]  # at one step

    @property
    def step_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


class Layout:
    """The row of some traces that are logged together. `layout_of` gives one object for the same fields."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        values = [(f"f{index}", field.dtype, field.shape) for index, field in enumerate(fields)]
        self.dtype = np.dtype([("env_step", "<i8"), ("rl_step", "<i8"), *values])
        self.row_bytes = self.dtype.itemsize
        described = json.dumps(fields).encode()
        self.checksum, self.header_bytes = zlib.crc32(described), len(described)

    def columns(self, rows: np.ndarray) -> Iterator[tuple[Field, np.ndarray]]:
        """Each trace's values, as a view of the rows."""
        return ((field, rows[f"f{index}"]) for index, field in enumerate(self.fields))

    @cached_property
    def planes(self) -> list[slice]:
        """The places of a row's bytes: the positions, then among numbers of one size each first byte, and so on."""
        planes, start = [slice(0, POSITION_BYTES)], POSITION_BYTES
        for size, alike in groupby(self.fields, key=lambda field: np.dtype(field.dtype).itemsize):
            end = start + size * sum(math.prod(field.shape) for field in alike)
            planes += [slice(start + byte, end, size) for byte in range(size)]
            start = end
        return planes


layout_of = lru_cache(maxsize=256)(Layout)


class _ReadLater(Protocol):
    def __len__(self) -> int: ...
    def __bytes__(self) -> bytes: ...


Chunk = bytearray | _ReadLater  # some whole rows


class Section(NamedTuple):
    """Rows of one layout, in the order of their steps."""

    layout: Layout
    rows: np.ndarray
    final: bool = False  # the values after the episode's last step

    def where(self, chosen: slice | np.ndarray) -> "Section":
        return self._replace(rows=self.rows[chosen])


class Packed(NamedTuple):
    env_step: int  # the first
    names: int  # their checksum
    first_rl_step: int
    rl_step: int  # the last
    data: bytes


class Unpacked(NamedTuple):
    sections: list[Section]
    reset_state: str | None  # JSON
    cut: list[str]  # the traces that lost earlier steps for lack of memory


def pack_chunks(
    rows: Sequence[tuple[Layout, Sequence[Chunk]]],
    finals: Sequence[Section],
    reset_state: str | None,
    cut: Collection[str],
) -> Iterator[Packed]:
    """An episode's rows as parts. A long episode is taken a few chunks at a time, so that it is never copied whole."""
    if sum(len(chunk) for _, chunks in rows for chunk in chunks) <= _PART_BYTES:
        yield from pack([*(_joined(layout, chunks) for layout, chunks in rows), *finals], reset_state, cut)
        return
    for layout, chunks in rows:
        start = size = 0
        for end, chunk in enumerate(chunks, 1):
            size += len(chunk)
            if end == len(chunks) or size + len(chunks[end]) > _PART_BYTES:
                yield from pack([_joined(layout, chunks[start:end])], reset_state, cut)
                start, size, reset_state = end, 0, None
    yield from pack(finals, None, ())


def _joined(layout: Layout, chunks: Sequence[Chunk]) -> Section:
    pieces = [chunk if isinstance(chunk, bytearray) else bytes(chunk) for chunk in chunks]
    return Section(layout, np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), layout.dtype))


def pack(sections: Sequence[Section], reset_state: str | None, cut: Collection[str]) -> Iterator[Packed]:
    """Rows as parts, in the order of their steps. The first part has the reset state."""
    for part in _parts([section for section in sections if len(section.rows)]):
        described = [[section.layout.fields, len(section.rows), section.final] for section in part]
        about: dict[str, object] = {"sections": described, "reset": reset_state}
        if cut:
            about["cut"] = sorted({field.name for section in part for field in section.layout.fields}.intersection(cut))
        header = json.dumps(about, separators=(",", ":")).encode() + b"\n"
        size = len(header) + sum(section.rows.nbytes for section in part)
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj(size)
        pieces = [compressor.compress(header)]
        for layout, rows, _ in part:
            sideways = rows.view(np.uint8).reshape(len(rows), -1).T
            for plane in layout.planes:
                if sideways[plane].size > _WORTH_A_BLOCK:  # each block has a table of frequencies
                    pieces.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
                pieces.append(compressor.compress(sideways[plane].copy().ravel().data))
        yield Packed(
            min(int(section.rows["env_step"][0]) for section in part),
            sum(section.layout.checksum for section in part),
            min(int(section.rows["rl_step"][0]) for section in part),
            max(int(section.rows["rl_step"][-1]) for section in part),
            b"".join([*pieces, compressor.flush()]),
        )
        reset_state = None


def unpack(data: bytes) -> Unpacked:
    """It takes bounded memory, whatever the bytes claim."""
    try:
        if not 0 < zstandard.frame_content_size(data) <= _MAX_PART_BYTES:
            raise ValueError(f"it does not declare a size of at most {_MAX_PART_BYTES:,} bytes")
        raw = zstandard.ZstdDecompressor().decompress(data)
        offset = raw.index(b"\n", 0, _MAX_HEADER_BYTES) + 1
        header, sections = json.loads(raw[:offset]), []
        for fields, count, final in header["sections"]:
            layout = _checked_layout(fields)
            if not 0 < count * layout.row_bytes <= len(raw) - offset:
                raise ValueError("it is shorter than it says")
            sideways = np.empty((layout.row_bytes, count), dtype=np.uint8)
            for plane in map(sideways.__getitem__, layout.planes):
                plane[:] = np.frombuffer(raw, np.uint8, plane.size, offset).reshape(plane.shape)
                offset += plane.size
            sections.append(Section(layout, sideways.T.copy().view(layout.dtype)[:, 0], bool(final)))
        reset_state = None if header["reset"] is None else str(header["reset"])
        return Unpacked(sections, reset_state, [str(name) for name in header.get("cut", ())])
    except (zstandard.ZstdError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedTraceError(f"a stored trace is damaged: {error}") from error


def split(data: bytes, rl_step: int, *, after: bool) -> list[Packed]:
    """What a part holds up to an RL step, or after it."""
    sections, reset_state, cut = unpack(data)
    sides = [section.where((section.rows["rl_step"] > rl_step) == after) for section in sections]
    return list(pack(sides, None if after else reset_state, cut))


def _checked_layout(fields: Any) -> Layout:
    checked = tuple(Field(str(name), dtype, tuple(map(int, shape))) for name, dtype, shape in fields)
    if len(checked) > MAX_TRACES:
        raise ValueError("it names too many traces")
    if not all(_NUMERIC_TYPE.fullmatch(field.dtype) for field in checked):
        raise ValueError("it names a type that is not a number")
    return layout_of(checked)


def _parts(sections: list[Section]) -> Iterator[list[Section]]:
    for part in _cut_by_steps(sections):
        if sum(section.rows.nbytes + section.layout.header_bytes for section in part) <= 2 * _PART_BYTES:
            yield part
        else:  # many agents' large steps
            yield from ([section] for section in part)


def _cut_by_steps(sections: list[Section]) -> Iterator[list[Section]]:
    if sum(section.rows.nbytes for section in sections) <= _PART_BYTES:
        yield from [sections] if sections else []
        return
    steps = np.concatenate([section.rows["env_step"] for section in sections])
    sizes = np.concatenate([np.full(len(section.rows), section.layout.row_bytes) for section in sections])
    order = np.argsort(steps, kind="stable")
    _, firsts = np.unique(np.cumsum(sizes[order]) // _PART_BYTES, return_index=True)
    edges = np.unique([*steps[order[firsts]], steps.max() + 1])
    bounds = [np.searchsorted(section.rows["env_step"], edges) for section in sections]
    for at in range(len(edges) - 1):
        part = (section.where(slice(*rows[at : at + 2])) for section, rows in zip(sections, bounds, strict=True))
        yield [section for section in part if len(section.rows)]
