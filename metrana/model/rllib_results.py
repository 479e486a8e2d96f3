"""Which numbers of an RLlib result are values, whether it is logged live or imported."""

import math
from collections.abc import Mapping


def without_placeholders(numbers: Mapping[str, float]) -> dict[str, float]:
    """RLlib reports NaN for whatever had no value in an iteration. Only in an update's loss or gradient is it real."""

    def diverged(name: str) -> bool:
        parent, _, leaf = name.rpartition("/")
        return ("loss" in leaf or "grad" in leaf) and numbers.get(f"{parent}/num_module_steps_trained", 1) > 0

    return {name: value for name, value in numbers.items() if not math.isnan(value) or diverged(name)}
