"""Summaries as columns to be joined to the rows that they describe."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import pieces
from metrana.read.sql.windows import Window
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression
from metrana.store.databases.joins import join_by_keys

MAX_SUMMARIES = 200

# From the series of one selector and some functions, to rows of: the keys, a column for each function, `skipped`.
Pool = Callable[[list[StoredSeries], list[SummaryFunction]], sa.Select[Any]]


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
        found = pieces.pieces(dialect, series, window, [*keys, *pieces.columns_for(functions)])
        return pool_by(dialect, found, keys, functions, huge=pieces.any_huge(series))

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
    for series, own in by_series.items():
        pooled = pool(list(series), list(dict.fromkeys(summary.function for summary in own))).subquery()
        values = [
            (pooled.c[summary.function.value] if summary in own else sa.cast(sa.null(), sa.Double)).label(f"v{index}")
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
