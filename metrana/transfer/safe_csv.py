"""CSV whose text cannot become a spreadsheet formula. Numbers stay numbers."""

import csv
import numbers
import re
from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO

_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"
_NEEDS_GUARD = re.compile(rf"(?s)['\"]*(?:\s|{_SIGN})|.*\s\Z")
# A spreadsheet set to another separator starts a cell there, whatever the quotes say.
_BEFORE_INNER_FORMULA = re.compile(rf"(?<=[;\t\r\n])(?=['\" ]*{_SIGN})")
_INNER_GUARD = re.compile(rf"(?<=[;\t\r\n])'(?=['\" ]*{_SIGN})")
_ALSO_QUOTED = ";\t\r\n"


def guard(text: str) -> str:
    """Put an apostrophe wherever a formula could start, and before text that a reader would trim."""
    text = _BEFORE_INNER_FORMULA.sub("'", text)
    return "'" + text if _NEEDS_GUARD.match(text) else text


def unguard(cell: str) -> str:
    """The text that `guard` was given. Other cells lose only the spaces around them."""
    guarded = cell.startswith("'") and _NEEDS_GUARD.match(cell[1:])
    return _INNER_GUARD.sub("", cell[1:] if guarded else cell.strip())


def format_row(cells: Iterable[object]) -> str:
    """One line, with its line end. None, and pandas's NA and NaT, are empty; a NaN is `nan`."""
    cells = (None if type(cell).__name__ in ("NAType", "NaTType") else cell for cell in cells)
    texts = ("" if c is None else str(c) if isinstance(c, numbers.Real) else guard(str(c)) for c in cells)
    # The writer quotes any cell that holds a character of its line end, and returns what `write` returns.
    writer = csv.writer(SimpleNamespace(write=str), lineterminator=_ALSO_QUOTED)
    return str(writer.writerow(texts)).removesuffix(_ALSO_QUOTED) + "\n"


def write_rows(stream: IO[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, the header among them. Open a file with `newline=""`."""
    stream.writelines(map(format_row, rows))
