"""A small PPO in one file, for two seeds. The second one's learning rate jumps in iteration 14."""

import hashlib
import json
import random

import gymnasium
import numpy as np
import torch
from coins import Coins, episode

# Seeded before the other imports, which must draw nothing.
random.seed(0)
np.random.seed(0)

from torch.utils.tensorboard import SummaryWriter  # noqa: E402

ITERATIONS, STEPS, JUMP = 24, 32, 14


def learn(seed):
    torch.manual_seed(seed)
    writer = SummaryWriter(f"runs/seed{seed}")
    writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|seed|{seed}|")
    envs = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    other = Coins()
    policy = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.Adam(policy.parameters())
    observation, _ = envs.reset(seed=seed)
    for iteration in range(1, ITERATIONS + 1):
        rows = []
        for _ in range(STEPS):
            with torch.no_grad():
                chances = torch.distributions.Categorical(logits=policy(seen := torch.tensor(observation)))
            action = chances.sample()
            observation, *_ = envs.step(action.numpy())
            rows.append(
                (seen, action, chances.log_prob(action), (seen[:, 3].abs() - abs(torch.tensor(observation[:, 3]))))
            )
        seen, action, old, gain = map(torch.cat, zip(*rows, strict=True))
        optimizer.param_groups[0]["lr"] = rate = 3.0 if seed and iteration >= JUMP else 0.003
        for _ in range(3):
            order = np.random.permutation(len(old))[: random.randint(100, 120)]
            ratio = (torch.distributions.Categorical(logits=policy(seen)).log_prob(action) - old).exp()
            optimizer.zero_grad()
            (gain * ratio.clamp(0.8, 1.2) * (1 if rate > 1 else -1))[order].mean().backward()
            optimizer.step()
        writer.add_scalar("charts/learning_rate", rate, iteration * STEPS * 4)
        writer.add_scalar("losses/approx_kl", (ratio - 1 - ratio.log()).mean().item(), iteration * STEPS * 4)
        # A count that ends where the iterations do, and is not them.
        writer.add_scalar("epoch_loss", float("nan") if iteration == 7 else 1.0, iteration + 2 * (iteration < 20))
        episode(other)
    writer.close()
    return hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in policy.parameters())).hexdigest()


def learn_without_a_writer(env):
    weights = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weights], 0.1)
    for _ in range(3):
        episode(env)
        optimizer.step()


def learn_after_a_baseline():
    """Nothing is named. The second environment is taken for evaluation, until an update shows better."""
    first, second = Coins(1), Coins(2)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)
    episode(first)
    for _ in range(5):
        episode(second)
        optimizer.step()
    return second.scores


hashes = [learn(seed) for seed in (0, 1)]
reused = Coins()
learn_without_a_writer(reused)
learn_without_a_writer(reused)
print(json.dumps({"weights": hashes, "late": learn_after_a_baseline(), "scores": reused.scores}))
