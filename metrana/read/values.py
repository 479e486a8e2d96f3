"""A query's arguments and results as bytes, between a client and a team's server: JSON, then raw arrays.

It is never pickle. Besides plain values, arrays and frames, it knows only the classes of this package's reading side,
and it rebuilds their objects field by field. Of their code it calls only the checks that an argument makes of itself.
"""

import dataclasses
import importlib
import inspect
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.read.frames.dtypes import texts

_OUR_MODULES = re.compile(r"metrana\.(model|metrics|read|query|explain|diagnose|report)(\.[a-z]\w*)*")
_HEADER_LENGTH = struct.Struct("<Q")
_MOST_ITEMS = 2_000_000  # of an iterable among the arguments, which may have no end
_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MASKED = pd.arrays.IntegerArray, pd.arrays.BooleanArray, pd.arrays.FloatingArray
_CONSTANTS = {"NA": pd.NA, "NaT": pd.NaT}


def encode(value: object, *, as_arguments: bool = False) -> bytes:
    """Among arguments, an object of any other class travels as its class's name and its items, if it has any."""
    encoder = _Encoder(as_arguments)
    header = json.dumps(encoder.value(value), separators=(",", ":")).encode()
    return b"".join([_HEADER_LENGTH.pack(len(header)), header, *encoder.buffers])


def decode(data: bytes, *, as_arguments: bool = False) -> Any:
    """Arguments come from anybody with a token, so they hold no array or frame, whose size could be a lie."""
    end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data)[0]
    decoder = (_ArgumentDecoder if as_arguments else _ResultDecoder)(memoryview(data)[end:])
    return decoder.value(json.loads(data[_HEADER_LENGTH.size : end]))


def import_ours(module: str, name: str) -> Any:
    """Something that a module of the reading side defines."""
    if not _OUR_MODULES.fullmatch(module):
        raise LookupError(module)
    if getattr(defined := getattr(importlib.import_module(module), name), "__module__", None) != module:
        raise LookupError(name)
    return defined


class _Encoder:
    """A plain value stands for itself. Anything else is a list, whose first item names a method of the decoder."""

    def __init__(self, as_arguments: bool) -> None:
        self.buffers: list[Any] = []
        self._as_arguments, self._size = as_arguments, 0

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _COLLECTIONS.values():
            return ["collection", kind.__name__, self._each(value)]
        if ours := next((base for base in kind.__mro__ if _OUR_MODULES.fullmatch(base.__module__)), None):
            return self._ours(value, ours)
        if value is pd.NA or value is pd.NaT:
            return ["constant", "NA" if value is pd.NA else "NaT"]
        if isinstance(value, pd.Timestamp):
            return ["timestamp", value.isoformat(), value.unit]
        if isinstance(value, datetime):
            return ["datetime", value.isoformat()]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return ["scalar", value.dtype.str, value.item()]
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, Mapping):
            return ["mapping", self._each(value.keys()), self._each(value.values())]
        if isinstance(value, bytes):
            return ["bytes", self._buffer(value), len(value)]
        return self._foreign(value) if self._as_arguments else self._data(value)

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _PLAIN else self.value(value) for value in values]

    def _ours(self, value: Any, kind: type) -> Any:
        if isinstance(value, Enum):
            return ["ours", kind.__module__, kind.__name__, value.name, {}]
        base: Any = None
        if isinstance(value, str):
            base = str.__str__(value)
        elif isinstance(value, tuple | BaseException):
            base = self.value(value.args if isinstance(value, BaseException) else tuple(value))
        if dataclasses.is_dataclass(kind):
            state = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        else:
            state = getattr(value, "__dict__", {})
        return ["ours", kind.__module__, kind.__name__, base, dict(zip(state, self._each(state.values()), strict=True))]

    def _foreign(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if inspect.isroutine(value):
            raise QueryTypeError("a function cannot be sent to a server, so this call needs the database itself")
        items = None
        if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
            items = self._each(islice(value, _MOST_ITEMS + 1))
            if len(items) > _MOST_ITEMS:
                raise QueryValueError(f"an argument has more than {_MOST_ITEMS:,} items, the limit for a server")
        return ["foreign", type(value).__name__, str(value)[:200] if items is None else "", items]

    def _data(self, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            columns = [self._column(column) for _, column in value.items()]
            return ["frame", columns, self.value(value.columns), self.value(value.index), self.value(value.attrs)]
        if isinstance(value, pd.Series):
            return ["series", self._column(value), self.value(value.index), self.value(value.name)]
        if isinstance(value, pd.MultiIndex):
            return ["levels", self._each(value.levels), self._each(value.codes), self._each(value.names)]
        if isinstance(value, pd.RangeIndex):
            return ["range", value.start, value.stop, value.step, self.value(value.name)]
        if isinstance(value, pd.Index):
            return ["index", self._column(value), self.value(value.name)]
        if isinstance(value, pd.Interval):
            return ["interval", self.value(value.left), self.value(value.right), value.closed]
        if type(value).__module__ == __name__:  # a stand-in from among the arguments, such as a group's key
            return str(value)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a result holds a {type(value).__name__}, which cannot be sent")
        if value.dtype.hasobject:
            return ["objects", value.shape, self._each(value.ravel().tolist())]
        return ["array", value.dtype.str, value.shape, self._buffer(np.ascontiguousarray(value).tobytes())]

    def _column(self, column: pd.Series | pd.Index) -> Any:
        dtype, array = column.dtype, column.array
        if isinstance(dtype, np.dtype):
            return self.value(column.to_numpy())
        if isinstance(array, _MASKED):
            return ["masked", self.value(array.to_numpy(dtype.numpy_dtype, na_value=0)), self.value(array.isna())]
        if isinstance(dtype, pd.StringDtype):
            return ["texts", array.to_numpy(object, na_value=None).tolist()]
        if isinstance(dtype, pd.DatetimeTZDtype):
            return ["times", self.value(array.tz_convert(None).to_numpy()), str(dtype.tz)]
        if isinstance(dtype, pd.CategoricalDtype):
            return ["categories", self.value(array.codes), self.value(dtype.categories), bool(dtype.ordered)]
        return ["extension", self._each(array), str(dtype)]

    def _buffer(self, data: bytes) -> int:
        self.buffers.append(data)
        self._size += len(data)
        return self._size - len(data)


class _Decoder:
    def __init__(self, buffers: memoryview) -> None:
        self._buffers = buffers

    def value(self, encoded: Any) -> Any:
        return encoded if type(encoded) in _PLAIN else getattr(self, f"read_{encoded[0]}")(*encoded[1:])

    def _each(self, encoded: list[Any]) -> list[Any]:
        return [item if type(item) in _PLAIN else self.value(item) for item in encoded]

    def read_collection(self, kind: str, items: list[Any]) -> object:
        return _COLLECTIONS[kind](self._each(items))

    def read_mapping(self, keys: list[Any], values: list[Any]) -> object:
        return dict(zip(self._each(keys), self._each(values), strict=True))

    def read_constant(self, name: str) -> object:
        return _CONSTANTS[name]

    def read_timestamp(self, text: str, unit: Any) -> object:
        return pd.Timestamp(text).as_unit(unit)

    def read_datetime(self, text: str) -> object:
        return datetime.fromisoformat(text)

    def read_scalar(self, dtype: str, number: float) -> object:
        if np.dtype(dtype).kind not in "biuf":
            raise TypeError(dtype)
        return np.dtype(dtype).type(number)

    def read_bytes(self, start: int, size: int) -> object:
        return b""  # no call takes bytes, so only the type matters, for the message that says so

    def read_foreign(self, name: str, text: str, items: list[Any] | None) -> object:
        """A stand-in that a call's checks take or refuse as they would the real thing, and in the same words."""
        if items is not None:
            listed = self._each(items)
            return type(name, (), {"__iter__": lambda _: iter(listed), "__len__": lambda _: len(listed)})()
        return type(name, (), {"__repr__": lambda _: text})()

    def read_ours(self, module: str, name: str, base: Any, state: dict[str, Any]) -> object:
        if not isinstance(kind := import_ours(module, name), type):
            raise TypeError(name)
        if issubclass(kind, Enum):
            return kind[base]
        made: Any
        if issubclass(kind, str):
            made = str.__new__(kind, self.value(base))
        elif issubclass(kind, tuple):
            made = tuple.__new__(kind, self.value(base))
        elif issubclass(kind, BaseException):
            made = kind.__new__(kind)
            made.args = self.value(base)
        else:
            made = object.__new__(kind)
        if dataclasses.is_dataclass(kind) and state.keys() != {field.name for field in dataclasses.fields(kind)}:
            raise TypeError(f"{name} has other fields in this version")
        if state:
            vars(made).update(zip(state, self._each(list(state.values())), strict=True))
        return made


class _ArgumentDecoder(_Decoder):
    def read_ours(self, module: str, name: str, base: Any, state: dict[str, Any]) -> object:
        made = super().read_ours(module, name, base, state)
        if check := getattr(type(made), "__post_init__", None):
            check(made)
        return made


class _ResultDecoder(_Decoder):
    def read_bytes(self, start: int, size: int) -> object:
        return bytes(self._buffers[start : start + size])

    def read_array(self, dtype: str, shape: list[int], start: int) -> np.ndarray:
        return np.frombuffer(self._buffers, dtype, math.prod(shape), start).reshape(shape).copy()

    def read_objects(self, shape: list[int], items: list[Any]) -> object:
        return np.fromiter(self._each(items), object, len(items)).reshape(shape)

    def read_masked(self, values: Any, missing: Any) -> object:
        numbers = self.value(values)
        return _MASKED["ibf".index(numbers.dtype.kind.replace("u", "i"))](numbers, self.value(missing))

    def read_texts(self, items: list[str | None]) -> object:
        column = texts(items)
        return column.to_numpy() if column.dtype == object else column.array

    def read_times(self, times: Any, zone: str) -> object:
        return pd.DatetimeIndex(self.value(times)).tz_localize("UTC").tz_convert(zone).array

    def read_categories(self, codes: Any, categories: Any, ordered: bool) -> object:
        return pd.Categorical.from_codes(self.value(codes), self.value(categories), ordered)

    def read_extension(self, items: list[Any], dtype: str) -> object:
        return pd.array(self._each(items), dtype)

    def read_interval(self, left: Any, right: Any, closed: Any) -> object:
        return pd.Interval(self.value(left), self.value(right), closed)

    def read_index(self, column: Any, name: Any) -> object:
        values = self.value(column)
        return pd.Index(values, dtype=values.dtype, name=self.value(name), tupleize_cols=False)

    def read_range(self, start: int, stop: int, step: int, name: Any) -> object:
        return pd.RangeIndex(start, stop, step, name=self.value(name))

    def read_levels(self, levels: list[Any], codes: list[Any], names: list[Any]) -> object:
        return pd.MultiIndex(self._each(levels), self._each(codes), names=self._each(names), verify_integrity=False)

    def read_series(self, column: Any, index: Any = None, name: Any = None) -> pd.Series:
        values = self.value(column)
        return pd.Series(values, self.value(index), values.dtype, self.value(name), copy=False)

    def read_frame(self, columns: list[Any], names: Any, index: Any, attrs: Any) -> object:
        rows = self.value(index)
        frame = pd.DataFrame(dict(enumerate(map(self.read_series, columns))), index=pd.RangeIndex(len(rows)))
        frame.columns, frame.index, frame.attrs = self.value(names), rows, self.value(attrs)
        return frame
