"""Repeating a measurement, and printing it with its spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

Table = tuple[str, Sequence[str], list[list[object]]]  # a title, headings and rows
PRINTED: list[Table] = []


@dataclass(frozen=True)
class Figure:
    """A measured cell of a table. Only these are compared between revisions."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def times(self, factor: float) -> "Figure":
        return Figure([sample * factor for sample in self.samples])

    def __str__(self) -> str:
        if len(self.samples) == 1:
            return digits(self.median)
        return f"{digits(self.median)} ({digits(min(self.samples))} to {digits(max(self.samples))})"


def digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(actions: Sequence[Callable[[], object]], repeats: int) -> list[Figure]:
    """The seconds of each action. They take turns, so that drift hits all."""
    rounds = [[seconds(action) for action in actions] for _ in range(repeats)]
    return [Figure(samples) for samples in zip(*rounds, strict=True)]


def ratio(numerator: Figure, denominator: Figure) -> str:
    return f"{digits(numerator.median / denominator.median)}x"


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    PRINTED.append((title, headings, printed := []))
    for row in rows:
        printed.append(list(row))
        print(f"| {' | '.join(map(str, row))} |", flush=True)
