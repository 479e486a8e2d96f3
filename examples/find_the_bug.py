"""Train PPO with a fault planted in three of sixteen environments, then find it in three queries.

    python examples/find_the_bug.py

It needs the `sb3` and `plot` extras, and writes metrana.db and three pictures. docs/tutorial.md walks through it.
"""

import time

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from metrana import plot
from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.query import ENV_ID, Episode, QueryClient, RLStepRange

ENVIRONMENTS = 16
UPDATES = 18
STEPS_PER_UPDATE = 128
PLANTED = (2, 7, 13)


class Sensors(gym.Wrapper):
    """The pole's sensors. Late in training, a faulty set starts to freeze 25 steps into each episode."""

    def __init__(self, faulty):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=120))
        self.faulty = faulty
        self.age = 0

    def reset(self, **options):
        self.steps = 0
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.age += 1
        self.steps += 1
        info["true_angle"] = float(observation[2])
        if not (self.faulty and self.age > 12 * STEPS_PER_UPDATE and self.steps > 25):
            self.reading = observation[2:].copy()
        observation[2:] = self.reading
        info["sensed_angle"] = float(observation[2])
        return observation, reward, terminated, truncated, info


def train(run_name):
    torch.set_num_threads(1)
    envs = DummyVecEnv([lambda slot=slot: Sensors(faulty=slot in PLANTED) for slot in range(ENVIRONMENTS)])
    model = PPO("MlpPolicy", envs, n_steps=STEPS_PER_UPDATE, batch_size=512, learning_rate=2e-3, seed=0, device="cpu")
    callback = MetranaSB3Callback(run_name=run_name, info_keys=["true_angle", "sensed_angle"])
    model.learn(ENVIRONMENTS * UPDATES * STEPS_PER_UPDATE, callback=callback)


def investigate(client, run_name):
    returns = "episode_reward(scale=EPISODE):avg"

    # 1. When did it go wrong?
    curve = client.aggregate_rl_episodes(run_name, returns, RLStepRange(), aggregations=["avg", "min", "max"])
    change = curve["avg"].diff()
    dip = change.idxmin()
    print(f"The mean return fell by {-change[dip]:.0f} at update {dip}.")
    plot.aggregate(curve).figure.savefig("tutorial-curve.png")

    # 2. In which environments?
    table = client.fetch_rl_envs(run_name, at=RLStepRange(dip, None), series_summaries=[returns], order_by=returns)
    suspects = table[table[returns] < 0.6 * table[returns].median()]
    print(table.head(6).to_string())
    print("Suspects:", " ".join(sorted(suspects["environment_id"])))

    # 3. What happened in them? The current episode is still running, so take the one before.
    worst = suspects.iloc[0]
    angles = ["info/true_angle(scale=ENV_STEP)", "info/sensed_angle(scale=ENV_STEP)"]
    episode = Episode(worst["current_episode"] - 1)
    steps = client.fetch_rl_env_float_series_buckets(run_name, worst["environment_id"], angles, at=episode)
    error = steps["info/sensed_angle", "value"] - steps["info/true_angle", "value"]
    environment, env_step = (error != 0).idxmax()
    print(f"In {environment}, episode {episode.number}, the sensor is wrong from step {env_step}.")
    plot.buckets(steps).figure.savefig("tutorial-steps.png")

    # The whole story in one picture.
    each = client.aggregate_rl_env_series(run_name, returns, RLStepRange(), group_by=ENV_ID)
    plot.heatmap(each).figure.savefig("tutorial-heatmap.png")


if __name__ == "__main__":
    name = time.strftime("find-the-bug-%Y%m%d-%H%M%S")
    print(f"Training the run {name} ...")
    train(name)
    with QueryClient() as client:
        investigate(client, name)
    print("Saved tutorial-curve.png, tutorial-steps.png and tutorial-heatmap.png. To explore the run: metrana ui")
