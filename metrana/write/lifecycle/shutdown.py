"""Losing nothing when the process ends, by exit, an exception or a signal, and saying how it ended."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from metrana.write.lifecycle import signals
from metrana.write.lifecycle.last_error import note_last_error
from metrana.write.sending.writer import Writer

_SIGNAL_SECS = 25.0  # to store the buffer after a signal. Schedulers commonly kill after 30.
# For so long after a SIGTERM that the program handled, an exit with the run still open counts as interrupted. It
# allows for saving a large checkpoint; much longer would blame the signal for an unrelated failure.
_WINDING_DOWN_SECS = 120.0
_RETRY_SECS, _RETRIES = 0.002, 500  # a signal waits up to a second for a logging call to end

# Each writer that must be closed at exit, with `sys.last_value` from when it began. If that has changed by the exit,
# an unhandled exception has ended the program.
_writers: dict[Writer, object] = {}
_close_callbacks: dict[Writer, dict[Callable[[], object], None]] = {}
_in_handler = False  # whether the program's own signal handler is running, called by ours
_retries = 0


def status_after(error: BaseException | None) -> str:
    """The status of a run that this exception, if any, has ended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, SystemExit):
        return "finished" if error.code in (None, 0) else "failed"
    return "finished" if error is None else "failed"


def final_status(writer: Writer, error: BaseException | None, *, unclosed: bool = False) -> str | None:
    """For a writer that is closed with no status given. None leaves the status that it has."""
    if writer.status != "running":
        return None
    cut_short = unclosed or error is not None or sys.exc_info()[1] is not None
    if _in_handler or (cut_short and time.monotonic() < writer.signalled_at + _WINDING_DOWN_SECS):
        return "interrupted"
    return status_after(error)


def watch(writer: Writer) -> None:
    """Close this writer when the process ends."""
    for ended in [other for other in list(_writers) if other.finished]:
        _writers.pop(ended, None)
        _close_callbacks.pop(ended, None)
    _writers[writer] = getattr(sys, "last_value", None)
    signals.catch(_on_signal, user_signals=False)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        # Such a child ends without running `atexit`.
        from multiprocessing.util import Finalize

        Finalize(None, _close_all, exitpriority=-100)


def expect_points() -> bool:
    """Catch SIGUSR1 and SIGUSR2 too, which until now were left free for the trainer. False if this thread cannot."""
    signals.catch(_on_signal, user_signals=True)
    return signals.can_catch()


def unwatch(writer: Writer) -> None:
    _writers.pop(writer, None)
    if not _writers:
        signals.release()


def before_close(writer: Writer, callback: Callable[[], object]) -> None:
    _close_callbacks.setdefault(writer, {})[callback] = None


def close(writer: Writer, status: str | None) -> None:
    """Run the callbacks of `before_close`, then close the writer whatever they raise."""
    with contextlib.ExitStack() as steps:  # which runs backwards
        steps.callback(unwatch, writer)
        steps.callback(writer.close, status)
        for callback in reversed(_close_callbacks.pop(writer, {})):
            steps.callback(callback)


def open_writers() -> list[Writer]:
    return [writer for writer in list(_writers) if not writer.closed]


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _in_handler
    # If another handler called this one, whether the process ends is for it to say.
    is_first_handler, previous = signals.is_ours(number), signals.previous_handler(number)
    if is_first_handler and _postponed(number):
        return
    is_fatal = is_first_handler and previous is None
    deadline, writers = time.monotonic() + _SIGNAL_SECS, list(_writers)
    for writer in writers:
        with contextlib.suppress(Exception):
            if is_fatal:
                writer.close("interrupted" if writer.status == "running" else None, deadline)
                continue
            if number == signal.SIGTERM:  # the others may only ask for a checkpoint or a report
                writer.note_signal()
                writer.secure(deadline)
            else:
                writer.secure(deadline, cause=None)  # training goes on, and more agents may join a rollout
    if is_fatal:
        signals.die_of(number)
    elif previous is not None:
        _in_handler = True
        try:
            previous(number, frame)
        except BaseException:
            for writer in writers:
                writer.note_signal()
            raise
        finally:
            _in_handler = False


def _postponed(number: int) -> bool:
    """Have the signal come again in a moment if it interrupted a logging call, whose data is not yet in the buffer."""
    global _retries
    if os.name != "posix" or _retries >= _RETRIES or not any(writer.is_in_a_call() for writer in list(_writers)):
        _retries = 0
        return False
    _retries += 1
    threading.Timer(_RETRY_SECS, os.kill, (os.getpid(), number)).start()
    return True


def _close_all() -> None:
    # In an interactive session, the last exception did not end the process.
    unhandled = None if hasattr(sys, "ps1") or "IPython" in sys.modules else getattr(sys, "last_value", None)
    with contextlib.ExitStack() as closings:  # one that raises must not leave the others open
        for writer, earlier in reversed(list(_writers.items())):
            error = sys.exc_info()[1] or (None if unhandled is earlier else unhandled)
            note_last_error(writer, error)
            closings.callback(close, writer, final_status(writer, error, unclosed=True))


def _before_fork() -> None:
    for writer in list(_writers):
        writer.resumption.handed_out = True
        writer.drain_if_free()  # or the child would inherit what is waiting


# At import, so that it runs after the exit handlers of code that logs.
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_writers.clear)
