"""Calling the user's `env_attributes`, and copying what it returns before the episode can change it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metrana.recording.batches import split
from metrana.recording.metric_reading import Failed
from metrana.recording.values import as_array, leaves
from metrana.write.calls.flattening import flatten_attributes

SUBJECT = "env_attributes"

Reading = Mapping[str, Any] | Failed | None


def read_attributes(function: Any, env: Any, info: Any) -> dict[str, Any] | Failed:
    """One environment's attributes, by path."""
    try:
        return copied(_called(function, env, info))
    except Exception as error:
        return Failed(error)


def read_batched_attributes(function: Any, vector: Any, info: Any, slots: Any, size: int) -> dict[str, Any] | Failed:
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
    """By path, with each value that could change or run the user's code in the form in which it is stored."""
    plain, others = dict[str, Any](), dict[str, Any]()
    for path, value in leaves("", attributes):
        is_plain = type(value) in (float, bool) or isinstance(value, np.number | np.bool_)
        (plain if is_plain else others)[path] = value
    return plain | flatten_attributes(others, lenient=True) if others else plain


def as_columns(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """From a mapping for each environment to a list for each path, with None where an environment lacks it."""
    return {path: [own.get(path) for own in each] for path in dict.fromkeys(path for own in each for path in own)}


def _called(function: Any, env: Any, info: Any) -> Mapping[Any, Any]:
    attributes = function(env, {} if info is None else info)
    return attributes or {} if isinstance(attributes, Mapping | None) else flatten_attributes(attributes, lenient=True)
