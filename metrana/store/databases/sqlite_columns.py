"""A statement's columns as arrays, each fetched as one JSON text.

Fetching rows makes an object of every value, and gives up the GIL at every row. SQLite writes integers quickly, but
floats slowly and rounded, so a float travels as an integer: itself times a power of two. The power depends on which of
eight *bands* of magnitude it lies in, and the integer's three lowest bits, which are then always 0, name the band.
"""

import json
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


def read_columns(connection: sa.Connection, statement: sa.Select[Any]) -> list[NDArray[Any]]:
    columns = list(statement.subquery().c)
    sent = (Template(_FLOAT_CODE, one) if isinstance(one.type, sa.Float) else one for one in columns)
    texts = connection.execute(sa.select(*map(sa.func.json_group_array, sent))).one()
    return [_decoded(column, text) for column, text in zip(columns, texts, strict=True)]


def _power_of_two(exponent: int) -> str:
    """As arithmetic on integers, since SQLite may misread a decimal number by a bit."""
    operator, (whole_parts, rest) = "*" if exponent > 0 else "/", divmod(abs(exponent), 60)
    return f"(1.0{f' {operator} {2**60}' * whole_parts} {operator} {2**rest})"


def _in_band(band: int) -> str:
    top = _TOPS[band]
    least, most = _power_of_two(top - 8), f"({_power_of_two(top)} - {_power_of_two(top - 53)})"
    code = f"CAST({{0}} * {_power_of_two(63 - top)} AS INTEGER){f' + {band}' if band else ''}"
    return f"WHEN abs({{0}}) BETWEEN {least} AND {most} THEN {code}"


_FLOAT_CODE = (
    f"CASE {_in_band(0)} WHEN {{0}} = 0 THEN 0 WHEN {{0}} IS NULL THEN {_NULL} "
    f"{' '.join(map(_in_band, range(1, len(_TOPS))))} ELSE metrana_repr({{0}}) END"
)


def _decoded(column: Expression, text: str) -> NDArray[Any]:
    if isinstance(column.type, sa.Float):
        return _floats(text)
    return _integers(text) if isinstance(column.type, sa.Integer) else np.array(json.loads(text), dtype=object)


def _integers(text: str) -> Ints:
    return np.fromstring(text[1:-1], np.int64, sep=",")


def _floats(text: str) -> Floats:
    parts = text.split('"')  # a float in no band is a JSON string
    codes = _integers(str(_IN_NO_BAND).join(parts[::2]))
    values = (codes & ~7) * _UNITS[codes & 7]
    values[codes == _NULL] = np.nan
    values[codes == _IN_NO_BAND] = list(map(float, parts[1::2]))
    return values
