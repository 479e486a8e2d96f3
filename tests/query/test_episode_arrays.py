"""Episodes read as arrays: each value exactly as logged, however the reading is cut up."""

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient, RLStepRange
from metrana.store.episodes import episode_values
from tests.query.test_growth import instructions

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")


def test_floats_of_every_size_come_back_bit_for_bit(store):
    powers = 2.0 ** np.array([*range(-70, 70), -1074, -1022, 1023])
    beside = np.concatenate([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), powers * 0.7, [np.inf]])
    values = np.concatenate([beside, -beside[beside > 0]])
    ids = [f"env-{slot:04}" for slot in range(len(values))]
    with metrana.init("run", store=store) as run:
        run.log_env_attributes(ids, {"any": values, "never_zero": np.where(values == 0, 1, values)}, 0)
        run.log_rl_episode({"return": values, "b": -values, "c": values * np.nan}, None, 0, episode=0, env_id=ids)
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes("run", attributes=["any", "never_zero"], series_summaries="return:max")
        together = client.fetch_rl_episodes("run", series_summaries=["return:max", "b:max", "c:max"])
    assert together["return:max"].equals(frame["return:max"]) and together["c:max"].isna().all()
    np.testing.assert_array_equal(together["b:max"], -frame["return:max"])
    assert frame["any"].to_numpy().tobytes() == values.tobytes()
    np.testing.assert_array_equal(frame["never_zero"], np.where(values == 0, 1, values))
    np.testing.assert_array_equal(frame["return:max"], np.where(np.isfinite(values), values, np.nan))


def test_a_number_that_needs_its_text_may_come_in_any_part(store, monkeypatch):
    monkeypatch.setattr(episode_values, "VALUES_AT_A_TIME", 30)
    logged = {"seed": [*range(30), 2**53 + 1, *range(9)], "offset": [1.5] * 20 + [-0.0, 0.0] + [2.5] * 18}
    with metrana.init("run", store=store) as run:
        for episode in range(40):
            run.log_env_attributes("a", {path: values[episode] for path, values in logged.items()}, episode)
            run.log_rl_episode("return", 1, episode, episode=episode, env_id="a")
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes("run", attributes=list(logged))
    assert repr(frame[list(logged)].to_dict("list")) == repr(logged)


def test_the_latest_episodes_are_no_more_work_on_a_longer_run(tmp_path):
    def latest(client, name):
        return client.fetch_rl_episodes(name, ended_in=RLStepRange(10 * int(name) - 50), series_summaries="return:sum")

    for count in (100, 1000):
        with metrana.init(str(count), store=tmp_path / "m.db") as run:
            for episode in range(count):
                run.log_rl_episode("return", [1, 2], 10 * episode + episode**2 % 7, episode=episode, env_id=["a", "b"])
    with QueryClient(tmp_path / "m.db") as client:
        assert instructions(client, latest, "1000") <= 1.2 * instructions(client, latest, "100")
