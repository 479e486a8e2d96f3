"""A server that goes away between a resumed run's `init` and its first logging call."""

import numpy as np
import pytest

import metrana
from metrana.write.sending import resumption
from tests.support.served import ServerProcess, new_token, with_token
from tests.write.stored import Stored, run_names


def log(run, rl_step):
    rewards = np.full((3, 2), rl_step + 1.0)
    run.log_rollout(rewards, [[False, True], [True, False], [False, False]], rl_step=rl_step, time_axis=0)
    run.log_rl_environment_step("heat", rl_step, rl_step, episode=0, env_id="by-hand")
    run.log_rl_episode("won", rl_step, rl_step, env_id="by-hand")
    run.log("loss", rl_step)


def contents(store, name):
    stored = Stored(store, name)
    return stored.steps, stored.episodes, stored.points


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cannot write to the store")
def test_its_points_follow_the_stored_ones_with_no_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setattr(resumption, "OUTAGE_PATIENCE_SECS", 0)  # a call that would have waited now warns, or raises
    database = str(tmp_path / "team.db")
    token = new_token(database, "ada")
    with ServerProcess(database) as server:
        url = with_token(server.url, token)
        for name, rl_step in (("calm", 0), ("calm", 1), ("cut", 0)):
            with metrana.init(name, store=url, resume_strategy="allow") as run:
                log(run, rl_step)
        with metrana.init("cut", store=url, resume_strategy="allow") as run:
            server.kill()
            log(run, 1)
            server.start()
            run.flush()
    assert sorted(run_names(database)) == ["calm", "cut"]
    assert contents(database, "cut") == contents(database, "calm")
