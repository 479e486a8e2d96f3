"""A Ray Tune trial's folder: `result.json` or `progress.csv`, and `params.json`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.limits import MAX_POSITION
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.transfer.block import Block
from metrana.transfer.delimited import normal_name
from metrana.transfer.job import Job
from metrana.transfer.json_stream import json_objects, looks_like_json
from metrana.transfer.points import ABSENT, NO_TIME
from metrana.transfer.problems import Place
from metrana.transfer.readers.scalars import Pending, as_float, leaves, milliseconds
from metrana.transfer.sorting import sorter
from metrana.transfer.text import peek

ITERATION = "training_iteration"
# RLlib's count of sampled steps, newest spelling first.
_STEP_COUNTS = (
    "num_env_steps_sampled_lifetime",
    "env_runners/num_env_steps_sampled_lifetime",
    "num_env_steps_sampled",
    "timesteps_total",
)
_NOT_RESULTS = ("config", "done", "trial_id", "experiment_id", "experiment_tag", "date", "hostname", "node_ip")
_OWN_KEYS = (ITERATION, "timestamp", "time_total_s", "time_this_iter_s", *_STEP_COUNTS)
_NEARLY_A_NUMBER = re.compile(r"\(?-?\d[\d.,]*\)?\s*[-%a-z]{0,4}")

_Result = tuple[int, dict[str, float]]  # a line, and its numbers by key


def read(files: Sequence[Path], job: Job) -> None:
    for path in files:
        place, target = Place(str(path)), job.target()
        if path.name == "progress.csv" and target.ledger("result.json", place).known:
            place.warn("left out: the run has been imported from result.json, which holds more")
            continue
        is_json = path.suffix.lower() == ".json" or looks_like_json(peek(path))
        params = path.with_name("params.json")
        if params.is_file():
            target.set_config(_first_object(params, job), Place(str(params)))
        results = _json_results(path, job, with_config=not params.is_file()) if is_json else _csv_results(path, job)
        _store_results(results, path, job)


def _first_object(path: Path, job: Job) -> dict[str, Any]:
    return next((value for _, value in json_objects(job.text(path, counted=False), Place(str(path)))), {})


def _json_results(path: Path, job: Job, *, with_config: bool) -> Iterator[_Result]:
    place = Place(str(path))
    for line, result in json_objects(job.text(path), place):
        if with_config and isinstance(result.get("config"), dict):
            job.target().set_config(result["config"], place)
            with_config = False
        entries = leaves("", {key: result[key] for key in result if key not in _NOT_RESULTS}, into_lists=False)
        yield line, {key: as_float(value) for key, value in entries if type(value) in (int, float)}


def _csv_results(path: Path, job: Job) -> Iterator[_Result]:
    table = job.delimited(path, lambda cells: ITERATION in map(normal_name, cells))
    if not table.header:
        if table.preamble.strip():
            raise table.place.error(f"it has no header with the column {ITERATION!r}")
        return
    names = [normal_name(key) if normal_name(key) in _OWN_KEYS else key for key in table.header]
    ignored = [index for index, key in enumerate(names) if not key or normal_name(key).split("/")[0] in _NOT_RESULTS]
    for block in table.blocks(ignored):
        wanted = (index for index in range(len(names)) if index not in ignored and _holds_numbers(block, index))
        columns = {names[index]: block.numbers(index) for index in wanted}
        for row, line in enumerate(block.lines.tolist()):
            yield line, {key: float(values[row]) for key, (values, present) in columns.items() if present[row]}


def _holds_numbers(block: Block, column: int) -> bool:
    """Flags, lists and text are no results here either, though the CSV does not mark them as the JSON does."""
    cells = [str(cell).strip().lower() for cell in block.frame[column].dropna()]
    if set(cells) <= {"true", "false"}:
        return False
    if not block.holds_only_text(column):
        return True
    if any(_NEARLY_A_NUMBER.fullmatch(cell) for cell in cells):
        block.place.warn(f"column {block.header[column]!r} is left out: its cells are not plain numbers")
    return False


def _store_results(results: Iterator[_Result], path: Path, job: Job) -> None:
    place, target = Place(str(path)), job.target()
    ledger = target.ledger(path.name, place)
    pending = Pending()
    last_iteration, last_time, rewind_to = -1, None, None

    def flush() -> None:
        nonlocal rewind_to
        chunk = pending.drain()
        fresh = ledger.fresh(chunk, job.catalog.portable(chunk))
        # An import that had any of these points has made this rewind already.
        if rewind_to is not None and len(fresh) == len(chunk):
            target.rewind(rewind_to)
        rewind_to = None
        with sorter() as staged:
            staged.add(fresh)
            job.store(staged, place, "replace")

    for line, numbers in results:
        iteration = _iteration(numbers, place, line)
        # Tune can write a trial's last result twice.
        elapsed = numbers.get("time_total_s")
        if iteration < last_iteration or (iteration == last_iteration and (elapsed is None or elapsed != last_time)):
            flush()
            rewind_to = iteration - 1
        last_iteration, last_time = iteration, elapsed
        timestamp = milliseconds(numbers.get("timestamp"))
        if timestamp != NO_TIME and elapsed is not None and np.isfinite(elapsed):
            target.began_by(timestamp - round(elapsed * 1000))
        if count := next((key for key in _STEP_COUNTS if key in numbers), None):
            numbers.setdefault(TOTAL_ENV_STEPS, numbers[count])
        for key, value in sorted(numbers.items()):
            series = job.catalog.series_code(place, line, key, Scale.ML_STEP)
            pending.append((series, ABSENT, ABSENT, iteration, iteration, timestamp, value, line))
        if pending.is_full:
            flush()
    flush()
    ledger.save(job.origin)


def _iteration(numbers: Mapping[str, float], place: Place, line: int) -> int:
    iteration = numbers.get(ITERATION, np.nan)
    if not (0 <= iteration <= MAX_POSITION and iteration.is_integer()):
        raise place.error(f"this result has no whole number from 0 to 2^53 under {ITERATION!r}", line)
    return int(iteration)
