"""A curve for each of many runs, in one statement."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import info, lines, pieces
from metrana.read.sql.axes import Axis
from metrana.read.sql.summaries import of_one_point, pool_by, skipped_point
from metrana.read.sql.windows import EACH, EPISODE, RL_STEP, Window, ids_at
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, fenced, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.episode_search import ended_at, last_episode, shift
from metrana.store.episodes.result_search import ResultSearch

OWN_STEP, WALL_TIME = "step", "wall_time"  # names of axes


def build(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis, *, by_environment: bool
) -> sa.Select[Any]:
    """Rows of `run_id`, `x`, the run's value there, the number of its parts, and `skipped`.

    A run's value is the mean across its episodes; across its environments if that is asked for, or if the series or
    the run has no episodes that end; and for a run-level series, the summary itself.
    """
    if ids_at(series, Scale.ML_STEP):
        return _of_run_level(scope, series, function, axis)
    if by_environment:
        branches = [_of_environments(scope, series, function, axis)]
    elif axis.name != EPISODE and _are_plain_results(scope, series):
        is_direct = _end_in_one_rl_step(scope, series)
        branches = [(_of_results_alone if is_direct else _of_results)(series, function, axis)]
    else:
        results = Catalog(scope, list({one.run_id for one in series}), [Scale.EPISODE]).everything()
        ending = {one.run_id for one in (series if axis.name == EPISODE else [*results, *_results_among(series)])}
        endless = {one.run_id for one in series if not one.episodic or one.run_id not in ending}
        episodic = [one for one in series if one.run_id not in endless]
        branches = [_of_episodes(scope, episodic, results, function, axis)]
        if stepped := [one for one in series if one.run_id in endless]:
            branches.append(_of_environments(scope, stepped, function, axis))
    cells = (sa.union_all(*branches) if len(branches) > 1 else branches[0]).subquery()
    return lines.reduce_cells(scope.dialect, cells, ["run_id", "x"], ["avg"], huge=pieces.any_huge(series)).order_by(
        None
    )


def _with_run(rows: sa.Subquery) -> sa.Subquery:
    owner = alias_of(tables.environments)
    return (
        sa.select(rows, owner.c.run_id)
        .select_from(join_in_order(rows, owner, owner.c.id == rows.c.environment_id))
        .subquery()
    )


def _results_among(series: Sequence[StoredSeries]) -> list[StoredSeries]:
    return [one for one in series if one.identity.scale is Scale.EPISODE]


def run_level_points(series: Sequence[StoredSeries], axis_name: str) -> sa.Subquery:
    """The points of run-level series as pieces, each with its `position`: its step, its second, or else its RL step."""
    piece_rows, point, run = pieces.run_pieces(series), alias_of(tables.run_points), alias_of(tables.runs)
    c = piece_rows.c
    if axis_name == OWN_STEP:
        return sa.select(piece_rows, c.step.label("position")).subquery()
    joined = join_in_order(piece_rows, point, point.c.series_id == c.series_id, point.c.step == c.step)
    if axis_name == WALL_TIME:
        joined = join_in_order(joined, run, run.c.id == c.run_id, run.c.created_at <= point.c.timestamp)
        position = (point.c.timestamp - run.c.created_at) // whole(1000)
    else:
        # A point's `rl_step` is that of the latest episode data, and so is behind where episodes seldom end. The step
        # of `total_env_steps` is always the RL step, and so is that of a point that was logged along with it.
        counter, count = alias_of(tables.series), alias_of(tables.run_points)
        along = count.c.series_id == counter.c.id, count.c.step == point.c.step, count.c.rl_step == point.c.rl_step
        counted = sa.select(count.c.step).select_from(join_in_order(counter, count, *along)).limit(whole(1))
        counted = counted.where(counter.c.run_id == c.run_id, counter.c.metric == TOTAL_ENV_STEPS)
        position = sa.func.coalesce(counted.correlate_except(counter, count).scalar_subquery(), point.c.rl_step)
    return fenced(sa.select(piece_rows, position.label("position")).select_from(joined)).subquery()


def _placed(piece_rows: sa.Subquery, position: Expression, axis: Axis) -> sa.Subquery:
    joined, x = axis.place(piece_rows, position, position, piece_rows.c.run_id)
    return sa.select(piece_rows, axis.grid.label(x).label("x")).select_from(joined).where(axis.holds(x)).subquery()


def _of_run_level(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis
) -> sa.Select[Any]:
    points = run_level_points(series, axis.name)
    placed = _placed(points, points.c.position, axis)
    pooled = pool_by(scope.dialect, placed, ["run_id", "x"], [function], huge=pieces.any_huge(series))
    *columns, skipped = pooled.selected_columns
    return pooled.with_only_columns(*columns, sa.cast(sa.func.sum(placed.c.points), sa.BigInteger), skipped)


def _of_environments(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis
) -> sa.Select[Any]:
    window = Window({RL_STEP: axis.grid if axis.positions is None else EACH})
    names = ["environment_id", RL_STEP, *pieces.columns_for([function])]
    piece_rows = _with_run(pieces.pieces(scope.dialect, series, window, names))
    placed, keys = _placed(piece_rows, piece_rows.c.rl_step, axis), ["run_id", "x", "environment_id"]
    c = pool_by(scope.dialect, placed, keys, [function], huge=pieces.any_huge(series)).subquery().c
    return sa.select(c.run_id, c.x, c[function.value].label("value"), c.skipped)


def _are_plain_results(scope: Scope, series: Sequence[StoredSeries]) -> bool:
    """Whether each point is a whole episode's value, and the episodes table has that episode's end."""
    run_ids, kinds = [one.run_id for one in series], {one.is_evaluation for one in series}
    if len(kinds) != 1 or len(set(run_ids)) < len(run_ids) or not all(one.column for one in series):
        return False
    return info.shared_environment(scope, run_ids) is None if scope.evaluation is None else scope.evaluation in kinds


def _end_in_one_rl_step(scope: Scope, series: Sequence[StoredSeries]) -> bool:
    """Whether all results of each episode have the same RL step, as they nearly always do."""
    environment, row = alias_of(tables.environments), alias_of(tables.episodes)
    apart = row.c.environment_id == environment.c.id, row.c.first_result_at != row.c.last_result_at
    late = sa.select(row.c.episode).select_from(join_in_order(environment, row, *apart))
    return not scope.rows(late.where(among_ids(environment.c.run_id, [one.run_id for one in series])).limit(1))


def _of_results_alone(series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis) -> sa.Select[Any]:
    """As `_of_results`, where each point's own RL step is that at which its episode ended."""
    owner = alias_of(tables.series)
    points = ResultSearch.where(lambda series_id: series_id == owner.c.id)
    joined, x = axis.place(points.after(owner), points.c.episode, unindexed(points.c.rl_step), owner.c.run_id)
    return _cells_of_points(series, function, axis, owner, points.c.value, x).select_from(joined)


def _cells_of_points(
    series: Sequence[StoredSeries],
    function: SummaryFunction,
    axis: Axis,
    owner: sa.FromClause,
    value: Expression,
    x: Expression,
) -> sa.Select[Any]:
    summary, skipped = of_one_point(function, value).label("value"), skipped_point(value).label("skipped")
    cells = sa.select(owner.c.run_id, axis.grid.label(x).label("x"), summary, skipped)
    return cells.where(among_ids(owner.c.id, [one.id for one in series]), axis.holds(x))


def _of_results(series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis) -> sa.Select[Any]:
    """As `_of_episodes`, but it reads the points straight through, beside the rows of their episodes."""
    owner, environment, row = map(alias_of, (tables.series, tables.environments, tables.episodes))
    points = ResultSearch.where(lambda series_id: series_id == owner.c.id)
    c, of_environment = (
        points.c,
        (row.c.environment_id == environment.c.id, row.c.evaluation == whole(series[0].is_evaluation)),
    )
    joined = join_in_order(owner, environment, environment.c.run_id == owner.c.run_id)
    joined = join_in_order(joined, row, *of_environment, row.c.first_result_at >= whole(0))
    joined = points.after(
        joined, c.environment_id == environment.c.id, c.episode.between(row.c.episode, last_episode(row))
    )
    joined, x = axis.place(joined, c.episode, row.c.first_result_at + shift(row, c.episode), owner.c.run_id)
    return _cells_of_points(series, function, axis, owner, c.value, x).select_from(joined)


def _of_episodes(
    scope: Scope, series: list[StoredSeries], results: list[StoredSeries], function: SummaryFunction, axis: Axis
) -> sa.Select[Any]:
    window, keys = (
        Window({EPISODE: Grid(axis.grid.low, axis.grid.high) if axis.name == EPISODE else EACH}),
        ["environment_id", "episode"],
    )
    piece_rows = pieces.pieces(scope.dialect, series, window, [*keys, *pieces.columns_for([function])])
    cells = _with_run(pool_by(scope.dialect, piece_rows, keys, [function], huge=pieces.any_huge(series)).subquery())
    ended = fenced(sa.select(cells, _ended_at(scope, results, cells).label("ended"))).subquery()
    c = ended.c
    joined, x = axis.place(ended, c.episode, c.ended, c.run_id)
    columns = c.run_id, axis.grid.label(x).label("x"), c[function.value].label("value"), c.skipped
    return sa.select(*columns).select_from(joined).where(c.ended.is_not(None), axis.holds(x))


def _ended_at(scope: Scope, results: list[StoredSeries], cells: sa.Subquery) -> Expression:
    """The RL step of each episode's earliest EPISODE point, at a cost that does not depend on the number of runs."""
    environment_id, episode = cells.c.environment_id, cells.c.episode
    kinds = sorted({one.is_evaluation for one in results}) or [False]
    ends = [ended_at(environment_id, whole(kind), episode) for kind in kinds]
    return ends[0] if len(ends) == 1 else scope.dialect.least(sa.func.coalesce(*ends), sa.func.coalesce(*ends[::-1]))
