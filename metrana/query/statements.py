"""`client.sql`: the SQLAlchemy statements behind the client's calls."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from metrana.read import checks, curves
from metrana.read.arguments import Aggregations, AttributeColumns, GroupBy, Series, Summaries, SummaryColumns
from metrana.read.grid import checked_chart_buckets
from metrana.read.reader import Reader
from metrana.read.selections import Environments, Filter, OrderBy
from metrana.read.sql import aggregate, envs, episodes, info, point_rows, table
from metrana.read.sql import runs as run_sql
from metrana.read.sql.across_episodes import across_episodes
from metrana.read.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange, XRange, as_range


class Statements:
    """Each method takes its call's arguments and returns the `Select` that does the job, to run on `client.engine`.

    Names, selections and open ends are resolved when the statement is built. `buckets` gives the stored rows that its
    call unpacks, whose columns may change.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def info(self, run: str, *, evaluation: bool | None = None, project_name: str | None = None) -> sa.Select[Any]:
        """The statement of `get_rl_info`."""
        return self._reader.statement(lambda scope: info.build(scope, scope.run(run)), project_name, evaluation)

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
        per_episode: bool = False,
        ended_in: RLStepRange | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_rl_envs`."""
        limit = checks.optional_integer(max_environments, "max_environments")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip)
        if per_episode:
            x_range = as_range(info.checked_at(at))
            return self._reader.statement(
                lambda scope: episodes.build(
                    scope, scope.run(run), None, x_range, request, completed=completed, ended_in=ended_in
                ).readable(),
                project_name,
                evaluation,
            )
        envs.refuse_ended_in(ended_in)
        return self._reader.statement(
            lambda scope: envs.build(scope, scope.run(run), at, request, completed=completed).readable(),
            project_name,
            evaluation,
        )

    def episodes(
        self,
        run: str,
        *,
        environments: Environments = None,
        x_range: EpisodeRange | RLStepRange | None = None,
        ended_in: RLStepRange | None = None,
        filter: Filter = None,
        order_by: OrderBy = None,
        attributes: AttributeColumns = None,
        series_summaries: SummaryColumns = None,
        texts: str | Iterable[str] | None = None,
        max_episodes: int | None = None,
        skip: int = 0,
        completed: bool = False,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_rl_episodes`."""
        limit = checks.optional_integer(max_episodes, "max_episodes")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip, texts)
        return self._reader.statement(
            lambda scope: episodes.build(
                scope, scope.run(run), environments, x_range, request, completed=completed, ended_in=ended_in
            ).readable(),
            project_name,
            evaluation,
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
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_rl_env_float_series_buckets`."""
        checked_chart_buckets(buckets_count)
        return self._reader.statement(
            lambda scope: (
                point_rows.episode_or_rl_step(
                    scope, scope.run(run), environments, series, at, max_environments
                ).statement
            ),
            project_name,
            evaluation,
        )

    def aggregate(
        self,
        run: str,
        series: Summaries,
        x_range: XRange,
        *,
        aggregations: Aggregations = ("avg",),
        filter: Filter = None,
        group_by: GroupBy = None,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `aggregate_rl_env_series`."""
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._reader.statement(
            lambda scope: curves.build(scope, scope.run(run), request, aggregate.across_environments).readable(),
            project_name,
            evaluation,
        )

    def aggregate_episodes(
        self,
        run: str,
        series: Summaries,
        x_range: XRange | None = None,
        *,
        aggregations: Aggregations = ("avg",),
        filter: Filter = None,
        group_by: GroupBy = None,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `aggregate_rl_episodes`."""
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._reader.statement(
            lambda scope: curves.build(scope, scope.run(run), request, across_episodes).readable(),
            project_name,
            evaluation,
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
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> sa.Select[Any]:
        """The statement of `fetch_runs`."""
        limit = checks.optional_integer(max_runs, "max_runs")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip)
        return self._reader.statement(
            lambda scope: run_sql.build(scope, request, experiment, siblings=include_siblings).readable(),
            project_name,
            evaluation,
        )
