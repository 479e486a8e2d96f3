"""Stable-Baselines3's PPO and DQN on a held-out task: holding a room at its set temperature."""

from dataclasses import replace

import gymnasium
import numpy as np
from stable_baselines3 import DQN, PPO

from benchmarks.diagnosis.case import Case
from benchmarks.diagnosis.seen.sb3_cases import Training

_FULL_POWER_WATTS = 2000


class Room(gymnasium.Env):
    """It observes how far it is from the set temperature, and how cold it is outside. Success is to end close to it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, action_space: gymnasium.Space) -> None:
        self.action_space = action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._error, self._cold = self.np_random.uniform([-2, 0.2], [1, 0.8])
        return np.float32([self._error, self._cold]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        space = self.action_space
        if isinstance(space, gymnasium.spaces.Discrete):
            power = action / (space.n - 1)
        else:
            power = ((action - space.low) / (space.high - space.low)).item()
        self._error += 0.5 * (power - self._cold) - 0.02 * self._error
        info = {"is_success": bool(abs(self._error) < 0.4)}
        return np.float32([self._error, self._cold]), -0.2 * abs(self._error) - 0.01 * power, False, False, info


def _room(action_space: gymnasium.Space) -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(Room(action_space), 24)


_NETWORK = {"policy_kwargs": {"net_arch": [32]}, "gamma": 0.9}
_PPO = Training(
    PPO,
    _room,
    12_000,
    _NETWORK | {"n_steps": 24, "batch_size": 192, "n_epochs": 5, "learning_rate": 5e-3},
    {"action_space": gymnasium.spaces.Box(-1, 1, (1,))},
)
_DQN = Training(
    DQN,
    _room,
    9600,
    _NETWORK
    | {
        "learning_rate": 5e-3,
        "learning_starts": 384,
        "train_freq": 12,
        "gradient_steps": 8,
        "batch_size": 64,
        "target_update_interval": 192,
        "exploration_fraction": 0.3,
    },
    {"action_space": gymnasium.spaces.Discrete(3)},
)

CASES = [
    Case("SB3 PPO", "thermostat", "healthy", _PPO, range(2)),
    Case(
        "SB3 PPO",
        "thermostat",
        "action space in watts",
        replace(_PPO, environment={"action_space": gymnasium.spaces.Box(0, _FULL_POWER_WATTS, (1,))}),
        range(2),
        "healthy",
        ["action_saturation"],
    ),
    Case("SB3 DQN", "thermostat", "healthy", _DQN, range(2)),
    Case(
        "SB3 DQN",
        "thermostat",
        "replay buffer holds one step",
        # The size is shared among the environments, and was meant in thousands.
        _DQN.with_settings(buffer_size=10),
        range(2),
        "healthy",
        ["value_function", "unstable_updates"],
        "the loss on transitions that the learner has not just trained on",
    ),
]
