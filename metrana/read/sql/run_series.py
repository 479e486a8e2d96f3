"""Run-level series: their points, buckets and summaries, and their reduction across runs."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from metrana.read import checks
from metrana.read.catalog import StoredSeries
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import lines, pieces
from metrana.read.sql.summaries import pool_by
from metrana.read.timeline import StepRange
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.public_tables import run_points

BUCKET_FUNCTIONS = [SummaryFunction.AVG, SummaryFunction.MIN, SummaryFunction.MAX, SummaryFunction.COUNT]


def checked_ends(x_range: object, what: str = "x_range") -> tuple[int | None, int | None]:
    if x_range is not None and not isinstance(x_range, StepRange):
        raise checks.wrong_type(what, "a StepRange", x_range)
    return (None, None) if x_range is None else x_range._ends


def _between(low: int | None, high: int | None) -> list[Expression]:
    step = run_points.c.step
    return [*([] if low is None else [step >= whole(low)]), *([] if high is None else [step <= whole(high)])]


def _of(series: Sequence[StoredSeries]) -> Expression:
    return among_ids(run_points.c.series_id, [one.id for one in series])


def extent(scope: Scope, series: Sequence[StoredSeries], low: int | None, high: int | None) -> tuple[int, int]:
    """The given ends, and for an open one the outermost step among the points."""
    step = run_points.c.step
    first, last = scope.rows(sa.select(sa.func.min(step), sa.func.max(step)).where(_of(series), *_between(low, high)))[
        0
    ]
    return (first or 0) if low is None else low, (last or 0) if high is None else high


def points(series: Sequence[StoredSeries], steps: object) -> sa.Select[Any]:
    c = run_points.c
    if steps is None or isinstance(steps, StepRange):
        chosen = _between(*checked_ends(steps))
    else:
        chosen = [among_ids(c.step, {checks.integer(step, "each of steps") for step in checks.listed(steps)})]
    return sa.select(c.series_id, c.step, c.timestamp, c.value, c.bits).where(_of(series), *chosen)


def _bucketed(series: Sequence[StoredSeries], grid: Grid) -> sa.Subquery:
    piece_rows = pieces.run_pieces(series, *_between(grid.low, grid.high))
    return sa.select(piece_rows, grid.label(piece_rows.c.step).label("x")).subquery()


def buckets(dialect: Dialect, series: Sequence[StoredSeries], grid: Grid) -> sa.Select[Any]:
    piece_rows = _bucketed(series, grid)
    value = piece_rows.c.value
    non_finite = {"nan": value.is_(None), "inf": value == dialect.infinity, "neg_inf": value == -dialect.infinity}
    pooled = (
        pool_by(dialect, piece_rows, ["series_id", "x"], BUCKET_FUNCTIONS, huge=pieces.any_huge(series))
        .add_columns(*(sa.func.count(sa.case((test, whole(1)))).label(name) for name, test in non_finite.items()))
        .add_columns(sa.func.max(piece_rows.c.step).label("last_step"))
        .subquery()
    )
    last = alias_of(run_points)
    joined = join_in_order(pooled, last, last.c.series_id == pooled.c.series_id, last.c.step == pooled.c.last_step)
    return sa.select(pooled, last.c.timestamp).select_from(joined)


def summaries(dialect: Dialect, series: Sequence[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
    return pool_by(dialect, pieces.run_pieces(series), ["series_id"], functions, huge=pieces.any_huge(series))


def across_runs(
    dialect: Dialect, series: Sequence[StoredSeries], function: SummaryFunction, grid: Grid, aggregations: list[str]
) -> sa.Select[Any]:
    huge = pieces.any_huge(series)
    pooled = pool_by(dialect, _bucketed(series, grid), ["x", "run_id"], [function], huge=huge).subquery()
    cells = sa.select(pooled.c.x, pooled.c[function.value].label("value"), pooled.c.skipped).subquery()
    return lines.reduce_cells(dialect, cells, ["x"], aggregations, huge=huge)
