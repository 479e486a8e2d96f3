"""Five shapes of real runs. Each takes a size, 1 being the full one.

All but `sweep` are a `processes.Writing`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

import metrana
from benchmarks.workloads import Shape, Workload

Prepared = tuple[int, Callable[[metrana.Run], None]]

WIDE = Shape("wide", 4096, 1000, 24)
WIDE_SERIES = ["reward", *(f"term_{number}" for number in range(19))]
_WIDE_RL_STEPS = 10


class Wide:
    """20 series of float32 noise in 4,096 environments. The values repeat every RL step, to save memory."""

    def __init__(self, steps: int) -> None:
        self.workload = Workload(WIDE, steps * WIDE.environments)
        shape = (WIDE.rollout_steps, len(WIDE_SERIES), WIDE.environments)
        self.values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        self.points = self.workload.points * len(WIDE_SERIES)

    def log_step(self, run: metrana.Run, step: int) -> None:
        rl_step, within = divmod(step, WIDE.rollout_steps)
        values = dict(zip(WIDE_SERIES, self.values[within], strict=True))
        run.log_rl_environment_step(
            values, None, rl_step, episode=self.workload.episodes[step], env_id=self.workload.ids
        )


def wide_steps(size: float) -> int:
    return WIDE.rollout_steps * max(round(_WIDE_RL_STEPS * size), 1)


def wide(size: float) -> Prepared:
    """One mapping a step, for 20 million points."""
    data = Wide(wide_steps(size))

    def log(run: metrana.Run) -> None:
        for step in range(data.workload.steps):
            data.log_step(run, step)

    return data.points, log


def episodes(size: float) -> Prepared:
    """A million one-step episodes in 256 environments: a reward and three EPISODE points each."""
    workload = Workload(Shape("episodes", 256, 1, 16), int(1_000_000 * size))
    ids, ones = workload.ids, np.ones(256)

    def log(run: metrana.Run) -> None:
        for number, name in enumerate(ids):
            run.log_env_attributes(name, {"task": f"task-{number % 8}", "difficulty": number / 256}, 0)
        for episode, rewards in enumerate(workload.values):
            run.log_rl_environment_step("reward", rewards, episode // 16, episode=episode, env_id=ids)
            results = {"episode_reward": rewards, "episode_length": ones, "terminated": ones}
            run.log_rl_episode(results, None, episode // 16, episode=episode, env_id=ids)

    return 4 * workload.points, log


def randomised(size: float) -> Prepared:
    """100,000 episodes in 1,000 environments, each with a return and 10 attributes of its own. It counts attributes."""
    ids, rng = [f"env-{slot}" for slot in range(1000)], np.random.default_rng(0)
    drawn = [
        {
            **{f"physics/p{number}": rng.uniform(size=len(ids)) for number in range(8)},
            "seed": rng.integers(2**31, size=len(ids)),
            "terrain": rng.choice(["flat", "slope", "stairs", "gravel"], len(ids)),
        }
        for _ in range(max(int(100 * size), 1))
    ]

    def log(run: metrana.Run) -> None:
        for episode, attributes in enumerate(drawn):
            run.log_env_attributes(ids, attributes, episode)
            run.log_rl_episode("episode_reward", attributes["physics/p0"], episode, episode=episode, env_id=ids)

    return 10 * len(ids) * len(drawn), log


def many(size: float) -> Prepared:
    """One reward a step in 100,000 environments, for one RL step of 24 steps."""
    shape = replace(WIDE, name="many", environments=max(int(100_000 * size), 1))
    workload = Workload(shape, shape.environments * shape.rollout_steps)

    def log(run: metrana.Run) -> None:
        for values, numbers in zip(workload.values, workload.episodes, strict=True):
            run.log_rl_environment_step("reward", values, 0, episode=numbers, env_id=workload.ids)

    return workload.points, log


def sweep_metrics(size: float) -> Prepared:
    """The sweep's one run of 2,000 run-level metrics, for 250 steps."""
    names = [f"layer_{number // 10}/statistic_{number % 10}" for number in range(2000)]
    values = np.random.default_rng(0).standard_normal((max(int(250 * size), 1), len(names)))

    def log(run: metrana.Run) -> None:
        for step, row in enumerate(values):
            run.log(dict(zip(names, row.tolist(), strict=True)), step=step)

    return values.size, log


def sweep(store: str, size: float) -> list[str]:
    """Write 1,000 runs of 200 episodes, each with 30 attributes, in 10 experiments. Returns their names."""
    rng, ids = np.random.default_rng(0), [f"env-{slot}" for slot in range(4)]
    names = [f"run-{number}" for number in range(max(int(1000 * size), 2))]
    for number, name in enumerate(names):
        config = {"seed": number, "group": number % 10, **{f"p{index}": rng.uniform() for index in range(28)}}
        with metrana.init(name, store=store, experiment_name=f"experiment-{number % 10}", config=config) as run:
            for episode in range(50):
                run.log_rl_episode("episode_reward", rng.normal(episode, 1, 4), episode, episode=episode, env_id=ids)
    return names
