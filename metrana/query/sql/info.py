"""A run's extent."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.query import checks
from metrana.query.scope import Scope, StoredRun
from metrana.query.timeline import At, Episode, RLStep
from metrana.store.databases.dialects import Expression
from metrana.store.tables import environments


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


def build(run: StoredRun) -> sa.Select[Any]:
    columns: list[Expression] = [
        sa.func.count().label("environments_count"),
        sa.func.max(environments.c.latest_episode).label("latest_episode"),
        sa.func.max(environments.c.latest_rl_step).label("latest_rl_step"),
    ]
    return sa.select(*columns).where(environments.c.run_id == run.id)


def read(scope: Scope, run: StoredRun) -> RLInfo:
    return RLInfo(*scope.rows(build(run))[0])


def latest_anchor(scope: Scope, run: StoredRun) -> Episode | RLStep:
    info = read(scope, run)
    if info.latest_episode is None and info.latest_rl_step is not None:
        return RLStep(info.latest_rl_step)
    return Episode(info.latest_episode or 0)


def checked_at(at: object) -> At | None:
    if at is not None and not isinstance(at, At):
        raise checks.wrong_type("at", "an Episode, an RLStep, an EpisodeRange or an RLStepRange", at)
    return at
