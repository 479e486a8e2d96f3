"""Where each stream that a writer logs stands, so that a call can be numbered and checked on the spot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.columns import Ints
from metrana.store.records.names import SERIES_SHIFT, Names
from metrana.store.records.run_ids import UNSET as UNSET
from metrana.store.records.run_ids import SeriesLimit
from metrana.write.calls.validation import DEFAULT_ENVIRONMENT, check_environments, refuse, series_identity

_CACHED_GROUPS = 16
_LENGTH = itemgetter(0)  # of a cached group, from its key

# Whether a stored series has episodes, and by environment its last (episode, env step, RL step).
Standing = tuple[bool | None, Mapping[str, Sequence[int]]]


class Past(Protocol):
    """What earlier writers left in the run."""

    shared: bool  # whether the run has, or has had, another writer

    def streams(self, identity: SeriesIdentity, names: list[str], numbering: bool) -> Standing:
        """Where a series stands in environments that are about to be written."""

    def environment(self, name: str) -> list[int]:
        """An environment's latest RL step and episode; -1 for none."""

    def last_points(self, identities: list[SeriesIdentity]) -> Sequence[Any]:
        """Each run-level series' highest step and its value, or None."""


class Group(NamedTuple):
    """The environments of one call, within one series."""

    names: Any  # a copy of `env_id`, by which it is recognised
    slots: slice | Ints
    streams: Ints
    stream_bytes: bytes
    repeated: dict[int, bytes]

    def streams_repeated(self, length: int) -> bytes:
        """The stream of each point of an [M, length] call. The latest is kept, since lengths tend to recur."""
        if length not in self.repeated:
            self.repeated.clear()
            self.repeated[length] = self.streams.repeat(length).tobytes()
        return self.repeated[length]


class Track:
    """An RL series. Each environment has a slot in its arrays, which hold the stream's highest position."""

    def __init__(self, identity: SeriesIdentity, number: int) -> None:
        self.identity = identity
        self.number = number
        self.episodic: bool | None = None
        self.slots: dict[str, int] = {}
        self.highest_rl_step = 0
        self.groups: dict[Any, Group] = {}
        self.warned_of_lag = False
        self._allocate(np.empty((4, 0), dtype=np.int64))

    def add(self, names: list[str], numbers: list[int], standing: Standing) -> None:
        start, stop = len(self.slots), len(self.slots) + len(names)
        if stop > len(self.episode):
            self._allocate(np.concatenate([self._table, np.empty((4, stop), dtype=np.int64)], axis=1))
        added = self._table[:, start:stop]
        added[:3], added[3] = [[UNSET], [0], [0]], np.array(numbers) | self.number << SERIES_SHIFT
        episodic, stored = standing
        if stored:
            added[:3] = np.array([stored.get(name, (UNSET, 0, 0)) for name in names]).T
            self.highest_rl_step = max(self.highest_rl_step, int(added[2].max()))
        self.episodic = episodic if self.episodic is None else self.episodic
        self.slots.update(zip(names, range(start, stop), strict=True))

    def _allocate(self, table: Ints) -> None:
        self._table = table
        self.episode, self.env_step, self.rl_step, self.stream = table
        # One item of a memoryview is several times quicker than one of an array.
        self.cells: tuple[Any, ...] = tuple(row.data for row in table)


class Streams:
    """All the RL series of one writer."""

    def __init__(self, names: Names, past: Past, limit: SeriesLimit) -> None:
        self._limit = limit
        self._names = names
        self._past = past
        self._numbers: dict[str, int] = {}
        self.by_identity: dict[SeriesIdentity, Track] = {}
        self._by_arguments: dict[Any, Track] = {}
        self._by_environment: dict[str, list[tuple[Track, int]]] = defaultdict(list)

    def series(self, metric_name: Any, scale: Scale, labels: Any, evaluation: Any) -> Track:
        try:
            key = (metric_name, scale is Scale.EPISODE, evaluation, labels if labels is None else (*labels.items(),))
            return self._by_arguments[key]
        except (KeyError, TypeError, AttributeError):
            identity = series_identity(metric_name, scale, labels, evaluation)
        if identity not in self.by_identity:
            self._limit.admit(identity)
            self.by_identity[identity] = Track(identity, len(self._names.tracks))
            self._names.tracks.append((identity,))
        self._by_arguments[key] = self.by_identity[identity]
        return self.by_identity[identity]

    def group(self, series: Track, env_id: Any, numbering: bool) -> Group:
        """`env_id` is what `environment_ids` returned."""
        try:
            key = (len(env_id), env_id[0], env_id[-1])
            group = series.groups[key]
            if group.names is env_id or group.names == env_id:
                return group
        except (KeyError, TypeError):
            pass
        count = len(env_id)
        try:
            slots = np.fromiter(map(series.slots.__getitem__, env_id), np.int64, count)
        except (KeyError, TypeError):
            names = check_environments(env_id)
            self._add(series, [name for name in names if name not in series.slots], numbering)
            slots = np.array([series.slots[name] for name in names])
        ascending = not np.count_nonzero(slots[1:] <= slots[:-1])
        if not ascending and len(set(env_id)) < count:
            check_environments(env_id)
        first = slots.item(0)
        chosen = slice(first, first + count) if ascending and slots.item(-1) == first + count - 1 else slots
        streams = series.stream[chosen]
        if len(series.groups) >= _CACHED_GROUPS:
            # Subsets that come once, such as the environments whose episodes ended, must not push out the whole.
            del series.groups[min(series.groups, key=_LENGTH)]
        series.groups[key] = group = Group(env_id[:], chosen, streams, streams.tobytes(), {})
        return group

    def latest(self, name: str) -> tuple[int, int, int]:
        """An environment's latest RL step and episode (-1 for none), and its current episode."""
        rl_step = episode = -1
        current = 0
        for series, slot in self._by_environment.get(name, ()):
            if (last := series.cells[0][slot]) != UNSET:
                rl_step, episode = max(rl_step, series.cells[2][slot]), max(episode, last)
                current = max(current, last + (series.identity.scale is Scale.EPISODE))
        return rl_step, episode, current

    def _add(self, series: Track, names: list[str], numbering: bool) -> None:
        standing = self._past.streams(series.identity, names, numbering)
        for name in names:
            if name not in self._numbers:
                self._names.environments.append(name)
                self._numbers[name] = len(self._names.environments) - 1
        series.add(names, [self._numbers[name] for name in names], standing)
        for name in names:
            self._by_environment[name].append((series, series.slots[name]))


def environment_ids(env_id: Any) -> tuple[Any, bool]:
    """A list or tuple of ids, yet to be checked, and whether `env_id` named just one without a list."""
    if isinstance(env_id, list | tuple):
        return env_id, False
    if env_id is None or isinstance(env_id, str):
        return (DEFAULT_ENVIRONMENT if env_id is None else env_id,), True
    if getattr(env_id, "ndim", None) == 1:
        return env_id.tolist(), False
    raise refuse("env_id", "a string or a list of strings", env_id)
