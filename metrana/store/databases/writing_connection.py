"""A process's one writing connection to each store."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.databases import network
from metrana.store.databases.engine import ONLY_READS, join_for_writing
from metrana.store.location import StoreLocation

STUCK_SECS = 60.0  # after which a Postgres transaction is given up
_TURN_SECS = 15.0  # at least, for another run of this process to finish its transaction

_databases: dict[StoreLocation, "Database"] = {}
_registry_lock = threading.RLock()
_held_over_fork: list["Database"] = []


class Database:
    """Shared by all the process's writers of one store. Get it with `acquire`, and `release` it."""

    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self._engine = join_for_writing(location)
        self._lock = threading.RLock()
        self._users = 0
        self._socket: tuple[int, float] | None = None  # of the open Postgres transaction, and when that began
        self._file_id: tuple[int, int] | None = None
        path = location.path
        self._lease = network.HostLease(path) if path is not None and network.is_on_network(path) else None

    @classmethod
    def acquire(cls, location: StoreLocation) -> "Database":
        with _registry_lock:
            if location not in _databases:
                _databases[location] = cls(location)
            _databases[location]._users += 1
            return _databases[location]

    def release(self) -> None:
        with _registry_lock:
            self._users -= 1
            if self._users or _databases.get(self.location) is not self:
                return
            del _databases[self.location]
        self._engine.dispose()
        if self._lease is not None:
            self._lease.release()

    @contextlib.contextmanager
    def transaction(self, patience: float, *, writing: bool = True) -> Iterator[sa.Connection]:
        """`patience` is how many seconds to wait for another process's lock."""
        if not self._lock.acquire(timeout=max(patience, _TURN_SECS)):
            raise MetranaStoreError("another run of this process is holding the connection")
        try:
            self._check_file()
            if writing and self._lease is not None:
                self._lease.renew()
            with self._engine.connect().execution_options(**{ONLY_READS: not writing}) as connection:
                driver: Any = connection.connection.driver_connection
                if self.location.path is not None:
                    driver.execute(f"PRAGMA busy_timeout = {round(patience * 1000)}")
                else:
                    self._socket = driver.fileno(), time.monotonic()
                with connection.begin():
                    if self.location.path is None:
                        # The second frees the run's lock if this process is frozen or cut off.
                        connection.exec_driver_sql(
                            f"SELECT set_config('lock_timeout', '{round(patience * 1000)}', true), "
                            f"set_config('idle_in_transaction_session_timeout', '{round(STUCK_SECS * 1000)}', true)"
                        )
                    yield connection
        except Exception as error:
            if not isinstance(error, MetranaStoreError):
                self._engine.dispose()
            raise
        finally:
            self._socket = None
            self._lock.release()

    def cut_if_stuck(self) -> None:
        """From another thread: break a transaction whose server keeps the connection but does not answer."""
        if (current := self._socket) and time.monotonic() - current[1] > STUCK_SECS:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(current[0])) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def _check_file(self) -> None:
        """SQLite would go on writing to a file that has been deleted."""
        if self.location.path is None:
            return
        try:
            status = self.location.path.stat()
        except FileNotFoundError:
            raise MetranaStoreError(f"there is no such file on the host {socket.gethostname()!r}") from None
        if self._file_id != (status.st_dev, status.st_ino):
            self._engine.dispose()
            self._file_id = status.st_dev, status.st_ino


def _before_fork() -> None:
    # Wait for SQLite transactions to end, so that the engines' own hook finds every connection idle and closes it.
    _registry_lock.acquire()
    for database in _databases.values():
        if database.location.path is not None and database._lock.acquire(timeout=STUCK_SECS):
            _held_over_fork.append(database)


def _after_fork_in_parent() -> None:
    while _held_over_fork:
        _held_over_fork.pop()._lock.release()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _held_over_fork.clear()
    _databases.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
