"""Reads of a run's environments agree with the naive model."""

import math
import re

import pandas as pd
import pytest
import sqlalchemy as sa

from metrana.query import AttributeFilter, MetricFilter, RLStepRange
from metrana.store.tables import segments
from tests.query.agreement import assert_agree, indexed_rows_of, plain, rows_of
from tests.query.histories import ATTRIBUTES
from tests.query.naive import aggregates, series, tables
from tests.query.naive.data import EPISODE, STEP, grouped, highest
from tests.query.naive.selectors import Anchor, Attribute, Bins, Label, Range, Selector, SeriesTest, real, real_options
from tests.query.questions import AGGREGATIONS, FUNCTIONS, GROUPABLE

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

KINDS = {"bool": "bool", "int": "int", "float": "float", "str": "string", "set": "string_set", "datetime": "timestamp"}
SPANS = ("rl_span", "episode_span")
EVERYTHING = [
    Selector(metric, scale, (("evaluation", "_in", ("true", "false")),))
    for metric, scale in [
        *((metric, STEP) for metric in ("reward", "offset", "wild", "team", "load")),
        *((metric, EPISODE) for metric in ("reward", "ret", "wild", "team")),
    ]
]


def same_table(frame, table, arguments):
    assert_agree(rows_of(frame), table.rows)
    assert frame.attrs["total_count"] == table.total_count
    assert frame.attrs["non_finite_points"] in table.non_finite_points
    if table.rows:
        assert list(frame.columns) == list(table.rows[0])
    summaries = [summary.real().render() for summary in arguments.get("series_summaries", ())]
    assert all(frame[column].dtype == "float64" for column in summaries)
    return any(row[column] for row in table.rows for column in summaries)


def point_rows(frame):
    values = frame["value"].tolist()
    return [{**row, "value": repr(value)} for row, value in zip(rows_of(frame), values, strict=True)]


def same_points(frame, rows, _arguments=None):
    assert list(frame.columns) == ["environment_id", "series", "episode", "env_step", "rl_step", "timestamp", "value"]
    assert_agree(point_rows(frame), rows)
    return rows


def same_aggregate(counted):
    def level_name(by):
        if isinstance(by, Attribute | Bins | Label):
            return by.path if isinstance(by, Attribute) else None
        return by.real().render()

    def compare(frame, aggregate, arguments):
        levels = [level_name(by) for by in arguments.get("group_by", ())]
        levels += [arguments["x_range"].axis] if "x_range" in arguments else []
        assert list(frame.columns) == [*arguments.get("aggregations", ["avg"]), counted]
        assert frame.attrs["non_finite_points"] == aggregate.non_finite_points
        if not levels:
            assert_agree(rows_of(frame), list(aggregate.rows.values()))
            return aggregate.rows
        # A path that is grouped by twice is written as conditions write it.
        named = zip(frame.index.names, levels, strict=True)
        assert all(wanted is None or name in (wanted, f"attr({wanted})") for name, wanted in named)
        rows = indexed_rows_of(frame)
        assert_agree(rows, aggregate.rows)
        if "x_range" in arguments:
            lines = list(dict.fromkeys(key[:-1] for key in rows))
            assert list(rows) == sorted(rows, key=lambda key: (lines.index(key[:-1]), key[-1]))
        return rows

    return compare


def test_the_histories_reach_every_kind_of_segment(world):
    kinds = [
        *((segments.c[span] > 2) & (segments.c.jump == 1) for span in SPANS),
        (segments.c.rl_span + segments.c.episode_span > 0) & (segments.c.non_finite > 0),
        segments.c.step_gaps.is_not(None),
        segments.c.size == 256,
        *((segments.c[span] > 0) & (segments.c.jump > 1) & (segments.c.stride > 1) for span in SPANS),
    ]
    with world.client.engine.connect() as connection:
        assert [str(kind) for kind in kinds if not connection.scalar(sa.select(sa.func.count()).where(kind))] == []


def test_info(world):
    for run in [*world.runs, *world.odd_runs]:
        info = world.client.get_rl_info(run.name)
        assert (info.latest_episode, info.latest_rl_step) == (run.latest_episode, run.latest_rl_step), run.name
        assert info.is_rl
        if ".rewound-" not in run.name:
            assert info.environments_count == len(run.environments)


def test_every_point_comes_back_bit_for_bit(world):
    for run in [*world.runs, *world.odd_runs]:
        present = [selector for selector in EVERYTHING if run.series_of(selector)]
        rows = same_points(world.client.fetch_rl_env_points(run.name, real(present)), series.raw_points(run, present))
        assert len(rows) == len(run.points) > 0


def test_a_run_with_no_episodes_is_anchored_at_its_latest_rl_step(world):
    run = world.odd_runs[-1]
    arguments = {"attributes": list(ATTRIBUTES), "series_summaries": [Selector("load", STEP, function="sum")]}
    frame = world.client.fetch_rl_envs(run.name, **real_options(arguments))
    assert same_table(
        frame, tables.environments_table(run, at=Anchor("rl_step", run.latest_rl_step), **arguments), arguments
    )


def test_environments_table(world, interview):
    def arguments(ask):
        options = ask.table_options("max_environments") | ask.some(at=(0.95, ask.anchor_or_range))
        if ask.chance(0.02 if isinstance(options.get("at"), Range) else 0.3):
            options["completed"] = True
        return options

    interview(32).hold(arguments, tables.environments_table, world.client.fetch_rl_envs, same_table)


def test_episodes_table(world, interview):
    def arguments(ask):
        scope = ask.some(environments=(0.3, ask.environments), x_range=(0.7, ask.range), completed=(0.3, lambda: True))
        return ask.table_options("max_episodes") | scope | ask.some(ended_in=(0.3, lambda: ask.range("rl_step")))

    interview(12).hold(arguments, tables.episodes_table, world.client.fetch_rl_episodes, same_table)


def test_buckets(world, interview):
    def arguments(ask):
        return {"environments": ask.environments(), "series": ask.several(ask.series, 3)} | ask.some(
            at=(0.95, ask.anchor),
            buckets_count=(0.8, lambda: ask.choice([1, 2, 3, 7, 5000])),
            include_timestamps=(0.4, lambda: True),
            max_environments=(0.15, lambda: ask.randint(1, 3)),
        )

    def compare(frame, expected, arguments):
        buckets, episodes = expected
        by_episode = "at" not in arguments or arguments["at"].axis == "episode"
        assert frame.index.names == ["environment", "env_step" if by_episode else "rollout_idx"]
        rows = indexed_rows_of(frame)
        assert_agree(rows, buckets.cells)
        assert list(rows) == list(buckets.cells)
        assert set(frame.columns) == buckets.keys
        assert frame.attrs["non_finite_buckets"] == buckets.non_finite
        if by_episode:
            assert {name: plain(frame.attrs["current_episodes"].get(name)) for name in episodes} == episodes
        return rows

    interview(20).hold(arguments, series.environment_buckets, world.client.fetch_rl_env_float_series_buckets, compare)


def test_aggregate_across_environments(world, interview):
    def arguments(ask):
        return {"series": ask.summary(), "x_range": ask.any_range(), **ask.aggregate_options(), **ask.bucket_options()}

    call = world.client.aggregate_rl_env_series
    interview(32).hold(arguments, aggregates.across_environments, call, same_aggregate("environments"))


def strided_stretches(run):
    """The axis along which a regular run's segments stride, and the positions of its longest stretches on it."""
    along, across = ("episode", "rl_step") if run.name == "bandit" else ("rl_step", "episode")
    stretches = grouped(run.points_of(Selector("offset", STEP)), lambda p: (p.environment, getattr(p, across)))
    positions = {tuple(sorted({getattr(point, along) for point in points})) for points in stretches.values()}
    return along, sorted(positions, key=lambda xs: (-len(xs), xs))[:3]


@pytest.fixture
def regular_runs(world):
    return [run for run in world.runs if run.name in ("off-policy", "bandit")]


def test_cuts_through_strided_segments(world, interview, regular_runs):
    """Questions at large seldom put the end of a range or of a bucket inside a stretch."""

    def arguments(ask):
        along, stretches = strided_stretches(ask.run)
        xs = ask.choice(stretches)
        ends = sorted(max(ask.choice(xs) + ask.randint(-1, 1), 0) for _ in range(2))
        function = ask.choice([*FUNCTIONS, "first", "last"])
        return {
            "series": Selector(ask.choice(["reward", "offset"]), STEP, function=function),
            "x_range": Range(along, *ends),
            "bucket_width": ask.choice([2.5, 4, 7, 16, 1000]),
            **ask.some(
                group_by=(0.4, lambda: [Attribute(ask.choice(GROUPABLE))]),
                filter=(0.4, lambda: SeriesTest(Selector("reward", STEP, function="max"), "gt", -1)),
            ),
        }

    call = world.client.aggregate_rl_env_series
    interview(24, regular_runs).hold(arguments, aggregates.across_environments, call, same_aggregate("environments"))


def test_cuts_one_position_from_the_end_of_a_segment(world, regular_runs):
    for run in regular_runs:
        along, stretches = strided_stretches(run)
        cases = [
            {"x_range": Range("rl_step"), "group_by": [Attribute(path)]} for path in GROUPABLE if along == "episode"
        ]
        for first, *_, last in stretches:
            cases.append({"x_range": Range(along, first, last - 1), "buckets_count": 1})
            cases.append({"x_range": Range(along, first + 1, last), "buckets_count": 1})
            cases.append({"x_range": Range(along, first), "bucket_width": last - first})
        # A series condition splits segments at every position, and the bucket then needs them in order.
        split = {"x_range": Range(along), "bucket_width": 7, "filter": SeriesTest(Selector("reward", STEP))}
        cases += [{"series": Selector("offset", STEP, function=function), **split} for function in ("first", "last")]
        for case in cases:
            arguments = {"series": Selector("offset", STEP, function="sum"), **case}
            frame = world.client.aggregate_rl_env_series(run.name, **real_options(arguments))
            assert same_aggregate("environments")(frame, aggregates.across_environments(run, **arguments), arguments)


def test_aggregate_across_episodes(world, interview):
    def arguments(ask):
        x = {"x_range": ask.any_range(), **ask.bucket_options()} if ask.chance(0.8) else {}
        return {"series": ask.summary(), **x, **ask.aggregate_options([*AGGREGATIONS, "p05", "p95"])}

    interview(20).hold(
        arguments, aggregates.across_episodes, world.client.aggregate_rl_episodes, same_aggregate("episodes")
    )


def point_arguments(ask):
    return {"series": ask.several(ask.series, 3)} | ask.some(
        environments=(0.5, ask.environments), at=(0.9, ask.anchor_or_range)
    )


def test_points(world, interview):
    interview(12).hold(point_arguments, series.raw_points, world.client.fetch_rl_env_points, same_points)


def test_points_in_chunks(world, interview):
    chunk_points = 37

    def iter_rl_env_points(run, **arguments):
        return list(world.client.iter_rl_env_points(run, chunk_points=chunk_points, **arguments))

    def compare(frames, rows, _arguments):
        assert all(len(frame) <= chunk_points for frame in frames)
        return same_points(pd.concat(frames), rows) if frames else assert_agree([], rows)

    interview(8).hold(point_arguments, series.raw_points, iter_rl_env_points, compare)


def test_find_non_finite(world):
    def identity(row):
        return repr([row[name] for name in ("rl_step", "environment_id", "episode", "env_step", "value")])

    for run in world.runs:
        for selectors in (None, [Selector("reward", STEP)], [Selector("ret", EPISODE), Selector("team", STEP)]):
            points = [p for one in selectors for p in run.points_of(one)] if selectors else run.points + run.run_points
            bad = [point for point in points if not math.isfinite(point.value)]
            expected = {(identity(row := series.point_row(p, None)), row["timestamp"], p.series.key()) for p in bad}
            for most in (5, 10_000):
                rows = point_rows(world.client.find_non_finite(run.name, series=real(selectors), max_rows=most))
                found = {(identity(row), row["timestamp"], row["series"].partition("@")[0]) for row in rows}
                assert [row["rl_step"] for row in rows] == sorted(point.rl_step for point in bad)[:most]
                assert found <= expected
                assert len(rows) <= most == 5 or found == expected


def test_attributes_as_of_each_episode(world):
    for run in world.runs:
        for name in run.environments:
            changes = {episode for path in ATTRIBUTES for episode in run.versions.get((name, path), ())}
            for episode in [None, 0, *sorted(changes)[:6], max((highest(changes) or 0) - 1, 0)]:
                values = {path: run.attribute(name, path, episode) for path in ATTRIBUTES}
                expected = {path: value for path, value in values.items() if value is not None}
                got = world.client.list_rl_env_attributes(run.name, name, episode=episode)
                assert_agree(got, expected, f"{run.name}/{name} at {episode}")
                assert {path: type(got[path]) for path in got} == {path: type(expected[path]) for path in got}


def attribute_definitions(run, environment=None):
    return {
        (path, KINDS[type(value).__name__])
        for (name, path), versions in run.versions.items()
        for value in versions.values()
        if value is not None and environment in (None, name)
    }


@pytest.mark.parametrize(
    "options", [{}, {"prefix": "cfg/"}, {"regex": "a.$"}, {"kinds": ["int", "string_set"]}], ids=str
)
def test_attribute_definitions(world, options):
    def check(found, expected):
        assert sorted((one.path, str(one.kind)) for one in found) == sorted(
            (path, kind)
            for path, kind in expected
            if path.startswith(options.get("prefix", "")) and re.search(options.get("regex", ""), path)
            if kind in options.get("kinds", [kind])
        )

    client, filter = world.client, AttributeFilter(**options) if options else None
    for run in world.runs:
        for name in (None, *run.environments[:2]):
            found = client.list_rl_env_attribute_definitions(run.name, environment=name, filter=filter)
            check(found, attribute_definitions(run, name))
    one, other = world.runs[1:3]
    found = client.list_rl_env_attribute_definitions_across_runs([one.name, other.name], filter=filter)
    check(found, attribute_definitions(one) | attribute_definitions(other))


@pytest.mark.parametrize("options", [{}, {"prefixes": ["re", "w"]}, {"regex": "t$"}, {"scales": [EPISODE]}], ids=str)
def test_metric_definitions(world, options):
    def check(found, points):
        expected = {}
        for metric, scale, labels in {point.series for point in points}:
            wanted = metric.startswith(tuple(options.get("prefixes", [""]))) and scale in options.get("scales", [scale])
            if wanted and re.search(options.get("regex", ""), metric):
                expected.setdefault((metric, scale), set()).update(key for key, _ in labels)
        assert len(found) == len(expected)
        assert {(one.metric_name, str(one.scale)): set(one.label_keys) for one in found} == expected

    for run in [*world.runs, *world.odd_runs]:
        check(world.client.list_rl_env_metric_definitions(run.name, **options), run.points)
        name = run.environments[-1]
        found = world.client.list_rl_env_metric_definitions(run.name, environments=[name], **options)
        check(found, run.by_environment[name])
    one, other = world.runs[1], world.odd_runs[-1]
    found = world.client.list_rl_env_metric_definitions_across_runs([one.name, other.name], **options)
    check(found, one.points + other.points)


def test_filters_expand_into_columns(world):
    run = world.runs[0]
    arguments = {
        "attributes": sorted({path for path, _ in attribute_definitions(run) if path.startswith("cfg/")}),
        "series_summaries": [
            Selector(metric, scale, function=function)
            for metric, scale in [("ret", EPISODE), ("reward", EPISODE), ("reward", STEP)]
            for function in ("max", "count")
        ],
    }
    frame = world.client.fetch_rl_envs(
        run.name,
        at=RLStepRange(0, None),
        attributes=AttributeFilter(prefix="cfg/"),
        series_summaries=MetricFilter(prefixes=["re"], functions=("max", "count")),
    )
    assert_agree(rows_of(frame), tables.environments_table(run, at=Range("rl_step"), **arguments).rows)
