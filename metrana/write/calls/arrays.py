"""Turning what a caller hands over (lists, torch tensors, JAX arrays) into NumPy arrays, within limits on size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError

# The limits leave room for any real call. Past them, converting the input would take minutes or exhaust memory.
MAX_POINTS = 100_000_000  # values, steps or timestamps in one call, and the items of any nested list
MAX_TRACE_VALUES = 2**32  # in an array that is kept in its own type, such as a rollout's images
MAX_LIST_NESTING = 8

_TORCH_FLOATS_IN_NUMPY = ("torch.float16", "torch.float32", "torch.float64")
_SCALAR_TYPES = frozenset({float, int, bool, str, np.float64, np.float32, np.int64, type(None)})


def count_values(argument: str, value: Any) -> int:
    """How many values this would give as an array, judged by the first item at each level of nesting.

    NumPy would visit every item to find out, which never ends for a list that holds itself twice.
    """
    return 1 if type(value) in _SCALAR_TYPES else _count_and_first(argument, value)[0]


def _count_and_first(argument: str, value: Any) -> tuple[int, object]:
    count, depth = 1, 0
    while not hasattr(value, "shape") and isinstance(value, Sequence) and not isinstance(value, str | bytes):
        if (depth := depth + 1) > MAX_LIST_NESTING:
            raise MetranaValidationError(f"{argument} holds itself, or is nested more than {MAX_LIST_NESTING} deep")
        if not (count := count * length_of(value)):
            return 0, None
        check_count(argument, count)
        value = value[0]
    shape = getattr(value, "shape", ())
    return count * math.prod(shape) if isinstance(shape, tuple) else count, value


def length_of(items: Any) -> int:
    """`len`, which by itself fails for a range of more than 2**63 numbers."""
    if type(items) is range:
        return max(0, -((items.start - items.stop) // items.step))
    return len(items)


def check_count(argument: str, count: int, limit: int = MAX_POINTS) -> None:
    if count > limit:
        raise MetranaValidationError(f"{argument} has more than {limit:,} values, which is the limit for one call")


def check_size(argument: str, value: object, limit: int = MAX_POINTS) -> None:
    """Call this before NumPy sees a caller's input."""
    check_count(argument, count_values(argument, value), limit)


def to_numpy(argument: str, value: Any, limit: int = MAX_POINTS) -> np.ndarray:
    """An array of numbers in the value's own type, which may share the caller's memory.

    Floats that NumPy lacks, such as bfloat16, become float32, which holds them exactly. What cannot be a rectangular
    array becomes one object, the exception that says why, for the caller to refuse.
    """
    count, first = (1, None) if type(value) in _SCALAR_TYPES else _count_and_first(argument, value)
    check_count(argument, count, limit)
    try:
        if isinstance(first, str | bytes):  # NumPy would copy each repeat of it
            raise ValueError("it holds text")
        array = _on_host(argument, value, limit)
    except MetranaValidationError:
        raise
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        return np.array(error, dtype=object)
    kind = array.dtype.kind
    if (kind == "V" and np.can_cast(array.dtype, np.float32)) or (kind == "f" and array.itemsize == 1):
        return array.astype(np.float32)
    return array


def _on_host(argument: str, value: Any, limit: int) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor: on any device, or with a gradient
        value = value.detach().cpu()
        is_in_numpy = not value.is_floating_point() or str(value.dtype) in _TORCH_FLOATS_IN_NUMPY
        return np.asarray((value if is_in_numpy else value.float()).numpy())
    if isinstance(value, list | tuple) and value and (hasattr(value[0], "detach") or hasattr(value[-1], "detach")):
        return np.array([to_numpy(argument, item, limit) for item in value])
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError("it has masked entries")
    return np.asarray(value)
