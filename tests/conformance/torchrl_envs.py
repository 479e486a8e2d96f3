"""The script as TorchRL environments."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tests.conformance import script


def policy():
    """The action is the number of the step."""
    return TensorDictModule(step_of, ["observation"], ["action"])


def step_of(observation):
    return observation[..., 2:].clone()


class ScriptedEnv(EnvBase):
    """A reset that no step followed begins the same episode again, since collectors reset as often as they like."""

    def __init__(self, slot=0):
        super().__init__()
        self.slot, self.episode, self.steps = slot, 0, 0
        numbers = {name: Unbounded(1) for name in ("energy", "height", "level", "parts.progress", "parts.effort")}
        self.observation_spec = Composite({tuple(name.split(".")): spec for name, spec in numbers.items()})
        self.observation_spec["observation"] = Unbounded(3)
        self.observation_spec["is_success"] = Categorical(2, (1,), dtype=torch.bool)
        self.action_spec, self.reward_spec = Unbounded(1), Unbounded(1)
        flags = ("done", "terminated", "truncated")
        self.done_spec = Composite({name: Categorical(2, (1,), dtype=torch.bool) for name in flags})

    def _reset(self, tensordict, **_):
        self.episode, self.steps = self.episode + (self.steps > 0), 0
        return self._observed(energy=-1.0, height=-1.0, is_success=False, parts={"progress": 0.0, "effort": 0.0})

    def _step(self, tensordict):
        at, self.steps = (self.slot, self.episode, self.steps), self.steps + 1
        flags = {"terminated": script.terminated(*at), "truncated": script.truncated(*at)}
        numbers = {"energy": script.energy(*at), "height": script.height(*at), "reward": script.reward(*at)}
        numbers["is_success"] = script.success(*at)
        return self._observed(**flags, **numbers, done=any(flags.values()), parts=script.terms(*at))

    def _observed(self, parts, **numbers):
        numbers |= {("parts", name): value for name, value in parts.items()}
        numbers["level"] = float(script.level(self.slot, self.episode))
        values = TensorDict({name: torch.tensor([value]) for name, value in numbers.items()})
        return values.set("observation", torch.tensor(script.observation(self.slot, self.episode, self.steps)))

    def _set_seed(self, seed):
        pass


class Team(script.ScriptedTeam, ParallelEnv):
    """For TorchRL's `PettingZooWrapper`, which wants every agent there at a reset."""

    metadata, render_mode, possible_agents = {"name": "team"}, None, ["red", "green"]

    def __init__(self, slot=0):
        super().__init__(slot, team=self.possible_agents)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (3,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        observations, _ = super().reset()
        return observations, {name: {} for name in observations}

    def step(self, actions):
        *outcome, infos = super().step(actions)
        return *outcome, {name: {} for name in infos}
