import re

import pytest

from metrana.query import QueryClient


@pytest.mark.training
def test_one_call_finds_the_planted_fault(tmp_path, monkeypatch, capsys):
    from examples import find_the_bug

    monkeypatch.chdir(tmp_path)
    find_the_bug.train("ppo")
    with QueryClient() as client:
        found = find_the_bug.investigate(client, "ppo")

    assert found.at.from_rl_step == find_the_bug.LAST_HEALTHY_UPDATE + 1
    (condition,) = found.findings["condition"]
    assert abs(float(re.fullmatch(r"attr\(temperature\) < (\S+)", condition)[1])) < 1
    assert f"the sensor is wrong from step {find_the_bug.FREEZES_AT_STEP}." in capsys.readouterr().out
    assert len(list(tmp_path.glob("tutorial-*.png"))) == 2
