"""The x axes of aggregates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.read import checks
from metrana.read.grid import Grid
from metrana.read.rendering import some_names
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info, step_counts
from metrana.read.sql.windows import RL_STEP
from metrana.read.timeline import EpisodeRange, RLStepRange, TotalStepRange, WallTimeRange, XRange
from metrana.store.databases.expressions import Expression, whole
from metrana.store.databases.joins import join_by_keys

_NAMES = {EpisodeRange: "episode", RLStepRange: "rl_step", TotalStepRange: TOTAL_ENV_STEPS, WallTimeRange: "wall_time"}


def checked_range(x_range: object) -> XRange:
    if not isinstance(x_range, XRange):
        raise checks.wrong_type("x_range", "an EpisodeRange, RLStepRange, TotalStepRange or WallTimeRange", x_range)
    return x_range


def name_of(x_range: XRange) -> str:
    return next(name for kind, name in _NAMES.items() if isinstance(x_range, kind))


@dataclass(frozen=True)
class Axis:
    name: str
    grid: Grid
    positions: sa.Select[Any] | None  # rows of (run_id, rl_step, x), where x is neither the episode nor the RL step

    @classmethod
    def of(
        cls, scope: Scope, runs: Sequence[StoredRun], x_range: object, buckets_count: object, bucket_width: object
    ) -> "Axis":
        x_range = checked_range(x_range)
        name, (low, high) = name_of(x_range), x_range._ends
        positions = None if isinstance(x_range, EpisodeRange | RLStepRange) else _positions(scope, runs, name)
        if high is None and positions is None:
            high = getattr(info.read(scope, *runs), f"latest_{name}")
        elif high is None and positions is not None:
            high = scope.values(sa.select(sa.func.max(positions.subquery().c.x)))[0]
        return cls(name, Grid.over(low or 0, max(low or 0, high or 0), buckets_count, bucket_width), positions)

    def place(
        self, rows: sa.FromClause, episode: Expression, rl_step: Expression, run_id: Expression | None = None
    ) -> tuple[sa.FromClause, Expression]:
        """`rows`, less those that have no position, and their x. An axis of several runs needs each row's `run_id`."""
        if self.positions is None:
            return rows, episode if self.name == "episode" else rl_step
        positions = self.positions.subquery()
        keys = {RL_STEP: rl_step} if run_id is None else {"run_id": run_id, RL_STEP: rl_step}
        return join_by_keys(rows, positions, keys), positions.c.x

    def holds(self, x: Expression) -> Expression:
        return x.between(whole(self.grid.low), whole(self.grid.high))


def _positions(scope: Scope, runs: Sequence[StoredRun], name: str) -> sa.Select[Any]:
    by_steps = name == TOTAL_ENV_STEPS
    placed = (step_counts.total_steps if by_steps else step_counts.elapsed_seconds)(scope, [run.id for run in runs])
    if lacking := [run.name for run in runs if run.id not in placed.run_ids]:
        message = (
            f"the run-level series {TOTAL_ENV_STEPS!r} places RL steps on this axis, and {some_names(lacking)} did "
            f"not log it{', nor every step' if by_steps else ''}"
        )
        scope.warn(NoMatchingSeriesWarning, message)
    return placed.rows
