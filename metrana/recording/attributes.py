"""Environment attributes, handed to the run only when they change."""

import copy
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

from metrana.recording.columns import split
from metrana.recording.metric_reading import Failed
from metrana.recording.recorder import Recorder
from metrana.recording.values import leaves

SUBJECT = "env_attributes"

_COMPARABLE = (bool, int, float, str, datetime, np.generic, set, frozenset)
_UNKNOWN = object()


def read_attributes(function: Any, env: Any, info: Any) -> dict[str, Any] | Failed:
    """Call the user's `env_attributes`, and flatten what it returns."""
    try:
        attributes = function(env, {} if info is None else info)
        if attributes is not None and not isinstance(attributes, Mapping):
            raise TypeError(f"it must return a mapping, not {type(attributes).__name__}")
        return dict(leaves("", attributes))
    except Exception as error:
        return Failed(error)


def read_batched_attributes(function: Any, vector: Any, info: Any, slots: Any, size: int) -> list[Any]:
    """The same for a whole vector, shared out to these environments."""
    reading = read_attributes(function, vector, info)
    return [reading] * len(slots) if isinstance(reading, Failed) else split(reading, slots, size)


class AttributeLog:
    """The attributes that each environment had at its latest reset."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._latest: dict[str, dict[str, Any]] = {}

    def update(
        self, env_id: str, episode: int, own: Mapping[str, Any], reading: Mapping[str, Any] | Failed | None
    ) -> None:
        """Store the adapter's attributes and the user's. Any others are unset: they described another episode."""
        guard = self._recorder.guard
        if isinstance(reading, Failed):
            guard.report(SUBJECT, reading.error)
            reading = None
        attributes = {**own, **(reading or {})}
        latest = self._latest.get(env_id, {})
        changes = dict.fromkeys(latest.keys() - attributes.keys())
        changes.update((path, value) for path, value in attributes.items() if _differs(latest.get(path), value))
        self._latest[env_id] = {
            path: copy.copy(value) if isinstance(value, _COMPARABLE) else _UNKNOWN for path, value in attributes.items()
        }
        for path, value in changes.items():
            with guard.watch(f"attribute {path!r}"):
                self._recorder.run._log_env_attributes(env_id, {path: value}, episode, self._recorder.rl_step)


def _differs(old: Any, new: Any) -> bool:
    """True in doubt, as for lists and objects: the store compares again, once they are text."""
    return type(old) is not type(new) or bool(old != new)
