"""A team's server on loopback: its speed against the database's own, 200 jobs while it is killed, and its memory."""

import contextlib
import itertools
import json
import os
import select
import sys
import time
import warnings
from collections.abc import Iterator
from unittest import mock

import numpy as np
import psutil

import metrana
from benchmarks import processes, real_shapes
from benchmarks.figures import Figure, digits, print_table
from benchmarks.setting import DATABASES, Setting
from metrana.query import QueryClient
from tests.support.served import ServerProcess, new_token, with_token

SECTION = "server"

_PROCESSES, _RUNS_EACH = 4, 50  # 200 processes would need 20 GB. Each run still has its own thread and connection.
_IDS = [f"env-{slot}" for slot in range(16)]
_STEPS_A_SECOND, _EPISODE_STEPS = 10, 20
_JOB_SECONDS, _DOWN_SECONDS, _KILLS = 45, 2, 2
_ROUNDS, _LASTING_RUNS, _READINGS = 600, 8, 6


def run(setting: Setting) -> None:
    with mock.patch.dict(os.environ, METRANA_SPOOL=str(setting.folder / "spool")):
        headings = ["Database", "Directly", "Through the server", "Server / directly", "The same, by CPU time"]
        print_table("`wide`, in millions of points a second", headings, (_speed(setting, one) for one in DATABASES))
        headings = ["Database", "Points", "Lost", "Repeated", "Runs", "Longest call, ms", "Longest oversleep, ms"]
        title = f"{_PROCESSES * _RUNS_EACH} runs in {_PROCESSES} processes, with the server killed {_KILLS} times"
        print_table(title, headings, (_many_jobs(setting, one) for one in DATABASES))
        rounds = max(round(_ROUNDS * setting.size / _READINGS), 1)
        headings = ["Database", *(f"{rounds * (reading + 1):,} rounds" for reading in range(_READINGS))]
        print_table(
            "The server's memory without mapped files, in MB",
            headings,
            (_memory(setting, one, rounds) for one in DATABASES),
        )


@contextlib.contextmanager
def _serving(database: str) -> Iterator[tuple[ServerProcess, str]]:
    """A server that is ready, and its URL with a writer's token."""
    token = new_token(database, "benchmark")
    with ServerProcess(database) as server:
        QueryClient(url := with_token(server.url, token)).close()
        yield server, url


def _speed(setting: Setting, database: str) -> list[object]:
    """By CPU time, the server's is added to the job's, as if the two shared one core. Postgres's is in neither."""
    direct, served = [], []
    for _ in range(setting.repeats):
        direct.append(processes.call(_log_wide, setting.new_store(database), setting.size))
        with _serving(setting.new_store(database)) as (server, url):
            before = sum((process := psutil.Process(server.process.pid)).cpu_times()[:2])
            points, seconds, cpu_seconds = processes.call(_log_wide, url, setting.size)
            served.append((points, seconds, cpu_seconds + sum(process.cpu_times()[:2]) - before))
    (directly, through), (cpu_directly, cpu_through) = (
        [Figure([one[0] / one[clock] / 1e6 for one in side]) for side in (direct, served)] for clock in (1, 2)
    )
    shares = through.median / directly.median, cpu_through.median / cpu_directly.median
    return [database, directly, through, *(f"{share:.0%}" for share in shares)]


def _log_wide(store: str, size: float) -> tuple[int, float, float]:
    """The points, and the seconds and CPU seconds until all were committed."""
    points, log = real_shapes.wide(size)
    with metrana.init("wide", store=store) as run:
        began = time.perf_counter()
        cpu_seconds = processes.cpu_seconds(lambda: (log(run), run.flush(), run.close()))
    return points, time.perf_counter() - began, cpu_seconds


def _many_jobs(setting: Setting, database: str) -> list[object]:
    store, seconds = setting.new_store(database), max(_JOB_SECONDS * setting.size, 15)
    with _serving(store) as (server, url):
        jobs = [processes.start(_log_many, url, number) for number in range(_PROCESSES)]
        for job in jobs:
            job.stdout.readline()
        for _ in range(_KILLS):
            time.sleep(seconds / (_KILLS + 1))
            server.kill()
            time.sleep(_DOWN_SECONDS)
            server.start()
        time.sleep(seconds / (_KILLS + 1))
        for job in jobs:
            job.stdin.write(b"end")
            job.stdin.flush()
        steps, calls, oversleeps = zip(*(json.loads(job.communicate()[0]) for job in jobs), strict=True)
        metrana.sync(url)
    lost = repeated = 0
    with QueryClient(store) as client:
        for number, index in itertools.product(range(_PROCESSES), range(_RUNS_EACH)):
            stored = client.fetch_rl_env_points(f"job-{number}-{index}", "reward")["value"].to_numpy()
            lost += len(np.setdiff1d(np.arange(steps[number] * len(_IDS)), stored))
            repeated += len(stored) - len(np.unique(stored))
        runs = len(client.fetch_runs(include_siblings=True))
    points = sum(steps) * _RUNS_EACH * len(_IDS)
    return [database, f"{points:,}", lost, repeated, runs, *(digits(max(one) * 1000) for one in (calls, oversleeps))]


def _log_many(url: str, number: int) -> tuple[int, float, float]:
    """Logs until its input has more. Returns the steps of each run, the longest call and the longest oversleep.

    An oversleep is a pause that the machine or the other threads cause outside any call.
    """
    warnings.simplefilter("ignore", metrana.MetranaWarning)
    runs = [metrana.init(f"job-{number}-{index}", store=url) for index in range(_RUNS_EACH)]
    print(flush=True)
    step, longest, oversleep = 0, 0.0, 0.0
    while not select.select([sys.stdin], [], [], 0)[0]:
        due = time.perf_counter() + 1 / _STEPS_A_SECOND
        for run in runs:
            began = time.perf_counter()
            _log_step(run, step)
            longest = max(longest, time.perf_counter() - began)
        step += 1
        due = max(due, time.perf_counter())
        time.sleep(max(due - time.perf_counter(), 0))
        oversleep = max(oversleep, time.perf_counter() - due)
    for run in runs:
        run.close()
    return step, longest, oversleep


def _log_step(run: metrana.Run, step: int) -> None:
    """No two points of a run have the same value."""
    values, episode = step * len(_IDS) + np.arange(len(_IDS)), step // _EPISODE_STEPS
    run.log_rl_environment_step("reward", values, episode, episode=episode, env_id=_IDS)


def _memory(setting: Setting, database: str, rounds: int) -> list[object]:
    """In a round each lasting run sends a batch, a new run opens, logs and closes, and a client makes a query."""
    with _serving(setting.new_store(database)) as (server, url), QueryClient(url) as client:
        lasting, sizes = [metrana.init(f"lasting-{index}", store=url) for index in range(_LASTING_RUNS)], []
        for step in range(rounds * _READINGS):
            for run in lasting:
                _log_step(run, step)
                run.flush()
            with metrana.init(f"brief-{step}", store=url, config={"seed": step}) as run:
                _log_step(run, 0)
            client.fetch_rl_envs(run.name, series_summaries=["reward:sum"])
            if (step + 1) % rounds == 0:
                memory = psutil.Process(server.process.pid).memory_info()
                sizes.append((memory.rss - memory.shared) / 1e6)  # SQLite maps the store's file, which grows
        for run in lasting:
            run.close()
    return [database, *(f"{size:.1f}" for size in sizes)]
