"""The command, the route, the report and `watch` give what the call gives."""

import json

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

import metrana
from metrana.cli import main
from metrana.query import QueryClient
from metrana.report import report_of
from metrana.server import create_app
from tests.diagnose import cases
from tests.diagnose.runs import ONSET, Training


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("diagnose") / "metrana.db")
    cases.one_huge_update(broken := Training())
    broken.log("broken", path)
    Training(1).log("healthy", path)
    return path


def invoke(store, *arguments):
    return CliRunner().invoke(main, [*arguments, "--store", store], catch_exceptions=False)


def test_the_command_exits_with_3_for_a_fault(path):
    found = QueryClient(path).diagnose("broken", against="healthy")
    printed = invoke(path, "diagnose", "broken", "--against", "healthy")
    assert (printed.exit_code, printed.stdout) == (3, f"{found}\n")
    as_json = invoke(path, "diagnose", "broken", "--against", "healthy", "--format", "json")
    assert json.loads(as_json.stdout) == found.to_dict()
    assert found.timeline["text"][0] in invoke(path, "diagnose", "broken", "--timeline").stdout
    healthy = invoke(path, "diagnose", "healthy")
    assert healthy.exit_code == 0 and healthy.stdout.startswith("No fault found.\n")
    assert "Not checked: odd_run." in healthy.stdout
    assert "ROLE=NAME" in invoke(path, "diagnose", "healthy", "--signal", "kl").stderr


def test_the_route_gives_the_same_as_the_call(path):
    with TestClient(create_app(path), base_url="http://localhost") as http:
        answer = http.post("/v1/rl-diagnosis:get", json={"run": "broken"}).json()
        refused = http.post("/v1/rl-diagnosis:get", json={"run": "broken", "signals": {"kl": "nope"}})
    assert answer["hasFault"] and answer["sentences"] == list(QueryClient(path).diagnose("broken").sentences)
    assert (answer["findings"][0]["check"], answer["findings"][0]["fromRlStep"]) == ("unstable_updates", f"{ONSET - 1}")
    assert refused.status_code == 400 and "lacks" in refused.json()["message"]


def test_the_report_opens_with_it_and_explain_points_to_it(path):
    with QueryClient(path) as client:
        assert "<h2>Diagnosis</h2><p>Fault (unstable_updates)" in report_of(client, "broken", episodes=0)
        assert "`diagnose`" in client.explain("broken").sentences[-1]


def test_watch_tells_the_fault(path):
    assert "Fault (unstable_updates)" in invoke(path, "watch", "broken").stdout
    assert invoke(path, "watch", "healthy", "--fail").exit_code == 0


def test_the_table_of_runs_names_the_same_checks(path):
    with QueryClient(path) as client:
        table = client.fetch_runs(include_faults=True).set_index("name")
        assert table["faults"].to_dict() == {"healthy": "", "broken": "unstable_updates"}
        assert table.loc["healthy", "unchecked"].split(", ") == client.diagnose("healthy").unchecked["check"].tolist()
        assert list(client.fetch_runs(filter='attr(sys/name) == ""', include_faults=True))[-4:] == list(table)[-4:]


def test_rewound_data_gets_no_verdict_and_an_attribute_keeps_its_column(store):
    with metrana.init("run", store=store) as run:
        run.log_attributes("faults", 7)
        for step in range(2):
            run.log_rl_episode("episode_reward", 1.0, step, episode=step, env_id="a")
    metrana.init("run", store=store, rewind_to_rl_step=0).close()
    with QueryClient(store) as client:
        table = client.fetch_runs(attributes=["faults"], include_siblings=True, include_faults=True).set_index("name")
    assert table["faults"].isna().to_dict() == {"run": False, "run.rewound-1": True}
    assert table.loc["run", "attr(faults)"] == 7


def test_a_report_counts_the_environments_of_evaluation_apart(tmp_path):
    with metrana.init("run", store=(store := tmp_path / "metrana.db")) as run:
        run.log_rl_episode("episode_reward", [1.0, 2.0], 0, episode=0, env_id=["a", "b"])
        run.log_rl_episode("episode_reward", 1.0, 0, episode=0, env_id="c", evaluation=True)
    with QueryClient(store) as client:
        assert "environments: 2, and 1 for evaluation" in report_of(client, "run")
