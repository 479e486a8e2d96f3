"""Hooks where RLlib offers no callback. `support.check_support` keeps them to the versions that they fit."""

from collections.abc import Callable
from functools import partial
from typing import Any


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one object's method to `wrapper(original, ...)`. Its class is left alone.

    Never use this on a user's environment: a copy of it would step the original.
    """
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


def watch(owner: Any, method: str, receiver: Callable[[Any], None]) -> None:
    """Show `receiver` what each call of one object's method returns."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        receiver(result)
        return result

    wrap(owner, method, call)
