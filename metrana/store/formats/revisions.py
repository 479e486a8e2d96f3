"""Recognising a store's format."""

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.databases.engine import database_of
from metrana.store.location import StoreLocation

VERSION_TABLE = "mt_version"
# Oldest first. They are listed here so that opening a current store need not import Alembic.
REVISIONS = ("0001", "0002", "0003")
FIRST_FORMAT = REVISIONS[0]


class NoStoreError(MetranaStoreError):
    """Nothing has been logged to this place yet."""


def revision_of(connection: sa.Connection) -> str:
    """The store's format. As a transaction's first read, it also keeps the format from changing until the end."""
    database_of(connection).hold_table(connection, VERSION_TABLE, alone=False)
    revision = str(connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar())
    if revision not in REVISIONS:
        raise MetranaStoreError(
            f"the store has format {revision}, from a newer version of metrana-sql; "
            f"this one knows formats up to {REVISIONS[-1]}. Upgrade the package."
        )
    return revision


def find_revision(connection: sa.Connection, location: StoreLocation) -> str | None:
    """As `revision_of`, or None where a store could be created."""
    tables = sa.inspect(connection).get_table_names()
    if VERSION_TABLE in tables:
        return revision_of(connection)
    if tables and not database_of(connection).holds_other_tables:
        raise MetranaStoreError(f"{location} is not a metrana store: it is a SQLite database with other tables")
    return None
