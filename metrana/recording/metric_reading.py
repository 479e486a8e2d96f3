"""Metrics: reading one from an environment at each step, and reducing an episode's readings."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from metrana.recording.options import is_metric
from metrana.recording.values import SCALARS, as_array, is_absent


class Failed(NamedTuple):
    """Stands for a reading that raised."""

    error: Exception


class MetricReader:
    """One entry of `metrics`, be it an object with `extract` and `reduce` or a function."""

    def __init__(self, name: str, metric: Any, evaluation: bool) -> None:
        self.name = name
        self.subject = f"metric {name!r}"
        self._mode = "evaluate" if evaluation else "train"
        self.use(metric)

    def use(self, metric: Any) -> None:
        """Read and reduce with this metric from now on."""
        evaluation = self._mode == "evaluate"
        self.description = getattr(metric, "description", None)
        agent = getattr(metric, "agent_id", None)
        self.labels = None if agent is None else {"agent": str(agent)}
        self.needs_history = is_metric(metric)
        self.reduces = getattr(metric, "eval_reduce_action" if evaluation else "train_reduce_action", None) != "none"
        self._extract = metric.extract if is_metric(metric) else metric
        self._metric = metric
        stages = getattr(metric, "fsm_stages", None)
        stages = [stages] if isinstance(stages, str) else stages
        self._stages = None if stages is None else [getattr(stage, "id", stage) for stage in stages]

    def read(self, env: Any) -> Any:
        """The value now, safe from later changes to the environment; None if there is none; or a `Failed`."""
        try:
            # As in Phantom, the stages bind only an environment that has stages.
            if self._stages is not None and hasattr(env, "current_stage"):
                stage = env.current_stage
                if getattr(stage, "id", stage) not in self._stages:
                    return None
            return _snapshot(self._extract(env))
        except Exception as error:
            return Failed(error)

    def reduce(self, values: list[Any]) -> Any:
        """The episode's value, or None if the metric leaves its values unreduced."""
        if not self.needs_history:
            return values[-1]
        result = self._metric.reduce(values, self._mode)
        return None if _is_unreduced(result, values) else result


def _snapshot(value: Any) -> Any:
    if isinstance(value, SCALARS):
        return value
    if is_absent(value):
        return None
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if hasattr(value, "detach"):
        return as_array(value).copy()
    return copy.deepcopy(value)


def _is_unreduced(result: Any, values: list[Any]) -> bool:
    """Whether `reduce` handed the steps back, which is how a custom metric says "none"."""
    if not isinstance(result, list | tuple | np.ndarray) or getattr(result, "ndim", 1) == 0:
        return False
    return len(result) == len(values) and all(
        kept is value or np.array_equal(kept, value) or np.all(kept != kept)  # NaN equals nothing
        for kept, value in zip(result, values, strict=True)
    )
