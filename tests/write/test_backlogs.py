"""What a training loop leaves for the writer to pick up, and how the writer treats the training thread."""

import gc
import pickle
import sys
import types

import pytest

import metrana
from metrana.write.control import control_of
from metrana.write.sending import pace
from metrana.write.sending.flusher import short_switch_interval
from tests.write.stored import Counter, Stored, wait_until


class Endings(list):
    def drain(self, calls, ending):
        self.append(ending)


def test_an_idle_writer_drains_its_backlogs_and_shows_life(file, monkeypatch):
    monkeypatch.setattr("metrana.write.sending.flusher.FLUSH_INTERVAL_SECS", 0.01)
    monkeypatch.setattr("metrana.write.sending.sender.HEARTBEAT_SECS", 0.01)
    control = control_of(metrana.init("run", store=file))
    control.attach(Counter("total")).totals[3] = 7

    wait_until(lambda: Stored(file).points == {"total": {3: 7}})
    before = Stored(file).run.heartbeat_at
    wait_until(lambda: Stored(file).run.heartbeat_at > before)


def test_reads_flushes_and_closes_drain_the_backlogs(file, only_explicit_flushes):
    run = metrana.init("run", store=file)
    control = control_of(run)
    totals, endings = control.attach(Counter("total")).totals, control.attach(Endings())
    totals[0] = 1
    assert run.get_last_step("total") == 0
    totals.update({0: 2, 1: 3})
    run.flush()
    assert Stored(file).points == {"total": {0: 2, 1: 3}}
    control.reopen()
    totals[2] = 4
    run.close()

    assert Stored(file).points == {"total": {0: 2, 1: 3, 2: 4}}
    assert endings == [False, False, True, True]


def test_a_dropped_handle_drains_its_backlogs(file, only_explicit_flushes):
    handle = pickle.loads(pickle.dumps(metrana.init("run", store=file)))
    control_of(handle).attach(Counter("total")).totals[0] = 1
    del handle
    gc.collect()
    wait_until(lambda: Stored(file).points == {"total": {0: 1}})


def test_a_backlogs_fault_warns_once_and_costs_no_other(file, only_explicit_flushes):
    with metrana.init("run", store=file) as run, pytest.warns(metrana.MetranaWarning, match="step") as caught:
        bad, good = (control_of(run).attach(Counter(name)).totals for name in ("bad", "good"))
        for step in range(2):
            bad[-1] = good[step] = 1
            run.flush()
    assert (len(caught), Stored(file).points) == (1, {"good": {0: 1, 1: 1}})


@pytest.mark.parametrize(("setting", "changes"), [("", True), ("1", False)])
def test_the_switch_interval_can_be_kept(monkeypatch, setting, changes):
    monkeypatch.setenv("METRANA_KEEP_SWITCH_INTERVAL", setting)
    with short_switch_interval():
        assert (sys.getswitchinterval() < 0.001) == changes


@pytest.mark.parametrize(("seconds_between_waits", "warnings"), [(1, 1), (100, 0)])
def test_outrunning_the_store_is_said_once_with_the_rate(monkeypatch, seconds_between_waits, warnings):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    watch, said = pace.Pace(), []
    for batch in range(20):
        clock.now += seconds_between_waits + 1
        said += filter(None, [watch.waited(clock.now - 1, 1000 * batch)])
    assert len(said) == warnings
    assert all("500 points a second" in message and "step_every" in message for message in said)


def test_a_loop_that_keeps_waiting_is_told(file, monkeypatch):
    monkeypatch.setattr("metrana.write.sending.writer.WAKE_WEIGHT", 1)
    monkeypatch.setattr("metrana.write.sending.writer.MAX_WEIGHT", 1)
    monkeypatch.setattr(pace, "_WINDOW_SECS", 0)
    with metrana.init("run", store=file) as run, pytest.warns(metrana.MetranaWarning, match="faster than") as caught:
        for step in range(10):
            run.log("loss", step)
    assert len(caught) == 1
