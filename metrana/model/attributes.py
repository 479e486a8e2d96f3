"""Attribute kinds, and the columns in which a value of each kind is stored."""

import json
import math
from datetime import datetime, timedelta, timezone
from enum import Enum
from typing import NamedTuple

AttributeValue = bool | int | float | str | frozenset[str] | set[str] | datetime

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class AttributeKind(str, Enum):
    """The type of an attribute's value."""

    BOOL = "bool"
    STRING = "string"
    FLOAT = "float"
    INT = "int"
    STRING_SET = "string_set"
    TIMESTAMP = "timestamp"

    def __str__(self) -> str:
        return self.value


class StoredAttribute(NamedTuple):
    """A value as its row holds it. No `kind` means that the attribute was unset."""

    kind: str | None = None
    int_value: int | None = None
    float_value: float | None = None
    text_value: str | None = None


# An environment's attributes are many, so their rows number the kinds. SQLite stores a 0 or a 1 in no bytes.
KIND_NAMES = ("float", "int", "bool", "timestamp", "string", "string_set", None)
FLOAT, INT, BOOL, TIMESTAMP, STRING, STRING_SET, UNSET = range(len(KIND_NAMES))
_KIND_NUMBERS = {name: number for number, name in enumerate(KIND_NAMES)}
MAX_EXACT_INT = 2**53


class PackedAttribute(NamedTuple):
    """A value as an environment's row holds it. A number has `text` only where a stored float would not be exact."""

    kind: int
    number: float = 0.0
    text: str | None = None


def pack_attribute(stored: StoredAttribute) -> PackedAttribute:
    kind, whole, real, text = stored
    if whole is not None:
        return PackedAttribute(_KIND_NUMBERS[kind], float(whole), str(whole) if abs(whole) > MAX_EXACT_INT else None)
    if kind != "float":
        return PackedAttribute(_KIND_NUMBERS[kind], 0.0, text)
    return PackedAttribute(FLOAT, math.nan if real is None else real + 0.0, text if text in ("nan", "-0.0") else None)


def unpack_attribute(kind: int, number: float | None, text: str | None) -> StoredAttribute:
    if kind >= STRING:
        return StoredAttribute(KIND_NAMES[kind], text_value=text)
    exact = (number or 0.0) if text is None else text
    if kind == FLOAT:
        return encode_attribute(float(exact))
    return StoredAttribute(KIND_NAMES[kind], int(exact), number if kind == INT else None)


def encode_attribute(value: AttributeValue | None) -> StoredAttribute:
    if value is None:
        return StoredAttribute()
    if isinstance(value, bool):
        return StoredAttribute("bool", int(value))
    if isinstance(value, int):
        return StoredAttribute("int", value, float(value))
    if isinstance(value, float):
        # The text keeps what SQLite's REAL loses: NaN and the sign of zero.
        return StoredAttribute("float", None, None if math.isnan(value) else value, repr(float(value)))
    if isinstance(value, str):
        return StoredAttribute("string", text_value=value)
    if isinstance(value, datetime):
        aware = value if value.tzinfo else value.astimezone()
        return StoredAttribute("timestamp", (aware - _EPOCH) // timedelta(microseconds=1))
    return StoredAttribute("string_set", text_value=json.dumps(sorted(value), ensure_ascii=False, indent=0))


def decode_attribute(kind: str | None, int_value: int | None, text_value: str | None) -> AttributeValue | None:
    if int_value is not None:
        if kind == "timestamp":
            return _EPOCH + timedelta(microseconds=int_value)
        return bool(int_value) if kind == "bool" else int(int_value)
    if text_value is None:
        return None
    if kind == "string_set":
        return set(json.loads(text_value))
    return float(text_value) if kind == "float" else text_value


def set_member_marker(member: str) -> str:
    """Text that a stored set holds exactly when it has this member: JSON has a raw newline only before a member."""
    return "\n" + json.dumps(member, ensure_ascii=False)
