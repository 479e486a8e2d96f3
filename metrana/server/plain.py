"""The client's results as values that JSON can hold and JavaScript can read exactly."""

import dataclasses
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from metrana.server.responses import cells, json_float, utc_text

_LARGEST_EXACT = 2**53


def frame_columns(frame: pd.DataFrame) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The named levels of the index, then the columns, each with the parts of its name."""
    for level, name in enumerate(frame.index.names):
        if name is not None:
            yield (name,), frame.index.get_level_values(level)
    for name, column in frame.items():
        yield name if isinstance(name, tuple) else (name,), column


def plain(value: Any) -> Any:
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, float):
        return json_float(value)
    if isinstance(value, int):
        return value if abs(value) <= _LARGEST_EXACT else str(value)
    if isinstance(value, datetime):
        return utc_text(value)
    if isinstance(value, pd.Series | pd.Index):
        return _plain_column(value)
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, Mapping):
        if any(isinstance(key, tuple) for key in value):
            return plain(list(value.items()))
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


def _plain_column(column: Any) -> list[Any]:
    is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "if"
    if is_numeric and (np.abs(column.to_numpy()) <= _LARGEST_EXACT).all():
        return column.tolist()
    if pd.api.types.infer_dtype(column, skipna=False) == "string" and not column.isna().any():
        return column.tolist()
    return [plain(value) for value in cells(column)]
