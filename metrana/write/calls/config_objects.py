"""Reading the named values of a config object, whichever library made it. None of those libraries is imported."""

import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

# Each value is fetched apart from the others, since that may raise: an interpolation that cannot be resolved, say.
Entries = list[tuple[object, Callable[[], object]]]

_CONVERTERS = ("to_dict", "as_dict", "flag_values_dict", "_asdict")
_FIELD_LISTS = ("model_fields", "__fields__", "__struct_fields__")  # pydantic 2 and 1, msgspec


def is_plain_mapping(value: object) -> bool:
    """Whether a value only holds entries. Those are always stored, while another object may be stored as its text."""
    return isinstance(value, Mapping | Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def entries_of(value: Any, *, is_config: bool = False) -> Entries | None:
    """None if the value has no entries. `is_config` says that it was given as a whole config: then any object has."""
    kind: Any = type(value)
    if isinstance(value, Mapping):
        return [(key, partial(value.__getitem__, key)) for key in value]
    if isinstance(value, Namespace | SimpleNamespace):
        return entries_of(vars(value))
    if isinstance(value, type):
        return _public_entries(value, value) if is_config else None
    if dataclasses.is_dataclass(value):
        return _named(value, (field.name for field in dataclasses.fields(value)))
    if hasattr(kind, "__attrs_attrs__"):
        return _named(value, (field.name for field in kind.__attrs_attrs__))
    for name in _FIELD_LISTS:
        if hasattr(kind, name):
            return _named(value, [*getattr(kind, name), *(getattr(value, "model_extra", None) or ())])
    for name in _CONVERTERS:
        if callable(getattr(kind, name, None)) and isinstance(converted := getattr(value, name)(), Mapping):
            return entries_of(converted)
    has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    return _public_entries(value, kind) if has_no_text or (is_config and hasattr(value, "__dict__")) else None


def _named(value: object, names: Iterable[str]) -> Entries:
    return [(name, partial(getattr, value, name, None)) for name in names]


def _public_entries(value: object, kind: type) -> Entries | None:
    """An object's data and its class's. Properties are left alone, since reading one may do anything."""
    public = {}
    for name in dir(value):
        item = None if name.startswith("_") else inspect.getattr_static(value, name, None)
        if isinstance(item, MemberDescriptorType):
            item = getattr(value, name, None)
        if isinstance(item, type) and item.__qualname__.startswith(tuple(f"{c.__qualname__}." for c in kind.__mro__)):
            # A section written as a nested class, as in Legged Gym.
            public[name] = {key: fetch() for key, fetch in _public_entries(item, item) or ()}
        elif item is not None and not hasattr(type(item), "__get__"):
            public[name] = item
    return entries_of(public) or None
