import json
import threading

import numpy as np
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

import metrana
from metrana.cli import main
from metrana.explain.watching import Watcher
from metrana.query import QueryClient
from metrana.server import create_app
from tests.explain import runs


def invoke(store, *arguments):
    return CliRunner().invoke(main, [*arguments, "--store", store], catch_exceptions=False)


def test_the_command_gives_the_same_as_the_call(walker_store, found, tmp_path):
    assert invoke(walker_store, "explain", "walker", "--plot", str(tmp_path / "why.png")).stdout == f"{found}\n"
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(invoke(walker_store, "explain", "walker", "--format", "json").stdout) == found.to_dict()
    assert invoke(walker_store, "explain", "walker", "--at", "15:20").stdout.startswith("Nothing stands out")
    (change,) = json.loads(invoke(walker_store, "changes", "walker", "--format", "json").stdout)
    assert (change["kind"], change["condition"]) == ("dip", found.findings["condition"][0])


@pytest.mark.filterwarnings("ignore::metrana.query.NonFiniteWarning")
def test_the_routes_give_the_same_as_the_call(walker_store, found):
    with TestClient(create_app(walker_store), base_url="http://localhost") as http:
        answer = http.post("/v1/rl-explanation:get", json={"run": "walker"}).json()
        (change,) = http.post("/v1/rl-changes:list", json={"run": "walker"}).json()["changes"]
        early = http.post("/v1/rl-explanation:get", json={"run": "walker", "at": {"toStep": "1"}}).json()
        refused = http.post("/v1/rl-explanation:get", json={"run": "walker", "series": "nope"})
    assert (answer["sentences"], answer["at"]) == (list(found.sentences), {"fromStep": "28", "toStep": "31"})
    assert answer["findings"][0]["pValue"] == found.findings["p_value"][0]
    assert (change["fromRlStep"], change["toRlStep"], change["verdict"]) == ("28", "31", "explained")
    assert (early["verdict"], early["findings"]) == ("too_little_data", [])
    assert refused.status_code == 400 and "no series matches" in refused.json()["message"]


def test_a_watcher_tells_each_thing_once(store):
    def shift(step):
        slots = np.arange(len(runs.IDS))
        return -5 * (slots < 3) * (step >= 20) - 5 * (slots == 40) * (36 <= step < 42)

    told = {}
    with metrana.init("live", store=store) as run, QueryClient(store) as client:
        watcher = Watcher(client._reader, "live", "episode_reward", None, 200_000)
        assert watcher.look(is_live=True) == [] and watcher.missing
        for step in range(0, 48, 4):
            runs.returns(run, shift, steps=range(step, step + 4))
            run.log("loss", np.nan if step >= 28 else 1.0, step=step)
            run.flush()
            told |= {news.text: (step, news.is_fatal) for news in watcher.look(is_live=True)}
    assert list(told.values())[:3] == [(20, False), (28, True), (28, True)]
    assert list(told.values())[3:] in ([(36, False)], [(40, False)])
    fall, nan, lasted, dip = told
    assert "env-0, env-1 and env-2" in fall and nan == "loss was first NaN at step 28." and "env-40" in dip
    assert lasted == "The fall in episodes of env-0, env-1 and env-2 has lasted through RL steps 20-30."


@pytest.mark.parametrize(
    ("own_step", "loss_fails_at", "first", "rl_step"),
    [
        (lambda step: 1000 * step, 29, "loss was first NaN at step 29000 (RL step 29).", 29),
        (lambda step: step // 4, 36, "speed was first NaN in env-0, episode 31 (RL step 31).", 31),
    ],
    ids=["frames", "evaluations"],
)
def test_the_first_nan_is_that_of_the_earliest_rl_step(tmp_path, own_step, loss_fails_at, first, rl_step):
    """Whatever a run-level series' own steps count."""
    path = str(tmp_path / "metrana.db")
    with metrana.init("run", store=path) as run:
        for step in range(runs.STEPS):
            runs.returns(run, lambda step: -5 * (step >= 29), steps=[step])
            run.log_rl_episode("speed", np.nan if step >= 31 else 1.0, rl_step=step, episode=step, env_id="env-0")
            run.log("loss", np.nan if step >= loss_fails_at else 1.0, step=own_step(step))
    with QueryClient(path) as client:
        news = Watcher(client._reader, "run", "episode_reward", None, 200_000).look(is_live=False)
        symptoms = client.explain("run").symptoms
    assert news[0].text == first
    assert symptoms[symptoms["kind"] == "non_finite"][["text", "rl_step"]].values.tolist() == [[first, rl_step]]


@pytest.mark.parametrize(("fall", "flags", "status"), [(5, ["--fail"], 3), (5, [], 0), (0, ["--fail"], 0)])
def test_watch_follows_a_run_to_its_end_or_its_fall(tmp_path, fall, flags, status):
    store = str(tmp_path / "metrana.db")

    def train():
        with metrana.init("live", store=store) as run:
            for step in range(30):
                runs.returns(run, lambda step: -fall * (step >= 20), steps=[step])
                run.flush()

    trainer = threading.Thread(target=train)
    trainer.start()
    result = invoke(store, "watch", "live", "--wait", "60", "--interval", "0.1", *flags)
    trainer.join()
    assert result.exit_code == status, result.output
    assert result.stdout.count("The mean episode_reward fell") == bool(fall)


@pytest.mark.parametrize(("status", "code"), [("finished", 0), ("interrupted", 0), ("failed", 3)])
def test_watch_fails_for_a_run_that_died_and_not_for_a_dip_that_passed(tmp_path, status, code):
    store = str(tmp_path / "metrana.db")
    run = metrana.init("over", store=store)
    runs.returns(run, lambda step: -5 * (step in runs.DIP))
    run.close(status)
    result = invoke(store, "watch", "over", "--fail")
    assert result.exit_code == code and "The mean came back" in result.stdout and status in result.stderr


def test_watch_fails_for_a_run_that_died_before_its_first_episode(tmp_path):
    store = str(tmp_path / "metrana.db")
    metrana.init("over", store=store).close("failed")
    assert invoke(store, "watch", "over", "--fail").exit_code == 3


def test_watch_refuses_an_unknown_run_or_series(walker_store):
    for arguments in (["walke"], ["walker", "episode_rewards"]):
        result = invoke(walker_store, "watch", *arguments)
        assert result.exit_code == 1 and "Did you mean" in result.stderr
