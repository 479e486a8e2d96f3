"""Creating a store, or bringing it to the current format."""

import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaWarning
from metrana.store.databases.database import ONLY_READS
from metrana.store.databases.engine import database_of, new_engine
from metrana.store.formats.migrations.progress import Progress, silently
from metrana.store.formats.revisions import FIRST_FORMAT, REVISIONS, VERSION_TABLE, find_revision
from metrana.store.location import StoreLocation

PROGRESS_AFTER_SECS = 2.0

_alembic_lock = threading.Lock()  # Alembic's context is global


def create_or_upgrade(engine: sa.Engine, location: StoreLocation, progress_after_secs: float | None) -> bool:
    """In one transaction, so that a failure or a kill leaves the store as it was. Many processes may try at once.

    Returns whether it upgraded the store. An upgrade shows its progress on standard error once it has taken
    `progress_after_secs`.
    """
    with engine.connect().execution_options(**{ONLY_READS: True}) as connection:
        if find_revision(connection, location) == REVISIONS[-1]:
            return False
    with engine.begin() as connection:
        database_of(connection).lock_format(connection, location)
        if (revision := find_revision(connection, location)) == REVISIONS[-1]:
            return False
        if revision is None:
            _migrate(connection, silently)
            return False
        database_of(connection).hold_table(connection, VERSION_TABLE, alone=True)
        live = list(connection.scalars(sa.text("SELECT run FROM metrana_runs WHERE status = 'running' ORDER BY run")))
        _migrate(connection, silently if progress_after_secs is None else _bars(time.monotonic() + progress_after_secs))
    # A job of version 0.2 goes on writing, since later formats only add tables.
    if live and revision == FIRST_FORMAT:
        warnings.warn(
            f"{location} has been upgraded while metrana-sql 0.1 was writing {len(live)} of its runs, "
            f"such as {live[0]!r}. What those log from now on waits in the spool: run `metrana sync` on their hosts.",
            MetranaWarning,
            stacklevel=2,
        )
    return True


def upgrade_copy(location: StoreLocation) -> None:
    """Upgrade a SQLite file that no other process knows of."""
    engine = new_engine(location, "write")
    try:
        with engine.begin() as connection:
            _migrate(connection, _bars(time.monotonic() + PROGRESS_AFTER_SECS))
    finally:
        engine.dispose()


def _migrate(connection: sa.Connection, progress: Progress) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "progress": progress})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(config, "head")


def _bars(shown_from: float) -> Progress:
    from tqdm import tqdm

    def bar(items: Sequence[Any], description: str, /) -> Iterable[Any]:
        return tqdm(items, f"Upgrading: {description}", delay=max(shown_from - time.monotonic(), 0), disable=not items)

    return bar
