"""Functions that a reading connection adds to SQLite."""

import sqlite3


def register(connection: sqlite3.Connection) -> None:
    """Make the functions available on this connection."""
