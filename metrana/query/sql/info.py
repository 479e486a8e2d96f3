"""A run's extent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.query import checks
from metrana.query.catalog import Catalog
from metrana.query.scope import Scope, StoredRun
from metrana.query.timeline import At, Episode, RLStep
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.tables import NO_EPISODE, environments, streams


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


def environments_of(scope: Scope, run_ids: Sequence[int]) -> sa.Subquery:
    """Rows of `id`, `name`, `latest_episode` and `latest_rl_step`, going by the kind of data that the call asks for."""
    c, stream = environments.c, streams.alias()
    rows = sa.select(c.id, c.name).where(among_ids(c.run_id, run_ids))
    if scope.evaluation is None:
        return rows.add_columns(c.latest_episode, c.latest_rl_step).subquery()
    of_kind = among_ids(unindexed(stream.c.series_id), [one.id for one in Catalog(scope, run_ids).everything()])
    latest = [
        sa.func.nullif(sa.func.max(stream.c.last_episode), whole(NO_EPISODE), type_=sa.BigInteger).label(
            "latest_episode"
        ),
        sa.func.max(stream.c.last_rl_step).label("latest_rl_step"),
    ]
    joined = join_in_order(environments, stream, stream.c.environment_id == c.id, of_kind)
    return rows.add_columns(*latest).select_from(joined).group_by(c.id, c.name).subquery()


def build(scope: Scope, *runs: StoredRun) -> sa.Select[Any]:
    c = environments_of(scope, [run.id for run in runs]).c
    columns: list[Expression] = [
        sa.func.count(c.id).label("environments_count"),
        sa.func.max(c.latest_episode).label("latest_episode"),
        sa.func.max(c.latest_rl_step).label("latest_rl_step"),
    ]
    return sa.select(*columns)


def read(scope: Scope, *runs: StoredRun) -> RLInfo:
    key = RLInfo, scope.evaluation, runs
    if key not in scope.known:
        scope.known[key] = RLInfo(*scope.rows(build(scope, *runs))[0])
    return scope.known[key]


def latest_anchor(scope: Scope, run: StoredRun) -> Episode | RLStep:
    info = read(scope, run)
    if info.latest_episode is None and info.latest_rl_step is not None:
        return RLStep(info.latest_rl_step)
    return Episode(info.latest_episode or 0)


def checked_at(at: object) -> At | None:
    if at is not None and not isinstance(at, At):
        raise checks.wrong_type("at", "an Episode, an RLStep, an EpisodeRange or an RLStepRange", at)
    return at
