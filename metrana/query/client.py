"""`QueryClient`. Each call checks its arguments, builds a statement with `sql/`, and shapes the rows with `frames/`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError, QueryTimeoutError, QueryValueError
from metrana.model.series import Scale
from metrana.query import checks
from metrana.query.arguments import Aggregations, AttributeColumns, GroupBy, Series, SummaryColumns
from metrana.query.catalog import Catalog
from metrana.query.frames import bucket_frames, comparison, line_frames, point_frames, run_series_frames, table_frames
from metrana.query.grid import Grid
from metrana.query.scope import Scope
from metrana.query.selections import AttributeFilter, Environments, Filter, MetricFilter, OrderBy, Runs
from metrana.query.selectors import SeriesQuery, SeriesSummary, SummaryFunction
from metrana.query.sql import aggregate, buckets, definitions, envs, episodes, info, table
from metrana.query.sql import runs as run_sql
from metrana.query.sql.across_episodes import across_episodes
from metrana.query.sql.attributes import EnvironmentAttributes
from metrana.query.sql.definitions import AttributeDefinition, MetricDefinition, SeriesDefinition
from metrana.query.sql.info import RLInfo
from metrana.query.sql.run_series import checked_ends, extent
from metrana.query.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange, StepRange, XRange
from metrana.store.databases import dialects
from metrana.store.databases.engine import open_for_reading
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.tables import runs as runs_table

_Self = TypeVar("_Self", bound="QueryClient")
_Built = TypeVar("_Built")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


class QueryClient:
    """Reads a store, during training or after. Each call sees one snapshot, and threads may share a client.

    `store` is a SQLite path or a database URL; the default is `$METRANA_URL`, else `./metrana.db`. An aggregate with
    more lines than `max_series` or rows than `max_points` is refused, and a call is abandoned after `timeout_secs`.
    """

    _builds_only = False  # set on the copy behind `sql`

    def __init__(
        self,
        store: StoreLike = None,
        *,
        workspace_name: str = "default",
        project_name: str = "default",
        max_series: int = 256,
        max_points: int = 1_000_000,
        timeout_secs: float | None = None,
    ) -> None:
        self._configure(workspace_name, project_name, max_series, max_points)
        if timeout_secs is not None and not 0 < checks.number(timeout_secs, "timeout_secs") < 1e9:
            raise QueryValueError(f"timeout_secs must be a positive number of seconds, not {timeout_secs}")
        self._timeout_secs = timeout_secs
        self._location = StoreLocation.of(store)
        self._engine = open_for_reading(self._location)

    def _configure(self, workspace_name: object, project_name: object, max_series: object, max_points: object) -> None:
        self._workspace = checks.text(workspace_name, "workspace_name")
        self._project = checks.text(project_name, "project_name")
        self._max_series = checks.integer(max_series, "max_series", 1)
        self._max_points = checks.integer(max_points, "max_points", 1)

    @property
    def engine(self) -> sa.Engine:
        """The read-only SQLAlchemy engine, on which the statements of `sql` run."""
        return self._engine

    @property
    def sql(self) -> "Statements":
        """The SQLAlchemy statements behind the calls."""
        return Statements(self)

    def scoped(
        self: _Self,
        *,
        workspace_name: str | None = None,
        project_name: str | None = None,
        max_series: int | None = None,
        max_points: int | None = None,
    ) -> _Self:
        """A client on the same connections with other settings."""
        given = (workspace_name, project_name, max_series, max_points)
        own = (self._workspace, self._project, self._max_series, self._max_points)
        other = copy.copy(self)
        other._configure(*(old if new is None else new for new, old in zip(given, own, strict=True)))
        return other

    def close(self) -> None:
        """Close the connections."""
        self._engine.dispose()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._location)!r}, project_name={self._project!r})"

    def get_rl_info(self, run: str, *, project_name: str | None = None) -> RLInfo:
        """The run's number of environments, and its latest episode and RL step."""
        if self._builds_only:
            return self._answer(project_name, lambda scope: info.build(scope.run(run)))  # type: ignore[arg-type,return-value]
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
        return self._build_and_read(
            project_name,
            lambda scope: envs.build(scope, scope.run(run), at, request, completed=completed),
            lambda scope, built: table_frames.of_environments(scope, scope.run(run), at, built, completed=completed),
        )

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
        return self._build_and_read(
            project_name,
            lambda scope: buckets.build(scope, scope.run(run), environments, series, at, max_environments),
            lambda scope, found: bucket_frames.of_environments(scope, found, count, include_timestamps),
        )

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
        return self._build_and_read(
            project_name, lambda scope: aggregate.across_environments(scope, scope.run(run), request), line_frames.read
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
        return self._build_and_read(
            project_name,
            lambda scope: episodes.build(scope, scope.run(run), environments, x_range, request, completed=completed),
            table_frames.read,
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
        return self._build_and_read(
            project_name, lambda scope: across_episodes(scope, scope.run(run), request), line_frames.read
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
            project_name,
            lambda scope: point_frames.PointsQuery(scope, scope.run(run), series, environments, at).frame(),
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
                query = point_frames.PointsQuery(scope, scope.run(run), series, environments, at)
                scope.emit_warnings()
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
        return self._answer(project_name, lambda scope: point_frames.non_finite(scope, scope.run(run), series, limit))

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
        return self._build_and_read(
            project_name,
            lambda scope: run_sql.build(scope, request, experiment, siblings=include_siblings),
            table_frames.read,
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
            found = run_series_frames.catalog_of(scope, chosen).select(series)
            return run_series_frames.points(scope, chosen, found, steps, include_timestamps)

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
            found = run_series_frames.catalog_of(scope, chosen).select(series)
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
            return run_series_frames.summaries(
                scope, chosen, run_series_frames.catalog_of(scope, chosen).select(series), functions
            )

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
            lambda scope: run_series_frames.across_runs(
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

    def fetch_workspaces(self) -> list[str]:
        """The names of the workspaces that have a run."""
        return self._answer(None, lambda scope: definitions.distinct_names(scope, runs_table.c.workspace))

    def fetch_projects(self, *, project_name: str | None = None) -> list[str]:
        """The names of the workspace's projects that have a run."""
        c = runs_table.c
        return self._answer(
            project_name, lambda scope: definitions.distinct_names(scope, c.project, c.workspace == scope.workspace)
        )

    def list_experiments(self, *, project_name: str | None = None) -> list[str]:
        """The names of the project's experiments."""
        return self._answer(
            project_name, lambda scope: definitions.distinct_names(scope, runs_table.c.experiment, scope.in_project)
        )

    def list_run_attributes(
        self, run: str, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> dict[str, Any]:
        """A run's attributes by path: its config under `config/`, and its name, status and tags under `sys/`."""
        return self._answer(project_name, lambda scope: definitions.run_attributes(scope, scope.run(run), filter))

    def list_metric_definitions(
        self,
        runs: Runs = None,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The run-level metrics of some runs, or of the whole project. `scales` asks for others."""
        wanted = MetricFilter(prefixes, regex, scales or Scale.ML_STEP)
        return self._answer(
            project_name,
            lambda scope: definitions.of_metrics(Catalog(scope, _ids(scope, runs), wanted.scales).everything(), wanted),
        )

    def list_rl_env_attributes(
        self,
        run: str,
        environment: str,
        *,
        episode: int | None = None,
        filter: AttributeFilter | None = None,
        project_name: str | None = None,
    ) -> dict[str, Any]:
        """An environment's attributes by path, as of an episode; by default the latest ones."""
        return self._answer(
            project_name,
            lambda scope: definitions.environment_attributes(
                scope, _environment_id(scope, run, environment), episode, filter
            ),
        )

    def list_rl_env_attribute_definitions(
        self,
        run: str,
        *,
        environment: str | None = None,
        filter: AttributeFilter | None = None,
        project_name: str | None = None,
    ) -> list[AttributeDefinition]:
        """The paths and kinds of attributes in a run's environments, or in one of them."""

        def read(scope: Scope) -> list[AttributeDefinition]:
            only = None if environment is None else _environment_id(scope, run, environment)
            return definitions.of_attributes(EnvironmentAttributes(scope, [scope.run(run).id], only), filter)

        return self._answer(project_name, read)

    def list_rl_env_attribute_definitions_across_runs(
        self, runs: Runs, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> list[AttributeDefinition]:
        """The paths and kinds of attributes in any environment of these runs."""
        return self._answer(
            project_name,
            lambda scope: definitions.of_attributes(EnvironmentAttributes(scope, _ids(scope, runs)), filter),
        )

    def list_rl_env_metric_definitions(
        self,
        run: str,
        *,
        environments: Environments = None,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of a run's environments, or of some of them."""
        wanted = MetricFilter(prefixes, regex, scales)

        def read(scope: Scope) -> list[MetricDefinition]:
            stored = scope.run(run)
            series = Catalog(scope, [stored.id]).everything()
            if environments is not None:
                series = definitions.logged_in(scope, series, list(envs.select(scope, stored, environments, None)))
            return definitions.of_metrics(series, wanted)

        return self._answer(project_name, read)

    def list_rl_env_metric_definitions_across_runs(
        self,
        runs: Runs,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of any environment of these runs."""
        wanted = MetricFilter(prefixes, regex, scales)
        return self._answer(
            project_name, lambda scope: definitions.of_metrics(Catalog(scope, _ids(scope, runs)).everything(), wanted)
        )

    def list_rl_env_series(self, run: str, *, project_name: str | None = None) -> list[SeriesDefinition]:
        """Each series of a run's environments, with its labels."""
        return self._answer(
            project_name,
            lambda scope: [
                SeriesDefinition(one.identity.metric, one.identity.scale, one.labels, one.episodic)
                for one in Catalog(scope, [scope.run(run).id]).everything()
            ],
        )

    @contextmanager
    def _snapshot(self, project_name: str | None) -> Iterator[Scope]:
        project = self._project if project_name is None else checks.text(project_name, "project_name")
        try:
            with self._engine.connect() as connection, dialects.time_limit(connection, self._timeout_secs):
                yield Scope(connection, self._workspace, project, self._max_series, self._max_points)
        except RecursionError:
            raise QueryValueError("the query is nested too deeply") from None
        except sa.exc.DBAPIError as error:
            if dialects.is_timeout(error) and self._timeout_secs is not None:
                message = f"the query took more than {self._timeout_secs:g} seconds: narrow the range or the selection"
                raise QueryTimeoutError(message) from None
            if dialects.is_too_complex(error):
                raise QueryValueError(f"the query is too complex for the database: {error.orig}") from None
            raise MetranaStoreError(f"cannot read the store {self._location}: {error.orig}") from error

    def _answer(self, project_name: str | None, question: Callable[[Scope], _Result]) -> _Result:
        with self._snapshot(project_name) as scope:
            result = question(scope)
        if isinstance(result, pd.DataFrame):
            result.attrs["warnings"] = list(scope.warnings)
        scope.emit_warnings()
        return result

    def _build_and_read(
        self, project_name: str | None, build: Callable[[Scope], _Built], read: Callable[[Scope, _Built], pd.DataFrame]
    ) -> pd.DataFrame:
        """For the calls whose statement `sql` hands out."""

        def question(scope: Scope) -> Any:
            built: Any = build(scope)
            return built.readable() if self._builds_only else read(scope, built)

        return self._answer(project_name, question)


def _statement_of(
    call: Callable[Concatenate[QueryClient, _Arguments], Any],
) -> Callable[Concatenate["Statements", _Arguments], sa.Select[Any]]:
    @wraps(call)
    def statement(self: "Statements", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> sa.Select[Any]:
        return call(self._client, *args, **kwargs)

    statement.__doc__ = f"The statement of `{call.__name__}`."
    return statement


class Statements:
    """Each method takes its call's arguments and returns the `Select` that does the job, to run on `client.engine`.

    Names, selections and open ends are resolved when the statement is built. `buckets` gives the stored rows that its
    call unpacks, whose columns may change.
    """

    def __init__(self, client: QueryClient) -> None:
        self._client = copy.copy(client)
        self._client._builds_only = True

    info = _statement_of(QueryClient.get_rl_info)
    envs = _statement_of(QueryClient.fetch_rl_envs)
    buckets = _statement_of(QueryClient.fetch_rl_env_float_series_buckets)
    aggregate = _statement_of(QueryClient.aggregate_rl_env_series)
    episodes = _statement_of(QueryClient.fetch_rl_episodes)
    aggregate_episodes = _statement_of(QueryClient.aggregate_rl_episodes)
    runs = _statement_of(QueryClient.fetch_runs)


def _ids(scope: Scope, runs: Runs) -> list[int]:
    return [run.id for run in run_sql.select(scope, runs)]


def _environment_id(scope: Scope, run: str, environment: str) -> int:
    (id_,) = envs.select(scope, scope.run(run), checks.text(environment, "environment"), None)
    return id_
