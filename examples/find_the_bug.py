"""Train PPO on randomised CartPoles with a planted fault, then find the fault with one call.

    python examples/find_the_bug.py

It needs the `sb3` and `plot` extras, and writes metrana.db and two pictures. docs/tutorial.md walks through it.
"""

import time

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from metrana import plot
from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.query import Episode, QueryClient

ENVIRONMENTS = 32
UPDATES = 24
STEPS_PER_UPDATE = 64
LAST_HEALTHY_UPDATE = 18
FREEZES_AT_STEP = 10


class Rig(gym.Wrapper):
    """A CartPole that is redrawn for each episode. Late in training, its sensors start to freeze below 0 degrees."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=60))
        self.age = 0

    def reset(self, **options):
        observation, _ = self.env.reset(**options)
        cart, random = self.unwrapped, self.np_random
        cart.length, cart.gravity, cart.force_mag = random.uniform([0.4, 9, 9], [0.6, 11, 11])
        cart.polemass_length = cart.masspole * cart.length
        self.temperature, self.steps = random.uniform(-10, 30), 0
        physics = {"pole_length": 2 * cart.length, "gravity": cart.gravity, "motor_force": cart.force_mag}
        weather = {"temperature": self.temperature, "humidity": random.random()}
        return observation, {"drawn": {**physics, **weather, "floor": str(random.choice(["wood", "steel", "tile"]))}}

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.age += 1
        self.steps += 1
        info["true_angle"] = float(observation[2])
        is_faulty = self.age > LAST_HEALTHY_UPDATE * STEPS_PER_UPDATE and self.temperature < 0
        if not (is_faulty and self.steps > FREEZES_AT_STEP):
            self.reading = observation[2:].copy()
        observation[2:] = self.reading
        info["sensed_angle"] = float(observation[2])
        return observation, reward, terminated, truncated, info


def train(run_name, seed=0):
    torch.set_num_threads(1)
    envs = DummyVecEnv([Rig] * ENVIRONMENTS)
    model = PPO(
        "MlpPolicy", envs, n_steps=STEPS_PER_UPDATE, batch_size=512, learning_rate=2e-3, seed=seed, device="cpu"
    )
    callback = MetranaSB3Callback(
        run_name=run_name, env_attributes=lambda env, info: info["drawn"], info_keys=["true_angle", "sensed_angle"]
    )
    model.learn(ENVIRONMENTS * UPDATES * STEPS_PER_UPDATE, callback=callback)


def investigate(client, run_name):
    # What is wrong?
    print(client.diagnose(run_name))

    # When did it go wrong, and for which episodes?
    found = client.explain(run_name)
    print(found)
    found.plot().savefig("tutorial-explanation.png")

    # What happened in one of them?
    example = found.findings.iloc[0]
    angles = ["info/true_angle", "info/sensed_angle"]
    steps = client.fetch_rl_env_float_series_buckets(
        run_name, example["environment_id"], angles, at=Episode(example["episode"])
    )
    error = steps["info/sensed_angle", "value"] - steps["info/true_angle", "value"]
    environment, env_step = (error != 0).idxmax()
    print(f"In {environment}, episode {example['episode']}, the sensor is wrong from step {env_step}.")
    plot.buckets(steps).figure.savefig("tutorial-steps.png")
    return found


if __name__ == "__main__":
    name = time.strftime("find-the-bug-%Y%m%d-%H%M%S")
    print(f"Training the run {name} ...")
    train(name)
    with QueryClient() as client:
        investigate(client, name)
    print("Saved tutorial-explanation.png and tutorial-steps.png. To explore the run: metrana ui")
