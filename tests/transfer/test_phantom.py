import json

import pytest

from metrana import MetranaWarning
from metrana.transfer import Transferred, import_path
from tests.transfer.support import env_points, refused, write

RESET = {"messages": [], "metrics": [], "observations": {"shop": [0.0]}}


def telemetry(episodes, indent):
    def step(rewards, stock):
        metrics = {"stock": stock, "prices": [1.0, stock], "stage": "sell"}
        return {"messages": [], "rewards": rewards, "infos": {"shop": {"sold": stock}}, "metrics": metrics}

    records = (
        {
            "start": "2024-01-02 03:04:05.678900",
            "steps": [RESET, step({"shop": 1.5}, n), step({"shop": 2, "bank": -1}, 9)],
        }
        for n in range(episodes)
    )
    return "".join(json.dumps(record, indent=indent) + "\n" for record in records)


@pytest.mark.filterwarnings("ignore:.*not numbers")
@pytest.mark.parametrize("indent", [None, 2])
def test_rewards_infos_and_metrics_of_a_file_that_is_cut_and_then_grows(database, tmp_path, tiny_chunks, indent):
    path = write(tmp_path / "market.json", telemetry(2, indent)[:-40])
    with pytest.warns(MetranaWarning) as caught:
        assert import_path(path, store=database) == [Transferred("market", 14)]
    assert ["cut off" in str(caught[0].message), "'stage'" in str(caught[1].message)] == [True, True]
    assert import_path(write(path, telemetry(2, indent)), store=database) == [Transferred("market", 14)]

    def steps(metric):
        return env_points(database, "market", metric, "ENVIRONMENT_STEP", ["series", "episode", "env_step", "value"])

    assert steps("reward") == [
        *(("reward{agent=bank}", episode, 1, -1) for episode in (0, 1)),
        *(("reward{agent=shop}", episode, step, (1.5, 2)[step]) for episode in (0, 1) for step in (0, 1)),
    ]
    for metric in ("stock", "prices/1", "info/sold"):
        assert [row[1:] for row in steps(metric)] == [(0, 0, 0), (0, 1, 9), (1, 0, 1), (1, 1, 9)]
    assert env_points(database, "market", "episode_reward", columns=["value"]) == [(-1,), (-1,), (3.5,), (3.5,)]
    assert env_points(database, "market", "episode_length") == [("market", 0, 0, 2), ("market", 1, 1, 2)]


@pytest.mark.filterwarnings("ignore:.*not numbers")
@pytest.mark.parametrize(
    "start", ["15/03/2024 10:00:00 UTC", "March 15, 2024 10:00 GMT", 1710496800, "04/03/2024", "soon"]
)
def test_a_start_in_another_form_is_read_or_refused(database, tmp_path, start):
    path = write(
        tmp_path / "market.json", telemetry(1, None).replace('"2024-01-02 03:04:05.678900"', json.dumps(start))
    )
    if start in ("04/03/2024", "soon"):
        with refused(database, f"line 1: its start, '{start}', is not a clear time"):
            import_path(path, store=database)
        return
    import_path(path, store=database)
    [(time,)] = env_points(database, "market", "episode_length", columns=["timestamp"])
    assert time.timestamp() == 1710496800
