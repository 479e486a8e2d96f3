"""Environments for the tests against the real Phantom, which this module imports."""

import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import phantom as ph


def supply_chain_path():
    examples = os.environ.get("PHANTOM_EXAMPLES") or Path(ph.__file__).parents[1] / "examples"
    return Path(examples, "environments", "supply_chain", "supply_chain.py")


def load_supply_chain():
    """Phantom's example, as a module that pickles by value. It acts on its first argument, so it gets an idle one."""
    module = types.ModuleType("supply_chain")
    with mock.patch.object(sys, "argv", ["supply_chain.py", "neither"]):
        exec(compile(supply_chain_path().read_text(), supply_chain_path(), "exec"), vars(module))
    return module


class Farmer(ph.StrategicAgent):
    @dataclass
    class Supertype(ph.Supertype):
        skill: float = 1.0

    def __init__(self, agent_id):
        super().__init__(agent_id)
        self.observation_space = gym.spaces.Box(0.0, 1.0, (1,))
        self.action_space = gym.spaces.Discrete(3)

    def reset(self):
        super().reset()
        self.barn = types.SimpleNamespace(grain=0.0)
        self.effort = 0

    def decode_action(self, ctx, action):
        self.effort = int(action)
        self.barn.grain += (1 + self.effort) * self.type.skill

    def encode_observation(self, ctx):
        return np.array([ctx.env_view.proportion_time_elapsed], dtype=np.float32)

    def compute_reward(self, ctx):
        return self.barn.grain - 0.25 * self.effort

    def collect_infos(self, ctx):
        return {"effort": self.effort}


class FarmEnv(ph.FiniteStateMachineEnv):
    """Two farmers who take turns, with sampled supertypes."""

    @dataclass
    class Supertype(ph.Supertype):
        rain: float = 0.5

    def __init__(self, for_rllib=False, **supertypes):
        # Rewarding whoever acted gives the other a first reward of None, which RLlib refuses.
        first, second = (["reaper"], ["sower"]) if for_rllib else (["sower"], ["reaper"])
        super().__init__(
            num_steps=6,
            network=ph.Network([Farmer("sower"), Farmer("reaper")]),
            initial_stage="sow",
            stages=[
                ph.FSMStage("sow", acting_agents=["sower"], rewarded_agents=first, next_stages=["reap"]),
                ph.FSMStage("reap", acting_agents=["reaper"], rewarded_agents=second, next_stages=["sow"]),
            ],
            **supertypes,
        )
