"""A quantity over the RL steps of a run: a value for each episode, or the points of a run-level series."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from metrana.diagnose.figures import Axis, Figure, Text, moved, say
from metrana.explain.facts import Span
from metrana.explain.measuring import mean_of
from metrana.explain.stats.population import Floats, Ints, Mask

BLOCKS = 40  # that a run is cut into. More date a change more finely, and make each block's mean noisier.
EVER = (-1, 2**62)


class Blocks(NamedTuple):
    """Consecutive ranges of RL steps, each with the mean of its points."""

    first: Ints
    last: Ints
    means: Floats
    counts: Ints

    def span(self, start: int, end: int) -> Span:
        """The RL steps of the blocks `start:end`."""
        return int(self.first[start]), int(self.last[end - 1])


def block_starts(steps: Ints, fewest: int, most_blocks: int = BLOCKS) -> Ints:
    """The first place of each block. Blocks last equally long, but are joined until each has `fewest` points.

    Blocks of equal counts would give nearly all of a run to a collapse, if its episodes are short and so are many.
    """
    edges = np.searchsorted(steps, np.linspace(steps[0], steps[-1] + 1, most_blocks + 1)[1:-1])
    starts = [0]
    for edge in edges.tolist():
        if edge - starts[-1] >= fewest and len(steps) - edge >= fewest:
            starts.append(edge)
    return np.array(starts)


@dataclass(frozen=True)
class Series:
    """Finite values in the order of their RL steps.

    Attributes:
        run: The run's name.
        name: The name under which it is stored.
        steps: The RL step of each value. An episode belongs to the one in which it ended.
        values: The values, with the sign that its role has.
        rows: For episodes, their places in `RunData.episodes`. None for a run-level series.
        weights: For a run-level series, how many points each value is the mean of.
        where: The condition that its episodes pass, if they are not all of them.
        negated_as: The role that it fills, if the trainer logs the negative of that.
        axis: What the steps count.
    """

    run: str
    name: str
    steps: Ints
    values: Floats
    rows: Ints | None = None
    weights: Ints | None = None
    where: str = ""
    negated_as: str = ""
    axis: Axis = "RL step"

    def __len__(self) -> int:
        return len(self.steps)

    def __format__(self, style: str) -> str:
        return f"The {self.negated_as} (minus {self.name})" if self.negated_as else self.name

    @property
    def span(self) -> Span:
        """Its first and last RL step."""
        return int(self.steps[0]), int(self.steps[-1])

    def part(self, start: float, end: float) -> Span:
        """The RL steps between two fractions of its span, widened to hold a value."""
        first, last = self.span
        low, high = (first + fraction * (last - first) for fraction in (start, end))
        begin = min(int(np.searchsorted(self.steps, low)), len(self) - 1)
        stop = max(int(np.searchsorted(self.steps, high, side="right")) - 1, begin)
        return int(self.steps[begin]), int(self.steps[stop])

    def places(self, steps: Span) -> slice:
        return slice(int(np.searchsorted(self.steps, steps[0])), int(np.searchsorted(self.steps, steps[1], "right")))

    def within(self, steps: Span) -> Floats:
        """The values in these RL steps."""
        return self.values[self.places(steps)]

    def median(self, steps: Span = EVER) -> float:
        """NaN if there is no value in these RL steps."""
        values = self.within(steps)
        return float(np.median(values)) if len(values) else math.nan

    def only(self, inside: Mask, where: str) -> "Series":
        """Those of its episodes that are `inside`, a mask over `RunData.episodes`, which `where` describes."""
        assert self.rows is not None
        kept = inside[self.rows]
        return replace(self, steps=self.steps[kept], values=self.values[kept], rows=self.rows[kept], where=where)

    def mean(self, steps: Span = EVER) -> Figure:
        """The mean in these RL steps; NaN if they hold no value."""
        places = self.places(steps)
        values = self.values[places]
        value = mean_of(values)
        if self.weights is not None and len(values):
            value = float(np.clip(np.average(values, weights=self.weights[places]), values.min(), values.max()))
        return self._figure("mean", steps, value)

    def count(self, steps: Span = EVER) -> Figure:
        """The number of episodes in these RL steps."""
        return self._figure("count", steps, len(self.within(steps)))

    def share(self, inside: Mask, where: str, steps: Span = EVER) -> Figure:
        """The part of the episodes in these RL steps that are `inside`, which `where` describes."""
        assert self.rows is not None
        return replace(self._figure("share", steps, mean_of(inside[self.rows[self.places(steps)]])), where=where)

    def _figure(self, statistic: str, steps: Span, value: float) -> Figure:
        held = self.steps[self.places(steps)]
        steps = (int(held[0]), int(held[-1])) if len(held) else steps
        quantity = f"-{self.name}" if self.negated_as else self.name
        return Figure(statistic, self.run, quantity, steps, float(value), self.where, self.axis)  # type: ignore[arg-type]

    def movement(self, before: Span, after: Span, *, is_share: bool = False) -> Text:
        """A sentence on how its mean moved from one range to another."""
        return say("{} {}.", self, moved(self.mean(before), self.mean(after), is_share=is_share))

    def blocks(self, fewest: int = 1, most: int = BLOCKS) -> Blocks:
        starts = block_starts(self.steps, fewest, most)
        counts = np.diff(starts, append=len(self))
        means = np.add.reduceat(self.values / np.repeat(counts, counts), starts)
        return Blocks(self.steps[starts], self.steps[starts + counts - 1], means, counts)


def z_score(one: Floats, other: Floats) -> float:
    """By how many standard errors the mean of `one` is above that of `other`. 0 if either is empty."""
    if not len(one) or not len(other):
        return 0.0
    gap = one.mean() - other.mean()
    # A few equal values have no variance of their own, so each side is given at least half of the pooled one.
    pooled = (one.var() * len(one) + other.var() * len(other)) / (len(one) + len(other))
    error = math.sqrt(sum(max(side.var(), pooled / 2) / len(side) for side in (one, other)))
    return float(gap / max(error, 1e-9 * abs(gap), 1e-300))


def stretches(is_inside: Mask, pause: int = 0) -> list[tuple[int, int]]:
    """The ranges `start:end` of true places. Those that at most `pause` places part are one."""
    places = np.flatnonzero(is_inside)
    breaks = np.flatnonzero(np.diff(places) > pause + 1)
    starts, ends = np.append(places[:1], places[breaks + 1]), np.append(places[breaks], places[-1:]) + 1
    return list(zip(starts.tolist(), ends.tolist(), strict=True))
