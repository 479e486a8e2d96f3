"""Stable-Baselines3's PPO, DQN and SAC, each logged by the callback with its defaults."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.diagnosis.case import Case, Trial
from metrana.callbacks.sb3 import MetranaSB3Callback

ENVIRONMENTS = 8


class Docking(gymnasium.Env):
    """Steer a point to the origin, by a velocity or by one of four directions."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    _DIRECTIONS = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self, discrete: bool, time_reward: float = -0.02) -> None:
        self.action_space = gymnasium.spaces.Discrete(4) if discrete else gymnasium.spaces.Box(-1, 1, (2,))
        self._discrete, self._time_reward = discrete, time_reward

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        bearing = self.np_random.uniform(0, 2 * np.pi)
        self._place = self.np_random.uniform(0.5, 1) * np.array([np.cos(bearing), np.sin(bearing)])
        return self._place.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        before = np.linalg.norm(self._place)
        self._place = self._place + 0.15 * (self._DIRECTIONS[action] if self._discrete else action)
        after = np.linalg.norm(self._place)
        arrived = bool(after < 0.15)
        reward = float(before - after + arrived + self._time_reward)
        return self._place.astype(np.float32), reward, arrived, False, {"is_success": arrived}


class Scored(gymnasium.Wrapper):
    """Appends to `scores` at every step: None, or at an episode's end its success, or failing that its length."""

    def __init__(self, env: gymnasium.Env, scores: list[float | None]) -> None:
        super().__init__(env)
        self._scores, self._length = scores, 0

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        *_, terminated, truncated, info = outcome = self.env.step(action)
        self._length += 1
        self._scores.append(info.get("is_success", self._length) if terminated or truncated else None)
        if terminated or truncated:
            self._length = 0
        return outcome


def _curve(scores: list[float | None]) -> list[float]:
    """Means over equal spans of steps. In a curve by episode, the time of short episodes would fill most of it."""
    spans = np.array_split(np.array(scores, object), 20)
    return [np.mean(ended) for span in spans if (ended := [score for score in span if score is not None])]


class FaultySensor(gymnasium.ObservationWrapper):
    """From its `after`th reading on, the second component is multiplied by `gain`."""

    def __init__(self, env: gymnasium.Env, after: int, gain: float) -> None:
        super().__init__(env)
        self._left, self._gain = after, gain

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self._left -= 1
        if self._left < 0:
            observation[1] *= self._gain
        return observation


@dataclass(frozen=True)
class Training:
    """With `resume`, a new model is loaded after four fifths of the steps, and `resume` names what is loaded too."""

    algorithm: type[BaseAlgorithm]
    make: Callable[..., gymnasium.Env]
    timesteps: int
    settings: Mapping[str, Any]
    environment: Mapping[str, Any] = field(default_factory=dict)
    wrapper: Callable[[gymnasium.Env], gymnasium.Env] = lambda env: env
    resume: Sequence[str] | None = None

    def __call__(self, trial: Trial) -> list[float]:
        torch.set_num_threads(1)
        scores: list[float | None] = []

        def vector() -> VecEnv:
            plain = make_vec_env(lambda: Scored(self.wrapper(self.make(**self.environment)), scores), ENVIRONMENTS)
            return plain if self.resume is None else VecNormalize(plain)

        def learn(model: BaseAlgorithm, share: float) -> None:
            callback = MetranaSB3Callback(**trial.run_arguments())
            try:
                model.learn(int(share * self.timesteps), callback, reset_num_timesteps=not model.num_timesteps)
            except ValueError as error:
                # This is how torch refuses a distribution of NaN.
                if "Expected parameter" not in str(error):
                    raise
                scores.append(np.nan)
                callback.run.close("failed")  # as the end of the process would
            else:
                model.env.close()

        model = self.algorithm("MlpPolicy", vector(), seed=trial.seed, device="cpu", **self.settings)
        learn(model, 1 if self.resume is None else 0.8)
        if self.resume is not None:
            with tempfile.TemporaryDirectory() as folder:
                model.save(Path(folder, "model"))
                model.env.save(Path(folder, "normaliser"))
                env = vector()
                if "normaliser" in self.resume:
                    env = VecNormalize.load(Path(folder, "normaliser"), env.venv)
                learn(self.algorithm.load(Path(folder, "model"), env, device="cpu"), 0.2)
        return _curve(scores)

    def with_settings(self, **settings: Any) -> "Training":
        return replace(self, settings={**self.settings, **settings})


def _docking(**options: Any) -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(Docking(**options), 25)


_SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 64, "gamma": 0.9, "learning_starts": 400}
_PPO = Training(
    PPO,
    partial(gymnasium.make, "CartPole-v1", max_episode_steps=100),
    20_000,
    {"n_steps": 32, "batch_size": 256, "n_epochs": 8, "learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8},
)
_DQN = Training(
    DQN,
    partial(_docking, discrete=True),
    9600,
    _SMALL
    | {
        "learning_rate": 2e-3,
        "train_freq": 8,
        "gradient_steps": 10,
        "target_update_interval": 200,
        "exploration_fraction": 0.3,
    },
)
_SAC = Training(
    SAC,
    partial(_docking, discrete=False),
    6400,
    _SMALL | {"learning_rate": 4e-3, "train_freq": 8, "gradient_steps": 7, "tau": 0.05, "ent_coef": "auto_0.1"},
)


def _case(name: str, training: Training, *causes: str, seeds: int = 1, twin: str = "healthy") -> Case:
    trainer, task = f"SB3 {training.algorithm.__name__}", "CartPole" if training.algorithm is PPO else "docking"
    return Case(trainer, task, name, training, range(seeds), twin if causes else None, causes)


CASES = [
    _case("healthy", _PPO, seeds=3),
    _case("resumed", replace(_PPO, resume=["normaliser"]), seeds=2),
    _case("learning rate 100 times too high", _PPO.with_settings(learning_rate=0.1), "unstable_updates"),
    _case("entropy penalised", _PPO.with_settings(ent_coef=-1), "policy_collapse"),
    _case("sensor gives NaN", replace(_PPO, wrapper=partial(FaultySensor, after=1700, gain=np.nan)), "non_finite"),
    _case("normaliser not saved", replace(_PPO, resume=[]), "resume", twin="resumed"),
    _case("healthy", _DQN, seeds=3),
    _case("discount above 1", _DQN.with_settings(gamma=1.5), "value_function"),
    _case("learning rate 100 times too high", _DQN.with_settings(learning_rate=0.2), "unstable_updates"),
    _case(
        "sensor sticks", replace(_DQN, wrapper=partial(FaultySensor, after=850, gain=0)), "observation:observation[1]"
    ),
    _case("healthy", _SAC, seeds=2),
    _case("discount above 1", _SAC.with_settings(gamma=1.5), "value_function"),
    _case("time penalty of the wrong sign", replace(_SAC, environment={"time_reward": 0.3}), "reward_hacking"),
    _case(
        "sensor changes units",
        replace(_SAC, wrapper=partial(FaultySensor, after=600, gain=100)),
        "observation:observation[1]",
    ),
]
