"""Stable-Baselines3's episodes.

A monitor file is one environment, with a row for each episode. The `evaluations.npz` of its EvalCallback has a row for
each evaluation and a column for each episode.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from metrana.model.attributes import encode_attribute
from metrana.model.limits import MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, TOTAL_ENV_STEPS, Scale
from metrana.transfer.chunks import ABSENT, NO_TIME, Chunk, RunSeries, join, new_chunk, starts_of_groups
from metrana.transfer.files.delimited import DelimitedText, normal_name
from metrana.transfer.job import Feed, Job
from metrana.transfer.ledger import Ledger
from metrana.transfer.problems import Place
from metrana.transfer.sorting import Sorter
from metrana.transfer.table_points import MetricColumns

MONITOR_SUFFIX = "monitor.csv"
_EVALUATION_METRICS = {"results": "episode_reward", "ep_lengths": "episode_length", "successes": "is_success"}
_NEVER = 2**62
_STANDARD = ("r", "l", "t")
# Until the episodes are numbered, `step` holds the time of an episode's end in microseconds.
_TIME_ORDER = ("step", "rl_step", "environment", "episode")


def read_monitors(files: Sequence[Path], job: Job) -> None:
    files = sorted(files, key=lambda path: (len(path.name), path.name))
    place = Place(files[0].parent)
    if len(set(map(_environment_name, files))) < len(files):
        raise place.error("two of its monitor files name the same environment. Rename one")
    starts = {path: _start_time(_open(path, job.unwatched).preamble) for path in files}
    # Files with no header are taken to have started with the others.
    known = [start for start in starts.values() if start is not None]
    fallback = min(known or [path.stat().st_mtime for path in files])
    length = job.codebook.series_code(place, None, "episode_length", Scale.EPISODE)
    totals = job.codebook.series_code(place, None, TOTAL_ENV_STEPS, Scale.ML_STEP)
    by_time, staged = Sorter(_TIME_ORDER), Sorter()
    first_end = min(_stage(path, starts[path], fallback, job, by_time) for path in files)
    # A file that was behind the others can add episodes among those already numbered.
    last_rl_step, total = _stage_stored_after(first_end // 1000, length, job, by_time) if first_end < _NEVER else (0, 0)
    for chunk in by_time:
        chunk["rl_step"] = last_rl_step + np.cumsum(starts_of_groups(chunk["environment"], chunk["episode"]))
        chunk["step"] = ABSENT
        ends = chunk[chunk["series"] == length]
        steps = total + np.cumsum(ends["value"])
        at = {"step": ends["rl_step"], "rl_step": ends["rl_step"], "timestamp": ends["timestamp"]}
        staged.add(join([chunk, new_chunk(len(ends), {"series": totals, "value": steps, **at})]))
        last_rl_step, total = int(chunk["rl_step"][-1]), float(steps[-1])
    job.write(staged, place, "replace")


def _stage_stored_after(time: int, length: int, job: Job, by_time: Sorter) -> tuple[int, float]:
    """Add the stored episodes that ended after `time`. Give the RL step and the total steps of those that did not."""
    target, codebook, last_rl_step, total = job.target(), job.codebook, 0, 0.0
    stored = sorted(job.destination.series_of(target.run.name))
    results = [codebook.series.of(RunSeries(key)) for key in stored if key.scale is Scale.EPISODE and not key.labels]
    for environment in {codebook.environments.of(_environment_name(path)) for path in job.monitor_files() if results}:
        ends = target.stored(codebook, length, environment)
        ends = ends[ends["timestamp"] <= time]
        last_rl_step, total = int(ends["rl_step"].max(initial=last_rl_step)), total + ends["value"].sum()
        later = join([target.stored(codebook, series, environment, first=len(ends)) for series in results])
        later["step"] = later["timestamp"] * 1000
        by_time.add(later)
    return last_rl_step, total


def _open(path: Path, job: Job) -> DelimitedText:
    table = job.delimited(path, "r".__eq__, _STANDARD)
    lines = table.preamble.splitlines()
    titles = [n for n, line in enumerate(lines, 1) if line.strip(' \t,;"') and "t_start" not in line.lower()]
    if titles and not table.has_header:
        raise table.place.error("this is neither the header r,l,t nor a row of three numbers", titles[-1])
    if (titles or table.header) and not set(_STANDARD) <= set(map(normal_name, table.header)):
        raise table.place.error("it has neither the header r,l,t nor a row of three numbers")
    return table


def _start_time(preamble: str) -> float | None:
    # Not read as JSON, since a spreadsheet splits this line into cells and quotes them.
    match = re.search(r"t_start\W+?(\d{1,11}(?:[.,]\d+)?)", preamble, re.IGNORECASE)
    return float(match[1].replace(",", ".")) if match else None


def _environment_name(path: Path) -> str:
    prefix = path.name[: -len(MONITOR_SUFFIX)].rstrip(".") if path.name.lower().endswith(MONITOR_SUFFIX) else path.stem
    return f"env-{prefix}" if prefix.isdecimal() else prefix or "default"


def _stage(path: Path, start: float | None, fallback: float, job: Job, by_time: Sorter) -> int:
    """Add a file's new episodes, and give the time at which the first of them ended."""
    table, target = _open(path, job), job.target()
    ledger = Ledger(target.connection, target.run, path.name, table.place)
    known_start = ledger.known.started_at if ledger.known else None
    if known_start is not None and start is not None and abs(start - known_start) > 1e-4:
        raise ledger.rewritten("it has a new t_start")
    start = known_start if known_start is not None else fallback if start is None else start
    target.times.append(round(start * 1000))
    first_end = _NEVER
    for chunk in _episodes(table, start, path, job) if table.header else ():
        # Times are left out: the last line's may have been cut short.
        portable = job.codebook.portable(chunk)
        portable["step"] = portable["timestamp"] = 0
        fresh = ledger.fresh(chunk, portable)
        first_end = int(fresh["step"].min(initial=first_end))
        by_time.add(fresh)
    task = re.search(r'env_id"+\s*:\s*"+([^"]+)"', table.preamble)
    if not ledger.known_points and first_end < _NEVER and task and task[1] != "None":
        target.writer.write_env_attributes([(_environment_name(path), "task", 0, None, encode_attribute(task[1]))])
    ledger.save(job.origin, start)
    return first_end


def _episodes(table: DelimitedText, start: float, path: Path, job: Job) -> Iterator[Chunk]:
    environment = job.codebook.environment_code(table.place, None, _environment_name(path))
    normal = [normal_name(name) for name in table.header]
    reward, length, time = (normal.index(name) for name in _STANDARD)
    extras = {index: name for index, name in enumerate(table.header) if name and index not in (reward, length, time)}
    columns = MetricColumns(table.place, {reward: "episode_reward", length: "episode_length"}, extras)
    count, previous, offset, latest, warned = 0, 0.0, 0.0, 0.0, False
    for block in table.blocks():
        block.positions(length)
        block.check(reward, ~block.numbers(reward)[1], "must be a number")
        seconds = block.numbers(time)[0]
        block.check(time, ~((seconds >= 0) & (seconds < 1e10)), "must be a number of seconds")
        # `t` restarts where a later job appended to the file, so it is made never to go back.
        before = np.append(previous, seconds[:-1])
        if not warned and (warned := bool((seconds < before).any())):
            cause = "t goes back here, as when a later job appends to a file. The episodes keep the file's order"
            block.place.warn(cause, block.lines[seconds < before][0])
        offsets = offset + np.cumsum(np.where(seconds < before / 2, before, 0.0))
        steady = np.maximum(np.maximum.accumulate(seconds + offsets), latest)
        previous, offset, latest = seconds[-1], offsets[-1], steady[-1]
        ended = np.rint((start + steady) * 1e6).astype(np.int64)
        rows, which, values, names = columns.read(block)
        series = np.array([job.codebook.series_code(table.place, None, name, Scale.EPISODE) for name in names])
        # The highest RL step sorts a new episode after a stored one that ended at the same time.
        at: dict[str, ArrayLike] = {
            "episode": count + rows,
            "step": ended[rows],
            "rl_step": MAX_POSITION,
            "timestamp": ended[rows] // 1000,
        }
        stream: dict[str, ArrayLike] = {"series": series[which], "environment": environment}
        yield new_chunk(len(rows), {**stream, **at, "value": values, "line": block.lines[rows]})
        count += len(block.lines)


def read_evaluations(files: Sequence[Path], job: Job) -> None:
    def to_rl_steps(chunk: Chunk) -> Chunk:
        """Monitors count RL steps in episodes. An evaluation goes with the last that had ended by its time."""
        series = job.codebook.series_code(place, None, TOTAL_ENV_STEPS, Scale.ML_STEP)
        totals = job.target().stored(job.codebook, series, ABSENT)
        chunk["rl_step"] = np.append(0, totals["step"])[np.searchsorted(totals["value"], chunk["rl_step"], "right")]
        return chunk

    for path in files:
        place = Place(path, "evaluation")
        try:
            with np.load(path, allow_pickle=False) as arrays:
                steps, shape = arrays["timesteps"].astype(np.int64), arrays["results"].shape[:2]
                columns = {
                    name: arrays[key].reshape(shape) for key, name in _EVALUATION_METRICS.items() if key in arrays
                }
            columns["timesteps"] = steps.reshape(shape[0], 1).repeat(shape[1], axis=1)
            values = np.stack(list(columns.values()), axis=-1).astype(np.float64).ravel()
            if ((steps < 0) | (steps > MAX_POSITION)).any():
                raise ValueError("its timesteps are not from 0 to 2^53")
        except (KeyError, ValueError, TypeError, IndexError, EOFError, BadZipFile) as error:
            raise place.error(f"it is not a whole evaluations.npz of Stable-Baselines3: {error}") from error
        episode, which = np.divmod(np.arange(len(values)), len(columns))
        labels, row = ((EVALUATION_LABEL, "true"),), episode // max(shape[1], 1)
        series = np.array([job.codebook.series_code(place, None, name, Scale.EPISODE, labels) for name in columns])
        stream: dict[str, ArrayLike] = {"series": series[which], "environment": job.codebook.environments.of("eval-0")}
        at = {"episode": episode, "rl_step": steps[row], "timestamp": NO_TIME, "line": row + 1}
        with Feed(job, place) as feed:
            feed.adjust = to_rl_steps if job.monitor_files() else feed.adjust
            feed.add(new_chunk(len(values), {**stream, **at, "value": values}))
        job.advance(path.stat().st_size)
