"""What logging costs besides time: bytes on disk, memory, and throughput beside a busy thread."""

import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import psutil

import metrana
from benchmarks import product
from benchmarks.figures import Figure, digits, print_table, ratio
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import Shape, Workload

_STEPS_PER_FLUSH = 100


def run(setting: Setting) -> None:
    headings = ["Shape", *DATABASES, "SQLite, flushed every 100 steps"]
    print_table("Bytes a point, with timestamps", headings, _sizes(setting))
    headings = ["Shape", "Idle", "Beside a busy thread", "Busy / idle"]
    print_table("The flusher's throughput, in million points a second", headings, _contention(setting))
    headings = ["Shape", f"{setting.points // 2:,} points", f"{setting.points * 5:,} points"]
    print_table("The writer's peak memory beyond its start, in MB", headings, _memory(setting))


def _sizes(setting: Setting) -> Iterator[list[object]]:
    def size(database: str, workload: Workload, steps_per_flush: int | None) -> str:
        store = setting.new_store(database)
        product.write(store, workload, lambda run, workload: product.log_timed(run, workload, steps_per_flush))
        return digits(product.stored_bytes(store) / workload.points)

    for shape in setting.shapes:
        workload, paced = (
            Workload(shape, setting.points),
            Workload(shape, min(setting.points, 200_000 * shape.environments)),
        )
        sizes = [size(database, workload, None) for database in DATABASES]
        yield [f"`{shape.name}`", *sizes, size("SQLite", paced, _STEPS_PER_FLUSH)]


def _contention(setting: Setting) -> Iterator[list[object]]:
    def throughput(workload: Workload) -> float:
        with metrana.init(store=setting.new_store()) as run:
            start = time.perf_counter()
            product.log_bulk(run, workload)
            run.flush()
            return workload.points / (time.perf_counter() - start) / 1e6

    def beside_spinner(workload: Workload) -> float:
        done = threading.Event()

        def spin() -> None:
            while not done.is_set():
                sum(range(1000))

        spinner = threading.Thread(target=spin)
        spinner.start()
        try:
            return throughput(workload)
        finally:
            done.set()
            spinner.join()

    for shape in setting.shapes:
        workload = Workload(shape, setting.points // 5)
        pairs = [(throughput(workload), beside_spinner(workload)) for _ in range(setting.repeats)]
        idle, busy = map(Figure, zip(*pairs, strict=True))
        yield [f"`{shape.name}`", idle, busy, ratio(busy, idle)]


def _memory(setting: Setting) -> Iterator[list[object]]:
    for shape in setting.shapes:
        peaks = []
        for points in (setting.points // 2, setting.points * 5):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(digits(process.submit(peak_growth, setting.new_store(), shape, points).result() / 1e6))
        yield [f"`{shape.name}`", *peaks]


def peak_growth(store: str, shape: Shape, points: int) -> int:
    """Logs one stretch of data again and again, so that the workload itself does not grow."""
    workload, process, done = Workload(shape, 500_000), psutil.Process(), threading.Event()
    rollouts, last_episodes = list(workload.rollouts()), workload.episodes[-1][:, None] + 1
    peak = start = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    with metrana.init(store=store) as run:
        for lap in range(max(points // workload.points, 1)):
            for rl_step, values, episodes in rollouts:
                step, episode = lap * len(rollouts) + rl_step, episodes + lap * last_episodes
                run.log_rl_environment_step("reward", values, step, episode=episode, env_id=workload.ids)
    done.set()
    return peak - start
