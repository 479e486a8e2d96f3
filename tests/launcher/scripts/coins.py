"""An environment that keeps its own returns."""

import gymnasium
import numpy as np


class Coins(gymnasium.Env):
    def __init__(self, seed=0):
        self.observation_space = gymnasium.spaces.Box(0, 100, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.generator = np.random.default_rng(seed)
        self.scores = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.score = int(self.generator.integers(3, 9)), 0.0
        return np.array([self.left], np.float32), {}

    def step(self, action):
        reward = float(self.generator.integers(2, 9) + action)
        self.left, self.score = self.left - 1, self.score + reward
        if not self.left:
            self.scores.append(self.score)
        return np.array([self.left], np.float32), reward, not self.left, False, {}


def episode(env):
    env.reset()
    while not any(env.step(1)[2:4]):
        pass
