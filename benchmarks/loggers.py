"""The peers of live logging, each in its fastest documented mode. This runs in the peers' own environment.

`python -m benchmarks.loggers NAME ENVIRONMENTS SECONDS REPEATS MOST_POINTS` prints each repeat's seconds for a point.
"""

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

NAMES = ("trackio", "mlflow", "tensorboardX")
_NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_MLFLOW_BATCH = 1000  # its limit


def _trackio(folder: Path, keys: list[str], values: np.ndarray) -> float:
    """One dict for each step, which its background thread stores as one row."""
    import trackio

    project = folder.name
    trackio.init(project, embed=False, auto_log_gpu=False, auto_log_cpu=False, capture_console=False)
    start = time.perf_counter()
    for step, row in enumerate(values):
        trackio.log(dict(zip(keys, row.tolist(), strict=True)), step=step)
    trackio.finish()
    elapsed = time.perf_counter() - start
    with contextlib.closing(sqlite3.connect(folder.parent / f"{project}.db")) as connection:
        if connection.execute("SELECT count(*) FROM metrics").fetchone()[0] != len(values):
            raise RuntimeError("Trackio did not store every step")
    return elapsed


def _mlflow(folder: Path, keys: list[str], values: np.ndarray) -> float:
    """Full batches to a SQLite backend, gathered across steps."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    run = client.create_run(client.create_experiment("benchmark", str(folder))).info.run_id
    start, pending = time.perf_counter(), []
    for step, row in enumerate(values):
        now = int(time.time() * 1000)
        pending += [Metric(key, value, now, step) for key, value in zip(keys, row.tolist(), strict=True)]
        while len(pending) >= _MLFLOW_BATCH:
            client.log_batch(run, pending[:_MLFLOW_BATCH])
            del pending[:_MLFLOW_BATCH]
    client.log_batch(run, pending)
    return time.perf_counter() - start


def _tensorboardx(folder: Path, keys: list[str], values: np.ndarray) -> float:
    """`add_scalar`, with a queue so long that the caller seldom waits."""
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(str(folder), max_queue=10_000)
    start = time.perf_counter()
    for step, row in enumerate(values):
        for key, value in zip(keys, row.tolist(), strict=True):
            writer.add_scalar(key, value, step)
    writer.close()
    return time.perf_counter() - start


def measure(name: str, environments: int, seconds: float, repeats: int, most_points: int) -> list[float]:
    log: Callable[[Path, list[str], np.ndarray], float] = globals()[f"_{name.lower()}"]
    keys = [f"env-{slot}/reward" for slot in range(environments)]
    with tempfile.TemporaryDirectory(prefix="metrana-benchmark-") as root, contextlib.redirect_stdout(sys.stderr):
        os.environ.update(_NO_TELEMETRY, TRACKIO_DIR=root)

        def per_step(steps: int) -> float:
            values = np.random.default_rng(0).standard_normal((steps, environments), dtype=np.float32)
            return log(Path(tempfile.mkdtemp(prefix="run", suffix="x", dir=root)), keys, values) / steps

        # Short trials find how many steps fill the time.
        most, steps = max(most_points // environments, 1), max(2000 // environments, 1)
        while (cost := per_step(steps)) * steps < 0.7 and steps < most:
            steps *= 4
        steps = min(max(int(seconds / cost), 1), most)
        return [per_step(steps) / environments for _ in range(repeats)]


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))))
