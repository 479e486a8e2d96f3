"""Series' summaries, such as `reward:avg`, as columns to be joined to the rows that they describe.

These are computed by a query. The stored summaries of observations and actions are in `store/summaries/`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.model.series import Scale
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import pieces
from metrana.read.sql.windows import Window, results_of
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, is_finite, real, whole
from metrana.store.databases.joins import join_by_keys
from metrana.store.episodes.result_search import ResultSearch

MAX_SUMMARIES = 200

# From the series of one selector and some functions, to rows of: the keys, a column for each function, `skipped`.
Pool = Callable[[list[StoredSeries], list[SummaryFunction]], sa.Select[Any]]
_MAX_JOINS = 24  # SQLite joins at most 64 tables


class Joined(NamedTuple):
    rows: sa.FromClause
    values: dict[SeriesSummary, Expression]
    skipped: Expression


def pool_by(
    dialect: Dialect, of: sa.FromClause, keys: Sequence[str], functions: list[SummaryFunction], *, huge: bool
) -> sa.Select[Any]:
    values = [pieces.summarise(dialect, function, of, huge=huge).label(function.value) for function in functions]
    grouped = [of.c[key] for key in keys]
    return sa.select(*grouped, *values, pieces.skipped(of).label("skipped")).group_by(*grouped)


def pool_window(dialect: Dialect, window: Window, keys: Sequence[str]) -> Pool:
    def pool(series: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
        piece_rows = pieces.pieces(dialect, series, window, [*keys, *pieces.columns_for(functions)])
        return pool_by(dialect, piece_rows, keys, functions, huge=pieces.any_huge(series))

    return pool


def join_summaries(
    rows: sa.FromClause, on: Mapping[str, Expression], summaries: Sequence[SeriesSummary], catalog: Catalog, pool: Pool
) -> Joined:
    """`rows` with the summaries beside them. `on` gives, for each key of the pool, the column of `rows` to match."""
    if not summaries:
        return Joined(rows, {}, sa.cast(sa.null(), sa.BigInteger))
    if len(summaries) > MAX_SUMMARIES:
        raise QueryValueError(f"{len(summaries)} series summaries are too many for one query; {MAX_SUMMARIES} at most")
    by_series: dict[tuple[StoredSeries, ...], list[SeriesSummary]] = {}
    for summary in summaries:
        by_series.setdefault(tuple(catalog.match(summary)), []).append(summary)
    # One join of a union, because SQLite joins at most 64 tables.
    branches = []
    for series, of_series in by_series.items():
        pooled = pool(list(series), list(dict.fromkeys(summary.function for summary in of_series))).subquery()
        values = [
            (pooled.c[summary.function.value] if summary in of_series else sa.cast(sa.null(), sa.Double)).label(
                f"v{index}"
            )
            for index, summary in enumerate(summaries)
        ]
        branches.append(sa.select(*(pooled.c[key] for key in on), *values, pooled.c.skipped))
    if len(branches) == 1:
        merged = branches[0].subquery()
    else:
        union = sa.union_all(*branches).subquery()
        keys = [union.c[key] for key in on]
        values = [sa.func.max(union.c[f"v{index}"]).label(f"v{index}") for index in range(len(summaries))]
        merged = sa.select(*keys, *values, pieces.skipped(union).label("skipped")).group_by(*keys).subquery()
    joined = join_by_keys(rows, merged, on, outer=True)
    return Joined(joined, {summary: merged.c[f"v{i}"] for i, summary in enumerate(summaries)}, merged.c.skipped)


def single_result_series(catalog: Catalog, summaries: Sequence[SeriesSummary]) -> dict[SeriesSummary, StoredSeries]:
    """The summaries that match one EPISODE series. Each is one point for an episode, and so needs no pooling."""
    matched = {summary: catalog.match(summary) for summary in summaries}
    return {
        key: series[0] for key, series in matched.items() if [one.identity.scale for one in series] == [Scale.EPISODE]
    }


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
    lone = single_result_series(catalog, summaries)
    searches = {one: results_of([one]) for one in list(dict.fromkeys(lone.values()))[:_MAX_JOINS]}
    pooled = [summary for summary in summaries if lone.get(summary) not in searches]
    joined = join_summaries(rows, dict(zip(("environment_id", "episode"), place, strict=True)), pooled, catalog, pool)
    rows, values = joined.rows, dict(joined.values)
    for series, search in searches.items():
        of_episode = search.c.environment_id == place[0], search.c.episode == place[1]
        beside = None
        if points and points[0].column and series.column and points[0].column.sheet_id == series.column.sheet_id:
            beside = points[1].beside(series.column)
        if is_joined := not (few or beside):  # Postgres would read the whole series for a join, however few the rows
            rows = sa.outerjoin(rows, search.row, sa.and_(*search.conditions, *of_episode))
        for summary in (summary for summary in lone if lone[summary] == series):
            value = of_one_point(summary.function, search.c.value)
            if not is_joined:
                value = search.select(*of_episode).add_columns(value).scalar_subquery()
            if beside:
                value = sa.case((beside[0], of_one_point(summary.function, beside[1])), else_=value)
            values[summary] = value
    return Joined(rows, values, joined.skipped)
