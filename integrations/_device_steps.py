"""Steps that wait on a simulator's device, so that the host never has to wait for it within a rollout."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from metrana.recording.readings import Failed, MetricReader
from metrana.recording.values import as_array

Row = dict[str, Any]

# These bound the memory taken on the device. Lower limits make the host wait for it more often.
_MOST_ROWS = 128
_MOST_KEPT_BYTES = 256 << 20


class DeviceSteps:
    """Rows of nested dicts. Their tensors are cloned where they are, and become NumPy arrays in `take`."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._places: dict[Any, list[tuple[Row, Any]]] = defaultdict(list)
        self._kept_bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= _MOST_ROWS or self._kept_bytes >= _MOST_KEPT_BYTES

    def kept_on_device(self, value: Any) -> Any:
        """A copy of the tensors in an observation or an action, which `take` leaves where they are."""
        if isinstance(value, Mapping):
            return {key: self.kept_on_device(part) for key, part in value.items()}
        if not isinstance(value, torch.Tensor):
            return None
        self._kept_bytes += value.numel() * value.element_size()
        return value.detach().clone()

    def add(self, row: Mapping[str, Any], begun: Row | None = None) -> None:
        """`begun` is the part of this row that `copied` gave earlier."""
        self.rows.append(self.copied(row, begun))

    def take(self) -> list[Row]:
        """The rows so far. Tensors of one shape and type cross to the host together."""
        rows, places = self.rows, self._places
        self.rows, self._places, self._kept_bytes = [], defaultdict(list), 0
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
