"""ENVIRONMENT_STEP points, which are stored in segments."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import sqlalchemy as sa

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import among
from metrana.store.records.columns import Ints, Points, joined_columns, stretch_starts
from metrana.store.records.kind import Arrays, DoesNotFitError, Entry, Records
from metrana.store.records.names import ENVIRONMENT_MASK, SERIES_SHIFT, NamedPoints, Names, StreamGroup, StreamSet
from metrana.store.records.run_ids import RunIds
from metrana.store.segments.merging import Merger
from metrana.store.segments.rows import delete_segments, episode_starts, read_edges, read_segments, write_segments
from metrana.store.tables import NO_EPISODE, segments, streams

if TYPE_CHECKING:
    from metrana.store.records.applying import RunWriter
    from metrana.store.runs.rewinding import Move

_PAGE_SEGMENTS = 4000


def positions_at(points: Points, indexes: Ints) -> Ints:
    """The episodes, env steps and RL steps of these points, as three rows."""
    return np.stack([column[indexes] for column in points[1:4]])


def follows(heads: Ints, lasts: Ints) -> Any:
    """For each pair of positions, whether the first may come after the second."""
    return ((heads[0] > lasts[0]) | ((heads[0] == lasts[0]) & (heads[1] > lasts[1]))) & (heads[2] >= lasts[2])


class StepPoints(Records):
    """Each stream's points must be in order. An entry holds the bytes of the six columns."""

    name = "steps"
    uses = (segments.c.series_id,)

    def __init__(self, named: NamedPoints) -> None:
        self.named = named.compacted()

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        series = [track[0] for track in names.tracks]
        return cls(NamedPoints(series, names.environments, Points(*joined_columns(entries))))

    @property
    def points(self) -> int:
        return len(self.named.points.value)

    def side(self, rl_step: int, *, after: bool) -> Records:
        return StepPoints(self.named.take((self.named.points.rl_step > rl_step) == after))

    def encode(self) -> tuple[Any, Arrays]:
        return self.named.encode()

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(NamedPoints.decode(fields, arrays))

    def stream_groups(self) -> Iterable[StreamGroup]:
        return self.named.stream_groups()

    def check(self, connection: sa.Connection, writer: "RunWriter", new: StreamSet, taken: StreamSet) -> None:
        first = stretch_starts(self.named.points.environment)
        points = writer.ids.coded(connection, self.named)
        heads, lasts = positions_at(points, first), writer.ids.positions(connection, points.environment[first])
        if not (fits := follows(heads, lasts)).all():
            at = fits.argmin()
            identity, environment = self.named.name_of(self.named.points.environment[first[at]])
            raise DoesNotFitError(
                f"{identity.key!r} in environment {environment!r} goes back: (episode, env_step, rl_step) "
                f"{tuple(heads[:, at].tolist())} comes after {tuple(lasts[:, at].tolist())}"
            )
        for identity, episodic in zip(self.named.series, self._episodic(), strict=True):
            if (stored := writer.ids.series.get(identity)) and stored.episodic != episodic:
                raise DoesNotFitError(f"{identity.key!r} is stored {'with' if stored.episodic else 'without'} episodes")

    def write(self, connection: sa.Connection, writer: "RunWriter") -> None:
        points = writer.ids.coded(connection, self.named, episodic=self._episodic())
        first = stretch_starts(points.environment)
        codes = points.environment[first]
        same = positions_at(points, first) == writer.ids.positions(connection, codes)
        starts = episode_starts(points, first, ~same[0])
        writer.memory(Merger).write(connection, points, starts, same[0] & same[2])
        writer.ids.move(connection, codes, positions_at(points, np.append(first[1:], len(starts)) - 1))

    def _episodic(self) -> list[bool]:
        points = self.named.points
        first = stretch_starts(points.environment)
        episodic = np.zeros(len(self.named.series), dtype=bool)
        episodic[points.environment[first] >> SERIES_SHIFT] = points.episode[first] != NO_EPISODE
        return episodic.tolist()

    @classmethod
    def finish(cls, connection: sa.Connection, writer: "RunWriter") -> None:
        writer.memory(Merger).merge(connection, finishing=True)

    @classmethod
    def rewind(cls, move: "Move") -> None:
        connection = move.connection
        for row in move.series(Scale.ENVIRONMENT_STEP):
            if not (further := move.environments_gone_further(row.id)):
                continue
            for moved in _take_later(move, row):
                move.sibling.write(connection, [moved])
            connection.execute(
                sa.delete(streams).where(among(streams.c.environment_id, further), streams.c.series_id == row.id)
            )
            points = read_edges(connection, row.id, among(segments.c.environment_id, further), last=True).points
            if len(points.value):
                ends = np.append(stretch_starts(points.environment)[1:], len(points.value)) - 1
                RunIds(move.run_id).move(connection, points.environment[ends], positions_at(points, ends))


def _take_later(move: "Move", row: sa.Row[Any]) -> Iterator[StepPoints]:
    """Take a series' later points out of the run, a page at a time."""
    connection, identity = move.connection, SeriesIdentity.from_row(row.metric, row.scale, row.labels)
    since = move.rl_step - row.rl_span
    later = segments.c.rl_step + segments.c.rl_span > move.rl_step
    while True:
        page = read_segments(connection, row.id, segments.c.rl_step >= since, later, limit=_PAGE_SEGMENTS)
        if not len(page.starts_segment):
            return
        firsts = page.points.take(page.starts_segment)
        since = int(firsts.rl_step.max())
        delete_segments(connection, firsts)
        stays = page.points.rl_step <= move.rl_step
        write_segments(connection, page.points.take(stays), page.starts_episode[stays])
        moved = page.points.take(~stays)
        ids, indexes = np.unique(moved.environment & ENVIRONMENT_MASK, return_inverse=True)
        names = [move.environment_names[i] for i in ids.tolist()]
        yield StepPoints(NamedPoints([identity], names, moved._replace(environment=indexes)))
