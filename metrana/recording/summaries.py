"""Gathering observations and actions for episodes' summaries. What is not numbers is passed over in silence."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.arrays import Ints
from metrana.model.device_aggregates import DeviceAggregates
from metrana.model.summaries import ROOTS, Bounds, SummaryLayout, as_bounds
from metrana.recording.channels import parts_of
from metrana.recording.values import SCALARS, as_array
from metrana.write.calls.validation import CheckedLabels
from metrana.write.episodes.step_block import Channel, Result
from metrana.write.gathering.held_steps import HeldSteps

# Values in one step of a vector. From here on, reducing each step at once is quicker than copying it for the writer.
_MANY_VALUES = 16_384

_ARRAY = np.ndarray
_OBSERVATION, _ACTION = map(Result, ROOTS)


def bounds_of(space: Any, name: str = "action") -> dict[str, Bounds]:
    """By name, those of each `Box` in one environment's action space that has any."""
    spaces = getattr(space, "spaces", None)
    if isinstance(spaces, Mapping | tuple):
        inner = spaces.items() if isinstance(spaces, Mapping) else enumerate(spaces)
        return {path: pair for key, part in inner for path, pair in bounds_of(part, f"{name}/{key}").items()}
    low, high = getattr(space, "low", None), getattr(space, "high", None)
    if low is None or high is None or not np.isfinite([as_array(low), as_array(high)]).any():
        return {}
    return {name: as_bounds(as_array(low), as_array(high))}


def numeric_parts(root: str, value: Any, space: Any = None) -> Iterator[tuple[str, Any]]:
    """The numbers, arrays and tensors in an observation or an action. They may share its memory."""
    for name, part in parts_of(root, value, space):
        if isinstance(part, SCALARS) or hasattr(part, "detach"):
            yield name, part
        elif isinstance(part, list | tuple) or hasattr(part, "__array__"):
            try:
                array = as_array(part)
            except (TypeError, ValueError):
                continue
            if array.dtype.kind in "biuf" and array.size:
                yield name, array


def copied_parts(root: str, value: Any, space: Any = None) -> dict[str, Any]:
    kind = type(value)
    if kind is _ARRAY:
        return {root: value.copy()}
    if kind is int or kind is np.int64:
        return {root: value}
    return {
        name: part if isinstance(part, SCALARS) else as_array(part).copy()
        for name, part in numeric_parts(root, value, space)
    }


class EpisodeSteps(dict[str, HeldSteps]):
    """What one agent saw and did in one episode, by name.

    Attributes:
        seen: Its latest observation, which counts once it has acted on it: an array, or a dict of parts.
        pairs: Observations and actions in that form, or ints, which `sort_pairs` has not yet put under their names.
        room: Call `sort_pairs` once there are more of them than this.
    """

    __slots__ = ("_bounds", "_labels", "pairs", "room", "seen")

    def __init__(self, labels: CheckedLabels = (), bounds: Mapping[str, Bounds] | None = None, room: int = 0) -> None:
        self._labels, self._bounds, self.room = labels, bounds or {}, room
        self.seen: Any = {}
        self.pairs: list[tuple[Any, Any]] = []

    def sort_pairs(self) -> None:
        pairs, self.pairs = self.pairs, []
        for root, values in zip(ROOTS, zip(*pairs, strict=True), strict=False):
            if dict not in map(type, values):
                self.extend(root, values)
            else:
                for value in values:
                    self.add(value if type(value) is dict else {root: value})

    def add(self, parts: Mapping[str, Any]) -> None:
        for name, value in parts.items():
            held = self.get(name) or self._begin(name, value)
            held.values.append(value)
            if len(held.values) > held.room:
                held.fold()

    def extend(self, name: str, steps: np.ndarray | Sequence[Any]) -> None:
        held = self.get(name) or self._begin(name, steps[0])
        held.values.extend(steps)
        if len(held.values) > held.room:
            held.fold()

    def so_far(self) -> list[tuple[SummaryLayout, Aggregates]]:
        """The aggregates of an open episode, with the observation that it has not acted on. The episode may go on."""
        waiting = EpisodeSteps(self._labels, self._bounds)
        waiting.add(self.seen if type(self.seen) is dict else {"observation": self.seen})
        self.sort_pairs()
        totals: dict[SummaryLayout, Aggregates] = {}
        for held in (*self.values(), *waiting.values()):
            held.fold()
            if held.folded is not None:
                layout, aggregates = held.folded
                totals.setdefault(layout, Aggregates.empty(layout, 1)).add(slice(None), aggregates)
        return list(totals.items())

    def _begin(self, name: str, example: Any) -> HeldSteps:
        self[name] = held = HeldSteps(Result(name, self._labels), self._bounds.get(name), example)
        self.room = held.room if len(self) == 1 else min(self.room, held.room)
        return held


class PlainEpisode:
    """As `EpisodeSteps` at less cost, for one agent whose observations are arrays of one type and shape.

    Attributes:
        observations: Their bytes. The last has not been acted on, except during a step.
        actions: Ints, or copies of arrays.
    """

    __slots__ = ("actions", "dtype", "observations", "shape")

    def __init__(self, first: np.ndarray, bounds: Bounds | None, example_action: np.ndarray) -> None:
        self.dtype, self.shape = packing = first.dtype, first.shape
        self.observations = HeldSteps(_OBSERVATION, None, first, packing)
        self.observations.values.append(first.tobytes())
        self.actions = HeldSteps(_ACTION, bounds, example_action)
        self.observations.room = min(self.observations.room, self.actions.room)

    def fold(self) -> None:
        self.observations.fold()
        self.actions.fold()

    def end(self) -> list[HeldSteps]:
        self.observations.values.pop()  # the final observation is in no summary
        return [self.observations, self.actions]

    def move_to(self, steps: EpisodeSteps, *, has_acted: bool) -> None:
        self.observations.unpack()
        if not has_acted:
            steps.seen = self.observations.values.pop()
        steps.update(observation=self.observations, action=self.actions)
        steps.room = self.observations.room


class _HostAggregates:
    """As `DeviceAggregates`, for NumPy's arrays."""

    def __init__(self, layout: SummaryLayout, size: int) -> None:
        self._layout, self._running = layout, Aggregates.empty(layout, size)

    def add(self, values: Any, mask: np.ndarray) -> None:
        before = self._running.take(others := np.flatnonzero(~mask))
        self._running.add(slice(None), Aggregates.of_steps(self._layout, values))
        self._running.put(others, before)

    def take(self, slots: Ints) -> Aggregates:
        return self._running.take(slots)

    def clear(self, slots: Ints) -> None:
        self._running.clear(slots)


class VectorSummaries:
    """A vector's part. Tensors and large arrays are reduced in place, and the rest copied for the engine."""

    def __init__(self, size: int) -> None:
        self.bounds: Mapping[str, Bounds] = {}
        self._size = size
        self._channels: dict[tuple[str, tuple[int, ...]], Channel] = {}
        self._running: dict[tuple[SummaryLayout, bool], _HostAggregates | DeviceAggregates] = {}

    def parts(self, root: str, batch: Any, space: Any) -> dict[str, Any]:
        if type(batch) is _ARRAY and batch.dtype.kind in "biuf" and batch.size:
            return {root: batch} if batch.shape[:1] == (self._size,) else {}
        parts = numeric_parts(root, batch, space)
        return {name: part for name, part in parts if tuple(getattr(part, "shape", ())[:1]) == (self._size,)}

    def add(self, parts: Mapping[str, Any], mask: np.ndarray) -> dict[Channel, np.ndarray]:
        """Count these environments' values in their episodes. What it returns must be logged with their next step."""
        copies = {}
        for name, part in parts.items():
            is_tensor, shape = type(part) is not _ARRAY, tuple(part.shape[1:])
            if not is_tensor and part.size < _MANY_VALUES:
                if (name, shape) not in self._channels:
                    self._channels[name, shape] = Channel(name, kind="summary")
                copies[self._channels[name, shape]] = part.copy()
                continue
            layout = SummaryLayout.of(name, (), shape, str(part.dtype).endswith("uint8"), self.bounds.get(name))
            if (layout, is_tensor) not in self._running:
                running = DeviceAggregates(layout, part) if is_tensor else _HostAggregates(layout, self._size)
                self._running[layout, is_tensor] = running
            self._running[layout, is_tensor].add(part, mask)
        return copies

    def take(self, slots: Ints) -> list[Reduced]:
        """What has been reduced of these environments' episodes, which are over. `rows` is left for the backlog."""
        reduced = [Reduced(layout, slots[:0], slots, one.take(slots)) for (layout, _), one in self._running.items()]
        for running in self._running.values():
            running.clear(slots)
        return reduced

    def so_far(self, slots: Ints, waiting: Mapping[Channel, np.ndarray]) -> list[tuple[SummaryLayout, Aggregates]]:
        """Of these open episodes: what has been reduced here, and the copies from `add` that no step has taken."""
        so_far = [(layout, running.take(slots)) for (layout, _), running in self._running.items()]
        for channel, values in waiting.items():
            layout = SummaryLayout.of(channel.name, (), values.shape[1:], values.dtype == np.uint8)
            so_far.append((layout, Aggregates.of_steps(layout, values[slots])))
        return so_far
