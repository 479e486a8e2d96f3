"""Recording many environments at once, with array operations in place of a loop over them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from metrana.recording.attributes import AttributeLog
from metrana.recording.columns import Column, Fault, as_batched_info, columns, look_up_batched, masked_items
from metrana.recording.episode_metrics import EpisodeMetric, log_reduction
from metrana.recording.history import History
from metrana.recording.infos import FOLDS, PLUMBING
from metrana.recording.metric_reading import Failed, MetricReader
from metrana.recording.recorder import Labels, Recorder
from metrana.recording.values import as_floats


class _BatchedMetric:
    """A metric that is read from the whole vector."""

    def __init__(self, metric: MetricReader, size: int) -> None:
        self.metric = metric
        self.history = History(size)
        self.incomplete = np.zeros(size, dtype=bool)
        self.reported = np.zeros(size, dtype=bool)


class VectorRecorder:
    """Records as an `EnvironmentRecorder` for each environment would. Masks are boolean arrays of environments.

    `probed` names the metrics whose readings come from each sub-environment. The others are read from the vector.

    Attributes:
        running: The environments that are in an episode. The steps of the others are ignored.
    """

    def __init__(self, recorder: Recorder, env_ids: Sequence[str], probed: Iterable[str] = ()) -> None:
        size = self._size = len(env_ids)
        self.running = np.zeros(size, dtype=bool)
        self._recorder = recorder
        self._ids = tuple(env_ids)
        self._id_array = np.array(env_ids, dtype=object)
        self._episodes = np.array([recorder.stored_position(env_id)[1] for env_id in env_ids], dtype=np.int64)
        self._lengths = np.zeros(size, dtype=np.int64)
        self._keep = np.ones(size, dtype=bool)
        self._returns = np.zeros(size)
        self._spoiled: dict[str | None, np.ndarray] = {}  # for an info key, or None for the reward: who lacks a step
        self._folds: dict[str, tuple[str, np.ndarray, np.ndarray]] = {}  # series: key, values so far, counts
        self._info_keys: Any = recorder.options.info_keys
        self._attributes = AttributeLog(recorder)
        self._batched = [_BatchedMetric(metric, size) for metric in recorder.metrics if metric.name not in probed]
        self._probed = [
            [EpisodeMetric(recorder, metric, env_id) for env_id in env_ids]
            for metric in recorder.metrics
            if metric.name in probed
        ]

    def reset(self, mask: np.ndarray, attributes: Sequence[Mapping[str, Any] | Failed | None] | None = None) -> None:
        """Begin an episode in these environments, abandoning any that run. `attributes` has an entry for each."""
        slots = np.flatnonzero(mask)
        self._episodes[slots] += self._lengths[slots] > 0  # a reset that no step followed uses up no number
        self._lengths[slots] = 0
        self._returns[slots] = 0.0
        self._keep[slots] = (self._episodes[slots] + slots) % self._recorder.options.step_every == 0
        self.running[slots] = True
        for spoiled in self._spoiled.values():
            spoiled[slots] = False
        for _, _, counts in self._folds.values():
            counts[slots] = 0
        for batched in self._batched:
            batched.history.clear(slots)
            batched.incomplete[slots] = batched.reported[slots] = False
        for trackers in self._probed:
            for slot in slots:
                trackers[slot].clear()
        if attributes is not None:
            for slot, own in zip(slots, attributes, strict=True):
                self._attributes.update(self._ids[slot], int(self._episodes[slot]), {}, own)

    def step(self, mask: np.ndarray, rewards: Any) -> None:
        """Record a step of these running environments. Its infos and metrics follow, then `end`."""
        self._lengths += mask
        try:
            values = as_floats(rewards).reshape(self._size)
        except Exception as error:
            self._spoil(None, "the reward", [Fault(error, mask)])
        else:
            with np.errstate(all="ignore"):  # a diverged return is data, not our warning to give
                np.add(self._returns, values, out=self._returns, where=mask)
            self._log_step(Column("reward", values, mask))

    def add_info(self, mask: np.ndarray, info: Any) -> None:
        if not self._info_keys or not mask.any():
            return
        info = as_batched_info(info, self._size)
        if self._info_keys is True:
            for key, value, own in masked_items(info, mask):
                if key not in PLUMBING:
                    for column in columns(f"info/{key}", value, own, None):
                        self._log_step(column)
            return
        for key, reduction in self._info_keys.items():
            faults: list[Fault] = []
            value, own = look_up_batched(info, key, mask)
            if value is not None:
                self._recorder.unseen_info_keys.discard(key)
            for column in columns(f"info/{key}", value, own, faults):
                self._log_step(column)
                if reduction:
                    self._fold(key, reduction, column)
            self._spoil(key, f"info key {key!r}", faults)

    def add_metrics(self, mask: np.ndarray, env: Any) -> None:
        """Read the metrics that are not probed. `mask` leaves out the environments that have been reset since."""
        for batched in self._batched:
            metric = batched.metric
            value = metric.read(env)
            faults: list[Fault] = []
            if not isinstance(value, Failed):
                for column in columns(metric.name, value, mask, faults):
                    self._log_step(column, metric.labels)
                    self._recorder.describe(column.name, metric)
                value = self._remember(batched, value, mask)
            if isinstance(value, Failed):
                batched.incomplete |= mask
                self._recorder.guard.report(metric.subject, value.error)
            for fault in faults:
                batched.reported[fault.slots] = True
                self._recorder.guard.report(metric.subject, fault.error)

    def add_readings(self, mask: np.ndarray, readings: Sequence[Mapping[str, Any]]) -> None:
        """Take the probed metrics' values, from a mapping for each environment."""
        for trackers in self._probed:
            for slot in np.flatnonzero(mask).tolist():
                value = readings[slot].get(trackers[slot].metric.name)
                trackers[slot].add(value, int(self._episodes[slot]), int(self._lengths[slot]) - 1, self._keep[slot])

    def end(self, mask: np.ndarray, truncated: np.ndarray) -> None:
        """End the episodes of these environments, after their last step."""
        self.running &= ~mask
        self._log_episode("episode_reward", self._returns, self._unspoiled(None, mask))
        self._log_episode("episode_length", self._lengths, mask)
        self._log_episode("episode_truncated", truncated, mask)
        for name, (key, values, counts) in self._folds.items():
            reduced = values / np.maximum(counts, 1) if self._info_keys[key] == "mean" else values
            self._log_episode(name, reduced, self._unspoiled(key, mask) & (counts > 0))
        for batched in self._batched:
            for slot in np.flatnonzero(mask & ~batched.incomplete):
                if readings := batched.history.readings(int(slot)):
                    episode, quiet = int(self._episodes[slot]), batched.reported[slot]
                    log_reduction(self._recorder, batched.metric, readings, self._ids[slot], episode, quiet=quiet)
        for trackers in self._probed:
            for slot in np.flatnonzero(mask):
                trackers[slot].end(int(self._episodes[slot]))

    def _remember(self, batched: _BatchedMetric, value: Any, mask: np.ndarray) -> Failed | None:
        if not batched.metric.reduces or value is None:
            return None
        try:
            if batched.metric.needs_history:
                batched.history.put(value, mask, self._lengths - 1)
            else:
                batched.history.clear(mask)
                batched.history.put(value, mask, np.zeros_like(self._lengths))
        except Exception as error:
            return Failed(error)
        return None

    def _fold(self, key: str, reduction: str, column: Column) -> None:
        if column.name not in self._folds:
            self._folds[column.name] = key, np.zeros(self._size), np.zeros(self._size, dtype=np.int64)
        _, values, counts = self._folds[column.name]
        with np.errstate(all="ignore"):
            folded = np.where(counts > 0, FOLDS[reduction](values, column.values), column.values)
        np.copyto(values, folded, where=column.mask)
        counts += column.mask

    def _spoil(self, key: str | None, subject: str, faults: list[Fault]) -> None:
        for fault in faults:
            self._spoiled.setdefault(key, np.zeros(self._size, dtype=bool))[fault.slots] = True
        for fault in faults:
            self._recorder.guard.report(subject, fault.error)

    def _unspoiled(self, key: str | None, mask: np.ndarray) -> np.ndarray:
        return mask & ~self._spoiled[key] if key in self._spoiled else mask

    def _log_step(self, column: Column, labels: Labels = None) -> None:
        name, values, mask = column
        (slots,) = (mask & self._keep).nonzero()
        if len(slots) == self._size:
            self._recorder.log_step(name, values, self._ids, self._episodes, self._lengths - 1, labels)
        elif len(slots):
            ids = self._id_array[slots].tolist()
            self._recorder.log_step(name, values[slots], ids, self._episodes[slots], self._lengths[slots] - 1, labels)

    def _log_episode(self, name: str, values: np.ndarray, mask: np.ndarray) -> None:
        (slots,) = mask.nonzero()
        if len(slots):
            self._recorder.log_episode(name, values[slots], self._id_array[slots].tolist(), self._episodes[slots])
