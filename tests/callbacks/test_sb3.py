import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

import metrana
from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.integrations.gymnasium import MetranaWrapper
from metrana.metrics import SimpleEnvMetric
from metrana.model.errors import MetranaRunAlreadyExistsError, MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from tests.support.journal import (
    Walk,
    every_option,
    expected_points,
    played,
    stored_points,
    stored_results,
    stored_rows,
)

pytestmark = pytest.mark.training


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


def walks(kind=DummyVecEnv, size=2, first_seed=0, **arguments):
    return kind([lambda seed=seed: Monitor(Walk(first_seed + seed, **arguments)) for seed in range(size)])


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=2, **small())


def dqn(env):
    return DQN("MlpPolicy", env, train_freq=4, learning_starts=10, buffer_size=200, batch_size=4, **small())


def rl_steps_of_rewards(store, env_id="env-0"):
    rows = stored_rows(store, "run")
    return [rows[key].rl_step for key in sorted(key for key in rows if key[:2] == (env_id, "reward"))]


def test_rewards_are_not_rounded_to_float32_and_the_settings_are_stored(path):
    env = VecNormalize(walks(), clip_reward=0.1)
    ppo(env).learn(32, callback=MetranaSB3Callback(run_name="run", store=path, **every_option()))
    assert stored_points(path, "run") == expected_points(env.get_attr("journal"))
    with QueryClient(path) as client:
        assert list(client.fetch_runs()["status"]) == ["finished"]
        assert client.list_run_attributes("run")["config/sb3/gamma"] == 0.99


@pytest.mark.parametrize(("algorithm", "loss", "rollout"), [(ppo, "train/value_loss", 16), (dqn, "train/loss", 8)])
def test_logger_values_stand_at_their_own_rollout_and_update(path, algorithm, loss, rollout):
    model, updates, dumps = algorithm(walks()), {}, {}

    class Dumps(KVWriter):
        def write(self, values, excluded, step=0):
            for name, value in values.items():
                if not name.startswith("train/"):
                    dumps.setdefault(name, {})[-(-step // rollout)] = value

    def train(*args, original=model.train, **kwargs):
        original(*args, **kwargs)
        updates[model.num_timesteps // rollout] = model.logger.name_to_value[loss]

    model.train = train
    model.set_logger(Logger(None, [Dumps()]))
    with metrana.init("run", store=path) as run:
        evaluation_env = Monitor(MetranaWrapper(Walk(9), run, evaluation=True, strict=True))
        evaluation = EvalCallback(evaluation_env, eval_freq=9, n_eval_episodes=2, verbose=0)
        model.learn(64, callback=[evaluation, MetranaSB3Callback(run, strict=True)], log_interval=1)
    assert stored_results(path, "run", loss) == updates
    assert max(updates) == 64 // rollout
    for name in ("eval/mean_reward", "rollout/ep_rew_mean", "time/total_timesteps"):
        assert stored_results(path, "run", name) == dumps[name]


@pytest.mark.parametrize(("algorithm", "reset"), [(ppo, False), (dqn, True)])
def test_one_callback_serves_several_calls_of_learn(path, algorithm, reset):
    env = walks()
    model, callback = algorithm(env), MetranaSB3Callback(run_name="run", store=path, **every_option())
    for _ in range(3):
        model.learn(16, callback=callback, reset_num_timesteps=reset)
    assert stored_points(path, "run") == expected_points(env.get_attr("journal"))
    rollout = 8 if algorithm is ppo else 4
    assert rl_steps_of_rewards(path) == [1 + step // rollout for step in range(24)]
    assert list(stored_results(path, "run", "total_env_steps").values()) == list(range(2 * rollout, 49, 2 * rollout))


@pytest.mark.parametrize("algorithm", [ppo, dqn])
def test_a_loaded_model_continues_its_run_and_a_stranger_does_not(path, tmp_path, algorithm):
    first, second = walks(), walks(first_seed=5)
    model = algorithm(first).learn(32, callback=MetranaSB3Callback(run_name="run", store=path))
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", second)
    loaded.learn(32, callback=MetranaSB3Callback(run_name="run", store=path, strict=True), reset_num_timesteps=False)
    journals = [a + b for a, b in zip(first.get_attr("journal"), second.get_attr("journal"), strict=True)]
    assert stored_points(path, "run") == expected_points(journals, ["reward"])
    totals = stored_results(path, "run", "total_env_steps")
    assert totals == {rl_step: rl_step * 64 // len(totals) for rl_step in range(1, len(totals) + 1)}
    with pytest.raises(MetranaRunAlreadyExistsError):
        algorithm(walks()).learn(16, callback=MetranaSB3Callback(run_name="run", store=path))


def test_a_rewind_to_a_checkpoint(path, tmp_path):
    model = ppo(walks()).learn(32, callback=MetranaSB3Callback(run_name="run", store=path))
    model.save(tmp_path / "model")
    model.learn(48, callback=MetranaSB3Callback(run_name="run", store=path), reset_num_timesteps=False)
    callback = MetranaSB3Callback(run_name="run", store=path, rewind_to_rl_step=2, strict=True)
    loaded = PPO.load(tmp_path / "model", walks(first_seed=5))
    for _ in range(2):
        loaded.learn(16, callback=callback, reset_num_timesteps=False)
    assert stored_results(path, "run", "total_env_steps") == {1: 16, 2: 32, 3: 48, 4: 64}
    assert rl_steps_of_rewards(path) == [1 + step // 8 for step in range(32)]


def test_a_checkpoint_that_an_earlier_callback_saves_after_an_update_keeps_that_rl_step(path, tmp_path):
    class Saver(BaseCallback):
        def _on_rollout_start(self):
            self.model.save(tmp_path / str(self.model.num_timesteps))

        def _on_step(self):
            return True

    ppo(walks()).learn(64, callback=[Saver(), MetranaSB3Callback(run_name="run", store=path)])
    loaded = PPO.load(tmp_path / "32", walks())
    loaded.learn(16, callback=MetranaSB3Callback(run_name="run", store=path), reset_num_timesteps=False)
    assert stored_results(path, "run", "total_env_steps") == {1: 16, 2: 32, 3: 48}
    assert stored_results(path, "run", "train/n_updates") == {1: 2, 2: 4, 3: 6}


def test_a_model_that_does_not_know_its_rl_step_is_told_how_to_rewind(path, tmp_path):
    model = ppo(walks()).learn(32, callback=MetranaSB3Callback(run_name="run", store=path))
    model.save(tmp_path / "model")
    model.learn(16, callback=MetranaSB3Callback(run_name="run", store=path), reset_num_timesteps=False)
    loaded = PPO.load(tmp_path / "model", walks())
    del loaded.metrana_rl_step  # as version 0.1 saved it
    with pytest.warns(MetranaWarning, match=r"up to RL step 3.*train/n_updates is 4"):
        loaded.learn(16, callback=MetranaSB3Callback(run_name="run", store=path), reset_num_timesteps=False)
    assert list(stored_results(path, "run", "train/n_updates").values()) == [2, 4, 6, 6]


def test_every_evaluation_within_a_rollout_is_kept(path, tmp_path):
    evaluation = EvalCallback(Monitor(Walk(9)), eval_freq=20, n_eval_episodes=2, log_path=tmp_path, verbose=0)
    model = PPO("MlpPolicy", walks(size=1), n_steps=64, n_epochs=1, **small())
    with pytest.warns(MetranaWarning, match="by_timestep/eval/mean_reward") as caught:
        model.learn(128, callback=[MetranaSB3Callback(run_name="run", store=path, strict=True), evaluation])
    assert [warning.category for warning in caught].count(MetranaWarning) == 1
    means = dict(zip(evaluation.evaluations_timesteps, np.mean(evaluation.evaluations_results, axis=1), strict=True))
    assert list(means) == [20, 40, 60, 80, 100, 120]
    assert stored_results(path, "run", "by_timestep/eval/mean_reward") == means
    assert stored_results(path, "run", "eval/mean_reward") == {1: means[60], 2: means[120]}


def test_learning_again_after_an_exception(path):
    class Fails(BaseCallback):
        def _on_step(self):
            if self.n_calls == 11:
                raise KeyboardInterrupt
            return True

    env, callback = walks(), MetranaSB3Callback(run_name="run", store=path, strict=True)
    model = ppo(env)
    with pytest.raises(KeyboardInterrupt):
        model.learn(64, callback=[callback, Fails()])
    model.learn(16, callback=callback)
    assert stored_points(path, "run") == expected_points(env.get_attr("journal"), ["reward"])
    assert stored_results(path, "run", "total_env_steps") == {1: 16, 2: 22, 3: 38}


@pytest.mark.filterwarnings("ignore::metrana.NonFiniteWarning")
def test_nothing_is_lost_if_learn_raises_and_the_run_closes_before_the_environment(path):
    class Breaks(gymnasium.ObservationWrapper):
        seen = 0

        def observation(self, observation):
            self.seen += 1
            if self.seen == 6:
                model.logger.record("sensor/broke", 1)
            return observation * np.nan if self.seen == 6 else observation

    env = DummyVecEnv([lambda: Breaks(gymnasium.make("CartPole-v1"))])
    model = ppo(env)
    with pytest.raises(ValueError, match="invalid values"), metrana.init("run", store=path) as run:
        model.learn(64, callback=MetranaSB3Callback(run, strict=True))
    env.close()
    assert len(stored_points(path, "run")) == model.num_timesteps == 5
    assert stored_results(path, "run", "total_env_steps") == {1: 5}
    assert stored_results(path, "run", "sensor/broke") == {1: 1}
    with QueryClient(path) as client:
        assert "observation[0]" in client.find_non_finite("run").to_string()


@pytest.mark.parametrize("evaluation_first", [False, True])
def test_evaluating_on_the_training_environment_never_joins_two_episodes(path, evaluation_first):
    env = walks()
    callbacks = [MetranaSB3Callback(run_name="run", store=path), EvalCallback(env, None, None, 2, 5, verbose=0)]
    model = ppo(env).learn(48, callback=callbacks[::-1] if evaluation_first else callbacks)
    evaluate_policy(model, env, n_eval_episodes=3)
    model.learn(16, callback=callbacks[0], reset_num_timesteps=False)
    points = stored_points(path, "run")
    assert Counter(key[0] for key in points if key[1] == "reward") == {"env-0": 32, "env-1": 32}
    truth = expected_points(env.get_attr("journal"), ["reward"])
    by_value = {value: key for key, value in truth.items() if key[1] == "reward"}
    true_episodes = {}
    for (env_id, name, episode, env_step), value in points.items():
        if name == "reward":
            true_env, _, true_episode, true_step = by_value[value]
            assert (true_env, true_step) == (env_id, env_step)
            assert true_episodes.setdefault((env_id, episode), true_episode) == true_episode
    results = {key: value for key, value in points.items() if key[3] is None}
    assert results
    assert results == {key: truth[key[0], key[1], true_episodes[key[0], key[2]], None] for key in results}


def test_joining_in_mid_episode_waits_for_the_next(path):
    env = walks(size=1)
    model = dqn(env).learn(8)
    (journal,) = env.get_attr("journal")
    assert journal[-1]["steps"]
    missed = len(journal)
    with pytest.warns(MetranaWarning, match="mid-episode"):
        model.learn(24, callback=MetranaSB3Callback(run_name="run", store=path), reset_num_timesteps=False)
    assert stored_points(path, "run") == expected_points([journal[missed:]], ["reward"])


def test_monitors_score_is_kept_for_every_episode_once_it_differs(path):
    env = DummyVecEnv([lambda: gymnasium.wrappers.ClipReward(Monitor(Walk()), -1.5, 1.5)])
    ppo(env).learn(64, callback=MetranaSB3Callback(run_name="run", store=path, strict=True))
    points = stored_points(path, "run")
    ended = played(env.get_attr("journal")[0])[:-1]
    rewards = [np.array([step["reward"] for step in episode["steps"]]) for episode in ended]
    assert np.abs(rewards[0]).max() < 1.5 < np.abs(np.concatenate(rewards)).max()
    for episode, raw in enumerate(rewards):
        assert points["env-0", "monitor_reward", episode, None] == pytest.approx(raw.sum(), abs=1e-6)
        assert points["env-0", "episode_reward", episode, None] == pytest.approx(raw.clip(-1.5, 1.5).sum())


class Counters(VecEnv):
    """A vector with no sub-environments, whose episodes last 2, 3 and 4 steps."""

    def __init__(self):
        self.age, self.limits = np.zeros(3), np.array([2, 3, 4])
        super().__init__(3, gymnasium.spaces.Box(0, 4, (1,)), gymnasium.spaces.Discrete(2))

    def reset(self):
        self.age[:] = 0
        return self.age[:, None].copy()

    def step_wait(self):
        self.age += 1
        rewards, dones = self.age / 2, self.age == self.limits
        self.age[dones] = 0
        return self.age[:, None].copy(), rewards, dones, [{}, {}, {}]

    def get_attr(self, name, indices=None):
        return [None] * 3

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *args, **kwargs: None


def test_a_vector_with_no_sub_environments(path):
    options = {"metrics": {"age": SimpleEnvMetric("age", "sum")}, "env_attributes": lambda env, _: {"n": env.limits}}
    with pytest.warns(MetranaWarning, match="last step is left out"):
        ppo(Counters()).learn(24, callback=MetranaSB3Callback(run_name="run", store=path, strict=True, **options))
    points = {key[1:]: value for key, value in stored_points(path, "run").items() if key[0] == "env-1" and key[2] == 1}
    assert points == {
        **{("reward", 1, step): (step + 1) / 2 for step in range(3)},
        **{("age", 1, step): value for step, value in ((0, 1), (1, 2), (None, 3))},
        **{(f"episode_{name}", 1, None): value for name, value in (("reward", 3), ("length", 3), ("truncated", 0))},
    }
    with QueryClient(path) as client:
        assert client.list_rl_env_attributes("run", "env-2", episode=0) == {"n": 4}


@pytest.mark.parametrize("algorithm", [ppo, dqn, partial(A2C, "MlpPolicy", **small())])
def test_seeded_training_is_the_same_with_and_without_logging(path, algorithm):
    def train(callback):
        env = VecNormalize(DummyVecEnv([partial(gymnasium.make, "CartPole-v1")] * 2))
        return torch.nn.utils.parameters_to_vector(algorithm(env).learn(96, callback=callback).policy.parameters())

    options = {"metrics": {"state": lambda env: env.state}, "info_keys": True, "strict": True}
    plain = train(None)
    assert torch.equal(train(MetranaSB3Callback(store=path, **options)), plain)
    assert torch.equal(train(MetranaSB3Callback(store=f"{path}.off", disabled=True, **options)), plain)
    assert not Path(f"{path}.off").exists()


def test_after_learning_no_metric_is_read_and_the_environment_pickles(path):
    env, calls = walks(), []
    model = ppo(env).learn(16, callback=MetranaSB3Callback(store=path, metrics={"m": calls.append}))
    evaluate_policy(model, env, n_eval_episodes=2)
    twin = cloudpickle.loads(cloudpickle.dumps(env))
    assert twin.step(np.ones(2, dtype=int))[1].tolist() == env.step(np.ones(2, dtype=int))[1].tolist()
    assert len(calls) == 16


@pytest.mark.parametrize("kind", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
def test_a_bad_metric_warns_once_or_raises_under_strict(path, kind):
    env, metrics = walks(kind), {"speed": SimpleEnvMetric("body.sped"), **every_option()["metrics"]}
    with pytest.warns(MetranaWarning, match=r"metric 'speed'.*sped") as caught:
        model = ppo(env).learn(32, callback=MetranaSB3Callback(run_name="run", store=path, metrics=metrics))
    assert [warning.category for warning in caught].count(MetranaWarning) == 1
    names = ["reward", "position", "forces/0", "forces/1"]
    assert stored_points(path, "run") == expected_points(env.get_attr("journal"), names)
    with metrana.init("strict", store=path) as run, pytest.raises(MetranaValidationError, match="metric 'speed'"):
        model.learn(32, callback=MetranaSB3Callback(run, metrics=metrics, strict=True))
    env.close()


def test_sigterm_in_mid_rollout_loses_nothing(path):
    script = f"""
import os, time
from stable_baselines3 import PPO
from metrana.callbacks.sb3 import MetranaSB3Callback

class Preempted(MetranaSB3Callback):
    def _on_step(self):
        super()._on_step()
        if self.n_calls == 30:
            os.kill(os.getpid(), 15)
            time.sleep(60)
        return True

PPO("MlpPolicy", "MountainCar-v0", device="cpu").learn(100, callback=Preempted(run_name="run", store={path!r}))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=600).returncode in (-15, 143)
    assert stored_points(path, "run") == {("env-0", "reward", 0, step): -1 for step in range(30)}
    assert stored_results(path, "run", "total_env_steps") == {1: 30}


def test_misuse_is_named(path):
    with pytest.raises(MetranaValidationError, match="run_name="):
        MetranaSB3Callback("sac-1")
    with pytest.raises(MetranaValidationError, match=r"'runname'.*'run_name'"):
        MetranaSB3Callback(runname="sac-1")
    with metrana.init(store=path) as run, pytest.raises(MetranaValidationError, match="not both"):
        MetranaSB3Callback(run, run_name="sac-1")


def test_the_example(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/sb3_cartpole.py", "--steps", "1024"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "episodes" in output
    with QueryClient(tmp_path / "metrana.db") as client:
        (name,) = client.fetch_runs()["name"]
    assert stored_results(tmp_path / "metrana.db", name, "total_env_steps") == {1: 512, 2: 1024}
