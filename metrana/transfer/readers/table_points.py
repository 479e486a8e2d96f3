"""From the rows of a table, long or wide, to points."""

import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.store.records.columns import Ints
from metrana.transfer.chunks import ABSENT, NO_TIME, Chunk, Codebook, new_chunk
from metrana.transfer.files.cells import Block, Flags
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.problems import column_option
from metrana.transfer.readers.table_layout import Layout

_SCALES = (Scale.ML_STEP, Scale.EPISODE, Scale.ENVIRONMENT_STEP)
_RUN_LEVEL, _EPISODE, _ENVIRONMENT_STEP = range(3)
_SERIES_KEY = re.compile(r"(?s)(.+?)(?:\{([^{}=,]+=.*)\})?(@EPISODE)?")
_FLAGS = {"true": "true", "1": "true", "yes": "true", "false": "false", "0": "false", "no": "false", "": "false"}


def table_chunks(blocks: Iterable[Block], layout: Layout, codebook: Codebook) -> Iterator[Chunk]:
    warned = False
    for block in blocks:
        scales = _scales(block, layout)
        if layout.metrics is not None:
            rows, which, values, names = layout.metrics.read(block)
        else:
            values, present = block.numbers(layout.roles["value"])
            # pandas has no other way to hold a NaN point.
            if not block.notation and block.frame.dtypes.iloc[layout.roles["value"]] in (np.float32, np.float64):
                present = np.ones_like(present)
            if not warned and (warned := not present.all()):
                block.place.warn("rows with no value are left out, from this one on", block.lines[present.argmin()])
            rows, values = np.flatnonzero(present), values[present]
            which, names = block.texts(layout.roles.get("metric", layout.roles.get("series", 0)))
            which = which[rows]
        columns = {name: column[rows] for name, column in _positions(block, layout, scales, codebook).items()}
        series = _series(block, layout, rows, which, names, scales[rows], codebook)
        yield new_chunk(len(rows), {**columns, "series": series, "value": values})


def _scales(block: Block, layout: Layout) -> Ints:
    if layout.scale is not None:
        return np.full(len(block.lines), _SCALES.index(layout.scale))
    if "scale" not in layout.roles:
        scales = np.where(block.numbers(layout.roles["env_step"])[1], _ENVIRONMENT_STEP, _EPISODE)
        codes, keys = block.texts(layout.roles["series"])
        return np.where(np.array([key.endswith("@EPISODE") for key in keys])[codes], _EPISODE, scales)
    codes, names = block.texts(layout.roles["scale"])
    known = (Scale.__members__.get(normal_name(name).upper()) for name in names)
    scales = np.array([ABSENT if scale is None else _SCALES.index(scale) for scale in known])[codes]
    if (scales == ABSENT).any():
        cause = f"is not ML_STEP, EPISODE or ENVIRONMENT_STEP. If it is no scale, use {column_option('scale', '')}"
        raise block.error(scales.argmin(), layout.roles["scale"], cause)
    return scales


def _positions(block: Block, layout: Layout, scales: Ints, codebook: Codebook) -> dict[str, Ints]:
    roles = layout.roles
    absent = np.full(len(scales), ABSENT)

    def positions(needed: Flags, *choices: str) -> Ints:
        if (role := next((role for role in choices if role in roles), None)) is not None:
            return block.positions(roles[role], needed)
        if needed.any():
            row = needed.argmax()
            raise block.place.error(
                f"a point at {_SCALES[scales[row]]} needs a column {choices[0]!r}", block.lines[row]
            )
        return absent

    run_level, stepwise = scales == _RUN_LEVEL, scales == _ENVIRONMENT_STEP
    has_step = run_level & (not layout.step_may_lack)
    step = np.where(run_level, positions(has_step, "step", "rl_step"), ABSENT) if run_level.any() else absent
    if stepwise.any():
        step = np.where(stepwise, positions(stepwise, "env_step", "step"), step)
    rl_step = positions(~run_level & ("rl_step" in roles), "rl_step")
    if "timestamp_ms" in roles:
        timestamp = block.milliseconds(roles["timestamp_ms"])
    else:
        timestamp = block.times(roles["timestamp"]) if "timestamp" in roles else np.full(len(scales), NO_TIME)
    return {
        "environment": _environments(block, roles.get("environment_id"), ~run_level, codebook),
        "episode": np.where(run_level, ABSENT, positions(scales == _EPISODE, "episode")),
        "step": step,
        "rl_step": np.where(rl_step != ABSENT, rl_step, np.where(run_level, step, 0)),
        "timestamp": timestamp,
        "line": block.lines,
    }


def _environments(block: Block, column: int | None, needed: Flags, codebook: Codebook) -> Ints:
    codes, names = block.texts(column) if column is not None else (np.zeros(len(needed), np.int64), ["default"])
    known = np.full(len(names), ABSENT)
    rows = np.flatnonzero(needed)
    for row in rows[_first_of_each(codes[rows])].tolist():
        known[codes[row]] = codebook.environment_code(block.place, int(block.lines[row]), names[codes[row]])
    return np.where(needed, known[codes], ABSENT)


def _first_of_each(codes: Ints) -> Ints:
    return np.flatnonzero(~pd.Series(codes).duplicated().to_numpy())


def _series(
    block: Block, layout: Layout, rows: Ints, which: Ints, names: list[str], scales: Ints, codebook: Codebook
) -> Ints:
    """Each point's series, worked out once for each distinct combination of the cells that name it."""
    roles = [role for role in ("run", "labels", "evaluation") if role in layout.roles]
    texts = {column: block.texts(column) for column in [*(layout.roles[role] for role in roles), *layout.labels]}
    combination = pd.factorize(which * len(_SCALES) + scales)[0]
    for codes, distinct in texts.values():
        combination = pd.factorize(combination * len(distinct) + codes[rows])[0]
    series = []
    for point in _first_of_each(combination).tolist():
        row, name = rows[point], names[which[point]]
        run, metric = layout.renamed.get(name, (None, name))
        cells = {column: distinct[codes[row]] for column, (codes, distinct) in texts.items()}
        labels = _labels(block, layout, row, cells)
        if "series" in layout.roles and "metric" not in layout.roles and (key := _SERIES_KEY.fullmatch(metric)):
            metric = key[1]
            labels.update(pair.partition("=")[::2] for pair in re.split(r",(?=[^,=]+=)", key[2] or "") if pair)
        run = cells[layout.roles["run"]] if "run" in layout.roles else run
        line, scale = int(block.lines[row]), _SCALES[scales[point]]
        series.append(codebook.series_code(block.place, line, metric, scale, tuple(sorted(labels.items())), run))
    return np.array(series, dtype=np.int64)[combination]


def _labels(block: Block, layout: Layout, row: int, cells: dict[int, str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    if (column := layout.roles.get("labels")) is not None and cells[column]:
        try:
            labels = json.loads(cells[column])
            valid = all(isinstance(value, str) for value in labels.values())
        except (ValueError, RecursionError, AttributeError):
            valid = False
        if not valid:
            raise block.error(row, column, 'is not a JSON object of texts, like {"agent": "a1"}')
    labels.update((block.header[column], cells[column]) for column in layout.labels if cells[column])
    if (column := layout.roles.get("evaluation")) is not None:
        if cells[column].lower() not in _FLAGS:
            raise block.error(row, column, "is neither true nor false")
        labels[EVALUATION_LABEL] = _FLAGS[cells[column].lower()]
    return labels
