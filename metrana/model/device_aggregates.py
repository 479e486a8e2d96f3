"""Reducing torch's observations and actions where they are, so that only an episode's aggregates are copied."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from metrana.model.aggregates import EMPTY, Aggregates
from metrana.model.arrays import Ints
from metrana.model.summaries import SummaryLayout


def is_on_device(value: Any) -> bool:
    """Whether it is a tensor of torch's that the host could only read through a copy."""
    return hasattr(value, "detach") and value.device.type != "cpu"


def step_columns(layout: SummaryLayout, values: Any) -> list[Any]:
    """The columns of `Aggregates.of_steps`, for a tensor `[steps, ...]`, on its device."""
    torch = sys.modules["torch"]
    flat, wide = values.detach().reshape(len(values), -1), widest_float(values)
    if layout.is_image:
        columns = [flat.amin(1).to(wide), flat.amax(1).to(wide), flat.mean(1, dtype=wide)]
        return [column[:, None].float() if flat.element_size() < 8 else column[:, None] for column in columns]
    is_exact = flat.element_size() < 4 or flat.dtype == torch.float32
    exact = flat.to(torch.float32 if is_exact else wide)
    columns = [exact, exact, exact]
    if "std" in layout.statistics:
        columns.append(exact.to(wide).square())
    if layout.bounds:
        low, high = _bounds_on_device(layout, flat.device, flat.dtype if flat.is_floating_point() else wide)
        columns.append((flat <= low) | (flat >= high))
    return columns


def reduce_groups(layout: SummaryLayout, values: Any, groups: Ints, count: int) -> Aggregates:
    """The aggregates of a tensor `[steps, ...]`, by each step's group. Steps of the group `count` are left out."""
    torch = sys.modules["torch"]
    index, reduced = torch.as_tensor(groups, device=values.device)[:, None].expand(-1, layout.width), []
    for kind, column in enumerate(step_columns(layout, values)):
        column = column if kind < 2 else column.to(widest_float(values))
        empty = column.new_full((count + 1, layout.width), EMPTY[kind])
        how = ("amin", "amax")[kind] if kind < 2 else "sum"
        reduced.append(empty.scatter_reduce_(0, index, column, how)[:count].cpu().numpy())
    return Aggregates(np.bincount(groups, minlength=count)[:count], reduced)


def widest_float(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.float32 if tensor.device.type == "mps" else torch.float64


@lru_cache(maxsize=64)
def _bounds_on_device(layout: SummaryLayout, device: Any, dtype: Any) -> Any:
    return sys.modules["torch"].tensor(layout.bounds, dtype=dtype, device=device)


class DeviceAggregates:
    """The running aggregates of each environment's open episode. Only `take` waits for the device."""

    def __init__(self, layout: SummaryLayout, example: Any) -> None:
        torch = self._torch = sys.modules["torch"]
        self._layout, self._device = layout, example.device
        shape, exact, wide = (len(example), layout.width), step_columns(layout, example)[0].dtype, widest_float(example)
        # A tensor that is made in inference mode could not be changed outside it.
        with torch.inference_mode(False):
            self._counts = torch.zeros(len(example), dtype=torch.int64, device=self._device)
            self._columns = [
                torch.full(shape, EMPTY[kind], dtype=exact if kind < 2 else wide, device=self._device)
                for kind in range(len(layout.statistics))
            ]

    def add(self, values: Any, mask: np.ndarray) -> None:
        torch, columns = self._torch, step_columns(self._layout, values)
        if mask.all():
            self._counts += 1
        else:
            counted = torch.as_tensor(mask, device=self._device)
            self._counts += counted
            columns = [torch.where(counted[:, None], one, empty) for one, empty in zip(columns, EMPTY, strict=False)]
        low, high, *sums = self._columns
        torch.minimum(low, columns[0], out=low)
        torch.maximum(high, columns[1], out=high)
        for total, column in zip(sums, columns[2:], strict=True):
            total += column

    def take(self, slots: Ints) -> Aggregates:
        at = self._torch.as_tensor(slots, device=self._device)
        counts, *columns = (array[at].cpu().numpy() for array in (self._counts, *self._columns))
        return Aggregates(counts, columns)

    def clear(self, slots: Ints) -> None:
        at = self._torch.as_tensor(slots, device=self._device)
        for array, empty in zip((self._counts, *self._columns), (0, *EMPTY), strict=False):
            array.index_fill_(0, at, empty)
