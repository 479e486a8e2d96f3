"""Loops with no trainer: which episodes are recorded, and with which rewards."""

import pytest

from tests.launcher.launching import SCRIPTS, launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("loops"), SCRIPTS / "loops.py")


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")  # most of the runs have no evaluation
def test_each_way_of_stepping_stores_the_environments_own_returns(loops):
    expected = loops.report
    del expected["unwrapped"]
    assert loops.runs == list(expected)
    assert {run: loops.returns(run) | loops.returns(run, True) for run in expected} == expected
    assert not any(env_id.startswith("eval") for run in expected for env_id in loops.returns(run))
    assert "MetranaWarning" not in loops.err


def test_a_wrapper_that_changes_rewards_is_named_and_both_are_kept(loops):
    assert "3 x Scored to the run 'sync_vector' in metrana.db; rewards before NormalizeReward.\n" in loops.err
    assert "to the run 'wrapped_vector' in metrana.db; rewards before NormalizeReward.\n" in loops.err
    assert "to the run 'shaped' in metrana.db; rewards after Bonus, and unwrapped_reward before it.\n" in loops.err
    table = loops.client.fetch_rl_envs("shaped", series_summaries="unwrapped_reward(scale=ENV_STEP):sum")
    assert table.iloc[0, -1] == loops.report["unwrapped"]
    assert loops.series("wrapped_vector", "normaliser/count")


def test_only_the_last_runs_are_diagnosed(loops):
    assert loops.err.count("metrana: the diagnosis of") == 5
    assert f"of {len(loops.runs)} runs, these are the last" in loops.err
