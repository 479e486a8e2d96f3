"""The examples of the hosted client's manual, as its users type them, on a run small enough to work out by hand.

Both environments play episodes 0 to 12, of four steps each. In episode e, envA's rewards are e, e+1, e+2, e+3 and
envB's are twice those. Episode e has its first half at RL step 388+e and its second at 389+e, so RL step 400 holds
the end of episode 11 and the start of episode 12. A third environment stops after episode 1, with rewards of 100.
"""

import math
import statistics

import pytest

import metrana
from metrana.query import (
    ENV_ID,
    ENV_LATEST_EPISODE,
    ENV_LATEST_RL_STEP,
    AttrFilter,
    AttrOrderBy,
    EnvironmentsSelection,
    Episode,
    EpisodeRange,
    MetricFilter,
    QueryClient,
    QueryValueError,
    RLAggregation,
    RLInfo,
    RLStep,
    RLStepRange,
    SeriesFilter,
    SeriesOrderBy,
    SeriesQuery,
    SeriesSummary,
)
from tests.query.agreement import indexed_rows_of, rows_of

reward = SeriesQuery("reward").with_scale("ENVIRONMENT_STEP")
mean_reward = SeriesSummary("reward", "avg").with_scale("ENVIRONMENT_STEP")


@pytest.fixture(scope="module")
def client(new_store):
    store = new_store()
    with metrana.init("rl-001", store=store) as run:
        run.log_env_attributes("envA", {"cfg": {"policy": "ppo", "seed": 3}})
        run.log_env_attributes("envA", {"cfg/seed": 7}, episode=5)
        run.log_env_attributes("envB", {"cfg": {"policy": "ppo", "seed": 8}})
        run.log_env_attributes("worker-0", {"cfg": {"policy": "sac", "seed": 9}})
        for episode in range(13):
            for half in (0, 1):
                values = [episode + 2 * half, episode + 2 * half + 1]
                rewards = {"envA": values, "envB": [2 * value for value in values]}
                rewards |= {"worker-0": [100, 100]} if episode < 2 else {}
                for name, pair in rewards.items():
                    run.log_rl_environment_step("reward", pair, 388 + episode + half, episode=episode, env_id=name)
    with metrana.init("two-scales", store=store) as run:
        run.log_rl_environment_step("reward", 1, 0, episode=0, env_id="envA")
        run.log_rl_episode("reward", 1, 0, episode=0, env_id="envA")
    with metrana.init("plain", store=store) as run:
        run.log("loss", 0.5)
    with QueryClient(store) as client:
        yield client


def lines(frame, column="avg"):
    return {key: row[column] for key, row in indexed_rows_of(frame).items()}


def test_where_a_run_is(client):
    info = client.get_rl_info("rl-001")
    assert isinstance(info, RLInfo)
    assert (info.environments_count, info.latest_episode, info.latest_rl_step, info.is_rl) == (3, 12, 401, True)


def test_a_plain_run_is_not_rl(client):
    info = client.get_rl_info("plain")
    assert (info.environments_count, info.latest_episode, info.latest_rl_step, info.is_rl) == (0, None, None, False)


def test_the_environments_table(client):
    envs = client.fetch_rl_envs("rl-001")
    assert list(envs.columns) == ["environment_id", "latest_episode", "latest_rl_step", "current_episode"]
    assert envs.to_numpy().tolist() == [["envA", 12, 401, 12], ["envB", 12, 401, 12], ["worker-0", 1, 390, 1]]


def test_the_table_filtered_ordered_and_with_attributes(client):
    envs = client.fetch_rl_envs(
        "rl-001",
        filter=AttrFilter("cfg/policy") == "ppo",
        order_by=SeriesOrderBy("reward", "avg").with_scale("ENVIRONMENT_STEP").desc(),
        attributes=["cfg/policy", "cfg/seed"],
        max_environments=50,
    )
    assert list(envs.columns[4:]) == ["cfg/policy", "cfg/seed"]
    assert envs.to_numpy().tolist() == [["envB", 12, 401, 12, "ppo", 8], ["envA", 12, 401, 12, "ppo", 7]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"filter": AttrFilter(ENV_ID).matches("^worker-")}, ["worker-0"]),
        ({"filter": AttrFilter(ENV_LATEST_EPISODE) > 1}, ["envA", "envB"]),
        ({"order_by": AttrOrderBy(ENV_LATEST_RL_STEP).asc()}, ["worker-0", "envA", "envB"]),
    ],
)
def test_reserved_fields(client, arguments, expected):
    assert client.fetch_rl_envs("rl-001", **arguments)["environment_id"].tolist() == expected


@pytest.mark.parametrize(
    ("at", "means"),
    [(None, [13.5, 27.0, 100.0]), (Episode(12), [13.5, 27.0, 100.0]), (RLStep(400), [12.5, 25.0, None])],
)
def test_the_two_timeline_axes(client, at, means):
    assert client.fetch_rl_envs("rl-001", at=at)["current_episode"].tolist() == [12, 12, 1]
    envs = client.fetch_rl_envs("rl-001", at=at, series_summaries=[mean_reward])
    assert [row[mean_reward.render()] for row in rows_of(envs)] == means


def test_environment_attributes(client):
    assert client.list_rl_env_attributes("rl-001", "envA") == {"cfg/policy": "ppo", "cfg/seed": 7}
    assert client.list_rl_env_attributes("rl-001", "envA", episode=3) == {"cfg/policy": "ppo", "cfg/seed": 3}
    definitions = client.list_rl_env_attribute_definitions("rl-001")
    assert [(one.path, one.kind) for one in definitions] == [("cfg/policy", "string"), ("cfg/seed", "int")]


def test_environments_overlaid(client):
    frame = client.fetch_rl_env_float_series_buckets("rl-001", ["envA", "envB"], reward, buckets_count=500)
    assert list(frame.columns) == [("reward", quantity) for quantity in ("value", "min", "max", "count")]
    assert frame["reward", "value"].unstack(0).to_dict("list") == {"envA": [12, 13, 14, 15], "envB": [24, 26, 28, 30]}
    assert frame.attrs["non_finite_buckets"] == {}


def test_a_name_at_two_scales_is_refused_in_the_manuals_words(client):
    with pytest.raises(QueryValueError) as refusal:
        client.fetch_rl_env_float_series_buckets("two-scales", "envA", "reward")
    assert str(refusal.value) == (
        "series 'reward': RL series carry the ENVIRONMENT_STEP or EPISODE scale, never the default ML_STEP; "
        'set one with .with_scale("ENVIRONMENT_STEP") or .with_scale("EPISODE")'
    )


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("fetch_rl_envs", {"series_summaries": [SeriesSummary("reward", "avg")]}),
        ("fetch_rl_envs", {"filter": SeriesFilter("reward").avg() > 1}),
        ("fetch_rl_envs", {"order_by": SeriesOrderBy("reward", "avg").desc()}),
        ("aggregate_rl_env_series", {"series": SeriesSummary("reward", "avg"), "x_range": EpisodeRange(0, 1)}),
        (
            "aggregate_rl_env_series",
            {"series": mean_reward, "x_range": EpisodeRange(0, 1), "group_by": [SeriesFilter("reward").max() > 1]},
        ),
    ],
)
def test_that_covers_every_rl_selector(client, method, arguments):
    with pytest.raises(QueryValueError, match="never the default ML_STEP"):
        getattr(client, method)("two-scales", **arguments)


def test_a_metric_filter_needs_no_scale(client):
    frame = client.fetch_rl_env_float_series_buckets("rl-001", "envA", MetricFilter(prefixes=["rew"]))
    assert frame["reward", "value"].tolist() == [12, 13, 14, 15]


def test_an_episode_anchor_runs_along_environment_steps(client):
    frame = client.fetch_rl_env_float_series_buckets("rl-001", "envA", reward, at=Episode(12), include_timestamps=True)
    assert frame.index.names == ["environment", "env_step"]
    assert lines(frame["reward"], "value") == {("envA", 0): 12, ("envA", 1): 13, ("envA", 2): 14, ("envA", 3): 15}
    assert frame["reward", "rl_step"].tolist() == [400, 400, 401, 401]


def test_an_rl_step_anchor_gives_every_episodes_part(client):
    frame = client.fetch_rl_env_float_series_buckets("rl-001", "envA", reward, at=RLStep(400), include_timestamps=True)
    assert frame.index.names == ["environment", "rollout_idx"]
    assert lines(frame["reward"], "value") == {("envA", 0): 13, ("envA", 1): 14, ("envA", 2): 12, ("envA", 3): 13}
    assert frame["reward"][["episode", "env_step"]].to_numpy().tolist() == [[11, 2], [11, 3], [12, 0], [12, 1]]


def test_a_selection_of_environments(client):
    frame = client.fetch_rl_env_float_series_buckets(
        "rl-001",
        EnvironmentsSelection(
            filter=AttrFilter("cfg/policy") == "ppo",
            order_by=SeriesOrderBy("reward", "avg").with_scale("ENVIRONMENT_STEP").desc(),
        ),
        reward,
        max_environments=20,
    )
    assert list(frame.index.unique("environment")) == ["envB", "envA"]
    assert frame["reward", "value"].tolist() == [24, 26, 28, 30, 12, 13, 14, 15]


def test_reduced_across_environments(client):
    frame = client.aggregate_rl_env_series(
        "rl-001", mean_reward, EpisodeRange(0, 100), aggregations=[RLAggregation.AVG, RLAggregation.STD]
    )
    assert list(frame.columns) == ["avg", "std", "environments"]
    assert (frame.index.name, frame.index.tolist()) == ("episode", list(range(13)))
    assert frame.loc[0].tolist() == pytest.approx([104.5 / 3, statistics.stdev([1.5, 3, 100]), 3])
    assert frame.loc[12].tolist() == pytest.approx([20.25, 13.5 / math.sqrt(2), 2])
    assert frame["environments"].tolist() == [3, 3] + [2] * 11


def test_every_aggregation_along_rl_steps(client):
    names = ["AVG", "MIN", "MAX", "SUM", "STD", "MEDIAN"]
    aggregations = [RLAggregation[name] for name in names]
    frame = client.aggregate_rl_env_series("rl-001", mean_reward, RLStepRange(400, 400), aggregations=aggregations)
    assert (frame.index.name, list(frame.columns)) == ("rl_step", [*map(str.lower, names), "environments"])
    assert frame.loc[400].tolist() == pytest.approx([19.5, 13, 26, 39, 13 / math.sqrt(2), 19.5, 2])


def test_the_summary_function_is_required(client):
    with pytest.raises(metrana.query.MetranaQueryError, match=r"(?i)summary"):
        client.aggregate_rl_env_series("rl-001", reward, EpisodeRange(0, 100))


def test_one_line_for_each_policy(client):
    frame = client.aggregate_rl_env_series(
        "rl-001", mean_reward, EpisodeRange(0, 100), aggregations=["avg"], group_by=["cfg/policy"]
    )
    assert frame.index.names == ["cfg/policy", "episode"]
    assert lines(frame) == {("ppo", e): 1.5 * (e + 1.5) for e in range(13)} | {("sac", 0): 100, ("sac", 1): 100}
    assert frame["avg"].unstack(0).shape == (13, 2)


def test_one_line_for_each_environment(client):
    frame = client.aggregate_rl_env_series(
        "rl-001",
        mean_reward,
        EpisodeRange(0, 100),
        aggregations=["avg"],
        group_by=[ENV_ID],
        filter=AttrFilter("cfg/policy") == "ppo",
    )
    assert lines(frame) == {(name, e): k * (e + 1.5) for name, k in (("envA", 1), ("envB", 2)) for e in range(13)}


def test_a_condition_moves_environments_in_and_out(client):
    high = SeriesFilter("reward").with_scale("ENVIRONMENT_STEP").avg() > 10
    frame = client.aggregate_rl_env_series("rl-001", mean_reward, EpisodeRange(0, 100), filter=high)
    assert frame["environments"].to_dict() == dict.fromkeys([0, 1, 4, 5, 6, 7, 8], 1) | dict.fromkeys(range(9, 13), 2)
    frame = client.aggregate_rl_env_series("rl-001", mean_reward, EpisodeRange(4, 4), group_by=[high])
    assert lines(frame) == {(False, 4): 5.5, (True, 4): 11}


@pytest.mark.parametrize(
    ("x_range", "buckets", "expected"),
    [
        (EpisodeRange(0, 10_000), {"buckets_count": 500}, {0: (7.5 + 15 + 100) / 3}),
        (EpisodeRange(0, 4_000), {"bucket_width": 20.0}, {0: (7.5 + 15 + 100) / 3}),
        (EpisodeRange(3, 4_000), {"bucket_width": 5.0}, {3: 9.75, 8: 17.25}),
        (EpisodeRange(11, 12), {"bucket_width": 0.25}, {11: 18.75, 12: 20.25}),
    ],
)
def test_compressing_the_x_axis(client, x_range, buckets, expected):
    frame = client.aggregate_rl_env_series("rl-001", mean_reward, x_range, aggregations=["avg"], **buckets)
    assert frame["avg"].to_dict() == pytest.approx(expected)
