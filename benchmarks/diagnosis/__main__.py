"""Generates or scores the benchmark of diagnoses."""

import argparse
from pathlib import Path

from benchmarks.diagnosis import generating, scoring


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("folder", type=Path, help="where the stores are kept")
    shared.add_argument("--unseen", action="store_true", help="the cases that no check was tuned on, and no others")
    shared.add_argument("--only", default="", metavar="TEXT", help="the cases whose file name holds this")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    steps = parser.add_subparsers(required=True)
    generate = steps.add_parser("generate", parents=[shared], help="train the cases that the folder lacks")
    generate.add_argument("--modules", nargs="+", default=(), help="of seen/ or unseen/; by default all")
    generate.set_defaults(step=generating.generate)
    score = steps.add_parser("score", parents=[shared], help="diagnose the runs in the folder")
    score.add_argument("--methods", nargs="+", choices=scoring.METHODS, default=tuple(scoring.METHODS))
    score.add_argument("--cost", action="store_true", help="also compare time and memory with those of explain")
    score.set_defaults(step=scoring.score)
    options = vars(parser.parse_args())
    options.pop("step")(**options)


if __name__ == "__main__":
    main()
