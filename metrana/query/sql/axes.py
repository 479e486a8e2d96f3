"""The x axes of aggregates."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning
from metrana.model.limits import MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, TOTAL_ENV_STEPS, Scale
from metrana.query import checks
from metrana.query.catalog import stored_series
from metrana.query.grid import Grid
from metrana.query.scope import Scope, StoredRun
from metrana.query.sql import info
from metrana.query.sql.windows import RL_STEP
from metrana.query.timeline import EpisodeRange, RLStepRange, TotalStepRange, WallTimeRange, XRange
from metrana.store import tables
from metrana.store.databases.dialects import Expression, among_ids, join_by_keys, real, whole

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
    positions: sa.Select[Any] | None  # rows of (rl_step, x), where x is neither the episode nor the RL step

    @classmethod
    def of(cls, scope: Scope, run: StoredRun, x_range: object, buckets_count: object, bucket_width: object) -> "Axis":
        x_range = checked_range(x_range)
        name, (low, high) = name_of(x_range), x_range._ends
        positions = None if isinstance(x_range, EpisodeRange | RLStepRange) else _positions(scope, run, name)
        if high is None and positions is None:
            high = getattr(info.read(scope, run), f"latest_{name}")
        elif high is None and positions is not None:
            high = scope.values(sa.select(sa.func.max(positions.subquery().c.x)))[0]
        return cls(name, Grid.over(low or 0, high or 0, buckets_count, bucket_width), positions)

    def place(self, rows: sa.FromClause, episode: Expression, rl_step: Expression) -> tuple[sa.FromClause, Expression]:
        """`rows`, less those that have no position, and their x."""
        if self.positions is None:
            return rows, episode if self.name == "episode" else rl_step
        positions = self.positions.subquery()
        return join_by_keys(rows, positions, {RL_STEP: rl_step}), positions.c.x

    def holds(self, x: Expression) -> Expression:
        return x.between(whole(self.grid.low), whole(self.grid.high))


def _positions(scope: Scope, run: StoredRun, name: str) -> sa.Select[Any]:
    series, point, earlier = tables.series, tables.run_points.alias(), tables.run_points.alias()
    found = stored_series(
        scope, series.c.run_id == run.id, series.c.metric == TOTAL_ENV_STEPS, series.c.scale == Scale.ML_STEP.value
    )
    ids = [one.id for one in found if EVALUATION_LABEL not in one.labels]
    if not ids:
        message = f"run {run.name!r} has no run-level series {TOTAL_ENV_STEPS!r}, which places RL steps on this axis"
        scope.warn(NoMatchingSeriesWarning, message)

    def is_count(row: sa.FromClause) -> Expression:
        return row.c.value.between(real(0), real(MAX_POSITION))

    steps = sa.select(point.c.step.label("rl_step")).where(among_ids(point.c.series_id, ids)).group_by(point.c.step)
    if name != TOTAL_ENV_STEPS:
        elapsed = sa.func.max(point.c.timestamp) - whole(run.created_at)
        return steps.add_columns((elapsed // whole(1000)).label("x")).having(elapsed >= whole(0))
    # Each of several counters stands at its latest value, or the sum would fall where one of them is silent.
    counts = [
        sa.select(earlier.c.value)
        .where(earlier.c.series_id == whole(id_), earlier.c.step <= point.c.step, is_count(earlier))
        .order_by(earlier.c.step.desc())
        .limit(whole(1))
        .correlate_except(earlier)
        .scalar_subquery()
        for id_ in ids
    ]
    total: Expression = sa.func.max(point.c.value)
    if len(ids) > 1:
        total = sum((sa.func.coalesce(count, real(0)) for count in counts), real(0))
    return steps.where(is_count(point)).add_columns(scope.dialect.truncate(total).label("x"))
