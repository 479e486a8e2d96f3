"""Traces, in compressed parts."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.bulk import insert_rows
from metrana.store.ids import ids_in_run
from metrana.store.names import Names
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import ENTRY_WEIGHT, WEIGHT_BYTES, Entry, Records
from metrana.store.records.parts import PartRows
from metrana.store.records.within_episodes import WithinEpisodes, whole_table
from metrana.store.traces.trace_packing import Layout, Section, pack, split

_ROW_BYTES = 64  # what a part takes in the store besides its data


class HeldTraces(NamedTuple):
    """Rows of one episode that a writer has finished with. Those before `first_step` are not complete."""

    environment: str
    episode: int
    evaluation: int
    rows: Mapping[Layout, list[bytearray]]
    finals: tuple[Section, ...]
    reset_state: str | None
    first_step: int
    size: int


class Allowance:
    """How many bytes one writer has sent. The store also counts those of the run's other writers."""

    used = 0


class TracePart(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    env_step: int
    names: int
    first_rl_step: int
    rl_step: int
    data: bytes
    until: float | None = None  # it is left out if the run has this many bytes of traces already
    counted: bool = True  # False for a chosen episode, which may have been stored before, while there was room


def _stored_size(parts: Iterable[TracePart]) -> int:
    return sum(len(part.data) + _ROW_BYTES for part in parts if part.counted)


def _count(connection: sa.Connection, run_id: int, added: int) -> None:
    on_conflict = f"DO UPDATE SET bytes = {tables.trace_sizes.name}.bytes + excluded.bytes"
    insert_rows(connection, tables.trace_sizes, {"run_id": [run_id], "bytes": [added]}, on_conflict)


_CARRIED = whole_table("traces", tables.traces, 32)


def _restore(connection: sa.Connection, run_id: int, rows: PartRows) -> None:
    _CARRIED.restore(connection, run_id, rows)
    _count(connection, run_id, sum(len(row["data"]) + _ROW_BYTES for row in rows))


class TraceParts(WithinEpisodes[TracePart]):
    name = "traces"
    table = tables.traces
    parts = (_CARRIED._replace(restore=_restore),)
    uses = (table.c.environment_id,)
    row = TracePart

    @classmethod
    def entry(cls, held: HeldTraces, allowance: Allowance, until: float | None, *, counted: bool = True) -> Entry:
        return cls, 4 * ENTRY_WEIGHT + held.size // WEIGHT_BYTES, held, allowance, until, counted

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        """Compress them here, off the training thread."""
        parts: list[TracePart] = []
        for _, _, held, allowance, until, counted in _emptying(entries):
            if until is not None and allowance.used >= until:
                continue
            sections = [
                Section(layout, np.frombuffer(b"".join(own), layout.dtype)) for layout, own in held.rows.items()
            ]
            if held.first_step:
                sections = [section.where(section.rows["env_step"] >= held.first_step) for section in sections]
            packed = pack([*sections, *held.finals], held.reset_state)
            own = [TracePart._make([*held[:3], *part, until, counted]) for part in packed]
            allowance.used += _stored_size(own)
            parts += own
        return cls(parts)

    def side(self, rl_step: int, *, after: bool) -> Records:
        return type(self)(own for part in self.rows for own in _side(part, rl_step, after=after))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        sizes = tables.trace_sizes.c
        stored = before = connection.scalar(sa.select(sizes.bytes).where(sizes.run_id == context.run_id)) or 0
        taken: list[TracePart] = []
        for (*_, until), episode in groupby(self.rows, key=lambda part: (*part[:3], part.until)):
            if until is None or stored < until:
                taken += (parts := list(episode))
                stored += _stored_size(parts)
        self.insert(connection, context, taken)
        _count(connection, context.run_id, stored - before)

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        connection, c = context.connection, cls.table.c
        if not cls.has_gone_further(connection, context.run_id, context.rl_step):
            return
        across = sa.select(*cls.table.primary_key).where(cls.later(context.run_id, context.rl_step))
        for key in connection.execute(across.where(c.first_rl_step <= context.rl_step)).all():
            this = [column == value for column, value in zip(cls.table.primary_key, key, strict=True)]
            part = TracePart._make([*connection.execute(sa.select(cls.table).where(*this)).one(), None, True])
            halves = [*_side(part, context.rl_step, after=False), *_side(part, context.rl_step, after=True)]
            connection.execute(sa.delete(cls.table).where(*this))
            connection.execute(sa.insert(cls.table), [dict(zip(c.keys(), half, strict=False)) for half in halves])
        super().rewind(context)
        for run_id in (context.run_id, context.sibling.run_id):
            size = sa.select(sa.func.sum(sa.func.length(c.data) + _ROW_BYTES))
            stored = connection.scalar(size.where(c.environment_id.in_(ids_in_run(tables.environments, run_id))))
            connection.execute(sa.delete(tables.trace_sizes).filter_by(run_id=run_id))
            _count(connection, run_id, int(stored or 0))


def _emptying(entries: list[Any]) -> Iterator[Any]:
    """The entries in order, each let go once it has been used."""
    entries.reverse()
    while entries:
        yield entries.pop()


def _side(part: TracePart, rl_step: int, *, after: bool) -> list[TracePart]:
    if not part.first_rl_step <= rl_step < part.rl_step:
        return [part] if (part.rl_step > rl_step) == after else []
    halves = split(part.data, rl_step, after=after)
    return [TracePart._make([*part[:3], *half, part.until, part.counted]) for half in halves]
