"""A normaliser's state, under the same names for every trainer."""

from typing import Any

from metrana.recording.values import as_floats


def normaliser_state(count: Any, mean: Any, variance: Any, owner: str = "") -> dict[str, float]:
    """The mean and the variance are averaged over the components. `owner` tells several normalisers apart."""
    prefix = f"{owner}/normaliser/" if owner else "normaliser/"
    values = {"count": count, "mean": mean, "var": variance}
    return {prefix + name: float(as_floats(value).mean()) for name, value in values.items()}


def running_moments_state(observations: Any, returns: Any) -> dict[str, float]:
    """From the `RunningMeanStd` of Gymnasium or Stable-Baselines3. Either may be None, and `observations` a dict."""
    state: dict[str, float] = {}
    for part, running in observations.items() if isinstance(observations, dict) else [("", observations)]:
        if running is not None:
            state |= normaliser_state(running.count, running.mean, running.var, part)
    if returns is not None:
        state["normaliser/return_var"] = float(as_floats(returns.var).mean())
        state.setdefault("normaliser/count", float(returns.count))
    return state
