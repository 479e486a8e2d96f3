from datetime import datetime, timezone

import pytest

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.read.conditions import AttrFilter, AttrOrderBy, leaves
from metrana.read.groupings import Bins, Label
from metrana.read.parser import (
    MAX_EXPRESSION_LENGTH,
    MAX_EXPRESSION_NESTING,
    parse_condition,
    parse_grouping,
    parse_ordering,
    parse_series,
)
from metrana.read.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary

A, B, C = (AttrFilter(path).exists() for path in "abc")
RET = SeriesFilter("ret").with_scale("EPISODE")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("reward", SeriesQuery("reward")),
        ("info/a.b-c()", SeriesQuery("info/a.b-c")),
        ("reward(scale=ENVIRONMENT_STEP)", SeriesQuery("reward").with_scale("ENVIRONMENT_STEP")),
        ('reward ( scale = "env_step" ) : AVG', SeriesSummary("reward", "avg").with_scale("ENVIRONMENT_STEP")),
        ("scale(filter=(filter=scale))", SeriesQuery("scale").with_label("filter", "scale")),
        ("order:max", SeriesSummary("order", "max")),
        ('"not":max', SeriesSummary("not", "max")),
        (r'"a \"b\" \\ \u00e9 %_{}"', SeriesQuery('a "b" \\ é %_{}')),
        (r"r(filter=(a ~= '^\d+$'))", SeriesQuery("r").with_label_matches("a", r"^\d+$")),
        ("r(filter=(evaluation=TRUE, agent=07))", SeriesQuery("r").with_evaluation().with_label("agent", "07")),
        (
            'r(filter=(p="g", a IN ["x"], b ~= "^x", c != "z", d CONTAINS "q", in not in []), scale=EPISODE):avg',
            SeriesSummary("r", "avg")
            .with_scale("EPISODE")
            .with_label("p", "g")
            .with_label_in("a", ["x"])
            .with_label_matches("b", "^x")
            .with_label_ne("c", "z")
            .with_label_contains("d", "q")
            .with_label_not_in("in", []),
        ),
    ],
)
def test_series(text, expected):
    assert parse_series(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("attr(a) EXISTS OR attr(b) EXISTS AND attr(c) EXISTS", A | (B & C)),
        ("(attr(a) exists or attr(b) exists) and attr(c) exists", (A | B) & C),
        ("NOT attr(a) EXISTS AND attr(b) EXISTS", ~A & B),
        ("NOT (attr(a) EXISTS AND attr(b) EXISTS)", ~(A & B)),
        (
            'attr(config/map) == "maze" AND (ret(scale=EPISODE):max > 150 OR NOT attr(cfg/hard) EXISTS)',
            (AttrFilter("config/map") == "maze") & ((RET.max() > 150) | ~AttrFilter("cfg/hard").exists()),
        ),
        ("ret(scale=EPISODE):min>=-1.5e3", RET.min() >= -1500.0),
        ("ret(scale=EPISODE) EXISTS", RET.exists()),
        ('attr(tags) CONTAINS ANY ["a", "b"]', AttrFilter("tags").contains_any(["a", "b"])),
        ('attr(tags) contains all ["a"]', AttrFilter("tags").contains_all(["a"])),
        ("attr(seed) NOT IN [1, 2.0, true]", AttrFilter("seed").not_in([1, 2.0, True])),
        ("attr(n) = 9007199254740993", AttrFilter("n") == 2**53 + 1),
        ("attr(label) > -inf", AttrFilter("label") > float("-inf")),
        (
            'attr(timestamp) < timestamp("2030-01-31T12:00:00Z")',
            AttrFilter("timestamp") < datetime(2030, 1, 31, 12, tzinfo=timezone.utc),
        ),
    ],
)
def test_conditions(text, expected):
    assert parse_condition(text).render() == expected.render()


def test_orderings():
    assert parse_ordering("ret(scale=EPISODE):max DESC, attr(environment_id) asc, attr(desc)") == [
        SeriesOrderBy("ret", "max").with_scale("EPISODE").desc(),
        AttrOrderBy("environment_id"),
        AttrOrderBy("desc"),
    ]


def test_groupings():
    assert parse_grouping("attr(config/map)") == "config/map"
    assert parse_grouping("attr(a) EXISTS") == A
    assert parse_grouping("bins(mass, [0, 0.5, inf])") == Bins("mass", [0, 0.5, float("inf")])
    assert parse_grouping("label(agent)") == Label("agent")


@pytest.mark.parametrize(
    ("parse", "before", "after", "reason"),
    [
        (parse_series, "", "", "expected a name or text in quotes, found the end"),
        (parse_series, "r(scale=EPISODE", "", "expected ',' or ')', found the end"),
        (parse_series, "r(scale=", "EPISOD)", "EPISODE"),
        (parse_series, "r(scale=EPISODE, ", "scale=EPISODE)", "given twice"),
        (parse_series, "r(", 'agent="a")', "filter=("),
        (parse_series, "r:", "mean", "avg"),
        (parse_series, "r", "{agent=a}", "goes in quotes"),
        (parse_series, "r(filter=(a ", '> "b"))', "labels are text"),
        (parse_condition, "attr(map) == ", "maze", "text in quotes"),
        (parse_condition, "attr(map) == ", '"maze', "never closed"),
        (parse_condition, 'attr(map) ~= "a', r'\d"', "single quotes"),
        (parse_condition, "attr(map) ", '~= "("', "RE2"),
        (parse_condition, "attr(a) EXISTS ", "& attr(b) EXISTS", "as words"),
        (parse_condition, "attr(a) EXISTS ", "ANDattr(b) EXISTS", "AND"),
        (parse_condition, "ret(scale=EPISODE) ", "> 1", "a summary such as :avg"),
        (parse_condition, "friction ", "< 0.3", "Write attr(friction) for an attribute, or friction:avg for a series"),
        (parse_condition, 'attr(a) > 1 AND "floor type" ', '== "ice"', 'Write attr("floor type") for an attribute'),
        (parse_condition, "ret:max ", '> "1"', "number"),
        (parse_condition, "attr(t) > timestamp(", '"noon")', "timestamp like"),
        (parse_ordering, "ret ", "DESC", "a summary such as :avg"),
        (parse_grouping, "", "bins(a, [2, 1])", "edges"),
    ],
)
def test_the_caret_stands_under_the_fault(parse, before, after, reason):
    with pytest.raises(QueryValueError) as refused:
        parse(before + after)
    message, shown, caret = str(refused.value).split("\n")
    assert reason in message
    assert shown == f"  {before}{after}"
    assert caret == " " * (2 + len(before)) + "^"


def test_the_caret_allows_for_wide_characters_newlines_and_long_text():
    with pytest.raises(QueryValueError) as refused:
        parse_condition('attr("地图")\n== ?')
    assert str(refused.value).split("\n")[1:] == ['  attr("地图") == ?', " " * 18 + "^"]

    with pytest.raises(QueryValueError) as refused:
        parse_condition("attr(a) EXISTS OR " * 100 + "?" + " x" * 500)
    _, shown, caret = str(refused.value).split("\n")
    assert len(shown) < 140
    assert shown[len(caret) - 1] == "?"


def test_the_length_limit():
    longest = "r" + " " * (MAX_EXPRESSION_LENGTH - 1)
    assert parse_series(longest) == SeriesQuery("r")
    with pytest.raises(QueryValueError, match="the limit is 100,000"):
        parse_series(longest + " ")


@pytest.mark.parametrize(
    ("opening", "closing"), [("(", ")"), ("NOT ", ""), ("attr(b) EXISTS OR attr(c) EXISTS AND (", ")")]
)
def test_the_nesting_limit(opening, closing):
    def nested(depth):
        return opening * depth + "r EXISTS" + closing * depth

    assert list(leaves(parse_condition(nested(MAX_EXPRESSION_NESTING))))[-1] == SeriesFilter("r").exists()
    for depth in (MAX_EXPRESSION_NESTING + 1, 2000):
        with pytest.raises(QueryValueError, match="nested more than 32 deep"):
            parse_condition(nested(depth))


def test_negations_side_by_side_are_not_nesting():
    assert len(list(leaves(parse_condition(" AND ".join(["NOT attr(a) NOT IN [1]"] * 100))))) == 100


@pytest.mark.parametrize("digits", [400, 5000])
def test_an_enormous_integer_is_refused(digits):
    with pytest.raises(QueryValueError):
        parse_condition("r:max > " + "9" * digits)


def test_only_text_is_parsed():
    with pytest.raises(QueryTypeError, match="text"):
        parse_condition(b"r EXISTS")
