"""However the same steps are cut into calls of `log_rollout`, the store is that of the vector wrapper."""

import gymnasium
import numpy as np
import pytest

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper
from metrana.query import QueryClient
from tests.integrations.maze import assert_same_arrays
from tests.support.journal import stored_results, stored_rows


class Script(gymnasium.vector.VectorEnv):
    """Plays back `[T, N]` arrays, drawn at random. Like a simulator, it reuses the arrays that it returns."""

    def __init__(self, random, mode):
        steps, self.num_envs = shape = int(random.integers(8, 30)), int(random.integers(1, 4))
        self.metadata = {"autoreset_mode": mode}
        self.rewards, self.effort, self.speed = random.normal(size=(3, *shape)) * 10.0 ** random.integers(-8, 8, shape)
        self.rewards[random.random(shape) < 0.02] = np.nan
        self.terminated, self.truncated = random.random((2, *shape)) < random.choice([0.05, 0.2, 0.6])
        self.observations = random.normal(size=(steps + 1, self.num_envs, 2)).astype(np.float32)
        self.actions = random.integers(5, size=shape)
        self.friction = random.integers(3, size=(steps + 1, self.num_envs)) / 2  # before each step
        self.rl_steps = np.cumsum(random.random(steps) < 0.2)
        self.outputs = [np.empty_like(array[0]) for array in self._arrays(0)]

    def reset(self, **_):
        self.row = 0
        return self.observations[0], {}

    def step(self, actions):
        for output, array in zip(self.outputs, self._arrays(1), strict=True):
            output[...] = array[self.row]
        self.row += 1
        *results, effort, speed = self.outputs
        return *results, {"effort": effort, "speed": speed}

    def _arrays(self, ahead):
        return self.observations[ahead:], self.rewards, self.terminated, self.truncated, self.effort, self.speed


def through_the_wrapper(run, script, random):
    options = {"record": ["observation", "action"], "terms": "effort", "info_keys": ["speed"], "strict": True}
    envs = MetranaVectorWrapper(script, run, env_attributes=lambda env, _: {"mu": env.friction[env.row]}, **options)
    envs.reset()
    for rl_step, actions in zip(script.rl_steps, script.actions, strict=True):
        envs.rl_step = rl_step
        envs.step(actions)
        if random.random() < 0.2:
            run.get_last_step("reward", "ENVIRONMENT_STEP")  # a read cuts the wrapper's blocks as a flush does


def in_rollouts(run, script, random):
    mode = script.metadata["autoreset_mode"]
    (cuts,) = ((np.diff(script.rl_steps) > 0) | (random.random(len(script.rl_steps) - 1) < 0.3)).nonzero()
    for rows in np.split(np.arange(len(script.rl_steps)), cuts + 1):
        time_axis = (0, 1, None)[random.integers(3 if len(rows) == 1 else 2)]

        def cut(array, rows=rows, time_axis=time_axis):
            return array[rows[0]] if time_axis is None else array[rows].swapaxes(0, time_axis)

        run.log_rollout(
            *map(cut, (script.rewards, script.terminated, script.truncated)),
            rl_step=script.rl_steps[rows[0]],
            time_axis=time_axis,
            autoreset=mode,
            series={"info/speed": cut(script.speed)},
            terms={"effort": cut(script.effort)},
            traces={"observation": cut(script.observations), "action": cut(script.actions)},
            finals={"observation": cut(script.observations[1:])} if mode == "NextStep" else None,
            attributes={"mu": cut(script.friction)},
        )


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_any_cutting_into_rollouts_gives_the_wrappers_store(store, mode):
    for seed in range(6):
        random = np.random.default_rng([seed, mode == "SameStep"])
        script, names = Script(random, mode), (f"wrapper-{seed}", f"rollouts-{seed}")
        for name, log in zip(names, (through_the_wrapper, in_rollouts), strict=True):
            with metrana.init(name, store=store, keep="all") as run:
                log(run, script, random)

        points = [
            {key: (row.rl_step, repr(row.value)) for key, row in stored_rows(store, name).items()} for name in names
        ]
        assert points[0] == points[1], seed
        assert stored_results(store, names[0], "total_env_steps") == stored_results(store, names[1], "total_env_steps")
        episodes = sorted({(env_id, episode) for env_id, _, episode, _ in points[0]})
        assert episodes
        with QueryClient(store) as client:
            for place in random.permutation(len(episodes))[:5]:
                wrapped, rolled = (client.fetch_episode(name, *episodes[place]) for name in names)
                assert wrapped.traces.keys() == {"observation", "action", "terms/effort"}
                assert_same_arrays(wrapped.traces, rolled.traces)
                assert_same_arrays(wrapped.final, rolled.final)
            frames = [client.fetch_rl_episodes(name, attributes=["mu"]) for name in names]
        assert frames[0]["mu"].tolist() == frames[1]["mu"].tolist(), seed
