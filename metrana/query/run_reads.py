"""The client's calls that read runs and their run-level series, or compare runs."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from metrana.query import checks
from metrana.query.arguments import Aggregations, AttributeColumns, Series, SummaryColumns
from metrana.query.connection import Connected
from metrana.query.frames import buckets as bucket_frames
from metrana.query.frames import comparison, run_series, tables
from metrana.query.grid import Grid
from metrana.query.scope import Scope
from metrana.query.selections import Filter, OrderBy, Runs
from metrana.query.selectors import SeriesQuery, SeriesSummary, SummaryFunction
from metrana.query.sql import aggregate, buckets, table
from metrana.query.sql import runs as run_sql
from metrana.query.sql.run_series import checked_ends, extent
from metrana.query.timeline import StepRange, XRange


class RunReads(Connected):
    def fetch_runs(
        self,
        *,
        experiment: str | None = None,
        filter: Filter = None,
        order_by: OrderBy = None,
        attributes: AttributeColumns = None,
        series_summaries: SummaryColumns = None,
        max_runs: int | None = None,
        skip: int = 0,
        include_siblings: bool = False,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """One row for each run, newest first.

        Runs that hold rewound or displaced data are left out, unless the filter names them or `include_siblings`.
        """
        request = table.Request(
            filter, order_by, attributes, series_summaries, checks.optional_integer(max_runs, "max_runs"), skip
        )
        return self._answer(
            project_name,
            lambda scope: tables.read(scope, run_sql.build(scope, request, experiment, siblings=include_siblings)),
        )

    def fetch_float_series(
        self,
        runs: Runs,
        series: Series,
        *,
        include_timestamps: bool = False,
        steps: StepRange | Iterable[int] | None = None,
        max_runs: int | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Run-level points: index `(run, step)`, a column for each series."""

        def read(scope: Scope) -> pd.DataFrame:
            chosen = run_sql.select(scope, runs, max_runs)
            found = run_series.catalog_of(scope, chosen).select(series)
            return run_series.points(scope, chosen, found, steps, include_timestamps)

        return self._answer(project_name, read)

    def fetch_float_series_buckets(
        self,
        runs: Runs,
        series: Series,
        *,
        x_range: StepRange | None = None,
        buckets_count: int = 1000,
        include_timestamps: bool = False,
        max_runs: int | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Run-level series on one grid: index `(run, step)`, columns `(series, value | min | max | count)`."""
        count, ends = buckets.checked_count(buckets_count), checked_ends(x_range)

        def read(scope: Scope) -> pd.DataFrame:
            chosen = run_sql.select(scope, runs, max_runs)
            found = run_series.catalog_of(scope, chosen).select(series)
            grid = Grid.over(*extent(scope, found, *ends), count)
            return bucket_frames.of_runs(scope, chosen, found, grid, include_timestamps)

        return self._answer(project_name, read)

    def fetch_series_summaries(
        self,
        runs: Runs,
        series: Series,
        *,
        functions: SummaryFunction | str | Iterable[SummaryFunction | str],
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Summaries of whole run-level series: index `(run, series)`, a column for each function."""

        def read(scope: Scope) -> pd.DataFrame:
            chosen = run_sql.select(scope, runs)
            return run_series.summaries(scope, chosen, run_series.catalog_of(scope, chosen).select(series), functions)

        return self._answer(project_name, read)

    def aggregate_run_series(
        self,
        groups: Mapping[Any, Runs],
        series: SeriesQuery | SeriesSummary | str,
        *,
        aggregations: Aggregations = ("avg",),
        x_range: StepRange | None = None,
        buckets_count: int | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A run-level series reduced across each group's runs: index `(group, step)`.

        Within a bucket each run counts with its mean, or with the function of a `SeriesSummary`.
        """
        return self._answer(
            project_name,
            lambda scope: run_series.across_runs(
                scope, run_sql.select_groups(scope, groups), series, aggregations, x_range, buckets_count
            ),
        )

    def compare_runs(
        self,
        groups: Mapping[Any, Runs],
        series: SeriesSummary | str,
        x_range: XRange,
        *,
        statistic: str = "iqm",
        confidence: float = 0.95,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        min_runs: int | None = None,
        seed: int = 0,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Each group's `iqm`, `mean` or `median` across its runs' curves, with a percentile bootstrap interval.

        Index `(group, x)`, columns `value, low, high, runs`. Positions with fewer than `min_runs` runs, by default
        all of the group, are left out.
        """
        estimate = comparison.Estimate(statistic, confidence, min_runs, seed)
        request = aggregate.Request(series, x_range, buckets_count=buckets_count, bucket_width=bucket_width)
        return self._answer(
            project_name,
            lambda scope: comparison.compare(scope, run_sql.select_groups(scope, groups), request, estimate),
        )
