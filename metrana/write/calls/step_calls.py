"""`log_rl_environment_step`, and `plan_block` for the episode engine."""

import math
from collections import defaultdict
from collections.abc import Sequence
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.points import SERIES_SHIFT
from metrana.store.public_tables import NO_EPISODE
from metrana.store.records.kind import Entry
from metrana.write.calls.buffer import pack_float
from metrana.write.calls.by_hand import catch_up_if_shared, note_non_finite
from metrana.write.calls.state import Calls
from metrana.write.calls.step_positions import (
    Column,
    Plan,
    PointPositions,
    highest,
    one_step,
    one_step_each,
    plan_steps,
)
from metrana.write.calls.streams import REWARD, CallGroups
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_name,
    environment_ids,
    is_number,
    named_values,
    split_vectors,
)

_OPTIONAL_INT = (int, type(None))
_FLOAT = np.dtype(np.float64)
_ONLY_TEXT = {str}
_STEP_SCALE = Scale.ENVIRONMENT_STEP


def log_steps(
    calls: Calls,
    metric_name: Any,
    value: Any,
    rl_step: Any,
    episode: Any,
    evaluation: Any,
    env_step: Any,
    first_step: int,
    env_id: Any,
    labels: Any,
    timestamp: Any,
) -> None:
    now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
    is_listed = type(env_id) is list and env_id and type(env_id[0]) is str  # the usual case, without a call
    ids, single = (env_id, False) if is_listed else environment_ids(env_id)
    if calls.recorded_ids or calls.waiting_rounds:
        catch_up_if_shared(calls, REWARD, metric_name, ids, labels, evaluation)
    if type(rl_step) is type(now) is int and 0 <= rl_step <= MAX_POSITION:
        entry = _plain_step(
            calls, metric_name, value, rl_step, episode, evaluation, env_step, first_step, ids, single, labels, now
        )
        if entry:
            calls.add((entry,), rl_step)
            if calls.note_values:
                _note_non_finite(calls, entry)
            return
    positions = _checked(episode, env_step, rl_step, now)
    by_shape: dict[tuple[int, ...], dict[str, Floats]] = defaultdict(dict)
    pairs = named_values(metric_name, value)
    for name, given in split_vectors(pairs) if single else pairs:
        values = as_values(name, given)
        by_shape[values.shape][name if type(name) is str else check_name("metric_name", name)] = values
    plans = []
    for shape, named in by_shape.items():
        series_groups = calls.streams.groups_of_steps(tuple(named), labels, evaluation)
        fitted = _fit(next(iter(named)), shape, len(ids), single, positions)
        if 0 not in shape:
            steps = _steps((len(ids), math.prod(shape) // len(ids)), None, first_step, **fitted)
            plans += _plan(calls, series_groups, ids, steps, list(named.values()))
    commit_plans(calls, plans)
    for plan in plans if calls.note_values else ():
        _note_non_finite(calls, plan.entry)


def _note_non_finite(calls: Calls, entry: Entry) -> None:
    _, _, streams, episodes, _, rl_steps, _, data = entry
    first = int(np.frombuffer(streams, np.int64, 1)[0]) >> SERIES_SHIFT
    note_non_finite(calls, range(first, first + len(data) // len(streams)), (streams, episodes, rl_steps), data)


def plan_block(
    calls: Calls,
    series: tuple[SeriesIdentity, ...],
    values: Sequence[np.ndarray],
    env_ids: Sequence[str],
    episode: Ints,
    env_step: Ints,
    rl_step: int | Ints,
    timestamp: Ints | None,
    valid: np.ndarray,
) -> list[Plan]:
    """Check the valid points of several series at the same positions, for `commit_plans` to log.

    The arrays are `[M, T]` for M ids. `rl_step` and `timestamp` need only broadcast to that.
    """
    if not (count := np.count_nonzero(valid)):
        return []
    mask = None if count == valid.size else valid

    def flat(column: np.ndarray) -> np.ndarray:
        column = column if column.shape == valid.shape else np.broadcast_to(column, valid.shape)
        return column.ravel() if mask is None else column[mask]

    now = time_ns() // 1_000_000 if timestamp is None else flat(timestamp)
    positions = _checked(flat(episode), flat(env_step), rl_step if isinstance(rl_step, int) else flat(rl_step), now)
    arrays = [flat(as_values(identity.metric, given)) for identity, given in zip(series, values, strict=True)]
    return _plan(
        calls, calls.streams.groups_for_engine(series), env_ids, _steps(valid.shape, mask, 0, **positions), arrays
    )


def _plain_step(
    calls: Calls,
    metric_name: Any,
    value: Any,
    rl_step: int,
    episode: Any,
    evaluation: Any,
    env_step: Any,
    first_step: int,
    ids: Sequence[str],
    single: bool,
    labels: Any,
    now: int,
) -> Entry | None:
    """The calls that a training loop makes at every step. None, with no position changed, for any other."""
    if type(metric_name) is str:
        if not (is_number(value) if single else _is_one_each(value, ids)):
            return None
        series_group, values = calls.streams.single_series(metric_name, _STEP_SCALE, labels, evaluation), [value]
    elif type(metric_name) is dict and value is None:
        values = list(metric_name.values())
        if set(map(type, metric_name)) != _ONLY_TEXT or not all(
            map(is_number, values) if single else (_is_one_each(one, ids) for one in values)
        ):
            return None
        if len(series_groups := calls.streams.groups_of_steps(tuple(metric_name), labels, evaluation)) != 1:
            return None
        ((series_group, places),) = series_groups
        values = [values[place] for place in places]
    else:
        return None
    if type(episode) is np.int64:
        episode = int(episode)
    if episode is None:
        episode = NO_EPISODE
    elif not series_group.episodic or (type(episode) is int and not 0 <= episode <= MAX_POSITION):
        return None
    if single:
        number = calls.streams.environments.numbers.get(ids[0])
        if number is None or type(episode) is not int or type(env_step) not in _OPTIONAL_INT:
            return None
        data = pack_float(value) if value is not None else b"".join(map(pack_float, values))
        return one_step(series_group, number, data, rl_step, episode, env_step, first_step, now)
    if series_group.episodic is not (episode is not NO_EPISODE):
        return None
    if value is not None and value.ndim == 2:
        if type(episode) is np.ndarray and episode.shape == value.shape:
            episode = episode[:, 0]
        if type(env_step) is np.ndarray and env_step.shape == value.shape:
            env_step = env_step[:, 0]
    envs = calls.streams.environments_in(series_group, ids, env_step is None)
    if len(series_group.series) != len(values):  # it has just been split
        return None
    data = _side_by_side(values) if value is None else value.astype(_FLOAT).tobytes()
    return one_step_each(series_group, envs, data, rl_step, episode, env_step, first_step, now)


def _is_one_each(value: Any, ids: Sequence[str]) -> bool:
    if type(value) is not np.ndarray or not (count := len(ids)):
        return False
    return (value.shape == (count,) or value.shape == (count, 1)) and value.dtype.kind in "fiub"


def _side_by_side(values: Sequence[Any]) -> bytes:
    """The bytes of `[N, S]` float64 values, from each series' N."""
    if len(values) == 1:
        return values[0].astype(np.float64, copy=False).tobytes()
    return np.ascontiguousarray(np.array([one.ravel() for one in values]).T, dtype=np.float64).tobytes()


def _checked(episode: Any, env_step: Any, rl_step: Any, timestamp: Any) -> dict[str, Any]:
    return {
        "episode": NO_EPISODE if episode is None else as_positions("episode", episode),
        "env_step": None if env_step is None else as_positions("env_step", env_step),
        "rl_step": as_positions("rl_step", rl_step),
        "timestamp": timestamp,
    }


def _fit(
    metric_name: str, shape: tuple[int, ...], count: int, single: bool, positions: dict[str, Any]
) -> dict[str, Any]:
    """The positions as integers, or flat with one for each point. An `env_step` that is not becomes `head_step`."""
    if (len(shape) > 1) if single else (not 1 <= len(shape) <= 2 or shape[0] != count):
        expected = (
            "one env_id it must be a scalar or [T]"
            if single
            else f"{count} env_ids it must be [{count}] or [{count}, T]"
        )
        raise MetranaValidationError(f"the value of {metric_name!r} has shape {list(shape)}, but for {expected}")
    fitted = dict(positions)
    for argument, column in positions.items():
        is_array = isinstance(column, np.ndarray)
        if is_array and column.shape == shape:
            fitted[argument] = column.ravel()
        elif is_array and column.shape != (count,):
            raise MetranaValidationError(
                f"{argument} has shape {list(column.shape)}, but must be a scalar, one for each "
                f"environment ([{count}]) or one for each point of {metric_name!r} ({list(shape)})"
            )
        elif argument == "env_step":
            fitted.update(env_step=None, head_step=column)
        elif is_array:
            fitted[argument] = column.repeat(shape[-1] if shape else 1)
    return fitted


def _steps(
    shape: tuple[int, int],
    valid: np.ndarray | None,
    first_step: int,
    episode: Column,
    head_step: Column | None = None,
    **rest: Any,
) -> PointPositions:
    rows, sizes = None, np.full(*shape)
    if valid is not None:
        sizes = valid.reshape(shape).sum(axis=1)
        rows = sizes.nonzero()[0]
        sizes = sizes[rows]
    ends = sizes.cumsum()
    episode = np.full(ends[-1], episode) if isinstance(episode, int) else episode
    return PointPositions(rows, ends - sizes, episode, head_step=head_step, first_step=first_step, **rest)


def _plan(
    calls: Calls, series_groups: CallGroups, ids: Sequence[str], steps: PointPositions, values: list[Floats]
) -> list[Plan]:
    numbering = steps.env_step is None and steps.head_step is None
    return [
        plan_steps(series_group, envs, steps, _side_by_side([values[place] for place in places]))
        for series_group, places, envs in calls.streams.with_environments(series_groups, ids, numbering)
    ]


def commit_plans(calls: Calls, plans: list[Plan]) -> None:
    # Positions first: Ctrl-C in between then leaves a gap, never two points at one position.
    for plan in plans:
        plan.advance()
    if plans:
        calls.add([plan.entry for plan in plans], max(highest(plan.rl_step) for plan in plans))
