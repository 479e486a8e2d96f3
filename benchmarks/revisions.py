"""Comparing with a git revision: today's benchmarks run on each version in turn, and their figures are divided."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.figures import Figure, Table, print_table, ratio

CHECKOUT = Path(__file__).parents[1]


def compare(revision: str, arguments: list[str], rounds: int) -> None:
    """Run the benchmarks with these arguments `rounds` times on each version, and print their figures side by side."""
    versions = (CHECKOUT, installed(revision))
    # The samples of each version, by the table's title, the row's labels and the column's heading.
    samples: dict[str, dict[tuple[str, str], tuple[list[float], list[float]]]] = defaultdict(dict)
    for _ in range(rounds):
        for side, folder in enumerate(versions):
            for title, headings, rows in _tables(folder, arguments):
                for row in rows:
                    for heading, cell in zip(headings, row, strict=True):
                        if isinstance(cell, Figure):
                            samples[title].setdefault((_label(row), heading), ([], []))[side].extend(cell.samples)
    for title, cells in samples.items():
        pairs = {key: (Figure(now), Figure(then)) for key, (now, then) in cells.items() if now and then}
        rows = ([*key, now, then, ratio(then, now) if now.median else ""] for key, (now, then) in pairs.items())
        print_table(f"{title}, against {revision}", ["Row", "Figure", "Now", revision, f"{revision} / now"], rows)


def installed(revision: str) -> Path:
    """A folder with that revision's package alone. It borrows this environment's dependencies."""
    named = subprocess.run(
        ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    if named.returncode:
        sys.exit(f"git knows no revision {revision!r}")
    commit = named.stdout.strip()
    folder = CHECKOUT / "build" / "revisions" / commit
    if not folder.exists():
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
        install = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", folder]
        subprocess.run([*install, f"git+{CHECKOUT.as_uri()}@{commit}"], check=True)
    return folder


def _label(row: list[object]) -> str:
    """The cells before the row's first figure."""
    first = next(place for place, cell in enumerate(row) if isinstance(cell, Figure))
    return ", ".join(str(cell) for cell in row[:first] if cell != "")


def _tables(package_folder: Path, arguments: list[str]) -> list[Table]:
    paths = filter(None, [str(package_folder), str(CHECKOUT), os.environ.get("PYTHONPATH")])
    # Python looks in the working directory first, so that must not be the checkout.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", *arguments, "--save-tables", "tables.pickle"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            check=True,
        )
        return pickle.loads((Path(folder) / "tables.pickle").read_bytes())
