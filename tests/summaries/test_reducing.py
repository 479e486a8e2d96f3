"""Summaries of random rollouts against plain loops, on each of the ways in which steps are reduced; and sampling."""

import gymnasium
import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError
from metrana.integrations.gymnasium import MetranaWrapper
from metrana.query import QueryClient, SampledSummariesWarning
from metrana.write.episodes import rollout_arguments, sampling

pytestmark = pytest.mark.filterwarnings("ignore::metrana.NonFiniteWarning")


def stored(client, name):
    points = client.fetch_rl_env_points("run", f"{name}(scale=EPISODE)")
    return {(row.environment_id, row.episode): row.value for row in points.itertuples()}


def ended_episodes(done, valid, next_step):
    """Each one's rows and column, by environment and number."""
    episodes = {}
    for column in range(done.shape[1]):
        rows, number, is_reset = [], 0, False
        for row in np.flatnonzero(valid[:, column]):
            if is_reset:
                is_reset = False
                continue
            rows.append(row)
            if done[row, column]:
                episodes[f"env-{column}", number] = rows, column
                rows, number, is_reset = [], number + 1, next_step
    return episodes


@pytest.mark.parametrize(
    "way", ["narrow", "wide", "wide and short", pytest.param("device", marks=pytest.mark.training)]
)
@pytest.mark.parametrize(("seed", "dtype"), [(0, np.float32), (1, np.float64), (2, np.int16)])
def test_random_rollouts(file, monkeypatch, way, seed, dtype):
    rng, shape, next_step = np.random.default_rng(seed), (150, 12), seed == 1
    seen = (rng.normal(size=(*shape, 400 if "wide" in way else 3)) * 50 + 1000).astype(dtype)
    acted = rng.normal(size=(*shape, 400 if "wide" in way else 2)).astype(dtype)
    done = rng.random(shape) < (0.003 if way == "wide" else 0.15)
    valid, done[-1] = rng.random(shape) > (0.002 if way == "wide" else 0.1), True
    if dtype != np.int16:
        seen[5, 0, 1], seen[70, 1, 1], seen[40:43, 2, 1] = np.nan, -np.inf, 3e38  # the last overflows a float32 sum
    convert = np.asarray
    if way == "device":
        from torch import from_numpy as convert

        monkeypatch.setattr(rollout_arguments, "is_on_device", lambda value: True)
    with metrana.init("run", store=file) as run:
        for rl_step, rows in enumerate(np.split(np.arange(shape[0]), [1, 3, 50, 74])):
            given = {"valid": valid[rows], "autoreset": "NextStep" if next_step else "SameStep"}
            given |= {"summaries": {"observation": convert(seen[rows]), "action": convert(acted[rows])}}
            run.log_rollout(valid[rows], done[rows], rl_step=rl_step, time_axis=0, action_bounds=(-1, 1), **given)
    episodes, sensor, motor = ended_episodes(done, valid, next_step), seen[..., 1].astype(float), acted[..., 1]
    truths = {f"observation[1]/{name}": (sensor, getattr(np, name)) for name in ("min", "max", "mean")}
    truths |= {"action[1]/std": (motor.astype(float), np.std), "action[1]/at_bound": (np.abs(motor) >= 1, np.mean)}
    with QueryClient(file) as client:
        for name, (values, reduce) in truths.items():
            expected = {key: reduce(values[at]) for key, at in episodes.items()}
            assert stored(client, name) == pytest.approx(expected, rel=1e-6, nan_ok=True), name


class Scripted(gymnasium.Env):
    """Returns its observations in one buffer where they fit, and spoils the actions that it is given."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, options):
        self.script, self.buffer = list(options), np.zeros(2, np.float32)
        return self.step(0)[0], {}

    def step(self, action):
        if isinstance(action, np.ndarray):
            action[:] = 99
        seen = self.script.pop(0)
        if getattr(seen, "dtype", None) == np.float32:
            self.buffer[:], seen = seen, self.buffer
        return seen, 0.0, not self.script, False, {}


@pytest.mark.parametrize("as_action", [int, lambda value: np.array([value], np.float32)])
def test_a_single_environment_whose_values_change_their_type(file, as_action):
    rng, truths = np.random.default_rng(0), []
    changes = {"none": lambda value: value, "wider": lambda value: value.astype(float), "list": np.ndarray.tolist}
    with metrana.init("run", store=file) as run:
        env = MetranaWrapper(Scripted(), run, strict=True)
        for length, at in [(1, 0), (1, 1), (5, 2), (5, 5), (456, 455), (1000, 700)]:
            for change in [*changes, "action"]:
                seen, acted = rng.normal(size=(length + 1, 2)).astype(np.float32), rng.integers(-3, 4, length)
                script = list(seen)
                script[at] = changes.get(change, changes["none"])(seen[at])
                env.reset(options=script)
                for step, action in enumerate(map(as_action, acted)):
                    env.step(np.asarray(action, float).tolist() if change == "action" and step == at else action)
                truths.append((seen[:-1, 1].astype(float), acted))
    with QueryClient(file) as client:
        for part, name in enumerate(["observation[1]", "action" if as_action is int else "action[0]"]):
            for how in ("min", "max", "mean"):
                expected = {("env-0", at): getattr(truth[part], how)() for at, truth in enumerate(truths)}
                assert stored(client, f"{name}/{how}") == pytest.approx(expected, rel=1e-6)


@pytest.fixture(autouse=True)
def _room_for_all(monkeypatch):
    monkeypatch.setattr(sampling, "_FREE_BYTES", 10**9)


def test_a_large_run_keeps_one_in_ten_and_every_nan_and_says_so(file, monkeypatch):
    monkeypatch.setattr(sampling, "_FREE_BYTES", 0)
    seen, done = np.ones((100, 3, 235), np.float32), np.ones((100, 3), bool)
    seen[[11, 12, 13], 1, 7] = np.nan
    with metrana.init("run", store=file) as run:
        for rows in np.split(np.arange(100), 4):
            run.log_rollout(done[rows], done[rows], rl_step=0, time_axis=0, summaries={"observation": seen[rows]})
    with QueryClient(file) as client:
        with pytest.warns(SampledSummariesWarning, match="only a sample"):
            kept = stored(client, "observation[7]/max")
        assert client.fetch_events("run")["kind"].tolist() == ["sampling"]
        assert client.list_episode_summaries("run")["sampled"].all()
    assert [key for key, value in kept.items() if np.isnan(value)] == [("env-1", 11), ("env-1", 12), ("env-1", 13)]
    assert len({(name, episode // 10) for name, episode in kept}) == 30 and len(kept) <= 33


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"summaries": {"speed": [1.0]}}, "takes 'observation', 'action'"),
        ({"summaries": {"action": [1.0, 2.0]}}, "has shape"),
        ({"summaries": {"action": [1j]}}, "real numbers"),
        ({"action_bounds": (-1, 1)}, "not among the traces or summaries"),
        ({"summaries": {"action": [[1.0]]}, "action_bounds": ([0, 0], 1)}, "one step of 'action' has"),
        ({"summaries": {"action": [[1.0]]}, "action_bounds": (1, np.nan)}, "no low above its high"),
        ({"results": {"episode_reward": [1.0]}}, "writes itself"),
    ],
)
def test_bad_arguments_are_refused_and_store_nothing(run, given, message):
    with pytest.raises(MetranaValidationError, match=message):
        run.log_rollout([1.0], [True], rl_step=0, time_axis=None, **given)
    assert run.get_last_step("total_env_steps") is None
