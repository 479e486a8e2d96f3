"""Where an export may be written, and the export of points as one long CSV file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale
from metrana.store.location import StoreLocation
from metrana.transfer.chunks import ABSENT, Codebook, split_by
from metrana.transfer.problems import Advance, option
from metrana.transfer.safe_csv import format_row
from metrana.transfer.whole_runs import archive
from metrana.transfer.whole_runs.contents import Contents

_HEADER = "run,metric,scale,labels,environment_id,episode,env_step,step,rl_step,timestamp_ms,value\n"
_ROWS_PER_WRITE = 5_000  # more rows make fewer calls, and a longer string in memory
_STEPS = {Scale.ML_STEP: ",%d", Scale.EPISODE: ",", Scale.ENVIRONMENT_STEP: "%d,"}  # under env_step and step


def check_free(target: Path, overwrite: bool, location: StoreLocation) -> None:
    if target.is_dir() and not set(os.listdir(target)) <= archive.FILE_NAMES:
        raise MetranaValidationError(f"{target} is a folder with other files. Name a new one, such as runs.parquet")
    if target.exists() and not (target.is_dir() or target.is_file()):
        raise MetranaValidationError(f"{target} is not a regular file")
    if location.path is not None and target.resolve() == location.path.resolve():
        raise MetranaValidationError(f"{target} is the store itself")
    if not overwrite and (target.is_file() or (target.is_dir() and os.listdir(target))):
        raise MetranaValidationError(f"{target} exists. To replace it, use {option('--overwrite', 'overwrite=True')}")


def write_csv(runs: Sequence[Contents], path: Path, advance: Advance) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(_HEADER)
        for run in runs:
            codebook, names = Codebook(), list[str]()
            for chunk in run.points(codebook):
                # The numbers need no quotes, so the CSV writer sees each name only once.
                names += (format_row([name, ""])[:-1] for name in codebook.environments.keys[len(names) :])
                environments = np.array([*names, ","], dtype=object)
                for code, points in split_by(chunk, chunk["series"]):
                    key = codebook.series.keys[code].identity
                    start = format_row([run.name, key.metric, key.scale.value, key.labels_json if key.labels else ""])
                    fields = [name for name in ("episode", "step") if points[name][0] != ABSENT]
                    place = f"{'%d' * ('episode' in fields)},{_STEPS[key.scale]}"
                    line = f"{start[:-1].replace('%', '%%')},%s{place},%d,%d,%r\n"
                    for part in np.array_split(points, len(points) // _ROWS_PER_WRITE + 1):
                        numbers = (part[name] for name in (*fields, "rl_step", "timestamp", "value"))
                        cells = np.stack([environments[part["environment"]], *numbers], axis=1, dtype=object)
                        file.write(line * len(part) % tuple(cells.ravel().tolist()))
                advance(len(chunk))
