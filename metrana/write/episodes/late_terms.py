"""A term of the reward is 0 in every episode that lacks it, so that its mean is that over all episodes."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metrana.model.arrays import Ints

_BYTES_IN_MEMORY = 1_000_000  # of each agent's list of episodes, beyond which the list moves to a temporary file


class EndedEpisodes(NamedTuple):
    """Where and when some episodes ended."""

    env_ids: tuple[str, ...]
    episode: Ints
    rl_step: Ints
    time: Ints


class Terms:
    """One agent's terms, and the episodes that would get a 0 if another term appeared.

    Attributes:
        names: The terms that have been met.
    """

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (it lives as long as the writer)
        weakref.finalize(self, self._file.close).atexit = False

    def remember(self, episodes: EndedEpisodes) -> None:
        pickle.dump((episodes.env_ids, np.array(episodes[1:]).tobytes()), self._file)
        self._file.flush()  # or a forked child would write the same bytes again when it exits

    def earlier_episodes(self) -> Iterator[EndedEpisodes]:
        end = self._file.tell()
        self._file.seek(0)
        try:
            while self._file.tell() < end:
                env_ids, numbers = pickle.load(self._file)
                yield EndedEpisodes(env_ids, *np.frombuffer(numbers, np.int64).reshape(3, -1))
        finally:
            self._file.seek(end)
