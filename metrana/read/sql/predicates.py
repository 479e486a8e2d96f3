"""Conditions and orderings as SQL. A condition is never NULL, so that NOT means what it says."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import encode_attribute, set_member_marker
from metrana.model.errors import NoMatchingAttributeWarning, QueryValueError
from metrana.read import checks
from metrana.read.conditions import AttributeTest, Condition, Junction, Negation, leaves
from metrana.read.rendering import Literal
from metrana.read.selectors import SeriesSummary, SeriesTest
from metrana.read.sql.attributes import Attributes, Lookup, Value
from metrana.read.within.content_filters import ContentTest
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, whole

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_KIND_ORDER = {"bool": 0, "int": 1, "float": 1, "string": 2, "timestamp": 3}
_MAX_TESTS = 500  # SQLite refuses an expression that is more than 1,000 deep
_MOST_REMEMBERED = 20_000  # strings whose search is kept. More would stay in memory for little gain.
_MAX_CHAINED = 8  # up to this many texts are tested one by one, which is quicker than a subquery but deeper
_INT64 = range(-(2**63), 2**63)


def summaries_in(conditions: Iterable[object]) -> list[SeriesSummary]:
    return list(dict.fromkeys(test.summary for test in _tests(conditions) if isinstance(test, SeriesTest)))


def paths_in(conditions: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(test.path for test in _tests(conditions) if isinstance(test, AttributeTest)))


def tests_content(conditions: Iterable[object]) -> bool:
    return any(isinstance(test, ContentTest) for test in _tests(conditions))


def _tests(conditions: Iterable[object]) -> list[Condition]:
    tests = [test for condition in conditions if isinstance(condition, Condition) for test in leaves(condition)]
    if len(tests) > _MAX_TESTS:
        raise QueryValueError(f"{len(tests)} tests are too many for one query; {_MAX_TESTS} at most. Try is_in.")
    return tests


def to_sql(
    condition: Condition | None, attributes: Attributes, lookup: Lookup, summaries: Mapping[SeriesSummary, Expression]
) -> Expression:
    if condition is None:
        return sa.true()
    if isinstance(condition, Junction):
        parts = [to_sql(part, attributes, lookup, summaries) for part in condition.parts]
        return sa.and_(*parts) if condition.operator == "AND" else sa.or_(*parts)
    if isinstance(condition, Negation):
        return ~to_sql(condition.part, attributes, lookup, summaries)
    if isinstance(condition, SeriesTest):
        value = summaries[condition.summary]
        if condition.operator == "EXISTS":
            return value.is_not(None)
        passes = _compare_float(value, condition.operator, condition.value)
        return value.is_not(None) if passes is sa.true() else as_flag(passes) == whole(1)
    if isinstance(condition, ContentTest):
        return condition.to_sql(attributes.scope, lookup)
    if not isinstance(condition, AttributeTest):
        raise checks.wrong_type("filter", "made from AttrFilter and SeriesFilter", condition)
    _warn_if_never_comparable(condition, attributes)
    passed = lookup(condition.path, lambda value: as_flag(_test(condition, value, attributes)))
    return sa.func.coalesce(passed, whole(0)) == whole(1)


def as_flag(condition: Expression) -> Expression:
    return sa.case((condition, whole(1)), else_=whole(0))


def sort_keys(path: str, attributes: Attributes, lookup: Lookup) -> list[Expression]:
    """Keys that order an attribute: its kind, then its value. The first is NULL where it must come last."""
    kinds = attributes.kinds(path)

    def rank(value: Value) -> Expression:
        is_nan = sa.and_(value.kind == "float", value.float_value.is_(None))
        ranks = [(value.kind == kind, whole(place)) for kind, place in _KIND_ORDER.items()]
        return sa.case((is_nan, sa.null()), *ranks)

    def remainder(value: Value) -> Expression:
        # What an int has beyond its nearest float, so that it ties with an equal float and with nothing else.
        nearest = sa.case((value.float_value < 2.0**63, sa.cast(value.float_value, sa.BigInteger)))
        top = value.int_value - whole(2**63 - 1) - whole(1)
        return sa.case(
            (value.kind == "int", sa.func.coalesce(value.int_value - nearest, top)),
            (value.float_value.is_not(None), whole(0)),
            else_=value.int_value,
        )

    keys = [lookup(path, rank)]
    if kinds & {"int", "float"}:
        keys.append(lookup(path, lambda value: value.float_value))
    if kinds & {"int", "bool", "timestamp"}:
        keys.append(lookup(path, remainder))
    if "string" in kinds:
        text = lookup(path, lambda value: sa.case((value.kind == "string", value.text_value)))
        keys.append(attributes.scope.dialect.in_code_point_order(text))
    return keys


def missing_last(key: Expression, descending: bool = False) -> list[Expression]:
    return [key.is_(None), key.desc() if descending else key]


def _test(test: AttributeTest, value: Value, attributes: Attributes) -> Expression:
    dialect, is_string = attributes.scope.dialect, value.kind == "string"
    if test.operator == "EXISTS":
        return value.kind.is_not(None)
    if test.operator == "~=":
        strings = tuple(attributes.strings(test.path))
        matching = (_matching if len(strings) <= _MOST_REMEMBERED else _matching.__wrapped__)(test.values[0], strings)
        return sa.and_(is_string, dialect.among_texts(value.text_value, matching))
    if test.operator.startswith("CONTAINS"):
        return _contains(value, list(map(str, test.values)), dialect, every=test.operator.endswith("ALL"))
    if test.operator == "IN":
        return _is_in(value, test.values, attributes)
    if test.operator == "NOT IN":
        one_of_each_kind = {type(item): item for item in test.values}.values()
        comparable = [_comparable(value, item) for item in one_of_each_kind]
        return sa.and_(
            value.kind.is_not(None), *comparable, as_flag(_is_in(value, test.values, attributes)) == whole(0)
        )
    return compare(value, test.operator, test.values[0])


@lru_cache(maxsize=4)
def _matching(pattern: str, strings: tuple[str, ...]) -> tuple[str, ...]:
    """Each page of a list, and each look of a live page, searches the same names again."""
    return tuple(filter(checks.compiled(pattern).search, strings))


def _contains(value: Value, parts: list[str], dialect: Dialect, *, every: bool) -> Expression:
    """A long list goes in as rows, since SQLite limits the depth of a chain of ORs."""

    def holds(texts: list[str]) -> Expression:
        if len(texts) <= _MAX_CHAINED:
            each = [dialect.contains(value.text_value, text) for text in texts]
            return sa.and_(sa.true(), *each) if every else sa.or_(sa.false(), *each)
        rows = dialect.texts(texts).subquery()
        has_text = dialect.contains(value.text_value, rows.c.value)
        exists = sa.exists().select_from(rows).where(~has_text if every else has_text).correlate_except(rows)
        return ~exists if every else exists

    if every and not parts:
        return value.kind.is_not(None)
    return sa.or_(
        sa.and_(value.kind == "string", holds(parts)),
        sa.and_(value.kind == "string_set", holds(list(map(set_member_marker, parts)))),
    )


def _is_in(value: Value, items: Sequence[Literal], attributes: Attributes) -> Expression:
    """Each kind goes in a list of its own, since SQLite limits the depth of a chain of ORs."""
    by_kind: dict[str, set[Any]] = {kind: set() for kind in _KIND_ORDER}
    for item in items:
        if _kind_of(item) != "number":
            stored = encode_attribute(item)
            by_kind[_kind_of(item)].add(item if isinstance(item, str) else stored.int_value)
            continue
        number: Any = item
        if float(number) == number:
            by_kind["float"].add(float(number))
        if math.isfinite(number) and int(number) == number and int(number) in _INT64:
            by_kind["int"].add(int(number))
    return sa.or_(
        sa.and_(value.kind == "string", attributes.scope.dialect.among_texts(value.text_value, by_kind.pop("string"))),
        sa.and_(value.kind == "float", value.float_value.in_(by_kind.pop("float"))),
        *(sa.and_(value.kind == kind, among_ids(value.int_value, ints)) for kind, ints in by_kind.items() if ints),
    )


def _kind_of(item: Literal) -> str:
    return (
        "number" if isinstance(item, int | float) and not isinstance(item, bool) else str(encode_attribute(item).kind)
    )


def _warn_if_never_comparable(test: AttributeTest, attributes: Attributes) -> None:
    held = {"number" if kind in ("int", "float") else kind for kind in attributes.kinds(test.path)}
    asked = {*map(_kind_of, test.values), *(["string_set"] if test.operator.startswith("CONTAINS") else [])}
    if held and test.values and not held & asked:
        attributes.scope.warn(
            NoMatchingAttributeWarning,
            f"{test.path!r} holds {' and '.join(sorted(held))} values, so this test of a {_kind_of(test.values[0])} is "
            f"false everywhere: {test.render()[:200]}",
        )


def _comparable(value: Value, item: Literal) -> Expression:
    return value.kind.in_(["int", "float"]) if _kind_of(item) == "number" else value.kind == _kind_of(item)


def compare(value: Value, symbol: str, item: Literal) -> Expression:
    if isinstance(item, int | float) and not isinstance(item, bool):
        as_float = _compare_float(value.float_value, symbol, item)
        if symbol == "!=":
            as_float = sa.or_(value.float_value.is_(None), as_float)  # a stored NaN
        as_int = _compare_int(value.int_value, symbol, item)
        return sa.or_(sa.and_(value.kind == "int", as_int), sa.and_(value.kind == "float", as_float))
    stored = encode_attribute(item)
    sides = (value.text_value, item) if isinstance(item, str) else (value.int_value, stored.int_value)
    return sa.and_(_comparable(value, item), _OPERATORS[symbol](*sides))


def _compare_int(column: Expression, symbol: str, number: int | float) -> Expression:
    """Exactly: Postgres would round the column to a float."""
    if not _INT64.start <= number < _INT64.stop:
        return sa.true() if _OPERATORS[symbol](0, number) else sa.false()
    return _compare_nearby(column, symbol, number, math.floor(number), sa.BigInteger())


def _compare_float(column: Expression, symbol: str, number: int | float) -> Expression:
    if math.isnan(number):
        return sa.true() if symbol == "!=" else sa.false()
    below = float(number) if float(number) <= number else math.nextafter(float(number), -math.inf)
    return _compare_nearby(column, symbol, number, below, sa.Double())


def _compare_nearby(
    column: Expression, symbol: str, number: float, below: float, type_: sa.BigInteger | sa.Double
) -> Expression:
    """`below` is the highest value of the column's type that is not above `number`."""
    if below != number:
        if symbol in ("==", "!="):
            return sa.true() if symbol == "!=" else sa.false()
        symbol = "<=" if symbol.startswith("<") else ">"
    return _OPERATORS[symbol](column, sa.literal(below, type_))
