"""Letting the flusher's thread win the GIL back quickly while it writes a batch."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

_SWITCH_INTERVAL_SECS = 0.0002  # a shorter one frees the store sooner, and interrupts training more often

_lock = threading.Lock()
_users = 0
_usual_interval = _our_interval = 0.0


@contextlib.contextmanager
def quick_turns() -> Iterator[None]:
    """Shorten the interpreter's switch interval for the block.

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
                _restore()


def _restore() -> None:
    if sys.getswitchinterval() == _our_interval:  # or else the program has chosen its own meanwhile
        # The interpreter rounds down to whole microseconds.
        sys.setswitchinterval(_usual_interval + 1e-7)


def _after_fork_in_child() -> None:
    global _lock, _users
    if _users:
        _restore()
    _lock, _users = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
