"""Some rows of a table, from any kind of file, with their columns read as numbers, positions, times or text."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.store.records.columns import Floats, Ints
from metrana.transfer import numerals, safe_csv
from metrana.transfer.points import NO_TIME
from metrana.transfer.problems import Place, column_option, shown

Flags = NDArray[np.bool_]

_CELLS_PER_BLOCK = 1_000_000
_EPOCH = datetime(1970, 1, 1)
_QUARTER_HOUR = 900_000


def rows_per_block(width: int) -> int:
    return max(_CELLS_PER_BLOCK // max(width, 1), 1)


@dataclass
class Block:
    """Columns go by their index in `header`. In `frame`, whatever pandas calls missing is an empty cell."""

    place: Place
    header: Sequence[str]
    frame: pd.DataFrame
    lines: Ints
    decimal: str | None = "."
    from_text: bool = False

    def error(self, row: Any, column: int, cause: str) -> MetranaValidationError:
        cell = self.frame.iloc[int(row), column]
        subject = "the empty cell" if pd.isna(cell) is True else shown(cell)
        return self.place.error(f"{subject} in column {self.header[column]!r} {cause}", int(self.lines[row]))

    def holds_only_text(self, column: int) -> bool:
        cells = self.frame.iloc[:, column]
        if pd.api.types.is_numeric_dtype(cells.dtype):
            return False
        texts = [text for text in cells.dropna().astype(str).unique() if not numerals.is_missing(text)]
        return bool(texts) and not any(map(numerals.is_number, texts))

    def numbers(self, column: int) -> tuple[Floats, Flags]:
        """The values, and which cells have one."""
        cells = self.frame.iloc[:, column]
        if pd.api.types.is_numeric_dtype(cells.dtype) and not pd.api.types.is_complex_dtype(cells.dtype):
            values = (
                cells.to_numpy(np.float64)
                if isinstance(cells.dtype, np.dtype)
                else cells.to_numpy(float, na_value=np.nan)
            )
            return values, cells.notna().to_numpy()
        codes, distinct = self._distinct(column)
        parsed: list[float | None] = []
        for code, cell in enumerate(distinct):
            try:
                is_real = isinstance(cell, numbers.Real)
                parsed.append(float(cell) if is_real else numerals.parse_number(str(cell), self.decimal))
            except (ValueError, OverflowError) as error:
                raise self.error(np.argmax(codes == code), column, str(error)) from None
        parsed.append(None)
        return np.array(parsed, dtype=np.float64)[codes], np.array([value is not None for value in parsed])[codes]

    def positions(self, column: int, needed: Flags | bool = True) -> Ints:
        """Steps or episodes; -1 for an empty cell, in the rows where none is `needed`."""
        values, present = self.numbers(column)
        valid = (values >= 0) & (values <= MAX_POSITION) & (values == np.floor(values))
        if self.frame.iloc[:, column].dtype == np.int64:
            valid &= self.frame.iloc[:, column].to_numpy() <= MAX_POSITION
        if (bad := ~valid & (present | needed)).any():
            raise self.error(bad.argmax(), column, "must be a whole number from 0 to 2^53")
        return np.where(present, values, -1).astype(np.int64)

    def texts(self, column: int) -> tuple[Ints, list[str]]:
        """Each row's index into a list of texts, whose last entry is the empty one."""
        codes, distinct = self._distinct(column)
        texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in distinct]
        if self.from_text:
            texts = [safe_csv.unguard(text) for text in texts]
        return np.where(codes < 0, len(texts), codes), [*texts, ""]

    def milliseconds(self, column: int) -> Ints:
        values, present = self.numbers(column)
        if (bad := present & ~(np.abs(values) <= MAX_POSITION)).any():
            raise self.error(bad.argmax(), column, "is not a time in milliseconds")
        return np.where(present, np.rint(values), NO_TIME).astype(np.int64)

    def times(self, column: int) -> Ints:
        """Milliseconds, from datetimes, ISO 8601 text, or a count since 1970 whose size gives its unit."""
        cells = self.frame.iloc[:, column]
        if pd.api.types.is_datetime64_any_dtype(cells.dtype) or self.holds_only_text(column):
            return self._datetimes(column)
        values, present = self.numbers(column)
        if (bad := present & ~((values >= 1e8) & (values < 1e20))).any():
            cause = (
                f"is not a time since 1970. If it counts milliseconds, use "
                f"{column_option('timestamp_ms', self.header[column])}; if it is no time at all, "
                f"use {column_option('timestamp', '')}"
            )
            raise self.error(bad.argmax(), column, cause)
        per_unit = np.select([values < 1e11, values < 1e14, values < 1e17], [1e3, 1, 1e-3], 1e-6)
        return np.where(present, np.rint(values * per_unit), NO_TIME).astype(np.int64)

    def _datetimes(self, column: int) -> Ints:
        cells = self.frame.iloc[:, column]
        if pd.api.types.is_datetime64_any_dtype(cells.dtype):
            parsed, naive = pd.to_datetime(cells, utc=True), np.full(len(cells), cells.dt.tz is None)
        else:
            texts = cells.astype("string").str.strip().fillna("")
            parsed = pd.to_datetime(texts, utc=True, format="ISO8601", errors="coerce")
            for row in np.flatnonzero(parsed.isna()):
                if not numerals.is_missing(texts.iloc[row]):
                    cause = (
                        f"is not a time like 2024-01-31T12:00:00Z. To do without, use {column_option('timestamp', '')}"
                    )
                    raise self.error(row, column, cause)
            naive = ~texts.str.contains(r"\d[T ]\d.*[-+Z]").to_numpy(bool)
        times: Ints = parsed.dt.tz_localize(None).to_numpy("datetime64[ms]").astype(np.int64)
        # A time with no zone is local, as in logging.
        naive = naive & (times != NO_TIME)
        quarters, inverse = np.unique(times[naive] // _QUARTER_HOUR * _QUARTER_HOUR, return_inverse=True)
        local = [round((_EPOCH + timedelta(milliseconds=start)).timestamp() * 1000) for start in quarters.tolist()]
        times[naive] += (np.array(local, dtype=np.int64) - quarters)[inverse]
        return times

    def _distinct(self, column: int) -> tuple[Ints, list[Any]]:
        cells = self.frame.iloc[:, column]
        try:
            codes, distinct = pd.factorize(cells)
        except (TypeError, NotImplementedError):
            raise self.place.error(f"column {self.header[column]!r} holds lists or other objects") from None
        return codes.astype(np.int64), distinct.tolist()


def frame_blocks(frame: pd.DataFrame, place: Place) -> Iterator[Block]:
    header, size = [str(name) for name in frame.columns], rows_per_block(frame.shape[1])
    for start in range(0, len(frame), size):
        part = frame.iloc[start : start + size]
        yield Block(place, header, part, np.arange(start, start + len(part)))
