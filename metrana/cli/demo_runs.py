"""A few short CartPole trainings, in one of which four environments get a faulty motor for a while."""

from typing import Any

import numpy as np

import metrana
from metrana.cli import demo_films, demo_toys
from metrana.model.errors import MetranaError
from metrana.model.extras import needs_extra
from metrana.query import QueryClient

with needs_extra("gymnasium"):
    import gymnasium

if gymnasium.__version__.startswith("0."):
    raise MetranaError(f"the demo needs Gymnasium 1.0 or later, and this is {gymnasium.__version__}")

from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from metrana.integrations.gymnasium import MetranaVectorWrapper

# Name: learning rate and seed. The last is the newest, so the portal lists it first.
RUNS = {
    **{f"cartpole-slow-{seed}": (0.07, seed) for seed in (1, 2, 3)},
    **{f"cartpole-fast-{seed}": (0.18, seed) for seed in (1, 3)},
    "cartpole": (0.18, 2),
}
TOYS = {"duel": demo_toys.duel, "sums": demo_toys.sums}
FAULTY_RUN = "cartpole"
FAULTY_SLOTS = (3, 10, 11, 20)
FAULTY_UPDATES = range(30, 38)

_UPDATES = 48
_ENVIRONMENTS = 24
_EPISODE_STEPS = 60
_ROLLOUT_STEPS = 64
_EVALUATE_EVERY = 8
_DISCOUNT = 0.95
_POLES = {"short": 0.3, "medium": 0.5, "long": 0.8}
_FEATURE_SCALE = np.array([1.0, 1.0, 10.0, 1.5])
# Only the faulty run records all this, to keep the demo quick.
_IN_DETAIL = {
    "info_keys": ["pole_angle", "motor_force"],
    "terms": ["alive", "tilt"],
    "record": ["observation", "action"],
}


class _Rigs(CartPoleVectorEnv):
    """Poles of three lengths, paid for standing straight. A cart's firmware changes only between episodes."""

    def __init__(self, count: int) -> None:
        super().__init__(count, max_episode_steps=_EPISODE_STEPS)
        self.poles = np.resize(list(_POLES), count)
        self.length = np.array([_POLES[pole] for pole in self.poles])
        self.polemass_length = self.masspole * self.length
        self.faulty = np.zeros(count, dtype=bool)
        self.faulty_next_episode = self.faulty.copy()

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        resetting = self.prev_done
        self.faulty = np.where(resetting, self.faulty_next_episode, self.faulty)
        stalled = self.faulty & (self.np_random.random(self.num_envs) < 0.04)
        self.force_mag = np.where(self.faulty, -4.0, 10.0)  # the faulty firmware drives the motor backwards
        observation, alive, terminated, truncated, _ = super().step(action)
        angle = observation[:, 2]
        reward = alive * np.maximum(1 - np.abs(angle) / self.theta_threshold_radians, 0)
        force = np.where(stalled, np.nan, (2 * action - 1) * self.force_mag)
        info = {"pole_angle": angle, "_pole_angle": ~resetting, "motor_force": force, "_motor_force": ~resetting}
        terms = {"alive": alive, "_alive": ~resetting, "tilt": reward - alive, "_tilt": ~resetting}
        return observation, reward, terminated, truncated, info | terms

    def attributes(self, _info: Any) -> dict[str, np.ndarray]:
        firmware = np.where(self.faulty, "2.0-beta", "1.4")
        return {"pole": self.poles, "pole_length": 2 * self.length, "firmware": firmware}


def train(name: str, **scope: Any) -> None:
    """Train one of `RUNS` or `TOYS` into a store."""
    if name in TOYS:
        with metrana.init(name, experiment_name="toys", tags=["demo"], **scope) as run:
            return TOYS[name](run)
    learning_rate, seed = RUNS[name]
    config = {"env": "CartPole", "algorithm": "REINFORCE", "lr": learning_rate, "seed": seed}
    with metrana.init(name, experiment_name="demo", tags=["demo"], config=config, **scope) as run:
        _learn(run, learning_rate, seed, FAULTY_SLOTS if name == FAULTY_RUN else ())
        if name == FAULTY_RUN:
            run.flush()
            with QueryClient(**scope) as client:
                demo_films.annotate(run, name, client)


def _learn(run: metrana.Run, learning_rate: float, seed: int, faulty_slots: tuple[int, ...]) -> None:
    random = np.random.default_rng(seed)
    rigs = _Rigs(_ENVIRONMENTS)
    envs = _recorded(rigs, run, **(_IN_DETAIL if faulty_slots else {}))
    evaluation_envs = _recorded(_Rigs(len(_POLES)), run, evaluation=True)
    weights = np.zeros(4)
    observation, _ = envs.reset(seed=seed)
    for update in range(1, _UPDATES + 1):
        envs.rl_step = evaluation_envs.rl_step = update
        rigs.faulty_next_episode[list(faulty_slots)] = update in FAULTY_UPDATES
        observation, gradient, entropy = _rollout(envs, observation, weights, random)
        norm = float(np.linalg.norm(gradient))
        weights += learning_rate * gradient / norm
        run.log({"train/gradient_norm": norm, "train/entropy": entropy}, step=update)
        if update % _EVALUATE_EVERY == 0:
            _evaluate(evaluation_envs, weights, seed=update)
    envs.close()
    evaluation_envs.close()


def _recorded(rigs: _Rigs, run: metrana.Run, **options: Any) -> MetranaVectorWrapper:
    return MetranaVectorWrapper(rigs, run, env_attributes=_Rigs.attributes, strict=True, **options)


def _rollout(
    envs: MetranaVectorWrapper, observation: np.ndarray, weights: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Act with a logistic policy. Returns the last observation, the REINFORCE gradient and the policy's entropy."""
    scores, rewards, continues, entropies = [], [], [], []
    for _ in range(_ROLLOUT_STEPS):
        features = observation * _FEATURE_SCALE
        right = np.clip(1 / (1 + np.exp(-features @ weights)), 1e-6, 1 - 1e-6)
        action = (random.random(len(right)) < right).astype(np.int64)
        observation, reward, terminated, truncated, _ = envs.step(action)
        scores.append((action - right)[:, None] * features)
        rewards.append(reward)
        continues.append(~(terminated | truncated))
        entropies.append(-right * np.log(right) - (1 - right) * np.log1p(-right))
    returns = np.array(rewards, dtype=float)
    for step in reversed(range(_ROLLOUT_STEPS - 1)):
        returns[step] += _DISCOUNT * continues[step] * returns[step + 1]
    advantages = returns - returns.mean(axis=1, keepdims=True)
    return observation, (advantages[..., None] * scores).mean(axis=(0, 1)), float(np.mean(entropies))


def _evaluate(envs: MetranaVectorWrapper, weights: np.ndarray, seed: int) -> None:
    observation, _ = envs.reset(seed=seed)
    for _ in range(_EPISODE_STEPS):
        observation, *_ = envs.step((observation * _FEATURE_SCALE @ weights > 0).astype(np.int64))
