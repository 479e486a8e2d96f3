"""Runs of different lengths and batch sizes, side by side."""

import math
import time

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.model.errors import MetranaWarning
from metrana.query import (
    EmptyResultWarning,
    EpisodeRange,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryClient,
    QueryValueError,
    RLStepRange,
    TotalStepRange,
    UnevenRunsWarning,
    WallTimeRange,
)
from metrana.read.frames import curve_points

pytestmark = pytest.mark.filterwarnings("error::metrana.model.errors.MetranaWarning")

RETURN = "episode_reward:avg"
IDS = ["a", "b"]


def train(run, updates, batch=10, *, counts=True):
    """Each update has an episode in two environments, whose return is the number of steps taken so far."""
    for update in range(updates):
        total, place = (update + 1) * batch, {"episode": update, "env_id": IDS}
        for agent in ("red", "blue"):
            run.log_rl_environment_step("reward", np.ones((2, batch // 2)), update, labels={"agent": agent}, **place)
        run.log_rl_episode("episode_reward", [total, total], update, **place)
        run.log("loss", 1 / total, step=7 * update)
        if counts:
            run.log("total_env_steps", total, step=update)


@pytest.fixture(scope="module")
def client(new_store):
    store = new_store()
    for name, updates, batch in (("whole", 40, 10), ("tenth", 4, 10), ("large", 10, 40), ("small", 40, 4)):
        with metrana.init(name, store=store, config={"lr": 3 * 0.0001}) as run:
            train(run, updates, batch)
    with metrana.init("uncounted", store=store) as run:
        train(run, 10, 40, counts=False)
        run.log_rl_environment_step("reward", np.ones(500), 3, episode=0, env_id="eval", evaluation=True)
        run.log("afterwards", [1.0, 2.0, 3.0])
    with pytest.raises(ZeroDivisionError), metrana.init("failed", store=store) as run:
        train(run, 40, 4)
        raise ZeroDivisionError
    with metrana.init("rewound", store=store) as run:
        train(run, 40)
    metrana.init("rewound", store=store, rewind_to_rl_step=37).close()
    for name, steps, logs in (("every-third-step", [0, 3], [0, 1]), ("every-other-episode", [0, 1], [0])):
        with metrana.init(name, store=store) as run:
            for episode in range(2):
                if episode in logs:
                    run.log_rl_environment_step("reward", [1, 1], episode, episode=episode, env_step=steps, env_id="a")
                run.log_rl_episode("episode_reward", 4, episode, episode=episode, env_id="a")
    with metrana.init("seldom", store=store) as run:
        for update in range(4):
            if update == 0:
                run.log_rl_episode("episode_reward", math.nan, update)
            when = int(1000 * time.time()) + 100_000 * update
            run.log({"loss": update, "total_env_steps": 5 * update + 5}, step=update, timestamp=when)
    with metrana.init("unending", store=store) as run:
        for update in range(2):
            run.log_rl_environment_step("reward", [[update, math.nan], [3, 3]], update, episode=0, env_id=IDS)
    with metrana.init("late", store=store) as run:
        run.log_rl_episode("episode_length", 3, 0, episode=0, env_id="a")
        run.log_rl_episode("episode_reward", 5, 2, episode=0, env_id="a")
    with QueryClient(store) as client:
        yield client


def test_runs_share_their_buckets_however_far_they_came(client):
    frame = client.fetch_run_curves(["whole", "tenth"], RETURN, TotalStepRange(), buckets_count=10)
    assert (frame.index.names, frame.attrs["grid"]["width"]) == (["run", "total_env_steps"], 41)
    assert frame.index.unique("run").tolist() == ["whole", "tenth"]
    assert frame.loc["tenth"].to_dict("index") == {0: {"value": 25.0, "count": 8}}
    assert frame.loc[("whole", 0)].tolist() == [25.0, 8]
    alone = client.compare_runs({"whole": "whole", "tenth": "tenth"}, RETURN, TotalStepRange(), buckets_count=10)
    assert frame["value"].to_dict() == alone["value"].to_dict()


@pytest.mark.parametrize("x_range", [RLStepRange(2), TotalStepRange(), EpisodeRange(), WallTimeRange()])
def test_large_runs_are_read_apart_with_the_same_result(client, monkeypatch, x_range):
    with pytest.warns(MetranaWarning):
        together = client.fetch_run_curves(None, RETURN, x_range, buckets_count=7)
        monkeypatch.setattr(curve_points, "FEWEST_EPISODES", 1)
        apart = client.fetch_run_curves(None, RETURN, x_range, buckets_count=7)
    pd.testing.assert_frame_equal(apart, together)
    assert apart.attrs == together.attrs and len(apart) > 5


def test_a_run_that_logs_every_step_needs_no_total(client):
    frame = client.fetch_run_curves(["uncounted", "large"], RETURN, TotalStepRange())["value"]
    assert frame["uncounted"].to_dict() == frame["large"].to_dict() == {total: total for total in range(40, 401, 40)}
    assert client.aggregate_rl_episodes("uncounted", RETURN, TotalStepRange())["avg"].equals(frame["large"])


@pytest.mark.parametrize("name", ["every-third-step", "every-other-episode"])
def test_a_sample_of_the_steps_is_not_counted_as_all_of_them(client, name):
    with pytest.warns(NoMatchingSeriesWarning, match="nor every step"):
        assert client.fetch_run_curves(name, RETURN, TotalStepRange()).empty


def test_a_run_level_series_takes_every_axis(client):
    def curve(name, x_range):
        return client.fetch_run_curves(name, "loss", x_range)["value"][name].to_dict()

    for name in ("large", "uncounted"):
        assert curve(name, TotalStepRange()) == {total: 1 / total for total in range(40, 401, 40)}
    assert (list(curve("large", None))[:2], list(curve("large", RLStepRange()))[:2]) == ([0, 7], [0, 1])
    assert curve("seldom", TotalStepRange()) == {5: 0, 10: 1, 15: 2, 20: 3}
    assert {second // 100: value for second, value in curve("seldom", WallTimeRange()).items()} == {
        n: n for n in range(4)
    }
    with pytest.warns(UnevenRunsWarning, match="in one RL step.*StepRange"):
        assert client.fetch_run_curves("uncounted", "afterwards", TotalStepRange())["count"].tolist() == [3]


def test_a_run_whose_episodes_never_end_goes_by_its_environments(client):
    with pytest.warns(NonFiniteWarning):
        frame = client.fetch_run_curves("unending", "reward", TotalStepRange())
    assert frame.loc["unending"].to_dict("index") == {4: {"value": 1.5, "count": 2}, 8: {"value": 2.0, "count": 2}}


@pytest.mark.parametrize("x_range", [RLStepRange(0, 39), TotalStepRange(0, 400)])
def test_curves_across_environments_are_each_runs_own(client, x_range):
    frame = client.fetch_run_curves(["whole", "large"], "reward:sum", x_range, buckets_count=3, across="environments")
    for name in ("whole", "large"):
        alone = client.aggregate_rl_env_series(name, "reward:sum", x_range, buckets_count=3)
        assert frame.loc[name].reset_index().to_numpy().tolist() == alone.reset_index().to_numpy().tolist()


def test_a_late_result_stands_where_its_episode_ended(client):
    assert client.fetch_run_curves("late", RETURN)["value"].to_dict() == {("late", 0): 5}


def test_what_has_no_value_is_said(client):
    with pytest.warns(NonFiniteWarning):
        frame = client.fetch_run_curves("seldom", RETURN)
    np.testing.assert_array_equal(frame.to_numpy(float), [[math.nan, 0]])
    with pytest.warns(EmptyResultWarning, match="'tenth'"):
        assert len(client.fetch_run_curves(["whole", "tenth"], RETURN, RLStepRange(39))) == 1


def test_another_batch_size_is_no_early_stop(client):
    client.compare_scores({"complete": ["whole", "large", "uncounted", "small"]})
    with pytest.warns(UnevenRunsWarning) as caught:
        frame = client.compare_scores({"a": ["whole", "large", "tenth"], "b": "failed", "c": "tenth"})
    assert (len(caught), frame.attrs["short_runs"]) == (1, {"a": ["tenth"], "b": ["failed"]})


@pytest.mark.parametrize("call", ["compare_scores", "compare_runs"])
def test_rewound_data_is_no_seed(client, call):
    groups = {"both": ["rewound", "rewound.rewound-1"], "before": "rewound.rewound-1"}
    with pytest.warns(UnevenRunsWarning, match="no seed"):
        frame = getattr(client, call)(groups, "episode_reward" + ":final" * (call == "compare_scores"))
    assert (set(frame["runs"]), frame["value"]["both"].max() <= 380 < frame["value"]["before"].min()) == ({1}, True)


def test_scores_come_in_either_order(client):
    def ranked(order):
        groups = {name: name for name in ("small", "tenth", "late", "whole")}
        with pytest.warns(UnevenRunsWarning, match="leaves out 'late'"):
            return client.compare_scores(groups, "loss:final", order=order).index.tolist()

    assert (ranked("asc"), ranked("desc")) == (["whole", "small", "tenth", "late"], ["tenth", "small", "whole", "late"])
    with pytest.raises(QueryValueError, match="'asc'"):
        client.compare_scores(None, group_by="sys/name", order="up")


def test_final_is_the_same_alone_as_beside_best(client):
    with pytest.warns(NonFiniteWarning):
        alone, both = (
            client.fetch_runs(series_summaries=["episode_reward:final", *others], include_siblings=True)
            for others in ([], ["episode_reward:best"])
        )
    assert alone["episode_reward:final"].equals(both["episode_reward:final"])
    assert alone.set_index("name").loc["whole", "episode_reward:final"] == 385


def test_a_message_rounds_a_groups_value(client):
    with pytest.warns(UnevenRunsWarning, match=r"config/lr=0\.0003 stops"):
        client.compare_runs(["whole", "tenth"], RETURN, group_by="config/lr")


def test_a_run_has_taken_the_steps_of_all_its_ranks(store):
    with metrana.init("ranks", store=store) as run:
        for rank, counts in enumerate([(10, 20, 30), (5, 10)]):
            for step, count in enumerate(counts):
                run.log("total_env_steps", count, step=step, labels={"env_prefix": f"rank-{rank}"})
    with metrana.init("alone", store=store) as run:
        run.log("total_env_steps", 35, step=0)
    summaries = [f"total_env_steps:{function}" for function in ("max", "count")]
    with QueryClient(store) as client:
        table = client.fetch_runs(series_summaries=summaries, order_by="total_env_steps:max DESC")
    assert table[["name", *summaries]].to_numpy().tolist() == [["ranks", 40, 5], ["alone", 35, 1]]
