"""What all the environments of one adapter share: the run, the options, the RL step and the guard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from metrana.model.errors import MetranaValidationError
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording.guard import Guard
from metrana.recording.metric_reading import MetricReader
from metrana.recording.options import RecordingOptions
from metrana.recording.values import flatten_results

if TYPE_CHECKING:
    from metrana.write.run import Run

Labels = dict[str, str] | None


class Recorder:
    """Writes to one run on behalf of an adapter. No method raises over a logging fault, unless `options.strict`.

    Attributes:
        rl_step: The RL step of whatever is recorded next. The adapter keeps it current, and never lowers it.
        guard: For the adapter's own faults too. Pass one in to share its memory of warnings between recorders.
        disabled: Whether the run is disabled. Nothing then does anything, and no metric is even read.
    """

    def __init__(
        self, run: Run, options: RecordingOptions | None = None, *, rl_step: int = 0, guard: Guard | None = None
    ) -> None:
        self.run = run
        self.options = options = options or RecordingOptions()
        self.rl_step = rl_step
        self.guard = guard or Guard(options.strict)
        self.disabled = run.disabled
        self.metrics = [
            MetricReader(name, metric, options.evaluation) for name, metric in (options.metrics or {}).items()
        ]
        self.unseen_info_keys = set(options.info_keys) if isinstance(options.info_keys, dict) else set()
        self._evaluation = options.evaluation
        self._described: set[str] = set()
        with self.guard.watch("step_every"):
            path = "recording" if options.prefix == "env" else f"recording/{options.prefix}"
            run.log_attributes(path, {"step_every": options.step_every})

    def log_results(self, results: Mapping[Any, Any], rl_step: int | None = None, *, prefix: str = "") -> None:
        """Store the numbers in a framework's nested results at `ML_STEP`, by default at the current RL step."""
        if self.disabled:
            return
        step = self.rl_step if rl_step is None else rl_step
        with self.guard.watch("the results"):
            numbers = flatten_results(results, prefix)
            try:
                if numbers:
                    self.run._log_results(numbers, step)
            except MetranaValidationError:  # one bad key must not cost the others
                for name, value in numbers.items():
                    with self.guard.watch(f"result {name!r}"):
                        self.run._log_results({name: value}, step)

    def log_total_env_steps(self, total: int, rl_step: int | None = None) -> None:
        """Store a count that the framework keeps. An adapter that must count for itself uses a `LoopClock`."""
        if not self._evaluation:
            step = self.rl_step if rl_step is None else rl_step
            try:
                self.run._log_results({TOTAL_ENV_STEPS: float(total)}, step, labels=self.total_labels)
            except Exception as error:
                self.guard.report(TOTAL_ENV_STEPS, error)

    @property
    def total_labels(self) -> Labels:
        return None if self.options.prefix == "env" else {"env_prefix": self.options.prefix}

    def stored_position(self, env_id: str) -> tuple[int | None, int]:
        """An environment's latest RL step in the run, if it has one, and its first unused episode number."""
        with self.guard.watch("the position to resume from"):
            rl_step, episode = self.run.get_env_last_rl_step_and_episode(env_id)
            return rl_step, 0 if episode is None else episode + 1
        return None, 0

    def log_step(self, name: str, value: Any, env_id: Any, episode: Any, env_step: Any, labels: Labels = None) -> None:
        """Store a step's point for one environment, or with sequences for many."""
        try:
            self.run.log_rl_environment_step(
                name,
                value,
                self.rl_step,
                episode=episode,
                env_step=env_step,
                env_id=env_id,
                labels=labels,
                evaluation=self._evaluation,
            )
        except Exception as error:
            self.guard.report(f"series {name!r}", error)

    def log_episode(
        self, name: str, value: Any, env_id: Any, episode: Any, labels: Labels = None, rl_step: int | None = None
    ) -> None:
        """Store an episode's point for one environment, or with sequences for many."""
        step = self.rl_step if rl_step is None else rl_step
        try:
            self.run.log_rl_episode(
                name, value, step, episode=episode, env_id=env_id, labels=labels, evaluation=self._evaluation
            )
        except Exception as error:
            self.guard.report(f"series {name!r}", error)

    def describe(self, name: str, metric: MetricReader) -> None:
        """Give the series `name`, which is the metric or one of its entries, the metric's description."""
        if metric.description and name not in self._described:
            self._described.add(name)
            with self.guard.watch(f"the description of {metric.subject}"):
                self.run._describe(name, metric.description)

    def warn_of_unseen_info_keys(self) -> None:
        """Call when recording ends. Until then, a key that never came may only be a rare one."""
        if not self.disabled:
            for key in sorted(self.unseen_info_keys):
                self.guard.warn(("unseen", key), f"info_keys names {key!r}, but no step's info had that key.")

    def warn_of_unseen_last_step(self, metric: MetricReader) -> None:
        self.guard.warn(
            ("last step", metric.name),
            f"The {metric.subject} is read from a vector that resets an environment within its last step, so each "
            "episode's last step is left out of it. To keep that step, put the value in info and use info_keys.",
        )
