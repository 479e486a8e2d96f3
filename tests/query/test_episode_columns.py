"""What `fetch_rl_episodes` shows beside each episode, and how its work grows."""

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.query import QueryClient, RLStepRange
from metrana.read.frames import table_frames
from metrana.read.sql import episodes, table
from tests.query.test_growth import instructions

pytestmark = pytest.mark.filterwarnings("error::metrana.MetranaWarning")


def listed(client, request=table.Request(), **options):  # noqa: B008
    def read(scope):
        return table_frames.read(scope, episodes.build(scope, scope.run("run"), None, None, request, **options))

    return client._reader.answer(read)


def test_texts_stand_beside_their_episodes(store):
    with metrana.init("run", store=store) as run:
        for episode in range(3):
            run.log_rl_episode("return", 1, 0, episode=episode, env_id="a")
        run.log_text("answer", "four", env_id="a", episode=0)
        run.log_text("answer", "of a step", env_id="a", episode=0, env_step=0)
        for step in (1, 0):
            run.log_text("answer", f"turn {step}", env_id="a", episode=2, env_step=step)
        run.log_text("episode", "pilot", env_id="a", episode=1)
        run.log_text("note", "hm", env_id="a", episode=1, labels={"agent": "red"})

    with QueryClient(store) as client:
        frame = listed(client, table.Request(texts=["answer", "episode", "note"]))
        assert listed(client, table.Request(texts="note", limit=1))["note"].isna().all()
        with pytest.warns(metrana.NoMatchingSeriesWarning, match="no text 'answr'.*'answer'"):
            assert listed(client, table.Request(texts="answr"))["answr"].isna().all()
    assert frame.iloc[:, 4:].fillna("").to_dict("list") == {
        "answer": ["four", "", "turn 0\nturn 1"],
        "text(episode)": ["", "pilot", ""],
        "note{agent=red}": ["", "hm", ""],
    }


def test_a_list_of_both_kinds_says_so(store):
    with metrana.init("run", store=store) as run:
        run.log_rl_episode("return", 1, 5, env_id="a")
        run.log_rl_episode("return", 2, 0, env_id="eval-0", evaluation=True)
    with QueryClient(store) as client:
        with pytest.warns(metrana.MixedEvaluationWarning, match="both training and evaluation"):
            assert len(client.fetch_rl_episodes("run")) == 2
        assert len(client.fetch_rl_episodes("run", environments="a")) == 1
        assert client.aggregate_rl_episodes("run", "return:sum", RLStepRange()).index.tolist() == [5]

        with metrana.init("run", store=store, resume_strategy="allow") as run:
            run.log_rl_episode("return", 2, 0, env_id="a", evaluation=True)
        with pytest.warns(metrana.MixedEvaluationWarning, match="share the environment 'a'"):
            client.aggregate_rl_episodes("run", "return:sum", RLStepRange())
        assert client.aggregate_rl_episodes("run", "return:sum", RLStepRange(), evaluation=False).index.tolist() == [5]


def test_an_environments_latest_episode_is_that_of_the_kind_asked_for(store):
    with metrana.init("run", store=store) as run:
        run.log_rl_episode("return", 1, 9, episode=7)
        run.log_rl_episode("return", 2, 4, episode=1, evaluation=True)
    with QueryClient(store) as client:
        for evaluation, (episode, rl_step) in {False: (7, 9), True: (1, 4)}.items():
            latest = f"attr(latest_episode) == {episode} AND attr(latest_rl_step) == {rl_step}"
            assert len(client.fetch_rl_envs("run", filter=latest, evaluation=evaluation)) == 1
        with pytest.warns(metrana.EmptyResultWarning, match="no training points after RL step 9"):
            assert client.aggregate_rl_episodes("run", "return:sum", RLStepRange(50), evaluation=False).empty


@pytest.mark.parametrize("completed", [False, True])
def test_a_page_and_its_count_are_no_more_work_on_a_longer_run(tmp_path, completed):
    def page(client, name):
        columns = {"attributes": "level", "series_summaries": ["return:sum", "reward:avg"]}
        frame = client.fetch_rl_episodes(name, max_episodes=5, completed=completed, **columns)
        assert frame.attrs["total_count"] == 2 * int(name) and not pd.isna(frame).any(axis=None)
        return frame

    for count in (20, 200):
        with metrana.init(str(count), store=tmp_path / "m.db") as run:
            for episode in range(count):
                place = {"rl_step": episode**2, "episode": episode, "env_id": ["a", "b"]}
                run.log_env_attributes(["a", "b"], {"level": episode}, episode)
                run.log_rl_environment_step("reward", np.ones((2, 20)), **place)
                run.log_rl_episode("return", [1, 2], **place)
    with QueryClient(tmp_path / "m.db") as client:
        assert instructions(client, page, "200") <= 1.2 * instructions(client, page, "20")
