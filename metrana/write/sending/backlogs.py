"""Backlogs: where a training loop leaves data without making a logging call, for the writer to pick up.

Between a policy's calls the logging code is out of the processor's cache, and one call a step would show. Appending
to a list does not, and needs no lock.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from metrana.write.calls.run_point_calls import log_run_points
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import log_steps


class Backlog(Protocol):
    def drain(self, calls: Calls, ending: bool) -> None:
        """Move what is waiting into `calls`, and touch nothing else: no `Run`, no recorder and no user's code.

        The writer calls it under its lock, from any thread, while the training loop may be adding more. `ending` says
        that this writer will not call again. An error becomes a warning.
        """


class StepQueue:
    """Append `(rl_step, episode, env_step, timestamp, *values)` to `steps`, with a value for each name.

    With a list of N ids, the episode, the env step and the values are `[N]` arrays that nobody changes afterwards.
    """

    def __init__(
        self,
        names: Sequence[str],
        env_id: str | Sequence[str],
        labels: Mapping[str, str] | None = None,
        evaluation: bool | None = None,
    ) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self._names, self._env_id, self._labels, self._evaluation = names, env_id, labels, evaluation

    def drain(self, calls: Calls, ending: bool) -> None:
        if not (rows := self.steps[:]):
            return
        del self.steps[: len(rows)]
        rl_step, episode, env_step, timestamp, *values = (np.array(column).T for column in zip(*rows, strict=True))
        rl_step, timestamp = np.broadcast_to(rl_step, episode.shape), np.broadcast_to(timestamp, episode.shape)
        named = dict(zip(self._names, values, strict=True))
        log_steps(
            calls, named, None, rl_step, episode, self._evaluation, env_step, 0, self._env_id, self._labels, timestamp
        )


class Counter:
    """Set `totals[rl_step]`. The latest figure for each RL step becomes a run-level point at that step."""

    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.totals: dict[int, int] = {}
        self._name, self._labels = name, labels

    def drain(self, calls: Calls, ending: bool) -> None:
        if taken := [self.totals.popitem() for _ in range(len(self.totals))]:
            steps, totals = np.array(sorted(taken)).T
            log_run_points(calls, self._name, totals, steps, self._labels, None, None, True)
