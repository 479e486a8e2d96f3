"""A summary's values answer every query as the same numbers do when they are logged as episode results."""

import warnings

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.query import Episode, EpisodeRange, QueryClient, RLStep, RLStepRange

SELECTOR, TWIN = "observation[1]/max", "twin"


@pytest.fixture
def client(store):
    for seed, dtype in enumerate((np.float32, np.float64)):
        rng = np.random.default_rng(seed)
        with metrana.init(f"run-{seed}", store=store, experiment_name="both") as run:
            for rl_step in range(4):
                observations = rng.normal(size=(6, 3, 2)).astype(dtype)
                observations[1, rl_step % 3, 1] = [np.nan, np.inf, 1e-42, -1e30][rl_step]
                done = np.zeros((6, 3), dtype=bool)
                done[[2, 5]] = True
                twin = observations[..., 1].reshape(2, 3, 3).max(axis=1).repeat(3, axis=0)
                arrays = {"traces": {"observation": observations}, "results": {TWIN: twin}}
                run.log_rollout(rng.normal(size=(6, 3)), done, rl_step=rl_step, time_axis=0, **arrays)
    with QueryClient(store=store) as client:
        yield client


def questions(name):
    series, average = f"{name}(scale=EPISODE)", f"{name}(scale=EPISODE):avg"
    both, reward = ["run-0", "run-1"], "episode_reward(scale=EPISODE)"
    return [
        lambda c: c.fetch_rl_episodes("run-0", series_summaries=[average, f"{reward}:avg"]),
        lambda c: c.fetch_rl_episodes("run-1", filter=f"{average} > 0.5"),
        lambda c: c.fetch_rl_episodes("run-1", order_by=f"{average} DESC", max_episodes=3),
        lambda c: c.fetch_rl_envs("run-0", series_summaries=[f"{series}:max", f"{series}:last"]),
        lambda c: c.aggregate_rl_episodes("run-0", average, x_range=RLStepRange(0, 3)),
        lambda c: c.aggregate_rl_episodes("run-1", average, x_range=EpisodeRange(0, 7)),
        lambda c: c.fetch_rl_env_points("run-0", [series, reward], at=RLStep(0)),
        lambda c: c.fetch_rl_env_points("run-1", series, at=Episode(2)),
        lambda c: c.aggregate_rl_env_series("run-1", average, RLStepRange(0, 3)),
        lambda c: c.compare_scores({"both": both}, series),
        lambda c: c.compare_runs({"both": both}, average, RLStepRange(0, 3)),
        lambda c: c.fetch_runs(series_summaries=[f"{series}:final", f"{series}:min"]),
        lambda c: c.find_non_finite("run-0", series=series),
    ]


def test_a_summary_answers_as_a_result_does(client):
    def renamed(text):
        return text.replace(f'"{SELECTOR}"', TWIN).replace(SELECTOR, TWIN) if isinstance(text, str) else text

    for ask, ask_twin in zip(questions(SELECTOR), questions(TWIN), strict=True):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", metrana.NonFiniteWarning)
            actual, expected = ask(client), ask_twin(client)
        assert len(expected)
        actual = actual.rename(columns=renamed, index=renamed).replace({SELECTOR: TWIN})
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-12, check_categorical=False)


def test_only_a_selector_that_names_them_sees_summaries(client):
    assert not [one for one in client.list_rl_env_series("run-0") if "observation" in str(one)]
    with pytest.warns(metrana.NonFiniteWarning):
        table = client.fetch_rl_episodes("run-0", series_summaries=["observation[*]/min(scale=EPISODE):avg"])
    assert len([name for name in table.columns if "/min" in str(name)]) == 2
    with pytest.warns(metrana.NoMatchingSeriesWarning, match=r"observation\[1\]/max"):
        client.fetch_rl_episodes("run-0", series_summaries=["observation[1]/mx(scale=EPISODE):avg"])
