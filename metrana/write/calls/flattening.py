"""Flattening a config, or any nested value, into attributes with paths such as `config/net/width`."""

import contextlib
import dataclasses
import json
import math
import numbers
import re
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import AttributeValue, StoredAttribute, encode_attribute
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH, MAX_ATTRIBUTE_NESTING, MAX_NAME_LENGTH
from metrana.model.text import HIDDEN, made_storable, names_a_password, without_passwords
from metrana.write.calls.config_objects import Entries, entries_of, is_plain_mapping
from metrana.write.calls.validation import MAX_CALL_TEXT, check_name, check_text, refuse, warn_caller

MAX_ITEMS = 1_000_000  # in one call: more than any real config, and a few seconds' work
MAX_TAGS = 10_000  # in one call
MAX_OBJECT_ITEMS = 10_000  # an object within a config that holds more is not a section of it, but a model or data

_MAX_LIST_ITEMS = MAX_ATTRIBUTE_LENGTH // 3  # as JSON, each takes three characters at least
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SCALARS = (type(None), int, float, str, datetime)
_NUMBER_TYPES = frozenset({type(None), bool, int, float})
_LEAF_TYPES = _NUMBER_TYPES | {str, np.float64, np.float32, np.int64, StoredAttribute}
_ALWAYS_FITS = MAX_CALL_TEXT // MAX_ATTRIBUTE_LENGTH  # so many leaves cannot pass the limits on a call
_CHARACTERS_PER_NUMBER = 20  # of a float in JSON
_MAX_LARGE_OBJECTS = 10  # each costs MAX_OBJECT_ITEMS to find out, so after so many a call's objects all become text


class _TooLargeError(MetranaValidationError):
    """The input as a whole is nested too deeply or holds too much."""


def flatten_attributes(value: object, prefix: str = "", *, lenient: bool = False) -> dict[str, StoredAttribute]:
    """A mapping's leaves by path, under `prefix`. With a prefix, `value` may be a leaf itself.

    An entry that cannot be read is left out with a warning. So, if `lenient`, is one whose path or text is refused.
    """
    flattener = Flattener(lenient=lenient)
    if prefix:
        check_expanded_size("value", value)
        flattener.add(prefix, value)
    else:
        flattener.add_entries("", whole_entries("value", value))
    return flattener.finish()


def flatten_config(config: object) -> dict[str, StoredAttribute]:
    flattener = Flattener(lenient=True)
    flattener.add_entries("config", whole_entries("config", config))
    return flattener.finish()


def whole_entries(argument: str, value: object, environments: int | None = None) -> Entries:
    """The entries of an argument that must have some. A number for each of `environments` counts as one item."""
    is_container = _parts_of(value) is not None
    if is_container:
        check_expanded_size(argument, value, environments)
    try:
        entries = None if isinstance(value, _SCALARS) else entries_of(value, is_config=True)
    except Exception as error:
        raise MetranaValidationError(f"{argument} cannot be read: {_short(error)}") from error
    if entries is None:
        raise refuse(argument, "a mapping, or an object with named fields such as a dataclass", value)
    if not is_container:
        readable = {}
        for place, (_, fetch) in enumerate(entries):
            with contextlib.suppress(Exception):  # `Flattener` warns of it
                readable[place] = fetch()
        check_expanded_size(argument, readable, environments)
    return entries


def check_tags(tags: object) -> list[str]:
    if isinstance(tags, str):
        tags = [tags]
    if not isinstance(tags, Iterable):
        raise refuse("tags", "a string or a list of strings", tags)
    if len(given := list(islice(tags, MAX_TAGS + 1))) > MAX_TAGS:
        raise MetranaValidationError(f"tags has more than {MAX_TAGS:,} tags, which is the limit for one call")
    return [without_passwords(check_name("each of tags", tag))[:MAX_NAME_LENGTH] for tag in given]


def check_expanded_size(argument: str, value: object, environments: int | None = None) -> None:
    """Refuse at once what would be too large when flattened.

    A value that repeats a container or a string is small in memory, but flattening would visit every repeat. This
    visits each container once. It knows Python's own containers; `Flattener` counts the rest as it goes.
    """
    if type(value) is dict and len(value) <= _ALWAYS_FITS and _LEAF_TYPES.issuperset(map(type, value.values())):
        return
    sizes: dict[int, tuple[int, int] | None] = {}  # by id; None while a container is being measured

    def measure(item: Any, depth: int) -> tuple[int, int]:
        """How many items and characters this gives. What is too long by itself is not stored, and gives none."""
        if isinstance(item, str | bytes):
            return 1, len(item) if len(item) <= MAX_ATTRIBUTE_LENGTH else 0
        if is_array(item):
            size = math.prod(shape := tuple(item.shape))
            return 1, 0 if shape == (environments,) or size > _MAX_LIST_ITEMS else size * _CHARACTERS_PER_NUMBER
        if (parts := _parts_of(item)) is None:
            return 1, 0
        if depth > MAX_ATTRIBUTE_NESTING or (known := sizes.get(id(item), ())) is None:
            raise _TooLargeError(f"{argument} holds itself, or is nested more than {MAX_ATTRIBUTE_NESTING} deep")
        if known:
            return known
        sizes[id(item)] = None
        items, characters = 1 + len(parts), 0
        if items <= MAX_ITEMS and _NUMBER_TYPES.issuperset(map(type, parts)):
            items = 1 if is_list(item) and len(parts) == environments else items
        else:
            for part in parts:
                if items > MAX_ITEMS or characters > MAX_CALL_TEXT:
                    break
                part_items, part_characters = (1, 0) if type(part) in _NUMBER_TYPES else measure(part, depth + 1)
                items, characters = items + part_items - 1, characters + part_characters
        _check_totals(argument, items, characters)
        sizes[id(item)] = items, characters
        return items, characters

    measure(value, 0)


def _parts_of(value: object) -> Collection[object] | None:
    if isinstance(value, (dict, UserDict)):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque) and not hasattr(value, "_asdict"):
        return value if len(value) <= _MAX_LIST_ITEMS else None
    if isinstance(value, Namespace):
        return vars(value).values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _check_totals(what: str, items: int, characters: int) -> None:
    if items > MAX_ITEMS:
        raise _TooLargeError(f"{what} holds more than {MAX_ITEMS:,} items, counting each repeat")
    if characters > MAX_CALL_TEXT:
        raise _TooLargeError(f"{what} holds more than {MAX_CALL_TEXT:,} characters, counting each repeat")


def is_array(value: Any) -> bool:
    """Of NumPy, torch, JAX or the like, a single number included."""
    kind = type(value)
    return hasattr(kind, "shape") and hasattr(kind, "dtype") and (hasattr(kind, "tolist") or hasattr(kind, "__array__"))


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not (
        isinstance(value, str | bytes | bytearray | range) or hasattr(value, "_asdict")
    )


class Flattener:
    """Gathers the attributes of one call. If `lenient`, an entry that is refused is only left out, with a warning."""

    def __init__(self, *, lenient: bool = False) -> None:
        self.attributes: dict[str, Any] = {}
        self._lenient = lenient
        self._items, self._characters, self._most_items = 0, 0, MAX_ITEMS
        self._open_objects: set[int] = set()
        self._objects_left = _MAX_LARGE_OBJECTS
        self._left_out: dict[str, str] = {}

    def finish(self) -> dict[str, Any]:
        if self._left_out:
            more = f" (and {len(self._left_out) - 3} more)" if len(self._left_out) > 3 else ""
            warn_caller(
                f"left out {'; '.join(list(self._left_out.values())[:3])}{more}. The other attributes are stored."
            )
        return self.attributes

    def add_entries(self, path: str, entries: Entries, depth: int = 0) -> None:
        for key, fetch in entries:
            name = _text(key)
            self._characters += len(name)
            entry_path = f"{path}/{name}" if path else name
            try:
                self.add(entry_path, fetch(), depth + 1)
            except Exception as error:
                self._leave_out(entry_path, error)

    def flattened(self, path: str, value: object, depth: int) -> dict[str, StoredAttribute]:
        """The attributes of one value, apart from the call's."""
        apart = Flattener(lenient=self._lenient)
        apart._left_out = self._left_out
        try:
            apart.add(path, value, depth)
        except Exception as error:
            apart._leave_out(path, error)
        return apart.attributes

    def _leave_out(self, path: str, error: Exception) -> None:
        if isinstance(error, _TooLargeError) or (isinstance(error, MetranaValidationError) and not self._lenient):
            raise error
        self._left_out.setdefault(path, f"the attribute {path[:80]!r} ({_short(error)})")

    def add(self, path: str, value: object, depth: int = 0) -> None:
        self._count(path, value, depth)
        if type(value) is StoredAttribute:
            self.attributes[check_path(path)] = value
            return
        value = _plain(value)
        if not isinstance(value, _SCALARS):
            before = len(self.attributes)
            is_expanded, value = self._expand(value, partial(self.add_entries, path, depth=depth))
            if is_expanded:
                return
            while len(self.attributes) > before:  # what an object gave before it proved too large
                self.attributes.popitem()
        self.attributes[check_path(path)] = self._leaf(path, _unless_password(path, value), depth)

    def _expand(self, value: object, use: Callable[[Entries], object]) -> tuple[bool, object]:
        """Use a value's entries, and return True with the result. Or else False, with what to store as one leaf.

        That is the value itself if it has no entries. If it has too many, or holds itself, it is the name of its
        class, since its own text would spell them all out.
        """
        if is_plain_mapping(value):
            return True, use(entries_of(value) or [])
        try:
            entries = entries_of(value)
        except Exception:
            entries = None
        if not entries:
            return False, value
        outline = _ADDRESS.sub("", object.__repr__(value))
        if id(value) in self._open_objects or not self._objects_left:
            return False, outline
        is_outermost = not self._open_objects
        if is_outermost:
            self._most_items = min(self._items + MAX_OBJECT_ITEMS, MAX_ITEMS)
        self._open_objects.add(id(value))
        lenient, self._lenient = self._lenient, True
        try:
            return True, use(entries)
        except _TooLargeError:
            if not is_outermost or self._characters > MAX_CALL_TEXT:
                raise
            self._objects_left -= 1
            return False, outline
        except Exception:
            return False, value
        finally:
            self._open_objects.remove(id(value))
            self._lenient = lenient
            if is_outermost:
                self._most_items = MAX_ITEMS

    def _count(self, path: str, value: object, depth: int) -> None:
        self._items += 1
        if isinstance(value, str) and len(value) <= MAX_ATTRIBUTE_LENGTH:
            self._characters += len(value)
        if depth > MAX_ATTRIBUTE_NESTING:
            raise _TooLargeError(f"the attribute {path[:80]!r} is nested more than {MAX_ATTRIBUTE_NESTING} deep")
        if self._items > self._most_items:
            raise _TooLargeError(f"the attributes hold more than {MAX_ITEMS:,} items, at {path[:80]!r}")
        if self._characters > MAX_CALL_TEXT:
            raise _TooLargeError(f"the attributes hold more than {MAX_CALL_TEXT:,} characters, at {path[:80]!r}")

    def _leaf(self, path: str, value: Any, depth: int) -> StoredAttribute:
        leaf: AttributeValue | None
        if isinstance(value, set | frozenset) and all(isinstance(member, str) for member in value):
            leaf = {check_text(f"the attribute {path!r}", _text(member), MAX_ATTRIBUTE_LENGTH) for member in value}
        elif isinstance(value, int):
            leaf = value if -(2**63) <= value < 2**63 else _text(value)
        elif value is None or isinstance(value, float) or (isinstance(value, datetime) and 1 < value.year < 9999):
            leaf = value
        elif isinstance(value, set | frozenset) or is_list(value):
            if len(value) > _MAX_LIST_ITEMS:
                raise MetranaValidationError(
                    f"the attribute {path[:80]!r} has {len(value):,} items; the limit is {MAX_ATTRIBUTE_LENGTH:,} "
                    "characters"
                )
            leaf = json.dumps(self._json(path, value, depth), ensure_ascii=False)
        else:
            leaf = _text(value)
        stored = encode_attribute(leaf)
        if isinstance(leaf, str | set):
            check_text(f"the attribute {path!r}", stored.text_value, MAX_ATTRIBUTE_LENGTH)
        return stored

    def _json(self, path: str, value: Any, depth: int) -> Any:
        self._count(path, value, depth)
        value = _plain(value)
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            return value
        if isinstance(value, set | frozenset) or is_list(value):
            items = [self._json(path, item, depth + 1) for item in value]
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items

        def as_object(entries: Entries) -> dict[str, Any]:
            named = ((_text(key), fetch()) for key, fetch in entries)
            return {name: self._json(path, _unless_password(name, item), depth + 1) for name, item in named}

        is_expanded, result = (False, value) if isinstance(value, _SCALARS) else self._expand(value, as_object)
        return result if is_expanded else _text(result)


def check_path(path: str) -> str:
    return check_name("an attribute's path", path)


def _unless_password(key: str, value: object) -> object:
    return HIDDEN if type(value) in (str, int, bytes) and value and names_a_password(key) else value


def _plain(value: Any) -> Any:
    """Arrays, tensors and other libraries' numbers as Python's own."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return _text(value)
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if is_array(value):
        value = _from_array(value)
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, int | float):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _from_array(array: Any) -> Any:
    shape = tuple(array.shape)
    outline = f"<{type(array).__name__} of shape {shape}>"
    if (size := math.prod(shape)) > _MAX_LIST_ITEMS:
        return outline
    try:
        items = array.tolist() if hasattr(array, "tolist") else np.asarray(array).tolist()
    except Exception:  # a JAX key or tracer, or a tensor with no data
        return _text(array)
    return outline if size > 10_000 and len(str(items)) > MAX_ATTRIBUTE_LENGTH else items


def _text(value: object) -> str:
    """A value as text, without passwords.

    The user's own string is otherwise unchanged, and is refused later if it cannot be stored. An object's text is
    shortened and cleaned instead, since the user did not choose it.
    """
    if isinstance(value, str):
        text = "".join(value) if type(value) is not str else value
        return without_passwords(text) if len(text) <= MAX_ATTRIBUTE_LENGTH else text
    if isinstance(value, int) and value.bit_length() > 14_000:
        text = hex(value)  # Python refuses to write so many decimal digits
    elif isinstance(value, sa.URL):
        text = value.render_as_string(hide_password=True)
    else:
        try:
            text = _ADDRESS.sub("", str(value))
        except Exception:
            text = f"<{type(value).__qualname__}>"
    return made_storable(without_passwords(text[:MAX_ATTRIBUTE_LENGTH]))[:MAX_ATTRIBUTE_LENGTH]


def _short(error: Exception) -> str:
    text = _text(error).partition("\n")[0][:200]
    return text if isinstance(error, MetranaValidationError) else f"{type(error).__name__}: {text}"
