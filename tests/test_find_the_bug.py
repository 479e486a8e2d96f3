import re

import pytest

from metrana.query import QueryClient


@pytest.mark.training
def test_the_planted_environments_are_the_ones_found(tmp_path, monkeypatch, capsys):
    from examples import find_the_bug

    monkeypatch.chdir(tmp_path)
    find_the_bug.train("ppo")
    with QueryClient() as client:
        find_the_bug.investigate(client, "ppo")

    printed = capsys.readouterr().out
    planted = {f"env-{slot}" for slot in find_the_bug.PLANTED}
    assert set(re.search(r"Suspects: (.+)", printed)[1].split()) == planted
    assert re.search(r"In (\S+), episode \d+, the sensor is wrong from step 25\.", printed)[1] in planted
    assert len(list(tmp_path.glob("tutorial-*.png"))) == 3
