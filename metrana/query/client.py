"""The client, with its calls that read a run's environments."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from metrana.query import checks
from metrana.query.arguments import Aggregations, AttributeColumns, GroupBy, Series, SummaryColumns
from metrana.query.connection import emit_warnings
from metrana.query.discovery import Discovery
from metrana.query.frames import buckets as bucket_frames
from metrana.query.frames import lines, points, tables
from metrana.query.run_reads import RunReads
from metrana.query.scope import Scope
from metrana.query.selections import Environments, Filter, OrderBy
from metrana.query.selectors import SeriesSummary
from metrana.query.sql import aggregate, buckets, envs, episodes, info, table
from metrana.query.sql.info import RLInfo
from metrana.query.statements import Statements
from metrana.query.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange, XRange


class QueryClient(Discovery, RunReads):
    """Reads a store, during training or after. Each call sees one snapshot, and threads may share a client.

    `store` is a SQLite path or a database URL; the default is `$METRANA_URL`, else `./metrana.db`. An aggregate with
    more lines than `max_series` or rows than `max_points` is refused, and a call is abandoned after `timeout_secs`.
    """

    @property
    def sql(self) -> Statements:
        """The SQLAlchemy statements behind the calls."""
        return Statements(self)

    def get_rl_info(self, run: str, *, project_name: str | None = None) -> RLInfo:
        """The run's number of environments, and its latest episode and RL step."""
        return self._answer(project_name, lambda scope: info.read(scope, scope.run(run)))

    def fetch_rl_envs(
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
    ) -> pd.DataFrame:
        """One row for each environment, with its attributes and summaries at `at`: by default the latest episode.

        That episode is usually still running; `completed=True` takes each environment's latest completed one.
        """
        request = table.Request(
            filter,
            order_by,
            attributes,
            series_summaries,
            checks.optional_integer(max_environments, "max_environments"),
            skip,
        )

        def read(scope: Scope) -> pd.DataFrame:
            stored = scope.run(run)
            place = info.checked_at(at) or info.latest_anchor(scope, stored)
            built = envs.build(scope, stored, place, request, completed=completed)
            frame = tables.read(scope, built)
            if not completed:
                tables.warn_of_running_episodes(scope, stored, place, built, frame)
            return frame

        return self._answer(project_name, read)

    def fetch_rl_env_float_series_buckets(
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
    ) -> pd.DataFrame:
        """The steps of one episode or one RL step, for some environments, on one grid.

        Index `(environment, env_step)` or `(environment, rollout_idx)`; columns `(series, value | min | max | count)`.
        """
        count = buckets.checked_count(buckets_count)

        def read(scope: Scope) -> pd.DataFrame:
            found = buckets.build(scope, scope.run(run), environments, series, at, max_environments)
            return bucket_frames.of_environments(scope, found, count, include_timestamps)

        return self._answer(project_name, read)

    def aggregate_rl_env_series(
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
    ) -> pd.DataFrame:
        """A series summarised in each environment at each x, then reduced across environments."""
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._answer(
            project_name, lambda scope: lines.read(scope, aggregate.across_environments(scope, scope.run(run), request))
        )

    def fetch_rl_episodes(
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
    ) -> pd.DataFrame:
        """One row for each episode of each environment, with its attributes and its summaries."""
        request = table.Request(
            filter, order_by, attributes, series_summaries, checks.optional_integer(max_episodes, "max_episodes"), skip
        )
        return self._answer(
            project_name,
            lambda scope: tables.read(
                scope, episodes.build(scope, scope.run(run), environments, x_range, request, completed=completed)
            ),
        )

    def aggregate_rl_episodes(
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
    ) -> pd.DataFrame:
        """A series summarised over each completed episode, then reduced across the episodes that ended at each x.

        Its `avg` of returns is the mean return that papers report. With no range there is one row for each group.
        """
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._answer(
            project_name, lambda scope: lines.read(scope, aggregate.across_episodes(scope, scope.run(run), request))
        )

    def fetch_rl_env_points(
        self,
        run: str,
        series: Series,
        *,
        environments: Environments = None,
        at: At | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The raw points, one a row, at exactly `at`; by default all of them."""
        return self._answer(
            project_name, lambda scope: points.PointsQuery(scope, scope.run(run), series, environments, at).frame()
        )

    def iter_rl_env_points(
        self,
        run: str,
        series: Series,
        *,
        environments: Environments = None,
        at: At | None = None,
        chunk_points: int = 1_000_000,
        project_name: str | None = None,
    ) -> Iterator[pd.DataFrame]:
        """The rows of `fetch_rl_env_points` in frames of `chunk_points`, from one snapshot, in bounded memory."""
        size = checks.integer(chunk_points, "chunk_points", 1)

        def frames() -> Iterator[Any]:
            with self._snapshot(project_name) as scope:
                query = points.PointsQuery(scope, scope.run(run), series, environments, at)
                emit_warnings(scope)
                yield None
                yield from query.frames(size)

        started = frames()
        next(started)  # so that bad arguments raise here, and not in the caller's loop
        return started

    def find_non_finite(
        self, run: str, *, series: Series | None = None, max_rows: int | None = 100, project_name: str | None = None
    ) -> pd.DataFrame:
        """The NaN and infinite points of every scale, earliest RL step first."""
        limit = checks.optional_integer(max_rows, "max_rows")
        return self._answer(project_name, lambda scope: points.non_finite(scope, scope.run(run), series, limit))
