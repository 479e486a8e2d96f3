"""Reading a store's tables directly, and checking what every write must keep true of them."""

import contextlib
import json
import time
from collections import defaultdict

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import decode_attribute
from metrana.model.series import SeriesIdentity
from metrana.store import tables
from metrana.store.access import open_for_reading
from metrana.store.location import StoreLocation
from metrana.store.points import join_values
from metrana.store.segments.packing import packed_columns, unpack
from metrana.write.calls.run_point_calls import log_run_points
from tests.support.served import database_behind
from tests.write.stored_episodes import attribute_versions, check_episodes, result_points


@contextlib.contextmanager
def reading(store):
    engine = open_for_reading(StoreLocation.of(database_behind(store)))
    try:
        with engine.connect() as connection:
            yield connection
    finally:
        engine.dispose()


def run_names(store):
    with reading(store) as connection:
        return sorted(connection.scalars(sa.select(tables.runs.c.name)))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Stored:
    """One snapshot of a run. Making it asserts the invariants on which queries rely.

    `steps[key, env]` is a list of (episode, env_step, rl_step, value), `episodes[key, env]` maps an episode to
    (rl_step, value), and `points[key]` maps a step to its value.
    """

    def __init__(self, store, name="run"):
        with reading(store) as self._connection:
            (self.run,) = self._rows(tables.runs.c.name, [name])
            self.series = {row.id: row for row in self._rows(tables.series.c.run_id, [self.run.id])}
            self.environments = {row.id: row for row in self._rows(tables.environments.c.run_id, [self.run.id])}
            self.timestamps = defaultdict(list)
            self._maxima, self._huge = {}, set()
            self._read_steps()
            self._check_rollups()
            self._read_plain_points()
            self._read_attributes()
            self._check_catalog()
            self._check_episodes()

    def values(self, key="r", environment="default"):
        return [point[3] for point in self.steps.get((key, environment), [])]

    def environment_attributes(self, environment, episode):
        holding = {
            path: values.get(max((since for since in values if since <= episode), default=None))
            for (environment_id, path, _), values in self.versions.items()
            if self.environments[environment_id].name == environment
        }
        return {path: value for path, value in holding.items() if value is not None}

    def _rows(self, column, values):
        statement = sa.select(column.table).where(column.in_(list(values))).order_by(*column.table.primary_key)
        return self._connection.execute(statement).all()

    def _key(self, series_id):
        row = self.series[series_id]
        return SeriesIdentity.from_row(row.metric, row.scale, row.labels).key

    def _stream(self, row):
        return self._key(row.series_id), self.environments[row.environment_id].name

    def _note_values(self, series_id, values):
        if (np.abs(values[np.isfinite(values)]) > tables.HUGE).any():
            self._huge.add(series_id)

    def _read_steps(self):
        segments, dialect = tables.segments, self._connection.dialect.name
        extra = [segments.c[name] for name in ("series_id", "starts_episode", "rl_span", "non_finite", "total")]
        statement = sa.select(*packed_columns(segments, dialect), *extra).where(segments.c.series_id.in_(self.series))
        self.segments = self._connection.execute(statement.order_by(*segments.primary_key)).all()
        zones = {(row.series_id, row.rl_step): row for row in self._rows(tables.zones.c.series_id, self.series)}
        assert set(zones) == {(row.series_id, row.rl_step) for row in self.segments}
        everything, sizes = unpack(self.segments, dialect)
        self.steps = {}
        for row, end in zip(self.segments, np.cumsum(sizes), strict=True):
            points = everything.take(slice(end - row.size, end))
            earlier = self.steps.setdefault(self._stream(row), [])
            if earlier:
                assert earlier[-1][:2] < (row.episode, row.env_step) and earlier[-1][2] <= row.rl_step
            assert self.series[row.series_id].episodic == (row.episode != tables.NO_EPISODE)
            assert row.starts_episode == (not earlier or earlier[-1][0] != row.episode)
            zone = zones[row.series_id, row.rl_step]
            assert zone.first_episode <= row.episode and row.episode + row.episode_span <= zone.last_episode
            assert row.rl_span <= min(zone.rl_span, self.series[row.series_id].rl_span)
            assert row.episode_span <= zone.episode_span and bool(row.non_finite) <= zone.has_non_finite
            finite = points.value[np.isfinite(points.value)]
            assert row.non_finite == row.size - len(finite) and np.isclose(row.total, finite.sum())
            columns = points.episode, points.env_step, points.rl_step, points.value
            earlier.extend(zip(*(column.tolist() for column in columns), strict=True))
            self.timestamps[self._stream(row)] += points.timestamp.tolist()
            self._maxima[row.environment_id, row.series_id] = earlier[-1][:3]
            self._note_values(row.series_id, points.value)

    def _check_rollups(self):
        def block_of(row):
            return row.series_id, row.rl_step - row.rl_step % tables.BLOCK_RL_STEPS

        flags = {(block_of(row), row.rolled_up) for row in self._rows(tables.zones.c.series_id, self.series)}
        rolled_up = dict(flags)
        assert len(rolled_up) == len(flags)
        covered = defaultdict(list)
        for row in self.segments:
            if rolled_up[block_of(row)] and not row.rl_span and not row.episode_span:
                covered[(*block_of(row), row.environment_id, row.episode)].append(row)
        self.rollups = self._rows(tables.rollups.c.series_id, self.series)
        assert {tuple(row[:4]) for row in self.rollups} == set(covered)
        for row in self.rollups:
            points, _ = unpack(covered[tuple(row[:4])], self._connection.dialect.name)
            finite = points.value[np.isfinite(points.value)].tolist()
            assert (row.rl_step, row.last_rl_step) == (points.rl_step.min(), points.rl_step.max())
            assert (row.size, row.non_finite) == (len(points.value), len(points.value) - len(finite))
            assert (row.low, row.high) == (min(finite, default=None), max(finite, default=None))
            assert np.isclose(row.total, sum(finite))

    def _read_plain_points(self):
        self.episodes, self.points = {}, {}
        for row in result_points(self._rows, self.series):
            value = join_values([row.value], [row.bits])
            self.episodes.setdefault(self._stream(row), {})[row.episode] = (row.rl_step, value.item())
            self.timestamps[self._stream(row)].append(row.timestamp)
            last_rl_step = self._maxima.get((row.environment_id, row.series_id), (0, 0, 0))[2]
            self._maxima[row.environment_id, row.series_id] = (row.episode, 0, max(row.rl_step, last_rl_step))
            self._note_values(row.series_id, value)
        for row in self._rows(tables.run_points.c.series_id, self.series):
            value = join_values([row.value], [row.bits])
            self.points.setdefault(self._key(row.series_id), {})[row.step] = value.item()
            self.timestamps[self._key(row.series_id)].append(row.timestamp)
            self._note_values(row.series_id, value)

    def _read_attributes(self):
        self.versions = attribute_versions(self._rows, self.run, self.environments)
        rows = self._rows(tables.run_attributes.c.run_id, [self.run.id])
        self.attributes = {r.path: decode_attribute(r.kind, r.int_value, r.text_value) for r in rows if r.kind}
        self.owner = self.attributes.pop("sys/owner", None)
        recorded = ("sys/git/", "sys/versions/", "sys/command", "sys/host", "sys/user", "sys/job_id")
        self.attributes = {path: value for path, value in self.attributes.items() if not path.startswith(recorded)}

    def _check_episodes(self):
        ids = {row.name: key for key, row in self.environments.items()}
        evaluated = {self._key(key) for key, row in self.series.items() if "evaluation" in json.loads(row.labels)}
        steps = [(ids[name], key in evaluated, points) for (key, name), points in self.steps.items()]
        results = [
            (ids[name], key in evaluated, [(episode, rl_step) for episode, (rl_step, _) in points.items()])
            for (key, name), points in self.episodes.items()
        ]
        check_episodes(self._rows, self.run, self.environments, steps, results)

    def _check_catalog(self):
        streams = self._rows(tables.streams.c.environment_id, self.environments)
        assert {tuple(row[:2]): tuple(row[2:]) for row in streams} == self._maxima
        for environment in self.environments.values():
            own = [row for row in streams if row.environment_id == environment.id]
            episodes = [row.last_episode for row in own if row.last_episode != tables.NO_EPISODE]
            assert environment.latest_episode == max(episodes, default=None)
            assert environment.latest_rl_step == max((row.last_rl_step for row in own), default=None)
            assert own or any(key[0] == environment.id for key in self.versions)
        for row in self.series.values():
            assert row.has_huge or row.id not in self._huge
            if row.scale == "ML_STEP":
                assert self._key(row.id) in self.points and not row.episodic
            else:
                assert any(stream.series_id == row.id for stream in streams)


class Counter:
    """A backlog. Set `totals[step]`, and it becomes a run-level point."""

    def __init__(self, name):
        self.name, self.totals = name, {}

    def drain(self, calls, ending):
        for step in sorted(self.totals):
            log_run_points(calls, self.name, self.totals.pop(step), step, None, None, None, True)
