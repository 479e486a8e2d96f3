"""The last calls that an adapter leaves with a run."""

import subprocess
import sys

import pytest

import metrana
from metrana.write.control import control_of
from tests.support.whole_episodes import run_series

UNCLOSED = """
import sys, metrana
from metrana.write.control import control_of

for name in ("faulty", "run"):
    run = metrana.init(name, store=sys.argv[1])
    control_of(run).before_close(lambda run=run: run.log("last", 1 / (run.name == "run")))
"""


def test_each_is_called_once_and_a_fault_costs_no_other(tmp_path):
    run = metrana.init("run", store=tmp_path / "metrana.db")

    def last():
        run.log("last", 7)

    for callback in (lambda: 1 / 0, last, last):
        control_of(run).before_close(callback)
    with pytest.raises(ZeroDivisionError):
        run.close()
    run.close()
    assert run.closed
    assert run_series(tmp_path / "metrana.db", "last") == {0: 7}


def test_they_are_called_at_exit(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNCLOSED, tmp_path / "metrana.db"], capture_output=True, text=True)
    assert "ZeroDivisionError" in done.stderr
    assert run_series(tmp_path / "metrana.db", "last") == {0: 1}
