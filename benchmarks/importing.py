"""Time and peak memory of import and export as a file grows, beside pandas reading the file."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes
from benchmarks.figures import Figure, print_table
from benchmarks.setting import Setting

SECTION = "transfer"
ENVIRONMENTS, EPISODE_STEPS, ROLLOUT_STEPS = 64, 200, 128
_ROWS_PER_WRITE = 500_000
# Each task, and the file that it reads or writes. The imports must come before the exports.
_TASKS = {
    "pandas reads CSV": "points.csv",
    "import CSV": "points.csv",
    "pandas reads Parquet": "points.parquet",
    "import Parquet": "points.parquet",
    "export CSV": "export.csv",
    "export Parquet": "export.parquet",
}


def run(setting: Setting) -> None:
    """Each task runs in a process of its own, on SQLite. Times leave out loading the libraries; peaks include them."""
    headings = ["Task", "Rows", "CPU seconds", "Peak MB"]
    rows = (row for size in (setting.points // 10, setting.points) for row in _rows(size, setting))
    print_table("Import and export", headings, rows)


def _rows(size: int, setting: Setting) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
        _make_files(Path(folder), size)
        for task in _TASKS:
            turns = [processes.call(_run_task, task, Path(folder), size) for _ in range(setting.repeats)]
            yield [task, f"{size:,}", *map(Figure, zip(*turns, strict=True))]


def _make_files(folder: Path, rows: int) -> None:
    """A row for each step of each environment, in the order in which a trainer would write them."""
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


def _run_task(task: str, folder: Path, rows: int) -> tuple[float, float]:
    import pandas as pd

    from metrana.transfer import export_runs, import_path

    path, handled = folder / _TASKS[task], []
    store = folder / f"store{'.csv' if task.startswith('export') else path.suffix}.db"
    for file in folder.glob(f"{store.name}*") if task.startswith("import") else ():
        file.unlink()
    actions: dict[str, Callable[[], int]] = {
        "pandas": lambda: len(pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)),
        "import": lambda: import_path(path, store=store, progress=False)[0].points,
        "export": lambda: export_runs("points", path, store=store, overwrite=True, progress=False)[0].points,
    }
    seconds = processes.cpu_seconds(lambda: handled.append(actions[task.split()[0]]()))
    if handled != [rows]:
        raise RuntimeError(f"{task} handled {handled[0]:,} rows of {rows:,}")
    return seconds, processes.peak_megabytes()
