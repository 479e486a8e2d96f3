"""The entries of `info` that `info_keys` and `terms` name."""

from collections.abc import Mapping
from typing import Any

# Put into `info` by a vector environment: not the environment's own word.
PLUMBING = frozenset({"TimeLimit.truncated", "terminal_observation", "final_obs", "final_observation", "final_info"})


def look_up(info: Mapping[Any, Any], key: str) -> Any:
    """The entry of that key, which may be a path such as "costs/energy", or None."""
    if key in info:
        return info[key]
    head, _, rest = key.partition("/")
    inner = info.get(head) if rest else None
    return look_up(inner, rest) if isinstance(inner, Mapping) else None
