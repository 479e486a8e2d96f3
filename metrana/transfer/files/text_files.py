"""A text file as blocks of whole lines, or as JSON objects."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from metrana.model.limits import MAX_ATTRIBUTE_NESTING
from metrana.transfer.problems import Advance, Place, option

BLOCK_CHARACTERS = 4 << 20  # larger blocks parse slightly faster, and take more memory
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


def text_blocks(path: Path, encoding: str | None, advance: Advance) -> Iterator[str]:
    """Each block ends where a line or the file does."""
    place, line, done, how = Place(path), 1, 0, option("--encoding cp1252", "encoding='cp1252'")
    with open_text(path, encoding) as file:
        while text := file.read(BLOCK_CHARACTERS) + file.readline(LONGEST_LINE):
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            for at, cause in (
                (text.find("\x00", 0, end), "it holds NUL bytes: it is no text, is damaged, or had two writers"),
                (text.find(_BAD_BYTES, 0, -1), f"this is not {file.encoding} text. Name its encoding, as in {how}"),
                (end if len(text) - end >= LONGEST_LINE else -1, f"it is longer than {LONGEST_LINE:,} characters"),
            ):
                if at >= 0:
                    raise place.error(cause, line + count_lines(text[:at]))
            line += count_lines(text)
            # A crash can leave half a character, or a stretch of NULs, at the end.
            if "\x00" in text or _BAD_BYTES in text:
                place.warn_of_cut(line)
                text = text[:end]
            advance(file.buffer.tell() - done)
            done = file.buffer.tell()
            yield text.rstrip("\x1a")


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\{\s*"', _BETWEEN_OBJECTS.sub("", head, count=1)))


def json_objects(blocks: Iterable[str], place: Place) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its first line. One that the file's end cuts off is left out, with a warning."""
    text, line, decoder = "", 1, json.JSONDecoder()
    for block in blocks:
        text, start = text + block, 0
        while (gap := _BETWEEN_OBJECTS.match(text, start)) is not None:
            line, start = line + count_lines(gap[0]), gap.end()
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                rest = text[error.pos :]
                in_last_token = error.msg.startswith("Unterminated") or not re.search(r"[,\]}]", rest)
                if not rest.strip() or (in_last_token and not count_lines(rest)):
                    break  # the next block may hold the rest
                cause = f"this is not valid JSON ({error.msg}): it is edited, damaged, or two records are spliced"
                if re.search(r",\s*[\]}]\Z", text[start : error.pos + 1]) or "trailing comma" in error.msg:
                    cause = "this is not valid JSON: a comma follows the last item of a list or an object. Delete it"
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


def leaves(name: str, value: object, *, into_lists: bool = False, depth: int = 0) -> Iterator[tuple[str, object]]:
    """The plain values inside a JSON value, with their keys joined by `/`."""
    if not (isinstance(value, dict) or (into_lists and isinstance(value, list))):
        yield name, value
    elif depth < MAX_ATTRIBUTE_NESTING:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}/{key}" if name else str(key), inner, into_lists=into_lists, depth=depth + 1)


def as_float(number: float) -> float:
    """A JSON integer can be too large for a float, and its text then reads as infinite."""
    return float(str(number) if type(number) is int else number)
