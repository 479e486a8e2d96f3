"""The facts that sentences are made of.

Every figure in a sentence is one of these, and says what it is a figure of: a quantity, some episodes and a range of
steps. A measurement and a forecast are different types, so that a sentence cannot give one as the other.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Span = tuple[int, int]  # RL steps, both included


class Condition(NamedTuple):
    """A slice, as the arguments that select it in a query."""

    series: str  # the selector, narrowed to the slice's labels
    filter: str  # empty if the labels say it all


@dataclass(frozen=True)
class Episodes:
    """Some of the episodes that are being explained. By default, all of them."""

    passing: Condition | None = None
    failing: tuple[Condition, ...] = ()
    at_least: float = -math.inf  # these two bound the value of the explained series
    below: float = math.inf


@dataclass(frozen=True)
class Measured:
    """A figure of the episodes that ended in some RL steps, or of the points of a run-level series.

    A `share` is a part of all episodes in those steps. Only `non_finite` counts the episodes whose value is NaN or
    infinite; the other statistics leave them out.
    """

    statistic: Literal["mean", "count", "share", "non_finite"]
    quantity: str  # a series, or `attr(name)`
    episodes: Episodes | None  # None for a run-level series
    steps: Span
    value: float  # NaN for a mean of nothing
    axis: Literal["RL step", "step"] = "RL step"  # "step" for a run-level series that cannot be dated in RL steps


@dataclass(frozen=True)
class Expected:
    """The mean that the earlier trend gave for some RL steps. No episode need ever have had it."""

    quantity: str
    episodes: Episodes
    steps: Span
    value: float


@dataclass(frozen=True)
class Attributed:
    """The part of the overall mean's deviation from its forecast that some episodes account for."""

    episodes: Episodes
    steps: Span
    value: float


@dataclass(frozen=True)
class Example:
    """One of some episodes, to look at."""

    episodes: Episodes
    steps: Span
    environment_id: str
    episode: int


Fact = Measured | Expected | Attributed | Example


@dataclass(frozen=True)
class Movement:
    """One quantity in two ranges. Whether it rose or fell depends on the two measurements alone."""

    before: Measured
    after: Measured
    expected: Expected | None = None

    @property
    def change(self) -> float:
        return self.after.value - self.before.value

    @property
    def deviation(self) -> float:
        """From the forecast, if there is one."""
        return self.after.value - (self.expected or self.before).value


class Sentence(str):
    """Text that carries the facts which it states."""

    facts: tuple[Fact, ...]

    def __new__(cls, text: str, facts: Iterable[Fact] = ()) -> "Sentence":
        sentence = super().__new__(cls, text)
        sentence.facts = tuple(facts)
        return sentence
