"""Parts of a run's timeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.read.catalog import StoredSeries
from metrana.read.grid import Grid
from metrana.read.timeline import At, Episode, EpisodeRange
from metrana.store.databases.expressions import among_ids, unindexed
from metrana.store.episodes.result_search import ResultSearch
from metrana.store.segments.searching import EPISODE, RL_STEP, Region

EACH = Grid(0, MAX_POSITION)  # every episode or RL step, each apart
_INDEX_COST = 5  # reading a point through the index by RL step takes about this many times as long


def axis_of(at: object) -> str:
    return EPISODE if isinstance(at, Episode | EpisodeRange) else RL_STEP


def ends_of(at: At) -> tuple[int, int]:
    low, high = at._ends
    return low or 0, MAX_POSITION if high is None else high


def ids_at(series: Sequence[StoredSeries], scale: Scale) -> list[int]:
    return [one.id for one in series if one.identity.scale is scale]


def results_of(series: Sequence[StoredSeries]) -> ResultSearch:
    """A search for the points of those that are at the scale EPISODE."""
    return ResultSearch.of({one.id: column for one in series if (column := one.column or one.summary)})


@dataclass(frozen=True)
class Window(Region):
    """A region, in which EPISODE points can be found as well as steps."""

    latest_rl_step: int | None = None  # of the run; it only helps to choose an index

    @classmethod
    def at(cls, at: At | None, environment_ids: Sequence[int] | None = None) -> "Window":
        return cls({} if at is None else {axis_of(at): Grid.undivided(*ends_of(at))}, environment_ids)

    @property
    def _is_broad(self) -> bool:
        """Whether it holds so much of the run that reading all points in their order beats the index by RL step."""
        grid, latest = self.grids.get(RL_STEP), self.latest_rl_step
        return grid is not None and latest is not None and (min(grid.high, latest) - grid.low) * _INDEX_COST > latest

    def episode_points(self, series: Sequence[StoredSeries]) -> tuple[sa.Select[Any], ResultSearch]:
        """A statement with no columns yet over these series' EPISODE points in the window, and what has its columns."""
        point = results_of(series)
        chosen = [] if self.environment_ids is None else [among_ids(point.c.environment_id, self.environment_ids)]
        if self.targets is None:
            rl_step = unindexed(point.c.rl_step) if self._is_broad else point.c.rl_step
            places = {EPISODE: point.c.episode, RL_STEP: rl_step}
            ranges = [place.between(*ends) for axis, place in places.items() if (ends := self.ends(axis))]
            return point.select(*chosen, *ranges), point
        named = point.c.environment_id == self.targets.c.environment_key, point.c.episode == self.targets.c.episode
        return sa.select().select_from(point.after(self.targets, *chosen, *named)), point
