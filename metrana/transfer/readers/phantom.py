"""The files of Phantom's TelemetryLogger: one JSON object for each finished episode."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale
from metrana.transfer.chunks import ABSENT, NO_TIME, milliseconds
from metrana.transfer.files.cells import Block
from metrana.transfer.files.text_files import as_float, leaves
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import Place

_Value = tuple[str, Scale, str | None, int, float]  # metric, scale, agent, step, value


def read(files: Sequence[Path], job: Job) -> None:
    for path in files:
        place, not_numbers = Place(path), set[str]()
        date_orders = ["month", "day"]
        environment = job.codebook.environment_code(place, None, path.stem)
        with Feed(job, place) as feed:
            for episode, (line, record) in enumerate(job.objects(path)):
                steps = record.get("steps")
                if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
                    raise place.error("this is not an episode of Phantom's telemetry: it has no list of steps", line)
                started = _start_time(record, place, line, date_orders)
                # The first entry is the reset.
                for metric, scale, agent, step, value in _values(steps[1:], not_numbers):
                    labels = () if agent is None else (("agent", agent),)
                    series = job.codebook.series_code(place, line, metric, scale, labels)
                    feed.append(series, environment, episode, step, episode, started, value, line)
        if not_numbers:
            place.warn(f"values that are not numbers are left out of {', '.join(map(repr, sorted(not_numbers)))}")


def _start_time(record: Mapping[str, Any], place: Place, line: int, date_orders: list[str]) -> int:
    """Phantom writes an ISO date. Any other form is read as a table's would be, or refused."""
    if (start := record.get("start")) is None:
        return NO_TIME
    with suppress(TypeError, ValueError):
        return milliseconds(datetime.fromisoformat(start).timestamp())
    cell = Block(place, ["start"], pd.DataFrame([str(start)]), np.array([line]), date_orders=date_orders)
    try:
        return int(cell.times(0)[0])
    except MetranaValidationError:
        cause = f"its start, {str(start)[:60]!r}, is not a clear time. Write it like 2024-01-31 12:00:00"
        raise place.error(cause, line) from None


def _values(steps: list[dict[str, Any]], not_numbers: set[str]) -> Iterator[_Value]:
    returns: defaultdict[str | None, float] = defaultdict(float)
    for index, step in enumerate(steps):
        for name, agent, entry in _entries(step):
            for metric, value in leaves(name, entry, into_lists=True):
                if isinstance(value, int | float):
                    yield metric, Scale.ENVIRONMENT_STEP, agent, index, as_float(value)
                    if metric == "reward" and agent is not None:
                        returns[agent] += as_float(value)
                elif value is not None and name != "info":
                    not_numbers.add(metric)
    for agent, total in returns.items():
        yield "episode_reward", Scale.EPISODE, agent, ABSENT, total
    yield "episode_length", Scale.EPISODE, None, ABSENT, float(len(steps))


def _entries(step: Mapping[str, Any]) -> Iterator[tuple[str, str | None, Any]]:
    for section, name in (("rewards", "reward"), ("infos", "info"), ("metrics", None)):
        if isinstance(entries := step.get(section), dict):
            for key, entry in sorted(entries.items()):
                yield (key, None, entry) if name is None else (name, key, entry)
