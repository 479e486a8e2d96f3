"""Train rsl_rl's PPO to balance poles of many lengths, and see which of them fall.

python examples/rsl_rl_balance.py
"""

import argparse

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import metrana
from metrana.integrations.rsl_rl import MetranaVecEnvWrapper
from metrana.query import Bins, QueryClient, RLStepRange


class Balance(VecEnv):
    """Stands where a simulator would. Each episode has a pole of another length."""

    num_envs, num_actions, max_episode_length, device = 256, 1, 60, "cpu"

    def __init__(self):
        self.cfg = {}
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.angle, self.speed, self.length = torch.zeros(3, self.num_envs)
        self.restart(torch.ones(self.num_envs, dtype=torch.bool))

    def restart(self, done):
        self.angle = torch.where(done, 0.1 * torch.randn(self.num_envs), self.angle)
        self.speed = torch.where(done, 0, self.speed)
        self.length = torch.where(done, 0.2 + 2 * torch.rand(self.num_envs), self.length)
        self.episode_length_buf = torch.where(done, 0, self.episode_length_buf)

    def get_observations(self):
        return TensorDict({"policy": torch.stack([self.angle, self.speed, self.length], -1)}, [self.num_envs])

    def step(self, actions):
        push = actions[:, 0].clamp(-1, 1)
        self.speed = self.speed + 0.05 * (10 * self.angle.sin() / self.length + 5 * push)
        self.angle = self.angle + 0.05 * self.speed
        self.episode_length_buf = self.episode_length_buf + 1
        fell, timed_out = self.angle.abs() > 1, self.episode_length_buf >= self.max_episode_length
        terms = {"upright": self.angle.cos(), "effort": -0.1 * push**2}
        self.restart(fell | timed_out)
        extras = {"time_outs": timed_out & ~fell, "terms": terms}
        return self.get_observations(), sum(terms.values()), fell | timed_out, extras


def runner_settings():
    network = {"class_name": "MLPModel", "hidden_dims": [32, 32]}
    return {
        "num_steps_per_env": 24,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=40)
    iterations, settings = parser.parse_args().iterations, runner_settings()

    with metrana.init() as run:
        env = MetranaVecEnvWrapper(
            Balance(),
            run,
            steps_per_rl_step=settings["num_steps_per_env"],
            terms="terms",
            env_attributes=lambda env, extras: {"length": env.length},
        )
        runner = OnPolicyRunner(env, settings)
        runner.learn(iterations)

    with QueryClient() as client:
        print("The reward's terms over training:")
        print(client.aggregate_rl_episodes(run.name, "terms/*:last", RLStepRange(0, None), buckets_count=4))
        print("\nThe share of poles that stayed up, by length:")
        print(client.aggregate_rl_episodes(run.name, "episode_truncated:last", group_by=Bins("length", 4)))
