"""`Run`: the logging calls."""

from collections.abc import Iterable
from types import TracebackType

from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale
from metrana.write.argument_types import EnvironmentIds, Labels, MetricName, NamedValues, Positions, Timestamps, Values
from metrana.write.calls.attribute_calls import change_tags, log_environment_attributes, log_run_attributes
from metrana.write.calls.episode_calls import log_episodes
from metrana.write.calls.flattening import flatten_attributes, flatten_config
from metrana.write.calls.run_point_calls import log_run_points
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import log_steps
from metrana.write.calls.streams import UNSET
from metrana.write.calls.validation import check_scale, check_text, one_environment, refuse, series_identity
from metrana.write.traces.run_methods import RolloutMethods

_CALL_FOR_SCALE = {Scale.EPISODE: "log_rl_episode", Scale.ENVIRONMENT_STEP: "log_rl_environment_step"}


class Run(RolloutMethods):
    """An open run, from `metrana.init`. It is a context manager, safe across threads, and pickles to a handle.

    Values may be numbers, bools, or NumPy, torch or JAX arrays, and are copied. Bad input raises
    `MetranaValidationError`, and none of that call is stored. In a mapping of values, though, an entry that is no
    number is only left out, with a warning.

    Examples:
        >>> with metrana.init("ppo-1") as run:
        ...     run.log("loss", 0.5)
        >>> run.name, run.closed
        ('ppo-1', True)
    """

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
            value: A number, or a 1-D array that holds the values of several steps.
            scale: Only `ML_STEP`, the default.
            step: The step of each value, or of the first of consecutive ones. By default the series' highest + 1.
            labels: What sets this series apart from others of its name, such as `{"policy": "red"}`.
            evaluation: True for evaluation, which queries leave out unless asked.
            timestamp: A datetime, or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log({"train": {"loss": 0.5}, "lr": 3e-4}, step=7)
            ...     run.get_last_step("train/loss")
            7
        """
        if writer := self._control.writer or self._control.active():
            if scale is not None and (call := _CALL_FOR_SCALE.get(check_scale(scale))):
                raise MetranaValidationError(f"log takes only scale ML_STEP; use {call} for {check_scale(scale)}")
            writer.log(log_run_points, metric_name, value, step, labels, evaluation, timestamp, False)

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
            timestamp: A datetime, or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rl_episode("episode_reward", [21.0, 9.0], rl_step=0, episode=[4, 6], env_id=["a", "b"])
            ...     run.get_env_last_rl_step_and_episode("b")
            (0, 6)
        """
        if writer := self._control.writer or self._control.active():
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
            timestamp: A datetime, or milliseconds since 1970. The default is now.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     values = {"reward": np.ones((4, 128)), "speed": np.zeros((4, 128))}
            ...     run.log_rl_environment_step(values, rl_step=0, episode=0, env_id=range(4))
            ...     run.get_last_step("speed", "ENVIRONMENT_STEP")
            127
        """
        if writer := self._control.writer or self._control.active():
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
        if episode is None:  # the current episode may still be in a backlog
            self._control.collect()
        self._control.log(log_environment_attributes, env_id, value, episode, None, evaluation)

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
        if writer := self._control.active():
            writer.log(log_run_attributes, flatten_config(config))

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
        if writer := self._control.active():
            attributes = flatten_attributes(value, check_text("prefix_path", prefix_path, 10_000).rstrip("/"))
            if reserved := next((path for path in attributes if path.startswith("sys/")), None):
                raise MetranaValidationError(f"prefix_path: {reserved!r} is under sys/, which the package keeps itself")
            writer.log(log_run_attributes, attributes)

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
            if series := calls.streams.by_identity.get(identity):
                own = ([cells[slot] for cells in series.cells[:3]] for slot in series.slots.values())
                positions += [position for position in own if position[0] != UNSET]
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

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._control.end(error=error)
