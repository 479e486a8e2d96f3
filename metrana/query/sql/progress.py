"""Where an environment stood at a point of the timeline. Each expression is a few index searches a series."""

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.store import tables
from metrana.store.databases.dialects import Expression, among_ids, join_in_order, unindexed, whole
from metrana.store.segments.searching import EPISODE, highest_stepped_episode


def highest_episode(
    environment: sa.FromClause, axis: str, limit: int, *, completed: bool = False, series_ids: list[int] | None = None
) -> Expression:
    """The highest episode that has a point, or an EPISODE point, at or before `limit` on the axis; else NULL.

    `series_ids` are the series that count, if not all. `environment` must go by the same ones.
    """
    stream, series, point = tables.streams.alias(), tables.series.alias(), tables.episode_points.alias()
    among_points = (
        sa.select(point.c.episode)
        .where(point.c.series_id == stream.c.series_id, point.c.environment_id == stream.c.environment_id)
        # The index by RL step would visit every environment's points.
        .where((point.c.episode if axis == EPISODE else unindexed(point.c.rl_step)) <= whole(limit))
        .order_by(point.c.episode.desc())
        .limit(whole(1))
        .correlate_except(point)
        .scalar_subquery()
    )
    is_episode_scale = series.c.scale == Scale.EPISODE.value
    of_stream = sa.case(
        (stream.c[f"last_{axis}"] <= whole(limit), stream.c.last_episode),
        (is_episode_scale, among_points),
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


def ended_at(episode_series_ids: list[int], environment_id: Expression, episode: Expression) -> Expression:
    """The RL step of an episode's earliest EPISODE point; NULL if it is not completed."""
    point = tables.episode_points.alias()
    return (
        sa.select(sa.func.min(unindexed(point.c.rl_step), type_=sa.BigInteger))
        .where(among_ids(point.c.series_id, episode_series_ids))
        .where(point.c.environment_id == environment_id, point.c.episode == episode)
        .correlate_except(point)
        .scalar_subquery()
    )
