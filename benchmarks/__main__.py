"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import importlib
import os
import platform
import sqlite3
import sys
import tempfile
from pathlib import Path

from benchmarks import bulk, footprint, live, scaling, training
from benchmarks.setting import Setting
from benchmarks.workloads import SHAPES
from tests.support.postgres import PostgresServer

SECTIONS = {
    "live": live.run,
    "bulk": bulk.run,
    "footprint": footprint.run,
    "scaling": scaling.run,
    "training": training.run,
    "portal": scaling.run_portal,
}
# A module that sets SECTION is a section of that name.
for _path in sorted(Path(__file__).parent.glob("*.py")):
    if "\nSECTION = " in _path.read_text():
        _module = importlib.import_module(f"benchmarks.{_path.stem}")
        SECTIONS[_module.SECTION] = _module.run


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    parser.add_argument("--points", type=int, default=10_000_000)
    parser.add_argument("--size", type=float, default=1.0, help="of the real shapes, as a share of their full size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shape", action="append", choices=[shape.name for shape in SHAPES])
    parser.add_argument("--peer-seconds", type=float, default=60, help="for each live logger, over all its repeats")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has the live loggers")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    shapes = [shape for shape in SHAPES if not options.shape or shape.name in options.shape]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    for name in options.sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="metrana-benchmark-") as folder, PostgresServer(durable=True) as server:
            given = (options.points, options.repeats, shapes, options.peer_seconds, options.peers_python)
            SECTIONS[name](Setting(*given, Path(folder), server, options.size))


if __name__ == "__main__":
    main()
