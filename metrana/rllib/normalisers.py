"""The state of RLlib's `MeanStdFilter`, as the driver has merged it from the runners."""

from typing import Any

import numpy as np
import tree

from metrana.recording.normaliser import normaliser_state


def filter_state(algorithm: Any, local_runner: Any) -> dict[str, float]:
    """By agent on the current stack, and by policy on the old one. A single filter needs no name."""
    filters = dict(getattr(local_runner, "filters", None) or {})
    pipeline = getattr(local_runner, "_env_to_module", None) or getattr(algorithm, "env_to_module_connector", None)
    for connector in getattr(pipeline, "connectors", ()):
        filters |= getattr(connector, "_filters", None) or {}
    state: dict[str, float] = {}
    for owner, one in filters.items():
        if parts := tree.flatten(getattr(one, "running_stats", [])):
            mean, var = (np.concatenate([np.ravel(getattr(part, name)) for part in parts]) for name in ("mean", "var"))
            state |= normaliser_state(parts[0].n, mean, var, str(owner) if len(filters) > 1 else "")
    return state
