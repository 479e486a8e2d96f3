"""A series reduced across episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read.catalog import StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import lines, pieces
from metrana.read.sql.aggregate import Plan, Request, of_one_result
from metrana.read.sql.axes import Axis
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.summaries import (
    join_episode_summaries,
    of_one_point,
    pool_window,
    single_result_series,
    skipped_point,
)
from metrana.read.sql.windows import EPISODE, RL_STEP, ends_of, results_of
from metrana.read.timeline import EpisodeRange, RLStepRange
from metrana.store.databases.expressions import Expression, fenced, whole
from metrana.store.episodes.episode_search import last_episode, shift
from metrana.store.episodes.result_search import ResultSearch

_KEYS = ["environment_id", "episode"]


class _Cells(NamedTuple):
    """Rows for the completed episodes, each with its value of the series."""

    rows: sa.FromClause
    conditions: list[Expression]
    place: tuple[Expression, Expression]  # the environment's id, and the episode
    ended_at: Expression
    value: Expression
    skipped: Expression
    labels: Mapping[str, Expression]
    points: tuple[StoredSeries, ResultSearch] | None = None


def across_episodes(scope: Scope, run: StoredRun, request: Request) -> lines.Lines:
    if request.x_range is None and (request.buckets_count is not None or request.bucket_width is not None):
        raise QueryValueError("buckets_count and bucket_width need an x_range")
    axis = None if request.x_range is None else request.axis(scope, run)
    plan = Plan(scope, run, request, by_episode=True)
    finished = plan.finish(surviving_episodes(scope, run, plan, axis).subquery(), axis, "episodes")
    return of_one_result(finished, run, plan, axis)


def surviving_episodes(scope: Scope, run: StoredRun, plan: Plan, axis: Axis | None) -> sa.Select[Any]:
    """The completed episodes that pass the filter: `environment_id`, `episode`, `value`, `skipped`, `x`, `g0`, ..."""
    ranges: dict[str, type[EpisodeRange | RLStepRange]] = {EPISODE: EpisodeRange, RL_STEP: RLStepRange}
    x_range = ranges[axis.name](axis.grid.low, axis.grid.high) if axis and axis.name in ranges else None
    episodes = EpisodeRows(scope, run, None, x_range, completed=True)
    by_end = axis is not None and axis.name != EPISODE
    series = single_result_series(plan.catalog, [plan.summary]).get(plan.summary)
    is_direct = series is not None and series.is_evaluation in episodes.kinds and (episodes.are_stored or not by_end)
    cells = _of_points(plan, episodes, series, by_end) if series and is_direct else _of_pieces(plan, episodes)
    if by_end or not is_direct:
        episodes.warn_of_mixed_ends(plan.series)

    rows, key = cells.rows, zip(cells.place, _KEYS, strict=True)
    statement = sa.select(*(column.label(name) for column, name in key)).where(*cells.conditions)
    statement = statement.add_columns(cells.value.label("value"), cells.skipped.label("skipped"))
    if axis:
        rows, x = axis.place(rows, cells.place[1], cells.ended_at)
        statement = statement.add_columns(axis.grid.label(x).label("x")).where(axis.holds(x))

    def pool(matched: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
        return pool_window(plan.dialect, episodes.window, _KEYS)(matched, functions)

    joined = join_episode_summaries(rows, cells.place, plan.tested, plan.catalog, pool, points=cells.points)
    return plan.grouped(statement.select_from(joined.rows), cells.place, cells.labels, joined.values)


def _of_points(plan: Plan, episodes: EpisodeRows, series: StoredSeries, by_end: bool) -> _Cells:
    """Of one EPISODE series. Each of its points is a completed episode's value, so they are read straight through."""
    owners, points = plan.environments, results_of([series])
    rows: sa.FromClause = owners
    c, ended_at = points.c, whole(0)
    join_on = [c.environment_id == owners.c.id]
    if by_end:
        rows, row = list(episodes.table_rows(owners))[episodes.kinds.index(series.is_evaluation)]
        join_on.append(c.episode.between(row.c.episode, last_episode(row)))
        ended_at = row.c.first_result_at + shift(row, c.episode)
    elif isinstance(episodes.x_range, EpisodeRange):
        join_on.append(c.episode.between(*map(whole, ends_of(episodes.x_range))))
    value, labels = of_one_point(plan.summary.function, c.value), plan.label_keys(points)  # type: ignore[arg-type]
    rows, place = points.after(rows, *join_on), (owners.c.id, c.episode)
    return _Cells(rows, [], place, ended_at, value, skipped_point(c.value), labels, (series, points))


def _of_pieces(plan: Plan, episodes: EpisodeRows) -> _Cells:
    piece_rows = pieces.pieces(plan.dialect, plan.series, episodes.window, [*_KEYS, *plan.columns])
    labelled = sa.select(piece_rows, *(key.label(name) for name, key in plan.label_keys(piece_rows).items())).subquery()
    cells = plan.cells(labelled, [*_KEYS, *plan.labels])
    ended = episodes.ended_at(cells.c.environment_id, cells.c.episode)
    rows = fenced(sa.select(cells, ended.label("ended_at"))).subquery()
    c = rows.c
    labels = {name: c[name] for name in plan.labels}
    return _Cells(
        rows, [c.ended_at.is_not(None)], (c.environment_id, c.episode), c.ended_at, c.value, c.skipped, labels
    )
