"""A normaliser's state, under the same names for every trainer."""

from typing import Any

from metrana.recording.values import as_floats


def normaliser_state(count: Any, mean: Any, variance: Any, part: str = "") -> dict[str, float]:
    """The mean and the variance are averaged over the components. `part` names one of several normalisers."""
    prefix = f"normaliser/{part}/" if part else "normaliser/"
    values = {"count": count, "mean": mean, "var": variance}
    return {prefix + name: float(as_floats(value).mean()) for name, value in values.items() if value is not None}
