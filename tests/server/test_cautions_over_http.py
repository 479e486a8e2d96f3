"""The JSON API says when its answer could mislead, with advice that holds no Python."""

import pytest
from fastapi.testclient import TestClient

import metrana
from metrana.server import create_app

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    store = tmp_path_factory.mktemp("cautions") / "metrana.db"
    with metrana.init("run", store=store) as run:
        run.log_env_attributes("a", {"episode": "pilot", "current_episode": "none"})
        for episode, mass in enumerate([9, 1]):
            run.log_env_attributes("a", {"mass": mass}, episode=episode)
            run.log_rl_episode({"terms/x": 100 * episode, "terms/y": 1}, rl_step=0, episode=episode, env_id="a")
        run.log_rl_environment_step("reward", [1, 2], 0, episode=2, env_id="a")
        run.log_env_attributes("a", {"mass": 5}, episode=2)
        run.log_rl_episode("terms/x", 7, rl_step=0, episode=0, env_id="eval-0", evaluation=True)
    with TestClient(create_app(store), base_url="http://localhost") as http:
        yield lambda name, **body: http.post(f"/v1/{name}", json={"run": "run", **body}).raise_for_status().json()


def test_an_earlier_episode_is_named(ask):
    body = {"environment": "a", "seriesQueries": ["reward"]}
    answer = ask("rl-environment-float-series-buckets:list", scaleSelector={"episode": 120}, **body)
    assert answer["earlierEpisodes"] == {"a": "2"}
    assert answer["warnings"] == ["'a' has no episode 120, so its steps are those of episode 2."]
    assert not {"earlierEpisodes", "warnings"} & set(ask("rl-environment-float-series-buckets:list", **body))


def test_a_changing_attribute_warns_and_can_be_judged_for_each_episode(ask):
    body = {"scaleSelector": {"rlStep": 0}, "attributePaths": ["mass", "episode", "current_episode"]}
    body |= {"seriesSummaries": ["terms/*:avg"], "evaluation": False}
    (warning,) = ask("rl-environments:list", **body)["warnings"]
    assert warning.startswith("'mass' changes") and "=True" not in warning
    (row,) = ask("rl-environments:list", perEpisode=True, filter="attr(mass) > 5", **body)["environments"]
    assert row == {
        "environmentId": "a",
        "currentEpisode": "0",
        "seriesSummaries": [{"seriesSummary": "terms/x:avg", "value": 0}, {"seriesSummary": "terms/y:avg", "value": 1}],
        "attributes": [
            {"path": "mass", "intValue": "9"},
            {"path": "episode", "stringValue": "pilot"},
            {"path": "current_episode", "stringValue": "none"},
        ],
    }


def test_episodes_by_where_they_ended(ask):
    def listed(**body):
        return [row["currentEpisode"] for row in ask("rl-environments:list", **body)["environments"]]

    assert listed(perEpisode=True, evaluation=False, scaleSelector={"rlStep": 0}) == ["0", "1", "2"]
    assert listed(perEpisode=True, evaluation=False, endedIn={"toStep": 0}) == ["0", "1"]
    assert listed(perEpisode=True, evaluation=False, endedIn={"fromStep": 1}) == []


def test_an_episode_says_that_its_traces_are_missing(tmp_path):
    with metrana.init("run", store=tmp_path / "metrana.db") as run:
        run.log_rollout([[1]], [[1]], rl_step=0, time_axis=0, traces={"action": [[7]]})
        run.log_rl_episode("episode_reward", 1, rl_step=0, episode=0, env_id="untraced")
    with TestClient(create_app(tmp_path / "metrana.db"), base_url="http://localhost") as http:
        traced, untraced = (
            http.post("/v1/rl-episode:get", json={"run": "run", "environment": name, "episode": 0}).json()
            for name in ("env-0", "untraced")
        )
    assert "traces" in traced and "missingTraces" not in traced
    assert "were not kept" in untraced["missingTraces"] and "warnings" not in untraced


def test_evaluation_and_patterns(ask):
    assert ask("rl-info:get", evaluation=True) == {
        "numberOfEnvironments": "1",
        "latestEpisode": "0",
        "latestRlStep": "0",
    }
    body = {"rangeSelector": {"rlStepRange": {}}, "aggregations": ["RL_ENVIRONMENTS_AGGREGATION_AVG"]}
    for kind, expected in ((False, {"terms/x": [50], "terms/y": [1]}), (True, {"terms/x": [7]})):
        lines = ask("rl-environment-series:aggregate", seriesExpression="terms/*:avg", evaluation=kind, **body)[
            "series"
        ]
        assert {
            line["seriesKeyParts"][0]["stringValue"]: line["aggregations"][0]["values"] for line in lines
        } == expected
