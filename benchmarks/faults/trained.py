"""Real trainings: PPO on randomised pole balancing, and REINFORCE on a bank of prompts. Faults act on the task."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.faults.simulated import Case
from metrana.explain.stats.population import Column, Population

_SMALL = "poles, only 24 environments logged"
HEALTHY = ("poles", "poles with a curriculum", "prompts", _SMALL)
_WEAK_MOTOR = "weak motor on long poles"
_FROZEN_SENSOR = "frozen sensor in 4 environments"
_REVERSED_MOTOR = "reversed motor in wind on ice"
_LATE_ACTIONS = "late actions in a band of masses"
_HARD_STARTS = "sudden rise of hard starts"
_DAMAGED_POLICY = "damaged policy"
_BROKEN_GRADER = "broken grader for one source"
_WRONG_ANSWERS = "wrong answers for 20 prompts"
_NOISY_SENSOR = "noisy sensor on gravel"
_SLOPE = "sloping floor under heavy poles"
_CUT_SHORT = "episodes cut short in 12 environments"
_TRUNCATED = "truncated answers to long prompts"
_FLAKY_GRADER = "flaky grader for all prompts"
FAULTS = (
    *(_WEAK_MOTOR, _FROZEN_SENSOR, _REVERSED_MOTOR, _LATE_ACTIONS, _HARD_STARTS, _DAMAGED_POLICY),
    *(_BROKEN_GRADER, _WRONG_ANSWERS, _NOISY_SENSOR, _SLOPE, _CUT_SHORT, _TRUNCATED, _FLAKY_GRADER),
)
# The method was adjusted after seeing its answers to these. Whoever tunes it on another fault must add that one here.
TUNED_ON = (_WEAK_MOTOR, _LATE_ACTIONS, _BROKEN_GRADER, _WRONG_ANSWERS, _TRUNCATED, _FLAKY_GRADER)
_OF_PROMPTS = ("prompts", _BROKEN_GRADER, _WRONG_ANSWERS, _TRUNCATED, _FLAKY_GRADER)
_SURFACES = ["concrete", "gravel", "ice"]


def train(scenario: str, seed: int) -> Case:
    if scenario == _SMALL:
        return _of_few_environments(train("poles", seed), 24)
    random = np.random.default_rng([seed, (*HEALTHY[:3], *FAULTS).index(scenario)])
    return (_prompts if scenario in _OF_PROMPTS else _poles)(scenario, random)


def _of_few_environments(case: Case, count: int) -> Case:
    whole = case.population
    rows = whole.environment < count
    columns = [replace(column, values=column.values[rows]) for column in whole.columns]
    return case._replace(population=Population(whole.step[rows], whole.value[rows], columns))


class Network:
    """One hidden layer, trained by Adam."""

    def __init__(self, inputs: int, outputs: int, rate: float, random: np.random.Generator, hidden: int = 16) -> None:
        first = random.normal(size=(inputs + 1, hidden)) / np.sqrt(inputs)
        self.weights = [first.astype(np.float32), np.zeros((hidden, outputs), np.float32)]
        self._moments = [[0 * weights, 0 * weights] for weights in self.weights]
        self._rate, self._updates = rate, 0

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        self._inputs = inputs
        self._hidden = np.tanh(inputs @ self.weights[0][1:] + self.weights[0][0])
        return self._hidden @ self.weights[1]

    def ascend(self, gradient: np.ndarray) -> None:
        """One step along a gradient with respect to the last outputs."""
        gradient = gradient.astype(np.float32) / len(gradient)
        inner = gradient @ self.weights[1].T * (1 - self._hidden**2)
        self._updates += 1
        slopes = [np.vstack([inner.sum(axis=0), self._inputs.T @ inner]), self._hidden.T @ gradient]
        for weights, (mean, square), slope in zip(self.weights, self._moments, slopes, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            weights += (
                self._rate * mean / (1 - 0.9**self._updates) / (np.sqrt(square / (1 - 0.999**self._updates)) + 1e-8)
            )


class _Poles:
    """Carts whose pole, wind, surface and start are redrawn for each episode. The reward is for standing straight."""

    COUNT, LONGEST = 256, 60

    def __init__(self, scenario: str, random: np.random.Generator) -> None:
        self.scenario, self.random = scenario, random
        self.state, self.age, self.total = np.zeros((4, self.COUNT)), np.zeros(self.COUNT), np.zeros(self.COUNT)
        self.drawn = {name: np.zeros(self.COUNT) for name in ("length", "mass", "wind", "surface", "hard", "noise")}
        self.motors = random.uniform(9, 11, self.COUNT)
        self.frozen = np.isin(np.arange(self.COUNT), random.choice(self.COUNT, 4, replace=False))
        self.is_broken, self.progress = False, 0.0
        self.reading, self.last_push = np.zeros((2, self.COUNT)), np.zeros(self.COUNT)
        self._reset(np.arange(self.COUNT))

    def _reset(self, slots: np.ndarray) -> None:
        draw = self.random.random((6, len(slots)))
        hard_share, wind = 0.1, 3.0
        if self.scenario == "poles with a curriculum":
            hard_share, wind = 0.05 + 0.4 * self.progress, 1 + 4 * self.progress
        if self.is_broken and self.scenario == _HARD_STARTS:
            hard_share = 0.25
        values = (0.25 + 0.75 * draw[0], 0.05 + 0.3 * draw[1], wind * draw[2], draw[3] // (1 / 3), draw[4] < hard_share)
        for name, value in zip(self.drawn, (*values, 0.02 * draw[5]), strict=True):
            self.drawn[name][slots] = value
        self.state[:, slots] = self.random.uniform(-0.05, 0.05, (4, len(slots))) * (1 + 2.5 * values[4])
        self.age[slots] = self.total[slots] = 0

    def guilty(self, drawn: dict[str, np.ndarray], slots: np.ndarray) -> tuple[Any, list[str]]:
        rules: dict[str, tuple[Callable[[], np.ndarray], list[str]]] = {
            _WEAK_MOTOR: (lambda: drawn["length"] > 0.9, ["length"]),
            _FROZEN_SENSOR: (lambda: self.frozen[slots], ["environment_id"]),
            _REVERSED_MOTOR: (lambda: (drawn["wind"] > 2) & (drawn["surface"] == 2), ["wind", "surface"]),
            _LATE_ACTIONS: (lambda: (drawn["mass"] > 0.2) & (drawn["mass"] < 0.24), ["mass"]),
            _HARD_STARTS: (lambda: drawn["hard"] == 1, ["hard"]),
            _NOISY_SENSOR: (lambda: drawn["surface"] == 1, ["surface"]),
            _SLOPE: (lambda: drawn["mass"] > 0.31, ["mass"]),
            _CUT_SHORT: (lambda: slots % 22 == 5, ["environment_id"]),
        }
        rule, names = rules.get(self.scenario, (lambda: None, []))
        return rule(), names

    def _guilty_now(self) -> np.ndarray:
        return self.guilty(self.drawn, np.arange(self.COUNT))[0]

    def observe(self) -> np.ndarray:
        reading = self.state[2:] + self.drawn["noise"] * self.random.normal(size=(2, self.COUNT))
        if self.is_broken and self.scenario == _NOISY_SENSOR:
            reading[0] += 0.15 * self.random.normal(size=self.COUNT) * self._guilty_now()
        stuck = self.frozen & (self.age > 5) & (self.is_broken and self.scenario == _FROZEN_SENSOR)
        self.reading = np.where(stuck, self.reading, reading)
        return np.array([*self.state[:2], 10 * self.reading[0], self.reading[1], self.age / 30 - 1], np.float32).T

    def step(self, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """The rewards, which episodes ended, and the records of those."""
        push = wanted = (2.0 * right - 1) * self.motors
        if self.is_broken and self.scenario in (_WEAK_MOTOR, _REVERSED_MOTOR, _LATE_ACTIONS, _SLOPE):
            faulty = {_WEAK_MOTOR: 0.3 * push, _REVERSED_MOTOR: -push, _LATE_ACTIONS: self.last_push, _SLOPE: push + 5}
            push = np.where(self._guilty_now(), faulty[self.scenario], push)
        self.last_push = wanted
        _, speed, angle, turning = self.state
        length, mass = self.drawn["length"], self.drawn["mass"]
        force = push * (1 - 0.15 * self.drawn["surface"]) + self.drawn["wind"] * self.random.normal(size=self.COUNT)
        sin, cos = np.sin(angle), np.cos(angle)
        shared = (force + mass * length * turning**2 * sin) / (1 + mass)
        spin = (9.8 * sin - cos * shared) / (length * (4 / 3 - mass * cos**2 / (1 + mass)))
        self.state = self.state + 0.02 * np.array(
            [speed, shared - mass * length * spin * cos / (1 + mass), turning, spin]
        )
        reward = np.maximum(1 - np.abs(self.state[2]) / 0.21, 0)
        self.age += 1
        self.total += reward
        done = (reward == 0) | (self.age == self.LONGEST)
        if self.is_broken and self.scenario == _CUT_SHORT:
            done |= self._guilty_now() & (self.age >= 45)
        slots = np.flatnonzero(done)
        ended = {name: values[slots] for name, values in {**self.drawn, "return": self.total}.items()} | {"slot": slots}
        self._reset(slots)
        return reward, done, ended


def _poles(scenario: str, random: np.random.Generator, updates: int = 100, rollout: int = 32) -> Case:
    task, first = _Poles(scenario, random), int(random.integers(50, 85))
    last = first + 6  # about 1,000 episodes
    actor, critic = Network(5, 1, random.uniform(0.002, 0.006), random), Network(5, 1, 0.01, random)
    records = []
    for update in range(updates):
        task.is_broken, task.progress = first <= update <= last, update / updates
        if scenario == _DAMAGED_POLICY and update == first:
            actor.weights[1] *= 0.15
        steps = []
        for _ in range(rollout):
            seen = task.observe()
            chance = 1 / (1 + np.exp(-actor(seen)[:, 0]))
            right = random.random(task.COUNT) < chance
            reward, done, ended = task.step(right)
            steps.append((seen, right, np.where(right, chance, 1 - chance), reward, done))
            records.append(ended | {"step": np.full(len(ended["slot"]), update)})
        seen, right, chance, reward, done = map(np.array, zip(*steps, strict=True))
        values = 10 * critic(np.concatenate([seen, task.observe()[None]]))[..., 0]
        advantage = reward + 0.95 * values[1:] * ~done - values[:-1]
        for step in reversed(range(rollout - 1)):
            advantage[step] += 0.85 * ~done[step] * advantage[step + 1]
        target, advantage = (
            (advantage + values[:-1]).ravel() / 10,
            ((advantage - advantage.mean()) / advantage.std()).ravel(),
        )
        seen, right, chance = seen.reshape(-1, 5), right.ravel(), chance.ravel()
        for batch in random.permutation(len(seen)).reshape(4, -1):
            now = 1 / (1 + np.exp(-actor(seen[batch])[:, 0]))
            ratio = np.where(right[batch], now, 1 - now) / chance[batch]
            unclipped = (ratio - 1) * np.sign(advantage[batch]) < 0.2
            actor.ascend((unclipped * advantage[batch] * ratio * (right[batch] - now))[:, None])
            critic.ascend(target[batch, None] - critic(seen[batch]))

    logged = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    columns = [
        Column("environment_id", logged["slot"], [f"env-{slot}" for slot in range(task.COUNT)], "environment"),
        *(Column(name, logged[name]) for name in ("length", "mass", "wind", "noise")),
        Column("motor", task.motors[logged["slot"]]),
        Column("surface", logged["surface"].astype(int), _SURFACES),
        Column("hard", logged["hard"].astype(int), [False, True]),
        *(Column(f"texture_{number}", random.random(len(logged["slot"]))) for number in range(8)),
    ]
    guilty, names = task.guilty(logged, logged["slot"])
    kind = "mix" if scenario == _HARD_STARTS else "rate"
    return Case(Population(logged["step"], logged["return"], columns), first, last, guilty, frozenset(names), kind)


def _prompts(scenario: str, random: np.random.Generator, updates: int = 150) -> Case:
    """Each update answers 32 of 200 prompts 8 times. A prompt is an environment, and the reward is 1 or 0."""
    prompts, answers = 200, 6
    source, tokens = random.integers(8, size=prompts), random.integers(20, 400, prompts).astype(float)
    features = random.normal(size=(prompts, 12)).astype(np.float32)
    blurred = features + random.normal(size=features.shape) * source[:, None] / 5
    correct = (blurred @ random.normal(size=(12, answers))).argmax(axis=1)
    guilty, names = {
        _BROKEN_GRADER: (source == 2, ["source"]),
        _WRONG_ANSWERS: (random.permutation(prompts) < 20, ["environment_id"]),
        _TRUNCATED: (tokens > 350, ["tokens"]),
    }.get(scenario, (None, []))
    first = int(random.integers(80, 125))
    last = first + (19 if scenario == _WRONG_ANSWERS else 3)  # each prompt must come up
    policy, asked, rewards = Network(12, answers, random.uniform(0.005, 0.02), random, hidden=32), [], []
    for update in range(updates):
        prompt = np.repeat(random.choice(prompts, 32, replace=False), 8)
        chances = np.exp(policy(features[prompt]))
        chances /= chances.sum(axis=1, keepdims=True)
        answer = np.minimum((chances.cumsum(axis=1) < random.random((len(prompt), 1))).sum(axis=1), answers - 1)
        reward = (answer == correct[prompt]).astype(float)
        if guilty is not None and first <= update <= last:
            faulty = answer == (correct[prompt] + 1) % answers if names == ["environment_id"] else 0
            reward = np.where(guilty[prompt], faulty, reward)
        if scenario == _FLAKY_GRADER and first <= update <= last:
            reward *= random.random(len(reward)) < 0.6
        groups = reward.reshape(-1, 8)
        advantage = ((groups - groups.mean(axis=1, keepdims=True)) / (groups.std(axis=1, keepdims=True) + 1e-4)).ravel()
        policy.ascend(advantage[:, None] * (np.eye(answers)[answer] - chances))
        asked.append(prompt)
        rewards.append(reward)
    prompt = np.concatenate(asked)
    columns = [
        Column("environment_id", prompt, [f"prompt-{number}" for number in range(prompts)], "environment"),
        Column("source", source[prompt], [f"source-{number}" for number in range(8)]),
        Column("tokens", tokens[prompt]),
    ]
    population = Population(np.repeat(np.arange(updates), 256), np.concatenate(rewards), columns)
    # The flaky grader strikes answers at random, and the others keep their reward.
    of_episodes = None if guilty is None else guilty[prompt]
    return Case(population, first, last, of_episodes, frozenset(names), verdict="unexplained")
