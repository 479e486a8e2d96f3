"""From RLlib's result dictionary to the numbers worth keeping."""

from collections.abc import Mapping
from typing import Any

from metrana.model.rllib_results import without_placeholders
from metrana.recording import flatten_results

# The current stack's count of all training steps, and that of Ray before 2.10.
_TOTALS = ("num_env_steps_sampled_lifetime", "num_env_steps_sampled")


def result_numbers(result: Mapping[str, Any], *, evaluated: bool) -> dict[str, float]:
    """Without the config, and without the old evaluation that RLlib repeats in iterations that had none."""
    left_out = ("config",) if evaluated else ("config", "evaluation")
    return without_placeholders(flatten_results({key: value for key, value in result.items() if key not in left_out}))


def total_env_steps(numbers: Mapping[str, float]) -> int | None:
    return next((int(numbers[name]) for name in _TOTALS if name in numbers), None)
