"""A writer forgets environments when new ones keep coming. What it stores must not show that."""

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient


@pytest.fixture(autouse=True)
def _short_memory(monkeypatch):
    monkeypatch.setattr("metrana.store.ids._MAX_LATE_ENVIRONMENTS", 3)
    monkeypatch.setattr("metrana.store.ids._FEW_ENVIRONMENTS", 1)


def log_prompts(run, rl_step, numbers):
    ids, rewards = [f"prompt-{number}" for number in numbers], np.full((1, len(numbers)), float(rl_step))
    attributes = {"level": [number % 2 for number in numbers]}
    run.log_rollout(
        rewards, np.ones_like(rewards, bool), rl_step=rl_step, time_axis=0, env_id=ids, attributes=attributes
    )
    run.flush()


def episodes(store, run):
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes(run, attributes="level", series_summaries="episode_reward:max").reset_index()
    return sorted(zip(frame["environment_id"], frame["episode"], frame.iloc[:, -2], frame.iloc[:, -1], strict=True))


def test_a_forgotten_environment_carries_on_where_it_was(store):
    expected = []
    with metrana.init("run", store=store) as run:
        for rl_step in range(12):
            numbers = [2 * (rl_step % 6), 2 * (rl_step % 6) + 1]
            log_prompts(run, rl_step, numbers)
            expected += [(f"prompt-{number}", rl_step // 6, number % 2, rl_step) for number in numbers]
    assert episodes(store, "run") == sorted(expected)


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
def test_a_forgotten_environment_can_still_be_taken_over(store):
    older = metrana.init("run", store=store)
    for rl_step in range(6):
        older.log_rl_environment_step("r", [1, 1], rl_step, episode=0, env_id=[f"a{rl_step}", f"b{rl_step}"])
        older.flush()
    with metrana.init("run", store=store, resume_strategy="allow") as newer:
        newer.log_rl_environment_step("r", 2, 6, episode=1, env_id="a0")
    older.log_rl_environment_step("r", 3, 7, episode=2, env_id="a0")
    older.close()
    with QueryClient(store) as client:
        values = [
            client.fetch_rl_env_points(name, "r", environments="a0")["value"] for name in ("run", "run.displaced-1")
        ]
    assert [one.tolist() for one in values] == [[1, 2], [3]]
