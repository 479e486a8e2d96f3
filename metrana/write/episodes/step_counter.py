"""`total_env_steps`: a writer's one count of training steps."""

from dataclasses import dataclass

from metrana.model.series import TOTAL_ENV_STEPS
from metrana.write.calls.run_point_calls import last_point, log_run_points
from metrana.write.calls.state import Calls

CountLabels = dict[str, str] | None


@dataclass
class _Count:
    rl_step: int
    total: float
    added: int = 0  # by `StepCounter.add`


class StepCounter:
    """Queries add up the labelled series of `total_env_steps`, so each process or prefix can have a series of its own.

    All that this writer counts under the same labels goes into one sum.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[tuple[str, str], ...], _Count] = {}

    def read(self, calls: Calls, labels: CountLabels) -> int:
        """The count so far, which another writer may have carried on since this one last looked."""
        rl_step, total = last_point(calls, TOTAL_ENV_STEPS, labels)
        count = self._counts.setdefault(_key(labels), _Count(0, 0.0))
        count.rl_step, count.total = rl_step or 0, total or 0.0
        return int(count.total)

    def add(self, calls: Calls, labels: CountLabels, steps: int, rl_step: int) -> None:
        if _key(labels) not in self._counts:
            self.read(calls, labels)
        count = self._counts[_key(labels)]
        # Environments may be at different RL steps, and the count must not fall from one RL step to the next.
        count.rl_step = max(rl_step, count.rl_step)
        count.total += steps
        count.added += steps
        log_run_points(calls, TOTAL_ENV_STEPS, count.total, count.rl_step, labels, None, None, True)

    def report(self, calls: Calls, labels: CountLabels, total: int, rl_step: int) -> None:
        """Take a count that a framework keeps, which lacks the steps that were counted here."""
        count = self._counts.setdefault(_key(labels), _Count(0, 0.0))
        log_run_points(calls, TOTAL_ENV_STEPS, float(total + count.added), rl_step, labels, None, None, True)
        count.rl_step, count.total = rl_step, float(total + count.added)


def _key(labels: CountLabels) -> tuple[tuple[str, str], ...]:
    return tuple(labels.items()) if labels else ()
