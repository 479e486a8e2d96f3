"""Which column of a table holds what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from metrana.model.errors import MetranaValidationError, suggest
from metrana.model.series import Scale
from metrana.store.records.columns import Floats, Ints
from metrana.transfer.files.cells import Block
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.problems import Place, column_option, option

SB3_STEP = "time/total_timesteps"
# A column has a role by bearing its name, or one of these.
ROLES = {
    "run": ("run_name",),
    "metric": ("metric_name", "tag"),
    "series": (),
    "value": (),
    "scale": (),
    "labels": (),
    "evaluation": (),
    "environment_id": ("env_id", "environment", "env"),
    "episode": (),
    "env_step": ("environment_step",),
    "rl_step": (),
    "step": ("global_step", SB3_STEP),
    "timestamp": ("wall_time",),
    "timestamp_ms": (),
}
TEXT_ROLES = ("run", "metric", "series", "scale", "labels", "evaluation", "environment_id")
POSITION_ROLES = ("episode", "env_step", "rl_step", "step")


@dataclass(frozen=True)
class Options:
    """How files are to be read."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    labels: Sequence[str] = ()
    metrics: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


@dataclass
class Layout:
    """Columns by their index. A long table has the role `value`; a wide one has `metrics`."""

    roles: dict[str, int]
    labels: list[int]
    metrics: "MetricColumns | None"
    scale: Scale | None  # None where each row has its own
    renamed: Mapping[str, tuple[str | None, str]] = field(default_factory=dict)  # a column's run and metric
    step_may_lack: bool = False

    @property
    def text_columns(self) -> list[int]:
        return [self.roles[role] for role in TEXT_ROLES if role in self.roles] + self.labels


class MetricColumns:
    """Columns that are each a metric. An optional one is dropped, with a warning, if it starts with only text."""

    def __init__(self, place: Place, required: Mapping[int, str], optional: Mapping[int, str]) -> None:
        self._place = place
        self._names = {**required, **optional}
        self._undecided = set(optional)
        names = list(self._names.values())
        if len(set(names)) < len(names):
            raise place.error(f"two columns are named {next(name for name in names if names.count(name) > 1)!r}")

    def read(self, block: Block) -> tuple[Ints, Ints, Floats, list[str]]:
        """For each cell that has a value, row by row: its row, its index into the names, and the value."""
        for column in sorted(self._undecided):
            if block.holds_only_text(column):
                self._undecided.remove(column)
                name = self._names.pop(column)
                how = option(f"--label {name}", f"labels=[{name!r}]")
                self._place.warn(f"column {name!r} holds text, so it is left out. In a table, {how} makes it a label")
        if not self._names:
            raise self._place.error("it has no column of numbers to import")
        columns = sorted(self._names, key=self._names.__getitem__)
        values, present = (np.column_stack(part) for part in zip(*map(block.numbers, columns), strict=True))
        self._undecided -= {columns[index] for index in np.flatnonzero(present.any(axis=0))}
        rows, which = np.nonzero(present)
        return rows, which, values[present], [self._names[column] for column in columns]


def position_names(options: Options) -> set[str]:
    """The names by which a header is known."""
    chosen = (options.columns.get(role) for role in POSITION_ROLES)
    usual = (name for role in POSITION_ROLES for name in (role, *ROLES[role]))
    return {normal_name(name) for name in (*chosen, *usual) if name}


def no_position_error(place: Place) -> MetranaValidationError:
    return place.error(
        f"no column says where its points stand. Call one {', '.join(POSITION_ROLES[:-1])} or step, "
        f"or give it that role, as in {column_option('step', 'NAME')}. An unusual separator needs "
        + option("--separator", "separator=")
    )


def find_layout(header: Sequence[str], options: Options, place: Place) -> Layout:
    def index_of(name: object) -> int:
        found = [index for index, other in enumerate(header) if other == str(name)]
        found = found or [index for index, other in enumerate(header) if normal_name(other) == normal_name(str(name))]
        if len(found) > 1:
            raise place.error(f"two columns are named {name!r}")
        if not found:
            raise place.error(f"it has no column {name!r}.{suggest(str(name), header)}")
        return found[0]

    roles = {role: index_of(name) for role, name in options.columns.items() if name not in (None, "")}
    labels, metrics = [index_of(name) for name in options.labels], [index_of(name) for name in options.metrics]
    free = {i: name for i, name in enumerate(header) if name and i not in (*roles.values(), *labels, *metrics)}
    for role in (role for role in ROLES if role not in options.columns):
        found = [index for index, name in free.items() if normal_name(name) in (role, *ROLES[role])]
        if len(found) > 1:
            first, second = (header[index] for index in found[:2])
            raise place.error(
                f"{first!r} and {second!r} could both be the {role}. Choose: {column_option(role, first)}"
            )
        if found:
            roles[role] = found[0]
            del free[found[0]]
    scale = _scale(roles, header, place)
    if "metric" not in roles and "series" not in roles:
        if "value" in roles:
            metrics.append(roles.pop("value"))
        required = {index: header[index] for index in metrics}
        return Layout(roles, labels, MetricColumns(place, required, {} if options.metrics else free), scale)
    if "value" not in roles or options.metrics:
        role = "metric" if "metric" in roles else "series"
        raise place.error(
            f"column {header[roles[role]]!r} seems to name each row's metric. If so, name the one column of values "
            f"with {column_option('value', 'NAME')}; if not, use {column_option(role, '')}"
        )
    if free:
        how = option("--label NAME", "labels=[...]")
        place.warn(f"columns with no role are left out: {', '.join(map(repr, free.values()))}. {how} makes one a label")
    return Layout(roles, labels, None, scale)


def _scale(roles: Mapping[str, int], header: Sequence[str], place: Place) -> Scale | None:
    if not any(role in roles for role in POSITION_ROLES):
        raise no_position_error(place)
    if "scale" in roles:
        return None
    if "step" in roles and any(role in roles for role in ("environment_id", "episode", "env_step")):
        name = header[roles["step"]]
        raise place.error(
            f"column {name!r} could be the step within an episode or the RL step. Choose: "
            f"{column_option('env_step', name)} or {column_option('rl_step', name)}"
        )
    if "env_step" in roles:
        # The frames of `fetch_rl_env_points` mix both scales.
        return None if "series" in roles else Scale.ENVIRONMENT_STEP
    if "episode" in roles:
        return Scale.EPISODE
    if "environment_id" in roles:
        raise place.error(
            f"an environment's points need an episode or an env_step column. Name one, as in "
            f"{column_option('episode', 'NAME')}, or use {option('--label NAME', 'labels=[...]')} for the environment"
        )
    return Scale.ML_STEP
