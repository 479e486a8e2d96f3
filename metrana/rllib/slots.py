"""One environment of a runner."""

from typing import Any

from metrana.recording import EnvironmentRecorder, Recorder
from metrana.rllib.taps import Step


class SlotLog:
    """Hands an environment's steps to its recorder.

    Attributes:
        next_step: The `env_step` that would continue the open episode; None if there is none.
    """

    def __init__(self, recorder: Recorder, env_id: str, slot: int) -> None:
        self.next_step: int | None = None
        self._recorder = EnvironmentRecorder(recorder, env_id, slot)
        self._is_whole = self._cut_short = False

    def begin(self, env: Any, info: Any, env_step: int) -> None:
        """An episode may have begun out of this run's sight, as before a rewind. Its rest is stored, with no return."""
        self.next_step, self._is_whole = env_step, env_step == 0
        self._recorder.reset(env, info)
        self._recorder.length = env_step

    def add(self, env: Any, step: Step) -> None:
        env_step, reward, info, self._cut_short, policies = step
        self.next_step = env_step + 1
        if policies is None:
            self._recorder.step(env, reward, info)
        else:
            self._recorder.step_agents(env, reward, info, policies)

    def end(self, *, failed: bool) -> None:
        was_open, self.next_step = self.next_step is not None, None
        if was_open and self._is_whole and not failed:
            self._recorder.end(self._cut_short)
