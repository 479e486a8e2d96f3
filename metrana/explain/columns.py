"""From stored attributes and labels to the columns that are searched, and from a slice of them back to a condition."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pandas as pd

from metrana.explain.stats.population import MOST_CATEGORIES, Clause, Column, Ints, Population, Slice
from metrana.read.catalog import StoredSeries
from metrana.read.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP, AttrFilter, Condition
from metrana.read.selectors import Selector

_FEWEST_REPEATS = 4  # on average, for the many values of a name or an id to have histories of their own
_EXACT = 2**53


def label_columns(streams: Sequence[StoredSeries], stream: Ints) -> Iterator[Column]:
    for key in sorted({key for one in streams for key in one.labels}):
        codes, levels = pd.factorize(np.array([one.labels.get(key) for one in streams], dtype=object), sort=True)
        if codes.min() < codes.max():
            yield Column(key, codes[stream], list(levels), "label")


def columns_of(path: str, stored: pd.Series, rows: Ints) -> Iterator[Column]:
    """An attribute as numbers, categories or memberships: as several of them if its values are of several kinds."""
    if path in (ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP) or stored.dtype.kind == "M":
        return
    if stored.dtype.kind == "f":
        yield Column(path, stored.to_numpy(dtype=float)[rows])
        return
    if stored.dtype == object:
        # With its type, since True equals 1.
        stored = pd.Series([(type(value), _hashable(value)) for value in stored], dtype=object)
    codes, distinct = pd.factorize(stored)
    levels = [value[1] for value in distinct] if stored.dtype == object else distinct.tolist()
    codes = codes[rows]
    is_number = [type(one) in (int, float) and abs(one) <= _EXACT for one in levels]
    if any(is_number):
        values = [level if flag else np.nan for level, flag in zip(levels, is_number, strict=True)]
        yield Column(path, np.array([*values, np.nan], dtype=float)[codes])
    members = Counter(member for level in levels if isinstance(level, frozenset) for member in sorted(level))
    for member, _ in members.most_common(MOST_CATEGORIES):
        holds = [0 if isinstance(level, frozenset) and member in level else -1 for level in levels]
        yield Column(path, np.array([*holds, -1])[codes], [member], "member")
    is_many = len(levels) > MOST_CATEGORIES
    if is_many and len(levels) * _FEWEST_REPEATS > len(rows):
        return
    # Many whole numbers may be ids, such as seeds of levels, for which a threshold means nothing.
    named = [
        place
        for place, level in enumerate(levels)
        if isinstance(level, bool | str) or (isinstance(level, int) and (is_many or abs(level) > _EXACT))
    ]
    if named:
        named.sort(key=lambda place: (type(levels[place]).__name__, levels[place]))
        recoded = np.full(len(levels) + 1, -2)
        recoded[named], recoded[[-1, *(place for place, level in enumerate(levels) if level is None)]] = (
            range(len(named)),
            -1,
        )
        yield Column(path, recoded[codes], [levels[place] for place in named])


def _hashable(value: Any) -> Any:
    return frozenset(value) if isinstance(value, set | list) else value


def described(population: Population, clauses: Slice, selector: Selector) -> tuple[str, Selector]:
    """The slice as the text of a condition, and as a selector narrowed to its labels."""
    tests = []
    for clause in sorted(clauses, key=lambda clause: (clause.column, clause.operator == "<")):
        column = population.columns[clause.column]
        if column.source != "label":
            tests.append(_condition(column, clause))
        elif clause.operator == "in":
            selector = selector.with_label_in(column.name, levels_of(column, clause))
        else:
            narrow = selector.with_label if clause.operator == "==" else selector.with_label_ne
            selector = narrow(column.name, *levels_of(column, clause))
    return reduce(and_, tests).render() if tests else "", selector


def levels_of(column: Column, clause: Clause) -> list[Any]:
    assert column.levels is not None
    return [column.levels[place] for place in (clause.value if clause.operator == "in" else [clause.value])]


def _condition(column: Column, clause: Clause) -> Condition:
    attribute = AttrFilter(column.name)
    if column.levels is None:
        is_whole = abs(clause.value) <= _EXACT and clause.value == int(clause.value)
        return attribute._compare(clause.operator, int(clause.value) if is_whole else clause.value)
    if column.source == "member":
        holds = attribute.contains(str(column.levels[0]))
        return holds if clause.value == 0 else ~holds
    if clause.value == -1:
        return ~attribute.exists()
    levels = levels_of(column, clause)
    if clause.operator == "!=" and len({type(level) for level in column.levels}) > 1:
        # `!=` is false across kinds.
        return attribute.is_in(level for place, level in enumerate(column.levels) if place != clause.value)
    if len(levels) > 1:
        return attribute.is_in(levels)
    return attribute._compare("!=" if clause.operator == "!=" else "==", levels[0])
