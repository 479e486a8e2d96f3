"""Files that hold a table of points: CSV, Parquet or JSON, and the tools whose columns need no explaining."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.transfer.chunks import ABSENT, Chunk, join
from metrana.transfer.configs import json_config
from metrana.transfer.files.cells import Block, rows_per_block
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.files.parquet import arrow_blocks, is_parquet, parquet_file, range_index
from metrana.transfer.files.text_files import leaves, looks_like_json, peek, text_blocks
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import Place
from metrana.transfer.repeats import TABLE_ENVIRONMENT, RepeatedSteps
from metrana.transfer.restarts import split_at_restarts
from metrana.transfer.sorting import Sorter, in_order
from metrana.transfer.table_points import (
    NO_POSITION,
    POSITION_ROLES,
    ROLES,
    SB3_STEP,
    Layout,
    find_layout,
    table_chunks,
)

if TYPE_CHECKING:
    import pyarrow.parquet as pq

TRAINER_STATE, SPINNING_UP = "trainer_state.json", "progress.txt"
# What TensorBoard's page downloads: the file's name, and the start of its JSON.
DOWNLOAD_NAME = re.compile(r"(?i)run[-_](.+?)-tag-(.+)\.(?:csv|json)")
DOWNLOAD_JSON = re.compile(r"\s*\[\s*\[\s*\d{9,10}(?:\.\d+)?\s*,\s*\d+\s*,")
# A W&B chart's "<run> - <metric>". Rewriting headers as words turns the hyphen into a space.
_CHART_LINE = re.compile(r"(?s)(.*\S) [- ] (.+)")
_DOWNLOAD_HEADER = ["Wall time", "Step", "Value"]
_SPINNING_UP_STEPS = normal_name("TotalEnvInteracts")


def read(files: Sequence[Path], folder_job: Job) -> None:
    job, together = folder_job, Sorter()  # the partitions of a data set come in no order
    for path in files:
        job = replace(folder_job, prefix=folder_job.prefixes.get(path, ""))
        with open_table(path, job) as (place, layout, blocks):
            chunks = table_chunks(blocks, layout, job.codebook)
            if layout.step_may_lack or layout.is_download:
                _read_trainings(join(list(chunks)), layout, place, job)
                continue
            staged = together if path in job.partitions else None
            with Feed(job, place, "warn" if layout.step_may_repeat else "refuse", staged) as feed:
                feed_rows(chunks, layout, feed)
                if path.name.lower() == SPINNING_UP:
                    feed.ledger()
                    job.target().set_config(json_config(path.with_name("config.json"), job.options.encoding))
    job.write(together, Place(f"{job.run_name} (its partitions)", "row"), "refuse")


def feed_rows(chunks: Iterable[Chunk], layout: Layout, feed: Feed) -> None:
    """Rows at one step are episodes if the table plainly says so. A column that is left out may tell them apart."""
    steps, codebook = RepeatedSteps(), feed.job.codebook
    for chunk in chunks:
        feed.add(chunk)
        if layout.scale is Scale.ML_STEP and not steps.goes_back:
            steps.see(chunk)
    has_unused_columns = layout.has_unused_columns or (layout.metrics and layout.metrics.has_dropped_text)
    if feed.writes and not (has_unused_columns or layout.step_may_repeat) and steps.are_episodes(codebook):
        # W&B's own counters, such as `_runtime`, differ in every row and are no results.
        counters = {code for code in steps.repeated if codebook.series.keys[code].identity.metric.startswith("_")}
        codebook.repeating |= counters
        results = steps.repeated - counters
        in_step = steps.are_equally_long(results, codebook)
        for code in sorted(results if in_step else results & steps.differing):
            feed.copies.add(code, feed.place, TABLE_ENVIRONMENT if in_step else None)
        feed.copies.warn([] if in_step else results & steps.differing, feed.place)


def _read_trainings(points: Chunk, layout: Layout, place: Place, job: Job) -> None:
    """A tool's table, in which a second training follows the first where the steps start again."""
    trainings = split_at_restarts(points) if "run" not in layout.roles else [points]
    # The event files hold the earlier trainings, in siblings of the run. The ledger still counts every row.
    has_events = layout.step_may_lack and "tensorboard" in job.files
    for number, chunk in enumerate([points] if has_events else trainings):
        run_job = job.beside(f"restart-{number}") if number else job
        if number:
            place.warn(f"the steps start again here, so what follows is the run {run_job.run_name!r}", chunk["line"][0])
        with Feed(run_job, place, "warn") as feed:
            if layout.is_download:
                _copy_repeats(chunk, feed)
            elif len(chunk):
                feed.adjust = _dating(chunk, place, trainings[-1]["line"][0] if has_events else None)
            feed.add(chunk)


def _copy_repeats(chunk: Chunk, feed: Feed) -> None:
    if len(chunk):
        (steps := RepeatedSteps()).see(in_order(chunk, ["step"]))
        for code in sorted(steps.differing):
            feed.copies.add(code, feed.place)
        feed.copies.warn(steps.differing, feed.place)


def is_tools_step(path: Path, name: str) -> bool:
    """Whether a column of this normal name shows a table of W&B's or Spinning Up's."""
    is_epoch = name == "epoch" and path.name.lower() == SPINNING_UP
    return is_epoch or name in ("_step", _SPINNING_UP_STEPS) or name.endswith("_step_min")


@contextmanager
def open_table(path: Path, job: Job) -> Iterator[tuple[Place, Layout, Iterator[Block]]]:
    names, place = job.options.names_for(POSITION_ROLES), Place(path, "row" if is_parquet(path) else "line")
    head = "" if place.unit == "row" or path.suffix.lower() in (".csv", ".tsv") else peek(path, job.options.encoding)
    is_state = path.name.lower() == TRAINER_STATE or (looks_like_json(head) and '"log_history"' in head)
    with ExitStack() as stack:
        if place.unit == "row":
            header, blocks = _parquet_table(stack.enter_context(parquet_file(path)), path, job)
        elif looks_like_json(head) or DOWNLOAD_JSON.match(head):
            header, blocks = _json_table(path, job, place, is_download=not looks_like_json(head), is_state=is_state)
        else:
            table = job.delimited(path, lambda name: name in names or is_tools_step(path, name))
            if not (header := table.header):
                raise place.error(NO_POSITION if table.preamble.strip() else "the file is empty")
            blocks = None
        normal = list(map(normal_name, header))
        has_total = _SPINNING_UP_STEPS in normal and {*names, TOTAL_ENV_STEPS}.isdisjoint(normal)
        layout = _layout(full := [*header, TOTAL_ENV_STEPS] if has_total else header, path, job, place, is_state)
        blocks = blocks or table.blocks(layout.text_columns)
        if has_total:
            total = normal.index(_SPINNING_UP_STEPS)
            blocks = (replace(part, header=full, frame=part.frame.assign(total=part.frame[total])) for part in blocks)
        yield place, layout, blocks


def _parquet_table(file: "pq.ParquetFile", path: Path, job: Job) -> tuple[list[str], Iterator[Block]]:
    """With the columns that the file's path and pandas' index hold."""
    stored = ["" if name.startswith("__index_level_") else name for name in file.schema_arrow.names]
    cells = {name: cell for name, cell in job.partitions.get(path, {}).items() if name not in stored}
    names, indexes = job.options.names_for(POSITION_ROLES), {}
    for name, index in range_index(file).items():
        # A run-level step cannot stand beside another position, so then the index only counts rows.
        positions = [normal for normal in map(normal_name, [name, *stored]) if normal in names]
        fits = len(positions) == 1 or job.options.names_for(["step"]).isdisjoint(positions)
        is_position = normal_name(name) in names and fits
        if name not in stored and (is_position or name in job.options.columns.values()):
            indexes[name] = index

    def blocks() -> Iterator[Block]:
        batches = file.iter_batches(rows_per_block(len(header)), use_threads=False)
        for block in arrow_blocks(batches, header, Place(path, "row")):
            for column in [*cells.values(), *(index.start + index.step * block.lines for index in indexes.values())]:
                block.frame[block.frame.shape[1]] = column
            job.advance(path.stat().st_size * len(block.lines) // max(file.metadata.num_rows, 1))
            yield block

    return (header := [*stored, *cells, *indexes]), blocks()


def _layout(header: list[str], path: Path, job: Job, place: Place, is_state: bool) -> Layout:
    """A known tool's columns get their roles, unless the user has said what they are."""
    options, renamed = job.options, dict[str, tuple[str | None, str]]()
    roles: dict[str, str | None] = dict.fromkeys(ROLES)
    normal = {normal_name(name): name for name in header}
    lines = (_CHART_LINE.fullmatch(name) for name in header if normal_name(f"{name}__MIN") in normal)
    curves = {line[0]: (line[1], line[2]) for line in lines if line}
    has_position = not options.names_for(POSITION_ROLES).isdisjoint(normal)
    is_download = normal.keys() >= set(map(normal_name, _DOWNLOAD_HEADER)) and "metric" not in normal
    if options.columns or options.metrics:
        pass
    elif curves:  # a chart from W&B, with columns "<run> - <metric>", each followed by its band
        if re.search(r"\btime\b", header[0], re.IGNORECASE):
            raise place.error(f"its x axis is {header[0]!r}. Set the chart's x axis to a step, and download it again")
        renamed = {name: parts for name, parts in curves.items() if parts[1].lower() not in ("_step", " step")}
        options = replace(options, columns={**roles, "step": header[0]}, metrics=list(renamed))
    elif is_download and (download := DOWNLOAD_NAME.fullmatch(path.name)):
        renamed = {normal["value"]: (None, download[2])}
    elif is_state:
        options = replace(options, columns={**roles, "step": "step"})
    elif "_step" in normal and (path.suffix.lower() == ".jsonl" or not has_position):  # a run's history from W&B
        options = replace(options, columns={**roles, "step": normal["_step"], "timestamp": normal.get("_timestamp")})
    elif (_SPINNING_UP_STEPS in normal or path.name.lower() == SPINNING_UP) and not has_position:
        options = replace(options, columns={**roles, "step": normal.get("epoch", _SPINNING_UP_STEPS)})
    layout = find_layout(header, options, place)
    is_sb3 = SB3_STEP in normal and layout.scale is Scale.ML_STEP
    is_download = is_download and len(header) == 3 and layout.scale is Scale.ML_STEP
    return replace(layout, renamed=renamed, step_may_lack=is_sb3, step_may_repeat=is_state, is_download=is_download)


def _json_table(
    path: Path, job: Job, place: Place, *, is_download: bool, is_state: bool
) -> tuple[list[str], Iterator[Block]]:
    """An object is a row. The file is read twice, since a key can first appear in any of them."""

    def rows(job: Job) -> Iterator[tuple[int, dict[str, str]]]:
        records: Iterable[tuple[int, Any]] = job.objects(path)
        try:
            if is_download:
                points = json.loads("".join(text_blocks(path, job.options.encoding, job.advance)))
                records = [(1, dict(zip(_DOWNLOAD_HEADER, point, strict=True))) for point in points]
            elif is_state:
                records = [(line, dict(entry)) for line, state in records for entry in state["log_history"]]
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
            raise place.error(f"it is not a whole log of its kind: {error!r}") from error
        for line, record in records:
            yield line, {key: "" if value is None else str(value) for key, value in leaves("", record)}

    def blocks() -> Iterator[Block]:
        while part := list(islice(source, rows_per_block(4 * len(header)))):
            frame = pd.DataFrame([[row.get(key, "") for key in header] for _, row in part], dtype=object)
            yield Block(place, header, frame, np.array([line for line, _ in part]))

    with warnings.catch_warnings(record=True):  # the second reading gives them
        source, header = rows(job), list({key: None for _, row in rows(job.unwatched) for key in row})
    return header or ["step"], blocks()


def _dating(chunk: Chunk, place: Place, first_line_beside_events: int | None) -> Callable[[Chunk], Chunk]:
    """A callback's `logger.dump()` writes a row with no step. Without it, the values would be in the next row.

    Event files have those values at their true steps. Beside them, only the dated rows from the given line on count.
    """
    dated = chunk[chunk["step"] != ABSENT]

    def with_steps(fresh: Chunk) -> Chunk:
        if first_line_beside_events is not None:
            return fresh[(fresh["step"] != ABSENT) & (fresh["line"] >= first_line_beside_events)]
        steps = dated["step"][np.searchsorted(dated["line"], fresh["line"]).clip(max=len(dated) - 1)]
        fresh["step"], fresh["rl_step"] = steps, np.where(fresh["rl_step"] == ABSENT, steps, fresh["rl_step"])
        return fresh

    if len(dated) < len(chunk):
        line = chunk["line"][chunk["step"].argmin()]
        if not len(dated):
            raise place.error(f"no row with a value has a {SB3_STEP}", line)
        if first_line_beside_events is None:
            place.warn(f"rows with no {SB3_STEP} take that of the next row that has one, or else the last", line)
    return with_steps
