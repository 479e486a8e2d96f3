"""Checks of the plain values in a query's arguments."""

import numbers
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import re2

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.model.limits import MAX_POSITION
from metrana.model.text import is_storable
from metrana.read.rendering import Literal

_Choice = TypeVar("_Choice", bound=Enum)


def wrong_type(what: str, expected: str, value: object) -> QueryTypeError:
    return QueryTypeError(f"{what} must be {expected}, not {type(value).__name__}")


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, "a string", value)
    if not is_storable(value):
        raise QueryValueError(f"{what} holds NUL or a lone surrogate, which no stored text does")
    return str.__str__(value)


def integer(value: object, what: str, low: int = 0, high: int = MAX_POSITION) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(what, "an integer", value)
    if not low <= int(value) <= high:
        shown = int(value) if abs(int(value)) < 10**30 else "a number that large"
        raise QueryValueError(f"{what} must be from {low} to {'2^53' if high == MAX_POSITION else high}, not {shown}")
    return int(value)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(what, "True or False", value)
    return bool(value)


def optional_integer(value: object, what: str, low: int = 0, high: int = MAX_POSITION) -> int | None:
    return None if value is None else integer(value, what, low, high)


def number(value: object, what: str) -> int | float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(what, "a number", value)
    if isinstance(value, numbers.Integral):
        if abs(int(value)) >= 2**1023:
            raise QueryValueError(f"{what} is too large for a float")
        return int(value)
    return float(value)


def literal(value: object, what: str) -> Literal:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return text(value, what)
    if isinstance(value, datetime):
        try:
            return value.astimezone(timezone.utc) if value.tzinfo else datetime.astimezone(value, timezone.utc)
        except (OverflowError, ValueError) as error:
            raise QueryValueError(f"{what} is not a usable time: {error}") from None
    if isinstance(value, numbers.Real):
        return number(value, what)
    raise wrong_type(what, "a bool, a number, a string or a datetime", value)


def listed(value: object) -> list[Any]:
    """An argument that takes None, one item or several, as a list."""
    if value is None:
        return []
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]


def texts(value: object, what: str) -> tuple[str, ...]:
    return tuple(text(item, what) for item in listed(value))


def choice(kind: type[_Choice], value: object, what: str) -> _Choice:
    """A member of `kind`, from itself or from its name in any case."""
    name = value.name if isinstance(value, Enum) else text(value, what)
    if (member := kind.__members__.get(name.upper())) is None:
        raise QueryValueError(f"{what} must be one of {', '.join(item.value for item in kind)}, not {name!r}")
    return member


def pattern(value: object, what: str) -> str:
    compiled(checked := text(value, what))
    return checked


@lru_cache(maxsize=256)
def compiled(regex: str) -> Any:
    """RE2 runs in linear time, so no pattern can hang a query."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(regex, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise QueryValueError(f"{regex!r} is not a valid RE2 pattern: {cause}") from None
