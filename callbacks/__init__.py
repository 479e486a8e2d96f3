"""Hooks that a trainer calls: `MetranaCallback` for RLlib, and `metrana.callbacks.sb3` for Stable-Baselines3."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rllib import MetranaCallback

__all__ = ["MetranaCallback"]


def __getattr__(name: str) -> Any:
    # On demand, so that the other trainers' hooks need no Ray.
    if name == "MetranaCallback":
        from .rllib import MetranaCallback

        return MetranaCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
