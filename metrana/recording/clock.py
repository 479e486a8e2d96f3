"""The RL step and `total_env_steps` of a loop that no framework counts for."""

import weakref
from collections.abc import Iterable, Sequence

from metrana.model.errors import MetranaValidationError
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording.options import whole_number
from metrana.recording.recorder import Recorder
from metrana.write.control import control_of
from metrana.write.episodes.step_block import Channel
from metrana.write.gathering.events import STEP_WEIGHT, StepCount
from metrana.write.gathering.shortcut import NO_SHORTCUT, RewardShortcut
from metrana.write.run import Run

# In calls of `step`. Longer shortcuts save time, but the backlog's size is checked only between them.
_LONGEST_SHORTCUT = 256


class _RunClocks:
    """What the clocks of one run in this process know of each other."""

    def __init__(self) -> None:
        self.training_rl_step: int | None = None
        self.has_trained = False
        self.holders: dict[str, weakref.ref[LoopClock]] = {}  # by `env_prefix`, the clock that was started last


_RUNS: "weakref.WeakKeyDictionary[Run, _RunClocks]" = weakref.WeakKeyDictionary()


class LoopClock:
    """Keeps a recorder's `rl_step`, and counts its training steps.

    Call `start` at every reset, `tick` and `tock` around recording each step, then `close`. The count reaches the store
    with every flush of the run, closed or not. In a run that has these environments already, the count carries on,
    and so does the RL step unless it is set. An evaluation clock that is never set follows the run's training.

    After a step, `open_shortcut` offers a quicker way for the next ones, which need neither `tick` nor `tock`.
    """

    def __init__(
        self, recorder: Recorder, env_ids: Iterable[str], *, steps_per_rl_step: int | None = None, first: int = 0
    ) -> None:
        if steps_per_rl_step is not None:
            steps_per_rl_step = whole_number("steps_per_rl_step", steps_per_rl_step, least=1)
        self._recorder = recorder
        self._env_ids = tuple(env_ids)
        self._period = steps_per_rl_step
        self._calls = 0
        self._evaluation = recorder.options.evaluation
        self._follows = self._evaluation and steps_per_rl_step is None
        self._clocks = _RUNS.setdefault(recorder.run, _RunClocks())
        self._first = first
        self._latest_used = 0  # the highest RL step at which these environments have a step
        self._stored_training_rl_step = 0
        self._ticked_at: int | None = None  # the RL step of the latest `tick`
        self.total = 0  # the count of steps in the run at the latest `start`
        self.started = False
        self._go_to_end_of_run()

    @property
    def rl_step(self) -> int:
        if self._follows:
            training = self._clocks.training_rl_step
            return max(self._recorder.rl_step, self._stored_training_rl_step if training is None else training)
        return self._recorder.rl_step

    @rl_step.setter
    def rl_step(self, rl_step: int) -> None:
        rl_step = whole_number("rl_step", rl_step, least=0)
        if rl_step < self._latest_used and self._was_rewound():
            self._latest_used = self._stored_rl_step() or 0
        if rl_step < self._latest_used:
            problem = MetranaValidationError(
                f"rl_step cannot go back to {rl_step}: these environments have steps at {self._latest_used}. "
                "To resume from a checkpoint, pass rewind_to_rl_step to metrana.init."
            )
            self._recorder.guard.report("the new rl_step", problem)
            return
        if rl_step != self._recorder.rl_step:
            self._count_shortcut()
            self._recorder.rl_step, self._calls = rl_step, 0
        self._follows = False
        if not self._evaluation:
            self._clocks.training_rl_step = rl_step

    def rewind_if_resuming(self, rl_step: int) -> bool:
        """Call before setting `rl_step`. True if the run was rewound, so that episode numbers must be read anew.

        A loop whose very first RL step is one that the run has passed has resumed from a checkpoint, or started again.
        A rewind moves the steps of all environments, so where `env_prefix` says that the run is shared, there is none.
        """
        recorder, rl_step = self._recorder, whole_number("rl_step", rl_step, least=0)
        is_alone = not self._evaluation and recorder.options.env_prefix is None
        if rl_step >= self._latest_used or self._clocks.has_trained or not is_alone:
            return False
        with recorder.guard.watch("the rewind to the new rl_step"):
            control_of(recorder.run).reopen(rl_step - 1)
            self._go_to_end_of_run()
            return True
        return False

    def start(self) -> bool:
        """Take the environments' ids. True if episode numbers must be read anew, as when the ids were not ours."""
        recorder = self._recorder
        if self._evaluation and self._was_rewound():  # by the run's training, after this clock was made
            self.close()
            rl_step = recorder.rl_step
            self._go_to_end_of_run()
            if not self._follows and self._period is None:  # the user has set it
                recorder.rl_step = rl_step
        if self.started or recorder.disabled:
            return False
        holder = self._clocks.holders.get(recorder.options.prefix)
        if holder is not None and (previous := holder()) is not None:
            previous.close()
        self._clocks.holders[recorder.options.prefix] = weakref.ref(self)
        self._latest_used = max(self._latest_used, self._stored_rl_step() or 0)
        recorder.rl_step = max(recorder.rl_step, self._latest_used)
        self.started = True
        if not self._evaluation:
            with recorder.guard.watch(TOTAL_ENV_STEPS):
                self.total = control_of(recorder.run).total_steps(recorder.options.total_labels)
        return True

    def tick(self, steps: int = 1) -> bool:
        """Count one call of `step()`, in which that many environments stepped. False if it must not be recorded."""
        recorder = self._recorder
        if not self.started:
            self._report_stray_step()
            return False
        if recorder.shortcut is not NO_SHORTCUT:
            self._count_shortcut()
        if self._follows:
            recorder.rl_step = self.rl_step
        self._latest_used = self._ticked_at = rl_step = recorder.rl_step
        if not self._evaluation:
            if (count := recorder.backlog.count).rl_step == rl_step:
                count.steps += steps
            else:
                count = recorder.backlog.count = StepCount(rl_step, steps)
                recorder.backlog.waiting.append(count)
                self._clocks.has_trained = True
            self._clocks.training_rl_step = rl_step
        return True

    def tock(self) -> None:
        """Call after recording the step, if there is a `steps_per_rl_step`."""
        self._calls += 1
        if self._calls == self._period:
            self._recorder.rl_step += 1
            self._calls = 0

    def open_shortcut(self, slots: Sequence[int], channels: Sequence[Channel], per_step: int = 1) -> RewardShortcut:
        """Call after `tock`, with these environments in mid-episode. It has no room at the end of an RL step."""
        recorder = self._recorder
        room = _LONGEST_SHORTCUT if self._period is None else min(_LONGEST_SHORTCUT, self._period - self._calls - 1)
        if room <= 0 or self._follows or self._ticked_at != recorder.rl_step or recorder.shortcut is not NO_SHORTCUT:
            return NO_SHORTCUT
        shortcut = RewardShortcut(slots, channels, per_step, recorder.rl_step, room)
        recorder.put((shortcut,))
        recorder.shortcut = shortcut
        return shortcut

    def close(self) -> None:
        """Hand over what waits, and let go of the ids. `start` takes them again."""
        if self.started:
            self._count_shortcut()
            self.started = False
            self._recorder.stop()

    def _go_to_end_of_run(self) -> None:
        """Carry on after these environments' stored steps. Evaluation stands where the run's training does."""
        recorder, stored = self._recorder, self._stored_rl_step()
        self._latest_used = stored or 0
        recorder.rl_step = self._first if stored is None else max(self._first, stored + (not self._follows))
        self._rewinds = self._count_rewinds()
        if self._follows and not recorder.disabled:
            with recorder.guard.watch("the position to resume from"):
                self._stored_training_rl_step = recorder.run.get_last_step(TOTAL_ENV_STEPS) or 0

    def _count_rewinds(self) -> int:
        return 0 if self._recorder.disabled else control_of(self._recorder.run).handle.rewinds

    def _was_rewound(self) -> bool:
        return self._count_rewinds() != self._rewinds

    def _count_shortcut(self) -> None:
        recorder = self._recorder
        shortcut, recorder.shortcut = recorder.shortcut, NO_SHORTCUT
        shortcut.room = 0
        if steps := shortcut.calls * len(shortcut.slots):
            self._calls += shortcut.calls
            recorder.backlog.weight += STEP_WEIGHT * steps

    def _stored_rl_step(self) -> int | None:
        if self._recorder.disabled:
            return None
        recorder = self._recorder
        stored = [rl_step for rl_step, _ in recorder.stored_positions(self._env_ids)]
        if not self._evaluation:  # under `step_every`, the count can be ahead of every environment
            with recorder.guard.watch("the position to resume from"):
                stored.append(recorder.run.get_last_step(TOTAL_ENV_STEPS, labels=recorder.options.total_labels))
        return max((rl_step for rl_step in stored if rl_step is not None), default=None)

    def _report_stray_step(self) -> None:
        if self._recorder.disabled:
            return
        prefix = self._recorder.options.prefix
        holder = self._clocks.holders.get(prefix)
        cause = (
            f"another wrapper of this run has taken the env_prefix {prefix!r}. Give each its own env_prefix."
            if holder is not None and holder() is not self
            else "recording begins at the next reset() made through the wrapper."
        )
        self._recorder.guard.report("a step", MetranaValidationError(cause))
