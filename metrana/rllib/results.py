"""From RLlib's result dictionary to the numbers worth keeping."""

import math
from collections.abc import Mapping
from typing import Any

from metrana.recording import flatten_results

# The current stack's count of all training steps, and that of Ray before 2.10.
_TOTALS = ("num_env_steps_sampled_lifetime", "num_env_steps_sampled")


def result_numbers(result: Mapping[str, Any], *, evaluated: bool) -> dict[str, float]:
    """Without the config, and without the old evaluation that RLlib repeats in iterations that had none."""
    left_out = ("config",) if evaluated else ("config", "evaluation")
    numbers = flatten_results({key: value for key, value in result.items() if key not in left_out})
    return {name: value for name, value in numbers.items() if not math.isnan(value) or _diverged(name, numbers)}


def total_env_steps(numbers: Mapping[str, float]) -> int | None:
    return next((int(numbers[name]) for name in _TOTALS if name in numbers), None)


def _diverged(name: str, numbers: Mapping[str, float]) -> bool:
    """RLlib reports NaN for whatever had no value in an iteration. In the loss of an update it means what it says."""
    parent, _, leaf = name.rpartition("/")
    return ("loss" in leaf or "grad" in leaf) and numbers.get(f"{parent}/num_module_steps_trained", 1) > 0
