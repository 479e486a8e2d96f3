"""Stable-Baselines3 and rsl_rl, with their own TensorBoard output. With --track, the last runner logs to wandb."""

import hashlib
import json
import sys

import torch
from coins import Coins, episode
from gymnasium.wrappers import TimeLimit
from rsl_rl.runners import OnPolicyRunner
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict

report = {"weights": [], "scores": {}}


def note(network):
    weights = b"".join(one.detach().numpy().tobytes() for one in network.parameters())
    report["weights"].append(hashlib.sha256(weights).hexdigest())


def new_model(env):
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0, device="cpu", tensorboard_log="tb")


first, second, third = Coins(1), Coins(2), Coins(3)
model = new_model(VecNormalize(DummyVecEnv([lambda: first, lambda: second])))
others = VecNormalize(DummyVecEnv([lambda: Monitor(third)]), training=False)
model.learn(192, callback=EvalCallback(others, n_eval_episodes=2, eval_freq=32, verbose=0))
model.learn(64, callback=lambda *_: True, reset_num_timesteps=False)
episode(third)
note(model.policy)
report["scores"]["first"] = {"env-0": first.scores, "env-1": second.scores, "eval": third.scores}

fourth = Coins(4)
new_model(fourth).learn(32).save("model")
loaded = PPO.load("model", fourth, device="cpu").learn(32)
note(loaded.policy)
report["scores"]["second"] = fourth.scores

# The faster of the two plays on while the other finishes, and SB3 does not count those episodes.
uneven = DummyVecEnv([lambda: Monitor(TimeLimit(Coins(5), 1)), lambda: Monitor(Coins(6))])
report["scores"]["counted"] = sorted(evaluate_policy(loaded, uneven, 6, return_episode_rewards=True)[0])


class Track:
    num_envs, num_actions, max_episode_length, device = 4, 1, 5, "cpu"

    def __init__(self):
        self.cfg, self.scores = {}, []
        self.episode_length_buf, self.score = torch.zeros(4, dtype=torch.long), torch.zeros(4)

    def get_observations(self):
        return TensorDict({"policy": torch.randn(4, 2)}, [4])

    def step(self, actions):
        rewards = actions[:, 0].round()
        self.episode_length_buf, self.score = self.episode_length_buf + 1, self.score + rewards
        if (done := self.episode_length_buf == 5).all():
            self.scores.append(self.score.tolist())
            self.episode_length_buf, self.score = self.episode_length_buf * 0, self.score * 0
        return self.get_observations(), rewards, done, {}


network = {"class_name": "MLPModel", "hidden_dims": [8]}
settings = {
    "num_steps_per_env": 8,
    "save_interval": 100,
    "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    "algorithm": {"class_name": "PPO", "num_learning_epochs": 1},
    "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": network,
}
if "--track" in sys.argv:
    settings["logger"] = {"class_name": "WandbLogWriter", "project_name": "default"}
torch.manual_seed(0)
runner = OnPolicyRunner(track := Track(), settings, "logs/walk")
runner.learn(3)
assert runner.env is track
note(runner.alg.actor)
report["scores"]["walk"] = track.scores
print(json.dumps(report))
