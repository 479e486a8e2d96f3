"""Stepping into a library's methods, and seeing who called them."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

from metrana.recording import Guard

guard = Guard()  # a fault of ours must not stop the script


class _Hook:
    """Stands in a class for one of its functions."""

    # As Python exits it clears modules' globals, and then a vector's `__del__` still calls `close`.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.arounds: tuple[Callable[..., Any], ...] = (around, *getattr(original, "arounds", ()))
        self._original, self._around = original, around

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._is_exiting():
            return self._original.__get__(instance, owner)
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._around(self._original, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle saves a script's classes with their functions, and what it saves must load without us."""
        return operator.getitem, ((self._original,), 0)


def hook(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Have `around(original, instance, ...)` called in place of a method, in the class that defines it.

    Objects keep their types and attributes, so they are compared, copied and pickled as before.
    """
    owner = next((one for one in cls.__mro__ if name in vars(one)), None)
    original = None if owner is None else vars(owner)[name]
    if isinstance(original, FunctionType) or (isinstance(original, _Hook) and around not in original.arounds):
        setattr(owner, name, _Hook(original, around))


def callers() -> Iterator[FrameType]:
    """The calls under way in this thread, innermost first, without this package's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def is_in(frame: FrameType, modules: tuple[str, ...]) -> bool:
    """Whether the frame's code is in one of these modules or packages, each of which is given with a final dot."""
    return f"{frame.f_globals.get('__name__')}.".startswith(modules)
