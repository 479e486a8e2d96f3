"""From the batched values of a vector environment to one array of numbers for each series."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from metrana.recording.infos import look_up
from metrana.recording.values import as_array, entries, entry_names, flatten_results, is_absent


class Column(NamedTuple):
    """A series' value in each environment, which means something only where `mask` holds."""

    name: str
    values: np.ndarray
    mask: np.ndarray


class Fault(NamedTuple):
    error: Exception
    slots: Any  # an index of the environments that it concerns


def as_batch(value: Any, size: int) -> tuple[np.ndarray, bool]:
    """An array with a leading axis of environments, and whether the value had one. If not, they all share it."""
    try:
        array = as_array(value)
        if array.dtype.kind in "US" and isinstance(value, list | tuple):
            array = _objects(value)  # or one text would turn its neighbours' numbers into text
    except ValueError:  # ragged
        array = _objects(value)
    if array.shape[:1] == (size,):
        return array, True
    return np.broadcast_to(array, (size, *array.shape)), False


def _objects(items: Any) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))


def masked_items(batch: Mapping[Any, Any], mask: np.ndarray) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """Each entry and the environments that have it, which Gymnasium gives under the key with a leading underscore."""
    for key, value in batch.items():
        if not (isinstance(key, str) and key.startswith("_") and key[1:] in batch):
            yield key, value, _narrowed(mask, batch, key)


def _narrowed(mask: np.ndarray, batch: Mapping[Any, Any], key: Any) -> np.ndarray:
    own = batch.get(f"_{key}")
    return mask if own is None else mask & as_array(own).astype(bool, copy=False)


def as_batched_info(info: Any, size: int) -> Mapping[Any, Any]:
    """A mapping of batched entries, from that or from a sequence that has a mapping for some environments."""
    if info is None or isinstance(info, Mapping):
        return info or {}
    batch: dict[Any, np.ndarray] = {}
    for slot, own in enumerate(info):
        for key, value in (own or {}).items():
            if key not in batch:
                batch[key] = np.full(size, None)
            batch[key][slot] = value
    return batch


def look_up_batched(batch: Any, key: str, mask: np.ndarray) -> tuple[Any, np.ndarray]:
    """The entry of a key or a path, or None, and the environments that have it."""
    if not isinstance(batch, Mapping):
        if getattr(batch, "dtype", None) != np.dtype(object):
            return None, mask
        return _objects([look_up(own, key) if isinstance(own, Mapping) else None for own in batch]), mask
    if key in batch:
        return batch[key], _narrowed(mask, batch, key)
    head, _, rest = key.partition("/")
    if rest and head in batch:
        return look_up_batched(batch[head], rest, _narrowed(mask, batch, head))
    return None, mask


def columns(name: str, value: Any, mask: np.ndarray, faults: list[Fault] | None) -> Iterator[Column]:
    """The series in a batched value. With no list of `faults`, whatever is not one number an environment is skipped."""
    if is_absent(value) or not mask.any():
        return
    if isinstance(value, Mapping):
        for key, item, own in masked_items(value, mask):
            yield from columns(f"{name}/{key}", item, own, faults)
        return
    try:
        batch, batched = as_batch(value, len(mask))
        if faults is None and (not batched or batch.ndim > 1):
            return
        if batch.dtype.kind in "biuf":
            flat = batch.reshape(len(mask), -1).copy()  # simulators reuse their arrays
            names = [name] if batch.ndim == 1 else entry_names(name, batch.shape[1:])
            yield from (Column(entry, flat[:, index], mask) for index, entry in enumerate(names))
        else:
            yield from _columns_of_objects(name, batch, mask, faults)
    except Exception as error:
        if faults is not None:
            faults.append(Fault(error, mask))


def _columns_of_objects(name: str, batch: np.ndarray, mask: np.ndarray, faults: list[Fault] | None) -> Iterator[Column]:
    found: dict[str, Column] = {}
    for slot in np.flatnonzero(mask):
        errors: list[Exception] = []
        numbers = flatten_results({name: batch[slot]}) if faults is None else entries(name, batch[slot], errors)
        for entry, number in numbers.items():
            if entry not in found:
                found[entry] = Column(entry, np.zeros(len(mask)), np.zeros_like(mask))
            found[entry].values[slot], found[entry].mask[slot] = number, True
        if faults is not None:
            faults.extend(Fault(error, slot) for error in errors)
    yield from found.values()


def split(value: Any, slots: Any, size: int) -> list[Any]:
    """What each of these environments has of a batched value. A value with no leading axis of `size` is everyone's."""
    if isinstance(value, Mapping):
        shares: list[dict[Any, Any]] = [{} for _ in slots]
        for key, item, mask in masked_items(value, np.ones(size, dtype=bool)):
            for share, slot, own in zip(shares, slots, split(item, slots, size), strict=True):
                if mask[slot]:
                    share[key] = own
        return shares
    if hasattr(value, "detach"):
        value = as_array(value)
    batched = value.shape[:1] == (size,) if isinstance(value, np.ndarray) else isinstance(value, list | tuple)
    return [value[slot] for slot in slots] if batched and len(value) == size else [value] * len(slots)


def shares(batch: Any, slots: list[int]) -> list[Any]:
    """What each of these environments has of a batch of observations."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, own, strict=True)) for own in shares(tuple(batch.values()), slots)]
    if isinstance(batch, tuple):
        return list(zip(*(shares(part, slots) for part in batch), strict=True))
    return [None] * len(slots) if batch is None else list(as_array(batch)[slots])
