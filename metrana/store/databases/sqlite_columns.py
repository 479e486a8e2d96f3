"""A statement's columns as arrays, each fetched as one text.

Fetching rows makes an object of every value, and gives up the GIL at every row. SQLite writes integers quickly, but
floats slowly and rounded, so a float travels as an integer: itself times a power of two. The power depends on which of
eight *bands* of magnitude it lies in, and the integer's three lowest bits, which are then always 0, name the band.
A row with many floats is quicker to pack by one call of `struct`.
"""

import json
import sqlite3
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints
from metrana.store.databases.expressions import Expression, Template

# A band holds the magnitudes from 2 ** (top - 8) up to 2 ** top. They are tried in this order, the commonest first.
_TOPS = (2, 10, -6, 18, -14, -22, 26, -30)
_UNITS = 2.0 ** (np.array(_TOPS) - 63)
_NULL, _IN_NO_BAND = 1, 2  # no float in a band has so small a code
_PACKED = range(3, 33)  # floats in a row. With fewer, the call into Python costs more than it saves.
_PACKED_NULL = -(2**63)  # the bits of -0.0, which no stored float has


def register(connection: sqlite3.Connection) -> None:
    connection.create_function("metrana_repr", 1, repr)
    for count in _PACKED:
        connection.create_function("metrana_pack", count, struct.Struct(f"{count}d").pack)


def read_columns(connection: sa.Connection, statement: sa.SelectBase) -> list[NDArray[Any]]:
    columns = list(statement.subquery().c)
    floats = [place for place, column in enumerate(columns) if isinstance(column.type, sa.Float)]
    packed = floats if len(floats) in _PACKED else []
    sent = {place: _gathered(column) for place, column in enumerate(columns) if place not in packed}
    texts = connection.execute(sa.select(*sent.values(), _packed([columns[place] for place in packed]))).one()
    arrays = {place: _decoded(columns[place], text) for place, text in zip(sent, texts, strict=False)}
    if packed:
        bits = np.frombuffer(bytes.fromhex(texts[-1] or ""), np.int64).reshape(-1, len(packed))
        arrays.update(zip(packed, np.where(bits == _PACKED_NULL, np.nan, bits.view(np.float64)).T, strict=True))
    return [arrays[place] for place in range(len(columns))]


def read_floats_for_each(
    connection: sa.Connection, rows: sa.FromClause, search: sa.Select[Any], floats: Sequence[Expression]
) -> Floats:
    codes = " || ',' || ".join(_FLOAT_CODE.replace("{0}", f"{{{place}}}") for place in range(len(floats)))
    of_one = search.add_columns(Template(codes, *floats)).scalar_subquery()
    return _floats(connection.scalar(sa.select(sa.func.group_concat(of_one, type_=sa.Text)).select_from(rows)) or "")


def _power_of_two(exponent: int) -> str:
    """As arithmetic on integers, since SQLite may misread a decimal number by a bit."""
    operator, (whole_parts, rest) = "*" if exponent > 0 else "/", divmod(abs(exponent), 60)
    return f"(1.0{f' {operator} {2**60}' * whole_parts} {operator} {2**rest})"


def _in_band(band: int) -> str:
    top = _TOPS[band]
    least, most = _power_of_two(top - 8), f"({_power_of_two(top)} - {_power_of_two(top - 53)})"
    code = f"CAST({{0}} * {_power_of_two(63 - top)} AS INTEGER){f' + {band}' if band else ''}"
    return f"WHEN {{0}} BETWEEN {least} AND {most} OR {{0}} BETWEEN -{most} AND -{least} THEN {code}"


_FLOAT_CODE = (
    f"CASE {_in_band(0)} WHEN {{0}} = 0 THEN 0 WHEN {{0}} IS NULL THEN {_NULL} "
    f"{' '.join(map(_in_band, range(1, len(_TOPS))))} ELSE '#' || metrana_repr({{0}}) || '#' END"
)


def _packed(floats: Sequence[Expression]) -> Expression:
    if not floats:
        return sa.null()
    values = (sa.func.ifnull(column, sa.literal_column("-0.0")) for column in floats)
    return sa.func.group_concat(sa.func.hex(sa.func.metrana_pack(*values)), "")


def _gathered(column: Expression) -> Expression:
    if isinstance(column.type, sa.LargeBinary):
        return sa.func.group_concat(sa.func.hex(column), "")
    if isinstance(column.type, sa.Float):
        return sa.func.group_concat(Template(_FLOAT_CODE, column))
    return sa.func.group_concat(column) if isinstance(column.type, sa.Integer) else sa.func.json_group_array(column)


def _decoded(column: Expression, text: str | None) -> NDArray[Any]:
    if isinstance(column.type, sa.LargeBinary):
        return np.frombuffer(bytes.fromhex(text or ""), np.uint8)
    if isinstance(column.type, sa.Float):
        return _floats(text or "")
    if isinstance(column.type, sa.Integer):
        return _integers(text or "")
    return np.array(json.loads(text or "[]"), dtype=object)


def _integers(text: str) -> Ints:
    return np.fromstring(text, np.int64, sep=",")


def _floats(text: str) -> Floats:
    parts = text.split("#") if "#" in text else [text]  # a float in no band is spelled out between two of these
    codes = _integers(str(_IN_NO_BAND).join(parts[::2]))
    values = (codes & ~7) * _UNITS[codes & 7]
    values[codes == _NULL] = np.nan
    values[codes == _IN_NO_BAND] = list(map(float, parts[1::2]))
    return values
