"""The metrics of one environment's current episode."""

from typing import Any

from metrana.recording.metric_reading import Failed, MetricReader
from metrana.recording.recorder import Recorder
from metrana.recording.values import entries, is_absent


class EpisodeMetric:
    """Stores one metric's readings as they come, and their reduction at the end."""

    def __init__(self, recorder: Recorder, metric: MetricReader, env_id: str) -> None:
        self.metric = metric
        self._recorder = recorder
        self._env_id = env_id
        self.clear()

    def clear(self) -> None:
        self._values: list[Any] = []
        self._incomplete = False
        self._reported = False

    def add(self, value: Any, episode: int, env_step: int, keep: bool) -> None:
        recorder, metric = self._recorder, self.metric
        if is_absent(value):
            return
        if isinstance(value, Failed):
            self._incomplete = True  # a sum or a mean that lacks a step would be a wrong number
            recorder.guard.report(metric.subject, value.error)
            return
        if not metric.needs_history:
            self._values = [value]
        elif metric.reduces:
            self._values.append(value)
        faults: list[Exception] = []
        numbers = entries(metric.name, value, faults)
        if keep:
            for name, number in numbers.items():
                recorder.log_step(name, number, self._env_id, episode, env_step, metric.labels)
                recorder.describe(name, metric)
        for fault in faults:
            self._reported = True
            recorder.guard.report(metric.subject, fault)

    def end(self, episode: int) -> None:
        if self._values and not self._incomplete:
            # Values that are not numbers may still reduce to one. If they do not, that is no second fault.
            log_reduction(self._recorder, self.metric, self._values, self._env_id, episode, quiet=self._reported)
        self.clear()


def log_reduction(
    recorder: Recorder, metric: MetricReader, values: list[Any], env_id: str, episode: int, *, quiet: bool = False
) -> None:
    faults: list[Exception] = []
    try:
        numbers = entries(metric.name, metric.reduce(values), faults)
    except Exception as error:
        numbers, faults = {}, [error]
    for name, number in numbers.items():
        recorder.log_episode(name, number, env_id, episode, metric.labels)
        recorder.describe(name, metric)
    if faults and not quiet:
        recorder.guard.report(metric.subject, faults[0])
