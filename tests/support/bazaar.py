"""A turn-based environment with Phantom's interface, which writes down what a store should hold of it."""

from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from metrana.metrics import AggregatedAgentMetric, LambdaMetric, SimpleAgentMetric, SimpleEnvMetric

POLICIES = {"buyer": "bids", "seller": "asks"}


@dataclass
class Season:
    tax: float


@dataclass
class Temper:
    greed: int


class Bazaar:
    """The buyer acts in the stage "bid" and the seller in "ask". Whoever acts next is rewarded."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.agents = {name: SimpleNamespace(till=SimpleNamespace(cash=0.0)) for name in POLICIES}
        self.journal = []
        self.current_step = None

    def reset(self, *, seed=None, options=None):
        self.current_step, self.current_stage, self.num_steps = 0, "bid", int(self.random.integers(3, 7))
        self.env_type = Season(float(self.random.random()))
        self.agents["seller"].type = Temper(int(self.random.integers(3)))
        attributes = {"env_type/tax": self.env_type.tax, "agent_type/seller/greed": self.agents["seller"].type.greed}
        self.journal.append({"attributes": attributes, "steps": [], "truncated": None})
        return {"buyer": 0}, {}

    def step(self, actions):
        self.current_step += 1
        self.current_stage, agent = ("ask", "seller") if self.current_stage == "bid" else ("bid", "buyer")
        reward, buyer, seller, self.price, fee = self.random.normal(size=5).tolist()
        self.agents["buyer"].till.cash, self.agents["seller"].till.cash = buyer, seller
        labels = f"{{agent={agent},policy={POLICIES[agent]}}}"
        values = {f"reward{labels}": reward, f"info/fee{labels}": fee, "cash{agent=seller}": seller}
        values |= {"richest": max(buyer, seller), "quote/low": self.price - 1, "quote/high": self.price + 1}
        if self.current_stage == "ask":
            values["price"] = self.price
        self.journal[-1]["steps"].append(values)
        over = self.current_step == self.num_steps
        terminated = over and self.num_steps % 2 == 0
        if over:
            self.journal[-1]["truncated"] = not terminated
        ends = {"__all__": terminated}, {"__all__": over}
        return {agent: 0}, {agent: reward}, *ends, {agent: {"fee": fee}}


def bazaar_metrics():
    return {
        "cash": SimpleAgentMetric("seller", "till.cash", "last", "sum", description="The seller's till"),
        "price": SimpleEnvMetric("price", "mean", "none", fsm_stages=["ask"]),
        "richest": AggregatedAgentMetric(POLICIES, "till.cash", "max", "sum", "last"),
        "quote": LambdaMetric(lambda env: {"low": env.price - 1, "high": env.price + 1}, lambda values: values[0]),
    }


def _first(values):
    return values[0]


def _last(values):
    return values[-1]


TRAINING = {"cash": _last, "price": np.mean, "richest": sum, "quote/low": _first, "quote/high": _first, "reward": sum}
EVALUATION = {"cash": sum, "richest": _last, "quote/low": _last, "quote/high": _last, "reward": sum}


def play(env, episodes=1):
    for _ in range(episodes):
        env.reset()
        while not env.step({})[3]["__all__"]:
            pass


def played(env):
    return [episode for episode in env.journal if episode["steps"]]


def expected_points(env, env_id, reductions=TRAINING):
    """`{(environment, series, episode, env_step or None): value}`."""
    points = {}
    for number, episode in enumerate(played(env)):
        series = defaultdict(list)
        for env_step, values in enumerate(episode["steps"]):
            for key, value in values.items():
                series[key].append(value)
                points[env_id, key, number, env_step] = value
        if episode["truncated"] is not None:
            points[env_id, "episode_length", number, None] = len(episode["steps"])
            points[env_id, "episode_truncated", number, None] = float(episode["truncated"])
            for key, values in series.items():
                if reduction := reductions.get(key.partition("{")[0]):
                    points[env_id, key.replace("reward", "episode_reward"), number, None] = reduction(values)
    return points


def without_evaluation_label(points):
    return {
        (env_id, key.replace(",evaluation=true", ""), *position): value
        for (env_id, key, *position), value in points.items()
    }
