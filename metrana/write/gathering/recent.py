"""Where the latest steps were stored, so that values which come later can be put beside them."""

import numpy as np

from metrana.model.tracker import Steps

# After this many, a recorder has its backlog drained. More would take memory, and fewer make each value dearer to log.
MAX_WAITING_VALUES = 2**19
STEP_WEIGHT = 64  # in values: what a waiting step costs besides its own


class RecentPositions:
    """A ring of the latest rows of some environments' positions.

    Attributes:
        reach: How many rows back values may go: two million steps in all, and from 64 to 65,536 rows.
        rows: How many have been added.
    """

    def __init__(self, size: int) -> None:
        self.reach = min(max(2**21 // size, 64), 2**16)
        self.rows = 0
        self._height = self.reach + MAX_WAITING_VALUES // (size + STEP_WEIGHT) + 1  # later steps share the drain
        self._episode = np.zeros((self._height, size), dtype=np.int64)
        self._env_step = np.zeros((self._height, size), dtype=np.int32)
        self._kept = np.zeros((self._height, size), dtype=bool)
        self._rl_step = np.zeros((self._height, 1), dtype=np.int64)

    def add(self, steps: Steps, kept: np.ndarray, rl_step: np.ndarray) -> None:
        rows = np.arange(self.rows, self.rows + len(rl_step)) % self._height
        self._episode[rows], self._env_step[rows], self._kept[rows] = steps.episode, steps.env_step, kept
        self._rl_step[rows] = rl_step
        self.rows += len(rows)

    def at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The episodes, the env steps, which entries were stored, and the RL steps."""
        rows = rows % self._height
        return self._episode[rows], self._env_step[rows], self._kept[rows], self._rl_step[rows]
