"""A process's one writing connection to each store."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.access import open_for_writing
from metrana.store.databases import network
from metrana.store.databases.database import ONLY_READS, cause_of
from metrana.store.databases.engine import new_engine
from metrana.store.formats.revisions import REVISIONS, find_revision
from metrana.store.location import StoreLocation

STUCK_SECS = 60.0  # after which a Postgres transaction is given up
_TURN_SECS = 15.0  # at least, for another run of this process to finish its transaction
_ATTEMPT_MILLIS = 50  # for SQLite's lock. Between attempts, a fork or another run of this process gets its turn.

_connections: dict[tuple[StoreLocation, int], "WritingConnection"] = {}
_registry_lock = threading.RLock()
_held_over_fork: list["WritingConnection"] = []


class _BusyError(MetranaStoreError):
    """A transaction could not begin, because another process is writing."""


class WritingConnection:
    """Shared by all the process's writers of one store. Get it with `acquire`, and `release` it."""

    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self._engine = new_engine(location, "write")
        self._lock = threading.RLock()
        self._users = self._lane = 0
        self._is_current = False  # whether the store is known to have the current format

    @staticmethod
    def acquire(location: StoreLocation, lane: int = 0) -> "WritingConnection":
        """Each `lane` has a connection of its own, for a server that writes many runs at once."""
        with _registry_lock:
            if (connection := _connections.get((location, lane))) is None:
                connection = (_ToPostgres if location.path is None else _ToSqlite)(location)
                _connections[location, lane], connection._lane = connection, lane
            connection._users += 1
            return connection

    def release(self) -> None:
        with _registry_lock:
            self._users -= 1
            if self._users or _connections.get((self.location, self._lane)) is not self:
                return
            del _connections[self.location, self._lane]
        self._close()

    @contextlib.contextmanager
    def transaction(self, patience: float, *, writing: bool = True) -> Iterator[sa.Connection]:
        """`patience` is how many seconds to wait for another process's lock. The first one upgrades an older store."""
        if not self._is_current:
            with self._turn(patience, writing=False) as connection:
                revision = find_revision(connection, self.location)
            if revision not in (None, REVISIONS[-1]):
                open_for_writing(self.location).dispose()
            self._is_current = True
        with self._turn(patience, writing=writing) as connection:
            yield connection

    @contextlib.contextmanager
    def _turn(self, patience: float, *, writing: bool) -> Iterator[sa.Connection]:
        deadline = time.monotonic() + patience
        while True:
            if not self._lock.acquire(timeout=max(patience, _TURN_SECS)):
                raise MetranaStoreError("another run of this process is holding the connection")
            try:
                with self._begin(patience, writing=writing) as connection:
                    yield connection
                return
            except _BusyError:
                if time.monotonic() > deadline:
                    raise
            except Exception as error:
                if not isinstance(error, MetranaStoreError):
                    self._engine.dispose()
                raise
            finally:
                self._lock.release()
            time.sleep(0.002)

    def cut_if_stuck(self) -> None:
        """From another thread: break a transaction whose server keeps the connection but does not answer."""

    def _begin(self, patience: float, *, writing: bool) -> contextlib.AbstractContextManager[sa.Connection]:
        raise NotImplementedError

    def _close(self) -> None:
        self._engine.dispose()


class _ToSqlite(WritingConnection):
    def __init__(self, location: StoreLocation) -> None:
        super().__init__(location)
        self._path = Path(str(location))
        self._file_id: tuple[int, int] | None = None
        self._lease = network.HostLease(self._path) if network.is_on_network(self._path) else None

    @contextlib.contextmanager
    def _begin(self, patience: float, *, writing: bool) -> Iterator[sa.Connection]:
        self._check_file()
        if writing and self._lease is not None:
            self._lease.renew()
        with self._engine.connect().execution_options(**{ONLY_READS: not writing}) as connection:
            driver: Any = connection.connection.driver_connection
            driver.execute(f"PRAGMA busy_timeout = {_ATTEMPT_MILLIS}")
            try:
                transaction = connection.begin()
            except sa.exc.OperationalError as error:
                if "locked" in cause_of(error):
                    raise _BusyError(cause_of(error)) from error
                raise
            with transaction:
                driver.execute(f"PRAGMA busy_timeout = {round(patience * 1000)}")
                yield connection

    def _check_file(self) -> None:
        """SQLite would go on writing to a file that has been deleted."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            raise MetranaStoreError(f"there is no such file on the host {socket.gethostname()!r}") from None
        if self._file_id != (status.st_dev, status.st_ino):
            self._engine.dispose()
            self._file_id = status.st_dev, status.st_ino

    def _close(self) -> None:
        if self._file_id is not None:
            # While a reader has the store open, SQLite would leave the run in the log, where a copy would miss it.
            with contextlib.suppress(Exception), contextlib.closing(self._engine.raw_connection()) as connection:
                connection.cursor().execute("PRAGMA wal_checkpoint(PASSIVE)")
        super()._close()
        if self._lease is not None:
            self._lease.release()


class _ToPostgres(WritingConnection):
    _socket: tuple[int, float] | None = None  # of the open transaction, and when that began

    @contextlib.contextmanager
    def _begin(self, patience: float, *, writing: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                driver: Any = connection.connection.driver_connection
                self._socket = driver.fileno(), time.monotonic()
                with connection.begin():
                    # The second frees the run's lock if this process is frozen or cut off.
                    connection.exec_driver_sql(
                        f"SET LOCAL lock_timeout = {round(patience * 1000)}; "
                        f"SET LOCAL idle_in_transaction_session_timeout = {round(STUCK_SECS * 1000)}"
                    )
                    yield connection
        finally:
            self._socket = None

    def cut_if_stuck(self) -> None:
        if (current := self._socket) and time.monotonic() - current[1] > STUCK_SECS:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(current[0])) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)


def _before_fork() -> None:
    # Wait for SQLite transactions to end, so that the engines' own hook finds every connection idle and closes it.
    _registry_lock.acquire()
    for connection in _connections.values():
        if isinstance(connection, _ToSqlite) and connection._lock.acquire(timeout=STUCK_SECS):
            _held_over_fork.append(connection)


def _after_fork_in_parent() -> None:
    while _held_over_fork:
        _held_over_fork.pop()._lock.release()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _held_over_fork.clear()
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
