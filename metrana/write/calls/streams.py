"""Where each stream that a writer logs stands, so that a call can be numbered and checked on the spot."""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.columns import Ints
from metrana.store.records.stream_ids import SeriesLimit
from metrana.write.calls.buffer import Buffer
from metrana.write.calls.validation import DEFAULT_ENVIRONMENT, check_environments, check_name, refuse, series_identity

UNSET = -(2**62)  # the episode of a stream that has no point
_CACHED_GROUPS = 16
_LENGTH = itemgetter(0)  # of a cached group, from its key

# (series, environments about to be written, whether the call numbers its points) -> None. Fills `series.stored`.
Resume = Callable[["Series", list[str], bool], None]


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


class Series:
    """An RL series. Each environment has a slot in its arrays, which hold the stream's highest position."""

    def __init__(self, identity: SeriesIdentity) -> None:
        self.identity = identity
        self.episodic: bool | None = None
        self.slots: dict[str, int] = {}
        self.highest_rl_step = 0
        self.stored: dict[str, list[int]] | None = None  # positions in the store; None until they are read
        self.contested: set[str] = set()  # environments in which another writer may be alive
        self.groups: dict[Any, Group] = {}
        self.warned_of_lag = False
        self._allocate(np.empty((4, 0), dtype=np.int64))

    def add(self, name: str, stream: int) -> None:
        slot = len(self.slots)
        if slot == len(self.episode):
            self._allocate(np.concatenate([self._table, np.empty((4, max(slot, 1)), dtype=np.int64)], axis=1))
        episode, env_step, rl_step = (self.stored or {}).pop(name, (UNSET, 0, 0))
        self._table[:, slot] = episode, env_step, rl_step, stream
        self.highest_rl_step = max(self.highest_rl_step, rl_step)
        self.slots[name] = slot

    def _allocate(self, table: Ints) -> None:
        self._table = table
        self.episode, self.env_step, self.rl_step, self.stream = table
        # One item of a memoryview is several times quicker than one of an array.
        self.cells: tuple[Any, ...] = tuple(row.data for row in table)


class Streams:
    """All the RL series of one writer."""

    def __init__(self, buffer: Buffer, resume: Resume, limit: SeriesLimit) -> None:
        self._limit = limit
        self._buffer = buffer
        self._resume = resume
        self.by_identity: dict[SeriesIdentity, Series] = {}
        self._by_arguments: dict[Any, Series] = {}
        self._by_environment: dict[str, list[tuple[Series, int]]] = defaultdict(list)

    def series(self, metric_name: Any, scale: Scale, labels: Any, evaluation: Any) -> Series:
        try:
            key = (metric_name, scale is Scale.EPISODE, evaluation, labels if labels is None else (*labels.items(),))
            return self._by_arguments[key]
        except (KeyError, TypeError, AttributeError):
            identity = series_identity(metric_name, scale, labels, evaluation)
        if identity not in self.by_identity:
            self._limit.admit(identity)
            self.by_identity[identity] = Series(identity)
        self._by_arguments[key] = self.by_identity[identity]
        return self.by_identity[identity]

    def slot(self, series: Series, name: str, numbering: bool) -> int:
        if name not in series.slots:
            self._add(series, [check_name("env_id", name)], numbering)
        return series.slots[name]

    def group(self, series: Series, env_id: Any, numbering: bool) -> Group:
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

    def _add(self, series: Series, names: list[str], numbering: bool) -> None:
        self._resume(series, names, numbering)
        for name in names:
            self._buffer.streams.append((series.identity, name))
            series.add(name, len(self._buffer.streams) - 1)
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
