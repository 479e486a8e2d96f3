"""Users' text on a terminal."""

import re

# Control characters, line separators, changes of writing direction, and surrogates from undecodable file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """The text on one line, with whatever could command a terminal written as an escape such as `\\x1b`."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def harmless_lines(text: str) -> str:
    return "\n".join(map(harmless, text.split("\n")))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
