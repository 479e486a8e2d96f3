"""`log`: run-level points."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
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
    warn_caller,
)


class RunSeries:
    """A run-level series, with its highest point."""

    def __init__(self, identity: SeriesIdentity, number: int) -> None:
        self.identity = identity
        self.number_bytes = pack_int(number)
        self.step = -1
        self.value: float | None = None
        self.resumed = False
        self.spilt_over = range(0)  # the later steps of the last array that was given only its first

    def reach(self, step: int, value: float) -> None:
        if step >= self.step:
            self.step, self.value = step, value


_Named = list[tuple[RunSeries, Any]]


class _Known:
    def __init__(self) -> None:
        self.by_identity: dict[SeriesIdentity, RunSeries] = {}
        self.by_arguments: dict[Any, dict[str, RunSeries]] = defaultdict(dict)  # by the labels, then by the name


def log_run_points(
    calls: Calls, metric_name: Any, value: Any, step: Any, labels: Any, evaluation: Any, timestamp: Any, own_step: bool
) -> None:
    given_step = None if step is None else as_positions("step", step)
    logged_at = calls.now()
    now = (logged_at - calls.clock_offset) // 1000 if timestamp is None else as_timestamps(timestamp)
    given = named_values(metric_name, value)
    series_named = _run_series(calls, [name for name, _ in given], labels, evaluation)
    named: _Named = [
        (series, one if type(one) is float else as_values(name, one))
        for series, (name, one) in zip(series_named, given, strict=True)
    ]
    if step is None:
        _resume(calls, series_named)
    if isinstance(now, int) and not isinstance(given_step, np.ndarray):
        if all(type(one) is float or not one.ndim for _, one in named):
            _log_scalars(calls, named, given_step, now, logged_at, own_step)
            return
        if isinstance(metric_name, Mapping) or isinstance(value, Mapping):
            named = _without_tables(named)
        _warn_of_spills(named, given_step)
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


def _log_scalars(calls: Calls, named: _Named, step: int | None, now: int, logged_at: int, own_step: bool) -> None:
    """The usual call, in one entry however many series it names."""
    if not (count := len(named)):
        return
    steps = [series.step + 1 for series, _ in named] if step is None else [step] * count
    if (highest := max(steps)) > MAX_POSITION:
        raise MetranaValidationError(f"step of {named[steps.index(highest)][0].identity.key!r} would pass 2**53")
    values = [float(value) for _, value in named]
    for (series, _), own, value in zip(named, steps, values, strict=True):
        series.reach(own, value)
    numbers, step_bytes = b"".join([series.number_bytes for series, _ in named]), array("q", steps).tobytes()
    by = step_bytes if own_step or calls.highest_rl_step is None else pack_int(calls.highest_rl_step) * count
    times = pack_int(now) * count, pack_int(logged_at) * count
    calls.add([(RunPoints, ENTRY_WEIGHT + count, numbers, step_bytes, by, *times, array("d", values).tobytes())])


def _without_tables(named: _Named) -> _Named:
    if tables := [series.identity.metric for series, values in named if np.ndim(values) > 1]:
        warn_caller(
            f"left out {', '.join(map(repr, tables[:3]))}: a run-level value is a scalar or 1-D. "
            "The call's other entries are stored.",
            depth=1,
        )
    return [(series, values) for series, values in named if np.ndim(values) <= 1]


def _warn_of_spills(named: _Named, step: int | None) -> None:
    """An array is several steps' values. One beside a scalar, or over the last one's steps, was meant as a vector."""
    has_scalars = not all(np.ndim(values) for _, values in named)
    for series, values in named:
        if np.ndim(values) != 1 or len(values) < 2:
            continue
        if has_scalars or (step is not None and step in series.spilt_over):
            warn_caller(
                f"{series.identity.metric!r} is an array, so its values go to consecutive steps, where later calls "
                "replace them. If it is a vector at one step, log its mean, or give each part a name.",
                depth=1,
            )
        series.spilt_over = range(0) if step is None else range(step + 1, step + len(values))


def last_point(calls: Calls, metric_name: Any, labels: Any) -> tuple[int | None, float | None]:
    """A series' highest step and its value, stored or not yet."""
    (series,) = _run_series(calls, [metric_name], labels, None)
    series.resumed = False
    _resume(calls, [series])
    return None if series.step < 0 else series.step, series.value


def _resume(calls: Calls, wanted: list[RunSeries]) -> None:
    if unread := [series for series in wanted if not series.resumed]:
        for series, point in zip(unread, calls.past.last_points([series.identity for series in unread]), strict=True):
            series.resumed = True
            if point and point[0] > series.step:
                series.reach(*point)


def _run_series(calls: Calls, names: list[Any], labels: Any, evaluation: Any) -> list[RunSeries]:
    known = calls.memory(_Known)
    try:
        by_name = known.by_arguments[evaluation, labels if labels is None else (*labels.items(),)]
        return list(map(by_name.__getitem__, names))
    except (KeyError, TypeError, AttributeError):
        identities = [series_identity(name, Scale.ML_STEP, labels, evaluation) for name in names]
    for identity in identities:
        if identity not in known.by_identity:
            calls.limit.admit(identity)
            calls.buffer.names.run_series.append(identity)
            known.by_identity[identity] = RunSeries(identity, len(calls.buffer.names.run_series) - 1)
        by_name[identity.metric] = known.by_identity[identity]
    return [known.by_identity[identity] for identity in identities]
