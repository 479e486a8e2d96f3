"""Points as one long CSV file."""

from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from metrana.model.series import Scale
from metrana.transfer.chunks import ABSENT, Codebook, split_by
from metrana.transfer.safe_csv import guard, guarded_lines
from metrana.transfer.whole_runs.contents import Contents

_HEADER = "run,metric,scale,labels,environment_id,episode,env_step,step,rl_step,timestamp_ms,value\n"


def write_csv(runs: Sequence[Contents], path: Path, advance: Callable[[int], object]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(_HEADER)
        for run in runs:
            codebook = Codebook()
            for chunk in run.points(codebook):
                environments = np.array([*map(guard, codebook.environments.keys), ""], dtype=object)
                for code, points in split_by(chunk, chunk["series"]):
                    series = codebook.series.keys[code].identity
                    names = (run.name, series.metric, series.scale.value, series.labels_json if series.labels else "")
                    episode, step = (
                        repeat("") if points[name][0] == ABSENT else points[name].tolist()
                        for name in ("episode", "step")
                    )
                    steps = (repeat(""), step) if series.scale is Scale.ML_STEP else (step, repeat(""))
                    numbers = (points[name].tolist() for name in ("rl_step", "timestamp", "value"))
                    start = [*map(repeat, map(guard, names)), environments[points["environment"]].tolist()]
                    file.writelines(guarded_lines(zip(*start, episode, *steps, *numbers, strict=False)))
                advance(len(chunk))
