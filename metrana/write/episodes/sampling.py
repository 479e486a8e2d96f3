"""Which episodes keep their summaries, where all of them would take too much room. It does no I/O."""

from collections.abc import Sequence

import numpy as np

from metrana.model.arrays import Ints

_SHARE = 0.25  # of a run's other bytes
_FREE_BYTES = 500_000  # which any run may use, so that a short one is not sampled to save next to nothing

# The least that a store takes for these. Lower figures sample sooner, and higher ones could overrun the share.
_POINT_BYTES, _REPEATED_POINT_BYTES, _EPISODE_BYTES = 6.0, 1.0, 70
_SAMPLED_VALUES = 256  # of a series in a block, to see how many only repeat


class EpisodeSampler:
    """Keeps the same number of every ten episodes of an environment, and at least one.

    That number follows the whole run so far, and the choice goes by an episode's number. So neither depends on how an
    episode went, and a mean over the sample is unbiased.
    """

    def __init__(self) -> None:
        self._allowed = 0.0  # all three are bytes
        self._wanted = 0
        self._spent = 0.0

    def earn(self, series: Sequence[np.ndarray], steps: int, episodes: int) -> None:
        """Count a block's `[T, N]` series, of whose entries `steps` are stored, and the episodes that ended in it."""
        step_bytes = 0.0
        for values in series:
            some = values.flat[:_SAMPLED_VALUES]
            varied = np.count_nonzero(some[1:] != some[:-1]) / max(len(some) - 1, 1)
            step_bytes += _REPEATED_POINT_BYTES + varied * (_POINT_BYTES - _REPEATED_POINT_BYTES)
        self._allowed += _SHARE * (steps * step_bytes + episodes * _EPISODE_BYTES)

    def choose(self, environments: Ints, episodes: Ints, size: int) -> np.ndarray:
        """Which of these episodes to keep. `size` is that of all their summaries."""
        self._wanted += size
        if not size or self._spent + size <= _FREE_BYTES or self._wanted <= self._allowed:
            tenths = 10
        else:
            tenths = int(10 * self._allowed / self._wanted) - (self._spent > self._allowed)
            tenths = max(tenths, int(10 * (_FREE_BYTES - self._spent) / size), 1)
        self._spent += size * tenths / 10
        # Each ten episodes begin at another place, or a cycle of two or five tasks would always lose the same ones.
        shift = (episodes // 10).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)
        return (episodes + environments + shift.astype(np.int64)) * 7 % 10 < tenths
