"""Losing nothing when the process ends: by exit, by an exception, or by SIGTERM."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from metrana.write.sending.writer import Writer

_SIGTERM_SECS = 25.0  # schedulers commonly allow 30 before they kill

_writers: dict[Writer, object] = {}  # with the last unhandled exception from before each began
_previous_handler: Any = None
_installed = False


def status_after(error: BaseException | None) -> str:
    """The status of a run that this exception, if any, has ended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, SystemExit):
        return "finished" if error.code in (None, 0) else "failed"
    return "finished" if error is None else "failed"


def watch(writer: Writer) -> None:
    """Close this writer when the process ends."""
    for ended in [other for other in list(_writers) if other.finished]:
        _writers.pop(ended, None)
    _writers[writer] = getattr(sys, "last_value", None)
    _catch_sigterm()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        # Such a child ends without running `atexit`.
        from multiprocessing.util import Finalize

        Finalize(None, _close_all, exitpriority=-100)


def unwatch(writer: Writer) -> None:
    global _installed
    _writers.pop(writer, None)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not _writers and in_main_thread and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, _previous_handler)
        _installed = False


def open_writers() -> list[Writer]:
    return [writer for writer in list(_writers) if not writer.closed]


def _catch_sigterm() -> None:
    """Only the main thread may. A handler that Python cannot call, or an ignored signal, is left alone."""
    global _installed, _previous_handler
    if threading.current_thread() is not threading.main_thread():
        return
    current = signal.getsignal(signal.SIGTERM)
    # A handler that replaced ours may call it in turn, so we go in front of only the default a second time.
    if current is signal.SIG_DFL or (callable(current) and not _installed):
        _previous_handler, _installed = current, True
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    previous, deadline = _previous_handler, time.monotonic() + _SIGTERM_SECS
    # If another handler called this one, whether the process ends is for it to say.
    dying = not callable(previous) and signal.getsignal(signal.SIGTERM) is _on_sigterm
    for writer in list(_writers):
        if writer.status == "running":
            writer.status = "interrupted"
        with contextlib.suppress(Exception):
            if dying:
                writer.close(None, deadline)
            else:
                writer.secure(deadline)
    if callable(previous):
        previous(number, frame)
    elif dying:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + number)  # process 1, as in a container, is not ended by a signal's default


def _close_all() -> None:
    unhandled = None if hasattr(sys, "ps1") or "IPython" in sys.modules else getattr(sys, "last_value", None)
    for writer, earlier in list(_writers.items()):
        error = sys.exc_info()[1] or (None if unhandled is earlier else unhandled)
        writer.close(status_after(error) if writer.status == "running" else None)
        unwatch(writer)


def _note_fork() -> None:
    for writer in list(_writers):
        writer.resumption.handed_out = True


# At import, so that it runs after the exit handlers of code that logs.
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_note_fork, after_in_child=_writers.clear)
