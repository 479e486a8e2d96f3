"""The environments that a writer has met: a number for each id, and how far each has got.

A language model's every prompt is an environment, so there may be millions. All that is kept about one, apart from its
id, is therefore a column in a few arrays.
"""

from collections.abc import Sequence
from itertools import count, filterfalse

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.totals import Slots
from metrana.write.calls.validation import check_environments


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

    def _use(self, table: Ints) -> None:
        self._table = table
        self.rl_step, self.step_episode, self.result_episode = table[:3]
        self.tracked_episode, self.tracked_rl_step, self.source, self.rollout_slot = table[3:]
        # One item of a memoryview is several times quicker than one of an array.
        self.rl_step_cells, self.step_episode_cells, self.result_episode_cells = (row.data for row in table[:3])


class Environments:
    """`names` is the list by which the buffer's entries name their environments."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.numbers: dict[str, int] = {}
        self.has_evaluation = False
        self._progress = Progress(), Progress()
        self._latest: tuple[Sequence[str], Ints] = (), np.zeros(0, dtype=np.int64)

    def progress(self, evaluation: bool) -> Progress:
        self.has_evaluation |= evaluation
        progress = self._progress[evaluation]
        progress.make_room(len(self.names))
        return progress

    def numbers_of(self, env_ids: Sequence[str]) -> Ints:
        return self.checked(env_ids)[1]

    def checked(self, env_ids: Sequence[str]) -> tuple[Sequence[str], Ints]:
        """The ids as text, and their numbers. Those that are new are checked, and get the next numbers."""
        if env_ids is self._latest[0]:
            return self._latest
        try:
            numbers = np.fromiter(map(self.numbers.__getitem__, env_ids), np.int64, len(env_ids))
        except (KeyError, TypeError):
            names = check_environments(env_ids)
            new = list(filterfalse(self.numbers.__contains__, names))
            start = len(self.names)
            self.names += new
            self.numbers.update(zip(new, count(start)))
            numbers = np.fromiter(map(self.numbers.__getitem__, names), np.int64, len(names))
            env_ids = env_ids if set(map(type, env_ids)) == {str} else names
        if type(env_ids) is tuple:  # which cannot change, and comes again for each series of a block
            self._latest = env_ids, numbers
        return env_ids, numbers
