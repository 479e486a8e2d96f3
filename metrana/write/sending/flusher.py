"""The thread that does all of a writer's database work."""

import concurrent.futures
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from metrana.write.sending.turns import quick_turns

FLUSH_INTERVAL_SECS = 1.0  # about what a kill loses. A shorter one would give more, smaller transactions.
RESPITE_SECS = 0.1  # until the next tick, after one that has postponed its sending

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
                    with quick_turns():
                        result = job()
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
            if time.monotonic() >= due and not self._stopping:
                began, is_postponed = time.monotonic(), False
                try:
                    with quick_turns():
                        is_postponed = self._tick()
                except Exception:
                    logging.getLogger("metrana").exception("metrana: a background flush failed")
                # A kill loses what was logged since the last tick, and while the next one is being stored. To keep
                # that sum near one interval, the next tick comes sooner after one that took long.
                due = began + FLUSH_INTERVAL_SECS - min(time.monotonic() - began, FLUSH_INTERVAL_SECS) / 3
                due = min(due, began + RESPITE_SECS) if is_postponed else due
