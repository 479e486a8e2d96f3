"""Takes facts from a sample. Each is measured over all its episodes in the range, whichever the statistics used."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from metrana.explain import wording
from metrana.explain.columns import described, levels_of
from metrana.explain.facts import Condition, Episodes, Example, Measured, Span
from metrana.explain.source import Sample, Source
from metrana.explain.stats.population import Floats, Ints, Mask, Slice


class Group(NamedTuple):
    """Some episodes: how a fact describes them, and which rows of the sample they are."""

    episodes: Episodes
    inside: Mask


class Measurer:
    def __init__(self, source: Source, sample: Sample) -> None:
        self.source, self.sample, self.population = source, sample, sample.population
        self.everyone = Group(Episodes(), np.ones(len(sample.values), dtype=bool))

    def condition(self, clauses: Slice) -> Condition:
        text, selector = described(self.population, clauses, self.source.selector)
        return Condition(selector.render(), text)

    def in_slice(self, clauses: Slice) -> Group:
        if not clauses:
            return self.everyone
        return Group(Episodes(passing=self.condition(clauses)), self.population.holds(clauses))

    def outside(self, slices: Sequence[Slice]) -> Group:
        inside = np.any([self.population.holds(clauses) for clauses in slices], axis=0)
        return Group(Episodes(failing=tuple(map(self.condition, slices))), ~inside)

    def split_at(self, threshold: float) -> tuple[Group, Group]:
        """The episodes whose value is below it, and the others."""
        is_below = self.sample.values < threshold
        return Group(Episodes(below=threshold), is_below), Group(Episodes(at_least=threshold), ~is_below)

    def rows(self, group: Group, steps: Span) -> Ints:
        rows = self.population.between(*steps)
        return rows[group.inside[rows]]

    def mean(self, group: Group, steps: Span, of: tuple[str, Floats] | None = None) -> Measured:
        """Of the explained series, or `of` another quantity: its name, and its value or NaN in each row."""
        quantity, values = of or (self.source.name, self.sample.values)
        chosen = values[self.rows(group, steps)]
        return Measured("mean", quantity, group.episodes, steps, mean_of(chosen[np.isfinite(chosen)]))

    def count(self, group: Group, steps: Span) -> Measured:
        return self._fact("count", group, steps, len(self.rows(group, steps)))

    def share(self, group: Group, steps: Span) -> Measured:
        return self._fact("share", group, steps, mean_of(group.inside[self.population.between(*steps)]))

    def non_finite(self, steps: Span) -> Measured:
        left_out = self.sample.non_finite_steps
        count = int(np.count_nonzero((left_out >= steps[0]) & (left_out <= steps[1])))
        return self._fact("non_finite", self.everyone, steps, count)

    def _fact(
        self, statistic: Literal["count", "share", "non_finite"], group: Group, steps: Span, value: float
    ) -> Measured:
        return Measured(statistic, self.source.name, group.episodes, steps, float(value))

    def example(self, group: Group, row: int) -> Example:
        step = int(self.population.step[row])
        (name,) = self.environments(np.array([row]))
        return Example(group.episodes, (step, step), name, int(self.sample.episode[row]))

    def environments(self, rows: Ints) -> list[str]:
        names = self.population.columns[0].levels or ()
        return _in_natural_order([str(names[place]) for place in np.unique(self.population.environment[rows])])

    def who(self, clauses: Slice) -> str:
        """A slice in words. Environments, labels and long lists are named; the other clauses stay a condition."""
        parts, others = [], []
        for clause in clauses:
            column = self.population.columns[clause.column]
            if column.source == "environment":
                parts.append(f"episodes of {wording.listed(_in_natural_order(levels_of(column, clause)))}")
            elif column.source == "label":
                other = "other than " if clause.operator == "!=" else ""
                parts.append(f"episodes of {column.name} {other}{wording.listed(levels_of(column, clause))}")
            elif clause.operator == "in" and len(clause.value) > 1:
                values = wording.listed(list(map(repr, levels_of(column, clause))))
                parts.append(f"episodes with {column.name} {values}")
            else:
                others.append(clause)
        condition = self.condition(tuple(others)).filter
        return (" and ".join(parts) or "episodes") + (f" with {condition}" if condition else "")


def mean_of(values: Floats) -> float:
    """Exact for equal values, and with no overflow for huge ones. NaN if there are none."""
    if not len(values):
        return math.nan
    return float(np.clip((values / len(values)).sum(), values.min(), values.max()))


def _in_natural_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
