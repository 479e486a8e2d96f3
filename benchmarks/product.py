"""A workload logged to metrana. Each time runs from the first call until the data is committed."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sqlalchemy as sa

import metrana
from benchmarks.workloads import Workload
from metrana.query import QueryClient, RLStepRange

RUN = "benchmark"
_STEP_MILLIS = 10


def log_bulk(run: metrana.Run, workload: Workload) -> None:
    if workload.shape.rollout_steps == 1:  # a rollout is then one [M] call
        log_live(run, workload)
        return
    ids = workload.ids
    for rl_step, values, episodes in workload.rollouts():
        run.log_rl_environment_step("reward", values, rl_step, episode=episodes, env_id=ids)


def log_live(run: metrana.Run, workload: Workload) -> None:
    ids, rollout = workload.ids, workload.shape.rollout_steps
    if len(ids) == 1:
        pairs = zip(workload.values[:, 0].tolist(), workload.episodes[:, 0].tolist(), strict=True)
        for step, (value, episode) in enumerate(pairs):
            run.log_rl_environment_step("reward", value, step // rollout, episode=episode, env_id="env-0")
    else:
        for step, (values, episodes) in enumerate(zip(workload.values, workload.episodes, strict=True)):
            run.log_rl_environment_step("reward", values, step // rollout, episode=episodes, env_id=ids)


def log_timed(run: metrana.Run, workload: Workload, steps_per_flush: int | None = None) -> None:
    """Live calls with the clock of a real training, since a benchmark's own would repeat each millisecond."""
    rollout = workload.shape.rollout_steps
    clock = int(time.time() * 1000) + np.random.default_rng(0).integers(1, 2 * _STEP_MILLIS, workload.steps).cumsum()
    for step, (values, episodes, now) in enumerate(
        zip(workload.values, workload.episodes, clock.tolist(), strict=True)
    ):
        run.log_rl_environment_step(
            "reward", values, step // rollout, episode=episodes, env_id=workload.ids, timestamp=now
        )
        if steps_per_flush and step % steps_per_flush == 0:
            run.flush()


def write(store: str, workload: Workload, log: Callable[[metrana.Run, Workload], None]) -> float:
    with metrana.init(RUN, store=store) as run:
        start = time.perf_counter()
        log(run, workload)
        run.flush()
        elapsed = time.perf_counter() - start
    with QueryClient(store) as client:
        counts = client.aggregate_rl_env_series(
            RUN, "reward(scale=ENVIRONMENT_STEP):count", RLStepRange(), aggregations=["sum"], buckets_count=1
        )
    if counts["sum"].sum() != workload.points:
        raise RuntimeError(f"{store} holds {counts['sum'].sum()} points of {workload.points}")
    return elapsed


def stored_bytes(store: str) -> int:
    if "://" not in store:
        return sum(path.stat().st_size for path in Path(store).parent.glob(Path(store).name + "*") if path.is_file())
    tables = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = current_schema()"
    with QueryClient(store) as client, client.engine.connect() as connection:
        return int(connection.scalar(sa.text(tables)))
