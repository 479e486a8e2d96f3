"""A curve for each of many runs, in one statement."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import info, lines, pieces
from metrana.read.sql.axes import Axis
from metrana.read.sql.summaries import of_one_point, pool_by, skipped_point
from metrana.read.sql.windows import EACH, EPISODE, RL_STEP, Window, ids_at
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, fenced, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.episode_search import ended_at, last_episode, shift
from metrana.store.episodes.result_search import ResultSearch


def build(scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, axis: Axis) -> sa.Select[Any]:
    """Rows of `run_id`, `x`, the run's value there, the number of its parts, and `skipped`.

    A run's value is the mean across its episodes; across its environments if the series has no episodes; and for a
    run-level series, the summary itself.
    """
    if ids_at(series, Scale.ML_STEP):
        piece_rows = pieces.run_pieces(series)
        branches = [_of_buckets(scope, piece_rows, piece_rows.c.step, [], series, function, axis)]
    elif axis.name != EPISODE and _are_plain_results(scope, series):
        branches = [_of_results(series, function, axis)]
    else:
        endless = {one.run_id for one in series if not one.episodic}
        branches = [_of_episodes(scope, [one for one in series if one.run_id not in endless], function, axis)]
        if stepped := [one for one in series if one.run_id in endless]:
            window = Window({RL_STEP: axis.grid if axis.positions is None else EACH})
            names = ["environment_id", RL_STEP, *pieces.columns_for([function])]
            piece_rows = _with_run(pieces.pieces(scope.dialect, stepped, window, names))
            branches.append(
                _of_buckets(scope, piece_rows, piece_rows.c.rl_step, ["environment_id"], stepped, function, axis)
            )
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


def _of_buckets(
    scope: Scope,
    piece_rows: sa.Subquery,
    rl_step: sa.ColumnElement[int],
    apart: list[str],
    series: Sequence[StoredSeries],
    function: SummaryFunction,
    axis: Axis,
) -> sa.Select[Any]:
    joined, x = axis.place(piece_rows, rl_step, rl_step, piece_rows.c.run_id)
    placed = sa.select(piece_rows, axis.grid.label(x).label("x")).select_from(joined).where(axis.holds(x)).subquery()
    c = pool_by(scope.dialect, placed, ["run_id", "x", *apart], [function], huge=pieces.any_huge(series)).subquery().c
    return sa.select(c.run_id, c.x, c[function.value].label("value"), c.skipped)


def _are_plain_results(scope: Scope, series: Sequence[StoredSeries]) -> bool:
    """Whether each point is a whole episode's value, and the episodes table has that episode's end."""
    run_ids, kinds = [one.run_id for one in series], {one.is_evaluation for one in series}
    if len(kinds) != 1 or len(set(run_ids)) < len(run_ids) or not all(one.column for one in series):
        return False
    return info.shared_environment(scope, run_ids) is None if scope.evaluation is None else scope.evaluation in kinds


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
    value, skipped = of_one_point(function, c.value).label("value"), skipped_point(c.value).label("skipped")
    cells = sa.select(owner.c.run_id, axis.grid.label(x).label("x"), value, skipped).select_from(joined)
    return cells.where(among_ids(owner.c.id, [one.id for one in series]), axis.holds(x))


def _of_episodes(scope: Scope, series: list[StoredSeries], function: SummaryFunction, axis: Axis) -> sa.Select[Any]:
    window, keys = (
        Window({EPISODE: Grid(axis.grid.low, axis.grid.high) if axis.name == EPISODE else EACH}),
        ["environment_id", "episode"],
    )
    piece_rows = pieces.pieces(scope.dialect, series, window, [*keys, *pieces.columns_for([function])])
    cells = _with_run(pool_by(scope.dialect, piece_rows, keys, [function], huge=pieces.any_huge(series)).subquery())
    ended = fenced(sa.select(cells, _ended_at(scope, series, cells).label("ended"))).subquery()
    c = ended.c
    joined, x = axis.place(ended, c.episode, c.ended, c.run_id)
    columns = c.run_id, axis.grid.label(x).label("x"), c[function.value].label("value"), c.skipped
    return sa.select(*columns).select_from(joined).where(c.ended.is_not(None), axis.holds(x))


def _ended_at(scope: Scope, series: list[StoredSeries], cells: sa.Subquery) -> Expression:
    """The RL step of each episode's earliest EPISODE point, at a cost that does not depend on the number of runs."""
    results = Catalog(scope, list({one.run_id for one in series}), [Scale.EPISODE]).everything()
    environment_id, episode = cells.c.environment_id, cells.c.episode
    kinds = sorted({one.is_evaluation for one in results}) or [False]
    ends = [ended_at(environment_id, whole(kind), episode) for kind in kinds]
    return ends[0] if len(ends) == 1 else scope.dialect.least(sa.func.coalesce(*ends), sa.func.coalesce(*ends[::-1]))
