"""Measuring this version against the first release: the same function, each time in a process of its own."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import metrana
from benchmarks import product
from benchmarks.figures import Figure, digits, ratio
from benchmarks.setting import DATABASES, Setting

CHECKOUT = Path(__file__).parents[1]
FOLDER = CHECKOUT / ".venv-release"  # where `scripts/install release` puts the first release
IS_FIRST_RELEASE = FOLDER.resolve() in Path(metrana.__file__).resolve().parents
WRITE_HEADINGS = ["Shape", "Database", "Now", "First release", "First / now", "Bytes now", "Bytes, first release"]

# Given a size, it prepares its data, and returns how many points that is and a function that logs them to a run.
Writing = Callable[[float], tuple[int, Callable[[metrana.Run], None]]]


class Written(NamedTuple):
    store: str
    microseconds: float  # of this process's CPU time, for each point
    size: float  # bytes for each point


def start(first: bool, function: Callable[..., Any], *arguments: Any) -> subprocess.Popen[bytes]:
    """Start a function of an importable module. With `first`, `import metrana` gives the first release there."""
    if first and not (FOLDER / "metrana").is_dir():
        raise RuntimeError("The first release is not installed. Run `scripts/install release`.")
    paths = filter(None, [str(FOLDER) if first else None, os.environ.get("PYTHONPATH")])
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tempfile.gettempdir(),
        env={**os.environ, "PYTHONPATH": os.pathsep.join([*paths, str(CHECKOUT)])},
    )
    process.stdin.write(pickle.dumps((first, function, arguments)))
    process.stdin.flush()
    return process


def call(first: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    """As `start`, but it waits for the result, which travels as JSON."""
    process = start(first, function, *arguments)
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{function.__name__} failed{' on the first release' if first else ''}")
    return json.loads(output.splitlines()[-1])


def cpu_seconds(action: Callable[[], object]) -> float:
    """Of every thread of this process. A Postgres server's time is not in it."""
    began = time.process_time()
    action()
    return time.process_time() - began


def write(first: bool, store: str, writing: Writing, size: float) -> Written:
    """Log to the run `product.RUN`, timed from the first call until it is closed."""
    points, seconds = call(first, _timed_write, store, writing, size)
    return Written(store, seconds / points * 1e6, product.stored_bytes(store) / points)


def write_rows(setting: Setting, name: str, writing: Writing) -> Iterator[list[object]]:
    """Rows for `WRITE_HEADINGS`: microseconds and bytes a point. The two versions take turns."""
    for database in DATABASES:
        turns = [
            [write(first, setting.new_store(database), writing, setting.size) for first in (False, True)]
            for _ in range(setting.repeats)
        ]
        now, before = (Figure([one.microseconds for one in side]) for side in zip(*turns, strict=True))
        yield [name, database, now, before, ratio(before, now), *(digits(one.size) for one in turns[0])]


def _timed_write(store: str, writing: Writing, size: float) -> tuple[int, float]:
    points, log = writing(size)
    run = metrana.init(product.RUN, store=store)
    return points, cpu_seconds(lambda: (log(run), run.close()))


if __name__ == "__main__":
    wanted, function, arguments = pickle.load(sys.stdin.buffer)
    if wanted != IS_FIRST_RELEASE:
        sys.exit(f"metrana was imported from the wrong place: {metrana.__file__}")
    print(json.dumps(function(*arguments)))
