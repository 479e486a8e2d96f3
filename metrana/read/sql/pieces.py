"""Reducing points to a `SummaryFunction`, such as the `avg` of `reward:avg`, in SQL.

It works on *pieces*: rows with the count, sum, minimum and so on of some points. A piece is one run-level or EPISODE
point, a segment, part of a segment, or a roll-up. So only what follows from such statistics can be a summary function.
Reductions across environments, episodes or runs, such as a median, come afterwards, in `lines.py`.
"""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.read.catalog import StoredSeries
from metrana.read.selectors import SummaryFunction
from metrana.read.sql.windows import Window, ids_at
from metrana.store import public_tables as tables
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, is_finite, real, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.segments.summarising import PLACE, step_pieces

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
    step_ids = ids_at(series, Scale.ENVIRONMENT_STEP)
    selects = step_pieces(dialect, step_ids, window, names) if step_ids else []
    if ids_at(series, Scale.EPISODE) or not step_ids:
        statement, point = window.episode_points(series)
        columns: _Columns = {name: point.c[name] for name in PLACE}
        columns |= {"last_episode": point.c.episode, "last_rl_step": point.c.rl_step, **_of_point(point.c.value)}
        selects.append(statement.add_columns(*(columns[name].label(name) for name in names)))
    return (sa.union_all(*selects) if len(selects) > 1 else selects[0]).subquery()


def run_pieces(series: Sequence[StoredSeries], *conditions: Expression) -> sa.Subquery:
    """The points of ML_STEP series as pieces, with `run_id`, `series_id`, `step` and the plain `value`."""
    point, owner = tables.run_points, tables.series
    columns = {**_of_point(point.c.value), "episode": point.c.step}
    return (
        sa.select(owner.c.run_id, point.c.series_id, point.c.step, point.c.value)
        .add_columns(*(column.label(name) for name, column in columns.items()))
        .select_from(join_in_order(owner, point, point.c.series_id == owner.c.id, *conditions))
        .where(among_ids(owner.c.id, [one.id for one in series]))
        .subquery()
    )


def summarise(dialect: Dialect, function: SummaryFunction, piece_rows: sa.FromClause, *, huge: bool) -> Expression:
    """The aggregate that pools a group of pieces; NULL where it has no finite point."""
    c = piece_rows.c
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


def skipped(piece_rows: sa.FromClause) -> Expression:
    """The aggregate number of non-finite points. Rows that are known to have none need no such column."""
    return sa.cast(sa.func.sum(piece_rows.c.skipped), sa.BigInteger) if "skipped" in piece_rows.c else whole(0)


def any_huge(series: Sequence[StoredSeries]) -> bool:
    return any(one.has_huge for one in series)


def _of_point(value: Expression) -> _Columns:
    finite = is_finite(value)
    return {
        "env_step": whole(0),
        "points": sa.case((finite, whole(1)), else_=whole(0)),
        "skipped": sa.case((finite, whole(0)), else_=whole(1)),
        **dict.fromkeys(("total", "low", "high", "first", "last"), sa.case((finite, value))),
        **dict.fromkeys(("excess", "m2"), real(0)),
    }
