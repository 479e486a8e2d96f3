"""Standing in front of the signals by which terminals and schedulers end a job."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Not SIGQUIT or SIGALRM: they are used to end a process that is stuck where no Python handler can run.
_DEFAULT_NAMES = "SIGTERM,SIGHUP,SIGUSR1,SIGUSR2,SIGXCPU,SIGBREAK"

_previous: dict[int, Any] = {}  # the handlers that ours replaced
_installed_as: dict[int, int | None] = {}

Handler = Callable[[int, FrameType | None], None]


def catch(handler: Handler) -> None:
    """Only the main thread may. An ignored signal is left alone, and so is a handler that Python cannot call."""
    if threading.current_thread() is not threading.main_thread():
        return
    for name in os.environ.get("METRANA_SIGNALS", _DEFAULT_NAMES).upper().replace(",", " ").split():
        if (number := getattr(signal, f"SIG{name.removeprefix('SIG')}", None)) is None:
            continue
        current = signal.getsignal(number)
        # Ray's own SIGTERM handler is in C, and only prints a trace before the process dies.
        is_default = current is signal.SIG_DFL and (number == signal.SIGTERM or not _handler_in_c(number))
        # A handler that replaced ours may call it in turn, so we go in front of only the default a second time.
        if is_default or (callable(current) and number not in _previous):
            _previous[number] = current
            signal.signal(number, handler)
            _installed_as[number] = _handler_in_c(number)


def release(handler: Handler) -> None:
    """Put back the handlers that ours replaced, unless others have replaced ours since."""
    if threading.current_thread() is threading.main_thread():
        for number in list(_previous):
            if signal.getsignal(number) is handler and _handler_in_c(number) == _installed_as[number]:
                signal.signal(number, _previous.pop(number))


def previous_handler(number: int) -> Handler | None:
    return handler if callable(handler := _previous.get(number)) else None


def die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # process 1, as in a container, is not ended by a signal's default


def _handler_in_c(number: int) -> int | None:
    """`signal.getsignal` does not see what C code installs, such as `faulthandler.register`."""
    address: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)
    return address
