"""Users' names as column labels, for the statements that `client.sql` hands out."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from metrana.store.databases.expressions import Expression

_MAX_LABEL_BYTES = 63  # Postgres cuts a longer one


def named(columns: Sequence[Expression], names: Sequence[str]) -> list[sa.Label[Any]]:
    """Each column under its name, changed only where SQL could not tell it from a parameter or another column."""
    taken: set[str] = set()
    labels = []
    for index, (column, name) in enumerate(zip(columns, names, strict=True)):
        label = name.replace("%(", "% (").replace("__[", "__ [")
        if not label or label.lower() in taken or len(label.encode()) > _MAX_LABEL_BYTES:
            label = f"{label.encode()[: _MAX_LABEL_BYTES - 6].decode(errors='ignore')}_{index}"
        taken.add(label.lower())
        labels.append(column.label(sa.quoted_name(label, quote=True)))
    return labels
