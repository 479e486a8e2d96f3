"""Steps as pieces: rows of statistics, which SQL can pool further.

A piece is a roll-up, a whole segment, or the part of a strided segment that falls in one bucket of a region. Only the
last kind has its values opened.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.segments.searching import EPISODE, RL_STEP, SPANS, Buckets, Region, block_of

PLACE = ("series_id", "environment_id", "episode", "rl_step")
_IN_ROLLUPS = {*PLACE, "last_episode", "last_rl_step", "points", "skipped", "total", "low", "high"}

_SAMPLE = 200  # segments from which `is_better_unpacked` judges; more would be surer and slower
_POINTS_PER_OPENING = 16  # unpacking so many takes as long as SQL takes to open a segment for one piece

_OPENED = ("total", "low", "high", "excess", "m2", "first", "last")

_Columns = dict[str, Expression]


def step_pieces(dialect: Dialect, series_ids: list[int], region: Region, names: Sequence[str]) -> list[sa.Select[Any]]:
    """Statements whose union holds each step in the region once, with the named columns.

    The columns are PLACE and `env_step` of a piece's first point, `last_episode` and `last_rl_step`, the numbers of
    finite `points` and of `skipped` ones, and of the finite ones `total`, `low`, `high`, `first`, `last`, `excess` (the
    sum of value - low) and `m2` (the sum of squared deviations).
    """
    with_rollups = _IN_ROLLUPS.issuperset(names) and _can_hold_blocks(region)
    branches = [
        *([_rollups(series_ids, region)] if with_rollups else []),
        _whole_segments(dialect, series_ids, region, names, with_rollups),
        *_split_segments(dialect, series_ids, region, names),
    ]
    return [statement.add_columns(*(columns[name].label(name) for name in names)) for statement, columns in branches]


def is_better_unpacked(connection: sa.Connection, series_ids: list[int], axis: str, width: float) -> bool:
    """Whether buckets this wide cut the series' segments so finely that fetching the points beats pooling in SQL."""
    c = tables.segments.c
    first_few = sa.select(c.size, c[SPANS[axis]], c.jump).where(among_ids(c.series_id, series_ids)).limit(_SAMPLE)
    sample = connection.execute(first_few).all()
    # Segments are cut at round positions, so buckets that are a multiple of their length take them whole.
    cuts = [span / max(jump, width) for _, span, jump in sample if span and width % (span + jump)]
    opened = sum(count + min(count, 1) for count in cuts)
    return sum(size for size, _, _ in sample) < _POINTS_PER_OPENING * opened


def _within_one_bucket(region: Region, axis: str, first: Expression, last: Expression) -> Expression:
    ends, grid = region.ends(axis), region.grids.get(axis)
    if ends is None:
        return sa.true()
    if grid is None or grid.width == 1:
        return sa.false()
    same_bucket = sa.true() if grid.is_undivided else last < grid.label(first, 1)
    return sa.and_(first >= ends[0], last <= ends[1], same_bucket)


def _spans_a_change(region: Region, segment: sa.FromClause) -> Expression:
    c = segment.c
    return region.changes(c.environment_id, c.episode, c.episode + c.episode_span) if region.changes else sa.false()


def _can_hold_blocks(region: Region) -> bool:
    grid = region.grids.get(RL_STEP)
    return region.targets is None and (grid is None or grid.width >= tables.BLOCK_RL_STEPS)


def _is_read_from_rollups(region: Region, zone: sa.FromClause) -> Expression:
    first = block_of(zone)
    last = first + whole(tables.BLOCK_RL_STEPS - 1)
    return sa.and_(zone.c.rolled_up == whole(1), _within_one_bucket(region, RL_STEP, first, last))


def _rollups(series_ids: list[int], region: Region) -> tuple[sa.Select[Any], _Columns]:
    joined, rollup = region.rollups(series_ids, partial(_is_read_from_rollups, region))
    c = rollup.c
    return sa.select().select_from(joined), {
        **{name: c[name] for name in (*PLACE, "last_rl_step", "total", "low", "high")},
        "last_episode": c.episode,
        "points": c.size - c.non_finite,
        "skipped": c.non_finite,
    }


def _whole_segments(
    dialect: Dialect, series_ids: list[int], region: Region, names: Sequence[str], with_rollups: bool
) -> tuple[sa.Select[Any], _Columns]:
    joined, zone, segment = region.segments(series_ids)
    c = segment.c
    statement = sa.select().select_from(joined)
    if with_rollups:
        # Roll-ups leave strided segments out. The zone's bounds say whether it has any.
        unread = ~_is_read_from_rollups(region, zone)
        statement = statement.where(
            *(unread | (row.c.rl_span + row.c.episode_span > whole(0)) for row in (zone, segment))
        )
    for axis, span in region.spans.items():
        if region.ends(axis) is None and not (axis == EPISODE and region.changes):
            continue
        intact = _within_one_bucket(region, axis, c[axis], c[axis] + c[span])
        if axis == EPISODE:
            intact = sa.and_(intact, ~_spans_a_change(region, segment))
        statement = statement.where(sa.or_(c[span] == whole(0), intact))
    return statement, {
        **{name: c[name] for name in (*PLACE, "env_step", "total", "low", "high", "excess", "m2")},
        **{name: dialect.slice_statistic(name, segment, whole(0), c.size) for name in {"first", "last"} & {*names}},
        # Equal to the segment's, but SQLite knows that these come in order, and can then group them without sorting.
        "rl_step": zone.c.rl_step,
        "last_episode": c.episode + c.episode_span,
        "last_rl_step": c.rl_step + c.rl_span,
        "points": c.size - c.non_finite,
        "skipped": c.non_finite,
    }


def _split_segments(
    dialect: Dialect, series_ids: list[int], region: Region, names: Sequence[str]
) -> Iterator[tuple[sa.Select[Any], _Columns]]:
    for axis, span in region.spans.items():
        if region.ends(axis) is None and not (axis == EPISODE and region.changes):
            continue
        joined, zone, segment = region.segments(series_ids)
        first, last = segment.c[axis], segment.c[axis] + segment.c[span]
        strided = [zone.c[span] > whole(0), segment.c[span] > whole(0)]
        if axis == EPISODE and region.changes:
            changes = _spans_a_change(region, segment)
            statement, columns = _positions(dialect, joined, segment, axis, region.ends(axis), None, names)
            yield statement.where(*strided, changes), columns
            strided.append(~changes)
        if ends := region.ends(axis):
            # Most zones lie within one bucket, and then so do all their segments.
            bounds = (zone.c.first_episode, zone.c.last_episode)
            zone_first, zone_last = (zone.c.rl_step, zone.c.rl_step + zone.c.rl_span) if axis == RL_STEP else bounds
            crossing = (
                ~_within_one_bucket(region, axis, zone_first, zone_last),
                ~_within_one_bucket(region, axis, first, last),
            )
            statement, columns = _positions(dialect, joined, segment, axis, ends, region.grids.get(axis), names)
            yield statement.where(*crossing, *strided), columns


def _positions(
    dialect: Dialect,
    joined: sa.FromClause,
    segment: sa.FromClause,
    axis: str,
    ends: tuple[Expression, Expression] | None,
    grid: Buckets | None,
    names: Sequence[str],
) -> tuple[sa.Select[Any], _Columns]:
    """A piece from each position that is its segment's first in a bucket; with no grid, from every position."""
    c, number = segment.c, alias_of(tables.numbers)
    n, origin, jump = number.c.n, c[axis], sa.func.nullif(c.jump, whole(0), type_=sa.BigInteger)
    x, limit = origin + n * c.jump, origin + c[SPANS[axis]]
    chosen: list[Expression] = []
    if ends:
        limit = dialect.least(limit, ends[1])
        chosen += [n >= (ends[0] - origin) // jump, x >= ends[0]]
    chosen.append(n <= (limit - origin) // jump)
    last_n: Expression = n
    if grid is not None and grid.width != 1:
        chosen.append(sa.or_(n == whole(0), x - c.jump < grid.label(x)))
        last_n = (dialect.least(limit, grid.label(x, 1) - whole(1)) - origin) // jump
    start, stop = n * c.stride, (last_n + whole(1)) * c.stride
    counted = sa.func.coalesce(sa.cast(dialect.slice_statistic("count", segment, start, stop), sa.BigInteger), whole(0))
    return sa.select().select_from(join_in_order(joined, number, *chosen)), {
        **{name: c[name] for name in PLACE},
        **{name: dialect.slice_statistic(name, segment, start, stop) for name in _OPENED if name in names},
        "last_episode": c.episode,
        "last_rl_step": c.rl_step,
        axis: x,
        f"last_{axis}": origin + last_n * c.jump,
        # Not the true step, but in the true order among the stream's pieces.
        "env_step": c.env_step + start if axis == RL_STEP else whole(-1),
        "points": sa.case((c.non_finite == whole(0), stop - start), else_=counted),
        "skipped": sa.case((c.non_finite == whole(0), whole(0)), else_=stop - start - counted),
    }
