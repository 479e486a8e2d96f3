"""Stored rows whose points the client unpacks: for raw points, buckets and the search for non-finite values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.model.series import Scale
from metrana.read import checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import envs, info
from metrana.read.sql.windows import Window, ids_at
from metrana.read.timeline import Episode, RLStep
from metrana.store import public_tables as tables
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, fenced, is_finite, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.segments.reading import point_rows

NO_ENVIRONMENT = 0  # in place of the environment of a run-level point; ids begin at 1
MAX_ENVIRONMENTS = 1000  # in a slice, all of whose points are held in memory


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


@dataclass(frozen=True)
class Slice:
    """The stored rows of one episode or one RL step, in some environments."""

    statement: sa.Select[Any]  # a row's points may reach beyond the slice
    at: Episode | RLStep
    environments: dict[int, str]
    series: list[StoredSeries]
    episodes: sa.Select[Any] | None  # under an Episode anchor: rows of (environment, its episode)


def episode_or_rl_step(
    scope: Scope, run: StoredRun, selection: object, series: object, at: object, max_environments: object
) -> Slice:
    if at is None:
        at = info.latest_anchor(scope, run)
    if not isinstance(at, Episode | RLStep):
        raise checks.wrong_type("at", "an Episode or an RLStep", at)
    selected = Catalog(scope, [run.id], by_episode=isinstance(at, Episode)).select(series)
    chosen = envs.select(scope, run, selection, at, checks.optional_integer(max_environments, "max_environments"))
    if len(chosen) > MAX_ENVIRONMENTS:
        raise QueryValueError(
            f"{len(chosen)} environments are selected, and one fetch takes at most {MAX_ENVIRONMENTS}: "
            "narrow the selection, pass max_environments, or use aggregate_rl_env_series"
        )
    window, episodes = Window.at(at, list(chosen)), None
    if isinstance(at, Episode):
        rows = envs.rows_at(scope, run, at).subquery()
        episodes = sa.select(rows.c.environment_key, rows.c.current_episode.label("episode"))
        episodes = episodes.where(among_ids(rows.c.environment_key, chosen))
        window = Window(targets=fenced(episodes).subquery())
    return Slice(sa.select(stored_rows(scope.dialect, selected, window)), at, chosen, selected, episodes)
