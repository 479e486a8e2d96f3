"""The x axes of aggregates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning
from metrana.model.limits import MAX_POSITION
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.read import checks
from metrana.read.catalog import stored_series
from metrana.read.grid import Grid
from metrana.read.rendering import some_names
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info
from metrana.read.sql.windows import RL_STEP
from metrana.read.timeline import EpisodeRange, RLStepRange, TotalStepRange, WallTimeRange, XRange
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, real, unindexed, whole
from metrana.store.databases.joins import alias_of, join_by_keys, join_in_order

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
    c = tables.series.c
    of_runs = among_ids(c.run_id, [run.id for run in runs])
    step_counters = stored_series(scope, of_runs, c.metric == TOTAL_ENV_STEPS, c.scale == Scale.ML_STEP.value)
    counters = {one.id: one.run_id for one in step_counters if not one.is_evaluation}
    counted = set(counters.values())
    if lacking := [run.name for run in runs if run.id not in counted]:
        message = (
            f"the run-level series {TOTAL_ENV_STEPS!r} places RL steps on this axis, and {some_names(lacking)} did "
            f"not log it"
        )
        scope.warn(NoMatchingSeriesWarning, message)

    def is_count(row: sa.FromClause) -> Expression:
        return row.c.value.between(real(0), real(MAX_POSITION))

    run, owner, point = alias_of(tables.runs), alias_of(tables.series), alias_of(tables.run_points)
    joined = join_in_order(
        join_in_order(owner, run, run.c.id == owner.c.run_id), point, point.c.series_id == owner.c.id
    )
    steps = sa.select(owner.c.run_id, point.c.step.label("rl_step")).select_from(joined)
    steps = steps.where(among_ids(owner.c.id, counters)).group_by(owner.c.run_id, point.c.step)
    if name != TOTAL_ENV_STEPS:
        elapsed = sa.func.max(point.c.timestamp - run.c.created_at, type_=sa.BigInteger)
        return steps.add_columns((elapsed // whole(1000)).label("x")).having(elapsed >= whole(0))
    total: Expression = sa.func.max(point.c.value)
    if len(counters) > len(counted):
        # Each of a run's counters stands at its latest value, or the sum would fall where one of them is silent.
        counter, earlier = alias_of(tables.series), alias_of(tables.run_points)
        latest = (
            sa.select(earlier.c.value)
            .where(earlier.c.series_id == counter.c.id, earlier.c.step <= point.c.step, is_count(earlier))
            .order_by(earlier.c.step.desc())
            .limit(whole(1))
            .correlate_except(earlier)
        )
        total = (
            sa.select(sa.func.sum(latest.scalar_subquery()))
            .select_from(counter)
            .where(counter.c.run_id == owner.c.run_id, counter.c.metric == TOTAL_ENV_STEPS)
            .where(among_ids(unindexed(counter.c.id), counters))
            .correlate_except(counter)
            .scalar_subquery()
        )
    return steps.where(is_count(point)).add_columns(scope.dialect.truncate(total).label("x"))
