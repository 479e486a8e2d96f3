"""The stored rows of one episode or one RL step, which the client buckets."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read import checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import envs, info
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.read.timeline import Episode, RLStep
from metrana.store.databases.expressions import among_ids, fenced

MAX_BUCKETS = 5000
MAX_ENVIRONMENTS = 1000


@dataclass(frozen=True)
class Slice:
    statement: sa.Select[Any]  # a row's points may reach beyond the slice
    at: Episode | RLStep
    environments: dict[int, str]
    series: list[StoredSeries]
    episodes: sa.Select[Any] | None  # under an Episode anchor: rows of (environment, its episode)


def checked_count(buckets_count: object) -> int:
    return checks.integer(buckets_count, "buckets_count", 1, MAX_BUCKETS)


def build(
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
