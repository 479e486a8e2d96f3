"""The metrics of one environment's current episode."""

from typing import Any

from metrana.recording.readings import Failed, MetricReader
from metrana.recording.recorder import Recorder
from metrana.recording.values import entries, is_absent
from metrana.write.episodes.step_block import Channel


class EpisodeMetric:
    """Turns one metric's readings into numbers as they come, and keeps them for their reduction."""

    def __init__(self, recorder: Recorder, metric: MetricReader) -> None:
        self.metric = metric
        self._recorder = recorder
        self.clear()

    def clear(self) -> None:
        self._values: list[Any] = []
        self._incomplete = False
        self._reported = False

    def add(self, value: Any) -> dict[Channel, float]:
        """The step's points."""
        recorder, metric = self._recorder, self.metric
        if is_absent(value):
            return {}
        if isinstance(value, Failed):
            self._incomplete = True  # a sum or a mean that lacks a step would be a wrong number
            recorder.guard.report(metric.subject, value.error)
            return {}
        if not metric.needs_history:
            self._values = [value]
        elif metric.reduces:
            self._values.append(value)
        faults: list[Exception] = []
        numbers = entries(metric.name, value, faults)
        for fault in faults:
            self._reported = True
            recorder.guard.report(metric.subject, fault)
        return metric_points(recorder, metric, numbers)

    def end(self) -> dict[Channel, float]:
        """The episode's points."""
        values, incomplete, reported = self._values, self._incomplete, self._reported
        self.clear()
        # Values that are not numbers may still reduce to one. If they do not, that is no second fault.
        return reduction(self._recorder, self.metric, values, quiet=reported) if values and not incomplete else {}


def reduction(recorder: Recorder, metric: MetricReader, values: list[Any], *, quiet: bool) -> dict[Channel, float]:
    faults: list[Exception] = []
    try:
        numbers = entries(metric.name, metric.reduce(values), faults)
    except Exception as error:
        numbers, faults = {}, [error]
    if faults and not quiet:
        recorder.guard.report(metric.subject, faults[0])
    return metric_points(recorder, metric, numbers)


def metric_points(recorder: Recorder, metric: MetricReader, numbers: dict[str, Any]) -> dict[Channel, Any]:
    channels = recorder.channels(metric.labels)
    for name in numbers if metric.description else ():
        recorder.describe(name, metric)
    return {channels.series(name): number for name, number in numbers.items()}
