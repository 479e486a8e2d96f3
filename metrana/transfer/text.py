"""A text file as blocks of whole lines, whatever its encoding and line ends."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path

from metrana.transfer.problems import Place, option

BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 256 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def count_lines(text: str) -> int:
    """The number of line ends: LF, CRLF or CR."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def is_terminated(text: str) -> bool:
    return text.endswith(("\n", "\r"))


def peek(path: Path) -> str:
    """The start of a file, decoded well enough to tell its format."""
    with path.open("rb") as file:
        head = file.read(1 << 18)
    return head.decode(_encoding_of(head, None), errors="replace")


def text_blocks(path: Path, encoding: str | None, advance: Callable[[int], object]) -> Iterator[str]:
    """Each block ends with a line end. A last line that has none comes as a block of its own."""
    place = Place(str(path))
    with path.open("rb") as file:
        name = _encoding_of(file.read(4096), encoding)
        decoder = codecs.getincrementaldecoder(name)()
        file.seek(0)
        line, rest = 1, ""
        while data := file.read(BLOCK_BYTES):
            try:
                text = rest + decoder.decode(data)
            except UnicodeError as error:
                start = getattr(error, "start", 0)
                line += count_lines(rest + data[:start].decode(name, errors="replace"))
                how = option("--encoding cp1252", "encoding='cp1252'")
                raise place.error(f"this is not {name} text. Name its encoding, for example {how}", line) from None
            # A CR at the very end may be half of a CRLF.
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            block, rest = text[:end], text[end:]
            if "\x00" in block:
                line += count_lines(block[: block.index("\x00")])
                raise place.error("it holds NUL bytes: the file is damaged, or two processes wrote to it", line)
            if len(rest) > _LONGEST_LINE:
                raise place.error(f"the line is longer than {_LONGEST_LINE:,} characters", line + count_lines(block))
            advance(len(data))
            if block:
                line += count_lines(block)
                yield block
    # A crash can leave half a character, or a stretch of NULs, at the end.
    if "\x00" in rest or decoder.getstate()[0]:
        place.warn_of_cut(line)
    elif rest := rest.rstrip("\x1a"):
        yield rest


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if given:
        return given
    even, odd = head[:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
