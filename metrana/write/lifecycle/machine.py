"""What a job uses of its machine: processor, memory, disk and NVIDIA GPUs. A job is a process with its descendants."""

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from metrana.model.series import SystemMetric

# Adding up the job's memory walks every page of every process, so it is left out of a reading while it has taken more
# than this share of the time. More would fill those gaps in a very large job, and take more of a core.
_MOST_TIME_ON_PAGES = 0.002
_GB = 2**30


class Reading(NamedTuple):
    metric: SystemMetric
    value: float
    labels: tuple[tuple[str, str], ...] = ()


class Machine:
    """Rates are over the time since the last `read`. What cannot be measured is left out."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._process = root, psutil.Process()
        self._cpu_secs, self._read_at = _cpu_secs(self._job()), time.monotonic()
        self._pages_due_at = 0.0

    def read(self) -> list[Reading]:
        job, readings = self._job(), list[Reading]()
        for source in (self._processor(job), self._job_memory(job), self._memory_limit(), _disk(), _gpus()):
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                readings += source
        return readings

    def _job(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _processor(self, job: list[psutil.Process]) -> Iterator[Reading]:
        secs_before, read_before = self._cpu_secs, self._read_at
        self._cpu_secs, self._read_at = _cpu_secs(job), time.monotonic()
        if self._cpu_secs >= secs_before:  # or else an orphan has left the job, and taken its time with it
            cores = (self._cpu_secs - secs_before) / (self._read_at - read_before)
            yield Reading(SystemMetric.CPU_CORES, cores)
            yield Reading(SystemMetric.CPU_PERCENT, 100 * cores / self._allowed_cores())

    def _allowed_cores(self) -> float:
        allowed = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
        for group in self._control_groups("cpu"):
            words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
                group / "cpu.cfs_period_us"
            )
            if words and words[0].isdigit():
                allowed.append(int(words[0]) / int(words[1]))
        return min(allowed)

    def _job_memory(self, job: list[psutil.Process]) -> Iterator[Reading]:
        if len(job) == 1:
            yield Reading(SystemMetric.JOB_MEMORY, self._process.memory_info().rss / _GB)
        elif time.monotonic() >= self._pages_due_at:
            began, total = time.thread_time(), 0
            for process in job:
                with contextlib.suppress(psutil.Error):
                    # Forked workers share most of their pages, which their resident sizes would count many times.
                    total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
            self._pages_due_at = time.monotonic() + (time.thread_time() - began) / _MOST_TIME_ON_PAGES
            yield Reading(SystemMetric.JOB_MEMORY, total / _GB)

    def _memory_limit(self) -> Iterator[Reading]:
        """The lowest limit, and all that counts against it but for the file cache, which the kernel can drop."""
        host = psutil.virtual_memory()
        limit, used = host.total, host.total - host.available
        for group in self._control_groups("memory"):
            for limit_file, usage_file, prefix in _MEMORY_FILES:
                if (words := _words(group / limit_file)) and words[0].isdigit() and int(words[0]) <= limit:
                    details = _words(group / "memory.stat")
                    sizes = dict(zip(details[::2], details[1::2], strict=True))
                    cache = sum(int(sizes.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    limit, used = int(words[0]), max(int((group / usage_file).read_text()) - cache, 0)
        yield Reading(SystemMetric.MEMORY_LIMIT, limit / _GB)
        yield Reading(SystemMetric.MEMORY_PERCENT, 100 * used / limit)

    def _control_groups(self, controller: str) -> Iterator[Path]:
        """This process's, then each one above it. In a container, only the top one may exist."""
        for line in _words(self._root / "proc/self/cgroup", "\n"):
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (top / one for one in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents))


# In version 2 of control groups and in version 1: the limit's file, the usage's, and the prefix in `memory.stat`.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().strip().split(separator)
    except OSError:
        return []


def _cpu_secs(job: list[psutil.Process]) -> float:
    """A process's own time, and that of its children which have ended."""
    total = 0.0
    for process in job:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return round(total, 6)


def _disk() -> Iterator[Reading]:
    _, used, free = shutil.disk_usage(".")
    if used + free:
        yield Reading(SystemMetric.DISK_FREE, free / _GB)
        yield Reading(SystemMetric.DISK_PERCENT, 100 * used / (used + free))


def _gpus() -> Iterator[Reading]:
    """NVML asks the driver. It starts no CUDA context, so it takes no memory of the GPU's and a fork stays safe."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):  # such as that there is no driver
        _start_nvml()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                gpu, labels = pynvml.nvmlDeviceGetHandleByIndex(index), (("gpu", str(index)),)
                if not is_visible(index, pynvml.nvmlDeviceGetUUID(gpu), os.environ.get("CUDA_VISIBLE_DEVICES")):
                    continue
                with contextlib.suppress(pynvml.NVMLError):  # a GPU may not support all of these
                    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
                    yield Reading(SystemMetric.GPU_MEMORY, memory.used / _GB, labels)
                    yield Reading(SystemMetric.GPU_MEMORY_PERCENT, 100 * memory.used / memory.total, labels)
                with contextlib.suppress(pynvml.NVMLError):
                    yield Reading(SystemMetric.GPU_PERCENT, pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu, labels)
                yield Reading(SystemMetric.GPU_WATTS, pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000, labels)


@functools.cache
def _start_nvml() -> None:
    import pynvml

    pynvml.nvmlInit()


def is_visible(index: int, uuid: str, visible_devices: str | None) -> bool:
    """`visible_devices` lists indexes, or the beginnings of UUIDs."""
    if visible_devices is None:
        return True
    entries = [entry.strip() for entry in visible_devices.split(",")]
    return any(entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry)) for entry in entries)
