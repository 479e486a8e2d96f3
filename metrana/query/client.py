"""`QueryClient`: the signature and the reference text of each call. The work is done in the modules that it calls."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pandas as pd
import sqlalchemy as sa

from metrana.diagnose import Check, Diagnosis
from metrana.diagnose import calls as diagnose_calls
from metrana.explain import Explanation
from metrana.explain import calls as explain_calls
from metrana.model.errors import QueryValueError
from metrana.model.series import Scale
from metrana.query import environment_calls, run_calls
from metrana.query.forwarding import forwarding_to_a_server
from metrana.query.statements import Statements
from metrana.read import checks, histograms, listings, provenance, run_groups
from metrana.read.arguments import Aggregations, AttributeColumns, GroupBy, Series, Summaries, SummaryColumns
from metrana.read.frames import comparison, episode_steps, score_frames
from metrana.read.frames.bootstrap import Estimate
from metrana.read.listings import AttributeDefinition, MetricDefinition, SeriesDefinition, events_frame, summaries_frame
from metrana.read.reader import Reader
from metrana.read.selections import AttributeFilter, Environments, Filter, MetricFilter, OrderBy, Runs
from metrana.read.selectors import SeriesQuery, SeriesSummary, SummaryFunction
from metrana.read.sql import aggregate, envs, info, table
from metrana.read.sql.across_episodes import across_episodes
from metrana.read.sql.info import RLInfo
from metrana.read.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange, StepRange, XRange, as_range
from metrana.read.within import fetching, prompts, side_by_side
from metrana.read.within.fetched import FetchedEpisode
from metrana.read.within.non_finite_traces import first_non_finite, non_finite_with_traces
from metrana.store.access import open_for_reading
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.server_connection import ServerConnection

_Self = TypeVar("_Self", bound="QueryClient")


@forwarding_to_a_server
class QueryClient:
    """Reads a store, during training or after. Each call sees one snapshot, and threads may share a client.

    A frame keeps the warnings that its call gave in `attrs["warnings"]`.

    Args:
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        workspace_name: The workspace whose runs are read.
        project_name: The project whose runs are read.
        max_series: An aggregate with more lines than this is refused.
        max_points: An aggregate with more rows than this is refused.
        timeout_secs: A call is abandoned after this long.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
        >>> with QueryClient() as client:
        ...     client.aggregate_rl_episodes("ppo", "episode_reward:avg")["avg"].tolist()
        [3.0]
    """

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
        if timeout_secs is not None and not 0 < checks.number(timeout_secs, "timeout_secs") < 1e9:
            raise QueryValueError(f"timeout_secs must be a positive number of seconds, not {timeout_secs}")
        location = StoreLocation.of(store)
        self._reader = Reader(
            workspace=checks.text(workspace_name, "workspace_name"),
            project=checks.text(project_name, "project_name"),
            max_series=checks.integer(max_series, "max_series", 1),
            max_points=checks.integer(max_points, "max_points", 1),
            timeout_secs=timeout_secs,
            location=location,
            source=ServerConnection(location) if location.is_server else open_for_reading(location),
        )
        if self._reader.server is not None:
            self._reader.server.greet()

    @property
    def engine(self) -> sa.Engine:
        """The read-only SQLAlchemy engine, on which the statements of `sql` run."""
        return self._reader.engine

    @property
    def sql(self) -> Statements:
        """The SQLAlchemy statements behind the calls."""
        return Statements(replace(self._reader, source=self.engine))

    def scoped(
        self: _Self,
        *,
        workspace_name: str | None = None,
        project_name: str | None = None,
        max_series: int | None = None,
        max_points: int | None = None,
        evaluation: bool | None = None,
    ) -> _Self:
        """A client on the same connections with other settings. Those left out stay as they are.

        Args:
            workspace_name: Another workspace.
            project_name: Another project.
            max_series: Another limit on an aggregate's lines.
            max_points: Another limit on an aggregate's rows.
            evaluation: `True` for evaluation data only, `False` for training data only.

        Returns:
            The new client. This one is unchanged.

        Examples:
            >>> metrana.init("ppo", project_name="robots").close()
            >>> QueryClient().scoped(project_name="robots").fetch_runs()["name"].tolist()
            ['ppo']
        """
        old, other = self._reader, copy.copy(self)
        other._reader = replace(
            old,
            workspace=old.workspace if workspace_name is None else checks.text(workspace_name, "workspace_name"),
            project=old.project if project_name is None else checks.text(project_name, "project_name"),
            max_series=old.max_series if max_series is None else checks.integer(max_series, "max_series", 1),
            max_points=old.max_points if max_points is None else checks.integer(max_points, "max_points", 1),
            evaluation=old.evaluation_or_default(evaluation),
        )
        return other

    def close(self) -> None:
        """Close the connections. Leaving a `with` block does the same.

        Examples:
            >>> metrana.init("ppo").close()
            >>> client = QueryClient()
            >>> client.close()
        """
        self._reader.source.dispose()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._reader.location)!r}, project_name={self._reader.project!r})"

    # A run's environments and episodes

    def get_rl_info(self, run: str, *, evaluation: bool | None = None, project_name: str | None = None) -> RLInfo:
        """How far a run has come.

        Args:
            run: The run's name.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Its number of environments, and its latest episode and RL step.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> QueryClient().get_rl_info("ppo")
            RLInfo(environments_count=2, latest_episode=0, latest_rl_step=0)
        """
        return self._reader.answer(lambda scope: environment_calls.rl_info(scope, run), project_name, evaluation)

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
        per_episode: bool = False,
        ended_in: RLStepRange | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """One row for each environment, with its attributes and summaries.

        Attributes are read at `current_episode`. A warning says if one of them changes among the episodes that the
        summaries draw on.

        Args:
            run: The run's name.
            at: An `Episode` or an `RLStep`, or a range of either to pool. The default is the latest episode.
            filter: A condition, such as `AttrFilter("map") == "maze"` or its text.
            order_by: One ordering or a list, such as `"episode_reward:avg DESC"`.
            attributes: Paths, or an `AttributeFilter`, to show as columns.
            series_summaries: Summaries to show as columns, such as `"reward:avg"` or `"terms/*:sum"`.
            max_environments: At most this many rows.
            skip: How many rows to pass over first.
            completed: Take each environment's last completed episode. The latest is usually still running.
            per_episode: Give a row for each episode at `at` (by default, in the whole run), as `fetch_rl_episodes`
                does. Each is then judged and shown with its own attributes.
            ended_in: With `per_episode`, only the episodes that ended in these RL steps.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `latest_episode`, `latest_rl_step`, `current_episode`, the attributes and the summaries.
            `attrs["total_count"]` is the number of rows before paging.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_env_attributes("a", {"mass": 9})
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> rows = QueryClient().fetch_rl_envs("ppo", filter="attr(mass) > 5", series_summaries="episode_*:avg")
            >>> rows[["environment_id", "episode_reward:avg"]].values.tolist()
            [['a', 1.0]]
        """
        limit = checks.optional_integer(max_environments, "max_environments")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip)
        if per_episode:
            x_range = as_range(info.checked_at(at))
            return self._reader.answer(
                lambda scope: environment_calls.episode_table(scope, run, None, x_range, ended_in, request, completed),
                project_name,
                evaluation,
            )
        envs.refuse_ended_in(ended_in)
        return self._reader.answer(
            lambda scope: environment_calls.environment_table(scope, run, at, request, completed),
            project_name,
            evaluation,
        )

    def fetch_rl_episodes(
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
    ) -> pd.DataFrame:
        """One row for each episode of each environment, with its own attributes and summaries.

        Args:
            run: The run's name.
            environments: An id, a list of ids, a condition or an `EnvironmentsSelection`; `None` is all.
            x_range: Only these episodes, or those that overlap these RL steps.
            ended_in: Only the episodes that ended in these RL steps, which are the ones that `aggregate_rl_episodes`
                and `explain` count there.
            filter: A condition, such as `AttrFilter("map") == "maze"` or its text.
            order_by: One ordering or a list, such as `"episode_reward:avg DESC"`.
            attributes: Paths, or an `AttributeFilter`, to show as columns.
            series_summaries: Summaries to show as columns, such as `"reward:avg"` or `"terms/*:sum"`.
            texts: Names given to `log_text`, to show as columns. An episode with no text as a whole shows those of its
                steps, a line each.
            max_episodes: At most this many rows.
            skip: How many rows to pass over first.
            completed: Leave out the episodes that have not ended.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `episode`, `first_rl_step`, `last_rl_step`, the attributes and the summaries.
            `attrs["total_count"]` is the number of rows before paging.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> best = QueryClient().fetch_rl_episodes("ppo", order_by="episode_reward:avg DESC", max_episodes=1)
            >>> best[["environment_id", "episode"]].values.tolist()
            [['b', 0]]
        """
        limit = checks.optional_integer(max_episodes, "max_episodes")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip, texts)
        return self._reader.answer(
            lambda scope: environment_calls.episode_table(
                scope, run, environments, x_range, ended_in, request, completed
            ),
            project_name,
            evaluation,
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
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The steps of one episode or one RL step, for some environments, on one grid.

        Args:
            run: The run's name.
            environments: An id, a list of ids, a condition or an `EnvironmentsSelection`; `None` is all.
            series: One selector or a list, such as `"reward"` or `"terms/*"`, or a `MetricFilter`.
            at: An `Episode` or an `RLStep`. The default is the latest episode. An environment that has not reached the
                episode shows its own latest.
            buckets_count: At most this many buckets on the x axis.
            include_timestamps: Add when each point, or each bucket's last, was logged.
            max_environments: At most this many environments.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(environment, env_step)` or `(environment, rollout_idx)`; columns `(series, value | min | max |
            count)`. `attrs["current_episodes"]` says which episode each environment shows.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [[1, 2, 3], [5, 6, 7]], 0, episode=0, env_id=["a", "b"])
            >>> steps = QueryClient().fetch_rl_env_float_series_buckets("ppo", "a", "reward", at=Episode(0))
            >>> steps["reward", "value"].tolist()
            [1.0, 2.0, 3.0]
        """
        return self._reader.answer(
            lambda scope: environment_calls.step_buckets(
                scope, run, environments, series, at, buckets_count, include_timestamps, max_environments
            ),
            project_name,
            evaluation,
        )

    def aggregate_rl_env_series(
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
    ) -> pd.DataFrame:
        """A curve across environments: a series is summarised in each one at each x, and those values are reduced.

        Args:
            run: The run's name.
            series: A summary, such as `"reward:avg"`. A list, a pattern (`"terms/*:avg"`) or a `MetricFilter` adds a
                first index level, `series`.
            x_range: An `RLStepRange`, `EpisodeRange`, `TotalStepRange` or `WallTimeRange`, which is also the x axis.
            aggregations: Any of `avg`, `min`, `max`, `sum`, `std`, `median`, and quantiles such as `p05`.
            filter: A condition, such as `AttrFilter("map") == "maze"` or its text.
            group_by: Attributes' paths, conditions, `Bins` or `Label`s. Each adds an index level.
            buckets_count: At most this many buckets on the x axis.
            bucket_width: A width for the buckets, instead of their number.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            The groups and x as the index; a column for each aggregation, then the number of `environments`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [[1, 2, 3], [5, 6, 7]], 0, episode=0, env_id=["a", "b"])
            >>> QueryClient().aggregate_rl_env_series("ppo", "reward:avg", RLStepRange()).to_dict("list")
            {'avg': [4.0], 'environments': [2]}
        """
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._reader.answer(
            lambda scope: environment_calls.aggregate_curves(scope, run, request, aggregate.across_environments),
            project_name,
            evaluation,
        )

    def aggregate_rl_episodes(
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
    ) -> pd.DataFrame:
        """A curve across episodes: a series is summarised over each completed one, which stands where it ended.

        Its `avg` of returns is the mean return that papers report.

        Args:
            run: The run's name.
            series: A summary, such as `"reward:avg"`. A list, a pattern (`"terms/*:avg"`) or a `MetricFilter` adds a
                first index level, `series`.
            x_range: An `RLStepRange`, `EpisodeRange`, `TotalStepRange` or `WallTimeRange`, which is also the x axis.
                With none, each group has one row for the whole run.
            aggregations: Any of `avg`, `min`, `max`, `sum`, `std`, `median`, and quantiles such as `p05`.
            filter: A condition, such as `AttrFilter("map") == "maze"` or its text.
            group_by: Attributes' paths, conditions, `Bins` or `Label`s. Each adds an index level.
            buckets_count: At most this many buckets on the x axis.
            bucket_width: A width for the buckets, instead of their number.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            The groups and x as the index; a column for each aggregation, then the number of `episodes`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     for episode, mass in enumerate([1, 2, 8, 9]):
            ...         run.log_env_attributes("a", {"mass": mass}, episode=episode)
            ...         run.log_rl_episode("episode_reward", 10 - mass, rl_step=episode, episode=episode, env_id="a")
            >>> halves = QueryClient().aggregate_rl_episodes("ppo", "episode_reward:avg", group_by=Bins("mass", 2))
            >>> halves["avg"].tolist()
            [8.5, 1.5]
        """
        request = aggregate.Request(series, x_range, aggregations, filter, group_by, buckets_count, bucket_width)
        return self._reader.answer(
            lambda scope: environment_calls.aggregate_curves(scope, run, request, across_episodes),
            project_name,
            evaluation,
        )

    def aggregate_rl_episode_steps(
        self,
        run: str,
        series: Summaries,
        *,
        during: XRange | None = None,
        steps: StepRange | None = None,
        aggregations: Aggregations = ("avg",),
        filter: Filter = None,
        group_by: GroupBy = None,
        bucket_width: int = 1,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A curve against the step within the episode, across completed episodes.

        Args:
            run: The run's name.
            series: A summary of a series of steps, such as `"reward:avg"`, which pools an episode's points in a bucket.
                A list or a pattern adds a first index level, `series`.
            during: Only the episodes that ended in this range, such as `RLStepRange(400, 430)`.
            steps: Only these steps of each episode.
            aggregations: Any of `avg`, `min`, `max`, `sum`, `std`, `median`, and quantiles such as `p05`.
            filter: A condition that the episodes must pass.
            group_by: Attributes' paths, conditions, `Bins` or `Label`s. Each adds an index level.
            bucket_width: The number of steps in a bucket.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            The groups and `env_step` as the index; a column for each aggregation, then the number of `episodes`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [[1, 2, 3], [5, 6, 7]], 0, episode=0, env_id=["a", "b"])
            ...     run.log_rl_episode("episode_reward", [6, 18], rl_step=0, env_id=["a", "b"])
            >>> QueryClient().aggregate_rl_episode_steps("ppo", "reward:avg")["avg"].tolist()
            [3.0, 4.0, 5.0]
        """
        read_lines = partial(episode_steps.read, episode_steps.checked_grid(steps, bucket_width))
        request = aggregate.Request(series, during, aggregations, filter, group_by)
        return self._reader.answer(
            lambda scope: environment_calls.aggregate_curves(scope, run, request, episode_steps.build, read_lines),
            project_name,
            evaluation,
        )

    def fetch_rl_env_points(
        self,
        run: str,
        series: Series,
        *,
        environments: Environments = None,
        at: At | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The raw points, one a row, with their values bit for bit as logged.

        Args:
            run: The run's name.
            series: One selector or a list, such as `"reward"` or `"terms/*"`, or a `MetricFilter`.
            environments: An id, a list of ids, a condition or an `EnvironmentsSelection`; `None` is all.
            at: An `Episode`, an `RLStep` or a range of either, taken exactly. The default is the whole run.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `series`, `episode`, `env_step`, `rl_step`, `timestamp` and `value`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [[1, 2, 3], [5, 6, 7]], 0, episode=0, env_id=["a", "b"])
            >>> QueryClient().fetch_rl_env_points("ppo", "reward", environments="b")["value"].tolist()
            [5.0, 6.0, 7.0]
        """
        return self._reader.answer(
            lambda scope: environment_calls.points(scope, run, series, environments, at), project_name, evaluation
        )

    def iter_rl_env_points(
        self,
        run: str,
        series: Series,
        *,
        environments: Environments = None,
        at: At | None = None,
        chunk_points: int = 1_000_000,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> Iterator[pd.DataFrame]:
        """The rows of `fetch_rl_env_points` in pieces, from one snapshot, in bounded memory.

        Args:
            run: The run's name.
            series: One selector or a list, such as `"reward"` or `"terms/*"`, or a `MetricFilter`.
            environments: An id, a list of ids, a condition or an `EnvironmentsSelection`; `None` is all.
            at: An `Episode`, an `RLStep` or a range of either, taken exactly. The default is the whole run.
            chunk_points: The number of rows in each frame but the last.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            An iterator of frames.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [[1, 2, 3], [5, 6, 7]], 0, episode=0, env_id=["a", "b"])
            >>> [len(frame) for frame in QueryClient().iter_rl_env_points("ppo", "reward", chunk_points=4)]
            [4, 2]
        """
        size = checks.integer(chunk_points, "chunk_points", 1)
        reader = self.scoped(project_name=project_name, evaluation=evaluation)._reader
        return environment_calls.point_chunks(reader, run, series, environments, at, size)

    def fetch_episode(
        self,
        run: str,
        environment: str,
        episode: int,
        *,
        evaluation: bool | None = None,
        traces: bool | Iterable[str] = True,
        steps: StepRange | None = None,
        videos: bool = True,
        project_name: str | None = None,
    ) -> FetchedEpisode:
        """Everything about one episode: its steps, results, attributes, traces, text and video.

        Args:
            run: The run's name.
            environment: The environment's id.
            episode: The episode's number.
            evaluation: Which is meant, if training and evaluation both have that id and number.
            traces: The names of the traces to read, or False for none.
            steps: Only these steps of its series, traces, texts and videos.
            videos: False leaves its videos out.
            project_name: By default the client's.

        Returns:
            A `FetchedEpisode`, which a notebook shows and which can be replayed.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rollout([[1], [2]], [[0], [1]], rl_step=0, time_axis=0, traces={"action": [[7], [8]]})
            >>> episode = QueryClient().fetch_episode("ppo-1", "env-0", 0)
            >>> episode.steps["reward"].tolist(), episode.traces["action"].tolist()
            ([1.0, 2.0], [7, 8])
        """
        evaluation = self._reader.evaluation_or_default(evaluation)
        return self._reader.answer(
            lambda scope: fetching.fetch_episode(
                fetching.EpisodeReader(scope, run, environment, episode, evaluation), traces, steps, videos
            ),
            project_name,
        )

    def fetch_episode_steps(
        self,
        run: str,
        episodes: Mapping[str, int | Iterable[int]],
        series: Series | None = None,
        *,
        traces: str | Iterable[str] | None = None,
        steps: StepRange | None = None,
        buckets_count: int | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The steps of some episodes in one frame: of series, and of each component of traces.

        Args:
            run: The run's name.
            episodes: Maps each environment's id to the number of one of its episodes, or to a list of them.
            series: One selector or a list, such as `"reward"` or `"terms/*"`, or a `MetricFilter`.
            traces: The names of traces. Their components are named as in `observation[3]`.
            steps: Only these steps of each episode.
            buckets_count: At most this many buckets of steps, the same for all episodes.
            evaluation: `True` for episodes of evaluation.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `episode`, `series`, `env_step`, `rl_step` (of a series) and `value`. With buckets,
            `value`, `min`, `max` and `count` are of the finite values, and `nan`, `inf` and `neg_inf` count the rest.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rollout([[1], [2]], [[0], [1]], rl_step=0, time_axis=0, traces={"action": [[7], [8]]})
            >>> rows = QueryClient().fetch_episode_steps("ppo", {"env-0": 0}, "reward", traces="action")
            >>> rows[["series", "env_step", "value"]].values.tolist()
            [['reward', 0, 1.0], ['reward', 1, 2.0], ['action', 0, 7.0], ['action', 1, 8.0]]
        """
        return self._reader.answer(
            lambda scope: side_by_side.episode_steps(scope, run, episodes, series, traces, steps, buckets_count),
            project_name,
            evaluation,
        )

    def describe_episodes(
        self,
        run: str,
        episodes: Mapping[str, int | Iterable[int] | None],
        *,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Every result and attribute of some episodes, a row each. A NaN or an infinity is given as it was logged.

        Args:
            run: The run's name.
            episodes: Maps each environment's id to the number of one of its episodes, or to a list of them. `None`
                gives the environment's latest attributes.
            evaluation: `True` for episodes of evaluation.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `episode`, `kind` (`result` or `attribute`), `name` and `value`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_env_attributes("a", {"mass": 9})
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> QueryClient().describe_episodes("ppo", {"a": 0})[["name", "value"]].values.tolist()
            [['episode_reward', 1.0], ['mass', 9]]
        """
        return self._reader.answer(lambda scope: side_by_side.describe(scope, run, episodes), project_name, evaluation)

    def fetch_prompts(
        self,
        run: str,
        series: SeriesSummary | str = "episode_reward:avg",
        *,
        filter: Filter = None,
        order_by: str = "avg",
        descending: bool = False,
        max_environments: int | None = None,
        skip: int = 0,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """One row for each prompt of a language model. A prompt is an environment, and its completions are episodes.

        Args:
            run: The run's name.
            series: The summary of each completion that is its reward.
            filter: A condition that the completions must pass.
            order_by: `avg`, `completions` or `unscored`. A prompt with no finite reward has no `avg`, and comes last.
            descending: Put the highest first.
            max_environments: At most this many rows.
            skip: How many rows to pass over first.
            evaluation: `True` for the prompts of evaluation.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, the text of the `prompt`, the `avg` of its finite rewards, the number of its
            `completions`, and how many of them are `unscored`: with a reward that is missing, NaN or infinite.
            `attrs` has the `total_count` of rows before paging, and the number of `unscored_prompts`, with no `avg`.

        Examples:
            >>> with metrana.init("grpo") as run:
            ...     run.log_rl_episode("episode_reward", [np.nan, 0.5], rl_step=0, env_id=["a", "b"])
            ...     run.log_text("prompt", ["Why?", "2 + 2 ="], env_id=["a", "b"], episode=0)
            >>> QueryClient().fetch_prompts("grpo")[["prompt", "avg", "unscored"]].values.tolist()
            [['2 + 2 =', 0.5, 0], ['Why?', nan, 1]]
        """
        order, page = (order_by, descending), (skip, max_environments)
        return self._reader.answer(
            lambda scope: prompts.prompt_table(scope, scope.run(run), series, filter, order, page),
            project_name,
            evaluation,
        )

    def find_non_finite(
        self,
        run: str,
        *,
        series: Series | None = None,
        max_rows: int | None = 100,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The NaN and infinite points of every scale, in the order of `rl_step`.

        For a run-level series that column holds the series' own step, which may count frames.
        `find_first_non_finite` says which series failed first.

        Args:
            run: The run's name.
            series: Search only these series.
            max_rows: At most this many rows.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `environment_id`, `series`, `episode`, `env_step`, `rl_step`, `timestamp` and `value`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [1.0, np.nan], rl_step=3, episode=0, env_id="a")
            >>> QueryClient().find_non_finite("ppo")[["environment_id", "env_step", "rl_step"]].values.tolist()
            [['a', 1, 3]]
        """
        limit = checks.optional_integer(max_rows, "max_rows")
        return self._reader.answer(
            lambda scope: non_finite_with_traces(scope, scope.run(run), series, limit), project_name, evaluation
        )

    def find_first_non_finite(
        self, run: str, *, max_rows: int | None = 100, evaluation: bool | None = None, project_name: str | None = None
    ) -> pd.DataFrame:
        """The first NaN or infinity of each series and each trace, earliest RL step first. It shows how one spread.

        Args:
            run: The run's name.
            max_rows: At most this many rows. `attrs["total_count"]` is their number without that limit.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `series`, `value`, `rl_step`, `environment_id`, `episode`, `env_step`, `step` and `timestamp`. A run-level
            point has its own `step`, and as `rl_step` the one that the run had reached when it was logged.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_environment_step("reward", [np.nan, np.nan], rl_step=3, episode=0, env_id="a")
            ...     run.log("loss", np.nan, step=4096)
            >>> QueryClient().find_first_non_finite("ppo")[["series", "rl_step", "step"]].values.tolist()
            [['reward', 3, <NA>], ['loss', 3, 4096]]
        """
        limit = checks.optional_integer(max_rows, "max_rows")
        return self._reader.answer(
            lambda scope: first_non_finite(scope, scope.run(run), limit), project_name, evaluation
        )

    def list_episode_summaries(
        self, run: str, *, evaluation: bool | None = None, project_name: str | None = None
    ) -> pd.DataFrame:
        """The components of observations and actions that the run's episodes have summaries of.

        A selector names one of their values as `component/statistic`, at the scale `EPISODE`.

        Args:
            run: The run's name.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `component`, `labels`, `statistics`, an action's bounds `low` and `high`, and `sampled`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rollout([1.0], [True], rl_step=0, time_axis=None, traces={"observation": [[0.5, 2.0]]})
            >>> list(QueryClient().list_episode_summaries("ppo")["component"])
            ['observation[0]', 'observation[1]']
        """
        return self._reader.answer(lambda scope: summaries_frame(scope, scope.run(run)), project_name, evaluation)

    def fetch_events(self, run: str, *, project_name: str | None = None) -> pd.DataFrame:
        """The run's resumes, rewinds and changes of config, and what `log_event` logged, by RL step.

        Args:
            run: The run's name.
            project_name: Another project than the client's.

        Returns:
            `rl_step` (the last before the event, or -1), `kind`, `subject`, `before`, `after`, `text` and `timestamp`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_config({"lr": 0.1})
            ...     run.log_rollout([1.0], [True], rl_step=7, time_axis=None)
            ...     run.log_config({"lr": 0.5})
            >>> QueryClient().fetch_events("ppo")[["rl_step", "subject", "before", "after"]].values.tolist()
            [[7, 'config/lr', 0.1, 0.5]]
        """
        return self._reader.answer(lambda scope: events_frame(scope, scope.run(run)), project_name)

    # Changes and their causes

    def diagnose(
        self,
        run: str,
        *,
        against: Runs = None,
        signals: Mapping[str, str] | None = None,
        checks: Sequence[Check] | None = None,
        max_episodes: int = diagnose_calls.MAX_EPISODES,
        may_lag: bool = False,
        project_name: str | None = None,
    ) -> Diagnosis:
        """Name what broke a training: in the learner, the sensors, the reward, the task or a resume.

        Args:
            run: The run's name.
            against: The runs to compare with. By default those of its experiment whose config differs only in a seed.
            signals: The series that fill roles, where their names are unusual, such as `{"kl": "my/name"}`.
            checks: Checks of your own, which run beside the built-in ones.
            max_episodes: Beyond this many episodes, a sample is read.
            may_lag: For a caller that asks again and again while the run trains. It gets the last answer until the
                newest episodes show something new, the run has grown by 5%, or five minutes have passed.
            project_name: Another project than the client's.

        Returns:
            A `Diagnosis`, which prints as sentences. Its `findings` hold the same for a program.

        Examples:
            >>> ids, noise = [f"env-{slot}" for slot in range(8)], np.random.default_rng(0).normal(size=(40, 8))
            >>> with metrana.init("broken") as run:
            ...     for step, returns in enumerate(noise):
            ...         returns += 10 * min(step, 10) * (step <= 25)
            ...         run.log_rl_episode("episode_reward", returns, rl_step=step, episode=step, env_id=ids)
            ...         run.log({"approx_kl": 12.0 if step == 25 else 0.01}, step=step)
            >>> QueryClient().diagnose("broken").findings[["check", "severity", "from_rl_step"]].values.tolist()
            [['unstable_updates', 'fault', 25]]
        """
        return self._reader.answer(
            lambda scope: diagnose_calls.diagnose(scope, run, against, signals, checks, max_episodes, may_lag),
            project_name,
        )

    def explain(
        self,
        run: str,
        series: SeriesQuery | SeriesSummary | str = "episode_reward",
        *,
        at: RLStepRange | None = None,
        baseline: RLStepRange | None = None,
        filter: Filter = None,
        max_findings: int = 3,
        max_episodes: int = 200_000,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> Explanation:
        """Say why a series changed: which attributes, labels or environments account for it.

        Args:
            run: The run's name.
            series: An EPISODE series, a summary of a series of steps, or a run-level series.
            at: The RL steps to explain. By default the most marked change of `find_changes`.
            baseline: The RL steps to compare with. By default the recent past.
            filter: A condition that the episodes must pass.
            max_findings: The most slices to name.
            max_episodes: Beyond this many episodes, a sample is read.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            An `Explanation`, which prints as sentences. Its `verdict` and `findings` hold the same for a program.

        Examples:
            >>> ids, noise = [f"env-{slot}" for slot in range(16)], np.random.default_rng(0).normal(size=(30, 16))
            >>> with metrana.init("dip") as run:
            ...     for step, returns in enumerate(10 + noise):
            ...         returns[3] -= 8 * (20 <= step < 26)
            ...         run.log_rl_episode("episode_reward", returns, rl_step=step, episode=step, env_id=ids)
            >>> found = QueryClient().explain("dip")
            >>> found.verdict, found.at, found.findings["condition"][0]
            ('explained', RLStepRange(from_rl_step=20, to_rl_step=25), 'attr(environment_id) == "env-3"')
        """
        return self._reader.answer(
            lambda scope: explain_calls.explain(scope, run, series, at, baseline, filter, max_findings, max_episodes),
            project_name,
            evaluation,
        )

    def find_changes(
        self,
        run: str,
        series: SeriesQuery | SeriesSummary | str = "episode_reward",
        *,
        filter: Filter = None,
        max_episodes: int = 200_000,
        may_lag: bool = False,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Find where a series left its trend, in all episodes or in a few.

        Args:
            run: The run's name.
            series: An EPISODE series, a summary of a series of steps, or a run-level series.
            filter: A condition that the episodes must pass.
            max_episodes: Beyond this many episodes, a sample is read; `attrs["sampled"]` gives its fraction.
            may_lag: For a caller that asks again and again while the run trains. It gets the last answer until the
                newest episodes show something new, the run has grown by 5%, or five minutes have passed.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            A row for each change, in order of time. `kind` is `dip` or `spike` if it passed, and `drop` or `jump` if
            it lasts. `from_rl_step` and `to_rl_step` say when, `condition` where, and `score` how marked it is.

        Examples:
            >>> ids, noise = [f"env-{slot}" for slot in range(16)], np.random.default_rng(0).normal(size=(30, 16))
            >>> with metrana.init("drop") as run:
            ...     for step, returns in enumerate(10 + noise):
            ...         returns -= 3 * (step >= 20)
            ...         run.log_rl_episode("episode_reward", returns, rl_step=step, episode=step, env_id=ids)
            >>> QueryClient().find_changes("drop")[["kind", "from_rl_step", "verdict"]].values.tolist()
            [['drop', 20, 'everywhere']]
        """
        return self._reader.answer(
            lambda scope: explain_calls.find_changes(scope, run, series, filter, max_episodes, may_lag),
            project_name,
            evaluation,
        )

    # Whole runs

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
        include_faults: bool = False,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """One row for each run, newest first.

        Summaries are of run-level series or of episode results. `episode_reward:final` is the mean return over the last
        tenth of a run, and `episode_reward:best` the highest mean over any tenth.

        Args:
            experiment: Only this experiment's runs.
            filter: A condition, such as `AttrFilter("config/lr") < 0.01` or its text.
            order_by: One ordering or a list, such as `"episode_reward:final DESC"`.
            attributes: Paths, or an `AttributeFilter`, to show as columns.
            series_summaries: Summaries to show as columns, such as `"loss:last"` or `"episode_reward:final"`.
            max_runs: At most this many runs.
            skip: How many rows to pass over first.
            include_siblings: Also list the runs that hold rewound or displaced data. Otherwise only a filter that names
                one finds it.
            include_faults: Also `diagnose` each run, within a time limit of its own. That adds the columns `faults`,
                `notices` and `unchecked`, which name checks, and `is_behind_peers`.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `name`, `experiment`, `status`, `created_at`, `description`, the attributes and the summaries.

        Examples:
            >>> for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
            ...     with metrana.init(f"ppo-{lr}-{seed}", config={"lr": lr}) as run:
            ...         run.log_rl_episode("episode_reward", 10.0 * lr + seed, rl_step=0)
            >>> QueryClient().fetch_runs(order_by="episode_reward:final DESC", max_runs=2)["name"].tolist()
            ['ppo-2-1', 'ppo-2-0']
        """
        limit = checks.optional_integer(max_runs, "max_runs")
        request = table.Request(filter, order_by, attributes, series_summaries, limit, skip)
        include_faults = checks.flag(include_faults, "include_faults")
        frame = self._reader.answer(
            lambda scope: run_calls.run_table(scope, request, experiment, include_siblings), project_name, evaluation
        )
        return run_calls.with_faults(self._reader, frame, project_name) if include_faults else frame

    def fetch_float_series(
        self,
        runs: Runs,
        series: Series,
        *,
        include_timestamps: bool = False,
        steps: StepRange | Iterable[int] | None = None,
        max_runs: int | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """The points of run-level series, such as a loss.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            series: One run-level selector or a list, such as `"loss"` or `"train/*"`, or a `MetricFilter`.
            include_timestamps: Add when each point, or each bucket's last, was logged.
            steps: Only this range of steps, or this list of them.
            max_runs: At most this many runs.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(run, step)`, and a column for each series.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log("loss", [4.0, 2.0, 1.0, 1.0])
            >>> QueryClient().fetch_float_series("ppo", "loss", steps=StepRange(0, 1))["loss"].tolist()
            [4.0, 2.0]
        """
        return self._reader.answer(
            lambda scope: run_calls.series_points(scope, runs, series, steps, include_timestamps, max_runs),
            project_name,
            evaluation,
        )

    def fetch_float_series_buckets(
        self,
        runs: Runs,
        series: Series,
        *,
        x_range: StepRange | None = None,
        buckets_count: int = 1000,
        include_timestamps: bool = False,
        max_runs: int | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Run-level series on one grid of buckets, for a chart.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            series: One run-level selector or a list, such as `"loss"` or `"train/*"`, or a `MetricFilter`.
            x_range: Only these steps.
            buckets_count: At most this many buckets on the x axis.
            include_timestamps: Add when each point, or each bucket's last, was logged.
            max_runs: At most this many runs.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(run, step)`; columns `(series, value | min | max | count)`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log("loss", [4.0, 2.0, 1.0, 1.0])
            >>> QueryClient().fetch_float_series_buckets("ppo", "loss", buckets_count=2)["loss", "value"].tolist()
            [3.0, 1.0]
        """
        return self._reader.answer(
            lambda scope: run_calls.series_buckets(
                scope, runs, series, x_range, buckets_count, include_timestamps, max_runs
            ),
            project_name,
            evaluation,
        )

    def list_histograms(
        self, run: str, *, evaluation: bool | None = None, project_name: str | None = None
    ) -> pd.DataFrame:
        """What a run has logged with `log_histogram`: a row for each name and set of labels.

        Args:
            run: The run's name.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            `name`, `labels`, the number of `histograms`, `first_step`, `last_step`, and the `non_finite` values in all.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_histogram("advantage", [1.0, 2.0])
            >>> QueryClient().list_histograms("ppo")["name"].tolist()
            ['advantage']
        """
        return self._reader.answer(
            lambda scope: histograms.list_histograms(scope, scope.run(run)), project_name, evaluation
        )

    def fetch_histograms(
        self,
        run: str,
        name: str,
        *,
        labels: Mapping[str, str | int] | None = None,
        x_range: StepRange | None = None,
        buckets_count: int = 200,
        bins: int | Iterable[float] = 64,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """How a distribution changed: a row for each bucket of steps, whose histograms are merged.

        Args:
            run: The run's name.
            name: The name that was given to `log_histogram`.
            labels: Only the histograms with these labels. By default those of all labels are merged.
            x_range: Only these steps.
            buckets_count: At most this many rows. 1 merges the whole range.
            bins: At most this many bins of equal width over all the values, from 4 to 128; or the bins' edges.
            evaluation: `True` for evaluation data. The default is training data.
            project_name: Another project than the client's.

        Returns:
            Index `step`. The finite values' `count`, `min`, `max`, `mean`, `std`, `p05`, `p25`, `median`, `p75` and
            `p95`; the number of `histograms`, and of `nan`, `inf` and `neg_inf` values; and `counts`, a list with an
            entry for each bin. `attrs["edges"]` has the bins' edges, which all rows share.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_histogram("action", [0, 0, 1])
            ...     run.log_histogram("action", [1, 1, 1])
            >>> QueryClient().fetch_histograms("ppo", "action", bins=[0, 1, 2])["counts"].tolist()
            [[2.0, 1.0], [0.0, 3.0]]
        """
        return self._reader.answer(
            lambda scope: histograms.fetch_histograms(
                scope, scope.run(run), name, labels, x_range, buckets_count, bins
            ),
            project_name,
            evaluation,
        )

    def fetch_series_summaries(
        self,
        runs: Runs,
        series: Series,
        *,
        functions: SummaryFunction | str | Iterable[SummaryFunction | str],
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """Summaries of whole run-level series.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            series: One run-level selector or a list, such as `"loss"` or `"train/*"`, or a `MetricFilter`.
            functions: Any of `first`, `last`, `min`, `max`, `sum`, `avg`, `count` and `std`.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(run, series)`, and a column for each function.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log("loss", [4.0, 2.0, 1.0, 1.0])
            >>> QueryClient().fetch_series_summaries("ppo", "loss", functions=["avg", "last"]).values.tolist()
            [[2.0, 1.0]]
        """
        return self._reader.answer(
            lambda scope: run_calls.series_summaries(scope, runs, series, functions), project_name, evaluation
        )

    def aggregate_run_series(
        self,
        groups: Mapping[Any, Runs] | Runs,
        series: SeriesQuery | SeriesSummary | str,
        *,
        aggregations: Aggregations = ("avg",),
        x_range: StepRange | None = None,
        buckets_count: int | None = None,
        group_by: str | Iterable[str] | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A run-level series reduced across each group's runs.

        Args:
            groups: Maps each group's name to its runs. With `group_by`, it may also be just runs, or `None` for all.
            series: A run-level series. Within a bucket each run counts with its mean, or with the function given.
            aggregations: Any of `avg`, `min`, `max`, `sum`, `std`, `median`, and quantiles such as `p05`.
            x_range: Only these steps.
            buckets_count: At most this many buckets on the x axis.
            group_by: Paths of run attributes, such as `"config/lr"`. Each splits the groups, and adds an index level.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(group, step)`; a column for each aggregation, then the number of `runs`.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log("loss", [4.0, 2.0, 1.0, 1.0])
            >>> QueryClient().aggregate_run_series({"all": ["ppo"]}, "loss", buckets_count=2)["avg"].tolist()
            [3.0, 1.0]
        """
        return self._reader.answer(
            lambda scope: run_calls.series_across_runs(
                scope, run_groups.select(scope, groups, group_by), series, aggregations, x_range, buckets_count
            ),
            project_name,
            evaluation,
        )

    def fetch_run_curves(
        self,
        runs: Runs,
        series: SeriesQuery | SeriesSummary | str,
        x_range: XRange | StepRange | None = None,
        *,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        across: str = "episodes",
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A learning curve for each run, all on the same buckets. These are the curves that `compare_runs` combines.

        Args:
            runs: Names, a condition or a `RunsSelection`; `None` for all.
            series: A summary of each episode, such as `"episode_reward:avg"`, or a run-level series.
            x_range: The range, which is also the x axis. The default is all RL steps, or all steps of a run-level
                series.
            buckets_count: At most this many buckets on the x axis.
            bucket_width: A width for the buckets, instead of their number.
            across: `"episodes"` gives the mean of the episodes that ended in a bucket, as `aggregate_rl_episodes` does.
                `"environments"` goes by the points logged in it, as `aggregate_rl_env_series` does.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(run, x)`; columns `value`, and the `count` of the episodes, environments or points in it. `value` is
            NaN where none was finite. `attrs["grid"]` has the width.

        Examples:
            >>> for name, updates in [("long", 4), ("short", 2)]:
            ...     with metrana.init(name) as run:
            ...         for update in range(updates):
            ...             run.log_rl_episode("episode_reward", update, rl_step=update)
            >>> QueryClient().fetch_run_curves(["long", "short"], "episode_reward", buckets_count=2)["value"].to_dict()
            {('long', 0): 0.5, ('long', 2): 2.5, ('short', 0): 0.5}
        """
        request = aggregate.Request(series, x_range, buckets_count=buckets_count, bucket_width=bucket_width)
        return self._reader.answer(
            lambda scope: run_calls.curves(scope, runs, request, across), project_name, evaluation
        )

    def compare_runs(
        self,
        groups: Mapping[Any, Runs] | Runs,
        series: SeriesQuery | SeriesSummary | str,
        x_range: XRange | StepRange | None = None,
        *,
        statistic: str = "iqm",
        confidence: float = 0.95,
        buckets_count: int | None = None,
        bucket_width: float | None = None,
        min_runs: int | None = None,
        seed: int = 0,
        group_by: str | Iterable[str] | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A learning curve for each group of runs, with an interval across its seeds.

        Where the runs share too few positions, as seeds do on a `TotalStepRange`, and no buckets are given, it chooses
        a width of bucket that brings them together. A warning names any run that cuts its group's curve short.

        Args:
            groups: Maps each group's name to its runs. With `group_by`, it may also be just runs, or `None` for all.
            series: A summary of each episode, such as `"episode_reward:avg"`, or a run-level series.
            x_range: The range, which is also the x axis. The default is all RL steps, or all steps of a run-level
                series.
            statistic: `iqm` (the mean of the middle half of the runs), `mean` or `median`.
            confidence: The level of the interval, a percentile bootstrap across runs.
            buckets_count: At most this many buckets on the x axis.
            bucket_width: A width for the buckets, instead of their number.
            min_runs: Positions that fewer runs reach are left out. The default is all of the group.
            seed: The bootstrap's seed.
            group_by: Paths of run attributes, such as `"config/lr"`. Each splits the groups, and adds an index level.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            Index `(group, x)`; columns `value`, `low`, `high` and `runs`. `attrs["grid"]` has the width, and
            `attrs["limiting_runs"]` the runs that were warned of, by group.

        Examples:
            >>> for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
            ...     with metrana.init(f"ppo-{lr}-{seed}", config={"lr": lr}) as run:
            ...         run.log_rl_episode("episode_reward", 10.0 * lr + seed, rl_step=0)
            >>> QueryClient().compare_runs(None, "episode_reward:avg", group_by="config/lr")["value"].tolist()
            [10.5, 20.5]
        """
        estimate = Estimate(statistic, confidence, seed)
        request = aggregate.Request(series, x_range, buckets_count=buckets_count, bucket_width=bucket_width)
        return self._reader.answer(
            lambda scope: comparison.compare(
                scope, run_groups.select(scope, groups, group_by), request, estimate, min_runs
            ),
            project_name,
            evaluation,
        )

    def compare_scores(
        self,
        groups: Mapping[Any, Runs] | Runs,
        series: SeriesQuery | SeriesSummary | str = "episode_reward:final",
        *,
        group_by: str | Iterable[str] | None = None,
        statistic: str = "iqm",
        confidence: float = 0.95,
        seed: int = 0,
        order: str | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> pd.DataFrame:
        """A table of final scores: one for each group of runs, with an interval across its seeds.

        Args:
            groups: Maps each group's name to its runs. With `group_by`, it may also be just runs, or `None` for all.
            series: An episode result or a run-level series, with `:final` (the mean over each run's last tenth) or
                `:best` (the highest mean over any tenth).
            group_by: Paths of run attributes, such as `"config/lr"`. Each splits the groups, and adds an index level.
            statistic: `iqm` (the mean of the middle half of the runs), `mean` or `median`.
            confidence: The level of the interval, a percentile bootstrap across runs.
            seed: The bootstrap's seed.
            order: `"desc"` puts the highest score first, and `"asc"` the lowest. The default is the groups' order.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            One row for each group: `value`, `low`, `high`, `runs`, and the first three as rounded `text`.
            `attrs["unscored_runs"]` and `attrs["short_runs"]` have the runs that were warned of, by group.

        Examples:
            >>> for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
            ...     with metrana.init(f"ppo-{lr}-{seed}", config={"lr": lr}) as run:
            ...         run.log_rl_episode("episode_reward", 10.0 * lr + seed, rl_step=0)
            >>> QueryClient().compare_scores(None, group_by="config/lr")["text"].tolist()
            ['10.5 [10.0, 11.0]', '20.5 [20.0, 21.0]']
        """
        estimate = Estimate(statistic, confidence, seed)
        return self._reader.answer(
            lambda scope: score_frames.compare(
                scope, run_groups.select(scope, groups, group_by), series, estimate, order
            ),
            project_name,
            evaluation,
        )

    # What a store holds

    def fetch_workspaces(self) -> list[str]:
        """The workspaces that have a run.

        Returns:
            Their names, in order.

        Examples:
            >>> metrana.init("ppo", workspace_name="lab").close()
            >>> QueryClient().fetch_workspaces()
            ['lab']
        """
        return self._reader.answer(listings.workspaces)

    def fetch_projects(self, *, project_name: str | None = None) -> list[str]:
        """The workspace's projects that have a run.

        Args:
            project_name: Has no effect here.

        Returns:
            Their names, in order.

        Examples:
            >>> metrana.init("ppo", project_name="robots").close()
            >>> QueryClient().fetch_projects()
            ['robots']
        """
        return self._reader.answer(listings.projects, project_name)

    def list_experiments(self, *, project_name: str | None = None) -> list[str]:
        """The project's experiments.

        Args:
            project_name: Another project than the client's.

        Returns:
            Their names, in order.

        Examples:
            >>> metrana.init("ppo", experiment_name="baseline").close()
            >>> QueryClient().list_experiments()
            ['baseline']
        """
        return self._reader.answer(listings.experiments, project_name)

    def list_run_attributes(
        self, run: str, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> dict[str, Any]:
        """A run's attributes: its config under `config/`, and its name, status and tags under `sys/`.

        Args:
            run: The run's name.
            filter: An `AttributeFilter`, to list only some.
            project_name: Another project than the client's.

        Returns:
            The values by path.

        Examples:
            >>> metrana.init("ppo", config={"lr": 0.01}).close()
            >>> QueryClient().list_run_attributes("ppo", filter=AttributeFilter("config/"))
            {'config/lr': 0.01}
        """
        return self._reader.answer(lambda scope: listings.run_attributes(scope, run, filter), project_name)

    def diff_runs(
        self, run: str, other: str, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> pd.DataFrame:
        """What differs between two runs: first their config, then their provenance, then other attributes.

        Args:
            run, other: The runs' names.
            filter: An `AttributeFilter`, to compare only some.
            project_name: Another project than the client's.

        Returns:
            A row for each attribute that differs, and a column for each run. None stands where a run lacks it.

        Examples:
            >>> metrana.init("a", config={"lr": 0.1, "seed": 1}).close()
            >>> metrana.init("b", config={"lr": 0.2, "seed": 1}).close()
            >>> QueryClient().diff_runs("a", "b").loc["config/lr"].tolist()
            [0.1, 0.2]
        """
        return self._reader.answer(lambda scope: provenance.differences(scope, run, other, filter), project_name)

    def fetch_provenance(self, run: str, *, project_name: str | None = None) -> pd.DataFrame:
        """What each start and resume of the run recorded, in order. The run's `sys/` attributes are the latest's.

        Args:
            run: The run's name.
            project_name: Another project than the client's.

        Returns:
            `timestamp`, `rl_step` (where the run stood, or -1), `git/commit`, `git/branch`, `git/dirty`, `command`,
            `host`, `user`, `job_id`, and `versions/<library>`.

        Examples:
            >>> metrana.init("ppo").close()
            >>> metrana.init("ppo", resume_strategy="allow").close()
            >>> len(QueryClient().fetch_provenance("ppo"))
            2
        """
        return self._reader.answer(lambda scope: provenance.starts(scope, run), project_name)

    def list_metric_definitions(
        self,
        runs: Runs = None,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The run-level metrics of some runs.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            prefixes: Only metrics whose names begin with one of these.
            regex: Only metrics whose names hold a match of this RE2 pattern.
            scales: Other scales than `ML_STEP`.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            A `MetricDefinition` for each metric and scale.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log("loss", [4.0, 2.0, 1.0, 1.0])
            >>> [metric.metric_name for metric in QueryClient().list_metric_definitions()]
            ['loss']
        """
        wanted = MetricFilter(prefixes, regex, scales or Scale.ML_STEP)
        return self._reader.answer(
            lambda scope: listings.metrics_of_runs(scope, runs, wanted, wanted.scales), project_name, evaluation
        )

    def list_rl_env_attributes(
        self,
        run: str,
        environment: str,
        *,
        episode: int | None = None,
        filter: AttributeFilter | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> dict[str, Any]:
        """One environment's attributes.

        Args:
            run: The run's name.
            environment: The environment's id.
            episode: As of this episode. The default is the latest values.
            filter: An `AttributeFilter`, to list only some.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            The values by path.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_env_attributes("a", {"mass": 9})
            >>> QueryClient().list_rl_env_attributes("ppo", "a")
            {'mass': 9}
        """
        return self._reader.answer(
            lambda scope: listings.environment_attributes(scope, run, environment, episode, filter),
            project_name,
            evaluation,
        )

    def list_rl_env_attribute_definitions(
        self,
        run: str,
        *,
        environment: str | None = None,
        filter: AttributeFilter | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> list[AttributeDefinition]:
        """The attributes that a run's environments have.

        Args:
            run: The run's name.
            environment: Only this environment's.
            filter: An `AttributeFilter`, to list only some.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            An `AttributeDefinition` for each path and kind.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_env_attributes("a", {"mass": 9})
            >>> [(one.path, str(one.kind)) for one in QueryClient().list_rl_env_attribute_definitions("ppo")]
            [('mass', 'int')]
        """
        return self._reader.answer(
            lambda scope: listings.attributes_of_environments(scope, run, environment, filter), project_name, evaluation
        )

    def list_rl_env_attribute_definitions_across_runs(
        self,
        runs: Runs,
        *,
        filter: AttributeFilter | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> list[AttributeDefinition]:
        """The attributes that any environment of these runs has.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            filter: An `AttributeFilter`, to list only some.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            An `AttributeDefinition` for each path and kind.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_env_attributes("a", {"mass": 9})
            >>> [one.path for one in QueryClient().list_rl_env_attribute_definitions_across_runs(["ppo"])]
            ['mass']
        """
        return self._reader.answer(
            lambda scope: listings.attributes_across_runs(scope, runs, filter), project_name, evaluation
        )

    def list_rl_env_metric_definitions(
        self,
        run: str,
        *,
        environments: Environments = None,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of a run's environments.

        Args:
            run: The run's name.
            environments: An id, a list of ids, a condition or an `EnvironmentsSelection`; `None` is all.
            prefixes: Only metrics whose names begin with one of these.
            regex: Only metrics whose names hold a match of this RE2 pattern.
            scales: Only metrics at these scales.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            A `MetricDefinition` for each metric and scale.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> [(one.metric_name, str(one.scale)) for one in QueryClient().list_rl_env_metric_definitions("ppo")]
            [('episode_reward', 'EPISODE')]
        """
        wanted = MetricFilter(prefixes, regex, scales)
        return self._reader.answer(
            lambda scope: listings.metrics_of_environments(scope, run, environments, wanted), project_name, evaluation
        )

    def list_rl_env_metric_definitions_across_runs(
        self,
        runs: Runs,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        evaluation: bool | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of any environment of these runs.

        Args:
            runs: A name, a list of names, a condition or a `RunsSelection`; `None` is the whole project.
            prefixes: Only metrics whose names begin with one of these.
            regex: Only metrics whose names hold a match of this RE2 pattern.
            scales: Only metrics at these scales.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            A `MetricDefinition` for each metric and scale.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
            >>> [one.metric_name for one in QueryClient().list_rl_env_metric_definitions_across_runs(["ppo"])]
            ['episode_reward']
        """
        wanted = MetricFilter(prefixes, regex, scales)
        return self._reader.answer(
            lambda scope: listings.metrics_of_runs(scope, runs, wanted), project_name, evaluation
        )

    def list_rl_env_series(
        self, run: str, *, evaluation: bool | None = None, project_name: str | None = None
    ) -> list[SeriesDefinition]:
        """The series of a run's environments. A metric has one for each set of labels.

        Args:
            run: The run's name.
            evaluation: `True` for evaluation data only, `False` for training data only.
            project_name: Another project than the client's.

        Returns:
            A `SeriesDefinition` for each.

        Examples:
            >>> with metrana.init("ppo") as run:
            ...     run.log_rl_episode("episode_reward", 1.0, rl_step=0, labels={"agent": "red"})
            >>> [(one.metric_name, one.labels) for one in QueryClient().list_rl_env_series("ppo")]
            [('episode_reward', {'agent': 'red'})]
        """
        return self._reader.answer(lambda scope: listings.series_of_run(scope, run), project_name, evaluation)
