"""Small operations on NumPy columns. A *group* is some neighbouring rows that have the same key."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def group_starts(keys: Ints) -> Ints:
    """The index of each group's first row: [7, 7, 3, 7] gives [0, 2, 3]."""
    begins = np.ones(len(keys), dtype=bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def group_sizes(starts: Ints, total: int) -> Ints:
    """The number of rows in each group, from `group_starts` and the number of rows in all."""
    sizes = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=sizes[:-1])
    sizes[-1:] = total - starts[-1:]
    return sizes


def index_within_groups(sizes: Ints) -> Ints:
    """Each row's position in its group: the sizes [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def distinct(numbers: Ints) -> Ints:
    """As `np.unique`, whose hashing in recent versions is many times slower on numbers that are nearly in order."""
    ordered = np.sort(numbers, kind="stable")
    return ordered[group_starts(ordered)]


def last_of_each(*keys: Ints) -> Ints:
    """The index of the last row with each distinct key, in the keys' order."""
    order = np.lexsort(keys[::-1])
    is_last = np.zeros(len(order), dtype=bool)
    is_last[-1:] = True
    for key in keys:
        ordered = key[order]
        is_last[:-1] |= ordered[1:] != ordered[:-1]
    return order[is_last]


def join_arrays(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """As `np.concatenate`, which would give up the GIL for each array, and then wait for the training thread."""
    joined = np.frombuffer(b"".join([np.ascontiguousarray(array).data for array in arrays]), arrays[0].dtype)
    return joined.reshape(-1, *arrays[0].shape[1:])
