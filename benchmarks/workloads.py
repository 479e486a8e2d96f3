"""Four shapes of RL data: a design that wins on one can lose badly on another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Shape:
    name: str
    environments: int
    episode_steps: int  # on average: lengths are uniform from half of it to one and a half times it
    rollout_steps: int


SHAPES = [
    Shape("ppo", 64, 200, 128),
    Shape("massive", 4096, 1000, 24),
    Shape("off-policy", 8, 200, 1),
    Shape("bandit", 256, 1, 16),
]
SCALAR = Shape("scalar", 1, 200, 128)


class Rollout(NamedTuple):
    rl_step: int
    values: np.ndarray  # [M, T]
    episodes: np.ndarray  # [M, T]


class Workload:
    """About `points` random float32 rewards of one series. Arrays are [step, environment]."""

    def __init__(self, shape: Shape, points: int) -> None:
        rng = np.random.default_rng(0)
        self.shape = shape
        self.steps = max(points // shape.environments, 1)
        self.points = self.steps * shape.environments
        self.ids = [f"env-{slot}" for slot in range(shape.environments)]
        self.values = rng.standard_normal((self.steps, shape.environments), dtype=np.float32)
        self.episodes = np.empty(self.values.shape, dtype=np.int64)
        shortest = (shape.episode_steps + 1) // 2
        for slot in range(shape.environments):
            lengths = rng.integers(shortest, shape.episode_steps * 3 // 2 + 1, self.steps // shortest + 1)
            self.episodes[:, slot] = np.repeat(np.arange(len(lengths)), lengths)[: self.steps]

    def rollouts(self) -> Iterator[Rollout]:
        for rl_step, start in enumerate(range(0, self.steps, self.shape.rollout_steps)):
            part = slice(start, start + self.shape.rollout_steps)
            yield Rollout(rl_step, self.values[part].T, self.episodes[part].T)

    def env_steps(self) -> np.ndarray:
        step = np.arange(self.steps)[:, None]
        starts = np.diff(self.episodes, axis=0, prepend=-1) != 0
        return step - np.maximum.accumulate(np.where(starts, step, 0), axis=0)
