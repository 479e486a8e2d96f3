"""`client.sql`: the statement behind each call."""

from typing import Any

import sqlalchemy as sa

from metrana.query import checks
from metrana.query.arguments import Aggregations, AttributeColumns, GroupBy, Series, SummaryColumns
from metrana.query.connection import Connected
from metrana.query.selections import Environments, Filter, OrderBy
from metrana.query.selectors import SeriesSummary
from metrana.query.sql import aggregate, buckets, envs, episodes, info, table
from metrana.query.sql import runs as run_sql
from metrana.query.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange, XRange


class Statements:
    """Each method takes its call's arguments and returns the `Select` that does the job, to run on `client.engine`.

    Names, selections and open ends are resolved when the statement is built.
    """

    def __init__(self, client: Connected) -> None:
        self._client = client

    def info(self, run: str, *, project_name: str | None = None) -> sa.Select[Any]:
        """The statement of `get_rl_info`."""
        return self._client._answer(project_name, lambda scope: info.build(scope.run(run)))

    def envs(
        self,
        run: str,
        *,
        at: At | None = None,
        filter: Filter = None,
        order_by: OrderBy = None,
        attributes: AttributeColumns = None,
        series_summaries: SummaryColumns = None,
        max_environments: int | None = None,
        skip: int = 0,
        completed: bool = False,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_rl_envs`."""
        request = table.Request(
            filter,
            order_by,
            attributes,
            series_summaries,
            checks.optional_integer(max_environments, "max_environments"),
            skip,
        )
        return self._client._answer(
            project_name, lambda scope: envs.build(scope, scope.run(run), at, request, completed=completed).readable()
        )

    def buckets(
        self,
        run: str,
        environments: Environments,
        series: Series,
        *,
        at: Episode | RLStep | None = None,
        buckets_count: int = 1000,
        include_timestamps: bool = False,
        max_environments: int | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The stored rows that `fetch_rl_env_float_series_buckets` unpacks. Their columns may change."""
        buckets.checked_count(buckets_count)
        return self._client._answer(
            project_name,
            lambda scope: buckets.build(scope, scope.run(run), environments, series, at, max_environments).statement,
        )

    def aggregate(
        self,
        run: str,
        series: SeriesSummary | str,
        x_range: XRange,
        *,
        aggregations: Aggregations = ("avg",),
        filter: Filter = None,
        group_by: GroupBy = None,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `aggregate_rl_env_series`."""
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._client._answer(
            project_name, lambda scope: aggregate.across_environments(scope, scope.run(run), request).readable()
        )

    def episodes(
        self,
        run: str,
        *,
        environments: Environments = None,
        x_range: EpisodeRange | RLStepRange | None = None,
        filter: Filter = None,
        order_by: OrderBy = None,
        attributes: AttributeColumns = None,
        series_summaries: SummaryColumns = None,
        max_episodes: int | None = None,
        skip: int = 0,
        completed: bool = False,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_rl_episodes`."""
        request = table.Request(
            filter, order_by, attributes, series_summaries, checks.optional_integer(max_episodes, "max_episodes"), skip
        )
        return self._client._answer(
            project_name,
            lambda scope: episodes.build(
                scope, scope.run(run), environments, x_range, request, completed=completed
            ).readable(),
        )

    def aggregate_episodes(
        self,
        run: str,
        series: SeriesSummary | str,
        x_range: XRange | None = None,
        *,
        aggregations: Aggregations = ("avg",),
        filter: Filter = None,
        group_by: GroupBy = None,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `aggregate_rl_episodes`."""
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._client._answer(
            project_name, lambda scope: aggregate.across_episodes(scope, scope.run(run), request).readable()
        )

    def runs(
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
    ) -> sa.Select[Any]:
        """The statement of `fetch_runs`."""
        request = table.Request(
            filter, order_by, attributes, series_summaries, checks.optional_integer(max_runs, "max_runs"), skip
        )
        return self._client._answer(
            project_name, lambda scope: run_sql.build(scope, request, experiment, siblings=include_siblings).readable()
        )
