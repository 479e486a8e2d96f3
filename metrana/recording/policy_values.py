"""Values that only the policy knows, put beside the steps that a wrapper has already recorded."""

from collections.abc import Mapping
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.recording.options import ALWAYS_RECORDED
from metrana.recording.recorder import Recorder
from metrana.recording.values import as_floats
from metrana.write.calls.validation import check_name
from metrana.write.gathering.events import STEP_WEIGHT, LateValues
from metrana.write.gathering.stacking import RecentPositions


class PolicyValues:
    """Counts a wrapper's calls of `step`, since that is what a trainer's buffer has a row for.

    Args:
        shape: That of one step's values: `(N,)` for a vector, and `()` for a single environment.
    """

    def __init__(self, recorder: Recorder, shape: tuple[int, ...]) -> None:
        self.calls = 0
        self._recorder, self._shape = recorder, shape
        self._unbroken_since = 0
        self._given_until: dict[str, int] = {}

    def begin(self) -> None:
        """Call when the recorder has a new backlog."""
        self._recorder.backlog.recent = RecentPositions(self._shape[0] if self._shape else 1)
        self._unbroken_since = self.calls

    def miss(self) -> None:
        """The latest call left no row in the backlog."""
        self._unbroken_since = self.calls

    def log(self, values: Any, time_axis: Any) -> None:
        recorder = self._recorder
        if recorder.disabled:
            return
        if not isinstance(values, Mapping):
            raise MetranaValidationError(f"values must map names to arrays, not be a {type(values).__name__}.")
        if time_axis not in (None, *range(len(self._shape) + 1)):
            axes = "0 for [T, N] or 1 for [N, T]" if self._shape else "0 for [T]"
            raise MetranaValidationError(f"time_axis must be None for one step, or {axes}, not {time_axis!r}.")
        rows = {name: self._rows(name, value, time_axis) for name, value in values.items()}
        if any(len(array) > self.calls - self._unbroken_since for array in rows.values()):
            recorder.guard.report("the policy's values", LookupError("not all of their steps were recorded"))
        elif rows:
            self._given_until.update(dict.fromkeys(rows, self.calls))
            columns = {recorder.channels().series(name): array for name, array in rows.items()}
            weight = STEP_WEIGHT + sum(array.size for array in rows.values())
            recorder.put((LateValues(time_ns() // 1_000_000, columns),), weight)

    def _rows(self, name: Any, value: Any, time_axis: int | None) -> np.ndarray:
        """A copy, as `[T, N]`."""
        if check_name("a name in values", name) in ALWAYS_RECORDED or name in (self._recorder.options.metrics or ()):
            raise MetranaValidationError(f"values cannot use the name {name!r}, which the wrapper records itself.")
        try:
            array = as_floats(value)
        except (TypeError, ValueError) as error:
            raise MetranaValidationError(f"values[{name!r}] must be an array of numbers: {error}.") from None
        given, axes = list(array.shape), len(self._shape) + (time_axis is not None)
        array = array[..., 0] if array.shape[axes:] == (1,) else array  # as a critic returns it
        rows = array[None] if time_axis is None else array.T if time_axis else array
        if array.ndim != axes or rows.shape[1:] != self._shape:
            expected: list[Any] = list(self._shape)
            if time_axis is not None:
                expected.insert(time_axis, "T")
            raise MetranaValidationError(
                f"values[{name!r}] has shape {given}, but with time_axis={time_axis} it must be "
                f"[{', '.join(map(str, expected))}]."
            )
        if len(rows) > (fresh := self.calls - self._given_until.get(name, 0)):
            raise MetranaValidationError(
                f"values[{name!r}] has {len(rows):,} steps, but only {fresh:,} calls of step() lack that value. "
                "Call log_policy after the steps that it is about, and leave out a bootstrap value."
            )
        if (recent := self._recorder.backlog.recent) is not None and len(rows) > recent.reach:
            raise MetranaValidationError(
                f"values[{name!r}] has {len(rows):,} steps, and the wrapper remembers the last {recent.reach:,}."
            )
        return np.array(rows, order="C").reshape(len(rows), *self._shape or [1])
