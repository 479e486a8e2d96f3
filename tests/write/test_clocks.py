"""Writers on hosts whose clocks differ are ordered by the store."""

import contextlib
import pickle
import time

import pytest

import metrana
from metrana.store.location import StoreLocation
from metrana.store.lookup import find_run
from tests.write.stored import Stored, run_names

SKEWS = pytest.mark.parametrize("seconds", [-3600, 3600], ids=["behind", "ahead"])


@pytest.fixture
def clock_off_by(monkeypatch):
    @contextlib.contextmanager
    def shifted(seconds):
        true = time.time_ns
        with monkeypatch.context() as patch:
            for name in ("time.time_ns", "metrana.write.calls.state.time_ns"):
                patch.setattr(name, lambda: true() + seconds * 10**9)
            yield

    return shifted


def log_turn(run, turn):
    run.log_rl_environment_step("r", turn, turn, episode=0)
    run.log("best", turn, step=0)
    run.log_attributes("turn", turn)
    run.log_env_attributes("default", {"turn": turn}, episode=0)
    (run.remove_tags if turn % 2 else run.add_tags)("even")
    run.flush()


def assert_turns(store, count):
    stored, last = Stored(store), count - 1
    assert (stored.values(), run_names(store)) == (list(range(count)), ["run"])
    assert (stored.points, stored.environment_attributes("default", 0)) == ({"best": {0: last}}, {"turn": last})
    assert stored.attributes == {"turn": last, "sys/tags": set() if last % 2 else {"even"}}


@SKEWS
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "killed"])
def test_each_resume_follows_the_last(store, clock_off_by, only_explicit_flushes, seconds, closes):
    for turn in range(3):
        with clock_off_by(seconds if turn == 1 else 0):
            run = metrana.init("run", store=store, resume_strategy="allow")
            log_turn(run, turn)
            if closes:
                run.close()
        assert_turns(store, turn + 1)


@SKEWS
def test_a_handle_follows_its_run(run, store, clock_off_by, only_explicit_flushes, seconds):
    log_turn(run, 0)
    for turn in (1, 2):
        with clock_off_by(seconds if turn == 1 else 0), pickle.loads(pickle.dumps(run)) as handle:
            log_turn(handle, turn)
        assert_turns(store, turn + 1)


@SKEWS
def test_a_clock_that_jumps_under_a_writer(run, store, clock_off_by, only_explicit_flushes, seconds):
    log_turn(run, 0)
    with clock_off_by(seconds):
        log_turn(run, 1)
    log_turn(run, 2)
    run.close()
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        log_turn(run, 3)
    assert_turns(store, 4)


@SKEWS
def test_life_is_by_the_databases_clock_and_timestamps_by_the_writers(store, clock_off_by, seconds):
    before = time.time()
    with clock_off_by(seconds):
        run = metrana.init("run", store=store)
        run.log("loss", 1)
        run.flush()
        assert find_run(store, "run").status == "running"

    stored, is_local = Stored(store), StoreLocation.of(store).path is not None
    assert stored.timestamps["loss"][0] / 1000 - before == pytest.approx(seconds, abs=600)
    assert stored.run.heartbeat_at / 1000 - before == pytest.approx(seconds * is_local, abs=600)
