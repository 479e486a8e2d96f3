"""`log_rl_episode`."""

import warnings
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.kind import ENTRY_WEIGHT, Entry
from metrana.write.calls.buffer import column_bytes, pack_float, pack_int
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import Group, Track, environment_ids
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_shape,
    is_number,
    named_values,
)


def log_episodes(
    calls: Calls,
    metric_name: Any,
    value: Any,
    rl_step: Any,
    evaluation: Any,
    episode: Any,
    env_id: Any,
    labels: Any,
    timestamp: Any,
) -> None:
    given_episode = None if episode is None else as_positions("episode", episode)
    rl_step = as_positions("rl_step", rl_step)
    now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
    if type(given_episode) is type(rl_step) is type(now) is int and type(env_id) is str and is_number(value):
        series = (
            calls.streams.series(metric_name, Scale.EPISODE, labels, evaluation) if type(metric_name) is str else None
        )
        if series is not None and (slot := series.slots.get(env_id)) is not None:
            calls.add((_one_episode(series, slot, value, rl_step, given_episode, now),), rl_step)
            return
    ids, single = environment_ids(env_id)
    count = len(ids)
    for argument, column in (("episode", given_episode), ("rl_step", rl_step), ("timestamp", now)):
        check_shape(argument, column, (count,), "one for each env_id")
    entries, reached = [], []
    for name, given in named_values(metric_name, value):
        series = calls.streams.series(name, Scale.EPISODE, labels, evaluation)
        values = as_values(name, given)
        if values.shape != (count,) and not (single and not values.ndim):
            expected = "one env_id it must be a scalar" if single else f"{count} env_ids it must be [{count}]"
            raise MetranaValidationError(f"the value of {name!r} has shape {list(values.shape)}, but for {expected}")
        if not count:
            continue
        group = calls.streams.group(series, ids, episode is None)
        episodes = _next_episodes(calls, series, group) if given_episode is None else given_episode
        columns = (column_bytes(column, count) for column in (episodes, int(episode is None), rl_step, now))
        entries.append((EpisodePoints, ENTRY_WEIGHT + count, group.stream_bytes, *columns, values.tobytes()))
        reached.append((series, group.slots, episodes))
    for series, slots, episodes in reached:
        series.episode[slots] = np.maximum(series.episode[slots], episodes)
        series.rl_step[slots] = np.maximum(series.rl_step[slots], rl_step)
    if entries:
        calls.add(entries, rl_step if isinstance(rl_step, int) else int(rl_step.max()))


def _next_episodes(calls: Calls, series: Track, group: Group) -> Any:
    episodes = np.maximum(series.episode[group.slots], -1) + 1
    if episodes[episodes.argmax()] > MAX_POSITION:
        raise MetranaValidationError(f"episode of {series.identity.key!r} would pass 2**53")
    for name, episode in zip(group.names, episodes.tolist(), strict=True):
        if series.warned_of_lag:
            break
        if (latest := calls.streams.latest(name)[1]) > episode + 1:
            series.warned_of_lag = True
            warnings.warn(
                f"{series.identity.key!r} was logged with no episode, so it goes to its own next one, {episode}, "
                f"but environment {name!r} is at episode {latest}. Pass episode= to line them up.",
                MetranaWarning,
                stacklevel=5,
            )
    return episodes


def _one_episode(series: Track, slot: int, value: float, rl_step: int, episode: int, now: int) -> Entry:
    episodes, _, rl_steps, streams = series.cells
    episodes[slot], rl_steps[slot] = max(episodes[slot], episode), max(rl_steps[slot], rl_step)
    columns = map(pack_int, (streams[slot], episode, 0, rl_step, now))
    return (EpisodePoints, ENTRY_WEIGHT + 1, *columns, pack_float(value))
