"""Measuring a function in a process of its own, with the CPU time that it costs Postgres."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import metrana
from benchmarks import product
from benchmarks.figures import Figure
from benchmarks.setting import DATABASES, POSTGRES_PID, Setting

WRITE_HEADINGS = ["Shape", "Database", "CPU time", "Bytes"]

# Given a size, it prepares its data, and returns how many points that is and a function that logs them to a run.
Writing = Callable[[float], tuple[int, Callable[[metrana.Run], None]]]


class Written(NamedTuple):
    store: str
    microseconds: float  # of CPU time, for each point
    size: float  # bytes for each point


def start(function: Callable[..., Any], *arguments: Any) -> subprocess.Popen[bytes]:
    """Start a function of an importable module."""
    process = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdin.write(pickle.dumps((function, arguments)))
    process.stdin.flush()
    return process


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """As `start`, but it waits for the result, which travels as JSON."""
    process = start(function, *arguments)
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{function.__name__} failed")
    return json.loads(output.splitlines()[-1])


def cpu_seconds(action: Callable[[], object]) -> float:
    """Of every thread of this process, and of the benchmarks' Postgres server."""
    postgres_began, began = postgres_seconds(), time.process_time()
    action()
    return time.process_time() - began + postgres_seconds() - postgres_began


def postgres_seconds() -> float:
    """The CPU time that the server's processes have used so far: exact while they live, to 10 ms once they end."""
    if POSTGRES_PID not in os.environ:
        return 0.0
    server = psutil.Process(int(os.environ[POSTGRES_PID]))
    while True:
        ended = sum(server.cpu_times()[2:4])
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pids = [server.pid, *(child.pid for child in server.children())]
            nanoseconds = sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids)
            if ended == sum(server.cpu_times()[2:4]):  # or one ended meanwhile, and may be in neither sum
                return ended + nanoseconds / 1e9


def peak_megabytes() -> float:
    """Of this process. `ru_maxrss` would start at the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def write(store: str, writing: Writing, size: float) -> Written:
    """Log to the run `product.RUN`, timed from the first call until it is closed."""
    points, seconds = call(_timed_write, store, writing, size)
    return Written(store, seconds / points * 1e6, product.stored_bytes(store) / points)


def write_rows(setting: Setting, name: str, writing: Writing) -> Iterator[list[object]]:
    """Rows for `WRITE_HEADINGS`: microseconds and bytes a point."""
    for database in DATABASES:
        turns = [write(setting.new_store(database), writing, setting.size) for _ in range(setting.repeats)]
        yield [name, database, Figure([turn.microseconds for turn in turns]), Figure([turns[0].size])]


def _timed_write(store: str, writing: Writing, size: float) -> tuple[int, float]:
    points, log = writing(size)
    run = metrana.init(product.RUN, store=store)
    return points, cpu_seconds(lambda: (log(run), run.close()))


if __name__ == "__main__":
    function, arguments = pickle.load(sys.stdin.buffer)
    print(json.dumps(function(*arguments)))
