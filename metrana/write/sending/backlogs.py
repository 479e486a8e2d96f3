"""Backlogs: where a training loop leaves data without making a logging call, for the writer to pick up.

Between a policy's calls the logging code is out of the processor's cache, and one call a step would show. Appending
to a list does not, and needs no lock.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from metrana.write.calls.run_point_calls import log_run_points
from metrana.write.calls.state import Calls


class Backlog(Protocol):
    def drain(self, calls: Calls, ending: bool) -> None:
        """Move what is waiting into `calls`, and touch nothing else: no `Run`, no recorder and no user's code.

        The writer calls it under its lock, from any thread, while the training loop may be adding more. `ending` says
        that this writer will not call again. An error becomes a warning.
        """


class Counter:
    """Set `totals[rl_step]`. The latest figure for each RL step becomes a run-level point at that step."""

    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.totals: dict[int, int] = {}
        self._name, self._labels = name, labels

    def drain(self, calls: Calls, ending: bool) -> None:
        if taken := [self.totals.popitem() for _ in range(len(self.totals))]:
            steps, totals = np.array(sorted(taken)).T
            log_run_points(calls, self._name, totals, steps, self._labels, None, None, True)
