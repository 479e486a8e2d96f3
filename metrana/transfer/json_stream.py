"""JSON objects one after another: one to a line, or indented over many."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from metrana.transfer.problems import Place
from metrana.transfer.text import count_lines, is_terminated

# Comment lines; and brackets and commas, so that an array of the objects reads the same.
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\[\],]|(?:#|//)[^\r\n]*)*")
_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder()


def looks_like_json(head: str) -> bool:
    return bool(_OBJECT_START.match(head, _next_object(head, 0)))


def _next_object(text: str, start: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, start)
    return gap.end() if gap else start


def json_objects(blocks: Iterable[str], place: Place) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its first line. One that the file's end cuts off is left out, with a warning."""
    text, line = "", 1
    for block in blocks:
        text += block
        start = 0
        while True:
            end = _next_object(text, start)
            line, start = line + count_lines(text[start:end]), end
            if start == len(text):
                break
            try:
                value, end = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                on_unfinished_line = not is_terminated(text) and not count_lines(text[error.pos :])
                if on_unfinished_line or not text[error.pos :].strip():
                    break
                cause = f"this is not valid JSON ({error.msg}): it is damaged, or two records are spliced into one"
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
