"""Text in the expression language, to the selectors and conditions whose `render()` writes it."""

import functools
import json
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import resources
from typing import Any

import lark
from lark import Token

from metrana.model.errors import MetranaQueryError, QueryValueError
from metrana.read import checks
from metrana.read.conditions import COMPARISONS, AttrFilter, AttrOrderBy, Condition, Junction
from metrana.read.groupings import Bins, Label
from metrana.read.rendering import KEYWORDS, Literal
from metrana.read.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary, SummaryComparison
from metrana.read.within.content_filters import content_test

MAX_EXPRESSION_LENGTH = 100_000
MAX_EXPRESSION_NESTING = 32

_SHOWN_AROUND_CARET = 60
_LABEL_METHODS = {
    "==": SeriesQuery.with_label,
    "!=": SeriesQuery.with_label_ne,
    "~=": SeriesQuery.with_label_matches,
    "CONTAINS": SeriesQuery.with_label_contains,
    "IN": SeriesQuery.with_label_in,
    "NOT IN": SeriesQuery.with_label_not_in,
}
_ATTRIBUTE_METHODS = {
    "~=": AttrFilter.matches,
    "CONTAINS": AttrFilter.contains,
    "CONTAINS ANY": AttrFilter.contains_any,
    "CONTAINS ALL": AttrFilter.contains_all,
    "IN": AttrFilter.is_in,
    "NOT IN": AttrFilter.not_in,
}
_TERMINAL_WORDS = {
    "NAME": "a name",
    "STRING": "text in quotes",
    "NUMBER": "a number",
    "COMPARISON": "a comparison",
    "COLON": "a summary such as :avg",
    "ATTR": "attr(...)",
    "BINS": "bins(...)",
    "LABEL": "label(...)",
    "TIMESTAMP": "timestamp(...)",
    "MATCHES": "~=",
    "EQUAL": "'='",
    "COMMA": "','",
    "LPAR": "'('",
    "RPAR": "')'",
    "LSQB": "'['",
    "RSQB": "']'",
    "$END": "the end",
}


def parse_series(text: str) -> SeriesQuery | SeriesSummary:
    """`reward(scale=EPISODE)`, or with a function `reward(scale=EPISODE):avg`."""
    return _parse_short_series(text) if isinstance(text, str) and len(text) < 1000 else _parse(text, "series")


@functools.lru_cache(maxsize=256)
def _parse_short_series(text: str) -> SeriesQuery | SeriesSummary:
    """A call reads its selectors several times, and they are immutable."""
    return _parse(text, "series")


def parse_condition(text: str) -> Condition:
    """`attr(map) == "maze" AND ret(scale=EPISODE):max > 150`."""
    return _parse(text, "condition")


def parse_ordering(text: str) -> list[SeriesOrderBy | AttrOrderBy]:
    """`ret(scale=EPISODE):max DESC, attr(map)`."""
    return _parse(text, "ordering")


def parse_grouping(text: str) -> str | Condition | Bins | Label:
    """`attr(path)`, which gives the path, or a condition, `bins(path, [0, 1])`, `bins(path, 4)` or `label(key)`."""
    return _parse(text, "grouping")


_LabelTest = tuple[Token, Token, Token | list[Token]]  # the key, the operator and the value
_Option = tuple[Token, Token | tuple[_LabelTest, ...]]  # of a selector: its name and its value


class _Refusal(Exception):
    def __init__(self, position: int | None, reason: str) -> None:
        self.position = position
        self.reason = reason


def _parse(text: str, start: str) -> Any:
    if not isinstance(text, str):
        raise checks.wrong_type("an expression", "text", text)
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise QueryValueError(f"the {start} has {len(text):,} characters; the limit is {MAX_EXPRESSION_LENGTH:,}")
    try:
        return _build(text, start)
    except _Refusal as refusal:
        position = len(text) if refusal.position is None else refusal.position
        raise QueryValueError(f"cannot read the {start}: {refusal.reason}\n{_with_caret(text, position)}") from None


def _build(text: str, start: str) -> Any:
    parser = _parser().parse_interactive(start=start)
    try:
        for token in _within_nesting_limit(_parser().lex(text)):
            parser.feed_token(token)
        return parser.feed_eof()
    except lark.UnexpectedCharacters as error:
        raise _Refusal(error.pos_in_stream, _stray_character(error.char)) from None
    except lark.UnexpectedToken as error:
        position = None if error.token.type == "$END" else error.token.start_pos
        acceptable = _acceptable(text[:position], start)
        hint = _attribute_hint(text[:position]) if "COLON" in acceptable and start != "series" else ""
        raise _Refusal(position, _unexpected(error.token, acceptable) + hint) from None


def _attribute_hint(prefix: str) -> str:
    """For text that ends in what was read as a series. If that is a bare name, an attribute was probably meant."""
    *_, name = _parser().lex(prefix)
    if name.type not in ("NAME", "STRING") or len(name.value) > _SHOWN_AROUND_CARET:
        return ""
    return f". Write attr({name.value}) for an attribute, or {name.value}:avg for a series"


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(
        resources.files("metrana.read").joinpath("parser.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=["series", "condition", "ordering", "grouping"],
        transformer=_Builder(),
    )


def _within_nesting_limit(tokens: Iterable[Token]) -> Iterator[Token]:
    """Each open parenthesis is one level, and so is each NOT that is waiting for its operand."""
    negations = [0]
    for token in tokens:
        if token.type == "LPAR":
            negations.append(0)
        elif token.type == "RPAR" and len(negations) > 1:
            negations.pop()
        elif token.type == "NOT":
            negations[-1] += 1
        elif token.type in ("_AND", "_OR", "COMMA"):
            negations[-1] = 0
        if len(negations) - 1 + sum(negations) > MAX_EXPRESSION_NESTING:
            raise _Refusal(token.start_pos, f"it is nested more than {MAX_EXPRESSION_NESTING} deep")
        yield token


def _acceptable(prefix: str, start: str) -> set[str]:
    """The terminals that could follow. The failed parser is no guide: it has already reduced towards a wrong one."""
    parser = _parser().parse_interactive(prefix, start=start)
    parser.exhaust_lexer()
    return set(parser.accepts())


def _stray_character(character: str) -> str:
    if character in "\"'":
        return "this quote is never closed"
    if character in "&|!":
        return "write AND, OR and NOT as words"
    if character == "{":
        return 'to select by a label, write reward(filter=(agent="red")). A name that has a brace goes in quotes'
    return f"unexpected {character!r}. A name with other characters than letters, digits and _ . / - goes in quotes"


def _unexpected(token: Token, acceptable: set[str]) -> str:
    if {"NAME", "ANY"} <= acceptable:
        acceptable = {terminal for terminal in acceptable if terminal.lstrip("_") not in KEYWORDS}
    acceptable -= {"NAN", "INF"} | ({"EQUAL"} if "COMPARISON" in acceptable else set())
    words = [word for terminal, word in _TERMINAL_WORDS.items() if terminal in acceptable]
    words += sorted(terminal.lstrip("_") for terminal in acceptable - _TERMINAL_WORDS.keys())
    expected = " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
    seen_instead = "the end" if token.type == "$END" else repr(token.value[:40])
    return f"expected {expected}, found {seen_instead}"


def _with_caret(text: str, position: int) -> str:
    start, end = max(position - _SHOWN_AROUND_CARET, 0), position + _SHOWN_AROUND_CARET
    before = ("..." if start else "") + _printable(text[start:position])
    after = _printable(text[position:end]) + ("..." if end < len(text) else "")
    return f"  {before}{after}\n  {' ' * display_width(before)}^"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def display_width(text: str) -> int:
    """The columns that printable text takes on a terminal."""
    if text.isascii():
        return len(text)
    spacing = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


@contextmanager
def _at(token: Token) -> Iterator[None]:
    """Point at this token if a selector or a condition refuses its arguments."""
    try:
        yield
    except MetranaQueryError as error:
        raise _Refusal(token.start_pos, str(error)) from None


def _text(token: Token) -> str:
    if token.type != "STRING":
        return token.value
    if token.value[0] == "'":
        return token.value[1:-1]
    try:
        return json.loads(token.value, strict=False)
    except json.JSONDecodeError as error:
        reason = "unknown escape. Write a backslash twice, or use single quotes, which have no escapes"
        raise _Refusal((token.start_pos or 0) + error.pos, reason) from None


def _label_text(token: Token) -> str:
    return token.value.lower() if token.type in ("TRUE", "FALSE") else _text(token)


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    """One method for each rule of the grammar, called as the parser reduces it, so nothing recurses."""

    def selector(self, metric: Token, *options: _Option) -> SeriesQuery:
        with _at(metric):
            query = SeriesQuery(_text(metric))
        seen = set()
        for name, value in options:
            option = name.value.lower()
            if option in seen:
                raise _Refusal(name.start_pos, f"{option} is given twice")
            seen.add(option)
            if option == "scale" and isinstance(value, Token):
                with _at(value):
                    query = query.with_scale(_text(value))
            elif option == "filter" and isinstance(value, tuple):
                query = functools.reduce(_with_label_test, value, query)
            else:
                raise _Refusal(name.start_pos, 'a selector takes scale=... and filter=(label="value", ...)')
        return query

    def plain_option(self, name: Token, value: Token) -> _Option:
        return name, value

    def filter_option(self, name: Token, *tests: _LabelTest) -> _Option:
        return name, tests

    def label_test(self, key: Token, operator: Token, value: Token | list[Token]) -> _LabelTest:
        return key, operator, value

    def summary(self, query: SeriesQuery, function: Token) -> SeriesSummary:
        with _at(function):
            return query._summary(function.value)

    def any_of(self, *parts: Condition) -> Condition:
        return Junction.of("OR", parts)

    def all_of(self, *parts: Condition) -> Condition:
        return Junction.of("AND", parts)

    def negation(self, _: Token, part: Condition) -> Condition:
        return ~part

    def attribute(self, _: Token, path: Token) -> AttrFilter:
        with _at(path):
            return AttrFilter(_text(path))

    def attribute_test(self, attribute: AttrFilter, operator: Token, value: Any) -> Condition:
        with _at(operator):
            if operator.value in COMPARISONS:
                return attribute._compare(operator.value, value)
            method: Any = _ATTRIBUTE_METHODS[operator.value]
            return method(attribute, value)

    def attribute_exists(self, attribute: AttrFilter, _: Token) -> Condition:
        return attribute.exists()

    def series_test(self, summary: SeriesSummary, operator: Token, value: Literal) -> Condition:
        with _at(operator):
            return SummaryComparison(summary)._compare(operator.value, value)

    def series_exists(self, query: SeriesQuery, _: Token) -> Condition:
        return SeriesFilter(query.metric)._with(scale=query.scale, _tests=query._tests).exists()

    def content(self, function: Token, argument: Token) -> tuple[Token, str]:
        return function, _text(argument)

    def content_test(self, content: tuple[Token, str], operator: Token | None = None, value: Any = None) -> Condition:
        with _at(content[0]):
            return content_test(content[0].value, content[1], operator and operator.value.upper(), value)

    def order(self, key: AttrFilter | SeriesSummary, direction: Token | None) -> SeriesOrderBy | AttrOrderBy:
        order: SeriesOrderBy | AttrOrderBy
        if isinstance(key, AttrFilter):
            order = AttrOrderBy(key.path)
        else:
            order = SeriesOrderBy(key.metric, key._score or key.function)._with(scale=key.scale, _tests=key._tests)
        return order.desc() if direction is not None and direction.type == "DESC" else order

    def attribute_grouping(self, attribute: AttrFilter) -> str:
        return attribute.path

    def bins(self, keyword: Token, path: Token, edges: list[float]) -> Bins:
        with _at(keyword):
            return Bins(_text(path), edges)

    def quantile_bins(self, keyword: Token, path: Token, count: Token) -> Bins:
        with _at(count):
            return Bins(_text(path), self.number(count))  # type: ignore[arg-type]

    def label(self, _: Token, key: Token) -> Label:
        with _at(key):
            return Label(_text(key))

    def operator(self, *words: Token) -> Token:
        spelling = " ".join(word.type if word.type in KEYWORDS else word.value for word in words)
        return words[0].update(value="==" if spelling == "=" else spelling)

    def values(self, *items: object) -> list[object]:
        return list(items)

    ordering = label_values = values

    def string(self, token: Token) -> str:
        return _text(token)

    def boolean(self, token: Token) -> bool:
        return token.type == "TRUE"

    def number(self, token: Token) -> int | float:
        try:
            return int(token.value) if token.value.lstrip("+-").isdigit() else float(token.value)
        except ValueError:
            raise _Refusal(token.start_pos, "this is no number that a store can hold") from None

    def timestamp(self, _: Token, token: Token) -> datetime:
        try:
            return datetime.fromisoformat(_text(token).replace("Z", "+00:00"))
        except ValueError:
            raise _Refusal(token.start_pos, 'write a timestamp like "2030-01-31T12:00:00+00:00"') from None


def _with_label_test(query: SeriesQuery, test: _LabelTest) -> SeriesQuery:
    key, operator, value = test
    method: Any = _LABEL_METHODS.get(operator.value)
    if method is None:
        raise _Refusal(operator.start_pos, "labels are text: test one with =, !=, ~=, CONTAINS, IN or NOT IN")
    with _at(operator):
        return method(
            query, _text(key), list(map(_label_text, value)) if isinstance(value, list) else _label_text(value)
        )
