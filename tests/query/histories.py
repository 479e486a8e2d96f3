"""Random training histories, written through the public calls and noted for the naive model."""

import copy
import math
import random
import time
from dataclasses import dataclass
from datetime import datetime, timezone

import metrana
from tests.query.naive.data import EPISODE, RUN, STEP, AttributeCall, NaiveRun, Point, Series, highest

# Code-point order differs from a dictionary's, from a natural sort's and from UTF-16's.
ENVIRONMENTS = ["env-10", "env-2", "Env_3", "é'%", "\U0001f600", "\uff5e"]
WORDS = ["maze", "Maze", "ma_e", "ma%", "it's", 'a"b\\', "{é}:x", ""]
MOMENTS = [datetime(year, 5, 6, 7, 8, 9, 123456, tzinfo=timezone.utc) for year in (1960, 2024, 2025)]
NUMBERS = [-1, 0, 0.5, 1, 1.0, 2, 2.5, 7, math.inf, math.nan]
SETS = [{"maze"}, {"maze", "ma%"}, {"it's", 'a"b\\', "Maze"}]
ATTRIBUTES = {
    "cfg/map": WORDS,
    "cfg/hard": [True, False],
    "cfg/seed": [-3, 0, 1, 2, 2**53, 2**53 + 1],
    "cfg/lr": NUMBERS,
    "when": MOMENTS,
    "tags": SETS,
    "any": [True, False, *NUMBERS, *WORDS[:3], "1", *MOMENTS, *SETS],
}
AGENTS = [{"agent": "a1", "policy": "p%"}, {"agent": "a2", "policy": "p_"}, {"agent": "A1"}]
_EXTREMES = [1e308, 1e308, -1e308, 1.5e200, 5e-324, -5e-324, 1e-200, 1e-160, -0.0, 0.1, 3.0, 1e139]


def random_value(rng, metric):
    if rng.random() < 0.05:
        return rng.choice([math.nan, math.nan, math.inf, -math.inf])
    if metric == "offset":
        return 1e9 + rng.uniform(-1, 1)
    if metric == "wild":
        return rng.choice(_EXTREMES) if rng.random() < 0.4 else rng.gauss(0, 1)
    return rng.randint(-12, 12) / 4


@dataclass
class _Clock:
    episode: int
    env_step: int = 0


class History:
    """Writes one run. Each of the public methods adds a stretch of RL steps of one shape."""

    def __init__(self, store, name, seed, environments, *, experiment=None):
        self._rng = rng = random.Random(seed)
        self._place = {"run_name": name, "store": store}
        self._experiment = experiment
        self._environments = rng.sample(ENVIRONMENTS, environments)
        self._clocks = {name: _Clock(rng.choice([0, 0, 0, 3])) for name in self._environments}
        self._counters = rng.choice([[{}], [{"env_prefix": "a"}, {"env_prefix": "b"}]])
        self._rl_step = rng.choice([-1, 0, 2])
        self._checkpoints = {}
        self._points = {}  # by position, each with the RL step that a rewind goes by
        self._attribute_calls = []  # likewise
        self._config = {path: rng.choice(values) for path, values in ATTRIBUTES.items() if rng.random() < 0.8}
        self._tags = rng.choice(SETS)
        self._run = metrana.init(**self._place, experiment_name=experiment, config=self._config, tags=[*self._tags])
        self._now = int(time.time() * 1000) + 1000
        self._set_attributes("idle", {"cfg/map": "maze"}, None)
        self.siblings = []

    def close(self):
        """The model of the run, but for the moment when it began."""
        self._run.close()
        attributes = {f"config/{path}": value for path, value in self._config.items()}
        attributes |= {"sys/name": self._place["run_name"], "sys/tags": self._tags, "sys/status": "finished"}
        points, calls = [point for point, _ in self._points.values()], [call for call, _ in self._attribute_calls]
        return NaiveRun(self._place["run_name"], points, calls, experiment=self._experiment, attributes=attributes)

    def ragged(self, rl_steps):
        """Every environment at its own pace, with gaps in every counter."""
        rng = self._rng
        for _ in self._rl_steps(rl_steps, lambda: rng.choice([1, 1, 1, 2, 5])):
            for name in rng.sample(self._environments, rng.randint(1, len(self._environments))):
                for _ in range(rng.choice([1, 1, 2, 3])):
                    self._ragged_stretch(name)
        return self

    def long_episodes(self, rl_steps, *, jump=1, size=None):
        """The same few steps in every RL step, as in off-policy training."""
        rng = self._rng
        size, names = size or rng.choice([1, 2] if jump == 1 else [2, 5]), self._environments[:2]
        for _ in self._rl_steps(rl_steps, lambda: jump, flushes=0.03):
            for series in _REGULAR:
                self._log_steps(series, {name: self._positions(name, size) for name in names})
            for name in names:
                self._clocks[name].env_step += size
                self._maybe_set_attributes(name, 0.03)
                if rng.random() < 0.04:
                    self._end_episode(name)
        return self

    def short_episodes(self, rl_steps, episodes, *, jump=1):
        """Many episodes of one length in every RL step, as with bandits."""
        rng = self._rng
        size, names = rng.choice([1, 2] if jump == 1 else [2, 3]), self._environments[-2:]
        for _ in self._rl_steps(rl_steps, lambda: 1):
            played = {name: [self._clocks[name].episode + jump * n for n in range(1, episodes + 1)] for name in names}
            for series in _REGULAR:
                self._log_steps(series, {name: [(e, t) for e in played[name] for t in range(size)] for name in names})
            for name in names:
                for episode in played[name]:
                    self._clocks[name] = _Clock(episode)
                    self._maybe_set_attributes(name, 0.1)
                    self._end_episode(name)
        return self

    def one_long_rollout(self):
        """More points in one episode and RL step than one segment holds."""
        name = self._rng.choice(self._environments)
        for _ in self._rl_steps(1, lambda: 1):
            for series in _REGULAR[:2]:
                self._log_steps(series, {name: self._positions(name, 300)})
            self._clocks[name].env_step += 300
        return self

    def without_episodes(self, rl_steps):
        for _ in self._rl_steps(rl_steps, lambda: 1):
            for name in self._environments:
                self._log_non_episodic(name, 2)
                self._maybe_set_attributes(name, 0.1)
        return self

    def rewind(self):
        """Resume from one of the last few RL steps."""
        self._run.close()
        kept = self._rl_step = self._rng.choice(sorted(self._checkpoints)[-12:-1])
        self._run = metrana.init(**self._place, resume_strategy="allow", rewind_to_rl_step=kept)
        name = f"{self._place['run_name']}.rewound-{len(self.siblings) + 1}"
        self.siblings.append(NaiveRun(name, [point for point, step in self._points.values() if step > kept]))
        self._points = {key: entry for key, entry in self._points.items() if entry[1] <= kept}
        self._attribute_calls = [entry for entry in self._attribute_calls if entry[1] <= kept]
        self._checkpoints = {step: clocks for step, clocks in self._checkpoints.items() if step <= kept}
        self._clocks = copy.deepcopy(self._checkpoints[kept])
        return self

    def _rl_steps(self, count, jump, flushes=0.2):
        for _ in range(count):
            self._rl_step += jump()
            yield
            self._log_run_level()
            self._checkpoints[self._rl_step] = copy.deepcopy(self._clocks)
            self._maybe_flush(flushes)

    def _ragged_stretch(self, name):
        rng = self._rng
        size = rng.choice([1, 2, 3, 7])
        positions = self._positions(name, size)
        self._log_steps(_series("reward", STEP, evaluation=name == self._environments[-1]), {name: positions})
        for series in [*_REGULAR[1:], _series("reward", STEP, evaluation=True), *_TEAM]:
            taken = [position for position in positions if rng.random() < 0.8]
            if taken and rng.random() < 0.5 and (series.metric != "reward" or name == self._environments[0]):
                self._log_steps(series, {name: taken})
        if rng.random() < 0.3:
            self._log_non_episodic(name, size)
        self._clocks[name].env_step += size + rng.choice([0, 0, 0, 4])
        self._maybe_set_attributes(name, 0.4)
        if rng.random() < 0.1:
            # A late or a repeated result, perhaps said to be of an earlier RL step.
            episode = rng.randint(0, self._clocks[name].episode)
            self._log_episode(_series("ret", EPISODE), name, episode, rng.randint(0, self._rl_step))
        if rng.random() < 0.45:
            self._end_episode(name)
            self._clocks[name].episode += rng.choice([0, 0, 0, 2])
            self._maybe_set_attributes(name, 0.2)
        self._maybe_flush(0.03)

    def _positions(self, name, size):
        clock = self._clocks[name]
        return [(clock.episode, clock.env_step + n) for n in range(size)]

    def _end_episode(self, name):
        episode = self._clocks[name].episode
        if self._rng.random() < 0.85:  # else it is abandoned
            for series, chance in _RESULTS:
                if self._rng.random() < chance:
                    self._log_episode(series, name, episode, self._rl_step)
        self._clocks[name] = _Clock(episode + 1)

    def _log_steps(self, series, positions):
        """One call, for as many environments as `positions` has."""
        timestamp = self._tick()
        rows = [
            [self._note(name, series, episode, step, self._rl_step, timestamp) for episode, step in pairs]
            for name, pairs in positions.items()
        ]

        def column(field):
            table = [[getattr(point, field) for point in row] for row in rows]
            return table if len(rows) > 1 else table[0]

        self._run.log_rl_environment_step(
            series.metric,
            column("value"),
            self._rl_step,
            episode=None if rows[0][0].episode is None else column("episode"),
            env_step=column("env_step"),
            env_id=list(positions) if len(rows) > 1 else next(iter(positions)),
            timestamp=timestamp,
            **_label_arguments(series),
        )

    def _log_non_episodic(self, name, size):
        series = _series("load", STEP)
        last = highest(key[3] for key in self._points if key[:2] == (name, series))
        start = 0 if last is None else last + 1
        self._log_steps(series, {name: [(None, start + n) for n in range(size)]})

    def _log_episode(self, series, name, episode, rl_step):
        point = self._note(name, series, episode, None, rl_step, self._tick())
        where = {"episode": episode, "env_id": name, "timestamp": point.timestamp}
        self._run.log_rl_episode(series.metric, point.value, rl_step, **where, **_label_arguments(series))

    def _log_run_level(self):
        rng, timestamp, points = self._rng, self._tick(), []
        if rng.random() < 0.85:
            for labels in self._counters:
                series = _series("total_env_steps", RUN, **labels)
                points.append(self._note(None, series, None, None, self._rl_step, timestamp, 8.0 * self._rl_step + 8))
        for series in rng.sample(_RUN_LEVEL, 3):
            step = self._rl_step if rng.random() < 0.85 else rng.randint(0, self._rl_step + 3)
            points.append(self._note(None, series, None, None, step, timestamp))
        for point in points:
            labels = _label_arguments(point.series)
            self._run.log(point.series.metric, point.value, step=point.rl_step, timestamp=timestamp, **labels)

    def _note(self, name, series, episode, env_step, rl_step, timestamp, value=None):
        value = random_value(self._rng, series.metric) if value is None else value
        point = Point(name, series, episode, env_step, rl_step, timestamp, value)
        if series.scale == RUN:
            self._points[name, series, None, rl_step] = (point, self._rl_step)
        else:
            self._points[name, series, episode, env_step] = (point, rl_step)
        return point

    def _maybe_set_attributes(self, name, chance):
        rng = self._rng
        if rng.random() < chance:
            paths = rng.sample(sorted(ATTRIBUTES), rng.randint(2, 6))
            values = {path: None if rng.random() < 0.1 else rng.choice(ATTRIBUTES[path]) for path in paths}
            episode = self._clocks[name].episode
            self._set_attributes(name, values, rng.choice([None, episode, rng.randint(0, episode + 2)]))

    def _set_attributes(self, name, values, episode):
        self._run.log_env_attributes(name, values, episode=episode)
        if episode is None:
            logged = {(key[2], key[1].scale) for key in self._points if key[0] == name}
            latest = highest(episode for episode, _ in logged)
            episode = 0 if latest is None else latest + ((latest, EPISODE) in logged)
        for path, value in values.items():
            self._attribute_calls.append((AttributeCall(name, path, episode, value), self._rl_step))

    def _maybe_flush(self, chance):
        if self._rng.random() < chance:
            self._run.flush()

    def _tick(self):
        self._now += self._rng.choice([0, 1, 7, 40, 300])
        return self._now


def _series(metric, scale, evaluation=False, **labels):
    return Series(metric, scale, tuple(sorted({**labels, **({"evaluation": "true"} if evaluation else {})}.items())))


def _label_arguments(series):
    labels = dict(series.labels)
    return {"evaluation": bool(labels.pop("evaluation", None)), "labels": labels or None}


_REGULAR = [_series(metric, STEP) for metric in ("reward", "offset", "wild")]
_TEAM = [_series("team", STEP, **labels) for labels in AGENTS]
_RESULTS = [
    (_series("ret", EPISODE), 0.9),
    (_series("ret", EPISODE, evaluation=True), 0.15),
    (_series("reward", EPISODE), 0.3),
    (_series("wild", EPISODE), 0.3),
    *((_series("team", EPISODE, **labels), 0.3) for labels in AGENTS[:2]),
]
_RUN_LEVEL = [
    *(_series(metric, RUN) for metric in ("loss", "offset", "wild")),
    _series("loss", RUN, evaluation=True),
    *(_series("team", RUN, **labels) for labels in AGENTS[:2]),
]
