"""Where an environment stood at a point of the timeline. Each expression is a few index searches a series."""

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.store import tables
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.result_search import highest_ended_episode
from metrana.store.segments.searching import highest_stepped_episode


def highest_episode(
    environment: sa.FromClause,
    axis: str,
    limit: int,
    *,
    completed: bool = False,
    series_ids: list[int] | None = None,
) -> Expression:
    """The highest episode that has a point, or an EPISODE point, at or before `limit` on the axis; else NULL.

    `series_ids` are the series that count, if not all. `environment` must go by the same ones.
    """
    stream, series = alias_of(tables.streams), alias_of(tables.series)
    is_episode_scale = series.c.scale == Scale.EPISODE.value
    of_stream = sa.case(
        (stream.c[f"last_{axis}"] <= whole(limit), stream.c.last_episode),
        (is_episode_scale, highest_ended_episode(stream, axis, limit)),
        else_=highest_stepped_episode(stream, axis, limit),
    )
    searched = (
        sa.select(sa.func.max(of_stream))
        .select_from(join_in_order(stream, series, series.c.id == stream.c.series_id))
        .where(stream.c.environment_id == environment.c.id, stream.c.last_episode >= whole(0))
        .where(is_episode_scale if completed else sa.true())
        .where(sa.true() if series_ids is None else among_ids(unindexed(stream.c.series_id), series_ids))
        .correlate_except(stream, series)
        .scalar_subquery()
    )
    if completed:
        return searched
    return sa.case((environment.c[f"latest_{axis}"] <= whole(limit), environment.c.latest_episode), else_=searched)
