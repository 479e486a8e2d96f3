"""Which database a store is in, and engines on it that survive a fork."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.databases.database import Database, Mode
from metrana.store.databases.postgres_database import Postgres
from metrana.store.databases.sqlite_database import Sqlite
from metrana.store.location import StoreLocation

_SQLITE = Sqlite()
_DATABASES: dict[str, Database] = {"sqlite": _SQLITE, "postgresql": Postgres()}
# Queries have ids in their text, so each new run adds compiled statements, of some 150 kB each, to SQLAlchemy's cache.
# Its default size lets a server gain 100 MB that way. This one holds the usual queries of a dozen runs; going round
# more runs than fit makes small queries take 1.5 times as long.
_READING_POOL = {"pool_size": 5, "max_overflow": 40, "query_cache_size": 256}

_engines: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()


def database_of(connection: sa.Connection | sa.Engine) -> Database:
    return _DATABASES[connection.dialect.name]


def database_at(location: StoreLocation) -> Database:
    if location.is_server:
        raise MetranaStoreError(f"this needs the database itself, and {location} is a team's server")
    return _DATABASES[location.url.get_backend_name()]


def new_engine(location: StoreLocation, mode: Mode) -> sa.Engine:
    """It does not connect yet. One that writes has a single connection."""
    pool = _READING_POOL if mode == "read" else {"pool_size": 1, "max_overflow": 0}
    _engines.add(engine := database_at(location).engine(location, mode, pool))
    return engine


def new_engine_on_stand_in(location: StoreLocation, stand_in: Callable[[], Path]) -> sa.Engine:
    """It reads another SQLite file in place of the store's, and asks which whenever the store has changed."""
    _engines.add(engine := _SQLITE.engine(location, "read", _READING_POOL, stand_in))
    return engine


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes it holds locks that it does not, even on a new connection.
    for engine in list(_engines):
        if engine.dialect.name == "sqlite":
            engine.pool.dispose()


def _after_fork_in_child() -> None:
    for engine in list(_engines):
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
