"""A small torch `VecEnv` that is laid out as Isaac Lab's and mjlab's are, and notes its own episodes."""

from types import SimpleNamespace

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict


class Legged(VecEnv):
    """Like them, it writes into the same tensors at every step, and resets within the step."""

    num_actions, max_episode_length, step_dt = 2, 9, 0.25

    def __init__(self, size=4, terms=3, *, device="cpu", notes=True):
        self.num_envs, self.device, self.cfg = size, device, SimpleNamespace()
        self.episode_length_buf, levels = torch.zeros(2, size, dtype=torch.long, device=device)
        self.state, self.mass = torch.zeros(size, 3, device=device), torch.zeros(size, 2, device=device)
        self.reward = torch.zeros(size, device=device)
        self.fired = dict(zip(["fell", "time_out"], torch.zeros(2, size, dtype=torch.bool, device=device), strict=True))
        self.scene = SimpleNamespace(terrain=SimpleNamespace(terrain_levels=levels))
        self.reward_manager = SimpleNamespace(
            active_terms=[f"term_{index}" for index in range(terms)],
            _step_reward=torch.zeros(size, terms, device=device),
        )
        self.termination_manager = SimpleNamespace(
            active_terms=list(self.fired), get_term=self.fired.get, terminated=self.fired["fell"]
        )
        self.episodes = [[] for _ in range(size)] if notes else []
        self.steps = 0
        self.reset()

    def reset(self):
        self._restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self.get_observations(), {}

    def get_observations(self):
        return TensorDict({"policy": self.state.clone(), "critic": self.mass.clone()}, [self.num_envs])

    def step(self, actions):
        terms, before, chosen = self.reward_manager._step_reward, self.state.clone(), actions.clone()
        self.state.normal_()[:, :2] += actions.clamp_(-1, 1)
        self.reward[:] = (terms.normal_() * self.step_dt).sum(1)
        self.episode_length_buf += 1
        self.fired["fell"][:] = self.state[:, 0] > 1.5
        self.fired["time_out"][:] = self.episode_length_buf >= self.max_episode_length
        done = self.fired["fell"] | self.fired["time_out"]
        extras = {"time_outs": self.fired["time_out"], "final_obs": self.get_observations(), "slip": self.state[:, 1]}
        extras["slip"], extras["log"] = extras["slip"].clone(), {"mean": self.reward.mean()}
        for slot, (*_, episode) in enumerate(self.episodes):
            noted = {"observation": before, "action": chosen, "reward": self.reward, "terms": terms * self.step_dt}
            noted |= {"after": self.state, **self.fired}
            episode["steps"].append({"at": self.steps, **{name: value[slot].tolist() for name, value in noted.items()}})
        self.steps += 1
        self._restart(done)
        return self.get_observations(), self.reward, done.long(), extras

    def _restart(self, done):
        levels = self.scene.terrain.terrain_levels
        levels.copy_(torch.where(done, torch.randint_like(levels, 5), levels))
        self.mass.copy_(torch.where(done[:, None], torch.rand_like(self.mass), self.mass))
        self.state.copy_(torch.where(done[:, None], torch.randn_like(self.state), self.state))
        self.episode_length_buf.masked_fill_(done, 0)
        for slot, episodes in enumerate(self.episodes):
            if done[slot]:
                light, heavy = self.mass[slot].tolist()
                attributes = {"terrain_level": levels[slot].item(), "mass/0": light, "mass/1": heavy}
                episodes.append({"attributes": attributes, "steps": []})
