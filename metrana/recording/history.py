"""A batched metric's readings in the current episode of every environment, kept until they are reduced."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from metrana.recording.batches import as_batch, masked_items
from metrana.recording.values import is_absent


class History:
    """Holds arrays of environments by positions, so that adding a step is one assignment for each entry."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}  # path: values, which are present
        self._counts = np.zeros(size, dtype=np.int64)

    def add(self, value: Any, mask: np.ndarray, *, only_the_last: bool) -> None:
        if only_the_last:
            self.clear(mask)
        self._put(value, mask, self._counts, ())
        self._counts += mask

    def _put(self, value: Any, mask: np.ndarray, positions: np.ndarray, path: tuple[Any, ...]) -> None:
        if is_absent(value) or not mask.any():
            return
        if isinstance(value, Mapping):
            for key, item, has_key in masked_items(value, mask):
                self._put(item, has_key, positions, (*path, key))
            return
        batch, _ = as_batch(value, self._size)
        slots = np.flatnonzero(mask)
        values, present = self._room_for(path, batch, int(positions[slots].max()))
        values[slots, positions[slots]] = batch[slots]
        present[slots, positions[slots]] = True

    def clear(self, slots: np.ndarray) -> None:
        self._counts[slots] = 0
        for _, present in self._entries.values():
            present[slots] = False

    def readings(self, slot: int) -> list[Any]:
        """One environment's readings in order, each shaped as if the metric had been read from it alone."""
        by_position: dict[int, Any] = {}
        for path, (values, present) in self._entries.items():
            kept = values[slot, present[slot]]
            readings = kept.tolist() if kept.ndim == 1 else list(kept)
            if len(self._entries) == 1 and not path:
                return [value for value in readings if not is_absent(value)] if kept.dtype == object else readings
            for position, value in zip(np.flatnonzero(present[slot]).tolist(), readings, strict=True):
                holder: dict[Any, Any] = by_position
                *parents, last = (position, *path)
                for key in parents:
                    holder = holder.setdefault(key, {})
                holder[last] = value
        return [by_position[position] for position in sorted(by_position)]

    def _room_for(self, path: tuple[Any, ...], batch: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        dtype = np.dtype(np.float64 if batch.dtype.kind in "biuf" else object)
        if path not in self._entries:
            self._entries[path] = np.zeros((self._size, 1, *batch.shape[1:]), dtype), np.zeros((self._size, 1), bool)
        values, present = self._entries[path]
        if values.shape[2:] != batch.shape[1:]:
            raise ValueError(f"its shape changed from {values.shape[2:]} to {batch.shape[1:]}")
        if dtype.kind == "O":
            values = values.astype(object, copy=False)
        while position >= present.shape[1]:
            values, present = (np.concatenate([array, np.zeros_like(array)], axis=1) for array in (values, present))
        self._entries[path] = values, present
        return values, present
