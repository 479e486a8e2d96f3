"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import importlib
import os
import pickle
import platform
import re
import sqlite3
import sys
import tempfile
from pathlib import Path

import metrana
from benchmarks import figures, revisions
from benchmarks.setting import POSTGRES_PID, Setting
from benchmarks.workloads import SHAPES
from tests.support.postgres import PostgresServer

# A module that sets SECTION is a section of that name. Only those that run are imported: another revision may lack
# what the others need.
SECTIONS = {
    name: f"benchmarks.{path.stem}"
    for path in sorted(Path(__file__).parent.glob("*.py"))
    for name in re.findall(r'^SECTION = "(.+)"', path.read_text(), re.MULTILINE)
}


def main() -> None:
    comparing = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    comparing.add_argument("--against", metavar="REVISION", help="also run on this git revision, and divide")
    comparing.add_argument("--rounds", type=int, default=1, help="how often the two versions take turns")
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__, parents=[comparing], allow_abbrev=False)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    parser.add_argument("--points", type=int, default=10_000_000)
    parser.add_argument("--size", type=float, default=1.0, help="of the real shapes, as a share of their full size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shape", action="append", choices=[shape.name for shape in SHAPES])
    parser.add_argument("--peer-seconds", type=float, default=60, help="for each live logger, over all its repeats")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has the live loggers")
    parser.add_argument("--save-tables", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if options.against:
        revisions.compare(options.against, comparing.parse_known_args()[1], options.rounds)
        return

    shapes = [shape for shape in SHAPES if not options.shape or shape.name in options.shape]
    machine = f"{os.cpu_count()} cores, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    print(f"\n## {Path(metrana.__file__).parents[1]}\n\n{machine}")
    for name in options.sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="metrana-benchmark-") as folder, PostgresServer(durable=True) as server:
            os.environ[POSTGRES_PID] = str(server.pid)
            given = (options.points, options.repeats, shapes, options.peer_seconds, options.peers_python)
            importlib.import_module(SECTIONS[name]).run(Setting(*given, Path(folder), server, options.size))
    if options.save_tables:
        options.save_tables.write_bytes(pickle.dumps(figures.PRINTED))


if __name__ == "__main__":
    main()
