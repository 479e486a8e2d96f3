"""Whole rollouts written and then aggregated, against a plain table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psycopg

from benchmarks import plain_table, product
from benchmarks.figures import Figure, digits, print_table, ratio, repeated, seconds
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import Workload
from metrana.query import EpisodeRange, QueryClient, RLStepRange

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
        print_table(title, ["Shape", "Axis", *headings, "Parquet with DuckDB"], rows)


def _aggregates(
    setting: Setting, stores: list[str], plain: Path, parquet: Path, buckets: int | None
) -> Iterator[list[object]]:
    for axis in _AXES:
        own, curves = zip(*(_own_aggregate(setting, store, axis, buckets) for store in stores), strict=True)
        width = curves[0].attrs["grid"]["width"]
        table, expected = _plain_aggregate(setting, plain, plain_table.statements(axis, width))
        for curve in curves:
            np.testing.assert_allclose(curve.reset_index().to_numpy(float), expected, rtol=1e-7, atol=1e-9)
        duck = repeated(lambda: plain_table.aggregate_parquet(parquet, axis, width), setting.repeats)  # noqa: B023
        yield [f"`{axis}`", *(f.times(1e3) for f in (*own, table)), ratio(table, own[0]), digits(duck.median * 1e3)]


def _own_aggregate(setting: Setting, store: str, axis: str, buckets: int | None) -> tuple[Figure, object]:
    curves = []
    with QueryClient(store, max_points=setting.points) as client:

        def ask() -> None:
            summary = "reward(scale=ENVIRONMENT_STEP):avg"
            curves.append(client.aggregate_rl_env_series(product.RUN, summary, _AXES[axis], buckets_count=buckets))

        return repeated(ask, setting.repeats + 2, patience=5), curves[-1]


def _plain_aggregate(setting: Setting, plain: Path, statements: list[str]) -> tuple[Figure, object]:
    results = []

    def ask(statement: str) -> float:
        return seconds(lambda: results.append(plain_table.aggregate(plain, statement)))

    first, fastest = min((ask(statement), statement) for statement in statements)
    samples = [first]
    while len(samples) < setting.repeats and sum(samples) < 6:
        samples.append(ask(fastest))
    return Figure(samples), results[-1]
