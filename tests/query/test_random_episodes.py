"""The episodes table and attributes against the naive model."""

from itertools import product

import pytest
import sqlalchemy as sa

from metrana.query import EpisodeRange, QueryClient, RLStepRange
from metrana.read.episode_arrays import environment_names, listed_episodes
from metrana.read.sql import episode_rows
from metrana.store import tables as store_tables
from metrana.store.episodes import episode_values
from tests.query import episode_worlds
from tests.query.agreement import Interview
from tests.query.conftest import SEEDS, THOROUGHNESS, World
from tests.query.histories import ATTRIBUTES
from tests.query.naive import aggregates, tables
from tests.query.naive.data import EPISODE, NaiveRun
from tests.query.naive.selectors import Range, Selector, real_options
from tests.query.test_random_environments import same_aggregate, same_table
from tests.write.stored import Stored

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")


@pytest.fixture(scope="module", params=SEEDS, ids="seed{}".format)
def world(request, new_store):
    runs = episode_worlds.write_runs(store := new_store(), request.param)
    with QueryClient(store) as client:
        with client.engine.connect() as connection:
            began = dict(connection.execute(sa.select(store_tables.runs.c.name, store_tables.runs.c.created_at)).all())
        for run in runs:
            run.began = began[run.name]
        for name in began:
            Stored(store, name)
        yield World(f"{request.param}/new", client, runs, [])


def interview(world, count):
    return Interview(world.seed, [world.runs[0], *world.runs], count * THOROUGHNESS)


def test_episodes_table(world):
    def arguments(ask):
        scope = ask.some(environments=(0.3, ask.environments), x_range=(0.7, ask.range), completed=(0.3, lambda: True))
        return ask.table_options("max_episodes") | scope | ask.some(ended_in=(0.3, lambda: ask.range("rl_step")))

    interview(world, 6).hold(arguments, tables.episodes_table, world.client.fetch_rl_episodes, same_table)


def test_a_list_by_where_episodes_ended_holds_those_that_a_curve_counts_there(world):
    run, narrower = world.runs[0], 0
    ends = sorted(run.ended.values())
    begun = max(step for key, end in run.ended.items() if (step := min(p.rl_step for p in run.episodes[key])) < end)
    for first, last in [(0, begun), (ends[len(ends) // 4], ends[len(ends) // 2]), (ends[-1], None)]:
        arguments = {
            "ended_in": Range("rl_step", first, last),
            "series_summaries": [Selector("ret", EPISODE, function="sum")],
        }
        frame = world.client.fetch_rl_episodes(run.name, **real_options(arguments))
        same_table(frame, tables.episodes_table(run, **arguments), arguments)
        assert frame.equals(world.client.fetch_rl_envs(run.name, per_episode=True, **real_options(arguments)))
        steps = arguments["ended_in"].real()
        curve = world.client.aggregate_rl_episodes(run.name, "ret(scale=EPISODE):sum", steps)
        assert curve["episodes"].sum() == frame.iloc[:, -1].count()
        narrower += 0 < len(frame) < len(world.client.fetch_rl_episodes(run.name, x_range=steps, completed=True))
    assert narrower


def test_aggregate_across_episodes(world):
    def arguments(ask):
        x = {"x_range": ask.any_range(), **ask.bucket_options()} if ask.chance(0.8) else {}
        series = Selector("ret", EPISODE, function="sum") if ask.chance(0.6) else ask.summary()
        return {"series": series, **x, **ask.aggregate_options()}

    call = world.client.aggregate_rl_episodes
    interview(world, 9).hold(arguments, aggregates.across_episodes, call, same_aggregate("episodes"))


def test_a_comparison_places_each_result_where_its_episode_ended(world):
    for run, x_range in product(world.runs, [Range("rl_step", 2), Range("total_env_steps")]):
        arguments = {"series": Selector("ret", EPISODE, function="sum"), "x_range": x_range, "bucket_width": 3}
        frame = world.client.compare_runs({"one": run.name}, **real_options(arguments))
        expected = {key: value for key, (value,) in aggregates.curves({"one": [run]}, **arguments).items()}
        assert expected
        assert frame["value"].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("index_cost", [0, 10**9], ids=["by the index", "by a scan"])
def test_listed_episodes_are_those_of_the_model(world, monkeypatch, index_cost):
    monkeypatch.setattr(episode_rows, "INDEX_COST", index_cost)
    for run in world.runs:
        ends = sorted(run.ended.values())
        spans = [None, (0, ends[len(ends) // 4]), (ends[len(ends) // 2],) * 2, (ends[-2], ends[-1] + 5)]
        for numbers, steps in product([None, (3, 40)], spans):
            with world.client._reader.snapshot() as scope:
                limits = {"x_range": numbers and EpisodeRange(*numbers), "ended_in": steps and RLStepRange(*steps)}
                listed = listed_episodes(episode_rows.EpisodeRows(scope, scope.run(run.name), **limits))
                names = environment_names(scope, scope.run(run.name))
            rows = list(zip(*(column.tolist() for column in listed), strict=True))
            assert rows == sorted(set(rows))
            assert {(names[key], episode): end for key, episode, end in rows} == {
                key: end
                for key in run.episodes
                for end in [run.ended.get(key, -1)]
                if (not numbers or numbers[0] <= key[1] <= numbers[1]) and (not steps or steps[0] <= end <= steps[1])
            }


def test_every_attribute_and_result_of_every_episode(world, monkeypatch):
    monkeypatch.setattr(episode_values, "_MOST_EPISODES_AT_A_TIME", 100)
    results = [Selector("ret", EPISODE, function=name) for name in ("sum", "count", "std")]
    arguments = {
        "attributes": list(ATTRIBUTES),
        "series_summaries": [*results, Selector("wild", EPISODE, function="min")],
    }
    for run in world.runs:
        frame = world.client.fetch_rl_episodes(run.name, **real_options(arguments))
        assert same_table(frame, tables.episodes_table(run, **arguments), arguments)


@pytest.mark.parametrize("order", ["", "ASC", "DESC"])
def test_a_page_is_that_part_of_the_whole_list(world, order):
    run, summary = world.runs[0], "ret(scale=EPISODE):max"
    options = {"series_summaries": summary, "order_by": (order and f"{summary} {order}") or None}
    ends = sorted(run.ended.values())
    middle = RLStepRange(ends[len(ends) // 5], ends[-3])
    ranges = [{"ended_in": middle}, {"x_range": middle}, {"x_range": EpisodeRange(9, 90)}] if order else []
    for narrowed in ({}, {"completed": True, "environments": run.environments[1:]}, *ranges):
        whole = world.client.fetch_rl_episodes(run.name, **options, **narrowed)
        skips = (0, len(whole) // 3, len(whole) - 2, len(whole))
        for skip in skips:
            page = world.client.fetch_rl_episodes(run.name, max_episodes=7, skip=skip, **options, **narrowed)
            assert page.equals(whole[skip : skip + 7].reset_index(drop=True))
            assert page.attrs["total_count"] == len(whole) > 20


@pytest.mark.parametrize("evaluation", [False, True])
def test_training_and_evaluation_each_have_their_own_episodes(world, evaluation):
    for run in world.runs:
        points = [point for point in run.points if ("evaluation" in dict(point.series.labels)) == evaluation]
        for arguments in ({}, {"completed": True}, {"max_episodes": 3, "skip": 1}):
            frame = world.client.fetch_rl_episodes(run.name, evaluation=evaluation, **arguments)
            same_table(frame, tables.episodes_table(NaiveRun(run.name, points), **arguments), arguments)
        assert frame.attrs["total_count"] > 0
