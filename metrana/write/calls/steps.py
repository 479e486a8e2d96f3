"""Numbering and checking the points of `log_rl_environment_step`."""

from typing import Any, NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.store.records.columns import Floats, Ints
from metrana.store.records.kind import ENTRY_WEIGHT, Entry
from metrana.store.records.step_points import StepPoints
from metrana.store.tables import NO_EPISODE
from metrana.write.calls.buffer import column_bytes, pack_float, pack_int
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import UNSET, Group, Track

Column = int | Ints

_ONE = np.array(1, dtype=np.int64)  # NumPy adds an array faster than an int


class StepArguments(NamedTuple):
    """A call's checked positions. `episode` is NO_EPISODE for a non-episodic series."""

    episode: Column
    env_step: Column | None
    rl_step: Column
    timestamp: Column
    first_step: int  # where counting starts in an episode


class Plan(NamedTuple):
    """Points that have passed every check, and where they leave their streams. Nothing has changed yet."""

    series: Track
    group: Group
    entry: Entry
    episodic: bool
    episode: Column
    env_step: Column
    rl_step: Column

    def advance(self) -> None:
        series, slots, rl_step = self.series, self.group.slots, self.rl_step
        series.episodic = self.episodic
        series.highest_rl_step = max(
            series.highest_rl_step, rl_step if isinstance(rl_step, int) else int(rl_step.max())
        )
        series.env_step[slots] = self.env_step
        series.episode[slots] = self.episode
        series.rl_step[slots] = rl_step


def commit(calls: Calls, plans: list[Plan], rl_step: Any) -> None:
    # Positions first: Ctrl-C in between then leaves a gap, never two points at one position.
    for plan in plans:
        plan.advance()
    if plans:
        calls.add([plan.entry for plan in plans], rl_step if isinstance(rl_step, int) else int(rl_step.max()))


def one_step(
    series: Track, slot: int, value: float, rl_step: int, episode: int, env_step: int | None, first_step: int, now: int
) -> Entry | None:
    """Advance one stream by one point. None, with nothing changed, leaves it to `plan_steps` to say what is wrong."""
    episodes, env_steps, rl_steps, streams = series.cells
    last_episode = episodes[slot]
    if episode == last_episode:
        if env_step is None:
            env_step = env_steps[slot] + 1
        elif env_step <= env_steps[slot]:
            return None
    elif episode < last_episode or series.episodic is not (episode != NO_EPISODE):
        return None
    elif env_step is None:
        env_step = first_step
    if rl_step < rl_steps[slot] or not 0 <= env_step <= MAX_POSITION:
        return None
    env_steps[slot], episodes[slot], rl_steps[slot] = env_step, episode, rl_step
    if rl_step > series.highest_rl_step:
        series.highest_rl_step = rl_step
    return (
        StepPoints,
        ENTRY_WEIGHT + 1,
        pack_int(streams[slot]),
        pack_int(episode),
        pack_int(env_step),
        pack_int(rl_step),
        pack_int(now),
        pack_float(value),
    )


def one_step_each(
    series: Track, group: Group, values: Any, rl_step: int, episode: Any, env_step: Any, first_step: int, now: int
) -> Entry | None:
    """As `one_step`, for a point in each of several streams that comes straight after the last."""
    slots, count = group.slots, len(values)
    if type(episode) is int:
        episode_bytes = pack_int(episode) * count
    elif _is_column(episode, values):
        episode_bytes = episode.tobytes()
    else:
        return None
    last_episodes, steps = series.episode[slots], series.env_step[slots] + _ONE
    if begins_episode := episode_bytes != last_episodes.tobytes():
        jumps = episode - last_episodes
        # Read as unsigned, a step back is a long jump too. So is one from UNSET.
        unsigned = jumps.view(np.uint64)
        if unsigned.item(unsigned.argmax()) > MAX_POSITION:
            return None
        if type(episode) is not int and episode.item(episode.argmax()) > MAX_POSITION:
            return None
        steps[jumps.nonzero()] = first_step
    step_bytes = steps.tobytes()
    if env_step is not None and not (_is_column(env_step, values) and env_step.tobytes() == step_bytes):
        return None
    if rl_step < series.highest_rl_step or steps.item(steps.argmax()) > MAX_POSITION:
        return None
    series.env_step[slots] = steps
    if begins_episode:
        series.episode[slots] = episode
    series.rl_step[slots] = series.highest_rl_step = rl_step
    return (
        StepPoints,
        ENTRY_WEIGHT + count,
        group.stream_bytes,
        episode_bytes,
        step_bytes,
        pack_int(rl_step) * count,
        pack_int(now) * count,
        values.astype(np.float64).tobytes(),
    )


def _is_column(column: Any, values: Floats) -> bool:
    return type(column) is np.ndarray and column.dtype == _ONE.dtype and column.shape == values.shape


def fit_shapes(metric_name: str, values: Floats, count: int, single: bool, arguments: StepArguments) -> Any:
    """The values as [M] or [M, T], and the arguments as scalars, [M] or [M, T] to go with them."""
    shape = values.shape
    if (len(shape) > 1) if single else (not 1 <= len(shape) <= 2 or shape[0] != count):
        expected = (
            "one env_id it must be a scalar or [T]"
            if single
            else f"{count} env_ids it must be [{count}] or [{count}, T]"
        )
        raise MetranaValidationError(f"the value of {metric_name!r} has shape {list(shape)}, but for {expected}")
    reshaped: dict[str, Any] = {}
    for index, column in enumerate(arguments[:4]):
        if isinstance(column, np.ndarray):
            if column.shape != shape and column.shape != (count,):
                raise MetranaValidationError(
                    f"{arguments._fields[index]} has shape {list(column.shape)}, but must be a scalar, one for each "
                    f"environment ([{count}]) or one for each point of {metric_name!r} ({list(shape)})"
                )
            if single and shape and column.shape == shape:
                reshaped[arguments._fields[index]] = column[None]
    return values[None] if single else values, arguments._replace(**reshaped) if reshaped else arguments


def plan_steps(series: Track, group: Group, values: Floats, arguments: StepArguments) -> Plan:
    episode, env_step, rl_step, timestamp, first_step = arguments
    episodic = not isinstance(episode, int) or episode != NO_EPISODE
    if series.episodic is (not episodic):
        raise MetranaValidationError(
            f"episode must {'be None' if episodic else 'not be None'} for {series.identity.key!r}, "
            f"which was first logged {'without' if episodic else 'with'} episodes"
        )
    count = len(values)
    if isinstance(episode, int):
        episode = np.frombuffer(pack_int(episode) * count, np.int64)
    head_episode = _head(episode)
    head_step = _check_heads(series, group, head_episode, _head(env_step), _head(rl_step), first_step)
    if values.ndim == 1:
        streams, steps, size = group.stream_bytes, head_step, count
        last = episode, head_step, rl_step
    else:
        size, length = values.size, values.shape[1]
        steps = _count_on(episode, head_step, length, env_step, first_step)
        _check_rows(series, group, episode, steps if _is_per_point(env_step) else None, rl_step)
        last = _tail(episode), steps[:, -1], _tail(rl_step)
        streams = group.streams_repeated(length)
        episode, rl_step, timestamp = (_per_point(column, length) for column in (episode, rl_step, timestamp))
    if (env_step is None or values.ndim == 2) and steps.flat[steps.argmax()] > MAX_POSITION:
        raise MetranaValidationError(f"env_step of {series.identity.key!r} would pass 2**53")
    columns = episode.tobytes(), steps.tobytes(), column_bytes(rl_step, size), column_bytes(timestamp, size)
    return Plan(series, group, (StepPoints, ENTRY_WEIGHT + size, streams, *columns, values.tobytes()), episodic, *last)


def _is_per_point(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 2


def _head(column: Any) -> Any:
    return column[:, 0] if isinstance(column, np.ndarray) and column.ndim == 2 else column


def _tail(column: Any) -> Any:
    return column[:, -1] if _is_per_point(column) else column


def _per_point(column: Any, length: int) -> Any:
    return column if isinstance(column, int) or column.ndim == 2 else column.repeat(length)


def _check_heads(
    series: Track, group: Group, episode: Ints, env_step: Column | None, rl_step: Column, first_step: int
) -> Ints:
    """Check that each stream's first point follows its last one, and return those points' env steps."""
    last_episode, last_step = series.episode[group.slots], series.env_step[group.slots]
    same_episodes = episode.tobytes() == last_episode.tobytes()
    back: Any = None if same_episodes else episode < last_episode
    if env_step is None:
        env_step = last_step + 1
        if not same_episodes:
            env_step[episode != last_episode] = first_step
    else:
        if isinstance(env_step, int):
            env_step = np.full(len(episode), env_step)
        back = env_step <= last_step if same_episodes else back | ((env_step <= last_step) & (episode == last_episode))
    if back is not None and np.count_nonzero(back):
        at = int(back.argmax())
        raise _going_back(series, group, at, (episode[at], env_step[at]), (last_episode[at], last_step[at]))
    if not isinstance(rl_step, int) or rl_step < series.highest_rl_step:
        last_rl_step = series.rl_step[group.slots]
        if np.count_nonzero(back := (rl_step < last_rl_step) & (last_episode != UNSET)):
            at = int(back.argmax())
            raise _rl_step_going_back(series, group, at, np.broadcast_to(rl_step, back.shape)[at], last_rl_step[at])
    return env_step


def _count_on(episode: Ints, head_step: Ints, length: int, env_step: Any, first_step: int) -> Ints:
    """Every point's env step, as [M, T]."""
    if _is_per_point(env_step):
        return env_step
    if episode.ndim == 1:
        return head_step[:, None] + np.arange(length)
    begins = np.ones(episode.shape, dtype=bool)
    np.not_equal(episode[:, 1:], episode[:, :-1], out=begins[:, 1:])
    first = np.flatnonzero(begins)
    starts = np.full(len(first), first_step if env_step is None else 0)
    starts[first % length == 0] = head_step
    steps = np.repeat(starts - first, np.diff(first, append=begins.size))
    steps += np.arange(begins.size)
    return steps.reshape(episode.shape)


def _check_rows(series: Track, group: Group, episode: Ints, env_step: Ints | None, rl_step: Any) -> None:
    """Check that each environment's points advance among themselves. Steps that we counted need no check."""
    back: Any = episode[:, 1:] < episode[:, :-1] if episode.ndim == 2 else False
    if env_step is not None:
        stalls = env_step[:, 1:] <= env_step[:, :-1]
        back = back | (stalls & (episode[:, 1:] == episode[:, :-1]) if episode.ndim == 2 else stalls)
    if np.count_nonzero(back):
        at, step = np.argwhere(back)[0]
        episodes = episode[at, step : step + 2] if episode.ndim == 2 else [episode[at]] * 2
        steps = (0, 0) if env_step is None else env_step[at, step : step + 2]
        raise _going_back(series, group, at, (episodes[1], steps[1]), (episodes[0], steps[0]))
    if _is_per_point(rl_step) and np.count_nonzero(back := rl_step[:, 1:] < rl_step[:, :-1]):
        at, step = np.argwhere(back)[0]
        raise _rl_step_going_back(series, group, at, rl_step[at, step + 1], rl_step[at, step])


def _going_back(series: Track, group: Group, at: int, given: Any, last: Any) -> MetranaValidationError:
    where = f"{series.identity.key!r} in environment {group.names[at]!r}"
    if given[0] < last[0]:
        return MetranaValidationError(f"episode goes back: {where} has reached episode {last[0]}, and got {given[0]}")
    episode = "" if last[0] == NO_EPISODE else f" of episode {last[0]}"
    return MetranaValidationError(
        f"env_step must advance: {where} has reached step {last[1]}{episode}, and got {given[1]}"
    )


def _rl_step_going_back(series: Track, group: Group, at: int, given: int, last: int) -> MetranaValidationError:
    return MetranaValidationError(
        f"rl_step goes back: {series.identity.key!r} in environment {group.names[at]!r} has reached RL step {last}, "
        f"and got {given}. To resume from a checkpoint, pass rewind_to_rl_step to init."
    )
