import numpy as np
import pandas as pd
import pytest

import tests.support.ray_session  # noqa: F401  (Phantom imports Ray)
from metrana.transfer import Transferred, export_runs, import_frame, import_path
from tests.transfer.support import env_points

pytestmark = pytest.mark.legacy


@pytest.mark.parametrize("name", ["run.csv", "run.parquet"])
def test_a_run_goes_out_and_back_in_with_the_oldest_libraries(tmp_path, name):
    frame = pd.DataFrame({"env": ["=a", "b"], "episode": 0, "env_step": 3, "timestamp": 1.7e9, "reward": [0.1, np.inf]})
    import_frame(frame, "run", store=tmp_path / "a.db")
    export_runs("run", tmp_path / name, store=tmp_path / "a.db")
    assert import_path(tmp_path / name, store=tmp_path / "b.db") == [Transferred("run", 2)]
    assert env_points(tmp_path / "b.db", "run", "reward", "ENVIRONMENT_STEP") == [
        ("=a", 0, 0, 0.1),
        ("b", 0, 0, np.inf),
    ]


@pytest.mark.parametrize("human_readable", [False, True])
def test_the_real_telemetry_loggers_file_holds_what_the_environment_returned(tmp_path, monkeypatch, human_readable):
    pytest.importorskip("phantom")
    from phantom.telemetry import logger

    from tests.legacy.phantom_envs import load_supply_chain

    example = load_supply_chain()
    env, rewards, stocks = example.SupplyChainEnv(), [], []
    # Phantom has one logger for the whole process.
    monkeypatch.setattr(logger, "__dict__", dict(vars(logger)))
    logger.configure_file_logging(tmp_path / "shop.json", human_readable=human_readable, metrics=example.metrics)
    for episode in range(2):
        env.reset()
        for index in range(env.num_steps):
            step = env.step({"SHOP": np.array([7.0])})
            rewards.append((episode, index, step.rewards["SHOP"]))
            stocks.append((episode, index, env.agents["SHOP"].stock))

    import_path(tmp_path / "shop.json", store=tmp_path / "a.db")

    for metric, expected in (("reward", rewards), ("SHOP/stock", stocks)):
        assert (
            env_points(tmp_path / "a.db", "shop", metric, "ENVIRONMENT_STEP", ["episode", "env_step", "value"])
            == expected
        )
    returns = [pytest.approx(sum(value for at, _, value in rewards if at == episode)) for episode in range(2)]
    assert [value for (value,) in env_points(tmp_path / "a.db", "shop", "episode_reward", columns=["value"])] == returns
