"""Sending each call of a `QueryClient` to its store, if that is a team's server."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from metrana.read.remote import ask_server

_Class = TypeVar("_Class", bound=type)

_STAY_HERE = ("scoped", "close")


def calls_of(client: type) -> dict[str, Callable[..., Any]]:
    """Its public methods that read the store."""
    public = {name: member for name, member in vars(client).items() if not name.startswith("_")}
    return {name: member for name, member in public.items() if inspect.isfunction(member) and name not in _STAY_HERE}


def forwarding_to_a_server(client: _Class) -> _Class:
    """So a new call needs nothing more, provided that `metrana.read.values` can encode its result."""
    for name, method in calls_of(client).items():
        setattr(client, name, _forwarding(method))
    return client


def _forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: object, **keywords: object) -> Any:
        if self._reader.server is None:
            return method(self, *arguments, **keywords)
        try:
            inspect.signature(method).bind(self, *arguments, **keywords)
        except TypeError:
            return method(self, *arguments, **keywords)  # raises, in Python's own words
        return ask_server(self._reader, method.__name__, arguments, keywords)

    return call
