"""Files that hold a table of points: CSV, Parquet or JSON, and the tools whose columns need no explaining."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.errors import MetranaWarning
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.transfer.chunks import ABSENT, Chunk, join
from metrana.transfer.files.cells import Block, Notation, rows_per_block
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.files.parquet import arrow_blocks, is_parquet, parquet_file, range_index
from metrana.transfer.files.text_files import leaves, looks_like_json, peek
from metrana.transfer.import_job import Feed, Job
from metrana.transfer.problems import Place
from metrana.transfer.readers.table_layout import (
    ROLES,
    SB3_STEP,
    Layout,
    find_layout,
    no_position_error,
    position_names,
)
from metrana.transfer.readers.table_points import table_chunks

TRAINER_STATE = "trainer_state.json"
# What TensorBoard's page downloads: the file's name, and the start of its JSON.
DOWNLOAD_NAME = re.compile(r"(?i)run[-_](.+?)-tag-(.+)\.(?:csv|json)")
DOWNLOAD_JSON = re.compile(r"\s*\[\s*\[\s*\d{9,10}(?:\.\d+)?\s*,\s*\d+\s*,")
_DOWNLOAD_HEADER = ["Wall time", "Step", "Value"]
_SPINNING_UP_STEPS = "TotalEnvInteracts"


def read(files: Sequence[Path], job: Job) -> None:
    # The partitions of a data set come in no order, so their points are sorted together.
    with job.staging(Place(f"{job.run_name} (its partitions)", "row"), "refuse") as together:
        for path in files:
            with open_table(path, job) as (place, layout, blocks):
                # These trainers can write two rows at one step.
                lenient = layout.step_may_lack or path.name == TRAINER_STATE
                staged = together if path in job.partitions else None
                with job.feed(path, place, "warn" if lenient else "refuse", staged) as feed:
                    chunks = table_chunks(blocks, layout, job.codebook)
                    for chunk in [_dated(join(list(chunks)), feed, place)] if layout.step_may_lack else chunks:
                        feed.add(chunk)
                    if path.name == "progress.txt":
                        feed.ledger()
                        job.read_config(path.with_name("config.json"))


@contextmanager
def open_table(path: Path, job: Job) -> Iterator[tuple[Place, Layout, Iterator[Block]]]:
    names, place = position_names(job.options), Place(str(path), "row" if is_parquet(path) else "line")
    head = "" if place.unit == "row" or path.suffix.lower() in (".csv", ".tsv") else peek(path, job.options.encoding)
    added: dict[str, Callable[[Block], Any]] = {}  # columns that the file implies
    bytes_per_row = 0.0  # a text file reports its own progress
    with ExitStack() as stack:
        if place.unit == "row":
            file = stack.enter_context(parquet_file(path, place))
            header = ["" if name.startswith("__index_level_") else name for name in file.schema_arrow.names]
            blocks = arrow_blocks(file.iter_batches(rows_per_block(len(header)), use_threads=False), header, place)
            bytes_per_row = path.stat().st_size / max(file.metadata.num_rows, 1)
            for name, cell in job.partitions.get(path, {}).items():
                added[name] = partial(lambda cell, _: None if cell == "__HIVE_DEFAULT_PARTITION__" else cell, cell)
            for name, values in range_index(file).items():
                # A run-level step cannot stand beside another position, so then the index only counts rows.
                positions = [normal for normal in map(normal_name, [name, *header]) if normal in names]
                fits = len(positions) == 1 or {"step", *ROLES["step"]}.isdisjoint(positions)
                is_position = normal_name(name) in names and fits and not job.by_first_release(path)
                if is_position or name in job.options.columns.values():
                    added[name] = partial(lambda index, block: index.start + index.step * block.lines, values)
        elif looks_like_json(head) or DOWNLOAD_JSON.match(head):
            header, blocks = _json_table(path, job, place, is_download=not looks_like_json(head))
        else:
            known = names | {"_step", _SPINNING_UP_STEPS.lower()}
            table = job.delimited(path, lambda name: name in known or name.endswith("_step_min"))
            if not (header := table.header):
                raise no_position_error(place) if table.preamble.strip() else place.error("the file is empty")
            blocks = None
        if _SPINNING_UP_STEPS in header and names.isdisjoint(map(normal_name, header)):
            added[TOTAL_ENV_STEPS] = lambda block: block.frame[header.index(_SPINNING_UP_STEPS)]
        added = {name: column for name, column in added.items() if name not in header}
        layout = _layout([*header, *added], path, job, place)
        blocks = blocks or table.blocks(layout.text_columns, as_first_release=job.by_first_release(path))

        def completed(block: Block) -> Block:
            job.advance(int(bytes_per_row * len(block.lines)))
            for column in added.values():
                block.frame[block.frame.shape[1]] = column(block)
            return replace(block, header=[*header, *added])

        yield place, layout, map(completed, blocks)


def _layout(header: list[str], path: Path, job: Job, place: Place) -> Layout:
    """A known tool's columns get their roles, unless the user has said what they are."""
    options, renamed = job.options, dict[str, tuple[str | None, str]]()
    roles: dict[str, str | None] = dict.fromkeys(ROLES)
    curves = [name for name in header if " - " in name and f"{name}__MIN" in header]
    has_position = not position_names(options).isdisjoint(map(normal_name, header))
    if options.columns or options.metrics or job.by_first_release(path):
        pass
    elif curves:  # a chart from W&B, with columns "<run> - <metric>", each followed by its band
        if re.search(r"\btime\b", header[0], re.IGNORECASE):
            raise place.error(f"its x axis is {header[0]!r}. Set the chart's x axis to a step, and download it again")
        renamed = {name: name.rpartition(" - ")[::2] for name in curves if not name.endswith(" - _step")}
        options = replace(options, columns={**roles, "step": header[0]}, metrics=list(renamed))
    elif header == _DOWNLOAD_HEADER and (download := DOWNLOAD_NAME.fullmatch(path.name)):
        renamed = {"Value": (None, download[2])}
    elif path.name == TRAINER_STATE:
        options = replace(options, columns={**roles, "step": "step"})
    elif "_step" in header and (path.suffix == ".jsonl" or not has_position):  # a run's history from W&B
        time = "_timestamp" if "_timestamp" in header else None
        options = replace(options, columns={**roles, "step": "_step", "timestamp": time})
    elif _SPINNING_UP_STEPS in header and not has_position:
        options = replace(options, columns={**roles, "step": "Epoch" if "Epoch" in header else _SPINNING_UP_STEPS})
    layout = find_layout(header, options, place)
    return replace(layout, renamed=renamed, step_may_lack=SB3_STEP in header and layout.scale is Scale.ML_STEP)


def _json_table(path: Path, job: Job, place: Place, is_download: bool) -> tuple[list[str], Iterator[Block]]:
    """An object is a row. The file is read twice, since a key can first appear in any of them."""

    def rows(counted: bool) -> Iterator[tuple[int, dict[str, str]]]:
        records: Iterable[tuple[int, Any]] = job.objects(path, counted=counted)
        try:
            if is_download:
                points = json.loads("".join(job.text(path, counted=counted)))
                records = [(1, dict(zip(_DOWNLOAD_HEADER, point, strict=True))) for point in points]
            elif path.name == TRAINER_STATE:
                records = [(line, dict(entry)) for line, state in records for entry in state["log_history"]]
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
            raise place.error(f"it is not a whole log of its kind: {error!r}") from error
        for line, record in records:
            yield line, {key: "" if value is None else str(value) for key, value in leaves("", record)}

    def blocks() -> Iterator[Block]:
        source, notation = rows(True), Notation(".")
        while part := list(islice(source, rows_per_block(4 * len(header)))):
            frame = pd.DataFrame([[row.get(key, "") for key in header] for _, row in part], dtype=object)
            yield Block(place, header, frame, np.array([line for line, _ in part]), notation)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MetranaWarning)
        header = list({key: None for _, row in rows(False) for key in row})
    return header or ["step"], blocks()


def _dated(chunk: Chunk, feed: Feed, place: Place) -> Chunk:
    """A callback's `logger.dump()` writes a row with no step. Without it, the values would be in the next row."""
    dated = chunk[chunk["step"] != ABSENT]

    def with_steps(fresh: Chunk) -> Chunk:
        steps = dated["step"][np.searchsorted(dated["line"], fresh["line"]).clip(max=len(dated) - 1)]
        fresh["step"], fresh["rl_step"] = steps, np.where(fresh["rl_step"] == ABSENT, steps, fresh["rl_step"])
        return fresh

    if len(dated) < len(chunk):
        line = chunk["line"][chunk["step"].argmin()]
        if not len(dated):
            raise place.error(f"no row with a value has a {SB3_STEP}", line)
        place.warn(f"rows with no {SB3_STEP} take that of the next row that has one, or else of the last", line)
        feed.adjust = with_steps
    return chunk
