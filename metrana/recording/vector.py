"""Recording many environments at once, with array operations in place of a loop over them."""

from collections.abc import Iterable, Mapping, Sequence
from time import time_ns
from typing import Any, NamedTuple

import numpy as np

from metrana.recording.batches import Column, Fault, as_batched_info, columns, look_up_batched, masked_items
from metrana.recording.channels import REWARD, term_subject
from metrana.recording.episode_metrics import EpisodeMetric, metric_points, reduction
from metrana.recording.history import History
from metrana.recording.readings import ATTRIBUTES_SUBJECT, Failed, MetricReader
from metrana.recording.recorder import Recorder
from metrana.recording.summaries import VectorSummaries, bounds_of
from metrana.recording.values import VECTOR_INFO_KEYS, as_floats, snapshot
from metrana.write.episodes.step_block import Channel, Result
from metrana.write.gathering.events import (
    STEP_WEIGHT,
    EpisodeEnd,
    EpisodeStart,
    NoResults,
    ReducedEpisodes,
    Restart,
    VectorStep,
)


class Actions(NamedTuple):
    """Copies of one step's actions."""

    traced: Mapping[Channel, np.ndarray] = {}
    summarised: Mapping[str, Any] = {}


class _BatchedMetric:
    """A metric that is read from the whole vector."""

    def __init__(self, metric: MetricReader, size: int) -> None:
        self.metric = metric
        self.history = History(size)
        self.incomplete = np.zeros(size, dtype=bool)
        self.reported = np.zeros(size, dtype=bool)


class VectorRecorder:
    """Records as an `EnvironmentRecorder` for each environment would. It needs a `Recorder` to itself.

    A step is `step`, then any of the `add` methods, then `finish`. Masks are boolean arrays of environments, which
    the caller must not change afterwards. `probed` names the metrics whose readings come from each sub-environment.
    The others are read from the vector.

    Attributes:
        running: The environments that are in an episode. Only they may step.
        summaries: None if the options ask for none.
    """

    def __init__(self, recorder: Recorder, env_ids: Sequence[str], probed: Iterable[str] = ()) -> None:
        size = self._size = len(env_ids)
        recorder.add_environments(env_ids)
        self.running = np.zeros(size, dtype=bool)
        self.summaries = VectorSummaries(size) if recorder.options.summaries else None
        self._spaces: tuple[Any, Any] = None, None
        self._seen: dict[Channel, np.ndarray] = {}  # the observations that `summaries` has left to the engine
        self._has_seen = np.zeros(size, dtype=bool)  # whose latest observations it has counted
        recorder.environments.add(self)
        self._recorder = recorder
        self._channels = recorder.channels()
        self._stepped = self.running
        self._values: dict[Channel, tuple[np.ndarray, np.ndarray]] = {}
        self._observed: dict[Channel, np.ndarray] = {}
        self._openings: list[EpisodeStart] = []
        self._info_keys: Any = recorder.options.info_keys
        self._batched = [_BatchedMetric(metric, size) for metric in recorder.metrics if metric.name not in probed]
        self._probed = [
            [EpisodeMetric(recorder, metric) for _ in env_ids] for metric in recorder.metrics if metric.name in probed
        ]

    @property
    def spaces(self) -> tuple[Any, Any]:
        """One environment's observation space and action space, if they are known."""
        return self._spaces

    @spaces.setter
    def spaces(self, spaces: tuple[Any, Any]) -> None:
        self._spaces = spaces
        if self.summaries is not None:
            with self._recorder.guard.watch("the action bounds"):
                self.summaries.bounds = bounds_of(spaces[1])

    def reset(self, mask: np.ndarray, attributes: Mapping[str, Any] | Failed | None = None, starts: Any = None) -> None:
        """Begin an episode in these environments, abandoning any that run.

        Args:
            attributes: By path, a value for each of them.
            starts: For each of them, what `describe_reset` gave just before this reset.
        """
        (slots,) = mask.nonzero()
        self.abandon(mask)
        self.running |= mask
        for batched in self._batched:
            batched.history.clear(slots)
            batched.incomplete[slots] = batched.reported[slots] = False
        for each in self._probed:
            for slot in slots:
                each[slot].clear()
        if attributes is not None or starts is not None:
            self._openings.append(EpisodeStart(slots, {} if isinstance(attributes, Failed) else attributes, starts))
        if isinstance(attributes, Failed):
            self._recorder.guard.report(ATTRIBUTES_SUBJECT, attributes.error)

    def abandon(self, mask: Any = True) -> None:
        """Drop these environments' episodes without beginning others, as when some of their steps could not be seen."""
        (slots,) = (self.running & mask).nonzero()
        if len(slots):
            if self.summaries is not None:
                self._report_non_finite(slots)
                self.summaries.take(slots)
            self.running[slots] = self._has_seen[slots] = False
            self._recorder.put((Restart(slots),))

    def withhold_results(self, mask: np.ndarray) -> None:
        """These environments' running episodes keep their steps and traces, and get no results."""
        (slots,) = (self.running & mask).nonzero()
        if len(slots):
            self._recorder.put((NoResults(slots),))

    def observe(self, observations: Any, on_device: Any = None) -> None:
        """Note what the next actions will be chosen from: after a reset, and after each `finish`.

        `on_device` is summarised in their place, where only what is traced has been copied to the host.
        """
        if self._recorder.options.record:
            self._observed = self._batched_traces("observation", observations, self._spaces[0])
        if self.summaries is not None:
            parts = self.summaries.parts(
                "observation", observations if on_device is None else on_device, self._spaces[0]
            )
            self._seen = self.summaries.add(parts, self.running & ~self._has_seen)
            self._has_seen = self.running.copy()

    def copy_actions(self, actions: Any, on_device: Any = None) -> Actions:
        traced = self._batched_traces("action", actions, self._spaces[1]) if self._recorder.options.record else {}
        if self.summaries is None:
            return Actions(traced)
        parts = self.summaries.parts("action", actions if on_device is None else on_device, self._spaces[1])
        return Actions(traced, {name: snapshot(part) for name, part in parts.items()})

    def report_non_finite(self) -> None:
        self._report_non_finite(np.flatnonzero(self.running))

    def step(self, mask: np.ndarray, rewards: Any, actions: Actions | None = None) -> None:
        """Begin a step of these running environments. `actions` is what `copy_actions` gave before they took it."""
        self._stepped, self._values = mask, {}
        try:
            self._values[self._channels.reward] = np.array(as_floats(rewards)).reshape(self._size), mask
        except Exception as error:
            self._withhold_result(REWARD, [Fault(error, mask)])
        if self.summaries is None and not self._recorder.options.record:
            return
        arrays = {**self._observed, **self._seen, **(actions.traced if actions else {})}
        if self.summaries is not None:
            arrays |= self.summaries.add(actions.summarised if actions else {}, mask)
            self._seen, self._has_seen = {}, self._has_seen & ~mask
            if self.summaries.bounds and not (backlog := self._recorder.backlog).bounds:
                backlog.bounds = {Result(name): pair for name, pair in self.summaries.bounds.items()}
        for channel, array in arrays.items():
            self._values[channel] = array, mask

    def add(self, channel: Channel, values: np.ndarray, present: np.ndarray) -> None:
        """Give the step one channel's values, which the caller must not change afterwards."""
        if channel in self._values:  # other environments' part, from another `info`
            earlier, had = self._values[channel]
            values, present = np.where(present, values, earlier), present | had
        self._values[channel] = values, present

    def add_info(self, mask: np.ndarray, info: Any) -> None:
        """Take `info_keys` and `terms` for these environments, from a batched `info` or a list of them."""
        if not mask.any():
            return
        recorder, channels = self._recorder, self._channels
        info = as_batched_info(info, self._size)
        for key, value, has_key in masked_items(info, mask) if self._info_keys is True else ():
            if key not in VECTOR_INFO_KEYS:
                for name, values, present in columns(f"info/{key}", value, has_key, None):
                    self.add(channels.series(name), values, present)
        for key, how in () if self._info_keys is True else self._info_keys.items():
            subject = f"info key {key!r}"
            for column in self._look_up(f"info/{key}", info, key, mask, subject, recorder.unseen_info_keys):
                self.add(channels.series(column.name, how, subject), column.values, column.mask)
        for key in recorder.options.terms or ():
            for column in self._look_up(key, info, key, mask, term_subject(key), recorder.unseen_terms):
                self.add(channels.term(key, column.name), column.values, column.mask)

    def add_success(self, ended: np.ndarray, info: Any) -> None:
        """Take the success of the episodes that this step ends, from a batched `info` or a list of them."""
        info = as_batched_info(info, self._size)
        for key in self._recorder.success_keys:
            value, has_key = look_up_batched(info, key, ended)
            for name, values, present in () if value is None else columns(key, value, has_key, []):
                if name == key:
                    self.add(self._channels.result(key), values, present)

    def add_metrics(self, mask: np.ndarray, env: Any) -> None:
        """Read the metrics that are not probed. `mask` leaves out the environments that have been reset since."""
        for batched in self._batched:
            metric = batched.metric
            value = metric.read(env)
            faults: list[Fault] = []
            if not isinstance(value, Failed):
                named = {name: (values, present) for name, values, present in columns(metric.name, value, mask, faults)}
                self._values |= metric_points(self._recorder, metric, named)
                try:
                    if metric.reduces and value is not None:
                        batched.history.add(value, mask, only_the_last=not metric.needs_history)
                except Exception as error:
                    value = Failed(error)
            if isinstance(value, Failed):
                batched.incomplete |= mask
                self._recorder.guard.report(metric.subject, value.error)
            for fault in faults:
                batched.reported[fault.slots] = True
                self._recorder.guard.report(metric.subject, fault.error)

    def add_readings(self, mask: np.ndarray, readings: Sequence[Mapping[str, Any]]) -> None:
        """Take the probed metrics' values, from a mapping for each environment."""
        for each in self._probed:
            for slot in np.flatnonzero(mask).tolist():
                for channel, number in each[slot].add(readings[slot].get(each[slot].metric.name)).items():
                    if channel not in self._values:
                        self._values[channel] = np.zeros(self._size), np.zeros(self._size, dtype=bool)
                    self._values[channel][0][slot], self._values[channel][1][slot] = number, True

    def finish(self, terminated: np.ndarray, truncated: np.ndarray, finals: Mapping[int, Any] | None = None) -> None:
        """End the step, and the episodes that it ended. `finals` has their last observations, by slot."""
        recorder, stepped, values = self._recorder, self._stepped, self._values
        for channel in self._channels.terms.values():
            term, present = values.get(channel) or (np.zeros(self._size, np.float32), stepped)
            term = term if term.dtype.kind == "f" else term.astype(np.float64)
            values[channel] = term if present is stepped else np.where(present, term, 0), stepped
        time, done = time_ns() // 1_000_000, (terminated | truncated) & stepped
        events: list[Any] = [
            VectorStep(recorder.rl_step, time, stepped, terminated, truncated, values),
            *self._openings,
        ]
        for slot in np.flatnonzero(done).tolist() if recorder.metrics or finals else ():
            final = self._channels.traces("observation", (finals or {}).get(slot), self._spaces[0])
            events.append(EpisodeEnd(slot, not terminated[slot], recorder.rl_step, time, self._reductions(slot), final))
        if self.summaries is not None and (reduced := self.summaries.take(done.nonzero()[0]) if done.any() else ()):
            events.append(ReducedEpisodes(reduced))
        self.running, self._openings = self.running & ~done, []
        weight = 0
        for array, _ in values.values():  # quicker than `sum`, for the usual single array
            weight += max(array.size, array.nbytes // 8) + 8
        recorder.put(events, STEP_WEIGHT + max(weight, self._size))

    def _report_non_finite(self, slots: np.ndarray) -> None:
        if self.summaries is not None and len(slots):
            self._recorder.put_open_aggregates(slots, self.summaries.so_far(slots, self._seen))

    def _reductions(self, slot: int) -> dict[Channel, float]:
        results: dict[Channel, float] = {}
        for batched in self._batched:
            if not batched.incomplete[slot] and (readings := batched.history.readings(slot)):
                results |= reduction(self._recorder, batched.metric, readings, quiet=batched.reported[slot])
        for each in self._probed:
            results |= each[slot].end()
        return results

    def _batched_traces(self, root: str, value: Any, space: Any) -> dict[Channel, np.ndarray]:
        traces = self._channels.traces(root, value, space)
        for channel in [channel for channel, array in traces.items() if array.shape[:1] != (self._size,)]:
            problem = f"its shape {traces.pop(channel).shape} has no leading axis of {self._size} environments"
            self._recorder.guard.report(f"trace {channel.name!r}", ValueError(problem))
        return traces

    def _look_up(self, name: str, info: Any, key: str, mask: Any, subject: str, unseen: set[str]) -> list[Column]:
        value, has_key = look_up_batched(info, key, mask)
        if value is not None:
            unseen.discard(key)
        faults: list[Fault] = []
        series = list(columns(name, value, has_key, faults))
        self._withhold_result(subject, faults)
        return series

    def _withhold_result(self, subject: str, faults: list[Fault]) -> None:
        for fault in faults:
            affected = np.zeros(self._size, dtype=bool)
            affected[fault.slots] = True
            self.add(self._channels.fault(subject), affected, affected)
            self._recorder.guard.report(subject, fault.error)
