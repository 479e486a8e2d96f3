"""Train REINFORCE on CartPole with a TorchRL collector, and print the learning curve.

python examples/torchrl_collector.py
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor
from torchrl.objectives.value.functional import reward2go

import metrana
from metrana.integrations.torchrl import MetranaCollectorHook
from metrana.query import QueryClient, RLStepRange

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--frames", type=int, default=20_000, help="how many environment steps to train for")
frames = parser.parse_args().frames

torch.manual_seed(0)
network = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
policy = ProbabilisticActor(network, ["logits"], distribution_class=OneHotCategorical)
optimiser = torch.optim.Adam(policy.parameters(), lr=0.1)

with metrana.init() as run:
    collector = Collector(
        SerialEnv(4, lambda: GymEnv("CartPole-v1")),
        policy,
        frames_per_batch=500,
        total_frames=frames,
        post_collect_hook=MetranaCollectorHook(run, record=["observation", "action"]),
    )
    for rl_step, batch in enumerate(collector):
        returns = reward2go(batch["next", "reward"], batch["next", "done"], gamma=0.98).squeeze(-1)
        loss = -(policy.get_dist(batch).log_prob(batch["action"]) * (returns - returns.mean())).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log("loss", loss, step=rl_step)
    collector.shutdown()

with QueryClient() as client:
    print("Return by batch:")
    print(client.aggregate_rl_episodes(run.name, "episode_reward:last", RLStepRange(0, None), buckets_count=10))
