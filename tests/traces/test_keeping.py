import random
import signal
import subprocess
import sys
import tempfile
import tracemalloc

import gymnasium
import numpy as np
import pytest

import metrana
from metrana import Keep
from metrana.integrations.gymnasium import MetranaWrapper
from metrana.query import QueryClient
from metrana.write.control import control_of
from metrana.write.traces.blocks import end_open_episodes
from tests.traces.buffers import fetch, listed, same_bits

FEW = Keep(all_until_mb=0)

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MissingTracesWarning")


def one_step_episodes(run, returns, first_rl_step=0, **options):
    """Row r of `returns` is every environment's episode r."""
    for row, rewards in enumerate(returns):
        own = {name: {key: values[row] for key, values in named.items()} for name, named in options.items()}
        own.setdefault("traces", {"action": np.arange(len(rewards))})
        run.log_rollout(rewards, np.ones(len(rewards)), rl_step=first_rl_step + row, time_axis=None, **own)


def kept(store):
    return {(episode, int(name[4:])) for name, episode in listed(store, "has(trace)")}


def place_of(returns, choose):
    return tuple(map(int, np.unravel_index(choose(returns), returns.shape)))


def test_one_in_a_hundred_is_kept_from_all_of_training(file):
    returns = np.random.default_rng(0).normal(size=(30, 100)) + np.arange(30)[:, None]
    seen, value = np.zeros((30, 100, 3)), np.zeros((30, 100))
    seen[7, 5, 1], value[22, 9] = np.nan, np.inf
    states = random.getstate(), np.random.get_state()[1].tolist()
    with metrana.init("run", store=file, keep=FEW) as run:
        one_step_episodes(run, returns, traces={"seen": seen}, series={"value": value})

    chosen = kept(file)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    assert {(7, 5), (22, 9)} <= chosen and 32 <= len(chosen) <= 38  # with the worst before each NaN, if they fell back
    for start in range(0, 30, 5):
        cohort = returns[start : start + 5]
        for row, column in (place_of(cohort, np.argmin), place_of(cohort, np.argmax)):
            assert (start + row, column) in chosen
    assert len(listed(file, "episode_reward(scale=EPISODE) EXISTS")) == 3000


def test_a_diverged_run_does_not_keep_everything(file):
    with metrana.init("run", store=file, keep=FEW) as run:
        one_step_episodes(run, np.full((20, 100), np.nan))
    chosen = kept(file)
    assert (0, 0) in chosen and len(chosen) == 40 and max(chosen)[0] >= 15


def test_the_ranking_can_be_set(file):
    hits = np.random.default_rng(1).normal(size=(1, 100))
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0, rank_by="terms/hits", worst="highest")) as run:
        one_step_episodes(run, np.zeros((1, 100)), terms={"hits": hits})
    assert kept(file) == {place_of(hits, np.argmax)}


def test_a_ranking_by_nothing_is_reported(file, caplog):
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0, rank_by="score")) as run:
        one_step_episodes(run, np.zeros((2, 100)))
    assert "ranks episodes by 'score'" in caplog.text and len(kept(file)) == 2


def test_everything_is_kept_until_the_run_is_full_whoever_filled_it(store):
    noise = np.random.default_rng(0).integers(0, 256, (3, 10, 10_000), dtype=np.uint8)
    for first in (0, 3):
        with metrana.init("run", store=store, resume_strategy="allow", keep=Keep(all_until_mb=0.35, share=0)) as run:
            one_step_episodes(run, np.zeros((3, 10)), first, traces={"noise": noise})
    assert kept(store) == {divmod(index, 10) for index in range(35)}


@pytest.mark.parametrize("keep", [Keep(open_mb=0.1), Keep(open_mb=0.1, share=1)])
def test_long_episodes_keep_their_last_steps_unless_all_is_kept(file, keep):
    seen = np.random.default_rng(0).normal(size=(1000, 2, 30))
    with metrana.init("run", store=file, keep=keep) as run:
        for row in range(0, 1000, 50):
            done = np.arange(row, row + 50)[:, None] == [999, 949]
            for labels, traces in (("red", seen), ("blue", seen[..., 0])):
                options = {"traces": {"seen": traces[row : row + 50]}, "labels": {"agent": labels}}
                run.log_rollout(np.ones((50, 2)), done, rl_step=row, time_axis=0, **options)

    episode = fetch(file)
    first = episode.traced_steps["seen{agent=red}"][0]
    assert first == 0 if keep.share == 1 else 700 < first < 900
    assert same_bits(episode.traces["seen{agent=red}"], seen[first:, 0])
    assert same_bits(episode.traces["seen{agent=blue}"], seen[:, 0, 0])
    assert ("'seen{agent=red}'" in (episode.missing_traces or "")) == (keep.share < 1)
    assert len(episode.steps) == 1000 and fetch(file, "env-1", 1).first_traced_step == 0


def test_actions_and_small_traces_outlive_images(file, caplog):
    rng = np.random.default_rng(0)
    sizes = {"image": 3000, "action": 40, "speed": 1, "joints": 30}
    traces = {name: rng.integers(0, 256, (2000, 1, size), dtype=np.uint8) for name, size in sizes.items()}
    with metrana.init("run", store=file, keep=Keep(open_mb=0.2)) as run:
        for row in range(0, 2000, 25):
            some = {name: values[row : row + 25] for name, values in traces.items()}
            run.log_rollout(np.ones((25, 1)), np.zeros((25, 1)), rl_step=row, time_axis=0, traces=some)
    assert caplog.text.count("keep only the last steps") == 1

    with pytest.warns(metrana.MissingTracesWarning, match=r"were cut: 'image' \(.* and 1999\), 'joints'"):
        episode = fetch(file)
    assert all(same_bits(episode.traces[name], traces[name][episode.traced_steps[name], 0]) for name in sizes)
    assert [len(episode.traces[name]) == 2000 for name in sizes] == [False, True, True, False]
    assert "were cut" in repr(episode) and fetch(file, traces=["action"]).missing_traces is None


def test_a_reader_is_told_that_traces_were_not_kept(store):
    with metrana.init("run", store=store, keep=FEW) as run:
        run.log_rollout([1], [True], rl_step=0, time_axis=None, env_id=["test"], evaluation=True)
        one_step_episodes(run, np.arange(100.0)[None])
    with pytest.warns(metrana.MissingTracesWarning, match="were not kept"):
        assert "were not kept" in fetch(store, "env-50").missing_traces
    untold = fetch(store), fetch(store, "env-50", traces=False), fetch(store, "test")
    assert [episode.missing_traces for episode in untold] == [None] * 3


def test_a_candidate_that_was_stored_while_there_was_room_is_never_replaced(file):
    noise = np.random.default_rng(0).integers(0, 256, (30, 1, 10_000), dtype=np.uint8)
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0.05)) as run:
        for row in range(30):
            one_step_episodes(run, [[-row]], row, traces={"noise": noise[row : row + 1]})
            run.flush()
    assert kept(file) == {(episode, 0) for episode in (0, 1, 2, 3, 4, 29)}


def test_a_series_that_is_always_nan_and_an_earlier_storm_hide_no_origin(file):
    seen = np.zeros((12, 100))
    seen[2], seen[9, 83], seen[10:] = np.nan, np.nan, np.nan
    with metrana.init("run", store=file, keep=FEW) as run:
        one_step_episodes(run, np.ones((12, 100)), traces={"seen": seen}, series={"unset": np.full((12, 100), np.nan)})
    assert (9, 83) in kept(file) and len(kept(file)) < 50


def test_a_running_episode_that_blew_up_is_kept_though_the_nan_came_elsewhere(file):
    rewards, seen = np.ones((2, 10, 200)), np.zeros((2, 10, 200))
    rewards[0, 3, 150], seen[0, 6, 180] = -1e9, np.nan
    rewards[0, 7:] = rewards[1] = np.nan
    with metrana.init("run", store=file, keep=FEW) as run:
        for rl_step in range(2):
            options = {"rl_step": rl_step, "time_axis": 0, "traces": {"seen": seen[rl_step]}}
            run.log_rollout(rewards[rl_step], np.zeros((10, 200)), **options)
    assert {(0, 150), (0, 180)} <= kept(file) and len(fetch(file, "env-150").traces["seen"]) == 20


@pytest.mark.parametrize("scale", ["step", "episode"])
def test_a_nan_that_is_logged_after_the_rollout_keeps_the_traces(file, scale):
    ids, scores = [f"env-{slot}" for slot in range(100)], np.ones((3, 100))
    scores[1, 61] = scores[2] = np.nan
    with metrana.init("run", store=file, keep=FEW) as run:
        log = run.log_rl_episode if scale == "episode" else run.log_rl_environment_step
        for row in range(3):
            one_step_episodes(run, np.arange(100.0)[None], row)
            log("score", scores[row], row, episode=row, env_id=ids)
    assert (1, 61) in kept(file) and fetch(file, "env-61", 1).traces["action"].tolist() == [61]


def test_a_nan_that_is_logged_before_a_wrappers_steps_are_taken_in_keeps_the_traces(file, only_explicit_flushes):
    with metrana.init("run", store=file, keep=FEW) as run:
        env = MetranaWrapper(gymnasium.make("CartPole-v1", max_episode_steps=2), run, record=["action"])
        for episode in range(60):
            env.reset(seed=episode), env.step(0), env.step(1)
            run.log_rl_episode("score", np.nan if episode == 41 else 1, 0, episode=episode, env_id="env-0")
            if episode == 5:
                run.flush()
    assert fetch(file, episode=41).traces["action"].tolist() == [0, 1] and len(kept(file)) < 10


def test_the_steps_up_to_a_nan_are_stored_while_its_episode_runs(file):
    seen = np.array([0, np.nan, 2, 3])
    with metrana.init("run", store=file, keep=FEW) as run:
        for rl_step, value in enumerate(seen):
            run.log_rollout([1], [False], rl_step=rl_step, time_axis=None, traces={"seen": [value]})
        run.flush()
        assert same_bits(fetch(file).traces["seen"], seen[:2]) and "stop at step 1" in fetch(file).missing_traces
    assert same_bits(fetch(file).traces["seen"], seen) and fetch(file).missing_traces is None


def test_ended_episodes_take_no_memory_while_their_cohort_fills(file):
    seen = np.ones((100, 1, 25_000), np.float32)
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0, open_mb=12)) as run:
        tracemalloc.start()
        for rl_step in range(6):
            done = np.arange(100)[:, None] == 99
            run.log_rollout(done * rl_step, done, rl_step=rl_step, time_axis=0, traces={"seen": seen})
        run.flush()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 15e6 and len(kept(file)) == 5  # of 60 MB


def test_open_episodes_stay_within_their_memory(file):
    seen, never = np.ones((20, 8, 5000), np.float32), np.zeros((20, 8))
    with metrana.init("run", store=file, keep=Keep(open_mb=10, all_until_mb=0, share=0)) as run:
        tracemalloc.start()
        for rl_step in range(30):
            run.log_rollout(never, never, rl_step=rl_step, time_axis=0, traces={"seen": seen})
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert 5e6 < held < 15e6  # of 96 MB


@pytest.mark.parametrize("cannot_write", [False, True])
@pytest.mark.parametrize("open_mb", [512, 40])
def test_earlier_steps_wait_in_a_file_and_come_back_bit_for_bit(file, tmp_path, monkeypatch, open_mb, cannot_write):
    if cannot_write:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    seen, lengths = np.random.default_rng(0).random((400, 8, 6000), np.float32), np.arange(8) * 10 + 320
    done = np.arange(1, 401)[:, None] == lengths
    with metrana.init("run", store=file, keep=Keep(open_mb=open_mb, all_until_mb=1000)) as run:
        tracemalloc.start()
        for row in range(0, 400, 10):
            traces = {"seen": seen[row : row + 10], "action": seen[row : row + 10, :, 0]}
            run.log_rollout(done[row : row + 10], done[row : row + 10], rl_step=row, time_axis=0, traces=traces)
            if row == 300:
                held = tracemalloc.get_traced_memory()[0]
                tracemalloc.stop()
    assert (held > 30e6) == cannot_write  # of 60 MB
    for slot in (0, 7):
        for number, steps in enumerate(np.split(seen[:, slot], [lengths[slot]])):
            episode = fetch(file, f"env-{slot}", number)
            first = episode.traced_steps["seen"][0]
            assert (first > 0) == (open_mb == 40 and number == 0)
            assert same_bits(episode.traces["seen"], steps[first:])
            assert same_bits(episode.traces["action"], steps[:, 0])


CRASH = """
import os, signal, sys
import numpy as np
import metrana

run = metrana.init("run", store=sys.argv[1], keep=metrana.Keep(all_until_mb=0))
seen, rewards = np.zeros((6, 100, 20), np.float32), np.ones((6, 100))
seen[4:, 77, 17], seen[5, 77, 3], rewards[:, 50] = np.nan, np.inf, -1
run.log_rollout(rewards, rewards > 5, rl_step=2, time_axis=0, traces={"observation": seen})
os.kill(os.getpid(), signal.SIGTERM) if sys.argv[2] == "signal" else 1 / 0
"""


@pytest.mark.parametrize(("ending", "code"), [("exception", 1), ("signal", -signal.SIGTERM)])
def test_episodes_open_at_a_crash_are_kept(file, ending, code):
    assert subprocess.run([sys.executable, "-c", CRASH, file, ending], capture_output=True).returncode == code
    chosen = kept(file)
    assert {(0, 77), (0, 50)} <= chosen and len(chosen) == 16
    assert np.isnan(fetch(file, "env-77").traces["observation"][4, 17])


def test_closed_environments_share_the_places_for_unfinished_episodes(file):
    rewards = np.random.default_rng(0).permutation(40)
    with metrana.init("run", store=file, keep=FEW) as run:
        run.log_rollout(rewards, np.zeros(40), rl_step=0, time_axis=None, traces={"seen": rewards})
        for slot in range(40):
            control_of(run).log(end_open_episodes, [f"env-{slot}"], False)
            if slot % 10 == 9:
                run.flush()
        assert kept(file) == {(0, slot) for slot in np.flatnonzero(rewards < 16)}


def test_find_non_finite_lists_the_origin_before_its_victims_of_the_same_rollout(file):
    seen = np.zeros((6, 9))
    seen[2, 7] = seen[3:] = np.nan
    with metrana.init("run", store=file) as run:
        run.log_rollout(np.ones((6, 9)), np.zeros((6, 9)), rl_step=0, time_axis=0, traces={"seen": seen})
    with QueryClient(file) as client:
        assert client.find_non_finite("run", max_rows=1)["environment_id"].tolist() == ["env-7"]


def test_find_non_finite_names_the_component_even_if_no_trace_is_kept(store):
    seen, done = np.zeros((6, 2, 3, 4), np.float32), np.zeros((6, 2))
    seen[2:, 1, 1, 3], seen[3:, 1], seen[1, 0, 0, :2] = np.nan, np.nan, -np.inf
    valid = np.arange(6)[:, None] != [5, -1]
    rewards, pace = np.where(np.arange(6)[:, None] == [9, 4], np.inf, 0), np.where(valid, 0, np.nan)
    with metrana.init("run", store=store, keep=Keep(all_until_mb=0, share=0)) as run, QueryClient(store) as client:
        for rl_step, rows in enumerate((np.s_[:3], np.s_[3:])):
            options = {"traces": {"seen": seen[rows]}, "terms": {"pace": pace[rows]}, "valid": valid[rows]}
            run.log_rollout(rewards[rows], done[rows], rl_step=rl_step, time_axis=0, **options)
        run.flush()
        found = client.find_non_finite("run")
        assert client.find_non_finite("run", max_rows=1).equals(found[:1])

    assert found[["environment_id", "series", "env_step", "rl_step", "value"]].fillna(0).values.tolist() == [
        ["env-0", "seen[0, 0]", 1, 0, -np.inf],
        ["env-0", "seen[0, 1]", 1, 0, -np.inf],
        ["env-1", "seen[1, 3]", 2, 0, 0],
        ["env-1", "reward", 4, 1, np.inf],
    ]
    assert not kept(store)


@pytest.mark.parametrize(
    "wrong", [{"share": 2}, {"open_mb": -1}, {"all_until_mb": "a"}, {"worst": "low"}, {"rank_by": ""}]
)
def test_a_wrong_keep_is_refused(wrong):
    with pytest.raises(metrana.MetranaValidationError, match=next(iter(wrong))):
        Keep(**wrong)


def test_init_refuses_an_unknown_keep(file):
    with pytest.raises(metrana.MetranaValidationError, match="keep must be"):
        metrana.init(store=file, keep="some")


@pytest.mark.parametrize("way", ["rollout", "by hand", "in a list", "wrapper"])
def test_an_episode_whose_attribute_is_the_first_nan_keeps_its_traces(file, way):
    masses = [np.nan if number == 7 else np.inf for number in range(30)]
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0)) as run:
        drawn = iter(masses)
        env = MetranaWrapper(
            gymnasium.make("CartPole-v1", max_episode_steps=1),
            run,
            record=["action"],
            env_attributes=lambda env, info: {"mass": next(drawn)},
        )
        for number, mass in enumerate(masses):
            if way == "wrapper":
                env.reset()
                env.step(0)
                continue
            if way != "rollout":
                run.log_env_attributes("env-0", {"mass": mass if way == "by hand" else [1.0, mass]})
            more = {"attributes": {"mass": [mass]}} if way == "rollout" else {}
            run.log_rollout([number], [True], rl_step=number, time_axis=None, traces={"action": [0]}, **more)
    assert ("env-0", 7) in (episodes := listed(file, "has(trace)"))
    assert len(episodes) < 10
