"""A run's extent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.series import MEDIA_ENVIRONMENT
from metrana.read import checks
from metrana.read.catalog import Catalog
from metrana.read.scope import Scope, StoredRun
from metrana.read.timeline import At, Episode, RLStep
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.episode_search import is_evaluation
from metrana.store.public_tables import NO_EPISODE, environments, series, streams


@dataclass(frozen=True)
class RLInfo:
    """How far a run has come. The `latest_*` are maxima across environments, and None where there is none."""

    environments_count: int
    latest_episode: int | None
    latest_rl_step: int | None

    @property
    def is_rl(self) -> bool:
        """Whether the run logged any environment."""
        return self.environments_count > 0


class SharedEnvironment(NamedTuple):
    name: str
    run_id: int


def environments_of(scope: Scope, run_ids: Sequence[int]) -> sa.Subquery:
    """Rows of `id`, `name`, `latest_episode` and `latest_rl_step`, going by the kind of data that the call asks for."""
    return _environments(run_ids, _series_of_kind(scope, run_ids))


def _series_of_kind(scope: Scope, run_ids: Sequence[int]) -> tuple[int, ...] | None:
    return None if scope.evaluation is None else tuple(one.id for one in Catalog(scope, run_ids).everything())


def _environments(run_ids: Sequence[int], series_ids: Sequence[int] | None) -> sa.Subquery:
    c = environments.c
    rows = sa.select(c.id, c.name).where(among_ids(c.run_id, run_ids))
    if series_ids is None:
        return rows.add_columns(c.latest_episode, c.latest_rl_step).subquery()
    stream = alias_of(streams)
    episode = sa.func.nullif(sa.func.max(stream.c.last_episode), whole(NO_EPISODE), type_=sa.BigInteger)
    latest = episode.label("latest_episode"), sa.func.max(stream.c.last_rl_step).label("latest_rl_step")
    join_on = stream.c.environment_id == c.id, among_ids(unindexed(stream.c.series_id), series_ids)
    return (
        rows.add_columns(*latest)
        .select_from(join_in_order(environments, stream, *join_on))
        .group_by(c.id, c.name)
        .subquery()
    )


def build(scope: Scope, *runs: StoredRun) -> sa.Select[Any]:
    run_ids = tuple(run.id for run in runs)
    return _extent(run_ids, _series_of_kind(scope, run_ids))


@lru_cache(maxsize=64)
def _extent(run_ids: tuple[int, ...], series_ids: tuple[int, ...] | None) -> sa.Select[Any]:
    c = _environments(run_ids, series_ids).c
    is_real = (c.name != MEDIA_ENVIRONMENT) | c.latest_rl_step.is_not(None)
    columns: list[Expression] = [
        sa.func.count(sa.case((is_real, c.id))).label("environments_count"),
        sa.func.max(c.latest_episode).label("latest_episode"),
        sa.func.max(c.latest_rl_step).label("latest_rl_step"),
    ]
    return sa.select(*columns)


def read(scope: Scope, *runs: StoredRun) -> RLInfo:
    statement = build(scope, *runs)
    return scope.once(statement, lambda: RLInfo(*scope.rows(statement)[0]))


def shared_environment(scope: Scope, run_ids: Sequence[int]) -> SharedEnvironment | None:
    """An environment that has both training and evaluation data, or None."""
    if len(run_ids) > 1:  # then it is quicker to read the series only of those that have any evaluation
        of_runs = among_ids(series.c.run_id, run_ids), is_evaluation(series) == whole(1)
        having = sa.select(series.c.run_id).where(*of_runs).distinct()
        run_ids = scope.once(("evaluated", frozenset(run_ids)), lambda: scope.values(having))
    if not (evaluated := Catalog(replace(scope, evaluation=True), run_ids).everything()):
        return None
    statement = _shared(frozenset(one.run_id for one in evaluated), tuple(one.id for one in evaluated))
    return next(map(SharedEnvironment._make, scope.once(statement, lambda: scope.rows(statement))), None)


@lru_cache(maxsize=64)
def _shared(run_ids: frozenset[int], evaluation_ids: tuple[int, ...]) -> sa.Select[Any]:
    c, is_evaluation = environments.c, among_ids(unindexed(streams.c.series_id), evaluation_ids)
    has = [sa.exists().where(streams.c.environment_id == c.id, kind) for kind in (is_evaluation, ~is_evaluation)]
    return sa.select(c.name, c.run_id).where(among_ids(c.run_id, run_ids), *has).limit(1)


def latest_anchor(scope: Scope, run: StoredRun) -> Episode | RLStep:
    info = read(scope, run)
    if info.latest_episode is None and info.latest_rl_step is not None:
        return RLStep(info.latest_rl_step)
    return Episode(info.latest_episode or 0)


def checked_at(at: object) -> At | None:
    if at is not None and not isinstance(at, At):
        raise checks.wrong_type("at", "an Episode, an RLStep, an EpisodeRange or an RLStepRange", at)
    return at
