"""What the wrappers for PettingZoo and rsl_rl share."""

from typing import Any

from metrana import Run
from metrana.recording import LoopClock, Recorder, RecordingOptions

from ._rollout_logging import check_run


class Clocked:
    """A wrapper's recorder and its RL step."""

    _recorder: Recorder
    _clock: LoopClock
    _recorder_type: type[Any] = Recorder

    def _set_up(self, run: Run, options: RecordingOptions, size: int, steps_per_rl_step: int | None) -> list[str]:
        env_ids = [f"{options.prefix}-{slot}" for slot in range(size)]
        self._recorder = self._recorder_type(check_run(run), options)
        self._clock = LoopClock(self._recorder, env_ids, steps_per_rl_step=steps_per_rl_step)
        return env_ids

    @property
    def rl_step(self) -> int:
        """The RL step of the steps to come. It cannot go back."""
        return self._clock.rl_step

    @rl_step.setter
    def rl_step(self, rl_step: int) -> None:
        self._clock.rl_step = rl_step

    def _hand_over(self) -> None:
        """Record the steps that are held back."""

    def _stop(self) -> None:
        if self._clock.started:
            self._hand_over()
            self._clock.close()
            self._recorder.warn_of_unseen_names()
