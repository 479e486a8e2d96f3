"""A run's episodes as arrays, for work on very many of them. `EpisodeValues` reads their results and attributes."""

from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Flags, Ints
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.windows import ends_of
from metrana.read.timeline import RLStepRange
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.expressions import whole
from metrana.store.episodes.episode_search import read_ends
from metrana.store.episodes.spans import pair_keys
from metrana.store.public_tables import NONE, environments

# In a run that a query lists whole. A larger one is left to SQL, which is slower but sorts on disk: an episode takes up
# to 150 bytes while a curve is made of it.
MOST_EPISODES = 4_000_000


class ListedEpisodes(NamedTuple):
    """Sorted by environment and episode."""

    environment_key: Ints
    episode: Ints
    ended_at: Ints  # the RL step of its earliest EPISODE point; -1 if it has none

    def take(self, selection: Ints | Flags) -> "ListedEpisodes":
        return ListedEpisodes(*(column[selection] for column in self))

    def stretch_starts(self, buckets: Ints | None = None) -> Ints:
        """Where each *stretch* begins: consecutive episodes of one environment, and of one of `buckets` if given."""
        begins = np.ones(len(self.episode), dtype=bool)
        begins[1:] = self.episode[1:] - self.episode[:-1] != 1
        for key in (self.environment_key, *([] if buckets is None else [buckets])):
            begins[1:] |= key[1:] != key[:-1]
        return np.flatnonzero(begins)

    def ranges(self, starts: Ints) -> tuple[Ints, Ints, Ints]:
        """From each of these rows up to the next: the environment's key, and the first and last episode."""
        return self.environment_key[starts], self.episode[starts], self.episode[np.roll(starts, -1) - 1]


def listed_episodes(episodes: EpisodeRows) -> ListedEpisodes:
    """The rows of `episodes.select()`. To narrow them by RL step, `ended_in` is much quicker than `x_range`."""
    if not episodes.are_stored or isinstance(episodes.x_range, RLStepRange):
        key, _, episode, ended_at = episodes.select(["ended_at"]).subquery().c
        statement = sa.select(key, episode, sa.func.coalesce(ended_at, whole(NONE), type_=sa.BigInteger))
        listed = ListedEpisodes(*read_columns(episodes.scope.connection, statement))
        return listed.take(np.argsort(pair_keys(*listed[:2]), kind="stable"))
    sources = [
        (sa.select().select_from(joined).where(*episodes.chosen()), row)
        for joined, row in episodes.table_rows(environments)
    ]
    listed = ListedEpisodes(*read_ends(episodes.scope.connection, sources))
    # A row of the table may reach beyond the ranges.
    inside = np.ones(len(listed.episode), dtype=bool)
    for positions, limits in ((listed.episode, episodes.x_range), (listed.ended_at, episodes.ended_in)):
        if limits is not None:
            low, high = ends_of(limits)
            inside &= (positions >= low) & (positions <= high)
    return listed if inside.all() else listed.take(inside)


def environment_names(scope: Scope, run: StoredRun) -> dict[int, str]:
    """By key, in the order of their names."""
    c = environments.c
    return dict(scope.rows(sa.select(c.id, c.name).where(c.run_id == run.id).order_by(c.name)))
