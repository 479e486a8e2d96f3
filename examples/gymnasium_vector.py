"""Record a hand-written loop over a Gymnasium vector, then ask which pole length is hardest to balance.

python examples/gymnasium_vector.py
"""

import argparse

import gymnasium
import numpy as np

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper
from metrana.query import QueryClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=20, help="how many RL steps of 128 steps to play")
updates = parser.parse_args().updates


def make_cartpole(pole_length):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.length = pole_length
    env.unwrapped.polemass_length = env.unwrapped.masspole * pole_length
    return env


with metrana.init(config={"policy": "lean into the fall"}) as run:
    envs = MetranaVectorWrapper(
        gymnasium.vector.SyncVectorEnv(
            [lambda length=length: make_cartpole(length) for length in (0.25, 0.5, 1.0) * 2]
        ),
        run,
        metrics={"pole_angle": lambda env: env.state[2]},
        env_attributes=lambda env, info: {"pole_length": env.length},
    )
    random = np.random.default_rng(0)
    observations, _ = envs.reset(seed=0)
    for update in range(updates):
        envs.rl_step = update
        noise = 2.0 / (1 + update)  # stands in for learning
        for _ in range(128):
            falling = observations[:, 2] + observations[:, 3] + noise * random.normal(size=envs.num_envs)
            observations, *_ = envs.step((falling > 0).astype(int))
    envs.close()

with QueryClient() as client:
    returns = "episode_reward(scale=EPISODE):last"
    print("Return by pole length:")
    print(client.aggregate_rl_episodes(run.name, returns, aggregations=["avg", "max"], group_by=["pole_length"]))
    print("\nThe three worst episodes:")
    worst = client.fetch_rl_episodes(
        run.name,
        order_by=f"{returns} ASC",
        attributes=["pole_length"],
        series_summaries=[returns, "pole_angle(scale=EPISODE):last"],
        max_episodes=3,
    )
    print(worst.to_string(index=False))
