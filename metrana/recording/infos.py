"""The entries of `info` that `info_keys` names, and their reductions over an episode."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Put into `info` by a vector environment: not the environment's own word.
PLUMBING = frozenset({"TimeLimit.truncated", "terminal_observation", "final_obs", "final_observation", "final_info"})

# Each folds a step into the episode so far, for numbers and for arrays. A mean is a sum until the episode ends.
FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "min": np.minimum,
    "max": np.maximum,
    "first": lambda so_far, _: so_far,
    "last": lambda _, value: value,
}


def look_up(info: Mapping[Any, Any], key: str) -> Any:
    """The entry of that key, which may be a path such as "costs/energy", or None."""
    if key in info:
        return info[key]
    head, _, rest = key.partition("/")
    inner = info.get(head) if rest else None
    return look_up(inner, rest) if isinstance(inner, Mapping) else None
