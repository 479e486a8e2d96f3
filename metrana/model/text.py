"""What text a store can hold."""

import re

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def is_storable(text: str) -> bool:
    """Postgres refuses NUL, and a lone surrogate has no UTF-8 form."""
    return _UNSTORABLE.search(text) is None
