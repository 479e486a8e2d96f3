"""Several series at once, bins by quantiles, curves within the episode and scores agree with the naive model."""

from dataclasses import replace
from functools import partial

import pandas as pd
import pytest

from metrana.query import Bins, MetricFilter, RLStepRange
from metrana.read.frames import unpacked
from tests.query.agreement import assert_agree, indexed_rows_of, rows_of
from tests.query.naive import aggregates, next_reads
from tests.query.naive.data import EPISODE, RUN, STEP
from tests.query.naive.selectors import Range, Selector
from tests.query.questions import AGGREGATIONS, FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

both_aggregates = pytest.mark.parametrize(
    ("method", "model"),
    [
        ("aggregate_rl_episodes", aggregates.across_episodes),
        ("aggregate_rl_env_series", aggregates.across_environments),
    ],
    ids=["episodes", "environments"],
)


def same_rows(frame, expected, _arguments=None):
    assert_agree(indexed_rows_of(frame), expected.rows)
    assert frame.attrs["non_finite_points"] == expected.non_finite_points
    return expected.rows


@both_aggregates
def test_several_series(world, interview, method, model):
    def arguments(ask):
        options = ask.aggregate_options() | ask.bucket_options()
        return {"series": ask.several(ask.summary, 3), "x_range": ask.any_range(), **options}

    interview(5).hold(arguments, partial(next_reads.of_several, model), getattr(world.client, method), same_rows)


def test_a_pattern_or_a_filter_is_the_list_of_what_fits(world):
    run, names = world.runs[0], ["ret", "reward"]
    listed = [Selector(name, EPISODE, function="avg") for name in names]
    expected = next_reads.of_several(aggregates.across_episodes, run, listed)
    assert list(expected.rows) == [("ret",), ("reward",)]
    for series in ("re*(scale=EPISODE):avg", MetricFilter("re", scales="EPISODE", functions="avg")):
        frame = world.client.aggregate_rl_episodes(run.name, series)
        same_rows(frame, expected)
        by_sql = pd.read_sql(world.client.sql.aggregate_episodes(run.name, series), world.client.engine)
        assert_agree(indexed_rows_of(by_sql.set_index("series")), expected.rows)
    nothing = world.client.aggregate_rl_episodes(run.name, "terms/*:avg", RLStepRange())
    assert (len(nothing), nothing.index.names) == (0, ["series", "rl_step"])
    assert nothing.attrs["warnings"][0].startswith('no series matches "terms/*"')


@both_aggregates
def test_bins_by_quantiles(world, interview, method, model):
    def arguments(ask):
        chosen = {"series": ask.summary(), "path": ask.choice(["cfg/lr", "cfg/seed"]), "count": ask.randint(1, 5)}
        return chosen | {"x_range": ask.range()} | ask.some(filter=(0.3, lambda: ask.condition(reserved=False)))

    def call(run, path, count, **options):
        return getattr(world.client, method)(run, group_by=Bins(path, count).render(), **options)

    interview(6).hold(arguments, partial(next_reads.by_quantiles, model), call, same_rows)


@pytest.mark.parametrize("x_range", [Range("rl_step"), Range("episode", 2)], ids=["rl_step", "episode"])
def test_curves_from_unpacked_points_in_many_parts(world, monkeypatch, x_range):
    parts = []
    monkeypatch.setattr(unpacked, "POINTS_AT_A_TIME", 100)
    for read in (unpacked.fetch, unpacked.read_values):
        monkeypatch.setattr(unpacked, read.__name__, lambda *arguments, read=read: parts.append(1) or read(*arguments))
    monkeypatch.setattr("metrana.read.sql.aggregate.is_better_unpacked", lambda *_: True)
    for number, function in enumerate(FUNCTIONS):
        run, series = world.runs[number % 4], Selector(("reward", "offset")[number % 3 == 1], STEP, (), function)
        options = {"aggregations": [*AGGREGATIONS, "p05"], "bucket_width": (1, 1.5, 4)[number % 3]}
        frame = world.client.aggregate_rl_env_series(run.name, series.real(), x_range.real(), **options)
        assert same_rows(frame, aggregates.across_environments(run, series, x_range, **options))
    assert len(parts) > 2 * len(FUNCTIONS)


def test_curves_within_the_episode(world, interview, monkeypatch):
    monkeypatch.setattr(unpacked, "POINTS_AT_A_TIME", 200)

    def arguments(ask):
        summary = ask.summary()
        while summary.metric == "wild" or (summary.scale == EPISODE and ask.chance(0.8)):
            summary = ask.summary()
        return {"series": summary, **ask.aggregate_options([*AGGREGATIONS, "p95"])} | ask.some(
            during=(0.5, ask.any_range),
            steps=(0.3, lambda: Range("step", ask.randint(0, 2), ask.choice([None, 3, 20]))),
            bucket_width=(0.5, lambda: ask.choice([2, 3, 10])),
        )

    interview(20).hold(arguments, next_reads.within_episodes, world.client.aggregate_rl_episode_steps, same_rows)


@pytest.mark.parametrize(
    "series", [Selector("ret", EPISODE), Selector("team", EPISODE), Selector("loss", RUN)], ids=str
)
@pytest.mark.parametrize("evaluation", [None, True])
def test_scores(world, series, evaluation):
    columns = [replace(series, function=name).real() for name in ("final", "best")]
    frame = world.client.fetch_runs(series_summaries=columns, evaluation=evaluation).set_index("name")
    of_kind = replace(series, labels=(("evaluation", "", "true"),) if evaluation else ())
    expected = [list(next_reads.scores(run, of_kind)) for run in world.runs]
    found = rows_of(frame.loc[[run.name for run in world.runs], [column.render() for column in columns]])
    assert_agree([list(row.values()) for row in found], expected)
    assert any(best for _, best in expected) or (evaluation and series.metric == "team")
