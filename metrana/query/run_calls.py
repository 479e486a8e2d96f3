"""The client's calls on whole runs: their table, and their run-level series."""

from collections.abc import Iterable

import pandas as pd

from metrana.read import cautions, run_groups
from metrana.read.arguments import Aggregations, Series
from metrana.read.frames import bucket_frames, run_series_frames, table_frames
from metrana.read.grid import Grid, checked_chart_buckets
from metrana.read.scope import Scope
from metrana.read.selections import Runs
from metrana.read.selectors import SeriesQuery, SeriesSummary, SummaryFunction
from metrana.read.sql import runs as run_sql
from metrana.read.sql import table
from metrana.read.sql.run_series import checked_ends, extent
from metrana.read.timeline import StepRange


def run_table(scope: Scope, request: table.Request, experiment: str | None, include_siblings: bool) -> pd.DataFrame:
    built = run_sql.build(scope, request, experiment, siblings=include_siblings)
    frame = table_frames.read(scope, built)
    cautions.of_runs(scope, built, request, experiment, frame)
    return frame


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
