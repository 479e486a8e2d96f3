"""Points as one long CSV file."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from metrana.model.series import Scale
from metrana.transfer import safe_csv
from metrana.transfer.contents import Contents
from metrana.transfer.points import ABSENT, Catalog, Chunk, split_by

HEADER = (
    "run", "metric", "scale", "labels", "environment_id", "episode", "env_step", "step", "rl_step", "timestamp_ms",
    "value",
)  # fmt: skip
_ROWS_PER_WRITE = 50_000


def write_csv(runs: Sequence[Contents], path: Path, advance: Callable[[int], object]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(safe_csv.format_row(HEADER))
        for run in runs:
            catalog = Catalog()
            for chunk in run.points(catalog):
                file.writelines(_texts(run.name, chunk, catalog))
                advance(len(chunk))


def _texts(run: str, chunk: Chunk, catalog: Catalog) -> Iterator[str]:
    """Each name is guarded once, and the numbers need no guard."""
    environments = np.array([*map(safe_csv.format_cell, catalog.environments.keys), ""], dtype=object)
    for code, points in split_by(chunk, chunk["series"]):
        identity = catalog.series.keys[code].identity
        names = (run, identity.metric, identity.scale.value, identity.labels_json if identity.labels else "")
        start = safe_csv.format_row(names)[:-1].replace("%", "%%")
        fields = [name for name in ("episode", "step") if points[name][0] != ABSENT]
        episode = "%d" if "episode" in fields else ""
        steps = {Scale.ML_STEP: ",%d", Scale.EPISODE: ",", Scale.ENVIRONMENT_STEP: "%d,"}[identity.scale]
        template = f"{start},%s,{episode},{steps},%d,%d,%r\n"
        for first in range(0, len(points), _ROWS_PER_WRITE):
            part = points[first : first + _ROWS_PER_WRITE]
            numbers = (part[name].tolist() for name in (*fields, "rl_step", "timestamp", "value"))
            yield "".join(map(template.__mod__, zip(environments[part["environment"]].tolist(), *numbers, strict=True)))
