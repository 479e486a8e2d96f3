"""From any config to attributes."""

import dataclasses
import json
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import Enum
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import AttributeValue, StoredAttribute, encode_attribute
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH, MAX_ATTRIBUTE_NESTING
from metrana.write.calls.validation import check_name, check_text, refuse

_MAX_ITEMS = 1_000_000  # in one call; a config that refers to itself many times has no end of them
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_URL_PASSWORD = re.compile(r"(://[^:/@\s]*:)[^\s/]*(?=@)|(\b(?:ssl)?password=)[^&\s'\"]+")


def flatten_attributes(value: object, prefix: str = "") -> dict[str, StoredAttribute]:
    """A mapping's leaves by path, under `prefix`. With a prefix, `value` may be a leaf itself."""
    if not prefix and _as_mapping(value) is None:
        raise refuse("value", "a mapping", value)
    return dict(_Flattener().leaves(prefix, value, 0))


def check_tags(tags: object) -> list[str]:
    if isinstance(tags, str):
        tags = [tags]
    if not isinstance(tags, Iterable):
        raise refuse("tags", "a string or a list of strings", tags)
    return [check_name("each of tags", tag) for tag in tags]


class _Flattener:
    def __init__(self) -> None:
        self._items = 0

    def leaves(self, path: str, value: object, depth: int) -> Iterable[tuple[str, StoredAttribute]]:
        self._count(path, depth)
        if (mapping := _as_mapping(value)) is not None:
            for key, item in mapping.items():
                name = _text(key)
                yield from self.leaves(f"{path}/{name}" if path else name, item, depth + 1)
            return
        path = check_name("an attribute's path", path)
        stored = encode_attribute(self._leaf(path, value, depth))
        if stored.text_value is not None:
            check_text(f"the attribute {path!r}", stored.text_value, MAX_ATTRIBUTE_LENGTH)
        yield path, stored

    def _count(self, path: str, depth: int) -> None:
        self._items += 1
        if depth > MAX_ATTRIBUTE_NESTING:
            raise MetranaValidationError(
                f"the attribute {path[:80]!r} is nested more than {MAX_ATTRIBUTE_NESTING} deep"
            )
        if self._items > _MAX_ITEMS:
            raise MetranaValidationError(f"the attributes hold more than {_MAX_ITEMS:,} items, at {path[:80]!r}")

    def _leaf(self, path: str, value: Any, depth: int) -> AttributeValue | None:
        value = _plain(path, value)
        if isinstance(value, set | frozenset) and all(isinstance(member, str) for member in value):
            return {check_text(f"the attribute {path!r}", member, MAX_ATTRIBUTE_LENGTH) for member in value}
        if isinstance(value, list | tuple | set | frozenset):
            return json.dumps(self._json(path, value, depth), ensure_ascii=False)
        if isinstance(value, int):
            return value if -(2**63) <= value < 2**63 else _text(value)
        if isinstance(value, datetime) and 1 < value.year < 9999:
            return value
        return value if value is None or isinstance(value, float) else _text(value)

    def _json(self, path: str, value: Any, depth: int) -> Any:
        self._count(path, depth)
        value = _plain(path, value)
        if (mapping := _as_mapping(value)) is not None:
            return {_text(key): self._json(path, item, depth + 1) for key, item in mapping.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._json(path, item, depth + 1) for item in value]
            return items if isinstance(value, list | tuple) else sorted(items, key=repr)
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            return value
        return _text(value)


def _as_mapping(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _plain(path: str, value: Any) -> Any:
    """Arrays, tensors and NumPy's scalars as Python's own."""
    if isinstance(value, Enum):
        return _text(value)
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    is_tensor = hasattr(type(value), "detach") and hasattr(type(value), "tolist")
    if not is_tensor and not isinstance(value, np.ndarray | np.generic):
        return value
    if np.prod(tuple(value.shape)) > _MAX_ITEMS:
        raise MetranaValidationError(f"the attribute {path[:80]!r} holds more than {_MAX_ITEMS:,} items")
    return value.tolist()


def _text(value: object) -> str:
    if isinstance(value, str):
        text = "".join(value) if type(value) is not str else value
    elif isinstance(value, int) and value.bit_length() > 14_000:
        text = hex(value)  # Python refuses to write so many decimal digits
    elif isinstance(value, sa.URL):
        text = value.render_as_string(hide_password=True)
    else:
        try:
            text = _ADDRESS.sub("", str(value))
        except Exception:
            text = f"<{type(value).__qualname__}>"
    if "://" in text and len(text) <= MAX_ATTRIBUTE_LENGTH:
        return _URL_PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)
    return text
