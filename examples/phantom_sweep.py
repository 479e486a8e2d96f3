"""Train a Phantom agent, roll it out over a range of prices, and read the sweep with one `group_by`.

Needs Phantom, from https://github.com/jpmorganchase/Phantom. Run it as: python examples/phantom_sweep.py
"""

import argparse
from dataclasses import dataclass

from local_ray import keep_ray_local

keep_ray_local()

import gymnasium  # noqa: E402
import numpy as np  # noqa: E402
import phantom as ph  # noqa: E402

import metrana  # noqa: E402
from metrana.integrations.phantom import export_rollouts, train  # noqa: E402
from metrana.query import QueryClient  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=10)
iterations = parser.parse_args().iterations


class Baker(ph.StrategicAgent):
    """Chooses how many loaves to bake, at a cost of 1 each, before knowing how many will sell."""

    @dataclass
    class Supertype(ph.Supertype):
        price: float = 2.0

    def __init__(self, agent_id):
        super().__init__(agent_id)
        self.observation_space = gymnasium.spaces.Box(0.0, 5.0, (1,))
        self.action_space = gymnasium.spaces.Discrete(10)

    def encode_observation(self, ctx):
        return np.array([self.type.price], dtype=np.float32)

    def decode_action(self, ctx, action):
        self.baked = int(action)
        self.wasted = max(0, self.baked - np.random.poisson(5))

    def compute_reward(self, ctx):
        return self.type.price * (self.baked - self.wasted) - self.baked


class Bakery(ph.PhantomEnv):
    def __init__(self, price):
        super().__init__(20, ph.Network([Baker("baker")]), agent_supertypes={"baker": {"price": price}})


class SampledBakery(Bakery):
    def __init__(self):
        super().__init__(ph.utils.samplers.UniformFloatSampler(1.0, 5.0))


metrics = {"wasted": ph.metrics.SimpleAgentMetric("baker", "wasted", "sum", "sum", description="Unsold loaves")}

with metrana.init() as run:
    algorithm = train(
        algorithm="PPO",
        env_class=SampledBakery,
        policies={"baking": ["baker"]},
        iterations=iterations,
        num_workers=0,
        rllib_config={"train_batch_size": 400, "lr": 0.003, "model": {"fcnet_hiddens": [16]}},
        ray_config={"num_cpus": 1, "include_dashboard": False},
        metrics=metrics,
        run=run,
    )
    prices = ph.utils.ranges.UniformRange(1.0, 5.0, 1.0, name="price")
    rollouts = ph.utils.rllib.rollout(
        algorithm.logdir, Bakery, {"price": prices}, num_repeats=5, num_workers=0, metrics=metrics
    )
    export_rollouts(rollouts, run, rl_step=iterations, metrics=metrics)

with QueryClient() as client:
    profit = 'episode_reward(scale=EPISODE, filter=(evaluation="true")):sum'
    print("Profit by price:")
    print(client.aggregate_rl_episodes(run.name, profit, aggregations=["avg", "std"], group_by="params/price"))
