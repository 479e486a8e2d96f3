"""The link over which a writer opens its run, sends batches to the store, and asks where the run stands."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from metrana.store.access import open_for_writing
from metrana.store.location import StoreLocation
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Delivery, Receipt
from metrana.store.runs.questions import QUESTIONS
from metrana.store.writing_connection import WritingConnection
from metrana.write.handle import identify_file

# How long to wait for the store's lock before a batch goes to the spool. More would hold up `flush` and `close` in an
# outage; less would spool batches that only had to wait for another writer.
PATIENCE_SECS = 10.0

_T = TypeVar("_T")


class Link(Protocol):
    def ask(self, question: str, **arguments: object) -> Any:
        """The answer, as JSON values, to one of `metrana.store.runs.questions.QUESTIONS`."""

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        """Commit a batch. After an error it may or may not be stored, and is safe to deliver again.

        `late` says that it has waited in a spool, and `patience` is how many seconds to wait for the store's lock.
        """

    def cut_if_stuck(self) -> None:
        """Break a connection whose server has stopped answering. A thread that waits for the flusher calls this."""

    def has_moved(self) -> bool:
        """Whether a SQLite file is no longer where the link found it."""

    def close(self) -> None: ...


class DirectLink:
    """For one writer, in a process that can reach the store."""

    def __init__(self, location: StoreLocation, *, create: bool = False, lane: int = 0) -> None:
        if create:
            open_for_writing(location).dispose()
        self._location, self._file = location, identify_file(location)
        self._database = WritingConnection.acquire(location, lane)
        self._delivery = Delivery()

    def ask(self, question: str, **arguments: object) -> Any:
        answer, writes, patience = QUESTIONS[question]
        return self._transact(answer, arguments, patience or PATIENCE_SECS, writing=writes)

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        arguments = {"envelope": envelope, "batch": batch, "late": late}
        return self._transact(self._delivery.deliver, arguments, patience, writing=True)

    def cut_if_stuck(self) -> None:
        self._database.cut_if_stuck()

    def has_moved(self) -> bool:
        return identify_file(self._location) != self._file

    def close(self) -> None:
        self._database.release()

    def _transact(
        self,
        work: Callable[..., _T],
        arguments: dict[str, object],
        patience: float,
        *,
        writing: bool,
        may_retry: bool = True,
    ) -> _T:
        started = False
        try:
            with self._database.transaction(patience, writing=writing) as connection:
                started = True
                return work(connection, **arguments)
        except BaseException as error:
            if started and writing:
                self._delivery.forget()
            # A server may drop a connection that is idle. That is no outage, so try once more with a new one.
            if may_retry and not started and isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated:
                return self._transact(work, arguments, patience, writing=writing, may_retry=False)
            raise
