"""The largest and smallest values and positions give the right number, and never an error."""

import itertools

import pytest

import metrana
from metrana.query import QueryClient
from metrana.read.frames import unpacked
from tests.query.agreement import assert_agree, indexed_rows_of, rows_of
from tests.query.naive import aggregates, next_reads, series, tables
from tests.query.naive.data import EPISODE, STEP, NaiveRun, Point, Series
from tests.query.naive.selectors import Anchor, Attribute, Range, Selector, real_options
from tests.query.questions import AGGREGATIONS, FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LAST = 2**53
LARGEST = 1.7976931348623157e308
VALUES = {
    "overflow": [1e308, 1e308, 1e308],
    "negative overflow": [-1e308, -1e308, -1.0],
    "largest": [LARGEST] * 3,
    "both signs": [1.5e308, -1.5e308, 1.5e308],
    "squares overflow": [1e160, -1e160, 3e160],
    "nearly huge": [1e140, -1e140, 9e139],
    "huge and smallest": [1e308, 5e-324, 1e-300],
    "smallest": [5e-324, 0.0, -0.0],
    "squares underflow": [1e-170, 2e-170, 4e-170],
    "small": [1e-140, 2e-140, 4e-140],
    "offset": [1e9 - 1, 1e9 + 0.1, 1e9 + 1],
    "std overflows": [1e200, 2e200, 3e200],
    "constant": [0.1] * 3,
}
POSITIONS = [0, 1, 33, 66, 2**31, 2**32 + 1, LAST // 3, LAST - 3, LAST - 2, LAST - 1, LAST]


@pytest.fixture(scope="module")
def extremes(new_store):
    """In `values` an environment holds one list, an RL step for each entry. In `positions` all counters leap."""
    store = new_store()
    points = {
        "values": [
            point
            for name, values in VALUES.items()
            for n, value in enumerate(values)
            for point in (
                Point(name, Series("x", STEP), 0, n, n, 0, value),
                Point(name, Series("result", EPISODE), n, None, n, 0, value),
            )
        ],
        "positions": [
            Point(name, Series("x", STEP), *place, 0, float(n))
            for n, x in enumerate(POSITIONS)
            for name, place in (("all", (x, x, x)), ("one episode", (LAST, x, x)), ("one RL step", (x, 0, LAST)))
        ],
    }
    for name in points:
        with metrana.init(name, store=store) as run:
            for point in points[name]:
                where = {"episode": point.episode, "env_id": point.environment, "timestamp": 0}
                if point.series.scale == STEP:
                    run.log_rl_environment_step("x", point.value, point.rl_step, env_step=point.env_step, **where)
                else:
                    run.log_rl_episode("result", point.value, point.rl_step, **where)
    with QueryClient(store) as client:
        yield client, {name: NaiveRun(name, points[name]) for name in points}


@pytest.mark.parametrize("selector", [("x", STEP), ("result", EPISODE)], ids=str)
@pytest.mark.parametrize("at", [Range("rl_step"), Range("rl_step", 1, 2)], ids=["whole", "cut"])
def test_summaries_of_extreme_values(extremes, selector, at):
    client, runs = extremes
    options = {"at": at, "series_summaries": [Selector(*selector, function=function) for function in FUNCTIONS]}
    frame = client.fetch_rl_envs("values", **real_options(options))
    assert_agree(rows_of(frame), tables.environments_table(runs["values"], **options).rows)


@pytest.mark.parametrize("function", ["avg", "sum", "std", "min"])
def test_extreme_values_across_environments(extremes, function):
    client, runs = extremes
    options = {"series": Selector("x", STEP, function=function), "x_range": Range("episode")}
    options["aggregations"] = AGGREGATIONS
    frame = client.aggregate_rl_env_series("values", **real_options(options))
    assert_agree(indexed_rows_of(frame), aggregates.across_environments(runs["values"], **options).rows)


def test_extreme_values_across_episodes(extremes):
    client, runs = extremes
    options = {
        "series": Selector("result", EPISODE, function="last"),
        "aggregations": [*AGGREGATIONS, "p05", "p95"],
        "group_by": [Attribute("environment_id")],
    }
    frame = client.aggregate_rl_episodes("values", **real_options(options))
    assert_agree(indexed_rows_of(frame), aggregates.across_episodes(runs["values"], **options).rows)


@pytest.mark.parametrize("aggregations", [["avg", "min", "max", "sum", "std"], [*AGGREGATIONS, "p05"]], ids=len)
@pytest.mark.parametrize("function", ["avg", "sum", "std"])
def test_extreme_values_within_episodes(extremes, function, aggregations):
    client, runs = extremes
    options = {"series": Selector("x", STEP, function=function), "aggregations": aggregations}
    options["bucket_width"] = 3 if function == "std" else 2
    for group_by in ([], [Attribute("environment_id")]):
        frame = client.aggregate_rl_episode_steps("values", **real_options({**options, "group_by": group_by}))
        expected = next_reads.within_episodes(runs["values"], **options, group_by=group_by)
        assert_agree(indexed_rows_of(frame), expected.rows)


@pytest.mark.parametrize("points_at_a_time", [1, 1000])
def test_every_way_to_a_deviation_agrees_where_squares_overflow(store, monkeypatch, points_at_a_time):
    monkeypatch.setattr(unpacked, "POINTS_AT_A_TIME", points_at_a_time)
    with metrana.init("run", store=store) as run:
        for episode, value in enumerate([0.0, 1e200, 2e200]):
            run.log_rl_environment_step("x", value, episode, episode=episode, env_id="a")
            run.log_rl_episode("result", value, episode, episode=episode, env_id="a")
    with QueryClient(store) as client:
        frames = [
            client.aggregate_rl_episodes("run", "x:sum", aggregations=["std"]),
            client.aggregate_rl_episode_steps("run", "x:sum", aggregations=["std"]),
            client.aggregate_rl_episode_steps("run", "x:sum", aggregations=["std", "median"]),
        ]
    assert [frame["std"].item() for frame in frames] == pytest.approx([1e200] * 3)


@pytest.mark.parametrize(("name", "at"), [("values", Anchor("episode", 0)), ("positions", Anchor("episode", LAST))])
@pytest.mark.parametrize("buckets_count", [1, 3, 5000])
def test_buckets_of_extremes(extremes, name, at, buckets_count):
    client, runs = extremes
    options = {"environments": runs[name].environments, "series": [Selector("x", STEP)], "at": at}
    options |= {"buckets_count": buckets_count, "include_timestamps": True}
    frame = client.fetch_rl_env_float_series_buckets(name, **real_options(options))
    assert_agree(indexed_rows_of(frame), series.environment_buckets(runs[name], **options)[0].cells)


@pytest.mark.parametrize(
    "buckets",
    [
        {},
        {"buckets_count": 1},
        {"buckets_count": 7},
        *({"bucket_width": w} for w in (1.5, 3.3, 1 + 2**-7, 2.0**52, 1e300)),
    ],
    ids=str,
)
def test_the_grid_is_exact_up_to_the_last_position(extremes, buckets):
    client, runs = extremes
    for axis, lo in itertools.product(("episode", "rl_step"), (0, LAST - 2)):
        options = {"series": Selector("x", STEP, function="sum"), "x_range": Range(axis, lo), **buckets}
        frame = client.aggregate_rl_env_series("positions", **real_options(options))
        assert_agree(indexed_rows_of(frame), aggregates.across_environments(runs["positions"], **options).rows)


def test_the_last_positions_come_back_whole(extremes):
    client, runs = extremes
    run, x = runs["positions"], Selector("x", STEP)
    frame = client.fetch_rl_env_points(run.name, x.real())
    expected = [{**row, "value": float(row["value"])} for row in series.raw_points(run, [x])]
    assert_agree(rows_of(frame), expected)
    assert_agree(rows_of(client.fetch_rl_episodes(run.name)), tables.episodes_table(run).rows)
    for axis in ("episode", "rl_step"):
        options = {"at": Anchor(axis, LAST - 1), "series_summaries": [Selector("x", STEP, function="last")]}
        frame = client.fetch_rl_envs(run.name, **real_options(options))
        assert_agree(rows_of(frame), tables.environments_table(run, **options).rows)
