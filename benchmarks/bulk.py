"""Whole rollouts written and then aggregated, against a plain table."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg

from benchmarks import plain_table, product
from benchmarks.figures import Figure, print_table, ratio, seconds
from benchmarks.processes import cpu_seconds
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import Workload
from metrana.query import EpisodeRange, QueryClient, RLStepRange

SECTION = "bulk"

_BUCKETS = 200
_AXES = {"episode": EpisodeRange(), "rl_step": RLStepRange()}


def run(setting: Setting) -> None:
    writes: list[list[object]] = []
    aggregates: dict[int | None, list[list[object]]] = {_BUCKETS: [], None: []}
    for shape in setting.shapes:
        workload = Workload(shape, setting.points)
        samples: list[list[float]] = []
        for _ in range(setting.repeats):
            stores, plain = [setting.new_store(database) for database in DATABASES], setting.new_path()
            own = [product.write(store, workload, product.log_bulk) for store in stores]
            samples.append([*own, plain_table.write(plain, workload)])
        times = [Figure(column).times(1e9 / workload.points) for column in zip(*samples, strict=True)]
        writes.append([f"`{shape.name}`", *times, ratio(times[2], times[0])])
        with psycopg.connect(stores[1], autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")  # as autovacuum does within a minute
        parquet = setting.new_path()
        plain_table.write_parquet(parquet, workload)
        for buckets, rows in aggregates.items():
            rows += [[f"`{shape.name}`", *row] for row in _aggregates(setting, stores, plain, parquet, buckets)]
    headings = [*DATABASES, "Plain table", "Plain / SQLite"]
    print_table("Bulk writes, in nanoseconds a point", ["Shape", *headings], writes)
    for buckets, rows in aggregates.items():
        title = (
            f"Aggregate of the whole run {f'in {buckets} buckets' if buckets else 'with no buckets'}, in milliseconds"
        )
        print_table(title, ["Shape", "Axis", "Time", *headings, "Parquet with DuckDB", "DuckDB / SQLite"], rows)


def _aggregates(
    setting: Setting, stores: list[str], plain: Path, parquet: Path, buckets: int | None
) -> Iterator[list[object]]:
    with ExitStack() as stack:
        clients = [stack.enter_context(QueryClient(store, max_points=setting.points)) for store in stores]
        for axis in _AXES:
            own = [partial(_own_aggregate, client, axis, buckets) for client in clients]
            curves = [ask() for ask in own]
            width = curves[0].attrs["grid"]["width"]
            statement, expected = _fastest_statement(plain, plain_table.statements(axis, width))
            for curve in curves:
                np.testing.assert_allclose(curve.reset_index().to_numpy(float), expected, rtol=1e-7, atol=1e-9)
            peers = [
                partial(plain_table.aggregate, plain, statement),
                partial(plain_table.aggregate_parquet, parquet, axis, width),
            ]
            turns = [[_elapsed_and_cpu(ask) for ask in (*own, *peers)] for _ in range(setting.repeats + 2)]
            # DuckDB uses every core, so neither time tells all.
            for clock, by_side in zip(("elapsed", "CPU"), np.array(turns).T, strict=True):
                *times, duck = (Figure(samples.tolist()).times(1e3) for samples in by_side)
                yield [f"`{axis}`", clock, *times, ratio(times[2], times[0]), duck, ratio(duck, times[0])]


def _elapsed_and_cpu(action: Callable[[], object]) -> tuple[float, float]:
    elapsed: list[float] = []
    cpu = cpu_seconds(lambda: elapsed.append(seconds(action)))
    return elapsed[0], cpu


def _own_aggregate(client: QueryClient, axis: str, buckets: int | None) -> pd.DataFrame:
    summary = "reward(scale=ENVIRONMENT_STEP):avg"
    return client.aggregate_rl_env_series(product.RUN, summary, _AXES[axis], buckets_count=buckets)


def _fastest_statement(plain: Path, statements: list[str]) -> tuple[str, object]:
    """The statement, and its result."""
    results = {}

    def ask(statement: str) -> None:
        results[statement] = plain_table.aggregate(plain, statement)

    fastest = min(statements, key=lambda statement: seconds(partial(ask, statement)))
    return fastest, results[fastest]
