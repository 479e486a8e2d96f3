"""Stored rows whose points the client unpacks: for raw points, buckets and the search for non-finite values."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.read.catalog import StoredSeries
from metrana.read.sql.windows import Window, ids_at
from metrana.store import tables
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, is_finite, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.segments.reading import point_rows

NO_ENVIRONMENT = -1


def stored_rows(
    dialect: Dialect, series: Sequence[StoredSeries], window: Window, *, non_finite: bool = False
) -> sa.Subquery:
    """The rows that hold these series' points in the window, at any scale."""
    plain: list[tuple[sa.Select[Any], dict[str, Expression]]] = []
    if ids_at(series, Scale.EPISODE):
        statement, point = window.episode_points(series)
        plain.append((statement, dict(point.c.items())))
    if ids := ids_at(series, Scale.ML_STEP):
        c = tables.run_points.c
        place = {"environment_id": whole(NO_ENVIRONMENT), "episode": whole(tables.NO_EPISODE), "rl_step": c.step}
        plain.append((sa.select().where(among_ids(c.series_id, ids)), {**dict(c.items()), **place}))
    if non_finite:
        plain = [(rows.where(of["value"].is_(None) | ~is_finite(of["value"])), of) for rows, of in plain]
    return point_rows(dialect, ids_at(series, Scale.ENVIRONMENT_STEP), window, plain, non_finite=non_finite)


def by_stream(rows: sa.Subquery, series_ids: Sequence[int]) -> sa.Select[Any]:
    """By environment name, series in the given order, episode and step."""
    c, environments = rows.c, tables.environments
    ranks = [(c.series_id == whole(id_), whole(rank)) for rank, id_ in enumerate(series_ids)]
    return (
        sa.select(rows)
        .select_from(join_in_order(rows, environments, environments.c.id == c.environment_id))
        .order_by(environments.c.name, *([sa.case(*ranks)] if len(ranks) > 1 else []), c.episode, c.env_step)
    )
