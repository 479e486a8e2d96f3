"""A text file as blocks of whole lines, or as JSON objects."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from metrana.model.limits import MAX_ATTRIBUTE_NESTING
from metrana.transfer.problems import Place, option

BLOCK_CHARACTERS = 4 << 20
LONGEST_LINE = 256 << 20
# No decoded text holds a lone surrogate, so one can mark bad bytes until their line is known.
_BAD_BYTES = "\udcff"
codecs.register_error("metrana.mark", lambda error: (_BAD_BYTES, getattr(error, "end", 0)))
# Comment lines; and brackets and commas, so that an array of the objects reads the same.
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\[\],]|(?:#|//)[^\r\n]*)*")


def open_text(path: Path, encoding: str | None) -> TextIO:
    with path.open("rb") as file:
        return path.open(encoding=encoding or json.detect_encoding(file.read(4)), errors="metrana.mark", newline="")


def peek(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as file:
        return file.read(1 << 18)


def count_lines(text: str) -> int:
    """The number of line ends: LF, CRLF or CR."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def is_terminated(text: str) -> bool:
    return text.endswith(("\n", "\r"))


def text_blocks(path: Path, encoding: str | None, advance: Callable[[int], object]) -> Iterator[str]:
    """Each block ends with a line end. A last line that has none comes as a block of its own."""
    place, line, rest, done = Place(str(path)), 1, "", 0
    with open_text(path, encoding) as file:
        while text := file.read(BLOCK_CHARACTERS) + file.readline(LONGEST_LINE):
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            block, rest = text[:end], text[end:]
            how = option("--encoding cp1252", "encoding='cp1252'")
            for mark, cause in (
                ("\x00", "it holds NUL bytes: the file is not text, is damaged, or two processes wrote to it"),
                (_BAD_BYTES, f"this is not {file.encoding} text. Name its encoding, for example {how}"),
            ):
                if (at := (block if mark == "\x00" else text[:-1]).find(mark)) >= 0:
                    raise place.error(cause, line + count_lines(text[:at]))
            line += count_lines(block)
            if len(rest) >= LONGEST_LINE:
                raise place.error(f"the line is longer than {LONGEST_LINE:,} characters", line)
            advance(file.buffer.tell() - done)
            done = file.buffer.tell()
            yield block
    # A crash can leave half a character, or a stretch of NULs, at the end.
    if "\x00" in rest or _BAD_BYTES in rest:
        place.warn_of_cut(line)
    elif rest := rest.rstrip("\x1a"):
        yield rest


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\{\s*"', head[_next_object(head, 0) :]))


def _next_object(text: str, start: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, start)
    return gap.end() if gap else start


def json_objects(blocks: Iterable[str], place: Place) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its first line. One that the file's end cuts off is left out, with a warning."""
    text, line, decoder = "", 1, json.JSONDecoder()
    for block in blocks:
        text, start = text + block, 0
        while True:
            end = _next_object(text, start)
            line, start = line + count_lines(text[start:end]), end
            if start == len(text):
                break
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                on_unfinished_line = not is_terminated(text) and not count_lines(text[error.pos :])
                if on_unfinished_line or not text[error.pos :].strip():
                    break
                cause = f"this is not valid JSON ({error.msg}): it is edited, damaged, or two records are spliced"
                raise place.error(cause, line + count_lines(text[start : error.pos])) from None
            except (RecursionError, ValueError) as error:
                raise place.error(f"this JSON cannot be read: {error}", line) from None
            if not isinstance(value, dict):
                raise place.error("a JSON object should start here", line)
            yield line, value
            line, start = line + count_lines(text[start:end]), end
        text = text[start:]
    if text:
        place.warn_of_cut(line + count_lines(text.rstrip()))


def leaves(name: str, value: Any, *, into_lists: bool = False, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The plain values inside a JSON value, with their keys joined by `/`."""
    if not (isinstance(value, dict) or (into_lists and isinstance(value, list))):
        yield name, value
    elif depth < MAX_ATTRIBUTE_NESTING:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}/{key}" if name else str(key), inner, into_lists=into_lists, depth=depth + 1)


def as_float(number: float) -> float:
    """A JSON integer can be too large for a float, and its text then reads as infinite."""
    return float(str(number) if type(number) is int else number)
