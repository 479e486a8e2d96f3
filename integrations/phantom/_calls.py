"""Listening to a method's calls.

Phantom has no hook for steps, and a `Trainer` makes its environments itself, so the method is replaced for a while.
The class is patched, not the instance: a copy of a patched instance would go on stepping the original.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from metrana.model.errors import MetranaValidationError

# Takes the instance and the call's result, then the call's defined arguments.
Listener = Callable[..., None]

_LISTENERS: dict[tuple[type, str], list[Listener]] = {}
_REPLACED: dict[tuple[type, str], Any] = {}


@contextmanager
def after_each_call(cls: type, method: str, listener: Listener) -> Iterator[None]:
    """Tell `listener` of each call that returns, on instances of exactly this class. Blocks may end in any order."""
    key = (cls, method)
    if key not in _LISTENERS:
        defined = vars(cls).get(method)
        listeners: list[Listener] = []
        try:
            setattr(cls, method, _announcing(cls, method, defined, listeners))
        except (TypeError, AttributeError):
            raise MetranaValidationError(
                f"record() must replace {cls.__name__}.{method} while it lasts, and that class cannot be changed. "
                "Record an empty subclass of it."
            ) from None
        _LISTENERS[key], _REPLACED[key] = listeners, defined
    _LISTENERS[key].append(listener)
    try:
        yield
    finally:
        _LISTENERS[key].remove(listener)
        if not _LISTENERS[key]:
            del _LISTENERS[key]
            if (defined := _REPLACED.pop(key)) is None:
                delattr(cls, method)
            else:
                setattr(cls, method, defined)


def _announcing(cls: Any, method: str, defined: Any, listeners: list[Listener]) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, method))
    def announce(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(super(cls, self), method) if defined is None else defined.__get__(self, type(self))
        result = original(*args, **kwargs)
        if type(self) is cls:  # A subclass that calls up to this method has not finished its step yet.
            for listener in tuple(listeners):
                listener(self, result, *args, **kwargs)
        return result

    return announce
