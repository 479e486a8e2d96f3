"""What is read from an environment itself: metrics at each step, and attributes and the seed at each reset."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.recording.batches import split
from metrana.recording.options import AttributeFunction, is_metric
from metrana.recording.values import SCALARS, as_array, is_absent, leaves
from metrana.write.calls.flattening import flatten_attributes


class Failed(NamedTuple):
    """Stands for a reading that raised."""

    error: Exception


Reading = Mapping[str, Any] | Failed | None  # of `env_attributes`; None if it has not been called
ATTRIBUTES_SUBJECT = "env_attributes"  # as warnings name it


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
            return _copy_of_reading(self._extract(env))
        except Exception as error:
            return Failed(error)

    def reduce(self, values: list[Any]) -> Any:
        """The episode's value, or None if the metric leaves its values unreduced."""
        if not self.needs_history:
            return values[-1]
        result = self._metric.reduce(values, self._mode)
        return None if _is_unreduced(result, values) else result


def _copy_of_reading(value: Any) -> Any:
    if isinstance(value, SCALARS):
        return value
    if is_absent(value):
        return None
    if isinstance(value, Mapping):
        return {key: _copy_of_reading(item) for key, item in value.items()}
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


def read_attributes(function: AttributeFunction, env: Any, info: Any) -> dict[str, Any] | Failed:
    """One environment's attributes, by path."""
    try:
        return copied(_called(function, env, info))
    except Exception as error:
        return Failed(error)


def read_batched_attributes(
    function: AttributeFunction, vector: Any, info: Any, slots: Any, size: int
) -> dict[str, Any] | Failed:
    """A whole vector's attributes: by path, a value for each of these environments."""
    try:
        given = dict(leaves("", _called(function, vector, info)))
        columns = {}
        for path in [path for path, value in given.items() if getattr(value, "shape", None) == (size,)]:
            masked = f"_{path}" in given or path.startswith("_")  # as in a batched `info`
            if not masked and (array := as_array(given[path])).dtype.kind in "biuf":
                columns[path], _ = array[slots], given.pop(path)
        return columns | as_columns([copied(share) for share in split(given, slots, size)] if given else [])
    except Exception as error:
        return Failed(error)


def copied(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes by path. Values that the episode could change are turned into their stored form now."""
    plain, others = dict[str, Any](), dict[str, Any]()
    for path, value in leaves("", attributes):
        is_plain = type(value) in (float, bool) or isinstance(value, np.number | np.bool_)
        (plain if is_plain else others)[path] = value
    return plain | flatten_attributes(others, lenient=True) if others else plain


def as_columns(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """From a mapping for each environment to a list for each path, with None where an environment lacks it."""
    return {path: [one.get(path) for one in each] for path in dict.fromkeys(path for one in each for path in one)}


def _called(function: AttributeFunction, env: Any, info: Any) -> Mapping[Any, Any]:
    attributes = function(env, {} if info is None else info)
    return attributes or {} if isinstance(attributes, Mapping | None) else flatten_attributes(attributes, lenient=True)


def describe_reset(env: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """What it takes to repeat a Gymnasium environment's reset, as plain data; None if it cannot be described.

    Call it just before `env.reset(**arguments)`. It draws no random number.
    """
    try:
        seed = arguments.get("seed")
        state = env.unwrapped.np_random.bit_generator.state if seed is None else None
        env_id = getattr(env.unwrapped.spec, "id", None)
        start = {"seed": seed, "options": arguments.get("options"), "np_random": state, "env_id": env_id}
        return json.loads(json.dumps(start, default=lambda array: array.tolist()))
    except Exception:  # options that are no plain data, or a generator of the environment's own kind
        return None
