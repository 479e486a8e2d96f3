"""Steps that wait on a simulator's device, so that the host never has to wait for it within a rollout."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from metrana.recording.readings import Failed, MetricReader
from metrana.recording.values import as_array

Row = dict[str, Any]


class DeviceSteps:
    """Rows of nested dicts. Their tensors are cloned where they are, and become NumPy arrays in `take`."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._places: dict[Any, list[tuple[Row, Any]]] = defaultdict(list)

    def add(self, row: Mapping[str, Any], begun: Row | None = None) -> None:
        """`begun` is the part of this row that `copied` gave earlier."""
        self.rows.append(self.copied(row, begun))

    def take(self) -> list[Row]:
        """The rows so far. Tensors of one shape and type cross to the host together."""
        rows, places = self.rows, self._places
        self.rows, self._places = [], defaultdict(list)
        for alike in places.values():
            stacked = as_array(torch.stack([holder[key] for holder, key in alike]))
            for (holder, key), array in zip(alike, stacked, strict=True):
                holder[key] = array
        return rows

    def copied(self, given: Mapping[Any, Any], holder: Row | None = None) -> Row:
        holder = {} if holder is None else holder
        for key, value in given.items():
            if isinstance(value, torch.Tensor):
                holder[key] = value.detach().clone()  # simulators write into the same tensors at every step
                self._places[value.shape, value.dtype, value.device].append((holder, key))
            elif isinstance(value, Mapping):
                holder[key] = self.copied(value)
            else:
                holder[key] = value if isinstance(value, Failed) else copy.deepcopy(value)
        return holder


class DeferredMetric(MetricReader):
    """Is taken from the simulator at its step, and read from that step's row later."""

    def take(self, env: Any) -> Any:
        try:
            return self._extract(env)
        except Exception as error:
            return Failed(error)

    def read(self, env: Any) -> Any:
        return env["metrics"][self.name]
