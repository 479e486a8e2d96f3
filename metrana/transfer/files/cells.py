"""Some rows of a table, from any kind of file, with their columns read as numbers, positions, times or text."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.store.records.columns import Floats, Ints
from metrana.transfer import safe_csv
from metrana.transfer.chunks import NO_TIME
from metrana.transfer.files import numerals
from metrana.transfer.problems import Place, column_option

Flags = NDArray[np.bool_]

_CELLS_PER_BLOCK = 1_000_000
_EPOCH = datetime(1970, 1, 1)
_QUARTER_HOUR = 900_000


def rows_per_block(width: int) -> int:
    return max(_CELLS_PER_BLOCK // max(width, 1), 1)


class Notation:
    """What a text file has shown so far of how it writes numbers and dates."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal, self.is_settled = decimal, decimal is not None
        self.date_orders = ["month", "day"]  # which of them may come first


@dataclass
class Block:
    """Columns go by their index in `header`. With a `notation`, every cell is text, as in a CSV file."""

    place: Place
    header: Sequence[str]
    frame: pd.DataFrame
    lines: Ints
    notation: Notation | None = None

    def error(self, row: Any, column: int, cause: str) -> MetranaValidationError:
        cell = self.frame.iloc[int(row), column]
        text = "" if pd.isna(cell) is True else str(cell)
        subject = repr(text if len(text) <= 60 else text[:57] + "...") if text else "the empty cell"
        return self.place.error(f"{subject} in column {self.header[column]!r} {cause}", int(self.lines[row]))

    def holds_only_text(self, column: int) -> bool:
        cells = self.frame.iloc[:, column]
        if pd.api.types.is_numeric_dtype(cells.dtype):
            return False
        texts = cells if self.notation else cells.dropna()
        return not any(map(numerals.is_number, map(str, texts))) and not all(map(numerals.is_missing, map(str, texts)))

    def numbers(self, column: int) -> tuple[Floats, Flags]:
        """The values, and which cells have one."""
        cells, decimal = self.frame.iloc[:, column], self.notation.decimal if self.notation else "."
        if pd.api.types.is_numeric_dtype(cells.dtype) and not pd.api.types.is_complex_dtype(cells.dtype):
            missing = (
                {} if isinstance(cells.dtype, np.dtype) else {"na_value": np.nan}
            )  # which would alter a NaN's bits
            return cells.to_numpy(np.float64, **missing), cells.notna().to_numpy()
        written = cells.tolist() if self.notation else []
        if written and "_" not in (text := "".join(written)) and (decimal == "." or "." not in text):
            with contextlib.suppress(ValueError):  # most columns are plain numbers, which need none of the care below
                values, present = np.full(len(written), np.nan), np.fromiter(map(bool, written), bool)
                values[present] = np.fromiter(map(float, filter(None, written)), np.float64)
                return values if "." in text else np.where(values == 0, 0.0, values), present  # no integer is -0
        codes, distinct = self._distinct(column)
        parsed: list[float | None] = []
        for code, cell in enumerate(distinct):
            try:
                parsed.append(float(cell) if isinstance(cell, numbers.Real) else numerals.parse(str(cell), decimal))
            except (ValueError, OverflowError) as error:
                raise self.error(np.argmax(codes == code), column, str(error)) from None
        parsed.append(None)
        return np.array(parsed, dtype=np.float64)[codes], np.array([value is not None for value in parsed])[codes]

    def positions(self, column: int, needed: Flags | bool = True) -> Ints:
        """Steps or episodes; -1 for an empty cell, in the rows where none is `needed`."""
        values, present = self.numbers(column)
        valid = (values >= 0) & (values <= MAX_POSITION) & (values == np.floor(values))
        for row in np.flatnonzero(values == MAX_POSITION):  # the next integer rounds to the same float
            valid[row] = str(self.frame.iloc[row, column]).strip() != str(MAX_POSITION + 1)
        if (bad := ~valid & (present | needed)).any():
            raise self.error(bad.argmax(), column, "must be a whole number from 0 to 2^53")
        return np.where(present, values, -1).astype(np.int64)

    def texts(self, column: int) -> tuple[Ints, list[str]]:
        """Each row's index into a list of texts, whose last entry is the empty one."""
        codes, distinct = self._distinct(column)
        texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in distinct]
        if self.notation:
            texts = [safe_csv.unguard(text) for text in texts]
        return np.where(codes < 0, len(texts), codes), [*texts, ""]

    def milliseconds(self, column: int) -> Ints:
        values, present = self.numbers(column)
        if (bad := present & ~(np.abs(values) <= MAX_POSITION)).any():
            raise self.error(bad.argmax(), column, "is not a time in milliseconds")
        return np.where(present, np.rint(values), NO_TIME).astype(np.int64)

    def times(self, column: int) -> Ints:
        """Milliseconds, from datetimes, dates as text, or a count since 1970 whose size gives its unit."""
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
            parsed, naive = (
                self._dates(texts, column),
                ~texts.str.contains(r"\d[T ]\d.*(?:[-+Z]|UTC|GMT)").to_numpy(bool),
            )
        times: Ints = parsed.dt.tz_localize(None).to_numpy("datetime64[ms]").astype(np.int64)
        # A time with no zone is local, as in logging.
        naive = naive & (times != NO_TIME)
        quarters, inverse = np.unique(times[naive] // _QUARTER_HOUR * _QUARTER_HOUR, return_inverse=True)
        local = [round((_EPOCH + timedelta(milliseconds=start)).timestamp() * 1000) for start in quarters.tolist()]
        times[naive] += (np.array(local, dtype=np.int64) - quarters)[inverse]
        return times

    def _dates(self, texts: pd.Series, column: int) -> pd.Series:
        """Where a date starts with its day or its month, the whole column must tell which."""
        notation, how = self.notation or Notation("."), f"To do without, use {column_option('timestamp', '')}"
        # The parser would take what a date lacks from today's.
        dates = texts.where(texts.str.contains(r"\d{4}|\w+[-./ ]\w+[-./, ]+\d\d"), "")
        first = dates.str.extract(r"^(\d\d?)\D")[0].astype("Float64").to_numpy(float, na_value=np.nan)
        readings = {}
        for order in notation.date_orders:
            day_first = order == "day" and not np.isnan(first).all()
            times = pd.to_datetime(dates, utc=True, format="mixed", dayfirst=day_first, errors="coerce")
            for row in np.flatnonzero(times.isna()):
                if not numerals.is_missing(texts.iloc[row]):
                    raise self.error(row, column, f"is not a time like 2024-01-31T12:00:00Z. {how}")
            if not (unlike := ~np.isnan(first) & (getattr(times.dt, order).to_numpy() != first)).any():
                readings[order] = times
        if len(readings) == 2:
            unlike = (readings["day"].ne(readings["month"]) & times.notna()).to_numpy()
        if not readings or (len(readings) == 2 and unlike.any()):
            cause = "is not a time that the column makes clear: day and month could be either way round"
            raise self.error(unlike.argmax(), column, f"{cause}. Write dates like 2024-01-31. {how}")
        notation.date_orders = list(readings)
        return next(iter(readings.values()))

    def _distinct(self, column: int) -> tuple[Ints, list[Any]]:
        cells = self.frame.iloc[:, column]
        try:
            codes, distinct = pd.factorize(cells)
        except (TypeError, NotImplementedError):
            raise self.place.error(f"column {self.header[column]!r} holds lists or other objects") from None
        return codes.astype(np.int64), distinct.tolist()


def frame_blocks(frame: pd.DataFrame, place: Place, advance: Callable[[int], object]) -> Iterator[Block]:
    header, size = [str(name) for name in frame.columns], rows_per_block(frame.shape[1])
    for start in range(0, len(frame), size):
        part = frame.iloc[start : start + size]
        yield Block(place, header, part, np.arange(start, start + len(part)))
        advance(len(part))
