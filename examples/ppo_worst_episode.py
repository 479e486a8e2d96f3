"""Train PPO on CartPole, find the worst episode of the second half of training, and save its video.

Nothing is rendered while it trains: the video is a replay of the recorded actions.

python examples/ppo_worst_episode.py
"""

import argparse

import gymnasium
import numpy as np
import torch
from torch import nn

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper
from metrana.query import QueryClient, RLStepRange

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=30, help="how many RL steps to train for")
parser.add_argument("--video", default="worst-episode.mp4", help="the file to save")
arguments = parser.parse_args()

ENVIRONMENTS, STEPS, EPOCHS, MINIBATCHES = 8, 128, 4, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
torch.set_num_threads(1)
actor, critic = network(2), network(1)
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=2e-3)


@torch.no_grad()
def collect(envs, observation):
    """Play a rollout. Each result has the shape [STEPS, ENVIRONMENTS, ...]."""
    rows = []
    for _ in range(STEPS):
        seen = torch.as_tensor(observation)
        policy = torch.distributions.Categorical(logits=actor(seen))
        action = policy.sample()
        observation, reward, terminated, truncated, _ = envs.step(action.numpy())
        outcome = torch.as_tensor(reward, dtype=torch.float32), torch.as_tensor(terminated | truncated)
        rows.append((seen, action, policy.log_prob(action), *outcome))
    return observation, *map(torch.stack, zip(*rows, strict=True))


@torch.no_grad()
def estimate(seen, rewards, done, last_observation):
    """The critic's values, and generalised advantage estimates."""
    values = critic(torch.cat([seen, torch.as_tensor(last_observation)[None]]))[..., 0]
    advantages, running = torch.zeros_like(rewards), 0
    for step in reversed(range(STEPS)):
        discount = GAMMA * ~done[step]
        running = rewards[step] + discount * (values[step + 1] + LAMBDA * running) - values[step]
        advantages[step] = running
    return values[:-1], advantages


def learn(*rollout):
    seen, actions, log_probs, values, advantages = (tensor.flatten(0, 1) for tensor in rollout)
    targets, advantages = values + advantages, (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(seen)).chunk(MINIBATCHES):
            policy = torch.distributions.Categorical(logits=actor(seen[batch]))
            ratio = (policy.log_prob(actions[batch]) - log_probs[batch]).exp()
            gain = torch.min(ratio * advantages[batch], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[batch]).mean()
            value_loss = (critic(seen[batch])[:, 0] - targets[batch]).square().mean()
            optimiser.zero_grad()
            (0.5 * value_loss - gain - 0.01 * policy.entropy().mean()).backward()
            optimiser.step()
    return {"value_loss": value_loss, "entropy": policy.entropy().mean()}


with metrana.init(config={"algorithm": "PPO", "environment": "CartPole-v1"}) as run:
    vector = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make("CartPole-v1")] * ENVIRONMENTS, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP
    )
    envs = MetranaVectorWrapper(vector, run, record=["observation", "action"])
    observation, _ = envs.reset(seed=0)
    for update in range(arguments.updates):
        envs.rl_step = update
        observation, seen, actions, log_probs, rewards, done = collect(envs, observation)
        values, advantages = estimate(seen, rewards, done, observation)
        envs.log_policy({"value": values, "advantage": advantages}, time_axis=0)
        run.log(learn(seen, actions, log_probs, values, advantages), step=update)
    envs.close()

with QueryClient() as client:
    returns = "episode_reward(scale=EPISODE):last"
    print("Mean return:")
    print(client.aggregate_rl_episodes(run.name, returns, RLStepRange(), buckets_count=5).round())
    worst = client.fetch_rl_episodes(
        run.name,
        x_range=RLStepRange(arguments.updates // 2),
        filter="has(trace)",
        order_by=f"{returns} ASC",
        completed=True,
        max_episodes=1,
    ).iloc[0]
    episode = client.fetch_episode(run.name, worst["environment_id"], worst["episode"])

position, _, angle, _ = episode.final["observation"]
print(f"\nThe worst of the second half: {episode}")
print(f"It ended with the cart at {position:.2f} and the pole at {np.degrees(angle):.1f} degrees.")
video = episode.replay(gymnasium.make("CartPole-v1", render_mode="rgb_array"), arguments.video)
print(f"Saved {video.frames} frames to {arguments.video}.")
