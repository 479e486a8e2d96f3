import contextlib
import operator
from datetime import timedelta, timezone

from hypothesis import given, settings
from hypothesis import strategies as st

from metrana.model.errors import QueryValueError
from metrana.read.conditions import AttrFilter, AttrOrderBy
from metrana.read.groupings import Bins, Label
from metrana.read.parser import parse_condition, parse_grouping, parse_ordering, parse_series
from metrana.read.rendering import KEYWORDS
from metrana.read.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary, SummaryFunction

WORDS = sorted(KEYWORDS | {word.lower() for word in KEYWORDS} | {"scale", "filter", "notes", "order", "in-", "nano"})
names = (
    st.sampled_from(WORDS)
    | st.text("aZ_09./-\"'\\%{}(),: \n", min_size=1, max_size=6)
    | st.text(st.characters(codec="utf-8", exclude_characters="\x00"), min_size=1, max_size=6)
)
name_lists = st.lists(names, max_size=3)
patterns = st.sampled_from([r"^\d+$", r'"\\', "a|'"])
numbers = st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
zones = st.sampled_from([timezone.utc, timezone(timedelta(hours=-3, minutes=-30))])
literals = numbers | names | st.booleans() | st.datetimes(timezones=zones).filter(lambda time: 1 < time.year < 9999)
comparisons = st.sampled_from(["eq", "ne", "gt", "gte", "lt", "lte"])
functions = st.sampled_from(SummaryFunction)


def calls(methods, *arguments):
    return st.builds(operator.methodcaller, st.sampled_from(methods.split()), *arguments)


refinements = st.one_of(
    calls("with_scale", st.sampled_from(["EPISODE", "ENV_STEP", "ML_STEP"])),
    calls("with_evaluation", st.booleans()),
    calls("with_label with_label_ne with_label_contains", names, names),
    calls("with_label_in with_label_not_in", names, name_lists),
    calls("with_label_matches", names, patterns),
)


@st.composite
def selectors(draw, kind, *arguments):
    selector = kind(draw(names), *map(draw, arguments))
    for refine in draw(st.lists(refinements, max_size=3)):
        selector = refine(selector)
    return selector


def applied(subjects, methods):
    return st.builds(lambda subject, method: method(subject), subjects, methods)


attribute_tests = st.one_of(
    st.builds(operator.methodcaller, comparisons, literals),
    calls("is_in not_in", st.lists(literals, max_size=3)),
    calls("contains_any contains_all", name_lists),
    calls("contains", names),
    calls("matches", patterns),
    calls("exists"),
)
summaries = applied(selectors(SeriesFilter), calls(" ".join(function.value for function in SummaryFunction)))
conditions = st.recursive(
    applied(st.builds(AttrFilter, names), attribute_tests)
    | applied(summaries, st.builds(operator.methodcaller, comparisons, numbers))
    | applied(selectors(SeriesFilter), calls("exists")),
    lambda parts: (
        st.builds(operator.and_, parts, parts) | st.builds(operator.or_, parts, parts) | parts.map(operator.inv)
    ),
    max_leaves=5,
)
orders = applied(selectors(SeriesOrderBy, functions) | st.builds(AttrOrderBy, names), calls("asc desc"))
edges = st.lists(numbers, min_size=2, max_size=4, unique=True).map(sorted)


@given(selectors(SeriesQuery) | selectors(SeriesSummary, functions))
def test_series_round_trip(series):
    assert parse_series(series.render()) == series


@given(conditions)
def test_conditions_round_trip(condition):
    for parse in (parse_condition, parse_grouping):
        parsed = parse(condition.render())
        assert parsed == condition
        assert parsed.render() == condition.render()  # 1, 1.0 and True are equal, but differ here


@settings(max_examples=50)
@given(st.lists(orders, min_size=1, max_size=3))
def test_orderings_round_trip(ordering):
    assert parse_ordering(", ".join(order.render() for order in ordering)) == ordering


@settings(max_examples=50)
@given(st.builds(Bins, names, edges) | st.builds(Label, names))
def test_groupings_round_trip(grouping):
    assert parse_grouping(grouping.render()) == grouping


def assert_parsed_or_refused(text):
    for parse in (parse_series, parse_condition, parse_ordering, parse_grouping):
        with contextlib.suppress(QueryValueError):
            assert parse(text) is not None


PIECES = [
    *WORDS,
    *"()[],:=\"'\\ \x00\ud800",
    *[
        "==",
        "<",
        "~=",
        "1",
        "-.5e400",
        "9" * 400,
        "-\u0131nf",
        "\u0131n",
        "fal\u017fe",
        '""',
        '"("',
        r'"\ud800"',
        r'"\u0000"',
    ],
    *["attr(a)", "r:avg", 'timestamp("0001-01-01")', 'timestamp("9999-12-31T23:59:59-23:00")', "[1, true]"],
]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map(" ".join))
def test_any_text_is_parsed_or_refused(text):
    assert_parsed_or_refused(text)


@given(conditions | orders, st.integers(0, 200), st.integers(0, 8), st.sampled_from(PIECES))
def test_damaged_expressions_are_parsed_or_refused(expression, place, removed, inserted):
    text = expression.render()
    place %= len(text)
    assert_parsed_or_refused(text[:place] + inserted + text[place + removed :])


def test_every_piece_in_every_slot_is_parsed_or_refused():
    slots = ["attr({}) EXISTS", "attr(a) == {}", "attr(a) ~= {}", "attr(a) {} [1]", "{}:avg > 1", "r:{}", "r:avg > {}"]
    slots += ["r(scale={})", "r(filter=({}=a))", "r(filter=(a IN [{}]))", "bins(a, [0, {}])", "attr(a) CONTAINS {}"]
    for slot in slots:
        for piece in PIECES:
            assert_parsed_or_refused(slot.format(piece))
