"""Running a program so that, to whoever signals it or waits for it, this process seems to be that program."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NoReturn

_FORWARDED = [getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")]
# How long a signal to the whole job may take to reach all its processes. More would delay one that is only for us.
_WITNESS_SECS = 0.5
_PR_SET_PDEATHSIG = 1


class _Witness:
    """An idle process beside the program, which tells whether a signal went to all of the job.

    Ctrl-C and schedulers signal every process. Passing that on would interrupt the program as it saves its checkpoint.
    """

    def __init__(self) -> None:
        self._start()

    def has_had(self, number: int) -> bool:
        try:
            status = self._process.wait(_WITNESS_SECS)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._start()
        return status == -number

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> None:
        self._process = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, preexec_fn=_leave_no_core)


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or minus the signal that ended it."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    # A signal that is ignored, as under nohup, stays so for the program.
    wanted = [number for number in _FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in wanted}
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_die_with_parent)
        with contextlib.closing(_Witness()) as witness:
            while program.poll() is None:
                if not received:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        program.wait(0.1)
                elif not witness.has_had(number := received.pop(0)):
                    program.send_signal(number)
        return program.returncode
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def end_as(status: int) -> NoReturn:
    """Exit with that status, or die of that signal: a shell ends its loop only if Ctrl-C killed the command."""
    if status < 0:
        sys.stderr.flush()
        _leave_no_core()  # it would replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _die_with_parent() -> None:
    """`kill -9` cannot be passed on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _leave_no_core() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
