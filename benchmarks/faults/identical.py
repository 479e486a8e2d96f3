"""Healthy real trainings whose environments are all alike, so that any cause named among them is false.

PPO swings up pendulums and balances poles, with steps large enough for the brief dips that real trainings have.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.faults.trained import Network
from metrana.explain.stats.population import Column, Population

TASKS = ("pendulum", "cart-pole")


class _Pendulums:
    """Gymnasium's Pendulum-v1, for many environments at once."""

    INPUTS, DISCOUNT, REWARD_SCALE, LONGEST = 3, 0.9, 30.0, 200
    LEARNING_RATES = 0.008, 0.025

    def __init__(self, count: int, random: np.random.Generator) -> None:
        self._random, self._state = random, np.zeros((2, count))

    def reset(self, slots: np.ndarray) -> None:
        self._state[:, slots] = self._random.uniform(-1, 1, (2, len(slots))) * [[np.pi], [1]]

    def observe(self) -> np.ndarray:
        angle, speed = self._state
        return np.array([2 * np.cos(angle), 2 * np.sin(angle), speed / 2], np.float32).T

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and which episodes ended before their time limit."""
        (angle, speed), torque = self._state, np.clip(2 * action, -2, 2)
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        self._state = np.array([angle + 0.05 * speed, speed])
        return -cost, np.zeros(len(cost), dtype=bool)


class _CartPoles:
    """Gymnasium's CartPole-v0, for many environments at once. The action's sign is the direction of the push."""

    INPUTS, DISCOUNT, REWARD_SCALE, LONGEST = 4, 0.98, 30.0, 200
    LEARNING_RATES = 0.04, 0.1

    def __init__(self, count: int, random: np.random.Generator) -> None:
        self._random, self._state = random, np.zeros((4, count))

    def reset(self, slots: np.ndarray) -> None:
        self._state[:, slots] = self._random.uniform(-0.05, 0.05, (4, len(slots)))

    def observe(self) -> np.ndarray:
        return (self._state.T * [1, 1, 10, 1.5]).astype(np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, speed, angle, turning = self._state
        sin, cos = np.sin(angle), np.cos(angle)
        shared = (10 * np.sign(action) + 0.05 * turning**2 * sin) / 1.1
        spin = (9.8 * sin - cos * shared) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        self._state = self._state + 0.02 * np.array([speed, shared - 0.05 * spin * cos / 1.1, turning, spin])
        return np.ones(len(action)), (np.abs(self._state[0]) > 2.4) | (np.abs(self._state[2]) > 0.21)


def train(task_name: str, seed: int, updates: int = 100, rollout: int = 100, noise: float = 0.5) -> Population:
    """PPO with a Gaussian policy whose standard deviation is `noise`. An update is an RL step."""
    random = np.random.default_rng([seed, TASKS.index(task_name)])
    count = int(random.choice([16, 32, 64]))
    task = (_Pendulums if task_name == "pendulum" else _CartPoles)(count, random)
    actor = Network(task.INPUTS, 1, random.uniform(*task.LEARNING_RATES), random, hidden=24)
    critic = Network(task.INPUTS, 1, 0.02, random, hidden=24)
    age, total, ended = np.zeros(count), np.zeros(count), []
    task.reset(np.arange(count))
    for update in range(updates):
        steps = []
        for drawn in random.normal(size=(rollout, count)):
            seen = task.observe()
            action = actor(seen)[:, 0] + noise * drawn
            reward, has_failed = task.step(action)
            age, total = age + 1, total + reward
            done = has_failed | (age == task.LONGEST)
            steps.append((seen, action, drawn, reward, has_failed, done))
            if len(slots := np.flatnonzero(done)):
                ended.append((np.full(len(slots), update), total[slots], slots))
                age[slots] = total[slots] = 0
                task.reset(slots)
        seen, action, drawn, reward, has_failed, done = map(np.array, zip(*steps, strict=True))
        values = critic(np.concatenate([seen, task.observe()[None]]))[..., 0]
        # At the time limit the next observation is of a new episode, so the last value stands in for it.
        following = np.where(done, values[:-1], values[1:]) * ~has_failed
        advantage = reward / task.REWARD_SCALE + task.DISCOUNT * following - values[:-1]
        for step in reversed(range(rollout - 1)):
            advantage[step] += 0.95 * task.DISCOUNT * ~done[step] * advantage[step + 1]
        target, advantage = (
            (advantage + values[:-1]).ravel(),
            ((advantage - advantage.mean()) / advantage.std()).ravel(),
        )
        seen, action, drawn = seen.reshape(-1, task.INPUTS), action.ravel(), drawn.ravel()
        for _ in range(2):
            for batch in random.permutation(len(seen)).reshape(8, -1):
                away = (action[batch] - actor(seen[batch])[:, 0]) / noise
                ratio = np.exp(np.minimum((drawn[batch] ** 2 - away**2) / 2, 5))
                unclipped = (ratio - 1) * np.sign(advantage[batch]) < 0.2
                actor.ascend((unclipped * advantage[batch] * ratio * away)[:, None])
                critic.ascend(target[batch, None] - critic(seen[batch]))
    return _population(*map(np.concatenate, zip(*ended, strict=True)))


def public_runs(folder: Path) -> Iterator[tuple[str, Population]]:
    """The runs in a copy of DLR-RM/rl-trained-agents. As in an import, each episode's end is an RL step."""
    for run in sorted({path.parent for path in folder.rglob("*monitor.csv")}):
        episodes = []
        for slot, path in enumerate(sorted(run.glob("*monitor.csv"))):
            header, *lines = path.read_text().splitlines()
            began = json.loads(header[1:])["t_start"]
            episodes += [(began + float(row["t"]), float(row["r"]), slot) for row in csv.DictReader(lines)]
        _, returns, slots = np.array(sorted(episodes)).reshape(-1, 3).T
        yield str(run.relative_to(folder)), _population(np.arange(1, len(slots) + 1), returns, slots.astype(int))


def with_idle_attributes(population: Population, seed: int) -> Population:
    """Adds attributes that the task never sees: some drawn for each episode, and some for each environment."""
    random, slots = np.random.default_rng(seed), population.environment
    idle = [
        *(Column(f"texture_{number}", random.random(len(slots))) for number in range(4)),
        Column("colour", random.integers(3, size=len(slots)), ["blue", "green", "red"]),
        Column("seed", random.random(slots.max() + 1)[slots]),
        Column("worker", slots % 4, [f"worker-{number}" for number in range(4)]),
    ]
    return Population(population.step, population.value, [*population.columns, *idle])


def outcome(population: Population) -> str:
    """How a training went, by its curve alone: `healthy`, `collapsed` or, in between, `doubtful`.

    It is healthy if no ten RL steps in a row lost a fifth of what it had learnt, and collapsed if the last twenty had
    lost half.
    """
    totals, counts = (
        np.convolve(np.bincount(population.step, each), np.ones(10), "valid") for each in (population.value, None)
    )
    means = totals / counts
    best, start = np.maximum.accumulate(means), population.value[population.step == population.step[0]].mean()
    lost = (best - means) / (best[-1] - start)
    return "healthy" if lost.max() < 0.2 else "collapsed" if lost[-11:].min() > 0.5 else "doubtful"


def _population(step: np.ndarray, returns: np.ndarray, slots: np.ndarray) -> Population:
    names = [f"env-{slot}" for slot in range(slots.max(initial=0) + 1)]
    return Population(step, returns, [Column("environment_id", slots, names, "environment")])
