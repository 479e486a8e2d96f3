"""The script as an rsl_rl `VecEnv`."""

from types import SimpleNamespace

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from tests.conformance import script


class ScriptedVecEnv(VecEnv):
    """Like Isaac Lab, it resets within the step, clips actions in place, and writes into the same tensors each time."""

    num_actions, max_episode_length, device = 2, 5, "cpu"

    def __init__(self, size=3, first_rl_step=0, steps_per_rl_step=4):
        self.num_envs, self.cfg = size, {}
        self.envs = [script.Scripted(slot) for slot in range(size)]
        self.episode_length_buf = torch.zeros(size, dtype=torch.long)
        self.termination_manager = SimpleNamespace(active_terms=[])
        self._reward, self._steps, self._period = (
            torch.zeros(size),
            first_rl_step * steps_per_rl_step,
            steps_per_rl_step,
        )
        self.reset()

    @property
    def level(self):
        return torch.tensor([env.level for env in self.envs])

    @property
    def height(self):
        return torch.tensor([env.height for env in self.envs])

    def reset(self):
        for env in self.envs:
            env.reset()
        self.episode_length_buf.zero_()
        return self.get_observations(), {}

    def get_observations(self):
        return TensorDict({"policy": torch.stack([torch.tensor(env.observe()) for env in self.envs])}, [self.num_envs])

    def step(self, actions):
        for env in self.envs:
            env.rl_step = self._steps // self._period
        self._steps += 1
        outcomes = [env.step(action.numpy()) for env, action in zip(self.envs, actions, strict=True)]
        actions.clamp_(-0.1, 0.1)
        _, rewards, terminated, truncated, infos = zip(*outcomes, strict=True)
        self._reward[:], done = torch.tensor(rewards), torch.tensor(terminated) | torch.tensor(truncated)
        extras = {
            "time_outs": torch.tensor(truncated),
            "final_obs": self.get_observations(),
            "energy": torch.tensor([info["energy"] for info in infos]),
            "is_success": torch.tensor([info["is_success"] for info in infos]),
            "parts": {name: torch.tensor([info["parts"][name] for info in infos]) for name in infos[0]["parts"]},
        }
        # `time_outs` cannot say that an episode also terminated, but a termination manager can.
        self.termination_manager.terminated = torch.tensor(terminated)
        self.episode_length_buf.add_(1).masked_fill_(done, 0)
        for slot in done.nonzero()[:, 0]:
            self.envs[slot].reset()
        return self.get_observations(), self._reward, done.long(), extras


class Managed(VecEnv):
    """Has the managers and the terrain of Isaac Lab and mjlab. It reads no value, so it runs on any device.

    At step `t` of an episode its terms are `t` and -2 a second. Environment 0 falls at its third step.
    """

    num_envs, num_actions, max_episode_length, step_dt = 2, 2, 5, 0.25

    def __init__(self, device="cpu"):
        self.device, self.cfg = device, SimpleNamespace()
        self.episode_length_buf, levels = torch.zeros(2, 2, dtype=torch.long, device=device)
        self.mass = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
        self.scene = SimpleNamespace(terrain=SimpleNamespace(terrain_levels=levels))
        terms = torch.full((2, 2), -2.0, device=device)
        self.reward_manager = SimpleNamespace(active_terms=["speed", "effort"], _step_reward=terms)
        self.fired = dict(zip(["fell", "time_out"], torch.zeros(2, 2, dtype=torch.bool, device=device), strict=True))
        self.termination_manager = SimpleNamespace(
            active_terms=list(self.fired), get_term=self.fired.get, terminated=self.fired["fell"]
        )
        self._falls_at = torch.tensor([3, -1], device=device)

    def get_observations(self):
        return TensorDict({"policy": self.mass.clone(), "critic": -self.mass}, [2])

    def step(self, actions):
        terms = self.reward_manager._step_reward
        terms[:, 0] = self.episode_length_buf
        self.episode_length_buf += 1
        self.fired["fell"][:] = self.episode_length_buf == self._falls_at
        self.fired["time_out"][:] = self.episode_length_buf >= self.max_episode_length
        done = self.fired["fell"] | self.fired["time_out"]
        self.episode_length_buf.masked_fill_(done, 0)
        self.scene.terrain.terrain_levels += done
        extras = {"time_outs": self.fired["time_out"], "slip": terms[:, 0], "log": {"mean": terms.mean()}}
        return self.get_observations(), terms.sum(1) * self.step_dt, done.long(), extras
