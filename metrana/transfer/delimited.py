"""The one reader of delimited text, as tools write it and as people save it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from metrana.transfer import numerals, safe_csv
from metrana.transfer.block import Block
from metrana.transfer.problems import Place
from metrana.transfer.text import count_lines, is_terminated

_SEPARATORS = ",;\t|"
_HEAD_LINES = 200
_RECENT_ROWS = 20
# Before 3.1, pandas's default parser can be off in the last bit.
_PANDAS = tuple(int(part) for part in pd.__version__.split(".")[:2])
_EXACT_FLOATS = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}

Row = list[str]


class _Start(NamedTuple):
    """A candidate for the table's first row. The least is the best."""

    unlike_a_table: bool
    line: int
    minus_width: int
    separator: str
    end_line: int
    cells: Row


def normal_name(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class DelimitedText:
    """A table that starts at the first row that `is_start` accepts. `header` is empty if there is none."""

    def __init__(
        self,
        blocks: Iterator[str],
        place: Place,
        is_start: Callable[[Row], bool],
        separator: str | None = None,
        decimal: str | None = None,
    ) -> None:
        self.place = place
        self._decimal = decimal
        self._source = blocks
        self._lines: list[str] = []
        for block in blocks:
            self._lines += _split_lines(block)
            if len(self._lines) >= _HEAD_LINES:
                break
        candidates = (start for mark in separator or _SEPARATORS for start in self._starts(mark, is_start))
        start = min(candidates, default=None)
        self.header: Row = [safe_csv.unguard(cell) for cell in start.cells] if start else []
        self.preamble = "".join(self._lines[: start.line if start else _HEAD_LINES])
        self._separator = start.separator if start else ","
        self._header_line, self._line = (start.line, start.end_line) if start else (0, len(self._lines))

    def name_columns(self, header: Row) -> None:
        """Say that the first row is data, and that these are the columns' names."""
        self.header, self._line = header, self._header_line

    def blocks(self, text_columns: Collection[int] = ()) -> Iterator[Block]:
        """The rows below the header. `text_columns` are never read as numbers, so `007` stays as it is."""
        body, self._lines = self._lines[self._line :], []
        unterminated = [body.pop()] if body and not is_terminated(body[-1]) else []
        self._source = itertools.chain(["".join(body)], unterminated, self._source)
        numeric = [column for column in range(len(self.header)) if column not in text_columns]
        self._decimal = self._decimal or numerals.decimal_mark(
            row[column] for _, _, row in self._rows(body[:2000]) if len(row) >= len(self.header) for column in numeric
        )
        del body
        recent = ""
        for text in self._source:
            if not text.strip():
                self._line += count_lines(text)
                continue
            if not is_terminated(text) and not self._last_line_is_whole(text, recent):
                return
            recent = text[-1 << 16 :]
            frame, lines = self._read_regular(text, text_columns) or self._read_row_by_row(text)
            if self._decimal is None:
                cells = (frame.iloc[:, column] for column in numeric)
                written = itertools.chain.from_iterable(c.dropna() for c in cells if c.dtype.kind not in "iufb")
                self._decimal = numerals.decimal_mark(map(str, written))
            if len(frame):
                yield Block(self.place, self.header, frame, lines, self._block_decimal(text), from_text=True)

    def _block_decimal(self, text: str) -> str | None:
        """Until a cell settles it, a point is the decimal mark unless something suggests a European spreadsheet."""
        if self._decimal is None and self._separator != ";":
            return None if re.search(r'"[-+\d.]+,\d+"' if self._separator == "," else r"\d,\d", text) else "."
        return self._decimal

    def _rows(self, lines: Sequence[str], separator: str | None = None) -> Iterator[tuple[int, int, Row]]:
        """The non-empty rows of some lines, as far as they can be read, each with its range of lines."""
        reader = csv.reader(lines, delimiter=separator or self._separator, skipinitialspace=True)
        line = 0
        try:
            for row in reader:
                if "".join(row).strip():
                    yield line, reader.line_num, row
                line = reader.line_num
        except csv.Error:
            return

    def _starts(self, separator: str, is_start: Callable[[Row], bool]) -> Iterator[_Start]:
        rows = list(self._rows(self._lines[:_HEAD_LINES], separator))
        for index, (line, end_line, row) in enumerate(rows):
            # NumPy writes its header as a comment.
            cells = _without_trailing_blanks([re.sub(r"^#\s+(?=[^\W\d])", "", row[0]), *row[1:]])
            if len(cells) > 1 and is_start(cells):
                # A title can hold a column's name too, but then the real header comes before any row of numbers.
                below = (other for _, _, other in rows[index + 1 :])
                above_numbers = itertools.takewhile(lambda other: not any(map(numerals.is_number, other)), below)
                if all(map(numerals.is_number, cells[:2])) or not any(map(is_start, above_numbers)):
                    fits = all(_fits(other, len(cells)) for _, _, other in rows[index + 1 : index + 2])
                    yield _Start(not fits, line, -len(cells), separator, end_line, cells)
                    return

    def _read_regular(self, text: str, text_columns: Collection[int]) -> tuple[pd.DataFrame, np.ndarray] | None:
        """With pandas, which is quick but pads short rows silently: so only if every line is one full row."""
        data = (text.replace("\r\n", "\n") if "\r" in text else text).encode()
        if b"\r" in data or not self._separator.isascii() or not data.endswith(b"\n"):
            return None
        width = len(self.header)
        raw = np.frombuffer(data, np.uint8)
        breaks = np.flatnonzero((raw == ord(self._separator)) | (raw == ord("\n")))
        count = data.count(b"\n")
        if b'"' in data:
            quotes = np.flatnonzero(raw == ord('"'))
            if not np.isin(raw[quotes[::2] - 1], list(f'{self._separator}\n"'.encode())).all():
                return None
            breaks = breaks[np.searchsorted(quotes, breaks) % 2 == 0]
        if len(breaks) != count * width or (raw[breaks[width - 1 :: width]] != ord("\n")).any():
            return None
        decimal = self._block_decimal(text)
        if decimal is None and re.search(r"\d[.,]\d", text):
            return None
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=self._separator,
            header=None,
            dtype=dict.fromkeys(text_columns, object),
            decimal=decimal or ".",
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **_EXACT_FLOATS,
        )
        if len(frame) != count or frame.isna().all(axis=1).any():
            return None
        self._line += count
        return frame, np.arange(self._line - count, self._line) + 1

    def _read_row_by_row(self, text: str) -> tuple[pd.DataFrame, np.ndarray]:
        pending = _split_lines(text)

        def feed() -> Iterator[str]:
            # A quoted cell can run on into the next block.
            yield from pending
            for more in self._source:
                added = _split_lines(more)
                pending.extend(added)
                yield from added

        reader = csv.reader(feed(), delimiter=self._separator, skipinitialspace=True)
        width, rows, lines = len(self.header), [], []
        while reader.line_num < len(pending):
            line = self._line + reader.line_num + 1
            try:
                row = next(reader)
            except csv.Error as error:
                raise self.place.error(f"a quotation mark is never closed ({error})", line) from None
            if not "".join(row).strip():
                continue
            if not _fits(row, width):
                if row[0].startswith("#"):
                    continue
                if reader.line_num == len(pending) and len(row) < width and not is_terminated(pending[-1]):
                    self.place.warn_of_cut(line)
                    break
                cause = (
                    f"it has {len(row)} cell{'s' * (len(row) != 1)} where the table has {width} columns: "
                    "it is damaged, or two processes' rows are spliced into one. Mend or delete the line"
                )
                raise self.place.error(cause, line)
            rows.append([cell or None for cell in row[:width]])
            lines.append(line)
        self._line += len(pending)
        return pd.DataFrame(rows, columns=range(width), dtype=object), np.array(lines, dtype=np.int64)

    def _last_line_is_whole(self, text: str, recent: str) -> bool:
        """Judge a line that has no line end, which is how both a crash and some editors leave a file."""
        width, line = len(self.header), self._line + 1
        row = next((row for _, _, row in self._rows([text])), None)
        if row is None or len(row) > width:
            return True
        before = self._rows(_split_lines(recent)[-_RECENT_ROWS:])
        above = [other[-1].strip() for _, _, other in before if len(other) == width]
        if len(row) < width or text.count('"') % 2 or _looks_cut(row[-1].strip(), above):
            self.place.warn_of_cut(line)
            return False
        self.place.warn("this last line has no line end. It is kept: check that its last cell is not cut off", line)
        return True


def _looks_cut(cell: str, above: Sequence[str]) -> bool:
    """Whether the last cell of a file falls short of those above it."""
    if cell in above or not all(above):
        return False
    if not above:
        return cell in ("", "-")
    if not all(map(numerals.is_number, above)):
        return any(other.startswith(cell) for other in above)
    if not numerals.is_number(cell) or cell.endswith((".", ",")):
        return True
    lengths = sorted(len(other.lstrip("-")) for other in above)
    length = len(cell.lstrip("-"))
    fixed_width = len(above) >= 5 and lengths[0] == lengths[-1] >= 4
    return length < lengths[0] if fixed_width else lengths[0] >= 6 and length <= lengths[0] - 2


def _fits(row: Row, width: int) -> bool:
    return len(row) == width or (len(row) > width and not "".join(row[width:]).strip())


def _without_trailing_blanks(row: Row) -> Row:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()
