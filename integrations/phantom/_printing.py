"""Showing on the terminal what is being stored."""

from typing import Any

from metrana.model.series import Scale, SeriesIdentity
from metrana.recording import Recorder


class PrintingRecorder(Recorder):
    """Also remembers each point, until `show` prints them on one line."""

    def __init__(self, *args: Any, steps: bool) -> None:
        super().__init__(*args)
        self._steps = steps
        self._points: list[str] = []

    def log_step(self, name: str, value: Any, env_id: Any, episode: Any, env_step: Any, labels: Any = None) -> None:
        super().log_step(name, value, env_id, episode, env_step, labels)
        if self._steps:
            self._remember(name, value, labels)

    def log_episode(
        self, name: str, value: Any, env_id: Any, episode: Any, labels: Any = None, rl_step: int | None = None
    ) -> None:
        super().log_episode(name, value, env_id, episode, labels, rl_step)
        self._remember(name, value, labels)

    def show(self, heading: str) -> None:
        points, self._points = self._points, []
        if points:
            print(f"{heading}: {'  '.join(points)}")

    def _remember(self, name: str, value: float, labels: Any) -> None:
        self._points.append(f"{SeriesIdentity.of(name, Scale.EPISODE, labels or {}).key}={value:g}")
