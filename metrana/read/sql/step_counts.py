"""How many environment steps runs had taken by each RL step: by `total_env_steps`, or else by their logged steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.limits import MAX_POSITION
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.read.catalog import StoredSeries, stored_series
from metrana.read.scope import Scope
from metrana.read.sql import pieces
from metrana.read.sql.windows import EACH, RL_STEP, Window
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, real, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order


class Positions(NamedTuple):
    rows: sa.Select[Any]  # of (run_id, rl_step, x)
    run_ids: set[int]  # the runs that have any


def total_steps(scope: Scope, run_ids: Sequence[int]) -> Positions:
    counters = _counters(scope, run_ids)
    reported = Positions(_reported_totals(scope, counters), set(counters.values()))
    if not (stepped := _every_step_logged(scope, [one for one in run_ids if one not in reported.run_ids])):
        return reported
    both = sa.union_all(reported.rows, _logged_totals(scope, stepped)).subquery()
    return Positions(sa.select(both), reported.run_ids | {one.run_id for one in stepped})


def elapsed_seconds(scope: Scope, run_ids: Sequence[int]) -> Positions:
    """From each run's start to its points of `total_env_steps`."""
    counters = _counters(scope, run_ids)
    steps, owner, point = _counter_points(counters)
    run = alias_of(tables.runs)
    started = sa.select(run.c.created_at).where(run.c.id == owner.c.run_id).correlate_except(run).scalar_subquery()
    elapsed = sa.func.max(point.c.timestamp, type_=sa.BigInteger) - started
    rows = steps.add_columns((elapsed // whole(1000)).label("x")).having(elapsed >= whole(0))
    return Positions(rows, set(counters.values()))


def highest(scope: Scope, positions: sa.Select[Any]) -> dict[int, int]:
    """Each run's last position, by its id."""
    c = positions.subquery().c
    return dict(scope.rows(sa.select(c.run_id, sa.func.max(c.x)).group_by(c.run_id)))


def _counters(scope: Scope, run_ids: Sequence[int]) -> dict[int, int]:
    """The run of each series that counts training steps."""
    c = tables.series.c
    named = among_ids(c.run_id, run_ids), c.metric == TOTAL_ENV_STEPS, c.scale == Scale.ML_STEP.value
    return {one.id: one.run_id for one in stored_series(scope, *named) if not one.is_evaluation}


def _counter_points(counters: dict[int, int]) -> tuple[sa.Select[Any], sa.FromClause, sa.FromClause]:
    """A row for each run and RL step, and the aliases of the series and its points."""
    owner, point = alias_of(tables.series), alias_of(tables.run_points)
    joined = join_in_order(owner, point, point.c.series_id == owner.c.id)
    steps = sa.select(owner.c.run_id, point.c.step.label("rl_step")).select_from(joined)
    return steps.where(among_ids(owner.c.id, counters)).group_by(owner.c.run_id, point.c.step), owner, point


def _reported_totals(scope: Scope, counters: dict[int, int]) -> sa.Select[Any]:
    def is_count(row: sa.FromClause) -> Expression:
        return row.c.value.between(real(0), real(MAX_POSITION))

    steps, owner, point = _counter_points(counters)
    total: Expression = sa.func.max(point.c.value)
    if len(counters) > len(set(counters.values())):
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


def _every_step_logged(scope: Scope, run_ids: Sequence[int]) -> list[StoredSeries]:
    """The series to count: `reward`, or else all. A run whose episodes show that it left steps out has none."""
    c = tables.series.c
    per_step = stored_series(scope, among_ids(c.run_id, run_ids), c.scale == Scale.ENVIRONMENT_STEP.value)
    training = [one for one in per_step if not one.is_evaluation]
    rewarded = {one.run_id for one in training if one.identity.metric == "reward"}
    if not (series := [one for one in training if one.identity.metric == "reward" or one.run_id not in rewarded]):
        return []
    environment, row = alias_of(tables.environments), alias_of(tables.episodes)
    joined = join_in_order(environment, row, row.c.environment_id == environment.c.id, row.c.evaluation == whole(0))
    spanned = sa.func.sum((row.c.last_env_step - row.c.first_env_step + whole(1)) * row.c["count"])
    spans = sa.select(environment.c.run_id, spanned, sa.func.min(row.c.first_step_at)).select_from(joined)
    spans = spans.where(among_ids(environment.c.run_id, {one.run_id for one in series})).group_by(environment.c.run_id)
    logged = highest(scope, _logged_totals(scope, series))
    sampled = {run for run, steps, first in scope.rows(spans) if first == tables.NONE or steps > logged.get(run, 0)}
    return [one for one in series if one.run_id not in sampled]


def _logged_totals(scope: Scope, series: Sequence[StoredSeries]) -> sa.Select[Any]:
    """In each environment and RL step the series with the most points counts: agents that act together count once."""
    names = ["series_id", "environment_id", RL_STEP, "points", "skipped"]
    c = pieces.pieces(scope.dialect, series, Window({RL_STEP: EACH}), names).c
    keys = c.environment_id, c.rl_step
    c = sa.select(*keys, sa.func.sum(c.points + c.skipped).label("steps")).group_by(*keys, c.series_id).subquery().c
    keys = c.environment_id, c.rl_step
    taken = sa.select(*keys, sa.func.max(c.steps).label("steps")).group_by(*keys).subquery()
    owner = alias_of(tables.environments)
    so_far = sa.func.sum(sa.func.sum(taken.c.steps)).over(partition_by=owner.c.run_id, order_by=taken.c.rl_step)
    columns: list[Expression] = [owner.c.run_id, taken.c.rl_step, sa.cast(so_far, sa.BigInteger).label("x")]
    return (
        sa.select(*columns)
        .select_from(join_in_order(taken, owner, owner.c.id == taken.c.environment_id))
        .group_by(owner.c.run_id, taken.c.rl_step)
    )
