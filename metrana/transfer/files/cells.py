"""Some rows of a table, from any kind of file, with their columns read as numbers, positions, times or text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_complex_dtype, is_datetime64_any_dtype, is_numeric_dtype

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.transfer import safe_csv
from metrana.transfer.chunks import NO_TIME
from metrana.transfer.problems import Place, column_option, option

Flags = NDArray[np.bool_]

_CELLS_PER_BLOCK = 1_000_000  # more cells make fewer calls to pandas, and take more memory
_EPOCH = datetime(1970, 1, 1)
_QUARTER_HOUR = 900_000
_NO_TIMES = f"To do without times, use {column_option('timestamp', '')}"
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none"})
_WORDS = {"true": 1.0, "false": 0.0, "\u221e": float("inf"), "-\u221e": -float("inf")}
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)")
# What is unambiguous has exactly one reading; 1,234 and 1.234 have two.
_READINGS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def rows_per_block(width: int) -> int:
    return max(_CELLS_PER_BLOCK // max(width, 1), 1)


@dataclass
class Block:
    """Columns go by their index in `header`. An empty cell is missing in `frame`."""

    place: Place
    header: Sequence[str]
    frame: pd.DataFrame
    lines: Ints
    is_csv: bool = False
    decimal: str | None = "."  # None where it could be either
    date_orders: list[str] = field(default_factory=lambda: ["month", "day"])  # a file's blocks share and narrow it

    def error(self, row: int | np.integer, column: int, cause: str) -> MetranaValidationError:
        cell = self.frame.iloc[int(row), column]
        text = "" if pd.isna(cell) is True else str(cell)
        subject = repr(text if len(text) <= 60 else text[:57] + "...") if text else "the empty cell"
        return self.place.error(f"{subject} in column {self.header[column]!r} {cause}", int(self.lines[row]))

    def check(self, column: int, bad: Flags, cause: str) -> None:
        if bad.any():
            raise self.error(bad.argmax(), column, cause)

    def holds_only_text(self, column: int) -> bool:
        cells = self.frame.iloc[:, column]
        texts = () if is_numeric_dtype(cells) else cells.dropna().astype(str).unique()
        return not any(map(is_number, texts)) and not _MISSING.issuperset(map(_normal, texts))

    def numbers(self, column: int) -> tuple[Floats, Flags]:
        """The values, and which cells have one."""
        cells = self.frame.iloc[:, column]
        if is_numeric_dtype(cells) and not is_complex_dtype(cells):
            missing = {} if isinstance(cells.dtype, np.dtype) else {"na_value": np.nan}  # it would alter a NaN's bits
            return cells.to_numpy(np.float64, **missing), cells.notna().to_numpy()
        codes, distinct = self._distinct(column)
        parsed: list[float | None] = []
        for code, cell in enumerate(distinct):
            try:
                parsed.append(float(cell) if isinstance(cell, Real) else _number(str(cell), self.decimal))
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
        self.check(column, ~valid & (present | needed), "must be a whole number from 0 to 2^53")
        return np.where(present, values, -1).astype(np.int64)

    def texts(self, column: int) -> tuple[Ints, list[str]]:
        """Each row's index into a list of texts, whose last entry is the empty one."""
        codes, distinct = self._distinct(column)
        texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in distinct]
        return np.where(codes < 0, len(texts), codes), [*(map(safe_csv.unguard, texts) if self.is_csv else texts), ""]

    def milliseconds(self, column: int) -> Ints:
        values, present = self.numbers(column)
        self.check(column, present & ~(np.abs(values) <= MAX_POSITION), "is not a time in milliseconds")
        return np.where(present, np.rint(values), NO_TIME).astype(np.int64)

    def times(self, column: int) -> Ints:
        """Milliseconds, from datetimes, dates as text, or a count since 1970 whose size gives its unit."""
        cells = self.frame.iloc[:, column]
        if is_datetime64_any_dtype(cells):
            return _milliseconds(pd.to_datetime(cells, utc=True), cells.dt.tz is None)
        if self.holds_only_text(column):
            texts = cells.astype("string").str.strip().fillna("")
            has_zone = texts.str.contains(r"\d[T ]\d.*(?:[-+Z]|UTC|GMT)").to_numpy(bool)
            return _milliseconds(self._dates(texts, column), ~has_zone)
        values, present = self.numbers(column)
        how = f"If it counts milliseconds, use {column_option('timestamp_ms', self.header[column])}. {_NO_TIMES}"
        self.check(column, present & ~((values >= 1e8) & (values < 1e20)), f"is not a time since 1970. {how}")
        per_unit = np.select([values < 1e11, values < 1e14, values < 1e17], [1e3, 1, 1e-3], 1e-6)
        return np.where(present, np.rint(values * per_unit), NO_TIME).astype(np.int64)

    def _dates(self, texts: pd.Series, column: int) -> pd.Series:
        """Where a date starts with its day or its month, the whole column must tell which."""
        # The parser would take what a date lacks from today's.
        dates = texts.where(texts.str.contains(r"\d{4}|\w+[-./ ]\w+[-./, ]+\d\d"), "")
        first = dates.str.extract(r"^(\d\d?)\D")[0].astype("Float64").to_numpy(float, na_value=np.nan)
        has_order, readings = ~np.isnan(first), {}
        for order in self.date_orders if has_order.any() else ["year"]:
            times = pd.to_datetime(dates, utc=True, format="mixed", dayfirst=order == "day", errors="coerce")
            unread = texts.isin([text for text in texts[times.isna()].unique() if _normal(text) not in _MISSING])
            self.check(column, unread.to_numpy(bool), f"is not a time like 2024-01-31T12:00:00Z. {_NO_TIMES}")
            if not (unclear := has_order & (getattr(times.dt, order).to_numpy() != first)).any():
                readings[order] = times
        if len(readings) == 2:
            unclear = (readings["day"].ne(readings["month"]) & times.notna()).to_numpy()
        cause = "is not a time that the column makes clear: day and month could be either way round"
        self.check(column, unclear & (len(readings) != 1), f"{cause}. Write dates like 2024-01-31. {_NO_TIMES}")
        self.date_orders[:] = [order for order in self.date_orders if order in readings or not has_order.any()]
        return next(iter(readings.values()))

    def _distinct(self, column: int) -> tuple[Ints, list[Any]]:
        cells = self.frame.iloc[:, column]
        try:
            codes, distinct = pd.factorize(cells)
        except (TypeError, NotImplementedError):
            raise self.place.error(f"column {self.header[column]!r} holds lists or other objects") from None
        return codes.astype(np.int64), distinct.tolist()


def _milliseconds(in_utc: pd.Series, is_local: Flags | bool) -> Ints:
    """A time that had no zone is local, as in logging."""
    times: Ints = in_utc.dt.tz_localize(None).to_numpy("datetime64[ms]").astype(np.int64)
    is_local = is_local & (times != NO_TIME)
    quarters, inverse = np.unique(times[is_local] // _QUARTER_HOUR * _QUARTER_HOUR, return_inverse=True)
    local = [round((_EPOCH + timedelta(milliseconds=start)).timestamp() * 1000) for start in quarters.tolist()]
    times[is_local] += (np.array(local, dtype=np.int64) - quarters)[inverse]
    return times


def _number(cell: str, decimal: str | None) -> float | None:
    """None for a cell that marks a missing value. Raises ValueError with the rest of a sentence about the cell."""
    text = _normal(cell)
    if text in _MISSING or text in _WORDS:
        return _WORDS.get(text)
    if (decimal == "." or "." not in text) and _PLAIN.fullmatch(text):
        return float(text)
    readings = _readings(text)
    if decimal in readings:
        return readings[decimal]
    if decimal is None and len(set(readings.values())) == 1:
        return readings.popitem()[1]
    if not readings:
        raise ValueError("is not a number")
    how = option("--decimal . or --decimal ,", "decimal=")
    if decimal is None:
        raise ValueError(f"could be {readings['.']:g} or {readings[',']:g}. Give the decimal mark with {how}")
    raise ValueError(f"is not a number with the decimal mark {decimal!r}. If that is the wrong mark, use {how}")


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    text = _normal(cell)
    return bool(text in _WORDS or _PLAIN.fullmatch(text) or _readings(text))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in only one way."""
    readings = (_readings(_normal(cell)) for cell in cells if "." in cell or "," in cell)
    return next((mark for by_mark in readings if len(by_mark) == 1 for mark in by_mark), None)


def _normal(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip().lower()


def _readings(text: str) -> dict[str, float]:
    return {
        mark: float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", "."))
        for mark, pattern in _READINGS.items()
        if pattern.fullmatch(text)
    }
