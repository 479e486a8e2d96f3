"""Attributes of environments and runs, tags and descriptions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH
from metrana.model.text import without_passwords
from metrana.store.names import pick
from metrana.store.public_tables import NONE
from metrana.store.records.environment_attributes import (
    CELL_WEIGHT,
    HAS_TEXT,
    IF_CHANGED,
    OR_CURRENT,
    EnvironmentAttributes,
    Grid,
)
from metrana.store.records.run_attributes import Description, Descriptions, RunAttribute, RunAttributes, TagChange, Tags
from metrana.write.calls.attribute_grids import Cells, PerEnvironmentFlattener
from metrana.write.calls.buffer import column_bytes, text_weight
from metrana.write.calls.flattening import check_tags, flatten_attributes, whole_entries
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import (
    as_position,
    as_positions,
    check_environment_ids,
    check_evaluation,
    check_name,
    check_shape,
    check_text,
    refuse,
)

_MOST_NANS_BEFORE_TRACES = 64  # attributes of a call; more would take memory in a run that never has traces
_NAN_IN_LIST = re.compile(r'(?:^\[|[\[ ,])"?(?:NaN|nan)"?[,\]]')


def log_environment_attributes(
    calls: Calls, env_id: object, value: object, episode: object, rl_step: object, evaluation: object = None
) -> None:
    if (is_evaluation := check_evaluation(evaluation)) and episode is None:
        raise MetranaValidationError("episode must be given with evaluation=True, since evaluation counts its own")
    if env_id is None:
        raise refuse("env_id", "a string or an integer, or a list of them", env_id)
    names, is_single = check_environment_ids(env_id)
    episodes = None if episode is None else as_positions("episode", episode)
    check_shape("episode", episodes, (len(names),), "one for each env_id")
    if is_single:
        columns = {path: Cells.of(stored) for path, stored in flatten_attributes(value).items()}
    else:
        columns = _cells_by_path(value, len(names), lenient=False)
    given_rl_step = None if rl_step is None else as_position("rl_step", rl_step)
    if episodes is not None:
        _add(calls, list(names), episodes, given_rl_step, columns, is_evaluation, 0)
        return

    def add_to_current_episodes() -> None:
        _, of_steps, of_results = calls.streams.latest(names)
        _add(calls, list(names), np.maximum(of_steps, of_results + 1), given_rl_step, columns, False, OR_CURRENT)

    calls.after_steps(names, add_to_current_episodes)


def log_attribute_rows(
    calls: Calls,
    env_ids: Sequence[str],
    slots: Ints,
    episode: Ints,
    rl_step: int | Ints | None,
    columns: Mapping[str, Any],
    evaluation: bool = False,
) -> None:
    """For integrations: a value in each column for each of `slots`, which index `env_ids` and may repeat.

    Episodes must come in order. A value that equals the one before it is not stored, and an odd one is left out.
    """
    names = [check_name("env_id", name) for name in pick(env_ids, np.asarray(slots))]
    episodes, rl_step = as_positions("episode", episode), None if rl_step is None else as_positions("rl_step", rl_step)
    for argument, column in (("episode", episodes), ("rl_step", rl_step)):
        check_shape(argument, column, (len(names),), "one for each slot")
    _add(
        calls, names, episodes, rl_step, _cells_by_path(columns, len(names), lenient=True), bool(evaluation), IF_CHANGED
    )


def _cells_by_path(value: object, count: int, *, lenient: bool) -> dict[str, Cells]:
    entries, flattener = whole_entries("value", value, count), PerEnvironmentFlattener(count, lenient=lenient)
    if count:
        flattener.add_entries("", entries)
    return flattener.columns()


def _add(
    calls: Calls,
    names: list[str],
    episodes: int | Ints,
    rl_step: int | Ints | None,
    columns: dict[str, Cells],
    evaluation: bool,
    flags: int,
) -> None:
    if not columns:
        return
    if rl_step is None and (rl_step := _rl_step(calls)) is None:
        rl_step = NONE
    place = column_bytes(episodes, len(names)), column_bytes(rl_step, len(names))
    cells, paths = Cells.joined(list(columns.values())), [(path, evaluation) for path in columns]
    weight = text_weight(None) + CELL_WEIGHT * len(cells.kinds) + sum(map(len, cells.texts)) // 24
    calls.add([(EnvironmentAttributes, weight, Grid._make((names, *place, calls.now(), flags, paths, *cells)))])
    for path, column in columns.items():
        if column.texts and (is_nan := _holds_nan(column)).any():  # a NaN is always kept as text too
            at = names, np.arange(len(names)), np.copy(episodes), np.maximum(rl_step, 0)
            arguments = f"attr({path})", np.where(is_nan, np.nan, 0), *at, evaluation
            if calls.note_values:
                calls.note_values(calls, *arguments)
            elif len(calls.nans_before_traces) < _MOST_NANS_BEFORE_TRACES:
                calls.nans_before_traces.append(arguments)


def _holds_nan(cells: Cells) -> np.ndarray:
    """As a number, or in a list. An infinite attribute is an ordinary setting, such as no limit."""
    is_nan = np.isnan(np.frombuffer(cells.numbers))
    if in_lists := {text for text in set(cells.texts) if text.startswith("[") and _NAN_IN_LIST.search(text)}:
        is_nan[np.frombuffer(cells.kinds, np.uint8) & HAS_TEXT != 0] |= [text in in_lists for text in cells.texts]
    return is_nan


def log_run_attributes(calls: Calls, attributes: dict[str, Any]) -> None:
    rl_step, now = _rl_step(calls), calls.now()
    changes = [RunAttribute(path, rl_step, stored, now) for path, stored in attributes.items()]
    calls.add([(RunAttributes, text_weight(change.value.text_value), change) for change in changes])


def change_tags(calls: Calls, tags: object, present: bool) -> None:
    now = calls.now()
    calls.add([(Tags, text_weight(tag), TagChange(tag, present, now)) for tag in check_tags(tags)])


def describe_metric(calls: Calls, metric_name: object, description: object) -> None:
    text = without_passwords(check_text("description", description, MAX_ATTRIBUTE_LENGTH))
    item = Description(check_name("metric_name", metric_name), text)
    calls.add([(Descriptions, text_weight(text), item)])


def _rl_step(calls: Calls) -> int | None:
    """What a rewind judges an attribute by."""
    return calls.resumed_at_rl_step if calls.highest_rl_step is None else calls.highest_rl_step
