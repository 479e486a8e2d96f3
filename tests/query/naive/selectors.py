"""Selectors, conditions and orderings. Each states its meaning, and `real()` builds the package's counterpart."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from functools import cmp_to_key
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from metrana import query
from tests.query.naive.data import Undecided
from tests.query.naive.maths import Near, summarise

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")}
_LABEL_TESTS = {
    "": operator.eq,
    "_ne": operator.ne,
    "_matches": lambda value, pattern: bool(re.search(pattern, value)),
    "_contains": operator.contains,
    "_in": lambda value, values: value in values,
    "_not_in": lambda value, values: value not in values,
}
_KINDS = {bool: 0, int: 1, float: 1, str: 2, datetime: 3}


class Subject(NamedTuple):
    """What a condition is judged on: `attribute(path)` and `points(selector)`."""

    attribute: Callable
    points: Callable


@dataclass(frozen=True)
class Selector:
    metric: str
    scale: str
    labels: tuple = ()  # of (key, test, operand)
    function: str | None = None

    def matches(self, series):
        if (series.metric, series.scale) != (self.metric, self.scale):
            return False
        labels = {"evaluation": "false", **dict(series.labels)}
        if labels["evaluation"] == "true" and all(key != "evaluation" for key, _, _ in self.labels):
            return False
        return all(key in labels and _LABEL_TESTS[test](labels[key], operand) for key, test, operand in self.labels)

    def among(self, points):
        return [point for point in points if point.series.metric == self.metric and self.matches(point.series)]

    def of(self, subject):
        return summarise(self.function or "count", subject.points(self))

    def selectors(self):
        return [self]

    def narrowed(self, real):
        real = real.with_scale(self.scale)
        for key, test, operand in self.labels:
            if (key, test) == ("evaluation", ""):
                real = real.with_evaluation(operand == "true")
            else:
                real = getattr(real, f"with_label{test}")(key, operand)
        return real

    def real(self):
        bare = query.SeriesSummary(self.metric, self.function) if self.function else query.SeriesQuery(self.metric)
        return self.narrowed(bare)


class _OfAttributes:
    def selectors(self):
        return []


@dataclass(frozen=True)
class Attribute(_OfAttributes):
    path: str

    def of(self, subject):
        return subject.attribute(self.path)

    def real(self):
        return self.path


@dataclass(frozen=True)
class AttributeTest(_OfAttributes):
    path: str
    test: str
    operand: object = None

    def of(self, subject):
        return _passes(subject.attribute(self.path), self.test, self.operand)

    def real(self):
        attribute = query.AttrFilter(self.path)
        if self.test in COMPARISONS:
            return COMPARISONS[self.test](attribute, self.operand)
        return attribute.exists() if self.test == "exists" else getattr(attribute, self.test)(self.operand)


def _passes(value, test, operand):
    if value is None:
        return False
    if test in COMPARISONS:
        return _KINDS.get(type(value)) == _KINDS[type(operand)] and COMPARISONS[test](value, operand)
    if test == "exists":
        return True
    if test == "matches":
        return isinstance(value, str) and bool(re.search(operand, value))
    if test == "contains":
        return isinstance(value, str | set) and operand in value
    combine, each = {
        "is_in": (any, "eq"),
        "not_in": (all, "ne"),
        "contains_any": (any, "contains"),
        "contains_all": (all, "contains"),
    }[test]
    return combine(_passes(value, each, one) for one in operand)


@dataclass(frozen=True)
class SeriesTest:
    selector: Selector  # with no function, the test is `exists`
    test: str | None = None
    operand: float | None = None

    def of(self, subject):
        summary = self.selector.of(subject)
        if summary is None or self.test is None:
            return summary is not None
        if summary.error and abs(summary.value - self.operand) <= summary.error:
            raise Undecided
        return COMPARISONS[self.test](summary.value, self.operand)

    def selectors(self):
        return [self.selector]

    def real(self):
        series = self.selector.narrowed(query.SeriesFilter(self.selector.metric))
        if self.test is None:
            return series.exists()
        return COMPARISONS[self.test](getattr(series, self.selector.function)(), self.operand)


@dataclass(frozen=True)
class Logic:
    word: str  # "and", "or" or "not"
    parts: tuple

    def of(self, subject):
        answers = [part.of(subject) for part in self.parts]
        return {"and": all(answers), "or": any(answers), "not": not answers[0]}[self.word]

    def selectors(self):
        return selectors_in(*self.parts)

    def real(self):
        combine = {"and": operator.and_, "or": operator.or_, "not": operator.invert}[self.word]
        return combine(*(part.real() for part in self.parts))


@dataclass(frozen=True)
class Bins(_OfAttributes):
    path: str
    edges: tuple

    def of(self, subject):
        value = subject.attribute(self.path)
        inside = [pair for pair in pairwise(self.edges) if value is not None and pair[0] <= value < pair[1]]
        return pd.Interval(*inside[0], closed="left") if inside else None

    def real(self):
        return query.Bins(self.path, list(self.edges))


@dataclass(frozen=True)
class Label(_OfAttributes):
    key: str

    def real(self):
        return query.Label(self.key)


@dataclass(frozen=True)
class Order:
    by: Attribute | Selector
    descending: bool

    def selectors(self):
        return self.by.selectors()

    def real(self):
        if isinstance(self.by, Attribute):
            real = query.AttrOrderBy(self.by.path)
        else:
            real = self.by.narrowed(query.SeriesOrderBy(self.by.metric, self.by.function))
        return real.desc() if self.descending else real.asc()


@dataclass(frozen=True)
class Selection:
    filter: object = None
    order_by: tuple = ()

    def real(self):
        return query.EnvironmentsSelection(real(self.filter), real(self.order_by))


@dataclass(frozen=True)
class Anchor:
    axis: str  # "episode" or "rl_step"
    number: int

    def holds(self, x):
        return x == self.number

    def real(self):
        return (query.Episode if self.axis == "episode" else query.RLStep)(self.number)


@dataclass(frozen=True)
class Range:
    axis: str
    lo: int | None = None
    hi: int | None = None

    def holds(self, x):
        return x is not None and x >= (self.lo or 0) and (self.hi is None or x <= self.hi)

    def real(self):
        kinds = {
            "episode": query.EpisodeRange,
            "rl_step": query.RLStepRange,
            "step": query.StepRange,
            "total_env_steps": query.TotalStepRange,
            "wall_time": query.WallTimeRange,
        }
        return kinds[self.axis](self.lo, self.hi)


def real(argument):
    """A model's argument as the package takes it."""
    if isinstance(argument, list | tuple):
        return [real(item) for item in argument]
    return argument.real() if is_dataclass(argument) else argument


def real_options(options):
    return {name: real(value) for name, value in options.items()}


def selectors_in(*things):
    return [selector for thing in things if thing is not None for selector in thing.selectors()]


def filtered_and_ordered(subjects, filter, order_by):
    """The keys of `subjects` that pass, in order. Ties keep the order given."""
    kept = [key for key, subject in subjects.items() if filter is None or filter.of(subject)]
    values = {key: [order.by.of(subjects[key]) for order in order_by] for key in kept}

    def compare(one, other):
        signs = (_compare(*triple) for triple in zip(values[one], values[other], order_by, strict=True))
        return next((sign for sign in signs if sign), 0)

    return sorted(kept, key=cmp_to_key(compare))


def _compare(one, other, order):
    if isinstance(one, Near) and isinstance(other, Near):
        error = one.error + other.error
        if error and abs(one.value - other.value) <= error:
            raise Undecided
    one, other = _sort_key(one), _sort_key(other)
    if one is None or other is None:
        return (one is None) - (other is None)
    return ((one > other) - (one < other)) * (-1 if order.descending else 1)


def _sort_key(value):
    value = value.value if isinstance(value, Near) else value
    return None if is_missing(value) or isinstance(value, set) else (_KINDS[type(value)], value)


def is_missing(value):
    return value is None or (isinstance(value, float) and math.isnan(value))
