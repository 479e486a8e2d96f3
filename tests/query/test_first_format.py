"""The reads that the first release lacked work on its stores too, with no upgrade."""

import pandas as pd
import pytest

import metrana
from metrana.query import Bins, QueryClient, RLStepRange, TotalStepRange
from tests.compatibility.test_upgrade import first_release, format_of, result_of

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")


def answers(store):
    with QueryClient(store) as client:
        return [
            client.compare_runs(None, "episode_reward:avg", group_by="sys/experiment"),
            client.compare_runs(None, "reward:sum", TotalStepRange(), group_by="config/seed"),
            client.compare_scores(None, group_by="sys/experiment"),
            client.fetch_runs(order_by="episode_reward:best DESC", series_summaries="episode_reward:final"),
            client.aggregate_rl_episodes("seed-0", "*reward:sum", group_by=Bins("mass", 2)),
            client.aggregate_rl_episode_steps("seed-0", "reward:avg", during=RLStepRange(3), group_by="map"),
            client.fetch_rl_envs("seed-0", at=RLStepRange(2, 9), attributes="mass", evaluation=False),
            client.fetch_rl_envs("seed-0", series_summaries="episode_reward:avg", evaluation=True),
        ]


def test_they_answer_the_same_before_and_after_an_upgrade(store, tmp_path):
    result_of(first_release("write", store, tmp_path))
    before = answers(store)
    assert format_of(store) == "0001"
    metrana.upgrade(store)
    for old, new in zip(before, answers(store), strict=True):
        assert len(old) > 0
        pd.testing.assert_frame_equal(old, new)
        assert old.attrs == new.attrs
