"""Names and values in the expression language."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime

KEYWORDS = frozenset(
    {"ALL", "AND", "ANY", "ASC", "ATTR", "BINS", "CONTAINS", "DESC", "EXISTS", "FALSE", "IN", "INF", "LABEL", "NAN"}
    | {"NOT", "OR", "TIMESTAMP", "TRUE"}
)
BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*")

Literal = bool | int | float | str | datetime


def render_name(name: str) -> str:
    bare = BARE_NAME.fullmatch(name) and name.upper() not in KEYWORDS
    return name if bare else render_literal(name)


def render_literal(value: Literal) -> str:
    if isinstance(value, datetime):
        return f'timestamp("{value.isoformat()}")'
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


def render_list(values: Iterable[Literal]) -> str:
    return f"[{', '.join(map(render_literal, values))}]"


def some_names(names: Sequence[object], most: int = 5) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
