"""One process's writing to one run, from its first call to its close."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from metrana.model.clock import StoreClock, now_micros
from metrana.model.errors import MetranaNotInitializedError, MetranaStoreError
from metrana.write.calls.buffer import MAX_WEIGHT, WAKE_WEIGHT, Buffer
from metrana.write.calls.state import Calls, Cause
from metrana.write.handle import Handle
from metrana.write.sending import resumption
from metrana.write.sending.connecting import open_link
from metrana.write.sending.flusher import POSTPONED_TICK_SECS, Flusher
from metrana.write.sending.link import Link
from metrana.write.sending.outbox import Outbox, warn
from metrana.write.sending.pace import Pace
from metrana.write.sending.relay import RelayLink, Transport
from metrana.write.sending.replay import replay_before_joining
from metrana.write.sending.sender import Sender
from metrana.write.sending.spool import Spool, spool_roots

_FOREVER = float("inf")
_T = TypeVar("_T")


def new_writer_uid() -> str:
    """Sorts by age, so that a run's spools are replayed in their writers' order."""
    return f"{now_micros():014x}{uuid.uuid4().hex[:18]}"


class Backlog(Protocol):
    """Where a training loop leaves data without making a logging call, for the writer to pick up.

    Between a policy's calls the logging code is out of the processor's cache, and one call a step would show in
    training's time. Appending to a list does not, and needs no lock.
    """

    def drain(self, calls: Calls, ending: bool) -> None:
        """Move what is waiting into `calls`, and touch nothing else: no `Run`, no recorder and no user's code.

        The writer calls it under its lock, from any thread, while the training loop may be adding more. `ending` says
        that this writer will not call again. An error becomes a warning.
        """


class Writer:
    """The callers' side: the lock, the backlogs, and waiting for the flusher's thread, on which `sender` works."""

    def __init__(
        self, handle: Handle, uid: str, status: str | None, clock: StoreClock, transport: Transport | None = None
    ) -> None:
        self.backlogs: list[Backlog] = []
        self.closed = False
        self.signalled_at = self._sent_early_at = -_FOREVER
        self._lock = threading.RLock()
        self._buffer = Buffer()
        self._woken = self._draining = False
        self._pace = Pace()
        self._faults: set[type] = set()
        self._link: Link = open_link(handle.location) if transport is None else RelayLink(transport)
        self._local_store = handle.location if transport is None or handle.location.folder else None
        spool = Spool([root / f"{handle.uid}.{uid}" for root in spool_roots(self._local_store)])
        self._outbox = Outbox(self._link, spool, handle.location)
        self._flusher = Flusher(self._tick, self._link.cut_if_stuck)
        self.resumption = resumption.Resumption(handle.uid, uid, self._link, self._outbox, self._flusher)
        self._calls = Calls(self._buffer, self.resumption, self._collect_backlogs)
        self.recorded_ids = self._calls.recorded_ids
        self.sender = Sender(handle, uid, status, clock, self._calls, self._outbox, self.resumption)
        self._flusher.start()

    @property
    def handle(self) -> Handle:
        return self.sender.handle

    @property
    def status(self) -> str | None:
        return self.sender.status

    def resume(self, run: dict[str, Any]) -> None:
        """Take up an existing run, as `describe_run` gave it."""
        self.resumption.shared, self.resumption.series_at_start = True, run["series"]
        self.sender.handle = self.handle._replace(name=run["name"], rewinds=run["rewinds"])
        self._calls.resumed_at_rl_step = run["latest_rl_step"]
        self._calls.limit.digests.update(run["series"])

    def join(self) -> None:
        """For a handle: store what a predecessor on this host left, and learn of rewinds since the handle was made."""

        def join() -> None:
            try:
                replay_before_joining(self._link, self._local_store, self.handle.uid)
                asked_at = now_micros()
                self.resume(run := self._link.ask("describe_run", run=self.handle.uid))
                self.sender.set_clock(run["store_time"], asked_at)
            except Exception as error:
                self._outbox.note_failure(error)

        self.resumption.shared, self.resumption.series_at_start = True, None
        self._flusher.call(join)

    def log(self, call: Callable[..., None], *arguments: object) -> None:
        """Run `call(calls, *arguments)` under the lock, and wait if the buffer is then full."""
        with self._lock:
            if self.sender.notice is not None or self.closed or self._outbox.gone:
                self._refuse()
            call(self._calls, *arguments)
        if self._buffer.weight >= WAKE_WEIGHT:
            self._relieve()

    def read(self, look: Callable[[Calls], _T]) -> _T:
        with self._lock:
            self._refuse_if_ended()
            self.drain(self._calls)
            return look(self._calls)

    def drain(self, calls: Calls, ending: bool = False, only: Backlog | None = None) -> None:
        """Empty the backlogs into the buffer. The caller holds the lock."""
        if self._draining or self.closed or self._outbox.gone:  # a signal handler may interrupt a drain
            return
        self._draining = True
        try:
            for backlog in self.backlogs[:] if only is None else [only]:
                self._guarded(backlog.drain, calls, ending)
        finally:
            self._draining = False

    def _collect_backlogs(self) -> None:
        if self.backlogs:
            self.drain(self._calls)

    def drain_if_free(self) -> None:
        """For the flusher's thread, on which whoever holds the lock may be waiting."""
        has_work = self.backlogs or self._calls.waiting_rounds or self._calls.streams.environments.is_eviction_due
        if has_work and self._lock.acquire(timeout=0.05):
            try:
                self.drain(self._calls)
                self._guarded(self._calls.store_rounds, Cause.AUTOMATIC, lambda waiting: waiting.is_overdue())
                self._calls.bound_memory()
            finally:
                self._lock.release()

    def detach(self, backlog: Backlog) -> None:
        with self._lock:
            self.drain(self._calls, True, backlog)
            self.backlogs.remove(backlog)

    def is_in_a_call(self) -> bool:
        """Whether the current thread holds the lock. Only a signal handler can find that it does."""
        try:
            threading.Condition(self._lock).notify()  # the public way to ask a lock who owns it
        except RuntimeError:
            return False
        return True

    def note_signal(self) -> None:
        """The process was told to end, and may not. The run shows as interrupted until more is logged."""
        self.signalled_at, self.sender.signalled = time.monotonic(), True

    def secure(self, deadline: float = _FOREVER, cause: Cause | None = Cause.AUTOMATIC) -> None:
        """Return once everything logged is in the store or in the spool.

        With no `cause`, rollouts that wait for more agents go on waiting, until the timed flush at the latest.
        """
        if not self.is_in_a_call():
            with self._lock:
                self.drain(self._calls)
                if cause is not None and not self.closed:
                    self._guarded(self._calls.store_rounds, cause)
                self._calls.bound_memory()
        self._flusher.call(self.sender.secure, deadline)

    def flush(self, timeout_secs: float | None) -> None:
        deadline = _FOREVER if timeout_secs is None else time.monotonic() + timeout_secs
        outbox, began = self._outbox, time.monotonic()
        try:
            self.secure(deadline, Cause.FLUSH)
            while outbox.waiting:
                if self.finished:
                    raise TimeoutError
                self._flusher.call(lambda: self.sender.catch_up(patient=True), deadline)
                if outbox.waiting and outbox.failure is not None:
                    is_overdue = timeout_secs is None and time.monotonic() > began + resumption.OUTAGE_PATIENCE_SECS
                    if is_overdue or outbox.refused:
                        raise TimeoutError
                    time.sleep(0.1)
        except TimeoutError:
            cause = outbox.failure or "it is taking longer than timeout_secs"
            raise MetranaStoreError(
                f"not everything is committed to {self.handle.location} yet ({cause}). It has been kept."
            ) from None
        self._refuse_if_gone()
        self.refuse_if_lost()

    def refuse_if_lost(self) -> None:
        """Raise for what has been dropped since this last raised."""
        loss, self._outbox.unreported_loss = self._outbox.unreported_loss, None
        if loss is not None:
            raise MetranaStoreError(loss)

    def close(self, status: str | None, deadline: float = _FOREVER) -> None:
        """What the store does not take now stays in the spool."""
        if not self.closed:
            self._end_calls()
            if self.status is not None and status is not None:
                self.sender.status = status
        self._flusher.call(self._finish, deadline)

    def close_soon(self) -> None:
        """Without waiting, for the garbage collector."""
        self._flusher.submit(lambda: self.close(None))

    def _end_calls(self) -> None:
        with self._lock:
            self.drain(self._calls, ending=True)
            if not self.closed:
                self._guarded(self._calls.end)
            self.closed = True

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """For work that no call of the user's is waiting on: its fault must cost neither the rest nor the flush."""
        try:
            work(*arguments)
        except Exception as error:
            if type(error) not in self._faults:
                self._faults.add(type(error))
                warn(f"Could not record steps: {type(error).__name__}: {error} (shown once; training carries on)")

    @property
    def finished(self) -> bool:
        return not self._flusher.is_alive

    def _refuse(self) -> None:
        self._refuse_if_ended()
        notice, self.sender.notice = self.sender.notice, None
        assert notice is not None
        raise notice

    def _refuse_if_ended(self) -> None:
        if self.closed:
            raise MetranaNotInitializedError(
                f'the run {self.handle.name!r} is closed. Continue it with init(..., resume_strategy="allow").'
            )
        self._refuse_if_gone()

    def _refuse_if_gone(self) -> None:
        if self._outbox.gone:
            raise MetranaStoreError(
                f"the run {self.handle.name!r} is no longer in {self.handle.location}: it was deleted, or the store "
                "was replaced. What is logged to it is not stored."
            )

    def _relieve(self) -> None:
        if self._buffer.weight >= (MAX_WEIGHT / 2 if self._buffer.is_mostly_whole else MAX_WEIGHT):
            since = time.monotonic()
            self._flusher.call(self._send_early)
            if self._outbox.failure is None and (advice := self._pace.waited(since, self.sender.sent_points)):
                warn(advice)
        elif not self._woken and self._buffer.is_mostly_whole:
            self._woken = True
            self._flusher.submit(self._send_early)

    # The rest runs on the flusher's thread.

    def _tick(self) -> bool:
        self.drain_if_free()
        # An early batch leaves the RL step under way. Sent at once, that would be cut in two and written twice.
        is_put_off = time.monotonic() < self._sent_early_at + POSTPONED_TICK_SECS / 2
        if not is_put_off:
            self.sender.send(early=self._buffer.weight >= WAKE_WEIGHT)
        self.sender.catch_up(patient=False)
        return is_put_off

    def _send_early(self) -> None:
        self._woken = False
        if self._buffer.weight >= (WAKE_WEIGHT if self._buffer.is_mostly_whole else MAX_WEIGHT):
            self.sender.send(early=True)
            self._sent_early_at = time.monotonic()

    def _finish(self) -> None:
        try:
            self.sender.finish()
        finally:
            self._flusher.stop()
            self._link.close()
