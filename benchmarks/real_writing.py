"""Writing the steps and run-level points of real runs."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import sqlalchemy as sa

import metrana
from benchmarks import processes, product, real_shapes
from benchmarks.figures import Figure, print_table
from benchmarks.processes import WRITE_HEADINGS, write_rows
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import SHAPES, Workload
from metrana.query import QueryClient

SECTION = "writing"

_PACE = 20_000  # environment steps a second
_PACED_SECONDS = 30


def run(setting: Setting) -> None:
    shapes = {
        "`wide`": real_shapes.wide,
        "`wide`, through the vector wrapper": _wide_through_the_wrapper,
        "`many`": real_shapes.many,
        "`sweep`, 2,000 metrics": real_shapes.sweep_metrics,
    }
    rows = (row for name, writing in shapes.items() for row in write_rows(setting, name, writing))
    print_table("Writing, in microseconds of CPU time and bytes a point", WRITE_HEADINGS, rows)
    headings = ["Values", "Database", "Bytes"]
    print_table("Bytes a point on `ppo`, with timestamps", headings, _plain_sizes(setting))
    headings = ["Database", "Longest call, ms", "Most at risk, s", "Lost by kill -9, s", "Peak memory, MB"]
    rows = (_paced(setting, database) for database in DATABASES)
    print_table(f"`wide` at {_PACE:,} environment steps a second", headings, rows)


def _wide_through_the_wrapper(size: float) -> real_shapes.Prepared:
    """The reward and 19 entries of `info`, from a simulator that costs nothing and resets within the step."""
    import gymnasium

    from metrana.integrations.gymnasium import MetranaVectorWrapper

    data = real_shapes.Wide(real_shapes.wide_steps(size))
    episodes, keys = np.asarray(data.workload.episodes), real_shapes.WIDE_SERIES[1:]
    ends = np.diff(episodes, axis=0, append=episodes[-1:]) > 0

    class Simulator(gymnasium.vector.VectorEnv):
        num_envs = real_shapes.WIDE.environments

        def reset(self, **_: Any) -> Any:
            return None, {}

        def step(self, step: int) -> Any:
            rewards, *terms = data.values[step % len(data.values)]
            return None, rewards, ends[step], np.zeros_like(ends[step]), dict(zip(keys, terms, strict=True))

    def log(run: metrana.Run) -> None:
        options = {"steps_per_rl_step": real_shapes.WIDE.rollout_steps, "autoreset_mode": "SameStep", "strict": True}
        envs = MetranaVectorWrapper(Simulator(), run, info_keys=keys, **options)
        envs.reset()
        for step in range(data.workload.steps):
            envs.step(step)

    return data.points, log


_PLAIN_VALUES = {
    "constant": lambda noise: np.ones_like(noise),
    "boolean": lambda noise: noise > 0,
    "19 in 20 are zero": lambda noise: np.where(np.abs(noise) > 1.96, noise, np.float32(0)),
    "the same, with half of the zeros negative": lambda noise: noise * (np.abs(noise) > 1.96),
}


def _plain(name: str, size: float) -> real_shapes.Prepared:
    workload = Workload(SHAPES[0], int(5_000_000 * size))
    workload.values = _PLAIN_VALUES[name](workload.values)
    return workload.points, lambda run: product.log_timed(run, workload)


def _plain_sizes(setting: Setting) -> Iterator[list[object]]:
    for name in _PLAIN_VALUES:
        for database in DATABASES:
            written = processes.write(setting.new_store(database), functools.partial(_plain, name), setting.size)
            yield [name, database, Figure([written.size])]


def _log_paced(store: str, steps: int) -> None:
    """Prints when each call began and ended. It goes on until it is killed, or for twice as many steps."""
    data, interval = real_shapes.Wide(2 * steps), real_shapes.WIDE.environments / _PACE
    run, due = metrana.init(product.RUN, store=store), time.time()
    for step in range(2 * steps):
        time.sleep(max(due - time.time(), 0))
        began = time.time()
        data.log_step(run, step)
        print(began, time.time(), flush=True)
        due = max(due, began - interval) + interval  # a training does not hurry after a stall


def _paced(setting: Setting, database: str) -> list[object]:
    """What is at risk is the age of the oldest step that the store lacks, which is watched until the kill."""
    store, seconds = setting.new_store(database), max(_PACED_SECONDS * setting.size, 5)
    process = processes.start(_log_paced, store, round(seconds * _PACE / real_shapes.WIDE.environments))
    lines, seen, peak = [process.stdout.readline()], [], 0
    with QueryClient(store) as client, contextlib.closing(process.stdin):

        def stored_steps() -> int:
            with client.engine.connect() as connection:  # no episode ends within 500 steps
                return connection.scalar(sa.text("SELECT last_env_step + 1 FROM mt_streams LIMIT 1")) or 0

        deadline = time.time() + seconds
        while (now := time.time()) < deadline:
            seen.append((now, stored_steps()))
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.05)
        process.kill()
        killed_at = time.time()
        process.wait()
        seen.append((killed_at, stored_steps()))
    began, ended = np.loadtxt([*lines, *process.stdout], ndmin=2).T
    ages = [now - ended[steps] if steps < len(ended) else 0 for now, steps in seen]
    figures = (ended - began).max() * 1000, max(ages), ages[-1], peak / 1e6
    return [database, *(Figure([figure]) for figure in figures)]
