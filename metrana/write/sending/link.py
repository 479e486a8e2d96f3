"""A writer's way to its store."""

from typing import Any, Protocol

import sqlalchemy as sa

from metrana.store.location import StoreLocation
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Delivery, Receipt
from metrana.store.runs.resuming import QUESTIONS, WRITING_QUESTIONS
from metrana.store.writing_connection import WritingConnection
from metrana.write.handle import identify_file

PATIENCE_SECS = 10.0  # for a lock, before a batch goes to the spool


class Link(Protocol):
    def ask(self, question: str, **arguments: Any) -> Any:
        """One of `metrana.store.runs.resuming.QUESTIONS`."""

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        """Commit a batch. After an error it may or may not be stored, and is safe to deliver again."""

    def cut_if_stuck(self) -> None:
        """Called by a thread that is waiting for the one that uses the link."""

    def has_moved(self) -> bool:
        """Whether a SQLite file is no longer where the link found it."""

    def close(self) -> None: ...


class DirectLink:
    """For one writer, in a process that can reach the store."""

    def __init__(self, location: StoreLocation) -> None:
        self._location, self._file = location, identify_file(location)
        self._database = WritingConnection.acquire(location)
        self._delivery = Delivery()

    def ask(self, question: str, **arguments: Any) -> Any:
        return self._transact(QUESTIONS[question], arguments, PATIENCE_SECS, question in WRITING_QUESTIONS)

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        arguments = {"envelope": envelope, "batch": batch, "late": late}
        return self._transact(self._delivery.deliver, arguments, patience, True)

    def cut_if_stuck(self) -> None:
        self._database.cut_if_stuck()

    def has_moved(self) -> bool:
        return identify_file(self._location) != self._file

    def close(self) -> None:
        self._database.release()

    def _transact(
        self, work: Any, arguments: dict[str, Any], patience: float, writing: bool, again: bool = True
    ) -> Any:
        started = False
        try:
            with self._database.transaction(patience, writing=writing) as connection:
                started = True
                return work(connection, **arguments)
        except BaseException as error:
            if started and writing:
                self._delivery.forget()
            # A connection that went stale while idle is no outage.
            if again and not started and isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated:
                return self._transact(work, arguments, patience, writing, again=False)
            raise
