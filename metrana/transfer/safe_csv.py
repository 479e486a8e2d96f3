"""CSV whose text cannot become a spreadsheet formula. Numbers stay numbers."""

import csv
import numbers
import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import IO, Any

__all__ = ["format_cell", "format_row", "guard", "unguard", "write_frame", "write_rows"]

_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"
_RISKY_START = re.compile(rf"['\"]*(?:\s|{_SIGN})")
# A spreadsheet set to another separator starts a cell there, whatever the quotes say.
_BEFORE_INNER_FORMULA = re.compile(rf"(?<=[;\t\r\n])(?=['\" ]*{_SIGN})")
_INNER_GUARD = re.compile(rf"(?<=[;\t\r\n])'(?=['\" ]*{_SIGN})")
_ALSO_QUOTED = ";\t\r\n"


def guard(text: str) -> str:
    """Put an apostrophe wherever a formula could start, and before text that a reader would trim."""
    text = _BEFORE_INNER_FORMULA.sub("'", text)
    return "'" + text if _needs_leading_guard(text) else text


def unguard(cell: str) -> str:
    """The text that `guard` was given. Other cells lose only the spaces around them."""
    guarded = cell.startswith("'") and _needs_leading_guard(cell[1:])
    return _INNER_GUARD.sub("", cell[1:] if guarded else cell.strip())


def format_cell(value: object) -> str:
    """One cell, quoted if need be. None, and pandas's NA and NaT, are empty; a NaN is `nan`."""
    return format_row([value, ""])[:-2]


def format_row(cells: Iterable[object]) -> str:
    """One line, with its line end."""
    return next(guarded_lines([map(_guarded, cells)]))


def write_rows(stream: IO[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, the header among them. Open a file with `newline=""`."""
    stream.writelines(guarded_lines(map(_guarded, row) for row in rows))


def write_frame(stream: IO[str], frame: Any) -> None:
    """Write a DataFrame's header and rows, without its index."""
    write_rows(stream, [frame.columns])
    write_rows(stream, frame.itertuples(index=False, name=None))


def guarded_lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """The lines of rows whose text is guarded already."""
    # The writer quotes any cell that holds a character of its line end, and returns what `write` returns.
    writer = csv.writer(SimpleNamespace(write=str), lineterminator=_ALSO_QUOTED)
    return (line[: -len(_ALSO_QUOTED)] + "\n" for line in map(writer.writerow, rows))


def _guarded(value: object) -> str:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return str(value) if isinstance(value, numbers.Real) else guard(str(value))


def _needs_leading_guard(text: str) -> bool:
    return bool(_RISKY_START.match(text)) or text[-1:].isspace()
