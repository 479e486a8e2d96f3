"""The result of any `QueryClient` call, as JSON for the portal and as a table for its CSV."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd

from metrana.explain import Explanation
from metrana.model.errors import QueryValueError
from metrana.server.responses import cells, json_float, utc_text

_LARGEST_EXACT = 2**53


def answer_of(result: object) -> dict[str, Any]:
    """A frame's `columns`, `length` and `attrs`, or any other result's `value`."""
    if isinstance(result, pd.DataFrame):
        return _plain(result)
    if isinstance(result, Explanation):
        return {"value": result.to_dict()}
    # As pairs, since JavaScript would reorder keys that look like numbers.
    return {"value": _plain(list(result.items()) if isinstance(result, dict) else result)}


def size_of(result: object) -> int:
    """The rows of its frames and the values of its arrays."""
    if isinstance(result, pd.DataFrame):
        return len(result)
    if isinstance(result, np.ndarray):
        return result.size
    if dataclasses.is_dataclass(result):
        result = _fields(result)
    return sum(map(size_of, result.values())) if isinstance(result, Mapping) else 0


def table_of(result: object, path: Sequence[str]) -> dict[str, list[object]]:
    """The columns, by name, of the part of a result that `path` leads to."""
    for name in path:
        parts = _fields(result) if dataclasses.is_dataclass(result) else result
        if not isinstance(parts, Mapping) or name not in parts:
            raise QueryValueError(f"the result has no part {name!r}")
        result = parts[name]
    if isinstance(result, Mapping):
        return {"attribute": list(result), "value": list(map(_cell, result.values()))}
    if not isinstance(result, pd.DataFrame):
        raise QueryValueError("the result is no table")
    columns: dict[str, list[object]] = {}
    for parts, column in _frame_columns(result):
        name = " ".join(map(str, parts))
        # pandas gives missing text as NaN, which would be written as the text "nan".
        values = cells(column) if isinstance(column.dtype, pd.StringDtype) else column.tolist()
        columns[f"attr({name})" if name in columns else name] = list(map(_cell, values))
    return columns


def _cell(value: object) -> object:
    return ", ".join(sorted(value)) if isinstance(value, set | frozenset) else value


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _frame_columns(frame: pd.DataFrame) -> Iterator[tuple[tuple[str, ...], pd.Index | pd.Series]]:
    """The named levels of the index, then the columns, each with the parts of its name."""
    frame = frame.copy(deep=False)
    frame.attrs = {}  # which pandas would copy for each column
    for level, name in enumerate(frame.index.names):
        if name is not None:
            yield (name,), frame.index.get_level_values(level)
    for name, column in frame.items():
        yield name if isinstance(name, tuple) else (name,), column


def _plain(value: object) -> Any:
    """Values that JSON can hold and JavaScript can read exactly."""
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float):
        return json_float(value)
    if isinstance(value, int):
        return value if abs(value) <= _LARGEST_EXACT else str(value)
    if isinstance(value, datetime):
        return utc_text(value)
    if isinstance(value, Enum):
        return str(value)
    if isinstance(value, pd.DataFrame):
        columns = [
            {"name": name, "kind": column.dtype.kind, "values": _plain_column(column)}
            for name, column in _frame_columns(value)
        ]
        return {"columns": columns, "length": len(value), "attrs": _plain(value.attrs)}
    if isinstance(value, pd.Series | pd.Index):
        return _plain_column(value)
    if isinstance(value, np.ndarray):
        values = np.abs(value) if value.dtype.kind == "c" else value
        return {"dtype": str(value.dtype), "shape": value.shape, "values": _plain(values.ravel().tolist())}
    if dataclasses.is_dataclass(value):
        # A video's bytes come by a route that can seek.
        return {name: _plain(item) for name, item in _fields(value).items() if not isinstance(item, bytes)}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, Mapping):
        if any(isinstance(key, tuple) for key in value):
            return _plain(list(value.items()))
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


def _plain_column(column: pd.Index | pd.Series) -> list[object]:
    is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "if"
    if is_numeric and (np.abs(column.to_numpy()) <= _LARGEST_EXACT).all():
        return column.tolist()
    if pd.api.types.infer_dtype(column, skipna=False) == "string" and not column.isna().any():
        return column.tolist()
    return [_plain(value) for value in cells(column)]
