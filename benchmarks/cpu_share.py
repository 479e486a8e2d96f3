"""The share of a process's CPU time that goes to this package: in the training thread, and in threads of its own.

The training thread's stack is sampled on a timer of CPU time. Whatever this package calls counts as its own, except
where an adapter only passes a framework's call on.
"""

import gc
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import metrana.callbacks
import metrana.integrations

_OURS = tuple(
    os.path.dirname(package.__file__) + os.sep for package in (metrana, metrana.callbacks, metrana.integrations)
)
_FRAMEWORKS = tuple(
    f"{os.sep}{name}{os.sep}"
    for name in ("gymnasium", "stable_baselines3", "ray", "torch", "pettingzoo", "mpe2", "trl")
)
_PASSING_ON = {"step", "step_async", "step_wait", "reset", "call", "observe", "_step", "_generate", "_log_result"}
_INTERVAL_SECS = 0.001


class Share(NamedTuple):
    """Seconds of CPU time."""

    process: float
    functions: Counter[str]  # of the training thread, by the innermost function of this package
    threads: float

    @property
    def percent(self) -> float:
        return 100 * (self.functions.total() + self.threads) / self.process


def cpu_share(action: Callable[[], object]) -> Share:
    """The run must be open before the action and after it, so that its threads can be asked for their time."""
    gc.collect()  # or the collection that the imports have made due is charged to whoever allocates next
    functions: Counter[str] = Counter()
    latest = time.thread_time()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal latest
        now = time.thread_time()
        if name := _our_function(frame):
            functions[name] += now - latest
        latest = time.thread_time()

    began, threads_began = time.process_time(), _thread_seconds()
    previous = signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_SECS, _INTERVAL_SECS)
    try:
        action()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    threads = sum(seconds - threads_began.get(thread, 0) for thread, seconds in _thread_seconds().items())
    return Share(time.process_time() - began, functions, threads)


def _our_function(frame: FrameType | None) -> str | None:
    in_framework = False
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(_OURS):
            passes_on = in_framework and code.co_name in _PASSING_ON
            return None if passes_on else f"{os.path.basename(code.co_filename)}:{code.co_name}"
        in_framework = in_framework or any(name in code.co_filename for name in _FRAMEWORKS)
        frame = frame.f_back
    return None


def _thread_seconds() -> dict[threading.Thread, float]:
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("metrana")]
    if not ours:
        raise RuntimeError("no thread of an open run was found")
    return {thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours}
