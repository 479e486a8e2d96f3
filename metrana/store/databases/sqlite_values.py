"""Rows as multi-row VALUES. `executemany` gives up the GIL at every row, and a busy thread is slow to give it back."""

import sqlite3
from itertools import compress
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.store.databases.database import as_list

_STATEMENT_ROWS = (1024, 128, 16)  # few sizes, so that compiled statements are used again
_FEW_ROWS = 16
_OLD_VARIABLE_LIMIT = 999


def execute_values(connection: sa.Connection, head: str, columns: list[Any], tail: str) -> None:
    """Run `head`, a SELECT of these columns, and `tail`. A column that has one value throughout is bound once."""
    count = len(columns[0])
    varies = [count <= _FEW_ROWS or not _is_constant(column) for column in columns]
    varies[0] |= not any(varies)
    bound = list(compress(columns, varies))
    constants = [as_list(column[:1])[0] for column, is_varying in zip(columns, varies, strict=True) if not is_varying]
    names = (f"column{number}" for number in range(1, len(bound) + 1))
    head += f"SELECT {','.join(next(names) if is_varying else '?' for is_varying in varies)} FROM (VALUES "
    row = f"({','.join('?' * len(bound))})"
    most = (_variable_limit(connection) - len(constants)) // len(bound)
    sizes = [min(size, most) for size in _STATEMENT_ROWS]
    driver: Any = connection.connection.driver_connection
    start = 0
    while start < count:
        size = next((size for size in sizes if size <= count - start), count - start)
        parameters = constants + [None] * (size * len(bound))
        for index, column in enumerate(bound, len(constants)):
            parameters[index :: len(bound)] = as_list(column[start : start + size])
        # Without a WHERE, SQLite would take the ON of ON CONFLICT for that of a join.
        driver.execute(f"{head}{','.join([row] * size)}) WHERE 1{tail}", parameters)
        start += size


def _is_constant(column: Any) -> bool:
    if isinstance(column, np.ma.MaskedArray):
        return not column.count()
    if not isinstance(column, np.ndarray):
        return column[0] is None and column.count(None) == len(column)
    if column.dtype.kind != "i" or column[0] != column[-1]:
        return False
    return bool(column.tobytes() == column[:1].tobytes() * len(column))  # NumPy's comparison would give up the GIL


def _variable_limit(connection: sa.Connection) -> int:
    driver: Any = connection.connection.driver_connection
    if hasattr(driver, "getlimit"):
        return int(driver.getlimit(9))  # SQLITE_LIMIT_VARIABLE_NUMBER
    return 32766 if sqlite3.sqlite_version_info >= (3, 32) else _OLD_VARIABLE_LIMIT
