"""Recording inside one runner, local or remote."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from metrana.recording import Guard, Recorder, RecordingOptions
from metrana.recording.guard import RecordingError
from metrana.rllib.link import RunLink
from metrana.rllib.slots import SlotLog
from metrana.rllib.taps import BaseEnvTap, Tap
from metrana.write.control import control_of

ATTRIBUTE = "_metrana_log"  # of the runner

# Off-policy and asynchronous algorithms take hundreds of tiny samples a second, and a commit for each would slow them.
_LEAST_SECS_BETWEEN_COMMITS = 0.5


@dataclass(frozen=True)
class Briefing:
    """What a runner cannot know by itself. With no `link`, it records nothing."""

    link: RunLink | None
    rl_step: int = 0
    evaluation: bool = False


@dataclass
class Report:
    """A runner's faults, for the driver to show. There, many runners' same fault is one warning."""

    warnings: dict[str, str] = field(default_factory=dict)
    error: str | None = None


class _ReportingGuard(Guard):
    def __init__(self, strict: bool) -> None:
        super().__init__(strict)
        self.unsent = Report()

    def warn(self, cause: Hashable, message: str) -> None:
        self.unsent.warnings.setdefault(repr(cause), message)


class _Role(dict[int, SlotLog]):
    """A runner's environments by slot, as training ones or as evaluation ones. A local runner may serve as both."""

    def __init__(self, recorder: Recorder, runner_index: int) -> None:
        self.recorder = recorder
        self._name = f"{'eval' if recorder.options.evaluation else 'worker'}-{runner_index}"

    def __missing__(self, slot: int) -> SlotLog:
        for own in range(len(self), slot + 1):  # in order, since `step_every` goes by the recorder's slots
            self[own] = SlotLog(self.recorder, f"{self._name}/env-{own}", own)
        return self[slot]


class RunnerLog:
    """Turns one runner's episodes into points of the run that it was last briefed on."""

    def __init__(self, runner_index: int, options: RecordingOptions) -> None:
        self.tap: Tap | None = None
        self.traced = bool(options.record)
        self._runner_index = runner_index
        self._options = options
        self._guard = _ReportingGuard(options.strict)
        self._briefed = False
        self._link: RunLink | None = None
        self._run: Any = None
        self._roles: dict[bool, _Role] = {}
        self._role: _Role | None = None
        self._reset_infos: dict[int, Any] = {}
        self._committed_at = -math.inf

    def brief(self, briefing: Briefing) -> None:
        self._briefed = True
        if briefing.link != self._link:
            self._leave_run()
        if briefing.link is None:
            return
        if self._run is None:
            self._run, self._link = briefing.link.open(), briefing.link
        if briefing.evaluation not in self._roles:
            options = replace(self._options, evaluation=briefing.evaluation)
            recorder = Recorder(self._run, options, guard=self._guard)
            self._roles[briefing.evaluation] = _Role(recorder, self._runner_index)
        role = self._roles[briefing.evaluation]
        role.recorder.rl_step = briefing.rl_step
        if role is not self._role:
            self._role = role
            for log in role.values():
                log.next_step = None

    def start_episode(self, slot: int, episode: Any) -> None:
        if self.tap is None:
            return
        self._reset_infos[slot] = self.tap.reset_info(slot, episode)
        if self._role is not None:
            self._role[slot].begin(self.tap.environment(slot), self._reset_infos[slot], env_step=0)

    def take_step(self, slot: int, episode: Any) -> None:
        """It catches its own faults, to save a call at every step."""
        try:
            if (tap := self.tap) is None:
                return
            step = tap.step(slot, episode)
            if self._role is not None:
                log = self._role[slot]
                if log.next_step != step[0]:
                    log.begin(tap.environment(slot), self._reset_infos.get(slot), step[0])
                log.add(tap, tap.environment(slot) if self._options.metrics else None, step)
        except Exception as error:
            self.fault(error)

    def end_episode(self, slot: int, episode: Any) -> None:
        if self.tap is not None:
            self.tap.forget(slot)
            if self._role is not None:  # the old stack passes an error in the episode's place
                self._role[slot].end(self.tap, failed=isinstance(episode, Exception))

    def end_sample(self) -> None:
        if not self._briefed:
            self._guard.warn(
                "unbriefed",
                "A runner sampled before train() or evaluate() had given it the run. Those steps are not recorded.",
            )
        if self.tap is not None:
            for slot, episode in self.tap.unreported():
                self.take_step(slot, episode)
        # A remote runner gets no notice of its end.
        if self._runner_index and time.monotonic() - self._committed_at >= _LEAST_SECS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        if self._run is not None:
            for role in self._roles.values():
                role.recorder.collect()
            control_of(self._run).secure()
            self._committed_at = time.monotonic()

    def fault(self, error: Exception) -> None:
        """Keep a fault for the driver. Raised here, it would pass for a crash, and RLlib would restart the runner."""
        try:
            self._guard.report(f"the steps of runner {self._runner_index}", error)
        except RecordingError as strict_error:
            self._guard.unsent.error = self._guard.unsent.error or str(strict_error)

    def take_report(self) -> Report:
        report, self._guard.unsent = self._guard.unsent, Report()
        return report

    def _leave_run(self) -> None:
        run, link, roles = self._run, self._link, self._roles
        self._run, self._link, self._role, self._roles = None, None, None, {}
        try:
            for role in roles.values():
                role.recorder.stop()
        finally:
            if link is not None:
                link.release(run)
        for role in roles.values():
            if len(role):
                role.recorder.warn_of_unseen_names()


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


def settle_runner(runner: Any) -> Report:
    """Runs in the runner's process: commit what it has sampled, and hand over its faults."""
    log: RunnerLog | None = getattr(runner, ATTRIBUTE, None)
    if log is None:
        return Report()
    try:
        log.commit()
    except Exception as error:
        log.fault(error)
    return log.take_report()
