"""`log_rl_environment_step`."""

from collections.abc import Sequence
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.store.records.kind import Entry
from metrana.store.tables import NO_EPISODE
from metrana.write.calls.state import Calls
from metrana.write.calls.steps import StepArguments, commit, fit_shapes, one_step, one_step_each, plan_steps
from metrana.write.calls.streams import environment_ids
from metrana.write.calls.validation import (
    DEFAULT_ENVIRONMENT,
    as_positions,
    as_timestamps,
    as_values,
    is_number,
    named_values,
)

_OPTIONAL_INT = (int, type(None))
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
    if (
        type(rl_step) is type(now) is int
        and type(metric_name) is str
        and 0 <= rl_step <= MAX_POSITION
        and (
            entry := _plain_step(
                calls, metric_name, value, rl_step, episode, evaluation, env_step, first_step, env_id, labels, now
            )
        )
    ):
        calls.add((entry,), rl_step)
        return
    arguments = StepArguments(
        NO_EPISODE if episode is None else as_positions("episode", episode),
        None if env_step is None else as_positions("env_step", env_step),
        as_positions("rl_step", rl_step),
        now,
        first_step,
    )
    ids, single = environment_ids(env_id)
    plans = []
    for name, given in named_values(metric_name, value):
        series = calls.streams.series(name, _STEP_SCALE, labels, evaluation)
        values, fitted = fit_shapes(name, as_values(name, given), len(ids), single, arguments)
        if values.size:
            plans.append(plan_steps(series, calls.streams.group(series, ids, env_step is None), values, fitted))
    commit(calls, plans, arguments.rl_step)


def log_block(
    calls: Calls,
    series: Sequence[tuple[str, Any, Any]],
    values: Any,
    env_ids: Sequence[str],
    episode: Any,
    env_step: Any,
    rl_step: Any,
    timestamp: Any = None,
    valid: Any = None,
) -> None:
    """Log several series, each a (name, labels, evaluation), at the same positions.

    Each value is `[M]` or `[M, T]`, and the positions and `valid` broadcast to that. Only valid points are logged.
    """
    shape = np.shape(values[0])
    columns = [None if c is None else np.broadcast_to(c, shape) for c in (rl_step, episode, env_step, timestamp)]
    parts: list[Any] = [(env_ids, ...)]
    if valid is not None and not np.all(valid):
        rows = np.broadcast_to(valid, shape).reshape(len(env_ids), -1)
        parts = [(name, (at, rows[at])[: len(shape)]) for at, name in enumerate(env_ids) if rows[at].any()]
    for ids, chosen in parts:
        rl_step, episode, env_step, now = (None if c is None else c[chosen] for c in columns)
        for (name, labels, evaluation), value in zip(series, values, strict=True):
            log_steps(
                calls, name, np.asarray(value)[chosen], rl_step, episode, evaluation, env_step, 0, ids, labels, now
            )


def _plain_step(
    calls: Calls,
    metric_name: str,
    value: Any,
    rl_step: int,
    episode: Any,
    evaluation: Any,
    env_step: Any,
    first_step: int,
    env_id: Any,
    labels: Any,
    now: int,
) -> Entry | None:
    """The calls that a training loop makes at every step. None, with nothing changed, for any other."""
    series = calls.streams.series(metric_name, _STEP_SCALE, labels, evaluation)
    if type(episode) is np.int64:
        episode = int(episode)
    if episode is None:
        episode = NO_EPISODE
    elif not series.episodic or (type(episode) is int and not 0 <= episode <= MAX_POSITION):
        return None
    if env_id is None or type(env_id) is str:
        slot = series.slots.get(DEFAULT_ENVIRONMENT if env_id is None else env_id)
        if slot is not None and is_number(value) and type(episode) is int and type(env_step) in _OPTIONAL_INT:
            return one_step(series, slot, value, rl_step, episode, env_step, first_step, now)
    elif (
        type(value) is np.ndarray
        and type(env_id) in (list, tuple)
        and value.shape in ((len(env_id),), (len(env_id), 1))
        and value.dtype.kind in "fiub"
        and len(value)
        and series.episodic is (episode is not NO_EPISODE)
    ):
        if value.ndim == 2:
            shape, value = value.shape, value[:, 0]
            if type(episode) is np.ndarray and episode.shape == shape:
                episode = episode[:, 0]
            if type(env_step) is np.ndarray and env_step.shape == shape:
                env_step = env_step[:, 0]
        group = calls.streams.group(series, env_id, env_step is None)
        return one_step_each(series, group, value, rl_step, episode, env_step, first_step, now)
    return None
