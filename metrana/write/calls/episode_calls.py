"""`log_rl_episode`, and `log_episode_rows` for the episode engine."""

from collections.abc import Sequence
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.arrays import Floats, Ints, group_starts
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.kind import ENTRY_WEIGHT, Entry
from metrana.write.calls.buffer import column_bytes, pack_float, pack_int
from metrana.write.calls.by_hand import catch_up_if_shared, is_numbered_by_engine, note_non_finite
from metrana.write.calls.series_groups import CallEnvironments, SeriesGroup
from metrana.write.calls.state import Calls
from metrana.write.calls.step_positions import Column, highest
from metrana.write.calls.streams import RETURN, is_evaluation
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_shape,
    environment_ids,
    is_number,
    named_values,
    split_vectors,
    warn_caller,
)


def log_episodes(
    calls: Calls,
    metric_name: object,
    value: Any,
    rl_step: object,
    evaluation: object,
    episode: object,
    env_id: object,
    labels: object,
    timestamp: object,
) -> None:
    episodes = None if episode is None else as_positions("episode", episode)
    rl_steps = as_positions("rl_step", rl_step)
    now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
    ids, single = ((env_id,), True) if type(env_id) is str else environment_ids(env_id)
    if calls.recorded_ids or calls.waiting_rounds:
        catch_up_if_shared(calls, RETURN, metric_name, ids, labels, evaluation)
    is_scalar = single and type(metric_name) is str and is_number(value)
    if is_scalar and not isinstance(episodes, np.ndarray) and type(rl_steps) is int and type(now) is int:
        series_group = calls.streams.single_series(metric_name, Scale.EPISODE, labels, evaluation)  # type: ignore[arg-type]
        number = calls.streams.environments.numbers.get(ids[0])
        if number is not None and (entry := _one_episode(calls, series_group, number, value, rl_steps, episodes, now)):
            _add(calls, (entry,), rl_steps)
            return
    for argument, column in (("episode", episodes), ("rl_step", rl_steps), ("timestamp", now)):
        check_shape(argument, column, (len(ids),), "one for each env_id")
    pairs, series_groups, columns = named_values(metric_name, value), [], []
    for name, given in split_vectors(pairs) if single else pairs:
        series_groups.append(calls.streams.single_series(name, Scale.EPISODE, labels, evaluation))
        columns.append(values := as_values(name, given))
        if values.shape != (len(ids),) and not (single and not values.ndim):
            expected = "one env_id it must be a scalar" if single else f"{len(ids)} env_ids it must be [{len(ids)}]"
            raise MetranaValidationError(f"the value of {name!r} has shape {list(values.shape)}, but for {expected}")
    if not (len(ids) and series_groups):
        return
    if episodes is None:
        envs_of_each, counted = _count_episodes(calls, series_groups, ids, labels, evaluation)
        entries = [
            _entry([series_group], envs.streams, reached, rl_steps, now, [values], counted=True)
            for series_group, envs, reached, values in zip(series_groups, envs_of_each, counted, columns, strict=True)
        ]
    else:
        envs_of_each, counted = (
            [calls.streams.environments_in(series_group, ids, False) for series_group in series_groups],
            [episodes] * len(series_groups),
        )
        entries = [_entry(series_groups, envs_of_each[0].streams, episodes, rl_steps, now, columns, counted=False)]
    for series_group, envs, reached in zip(series_groups, envs_of_each, counted, strict=True):
        series_group.episode[envs.slots] = np.maximum(series_group.episode[envs.slots], reached)
        series_group.rl_step[envs.slots] = np.maximum(series_group.rl_step[envs.slots], rl_steps)
    _add(calls, entries, highest(rl_steps))


def _add(calls: Calls, entries: Sequence[Entry], rl_step: int) -> None:
    calls.add(entries, rl_step)
    if calls.note_values:
        for _, _, series, _, *places, _, data in entries:
            note_non_finite(calls, series, places, data)


def log_episode_rows(
    calls: Calls,
    series: tuple[SeriesIdentity, ...],
    values: Sequence[np.ndarray],
    env_ids: Sequence[str],
    columns: Ints,
    episode: Ints,
    rl_step: Ints,
    timestamp: Ints,
) -> None:
    """A value of each series for each of `columns`, which index `env_ids` and may repeat."""
    envs_of_each = calls.streams.with_environments(calls.streams.groups_for_engine(series), env_ids, False)
    series_groups = [series_group for series_group, _, _ in envs_of_each]
    ordered = [as_values(series[index].metric, values[index]) for _, indexes, _ in envs_of_each for index in indexes]
    entry = _entry(
        series_groups, envs_of_each[0][2].streams[columns], episode, rl_step, timestamp, ordered, counted=False
    )
    order = np.argsort(columns, kind="stable")
    first = group_starts(columns[order])
    distinct = columns[order[first]]
    reached = [np.maximum.reduceat(position[order], first) for position in (episode, rl_step)]
    for series_group, _, envs in envs_of_each:
        slots = envs.slots.start + distinct if isinstance(envs.slots, slice) else envs.slots[distinct]
        for latest, position in zip((series_group.episode, series_group.rl_step), reached, strict=True):
            latest[slots] = np.maximum(latest[slots], position)
    calls.add([entry], int(reached[1].max()))


def _entry(
    series_groups: Sequence[SeriesGroup],
    streams: Ints,
    episode: Column,
    rl_step: Column,
    now: Column,
    values: Sequence[Floats],
    *,
    counted: bool,
) -> Entry:
    count = len(streams)
    numbers = sum([series_group.series_numbers for series_group in series_groups], ())
    place = streams.tobytes(), column_bytes(episode, count), column_bytes(rl_step, count), column_bytes(now, count)
    data = (values[0] if len(values) == 1 else np.array(values).T).tobytes()
    return (EpisodePoints, ENTRY_WEIGHT + count * (1 + len(numbers) // 2), numbers, counted, *place, data)


def _count_episodes(
    calls: Calls, series_groups: list[SeriesGroup], env_ids: Sequence[str], labels: object, evaluation: object
) -> tuple[list[CallEnvironments], list[Column]]:
    """For each series: the call's environments in its group, and its next episode in each.

    A return stands for an episode. So where the engine numbers the episodes, it takes one that the engine has not.
    """
    streams = calls.streams
    numbers = streams.environments.numbers_of(env_ids)
    progress = streams.progress(is_evaluation(series_groups[0].identity))
    latest, least = np.maximum(progress.step_episode[numbers], progress.result_episode[numbers]), np.array(0)
    if (
        streams.by_engine
        and is_numbered_by_engine(calls, labels, evaluation)
        and RETURN in [one.identity.metric for one in series_groups]
    ):
        tracked = progress.tracked_episode[numbers]
        least = np.where(tracked < 0, 0, np.maximum(tracked + 1, progress.step_episode[numbers]))
    envs_of_each = [streams.environments_in(series_group, env_ids, True) for series_group in series_groups]
    counted: list[Column] = []
    for series_group, envs in zip(series_groups, envs_of_each, strict=True):
        episodes = np.maximum(series_group.episode[envs.slots] + 1, least)
        if any(calls.past.cut_off_episodes):
            each = zip(envs.names, numbers.tolist(), episodes.tolist(), strict=True)
            episodes = np.array([_past_cut_off(calls, series_group, *one) for one in each], np.int64)
        counted.append(episodes)
        if episodes[episodes.argmax()] > MAX_POSITION:
            raise MetranaValidationError(f"episode of {series_group.identity.key!r} would pass 2**53")
        if not series_group.warned_of_lag and np.count_nonzero(lags := latest > episodes + 1):
            series_group.warned_of_lag, at = True, int(lags.argmax())
            warn_caller(
                f"{series_group.identity.key!r} was logged with no episode, so it goes to its own next one, "
                f"{episodes[at]}, but environment {envs.names[at]!r} is at episode {latest[at]}. "
                "Pass episode= to line them up."
            )
    return envs_of_each, counted


def _past_cut_off(calls: Calls, series_group: SeriesGroup, env_id: str, number: int, episode: int) -> int:
    """The episode for a counted result. It skips those that were cut off before a resume, unless they have gone on."""
    cut_off = calls.past.cut_off_episodes[is_evaluation(series_group.identity)]
    completed, stepped = cut_off.get(env_id, (-1, -1))
    # Steps of many episodes and no result at all: the results are being added afterwards.
    is_afterwards = completed < 0 < stepped and series_group.identity.metric != RETURN
    if is_afterwards or not completed < episode <= stepped:
        return episode
    return stepped if series_group.progress.step_episode[number] == stepped else stepped + 1


def _one_episode(
    calls: Calls, series_group: SeriesGroup, number: int, value: float, rl_step: int, episode: int | None, now: int
) -> Entry | None:
    """The usual call. None, with nothing changed, leaves it to the general way."""
    episodes, _, rl_steps, slots = series_group.cells
    if number >= len(slots) or not (slot := slots[number]):
        return None
    progress, counted = series_group.progress, episode is None
    if episode is None:
        calls.streams.progress(False)
        episode = episodes[slot] + 1
        latest = max(progress.step_episode_cells[number], progress.result_episode_cells[number])
        if not 0 <= episode <= MAX_POSITION or latest > episode + 1:
            return None
        if series_group.identity.metric == RETURN and progress.tracked_episode[number] >= 0:
            return None
        if any(calls.past.cut_off_episodes):
            episode = _past_cut_off(calls, series_group, calls.streams.environments.names[number], number, episode)
    if episode > episodes[slot]:
        episodes[slot] = episode
        if episode > progress.result_episode_cells[number]:
            progress.result_episode_cells[number] = episode
    if rl_step >= rl_steps[slot]:
        rl_steps[slot] = rl_step
        if rl_step > progress.rl_step_cells[number]:
            progress.rl_step_cells[number] = rl_step
    columns = map(pack_int, (series_group.code | number, episode, rl_step, now))
    return (EpisodePoints, ENTRY_WEIGHT + 1, series_group.series_numbers, counted, *columns, pack_float(value))
