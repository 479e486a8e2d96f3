"""The environments that a writer is logging: a number for each id, and how far each has got."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import filterfalse

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.totals import Slots
from metrana.store.names import pick
from metrana.write.calls.buffer import Buffer
from metrana.write.calls.validation import check_environments

# With this many, the idle ones are evicted to a file. Fewer would save a few megabytes, and move more back and forth.
_LEAST_FOR_EVICTION = 16_384


def with_room(array: np.ndarray, size: int, fill: int) -> np.ndarray:
    """The array, or a copy whose last axis has at least this size. It grows by a quarter, to be copied seldom."""
    if size <= (old := array.shape[-1]):
        return array
    shape = (*array.shape[:-1], max(size, old + old // 4))
    grown = np.full(shape, fill, array.dtype) if fill else np.zeros(shape, array.dtype)
    grown[..., :old] = array
    return grown


def as_slice(indexes: Ints) -> Slots:
    """A slice if the indexes are consecutive, since that is quicker to index with."""
    first, size = indexes.item(0), len(indexes)
    is_range = indexes.item(-1) == first + size - 1 and not np.count_nonzero(indexes[1:] <= indexes[:-1])
    return slice(first, first + size) if is_range else indexes


class Progress:
    """How far each environment has got in training, or in evaluation. Arrays by its number; -1 stands for none.

    Attributes:
        rl_step: The latest RL step of any series. Read it, and the next two, through `Streams.progress`.
        step_episode: The latest episode of any series of steps.
        result_episode: The latest episode of any series of results.
        tracked_episode: The latest episode in which the episode engine has numbered a step, stored or not.
        tracked_rl_step: That step's RL step.
        source: The number of the source that gave the engine that step.
        rollout_slot: The tracker's slot in which `log_rollout` follows the environment.
    """

    def __init__(self) -> None:
        self._use(np.empty((7, 0), dtype=np.int64))

    def make_room(self, size: int) -> None:
        if size > len(self.rl_step):
            self._use(with_room(self._table, size, -1))

    def save(self, numbers: Ints) -> Ints:
        """All rows but `rollout_slot`."""
        return self._table[:-1, numbers]

    def restore(self, numbers: Ints, saved: Ints | int) -> None:
        self._table[:-1, numbers] = saved

    def _use(self, table: Ints) -> None:
        self._table = table
        self.rl_step, self.step_episode, self.result_episode = table[:3]
        self.tracked_episode, self.tracked_rl_step, self.source, self.rollout_slot = table[3:]
        # One item of a memoryview is several times quicker than one of an array.
        self.rl_step_cells, self.step_episode_cells, self.result_episode_cells = (row.data for row in table[:3])


class Environments:
    """Gives each environment a number, which buffer entries hold in place of its id. An evicted one's is reused.

    Attributes:
        kinds: The values of `evaluation` that have been met.

    Args:
        restore_idle: Is given ids that have no number, and adds those that were idle.
    """

    def __init__(self, buffer: Buffer, restore_idle: Callable[[Sequence[str]], None]) -> None:
        self.names = buffer.names.environments
        self.numbers: dict[str, int] = {}
        self.kinds: tuple[bool, ...] = (False,)
        self._buffer, self._restore_idle = buffer, restore_idle
        self._progress = Progress(), Progress()
        self._latest: tuple[Sequence[str], Ints] = (), np.zeros(0, dtype=np.int64)
        self._evict_at = _LEAST_FOR_EVICTION
        self._free: list[int] = []  # the next to be used is last
        # Forgotten environments whose numbers may still be in the buffer's entries, up to a mark.
        self._freeing: deque[tuple[int, dict[str, int]]] = deque()

    @property
    def is_eviction_due(self) -> bool:
        return len(self.numbers) >= self._evict_at

    def progress(self, evaluation: bool) -> Progress:
        if evaluation:
            self.kinds = False, True
        progress = self._progress[evaluation]
        progress.make_room(len(self.names))
        return progress

    def numbers_of(self, env_ids: Sequence[str]) -> Ints:
        return self.checked(env_ids)[1]

    def checked(self, env_ids: Sequence[str]) -> tuple[Sequence[str], Ints]:
        """The ids as text, and their numbers. Those that are new are checked, and get numbers."""
        if env_ids is self._latest[0]:
            return self._latest
        try:
            numbers = np.fromiter(map(self.numbers.__getitem__, env_ids), np.int64, len(env_ids))
        except (KeyError, TypeError):
            names = check_environments(env_ids)
            self._restore_idle(list(filterfalse(self.numbers.__contains__, names)))
            self.add(list(filterfalse(self.numbers.__contains__, names)))
            numbers = np.fromiter(map(self.numbers.__getitem__, names), np.int64, len(names))
            env_ids = env_ids if set(map(type, env_ids)) == {str} else names
        if type(env_ids) is tuple:  # which cannot change, and comes again for each series of a block
            self._latest = env_ids, numbers
        return env_ids, numbers

    def look_up(self, env_ids: Sequence[str]) -> Ints:
        """The numbers of checked ids, with -1 for those that the writer has never met."""
        if unknown := list(filterfalse(self.numbers.__contains__, env_ids)):
            self._restore_idle(unknown)
        return np.array([self.numbers.get(name, -1) for name in env_ids], dtype=np.int64)

    def add(self, new: list[str]) -> None:
        while self._freeing and self._buffer.has_batched(self._freeing[0][0]):
            self._free += reversed(self._freeing.popleft()[1].values())
        for _, forgotten in self._freeing:  # a batch must not have one environment under two numbers
            self.numbers.update((name, forgotten.pop(name)) for name in new if name in forgotten)
            new = list(filterfalse(self.numbers.__contains__, new))
        reused = min(len(new), len(self._free))
        for name in new[:reused]:
            number = self.numbers[name] = self._free.pop()
            self.names[number] = name
        start = len(self.names)
        self.names += new[reused:]
        self.numbers.update(zip(new[reused:], range(start, len(self.names)), strict=True))

    def take_idle(self, rl_step: int) -> Ints:
        """The numbers of those that have had nothing at this RL step or the one before, and have no tracker slot.

        The next eviction is due only at twice as many environments as stay, so that the search stays cheap.
        """
        numbers = np.sort(np.fromiter(self.numbers.values(), np.int64, len(self.numbers)))
        for progress in map(self.progress, self.kinds):
            latest = np.maximum(progress.rl_step[numbers], progress.tracked_rl_step[numbers])
            numbers = numbers[(latest < rl_step - 1) & (progress.rollout_slot[numbers] < 0)]
        self._evict_at = 2 * len(self.numbers)
        return numbers

    def forget(self, numbers: Ints) -> None:
        forgotten = {name: self.numbers.pop(name) for name in pick(self.names, numbers)}
        for progress in map(self.progress, self.kinds):
            progress.restore(numbers, -1)
        self._evict_at = max(_LEAST_FOR_EVICTION, 2 * len(self.numbers))
        self._latest = (), numbers[:0]
        self._freeing.append((self._buffer.mark(), forgotten))
