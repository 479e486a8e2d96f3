"""Scales, and what identifies a series."""

import hashlib
import json
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

EVALUATION_LABEL = "evaluation"
# A run attribute: its run-level points have the very RL step in which they were logged, whatever their own steps count.
EXACT_RL_STEPS = "recording/exact_rl_steps"
TOTAL_ENV_STEPS = "total_env_steps"
# Text and video must belong to an episode, so a script's steps are episodes of this environment. It has no points.
MEDIA_ENVIRONMENT = "media"


class Scale(str, Enum):
    """The dimension by which a series is indexed."""

    ML_STEP = "ML_STEP"
    EPISODE = "EPISODE"
    ENVIRONMENT_STEP = "ENVIRONMENT_STEP"
    ENV_STEP = ENVIRONMENT_STEP

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "Scale | None":
        return cls.__members__.get(value.upper()) if isinstance(value, str) else None


class SystemMetric(str, Enum):
    """The run-level series that a run logs of its machine. Any other name under `system/` is the user's own."""

    CPU_CORES = "system/cpu_cores_used"
    CPU_PERCENT = "system/cpu_used_percent"
    JOB_MEMORY = "system/job_memory_gib"
    MEMORY_LIMIT = "system/memory_limit_gib"
    MEMORY_PERCENT = "system/memory_used_percent"
    DISK_FREE = "system/disk_free_gib"
    DISK_PERCENT = "system/disk_used_percent"
    GPU_PERCENT = "system/gpu_busy_percent"
    GPU_MEMORY = "system/gpu_memory_gib"
    GPU_MEMORY_PERCENT = "system/gpu_memory_used_percent"
    GPU_WATTS = "system/gpu_power_watts"


SYSTEM_METRICS = frozenset(metric.value for metric in SystemMetric)
# What a script's `wandb` calls and writers note for a later job of the run. No listing or pattern gives them.
WANDB_STEP, SCRIPT_CURVES = BOOKKEEPING = "system/wandb_step", "system/script_curves"


def is_listed(metric: str, with_system: bool) -> bool:
    return metric not in BOOKKEEPING and (with_system or metric not in SYSTEM_METRICS)


def is_system(metric: str) -> bool:
    return metric in SYSTEM_METRICS


def asks_for_system(*beginnings: str | None) -> bool:
    """Whether one of these prefixes, patterns or regexes is after system metrics, which are otherwise left out."""
    return any(text.lstrip("^").startswith("system") for text in beginnings if text)


class SeriesIdentity(NamedTuple):
    """A series within a run. `labels` is sorted, and has no `evaluation` for training data."""

    metric: str
    scale: Scale
    labels: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, metric: str, scale: Scale | str, labels: Mapping[str, str]) -> "SeriesIdentity":
        kept = (item for item in labels.items() if item != (EVALUATION_LABEL, "false"))
        return cls(metric, Scale(scale), tuple(sorted(kept)))

    @classmethod
    @lru_cache(maxsize=4096)  # the runs of a sweep have the same series
    def from_row(cls, metric: str, scale: str, labels_json: str) -> "SeriesIdentity":
        return cls.of(metric, scale, json.loads(labels_json))

    @property
    def labels_json(self) -> str:
        return json.dumps(dict(self.labels), ensure_ascii=False, separators=(",", ":"))

    @property
    def digest(self) -> str:
        """A short stand-in for the unique index, which could not hold long labels."""
        return hashlib.sha256(json.dumps([self.metric, self.scale.value, self.labels]).encode()).hexdigest()[:32]

    @property
    def key(self) -> str:
        """The name in results: `reward`, or `reward{agent=a1,evaluation=true}`."""
        if not self.labels:
            return self.metric
        return self.metric + "{" + ",".join(f"{key}={value}" for key, value in self.labels) + "}"
