"""The peers of bulk writes and aggregates: one indexed SQLite row for each point, and Parquet read by DuckDB."""

import itertools
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.workloads import Workload

_POINTS_PER_TRANSACTION = 500_000


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    for setting in ("journal_mode = WAL", "synchronous = NORMAL", "cache_size = -262144", "mmap_size = 2147418112"):
        connection.execute(f"PRAGMA {setting}")
    return connection


def _columns(workload: Workload, part: slice, env_steps: np.ndarray) -> dict[str, np.ndarray]:
    """Each environment's points together, the order that is kindest to the index."""
    values = workload.values[part]
    rl_step = np.arange(workload.steps)[part] // workload.shape.rollout_steps
    return {
        "environment": np.repeat(np.arange(values.shape[1]), len(values)),
        "episode": workload.episodes[part].T.ravel(),
        "env_step": env_steps[part].T.ravel(),
        "rl_step": np.tile(rl_step, values.shape[1]),
        "value": values.T.ravel(),
    }


def write(path: Path, workload: Workload) -> float:
    env_steps, steps = workload.env_steps(), max(_POINTS_PER_TRANSACTION // workload.shape.environments, 1)
    with closing(_connect(path)) as connection:
        connection.execute(
            "CREATE TABLE points (series INTEGER, timestamp INTEGER, environment INTEGER, episode INTEGER, "
            "env_step INTEGER, rl_step INTEGER, value REAL)"
        )
        connection.execute("CREATE INDEX position ON points (series, environment, episode, env_step)")
        start = time.perf_counter()
        for first in range(0, workload.steps, steps):
            columns = [
                column.tolist() for column in _columns(workload, slice(first, first + steps), env_steps).values()
            ]
            now = itertools.repeat(int(time.time() * 1000))
            connection.execute("BEGIN")
            connection.executemany("INSERT INTO points VALUES (1, ?, ?, ?, ?, ?, ?)", zip(now, *columns, strict=False))
            connection.execute("COMMIT")
        return time.perf_counter() - start


def write_parquet(path: Path, workload: Workload) -> None:
    pyarrow.parquet.write_table(pa.table(_columns(workload, slice(None), workload.env_steps())), path)


def _curve(cells: str) -> str:
    return f"SELECT x, avg(value), count(*) FROM ({cells}) GROUP BY x ORDER BY x"


def statements(axis: str, width: int) -> list[str]:
    """Ways to write the aggregate, of which the fastest counts."""
    bucket = axis if width == 1 else f"{axis} / {width} * {width}"
    scanned = (
        f"SELECT {bucket} AS x, avg(value) AS value FROM points NOT INDEXED WHERE series = 1 GROUP BY x, environment"
    )
    if axis != "episode":
        return [_curve(scanned)]
    # The index gives each episode's points together, so only episodes are sorted.
    episodes = (
        "SELECT environment, episode, sum(value) AS total, count(*) AS n FROM points WHERE series = 1 GROUP BY 1, 2"
    )
    indexed = f"SELECT {bucket} AS x, sum(total) / sum(n) AS value FROM ({episodes}) GROUP BY x, environment"
    return [_curve(indexed), _curve(scanned)]


def aggregate(path: Path, statement: str) -> list[tuple[int, float, int]]:
    with closing(_connect(path)) as connection:
        return connection.execute(statement).fetchall()


def aggregate_parquet(path: Path, axis: str, width: int) -> dict[str, np.ndarray]:
    cells = f"SELECT {axis} // {width} * {width} AS x, avg(value) AS value FROM read_parquet(?) GROUP BY x, environment"
    with duckdb.connect() as connection:
        return connection.execute(_curve(cells), [str(path)]).fetchnumpy()
