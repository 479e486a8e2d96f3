"""What all the environments of one adapter share: the run, the options, the RL step and the guard."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from metrana.model.aggregates import Aggregates
from metrana.model.errors import MetranaValidationError
from metrana.model.keep import as_keep
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.model.summaries import SummaryLayout
from metrana.recording.channels import Channels, is_under
from metrana.recording.guard import Guard
from metrana.recording.options import RecordingOptions
from metrana.recording.readings import MetricReader
from metrana.recording.values import flatten_results
from metrana.write.control import RunControl, control_of
from metrana.write.episodes.step_block import Source
from metrana.write.gathering.events import MAX_WAITING_VALUES, STEP_WEIGHT, NewEnvironments, OpenAggregates
from metrana.write.gathering.shortcut import NO_SHORTCUT
from metrana.write.gathering.step_backlog import StepBacklog
from metrana.write.run import Run
from metrana.write.sending.writer import Backlog, Writer

Labels = dict[str, str] | None

# The backlogs of recorders that were dropped without `stop`. The garbage collector must not take the writer's lock.
_orphans: list[tuple[weakref.ref[RunControl], Backlog]] = []
_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


class HasOpenEpisodes(Protocol):
    def report_non_finite(self) -> None:
        """Hand over the summaries of open episodes that have had a NaN or an infinity."""


class Recorder:
    """Writes to one run on behalf of an adapter. No method raises over a logging fault, unless `options.strict`.

    Attributes:
        rl_step: The RL step of whatever is recorded next. The adapter keeps it current, and never lowers it.
        guard: For the adapter's own faults too. Pass one in to share its memory of warnings between recorders.
        disabled: Whether the run is disabled. Nothing then does anything, and no metric is even read.
        shortcut: The latest that a `LoopClock` has opened. Any later event ends it.
    """

    _attached_to: Writer | None = None  # the writer that drains the backlog

    def __init__(
        self, run: Run, options: RecordingOptions | None = None, *, rl_step: int = 0, guard: Guard | None = None
    ) -> None:
        self.options = options = options or RecordingOptions()
        self.rl_step = rl_step
        self.success_keys = options.success_keys
        self.guard = guard or Guard(options.strict)
        self.disabled = run.disabled
        self.metrics = [
            MetricReader(name, metric, options.evaluation) for name, metric in (options.metrics or {}).items()
        ]
        self.unseen_info_keys = set(options.info_keys) if isinstance(options.info_keys, dict) else set()
        self.unseen_terms = set(options.terms or ())
        self._channels: dict[Any, Channels] = {}
        self._described: set[str] = set()
        self._reached: int | None = None
        self._has_put = False  # until it has, a signal has nothing to lose
        self.run = run
        self.shortcut = NO_SHORTCUT
        _recorders.add(self)
        self.forget_environments()
        with self.guard.watch("step_every"):
            path = "recording" if options.prefix == "env" else f"recording/{options.prefix}"
            run.log_attributes(path, {"step_every": options.step_every})

    def forget_environments(self, first_slot: int = 0) -> None:
        """Begin anew, as after a rewind. The recorders of the environments so far must not be used again."""
        self.stop()
        options = self.options
        self._env_ids: list[str] = []
        self.environments: weakref.WeakSet[HasOpenEpisodes] = weakref.WeakSet()
        keep = control_of(self.run).keep if options.keep is None else options.keep
        source = Source("An integration", options.evaluation)
        source.has_terms = bool(options.terms)
        self.backlog = StepBacklog(source, as_keep(keep), options.step_every, first_slot, options.total_labels)

    def add_environments(self, env_ids: Sequence[str]) -> int:
        """Give them the next slots, and return the first. Their episodes are numbered on from the run's latest."""
        self.backlog.waiting.append(
            NewEnvironments(env_ids, [episode for _, episode in self.stored_positions(env_ids)])
        )
        self._env_ids += env_ids
        control_of(self.run).note_recorded(env_ids)
        return len(self._env_ids) - len(env_ids)

    def channels(self, labels: Labels = None) -> Channels:
        key = labels and tuple(labels.items())
        if key not in self._channels:
            self._channels[key] = Channels(labels, self.guard, tuple(self.options.record or ()))
        return self._channels[key]

    def put(self, events: Sequence[Any], weight: int = STEP_WEIGHT) -> None:
        """Leave events for the writer, all together. `weight` is about how many values they hold."""
        backlog, writer = self.backlog, self._attached_to
        self.shortcut.room = 0
        backlog.waiting += events
        backlog.weight += weight
        if (
            self.rl_step != self._reached
            or writer is not self.run._control.writer  # as after a fork; `control_of` would be one more call a step
            or writer is None
            or not self._has_put
            or writer.closed
            or backlog.weight > MAX_WAITING_VALUES
            or backlog.faults
        ):
            self._has_put = True
            self.collect(only_if_full=True)

    def collect(self, *, only_if_full: bool = False) -> None:
        """Hand over what waits, and report what the writer could not take."""
        control, backlog = control_of(self.run), self.backlog
        try:
            if (writer := control.for_points() if self._has_put else control.active()) is not self._attached_to:
                self._attached_to = writer
                control.attach(backlog)
                control.before_close(partial(_report_open_episodes, weakref.ref(self)))
                control.note_recorded(self._env_ids)
                while _orphans:
                    owner, orphan = _orphans.pop()
                    (owner() or control).detach(orphan)
            if not only_if_full or backlog.weight > MAX_WAITING_VALUES or control.closed:
                control.collect()
            if self.rl_step != self._reached:
                self._reached = self.rl_step
                control.reach_rl_step(self.rl_step)
        except Exception as error:
            if control.closed or backlog.weight > 2 * MAX_WAITING_VALUES:  # nobody will come for them
                backlog.waiting.clear()
            self._reached = None
            self.guard.report("the steps", error)
        while backlog.faults:
            self.guard.report(*backlog.faults.pop(0))

    def stop(self) -> None:
        """Hand over what waits, and let go of the run. A later step takes it up again, or whichever `run` is then."""
        if self._attached_to is not None:
            control = control_of(self.run)
            try:
                if not control.closed:
                    self.report_non_finite()
                    self.collect()
            finally:
                self._attached_to = self._reached = None
                control.detach(self.backlog)

    def report_non_finite(self) -> None:
        """Call when open episodes may never end. A NaN in an observation often ends the process instead."""
        if control_of(self.run).closed:  # they were reported as it closed
            return
        with self.guard.watch("the summaries"):
            for environment in list(self.environments):
                environment.report_non_finite()

    def put_open_aggregates(self, slots: np.ndarray, so_far: Iterable[tuple[SummaryLayout, Aggregates]]) -> None:
        events = [OpenAggregates(slots, self.rl_step, *one) for one in so_far if one[1].has_non_finite().any()]
        if events:
            self.put(events)

    def __del__(self) -> None:
        if self._attached_to is not None:
            _orphans.append((weakref.ref(control_of(self.run)), self.backlog))

    def log_results(self, results: Mapping[Any, Any], rl_step: int | None = None, *, prefix: str = "") -> None:
        """Store the numbers in a framework's nested results at `ML_STEP`, by default at the current RL step."""
        if self.disabled:
            return
        step, control = self.rl_step if rl_step is None else rl_step, control_of(self.run)
        with self.guard.watch("the results"):
            numbers = flatten_results(results, prefix)
            try:
                if numbers:
                    control.log_results(numbers, step)
            except MetranaValidationError:  # one bad key must not cost the others
                for name, value in numbers.items():
                    with self.guard.watch(f"result {name!r}"):
                        control.log_results({name: value}, step)

    def log_total_env_steps(self, total: int, rl_step: int) -> None:
        """Store a count that the framework keeps. To count here, use `count_steps` or a `LoopClock`."""
        with self.guard.watch(TOTAL_ENV_STEPS):
            control_of(self.run).report_total_steps(total, rl_step, self.options.total_labels)

    def count_steps(self, steps: int, rl_step: int) -> None:
        """Add to `total_env_steps`, for training steps that the adapter has logged with numbers of its own."""
        with self.guard.watch(TOTAL_ENV_STEPS):
            control_of(self.run).count_steps(steps, rl_step, self.options.total_labels)

    def stored_positions(self, env_ids: Sequence[str]) -> list[tuple[int | None, int]]:
        """Each environment's latest RL step in the run, if it has one, and its first unused episode number."""
        with self.guard.watch("the position to resume from"):
            positions = control_of(self.run).last_positions(env_ids)
            return [(rl_step, 0 if episode is None else episode + 1) for rl_step, episode in positions]
        return [(None, 0)] * len(env_ids)

    def describe(self, name: str, metric: MetricReader) -> None:
        """Give the series `name`, which is the metric or one of its entries, the metric's description."""
        if metric.description and name not in self._described:
            self._described.add(name)
            with self.guard.watch(f"the description of {metric.subject}"):
                control_of(self.run).describe(name, metric.description)

    def warn_of_unseen_names(self) -> None:
        """Call when recording ends. Until then, a key that never came may only be a rare one."""
        if self.disabled:
            return
        for option, keys in (("info_keys", self.unseen_info_keys), ("terms", self.unseen_terms)):
            for key in sorted(keys):
                self.guard.warn((option, key), f"{option} names {key!r}, but no step's info had that key.")
        traced = [name for channels in self._channels.values() for name in channels.traced_names()]
        for path in self.options.record or ():
            if not any(is_under(name, path) for name in traced):
                self.guard.warn(("record", path), f"record names {path!r}, but no step had that.")

    def warn_of_unseen_last_step(self, metric: MetricReader) -> None:
        self.guard.warn(
            ("last step", metric.name),
            f"The {metric.subject} is read from a vector that resets an environment within its last step, so each "
            "episode's last step is left out of it. To keep that step, put the value in info and use info_keys.",
        )


def _report_open_episodes(reference: weakref.ref[Recorder]) -> None:
    if (recorder := reference()) is not None and recorder._attached_to is not None:
        recorder.report_non_finite()


def _end_shortcuts() -> None:
    """A forked process has no writer to take them, until a step goes the long way and starts one."""
    for recorder in _recorders:
        recorder.shortcut.room = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_shortcuts)
