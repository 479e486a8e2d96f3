"""The traces of episodes that are still running, and how they are cut to fit their memory."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from metrana.model.series import SeriesIdentity
from metrana.store.records.trace_parts import EpisodeTraces
from metrana.store.traces.trace_packing import POSITION_BYTES, Chunk, Field, Layout, Section, layout_of
from metrana.write.traces.choosing import Moment, NonFiniteCause
from metrana.write.traces.spilling import SpillFile

# Beyond this size, rows go in a new chunk. Larger chunks are copied more as they grow; smaller ones waste more memory.
_CHUNK_BYTES = 2048
_SPILLED_CHUNK_BYTES = 6000  # the same for chunks that are spilled, each of which costs a system call
# The most that the traces which stay whole may take of a cut episode's memory. The others' last steps get the rest.
_WHOLE_TRACES_PART = 0.75
_POSITION = struct.Struct("<qq")  # with which a row begins: its env step and its RL step

Chunks = list[Any]  # of `Chunk`s. The last is always a bytearray.


class OpenEpisode:
    """An episode's rows so far, for each set of traces that is logged together.

    Attributes:
        size: The bytes of its rows.
        return_so_far: The sum of its rewards, which is NaN if any of them is.
        non_finite_since: When anything logged for it was first NaN or infinite.
        causes: What has been NaN or infinite in it.
        faulty_traces: The traces whose first non-finite value has been reported to the store.
        is_evidence: Whether it is kept whatever its rank, because it may explain a non-finite value.
    """

    __slots__ = (
        "_cut_traces",
        "_early_rows",
        "_rows",
        "_sent_up_to",
        "causes",
        "faulty_traces",
        "finals",
        "id",
        "is_evidence",
        "non_finite_since",
        "number",
        "reset_state",
        "return_so_far",
        "size",
    )

    def __init__(self, environment: str, number: int) -> None:
        self.id, self.number = (environment, number), number
        self.size = 0
        self.finals: tuple[Section, ...] = ()
        self.reset_state: str | None = None
        self.return_so_far = 0.0
        self.non_finite_since: Moment | None = None
        self.causes: tuple[NonFiniteCause, ...] = ()
        self.faulty_traces: tuple[SeriesIdentity, ...] = ()
        self.is_evidence = False
        self._rows: dict[Layout, Chunks] = {}
        # For each layout that was cut: the layout of its traces that are still whole, and their rows before the cut.
        self._early_rows: dict[Layout, tuple[Layout | None, Chunks]] | None = None
        self._cut_traces: tuple[str, ...] = ()
        self._sent_up_to = (0, 0)

    def append(self, layout: Layout, rows: memoryview, spill_file: SpillFile | None) -> None:
        if (chunks := self._rows.get(layout)) is None:
            self._rows[layout] = [bytearray(rows)]
        elif len(chunks[-1]) < (_SPILLED_CHUNK_BYTES if spill_file else _CHUNK_BYTES):
            chunks[-1] += rows
        else:
            if spill_file:
                chunks[-1] = spill_file.spill(chunks[-1])
            chunks.append(bytearray(rows))
        self.size += len(rows)

    def last_step(self) -> tuple[int, int]:
        """The env step and the RL step of its latest row, even if that has been sent already."""
        lasts = (
            _POSITION.unpack_from(chunks[-1], len(chunks[-1]) - layout.row_bytes)
            for layout, chunks in self._rows.items()
        )
        return max([self._sent_up_to, *lasts])

    def reward_rate(self) -> float:
        """Its reward per step so far."""
        return self.return_so_far / (self.last_step()[0] + 1)

    def traces(self, evaluation: bool) -> EpisodeTraces:
        """All that it holds, without a copy. If more rows may follow, call `forget_rows`."""
        early = [(layout, chunks) for layout, chunks in (self._early_rows or {}).values() if layout and chunks]
        rows = [*early, *self._rows.items()]
        return EpisodeTraces(
            *self.id, int(evaluation), rows, self.finals, self.reset_state, self._cut_traces, self.size
        )

    def forget_rows(self) -> None:
        """They have been sent. Rows that are added later are stored beside them."""
        self._sent_up_to = self.last_step()
        self._rows, self._early_rows, self._cut_traces = {}, None, ()
        self.finals, self.reset_state, self.size = (), None, 0

    def cut_to(self, most_bytes: float) -> tuple[str, ...]:
        """Keep the small traces whole, and the last steps of the others. Returns the names of all that were cut."""
        early_rows = self._early_rows = self._early_rows or {}
        before = [early_rows.get(layout, (layout, [])) for layout in self._rows]
        steps = max(
            _row_count(layout, chunks) + (_row_count(was_whole, early) if was_whole else 0)
            for (layout, chunks), (was_whole, early) in zip(self._rows.items(), before, strict=True)
        )
        step_bytes = int(most_bytes * _WHOLE_TRACES_PART / steps)
        after = _smallest_traces(tuple(was_whole for was_whole, _ in before), step_bytes)
        bytes_left, to_cut = most_bytes - steps * sum(whole.row_bytes for whole in after if whole), []
        for layout, (was_whole, early), whole in zip(self._rows, before, after, strict=True):
            if whole is not layout:
                if was_whole and whole is not was_whole:
                    early = [_project(chunk, was_whole, whole) for chunk in early] if whole else []
                early_rows[layout] = whole, early
                to_cut.append(layout)
        if to_cut:
            part = bytes_left / sum(sum(map(len, self._rows[layout])) for layout in to_cut)
            for layout in to_cut:
                self._keep_last(layout, part, *early_rows[layout])
        every_chunks = [*self._rows.values(), *(chunks for _, chunks in early_rows.values())]
        self.size = sum(sum(map(len, chunks)) for chunks in every_chunks)
        return self._cut_traces

    def _keep_last(self, layout: Layout, part: float, whole: Layout | None, early: Chunks) -> None:
        chunks = self._rows[layout]
        count = _row_count(layout, chunks)
        surplus = max(count - max(int(count * part), 1), 0)
        for chunk in _take_first(chunks, surplus * layout.row_bytes):
            if whole and early and len(early[-1]) < _CHUNK_BYTES:
                early[-1] += _project(chunk, layout, whole)
            elif whole:
                early.append(_project(chunk, layout, whole))
        if surplus or self._cut_traces:
            self._cut_traces = _with_names_left_out(self._cut_traces, layout, whole)


def _row_count(layout: Layout, chunks: Chunks) -> int:
    return sum(map(len, chunks)) // layout.row_bytes


def _take_first(chunks: Chunks, size: int) -> Iterator[Chunk]:
    """Remove this many bytes from the front."""
    while size:
        if len(chunks[0]) <= size:
            taken = chunks.pop(0)
        else:
            first = chunks[0] if type(chunks[0]) is bytearray else bytes(chunks[0])
            taken, chunks[0] = first[:size], first[size:]
        size -= len(taken)
        yield taken


@lru_cache(maxsize=4096)
def _smallest_traces(layouts: tuple[Layout | None, ...], step_bytes: int) -> tuple[Layout | None, ...]:
    """Of each layout, the traces that fit in so many bytes a step in all. Actions come first, for a replay."""
    traces = [(index, field) for index, layout in enumerate(layouts) if layout for field in layout.fields]
    fitting: list[set[Field]] = [set() for _ in layouts]
    for index, field in sorted(traces, key=lambda one: (not one[1].name.startswith("action"), one[1].step_bytes)):
        if (size := field.step_bytes + (0 if fitting[index] else POSITION_BYTES)) <= step_bytes:
            step_bytes -= size
            fitting[index].add(field)
    return tuple(_only(layout, fields) if layout else None for layout, fields in zip(layouts, fitting, strict=True))


def _only(layout: Layout, fields: set[Field]) -> Layout | None:
    if len(fields) == len(layout.fields):
        return layout
    return layout_of(tuple(field for field in layout.fields if field in fields)) if fields else None


@lru_cache(maxsize=256)
def _with_names_left_out(names: tuple[str, ...], layout: Layout, whole: Layout | None) -> tuple[str, ...]:
    left_out = {field.name for field in layout.fields} - {field.name for field in (whole.fields if whole else ())}
    return tuple(sorted({*names, *left_out}))


def _project(chunk: Chunk, source: Layout, target: Layout) -> bytearray:
    """The rows with only the traces of `target`."""
    rows = np.frombuffer(bytes(chunk), np.uint8).reshape(-1, source.row_bytes)
    return bytearray(rows.take(_byte_offsets(source, target), axis=1).data)


@lru_cache(maxsize=256)
def _byte_offsets(source: Layout, target: Layout) -> np.ndarray:
    """Where each byte of a row of `target` is in a row of `source`."""
    wanted, start, offsets = set(target.fields), POSITION_BYTES, [np.arange(POSITION_BYTES)]
    for field in source.fields:
        if field in wanted:
            offsets.append(np.arange(start, start + field.step_bytes))
        start += field.step_bytes
    return np.concatenate(offsets)
