"""From a writer's buffer to its outbox: sealing batches, reporting the run's status, and reading the receipts."""

import logging
import time

from metrana.model.clock import StoreClock
from metrana.model.errors import MetranaRunTakenOverError
from metrana.store.databases.database import cause_of
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope
from metrana.write.calls.state import Calls
from metrana.write.handle import Handle
from metrana.write.sending.outbox import Outbox, warn
from metrana.write.sending.resumption import Resumption

HEARTBEAT_SECS = 10.0


class Sender:
    """Its methods run on the flusher's thread. `status` is None for a writer that has no say in the run's status."""

    def __init__(
        self,
        handle: Handle,
        uid: str,
        status: str | None,
        clock: StoreClock,
        calls: Calls,
        outbox: Outbox,
        resumption: Resumption,
    ) -> None:
        self.handle = handle
        self.status = status
        self.signalled = False  # the next batch says that the run is interrupted, which stands until more is logged
        self.notice: MetranaRunTakenOverError | None = None  # for the next call to raise
        self.sent_points = 0
        self._uid, self._clock, self._calls, self._outbox, self._resumption = uid, clock, calls, outbox, resumption
        self._sequence = 0
        self._sent_status, self._sent_at = status, time.monotonic()
        self._seems_interrupted = self._displaced = False
        calls.clock_offset = clock.offset

    def send(self, *, early: bool = False, patient: bool = False, closing: bool = False) -> None:
        """Post what is in the buffer, or a heartbeat if one is due."""
        status, signalled, self.signalled = self.status, self.signalled, False
        batch, began_at = self._take(early)
        self._seems_interrupted = signalled or (self._seems_interrupted and batch.is_idle)
        if status == "running" and self._seems_interrupted:
            status = "interrupted"
        has_news = bool(batch) or closing or status != self._sent_status
        if not has_news and time.monotonic() - self._sent_at < HEARTBEAT_SECS:
            return
        self._sent_status, self._sent_at = status, time.monotonic()
        self.sent_points += batch.points
        times = began_at + self._clock.offset, self._calls.now()
        may_go_to_server = self.handle.location.is_server or self.handle.location.folder is not None
        pieces = wire.within_limits(batch) if may_go_to_server else [batch]
        for piece in pieces:
            self._sequence += has_news
            sequence, is_last = self._sequence if has_news else 0, closing and piece is pieces[-1]
            envelope = Envelope(self.handle.uid, self._uid, sequence, self.handle.rewinds, *times, status, is_last)
            self._outbox.post(envelope, piece, patient=patient)
        self._read_receipt()

    def catch_up(self, *, patient: bool) -> None:
        self._outbox.catch_up(patient=patient)
        self._read_receipt()

    def secure(self, *, closing: bool = False) -> None:
        """Send, and try harder than the background does to get everything committed."""
        was_waiting = self._outbox.waiting
        self.send(patient=not was_waiting, closing=closing)
        if was_waiting:
            self._outbox.insist(always=closing)
            self._read_receipt()

    def finish(self) -> None:
        self.secure(closing=True)
        self._outbox.finish()
        if self.notice is not None:
            warn(str(self.notice))
        if self._outbox.gone:
            warn(f"the run {self.handle.name!r} was deleted from {self.handle.location} while it was being written")

    def set_clock(self, store_time: int, asked_at: int | None = None) -> None:
        self._clock.note_reading(store_time, asked_at)
        self._calls.clock_offset = self._clock.offset

    def _read_receipt(self) -> None:
        if (receipt := self._outbox.receipt) is None:
            return
        self._outbox.receipt = None
        if receipt.store_time is not None:
            self.set_clock(receipt.store_time)
        self._resumption.shared |= receipt.shared
        if receipt.run_name != self.handle.name:
            self.handle = self.handle._replace(name=receipt.run_name)
        # A rank that has only logged its config loses nothing when another rank rewinds first.
        if receipt.displaced is not None and not self._displaced and self.sent_points:
            self._displaced = True
            self.notice = MetranaRunTakenOverError(
                f"this process is no longer the writer of the run {receipt.run_name!r}: {receipt.displaced}"
            )

    def _take(self, early: bool) -> tuple[Batch, int]:
        try:
            return self._calls.buffer.take(early=early)
        except Exception as error:  # such as a MemoryError
            self._outbox.unreported_loss = f"a batch was DROPPED, because it could not be made ({cause_of(error)})"
            logging.getLogger("metrana").exception(f"metrana: {self._outbox.unreported_loss}")
            return Batch(), 0
