"""Simulated runs, healthy or with a planted fault. Each seed draws its own sizes, speeds of learning and noise."""

from typing import NamedTuple

import numpy as np

from metrana.explain.stats.population import Column, Population, centred

HEALTHY = ("learning", "correlated", "curriculum", "heavy tails", "success or failure")
FAULTS = ("category", "threshold", "pair", "environments", "mix", "everywhere", "4 of 4,096", "steep rise", "at random")
TERRAINS = ["flat", "rough", "stairs"]
WINDOW = 1000  # episodes


class Case(NamedTuple):
    population: Population
    first: int
    last: int
    guilty: np.ndarray | None  # for each episode, whether it is in the faulty slice
    columns: frozenset[str]  # of which that slice is made
    kind: str = "rate"
    verdict: str = "everywhere"  # the right one for a fault that has no slice


def simulate(scenario: str, seed: int, *, size: float = 1.0) -> Case:
    """A run as long as 20 to 40 windows, with 15 attributes. A fault is `size` standard deviations of returns."""
    random = np.random.default_rng([seed, (HEALTHY + FAULTS).index(scenario)])
    width = int(random.choice([2, 4, 8, 16]))
    steps, per_step = width * int(random.integers(20, 41)), WINDOW // width
    environments = {"environments": 60}.get(scenario) or int(random.choice([16, 64, 256, 1024]))
    if scenario == "4 of 4,096":
        width, steps, per_step, environments = 3, 30, 4096, 4096
    step = np.repeat(np.arange(steps), per_step)
    count, time = len(step), step / steps
    environment = random.integers(environments, size=count)
    if environments <= per_step:
        environment = np.arange(count) % environments
    first = int(random.integers(0.4 * steps, steps - width + 1))
    if scenario == "steep rise":
        first = int(random.integers(0.25 * steps, 0.4 * steps))
    lasting = scenario not in ("4 of 4,096", "steep rise") and random.random() < 0.25
    first = steps - width if lasting else first
    during = (step >= first) & (step < first + width)

    drawn = {name: random.random(count) for name in ["friction", "mass", *(f"x{i}" for i in range(10))]}
    terrain, robot = random.integers(3, size=count), random.integers(10, size=count)
    hard = random.random(count) < 0.1 + 0.1 * (during & (scenario == "mix"))
    if scenario == "curriculum":
        begin, length = random.uniform(0, 0.5), random.uniform(0.3, 0.8)
        progress = np.clip((time - begin) / length, 0, 1)
        hard = random.random(count) < 0.1 + 0.6 * progress
        drawn["mass"] *= 1 + 2 * progress
        drawn["level"] = np.floor(8 * progress * random.uniform(0.5, 1, environments)[environment])

    # Terrains learn at different speeds, along curves of two shapes.
    speeds, middles = random.uniform(2, 8, 3)[terrain], random.uniform(0.1, 0.5, 3)[terrain]
    learnt = 1 - np.exp(-speeds * time) if seed % 2 else 1 / (1 + np.exp(-2.5 * speeds * (time - middles)))
    value = random.uniform(1, 4) * learnt * (1 + 0.2 * drawn["friction"]) - 0.4 * drawn["mass"] - 0.3 * (terrain == 2)
    value += 20 * learnt * (scenario == "steep rise")
    value -= 0.1 * drawn.get("level", 0)
    strength = 2.0 if scenario == "correlated" else 1.0
    value += strength * 0.25 * random.normal(size=environments)[environment]
    value += strength * 0.1 * _wander(random, steps, environments, 3 * width)[step, environment]
    value += strength * 0.03 * _wander(random, steps, 3, 3 * width)[step, terrain]
    value += strength * 0.04 * _wander(random, steps, 1, 2 * width)[step, 0]
    if scenario == "heavy tails":
        value += (0.5 + learnt) * random.standard_t(3, count) / 2 - 15 * (random.random(count) < 0.003)
    elif scenario == "success or failure":
        value = (value + random.logistic(size=count) > 0).astype(float)
    else:
        value += random.normal(size=count)
    size *= centred(value, step)[during].std()
    if scenario != "success or failure":
        value -= size * hard

    guilty, names = {
        "category": (robot == 7, ["robot"]),
        "threshold": (drawn["friction"] < 0.1, ["friction"]),
        "pair": ((drawn["friction"] < 0.3) & (terrain == 2), ["friction", "terrain"]),
        "environments": (environment % 10 == 3, ["environment_id"]),
        "steep rise": (terrain == 2, ["terrain"]),
        "mix": (hard, ["task"]),
        "4 of 4,096": (environment % 1024 == 212, ["environment_id"]),
    }.get(scenario, (None, []))
    if scenario == "everywhere":
        value -= size * during * (0.5 if seed % 4 < 2 else 0.3 * np.maximum(value + 2, 0))
    elif scenario == "at random":
        value -= 4 * size * during * (random.random(count) < 0.15)
    elif guilty is not None and scenario != "mix":
        value -= size * {"4 of 4,096": 6, "steep rise": -2}.get(scenario, 1) * (during & guilty)
    columns = [
        Column("environment_id", environment, [f"env-{slot}" for slot in range(environments)], "environment"),
        *(Column(name, values) for name, values in drawn.items()),
        Column("terrain", terrain, TERRAINS),
        Column("robot", robot, [f"robot-{number}" for number in range(10)]),
        Column("task", hard.astype(int), ["easy", "hard"]),
    ]
    kind = "mix" if scenario == "mix" else "rate"
    verdict = "unexplained" if scenario == "at random" else "everywhere"
    return Case(Population(step, value, columns), first, first + width - 1, guilty, frozenset(names), kind, verdict)


def _wander(random: np.random.Generator, steps: int, count: int, memory: float) -> np.ndarray:
    """Series of unit variance that forget their past over `memory` steps."""
    kept = np.exp(-1 / memory)
    values = random.normal(size=(steps, count))
    for step in range(1, steps):
        values[step] = kept * values[step - 1] + np.sqrt(1 - kept**2) * values[step]
    return values
