"""`RunControl`: what the package's adapters may do with a run, beyond its public calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from metrana.model.arrays import Ints
from metrana.write.argument_types import Labels
from metrana.write.calls.attribute_calls import describe_metric
from metrana.write.calls.run_point_calls import last_point, log_run_points
from metrana.write.calls.state import Calls
from metrana.write.episodes.engine import EpisodeEngine
from metrana.write.episodes.step_counter import CountLabels
from metrana.write.lifecycle.last_error import note_last_error
from metrana.write.lifecycle.life import RunLife
from metrana.write.sending.writer import Backlog

_B = TypeVar("_B", bound=Backlog)


class _HasControl(Protocol):
    """A `Run`, which cannot be imported here because it imports this module."""

    _control: "RunControl"


def control_of(run: _HasControl) -> "RunControl":
    return run._control


class RunControl(RunLife):
    """The one way into a `Run` for the rest of the package. On a disabled run, every method does nothing."""

    def log(self, call: Callable[..., None], *arguments: object) -> None:
        """Run `call(calls, *arguments)` under the writer's lock."""
        if writer := self.writer or self.active():
            writer.log(call, *arguments)

    def log_points(self, call: Callable[..., None], *arguments: object) -> None:
        """`log`, for a call that leaves something which a signal must not lose."""
        if writer := self.for_points():
            writer.log(call, *arguments)

    def log_results(
        self,
        values: Mapping[str, object],
        step: object,
        labels: Labels = None,
        evaluation: bool | None = None,
        timestamp: object = None,
    ) -> None:
        """Log run-level points that a rewind judges by their own step."""
        self.log_points(log_run_points, values, None, step, labels, evaluation, timestamp, True)

    def note_error(self, error: BaseException | None) -> None:
        """Keep the exception, if any, in whose course the run is about to be closed."""
        if self.writer is not None:
            note_last_error(self.writer, error)

    def describe(self, metric_name: str, description: str) -> None:
        """Describe every series of this name, whether it has been logged yet or not."""
        self.log(describe_metric, metric_name, description)

    def reach_rl_step(self, rl_step: int) -> None:
        """Have a rewind judge later run-level points and attributes by this RL step, though its steps still wait."""

        def reach(calls: Calls) -> None:
            calls.highest_rl_step = max(rl_step, calls.highest_rl_step or 0)

        self.log(reach)

    def last_point(self, metric_name: str, labels: Labels = None) -> tuple[int | None, float | None]:
        """The highest step of a run-level series and its value, stored or not yet."""
        if (writer := self.active()) is None:
            return None, None
        return writer.read(lambda calls: last_point(calls, metric_name, labels))

    def last_value(self, metric_name: str, labels: Labels = None) -> float | None:
        return self.last_point(metric_name, labels)[1]

    def last_positions(self, env_ids: Sequence[str]) -> list[tuple[int | None, int | None]]:
        """`Run.get_env_last_rl_step_and_episode` for many environments, with one reading of the store."""
        if (writer := self.active()) is None:
            return [(None, None)] * len(env_ids)

        def look(calls: Calls) -> Ints:
            calls.catch_up(env_ids)
            return calls.latest_of(env_ids)

        rl_steps, episodes = writer.read(look).tolist()
        return [(None if k < 0 else k, None if e < 0 else e) for k, e in zip(rl_steps, episodes, strict=True)]

    def total_steps(self, labels: CountLabels) -> int:
        """The run's `total_env_steps` with these labels, stored or not yet."""
        if (writer := self.active()) is None:
            return 0
        return writer.read(lambda calls: calls.memory(EpisodeEngine).step_counter.read(calls, labels))

    def count_steps(self, steps: int, rl_step: int, labels: CountLabels = None) -> None:
        self.log_points(lambda calls: calls.memory(EpisodeEngine).step_counter.add(calls, labels, steps, rl_step))

    def report_total_steps(self, total: int, rl_step: int, labels: CountLabels = None) -> None:
        """Store a framework's own count of steps, plus any that this writer has counted besides."""
        self.log_points(lambda calls: calls.memory(EpisodeEngine).step_counter.report(calls, labels, total, rl_step))

    def note_recorded(self, env_ids: Sequence[str]) -> None:
        """Say that a backlog may hold steps of these environments, which the user's own calls must not overtake."""
        if self.writer is not None:
            self.writer.recorded_ids.update(env_ids)

    def attach(self, backlog: _B) -> _B:
        """Have the writer drain this before every flush and every read. Pickles and forks leave it behind."""
        if self.active():
            self._backlogs.append(backlog)
        return backlog

    def collect(self) -> None:
        """Drain the backlogs now, and wait if the buffer is then full. Like any call, it raises on a closed run."""
        if self.writer is not None:
            self.writer.log(self.writer.drain)

    def detach(self, backlog: Backlog) -> None:
        """Drain it for the last time."""
        if self.writer is not None and backlog in self._backlogs:
            self.writer.detach(backlog)
