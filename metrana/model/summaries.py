"""What an episode's summary of an observation or an action holds, and what its numbers are called."""

import hashlib
import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from metrana.model.series import Scale, SeriesIdentity

ROOTS = ("observation", "action")

# Arrays larger than these count as one component, as an image does. Higher limits cost memory for every environment.
_MOST_COMPONENTS = 4096
_MOST_COMPONENTS_ON_TWO_AXES = 512

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class SummaryLayout(NamedTuple):
    """A summary is a value of each statistic for each component, one statistic after another.

    Attributes:
        name: "observation", "action", or a part of one such as "observation/position".
        shape: Of one step's value.
        is_image: Whether all of it counts as one component.
        bounds: An action's least and greatest allowed values, by component.
    """

    name: str
    labels: tuple[tuple[str, str], ...]
    shape: tuple[int, ...]
    is_image: bool
    bounds: Bounds | None = None

    @classmethod
    def of(
        cls,
        name: str,
        labels: tuple[tuple[str, str], ...],
        shape: tuple[int, ...],
        is_bytes: bool,
        bounds: Bounds | None = None,
    ) -> "SummaryLayout":
        """`bounds` have one value or one for each component, and are otherwise left out."""
        size = math.prod(shape)
        is_image = len(shape) > 2 or size > _MOST_COMPONENTS
        is_image |= len(shape) == 2 and (is_bytes or size > _MOST_COMPONENTS_ON_TWO_AXES)
        if bounds is None or is_image or not is_action(name) or {*map(len, bounds)} - {1, size}:
            return cls(name, labels, shape, is_image)
        low, high = (side * (size // len(side)) for side in bounds)
        return cls(name, labels, shape, is_image, (low, high))

    @property
    def width(self) -> int:
        """The number of components."""
        return 1 if self.is_image else math.prod(self.shape)

    @property
    def components(self) -> tuple[str, ...]:
        return _components(self.name, () if self.is_image else self.shape)

    @property
    def statistics(self) -> tuple[str, ...]:
        spread = ("std",) if is_action(self.name) and not self.is_image else ()
        return ("min", "max", "mean", *spread, *(("at_bound",) if self.bounds else ()))

    def metrics(self) -> list[str]:
        """What selectors call its values, in the order in which they are stored."""
        return [f"{component}/{statistic}" for statistic in self.statistics for component in self.components]

    def identity(self, metric: str) -> SeriesIdentity:
        return SeriesIdentity(metric, Scale.EPISODE, self.labels)

    def to_json(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "SummaryLayout":
        return cls(*_as_tuples(json.loads(text)))


def layout_key(layout_json: str) -> int:
    """Stands for a layout in its rows, in any store. SQLite keeps 47 bits in six bytes."""
    return int.from_bytes(hashlib.sha256(layout_json.encode()).digest()[:6], "big") >> 1


def is_summarised(name: str) -> bool:
    return name.partition("/")[0] in ROOTS


def is_action(name: str) -> bool:
    return name.partition("/")[0] == "action"


def as_bounds(low: Any, high: Any) -> Bounds:
    return tuple(np.ravel(low).astype(float).tolist()), tuple(np.ravel(high).astype(float).tolist())


@lru_cache(maxsize=64)
def _components(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(f"{name}{list(index)}" for index in np.ndindex(shape)) if shape else (name,)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
