"""Comparing the runs of a sweep: grids, groups, scores, and the runs that spoil them."""

import math

import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import (
    EpisodeRange,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryClient,
    QueryValueError,
    RLStepRange,
    SeriesFilter,
    TotalStepRange,
    UnevenRunsWarning,
)

pytestmark = pytest.mark.filterwarnings("error::metrana.model.errors.MetranaWarning")

RETURN = "episode_reward:avg"
SEEDS = [f"seed-{seed}" for seed in range(4)]
GRID = [f"{algorithm}-{lr}-{seed}" for algorithm in ("ppo", "sac") for lr in (1, 2) for seed in (0, 1)]


@pytest.fixture(scope="module")
def client(new_store):
    store = new_store()
    for seed, name in enumerate(SEEDS):
        # Each seed counts its own totals, about 100 apart, and its return is a hundredth of the total.
        with metrana.init(name, store=store, project_name="seeds") as run:
            for step in range(40):
                total = 100 * step + 10 * seed + step % 7
                run.log_rl_episode("episode_reward", total / 100, rl_step=step)
                run.log("total_env_steps", total, step=step)
                run.log("charts/return", total / 100, step=total)
        with metrana.init(name, store=store, project_name="once") as run:
            run.log_rl_episode("episode_reward", seed, rl_step=0)
            run.log("total_env_steps", 5740 + 7 * seed, step=0)
    for name in GRID:
        algorithm, lr, seed = name.split("-")
        with metrana.init(name, store=store, config={"algorithm": algorithm, "lr": int(lr)}) as run:
            for step in range(20):  # sac peaks at steps 10 and 11, and falls
                level = step if algorithm == "ppo" else 100 * (step // 2 == 5)
                run.log_rl_episode("episode_reward", level * int(lr) + int(seed), rl_step=step)
    for name, steps in {
        "short": range(8),
        "late": range(12, 20),
        "sparse": range(0, 20, 2),
        "odd": range(1, 20, 2),
        "blank": [],
    }.items():
        with metrana.init(name, store=store) as run:
            for step in steps:
                run.log_rl_episode("episode_reward", 1.0, rl_step=step)
    with metrana.init("diverged", store=store) as run:
        for step in range(20):
            run.log_rl_episode("episode_reward", step if step < 18 else math.nan, rl_step=step)
    with QueryClient(store) as client:
        yield client


@pytest.mark.parametrize(("series", "x_range"), [(RETURN, TotalStepRange()), ("charts/return", None)])
def test_seeds_with_no_position_in_common_get_a_grid(client, series, x_range):
    frame = client.compare_runs({"all": SEEDS}, series, x_range, statistic="mean", project_name="seeds")
    assert frame.attrs["grid"]["width"] == 50
    assert frame.index.tolist() == [("all", 100 * step) for step in range(40)]
    np.testing.assert_allclose(frame["value"], [step + 0.15 + step % 7 / 100 for step in range(40)])
    assert set(frame["runs"]) == {4}


def test_so_do_seeds_with_one_position_each(client):
    frame = client.compare_runs({"all": SEEDS}, RETURN, TotalStepRange(), project_name="once")
    assert frame[["value", "runs"]].values.tolist() == [[1.5, 4]]


def test_a_run_level_series_goes_by_the_rl_steps_in_which_it_was_logged(client):
    seeds = client.scoped(project_name="seeds")
    by_totals = seeds.compare_runs({"all": SEEDS}, "charts/return", TotalStepRange())
    assert by_totals.equals(seeds.compare_runs({"all": SEEDS}, RETURN, TotalStepRange()))
    with pytest.raises(QueryValueError, match="StepRange"):
        seeds.compare_runs({"all": SEEDS}, "charts/return", EpisodeRange())
    totals = seeds.compare_runs({"all": SEEDS}, "total_env_steps", RLStepRange(0, 1), statistic="mean")
    assert totals["value"].to_dict() == {("all", 0): 15, ("all", 1): 116}


@pytest.mark.parametrize(
    ("others", "cause", "positions"),
    [
        (["short"], "stops at RL step 7 with 'short', though others reach 19.*min_runs", range(8)),
        (["late"], "begins only at RL step 12 with 'late'", range(12, 20)),
        (["blank"], "is empty: there is no value in this range for 'blank'", []),
        (["short", "late"], "is empty: 'short' ended before 'late' began", []),
        (["sparse"], "'sparse'", range(0, 20, 2)),
    ],
)
def test_a_run_that_spoils_its_groups_curve_is_named(client, others, cause, positions):
    with pytest.warns(UnevenRunsWarning, match=f"'bad' .*{cause}"):
        frame = client.compare_runs({"good": GRID[:2], "bad": [*GRID[:2], *others]}, RETURN)
    assert frame.index.tolist() == [*(("good", x) for x in range(20)), *(("bad", x) for x in positions)]
    assert frame.attrs["limiting_runs"] == {"bad": others[:1]}


def test_runs_that_share_no_rl_step_get_a_grid(client):
    frame = client.compare_runs({"both": ["sparse", "odd"]}, RETURN)
    assert frame.index.tolist() == [("both", x) for x in range(0, 20, 2)]


def test_min_runs_goes_on_without_them(client):
    frame = client.compare_runs({"g": [*GRID[:2], "short", "blank"]}, RETURN, min_runs=1)
    assert frame["runs"].tolist() == [3] * 8 + [2] * 12


def test_groups_by_config(client):
    frame = client.compare_runs(GRID, RETURN, RLStepRange(10, 10), group_by=["config/algorithm", "config/lr"])
    assert frame.index.names == ["config/algorithm", "config/lr", "rl_step"]
    expected = {("ppo", 1, 10): 10.5, ("ppo", 2, 10): 20.5, ("sac", 1, 10): 100.5, ("sac", 2, 10): 200.5}
    assert list(frame["value"].items()) == list(expected.items())
    split = client.compare_runs({"a": [*GRID[:4], "sparse"]}, RETURN, RLStepRange(10, 10), group_by="config/lr")
    assert split.index.names == ["group", "config/lr", "rl_step"]
    assert (split["value"].tolist(), split.index.get_level_values(1).isna().tolist()) == ([10.5, 20.5, 1], [0, 0, 1])
    with pytest.warns(NoMatchingSeriesWarning):
        assert client.compare_runs([], RETURN, group_by="sys/name").empty
    with pytest.warns(NoMatchingSeriesWarning):
        assert client.compare_scores([], group_by="sys/name").empty


def test_the_statements_do_not_grow_with_the_runs(client):
    def statements(runs):
        seen = []

        def note(*arguments):
            seen.append(arguments[2])

        sa.event.listen(client.engine, "before_cursor_execute", note)
        client.compare_runs({"g": runs}, RETURN)
        sa.event.remove(client.engine, "before_cursor_execute", note)
        return len(seen)

    assert statements(GRID) == statements(GRID[:2]) > 0


def test_runs_are_ranked_by_final_or_best_return(client):
    def top(score):
        asked = {"filter": "attr(config/lr) EXISTS", "series_summaries": [score, RETURN], "max_runs": 1}
        return client.fetch_runs(order_by=f"{score} DESC", **asked)[["name", score, RETURN]].values.tolist()

    assert top("episode_reward:final") == [["ppo-2-1", 38.0, 20.0]]
    assert top("episode_reward:best") == [["sac-2-1", 201.0, 21.0]]
    assert client.fetch_runs(filter=SeriesFilter("episode_reward").best() > 200)["name"].tolist() == ["sac-2-1"]
    with pytest.raises(QueryValueError, match=":final"):
        client.fetch_runs(series_summaries="episode_reward:last")


def test_a_run_that_ended_in_nan_has_no_final_score(client):
    with pytest.warns(NonFiniteWarning, match="2 NaN"):
        frame = client.fetch_runs(series_summaries=["episode_reward:final", "episode_reward:best"], max_runs=1)
    np.testing.assert_array_equal(frame.iloc[0, -2:].to_numpy(float), [math.nan, 16.5])


def test_a_table_of_scores(client):
    table = client.compare_scores(GRID, group_by=["config/algorithm", "config/lr"])
    assert table.loc[("ppo", 2)].tolist() == [37.5, 37.0, 38.0, 2, "37.5 [37.0, 38.0]"]
    assert table["text"].unstack().loc["sac"].tolist() == ["0.5 [0.0, 1.0]"] * 2
    alone = client.compare_scores({"one": "sac-1-0"}, "episode_reward:best").loc["one"]
    assert (alone["text"], math.isnan(alone["low"])) == ("100", True)


def test_a_score_names_the_runs_that_it_lacks_or_that_stopped_early(client):
    with pytest.warns(UnevenRunsWarning) as caught:
        table = client.compare_scores({"g": ["ppo-1-0", "short", "blank"]}, statistic="mean")
    assert table.loc["g", ["value", "runs"]].tolist() == [9.75, 2]
    assert ["leaves out 'blank'" in str(caught[0].message), "counts 'short'" in str(caught[1].message)] == [True, True]
