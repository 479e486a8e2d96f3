"""`Run`: the logging calls."""

import os
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from types import TracebackType

from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale
from metrana.write.argument_types import (
    EnvironmentIds,
    Labels,
    MetricName,
    NamedArrays,
    NamedValues,
    Positions,
    Timestamps,
    Values,
    VideoSource,
)
from metrana.write.calls.attribute_calls import change_tags, log_environment_attributes
from metrana.write.calls.episode_calls import log_episodes
from metrana.write.calls.event_calls import log_event
from metrana.write.calls.flattening import flatten_attributes, flatten_config
from metrana.write.calls.histogram_calls import checked_histogram, log_histogram
from metrana.write.calls.run_point_calls import log_run_points
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import log_steps
from metrana.write.calls.validation import check_scale, check_text, one_environment, refuse, series_identity
from metrana.write.control import RunControl
from metrana.write.episodes import rollouts
from metrana.write.episodes.rollout_arguments import checked_rollout
from metrana.write.handle import Handle
from metrana.write.sending.writer import Writer
from metrana.write.traces import media_calls
from metrana.write.traces.media_calls import Placing, VideoWriter

_CALL_FOR_SCALE = {Scale.EPISODE: "log_rl_episode", Scale.ENVIRONMENT_STEP: "log_rl_environment_step"}


class Run:
    """An open run, from `metrana.init`. It is a context manager, safe across threads, and pickles to a handle.

    Values may be numbers, bools, or NumPy, torch or JAX arrays, and are copied. Bad input raises
    `MetranaValidationError`, and none of that call is stored. In a mapping of values, though, an entry that
    cannot be stored is only left out, with a warning.

    Examples:
        >>> with metrana.init("ppo-1") as run:
        ...     run.log("loss", 0.5)
        >>> run.name, run.closed
        ('ppo-1', True)
    """

    def __init__(self, name: str, handle: Handle | None = None, writer: Writer | None = None) -> None:
        self._name = name
        self._control = RunControl(handle, writer)

    @property
    def name(self) -> str:
        """The run's name."""
        return self._name if self.disabled else self._control.handle.name

    @property
    def project_name(self) -> str:
        """The project that holds the run."""
        return "default" if self.disabled else self._control.handle.project

    @property
    def workspace_name(self) -> str:
        """The workspace that holds the project."""
        return "default" if self.disabled else self._control.handle.workspace

    @property
    def disabled(self) -> bool:
        """Whether every call does nothing."""
        return self._control.disabled

    @property
    def closed(self) -> bool:
        """Whether this object has been closed. Other processes may still be writing to the run."""
        return self._control.closed

    def log(
        self,
        metric_name: MetricName,
        value: Values | NamedValues | None = None,
        scale: Scale | str | None = None,
        step: Positions | None = None,
        labels: Labels = None,
        evaluation: bool | None = None,
        timestamp: Timestamps | None = None,
    ) -> None:
        """Log points of the run as a whole, such as a loss. Logging the same step again replaces its point.

        Args:
            metric_name: A name, or a mapping of names to values. A nested mapping gives names such as `train/loss`.
                In a mapping, an array beside a scalar gives the series `std/0`, `std/1` and so on, and text becomes a
                run attribute.
            value: A number, or a 1-D array that holds the values of several steps.
            scale: Only `ML_STEP`, the default.
            step: The step of each value, or of the first of consecutive ones. By default the series' highest + 1.
            labels: What sets this series apart from others of its name, such as `{"policy": "red"}`.
            evaluation: True for evaluation, which queries leave out unless asked.
            timestamp: A datetime, or seconds or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log({"train": {"loss": 0.5}, "lr": 3e-4}, step=7)
            ...     run.get_last_step("train/loss")
            7
        """
        if writer := self._control.points_writer or self._control.for_points():
            if scale is not None and (call := _CALL_FOR_SCALE.get(check_scale(scale))):
                raise MetranaValidationError(f"log takes only scale ML_STEP; use {call} for {check_scale(scale)}")
            writer.log(log_run_points, metric_name, value, step, labels, evaluation, timestamp, False)

    def log_histogram(
        self,
        name: str,
        values: Values | None = None,
        step: int | None = None,
        *,
        edges: Values | None = None,
        counts: Values | None = None,
        stats: Values | None = None,
        labels: Labels = None,
        evaluation: bool | None = None,
        timestamp: Timestamps | None = None,
    ) -> None:
        """Log how some values are distributed, such as a batch's advantages. Logging the same step again replaces it.

        Args:
            name: Histograms have names of their own, so a series may have the same.
            values: An array of any shape. NaN and the infinities are counted apart.
            step: By default the highest step of this name and these labels + 1.
            edges: In place of `values`, the n + 1 edges of ready-made bins, as `np.histogram` gives them.
            counts: What those n bins hold.
            stats: With ready-made bins, the values' minimum, maximum, sum and sum of squares, if they are known.
            labels, evaluation, timestamp: As for `log`.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_histogram("advantage", [1.0, 2.0, 6.0, np.nan], step=7)
            >>> QueryClient().fetch_histograms("ppo-1", "advantage").loc[7, ["median", "mean", "nan"]].tolist()
            [2.0, 3.0, 1.0]
        """
        if writer := self._control.for_points():
            histogram = checked_histogram(values, edges, counts, stats)
            writer.log(log_histogram, name, histogram, step, labels, evaluation, timestamp)

    def log_rl_episode(
        self,
        metric_name: MetricName,
        value: Values | NamedValues | None = None,
        rl_step: Positions | None = None,
        evaluation: bool | None = None,
        episode: Positions | None = None,
        env_id: EnvironmentIds | None = None,
        labels: Labels = None,
        timestamp: Timestamps | None = None,
    ) -> None:
        """Log an episode's result, which marks the episode as completed. Logging it again replaces it.

        Args:
            metric_name: A name, or a mapping of names to values.
            value: A number, or `[M]` values for a list of M ids.
            rl_step: The training iteration in which the episode ended. Required.
            evaluation: True for evaluation, which queries leave out unless asked.
            episode: One for all, or one for each id. By default this series' highest in that environment + 1.
            env_id: An id, or a list of M ids. The integer 3 is the id `"3"`. The default is `"default"`.
            labels: What sets this series apart from others of its name, such as `{"agent": "red"}`.
            timestamp: A datetime, or seconds or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rl_episode("episode_reward", [21.0, 9.0], rl_step=0, episode=[4, 6], env_id=["a", "b"])
            ...     run.get_env_last_rl_step_and_episode("b")
            (0, 6)
        """
        if writer := self._control.points_writer or self._control.for_points():
            writer.log(log_episodes, metric_name, value, rl_step, evaluation, episode, env_id, labels, timestamp)

    def log_rl_environment_step(
        self,
        metric_name: MetricName,
        value: Values | NamedValues | None = None,
        rl_step: Positions | None = None,
        *,
        episode: Positions | None,
        evaluation: bool | None = None,
        env_step: Positions | None = None,
        auto_start_from_one: bool = False,
        env_id: EnvironmentIds | None = None,
        labels: Labels = None,
        timestamp: Timestamps | None = None,
    ) -> None:
        """Log environment steps. In each environment they advance in (episode, env_step), and never go back in RL step.

        Args:
            metric_name: A name, or a mapping of names to values.
            value: A number or `[T]` for one id; `[M]` or `[M, T]` for a list of M ids.
            rl_step: The training iteration in which they were sampled. Required.
            episode: A scalar, one for each environment, or one for each point. `None` means that the series has no
                episodes, for good.
            evaluation: True for evaluation, which queries leave out unless asked.
            env_step: One for each point, or where the call's first episode starts. By default it carries on from
                the last call, and starts at 0 in each new episode.
            auto_start_from_one: Count each episode's steps from 1.
            env_id: An id, or a list of M ids. The integer 3 is the id `"3"`. The default is `"default"`.
            labels: What sets this series apart from others of its name, such as `{"agent": "red"}`.
            timestamp: A datetime, or seconds or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     values = {"reward": np.ones((4, 128)), "speed": np.zeros((4, 128))}
            ...     run.log_rl_environment_step(values, rl_step=0, episode=0, env_id=range(4))
            ...     run.get_last_step("speed", "ENVIRONMENT_STEP")
            127
        """
        if writer := self._control.points_writer or self._control.for_points():
            first = 1 if auto_start_from_one else 0
            writer.log(
                log_steps,
                metric_name,
                value,
                rl_step,
                episode,
                evaluation,
                env_step,
                first,
                env_id,
                labels,
                timestamp,
            )

    def log_rollout(
        self,
        rewards: Values,
        terminated: Values | None = None,
        truncated: Values | None = None,
        *,
        rl_step: int,
        time_axis: int | None,
        env_id: EnvironmentIds | None = None,
        autoreset: str | Enum = "SameStep",
        valid: Values | None = None,
        series: NamedArrays | None = None,
        terms: NamedArrays | None = None,
        traces: NamedArrays | None = None,
        attributes: Mapping[str, object] | None = None,
        evaluation: bool | None = None,
        labels: Labels = None,
        finals: NamedArrays | None = None,
        after_reset: bool = False,
        done: Values | None = None,
        results: NamedArrays | None = None,
        summaries: NamedArrays | None = None,
        action_bounds: tuple[Values, Values] | Mapping[str, tuple[Values, Values]] | None = None,
    ) -> None:
        """Log a trainer's buffer. Episodes, their steps and their returns are counted for you, from call to call.

        It writes `reward`, `episode_reward`, `episode_length`, `episode_truncated` and `total_env_steps`, as every
        integration does. Arrays may be NumPy's, torch's or JAX's, on any device, and are copied.

        Args:
            rewards: `[T, N]` or `[N, T]`, for T steps of N environments.
            terminated: Shaped like `rewards`: True at the last step of an episode that reached its end.
            truncated: Likewise, for an episode that was cut short.
            rl_step: The training iteration in which the steps were sampled.
            time_axis: 0 or 1. None says that the arrays are one step, `[N]`.
            env_id: N ids. By default `env-0` and so on, or `eval-0` for evaluation.
            autoreset: Under "NextStep", the entry after an episode's end is only a reset, and is dropped.
            valid: False where an entry is padding, or the agent did not act.
            series: Names to arrays shaped like `rewards`: further series of steps.
            terms: Names to arrays shaped like `rewards`: the parts of the reward. Each becomes the trace
                `terms/<name>`, and its sum the episode result of that name.
            traces: Names to arrays shaped like `rewards`, with any further axes, such as observations and actions.
                Episodes keep summaries of those named `observation` and `action`, and of their parts.
            attributes: Names to `[N]` arrays, or arrays shaped like `rewards`. An episode takes its first step's.
            evaluation: Whether these are evaluation episodes.
            labels: Which agent this is. Make one call for each agent, before those of the next rollout.
            finals: Like `traces`, but read only where an episode ends: what the trace was after that step.
            after_reset: All these environments were reset before this rollout, so open episodes are abandoned.
            done: In place of `terminated`, a flag that is also True where `truncated` is, as Brax has it.
            results: Names to arrays shaped like `rewards`, such as success. An episode's result is its last step's.
            summaries: Like `traces`, for an `observation` or an `action` of which only summaries are wanted. Torch's
                tensors are reduced on their device.
            action_bounds: `(low, high)` of `action`, or such pairs by the names of its parts.

        Examples:
            >>> rewards, done = np.ones((5, 2)), np.zeros((5, 2), bool)
            >>> done[2] = True
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rollout(rewards, done, rl_step=0, time_axis=0, traces={"action": np.zeros((5, 2, 3))})
            >>> episode = QueryClient().fetch_episode("ppo-1", "env-1", 0)
            >>> episode.results["episode_reward"], episode.traces["action"].shape
            (3.0, (3, 3))
        """
        if self._control.for_points():
            rollout = checked_rollout(
                rewards,
                terminated,
                truncated,
                rl_step=rl_step,
                time_axis=time_axis,
                env_id=env_id,
                autoreset=autoreset,
                valid=valid,
                series=series,
                terms=terms,
                traces=traces,
                finals=finals,
                attributes=attributes,
                evaluation=evaluation,
                labels=labels,
                after_reset=after_reset,
                done=done,
                results=results,
                summaries=summaries,
                action_bounds=action_bounds,
            )
            self._control.log(rollouts.log_rollout, rollout, self._control.keep)

    def log_text(
        self,
        name: str,
        text: str | Sequence[str],
        rl_step: int | None = None,
        *,
        episode: Positions | None = None,
        env_id: EnvironmentIds | None = None,
        env_step: Positions | None = None,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> None:
        """Attach text to an episode, or to one of its steps. It is always kept. The same name and place replaces.

        Args:
            name: Such as "prompt" or "completion".
            text: A string, or for a list of ids a string for each.
            rl_step: What a rewind goes by. By default the highest so far.
            episode: One, or one for each id. By default that of the environment's latest step.
            env_id: An id, or a list of ids. The default is `"default"`.
            env_step: One, or one for each id. By default the text belongs to the whole episode.
            labels: Such as the agent that it is from.
            evaluation: Whether the episode is one of evaluation.

        Examples:
            >>> with metrana.init("grpo-1") as run:
            ...     run.log_rollout([1.0], [True], rl_step=0, time_axis=None, env_id=["sum"])
            ...     run.log_text("completion", "It is 4.", env_id="sum")
            >>> QueryClient().fetch_episode("grpo-1", "sum", 0).texts
            {'completion': 'It is 4.'}
        """
        placing = Placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        self._control.log_points(media_calls.log_texts, text, placing)

    def log_video(
        self,
        name: str,
        video: VideoSource,
        rl_step: int | None = None,
        *,
        episode: int | None = None,
        env_id: str | int | None = None,
        env_step: int | None = None,
        fps: float = 30,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> None:
        """Attach a video to an episode, or to one of its steps. It is always kept. It needs the extra `video`.

        Frames are encoded on another thread, and only a few wait in memory, so a generator may yield any number.

        Args:
            name: Such as "camera". The same name and place replaces.
            video: A file's path, an array `[T, height, width, 3]` or `[T, 3, height, width]`, or any iterable of
                frames.
            fps: Frames a second. A file keeps its own.
            rl_step, episode, env_id, env_step, labels, evaluation: As for `log_text`, with one id.

        Examples:
            >>> frames = (np.full((48, 64, 3), shade, np.uint8) for shade in range(20))
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_video("camera", frames, episode=0, env_id="env-0", fps=10)
            >>> QueryClient().fetch_episode("ppo-1", "env-0", 0).videos["camera"]
            Video(container='mp4', fps=10.0, frames=20)
        """
        placing = Placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        media_calls.log_video(self._control.log_points, video, placing, fps)

    def open_video(
        self,
        name: str,
        rl_step: int | None = None,
        *,
        episode: int | None = None,
        env_id: str | int | None = None,
        env_step: int | None = None,
        fps: float = 30,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> VideoWriter:
        """Begin a video that a loop adds to a frame at a time. It is stored when it or the run is closed.

        Args:
            name, rl_step, episode, env_id, env_step, fps, labels, evaluation: As for `log_video`.

        Returns:
            An object with `add(frame)` and `close()`, which is also a context manager.

        Examples:
            >>> with metrana.init("ppo-1") as run, run.open_video("camera", episode=0) as video:
            ...     for shade in range(20):
            ...         video.add(np.full((48, 64, 3), shade, np.uint8))
        """
        placing = Placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        return VideoWriter(self._control.log_points, placing, fps)

    def log_env_attributes(
        self, env_id: EnvironmentIds, value: object, episode: Positions | None = None, *, evaluation: bool | None = None
    ) -> None:
        """Set attributes of environments, from an episode on, until they are logged again.

        Args:
            env_id: An id, or a list of N ids.
            value: A mapping of names to values, or any object that `log_config` takes. `None` unsets an attribute.
                With N ids, a sequence of length N is a value for each, and anything else is one for all.
            episode: One for all, or one for each id. By default the environment's latest, or the next one if that
                has been completed.
            evaluation: True sets them for evaluation's episodes alone, and needs `episode`. It matters where training
                and evaluation share ids.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_env_attributes(["a", "b"], {"friction": np.array([0.25, 0.5]), "map": "maze"})
            >>> QueryClient().list_rl_env_attributes("ppo-1", "b")
            {'friction': 0.5, 'map': 'maze'}
        """
        self._control.log(log_environment_attributes, env_id, value, episode, None, evaluation)

    def log_event(self, kind: str, text: str | os.PathLike[str] | None = None, rl_step: int | None = None) -> None:
        """Put something on the run's timeline. Resumes, rewinds and changes of config are there without being logged.

        Args:
            kind: Any name, such as "checkpoint".
            text: What happened, or a path.
            rl_step: The last RL step before it. By default the latest that was logged.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_event("checkpoint", "models/50.pt", rl_step=50)
            >>> QueryClient().fetch_events("ppo-1")[["rl_step", "kind", "text"]].values.tolist()
            [[50, 'checkpoint', 'models/50.pt']]
        """
        self._control.log(log_event, kind, text, rl_step)

    def log_config(self, config: object) -> None:
        """Set run attributes under `config/`. An entry that cannot be stored is left out, with a warning.

        Args:
            config: A mapping, or an object with named fields: a dataclass, a namespace, a named tuple, a config of
                pydantic, attrs, OmegaConf or ml_collections, anything with `to_dict()`, or a plain object.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_config({"net": {"width": 64}})
            >>> QueryClient().list_run_attributes("ppo-1")["config/net/width"]
            64
        """
        if self._control.active():
            self._control.set_run_attributes(flatten_config(config))

    def log_attributes(self, prefix_path: str, value: object) -> None:
        """Set one run attribute, or several under a prefix.

        Args:
            prefix_path: The attribute's name. It must not be under `sys/`.
            value: Its value; a mapping gives an attribute for each entry. `None` unsets one.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_attributes("best", {"return": 475.0})
            >>> QueryClient().list_run_attributes("ppo-1")["best/return"]
            475.0
        """
        if self._control.active():
            attributes = flatten_attributes(value, check_text("prefix_path", prefix_path, 10_000).rstrip("/"))
            if reserved := next((path for path in attributes if path.startswith("sys/")), None):
                raise MetranaValidationError(f"prefix_path: {reserved!r} is under sys/, which the package keeps itself")
            self._control.set_run_attributes(attributes)

    def add_tags(self, tags: str | Iterable[str]) -> None:
        """Add one tag or several to the run.

        Args:
            tags: A tag, or several.

        Examples:
            >>> with metrana.init("ppo-1", tags="draft") as run:
            ...     run.add_tags("baseline")
            >>> sorted(QueryClient().list_run_attributes("ppo-1")["sys/tags"])
            ['baseline', 'draft']
        """
        if writer := self._control.active():
            writer.log(change_tags, tags, True)

    def remove_tags(self, tags: str | Iterable[str]) -> None:
        """Remove one tag or several from the run. One that it does not have is ignored.

        Args:
            tags: A tag, or several.

        Examples:
            >>> with metrana.init("ppo-1", tags="draft") as run:
            ...     run.add_tags("final")
            ...     run.remove_tags("draft")
            >>> QueryClient().list_run_attributes("ppo-1")["sys/tags"]
            {'final'}
        """
        if writer := self._control.active():
            writer.log(change_tags, tags, False)

    def get_last_step(self, metric_name: str, scale: Scale | str | None = None, labels: Labels = None) -> int | None:
        """A series' highest step, stored or not yet; None if it has no point.

        At `EPISODE` that is its highest episode, and at `ENVIRONMENT_STEP` the env step of its latest point, in any
        environment.

        Args:
            metric_name: The series' name.
            scale: Its scale. The default is `ML_STEP`.
            labels: Its labels.

        Returns:
            The step, or None.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log("loss", [0.5, 0.4], step=10)
            ...     run.get_last_step("loss"), run.get_last_step("entropy")
            (11, None)
        """
        if (writer := self._control.active()) is None:
            return None
        identity = series_identity(metric_name, check_scale(scale), labels)
        if identity.scale is Scale.ML_STEP:
            return self._control.last_point(metric_name, labels)[0]

        def look(calls: Calls) -> int | None:
            positions = writer.resumption.positions(identity)
            positions += calls.streams.positions(identity)
            if identity.scale is Scale.EPISODE:
                return max((episode for episode, _, _ in positions), default=None)
            return max(positions, key=lambda position: (position[2], *position[:2]))[1] if positions else None

        return writer.read(look)

    def get_env_last_rl_step_and_episode(self, env_id: str | int) -> tuple[int | None, int | None]:
        """An environment's latest RL step and episode, stored or not yet: where a resumed run carries on.

        Args:
            env_id: The environment.

        Returns:
            The RL step and the episode. Each is None if it has none.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rl_environment_step("reward", 1.0, rl_step=3, episode=8, env_id="a")
            ...     run.get_env_last_rl_step_and_episode("a")
            (3, 8)
        """
        return self._control.last_positions([one_environment(env_id)])[0]

    def flush(self, timeout_secs: float | None = None) -> None:
        """Wait until everything logged so far is committed.

        Args:
            timeout_secs: The longest time to wait.

        Raises:
            MetranaStoreError: after `timeout_secs`, or by default once the store has been failing for 30 seconds.
                What was logged is kept, and stored when the store is back.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log("loss", 0.5)
            ...     run.flush()  # readers see the point from here on
        """
        if timeout_secs is not None and not (isinstance(timeout_secs, int | float) and timeout_secs >= 0):
            raise refuse("timeout_secs", "a number of seconds, or None", timeout_secs)
        if self._control.writer is not None:
            self._control.writer.flush(timeout_secs)

    def close(self, status: str | None = None) -> None:
        """Store what is left and end the run as `finished`, or with the given status. Closing twice is harmless.

        If the store cannot be written, what is left stays in the spool. Closing a handle leaves the status alone.

        Args:
            status: `"finished"`, `"failed"` or `"interrupted"`.

        Raises:
            MetranaStoreError: if points were dropped, because the spool could not be written either.

        Examples:
            >>> run = metrana.init("ppo-1")
            >>> run.close("failed")
            >>> run.closed
            True
        """
        self._control.end(status)

    def __repr__(self) -> str:
        return f"Run({self.name!r}, {'disabled=True' if self.disabled else f'store={str(self._control.location)!r}'})"

    def __reduce__(self) -> tuple[type["Run"], tuple[str, Handle | None]]:
        if self._control.writer is not None:
            self._control.writer.resumption.handed_out = True
        return type(self), (self.name, None if self.disabled else self._control.handle)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._control.end(error=error)
