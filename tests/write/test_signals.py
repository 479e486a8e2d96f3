"""The signals by which terminals and schedulers end a job, or only warn it."""

import faulthandler
import os
import signal
import sys
import time

import pytest

import metrana
from metrana.write.control import control_of
from metrana.write.sending import flusher
from tests.write.stored import Counter, Stored
from tests.write.test_processes import finish, fresh, started


def begin(store):
    flusher.FLUSH_INTERVAL_SECS = 3600
    run = metrana.init("run", store=store)
    run.log_rl_environment_step("r", [1, 2], 0, episode=0)
    control_of(run).attach(Counter("total")).totals[0] = 2
    return run


def be_killed(store, number, inside_a_call):
    signal.signal(number, signal.SIG_DFL)
    control = control_of(begin(store))
    if inside_a_call:
        control.log(lambda calls: os.kill(os.getpid(), number))
    else:
        os.kill(os.getpid(), number)
    time.sleep(60)


@pytest.mark.parametrize(
    ("name", "inside_a_call"),
    [("SIGHUP", False), ("SIGUSR1", False), ("SIGUSR2", False), ("SIGXCPU", False), ("SIGTERM", True)],
)
def test_a_fatal_signal_loses_nothing_and_still_kills(file, monkeypatch, name, inside_a_call):
    monkeypatch.chdir(file.parent)  # SIGXCPU may dump core
    number = getattr(signal, name)
    assert finish(started(fresh, be_killed, file, number, inside_a_call)) == -number

    stored = Stored(file)
    assert (stored.values(), stored.points, stored.run.status) == ([1, 2], {"total": {0: 2}}, "interrupted")


def be_killed_under_a_wrapper(store):
    import gymnasium

    from metrana.integrations.gymnasium import MetranaWrapper

    flusher.FLUSH_INTERVAL_SECS = 3600
    env = MetranaWrapper(gymnasium.make("CartPole-v1"), metrana.init("run", store=store))
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    env.reset(seed=0)
    for _ in range(3):
        env.step(0)
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(60)


def test_a_wrappers_steps_are_points_to_lose(file):
    assert finish(started(fresh, be_killed_under_a_wrapper, file)) == -signal.SIGUSR1
    assert list(map(len, Stored(file).steps.values())) == [3]


def handle_and_then(store, number, ending):
    def handler(*_):
        if ending == "closes in the handler":
            run.close()
        elif ending == "exits from the handler":
            sys.exit(0)

    signal.signal(number, handler)
    run = begin(store)
    if ending == "does not close":
        return signal.raise_signal(number)
    with run:
        signal.raise_signal(number)
        if ending == "trains on":
            assert Stored(store).values() == [1, 2]
            assert Stored(store).run.status == ("interrupted" if number == signal.SIGTERM else "running")
            run.log("loss", 1)
            run.flush()
            assert Stored(store).run.status == "running"


@pytest.mark.parametrize(
    ("name", "ending", "status"),
    [
        ("SIGTERM", "trains on", "finished"),
        ("SIGTERM", "closes in the handler", "interrupted"),
        ("SIGTERM", "exits from the handler", "interrupted"),
        ("SIGTERM", "does not close", "interrupted"),
        ("SIGUSR1", "trains on", "finished"),
        ("SIGUSR1", "exits from the handler", "interrupted"),
        ("SIGUSR1", "does not close", "finished"),
    ],
)
def test_the_status_after_a_signal_that_the_program_handles(file, name, ending, status):
    assert finish(started(fresh, handle_and_then, file, getattr(signal, name), ending)) == 0
    assert (Stored(file).values(), Stored(file).run.status) == ([1, 2], status)


def survive(store):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    with open(os.devnull, "w") as nowhere:
        faulthandler.register(signal.SIGUSR1, nowhere)
        with begin(store):
            faulthandler.register(signal.SIGUSR2, nowhere)
            for number in (signal.SIGHUP, signal.SIGUSR1):
                signal.raise_signal(number)
        signal.raise_signal(signal.SIGUSR2)


def test_ignored_signals_and_handlers_in_c_are_left_alone(file):
    assert finish(started(fresh, survive, file)) == 0


def take_a_free_signal(store, after_points):
    saved = []
    with metrana.init("run", store=store, config={"lr": 0.1}) as run:
        run.log_env_attributes("a", {"mass": 1})
        assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL
        if after_points:
            run.log("loss", 1)
        if signal.getsignal(signal.SIGUSR1) in (None, signal.SIG_DFL):  # as Lightning asks
            signal.signal(signal.SIGUSR1, lambda *_: saved.append("checkpoint"))
        run.log("loss", 2)
        signal.raise_signal(signal.SIGUSR1)
    assert saved == ["checkpoint"] and signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL


@pytest.mark.parametrize("after_points", [False, True])
def test_a_library_that_takes_only_a_free_signal_gets_it(file, after_points):
    assert finish(started(fresh, take_a_free_signal, file, after_points)) == 0


def catch_only_sigterm(store):
    os.environ["METRANA_SIGNALS"] = "term"
    begin(store)
    assert callable(signal.getsignal(signal.SIGTERM)) and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


def test_the_signals_can_be_chosen(file):
    assert finish(started(fresh, catch_only_sigterm, file)) == 0
