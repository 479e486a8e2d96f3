"""The thread that does all of a writer's database work."""

import concurrent.futures
import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

FLUSH_INTERVAL_SECS = 1.0  # about what a kill loses. A shorter one would give more, smaller transactions.
POSTPONED_TICK_SECS = 0.1  # until the next tick, after one that has postponed its sending
_SWITCH_INTERVAL_SECS = 0.0002  # a shorter one frees the store sooner, and interrupts training more often

# The state of `short_switch_interval`, which all the flushers of a process share.
_lock = threading.Lock()
_users = 0
_usual_interval = _our_interval = 0.0

_T = TypeVar("_T")
_Job = tuple[Callable[[], object], "concurrent.futures.Future[Any]"]


class Flusher:
    """Calls `tick` about once a second, and jobs in between. Safe to use from a signal handler or a finalizer.

    A tick that returns True is called again soon.
    """

    def __init__(self, tick: Callable[[], bool], while_waiting: Callable[[], None]) -> None:
        self._tick = tick
        self._while_waiting = while_waiting
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="metrana-flusher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Callable[[], _T]) -> "concurrent.futures.Future[_T]":
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        self._jobs.put((job, future))
        return future

    def call(self, job: Callable[[], _T], deadline: float = float("inf")) -> _T | None:
        """The job's result, or None once the thread has stopped. Raises TimeoutError at the monotonic deadline."""
        if self.is_current:
            return job()
        future = self.submit(job)
        while self._thread.is_alive() or future.done():
            try:
                future.exception(timeout=min(0.25, max(deadline - time.monotonic(), 0)))
            except concurrent.futures.TimeoutError:
                if time.monotonic() >= deadline:
                    raise TimeoutError from None
                self._while_waiting()
            else:
                return future.result()
        return None

    def stop(self) -> None:
        """Call this within a job, which is then the thread's last."""
        self._stopping = True

    def _work(self) -> None:
        due = time.monotonic() + FLUSH_INTERVAL_SECS
        while not self._stopping:
            try:
                job, future = self._jobs.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                pass
            else:
                try:
                    with short_switch_interval():
                        result = job()
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
            if time.monotonic() >= due and not self._stopping:
                began, is_postponed = time.monotonic(), False
                try:
                    with short_switch_interval():
                        is_postponed = self._tick()
                except Exception:
                    logging.getLogger("metrana").exception("metrana: a background flush failed")
                # A kill loses what was logged since the last tick, and while the next one is being stored. To keep
                # that sum near one interval, the next tick comes sooner after one that took long.
                due = began + FLUSH_INTERVAL_SECS - min(time.monotonic() - began, FLUSH_INTERVAL_SECS) / 3
                due = min(due, began + POSTPONED_TICK_SECS) if is_postponed else due


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Shorten the interpreter's switch interval for the block, so that this thread wins the GIL back quickly.

    NumPy and the database give up the GIL a hundred or so times a batch. Beside a busy training thread each would
    take 5 ms to win back, all the while holding the store's lock against other processes. The interval belongs to the
    whole process, so `METRANA_KEEP_SWITCH_INTERVAL=1` leaves it alone.
    """
    global _users, _usual_interval, _our_interval
    if os.environ.get("METRANA_KEEP_SWITCH_INTERVAL", "").lower() not in ("", "0", "false", "no"):
        yield
        return
    with _lock:
        if not _users:
            _usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual_interval, _SWITCH_INTERVAL_SECS))
            _our_interval = sys.getswitchinterval()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore_switch_interval()


def _restore_switch_interval() -> None:
    if sys.getswitchinterval() == _our_interval:  # or else the program has chosen its own meanwhile
        # The interpreter rounds down to whole microseconds.
        sys.setswitchinterval(_usual_interval + 1e-7)


def _after_fork_in_child() -> None:
    global _lock, _users
    if _users:
        _restore_switch_interval()
    _lock, _users = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
