"""Numbering and checking environment steps, and making buffer entries of them."""

from typing import NamedTuple, TypeGuard

import numpy as np

from metrana.model.arrays import Ints, group_sizes
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.totals import Slots
from metrana.store.public_tables import NO_EPISODE
from metrana.store.records.kind import ENTRY_WEIGHT, WEIGHT_BYTES, Entry
from metrana.store.records.step_points import StepPoints, block_weight
from metrana.write.calls.buffer import column_bytes, pack_int
from metrana.write.calls.series_groups import CallEnvironments, SeriesGroup

Column = int | Ints

_INTEGER = np.dtype(np.int64)
_ONE = np.array(1, dtype=_INTEGER)  # NumPy adds an array faster than an int


class PointPositions(NamedTuple):
    """The positions of a call's points, each environment's together. A column has one for all, or one for each."""

    rows: Ints | None  # which of the call's environments have points; None for all
    first: Ints  # where each one's begin
    episode: Ints  # NO_EPISODE for a non-episodic series
    env_step: Ints | None
    head_step: Column | None  # instead of `env_step`: only that of each environment's first point
    rl_step: Column
    timestamp: Column
    first_step: int  # where counting starts in an episode


class Plan(NamedTuple):
    """Points that have passed every check, and where they leave their streams. Nothing has changed yet."""

    series_group: SeriesGroup
    slots: Slots
    entry: Entry
    episode: Ints
    env_step: Ints
    rl_step: Column

    def advance(self) -> None:
        series_group, slots, rl_step = self.series_group, self.slots, self.rl_step
        series_group.episodic = bool(self.episode[0] != NO_EPISODE)
        series_group.highest_rl_step = max(series_group.highest_rl_step, highest(rl_step))
        series_group.highest_env_step = max(series_group.highest_env_step, highest(self.env_step))
        series_group.env_step[slots] = self.env_step
        series_group.episode[slots] = self.episode
        series_group.rl_step[slots] = rl_step


def highest(column: Column) -> int:
    return column if isinstance(column, int) else int(column.max())


def one_step(
    series_group: SeriesGroup,
    number: int,
    values: bytes,
    rl_step: int,
    episode: int,
    env_step: int | None,
    first_step: int,
    now: int,
) -> Entry | None:
    """Advance a series group by a point in one environment. None, with nothing changed, leaves it to `plan_steps`."""
    episodes, env_steps, rl_steps, slots = series_group.cells
    if number >= len(slots) or not (slot := slots[number]):
        return None
    last_episode = episodes[slot]
    if episode == last_episode:
        if env_step is None:
            env_step = env_steps[slot] + 1
        elif env_step <= env_steps[slot]:
            return None
    elif episode < last_episode or series_group.episodic is not (episode != NO_EPISODE):
        return None
    elif env_step is None:
        env_step = first_step
    if (last_rl_step := rl_steps[slot]) > rl_step or not 0 <= env_step <= MAX_POSITION:
        return None
    env_steps[slot] = env_step
    if env_step > series_group.highest_env_step:
        series_group.highest_env_step = env_step
    if episode != last_episode or rl_step != last_rl_step:
        episodes[slot], rl_steps[slot] = episode, rl_step
        if rl_step > series_group.highest_rl_step:
            series_group.highest_rl_step = rl_step
        progress = series_group.progress
        if episode > progress.step_episode_cells[number]:
            progress.step_episode_cells[number] = episode
        if rl_step > progress.rl_step_cells[number]:
            progress.rl_step_cells[number] = rl_step
    return (
        StepPoints,
        ENTRY_WEIGHT + 1 + len(values) // WEIGHT_BYTES,
        pack_int(series_group.code | number),
        pack_int(episode),
        pack_int(env_step),
        pack_int(rl_step),
        pack_int(now),
        values,
    )


def one_step_each(
    series_group: SeriesGroup,
    envs: CallEnvironments,
    values: bytes,
    rl_step: int,
    episode: Column,
    env_step: object,
    first_step: int,
    now: int,
) -> Entry | None:
    """As `one_step`, for a point in each of several environments that comes straight after the last."""
    slots, count = envs.slots, len(envs.streams)
    if type(episode) is int:
        episode_bytes = pack_int(episode) * count
    elif _is_column(episode, count):
        episode_bytes = episode.tobytes()
    else:
        return None
    last_episodes, steps = series_group.episode[slots], series_group.env_step[slots] + _ONE
    if begins_episode := episode_bytes != last_episodes.tobytes():
        jumps = episode - last_episodes
        # Read as unsigned, a step back is a long jump too. So is one from UNSET.
        unsigned = jumps.view(np.uint64)
        if unsigned.item(unsigned.argmax()) > MAX_POSITION:
            return None
        if not isinstance(episode, int) and episode.item(episode.argmax()) > MAX_POSITION:
            return None
        steps[jumps.nonzero()] = first_step
    step_bytes = steps.tobytes()
    if env_step is not None and not (_is_column(env_step, count) and env_step.tobytes() == step_bytes):
        return None
    if rl_step < series_group.highest_rl_step or series_group.highest_env_step >= MAX_POSITION:
        return None
    series_group.highest_env_step += 1
    series_group.env_step[slots] = steps
    if begins_episode:
        series_group.episode[slots] = episode
    series_group.rl_step[slots] = series_group.highest_rl_step = rl_step
    return (
        StepPoints,
        ENTRY_WEIGHT + count + (len(values) - 8 * count) // WEIGHT_BYTES,
        envs.stream_bytes,
        pack_int(episode) if type(episode) is int else episode_bytes,
        step_bytes,
        pack_int(rl_step),
        pack_int(now),
        values,
    )


def _is_column(column: object, count: int) -> TypeGuard[Ints]:
    return type(column) is np.ndarray and column.dtype == _INTEGER and column.shape == (count,)


def plan_steps(series_group: SeriesGroup, envs: CallEnvironments, steps: PointPositions, values: bytes) -> Plan:
    rows, first, episode, env_step, head_step, rl_step, timestamp, first_step = steps
    episodic = bool(episode[0] != NO_EPISODE)
    if series_group.episodic is (not episodic):
        raise MetranaValidationError(
            f"episode must {'be None' if episodic else 'not be None'} for {series_group.identity.key!r}, "
            f"which was first logged {'without' if episodic else 'with'} episodes"
        )
    slots, streams, count = envs.slots, envs.streams, len(episode)
    if rows is not None:
        slots, streams = slots.start + rows if isinstance(slots, slice) else slots[rows], streams[rows]
    sizes, before = (
        group_sizes(first, count),
        (series_group.episode[slots], series_group.env_step[slots], series_group.rl_step[slots]),
    )
    last_episodes = _previous(episode, first, before[0])
    if env_step is None:
        counted = np.where(episode[first] == before[0], before[1] + 1, first_step) if head_step is None else head_step
        env_step = _count_on(episode != last_episodes, first, counted, first_step if head_step is None else 0)
        if env_step.max() > MAX_POSITION:
            raise MetranaValidationError(f"env_step of {series_group.identity.key!r} would pass 2**53")

    def where(at: np.intp) -> str:
        row = int(np.searchsorted(first, at, side="right")) - 1
        return f"{series_group.identity.key!r} in environment {envs.names[row if rows is None else rows[row]]!r}"

    if np.count_nonzero(back := episode < last_episodes):
        at = back.argmax()
        raise MetranaValidationError(
            f"episode goes back: {where(at)} has reached episode {last_episodes[at]}, and got {episode[at]}"
        )
    if steps.env_step is not None or head_step is not None:
        last_steps = _previous(env_step, first, before[1])
        if np.count_nonzero(back := (env_step <= last_steps) & (episode == last_episodes)):
            at = back.argmax()
            raise MetranaValidationError(
                f"env_step must advance: {where(at)} has reached step {last_steps[at]}"
                f"{f' of episode {episode[at]}' if episodic else ''}, and got {env_step[at]}"
            )
    if not isinstance(rl_step, int) or rl_step < series_group.highest_rl_step:
        given = np.broadcast_to(rl_step, count)
        last_rl_steps = _previous(given, first, before[2])
        if np.count_nonzero(back := given < last_rl_steps):
            at = back.argmax()
            raise MetranaValidationError(
                f"rl_step goes back: {where(at)} has reached RL step {last_rl_steps[at]}, and got {given[at]}. "
                "To resume from a checkpoint, pass rewind_to_rl_step to init."
            )
    columns = (column_bytes(column, 1) for column in (streams.repeat(sizes), episode, env_step, rl_step, timestamp))
    entry = StepPoints, ENTRY_WEIGHT + block_weight(count, len(series_group.series)), *columns, values
    ends = first + sizes - 1
    return Plan(
        series_group,
        slots,
        entry,
        episode[ends],
        env_step[ends],
        rl_step if isinstance(rl_step, int) else rl_step[ends],
    )


def _previous(column: Ints, first: Ints, before: Ints) -> Ints:
    """For each point, what the point before it in its environment had."""
    previous = np.empty(len(column), dtype=np.int64)
    previous[1:] = column[:-1]
    previous[first] = before
    return previous


def _count_on(begins_episode: np.ndarray, first: Ints, head_step: Column, first_step: int) -> Ints:
    """Every point's env step, from that of each environment's first."""
    begins_episode[first] = True
    begins = begins_episode.nonzero()[0]
    starts = np.full(len(begins), first_step)
    starts[begins.searchsorted(first)] = head_step
    steps = (starts - begins).repeat(group_sizes(begins, len(begins_episode)))
    steps += np.arange(len(steps))
    return steps
