"""What a resumed job logs must leave the earlier job's episodes true."""

import pickle

import numpy as np
import pytest

import metrana
from tests.support.journal import stored_points


@pytest.fixture(params=["connected", "offline"])
def open_run(request, store, tmp_path, monkeypatch):
    """Opens or resumes the run. Its `results` gives a series' values by environment and episode."""
    if is_offline := request.param == "offline":
        monkeypatch.setenv("METRANA_OFFLINE", str(tmp_path / "offline"))

    def open_run(**options):
        return metrana.init("run", store=store, resume_strategy="allow", **options)

    def results(name):
        if is_offline:
            metrana.sync(store, folder=tmp_path / "offline")
        return {(key[0], key[2]): value for key, value in stored_points(store, "run").items() if key[1] == name}

    open_run.results = results
    return open_run


def episode(run, rl_step, env_id="a", **options):
    run.log_rollout([1], [True], rl_step=rl_step, time_axis=None, env_id=[env_id], **options)


def test_a_new_term_is_zero_in_the_earlier_jobs_episodes_that_had_terms(open_run):
    with open_run() as run:
        episode(run, 0, "without-terms")
        episode(run, 0, terms={})
        episode(run, 0, "duel", terms={"pace": [1]}, labels={"agent": "red"})
    with open_run() as run:
        episode(run, 1, "b", terms={"pace": [1]})
        episode(run, 2, "b", terms={"pace": [1]})
    with open_run(rewind_to_rl_step=1) as run:
        episode(run, 2, terms={"goal": [6]})
    assert open_run.results("terms/goal") == {("a", 0): 0, ("b", 0): 0, ("a", 1): 6}
    assert open_run.results("terms/pace") == {("a", 0): 0, ("b", 0): 1, ("a", 1): 0}
    assert open_run.results("terms/goal{agent=red}") == {}


def test_a_live_writer_carries_on_after_the_store_gave_its_episodes_zeros(store):
    with metrana.init("run", store=store) as run, pickle.loads(pickle.dumps(run)) as worker:
        for rl_step, (writer, name, term) in enumerate([(run, "a", "pace"), (worker, "b", "goal"), (run, "a", "goal")]):
            episode(writer, rl_step, name, terms={term: [rl_step + 1]})
            writer.flush()
    goals = {(key[0], key[2]): value for key, value in stored_points(store, "run").items() if key[1] == "terms/goal"}
    assert goals == {("a", 0): 0, ("b", 0): 2, ("a", 1): 3}


@pytest.mark.parametrize(("steps_in", "expected"), [(None, 2), (2, 2), (1, 1)])
def test_a_counted_result_skips_the_episode_that_was_cut_off_unless_that_goes_on(open_run, steps_in, expected):
    with open_run() as run:
        done = [[True, False], [False, True]]
        run.log_rollout(np.ones((2, 2)), done, rl_step=0, time_axis=0, env_id=["cut", "whole"])
    with open_run() as run:
        if steps_in is not None:
            run.log_rl_environment_step("reward", 1, 1, episode=steps_in, env_id="cut")
        run.log_rl_episode("episode_reward", [7, 8], 1, env_id=["cut", "whole"])
        run.log_rl_episode("episode_length", 1, 1, episode=0, env_id="cut")
        run.log_rl_episode("episode_length", 9, 1, env_id="cut")
    assert open_run.results("episode_reward") == {("cut", 0): 1, ("cut", expected): 7, ("whole", 0): 2, ("whole", 1): 8}
    assert open_run.results("episode_length")["cut", expected] == 9
