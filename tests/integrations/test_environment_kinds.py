"""The environments and values that real training hands to the wrappers."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from metrana.store import tables
from tests.support.journal import Walk, stored_points


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


@pytest.fixture
def run(path):
    with metrana.init("run", store=path) as run:
        yield run


class Robots(gymnasium.Env):
    """As Isaac Lab has it: one `Env` of tensors that it reuses, with resets inside the step and no word of that."""

    is_vector_env = True

    def __init__(self):
        import torch

        self.num_envs, self.limits = 3, torch.tensor([2, 3, 4])
        self.age, self.rewards = torch.zeros(3), torch.zeros(3)

    def reset(self, seed=None, env_ids=None, options=None):
        self.age[slice(None) if env_ids is None else env_ids] = 0
        return {"policy": self.age[:, None]}, {}

    def step(self, actions):
        actions.clamp_(0, 1)
        self.age += 1
        self.rewards[:] = self.age / 2
        done = self.age == self.limits
        self.age[done] = 0
        extras = {"terms": {"alive": self.rewards}, "log": {"Episode_Reward/alive": self.rewards.mean()}}
        return {"policy": self.age[:, None]}, self.rewards, done & (self.limits > 2), done & (self.limits == 2), extras


def test_a_batched_env_is_a_vector_that_resets_within_the_step(run, path, monkeypatch):
    import torch

    # As Gymnasium leaves it after making a vector of any environment that has no metadata of its own.
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", "NextStep")
    options = {"record": ["observation", "action"], "terms": "terms", "info_keys": True, "strict": True}
    envs = MetranaVectorWrapper(Robots(), run, **options)
    envs.reset()
    for step in range(6):
        envs.step(torch.full((envs.num_envs, 2), 5.0 + step))
        if step == 0:
            envs.reset(env_ids=torch.tensor([2]))
    envs.close()
    run.close()
    lengths = {key[::2]: value for key, value in stored_points(path, "run").items() if key[1] == "episode_length"}
    assert lengths == {
        ("env-0", 0): 2,
        ("env-0", 1): 2,
        ("env-0", 2): 2,
        ("env-1", 0): 3,
        ("env-1", 1): 3,
        ("env-2", 1): 4,
    }
    with QueryClient(path) as client:
        episode = client.fetch_episode("run", "env-1", 1)
    assert list(episode.steps["reward"]) == [0.5, 1, 1.5]
    assert episode.results == {"episode_reward": 3, "episode_length": 3, "episode_truncated": 0, "terms/alive": 3}
    assert {name: (array.dtype, array.tolist()) for name, array in episode.traces.items()} == {
        "observation/policy": (np.float32, [[0], [1], [2]]),
        "action": (np.float32, [[8, 8], [9, 9], [10, 10]]),
        "terms/alive": (np.float32, [0.5, 1, 1.5]),
    }


def sb3_vector():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    return VecMonitor(DummyVecEnv([Walk]))


def pettingzoo_environment():
    from pettingzoo import ParallelEnv

    return type("Game", (ParallelEnv,), {})()


def rsl_rl_environment():
    from rsl_rl.env import VecEnv

    return type("Robots", (VecEnv,), {"num_envs": 2, "step": None, "get_observations": None})()


@pytest.mark.parametrize("wrapper", [MetranaWrapper, MetranaVectorWrapper])
@pytest.mark.parametrize(
    ("make", "adapter"),
    [
        (sb3_vector, "MetranaSB3Callback"),
        (pettingzoo_environment, "metrana.integrations.pettingzoo"),
        (rsl_rl_environment, "metrana.integrations.rsl_rl"),
    ],
)
def test_another_kind_of_environment_is_sent_to_its_adapter(run, wrapper, make, adapter):
    with pytest.raises(MetranaValidationError, match=adapter):
        wrapper(make(), run)


def test_a_batched_env_is_no_single_one_but_a_stray_num_envs_is_harmless(run):
    with pytest.raises(MetranaValidationError, match="wrap it in MetranaVectorWrapper"):
        MetranaWrapper(Robots(), run)
    assert MetranaVectorWrapper(gymnasium.Wrapper(Robots()), run).num_envs == 3
    with pytest.raises(MetranaValidationError, match=r"gymnasium\.Env, not str"):
        MetranaWrapper("CartPole-v1", run)
    env = Walk()
    env.num_envs = 8
    assert MetranaWrapper(env, run).unwrapped is env


def test_the_wrapper_passes_the_environment_checkers(run):
    from stable_baselines3.common.env_checker import check_env as sb3_check_env

    env = MetranaWrapper(gymnasium.make("CartPole-v1"), run, record=["observation", "action"], strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", MetranaWarning)
        check_env(env, skip_render_check=True)
        sb3_check_env(env)
    assert run.get_last_step("reward", "ENVIRONMENT_STEP") is not None


@pytest.mark.parametrize("batched", [False, True])
def test_jax_values_are_numbers(run, path, batched):
    import jax.numpy as jnp

    def array(value, dtype=None):
        return jnp.full((2,) if batched else (), value, dtype)

    class World(gymnasium.vector.VectorEnv if batched else gymnasium.Env):
        num_envs = 2 if batched else None

        def reset(self, **_):
            return array(1, jnp.bfloat16), {"gravity": array(9.75), "stairs": array(True), "level": jnp.int32(3)}

        def step(self, action):
            return (
                array(2, jnp.bfloat16),
                array(0.5, jnp.bfloat16),
                array(True),
                array(False),
                {"e": array(2, jnp.bfloat16)},
            )

    options = {"info_keys": True, "metrics": {"m": lambda env: array(4)}, "env_attributes": lambda env, info: info}
    env = (MetranaVectorWrapper if batched else MetranaWrapper)(
        World(), run, record="observation", strict=True, **options
    )
    env.reset()
    env.step(array(0))
    env.log_policy({"value": array(1.5, jnp.bfloat16)})
    run.close()
    with QueryClient(path) as client:
        episode = client.fetch_episode("run", "env-0", 0)
    assert episode.steps[["reward", "info/e", "m", "value"]].to_numpy().tolist() == [[0.5, 2, 4, 1.5]]
    assert episode.traces["observation"].tolist() == [1]
    assert repr(sorted(episode.attributes.items())) == "[('gravity', 9.75), ('level', 3), ('stairs', True)]"


@pytest.mark.parametrize("kind", ["holds itself", "doubles thirty times"])
def test_an_endless_info_entry_costs_only_itself(run, path, kind):
    endless = {"x": 1.0}
    if kind == "holds itself":
        endless |= {"left": endless, "right": endless}
    for _ in range(30 * (kind != "holds itself")):
        endless = {"left": endless, "right": endless}

    class Endless(Walk):
        def step(self, action):
            return super().step(action)[0], 1.0, True, False, {"endless": endless, "bonus": 2.0}

    env = MetranaWrapper(Endless(), run, info_keys=True, terms="bonus")
    env.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.step(0)
    run.close()
    with QueryClient(path) as client:
        episode = client.fetch_episode("run", "env-0", 0)
    assert (episode.results["episode_reward"], episode.results["terms/bonus"]) == (1, 2)
    if kind == "holds itself":
        assert sorted(episode.steps) == ["info/bonus", "info/endless/x", "reward"]
    else:
        assert ["nested mappings" in str(warning.message) for warning in caught] == [True]


def test_an_unchanged_list_attribute_is_stored_once(store):
    def stored_after(episodes):
        with metrana.init(store=store) as run:
            env = MetranaWrapper(Walk(), run, env_attributes=lambda env, info: {"goals": [1, 2], "map": np.eye(2)})
            for _ in range(episodes):
                env.reset()
                env.step(0)
                run.flush()
        with QueryClient(store) as client, client.engine.connect() as connection:
            assert client.list_rl_env_attributes(run.name, "env-0", episode=episodes - 1)["goals"] == "[1, 2]"
            return len(connection.execute(tables.attribute_versions.select()).all())

    assert stored_after(1) == 2
    assert stored_after(5) == 4
