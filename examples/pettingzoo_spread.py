"""Train one policy for the three agents of PettingZoo's simple spread, and print each agent's return.

python examples/pettingzoo_spread.py
"""

import argparse

import numpy as np
import torch
from mpe2 import simple_spread_v4

import metrana
from metrana.integrations.pettingzoo import MetranaParallelWrapper
from metrana.query import QueryClient, RLStepRange

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=100, help="each of which learns from eight episodes")
updates = parser.parse_args().updates

torch.manual_seed(0)
policy = torch.nn.Sequential(torch.nn.Linear(18, 64), torch.nn.Tanh(), torch.nn.Linear(64, 5))
optimiser = torch.optim.Adam(policy.parameters(), lr=0.01)


def play(env):
    """One episode's log-probabilities and returns to go, as `[steps, agents]`."""
    observations, _ = env.reset()
    log_probabilities, rewards = [], []
    while agents := list(env.agents):
        choice = torch.distributions.Categorical(
            logits=policy(torch.tensor(np.stack([*map(observations.get, agents)])))
        )
        actions = choice.sample()
        observations, earned, *_ = env.step(dict(zip(agents, actions.tolist(), strict=True)))
        log_probabilities.append(choice.log_prob(actions))
        rewards.append([earned[agent] for agent in agents])
    return torch.stack(log_probabilities), torch.tensor(rewards).flip(0).cumsum(0).flip(0)


with metrana.init() as run:
    env = MetranaParallelWrapper(simple_spread_v4.parallel_env(), run)
    for update in range(updates):
        env.rl_step = update
        log_probabilities, returns = map(torch.stack, zip(*(play(env) for _ in range(8)), strict=True))
        optimiser.zero_grad()
        (-log_probabilities * (returns - returns.mean(0))).mean().backward()
        optimiser.step()
    env.close()

with QueryClient() as client:
    print("Return by agent:")
    span = RLStepRange(0, None)
    print(client.aggregate_rl_episodes(run.name, "episode_reward:avg", span, group_by="label(agent)", buckets_count=4))
