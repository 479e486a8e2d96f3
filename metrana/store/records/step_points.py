"""ENVIRONMENT_STEP points, which are stored in segments."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Flags, Ints, group_sizes, group_starts
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.episode_rows import EpisodeRowWriter
from metrana.store.ids import RunIds
from metrana.store.names import NamedPoints, Names, StreamGroup, StreamSet
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT, Points, concatenate, grouped, no_points
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import WEIGHT_BYTES, Arrays, DoesNotFitError, Entry, Records, write_records
from metrana.store.segments.merging import SegmentMerger
from metrana.store.segments.rows import delete_segments, episode_starts, read_edges, read_segments, write_segments
from metrana.store.tables import NO_EPISODE, segments, streams

_PAGE_SEGMENTS = 4000  # that a rewind moves at a time: more would take fewer statements, and more memory
_CACHE_LINE = 64  # bytes


def positions_at(points: Points, indexes: Ints) -> Ints:
    """The episodes, env steps and RL steps of these points, as three rows."""
    return np.stack([column[indexes] for column in points[1:4]])


def follows(heads: Ints, lasts: Ints) -> Flags:
    """For each pair of positions, whether the first may come after the second."""
    return ((heads[0] > lasts[0]) | ((heads[0] == lasts[0]) & (heads[1] > lasts[1]))) & (heads[2] >= lasts[2])


class StepPoints(Records):
    """Each stream's points must be in order.

    Series that were logged together share their positions, in a block whose values are `[N, S]`. There is one block
    for each S, the widest first: a series group may split but never grow, so each series' points are then in order.
    An entry holds the bytes of a block's six columns. One number may stand for a whole column of positions.
    """

    name = "steps"
    id_columns = (segments.c.series_id,)

    def __init__(self, *blocks: NamedPoints) -> None:
        self.blocks = [_as_block(named).compacted() for named in blocks if len(named.points.value)]

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        by_width = defaultdict(list)
        for entry in entries:
            by_width[len(entry[7]) // len(entry[2])].append(entry)
        entries.clear()
        widths = sorted(by_width, reverse=True)
        blocks = [NamedPoints(names.series, names.environments, _joined(by_width.pop(w), w)) for w in widths]
        return cls(*blocks)

    @property
    def named(self) -> NamedPoints:
        """All the points, with one value each."""
        series = {identity: None for block in self.blocks for identity in block.series}
        environments = {name: None for block in self.blocks for name in block.environments}
        numbers = [dict(zip(names, count())) for names in (series, environments)]
        parts = [no_points()]
        for *names, points in map(NamedPoints.narrowed, self.blocks):
            new_series, new_environments = (
                np.array([*map(n.get, listed)]) for n, listed in zip(numbers, names, strict=True)
            )
            codes = new_series[points.stream >> SERIES_SHIFT] << SERIES_SHIFT
            parts.append(points._replace(stream=codes | new_environments[points.stream & ENVIRONMENT_MASK]))
        return NamedPoints(list(series), list(environments), grouped(concatenate(parts)))

    @property
    def points(self) -> int:
        return sum(block.points.value.size for block in self.blocks)

    @property
    def weight(self) -> int:
        return sum(block_weight(*block.points.value.shape) for block in self.blocks)

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return StepPoints(*(block.take((block.points.rl_step > rl_step) == after) for block in self.blocks))

    def encode(self) -> tuple[Any, Arrays]:
        encoded = [block.encode() for block in self.blocks]
        return [fields for fields, _ in encoded], [array for _, arrays in encoded for array in arrays]

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(*(NamedPoints.decode(names, arrays[6 * at : 6 * at + 6]) for at, names in enumerate(fields)))

    def stream_groups(self) -> Iterable[StreamGroup]:
        return [group for block in self.blocks for group in block.stream_groups()]

    def check(self, connection: sa.Connection, context: WriteContext, new: StreamSet, taken: StreamSet) -> None:
        for block in self.blocks:
            first, _, lasts = _locate(connection, context.ids, block, create=False)
            heads = positions_at(block.points, first)
            if not (fits := follows(heads, lasts)).all():
                member, at = np.argwhere(~fits)[0].tolist()
                identity, environment = block.name_of(block.points.stream[first[at]] + (member << SERIES_SHIFT))
                raise DoesNotFitError(
                    f"{identity.key!r} in environment {environment!r} goes back: (episode, env_step, rl_step) "
                    f"{tuple(heads[:, at].tolist())} comes after {tuple(lasts[:, member, at].tolist())}"
                )
            for identity, episodic in zip(block.series, _episodic(block, first), strict=True):
                if (stored := context.ids.series.get(identity)) and stored.episodic != episodic:
                    raise DoesNotFitError(f"{identity.key!r} is stored with{'' if stored.episodic else 'out'} episodes")

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        for block in self.blocks:
            _write_block(connection, context, block)

    @classmethod
    def finish(cls, connection: sa.Connection, context: WriteContext) -> None:
        context.memory(SegmentMerger).finish(connection)

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        connection = context.connection
        for row in context.series(Scale.ENVIRONMENT_STEP):
            if not (further := context.environments_with_later_points(row.id)):
                continue
            for moved in _take_later(context, row):
                write_records(connection, context.sibling, [moved])
            connection.execute(
                sa.delete(streams).where(among_ids(streams.c.environment_id, further), streams.c.series_id == row.id)
            )
            points = read_edges(connection, row.id, among_ids(segments.c.environment_id, further), last=True).points
            if len(points.value):
                ends = np.append(group_starts(points.stream)[1:], len(points.value)) - 1
                RunIds(context.run_id).move(connection, points.stream[ends], positions_at(points, ends))


def block_weight(count: int, width: int) -> int:
    """Of `count` positions with `width` values each. A further series adds only its eight bytes."""
    return count + count * (width - 1) * 8 // WEIGHT_BYTES


def _joined(entries: list[Entry], width: int) -> Points:
    """Where every call had the same environments and shape, a transposition groups the points quicker than a sort."""
    fields = list(zip(*entries, strict=True))[2:]
    entries.clear()
    sizes, codes = [len(piece) // 8 for piece in fields[0]], np.frombuffer(fields[0][0], np.int64)
    heads = codes[group_starts(codes)]
    each = len(codes) // len(heads)
    is_grid = len(heads) > 1 and (heads[1:] > heads[:-1]).all() and fields[0].count(fields[0][0]) == len(sizes)
    columns = []
    if is_grid := is_grid and heads.repeat(each).tobytes() == fields[0][0]:
        columns.append(heads.repeat(each * len(fields.pop(0))))
    while fields:  # one at a time, to free each one's bytes early
        pieces = fields.pop(0)
        columns.append(_transposed(pieces, len(heads), each) if is_grid else _end_to_end(pieces, sizes))
    return Points._make([*columns[:5], columns[5].view(np.float64).reshape(-1, width)])


def _end_to_end(pieces: Sequence[bytes], sizes: list[int]) -> Ints:
    column = np.frombuffer(b"".join(pieces), np.int64)
    if len(column) >= sum(sizes):
        return column
    if len(column) == len(sizes):
        return column.repeat(sizes)
    whole = (piece * size if len(piece) == 8 else piece for piece, size in zip(pieces, sizes, strict=True))
    return np.frombuffer(b"".join(whole), np.int64)


def _transposed(pieces: Sequence[bytes], count: int, each: int) -> Ints:
    """From a piece for each call, with `each` points of `count` environments, to each environment's together."""
    if (length := max(map(len, pieces))) == 8:
        return np.tile(np.frombuffer(b"".join(pieces), np.int64).repeat(each), count)
    # Rows that lie a power of two apart would keep evicting one another from the processor's cache.
    data = bytes(_CACHE_LINE).join([piece * (count * each) if len(piece) == 8 else piece for piece in pieces])
    item = np.dtype(np.int64 if length == 8 * count else f"V{length // count}")
    grid = np.ndarray((count, len(pieces)), item, data, strides=(item.itemsize, length + _CACHE_LINE))
    return grid.ravel().view(np.int64)


def _as_block(named: NamedPoints) -> NamedPoints:
    return named._replace(points=named.points._replace(value=named.points.value.reshape(-1, named.points.width)))


def _episodic(block: NamedPoints, first: Ints) -> list[bool]:
    episodic = np.zeros(len(block.series), dtype=bool)
    members = (block.points.stream[first] >> SERIES_SHIFT) + np.arange(block.points.width)[:, None]
    episodic[members] = block.points.episode[first] != NO_EPISODE
    return episodic.tolist()


def _locate(connection: sa.Connection, ids: RunIds, block: NamedPoints, *, create: bool) -> tuple[Ints, Ints, Ints]:
    """Where each of n codes' points begin, its streams' codes `[S, n]`, and their stored positions `[3, S, n]`."""
    first = group_starts(block.points.stream)
    named_codes = block.points.stream[first]
    series_ids = ids.series_ids(connection, block.series, _episodic(block, first) if create else None)
    environment_ids = ids.environment_ids(connection, block.environments, create=create)
    codes = series_ids[(named_codes >> SERIES_SHIFT) + np.arange(block.points.width)[:, None]] << SERIES_SHIFT
    codes |= environment_ids[named_codes & ENVIRONMENT_MASK]
    return first, codes, ids.positions(connection, codes.ravel()).reshape(3, *codes.shape)


def _write_block(connection: sa.Connection, context: WriteContext, block: NamedPoints) -> None:
    first, codes, lasts = _locate(connection, context.ids, block, create=True)
    if (lasts != lasts[:, :1]).any():  # another writer has left these series at different places
        _write_block(connection, context, _as_block(block.narrowed()).compacted())
        return
    sizes = group_sizes(first, len(block.points.value))
    points, before = block.points._replace(stream=np.repeat(codes[0], sizes)), lasts[:, 0]
    same = positions_at(points, first) == before
    series_groups = codes[:, group_starts(codes[0] >> SERIES_SHIFT)].T >> SERIES_SHIFT
    context.memory(EpisodeRowWriter).note_steps(context.ids, points, before, series_groups)
    context.memory(SegmentMerger).write(
        connection, series_groups, points, episode_starts(points, first, ~same[0]), same[0], same[2]
    )
    context.ids.move(connection, codes.ravel(), np.tile(positions_at(points, first + sizes - 1), len(codes)))


def _take_later(context: RewindContext, row: sa.Row[Any]) -> Iterator[StepPoints]:
    """Take a series' later points out of the run, a page at a time."""
    connection, identity = context.connection, SeriesIdentity.from_row(row.metric, row.scale, row.labels)
    since = context.rl_step - row.rl_span
    later = segments.c.rl_step + segments.c.rl_span > context.rl_step
    while True:
        page = read_segments(connection, row.id, segments.c.rl_step >= since, later, limit=_PAGE_SEGMENTS)
        if not len(page.starts_segment):
            return
        firsts = page.points.take(page.starts_segment)
        since = int(firsts.rl_step.max())
        delete_segments(connection, firsts)
        stays = page.points.rl_step <= context.rl_step
        write_segments(connection, page.points.take(stays), page.starts_episode[stays])
        moved = page.points.take(~stays)
        ids, indexes = np.unique(moved.stream & ENVIRONMENT_MASK, return_inverse=True)
        names = [context.environment_names[i] for i in ids.tolist()]
        yield StepPoints(NamedPoints([identity], names, moved._replace(stream=indexes)))
