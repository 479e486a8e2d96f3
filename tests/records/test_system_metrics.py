"""System metrics: what they measure, and all that they must leave alone."""

import contextlib
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import metrana
from metrana.model.series import SystemMetric
from metrana.query import MetricFilter, QueryClient
from metrana.query.run_calls import signs_of_life
from metrana.store.lookup import find_run
from metrana.store.records.system_points import SystemPoint, SystemPoints
from metrana.write.control import control_of
from metrana.write.lifecycle import machine, system_monitor
from metrana.write.lifecycle.machine import Machine

MEMORY, GPU_MEMORY = SystemMetric.MEMORY_PERCENT.value, SystemMetric.GPU_MEMORY_PERCENT.value
GIB = 2**30


@pytest.fixture(autouse=True)
def _quick_readings(monkeypatch):
    monkeypatch.delenv("METRANA_SYSTEM_METRICS")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(system_monitor, "INTERVAL_SECS", 0.1)


def await_reading(run):
    """Until one that was taken after this call is stored."""
    writer, deadline = control_of(run).writer, time.monotonic() + 60
    for _ in range(2):
        mark = writer._buffer.mark()
        while writer._buffer.mark() == mark:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    writer.secure()


def train(run, rl_steps):
    for rl_step in rl_steps:
        run.log_rollout([1.0, 2.0], [True, True], rl_step=rl_step, time_axis=None)
        run.log("loss", 1.0)


def system_series(store, run="run"):
    with QueryClient(store) as client:
        return list(client.fetch_float_series(run, "system/*").columns)


def monitors():
    return [thread for thread in threading.enumerate() if thread.name == "metrana-system"]


def values(readings):
    return {reading.metric: reading.value for reading in readings}


def test_they_are_there_when_asked_for_and_only_then(store):
    with metrana.init("run", store=store) as run:
        train(run, range(3))
        run.log("system/fps", 60)
        await_reading(run)
    mine = ["loss", "system/fps", "total_env_steps"]
    with QueryClient(store) as client:
        assert [one.metric_name for one in client.list_metric_definitions("run")] == mine
        for everything in ("*", MetricFilter()):
            assert sorted(client.fetch_float_series("run", everything).columns) == mine
        asked = {one.metric_name for one in client.list_metric_definitions("run", prefixes="system/")}
        assert asked >= {one.value for one in SystemMetric if "gpu" not in one.value}
        readings = client.fetch_float_series("run", MEMORY, include_timestamps=True)[MEMORY]
        assert readings["value"].between(0, 100, "neither").all()
        elapsed = readings["timestamp"] - client.list_run_attributes("run")["sys/created_at"]
        assert np.allclose(readings.index.get_level_values("step"), elapsed.dt.total_seconds(), atol=2)
        assert "system/cpu" not in str(client.diagnose("run").to_dict())
        assert client.get_rl_info("run").latest_rl_step == 2
    for thread in monitors():
        thread.join(60)
    assert not monitors()


def test_they_can_be_turned_off_and_a_handle_takes_none(file, monkeypatch):
    before = set(monitors())
    with metrana.init("run", store=file, system_metrics=False):
        monkeypatch.setenv("METRANA_SYSTEM_METRICS", "0")
        with metrana.init("other", store=file):
            assert set(monitors()) <= before
    monkeypatch.delenv("METRANA_SYSTEM_METRICS")
    with metrana.init("third", store=file) as run, pickle.loads(pickle.dumps(run)) as handle:
        handle.log("loss", 1)
        assert len(set(monitors()) - before) == 1
        control_of(run).reopen()
        await_reading(run)


def test_they_are_no_sign_of_progress(store):
    with metrana.init("run", store=store, provenance=False) as run, QueryClient(store) as client:
        await_reading(run)
        assert signs_of_life(client._reader)[0]["batches"] == 0
        assert find_run(store, "run").latest_rl_step is None
        with pytest.warns(metrana.NoMatchingSeriesWarning, match="Nothing has been logged"):
            client.fetch_float_series("run", "loss")
        train(run, [0])
        control_of(run).writer.note_signal()
        run.flush()
        batches = signs_of_life(client._reader)[0]["batches"]
        await_reading(run)
        assert [signs_of_life(client._reader)[0][key] for key in ("batches", "status")] == [batches, "interrupted"]
        assert batches > 0


def test_a_second_writer_has_series_of_its_own_and_a_resume_has_not(store, monkeypatch):
    metrana.init("run", store=store).close()
    with metrana.init("run", store=store, resume_strategy="allow") as first:
        monkeypatch.setenv("RANK", "1")
        with metrana.init("run", store=store, resume_strategy="allow") as second:
            await_reading(first)
            await_reading(second)
    assert [key for key in system_series(store) if MEMORY in key] == [MEMORY, MEMORY + "{process=rank-1}"]
    with QueryClient(store) as client:
        assert client.fetch_runs(include_siblings=True)["name"].tolist() == ["run"]


def test_a_rewind_moves_those_of_later_rl_steps_and_needs_no_sibling_for_the_rest(file):
    with metrana.init("run", store=file) as run:
        train(run, range(3))
        await_reading(run)
    for rl_step, names in ((2, {"run"}), (1, {"run", "run.rewound-1"})):
        metrana.init("run", store=file, rewind_to_rl_step=rl_step, system_metrics=False).close()
        with QueryClient(file) as client:
            assert set(client.fetch_runs(include_siblings=True)["name"]) == names
    assert MEMORY in system_series(file, "run.rewound-1")


def test_they_leave_the_notice_of_a_take_over_to_the_program(file):
    old = metrana.init("run", store=file)
    train(old, range(3))
    metrana.init("run", store=file, rewind_to_rl_step=0).close()
    await_reading(old)
    await_reading(old)
    with pytest.raises(metrana.MetranaRunTakenOverError):
        old.log("loss", 1)


@pytest.mark.slow
def test_through_an_offline_folder_and_a_server(file, folder, team_servers, monkeypatch):
    for _ in range(2):
        with metrana.init("run", resume_strategy="allow") as run:
            await_reading(run)
    monkeypatch.delenv("METRANA_OFFLINE")
    metrana.sync(url := team_servers.serve(file), folder=folder)
    with metrana.init("served", store=url) as run:
        await_reading(run)
    for name in ("run", "served"):
        assert [key for key in system_series(url, name) if MEMORY in key] == [MEMORY]


CHILDREN = """
import os, sys, time
held = b"x" * (200 << 20)
for _ in range(2):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
while time.process_time() < 0.3:
    pass
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells which pages are shared")
@pytest.mark.slow
def test_children_count_and_the_pages_that_they_share_count_once():
    program = f"""
import subprocess, sys, time
from metrana.write.lifecycle.machine import Machine, SystemMetric as M
before = {{one.metric: one.value for one in Machine().read()}}
machine, began = Machine(), time.monotonic()
with subprocess.Popen([sys.executable, "-c", {CHILDREN!r}], stdin=-1, stdout=-1) as child:
    child.stdout.readline()
    secs, after = time.monotonic() - began, {{one.metric: one.value for one in machine.read()}}
print(after[M.CPU_CORES] * (time.monotonic() - began), after[M.JOB_MEMORY] * 1024, before[M.JOB_MEMORY] * 1024)
"""
    cpu_secs, after, before = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert cpu_secs >= 0.25
    assert 200 < after < before + 250


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": GIB,
                "job/memory.current": GIB,
                "job/memory.stat": f"anon 5\nactive_file {GIB // 8}\ninactive_file {GIB // 8}",
                "job/step/cpu.max": "max 100000",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/not/mounted\n2:cpu,cpuacct:/job",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": GIB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 4}",
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 50000,
                "cpu/job/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_the_limits_of_control_groups(tmp_path, membership, files):
    assert values(Machine(tmp_path).read())[SystemMetric.MEMORY_LIMIT] == psutil.virtual_memory().total / GIB
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    read = values(Machine(tmp_path).read())
    assert (read[SystemMetric.MEMORY_LIMIT], read[SystemMetric.MEMORY_PERCENT]) == (1, 75)
    assert read[SystemMetric.CPU_PERCENT] == pytest.approx(200 * read[SystemMetric.CPU_CORES])


def test_which_gpus_are_the_jobs():
    for listed, wanted in {None: [0, 1], "": [], "-1": [], "1, 3": [1], "GPU-aa": [0], "MIG-aa": []}.items():
        assert [n for n, uuid in enumerate(["GPU-aa1", "GPU-bb2"]) if machine.is_visible(n, uuid, listed)] == wanted


@pytest.mark.parametrize(
    ("metric", "percent", "minutes_ago", "status", "expected"),
    [
        (MEMORY, [60, 70, 80, 90], 0, "failed", "fault: rose from 70% to 90% in 1 minutes"),
        (GPU_MEMORY, [60, 70, 85, 99], 0, "failed", "fault: rose from 70% to 99%"),
        (MEMORY, [60, 70, 80, 90], 0, "running", "notice: filling up"),
        (MEMORY, [97, 97, 97, 97], 0, "failed", "notice: was 97%"),
        (MEMORY, [60, 70, 80, 90], 0, "finished", None),
        (MEMORY, [60, 70, 80, 90], 10, "failed", None),
        (MEMORY, [20, 30, 40, 50], 0, "failed", None),
        (MEMORY, [20, 85, 85, 85], 0, "running", None),
        (GPU_MEMORY, [98, 98, 98, 98], 0, "failed", None),
    ],
)
def test_diagnose_names_memory_only_where_it_is_the_cause(file, metric, percent, minutes_ago, status, expected):
    run = metrana.init("run", store=file, system_metrics=False)
    train(run, range(3))
    began = int(time.time() * 1000) - 90_000 - 60_000 * minutes_ago
    points = [SystemPoint(metric, "{}", 30 * n, 2, began + 30_000 * n, 1, value) for n, value in enumerate(percent)]
    control_of(run).log(lambda calls: calls.add([(SystemPoints, 1, point) for point in points]))
    run.flush() if status == "running" else run.close(status)
    with QueryClient(file) as client:
        findings = client.diagnose("run").findings.query("check == 'memory'")
    assert len(findings) == bool(expected)
    for row in findings.itertuples():
        severity, words = expected.split(": ")
        assert (row.severity, row.subject, row.from_rl_step) == (severity, metric, 2)
        assert words in row.text


def test_an_allocation_that_fails_is_a_fault_until_the_run_is_resumed(store):
    for name, size in (("starved", 2**60), ("other", -1)):
        with contextlib.suppress(MemoryError, ValueError), metrana.init(name, store=store, system_metrics=False):
            np.empty(size, np.uint8)
    with QueryClient(store) as client:
        assert str(client.diagnose("starved")).startswith("Fault (memory): The run ran out of memory")
        assert not client.diagnose("other").has_fault
        with metrana.init("starved", store=store, resume_strategy="allow", system_metrics=False):
            assert not client.diagnose("starved").has_fault
