"""The records of traces: their compressed parts, the removal of replaced ones, and their first non-finite values."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.bulk import insert_rows
from metrana.store.ids import ids_in_run
from metrana.store.names import Names
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import ENTRY_WEIGHT, WEIGHT_BYTES, Entry, Records, Rows
from metrana.store.records.parts import PartRows
from metrana.store.records.within_episodes import WithinEpisodes, whole_table
from metrana.store.traces.trace_packing import Chunk, Layout, Section, pack_chunks, split

_ROW_BYTES = 64  # what a part takes in the store besides its data


class EpisodeTraces(NamedTuple):
    """Rows of one episode, which no longer change. `cut` names the traces that lost steps for lack of memory."""

    environment: str
    episode: int
    evaluation: int
    rows: Sequence[tuple[Layout, Sequence[Chunk]]]
    finals: tuple[Section, ...]
    reset_state: str | None
    cut: tuple[str, ...]
    size: int


class BytesSent:
    """The compressed traces that one writer has sent. The store also counts those of the run's other writers."""

    total = 0


class Submission:
    """An episode's traces in the buffer. They are stored if they are chosen, or while the run has under `until` bytes.

    The flusher takes no lock. Each side sets its flag before it reads the other's, so a withdrawal is never missed.
    """

    __slots__ = ("_bytes_sent", "_chosen", "_traces", "_until")

    def __init__(self, traces: EpisodeTraces, bytes_sent: BytesSent, until: float | None, chosen: bool) -> None:
        self._traces: EpisodeTraces | None = traces
        self._bytes_sent, self._until, self._chosen = bytes_sent, until, chosen

    def entry(self) -> Entry:
        return TraceParts, 4 * ENTRY_WEIGHT + (self._traces.size if self._traces else 0) // WEIGHT_BYTES, self

    def withdraw(self) -> bool:
        """They are no longer chosen. False if that comes too late, and they must be removed with `ReplacedTraces`."""
        self._chosen = False
        return self._traces is not None

    def take_parts(self) -> list["TracePart"]:
        """Compress them, and let the rows go."""
        traces, self._traces = self._traces, None
        chosen, until = self._chosen, self._until
        if traces is None or not (chosen or until is None or self._bytes_sent.total < until):
            return []
        packed = pack_chunks(traces.rows, traces.finals, traces.reset_state, traces.cut)
        parts = [TracePart._make([*traces[:3], *part, until, not chosen]) for part in packed]
        self._bytes_sent.total += _stored_size(parts)
        return parts


class TracePart(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    env_step: int
    names: int
    first_rl_step: int
    rl_step: int
    data: bytes
    until: float | None = None  # the run has room for it while it has fewer bytes of traces than this
    needs_room: bool = True  # False for a chosen episode


def _stored_size(parts: Iterable[TracePart]) -> int:
    return sum(len(part.data) + _ROW_BYTES for part in parts)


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
    id_columns = (table.c.environment_id,)
    row = TracePart

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        return cls(part for _, _, submission in entries for part in submission.take_parts())

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return type(self)(half for part in self.rows for half in _side(part, rl_step, after=after))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        sizes = tables.trace_sizes.c
        stored = before = connection.scalar(sa.select(sizes.bytes).where(sizes.run_id == context.run_id)) or 0
        taken: list[TracePart] = []
        episodes = groupby(self.rows, key=lambda part: (*part[:3], part.until, part.needs_room))
        for (*_, until, needs_room), episode in episodes:
            if until is None or stored < until:
                taken += (parts := list(episode))
                stored += _stored_size(parts)
            elif not needs_room:
                taken += [part._replace(names=~part.names) for part in episode]
        self.insert(connection, context, taken)
        _count(connection, context.run_id, stored - before)

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        connection, c = context.connection, cls.table.c
        if not cls.has_data_after(connection, context.run_id, context.rl_step):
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


class ReplacedEpisode(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    rl_step: int  # at which it lost its place: a rewind to before that leaves it in the run


class ReplacedTraces(Rows[ReplacedEpisode]):
    """Removes the traces of candidates that have lost their place, unless the run had room for them when they came."""

    name = "replaced_traces"
    row = ReplacedEpisode

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        replaced = [{"run_id": context.run_id, "name": row[0], "number": row[1], "kind": row[2]} for row in self.rows]
        connection.execute(_REMOVE_REPLACED, replaced)


_REMOVE_REPLACED = sa.delete(tables.traces).where(
    tables.traces.c.environment_id
    == sa.select(tables.environments.c.id)
    .filter_by(run_id=sa.bindparam("run_id"), name=sa.bindparam("name"))
    .scalar_subquery(),
    tables.traces.c.episode == sa.bindparam("number"),
    tables.traces.c.evaluation == sa.bindparam("kind"),
    tables.traces.c.names < 0,
)


def _side(part: TracePart, rl_step: int, *, after: bool) -> list[TracePart]:
    if not part.first_rl_step <= rl_step < part.rl_step:
        return [part] if (part.rl_step > rl_step) == after else []
    halves = [part._replace(**half._asdict()) for half in split(part.data, rl_step, after=after)]
    return [half._replace(names=~half.names) for half in halves] if part.names < 0 else halves


class TraceFault(NamedTuple):
    """Where a trace of an episode was first NaN or infinite."""

    environment: str
    episode: int
    evaluation: int
    name: str
    metric: str
    labels: str
    env_step: int
    rl_step: int
    timestamp: int
    components: str


class TraceFaults(WithinEpisodes[TraceFault]):
    name = "trace_faults"
    table = tables.trace_faults
    parts = (whole_table(name, table, 20_000),)
    id_columns = (table.c.environment_id,)
    row = TraceFault
