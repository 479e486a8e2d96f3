"""Real processes that exit, are signalled, fork and race."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import pytest

import metrana
from metrana.store.formats.revisions import NoStoreError
from metrana.write.sending import flusher
from tests.write.processes import run_script
from tests.write.stored import Stored, run_names, wait_until

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("METRANA_TEST_KILLS", "4"))  # the long form takes 200
IDS = ["a", "b", "c"]

# Its children start in milliseconds, from a process that has no threads and no frameworks.
fresh = multiprocessing.get_context("forkserver")
fresh.set_forkserver_preload(
    ["metrana", "alembic.command", "psycopg", "pytest", "sqlalchemy.dialects.postgresql.psycopg"]
)


def finish(process):
    """Its exit code, or None if it had to be killed so as not to slow the tests that follow."""
    process.join(300)
    exitcode = process.exitcode
    process.kill()
    return exitcode


def started(context, target, *arguments):
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


@pytest.mark.parametrize(
    ("ending", "returncode", "status"),
    [
        ("pass", 0, "finished"),
        ("raise KeyError", 1, "failed"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT, "interrupted"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, "interrupted"),
    ],
    ids=["exit", "exception", "Ctrl-C", "SIGTERM"],
)
def test_an_unclosed_run_loses_nothing(file, ending, returncode, status):
    script = f"""
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        metrana.init("run", store=store)
        metrana.log_rl_environment_step("r", [1, 2, 3], 0, episode=0)
        {ending}
    """
    run_script(script, file, returncode)
    assert (Stored(file).values(), Stored(file).run.status) == ([1, 2, 3], status)


def log_until_told_to_stop(store, counter, handler):
    def last_words(*_):
        run.log("goodbye", 1)
        sys.exit(7)

    # Python drops a signal handler's exception inside a weak reference's callback, and a collection runs those.
    gc.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if handler:
        signal.signal(signal.SIGTERM, last_words)
    run = metrana.init("run", store=store)
    while True:
        run.log_rl_environment_step("r", counter.value, 0, episode=0)
        counter.value += 1


@pytest.mark.parametrize(
    ("number", "handler", "exitcode"),
    [(signal.SIGTERM, False, -signal.SIGTERM), (signal.SIGTERM, True, 7), (signal.SIGINT, False, 1)],
    ids=["SIGTERM", "SIGTERM with a handler", "Ctrl-C"],
)
def test_a_signal_in_the_middle_of_logging_loses_nothing(store, number, handler, exitcode):
    counter = fresh.RawValue("q")
    process = started(fresh, log_until_told_to_stop, store, counter, handler)
    wait_until(lambda: counter.value > 1000)
    os.kill(process.pid, number)

    assert finish(process) == exitcode
    stored = Stored(store)
    assert stored.values() in (list(range(counter.value)), list(range(counter.value + 1)))
    assert (stored.run.status, stored.points) == ("interrupted", {"goodbye": {0: 1}} if handler else {})


def log_until_killed(store, name, logged, flushed, interval, flush_every):
    flusher.FLUSH_INTERVAL_SECS = interval
    run = metrana.init(name, store=store, resume_strategy="allow")
    last = run.get_last_step("clock")
    for step in range(0 if last is None else last + 1, 10**9):
        values = np.full(3, step)
        run.log_rl_environment_step({"r": values, "twin": -values}, rl_step=step // 8, episode=step // 50, env_id=IDS)
        run.log("clock", step, step=step)
        logged.value = step + 1
        if step % flush_every == 0:
            run.flush()
            flushed.value = step + 1
        time.sleep(0.0002)


def test_kill_9_leaves_a_gap_free_prefix_and_a_resume_takes_over(store):
    rng = random.Random(0)
    for kill in range(KILLS):
        name = f"run-{kill // 8}"
        logged, flushed = fresh.RawValue("q"), fresh.RawValue("q")
        # Frequent flushes make it likely that the kill falls inside a transaction.
        process = started(fresh, log_until_killed, store, name, logged, flushed, 0.005, rng.choice([3, 50]))
        wait_until(lambda flushed=flushed, process=process: flushed.value or not process.is_alive())
        time.sleep(rng.random() * 0.15)
        process.kill()
        assert finish(process) == -signal.SIGKILL

        stored = Stored(store, name)
        count = len(stored.values("r", "a"))
        assert flushed.value <= count <= logged.value + 1
        for environment in IDS:
            assert stored.steps["r", environment] == [(n // 50, n % 50, n // 8, n) for n in range(count)]
            assert stored.values("twin", environment) == [-n for n in range(count)]
        assert list(stored.points["clock"]) in (list(range(count)), list(range(count - 1)))
        if len(stored.points["clock"]) < count:
            # Killed between a step's two calls: tell the next process where its environments stand.
            with metrana.init(name, store=store, resume_strategy="allow") as run:
                run.log("clock", count - 1)
    assert run_names(store) == sorted({f"run-{kill // 8}" for kill in range(KILLS)})


def log_as_child(run, name):
    run.log_rl_environment_step("r", [1, 2], 0, episode=0, env_id=name)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_children_log_with_no_close_and_leave_their_parents_buffer_alone(only_explicit_flushes, run, store):
    run.log_rl_environment_step("r", 1, 0, episode=0)
    run.flush()
    run.log_rl_environment_step("r", 2, 0, episode=0)
    methods = ["fork", "spawn", "forkserver"]
    children = [started(multiprocessing.get_context(method), log_as_child, run, method) for method in methods]
    assert [finish(child) for child in children] == [0, 0, 0]
    assert (Stored(store).values(), Stored(store).run.status) == ([1], "running")
    run.close()

    stored = Stored(store)
    assert [stored.values("r", name) for name in ["default", *methods]] == [[1, 2]] * 4


def create_and_write(store, barrier, rank):
    barrier.wait()
    with metrana.init("run", store=store, resume_strategy="allow", tags=[str(rank)]) as run:
        for k in range(5):
            run.log_rl_environment_step({"r": [k] * 10, "twin": [k] * 10}, rl_step=k, episode=k, env_id=str(rank))
            run.flush()


def test_16_processes_create_and_write_one_store_beside_a_reader(store):
    barrier = fresh.Barrier(16)
    processes = [started(fresh, create_and_write, store, barrier, rank) for rank in range(16)]
    names = []
    while any(process.is_alive() for process in processes):
        try:
            names = run_names(store)
        except NoStoreError:
            assert not names
        if names:
            stored = Stored(store)
            assert all(stored.values("r", str(rank)) == stored.values("twin", str(rank)) for rank in range(16))
        time.sleep(0.01)

    assert [finish(process) for process in processes] == [0] * 16
    stored = Stored(store)
    assert all(stored.values("r", str(rank)) == np.repeat(range(5), 10).tolist() for rank in range(16))
    assert stored.attributes == {"sys/tags": {str(rank) for rank in range(16)}}
    assert (run_names(store), stored.run.status) == (["run"], "finished")
