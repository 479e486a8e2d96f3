"""Finding the segments and roll-ups in a part of a run's timeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order

EPISODE, RL_STEP = "episode", "rl_step"
SPANS = {EPISODE: "episode_span", RL_STEP: "rl_span"}

# From an environment's id and two episodes, whether something changes after the first and up to the second.
Changes = Callable[[Expression, Expression, Expression], Expression]
_Region = TypeVar("_Region", bound="Region")


class Buckets(Protocol):
    """A range of one axis, both ends included, cut into buckets."""

    @property
    def low(self) -> int: ...
    @property
    def high(self) -> int: ...
    @property
    def width(self) -> Fraction: ...
    @property
    def is_undivided(self) -> bool: ...
    def label(self, x: Expression, buckets_later: int = 0) -> Expression: ...


def block_of(zone: sa.FromClause) -> Expression:
    """The first RL step of a zone's block."""
    return (zone.c.rl_step // whole(tables.BLOCK_RL_STEPS)).self_group() * whole(tables.BLOCK_RL_STEPS)


@dataclass(frozen=True)
class Region:
    """A range on either axis or both, with the buckets whose points must be kept apart."""

    grids: Mapping[str, Buckets] = field(default_factory=dict)
    environment_ids: Sequence[int] | None = None
    # Instead of ranges: rows of (environment_key, episode), each naming one episode.
    targets: sa.FromClause | None = None
    # Episodes on either side of such a change are kept apart too.
    changes: Changes | None = None
    # Set by `surveyed`: that no segment of the series spans two RL steps, and that none has a NaN or an infinity.
    within_rl_steps: bool = False
    all_finite: bool = False

    def surveyed(self: _Region, connection: sa.Connection, series_ids: Sequence[int]) -> _Region:
        """The same region, with what this snapshot shows of these series. It is wrong for any other snapshot."""
        c, zone = tables.series.c, alias_of(tables.zones)
        if connection.scalar(sa.select(sa.func.max(c.rl_span)).where(among_ids(c.id, series_ids))):
            return self
        odd = sa.select(zone.c.rl_step).select_from(self._zones_in_range(series_ids, zone))
        non_finite = connection.execute(odd.where(zone.c.has_non_finite > whole(0)).limit(1)).all()
        return replace(self, within_rl_steps=True, all_finite=not non_finite)

    @property
    def spans(self) -> dict[str, str]:
        """The axes along which a segment may run, each with the column that says how far."""
        return {axis: span for axis, span in SPANS.items() if not (axis == RL_STEP and self.within_rl_steps)}

    def ends(self, axis: str) -> tuple[Expression, Expression] | None:
        if self.targets is not None and axis == EPISODE:
            return self.targets.c.episode, self.targets.c.episode
        grid = self.grids.get(axis)
        return None if grid is None else (whole(grid.low), whole(grid.high))

    def segments(self, series_ids: Sequence[int]) -> tuple[sa.FromClause, sa.FromClause, sa.FromClause]:
        """A join that holds the segments that overlap the region, with its aliases of zones and segments."""
        zone, segment = alias_of(tables.zones), alias_of(tables.segments)
        in_zone = [segment.c[key] == unindexed(zone.c[key]) for key in ("series_id", "rl_step")]
        if self.targets is not None:
            joined = _zones_of_episodes(self.targets, series_ids, zone)
            in_zone.append(segment.c.environment_id == self.targets.c.environment_key)
        else:
            joined = self._zones_in_range(series_ids, zone)
        if self.environment_ids is not None:
            in_zone.append(among_ids(segment.c.environment_id, self.environment_ids))
        for axis, span in self.spans.items():
            if ends := self.ends(axis):
                in_zone += [unindexed(segment.c[axis]) <= ends[1], segment.c[axis] + segment.c[span] >= ends[0]]
        return join_in_order(joined, segment, *in_zone), zone, segment

    def rollups(
        self, series_ids: Sequence[int], usable: Callable[[sa.FromClause], Expression]
    ) -> tuple[sa.FromClause, sa.FromClause]:
        """A join that holds the roll-ups in the region of the zones that are `usable`, with its alias of them."""
        zone, rollup = alias_of(tables.zones), alias_of(tables.rollups)
        blocks = sa.select(zone.c.series_id, block_of(zone).label("block")).distinct()
        blocks = blocks.select_from(self._zones_in_range(series_ids, zone)).where(usable(zone))
        block = blocks.subquery()
        in_block = [rollup.c[key] == unindexed(block.c[key]) for key in ("series_id", "block")]
        if self.environment_ids is not None:
            in_block.append(among_ids(rollup.c.environment_id, self.environment_ids))
        if ends := self.ends(EPISODE):
            in_block.append(unindexed(rollup.c.episode).between(*ends))
        return join_in_order(block, rollup, *in_block), rollup

    def _zones_in_range(self, series_ids: Sequence[int], zone: sa.FromClause) -> sa.FromClause:
        c = tables.series.c
        series = sa.select(c.id, c.rl_span).where(among_ids(c.id, series_ids)).subquery()
        conditions = [zone.c.series_id == series.c.id]
        if ends := self.ends(RL_STEP):
            low, high = ends
            conditions += [zone.c.rl_step.between(low - series.c.rl_span, high), zone.c.rl_step + zone.c.rl_span >= low]
        if ends := self.ends(EPISODE):
            conditions += [zone.c.last_episode >= ends[0], zone.c.first_episode <= ends[1]]
        return join_in_order(series, zone, *conditions)


def highest_stepped_episode(stream: sa.FromClause, axis: str, limit: int) -> Expression:
    """The highest episode in which a stream has a step at or before `limit` on the axis; else NULL."""
    search, start = _episode_starts(stream)
    c = start.c
    last = c.episode + c.episode_span
    if axis == EPISODE:
        cut_short = c.episode + ((whole(limit) - c.episode) // c.jump).self_group() * c.jump
        search = search.add_columns(sa.case((last <= whole(limit), last), else_=cut_short))
    else:
        search = search.add_columns(last)
    position = c.episode if axis == EPISODE else unindexed(c.rl_step)
    return search.where(position <= whole(limit)).order_by(c.episode.desc()).scalar_subquery()


def _episode_starts(stream: sa.FromClause) -> tuple[sa.Select[Any], sa.FromClause]:
    """A correlated search for one of the segments with which a stream's episodes begin, and its alias of them."""
    start = alias_of(tables.segments)
    of_stream = start.c.series_id == stream.c.series_id, start.c.environment_id == stream.c.environment_id
    search = sa.select().select_from(start).where(*of_stream, start.c.starts_episode == whole(1))
    return search.correlate_except(start).limit(whole(1)), start


def _zones_of_episodes(targets: sa.FromClause, series_ids: Sequence[int], zone: sa.FromClause) -> sa.FromClause:
    """An episode lies between the RL step where it starts and the one where the next starts."""
    stream = alias_of(tables.streams)
    search, start = _episode_starts(stream)
    search = search.add_columns(start.c.rl_step)
    beginning = search.where(start.c.episode <= targets.c.episode).order_by(start.c.episode.desc()).scalar_subquery()
    following = search.where(start.c.episode > targets.c.episode).order_by(start.c.episode).scalar_subquery()
    streams = join_in_order(
        targets,
        stream,
        stream.c.environment_id == targets.c.environment_key,
        among_ids(stream.c.series_id, series_ids),
        stream.c.last_episode >= targets.c.episode,
    )
    until = sa.func.coalesce(following, stream.c.last_rl_step)
    return join_in_order(
        streams, zone, zone.c.series_id == stream.c.series_id, zone.c.rl_step >= beginning, zone.c.rl_step <= until
    )
