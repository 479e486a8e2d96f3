"""Real trainers and a real browser, through a team's server."""

import os
import zipfile

import numpy as np
import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from stable_baselines3 import PPO

import metrana
from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.rllib import passwords
from tests.callbacks.test_sb3 import ppo, rl_steps_of_rewards, walks
from tests.rllib.configs import built, recording, save, tiny, train
from tests.rllib.oracle import Stored, sampled_steps
from tests.server.driving import Portal
from tests.server.samples import log_update
from tests.server.test_video_playback import SEEK
from tests.support.served import ServerProcess, new_token, with_token

pytestmark = pytest.mark.usefixtures("own_spool")


@pytest.fixture
def served(team_servers, tmp_path_factory):
    return team_servers.serve(tmp_path_factory.mktemp("store") / "metrana.db")


@pytest.mark.training
@pytest.mark.usefixtures("ray_session")
def test_rllib_with_a_remote_runner_and_a_checkpoint_that_holds_no_token(served, tmp_path, monkeypatch):
    with built(tiny(recording(served, strict=True), runners=1)) as first:
        results = train(first, 1)
        checkpoint = save(first, tmp_path / "checkpoint")
        sampled = sampled_steps(results + train(first, 1))
    assert Stored(served).steps_per_rl_step() == sampled
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"mtr_" in path.read_bytes()]
    passwords._known.clear()  # as when the script has ended
    for name in [name for name in os.environ if name.startswith("METRANA_PASSWORD_")]:
        monkeypatch.delenv(name)
    while passwords._keepers:
        ray.kill(passwords._keepers.popitem()[1][1])
    second = Algorithm.from_checkpoint(checkpoint)
    try:
        with pytest.raises(metrana.MetranaStoreError, match="needs a token: set METRANA_TOKEN"):
            second.train()
        monkeypatch.setenv("METRANA_TOKEN", served.removeprefix("http://").partition("@")[0])
        results = train(second, 1)
    finally:
        second.stop()
    assert Stored(served).steps_per_rl_step() == sampled  # it had finished, so it is left as it was
    assert Stored(served, "run.resumed-1").steps_per_rl_step() == sampled_steps(results)


@pytest.mark.training
def test_sb3_rewinds_to_a_saved_model_that_holds_no_token(served, tmp_path):
    model = ppo(walks()).learn(32, callback=MetranaSB3Callback(run_name="run", store=served, strict=True))
    model.save(tmp_path / "model")
    model.learn(16, callback=MetranaSB3Callback(run_name="run", store=served, strict=True), reset_num_timesteps=False)
    callback = MetranaSB3Callback(run_name="run", store=served, rewind_to_rl_step=2, strict=True)
    PPO.load(tmp_path / "model", walks(first_seed=5)).learn(32, callback=callback, reset_num_timesteps=False)
    assert rl_steps_of_rewards(served) == [1 + step // 8 for step in range(32)]
    with zipfile.ZipFile(tmp_path / "model.zip") as saved:
        assert b"mtr_" not in saved.read("data")


@pytest.mark.slow
def test_the_portal_and_its_video_open_with_a_token_of_one_workspace(browser, tmp_path):
    database = tmp_path / "metrana.db"
    metrana.init("hidden", store=database).close()
    token = new_token(database, "alice", workspace="lab")
    with (
        ServerProcess(database) as server,
        browser.new_context() as context,
    ):
        with metrana.init("shown", store=with_token(server.url, token), workspace_name="lab") as run:
            log_update(run, 0, environments=2)
            frames = (np.full((32, 32, 3), 10 * index, np.uint8) for index in range(20))
            run.log_video("camera", frames, env_id="env-0", episode=0, fps=10)
        (portal := Portal(context.new_page(), f"{server.url}/")).open()
        portal.sign_in(token)
        portal.panel("runs").get_by_role("link", name="shown").wait_for()
        text = portal.page.inner_text("body")
        assert "shown" in text and "hidden" not in text and str(database) not in portal.page.content()
        episode = {"workspace": "lab", "run": "shown", "environment": "env-0", "episode": "0"}
        assert portal.page.evaluate(SEEK, episode) == [2, pytest.approx(1.5), pytest.approx(150, abs=4)]
