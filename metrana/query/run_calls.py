"""The client's calls on whole runs: their table, and their run-level series."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd
import sqlalchemy as sa

from metrana.diagnose import calls as diagnose_calls
from metrana.read import cautions, run_groups
from metrana.read.arguments import Aggregations, Series
from metrana.read.frames import bucket_frames, comparison, run_series_frames, table_frames
from metrana.read.grid import Grid, checked_chart_buckets
from metrana.read.reader import Reader
from metrana.read.remote import runs_beside_the_store
from metrana.read.scope import Scope
from metrana.read.selections import Runs
from metrana.read.selectors import SeriesQuery, SeriesSummary, SummaryFunction
from metrana.read.sql import aggregate, table
from metrana.read.sql import runs as run_sql
from metrana.read.sql.run_series import checked_ends, extent
from metrana.read.timeline import StepRange
from metrana.store import public_tables as tables

_VERDICT = {"faults": "string", "notices": "string", "unchecked": "string", "is_behind_peers": "boolean"}


def run_table(scope: Scope, request: table.Request, experiment: str | None, include_siblings: bool) -> pd.DataFrame:
    built = run_sql.build(scope, request, experiment, siblings=include_siblings)
    frame = table_frames.read(scope, built)
    cautions.of_runs(scope, built, request, experiment, frame)
    return frame


def with_faults(reader: Reader, runs: pd.DataFrame, project_name: str | None) -> pd.DataFrame:
    """A table of runs, with the gist of each one's diagnosis. Each has a snapshot, and so a time limit, of its own."""
    rows = [reader.answer(partial(_verdict, name=name), project_name) for name in runs["name"]]
    verdicts = pd.DataFrame(rows, index=runs.index, columns=list(_VERDICT), dtype=object).astype(_VERDICT)
    return runs.rename(columns={name: f"attr({name})" for name in _VERDICT}).assign(**verdicts)


def _verdict(scope: Scope, name: str) -> list[str | bool | None]:
    """Nothing is said of a run that has gone since it was listed, or that holds only a part of another."""
    c = tables.runs.c
    if not scope.rows(sa.select(c.id).where(scope.in_project, c.name == name, ~run_sql.IS_SET_ASIDE)):
        return [None] * len(_VERDICT)
    diagnosis = diagnose_calls.diagnose(scope, name, None, None, None, diagnose_calls.MAX_EPISODES, False)
    checks, is_fault = diagnosis.findings["check"], diagnosis.findings["severity"] == "fault"
    unchecked = diagnosis.unchecked["check"]
    named = checks[is_fault], checks[~is_fault], unchecked[~unchecked.isin(checks)]
    return [*map(", ".join, named), diagnosis.is_behind_peers]


@runs_beside_the_store
def signs_of_life(reader: Reader) -> list[dict[str, Any]]:
    """For alerts: how each run of the project is doing. Siblings that only hold data set aside are left out."""

    def read(scope: Scope) -> list[dict[str, Any]]:
        runs, writers, environments, rewinds = (
            one.c for one in (tables.runs, tables.writers, tables.environments, tables.rewinds)
        )
        batches = sa.select(sa.cast(sa.func.sum(writers.sequence), sa.BigInteger)).where(writers.run_id == runs.id)
        idle = sa.select(tables.idle_batches.c.batches).where(tables.idle_batches.c.run_id == runs.id)
        status = run_sql.fields(scope.dialect)["sys/status"][1]
        reached = sa.select(sa.func.max(environments.latest_rl_step)).where(environments.run_id == runs.id)
        columns = {
            **{name: runs[name] for name in ("uid", "name", "status_at")},
            "status": status,
            "batches": batches.scalar_subquery() - sa.func.coalesce(idle.scalar_subquery(), 0),
            "rl_step": sa.case((status.in_(["failed", "crashed"]), reached.scalar_subquery())),  # where it died
            "silent_secs": sa.cast(scope.dialect.now_micros() - runs.heartbeat_at * 1000, sa.Float) / 1e6,
        }
        steps: dict[str, list[int]] = {}
        rewound = sa.select(runs.uid, rewinds.rl_step).where(rewinds.run_id == runs.id, scope.in_project)
        for uid, rl_step in scope.rows(rewound.order_by(rewinds.number)):
            steps.setdefault(uid, []).append(rl_step)
        statement = sa.select(*(column.label(name) for name, column in columns.items())).where(scope.in_project)
        rows = scope.rows(
            statement.where(sa.or_(runs.sibling_of.is_(None), batches.scalar_subquery() >= 0)).order_by(runs.id)
        )
        return [{**row._asdict(), "batches": row.batches or 0, "rewinds": steps.get(row.uid, [])} for row in rows]

    return reader.answer(read)


def curves(scope: Scope, runs: Runs, request: aggregate.Request, across: str) -> pd.DataFrame:
    return comparison.of_each_run(scope, run_sql.select(scope, runs), request, across)


def series_points(
    scope: Scope,
    runs: Runs,
    series: Series,
    steps: StepRange | Iterable[int] | None,
    include_timestamps: bool,
    max_runs: int | None,
) -> pd.DataFrame:
    chosen = run_sql.select(scope, runs, max_runs)
    matched = run_series_frames.catalog_of(scope, chosen).select(series)
    frame = run_series_frames.points(scope, chosen, matched, steps, include_timestamps)
    return cautions.of_run_series(scope, frame, chosen, steps)


def series_buckets(
    scope: Scope,
    runs: Runs,
    series: Series,
    x_range: StepRange | None,
    buckets_count: int,
    include_timestamps: bool,
    max_runs: int | None,
) -> pd.DataFrame:
    count, ends = checked_chart_buckets(buckets_count), checked_ends(x_range)
    chosen = run_sql.select(scope, runs, max_runs)
    matched = run_series_frames.catalog_of(scope, chosen).select(series)
    grid = Grid.over(*extent(scope, matched, *ends), count)
    frame = bucket_frames.of_runs(scope, chosen, matched, grid, include_timestamps)
    return cautions.of_run_series(scope, frame, chosen, x_range)


def series_summaries(
    scope: Scope, runs: Runs, series: Series, functions: SummaryFunction | str | Iterable[SummaryFunction | str]
) -> pd.DataFrame:
    chosen = run_sql.select(scope, runs)
    matched = run_series_frames.catalog_of(scope, chosen).select(series)
    return run_series_frames.summaries(scope, chosen, matched, functions)


def series_across_runs(
    scope: Scope,
    groups: run_groups.RunGroups,
    series: SeriesQuery | SeriesSummary | str,
    aggregations: Aggregations,
    x_range: StepRange | None,
    buckets_count: int | None,
) -> pd.DataFrame:
    frame = run_series_frames.across_runs(scope, groups, series, aggregations, x_range, buckets_count)
    return cautions.of_run_series(scope, frame, groups.everyone, x_range)
