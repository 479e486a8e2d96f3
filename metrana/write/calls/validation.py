"""The checks of names, labels, ids, values, steps and timestamps, which all logging calls share.

Each error names the argument. Whether an argument is taken depends on that argument alone, never on earlier calls.
"""

import contextlib
import dataclasses
import math
import numbers
import reprlib
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.model.limits import (
    MAX_ATTRIBUTE_NESTING,
    MAX_LABELS,
    MAX_NAME_LENGTH,
    MAX_POSITION,
    MAX_SERIES_PER_RUN,
)
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.model.text import is_storable
from metrana.write.calls.arrays import (
    MAX_POINTS,
    MAX_TRACE_VALUES,
    check_count,
    count_values,
    length_of,
    to_numpy,
)

DEFAULT_ENVIRONMENT = "default"
MAX_ENVIRONMENTS = 2_000_000  # in one call: above the largest GPU simulations, and under a second's work to check
MAX_CALL_TEXT = 200_000_000  # characters in one call, where one string may stand many times
MAX_VECTOR_SIZE = 10_000  # each value of a vector becomes a series, and a larger one would use up the run's

CheckedLabels = tuple[tuple[str, str], ...]  # as `SeriesIdentity.labels`

_NUMBERS = frozenset({float, np.float64, np.float32, bool})
_INTEGERS = frozenset({int, np.int64, np.int32})
_EVALUATION_ONLY: CheckedLabels = ((EVALUATION_LABEL, "true"),)
_IMMUTABLE_TYPES = frozenset({str, int, bool, type(None), np.str_, np.int64, np.int32, np.bool_})
_CACHED_LABELS = 4096  # enough for a set of labels for each of thousands of agents, in about a megabyte
_HIGHEST_POSITION = np.uint64(MAX_POSITION)
# Above these, a narrow float skips whole numbers, so a step that was held in one may already have been rounded.
_EXACT_UP_TO = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8}
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LATEST_TIMESTAMP = 9_000_000_000_000  # in the year 2255; pandas stops soon after
_SECONDS = range(10**9, 10**10)  # `time.time()` from 2001 on. As milliseconds, these would lie in early 1970.

_checked_labels: dict[tuple[object, ...], CheckedLabels] = {}


# Errors and warnings


class _BriefRepr(reprlib.Repr):
    """Never asks a container for its full text, which has no end if the container repeats itself at each level."""

    def repr_int(self, x: int, level: int) -> str:
        return f"a {x.bit_length()}-bit integer" if x.bit_length() > 200 else super().repr_int(x, level)

    def repr_instance(self, x: object, level: int) -> str:
        is_container = isinstance(x, Mapping | list | tuple | SimpleNamespace) or dataclasses.is_dataclass(x)
        return f"<{type(x).__name__}>" if is_container else super().repr_instance(x, level)


_brief = _BriefRepr()
_brief.maxlevel = 2


def refuse(argument: str, expected: str, value: object) -> MetranaValidationError:
    """The error to raise for an argument that is not what was expected."""
    return MetranaValidationError(f"{argument} must be {expected}, not {_brief.repr(value)}")


def warn_caller(message: str) -> None:
    """Warn at the line of the user's code that called the package. Python shows the same text once for each line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("metrana."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MetranaWarning, stacklevel=level)


# Text, names and labels


def check_text(argument: str, text: object, limit: int) -> str:
    if not isinstance(text, str):
        raise refuse(argument, "a string", text)
    if len(text) > limit:
        raise MetranaValidationError(f"{argument} has {len(text):,} characters; the limit is {limit:,}")
    if not is_storable(text):
        raise refuse(argument, "text without NUL or a lone surrogate", text)
    return text if type(text) is str else "".join(text)  # a subclass may print as something else


def check_total_text(argument: str, characters: int) -> None:
    """For a call with many texts. Add up their lengths and call this first, since reading them takes time."""
    if characters > MAX_CALL_TEXT:
        raise MetranaValidationError(
            f"{argument} has more than {MAX_CALL_TEXT:,} characters in all, which is the limit for one call"
        )


def check_name(argument: str, name: object, limit: int = MAX_NAME_LENGTH) -> str:
    if not (checked := check_text(argument, name, limit)):
        raise MetranaValidationError(f"{argument} must not be empty")
    return checked


def check_scale(scale: object) -> Scale:
    if scale is None:
        return Scale.ML_STEP
    if not isinstance(scale, str) or scale.upper() not in Scale.__members__:
        raise refuse("scale", "ML_STEP, EPISODE or ENVIRONMENT_STEP", scale)
    return Scale(scale)


def check_evaluation(evaluation: object) -> bool:
    if evaluation is not None and not (isinstance(evaluation, int | np.integer | np.bool_) and evaluation in (0, 1)):
        raise refuse("evaluation", "True, False or None", evaluation)
    return bool(evaluation)


def check_labels(labels: object, evaluation: object = None) -> CheckedLabels:
    """A series' labels, sorted, with the one that marks evaluation.

    Key any cache by this result. The arguments will not do, because Python holds 1, 1.0 and True to be equal.
    """
    if labels is None:
        return _EVALUATION_ONLY if evaluation is not None and check_evaluation(evaluation) else ()
    if type(labels) is not dict or len(labels) > MAX_LABELS:
        return _check_labels(labels, evaluation)
    types = (type(evaluation), *map(type, labels.values()))
    if not _IMMUTABLE_TYPES.issuperset(types):
        return _check_labels(labels, evaluation)
    if (checked := _checked_labels.get(key := (types, evaluation, *labels.items()))) is None:
        if len(_checked_labels) >= _CACHED_LABELS:
            _checked_labels.clear()
        checked = _checked_labels[key] = _check_labels(labels, evaluation)
    return checked


def _check_labels(labels: object, evaluation: object) -> CheckedLabels:
    if not isinstance(labels, Mapping):
        raise refuse("labels", "a mapping of names to strings, integers or bools", labels)
    if len(labels) > MAX_LABELS:
        raise MetranaValidationError(f"labels has {len(labels):,} entries; the limit is {MAX_LABELS}")
    checked = {check_name("a key of labels", key): _label_text(key, value) for key, value in labels.items()}
    is_evaluation = check_evaluation(evaluation)
    label = checked.setdefault(EVALUATION_LABEL, "true" if is_evaluation else "false")
    if label not in ("true", "false"):
        raise refuse(f"labels[{EVALUATION_LABEL!r}]", "'true' or 'false'", label)
    if is_evaluation and label == "false":
        raise MetranaValidationError(f"evaluation=True contradicts labels[{EVALUATION_LABEL!r}]")
    return SeriesIdentity.of("", Scale.ML_STEP, checked).labels


def _label_text(key: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if not isinstance(text := _integer_as_text(value), str):
        raise refuse(f"labels[{key!r}]", "a string, an integer or a bool", value)
    return check_text(f"labels[{key!r}]", text, MAX_NAME_LENGTH)


def series_identity(
    metric_name: object, scale: Scale, labels: object = None, evaluation: object = None
) -> SeriesIdentity:
    return SeriesIdentity(check_name("metric_name", metric_name), scale, check_labels(labels, evaluation))


def _integer_as_text(value: object) -> object:
    """An integer that is used as a name, as its digits. Anything else is left for its own check."""
    if isinstance(value, int) and not isinstance(value, bool) and value.bit_length() <= 1000:
        return str(int(value))
    if getattr(value, "ndim", None) == 0 and (array := to_numpy("a name", value)).dtype.kind in "iu":
        return str(array.item())
    return value


# Environment ids


def check_environment_ids(env_id: object, *, repeats: bool = False) -> tuple[tuple[str, ...], bool]:
    """The ids that `env_id` names, in any of its forms, and whether it was one id without a list."""
    ids, is_single = environment_ids(env_id)
    if is_single:
        return (check_name("env_id", ids[0]),), True
    return tuple(check_environments(ids, repeats=repeats)), False


def environment_ids(env_id: Any) -> tuple[Any, bool]:
    """The first half of `check_environment_ids`: a list or tuple, which has yet to pass `check_environments`.

    It is for calls that are made at every step, and that check the ids only if they differ from ids already checked.
    """
    if env_id is None or isinstance(env_id, str):
        return (DEFAULT_ENVIRONMENT if env_id is None else env_id,), True
    if isinstance(env_id, (list, tuple)):
        if not env_id or type(env_id[0]) is str:
            return env_id, False
        check_count("env_id", len(env_id), MAX_ENVIRONMENTS)
        return _items_as_ids(env_id), False
    if isinstance(one := _integer_as_text(env_id), str):
        return (one,), True
    # A set has no order to match the values by, but a dict's keys have.
    is_ordered = isinstance(env_id, Collection) and not isinstance(env_id, bytes | Mapping | set | frozenset)
    if getattr(env_id, "ndim", 1 if is_ordered else None) != 1:
        raise refuse("env_id", "a string or an integer, or a list of them", env_id)
    check_count("env_id", length_of(env_id), MAX_ENVIRONMENTS)
    if type(env_id) is range:
        return _sequence_as_ids(env_id), False
    if hasattr(env_id, "dtype"):
        if (array := to_numpy("env_id", env_id)).dtype.kind in "iu":
            return _array_as_ids(array.dtype.str, array.tobytes()), False
        env_id = array.tolist() if array.ndim == 1 else env_id
    return _items_as_ids(env_id), False


def _items_as_ids(items: Collection[object]) -> tuple[object, ...]:
    if set(map(type, items)) <= _INTEGERS:
        return _sequence_as_ids(tuple(items))
    return tuple(map(_integer_as_text, items))


@lru_cache(maxsize=16)
def _sequence_as_ids(integers: Iterable[object]) -> tuple[object, ...]:
    return tuple(map(_integer_as_text, integers))


@lru_cache(maxsize=16)
def _array_as_ids(dtype: str, data: bytes) -> tuple[str, ...]:
    return tuple(map(str, np.frombuffer(data, dtype).tolist()))


def check_environments(ids: Collection[Any], *, repeats: bool = False) -> list[str]:
    check_count("env_id", length_of(ids), MAX_ENVIRONMENTS)
    names = list(ids)
    # All at once, since there may be a hundred thousand. One by one only to convert integers or to find the fault.
    is_plain = set(map(type, names)) == {str} and all(names) and max(map(len, names)) <= MAX_NAME_LENGTH
    if not (is_plain and is_storable("".join(distinct := set(names)))):
        distinct = set(names := [check_name("each env_id", _integer_as_text(name)) for name in names])
    if len(distinct) < len(names) and not repeats:
        raise MetranaValidationError(f"env_id names {Counter(names).most_common(1)[0][0]!r} more than once")
    return names


def one_environment(env_id: object) -> str:
    return check_name("env_id", _integer_as_text(env_id))


# Values


def named_values(metric_name: object, value: object, texts: dict[str, str] | None = None) -> list[tuple[Any, Any]]:
    """A call's (name, value) pairs. A mapping's values come back as floats or arrays; a lone pair is unchecked.

    A mapping's text goes into `texts`, if that is given. Any other entry that is no number is left out with a warning.
    """
    if type(metric_name) is str and type(value) in _NUMBERS:
        return [(metric_name, value)]
    if type(metric_name) is dict or isinstance(metric_name, Mapping):
        if value is not None:
            raise refuse("value", "None when metric_name is a mapping", value)
        named = mapping_leaves("metric_name", metric_name)
    elif isinstance(value, Mapping):
        named = mapping_leaves("metric_name", value, check_name("metric_name", metric_name) + "/")
    else:
        return [(metric_name, value)]
    others = []
    for name, given in named.items():
        if type(given) is not float:
            if is_number(given):
                named[name] = float(given)
            else:
                others.append((name, given))
    if others:
        check_count("metric_name", sum([count_values(name, given) for name, given in others]))
        _convert_entries(named, others, texts)
    return list(named.items())


def _convert_entries(named: dict[str, Any], others: list[tuple[str, Any]], texts: dict[str, str] | None) -> None:
    left_out = []
    for name, given in others:
        if isinstance(given, str) and texts is not None:
            texts[name] = named.pop(name)
            continue
        try:
            named[name] = as_values(name, given)
        except MetranaValidationError:
            left_out.append(f"{name!r} ({type(named.pop(name)).__name__})")
    if left_out:
        advice = " Text belongs in log_text or log_env_attributes." if texts is None else ""
        warn_left_out(left_out, f"a series takes only real numbers, or rectangular arrays of them.{advice}")


def warn_left_out(entries: list[str], reason: str) -> None:
    more = f" and {len(entries) - 3} more" if len(entries) > 3 else ""
    warn_caller(f"left out {', '.join(entries[:3])}{more}: {reason} The call's other entries are stored.")


def mapping_leaves(argument: str, mapping: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The values in nested mappings, by their keys joined with "/". The joined names have yet to be checked."""
    leaves: dict[str, Any] = {}
    _add_leaves(argument, mapping, prefix, leaves, 0, MAX_SERIES_PER_RUN)
    return leaves


def _add_leaves(
    argument: str, mapping: Mapping[Any, Any], prefix: str, leaves: dict[str, Any], depth: int, room: int
) -> int:
    """Returns how many more entries may be visited. Empty mappings count too, or endless ones would pass."""
    if depth > MAX_ATTRIBUTE_NESTING:
        raise MetranaValidationError(f"{argument} is nested more than {MAX_ATTRIBUTE_NESTING} levels deep")
    if (room := room - len(mapping)) < 0:
        raise MetranaValidationError(f"{argument} has more than {MAX_SERIES_PER_RUN:,} entries, which is the limit")
    for key, value in mapping.items():
        if type(key) is not str or not key:
            key = check_name(f"a name in {argument}", _integer_as_text(key))
        if len(name := prefix + key) > MAX_NAME_LENGTH:
            check_name(f"a name in {argument}", name)
        if type(value) not in _NUMBERS and isinstance(value, Mapping):
            room = _add_leaves(argument, value, name + "/", leaves, depth + 1, room)
        elif name in leaves:
            raise MetranaValidationError(f"{argument} gives two values for {name!r}, one of them in a nested mapping")
        else:
            leaves[name] = value
    return room


def split_vectors(named: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """For the pairs of `named_values`: beside a scalar, an array is a vector at one step, and not several steps.

    Its values become the series `name/0`, `name/1` and so on, or `name/0/0` for a matrix. One that holds a single
    value, as many a torch loss does, keeps its name.
    """
    if len(named) < 2:
        return named
    is_array = [type(value) is np.ndarray and value.ndim > 0 for _, value in named]
    if all(is_array) or not any(is_array):
        return named
    scalars: dict[str, Any] = {}
    too_large = []
    for (name, value), has_parts in zip(named, is_array, strict=True):
        if has_parts and value.size > MAX_VECTOR_SIZE:
            too_large.append(repr(name))
            continue
        for part_name, part in _parts(name, value) if has_parts else [(name, value)]:
            if part_name in scalars:
                raise MetranaValidationError(f"metric_name gives two values for {part_name!r}, one of them in an array")
            scalars[part_name] = part
        check_count("metric_name", len(scalars), MAX_SERIES_PER_RUN)
    if too_large:
        warn_left_out(too_large, f"an array beside a scalar gives a series for each value, up to {MAX_VECTOR_SIZE:,}.")
    return list(scalars.items())


def _parts(name: str, array: Floats) -> Iterable[tuple[str, float]]:
    names = [name] if array.size else []
    for length in array.shape if array.size != 1 else ():
        names = [f"{prefix}/{index}" for prefix in names for index in range(length)]
    return zip(names, array.ravel().tolist(), strict=True)


def is_number(value: Any) -> bool:
    """Whether this is a scalar that can be stored as a float without going through NumPy."""
    return type(value) in _NUMBERS or (type(value) is int and abs(value) <= MAX_POSITION)


def check_shape(argument: str, column: object, shape: tuple[int, ...], meaning: str) -> None:
    if isinstance(column, np.ndarray) and column.shape != shape:
        raise MetranaValidationError(
            f"{argument} has shape {list(column.shape)}, but must be a scalar or {meaning} ({list(shape)})"
        )


def as_values(metric_name: object, value: object) -> Floats:
    """A series' values as float64. They may share the caller's memory."""
    is_ready = type(value) is np.ndarray and value.dtype.kind != "V" and value.size <= MAX_POINTS
    array: Any = value if is_ready else to_numpy("a value", value)
    if array.dtype.kind in "fiub":
        values: Floats = array.astype(np.float64, copy=False)
        return values
    if array.dtype.kind == "O" and all(isinstance(item, numbers.Real | Decimal) for item in array.flat):
        with contextlib.suppress(OverflowError, ValueError):
            return np.asarray(array, np.float64)
    raise refuse(f"the value of {_brief.repr(metric_name)}", "a real number, or a rectangular array of them", value)


def as_numbers(argument: str, value: object) -> np.ndarray:
    """An array of numbers in their own type, as traces and frames keep it. It may share the caller's memory."""
    array = to_numpy(argument, value, MAX_TRACE_VALUES)
    if array.dtype.kind in "biufc":
        return array
    if not array.ndim and isinstance(cause := array.item(), Exception):
        raise MetranaValidationError(f"{argument} must be a rectangular array of numbers: {cause}")
    raise refuse(argument, "a rectangular array of numbers", value)


# Steps, episodes and timestamps


def as_positions(argument: str, value: object) -> int | Ints:
    """Steps or episodes: an int, or an int64 array that may share the caller's memory. Whole floats are taken."""
    if type(value) is int and 0 <= value <= MAX_POSITION:
        return value
    array = value if type(value) is np.ndarray and value.size <= MAX_POINTS else to_numpy(argument, value)
    if array.dtype.kind in "iu" or not array.size or _are_whole_floats(argument, array, value):
        array = array.astype(np.int64, copy=False)
        if not np.count_nonzero(array.view(np.uint64) > _HIGHEST_POSITION):
            return array if array.ndim else int(array)
    raise refuse(argument, "an integer from 0 to 2**53" + (", or an array of them" if array.ndim else ""), value)


def _are_whole_floats(argument: str, array: np.ndarray, given: object) -> bool:
    if array.dtype.kind != "f" or not (0 <= float(array.min()) <= (highest := float(array.max())) <= MAX_POSITION):
        return False
    dtype = str(getattr(given, "dtype", array.dtype)).removeprefix("torch.")
    if highest > (limit := _EXACT_UP_TO.get(dtype, MAX_POSITION)):
        raise MetranaValidationError(
            f"{argument} is a {dtype} above {limit:,}, so it may have been rounded. Count it in an integer."
        )
    return bool((array == np.floor(array)).all())


def as_position(argument: str, value: object) -> int:
    if not isinstance(position := as_positions(argument, value), int):
        raise refuse(argument, "one integer", value)
    return position


def as_timestamps(value: object) -> int | Ints:
    """Milliseconds since 1970, from datetimes or from a count whose size tells seconds from milliseconds."""
    if type(value) is int and _SECONDS.stop <= value <= _LATEST_TIMESTAMP:
        return value
    array = to_numpy("timestamp", value)
    if array.dtype.kind == "O":
        array = np.array([_datetime_millis(item) for item in array.flat]).reshape(array.shape)
    elif array.dtype.kind == "M":
        array = array.astype("datetime64[ms]").astype(np.int64)
    elif array.dtype.kind in "iuf" and array.size and float(array.min()) < _SECONDS.stop:
        array = _seconds_as_millis(array.astype(np.float64))
    if array.dtype.kind not in "iuf" or not ((array >= 0) & (array <= _LATEST_TIMESTAMP)).all():
        raise refuse("timestamp", "a datetime, or seconds or milliseconds since 1970, up to the year 2255", value)
    return array.astype(np.int64) if array.ndim else int(array)


def _seconds_as_millis(counts: Floats) -> Floats:
    if 0 < (latest := float(counts.max())) < _SECONDS.start and latest % 1:
        warn_caller(
            "timestamp is too small to be a time of day, so it lands in 1970. If it comes from time.monotonic() or "
            "time.perf_counter(), pass time.time() or a datetime, or leave it out."
        )
    return np.where((counts >= _SECONDS.start) & (counts < _SECONDS.stop), np.rint(counts * 1000), counts)


def _datetime_millis(moment: object) -> float:
    """NaN for anything but a datetime that can be placed in time."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if isinstance(moment, datetime):
            # A pandas Timestamp has an `astimezone` that needs the zone.
            aware = moment if moment.tzinfo else datetime.combine(moment.date(), moment.time()).astimezone()
            return (aware - _EPOCH) // timedelta(milliseconds=1)
    return math.nan
