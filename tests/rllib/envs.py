"""Small environments that write their own diary: a record of what happened that owes nothing to the package."""

import json
import os
import time
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

OBSERVATIONS = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
ACTIONS = gym.spaces.Discrete(2)


class Diary:
    """One file for each environment object, with a line for each reset and step."""

    def __init__(self, config):
        self.folder = config.get("diary")
        self.name = f"{config.get('role', 'worker')}-{getattr(config, 'worker_index', 0) or 0}"
        self.born = time.monotonic_ns()
        self.token = uuid.uuid4().hex

    def write(self, **entry):
        if self.folder:
            with Path(self.folder, f"{self.name}.{self.born}.{self.token}.jsonl").open("a") as file:
                print(json.dumps({"time": time.monotonic_ns(), **entry}), file=file)


class Walk(gym.Env):
    """Episodes of random length, some truncated, with rewards outside [-1, 1] that float32 cannot hold."""

    observation_space = OBSERVATIONS
    action_space = ACTIONS

    def __init__(self, config):
        self.config = config
        self.diary = Diary(config)
        self.lifetime_steps = 0
        if config.get("continuous"):
            self.action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        self.length = self.config.get("length") or int(self.np_random.integers(1, 14))
        self.diary.write(reset=True, length=self.length)
        return self._observe(), {"length": self.length}

    def step(self, action):
        self.lifetime_steps += 1
        if self.lifetime_steps == self.config.get("raise_at"):
            raise RuntimeError("the simulator broke")
        self._die_if_told()
        time.sleep(self.config.get("step_secs", 0))
        self.clock += 1
        reward = float(self.np_random.normal(0, 5) + np.sum(action))
        ended = self.clock == self.length
        truncated = ended and self.length % 3 == 0
        self.diary.write(
            rewards={"": reward}, actions={"": np.asarray(action).tolist()}, ended=ended, truncated=truncated
        )
        also_at_the_limit = ended and self.length % 3 == 1
        flags = ended and not truncated, truncated or also_at_the_limit
        return self._observe(), reward, *flags, {"energy": 2 * reward, "note": "text"}

    def _die_if_told(self):
        """End the process, once, if the file named by `death_note` exists."""
        if "death_note" in self.config and self.config.worker_index == 1:
            try:
                os.remove(self.config["death_note"])
            except FileNotFoundError:
                return
            os._exit(1)

    def _observe(self):
        return np.array([self.clock / self.length, self.np_random.uniform(-1, 1)], np.float32)


class Game(MultiAgentEnv):
    """Two agents. Together, "b" leaves early; in turns, the one who moved is paid while the other observes."""

    def __init__(self, config):
        self.observation_space = gym.spaces.Dict(dict.fromkeys("ab", OBSERVATIONS))
        self.action_space = gym.spaces.Dict(dict.fromkeys("ab", ACTIONS))
        self.observation_spaces = dict(self.observation_space)
        self.action_spaces = dict(self.action_space)
        self.agents = self.possible_agents = ["a", "b"]
        self._agent_ids = {"a", "b"}
        self._obs_space_in_preferred_format = self._action_space_in_preferred_format = True  # for Ray 2.7
        super().__init__()
        self.in_turns = config["in_turns"]
        self.diary = Diary(config)
        self.random = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        self.length = int(self.random.integers(4, 10))
        self.diary.write(reset=True, length=self.length)
        return self._observe("a" if self.in_turns else "ab"), {}

    def step(self, actions):
        self.clock += 1
        ended = self.clock == self.length
        rewards = {agent: float(self.random.normal(0, 5)) for agent in actions}
        terminated = {"__all__": ended}
        if self.in_turns:
            observing = "ab" if ended else "ab"[self.clock % 2]
        else:
            observing = list(actions)
            if self.clock == 2:
                terminated["b"] = True
        self.diary.write(rewards=rewards, actions={a: int(actions[a]) for a in actions}, ended=ended, truncated=False)
        infos = {agent: {"clock": self.clock} for agent in observing}
        return self._observe(observing), rewards, terminated, {"__all__": False}, infos

    def _observe(self, agents):
        return {agent: np.array([self.clock / self.length, 0], np.float32) for agent in agents}
