"""What text a store can hold."""

import re

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def is_storable(text: str) -> bool:
    """Postgres refuses NUL, and a lone surrogate has no UTF-8 form."""
    return "\x00" not in text if text.isascii() else _UNSTORABLE.search(text) is None


def made_storable(text: str) -> str:
    """The text with the replacement character in place of each one that cannot be stored."""
    return _UNSTORABLE.sub("\ufffd", text)
