"""From the rows of a table, long or wide, to points: which column holds what, and reading it."""

import codecs
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import MetranaValidationError, suggest
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.transfer.chunks import ABSENT, NO_TIME, Chunk, Codebook, new_chunk
from metrana.transfer.files.cells import Block, Flags
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.problems import A_LABEL, Place, column_option, option

SB3_STEP = "time/total_timesteps"
TEXT_ROLES = ("run", "metric", "series", "scale", "labels", "evaluation", "environment_id")
POSITION_ROLES = ("episode", "env_step", "rl_step", "step")
ROLES = (*TEXT_ROLES, *POSITION_ROLES, "value", "timestamp", "timestamp_ms")
# A column has a role by bearing its name, or one of these.
ROLE_OF = {
    **{role: role for role in ROLES},
    "run_name": "run",
    "metric_name": "metric",
    "tag": "metric",
    "wall_time": "timestamp",
    "env_id": "environment_id",
    "environment": "environment_id",
    "env": "environment_id",
    "environment_step": "env_step",
    "global_step": "step",
    SB3_STEP: "step",
}
NO_POSITION = (
    f"no column says where its points stand. Call one episode, env_step, rl_step or step, or give it that role, as in "
    f"{column_option('step', 'NAME')}. An unusual separator needs {option('--separator', 'separator=')}"
)
_SCALES = (Scale.ML_STEP, Scale.EPISODE, Scale.ENVIRONMENT_STEP)
_RUN_LEVEL, _EPISODE, _ENVIRONMENT_STEP = range(3)
_SERIES_KEY = re.compile(r"(?s)(.+?)(?:\{([^{}=,]+=.*)\})?(@EPISODE)?")
_FLAGS = {"true": "true", "1": "true", "yes": "true", "false": "false", "0": "false", "no": "false", "": "false"}


@dataclass
class Options:
    """How files are to be read."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    labels: Sequence[str] = ()
    metrics: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        self.separator = "\t" if self.separator in (r"\t", "tab") else self.separator
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise MetranaValidationError(f"separator must be one character, or 'tab', not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise MetranaValidationError(f"decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise MetranaValidationError(f"encoding: {self.encoding!r} is not a known text encoding") from None
        if codecs.lookup(self.encoding or "utf-8").name == "utf-8":
            self.encoding = None  # the default covers it, with or without a byte-order mark
        if unknown := [role for role in self.columns if role not in ROLE_OF]:
            raise MetranaValidationError(f"columns: {unknown[0]!r} is not a role. The roles are {', '.join(ROLES)}.")
        self.columns = {ROLE_OF[role]: column for role, column in self.columns.items()}
        self.labels, self.metrics = ([x] if isinstance(x, str) else list(x) for x in (self.labels, self.metrics))

    def names_for(self, roles: Collection[str]) -> set[str]:
        """The normal names that a column with one of these roles can have."""
        given = (normal_name(name) for role, name in self.columns.items() if name and role in roles)
        return {*given, *(name for name, role in ROLE_OF.items() if role in roles)}


@dataclass
class Layout:
    """Columns by their index. A long table has the role `value`; a wide one has `metrics`."""

    roles: dict[str, int]
    labels: list[int]
    metrics: "MetricColumns | None"
    scale: Scale | None  # None where each row has its own
    renamed: Mapping[str, tuple[str | None, str]] = field(default_factory=dict)  # a column's run and metric
    has_unused_columns: bool = False
    step_may_lack: bool = False
    step_may_repeat: bool = False  # a tool wrote it, and may have written a step again
    is_download: bool = False  # of one curve, from TensorBoard's page

    @property
    def text_columns(self) -> list[int]:
        return [self.roles[role] for role in TEXT_ROLES if role in self.roles] + self.labels


class MetricColumns:
    """Columns that are each a metric. An optional one is dropped, with a warning, if it starts with only text."""

    def __init__(self, place: Place, required: Mapping[int, str], optional: Mapping[int, str]) -> None:
        self._names, self._undecided = {**required, **optional}, set(optional)
        self.has_dropped_text = False
        names = list(self._names.values())
        if len(set(names)) < len(names):
            raise place.error(f"two columns are named {next(name for name in names if names.count(name) > 1)!r}")

    def read(self, block: Block) -> tuple[Ints, Ints, Floats, list[str]]:
        """For each cell that has a value, row by row: its row, its index into the names, and the value."""
        for column in sorted(self._undecided):
            if block.holds_only_text(column):
                self._undecided.remove(column)
                name, self.has_dropped_text = self._names.pop(column), True
                how = option(f"--label {name}", f"labels=[{name!r}]")
                block.place.warn(f"column {name!r} holds text, so it is left out. In a table, {how} makes it a label")
        if not self._names:
            raise block.place.error("it has no column of numbers to import")
        columns = sorted(self._names, key=self._names.__getitem__)
        values, present = (np.column_stack(part) for part in zip(*map(block.numbers, columns), strict=True))
        self._undecided -= {columns[index] for index in np.flatnonzero(present.any(axis=0))}
        rows, which = np.nonzero(present)
        return rows, which, values[present], [self._names[column] for column in columns]


def find_layout(header: Sequence[str], options: Options, place: Place) -> Layout:
    def index_of(name: object) -> int:
        matches = [index for index, other in enumerate(header) if other == str(name)]
        matches = matches or [
            index for index, other in enumerate(header) if normal_name(other) == normal_name(str(name))
        ]
        if len(matches) > 1:
            raise place.error(f"two columns are named {name!r}")
        if not matches:
            raise place.error(f"it has no column {name!r}.{suggest(str(name), header)}")
        return matches[0]

    roles = {role: index_of(name) for role, name in options.columns.items() if name not in (None, "")}
    labels, metrics = [index_of(name) for name in options.labels], [index_of(name) for name in options.metrics]
    free = {i: name for i, name in enumerate(header) if name and i not in (*roles.values(), *labels, *metrics)}
    for role in (role for role in ROLES if role not in options.columns):
        matches = [index for index, name in free.items() if ROLE_OF.get(normal_name(name)) == role]
        if len(matches) > 1:
            first, second = (header[index] for index in matches[:2])
            raise place.error(f"both {first!r} and {second!r} could be the {role}. Use {column_option(role, first)}")
        if matches:
            roles[role] = matches[0]
            del free[matches[0]]
    scale = _scale(roles, header, place)
    if "metric" not in roles and "series" not in roles:
        required = {index: header[index] for index in [*metrics, roles.pop("value", None)] if index is not None}
        return Layout(
            roles,
            labels,
            MetricColumns(place, required, {} if options.metrics else free),
            scale,
            has_unused_columns=bool(options.metrics and free),
        )
    if "value" not in roles or options.metrics:
        role = "metric" if "metric" in roles else "series"
        how = f"If so, name the values with {column_option('value', 'NAME')}; if not, use {column_option(role, '')}"
        raise place.error(f"column {header[roles[role]]!r} seems to name each row's metric. {how}")
    if free:
        place.warn(f"columns with no role are left out: {str([*free.values()])[1:-1]}. {A_LABEL} makes one a label")
    return Layout(roles, labels, None, scale, has_unused_columns=bool(free))


def _scale(roles: Mapping[str, int], header: Sequence[str], place: Place) -> Scale | None:
    if not any(role in roles for role in POSITION_ROLES):
        raise place.error(NO_POSITION)
    if "scale" in roles:
        return None
    if "step" in roles and any(role in roles for role in ("environment_id", "episode", "env_step")):
        name = header[roles["step"]]
        how = f"{column_option('env_step', name)} or {column_option('rl_step', name)}"
        raise place.error(f"column {name!r} could be the step within an episode or the RL step. Choose: {how}")
    if "env_step" in roles:
        # The frames of `fetch_rl_env_points` mix both scales.
        return None if "series" in roles else Scale.ENVIRONMENT_STEP
    if "episode" in roles:
        return Scale.EPISODE
    if "environment_id" in roles:
        how = f"Name one, as in {column_option('episode', 'NAME')}, or use {A_LABEL} for the environment"
        raise place.error(f"an environment's points need an episode or an env_step column. {how}")
    return Scale.ML_STEP


def table_chunks(blocks: Iterable[Block], layout: Layout, codebook: Codebook) -> Iterator[Chunk]:
    warned = False
    for block in blocks:
        scales = _scales(block, layout)
        if layout.metrics is not None:
            rows, which, values, names = layout.metrics.read(block)
        else:
            values, present = block.numbers(layout.roles["value"])
            # pandas has no other way to hold a NaN point.
            if not block.is_csv and block.frame.dtypes.iloc[layout.roles["value"]] in (np.float32, np.float64):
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
    cause = f"is not ML_STEP, EPISODE or ENVIRONMENT_STEP. If it is no scale, use {column_option('scale', '')}"
    block.check(layout.roles["scale"], scales == ABSENT, cause)
    return scales


def _positions(block: Block, layout: Layout, scales: Ints, codebook: Codebook) -> dict[str, Ints]:
    roles, absent = layout.roles, np.full(len(scales), ABSENT)

    def positions(needed: Flags, *choices: str) -> Ints:
        if (role := next((role for role in choices if role in roles), None)) is not None:
            return block.positions(roles[role], needed)
        if needed.any():
            line, scale = block.lines[needed][0], _SCALES[scales[needed][0]]
            raise block.place.error(f"a point at {scale} needs a column {choices[0]!r}", line)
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
    known, rows = np.full(len(names), ABSENT), np.flatnonzero(needed)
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
