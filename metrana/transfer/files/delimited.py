"""The one reader of delimited text, as tools write it and as people save it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from metrana.transfer import chunks, safe_csv
from metrana.transfer.files.cells import Block, Notation
from metrana.transfer.files.numerals import decimal_mark, is_number
from metrana.transfer.files.text_files import LONGEST_LINE, count_lines, is_terminated
from metrana.transfer.problems import Place

_SEPARATORS = "\t;,|"
_HEAD_LINES = 200
_RECENT_ROWS = 20

Row = list[str]


def normal_name(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class DelimitedText:
    """A table whose header has a column that `is_known` by its normal name. `header` is empty if there is none.

    A file that starts with as many numbers as there are `default_names` has those for its header.
    """

    def __init__(
        self,
        blocks: Iterator[str],
        place: Place,
        is_known: Callable[[str], bool],
        separator: str | None,
        decimal: str | None,
        default_names: Sequence[str] = (),
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # Tune writes long lists in one cell
        self.place, self.header, self.has_header = place, Row(), True
        self._notation, self._separator = Notation(decimal), ","
        self._unterminated = (0, "")  # the number and the text of a last line that has no line end
        self._lines = itertools.chain.from_iterable(self._split(blocks))
        head = list(itertools.islice(self._lines, _HEAD_LINES))
        first, self._start = _HEAD_LINES, 0
        for number, line in enumerate(head):
            if number < self._start:  # a header of several lines
                continue
            # A title can hold a column's name too, so the header is the last such row before any numbers.
            if self.header and any(map(is_number, next(_reader([line], self._separator), []))):
                break
            reader = _reader(head[number:], mark := separator or _sniff(line, is_known))
            cells = [safe_csv.unguard(cell) for cell in next(reader, [])]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) < max(len(default_names), 2):
                continue
            cells[0] = re.sub(r"^#\s+(?=[^\W\d])", "", cells[0])  # NumPy writes its header as a comment
            if any(is_known(normal_name(cell)) for cell in cells):
                self.header, self._separator, first, self._start = cells, mark, number, number + reader.line_num
            elif default_names and all(map(is_number, cells[: len(default_names)])):
                self.header = [*default_names, *(f"column_{n + 1}" for n in range(len(default_names), len(cells)))]
                self.has_header, self._separator, first, self._start = False, mark, number, number
                break
        self.preamble = "".join(head[:first])
        self._lines = itertools.chain(head[self._start :], self._lines)

    def blocks(self, text_columns: Collection[int], *, as_first_release: bool) -> Iterator[Block]:
        """The rows below the header. `as_first_release` takes a short last number for one that is cut off."""
        cells, lines, width = list[str](), list[int](), len(self.header)

        def block() -> Block:
            table = np.array(cells, dtype=object).reshape(-1, width)
            self._notice_decimal_mark(table, text_columns)
            return Block(self.place, self.header, pd.DataFrame(table, dtype=object), np.array(lines), self._notation)

        reader, end = _reader(self._lines, self._separator), self._start
        try:
            for row in reader:
                line, end = end + 1, self._start + reader.line_num
                if end == self._unterminated[0] and "".join(row).strip():
                    above = [cell.strip() for cell in cells[width - 1 :: width][-_RECENT_ROWS:] if line == end]
                    if not self._is_whole(row, above, as_first_release):
                        break
                if (len(row) == width and row[0].strip()) or self._is_data(row, line):
                    if len(cells) >= chunks.CHUNK_POINTS:
                        yield block()
                        cells, lines = [], []
                    cells += row[:width]
                    lines.append(line)
        except csv.Error as error:
            raise self.place.error(f"a quotation mark is never closed ({error})", end + 1) from None
        if lines:
            yield block()

    def _split(self, blocks: Iterator[str]) -> Iterator[list[str]]:
        count = 0
        for block in blocks:
            lines = io.StringIO(block, newline="").readlines()
            count += len(lines)
            if block and not is_terminated(block):
                self._unterminated = (count, block)
            yield lines

    def _notice_decimal_mark(self, table: NDArray[np.object_], text_columns: Collection[int]) -> None:
        """Until a cell settles it, a point is the decimal mark unless something suggests a European spreadsheet."""
        if not self._notation.is_settled:
            cells = np.delete(table, list(text_columns), axis=1).ravel().tolist()
            text = "\n".join(cells)
            mark = decimal_mark(cells) if "." in text or "," in text else None
            european = self._separator == ";" or ("," in text and re.search(r"(?m)^[-+\d.]+,\d+ *$", text))
            self._notation.decimal, self._notation.is_settled = mark or (None if european else "."), mark is not None

    def _is_data(self, row: Row, line: int) -> bool:
        width = len(self.header)
        if len(row) >= width and not "".join(row[width:]).strip():
            return bool("".join(row).strip())
        if not "".join(row).strip() or row[0].startswith("#"):
            return False
        cause = "it is stray or damaged" if len(row) < width else "a cell needs quotes"
        cause = "a quotation mark is not closed" if count_lines(row[-1]) else cause
        raise self.place.error(
            f"it has {len(row)} cell{'s' * (len(row) != 1)} where the table has {width} columns: {cause}, "
            "or two processes' rows are spliced into one. Mend or delete the line",
            line,
        )

    def _is_whole(self, row: Row, above: list[str], as_first_release: bool) -> bool:
        """Judge a last line that has no line end, which is how both a crash and some editors leave a file."""
        (line, text), cell = self._unterminated, row[-1].strip()
        is_cut = len(row) < len(self.header) or (text.count('"') % 2 == 1 and not count_lines("".join(row)))
        if len(row) == len(self.header) and cell not in above and all(above):
            if not above:
                is_cut |= cell in ("", "-")
            elif not all(map(is_number, above)):
                is_cut |= any(other.startswith(cell) for other in above)
            # A monitor's last cell is a time, which is good enough without its decimals.
            elif not is_number(cell) or (cell[-1] in ".," and (as_first_release or self.header[-1] != "t")):
                is_cut = True
            elif as_first_release:
                lengths = [len(other.lstrip("-")) for other in above]
                fixed_width = len(above) >= 5 and min(lengths) == max(lengths) >= 4
                is_cut |= (fixed_width or min(lengths) >= 6) and len(cell.lstrip("-")) < min(lengths) - 1 + fixed_width
        if is_cut:
            self.place.warn_of_cut(line)
        else:
            self.place.warn("this last line has no line end. It is kept: check that its last cell is not cut off", line)
        return not is_cut


def _reader(lines: Iterable[str], separator: str) -> Any:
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
