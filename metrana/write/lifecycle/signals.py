"""Catching the signals by which terminals and schedulers end a job, without taking them from the program."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

Handler = Callable[[int, FrameType | None], object]

# Not SIGQUIT or SIGALRM: they are used to end a process that is stuck where no Python handler can run.
_DEFAULT_NAMES = "SIGTERM,SIGHUP,SIGUSR1,SIGUSR2,SIGXCPU,SIGBREAK"
# Slurm warns of a job's end with these. Lightning then saves a checkpoint, but only if it found the signal free.
_USER_SIGNALS = ("SIGUSR1", "SIGUSR2")


class _Caught(NamedTuple):
    handler: Handler
    previous: Handler | signal.Handlers
    address_in_c: int | None


class _InPlaceOfDefault:
    """A handler that compares equal to `SIG_DFL`, so that a library which looks for a free signal still takes it.

    Like the default, it ends the process. If a library replaces it, the signal no longer does, and nothing is at risk.
    """

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._handler(number, frame)

    def __eq__(self, other: object) -> bool:
        return other is self or other is signal.SIG_DFL

    __hash__ = object.__hash__


_caught: dict[int, _Caught] = {}


def can_catch() -> bool:
    """Python lets only the main thread install a handler."""
    return threading.current_thread() is threading.main_thread()


def catch(handler: Handler, *, user_signals: bool) -> None:
    """Put this handler in front of the present ones. An ignored signal is left alone, and so is a handler in C."""
    if not can_catch():
        return
    for word in os.environ.get("METRANA_SIGNALS", _DEFAULT_NAMES).upper().replace(",", " ").split():
        name = f"SIG{word.removeprefix('SIG')}"
        if (number := getattr(signal, name, None)) is None or (name in _USER_SIGNALS and not user_signals):
            continue
        current = signal.getsignal(number)
        # Ray's own SIGTERM handler is in C, and only prints a trace before the process dies.
        if current is signal.SIG_DFL and (number == signal.SIGTERM or not _address_in_c(number)):
            _install(number, _InPlaceOfDefault(handler) if name in _USER_SIGNALS else handler, signal.SIG_DFL)
        # A handler that has replaced ours may call it, so going in front of that one again could make a loop.
        elif callable(current) and number not in _caught:
            _install(number, handler, current)


def release() -> None:
    """Put back the handlers that ours replaced, unless others have replaced ours since."""
    if can_catch():
        for number, caught in list(_caught.items()):
            if is_ours(number) and _address_in_c(number) == caught.address_in_c:
                signal.signal(number, _caught.pop(number).previous)


def is_ours(number: int) -> bool:
    """Whether Python calls our handler for this signal. If not, ours runs only when the program's handler calls it."""
    return number in _caught and signal.getsignal(number) is _caught[number].handler


def previous_handler(number: int) -> Handler | None:
    previous = _caught[number].previous if number in _caught else None
    return previous if callable(previous) else None


def die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # process 1, as in a container, is not ended by a signal's default


def _install(number: int, handler: Handler, previous: Handler | signal.Handlers) -> None:
    _caught[number] = _Caught(handler, previous, None)  # first, since the signal may come at once
    signal.signal(number, handler)
    _caught[number] = _Caught(handler, previous, _address_in_c(number))


def _address_in_c(number: int) -> int | None:
    """The C function that handles a signal. `signal.getsignal` misses what C code installs, such as `faulthandler`."""
    address: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)
    return address
