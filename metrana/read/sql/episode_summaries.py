"""Summaries of whole episodes. That of a single EPISODE series is one point, which needs no pooling."""

from collections.abc import Sequence

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql.summaries import Joined, Pool, join_summaries
from metrana.read.sql.windows import results_of
from metrana.store.databases.expressions import Expression, is_finite, real, whole
from metrana.store.episodes.result_search import ResultSearch

_MAX_JOINS = 24  # SQLite joins at most 64 tables


def lone_results(catalog: Catalog, summaries: Sequence[SeriesSummary]) -> dict[SeriesSummary, StoredSeries]:
    """The summaries that match one series, of EPISODE points."""
    matched = {summary: catalog.match(summary) for summary in summaries}
    return {key: found[0] for key, found in matched.items() if [one.identity.scale for one in found] == [Scale.EPISODE]}


def of_one_point(function: SummaryFunction, value: Expression) -> Expression:
    if function is SummaryFunction.STD:
        return sa.cast(sa.null(), sa.Double)
    return sa.case((is_finite(value), real(1) if function is SummaryFunction.COUNT else value))


def skipped_point(value: Expression) -> Expression:
    return sa.case((is_finite(value), whole(0)), else_=whole(1))


def join_episode_summaries(
    rows: sa.FromClause,
    place: tuple[Expression, Expression],
    summaries: Sequence[SeriesSummary],
    catalog: Catalog,
    pool: Pool,
    *,
    few: bool = False,
    points: tuple[StoredSeries, ResultSearch] | None = None,
) -> Joined:
    """`rows`, each of which is the episode at `place`, with the summaries beside them.

    `points` is the series whose points the rows are, if any. `skipped` counts those of the pooled summaries alone.
    """
    lone = lone_results(catalog, summaries)
    searches = {one: results_of([one]) for one in list(dict.fromkeys(lone.values()))[:_MAX_JOINS]}
    pooled = [summary for summary in summaries if lone.get(summary) not in searches]
    joined = join_summaries(rows, dict(zip(("environment_id", "episode"), place, strict=True)), pooled, catalog, pool)
    rows, values = joined.rows, dict(joined.values)
    for series, search in searches.items():
        own = search.c.environment_id == place[0], search.c.episode == place[1]
        value: Expression = search.select(*own).add_columns(search.c.value).scalar_subquery()
        if points and points[0].column and series.column and points[0].column.sheet_id == series.column.sheet_id:
            value = sa.case(points[1].beside(series.column), else_=value)
        elif not few:  # Postgres would read the whole series for a join, however few the rows
            rows, value = sa.outerjoin(rows, search.row, sa.and_(*search.conditions, *own)), search.c.value
        values |= {summary: of_one_point(summary.function, value) for summary in lone if lone[summary] == series}
    return Joined(rows, values, joined.skipped)
