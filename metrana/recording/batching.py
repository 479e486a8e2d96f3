"""A recorder for loops in which even one logging call a step would show."""

from time import time_ns
from typing import Any

import numpy as np

from metrana.recording.recorder import Labels, Recorder

_MAX_WAITING = 8192  # points of one stream; reached only if the flusher is held up, and then the run's bound applies


class BatchingRecorder(Recorder):
    """Between `start` and `stop`, keeps single steps in lists, which every flush of the run collects as arrays.

    Between a policy's calls the logging code is out of the processor's cache, and takes several times as long.
    Only for `EnvironmentRecorder`s, and `stored_position` does not see what is waiting.
    """

    _waiting: dict[tuple[str, str], list[tuple[float, int, int, int, int]]] | None = None

    def start(self) -> None:
        self._waiting = {}
        self.run._add_flush_hook(self._hand_over)

    def stop(self) -> None:
        try:
            self._hand_over()
        finally:
            self.run._remove_flush_hook(self._hand_over)
            self._waiting = None

    def log_step(self, name: str, value: Any, env_id: Any, episode: Any, env_step: Any, labels: Labels = None) -> None:
        if self._waiting is None or labels:
            super().log_step(name, value, env_id, episode, env_step, labels)
        elif (points := self._waiting.get((name, env_id))) is None:
            # A stream's first point goes straight through, so that a refusal of its name reaches the caller.
            super().log_step(name, value, env_id, episode, env_step)
            self._waiting[name, env_id] = []
        else:
            points.append((value, self.rl_step, episode, env_step, time_ns() // 1_000_000))
            if len(points) > _MAX_WAITING:
                self._hand_over()
                points.clear()  # any that are left were refused by a closed run

    def _hand_over(self) -> None:
        if self.run.closed and not any((self._waiting or {}).values()):
            return
        with self.guard.watch("the steps"):
            # The run's lock keeps two threads' batches in order. One of our own could deadlock with it.
            if writer := self.run._active():
                writer.read(lambda _: self._log_waiting())

    def _log_waiting(self) -> None:
        for (name, env_id), points in (self._waiting or {}).copy().items():
            if batch := points[:]:  # the training thread may go on appending
                values, rl_steps, episodes, env_steps, times = map(np.array, zip(*batch, strict=True))
                del points[: len(batch)]
                with self.guard.watch(f"series {name!r}"):
                    self.run.log_rl_environment_step(
                        name,
                        values,
                        rl_steps,
                        episode=episodes,
                        env_step=env_steps,
                        env_id=env_id,
                        evaluation=self._evaluation,
                        timestamp=times,
                    )
