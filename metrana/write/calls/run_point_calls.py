"""`log`: the points of a run as a whole, such as a loss."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.attributes import StoredAttribute
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.text import HIDDEN, names_a_password
from metrana.store.records.kind import ENTRY_WEIGHT
from metrana.store.records.run_points import RunPoints
from metrana.write.calls.attribute_calls import log_run_attributes
from metrana.write.calls.buffer import column_bytes, pack_int
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import (
    CheckedLabels,
    as_positions,
    as_timestamps,
    as_values,
    check_labels,
    check_name,
    check_shape,
    named_values,
    split_vectors,
    warn_left_out,
)

_NO_STEPS = range(0)
_PLAIN_FLOATS = frozenset({float, np.float64, np.float32})


class RunSeries:
    """A run-level series, with its highest point so far."""

    def __init__(self, identity: SeriesIdentity, number: int) -> None:
        self.identity = identity
        self.number_bytes = pack_int(number)
        self.step = -1
        self.value: float | None = None
        self.has_read_store = False  # whether `step` takes in what earlier writers stored
        self.last_array_steps = _NO_STEPS  # if the last call gave an array without a step for each value

    def note_call(self, step: int, value: float, array_steps: range = _NO_STEPS) -> None:
        """Take in a call's highest point."""
        self.last_array_steps = array_steps
        if step >= self.step:
            self.step, self.value = step, value


class _SeriesByName:
    def __init__(self) -> None:
        self.by_labels: dict[CheckedLabels, dict[str, RunSeries]] = defaultdict(dict)


def log_run_points(
    calls: Calls,
    metric_name: object,
    value: object,
    step: object,
    labels: object,
    evaluation: object,
    timestamp: object,
    step_is_rl_step: bool,
) -> None:
    """A rewind judges the points by their own step if `step_is_rl_step`, and else by the highest RL step so far."""
    steps = None if step is None else as_positions("step", step)
    logged_at = calls.now()
    times = (logged_at - calls.clock_offset) // 1000 if timestamp is None else as_timestamps(timestamp)
    checked_labels = () if labels is None and evaluation is None else check_labels(labels, evaluation)
    rl_step = None if step_is_rl_step else calls.highest_rl_step
    texts: dict[str, str] = {}
    named = named_values(metric_name, value, texts)
    values = [given if type(given) in _PLAIN_FLOATS else as_values(name, given) for name, given in named]
    is_scalars = _are_scalars(values)
    if (
        not is_scalars
        and isinstance(times, int)
        and not isinstance(steps, np.ndarray)
        and (isinstance(metric_name, Mapping) or isinstance(value, Mapping))
    ):
        named = _without_matrices(split_vectors(named))
        is_scalars = _are_scalars(values := [given for _, given in named])
    attributes = _text_attributes(texts, checked_labels) if texts else None
    series = _series_named(calls, [name for name, _ in named], checked_labels, to_write=True)
    if steps is None:
        _read_highest_points(calls, series)
    if is_scalars and isinstance(times, int) and not isinstance(steps, np.ndarray):
        _log_scalars(calls, series, values, steps, rl_step, times, logged_at)
    else:
        _log_arrays(calls, series, values, steps, rl_step, times, logged_at)
    if attributes:
        log_run_attributes(calls, attributes)


def _are_scalars(values: list[Any]) -> bool:
    return _PLAIN_FLOATS.issuperset(map(type, values)) or not any(map(np.ndim, values))


def _log_scalars(
    calls: Calls,
    series: list[RunSeries],
    values: list[Any],
    step: int | None,
    rl_step: int | None,
    time: int,
    logged_at: int,
) -> None:
    """The usual call, which takes one entry of the buffer however many series it names."""
    if not (count := len(series)):
        return
    steps = [one.step + 1 for one in series] if step is None else [step] * count
    if (highest := max(steps)) > MAX_POSITION:
        raise _past_last_step(series[steps.index(highest)])
    floats = list(map(float, values))
    for one, its_step, value in zip(series, steps, floats, strict=True):
        one.note_call(its_step, value)
    numbers, step_bytes = b"".join([one.number_bytes for one in series]), array("q", steps).tobytes()
    rl_steps = step_bytes if rl_step is None else pack_int(rl_step) * count
    times = pack_int(time) * count, pack_int(logged_at) * count
    calls.add([(RunPoints, ENTRY_WEIGHT + count, numbers, step_bytes, rl_steps, *times, array("d", floats).tobytes())])


def _log_arrays(
    calls: Calls,
    series: list[RunSeries],
    values: list[Any],
    step: int | Ints | None,
    rl_step: int | None,
    time: int | Ints,
    logged_at: int,
) -> None:
    """Each array holds the values of several steps."""
    entries, highest_points = [], []
    for one, given in zip(series, values, strict=True):
        if len(shape := np.shape(given)) > 1:
            name = one.identity.metric
            raise MetranaValidationError(f"the value of {name!r} has shape {list(shape)}; it must be a scalar or 1-D")
        check_shape("step", step, shape, "one for each value")
        check_shape("timestamp", time, shape, "one for each value")
        if not (count := len(points := np.asarray(given, np.float64).ravel())):
            continue
        if isinstance(step, np.ndarray):
            steps, consecutive = step, _NO_STEPS
        else:
            first = one.step + 1 if step is None else step
            steps, consecutive = np.arange(first, first + count), range(first, first + count)
            _refuse_partial_overlap(one, consecutive)
        last = count - 1 - int(steps[::-1].argmax())  # of two values at the highest step, the later is kept
        if steps[last] > MAX_POSITION:
            raise _past_last_step(one)
        step_bytes = steps.tobytes()
        rl_steps = step_bytes if rl_step is None else pack_int(rl_step) * count
        columns = step_bytes, rl_steps, column_bytes(time, count), pack_int(logged_at) * count, points.tobytes()
        entries.append((RunPoints, ENTRY_WEIGHT + count, one.number_bytes * count, *columns))
        highest_points.append((one, int(steps[last]), float(points[last]), consecutive))
    for one, highest_step, value, consecutive in highest_points:
        one.note_call(highest_step, value, consecutive)
    calls.add(entries)


def _refuse_partial_overlap(series: RunSeries, steps: range) -> None:
    """A vector that is logged at each step would overwrite most of its own last values, and give a wrong curve.

    An array that covers all the last one's steps is a correction or a growing history, and replaces them.
    """
    last = series.last_array_steps
    overlaps = len(steps) > 1 and len(last) > 1 and steps.start < last.stop and last.start < steps.stop
    if overlaps and not (steps.start <= last.start and last.stop <= steps.stop):
        raise MetranaValidationError(
            f"the value of {series.identity.key!r} is an array, so it would go to steps {steps[0]} to {steps[-1]}, "
            f"which partly overlap the previous call's steps {last[0]} to {last[-1]}. If it is a vector at one step, "
            "log it in a mapping beside a scalar, or as dict(enumerate(vector)). To replace those points, pass a "
            "step for each value."
        )


def _past_last_step(series: RunSeries) -> MetranaValidationError:
    return MetranaValidationError(f"step of {series.identity.key!r} would pass 2**53")


def _without_matrices(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    if matrices := [repr(name) for name, values in named if type(values) is not float and values.ndim > 1]:
        warn_left_out(matrices, "with no scalar beside it, an array holds the values of several steps and is 1-D.")
        return [(name, values) for name, values in named if np.ndim(values) <= 1]
    return named


def _text_attributes(texts: dict[str, str], labels: CheckedLabels) -> dict[str, StoredAttribute]:
    """A mapping's text as run attributes. They are named as series are, so that two policies' texts stay apart."""
    if reserved := [name for name in texts if name.startswith("sys/")]:
        warn_left_out(list(map(repr, reserved)), "the package keeps the attributes under sys/ itself.")
    by_path = {
        SeriesIdentity(name, Scale.ML_STEP, labels).key: HIDDEN if text and names_a_password(name) else text
        for name, text in texts.items()
        if name not in reserved
    }
    return flatten_attributes(by_path, lenient=True)


def last_point(calls: Calls, metric_name: object, labels: object) -> tuple[int | None, float | None]:
    """A series' highest step and its value, stored or not yet."""
    (series,) = _series_named(calls, [metric_name], check_labels(labels), to_write=False)
    series.has_read_store = False  # another writer may have gone further since
    _read_highest_points(calls, [series])
    return None if series.step < 0 else series.step, series.value


def _read_highest_points(calls: Calls, series: list[RunSeries]) -> None:
    if unread := [one for one in series if not one.has_read_store]:
        for one, point in zip(unread, calls.past.last_points([one.identity for one in unread]), strict=True):
            one.has_read_store = True
            if point and point[0] > one.step:
                one.step, one.value = point


def _series_named(calls: Calls, names: list[Any], labels: CheckedLabels, *, to_write: bool) -> list[RunSeries]:
    by_name = calls.memory(_SeriesByName).by_labels[labels]
    try:
        return list(map(by_name.__getitem__, names))
    except (KeyError, TypeError):
        checked = [check_name("metric_name", name) for name in names]
    if to_write:
        calls.past.before_run_points([SeriesIdentity(name, Scale.ML_STEP, labels) for name in checked])
    for name in checked:
        if name not in by_name:
            identity = SeriesIdentity(name, Scale.ML_STEP, labels)
            calls.limit.admit(identity)
            calls.buffer.names.run_series.append(identity)
            by_name[name] = RunSeries(identity, len(calls.buffer.names.run_series) - 1)
    return [by_name[name] for name in checked]
