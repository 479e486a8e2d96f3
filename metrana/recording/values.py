"""From what environments and frameworks hand over to named numbers."""

import itertools
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from metrana.model.limits import MAX_ATTRIBUTE_NESTING
from metrana.write.calls.validation import as_numbers

MAX_ENTRIES = 1024  # of one array: each becomes a series, so more would let an image through
_MAX_MAPPINGS = 100_000  # in one value: far above any real one, and low enough to give up within a second
# The keys that a vector environment adds to `info`, which `info_keys=True` leaves out.
VECTOR_INFO_KEYS = frozenset(
    {"TimeLimit.truncated", "terminal_observation", "final_obs", "final_observation", "final_info"}
)

SCALARS = (float, int, np.floating, np.integer, np.bool_)
USUAL_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})  # types, for the quickest check


def is_absent(value: Any) -> bool:
    """Whether a value stands for "nothing at this step": None, or Phantom's `not_recorded`."""
    return value is None or type(value).__name__ == "NotRecorded"


def as_array(value: Any) -> np.ndarray:
    """An array of any type, from a sequence or from a tensor on any device. It may share the value's memory."""
    if hasattr(value, "detach"):
        return as_numbers("a tensor", value)
    array = np.asarray(value)
    return as_numbers("an array", array) if array.dtype.isbuiltin == 2 else array  # a type such as JAX's bfloat16


def as_floats(value: Any) -> np.ndarray:
    """Like `as_array`, for numbers alone. NumPy by itself would read the text "1" as one, and None as NaN."""
    array = as_array(value)
    if array.dtype.kind in "biuf" or (array.dtype.kind == "O" and all(map(_is_number, array.flat))):
        return array.astype(np.float64, copy=False)
    raise TypeError(f"{reprlib.repr(value.item() if isinstance(value, np.generic) else value)} is not numeric")


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str | bytes | np.ndarray)


def as_float(value: Any) -> float:
    if isinstance(value, SCALARS):
        return float(value)
    array = as_floats(value)
    if array.size != 1:
        raise TypeError(f"expected one number, not an array of shape {array.shape}")
    return float(array.item())


def as_success(value: Any) -> float | None:
    """None for what is not one number. Nobody asked for this entry, so that is no fault."""
    try:
        return as_float(value)
    except (TypeError, ValueError):
        return None


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The series of an array's entries, in the order of `ravel`."""
    if np.prod(shape) > MAX_ENTRIES:
        raise ValueError(f"an array of shape {shape} would make more than {MAX_ENTRIES} series")
    return ["/".join((name, *map(str, index))) for index in np.ndindex(shape)]


def look_up(info: Mapping[Any, Any], key: str) -> Any:
    """The entry of that key, which may be a path such as "costs/energy", or None."""
    if key in info:
        return info[key]
    head, _, rest = key.partition("/")
    inner = info.get(head) if rest else None
    return look_up(inner, rest) if isinstance(inner, Mapping) else None


def leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    """What nested mappings hold, under names joined by "/". A mapping inside itself is left out."""
    pairs: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        _add_leaves(pairs, f"{name}/" if name else "", value, (id(value),), itertools.count(2))
    elif not is_absent(value):
        pairs.append((name, value))
    return pairs


def _add_leaves(
    pairs: list[tuple[str, Any]],
    prefix: str,
    mapping: Mapping[Any, Any],
    parents: tuple[int, ...],
    count: Iterator[int],
) -> None:
    for key, item in mapping.items():
        if type(item) in USUAL_NUMBERS or not (isinstance(item, Mapping) or is_absent(item)):
            pairs.append((f"{prefix}{key}", item))
        elif isinstance(item, Mapping) and len(parents) < MAX_ATTRIBUTE_NESTING and id(item) not in parents:
            if next(count) > _MAX_MAPPINGS:
                raise ValueError(f"it holds more than {_MAX_MAPPINGS:,} nested mappings")
            _add_leaves(pairs, f"{prefix}{key}/", item, (*parents, id(item)), count)


def entries(name: str, value: Any, faults: list[Exception]) -> dict[str, float]:
    """One number for each entry of a number, array or mapping. What is wrong with the others is added to `faults`."""
    if isinstance(value, SCALARS):
        return {name: float(value)}
    numbers: dict[str, float] = {}
    try:
        parts = leaves(name, value)
    except ValueError as error:
        faults.append(error)
        return numbers
    for path, leaf in parts:
        try:
            if isinstance(leaf, SCALARS):
                numbers[path] = float(leaf)
            else:
                array = as_floats(leaf)
                numbers.update(zip(entry_names(path, array.shape), array.ravel().tolist(), strict=True))
        except Exception as error:
            faults.append(error)
    return numbers


def snapshot(value: Any, copies: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """A copy of the containers and arrays in an observation, an action or an `info`, which simulators reuse.

    Anything else stays as it is. `copy.deepcopy` would copy a whole simulator that an `info` refers to, and would fail
    for all of the value over one lock, or one tensor with a gradient.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, Mapping | list | tuple | deque):
        return value.detach().clone() if hasattr(value, "detach") and hasattr(value, "clone") else value
    copies = {} if copies is None else copies
    if id(value) not in copies:
        copies[id(value)] = value, None  # None is what a container that holds itself gets in that place
        if isinstance(value, Mapping):
            copies[id(value)] = value, {key: snapshot(item, copies) for key, item in value.items()}
        else:
            items = [snapshot(item, copies) for item in value]
            copies[id(value)] = value, tuple(items) if isinstance(value, tuple) else items
    return copies[id(value)][1]


def flatten_results(results: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The single numbers in nested mappings, under their keys joined by "/". Text, lists and the rest are left out."""
    return {
        name: as_float(value)
        for name, value in leaves(prefix, results)
        if isinstance(value, SCALARS) or (getattr(value, "shape", None) == () and as_array(value).dtype.kind in "biuf")
    }
