"""How a migration says how far it has come."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

_T = TypeVar("_T")


class Progress(Protocol):
    def __call__(self, items: Sequence[_T], description: str, /) -> Iterable[_T]:
        """Yield the items, showing how many have been dealt with."""


def silently(items: Sequence[Any], description: str, /) -> Iterable[Any]:
    return items
