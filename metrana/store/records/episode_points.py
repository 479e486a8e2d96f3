"""EPISODE points. They come in any order, and a later one for the same episode replaces the earlier."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints, group_starts
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import in_batches
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.episode_rows import EpisodeRowWriter
from metrana.store.episodes.result_rows import (
    ResultColumns,
    SheetRows,
    is_for_evaluation,
    stored_columns,
)
from metrana.store.episodes.result_search import ResultColumn, ResultSearch, by_sheet
from metrana.store.episodes.sheet_writing import SheetWriter, stored_points_of
from metrana.store.names import NamedPoints, Names, StreamGroup, StreamSet, identity_from_json, identity_to_json, pick
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import Arrays, DoesNotFitError, Entry, Records, write_records
from metrana.store.segments.rows import note_huge_values
from metrana.store.tables import result_columns, results, streams

_ROWS_PER_MOVE = 50_000  # that a rewind moves at a time: more would take fewer statements, and more memory


class ResultBlock(NamedTuple):
    """Points of some series that share their positions. `values` has a row for each series."""

    series: tuple[SeriesIdentity, ...]
    environment: Ints  # an index into the batch's names
    episode: Ints
    rl_step: Ints
    timestamp: Ints
    counted: Ints  # 1 where the writer chose the episode by counting
    age: Ints  # of two points for one episode, the higher was logged later
    values: Floats

    def take(self, indexes: Ints) -> "ResultBlock":
        return ResultBlock._make((self.series, *(column.take(indexes, axis=-1) for column in self[1:])))


class EpisodePoints(Records):
    """An entry holds its series' numbers, whether the writer chose the episodes, and the bytes of five columns."""

    name = "episodes"
    id_columns = (result_columns.c.series_id,)

    def __init__(self, environments: Sequence[str], blocks: Iterable[ResultBlock]) -> None:
        self.blocks = [block for block in blocks if len(block.episode)]
        used = np.zeros(len(environments), dtype=bool)
        for block in self.blocks:
            used[block.environment] = True
        self.environments, index = pick(environments, np.flatnonzero(used)), np.cumsum(used) - 1
        self.blocks = [block._replace(environment=index[block.environment]) for block in self.blocks]

    @classmethod
    def of_points(cls, named: NamedPoints) -> "EpisodePoints":
        """`env_step` is 1 where the writer chose the episode by counting."""
        points = named.points.take(np.argsort(named.points.stream >> SERIES_SHIFT, kind="stable"))
        series, age = points.stream >> SERIES_SHIFT, np.arange(len(points.value))
        place = points.stream & ENVIRONMENT_MASK, points.episode, points.rl_step, points.timestamp
        whole = ResultBlock((), *place, points.env_step, age, points.value[None])
        parts = np.split(age, group_starts(series))[1:]
        return cls(named.environments, (whole.take(at)._replace(series=(named.series[series[at[0]]],)) for at in parts))

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        alike = defaultdict(list)
        for age, entry in enumerate(entries):
            alike[entry[2]].append((age, *entry[3:]))
        blocks = []
        for numbers, calls in alike.items():
            ages, counted, *pieces = zip(*calls, strict=True)
            sizes = np.array(list(map(len, pieces[0]))) // 8
            codes, *place, patterns = (np.frombuffer(b"".join(column), np.int64) for column in pieces)
            notes = np.repeat(np.array([counted, ages], dtype=np.int64), sizes, axis=1)
            series = tuple(map(names.series.__getitem__, numbers))
            values = patterns.view(np.float64).reshape(-1, len(series)).T
            blocks.append(ResultBlock._make((series, codes & ENVIRONMENT_MASK, *place, *notes, values)))
        return cls(names.environments, blocks)

    @property
    def points(self) -> int:
        return sum(block.values.size for block in self.blocks)

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        chosen = (block.take(np.flatnonzero((block.rl_step > rl_step) == after)) for block in self.blocks)
        return EpisodePoints(self.environments, chosen)

    def encode(self) -> tuple[Any, Arrays]:
        series = [list(map(identity_to_json, block.series)) for block in self.blocks]
        return [self.environments, series], [column for block in self.blocks for column in block[1:]]

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        width = len(ResultBlock._fields) - 1
        blocks = (
            ResultBlock(tuple(map(identity_from_json, series)), *arrays[index * width : (index + 1) * width])
            for index, series in enumerate(fields[1])
        )
        return cls(fields[0], blocks)

    def stream_groups(self) -> Iterable[StreamGroup]:
        return [(b.series, pick(self.environments, np.flatnonzero(np.bincount(b.environment)))) for b in self.blocks]

    def check(self, connection: sa.Connection, context: WriteContext, new: StreamSet, taken: StreamSet) -> None:
        for block in self.blocks:
            for identity in block.series:
                if identity in taken or (identity in new and block.counted.any()):
                    is_new, is_taken = (
                        self._among(names.get(identity, ()))[block.environment] for names in (new, taken)
                    )
                    self._check_series(connection, context, block._replace(series=(identity,)), is_new, is_taken)

    def _among(self, names: Iterable[str]) -> Any:
        return np.array(list(map(set(names).__contains__, self.environments)))

    def _check_series(
        self, connection: sa.Connection, context: WriteContext, block: ResultBlock, is_new: Any, is_taken: Any
    ) -> None:
        series_id = int(context.ids.series_ids(connection, block.series)[0])
        environment_ids = context.ids.environment_ids(connection, self.environments)[block.environment]
        last = context.ids.positions(connection, series_id << SERIES_SHIFT | environment_ids)[0]
        # Episodes that were counted without knowing of the stored ones must not replace them.
        if (is_new & (block.counted != 0) & (block.episode <= last)).any():
            raise DoesNotFitError("another writer has logged the same episodes")
        if (is_taken & (block.episode >= last)).any():
            raise DoesNotFitError("a newer writer may be about to log the same episode")
        for environment_id in np.unique(environment_ids[is_taken]).tolist():
            search = stored_points_of(connection, context.memory(ResultColumns), series_id)
            episodes = among_ids(search.c.episode, block.episode[environment_ids == environment_id].tolist())
            stored = search.select(search.c.environment_id == environment_id, episodes).add_columns(search.c.episode)
            if connection.execute(stored.limit(1)).first():
                raise DoesNotFitError("a newer writer has logged the same episode")

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        identities = list(dict.fromkeys(identity for block in self.blocks for identity in block.series))
        ids = dict(zip(identities, context.ids.series_ids(connection, identities, True).tolist(), strict=True))
        columns = context.memory(ResultColumns).assign(connection, context.run_id, {i: key for key, i in ids.items()})
        environment_ids = context.ids.environment_ids(connection, self.environments, create=True)
        sheets: dict[int, SheetWriter] = {}
        for block in self.blocks:
            block_ids = np.array([ids[identity] for identity in block.series])
            note_huge_values(connection, np.broadcast_to(block_ids[:, None], block.values.shape), block.values)
            sheet_ids, slots = np.array([columns[series_id] for series_id in block_ids.tolist()]).T
            place = environment_ids[block.environment], block.episode, block.rl_step, block.timestamp
            for sheet_id in dict.fromkeys(sheet_ids.tolist()):
                at = np.flatnonzero(sheet_ids == sheet_id)
                sheet = sheets.setdefault(sheet_id, SheetWriter(sheet_id, is_for_evaluation(block.series[at[0]])))
                sheet.add(block_ids[at], slots[at], block.values[at], place, block.age)
        context.ids.positions(connection, np.concatenate([sheet.sort() for sheet in sheets.values()]))
        helpers = context.ids, context.memory(EpisodeRowWriter), context.memory(ResultColumns)
        moved = zip(*(sheet.write(connection, *helpers) for sheet in sheets.values()), strict=True)
        context.ids.move(connection, *(np.concatenate(parts, axis=-1) for parts in moved))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        connection = context.connection
        series = {
            row.id: SeriesIdentity.from_row(row.metric, row.scale, row.labels) for row in context.series(Scale.EPISODE)
        }
        columns = ResultColumns().find(connection, list(series))
        for sheet_id, slots in by_sheet(columns).items():
            later = results.c.sheet_id == sheet_id, results.c.rl_step > context.rl_step
            moved = 0
            for stored in in_batches(connection, sa.select(*stored_columns(results)).where(*later), _ROWS_PER_MOVE):
                rows = SheetRows.of_stored(stored)
                moved |= int(np.bitwise_or.reduce(rows.slots))
                ids, index = np.unique(rows.environment_id, return_inverse=True)
                blocks = _as_blocks(rows._replace(environment_id=index), {slot: series[i] for slot, i in slots.items()})
                write_records(
                    connection, context.sibling, [cls([context.environment_names[i] for i in ids.tolist()], blocks)]
                )
            connection.execute(sa.delete(results).where(*later))
            for series_id in (series_id for slot, series_id in slots.items() if moved >> slot & 1):
                _recompute_streams(context, series_id, columns[series_id])


def _as_blocks(rows: SheetRows, series: dict[int, SeriesIdentity]) -> Iterator[ResultBlock]:
    for mask in np.unique(rows.slots).tolist():
        alike, slots = rows.take(np.flatnonzero(rows.slots == mask)), [slot for slot in series if mask >> slot & 1]
        place, zeros = (
            (alike.environment_id, alike.episode, alike.rl_step, alike.timestamp),
            np.zeros_like(alike.episode),
        )
        yield ResultBlock(
            tuple(map(series.__getitem__, slots)), *place, zeros, zeros, alike.patterns[slots].view(np.float64)
        )


def _recompute_streams(context: RewindContext, series_id: int, column: ResultColumn) -> None:
    """Of a series that has lost points. One that has none left gives up its column."""
    connection, search = context.connection, ResultSearch.of({series_id: column})
    of_series = streams.c.environment_id.in_(context.environment_ids), streams.c.series_id == series_id
    connection.execute(sa.delete(streams).where(*of_series))
    c = search.c
    maxima = search.select().add_columns(c.environment_id, c.series_id, sa.func.max(c.episode), sa.literal(0))
    maxima = maxima.add_columns(sa.func.max(c.rl_step)).group_by(c.environment_id)
    connection.execute(sa.insert(streams).from_select(list(streams.c), maxima))
    connection.execute(
        sa.delete(result_columns).where(result_columns.c.series_id == series_id, ~sa.exists().where(*of_series))
    )
