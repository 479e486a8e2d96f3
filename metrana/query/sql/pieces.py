"""Pieces: the rows of statistics that every reduction selects from.

A piece is a plain point, a roll-up, a whole segment, or the part of a strided segment that falls in one bucket of a
window. Only the last kind has its values opened.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.query.catalog import StoredSeries
from metrana.query.grid import Grid
from metrana.query.selectors import SummaryFunction
from metrana.query.sql.windows import EPISODE, RL_STEP, SPANS, Window, block_of, ids_at
from metrana.store import tables
from metrana.store.databases.dialects import Dialect, Expression, among_ids, is_finite, join_in_order, real, whole

_STATISTICS = {
    SummaryFunction.FIRST: ("first",),
    SummaryFunction.LAST: ("last",),
    SummaryFunction.MIN: ("low",),
    SummaryFunction.MAX: ("high",),
    SummaryFunction.SUM: ("total",),
    SummaryFunction.AVG: ("total",),
    SummaryFunction.COUNT: (),
    SummaryFunction.STD: ("low", "excess", "m2"),
}
PLACE = ("series_id", "environment_id", "episode", "rl_step")
_IN_ROLLUPS = {*PLACE, "last_episode", "last_rl_step", "points", "skipped", "total", "low", "high"}

_Columns = dict[str, Expression]


def columns_for(functions: Collection[SummaryFunction]) -> list[str]:
    """The columns of pieces that `summarise` and `skipped` need."""
    statistics = sorted({name for function in functions for name in _STATISTICS[function]})
    order = ["episode", "env_step"] if {"first", "last"} & set(statistics) else []
    return [*order, "points", "skipped", *statistics]


def pieces(dialect: Dialect, series: Sequence[StoredSeries], window: Window, names: Sequence[str]) -> sa.Subquery:
    """The pieces of these series in the window.

    `names` come from PLACE, `last_episode`, `last_rl_step` and `columns_for`. SQLite computes every column of a
    union, read or not.
    """
    names = list(dict.fromkeys(names))
    branches: list[tuple[sa.Select[Any], _Columns]] = []
    if step_ids := ids_at(series, Scale.ENVIRONMENT_STEP):
        if with_rollups := _IN_ROLLUPS.issuperset(names) and _can_hold_blocks(window):
            branches.append(_rollups(step_ids, window))
        branches.append(_whole_segments(dialect, step_ids, window, with_rollups))
        branches += _split_segments(dialect, step_ids, window)
    if (episode_ids := ids_at(series, Scale.EPISODE)) or not step_ids:
        statement, point = window.episode_points(episode_ids)
        place: _Columns = {name: point.c[name] for name in PLACE}
        ends = {"last_episode": point.c.episode, "last_rl_step": point.c.rl_step}
        branches.append((statement, {**place, **ends, **_of_point(point)}))
    selects = [statement.add_columns(*(found[name].label(name) for name in names)) for statement, found in branches]
    return (sa.union_all(*selects) if len(selects) > 1 else selects[0]).subquery()


def run_pieces(series: Sequence[StoredSeries], *conditions: Expression) -> sa.Subquery:
    """The points of ML_STEP series as pieces, with `run_id`, `series_id`, `step` and the plain `value`."""
    point, owner = tables.run_points, tables.series
    columns = {**_of_point(point), "episode": point.c.step}
    return (
        sa.select(owner.c.run_id, point.c.series_id, point.c.step, point.c.value)
        .add_columns(*(column.label(name) for name, column in columns.items()))
        .select_from(join_in_order(owner, point, point.c.series_id == owner.c.id, *conditions))
        .where(among_ids(owner.c.id, [one.id for one in series]))
        .subquery()
    )


def summarise(dialect: Dialect, function: SummaryFunction, of: sa.FromClause, *, huge: bool) -> Expression:
    """The aggregate that pools a group of pieces; NULL where it has no finite point."""
    c = of.c
    if function is SummaryFunction.MIN:
        return sa.func.min(c.low)
    if function is SummaryFunction.MAX:
        return sa.func.max(c.high)
    if function is SummaryFunction.SUM:
        return sa.case((sa.func.sum(c.points) > whole(0), dialect.total(c.total, huge=huge)))
    if function is SummaryFunction.AVG:
        return dialect.total(c.total, huge=huge, over=sa.func.sum(c.points))
    if function is SummaryFunction.COUNT:
        return sa.cast(sa.func.nullif(sa.func.sum(c.points), whole(0)), sa.Double)
    if function is SummaryFunction.STD:
        return dialect.pooled_std(c.points, c.low, c.excess, c.m2)
    return dialect.end_value(function.value, c.episode, c.env_step, c[function.value])


def skipped(of: sa.FromClause) -> Expression:
    """The aggregate number of non-finite points."""
    return sa.cast(sa.func.sum(of.c.skipped), sa.BigInteger)


def any_huge(series: Sequence[StoredSeries]) -> bool:
    return any(one.has_huge for one in series)


def _of_point(point: sa.FromClause) -> _Columns:
    finite = is_finite(point.c.value)
    return {
        "env_step": whole(0),
        "points": sa.case((finite, whole(1)), else_=whole(0)),
        "skipped": sa.case((finite, whole(0)), else_=whole(1)),
        **dict.fromkeys(("total", "low", "high", "first", "last"), sa.case((finite, point.c.value))),
        **dict.fromkeys(("excess", "m2"), real(0)),
    }


def _within_one_bucket(window: Window, axis: str, first: Expression, last: Expression) -> Expression:
    ends, grid = window.ends(axis), window.grids.get(axis)
    if ends is None:
        return sa.true()
    if grid is None or grid.width == 1:
        return sa.false()
    same_bucket = sa.true() if grid.is_undivided else last < grid.label(first, 1)
    return sa.and_(first >= ends[0], last <= ends[1], same_bucket)


def _attribute_changes(dialect: Dialect, window: Window, segment: sa.FromClause) -> Expression:
    if not window.attribute_paths:
        return sa.false()
    version, c = tables.environment_attributes.alias(), segment.c
    of_paths = version.c.environment_id == c.environment_id, dialect.among_texts(version.c.path, window.attribute_paths)
    # A change is the end of a version, which is indexed, or the start of a path's first one.
    ends = sa.exists().where(
        *of_paths, version.c.until_episode.between(c.episode + whole(1), c.episode + c.episode_span)
    )
    earliest = [
        sa.select(version.c.episode)
        .where(of_paths[0], version.c.path == path, version.c.until_episode > version.c.episode)
        .order_by(version.c.until_episode)
        .limit(whole(1))
        .correlate_except(version)
        .scalar_subquery()
        for path in window.attribute_paths
    ]
    starts = [
        sa.func.coalesce(episode, whole(0)).between(c.episode + whole(1), c.episode + c.episode_span)
        for episode in earliest
    ]
    return sa.or_(ends.correlate_except(version), *starts)


def _can_hold_blocks(window: Window) -> bool:
    grid = window.grids.get(RL_STEP)
    return window.targets is None and (grid is None or grid.width >= tables.BLOCK_RL_STEPS)


def _is_read_from_rollups(window: Window, zone: sa.FromClause) -> Expression:
    first = block_of(zone)
    last = first + whole(tables.BLOCK_RL_STEPS - 1)
    return sa.and_(zone.c.rolled_up == whole(1), _within_one_bucket(window, RL_STEP, first, last))


def _rollups(series_ids: list[int], window: Window) -> tuple[sa.Select[Any], _Columns]:
    joined, rollup = window.rollups(series_ids, partial(_is_read_from_rollups, window))
    c = rollup.c
    return sa.select().select_from(joined), {
        **{name: c[name] for name in (*PLACE, "last_rl_step", "total", "low", "high")},
        "last_episode": c.episode,
        "points": c.size - c.non_finite,
        "skipped": c.non_finite,
    }


def _whole_segments(
    dialect: Dialect, series_ids: list[int], window: Window, with_rollups: bool
) -> tuple[sa.Select[Any], _Columns]:
    joined, zone, segment = window.segments(series_ids)
    c = segment.c
    statement = sa.select().select_from(joined)
    if with_rollups:
        # Roll-ups leave strided segments out. The zone's bounds say whether it has any.
        unread = ~_is_read_from_rollups(window, zone)
        statement = statement.where(
            *(unread | (row.c.rl_span + row.c.episode_span > whole(0)) for row in (zone, segment))
        )
    for axis, span in SPANS.items():
        intact = _within_one_bucket(window, axis, c[axis], c[axis] + c[span])
        if axis == EPISODE:
            intact = sa.and_(intact, ~_attribute_changes(dialect, window, segment))
        statement = statement.where(sa.or_(c[span] == whole(0), intact))
    return statement, {
        **{name: c[name] for name in (*PLACE, "env_step", "total", "low", "high", "excess", "m2")},
        **{name: dialect.slice_statistic(name, segment, whole(0), c.size) for name in ("first", "last")},
        "last_episode": c.episode + c.episode_span,
        "last_rl_step": c.rl_step + c.rl_span,
        "points": c.size - c.non_finite,
        "skipped": c.non_finite,
    }


def _split_segments(
    dialect: Dialect, series_ids: list[int], window: Window
) -> Iterator[tuple[sa.Select[Any], _Columns]]:
    for axis, span in SPANS.items():
        joined, zone, segment = window.segments(series_ids)
        first, last = segment.c[axis], segment.c[axis] + segment.c[span]
        strided = [zone.c[span] > whole(0), segment.c[span] > whole(0)]
        if axis == EPISODE and window.attribute_paths:
            changes = _attribute_changes(dialect, window, segment)
            statement, columns = _positions(dialect, joined, segment, axis, window.ends(axis), None)
            yield statement.where(*strided, changes), columns
            strided.append(~changes)
        if ends := window.ends(axis):
            # Most zones lie within one bucket, and then so do all their segments.
            bounds = (zone.c.first_episode, zone.c.last_episode)
            zone_first, zone_last = (zone.c.rl_step, zone.c.rl_step + zone.c.rl_span) if axis == RL_STEP else bounds
            crossing = (
                ~_within_one_bucket(window, axis, zone_first, zone_last),
                ~_within_one_bucket(window, axis, first, last),
            )
            statement, columns = _positions(dialect, joined, segment, axis, ends, window.grids.get(axis))
            yield statement.where(*crossing, *strided), columns


def _positions(
    dialect: Dialect,
    joined: sa.FromClause,
    segment: sa.FromClause,
    axis: str,
    ends: tuple[Expression, Expression] | None,
    grid: Grid | None,
) -> tuple[sa.Select[Any], _Columns]:
    """A piece from each position that is its segment's first in a bucket; with no grid, from every position."""
    c, number = segment.c, tables.numbers.alias()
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
    opened = ("total", "low", "high", "excess", "m2", "first", "last")
    return sa.select().select_from(join_in_order(joined, number, *chosen)), {
        **{name: c[name] for name in PLACE},
        **{name: dialect.slice_statistic(name, segment, start, stop) for name in opened},
        "last_episode": c.episode,
        "last_rl_step": c.rl_step,
        axis: x,
        f"last_{axis}": origin + last_n * c.jump,
        # Not the true step, but in the true order among the stream's pieces.
        "env_step": c.env_step + start if axis == RL_STEP else whole(-1),
        "points": sa.case((c.non_finite == whole(0), stop - start), else_=counted),
        "skipped": sa.case((c.non_finite == whole(0), whole(0)), else_=stop - start - counted),
    }
