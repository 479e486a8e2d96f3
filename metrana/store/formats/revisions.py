"""Creating, recognising and upgrading a store's format."""

import threading
import time
from pathlib import Path

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.formats.migrations.progress import Progress, silently
from metrana.store.location import StoreLocation

VERSION_TABLE = "mt_version"
REVISIONS = ("0001", "0002")  # oldest first; kept here so that opening a current store need not import Alembic

_POSTGRES_SCHEMA_LOCK = int.from_bytes(b"metrana", "big")
_CREATION_SECS = 30.0
_alembic_lock = threading.Lock()  # Alembic's context is global


class NoStoreError(MetranaStoreError):
    """Nothing has been logged to this place yet."""


def revision_of(connection: sa.Connection) -> str:
    """The format of the connection's snapshot, which may be any released one on a reading connection."""
    return str(connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar_one())


def is_current(connection: sa.Connection, location: StoreLocation) -> bool:
    return _revision(connection, location) == REVISIONS[-1]


def check(engine: sa.Engine, location: StoreLocation) -> None:
    """Raise unless this is a store of a released format."""
    with engine.connect() as connection:
        revision = _revision(connection, location)
    if revision is None:
        _wait_for_creation(engine, location)
        with engine.connect() as connection:
            revision = _revision(connection, location)
    if revision is None:
        raise NoStoreError(f"there is no store in {location}: nothing has been logged to it")


def create_or_upgrade(engine: sa.Engine, location: StoreLocation, progress: Progress = silently) -> None:
    """Bring the store to the current format in one transaction. Many processes may try at once."""
    with engine.begin() as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_SCHEMA_LOCK)))
        if is_current(connection, location):
            return
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection, "progress": progress})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with _alembic_lock:
            command.upgrade(config, "head")


def _wait_for_creation(engine: sa.Engine, location: StoreLocation) -> None:
    """Wait for a writer that may be creating the store."""
    if location.path is None:
        with engine.connect() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(_POSTGRES_SCHEMA_LOCK)))
        return
    # A SQLite reader cannot wait for a write lock. A creator has set the journal mode, so the file has a page.
    deadline = time.monotonic() + _CREATION_SECS
    while time.monotonic() < deadline:
        status = location.path.stat()
        if time.time() - status.st_mtime > (_CREATION_SECS if status.st_size else 1.0):
            break
        with engine.connect() as connection:
            if _revision(connection, location) is not None:
                break
        time.sleep(0.05)


def _revision(connection: sa.Connection, location: StoreLocation) -> str | None:
    tables = sa.inspect(connection).get_table_names()
    if VERSION_TABLE not in tables:
        # A Postgres database is often shared; a SQLite file with other tables is somebody else's.
        if tables and location.path is not None:
            raise MetranaStoreError(f"{location} is not a metrana store: it is a SQLite database with other tables")
        return None
    revision = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
    if revision not in REVISIONS:
        raise MetranaStoreError(
            f"the store {location} has format {revision}, from a newer version of metrana-sql; "
            f"this one knows formats up to {REVISIONS[-1]}. Upgrade the package."
        )
    return str(revision)
