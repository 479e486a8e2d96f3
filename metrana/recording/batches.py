"""From the batched values of a vector environment to one array of numbers for each series."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from metrana.recording.values import as_array, entries, entry_names, flatten_results, is_absent, look_up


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
        if not (isinstance(key, str) and key.startswith("_") and key[1:] in batch and _is_mask(value, len(mask))):
            yield key, value, _narrowed(mask, batch, key)


def _narrowed(mask: np.ndarray, batch: Mapping[Any, Any], key: Any) -> np.ndarray:
    present = batch.get(f"_{key}")
    return mask & as_array(present) if _is_mask(present, len(mask)) else mask


def _is_mask(value: Any, size: int) -> bool:
    """An environment may have a key of its own that starts with an underscore."""
    if isinstance(value, list):
        return len(value) == size and all(isinstance(flag, bool | np.bool_) for flag in value)
    return getattr(value, "shape", None) == (size,) and as_array(value).dtype == bool


def as_batched_info(info: Any, size: int) -> Mapping[Any, Any]:
    """A mapping of batched entries, from that or from a sequence that has a mapping for some environments."""
    if info is None or isinstance(info, Mapping):
        return info or {}
    batch: dict[Any, np.ndarray] = {}
    for slot, single in enumerate(info):
        for key, value in single.items() if isinstance(single, Mapping) else ():
            if key not in batch:
                batch[key] = np.full(size, None)
            batch[key][slot] = value
    return batch


def look_up_batched(batch: Any, key: str, mask: np.ndarray) -> tuple[Any, np.ndarray]:
    """The entry of a key or a path, or None, and the environments that have it."""
    if not isinstance(batch, Mapping):
        if getattr(batch, "dtype", None) != np.dtype(object):
            return None, mask
        return _objects([look_up(info, key) if isinstance(info, Mapping) else None for info in batch]), mask
    if key in batch:
        return batch[key], _narrowed(mask, batch, key)
    head, _, rest = key.partition("/")
    if rest and head in batch:
        return look_up_batched(batch[head], rest, _narrowed(mask, batch, head))
    return None, mask


def columns(
    name: str, value: Any, mask: np.ndarray, faults: list[Fault] | None, parents: tuple[int, ...] = ()
) -> Iterator[Column]:
    """The series in a batched value. With no list of `faults`, whatever is not one number an environment is skipped."""
    if is_absent(value) or not mask.any() or id(value) in parents:  # a mapping may hold itself
        return
    if isinstance(value, Mapping):
        for key, item, present in masked_items(value, mask):
            yield from columns(f"{name}/{key}", item, present, faults, (*parents, id(value)))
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
    by_name: dict[str, Column] = {}
    for slot in np.flatnonzero(mask):
        errors: list[Exception] = []
        numbers = flatten_results({name: batch[slot]}) if faults is None else entries(name, batch[slot], errors)
        for entry, number in numbers.items():
            if entry not in by_name:
                by_name[entry] = Column(entry, np.zeros(len(mask)), np.zeros_like(mask))
            by_name[entry].values[slot], by_name[entry].mask[slot] = number, True
        if faults is not None:
            faults.extend(Fault(error, slot) for error in errors)
    yield from by_name.values()


def split(value: Any, slots: Any, size: int) -> list[Any]:
    """What each of these environments has of a batched value. A value with no leading axis of `size` is everyone's."""
    if isinstance(value, Mapping):
        mappings: list[dict[Any, Any]] = [{} for _ in slots]
        for key, item, mask in masked_items(value, np.ones(size, dtype=bool)):
            for mapping, slot, part in zip(mappings, slots, split(item, slots, size), strict=True):
                if mask[slot]:
                    mapping[key] = part
        return mappings
    if hasattr(value, "detach") or getattr(value, "ndim", 0) > 0:  # torch's tensors, and NumPy's and JAX's arrays
        value = as_array(value)
    batched = value.shape[:1] == (size,) if isinstance(value, np.ndarray) else isinstance(value, list | tuple)
    return [value[slot] for slot in slots] if batched and len(value) == size else [value] * len(slots)


def shares(batch: Any, slots: list[int], space: Any = None) -> list[Any]:
    """What each of these environments has of a batch of observations or actions. A part that is no batch gives None.

    Gymnasium batches a `Tuple` space as a tuple of parts, and a `Text`, `Sequence` or `Graph` space as a tuple of
    environments. One environment's `space`, if it is known, tells those apart.
    """
    if isinstance(batch, Mapping):
        parts = {key: shares(part, slots, _part_of(space, key)) for key, part in batch.items()}
        return [{key: part[index] for key, part in parts.items()} for index in range(len(slots))]
    if _is_tuple_of_parts(batch, space):
        return list(
            zip(*(shares(part, slots, _part_of(space, index)) for index, part in enumerate(batch)), strict=True)
        )
    try:
        return [batch[slot] for slot in slots] if isinstance(batch, list | tuple) else list(as_array(batch)[slots])
    except (LookupError, TypeError, ValueError):
        return [None] * len(slots)


def by_part(batch: Any, space: Any) -> Any:
    """The batch, with each `OneOf` space in it turned from a tuple of environments into a tuple of its two parts."""
    if isinstance(batch, Mapping):
        return {key: by_part(part, _part_of(space, key)) for key, part in batch.items()}
    if isinstance(batch, tuple) and _is_space(space, "OneOf"):
        return tuple(map(list, zip(*batch, strict=True)))
    if isinstance(batch, tuple) and _is_space(space, "Tuple"):
        return tuple(by_part(part, _part_of(space, index)) for index, part in enumerate(batch))
    return batch


def _is_tuple_of_parts(batch: Any, space: Any) -> bool:
    if not (isinstance(batch, tuple) and batch):
        return False
    return not isinstance(batch[0], str) if space is None else _is_space(space, "Tuple")


def _is_space(space: Any, kind: str) -> bool:
    """By name, since this package does not import Gymnasium."""
    return any(cls.__name__ == kind for cls in type(space).__mro__)


def _part_of(space: Any, key: Any) -> Any:
    try:
        return space.spaces[key]
    except (AttributeError, LookupError, TypeError):  # unknown, or a wrapper changed the values and not the space
        return None
