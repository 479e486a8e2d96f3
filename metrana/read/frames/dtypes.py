"""Columns with the same types from either database, with or without rows."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from metrana.model.arrays import Floats
from metrana.model.attributes import AttributeValue

Column: TypeAlias = np.ndarray | pd.Series | pd.Index | pd.api.extensions.ExtensionArray

_ATTRIBUTE_TYPES = {
    frozenset({"bool"}): "boolean",
    frozenset({"int"}): "Int64",
    frozenset({"float"}): "float64",
}


def transposed(rows: Sequence[Sequence[Any]], width: int) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


def floats(values: Sequence[float | None] | Column) -> Floats:
    return np.array(values, dtype=np.float64)


def texts(values: Sequence[str | None] | Column) -> pd.Series:
    """In the installed pandas's own type for strings."""
    return pd.Series(values, dtype=pd.Series([""]).dtype)


def optional_ints(values: ArrayLike, missing: ArrayLike) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(np.asarray(values, dtype=np.int64), np.asarray(missing, dtype=bool))


def times(millis: ArrayLike) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.asarray(millis, dtype=np.int64).astype("datetime64[ms]")).tz_localize("UTC")


def attribute(values: Sequence[AttributeValue | None], kinds: frozenset[str]) -> pd.Series:
    if kinds == {"string"}:
        return texts(values)
    if kinds == {"timestamp"}:
        naive = [value.replace(tzinfo=None) if isinstance(value, datetime) else None for value in values]
        return pd.Series(np.array(naive, dtype="datetime64[us]")).dt.tz_localize("UTC")
    return pd.Series(values, dtype=_ATTRIBUTE_TYPES.get(kinds, object))


def assemble(columns: Sequence[Column], names: Sequence[str] | pd.Index, index: pd.Index | None = None) -> pd.DataFrame:
    """A frame whose columns may share a name."""
    frame = pd.DataFrame(dict(enumerate(columns)), index=None if columns else index)
    frame.columns = names
    if index is not None:
        frame.index = index
    return frame
