"""Rows as multi-row VALUES. `executemany` gives up the GIL at every row, and a busy thread is slow to give it back."""

import sqlite3
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.store.databases.database import as_list

_STATEMENT_ROWS = (4096, 512, 64)  # few sizes, so that compiled statements are used again
_OLD_VARIABLE_LIMIT = 999


def execute_values(connection: sa.Connection, head: str, columns: list[Any], tail: str) -> None:
    count = len(columns[0])
    literals = [None, *map(_literal, columns[1:])]
    row = f"({','.join(literal or '?' for literal in literals)})"
    bound = [column for column, literal in zip(columns, literals, strict=True) if literal is None]
    most = _variable_limit(connection) // len(bound)
    sizes = [min(size, most) for size in _STATEMENT_ROWS]
    driver: Any = connection.connection.driver_connection
    start = 0
    while start < count:
        size = next((size for size in sizes if size <= count - start), count - start)
        parameters: list[Any] = [None] * (size * len(bound))
        for index, column in enumerate(bound):
            parameters[index :: len(bound)] = as_list(column[start : start + size])
        driver.execute(f"{head}{','.join([row] * size)}{tail}", parameters)
        start += size


def _literal(column: Any) -> str | None:
    """SQL for a column that is all NULL, 0 or 1, which saves binding it."""
    if isinstance(column, np.ma.MaskedArray):
        return None if column.count() else "NULL"
    if not isinstance(column, np.ndarray):
        return "NULL" if column[0] is None and column.count(None) == len(column) else None
    if column.dtype.kind == "i" and len(column) > 64 and column[0] in (0, 1):
        return str(column[0]) if column.tobytes() == column[:1].tobytes() * len(column) else None
    return None


def _variable_limit(connection: sa.Connection) -> int:
    driver: Any = connection.connection.driver_connection
    if hasattr(driver, "getlimit"):
        return int(driver.getlimit(9))  # SQLITE_LIMIT_VARIABLE_NUMBER
    return 32766 if sqlite3.sqlite_version_info >= (3, 32) else _OLD_VARIABLE_LIMIT
