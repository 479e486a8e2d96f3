"""Checks of a logging call's arguments. Each error names the argument."""

import math
import numbers
import reprlib
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.model.limits import MAX_LABELS, MAX_NAME_LENGTH, MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.model.text import is_storable

DEFAULT_ENVIRONMENT = "default"

_NUMBERS = frozenset({float, np.float64, np.float32, bool})
_LATEST_TIMESTAMP = 9_000_000_000_000  # in the year 2255; pandas stops soon after
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_SECONDS = range(10**9, 10**10)  # what `time.time()` gives from 2001 on
_MAX_NESTING = 32
_HIGHEST_POSITION = np.uint64(MAX_POSITION)


def refuse(argument: str, expected: str, value: object) -> MetranaValidationError:
    shown = f"a {value.bit_length()}-bit integer" if isinstance(value, int) and value.bit_length() > 200 else None
    return MetranaValidationError(f"{argument} must be {expected}, not {shown or reprlib.repr(value)}")


def warn_caller(message: str, depth: int = 0) -> None:
    """From a call's function, or `depth` functions below it. Python shows the same text once for each line."""
    warnings.warn(message, MetranaWarning, stacklevel=5 + depth)


def check_text(argument: str, text: object, limit: int) -> str:
    if not isinstance(text, str):
        raise refuse(argument, "a string", text)
    if len(text) > limit:
        raise MetranaValidationError(f"{argument} has {len(text):,} characters; the limit is {limit:,}")
    if not is_storable(text):
        raise refuse(argument, "text without NUL or a lone surrogate", text)
    return text if type(text) is str else "".join(text)  # a subclass may print as something else


def check_name(argument: str, name: object, limit: int = MAX_NAME_LENGTH) -> str:
    if not (checked := check_text(argument, name, limit)):
        raise MetranaValidationError(f"{argument} must not be empty")
    return checked


def check_scale(scale: object) -> Scale:
    try:
        return Scale.ML_STEP if scale is None else Scale(scale)
    except ValueError:
        raise refuse("scale", "ML_STEP, EPISODE or ENVIRONMENT_STEP", scale) from None


def series_identity(
    metric_name: object, scale: Scale, labels: object = None, evaluation: object = None
) -> SeriesIdentity:
    metric = check_name("metric_name", metric_name)
    if labels is not None and not isinstance(labels, Mapping):
        raise refuse("labels", "a mapping of strings to strings", labels)
    if labels and len(labels) > MAX_LABELS:
        raise MetranaValidationError(f"labels has {len(labels):,} entries; the limit is {MAX_LABELS}")
    checked = {
        check_name("a key of labels", key): check_text(f"labels[{key!r}]", _number_as_text(value), MAX_NAME_LENGTH)
        for key, value in (labels or {}).items()
    }
    if evaluation is not None and not (isinstance(evaluation, int | np.bool_) and evaluation in (False, True)):
        raise refuse("evaluation", "True, False or None", evaluation)
    label = checked.setdefault(EVALUATION_LABEL, "true" if evaluation else "false")
    if label not in ("true", "false"):
        raise refuse(f"labels[{EVALUATION_LABEL!r}]", "'true' or 'false'", label)
    if evaluation and label == "false":
        raise MetranaValidationError(f"evaluation=True contradicts labels[{EVALUATION_LABEL!r}]")
    return SeriesIdentity.of(metric, scale, checked)


def named_values(metric_name: object, value: object) -> list[tuple[Any, Any]]:
    """A call's (name, value) pairs. Nested mappings give names with slashes. An entry that is no number is left out."""
    if isinstance(metric_name, Mapping):
        if value is not None:
            raise refuse("value", "None when metric_name is a mapping", value)
        entries = _leaves(metric_name, "", 0)
    elif type(value) is not float and isinstance(value, Mapping):
        entries = _leaves(value, check_name("metric_name", metric_name) + "/", 0)
    else:
        return [(metric_name, value)]
    named, odd = {}, []
    for name, given in entries:
        if name in named:
            raise MetranaValidationError(f"metric_name gives two values for {name!r}")
        try:
            named[name] = given if type(given) is float else as_values(name, given)
        except MetranaValidationError:
            odd.append(f"{name!r} ({type(given).__name__})")
    if odd:
        more = f" and {len(odd) - 3} more" if len(odd) > 3 else ""
        warn_caller(
            f"left out {', '.join(odd[:3])}{more}: a series takes only real numbers, or rectangular arrays of them. "
            "The call's other entries are stored. Text belongs in log_attributes or log_text.",
            depth=1,
        )
    return list(named.items())


def _leaves(mapping: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_NESTING:
        raise MetranaValidationError(f"metric_name is nested more than {_MAX_NESTING} levels deep")
    for key, value in mapping.items():
        name = prefix + (key if type(key) is str else check_name("metric_name", _number_as_text(key)))
        if type(value) is not float and isinstance(value, Mapping):
            yield from _leaves(value, name + "/", depth + 1)
        else:
            yield name, value


def _number_as_text(value: Any) -> Any:
    """An integer that is used as a name, as its digits. Anything else is left for its own check."""
    if isinstance(value, str):
        return value
    array = _as_array(value)
    return str(array.item()) if array.dtype.kind in "iu" and not array.ndim else value


def environment_ids(env_id: Any) -> tuple[Any, bool]:
    """A list or tuple of ids, yet to be checked, and whether `env_id` named just one without a list."""
    if env_id is None or isinstance(env_id, str):
        return (DEFAULT_ENVIRONMENT if env_id is None else env_id,), True
    if isinstance(env_id, (list, tuple)) and (not env_id or type(env_id[0]) is str):
        return env_id, False
    array = _as_array(env_id)
    if array.dtype.kind in "iu" and array.ndim <= 1:
        return _numbers_as_ids(array.dtype.str, array.tobytes()), not array.ndim
    # A set has no order to match the values by, but a dict's keys have.
    is_ordered = isinstance(env_id, Collection) and not isinstance(env_id, bytes | Mapping | set | frozenset)
    if not is_ordered or getattr(env_id, "ndim", 1) != 1:
        raise refuse("env_id", "a string or an integer, or a list of them", env_id)
    return list(map(_number_as_text, env_id.tolist() if hasattr(env_id, "tolist") else env_id)), False


def one_environment(env_id: Any) -> str:
    return check_name("env_id", _number_as_text(env_id))


@lru_cache(maxsize=16)
def _numbers_as_ids(dtype: str, data: bytes) -> tuple[str, ...]:
    return tuple(map(str, np.frombuffer(data, dtype).tolist()))


def check_environments(env_id: Any) -> list[str]:
    names = list(env_id)
    # All at once, since there may be a hundred thousand. One by one only to find the fault.
    is_plain = set(map(type, names)) == {str} and all(names) and max(map(len, names)) <= MAX_NAME_LENGTH
    if not (is_plain and is_storable("".join(names))):
        names = [check_name("each env_id", name) for name in names]
    if len(set(names)) < len(names):
        raise MetranaValidationError(f"env_id names {Counter(names).most_common(1)[0][0]!r} more than once")
    return names


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS or (type(value) is int and abs(value) <= MAX_POSITION)


def check_shape(argument: str, column: Any, shape: tuple[int, ...], meaning: str) -> None:
    if isinstance(column, np.ndarray) and column.shape != shape:
        raise MetranaValidationError(
            f"{argument} has shape {list(column.shape)}, but must be a scalar or {meaning} ({list(shape)})"
        )


def as_values(metric_name: object, value: Any) -> Floats:
    """The value as float64. It may share the caller's memory."""
    array = value if type(value) is np.ndarray else _as_array(value)
    # bfloat16 and the other narrow types of JAX are of no kind that NumPy knows.
    if array.dtype.kind in "fiub" or (array.dtype.kind == "V" and np.can_cast(array.dtype, np.float64)):
        return array.astype(np.float64, copy=False)
    if array.dtype.kind == "O" and all(isinstance(item, numbers.Real | Decimal) for item in array.flat):
        try:
            return array.astype(np.float64)
        except (OverflowError, ValueError):
            pass
    raise refuse(f"the value of {reprlib.repr(metric_name)}", "a real number, or a rectangular array of them", value)


def as_positions(argument: str, value: Any) -> int | Ints:
    """Steps or episodes: an int, or an int64 array that may share the caller's memory."""
    if type(value) is int and 0 <= value <= MAX_POSITION:
        return value
    array = value if type(value) is np.ndarray else _as_array(value)
    if array.dtype.kind in "iu" or not array.size:
        array = array.astype(np.int64, copy=False)
        if not np.count_nonzero(array.view(np.uint64) > _HIGHEST_POSITION):
            return array if array.ndim else int(array)
    raise refuse(argument, "an integer from 0 to 2**53" + (", or an array of them" if array.ndim else ""), value)


def as_position(argument: str, value: Any) -> int:
    if not isinstance(position := as_positions(argument, value), int):
        raise refuse(argument, "one integer", value)
    return position


def as_timestamps(value: Any) -> int | Ints:
    """Milliseconds since the epoch."""
    if type(value) is int and _SECONDS.stop <= value <= _LATEST_TIMESTAMP:
        return value
    array = _as_array(value)
    is_a_number = array.dtype.kind in "iuf"
    if array.dtype.kind == "O":
        array = np.array([_millis(item) for item in array.flat]).reshape(array.shape)
    elif array.dtype.kind == "M":
        array = array.astype("datetime64[ms]").astype(np.int64)
    if array.dtype.kind not in "iuf" or not ((array >= 0) & (array <= _LATEST_TIMESTAMP)).all():
        raise refuse("timestamp", "a datetime or milliseconds since the epoch, between 1970 and 2255", value)
    latest = array.max() if is_a_number and array.size else math.inf
    if latest < _SECONDS.stop and (latest >= _SECONDS.start or latest % 1):  # `time.monotonic()` has a fraction
        warn_caller(
            "timestamp is in milliseconds since 1970, and this one looks like seconds, so it lands in 1970. "
            "Pass time.time() * 1000 or a datetime, or leave it out.",
            depth=1,
        )
    return array.astype(np.int64) if array.ndim else int(array)


def _millis(moment: object) -> float:
    try:
        if isinstance(moment, datetime):
            # A pandas Timestamp has an `astimezone` that needs the zone.
            aware = moment if moment.tzinfo else datetime.combine(moment.date(), moment.time()).astimezone()
            return (aware - _EPOCH) // timedelta(milliseconds=1)
    except (ValueError, OverflowError, OSError):
        pass
    return math.nan


def _as_array(value: Any) -> Any:
    """What cannot be an array of numbers becomes one of objects, for the caller to refuse."""
    try:
        if hasattr(value, "detach"):  # a torch tensor: on any device, with a gradient, or of a type that NumPy lacks
            value = value.detach().cpu()
            return (value.double() if value.is_floating_point() else value).numpy()
        if isinstance(value, list | tuple) and value and (hasattr(value[0], "detach") or hasattr(value[-1], "detach")):
            return np.array([_as_array(item) for item in value])
        if hasattr(value, "mask") and np.ma.is_masked(value):
            return np.array(None)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.array(None)
