"""EPISODE points. Each is a row, and a later one for the same episode replaces it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.store.databases.bulk import among, insert_rows, replacing
from metrana.store.records.columns import Points, joined_columns, last_of_each, split_values, stretch_starts
from metrana.store.records.kind import Arrays, DoesNotFitError, Entry, Records
from metrana.store.records.names import ENVIRONMENT_MASK, SERIES_SHIFT, NamedPoints, Names, StreamGroup, StreamSet
from metrana.store.segments.rows import note_huge_values
from metrana.store.tables import episode_points, streams

if TYPE_CHECKING:
    from metrana.store.records.applying import RunWriter
    from metrana.store.runs.rewinding import Move


class EpisodePoints(Records):
    """An entry holds the bytes of the six columns. `env_step` is 1 where the writer chose the episode by counting."""

    name = "episodes"
    uses = (episode_points.c.series_id,)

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
        return EpisodePoints(self.named.take((self.named.points.rl_step > rl_step) == after))

    def encode(self) -> tuple[Any, Arrays]:
        return self.named.encode()

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(NamedPoints.decode(fields, arrays))

    def stream_groups(self) -> Iterable[StreamGroup]:
        return self.named.stream_groups()

    def check(self, connection: sa.Connection, writer: "RunWriter", new: StreamSet, taken: StreamSet) -> None:
        points = self.named.points
        if not (taken or (new and points.env_step.any())):
            return
        first = stretch_starts(points.environment)
        codes = writer.ids.coded(connection, self.named).environment[first]
        lasts = writer.ids.positions(connection, codes)[0]
        for start, stop, code, last in zip(first, [*first[1:], None], codes.tolist(), lasts.tolist(), strict=True):
            identity, environment = self.named.name_of(points.environment[start])
            episodes, counted = points.episode[start:stop], points.env_step[start:stop].any()
            # Episodes that were counted without knowing of the stored ones must not replace them.
            if counted and environment in new.get(identity, ()) and episodes.min() <= last:
                raise DoesNotFitError("another writer has logged the same episodes")
            if environment in taken.get(identity, ()):
                stored = sa.exists().where(_in_stream(code), among(episode_points.c.episode, episodes.tolist()))
                if episodes.max() >= last or connection.scalar(sa.select(stored)):
                    raise DoesNotFitError("a newer writer has logged the same episode, or may be about to")

    def write(self, connection: sa.Connection, writer: "RunWriter") -> None:
        points = writer.ids.coded(connection, self.named, episodic=True)
        points = points.take(last_of_each(points.environment, points.episode))
        value, bits = split_values(points.value)
        series_ids = points.environment >> SERIES_SHIFT
        rows = {
            "series_id": series_ids,
            "environment_id": points.environment & ENVIRONMENT_MASK,
            "episode": points.episode,
            "rl_step": points.rl_step,
            "timestamp": points.timestamp,
            "value": value,
            "bits": bits,
        }
        insert_rows(connection, episode_points, rows, replacing("rl_step", "timestamp", "value", "bits"))
        note_huge_values(connection, series_ids, points.value)

        first = stretch_starts(points.environment)
        codes, rl_steps = points.environment[first], np.maximum.reduceat(points.rl_step, first)
        last_episodes, _, last_rl_steps = writer.ids.positions(connection, codes)
        highest = np.maximum(np.maximum.reduceat(points.episode, first), last_episodes)
        moved = np.stack([highest, np.zeros_like(highest), np.maximum(rl_steps, last_rl_steps)])
        # The point that held the highest RL step may just have been replaced.
        for at in np.flatnonzero((points.episode[first] <= last_episodes) & (rl_steps < last_rl_steps)):
            statement = sa.select(sa.func.max(episode_points.c.rl_step)).where(_in_stream(int(codes[at])))
            moved[2, at] = connection.execute(statement).scalar_one()
        writer.ids.move(connection, codes, moved)

    @classmethod
    def rewind(cls, move: "Move") -> None:
        connection, points = move.connection, episode_points.c
        for row in move.series(Scale.EPISODE):
            if not (further := move.environments_gone_further(row.id)):
                continue
            twin = move.twin_series(row)
            connection.execute(
                sa.update(episode_points)
                .where(points.series_id == row.id, points.rl_step > move.rl_step)
                .values(series_id=twin, environment_id=move.twin_environment(points.environment_id, further))
            )
            own = streams.c.environment_id.in_(move.environment_ids), streams.c.series_id == row.id
            connection.execute(sa.delete(streams).where(*own))
            key = points.environment_id, points.series_id
            maxima = sa.select(*key, sa.func.max(points.episode), sa.literal(0), sa.func.max(points.rl_step))
            maxima = maxima.where(points.series_id.in_([row.id, twin])).group_by(*key)
            connection.execute(sa.insert(streams).from_select(list(streams.c), maxima))


def _in_stream(code: int) -> sa.ColumnElement[bool]:
    return (episode_points.c.series_id == code >> SERIES_SHIFT) & (
        episode_points.c.environment_id == code & ENVIRONMENT_MASK
    )
