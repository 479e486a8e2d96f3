"""Getting a writer's batches to the store in order, whatever state the store is in."""

import logging
import time
import warnings
from collections import deque

from metrana.model.errors import MetranaWarning, RefusedError
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Receipt, RunGoneError
from metrana.write.sending import link as links
from metrana.write.sending.spool import Spool, UnreadableSpoolError

# While neither the store nor the spool can be written, about this many points wait in memory, in some 100 MB. More
# would ride out a longer failure, at the risk of the training process running out of memory.
MAX_UNSPOOLED_WEIGHT = 2_000_000
_BATCH_WEIGHT = 100  # the memory of a batch with nothing in it, in points
# In the background, how long to wait for the store's lock before spooling. A kill during the wait loses the batch.
_BRIEF_PATIENCE_SECS = 0.5
_LONGEST_PAUSE_SECS = 10.0  # between attempts in a long outage: less load on a failing store, but a later recovery
_CATCH_UP_SECS = 0.5  # spent on old batches at a time, while new ones wait in memory, where a kill would lose them
_LOSS_REPORT_SECS = 60.0  # between two reports of dropped points, so that they do not flood the log

_logger = logging.getLogger("metrana")


def warn(message: str) -> None:
    """Warn from the flusher's thread. If warnings are turned into errors, log it, since nobody could catch it there."""
    try:
        warnings.warn(message, MetranaWarning, stacklevel=2)
    except MetranaWarning:
        _logger.warning(message)


def gap_warning(receipt: Receipt) -> str:
    return (
        f"the run {receipt.run_name!r} has a gap: {receipt.skipped:,} of its batches never reached the store. "
        "They were dropped, or deleted from the spool."
    )


class Outbox:
    """Delivers batches, and keeps those that the store does not take: in the spool, or failing that in memory.

    Only the flusher's thread uses it. Batches in the spool are always older than those in memory.
    """

    def __init__(self, link: links.Link, spool: Spool, store: StoreLocation) -> None:
        self.spool = spool
        self.failure: str | None = None  # why the store last failed, until it works again
        self.failing_since = 0.0
        self.refused = False  # the failure is a server's refusal, which waiting will not end
        self.gone = False  # the run has been deleted from the store
        self.receipt: Receipt | None = None  # the store's reply to the latest batch
        self.unreported_loss: str | None = None  # for `flush` or `close` to raise
        self._dropped_points = self._dropped_changes = 0
        self._loss_summary = ""
        self._link = link
        self._store = store
        self._spooled = False
        self._unspooled: deque[tuple[Envelope, Batch]] = deque()
        self._spool_failure = ""
        self._retry_at = self._report_at = 0.0
        self._moved = False
        self._warned: set[str] = set()

    @property
    def waiting(self) -> bool:
        return (self._spooled or bool(self._unspooled)) and not self.gone

    def post(self, envelope: Envelope, batch: Batch, *, patient: bool) -> None:
        """`patient` says that a caller is waiting, and would rather have the batch committed than spooled."""
        if self.gone or (not self.waiting and self._deliver(envelope, batch, late=False, patient=patient)):
            return
        if envelope.sequence and not self.gone:  # a heartbeat has no number, and is not worth keeping
            self._unspooled.append((envelope, batch))
            self._move_to_spool(warn_at_once=patient)

    def catch_up(self, *, patient: bool) -> None:
        """Deliver waiting batches for a while. Unless `patient`, only if the pause since the last failure is over."""
        if not self.waiting or not (patient or time.monotonic() >= self._retry_at):
            return
        if self._has_moved():  # and some of the spool may have moved with it
            self._move_to_spool(warn_at_once=True)
            return
        deadline = time.monotonic() + _CATCH_UP_SECS
        try:
            for envelope, batch in self.spool.batches():
                if time.monotonic() > deadline or not self._deliver(envelope, batch, late=True, patient=patient):
                    self._move_to_spool(warn_at_once=False)
                    return
        except Exception as error:
            self.note_failure(error)
            if isinstance(error, UnreadableSpoolError):
                self._warn_once("unreadable", f"nothing more can be stored in {self._store} because of {error}")
            return
        self._spooled = False
        while self._unspooled and self._deliver(*self._unspooled[0], late=True, patient=patient):
            self._unspooled.popleft()

    def insist(self, *, always: bool = False) -> None:
        """Deliver every waiting batch, until one fails.

        Once an outage is older than the link's patience this does nothing, so as not to stall callers, unless `always`.
        """
        trying = always or self._patience_left() > 0
        while self.waiting and trying:
            self.catch_up(patient=True)
            trying = self.failure is None

    def finish(self) -> None:
        """The writer is closing. Spool what waits in memory, and report as dropped what cannot be spooled."""
        if self.waiting:
            self._move_to_spool(warn_at_once=True)
        while self._unspooled and not self.gone:
            self._drop()
        if self._loss_summary:
            self._report_losses()
        if self._spooled and not self.gone:
            _logger.warning(
                f"metrana: batches for {self._store} are waiting in {self.spool.folder}. "
                f"Run `{self._sync_command}` on this host, or resume the run, to store them."
            )

    def note_failure(self, error: Exception, began: float | None = None) -> None:
        now = time.monotonic()
        if self.failure is None:
            self.failing_since = began or now
        self.failure, self.refused = cause_of(error), isinstance(error, RefusedError)
        if "no password supplied" in self.failure:
            self.failure += ". A pickled run holds no password: set METRANA_URL or PGPASSWORD for this process"
        self._retry_at = now + min((now - self.failing_since) / 4, _LONGEST_PAUSE_SECS)
        if not self._has_moved():
            self.gone |= isinstance(error, RunGoneError)

    def _has_moved(self) -> bool:
        self._moved = self._link.has_moved()
        if self._moved:
            self.failure = "the file has been moved, replaced or deleted"
            self.spool.leave_the_stores_folder()  # nobody would look beside the old path
        return self._moved

    def _patience_left(self) -> float:
        return self.failing_since + links.PATIENCE_SECS - time.monotonic()

    def _deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patient: bool) -> bool:
        patience, began = min(links.PATIENCE_SECS, _BRIEF_PATIENCE_SECS), time.monotonic()
        if patient:
            patience = links.PATIENCE_SECS if self.failure is None else max(patience, self._patience_left())
        try:
            receipt = self._link.deliver(envelope, batch, late=late, patience=patience)
        except Exception as error:
            _logger.debug("a batch could not be delivered", exc_info=True)
            self.note_failure(error, began)
            return False
        self.failure, self.refused = None, False
        if receipt.skipped and not self._loss_summary:
            self._warn_once("skipped", gap_warning(receipt))
        self.receipt = receipt
        return True

    def _move_to_spool(self, *, warn_at_once: bool) -> None:
        """Move the batches in memory to the spool. A short failure that nobody is waiting on is not worth a warning."""
        warn_at_once |= self._has_moved()
        try:
            while self._unspooled:
                self.spool.add(*self._unspooled[0])
                self._spooled = True
                self._unspooled.popleft()
        except Exception as error:
            self._keep_in_memory(error)
            return
        if self.refused:
            self._warn_once(
                "refused",
                f"{self.failure}. Nothing is lost: this batch and those after it stay in {self.spool.folder}. "
                f"Once that is put right, run `{self._sync_command}` on this host.",
            )
        elif self.failure is not None and not self.gone and (warn_at_once or self._patience_left() <= 0):
            self._warn_once(
                "moved" if self._moved else "failing",
                f"cannot write to the store {self._store} ({self.failure}). Nothing is lost: batches go to "
                f"{self.spool.folder}, and from there to the store when it is back, or by `{self._sync_command}`.",
            )

    @property
    def _sync_command(self) -> str:
        if self._store.folder is not None:
            return f"metrana sync --from {self._store}"
        return "metrana sync --store <its new path>" if self._moved else "metrana sync"

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn(message)

    def _keep_in_memory(self, error: Exception) -> None:
        self._spool_failure = cause_of(error)
        self._warn_once(
            "no spool",
            f"cannot write to the store {self._store} ({self.failure}), nor to the spool ({self._spool_failure}). "
            f"Up to {MAX_UNSPOOLED_WEIGHT:,} points are kept in memory; more will be dropped.",
        )
        weight = sum(_BATCH_WEIGHT + batch.weight for _, batch in self._unspooled)
        if weight > MAX_UNSPOOLED_WEIGHT:
            self._drop()
            if time.monotonic() >= self._report_at:
                self._report_losses()

    def _drop(self) -> None:
        _, batch = self._unspooled.pop()
        if not batch:
            return
        self._dropped_points += batch.points
        self._dropped_changes += batch.changes
        self.unreported_loss = self._loss_summary = (
            f"{self._dropped_points:,} points and {self._dropped_changes:,} attributes were DROPPED, because neither "
            f"the store {self._store} nor the spool {self.spool.folder} could be written ({self._spool_failure})"
        )

    def _report_losses(self) -> None:
        self._report_at = time.monotonic() + _LOSS_REPORT_SECS
        _logger.error(f"metrana: {self._loss_summary}")
