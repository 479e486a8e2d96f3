"""A Ray Tune trial's folder: `result.json` or `progress.csv`, and `params.json`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from metrana.model.limits import MAX_POSITION
from metrana.model.rllib_results import without_placeholders
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.transfer.chunks import ABSENT, NO_TIME, milliseconds
from metrana.transfer.configs import as_config, json_config
from metrana.transfer.files.cells import Block
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.files.text_files import as_float, leaves, looks_like_json, peek
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import Place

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
        place, params = Place(path), path.with_name("params.json")
        if path.name.lower() == "progress.csv" and job.destination.has_had(job.run_name, "result.json"):
            job.target()
            place.warn("left out: the run has been imported from result.json, which holds more")
            continue
        config = json_config(params, job.options.encoding)
        job = replace(job, config=job.config | config)
        is_json = path.suffix.lower() == ".json" or looks_like_json(peek(path, job.options.encoding))
        results = _json_results(path, job, with_config=not params.is_file()) if is_json else _csv_results(path, job)
        with Feed(job, place, "replace") as feed:
            feed.ledger()  # so that a trial with no result yet is known again
            _feed_results(results, feed, place, job)


def _json_results(path: Path, job: Job, *, with_config: bool) -> Iterator[_Result]:
    for line, result in job.objects(path):
        if with_config and isinstance(result.get("config"), dict):
            job.target().set_config(as_config(result["config"].copy, path))
            with_config = False
        entries = leaves("", {key: result[key] for key in result if key not in _NOT_RESULTS})
        yield (
            line,
            {
                key: as_float(value)
                for key, value in entries
                if isinstance(value, int | float) and type(value) is not bool
            },
        )


def _csv_results(path: Path, job: Job) -> Iterator[_Result]:
    table = job.delimited(path, ITERATION.__eq__)
    if not table.header and table.preamble.strip():
        raise table.place.error(f"it has no header with the column {ITERATION!r}")
    names = [normal_name(key) if normal_name(key) in _OWN_KEYS else key for key in table.header]
    ignored = [index for index, key in enumerate(names) if not key or normal_name(key).split("/")[0] in _NOT_RESULTS]
    for block in table.blocks(ignored) if names else ():
        wanted = (index for index in range(len(names)) if index not in ignored and _holds_numbers(block, index))
        columns = {names[index]: block.numbers(index) for index in wanted}
        for row, line in enumerate(block.lines.tolist()):
            yield line, {key: float(values[row]) for key, (values, present) in columns.items() if present[row]}


def _holds_numbers(block: Block, column: int) -> bool:
    """Flags, lists and text are no results here either, though the CSV does not mark them as the JSON does."""
    cells = [str(cell).strip().lower() for cell in block.frame[column].dropna()]
    if (is_text := block.holds_only_text(column)) and any(map(_NEARLY_A_NUMBER.fullmatch, cells)):
        block.place.warn(f"column {block.header[column]!r} is left out: its cells are not plain numbers")
    return not is_text and not set(cells) <= {"true", "false"}


def _feed_results(results: Iterator[_Result], feed: Feed, place: Place, job: Job) -> None:
    # RLlib's "no value" NaNs count in the ledger's digest but are no points. They get no line, and are dropped by it.
    feed.adjust = lambda chunk: chunk[chunk["line"] != ABSENT]
    last_iteration, last_time = -1, None
    for line, numbers in results:
        if not (0 <= (number := numbers.get(ITERATION, np.nan)) <= MAX_POSITION and number.is_integer()):
            raise place.error(f"this result has no whole number from 0 to 2^53 under {ITERATION!r}", line)
        iteration, elapsed = int(number), numbers.get("time_total_s")
        # Tune can write a trial's last result twice, which is no rewind.
        if iteration < last_iteration or (iteration == last_iteration and (elapsed is None or elapsed != last_time)):
            feed.rewind(iteration - 1)
        last_iteration, last_time = iteration, elapsed
        time = numbers.get("timestamp", 0.0)
        timestamp = milliseconds(time if time < 1e11 else time / 1000)  # as in tables, its size gives its unit
        if timestamp != NO_TIME and elapsed is not None and np.isfinite(elapsed):
            job.target().times.append(timestamp - round(elapsed * 1000))
        if count := next((key for key in _STEP_COUNTS if key in numbers), None):
            numbers.setdefault(TOTAL_ENV_STEPS, numbers[count])
        kept = without_placeholders(numbers)
        for key, value in sorted(numbers.items()):
            series = job.codebook.series_code(place, line, key, Scale.ML_STEP)
            feed.append(series, ABSENT, ABSENT, iteration, iteration, timestamp, value, line if key in kept else ABSENT)
