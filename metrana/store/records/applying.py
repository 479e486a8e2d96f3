"""Applying a batch to one run."""

from collections.abc import Iterator

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import insert_rows, replacing, replacing_older
from metrana.store.records import attribute_versions as attributes
from metrana.store.records.batch import Batch, StreamName
from metrana.store.records.columns import Ints, Points, last_of_each, split_values, stretch_starts
from metrana.store.records.stream_ids import ENVIRONMENT_MASK, SERIES_SHIFT, Catalog, Position
from metrana.store.segments.merging import Merger
from metrana.store.segments.rows import episode_starts, note_huge_values
from metrana.store.tables import NO_EPISODE, episode_points, run_points


class DoesNotFitError(MetranaValidationError):
    """A batch's points contradict what the run holds. None of the batch was written."""


def positions_at(points: Points, indexes: Ints) -> Iterator[Position]:
    return zip(*(column[indexes].tolist() for column in points[1:4]), strict=True)


def follows(position: Position, last: Position | None) -> bool:
    return last is None or (position[:2] > last[:2] and position[2] >= last[2])


class RunWriter:
    """Writes batches in its caller's transactions, in which the run must be locked. It remembers, as `Catalog` does."""

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.catalog = Catalog(run_id)
        self._merger = Merger()

    def write(self, connection: sa.Connection, batch: Batch) -> None:
        """Each stream's steps must be in order among themselves."""
        catalog = self.catalog
        catalog.find_streams(connection, batch.streams.values())
        first = stretch_starts(batch.steps.environment)
        names = [batch.streams[key] for key in batch.steps.environment[first].tolist()]
        heads = list(positions_at(batch.steps, first))
        lasts = [catalog.position(name) for name in names]
        episodic = self._check(names, heads, lasts)

        episodic.update({identity: True for identity, _ in batch.streams.values() if identity.scale is Scale.EPISODE})
        episodic.update(dict.fromkeys(batch.run_series.values(), False))
        catalog.add_series(connection, episodic)
        catalog.add_streams(connection, batch.streams.values())
        catalog.add_environments(connection, [attribute.environment for attribute in batch.environment_attributes])

        attributes.write_descriptions(connection, self.run_id, batch.descriptions)
        attributes.write_run_attributes(connection, self.run_id, batch.run_attributes)
        attributes.write_tags(connection, self.run_id, batch.tags)
        attributes.write_environment_attributes(connection, batch.environment_attributes, catalog.environments)
        self._write_run_points(connection, batch)
        moved = self._write_episodes(connection, batch)
        if names:
            steps = self.coded(batch, batch.steps, first)
            pairs = list(zip(heads, lasts, strict=True))
            starts = episode_starts(steps, first, [last is None or head[0] != last[0] for head, last in pairs])
            same_cell = np.array([last is not None and head[::2] == last[::2] for head, last in pairs])
            self._merger.write(connection, steps, starts, same_cell)
            ends = np.append(first[1:], len(starts)) - 1
            moved.update(zip(steps.environment[first].tolist(), positions_at(steps, ends), strict=True))
        catalog.move(connection, moved)

    def merge(self, connection: sa.Connection) -> None:
        """Merge and roll up the latest segments now, since no more will follow."""
        self._merger.merge(connection, finishing=True)

    def coded(self, batch: Batch, points: Points, first: Ints) -> Points:
        """The points with stream codes in place of the batch's keys. `first` is where each stream begins."""
        codes = [self.catalog.codes[batch.streams[key]] for key in points.environment[first].tolist()]
        sizes = np.diff(first, append=len(points.value))
        return points._replace(environment=np.repeat(np.array(codes, dtype=np.int64), sizes))

    def _check(
        self, names: list[StreamName], heads: list[Position], lasts: list[Position | None]
    ) -> dict[SeriesIdentity, bool]:
        """Refuse steps that do not follow the stored ones. Returns whether each series is episodic."""
        episodic: dict[SeriesIdentity, bool] = {}
        for (identity, environment), head, last in zip(names, heads, lasts, strict=True):
            if not follows(head, last):
                raise DoesNotFitError(
                    f"{identity.key!r} in environment {environment!r} goes back: "
                    f"(episode, env_step, rl_step) {head} comes after {last}"
                )
            episodic[identity] = head[0] != NO_EPISODE
        for identity, has_episodes in episodic.items():
            if (stored := self.catalog.series.get(identity)) and stored.episodic != has_episodes:
                raise DoesNotFitError(f"{identity.key!r} is stored {'with' if stored.episodic else 'without'} episodes")
        return episodic

    def _write_run_points(self, connection: sa.Connection, batch: Batch) -> None:
        if not batch.run_series:
            return
        points = batch.run_points.take(last_of_each(batch.run_points.series, batch.run_points.step))
        ids = {key: self.catalog.series[identity].id for key, identity in batch.run_series.items()}
        series_ids = np.array([ids[key] for key in points.series.tolist()])
        value, bits = split_values(points.value)
        rows = {"series_id": series_ids, **points._asdict(), "value": value, "bits": bits}
        del rows["series"]
        insert_rows(connection, run_points, rows, replacing_older(run_points))
        note_huge_values(connection, series_ids, points.value)

    def _write_episodes(self, connection: sa.Connection, batch: Batch) -> dict[int, Position]:
        if not len(batch.episodes.value):
            return {}
        points = self.coded(batch, batch.episodes, stretch_starts(batch.episodes.environment))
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
        lowest, highest = points.episode[first], np.maximum.reduceat(points.episode, first)
        rl_steps = np.maximum.reduceat(points.rl_step, first)
        moved = {}
        for code, low, high, rl_step in zip(
            *(column.tolist() for column in (points.environment[first], lowest, highest, rl_steps)), strict=True
        ):
            last_episode, _, last_rl_step = self.catalog.positions.get(code, (-1, 0, -1))
            if low <= last_episode and rl_step < last_rl_step:
                # The point that held the highest RL step may just have been replaced.
                rl_step = last_rl_step = self._highest_rl_step(connection, code)
            moved[code] = (max(high, last_episode), 0, max(rl_step, last_rl_step))
        return moved

    def _highest_rl_step(self, connection: sa.Connection, code: int) -> int:
        statement = sa.select(sa.func.max(episode_points.c.rl_step)).where(
            episode_points.c.series_id == code >> SERIES_SHIFT,
            episode_points.c.environment_id == code & ENVIRONMENT_MASK,
        )
        return int(connection.execute(statement).scalar_one())
