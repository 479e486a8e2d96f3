"""`log_rl_episode`, and its form for integrations."""

import warnings
from collections.abc import Mapping, Sequence
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.store.names import SERIES_SHIFT
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.kind import ENTRY_WEIGHT, Entry
from metrana.write.calls.buffer import column_bytes, pack_float, pack_int
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import Group, Track
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_shape,
    environment_ids,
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
    named = []
    for name, given in named_values(metric_name, value):
        series = calls.streams.series(name, Scale.EPISODE, labels, evaluation)
        values = as_values(name, given)
        if values.shape != (count,) and not (single and not values.ndim):
            expected = "one env_id it must be a scalar" if single else f"{count} env_ids it must be [{count}]"
            raise MetranaValidationError(f"the value of {name!r} has shape {list(values.shape)}, but for {expected}")
        if count:
            group = calls.streams.group(series, ids, episode is None)
            episodes = _next_episodes(calls, series, group) if given_episode is None else given_episode
            named.append((series, group, episodes, values))
    # Each series counts its own episodes, so only those that were given one share their positions.
    entries = [
        _entry(
            [one[0] for one in own],
            own[0][1].streams,
            own[0][2],
            rl_step,
            now,
            [one[3] for one in own],
            episode is None,
        )
        for own in ([[one] for one in named] if episode is None or not named else [named])
    ]
    for series, group, episodes, _ in named:
        series.episode[group.slots] = np.maximum(series.episode[group.slots], episodes)
        series.rl_step[group.slots] = np.maximum(series.rl_step[group.slots], rl_step)
    if entries:
        calls.add(entries, rl_step if isinstance(rl_step, int) else int(rl_step.max()))


def log_episode_rows(
    calls: Calls,
    env_ids: Sequence[str],
    slots: Ints,
    episode: Ints,
    rl_step: int | Ints,
    values: Mapping[str, Any],
    labels: Any = None,
    evaluation: Any = None,
    timestamp: Any = None,
) -> None:
    """For integrations: a value of each series for each of `slots`, which index `env_ids` and may repeat."""
    slots, episodes, rl_steps = np.asarray(slots), as_positions("episode", episode), as_positions("rl_step", rl_step)
    now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
    for argument, column in (("episode", episodes), ("rl_step", rl_steps), ("timestamp", now)):
        check_shape(argument, column, slots.shape, "one for each slot")
    if not len(slots) or not values:
        return
    columns = [np.broadcast_to(as_values(name, given), slots.shape) for name, given in values.items()]
    tracks = [calls.streams.series(name, Scale.EPISODE, labels, evaluation) for name in values]
    groups = [calls.streams.group(track, env_ids, False) for track in tracks]
    entry = _entry(tracks, groups[0].streams[slots], episodes, rl_steps, now, columns, False)
    order = np.argsort(slots, kind="stable")
    distinct, first = np.unique(slots[order], return_index=True)
    reached = [np.maximum.reduceat(np.broadcast_to(at, slots.shape)[order], first) for at in (episodes, rl_steps)]
    for track, group in zip(tracks, groups, strict=True):
        own = group.slots.start + distinct if isinstance(group.slots, slice) else group.slots[distinct]
        for highest, column in zip((track.episode, track.rl_step), reached, strict=True):
            highest[own] = np.maximum(highest[own], column)
    calls.add([entry], int(reached[1].max()))


def _entry(
    tracks: list[Track], streams: Ints, episode: Any, rl_step: Any, now: Any, values: list[Any], counted: bool
) -> Entry:
    count, numbers = len(streams), tuple(track.cells[3][0] >> SERIES_SHIFT for track in tracks)
    place = (column_bytes(column, count) for column in (streams, episode, rl_step, now))
    data = (values[0] if len(values) == 1 else np.array(values).T).tobytes()
    return (EpisodePoints, ENTRY_WEIGHT + count * (1 + len(tracks) // 2), numbers, counted, *place, data)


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
    columns = map(pack_int, (streams[slot], episode, rl_step, now))
    return (EpisodePoints, ENTRY_WEIGHT + 1, (streams[slot] >> SERIES_SHIFT,), False, *columns, pack_float(value))
