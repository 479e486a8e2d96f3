"""Summaries of whole runs, and the scores that rank them.

A series' RL steps, from its first point to its last, are cut into ten equal parts. `final` is the mean of the points in
the last part, and `best` the highest such mean. One last point, or one lucky episode, would mostly rank noise.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.read.catalog import StoredSeries
from metrana.read.selectors import SCORES, SummaryFunction
from metrana.read.sql import pieces
from metrana.read.sql.summaries import skipped_point
from metrana.read.sql.windows import Window, ids_at
from metrana.store import public_tables as tables
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, fenced, is_finite, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.result_search import ResultSearch
from metrana.store.episodes.value_lists import listed

PARTS = 10


def pieces_of_runs(dialect: Dialect, series: Sequence[StoredSeries], functions: list[SummaryFunction]) -> sa.Subquery:
    """The points of ML_STEP or of EPISODE series as pieces, with their `run_id` and `step`."""
    if not ids_at(series, Scale.EPISODE):
        return pieces.run_pieces(series)
    piece_rows = pieces.pieces(dialect, series, Window(), ["series_id", "rl_step", *pieces.columns_for(functions)])
    return _with_run(piece_rows, series)


def _with_run(piece_rows: sa.Subquery, series: Sequence[StoredSeries]) -> sa.Subquery:
    owner = alias_of(tables.series)
    if any(one.summary for one in series):  # which that table does not list
        ids, run_ids = listed(*np.array([(one.id, one.run_id) for one in series]).T).c
        owner = sa.select(ids.label("id"), run_ids.label("run_id")).subquery()
    joined = join_in_order(piece_rows, owner, owner.c.id == piece_rows.c.series_id)
    return sa.select(piece_rows, owner.c.run_id, piece_rows.c.rl_step.label("step")).select_from(joined).subquery()


def _totals(dialect: Dialect, series: Sequence[StoredSeries], run_ids: sa.Select[Any] | None) -> sa.Subquery:
    """As `pieces_of_runs`, for means. EPISODE points are first pooled by RL step, so that few rows need their run."""
    if pieces.any_huge(series) or not ids_at(series, Scale.EPISODE):
        piece_rows = pieces_of_runs(dialect, series, [SummaryFunction.AVG])
        return (
            piece_rows if run_ids is None else sa.select(piece_rows).where(piece_rows.c.run_id.in_(run_ids)).subquery()
        )
    statistics = pieces.columns_for([SummaryFunction.AVG])
    c = pieces.pieces(dialect, series, Window(), ["series_id", "rl_step", *statistics]).c
    keys = c.series_id, unindexed(c.rl_step).label("rl_step")
    sums = sa.select(*keys, *(sa.func.sum(c[name]).label(name) for name in statistics)).group_by(*keys)
    if run_ids is not None and len(series) > 1:
        theirs = sa.select(tables.series.c.id).where(tables.series.c.run_id.in_(run_ids))
        sums = sums.where(unindexed(c.series_id).in_(theirs))
    return _with_run(sums.subquery(), series)


def build(
    dialect: Dialect,
    series: Sequence[StoredSeries],
    functions: Collection[SummaryFunction],
    run_ids: sa.Select[Any] | None = None,
) -> sa.Select[Any]:
    """Rows of `run_id`, each of these scores under the name of its function, `last_step` and `skipped`.

    Runs that are not among `run_ids` may be left out.
    """
    if set(functions) == {SCORES["final"]} and series and all(one.column for one in series):
        return _final_results(dialect, series, run_ids)
    return _all_parts(dialect, series, run_ids)


def _final_results(dialect: Dialect, series: Sequence[StoredSeries], run_ids: sa.Select[Any] | None) -> sa.Select[Any]:
    """Reads only the last part, through the index by RL step."""
    owner = alias_of(tables.series)

    def of_owner(series_id: Expression) -> ResultSearch:
        return ResultSearch.where(lambda chosen: chosen == series_id)

    earliest, latest = (of_owner(owner.c.id).end_rl_step(last=last) for last in (False, True))
    ends = sa.select(owner.c.id, owner.c.run_id, earliest.label("first"), latest.label("last"))
    ends = ends.where(among_ids(owner.c.id, [one.id for one in series]))
    c = fenced(ends if run_ids is None else ends.where(unindexed(owner.c.run_id).in_(run_ids))).subquery().c
    first = sa.func.min(c.first, type_=sa.BigInteger).over(partition_by=c.run_id)
    last = sa.func.max(c.last, type_=sa.BigInteger).over(partition_by=c.run_id)
    start = last - (last - first) // whole(PARTS)
    parts = fenced(sa.select(c.id, c.run_id, start.label("start"), last.label("last"))).subquery()
    point = of_owner(parts.c.id)
    finite = sa.case((is_finite(point.c.value), point.c.value))
    mean = dialect.total(finite, huge=pieces.any_huge(series), over=sa.func.count(finite))
    skipped = sa.cast(sa.func.sum(skipped_point(point.c.value)), sa.BigInteger)
    return (
        sa.select(parts.c.run_id, mean.label(SCORES["final"].value))
        .add_columns(sa.func.max(parts.c.last).label("last_step"), skipped.label("skipped"))
        .select_from(point.after(parts, point.c.rl_step >= parts.c.start))
        .group_by(parts.c.run_id)
    )


def _all_parts(dialect: Dialect, series: Sequence[StoredSeries], run_ids: sa.Select[Any] | None) -> sa.Select[Any]:
    huge, piece_rows = pieces.any_huge(series), _totals(dialect, series, run_ids)
    c = piece_rows.c
    pooled = dialect.total(c.total, huge=huge).label("total"), sa.func.sum(c.points).label("points")
    first, last = (end(c.step, type_=sa.BigInteger).over(partition_by=c.run_id) for end in (sa.func.min, sa.func.max))
    from_end = ((last - c.step) * whole(PARTS)) // (last - first + whole(1))
    steps = sa.select(c.run_id, c.step, *pooled, pieces.skipped(piece_rows).label("skipped"), from_end.label("part"))
    by_step = steps.group_by(c.run_id, c.step).subquery()

    c = by_step.c
    mean = pieces.summarise(dialect, SummaryFunction.AVG, by_step, huge=huge).label("mean")
    parts = sa.select(
        c.run_id, c.part, mean, sa.func.max(c.step).label("step"), pieces.skipped(by_step).label("skipped")
    )
    by_part = parts.group_by(c.run_id, c.part).subquery()

    c = by_part.c
    return sa.select(
        c.run_id,
        sa.func.max(sa.case((c.part == whole(0), c.mean))).label(SCORES["final"].value),
        sa.func.max(c.mean).label(SCORES["best"].value),
        sa.func.max(c.step).label("last_step"),
        pieces.skipped(by_part).label("skipped"),
    ).group_by(c.run_id)
