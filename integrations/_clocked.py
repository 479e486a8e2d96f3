"""What the wrappers for Gymnasium, PettingZoo and rsl_rl share."""

from typing import Any

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.recording import LoopClock, Recorder
from metrana.recording.options import RecordingOptions, checked_run
from metrana.write.control import control_of
from metrana.write.traces.blocks import end_open_episodes


class Clocked:
    """A wrapper's recorder and its RL step."""

    _recorder: Recorder
    _clock: LoopClock
    _recorder_type: type[Any] = Recorder

    def _set_up(self, run: Run, options: RecordingOptions, size: int, steps_per_rl_step: int | None) -> list[str]:
        """Returns the environments' ids."""
        self._env_ids = env_ids = [f"{options.prefix}-{slot}" for slot in range(size)]
        self._recorder = self._recorder_type(checked_run(run), options)
        self._clock = LoopClock(self._recorder, env_ids, steps_per_rl_step=steps_per_rl_step)
        return env_ids

    @property
    def rl_step(self) -> int:
        """The RL step of the steps to come. Set it as training advances.

        It cannot go back, except before the first step of a resumed run, which is then rewound.
        """
        return self._clock.rl_step

    @rl_step.setter
    def rl_step(self, rl_step: int) -> None:
        if self._clock.rewind_if_resuming(rl_step) and self._clock.started:
            self._after_rewind()
        self._clock.rl_step = rl_step

    def _after_rewind(self) -> None:
        """The environments have been reset, but have taken no step. Number their episodes anew."""
        recorder, recent = self._recorder, self._recorder.backlog.recent
        recorder.forget_environments()
        recorder.add_environments(self._env_ids)
        recorder.backlog.recent = recent

    def _hand_over(self) -> None:
        """Record the steps that the wrapper still holds back."""

    def _stop(self) -> None:
        """Store everything before the environment closes: Isaac Sim then ends the process without running `atexit`."""
        recorder, control = self._recorder, control_of(self._recorder.run)
        if not self._clock.started:
            return
        self._hand_over()
        recorder.report_non_finite()
        self._clock.close()
        if not control.closed:
            with recorder.guard.watch("to the run"):
                control.log(end_open_episodes, self._env_ids, recorder.options.evaluation)
                control.secure()
        recorder.warn_of_unseen_names()

    def _report_step_after_end(self) -> None:
        problem = MetranaValidationError("its episode had ended. Call reset() on this wrapper or outside it.")
        self._recorder.guard.report("a step", problem)
