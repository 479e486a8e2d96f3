"""An environment that writes down what happens inside it, and the points that a store should then hold."""

import warnings
from collections import defaultdict
from types import SimpleNamespace

import gymnasium
import numpy as np

from metrana.metrics import SimpleEnvMetric
from metrana.model.errors import NoMatchingSeriesWarning
from metrana.query import QueryClient, SeriesQuery


class Walk(gymnasium.Env):
    """Episodes of random length, which terminate or are truncated, with rewards that float32 cannot hold."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, seed=0, continuous=False):
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,)) if continuous else gymnasium.spaces.Discrete(2)
        self.random = np.random.default_rng(seed)
        self.journal = []
        self.body = SimpleNamespace(position=0.0)
        self.forces = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.body.position, self.left = 0.0, int(self.random.integers(1, 8))
        self.level = int(self.random.integers(2))
        self.journal.append({"level": self.level, "steps": [], "truncated": None})
        return self._observation(), {"level": self.level, "energy": -1.0}

    def step(self, action):
        self.left -= 1
        self.body.position += 0.1 + float(np.sum(action)) ** 2
        self.forces[:] = self.random.normal(size=2)  # in place, as simulators do
        reward, energy = float(self.random.normal()), float(self.random.random())
        info = {"energy": energy, "costs": {"fuel": 2 * energy}, "note": "text"}
        terminated = self.left == 0 and energy < 0.6
        truncated = self.left == 0 and energy > 0.4
        values = {"reward": reward, "info/energy": energy, "info/costs/fuel": 2 * energy}
        values |= {"position": self.body.position, "forces/0": self.forces[0], "forces/1": self.forces[1]}
        if self.left == 0:
            info["success"] = values["info/success"] = terminated
            self.journal[-1]["truncated"] = not terminated
        self.journal[-1]["steps"].append(values)
        return self._observation(), reward, terminated, truncated, info

    def _observation(self):
        return np.array([self.body.position, self.left], dtype=np.float32)


def every_option():
    return {
        "info_keys": {"energy": "sum", "costs/fuel": "max", "success": "last"},
        "metrics": {"position": SimpleEnvMetric("body.position", "mean", "mean"), "forces": lambda env: env.forces},
        "env_attributes": lambda env, info: {"level": info["level"], "hard": {"mode": env.level == 1}},
        "strict": True,
    }


REDUCTIONS = {
    "info/energy": sum,
    "info/costs/fuel": max,
    "info/success": lambda values: values[-1],
    "position": np.mean,
    "forces/0": lambda values: values[-1],
    "forces/1": lambda values: values[-1],
}


def played(journal):
    return [episode for episode in journal if episode["steps"]]


def expected_points(journals, names=("reward", *REDUCTIONS), *, prefix="env", step_every=1):
    """`{(environment, series, episode, env_step or None): value}`."""
    points = {}
    for slot, journal in enumerate(journals):
        env_id = f"{prefix}-{slot}"
        for number, episode in enumerate(played(journal)):
            series = defaultdict(list)
            for env_step, values in enumerate(episode["steps"]):
                for name in values.keys() & set(names):
                    series[name].append(values[name])
                    if (number + slot) % step_every == 0:
                        points[env_id, name, number, env_step] = float(values[name])
            if episode["truncated"] is not None:
                results = {name: REDUCTIONS[name](values) for name, values in series.items() if name != "reward"}
                results["episode_reward"] = np.cumsum(series["reward"])[-1]
                results["success"] = not episode["truncated"]
                results |= {"episode_length": len(episode["steps"]), "episode_truncated": episode["truncated"]}
                points |= {(env_id, name, number, None): float(value) for name, value in results.items()}
    return points


def stored_rows(store, run, evaluation=False):
    """Every point of a run's environments, as `{(environment, series, episode, env_step or None): row}`."""
    rows = {}
    with QueryClient(store) as client, warnings.catch_warnings():
        warnings.simplefilter("ignore", NoMatchingSeriesWarning)  # a series of training alone, or of evaluation
        definitions = client.list_rl_env_metric_definitions(run)
        for scale in {definition.scale for definition in definitions}:
            names = [definition.metric_name for definition in definitions if definition.scale == scale]
            series = [SeriesQuery(name).with_scale(scale).with_evaluation(evaluation) for name in names]
            for row in client.fetch_rl_env_points(run, series).itertuples():
                key = row.series.replace("{evaluation=true}", "")
                position = (row.environment_id, key, row.episode, None if scale == "EPISODE" else row.env_step)
                assert position not in rows
                rows[position] = row
    return rows


def stored_points(store, run, evaluation=False):
    return {position: row.value for position, row in stored_rows(store, run, evaluation).items()}


def stored_results(store, run, name):
    """A run-level series, as `{step: value}`."""
    with QueryClient(store) as client:
        frame = client.fetch_float_series(run, SeriesQuery(name))
    return {step: value for (_, step), value in frame[name].dropna().items()}


def assert_attributes_match(store, run, journals):
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes(run, attributes=["level", "hard/mode"])
    assert frame[["environment_id", "episode", "level", "hard/mode"]].to_numpy().tolist() == [
        [f"env-{slot}", number, episode["level"], episode["level"] == 1]
        for slot, journal in enumerate(journals)
        for number, episode in enumerate(played(journal))
    ]
