"""Time and peak memory of import and export as a file grows, beside pandas merely reading the same file."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ENVIRONMENTS, EPISODE_STEPS, ROLLOUT_STEPS = 64, 200, 128
_ROWS_PER_WRITE = 500_000
# Each task, and the file that it reads or writes. The imports must come before the exports.
TASKS = {
    "pandas reads CSV": "points.csv",
    "import CSV": "points.csv",
    "pandas reads Parquet": "points.parquet",
    "import Parquet": "points.parquet",
    "export CSV": "export.csv",
    "export Parquet": "export.parquet",
}


def measure(sizes: Sequence[int] = (1_000_000, 10_000_000), repeats: int = 1) -> list[dict[str, Any]]:
    """A record of `task`, `rows`, `seconds`, `cpu_seconds`, `peak_bytes` and `file_bytes` for each measurement.

    Each runs in a process of its own, on SQLite. Times leave out loading the libraries; the peak includes them.
    """
    records = []
    for rows in sizes:
        with tempfile.TemporaryDirectory(prefix="metrana-benchmark-") as folder:
            _in_subprocess("make files", folder, rows)
            for _ in range(repeats):
                for store in Path(folder).glob("*.db*"):
                    store.unlink()
                for task, name in TASKS.items():
                    figures, path = _in_subprocess(task, folder, rows), Path(folder, name)
                    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
                    records.append({"task": task, "rows": rows, **figures, "file_bytes": size})
    return records


def _in_subprocess(task: str, folder: str, rows: int) -> dict[str, float]:
    command = [sys.executable, __file__, task, folder, str(rows)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _make_files(folder: Path, rows: int) -> int:
    """A row for each step of each environment, in the order in which a trainer would write them."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    names = pa.array([f"env-{slot}" for slot in range(ENVIRONMENTS)])

    def part(start: int, stop: int) -> Any:
        tick, slot = np.divmod(np.arange(start, stop), ENVIRONMENTS)
        episode, env_step = np.divmod(tick + slot, EPISODE_STEPS)
        return pa.table(
            {
                "environment_id": names.take(slot),
                "episode": episode,
                "env_step": env_step,
                "rl_step": tick // ROLLOUT_STEPS,
                "timestamp": 1_700_000_000_000 + tick,
                "reward": rng.normal(size=len(tick)).astype(np.float32).astype(np.float64),
            }
        )

    schema = part(0, 1).schema
    with (
        pyarrow.csv.CSVWriter(str(folder / "points.csv"), schema) as text,
        pyarrow.parquet.ParquetWriter(folder / "points.parquet", schema) as columns,
    ):
        for start in range(0, rows, _ROWS_PER_WRITE):
            table = part(start, min(start + _ROWS_PER_WRITE, rows))
            text.write_table(table)
            columns.write_table(table)
    return rows


def _peak_bytes() -> int:
    # On Linux, ru_maxrss starts at the parent's peak.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _run_task(task: str, folder: Path, rows: int) -> dict[str, float]:
    import pandas as pd

    from metrana.transfer import export_runs, import_path

    path = folder / TASKS.get(task, "")
    actions: dict[str, Callable[[], int]] = {
        "make": lambda: _make_files(folder, rows),
        "pandas": lambda: len(pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)),
        "import": lambda: import_path(path, store=f"{path}.db", progress=False)[0].points,
        "export": lambda: (
            export_runs("points", path, store=folder / "points.csv.db", overwrite=True, progress=False)[0].points
        ),
    }
    wall, cpu = time.perf_counter(), time.process_time()
    handled = actions[task.split()[0]]()
    figures = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    if handled != rows:
        raise RuntimeError(f"{task} handled {handled:,} rows of {rows:,}")
    return {**figures, "peak_bytes": _peak_bytes()}


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(_run_task(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
    else:
        for record in measure():
            print("{task:22}{rows:>12,} rows{seconds:8.2f} s{cpu_seconds:8.2f} s of CPU".format(**record), end="")
            print(f"{record['peak_bytes'] / 1e6:8.0f} MB")
