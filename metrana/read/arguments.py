"""Arguments that are selectors, conditions or orderings, or the text of one."""

from collections.abc import Callable, Iterable
from types import ModuleType

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.read import checks
from metrana.read.conditions import AttrOrderBy, Condition
from metrana.read.groupings import Bins, Label, RLAggregation
from metrana.read.rendering import BARE_NAME
from metrana.read.selections import AttributeFilter, MetricFilter
from metrana.read.selectors import SeriesOrderBy, SeriesQuery, SeriesSummary

Grouping = str | Condition | Bins | Label
Ordering = AttrOrderBy | SeriesOrderBy
Series = SeriesQuery | MetricFilter | str | Iterable[SeriesQuery | MetricFilter | str]
Summaries = SeriesSummary | MetricFilter | str | Iterable[SeriesSummary | MetricFilter | str]
SummaryColumns = Summaries | None
AttributeColumns = AttributeFilter | str | Iterable[AttributeFilter | str] | None
Aggregations = RLAggregation | str | Iterable[RLAggregation | str]
GroupBy = Grouping | Iterable[Grouping] | None


def _parser() -> ModuleType:
    # Building the parser takes longer than most queries.
    from metrana.read import parser

    return parser


def selector(value: object, what: str) -> SeriesQuery | SeriesSummary:
    """Text with neither parentheses, a colon nor a quote is a metric's name, whatever else it holds."""
    if isinstance(value, str):
        return _parser().parse_series(value) if set(value) & set('():"') else SeriesQuery(value)
    if not isinstance(value, SeriesQuery | SeriesSummary):
        raise checks.wrong_type(what, "a SeriesQuery, a SeriesSummary or the text of one", value)
    return value


def series_query(value: object, what: str = "series") -> SeriesQuery:
    parsed = selector(value, what)
    if not isinstance(parsed, SeriesQuery):
        error = QueryValueError if isinstance(value, str) else QueryTypeError
        raise error(f"{what} takes series, not the summary {parsed.render()}: leave the function out")
    return parsed


def summary(value: object, what: str = "series") -> SeriesSummary:
    parsed = selector(value, what)
    if not isinstance(parsed, SeriesSummary):
        error = QueryValueError if isinstance(value, str) else QueryTypeError
        raise error(f'{what} needs a summary function: SeriesSummary(metric, "avg"), or the text {parsed.render()}:avg')
    return parsed._summary(parsed.function)


def condition(value: object) -> Condition | None:
    if isinstance(value, str):
        return _parser().parse_condition(value)
    if value is not None and not isinstance(value, Condition):
        raise checks.wrong_type("filter", 'a condition, such as AttrFilter("seed") == 1, or its text', value)
    return value


def orderings(value: object) -> list[Ordering]:
    parsed: list[Ordering] = []
    for item in checks.listed(value):
        if isinstance(item, str):
            parsed += _parser().parse_ordering(item)
        elif isinstance(item, AttrOrderBy | SeriesOrderBy):
            parsed.append(item)
        else:
            raise checks.wrong_type("order_by", "an AttrOrderBy, a SeriesOrderBy or the text of one", item)
    return parsed


def grouping(value: object, is_attribute: Callable[[str], bool]) -> Grouping:
    """Text is an attribute's path, unless it reads as an expression and `is_attribute` denies it."""
    if isinstance(value, str):
        head, parenthesis, _ = checks.text(value, "group_by").lstrip("( ").partition("(")
        is_expression = parenthesis and (head.startswith('"') or BARE_NAME.fullmatch(head.split(" ")[-1]))
        return _parser().parse_grouping(value) if is_expression and not is_attribute(value) else value
    if not isinstance(value, Condition | Bins | Label):
        raise checks.wrong_type("each of group_by", "an attribute's path, a condition, Bins or Label", value)
    return value
