"""From the values of a call to a cell for each attribute of each environment."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.model.attributes import BOOL, FLOAT, INT, MAX_EXACT_INT, StoredAttribute, pack_attribute
from metrana.store.records.environment_attributes import HAS_TEXT, NOT_GIVEN
from metrana.write.calls.flattening import Flattener, check_path, is_array, is_list
from metrana.write.calls.validation import check_total_text

_ARRAY_KINDS = {"f": FLOAT, "i": INT, "u": INT, "b": BOOL}
_NUMBER_TYPES = (float, bool, np.float64, np.float32)  # NumPy might round a list of ints
_pack_float = struct.Struct("d").pack


class Cells(NamedTuple):
    """One attribute in one environment or in several, in the form of a `Grid`'s last three fields."""

    kinds: bytes
    numbers: bytes
    texts: Sequence[str] = ()

    @classmethod
    def of(cls, stored: StoredAttribute) -> "Cells":
        kind, number, text = pack_attribute(stored)
        if text is None:
            return cls(bytes((kind,)), _pack_float(number))
        return cls(bytes((kind | HAS_TEXT,)), _pack_float(number), (text,))

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        kinds, numbers, texts = zip(*parts, strict=True)
        return cls(b"".join(kinds), b"".join(numbers), [text for part in texts for text in part])

    def times(self, count: int) -> "Cells":
        return Cells(self.kinds * count, self.numbers * count, tuple(self.texts) * count)


_NOT_GIVEN = Cells(bytes((NOT_GIVEN,)), _pack_float(0))


class PerEnvironmentFlattener(Flattener):
    """Gathers attributes for `count` environments. A sequence of that length is a value for each."""

    def __init__(self, count: int, *, lenient: bool = False) -> None:
        super().__init__(lenient=lenient)
        self._count_of_environments = count

    def columns(self) -> dict[str, Cells]:
        cells = self.finish().items()
        texts = (one.text_value or "" for _, one in cells if type(one) is not Cells)
        check_total_text("value", sum(map(len, texts)) * self._count_of_environments)
        return {
            path: one if type(one) is Cells else Cells.of(one).times(self._count_of_environments) for path, one in cells
        }

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        count = self._count_of_environments
        if is_array(value) and tuple(value.shape)[:1] == (count,):
            self._add_each(path, _as_numpy(value), depth)
        elif is_list(value) and len(value) == count:
            kind, *others = set(map(type, value))
            self._add_each(path, value if others or kind not in _NUMBER_TYPES else np.array(value), depth)
        else:
            super().add(path, value, depth)

    def _add_each(self, path: str, values: Any, depth: int) -> None:
        if type(values) is np.ndarray and (cells := _exact_numbers(values)):
            self.attributes[check_path(path)] = cells
            return
        seen: dict[Any, dict[str, Cells]] = {}
        rows = []
        for value in values.tolist() if type(values) is np.ndarray and values.dtype.kind in "iuU" else values:
            # Categories recur, and flattening one takes several microseconds.
            key = value if type(value) in (str, int) else None
            if key is None or key not in seen:
                seen[key] = {name: Cells.of(stored) for name, stored in self.flattened(path, value, depth).items()}
            rows.append(seen[key])
        for name in dict.fromkeys(name for row in rows for name in row):
            self.attributes[name] = Cells.joined([row.get(name, _NOT_GIVEN) for row in rows])


def _as_numpy(array: Any) -> Any:
    """A masked entry, or any of an array that NumPy cannot hold, is left for flattening."""
    if isinstance(array, np.ndarray):
        return array if type(array) is np.ndarray else array.tolist()
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.double() if array.is_floating_point() else array).numpy()
    return np.asarray(array)


def _exact_numbers(values: Any) -> Cells | None:
    """None unless each is a float, a bool, or an int that a float holds exactly."""
    kind = FLOAT if values.dtype.name.startswith(("bfloat", "float8")) else _ARRAY_KINDS.get(values.dtype.kind)
    if kind is None or values.ndim != 1:
        return None
    numbers = values.astype(np.float64)
    if kind == INT and np.abs(numbers).max() >= MAX_EXACT_INT:
        return None
    if kind != FLOAT or not (odd := np.isnan(numbers) | (numbers.view(np.int64) == -(2**63))).any():
        return Cells(bytes((kind,)) * len(numbers), numbers.tobytes())
    kinds = (FLOAT + HAS_TEXT * odd).astype(np.uint8)
    return Cells(kinds.tobytes(), (numbers + 0.0).tobytes(), list(map(repr, numbers[odd].tolist())))
