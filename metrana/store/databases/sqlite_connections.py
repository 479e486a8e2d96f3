"""Connections to a SQLite file, on a local disk, on a network, or in a folder that cannot be written."""

import os
import sqlite3
from pathlib import Path, PurePath

from metrana.store.databases import sqlite_functions

BUSY_TIMEOUT_SECS = 30.0  # for a lock: more would outlast longer transactions, and report a stuck process later
# Of the file's start. Mapped pages are a little quicker to read than others, but count as the process's memory.
_MAPPED_BYTES = 64 * 2**20


class Connection(sqlite3.Connection):
    # Set on a connection that will not see later changes to the store: the `file_state` for which it is true.
    frozen_at: tuple[int, ...] | None = None


def connect_writer(path: Path, on_network: bool, *, create: bool) -> Connection:
    connection = _connect(path, "mode=rwc" if create else "mode=rw")
    connection.execute("PRAGMA page_size = 16384")
    connection.execute(f"PRAGMA synchronous = {'FULL' if on_network else 'NORMAL'}")
    connection.execute("PRAGMA cache_size = -16384")
    connection.execute("PRAGMA journal_size_limit = 67108864")
    return connection


def connect_reader(path: Path, on_network: bool) -> Connection:
    connection = _connect(path, "mode=ro")
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        # To read a WAL database SQLite makes two files beside it. Where it cannot, and there is no log to miss,
        # the file alone is the whole store.
        connection.close()
        state = file_state(path)
        writable = os.access(path.resolve().parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
        if "locked" in str(error) or writable or any(state[1:]):
            raise
        connection = _connect(path, "mode=ro&immutable=1")
        connection.frozen_at = state
    connection.execute(f"PRAGMA mmap_size = {0 if on_network else _MAPPED_BYTES}")
    connection.execute("PRAGMA cache_size = -65536")
    sqlite_functions.register(connection)
    return connection


def file_state(path: Path) -> tuple[int, ...]:
    """When the file, its log and its journal last changed; 0 for a log or a journal that holds nothing."""
    logs = [Path(f"{path.resolve()}{suffix}") for suffix in ("-wal", "-journal")]
    return path.stat().st_mtime_ns, *map(_last_written, logs)


def _last_written(log: Path) -> int:
    try:
        status = log.stat()
    except FileNotFoundError:
        return 0
    return status.st_mtime_ns if status.st_size else 0


def file_uri(path: PurePath) -> str:
    """SQLite takes no host in a URI, so the server of a Windows UNC path goes into the path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else f"file://{uri.removeprefix('file:')}"


def _connect(path: Path, parameters: str) -> Connection:
    return sqlite3.connect(
        f"{file_uri(path)}?{parameters}",
        uri=True,
        timeout=BUSY_TIMEOUT_SECS,
        isolation_level=None,
        check_same_thread=False,
        factory=Connection,
    )
