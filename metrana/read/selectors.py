"""Selectors of series, and the summaries, conditions and orderings made from them."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeVar

from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.read import checks
from metrana.read.conditions import Comparable, Condition
from metrana.read.rendering import render_list, render_literal, render_name

_Self = TypeVar("_Self", bound="Selector")


class SummaryFunction(str, Enum):
    """How points become one number. All eight see finite points only."""

    FIRST = "first"
    LAST = "last"
    MIN = "min"
    MAX = "max"
    SUM = "sum"
    AVG = "avg"
    COUNT = "count"
    STD = "std"

    def __str__(self) -> str:
        return self.value


# What ranks whole runs, with the function that each applies to the means of a run's tenths: see `sql/scores.py`.
SCORES = {"final": SummaryFunction.AVG, "best": SummaryFunction.MAX}


class LabelTest(NamedTuple):
    key: str
    operator: str  # =, !=, ~=, CONTAINS, IN, NOT IN
    values: tuple[str, ...]

    def accepts(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key, "false" if self.key == EVALUATION_LABEL else None)
        if value is None:
            return False
        if self.operator == "~=":
            return checks.compiled(self.values[0]).search(value) is not None
        if self.operator == "CONTAINS":
            return self.values[0] in value
        return (value in self.values) == (self.operator in ("=", "IN"))

    def render(self) -> str:
        if self.operator in ("IN", "NOT IN"):
            return f"{render_name(self.key)} {self.operator} {render_list(self.values)}"
        operator = "=" if self.operator == "=" else f" {self.operator} "
        return f"{render_name(self.key)}{operator}{render_literal(self.values[0])}"


@dataclass(frozen=True, init=False, repr=False)
class Selector:
    """A metric, a scale and tests of labels. One that says nothing of `evaluation` reads training data only.

    Where a call takes several series, `*` in the metric stands for any text.
    """

    metric: str
    scale: Scale | None
    _tests: tuple[LabelTest, ...]

    def __init__(self, metric: str) -> None:
        self.__dict__.update(metric=checks.text(metric, "a metric's name"), scale=None, _tests=())

    def _with(self: _Self, **changes: object) -> _Self:
        changed = copy.copy(self)
        changed.__dict__.update(changes)
        return changed

    def _with_test(self: _Self, key: str, operator: str, values: Iterable[object]) -> _Self:
        key = checks.text(key, "a label's key")
        texts = tuple(_label_value(value, key) for value in values)
        return self._with(_tests=(*self._tests, LabelTest(key, operator, texts)))

    def with_scale(self: _Self, scale: Scale | str) -> _Self:
        """`"ENVIRONMENT_STEP"`, `"EPISODE"` or `"ML_STEP"`."""
        return self._with(scale=checks.choice(Scale, scale, "scale"))

    def with_evaluation(self: _Self, flag: bool = True) -> _Self:
        """Evaluation data, or with `False` training data."""
        others = self._with(_tests=tuple(test for test in self._tests if test[:2] != (EVALUATION_LABEL, "=")))
        return others.with_label(EVALUATION_LABEL, "true" if flag else "false")

    def with_label(self: _Self, key: str, value: str) -> _Self:
        return self._with_test(key, "=", [value])

    def with_label_ne(self: _Self, key: str, value: str) -> _Self:
        return self._with_test(key, "!=", [value])

    def with_label_matches(self: _Self, key: str, regex: str) -> _Self:
        return self._with_test(key, "~=", [checks.pattern(regex, "regex")])

    def with_label_contains(self: _Self, key: str, value: str) -> _Self:
        return self._with_test(key, "CONTAINS", [value])

    def with_label_in(self: _Self, key: str, values: Iterable[str]) -> _Self:
        return self._with_test(key, "IN", checks.listed(values))

    def with_label_not_in(self: _Self, key: str, values: Iterable[str]) -> _Self:
        return self._with_test(key, "NOT IN", checks.listed(values))

    def render(self) -> str:
        """The text form, in the expression language."""
        options = [f"scale={self.scale}"] if self.scale else []
        if self._tests:
            options.append(f"filter=({', '.join(test.render() for test in self._tests)})")
        return render_name(self.metric) + (f"({', '.join(options)})" if options else "")

    def _accepts(self, labels: Mapping[str, str], evaluation: bool = False) -> bool:
        """`evaluation` is the kind of data to read if the selector does not say."""
        if all(test.key != EVALUATION_LABEL for test in self._tests) and (EVALUATION_LABEL in labels) != evaluation:
            return False
        return all(test.accepts(labels) for test in self._tests)

    def _query(self) -> "SeriesQuery":
        return SeriesQuery(self.metric)._with(scale=self.scale, _tests=self._tests)

    def _summary(self, function: SummaryFunction | str) -> "SeriesSummary":
        return SeriesSummary(self.metric, function)._with(scale=self.scale, _tests=self._tests)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.render()}>"


def _label_value(value: object, key: str) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return checks.text(value, f"a value of the label {key!r}")


class SeriesQuery(Selector):
    """Selects series: `SeriesQuery("reward").with_scale("ENVIRONMENT_STEP")`."""


@dataclass(frozen=True, init=False, repr=False)
class SeriesSummary(Selector):
    """One number from the points of all the series that it matches.

    `function` is a `SummaryFunction` or its name. To rank runs there are also `"final"`, the mean over the last tenth
    of a run, and `"best"`, the highest mean over any tenth.
    """

    function: SummaryFunction
    _score: str | None

    def __init__(self, metric: str, function: SummaryFunction | str) -> None:
        super().__init__(metric)
        score = function.lower() if isinstance(function, str) and function.lower() in SCORES else None
        checked = SCORES[score] if score else checks.choice(SummaryFunction, function, "a summary function")
        self.__dict__.update(function=checked, _score=score)

    def _summary(self, function: SummaryFunction | str) -> "SeriesSummary":
        return super()._summary((function is self.function and self._score) or function)

    def render(self) -> str:
        return f"{super().render()}:{self._score or self.function}"


@dataclass(frozen=True, init=False, repr=False)
class SeriesOrderBy(SeriesSummary):
    """Orders by a summary, ascending unless `.desc()`. Missing values come last either way."""

    descending: bool

    def __init__(self, metric: str, function: SummaryFunction | str) -> None:
        super().__init__(metric, function)
        self.__dict__["descending"] = False

    def asc(self) -> "SeriesOrderBy":
        return self._with(descending=False)

    def desc(self) -> "SeriesOrderBy":
        return self._with(descending=True)

    def render(self) -> str:
        return f"{super().render()} {'DESC' if self.descending else 'ASC'}"


@dataclass(frozen=True, repr=False)
class SeriesTest(Condition):
    summary: SeriesSummary  # a count, for EXISTS
    operator: str  # a comparison, or EXISTS
    value: int | float = 0

    def render(self) -> str:
        if self.operator == "EXISTS":
            return f"{self.summary._query().render()} EXISTS"
        return f"{self.summary.render()} {self.operator} {render_literal(self.value)}"


@dataclass(frozen=True, eq=False)
class SummaryComparison(Comparable):
    """A summary, to be compared with a number."""

    _summary: SeriesSummary

    def _compare(self, operator: str, value: object) -> Condition:
        what = f"a value to compare with {self._summary.render()}"
        return SeriesTest(self._summary, operator, checks.number(value, what))


class SeriesFilter(Selector):
    """Makes conditions on a series: `SeriesFilter("ret").with_scale("EPISODE").max() > 150`."""

    def first(self) -> SummaryComparison:
        return SummaryComparison(self._summary("first"))

    def last(self) -> SummaryComparison:
        return SummaryComparison(self._summary("last"))

    def min(self) -> SummaryComparison:
        return SummaryComparison(self._summary("min"))

    def max(self) -> SummaryComparison:
        return SummaryComparison(self._summary("max"))

    def sum(self) -> SummaryComparison:
        return SummaryComparison(self._summary("sum"))

    def avg(self) -> SummaryComparison:
        return SummaryComparison(self._summary("avg"))

    def count(self) -> SummaryComparison:
        return SummaryComparison(self._summary("count"))

    def std(self) -> SummaryComparison:
        return SummaryComparison(self._summary("std"))

    def final(self) -> SummaryComparison:
        """Of a run: the mean over its last tenth."""
        return SummaryComparison(self._summary("final"))

    def best(self) -> SummaryComparison:
        """Of a run: the highest mean over any tenth of it."""
        return SummaryComparison(self._summary("best"))

    def exists(self) -> Condition:
        """There is a finite point."""
        return SeriesTest(self._summary("count"), "EXISTS")
