"""Columns as the data of a binary COPY. Encoding a row at a time, as the driver would, costs ten times as much."""

from typing import Any

import numpy as np

from metrana.store.databases.database import as_list

_START, _END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_NUMBERS = {
    "BIGINT": ">i8",
    "INTEGER": ">i4",
    "SMALLINT": ">i2",
    "DOUBLE PRECISION": ">f8",
    "REAL": ">f4",
    "BOOLEAN": "?",
}


def encode_copy(columns: dict[str, tuple[str, Any]]) -> tuple[list[str], bytes]:
    """From each column's SQL type and values to the columns' names, in the order in which the data has them."""
    fixed, ragged = {}, {}
    for name, (type_name, values) in columns.items():
        if type_name in _NUMBERS and not _has_null(values):
            fixed[name] = np.asarray(values, _NUMBERS[type_name])
        else:
            ragged[name] = _fields(type_name, values)
    count = len(next(iter(columns.values()))[1])
    # A row is its number of fields, then each field's length and bytes. The fields of fixed length go first.
    cells = [np.array(len(columns), ">i2")]
    for values in fixed.values():
        cells += np.array(values.itemsize, ">i4"), values
    heads = np.empty(count, [(f"f{index}", cell.dtype) for index, cell in enumerate(cells)])
    for index, cell in enumerate(cells):
        heads[f"f{index}"] = cell
    if not ragged:
        return list(fixed), b"".join([_START, heads.tobytes(), _END])
    parts = [_each_as_bytes(heads), *(part for field in ragged.values() for part in field)]
    pieces: list[Any] = [None] * (count * len(parts))
    for index, part in enumerate(parts):
        pieces[index :: len(parts)] = part
    return [*fixed, *ragged], b"".join([_START, *pieces, _END])


def _has_null(values: Any) -> bool:
    return np.ma.is_masked(values) if isinstance(values, np.ndarray) and values.dtype != object else None in values


def _fields(type_name: str, values: Any) -> tuple[list[bytes], list[bytes]]:
    """Each value's length, which is -1 for NULL, and its bytes."""
    values = as_list(values)
    if values.count(None) == len(values):
        return [b"\xff" * 4] * len(values), [b""] * len(values)
    present = [value for value in values if value is not None]
    if type_name in _NUMBERS:
        present = _each_as_bytes(np.array(present, _NUMBERS[type_name]))
    elif type_name == "TEXT":
        present = [value.encode() for value in present]
    lengths = np.full(len(values), -1, ">i4")
    if len(present) == len(values):
        lengths[:] = list(map(len, present))
        return _each_as_bytes(lengths), present
    lengths[[value is not None for value in values]] = list(map(len, present))
    remaining = iter(present)
    return _each_as_bytes(lengths), [b"" if value is None else next(remaining) for value in values]


def _each_as_bytes(array: Any) -> list[bytes]:
    return array.view(f"V{array.itemsize}").tolist()
