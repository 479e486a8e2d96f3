"""Scales, and what identifies a series."""

import hashlib
import json
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

EVALUATION_LABEL = "evaluation"
TOTAL_ENV_STEPS = "total_env_steps"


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
