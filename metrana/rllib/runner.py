"""Recording inside one runner, local or remote."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from metrana import Run
from metrana.recording import EnvironmentRecorder, Guard, Recorder, RecordingOptions
from metrana.recording.guard import RecordingError
from metrana.rllib.link import RunLink
from metrana.rllib.taps import BaseEnvTap, Step, Tap
from metrana.rllib.vector_shortcut import VectorShortcut
from metrana.write.control import control_of

ATTRIBUTE = "_metrana_log"  # of the runner

# Off-policy and asynchronous algorithms take hundreds of tiny samples a second, and a commit for each would slow them.
_LEAST_SECS_BETWEEN_COMMITS = 0.5


@dataclass(frozen=True)
class Briefing:
    """What the driver tells a runner: where to record, and at which RL step. With no `link`, it records nothing."""

    link: RunLink | None
    rl_step: int = 0
    evaluation: bool = False


@dataclass
class RunnerFaults:
    """A runner's faults, for the driver to show. There, many runners' same fault is one warning."""

    warnings: dict[str, str] = field(default_factory=dict)
    error: str | None = None


class _CollectingGuard(Guard):
    def __init__(self, strict: bool) -> None:
        super().__init__(strict)
        self.unsent = RunnerFaults()

    def warn(self, cause: object, message: str) -> None:
        self.unsent.warnings.setdefault(repr(cause), message)


class SlotLog:
    """Hands the steps of one of a runner's environments to its recorder.

    Attributes:
        next_step: The `env_step` that would continue the open episode; None if there is none.
    """

    def __init__(self, recorder: Recorder, env_id: str, slot: int) -> None:
        self.next_step: int | None = None
        self.recorder = EnvironmentRecorder(recorder, env_id)
        self._slot = slot
        self._cut_short = False
        self._policies: Callable[[Any], Any] | None = None

    def begin(self, tap: Tap, info: Any, env_step: int, observations: Any) -> None:
        """If `env_step` is not 0, as after a rewind, the rest of the episode is stored and it gets no return."""
        self.next_step = env_step
        self.recorder.action_space_of = tap.action_space_of
        self.recorder.reset(tap.environment(self._slot), info, from_step=env_step)
        if tap.actions is not None:
            self.recorder.observe_first(observations[self._slot])

    def add(self, tap: Tap, env: Any, step: Step) -> None:
        env_step, reward, info, self._cut_short, self._policies = step
        self.next_step = env_step + 1
        if tap.actions is not None:
            self.recorder.act(tap.actions[self._slot])
            self.recorder.observe(tap.observations[self._slot])
        for agent, observation, action in tap.traces.acted.pop(self._slot, ()) if tap.traces else ():
            self.recorder.observe(observation, agent, self._policies)
            self.recorder.act(action, agent, self._policies)
        if self._policies is None:
            self.recorder.step(env, reward, info)
        else:
            self.recorder.step_agents(env, reward, info, self._policies)

    def end(self, tap: Tap, *, failed: bool) -> None:
        was_open, self.next_step = self.next_step is not None, None
        if was_open and not failed:
            for agent, observation in tap.traces.pending.get(self._slot, {}).items() if tap.traces else ():
                self.recorder.observe(observation, agent, self._policies)
            self.recorder.end(self._cut_short)


class _Slots(dict[int, SlotLog]):
    """A runner's environments by slot, as training ones or as evaluation ones. A local runner may serve as both."""

    def __init__(self, recorder: Recorder, runner_index: int) -> None:
        self.recorder = recorder
        self._name = f"{'eval' if recorder.options.evaluation else 'worker'}-{runner_index}"

    def __missing__(self, slot: int) -> SlotLog:
        for index in range(len(self), slot + 1):  # in order, since `step_every` goes by the recorder's slots
            self[index] = SlotLog(self.recorder, f"{self._name}/env-{index}", index)
        return self[slot]


class RunnerLog:
    """Turns one runner's episodes into points of the run that it was last briefed on.

    Attributes:
        shortcut: While there is one, it has taken the latest step of every slot, and `take_step` is not needed.
    """

    def __init__(self, runner_index: int, options: RecordingOptions) -> None:
        self.tap: Tap | None = None
        self.traced = options.watches
        self.shortcut: VectorShortcut | None = None
        self._runner_index = runner_index
        self._options = options
        self._guard = _CollectingGuard(options.strict)
        self._briefed = False
        self._link: RunLink | None = None
        self._run: Run | None = None
        self._slots_by_evaluation: dict[bool, _Slots] = {}
        self._slots: _Slots | None = None
        self._reset_infos: dict[int, Any] = {}
        self._committed_at = -math.inf

    def brief(self, briefing: Briefing) -> None:
        self._briefed = True
        self.close_shortcut()
        if briefing.link != self._link:
            self._leave_run()
        if briefing.link is None:
            return
        if self._run is None:
            self._run, self._link = briefing.link.open(), briefing.link
        if briefing.evaluation not in self._slots_by_evaluation:
            options = replace(self._options, evaluation=briefing.evaluation)
            recorder = Recorder(self._run, options, guard=self._guard)
            self._slots_by_evaluation[briefing.evaluation] = _Slots(recorder, self._runner_index)
        slots = self._slots_by_evaluation[briefing.evaluation]
        slots.recorder.rl_step = briefing.rl_step
        if slots is not self._slots:
            self._slots = slots
            for log in slots.values():
                log.next_step = None

    def start_episode(self, slot: int, episode: Any) -> None:
        if self.tap is None:
            return
        self.close_shortcut()
        self._reset_infos[slot] = self.tap.reset_info(slot, episode)
        if self._slots is not None:
            self._slots[slot].begin(self.tap, self._reset_infos[slot], 0, self.tap.observations)

    def take_vector_step(self, actions: Any, result: Any, size: int) -> bool:
        """Whether a shortcut has taken this step of single agents, which comes before RLlib's callbacks for it."""
        try:
            if self.shortcut is not None and self.shortcut.take(actions, result):
                return True
            self.close_shortcut()
            slots = self._slots
            if slots is None or len(slots) != size or any(log.next_step is None for log in slots.values()):
                return False
            if not (any(result[2]) or any(result[3])):
                self.shortcut = VectorShortcut.open(slots.recorder, [log.recorder for log in slots.values()])
                if self.shortcut is not None and self.shortcut.take(actions, result):
                    return True
        except Exception as error:
            self.fault(error)
        self.close_shortcut()
        return False

    def close_shortcut(self) -> None:
        shortcut, self.shortcut = self.shortcut, None
        if shortcut is not None and self._slots is not None:
            steps = shortcut.close()
            for log in self._slots.values():
                log.next_step = log.next_step if log.next_step is None else log.next_step + steps

    def take_step(self, slot: int, episode: Any) -> None:
        """Unlike the other events it catches its faults itself, which saves a call at every step."""
        try:
            if (tap := self.tap) is None:
                return
            step = tap.step(slot, episode)
            if self._slots is not None:
                log = self._slots[slot]
                if log.next_step != step[0]:
                    log.begin(tap, self._reset_infos.get(slot), step[0], tap.earlier_observations)
                log.add(tap, tap.environment(slot) if self._options.metrics else None, step)
        except Exception as error:
            self.fault(error)

    def end_episode(self, slot: int, episode: Any) -> None:
        if self.tap is not None:
            self.close_shortcut()
            self.tap.forget(slot)
            if self._slots is not None:  # the old stack passes an error in the episode's place
                self._slots[slot].end(self.tap, failed=isinstance(episode, Exception))

    def end_sample(self) -> None:
        self.close_shortcut()
        if not self._briefed:
            self._guard.warn(
                "unbriefed",
                "A runner sampled before train() or evaluate() had given it the run. Those steps are not recorded.",
            )
        if self.tap is not None:
            for slot, episode in self.tap.unreported():
                self.take_step(slot, episode)
        # A remote runner is not told when it is about to end, so it commits what it has sampled now.
        if self._runner_index and time.monotonic() - self._committed_at >= _LEAST_SECS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        if self._run is not None:
            for slots in self._slots_by_evaluation.values():
                slots.recorder.collect()
            control_of(self._run).secure()
            self._committed_at = time.monotonic()

    def fault(self, error: Exception) -> None:
        """Keep a fault for the driver. Raised here, it would pass for a crash, and RLlib would restart the runner."""
        try:
            self._guard.report(f"the steps of runner {self._runner_index}", error)
        except RecordingError as strict_error:
            self._guard.unsent.error = self._guard.unsent.error or str(strict_error)

    def take_faults(self) -> RunnerFaults:
        faults, self._guard.unsent = self._guard.unsent, RunnerFaults()
        return faults

    def _leave_run(self) -> None:
        run, link, all_slots = self._run, self._link, self._slots_by_evaluation
        self._run, self._link, self._slots, self._slots_by_evaluation = None, None, None, {}
        try:
            for slots in all_slots.values():
                slots.recorder.stop()
        finally:
            if link is not None and run is not None:
                link.release(run)
        for slots in all_slots.values():
            if len(slots):
                slots.recorder.warn_of_unseen_names()


def brief_runner(briefing: Briefing, runner: Any) -> None:
    """Runs in the runner's process."""
    log: RunnerLog | None = getattr(runner, ATTRIBUTE, None)
    if log is None:  # a local runner with no environment
        return
    try:
        # The old stack has no callback between making its environments and polling them.
        if log.tap is None and getattr(runner, "async_env", None) is not None:
            log.tap = BaseEnvTap.of(runner, traced=log.traced)
        log.brief(briefing)
    except Exception as error:
        log.fault(error)


def commit_runner(runner: Any) -> RunnerFaults:
    """Runs in the runner's process: commit what it has sampled, and hand over its faults."""
    log: RunnerLog | None = getattr(runner, ATTRIBUTE, None)
    if log is None:
        return RunnerFaults()
    try:
        log.commit()
    except Exception as error:
        log.fault(error)
    return log.take_faults()
