"""Reading a store that an earlier release wrote, without changing it.

Since format 0002, formats have only added tables, and a table that a store lacks reads as empty. Format 0001 is laid
out differently, so a SQLite store of that format is read through an upgraded private copy.
"""

import contextlib
import hashlib
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.databases.database import cause_of
from metrana.store.databases.engine import new_engine, new_engine_on_stand_in
from metrana.store.databases.sqlite_connections import file_state
from metrana.store.formats.revisions import FIRST_FORMAT, REVISIONS, VERSION_TABLE, revision_of
from metrana.store.formats.upgrading import upgrade_copy
from metrana.store.location import StoreLocation
from metrana.store.tables import metadata

_OPENING_WITH = re.compile(r"\s*WITH(\s+RECURSIVE)?\s", re.IGNORECASE)


def in_current_format(engine: sa.Engine, location: StoreLocation) -> sa.Engine:
    """From a reading engine on a store of any format, one on which every statement of this version runs."""
    with engine.connect() as connection:
        revision = revision_of(connection)
        if revision == REVISIONS[-1]:
            return engine
        absent = metadata.tables.keys() - set(sa.inspect(connection).get_table_names())
    if revision != FIRST_FORMAT:
        _read_as_empty(engine, [metadata.tables[name] for name in sorted(absent)], revision)
        return engine
    engine.dispose()
    if location.path is None:
        raise MetranaStoreError(
            f"the store {location} was written by metrana-sql 0.1, and must be upgraded before it can be read: "
            "run `metrana upgrade` on it, as the owner of its tables."
        )
    engine = new_engine_on_stand_in(location, lambda: _file_to_read(location))
    engine.connect().close()  # makes the copy now, and not within the first query's time limit
    return engine


def discard_private_copy(location: StoreLocation) -> None:
    if location.path is not None:
        shutil.rmtree(_folder_of_copy(location.path), ignore_errors=True)


def _read_as_empty(engine: sa.Engine, absent: list[sa.Table], revision: str) -> None:
    """A statement that names an absent table gets a WITH clause, which gives that name to a query of no rows."""

    def no_rows(table: sa.Table) -> str:
        columns = (sa.cast(sa.null(), column.type).label(column.name) for column in table.c)
        return f"{table.name} AS ({sa.select(*columns).where(sa.false()).compile(engine)})"

    definitions = {table.name: no_rows(table) for table in absent}

    @sa.event.listens_for(engine, "before_cursor_execute", retval=True)
    def define(connection: sa.Connection, _cursor: object, sql: str, parameters: Any, *_: object) -> tuple[str, Any]:
        named = (name for name in definitions if name in sql and re.search(rf"\b{name}\b", sql))  # `in` is far quicker
        needed = ", ".join(definitions[name] for name in named)
        # A writer may have upgraded the store since this engine was made.
        if not needed or connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar() != revision:
            return sql, parameters
        if opening := _OPENING_WITH.match(sql):
            return f"{opening[0]}{needed}, {sql[opening.end() :]}", parameters
        return f"WITH {needed} {sql}", parameters


def _folder_of_copy(path: Path) -> Path:
    return platformdirs.user_cache_path("metrana") / "copies" / _digest(path.resolve())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _file_to_read(location: StoreLocation) -> Path:
    """The copy of the store as it is now, made if need be; or the store itself, once a writer has upgraded it."""
    assert location.path is not None
    folder = _folder_of_copy(location.path)
    copy = folder / f"{_digest((REVISIONS[-1], location.path.stat().st_size, file_state(location.path)))}.db"
    if copy.exists():
        return copy
    with _connection_to(location) as connection:
        if revision_of(connection) != FIRST_FORMAT:
            return location.path
        try:
            _make_copy(connection, copy)
        except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
            raise MetranaStoreError(
                f"the store {location} was written by metrana-sql 0.1, and is read through an upgraded copy, which "
                f"could not be made in {folder}: {cause_of(error)}. Make room there, or run `metrana upgrade`."
            ) from error
    for outdated in set(folder.glob("*.db")) - {copy}:
        with contextlib.suppress(OSError):
            outdated.unlink()
    return copy


@contextlib.contextmanager
def _connection_to(location: StoreLocation) -> Iterator[sa.Connection]:
    engine = new_engine(location, "read")
    try:
        with engine.connect() as connection:
            yield connection
    finally:
        engine.dispose()


def _make_copy(source: sa.Connection, copy: Path) -> None:
    """It gets its name only when it is whole, so that other processes may be doing the same."""
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent) as drafts:
        draft = Path(drafts, "draft.db")
        with contextlib.closing(sqlite3.connect(draft)) as target:
            driver: Any = source.connection.driver_connection
            driver.backup(target)
            target.execute("PRAGMA journal_mode = delete")
        upgrade_copy(StoreLocation.of(draft))
        os.replace(draft, copy)
