"""`log_rl_environment_step`, and `log_block` for the package's own recorders."""

import math
from collections import defaultdict
from collections.abc import Sequence
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.arrays import Floats
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.store.records.kind import Entry
from metrana.store.tables import NO_EPISODE
from metrana.write.calls.buffer import pack_float
from metrana.write.calls.state import Calls
from metrana.write.calls.step_positions import Plan, Steps, highest, one_step, one_step_each, plan_steps
from metrana.write.calls.streams import Company, SeriesArguments
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_name,
    environment_ids,
    is_number,
    named_values,
    warn_caller,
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
    if type(rl_step) is type(now) is int and 0 <= rl_step <= MAX_POSITION:
        entry = _plain_step(
            calls, metric_name, value, rl_step, episode, evaluation, env_step, first_step, ids, single, labels, now
        )
        if entry:
            calls.add((entry,), rl_step)
            return
    positions = _checked(episode, env_step, rl_step, now)
    by_shape: dict[tuple[int, ...], dict[str, Floats]] = defaultdict(dict)
    for name, given in named_values(metric_name, value):
        values = as_values(name, given)
        by_shape[values.shape][name if type(name) is str else check_name("metric_name", name)] = values
    if (
        len(by_shape) > 1
        and single
        and () in by_shape
        and (long := [shape for shape in by_shape if math.prod(shape) > 1])
    ):
        warn_caller(
            f"{next(iter(by_shape[long[0]]))!r} is an array beside single values, so it is stored as that many "
            "steps. If it is a vector at one step, give each part a name, or record it as a trace with log_rollout."
        )
    plans = []
    for shape, named in by_shape.items():
        company = calls.streams.company(tuple(named), labels, evaluation)
        fitted = _fit(next(iter(named)), shape, len(ids), single, positions)
        if 0 not in shape:
            steps = _steps((len(ids), math.prod(shape) // len(ids)), None, first_step, **fitted)
            plans += _plan(calls, company, ids, steps, list(named.values()))
    _commit(calls, plans)


def log_block(
    calls: Calls,
    series: Sequence[SeriesArguments],
    values: Any,
    env_ids: Sequence[str],
    episode: Any,
    env_step: Any,
    rl_step: Any,
    timestamp: Any = None,
    valid: Any = None,
) -> None:
    """Log several series, each a (name, labels, evaluation), at the same positions. It stores all of them or none.

    Each value is `[M]` or `[M, T]`, and the positions and `valid` broadcast to that. Only valid points are logged.
    """
    arrays = [as_values(name, given) for (name, _, _), given in zip(series, values, strict=True)]
    if not arrays:
        return
    shape = arrays[0].shape
    if shape[:1] != (len(env_ids),) or any(array.shape != shape for array in arrays):
        raise MetranaValidationError(f"for {len(env_ids)} env_ids the values have shapes {[a.shape for a in arrays]}")
    valid = None if valid is None or np.all(valid) else np.broadcast_to(np.asarray(valid, dtype=bool), shape)
    if 0 in shape or (valid is not None and not valid.any()):
        return

    def flat(column: Any) -> Any:
        if column is None or not np.ndim(column):
            return column
        column = np.broadcast_to(column, shape)
        return column.ravel() if valid is None else column[valid]

    now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(flat(timestamp))
    env_step = None if env_step is None else np.broadcast_to(env_step, shape)
    positions = _checked(flat(episode), flat(env_step), flat(rl_step), now)
    steps = _steps((shape[0], arrays[0].size // shape[0]), valid, 0, **positions)
    _commit(calls, _plan(calls, calls.streams.mixed_company(series), env_ids, steps, list(map(flat, arrays))))


def _plain_step(
    calls: Calls,
    metric_name: Any,
    value: Any,
    rl_step: int,
    episode: Any,
    evaluation: Any,
    env_step: Any,
    first_step: int,
    ids: Any,
    single: bool,
    labels: Any,
    now: int,
) -> Entry | None:
    """The calls that a training loop makes at every step. None, with no position changed, for any other."""
    if type(metric_name) is str:
        if not (is_number(value) if single else _is_one_each(value, ids)):
            return None
        track, values = calls.streams.series(metric_name, _STEP_SCALE, labels, evaluation), [value]
    elif type(metric_name) is dict and value is None:
        values = list(metric_name.values())
        if set(map(type, metric_name)) != _ONLY_TEXT or not all(
            map(is_number, values) if single else (_is_one_each(one, ids) for one in values)
        ):
            return None
        if len(company := calls.streams.company(tuple(metric_name), labels, evaluation)) != 1:
            return None
        ((track, places),) = company
        values = [values[place] for place in places]
    else:
        return None
    if type(episode) is np.int64:
        episode = int(episode)
    if episode is None:
        episode = NO_EPISODE
    elif not track.episodic or (type(episode) is int and not 0 <= episode <= MAX_POSITION):
        return None
    if single:
        slot = track.slots.get(ids[0])
        if slot is None or type(episode) is not int or type(env_step) not in _OPTIONAL_INT:
            return None
        data = pack_float(value) if value is not None else b"".join(map(pack_float, values))
        return one_step(track, slot, data, rl_step, episode, env_step, first_step, now)
    if track.episodic is not (episode is not NO_EPISODE):
        return None
    if value is not None and value.ndim == 2:
        if type(episode) is np.ndarray and episode.shape == value.shape:
            episode = episode[:, 0]
        if type(env_step) is np.ndarray and env_step.shape == value.shape:
            env_step = env_step[:, 0]
    group = calls.streams.group(track, ids, env_step is None)
    if len(track.series) != len(values):  # it has just been split
        return None
    data = _side_by_side(values) if value is None else value.astype(_FLOAT).tobytes()
    return one_step_each(track, group, data, rl_step, episode, env_step, first_step, now)


def _is_one_each(value: Any, ids: Any) -> bool:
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


def _fit(metric_name: str, shape: tuple[int, ...], count: int, single: bool, positions: dict[str, Any]) -> Any:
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
    shape: tuple[int, int], valid: Any, first_step: int, episode: Any, head_step: Any = None, **rest: Any
) -> Steps:
    rows, sizes = None, np.full(*shape)
    if valid is not None:
        sizes = valid.reshape(shape).sum(axis=1)
        rows = sizes.nonzero()[0]
        sizes = sizes[rows]
    ends = sizes.cumsum()
    episode = np.full(ends[-1], episode) if isinstance(episode, int) else episode
    return Steps(rows, ends - sizes, episode, head_step=head_step, first_step=first_step, **rest)


def _plan(calls: Calls, company: Company, ids: Any, steps: Steps, values: list[Floats]) -> list[Plan]:
    numbering = steps.env_step is None and steps.head_step is None
    return [
        plan_steps(track, group, steps, _side_by_side([values[place] for place in places]))
        for track, places, group in calls.streams.groups(company, ids, numbering)
    ]


def _commit(calls: Calls, plans: list[Plan]) -> None:
    # Positions first: Ctrl-C in between then leaves a gap, never two points at one position.
    for plan in plans:
        plan.advance()
    if plans:
        calls.add([plan.entry for plan in plans], max(highest(plan.rl_step) for plan in plans))
