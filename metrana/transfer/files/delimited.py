"""The one reader of delimited text, as tools write it and as people save it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from metrana.model.arrays import Ints
from metrana.transfer import safe_csv
from metrana.transfer.files.cells import Block, decimal_mark, is_number
from metrana.transfer.files.text_files import LONGEST_LINE, count_lines
from metrana.transfer.problems import Place

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = "\t;,|"
_HEAD_LINES = 200  # searched for the header: more allow a longer title, and cost time on every file
_RECENT_ROWS = 20  # with which a last line is compared, to tell whether it is cut off
_SUMMARY = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|(average|mean|min|max|median))\s*:?")
_MOST_SUMMARY_ROWS = 5  # at a table's end
# Before 3.1, pandas's default parser can be off in the last bit.
_EXACT = {"float_precision": "round_trip"} if [*map(int, pd.__version__.split(".")[:2])] < [3, 1] else {}


def normal_name(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass
class DelimitedText:
    """A table whose header has a column that `is_known` by its normal name. `header` is empty if there is none."""

    source: Iterator[str]
    place: Place
    is_known: Callable[[str], bool]
    default_names: Sequence[str]  # the header of a file that starts with as many numbers
    separator: str
    decimal: str | None

    def __post_init__(self) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # Tune writes long lists in one cell
        self.header, self.has_header, self._recent = list[str](), True, ""
        lines, given, first, self._line = list[str](), self.separator, _HEAD_LINES, 0
        while len(lines) < _HEAD_LINES and (text := next(self.source, "")):
            lines += _split(text)
        for number, line in enumerate(head := lines[:_HEAD_LINES]):
            if number < self._line:  # a header of several lines
                continue
            # A title can hold a column's name too, so the header is the last such row before any numbers.
            if self.header and any(map(is_number, next(_reader([line], self.separator), []))):
                break
            reader = _reader(head[number:], mark := given or _sniff(line, self.is_known))
            cells, names = [safe_csv.unguard(cell) for cell in next(reader, [])], self.default_names
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) < max(len(names), 2):
                continue
            cells[0] = re.sub(r"^#\s+(?=[^\W\d])", "", cells[0])  # NumPy writes its header as a comment
            if any(self.is_known(normal_name(cell)) for cell in cells):
                self.header, self.separator, first, self._line = cells, mark, number, number + reader.line_num
            elif names and all(map(is_number, cells[: len(names)])):
                self.header = [*names, *(f"column_{n + 1}" for n in range(len(names), len(cells)))]
                self.has_header, self.separator, first, self._line = False, mark, number, number
                break
        self.preamble = "".join(head[:first])
        self.source = itertools.chain(["".join(lines[self._line :])], self.source)

    def blocks(self, text_columns: Collection[int] = ()) -> Iterator[Block]:
        """The rows below the header. `text_columns` are never read as numbers, so `007` stays as it is."""
        date_orders = ["month", "day"]
        for text, lines in map(self._full_rows, self.source):
            text, lines = self._without_summary(text, lines, text_columns)
            if len(lines):
                decimal = self.decimal or self._find_decimal(text, lines, text_columns)
                types = dict.fromkeys(text_columns, object) if decimal else object
                frame = self._parse(text, lines, decimal=decimal or ".", dtype=types).dropna(how="all")
                if len(frame):
                    yield Block(self.place, self.header, frame, lines[frame.index], True, decimal, date_orders)
                self._recent = text[-1 << 16 :]

    def _without_summary(self, text: str, lines: Ints, text_columns: Collection[int]) -> tuple[str, Ints]:
        """People add a row such as "Total" below a table. Its numbers are no points."""
        for _ in range(min(_MOST_SUMMARY_ROWS, len(lines) - (not self._recent))):
            start = text.rfind("\n", 0, -1) + 1
            cells = [cell.strip() for cell in next(_reader([text[start:]], self.separator), [])]
            column, word = next(((index, cell) for index, cell in enumerate(cells) if cell), (0, ""))
            if not (summary := _SUMMARY.fullmatch(word)) or len(cells) < len(self.header):
                break
            above = _reader(_split(self._recent + text[:start]), self.separator)
            if any(row[column : column + 1] == [word] for row in above):
                break  # it is one of the column's values
            if column in text_columns:  # where it could be the name of a metric or an environment
                if summary[1] or word.islower():
                    break
                cause = f"{word!r} in column {self.header[column]!r} looks like a row of totals"
                raise self.place.error(f"{cause}. Delete the row or, if it holds points, rename it", lines[-1])
            self.place.warn(f"the row {word!r} sums up the others, so it is left out", lines[-1])
            text, lines = text[:start], lines[:-1]
        return text, lines

    def _parse(self, text: str, lines: Ints, **how: Any) -> pd.DataFrame:
        how |= {"sep": self.separator, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
        how |= {"low_memory": False, **_EXACT} if self.separator.isascii() else {"engine": "python", "dtype": object}
        try:
            data, columns = io.BytesIO(text.encode()), range(len(self.header))
            return pd.read_csv(data, header=None, usecols=columns, skip_blank_lines=False, **how)
        except pd.errors.ParserError as error:
            raise self.place.error(f"a quotation mark is not closed ({error})", lines[-1]) from None

    def _find_decimal(self, text: str, lines: Ints, text_columns: Collection[int]) -> str | None:
        """Until a cell settles it, a point is the decimal mark unless something suggests a European spreadsheet."""
        european = re.search({";": r"[.,]\d", ",": r'"[-+\d.]+,\d+"'}.get(self.separator, r",\d"), text)
        cells = self._parse(text, lines, dtype=object, nrows=None if european else 2000).drop(columns=[*text_columns])
        self.decimal = decimal_mark(cells.to_numpy()[cells.notna().to_numpy(bool)])
        return self.decimal or (None if european else ".")

    def _full_rows(self, text: str) -> tuple[str, Ints]:
        """The text without empty lines and comments, and each row's line. pandas would pad a damaged row silently."""
        width, start, full = len(self.header), self._line, f"{self.separator * (len(self.header) - 1)}\n".encode()
        # In most blocks, the separators, quotes and line ends alone show that every line is one full row.
        others = bytes(set(range(256)) - {*full, *b'"\r'})
        marks = (text.replace("\r\n", "\n") if "\r" in text else text).encode().translate(None, others)
        if text.endswith("\n") and marks.replace(b'""', b"") == full * (count := marks.count(b"\n")):
            self._line += count
            return text, np.arange(start, self._line) + 1
        lines, kept = _split(text), dict[int, str]()

        def feed() -> Iterator[str]:
            yield from lines
            for more in map(_split, self.source):  # a quoted cell runs on into the next block
                lines.extend(more)
                yield from more

        reader = _reader(feed(), self.separator)
        while (at := reader.line_num) < len(lines):
            row, line = next(reader), start + at + 1
            written = "".join(lines[at : reader.line_num])
            if not "".join(row).strip() or (written[-1] not in "\r\n" and self._is_cut(row, written, line, kept)):
                continue
            if len(row) >= width and not "".join(row[width:]).strip():
                kept[line] = written.rstrip("\r\n") + "\n"
            elif not row[0].startswith("#"):
                size = f"it has {len(row)} cell{'s' * (len(row) != 1)} where the table has {width} columns"
                cause = "it is stray or damaged" if len(row) < width else "a cell needs quotes"
                cause = "a quotation mark is not closed" if count_lines(row[-1]) else cause
                raise self.place.error(f"{size}: {cause}, or two processes' rows are spliced. Mend or delete it", line)
        self._line += len(lines)
        return "".join(kept.values()), np.array([*kept], dtype=np.int64)

    def _is_cut(self, row: list[str], written: str, line: int, kept: dict[int, str]) -> bool:
        """Judge a last line that has no line end, which is how both a crash and some editors leave a file."""
        width, cell, recent = len(self.header), row[-1].strip(), _split(self._recent + "".join(kept.values()))
        above = [other[-1].strip() for other in _reader(recent[-_RECENT_ROWS:], self.separator) if len(other) == width]
        is_cut = len(row) < width or (written.count('"') % 2 == 1 and not count_lines(written))
        if written.endswith('"') and not is_cut:
            return False
        if len(row) == width and cell not in above and all(above):
            if not above:
                is_cut |= cell in ("", "-")
            elif not all(map(is_number, above)):
                is_cut |= any(other.startswith(cell) for other in above)
            # A monitor's last cell is a time, which is good enough without its decimals.
            elif not is_number(cell) or (cell[-1] in ".," and self.header[-1] != "t"):
                is_cut = True
        if is_cut:
            self.place.warn_of_cut(line)
        else:
            self.place.warn("this last line has no line end. It is kept: check that its last cell is not cut off", line)
        return is_cut


def _split(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _reader(lines: Iterable[str], separator: str) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _sniff(line: str, is_known: Callable[[str], bool]) -> str:
    """The separator of a line. Other names may hold commas, so the sample is a known one and what stands beside it."""
    pieces = re.split(f"([{_SEPARATORS}])", line.rstrip("\r\n"))
    at = next((index for index, piece in enumerate(pieces) if is_known(normal_name(piece.strip(' "#')))), None)
    sample = "".join(pieces[:8] if at is None else pieces[max(at - 1, 0) : at + 2])[:200]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(sample, _SEPARATORS).delimiter
    except csv.Error:  # a line of one cell
        return ","
