"""A Ray Tune trial's folder: `result.json` or `progress.csv`, and `params.json`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.limits import MAX_POSITION
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.transfer import numerals
from metrana.transfer.delimited import normal_name
from metrana.transfer.job import Job
from metrana.transfer.json_stream import json_objects
from metrana.transfer.points import ABSENT, NO_TIME
from metrana.transfer.problems import Place
from metrana.transfer.readers.scalars import Pending, as_float, leaves, milliseconds
from metrana.transfer.sorting import sorter
from metrana.transfer.text import peek, text_blocks

ITERATION = "training_iteration"
# RLlib's count of sampled steps, newest spelling first.
_STEP_COUNTS = (
    "num_env_steps_sampled_lifetime",
    "env_runners/num_env_steps_sampled_lifetime",
    "num_env_steps_sampled",
    "timesteps_total",
)
_NOT_RESULTS = ("config", "done", "trial_id", "experiment_id", "experiment_tag", "date", "hostname", "node_ip")

_Result = tuple[int, dict[str, float]]  # a line, and its numbers by key


def read(files: Sequence[Path], job: Job) -> None:
    for path in files:
        place = Place(str(path))
        config: dict[str, Any] = {}
        if path.name == "progress.csv" and job.target().ledger("result.json", place).known:
            place.warn("left out: the run has been imported from result.json, which holds more")
            continue
        is_json = path.suffix.lower() != ".csv" and peek(path).lstrip()[:1] in "{["
        _store_results(_json_results(path, job, config) if is_json else _csv_results(path, job), path, job)
        params = path.with_name("params.json")
        if params.is_file():
            place = Place(str(params))
            objects = json_objects(text_blocks(params, job.options.encoding, lambda _: None), place)
            config = next((value for _, value in objects), config)
        job.target().set_config(config, place)


def _json_results(path: Path, job: Job, config: dict[str, Any]) -> Iterator[_Result]:
    for line, result in json_objects(job.text(path), Place(str(path))):
        if isinstance(result.get("config"), dict):
            config.update(result["config"])
        entries = leaves("", {key: result[key] for key in result if key not in _NOT_RESULTS}, into_lists=False)
        yield line, {key: as_float(value) for key, value in entries if type(value) in (int, float)}


def _csv_results(path: Path, job: Job) -> Iterator[_Result]:
    table = job.delimited(path, lambda cells: ITERATION in map(normal_name, cells))
    if not table.header:
        if table.preamble.strip():
            raise table.place.error(f"it has no header with the column {ITERATION!r}")
        return
    names = [normal_name(key) if normal_name(key) in (ITERATION, "timestamp") else key for key in table.header]
    ignored = [index for index, key in enumerate(names) if not key or key.lower().split("/")[0] in _NOT_RESULTS]
    for block in table.blocks(ignored):
        columns = {
            key: block.numbers(index)
            for index, key in enumerate(names)
            if index not in ignored
            and (key == ITERATION or not (block.holds_only_text(index) or _holds_flags(block.frame[index])))
        }
        for row, line in enumerate(block.lines.tolist()):
            yield line, {key: float(values[row]) for key, (values, present) in columns.items() if present[row]}


def _holds_flags(cells: Any) -> bool:
    return all(
        str(cell).strip().lower() in ("true", "false") or numerals.is_missing(str(cell)) for cell in cells.dropna()
    )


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
