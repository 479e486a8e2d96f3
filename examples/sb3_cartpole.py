"""Train PPO with Stable-Baselines3, keep every step, and print the learning curve beside the loss.

python examples/sb3_cartpole.py
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.query import QueryClient, RLStepRange

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000, help="how many environment steps to train for")
steps = parser.parse_args().steps

callback = MetranaSB3Callback(metrics={"pole_angle": lambda env: env.state[2]})
model = PPO("MlpPolicy", make_vec_env("CartPole-v1", n_envs=4), n_steps=128, seed=0, device="cpu")
model.learn(steps, callback=callback)

with QueryClient() as client:
    name = callback.run.name
    returns = "episode_reward(scale=EPISODE):last"
    print("Return by rollout:")
    print(client.aggregate_rl_episodes(name, returns, RLStepRange(1, None), buckets_count=10))
    print("\nThe value loss of the last updates:")
    print(client.fetch_float_series(name, "train/value_loss(scale=ML_STEP)").tail(3))
