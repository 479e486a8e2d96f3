"""Series groups: series that are logged in the same calls, and the position that they share in each environment."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.totals import Slots
from metrana.store.ids import UNSET
from metrana.store.names import Names
from metrana.store.points import SERIES_SHIFT
from metrana.write.calls.environments import Progress, with_room

# Whether a stored series has episodes, and by environment its last (episode, env step, RL step).
StoredPositions = tuple[bool | None, Mapping[str, Sequence[int]]]

_NOWHERE = np.array([[UNSET], [0], [0]])


class CallEnvironments(NamedTuple):
    """The environments of one call, within one series group."""

    names: Sequence[str]  # a copy of `env_id`, by which the next such call is recognised
    numbers: Ints  # the writer's, from `Environments`
    slots: Slots  # in the series group's arrays
    streams: Ints  # their codes in a buffer entry
    stream_bytes: bytes


class SeriesGroup:
    """Series that have always been logged together, and so share their positions. Often there is only one.

    Each environment that it has met has a slot in the arrays `episode`, `env_step` and `rl_step`, which hold the
    highest position there. Slot 0 stands for all the others.

    Attributes:
        slot_of: By an environment's number. It may be shorter than the list of environments.
        code: That of its first series in a buffer entry, to be joined with an environment's number.
    """

    def __init__(self, names: Names, series: Sequence[SeriesIdentity], progress: Progress) -> None:
        self.progress = progress
        self.episodic: bool | None = None
        self.highest_rl_step = 0
        self.highest_env_step = 0  # or more, which saves looking at every one
        self.warned_of_lag = False
        self._names = names
        self._size = 1
        self._dropped = _NOWHERE  # the furthest positions of the environments that it has forgotten
        self._use(_NOWHERE.copy(), np.zeros(0, dtype=np.int32))
        self._set_series(series)

    @property
    def identity(self) -> SeriesIdentity:
        return self.series[0]

    def slots_of(self, numbers: Ints) -> Ints:
        if (known := len(self._names.environments)) > len(self.slot_of):
            self._use(self._table, with_room(self.slot_of, known, 0))
        return self.slot_of[numbers].astype(np.int64)

    def positions(self) -> list[list[int]]:
        """The furthest positions: one with the highest episode, and the one that is latest by RL step."""
        return _furthest(np.concatenate([self._table[:, : self._size], self._dropped], axis=1)).T.tolist()

    def add(self, names: Sequence[str], numbers: Ints, stored: StoredPositions) -> None:
        """Give slots to environments for which `slots_of` gave 0."""
        added = self._add_slots(numbers)
        added[:] = _NOWHERE
        episodic, positions = stored
        if positions:
            added[:] = np.array([positions.get(name, (UNSET, 0, 0)) for name in names]).T
            self.highest_rl_step = max(self.highest_rl_step, int(added[2].max()))
            self.highest_env_step = max(self.highest_env_step, int(added[1].max()))
        self.episodic = episodic if self.episodic is None else self.episodic

    def save(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The indexes of those of these environments that it has met, and their positions as three rows."""
        (met,) = (numbers < len(self.slot_of)).nonzero()
        met = met[self.slot_of[numbers[met]] > 0]
        return met, self._table[:, self.slot_of[numbers[met]]]

    def drop(self, numbers: Ints) -> None:
        """Forget these environments. The others get new slots."""
        met, positions = self.save(numbers)
        if len(met):
            self._dropped = _furthest(np.concatenate([self._dropped, positions], axis=1))
            self.slot_of[numbers[met]] = 0
            (kept,) = self.slot_of.nonzero()
            table = np.ascontiguousarray(self._table[:, np.append(0, self.slot_of[kept])])
            self.slot_of[kept], self._size = np.arange(1, len(kept) + 1), len(kept) + 1
            self._use(table, self.slot_of)
            self.cached_envs.clear()

    def restore(self, numbers: Ints, positions: Ints) -> None:
        self.slots_of(numbers)
        self._add_slots(numbers)[:] = positions

    def split_off(self, leaving: Sequence[SeriesIdentity]) -> "SeriesGroup":
        """Move some of its series to a new group, at the same positions."""
        other = SeriesGroup(self._names, leaving, self.progress)
        other.episodic, other._size, other._dropped = self.episodic, self._size, self._dropped
        other.highest_rl_step, other.highest_env_step = self.highest_rl_step, self.highest_env_step
        other._use(self._table.copy(), self.slot_of.copy())
        self._set_series([identity for identity in self.series if identity not in leaving])
        return other

    def note_progress(self, envs: CallEnvironments) -> None:
        progress, numbers, episodes = self.progress, envs.numbers, self.episode[envs.slots]
        latest = progress.result_episode if self.identity.scale is Scale.EPISODE else progress.step_episode
        latest[numbers] = np.maximum(latest[numbers], episodes)
        rl_steps = np.where(episodes == UNSET, -1, self.rl_step[envs.slots])
        progress.rl_step[numbers] = np.maximum(progress.rl_step[numbers], rl_steps)

    def _add_slots(self, numbers: Ints) -> Ints:
        """Returns their part of the table, for the caller to fill."""
        start, self._size = self._size, self._size + len(numbers)
        if self._size > len(self.episode):
            self._use(with_room(self._table, self._size, 0), self.slot_of)
        self.slot_of[numbers] = np.arange(start, self._size)
        return self._table[:, start : self._size]

    def _set_series(self, series: Sequence[SeriesIdentity]) -> None:
        self.series = tuple(series)
        self.cached_envs: dict[tuple[int, str, str], CallEnvironments] = {}
        self.code = len(self._names.series) << SERIES_SHIFT
        self.series_numbers = tuple(range(len(self._names.series), len(self._names.series) + len(series)))
        self._names.series += series

    def _use(self, table: Ints, slot_of: np.ndarray) -> None:
        self._table, self.slot_of = table, slot_of
        self.episode, self.env_step, self.rl_step = table
        # One item of a memoryview is several times quicker than one of an array.
        self.cells: tuple[Any, ...] = tuple(row.data for row in (*table, slot_of))


def _furthest(positions: Ints) -> Ints:
    episode, env_step, rl_step = positions = positions[:, positions[0] != UNSET]
    return positions[:, [episode.argmax(), np.lexsort((env_step, episode, rl_step))[-1]]] if len(episode) else positions
