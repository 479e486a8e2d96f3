"""`log`: run-level points."""

from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.kind import ENTRY_WEIGHT
from metrana.store.records.run_points import RunPoints
from metrana.write.calls.buffer import column_bytes, pack_float, pack_int
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import (
    as_positions,
    as_timestamps,
    as_values,
    check_shape,
    named_values,
    series_identity,
)


class RunSeries:
    """A run-level series, with its highest point."""

    def __init__(self, identity: SeriesIdentity, number: int) -> None:
        self.identity = identity
        self.number_bytes = pack_int(number)
        self.step = -1
        self.value: float | None = None
        self.resumed = False

    def reach(self, step: int, value: float) -> None:
        if step >= self.step:
            self.step, self.value = step, value


class _Known(dict[Any, RunSeries]):
    """By identity, and by the arguments that named it."""


def log_run_points(
    calls: Calls, metric_name: Any, value: Any, step: Any, labels: Any, evaluation: Any, timestamp: Any, own_step: bool
) -> None:
    given_step = None if step is None else as_positions("step", step)
    logged_at = calls.now()
    now = (logged_at - calls.clock_offset) // 1000 if timestamp is None else as_timestamps(timestamp)
    named: list[tuple[RunSeries, Any]] = [
        (_run_series(calls, name, labels, evaluation), given if type(given) is float else as_values(name, given))
        for name, given in named_values(metric_name, value)
    ]
    if step is None:
        _resume(calls, [series for series, _ in named])
    entries, reached = [], []
    for series, values in named:
        shape = () if type(values) is float else values.shape
        if len(shape) > 1:
            name = series.identity.metric
            raise MetranaValidationError(f"the value of {name!r} has shape {list(shape)}; it must be a scalar or 1-D")
        check_shape("step", given_step, shape, "one for each value")
        check_shape("timestamp", now, shape, "one for each value")
        steps: Any = series.step + 1 if given_step is None else given_step
        if not shape:
            count, highest, data = 1, (steps, float(values)), pack_float(values)
        elif count := shape[0]:
            steps = np.arange(steps, steps + count) if isinstance(steps, int) else steps
            at = count - 1 - int(steps[::-1].argmax())
            highest, data = (int(steps[at]), float(values[at])), values.tobytes()
        else:
            continue
        if highest[0] > MAX_POSITION:
            raise MetranaValidationError(f"step of {series.identity.key!r} would pass 2**53")
        step_bytes = column_bytes(steps, count)
        by = step_bytes if own_step or calls.highest_rl_step is None else pack_int(calls.highest_rl_step) * count
        times = column_bytes(now, count), pack_int(logged_at) * count
        entries.append((RunPoints, ENTRY_WEIGHT + count, series.number_bytes * count, step_bytes, by, *times, data))
        reached.append((series, highest))
    for series, highest in reached:
        series.reach(*highest)
    calls.add(entries)


def last_point(calls: Calls, metric_name: Any, labels: Any) -> tuple[int | None, float | None]:
    """A series' highest step and its value, stored or not yet."""
    series = _run_series(calls, metric_name, labels, None)
    series.resumed = False
    _resume(calls, [series])
    return None if series.step < 0 else series.step, series.value


def _resume(calls: Calls, wanted: list[RunSeries]) -> None:
    if unread := [series for series in wanted if not series.resumed]:
        for series, point in zip(unread, calls.past.last_points([series.identity for series in unread]), strict=True):
            series.resumed = True
            if point and point[0] > series.step:
                series.reach(*point)


def _run_series(calls: Calls, metric_name: Any, labels: Any, evaluation: Any) -> RunSeries:
    known = calls.memory(_Known)
    try:
        key = (metric_name, evaluation, labels if labels is None else (*labels.items(),))
        return known[key]
    except (KeyError, TypeError, AttributeError):
        identity = series_identity(metric_name, Scale.ML_STEP, labels, evaluation)
    if identity not in known:
        calls.limit.admit(identity)
        calls.buffer.names.run_series.append(identity)
        known[identity] = RunSeries(identity, len(calls.buffer.names.run_series) - 1)
    known[key] = known[identity]
    return known[identity]
