"""What `test_every_panel.py` visits, and how each kind of panel's picture is compared with its call's result.

Each module here has `VISITS`, functions marked `@shows`, and optionally `log_runs(store)` for runs of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from playwright.sync_api import Locator

CHECKS: dict[str, Callable[["Picture", Any], None]] = {}


@dataclass(frozen=True)
class Visit:
    """An address of the portal, and the panels that it must show with data. Any others there are checked too."""

    name: str
    state: dict[str, Any]
    panels: set[str]
    act: Callable[[Any], None] = field(default=lambda portal: None)  # what the user does there first


@dataclass(frozen=True)
class Picture:
    """What a panel shows."""

    element: Locator
    state: dict[str, str]  # of the page's address
    title: str
    subtitle: str
    text: str
    headings: list[str]
    rows: list[list[str | None]]  # each cell with all its digits, as its tooltip has them
    lines: list[dict[str, Any]]  # of its charts: `label`, `x` and `y`, and `low`, `high` and `counts` if drawn

    def column(self, heading: str) -> list[str | None]:
        return [row[self.headings.index(heading)] for row in self.rows]


def shows(*names):
    """Marks the function that compares these panels' `Picture` with the `data` that their Python gives."""

    def register(check):
        assert not set(names) & set(CHECKS)
        CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


def is_same(shown, value) -> bool:
    """Whether a number or a text from the page or from a CSV is this value from Python."""
    if isinstance(value, set | frozenset):
        return shown in (", ".join(sorted(value)), ",".join(sorted(value)))
    if isinstance(value, list):
        return shown == str(value)
    if pd.isna(value):
        return shown in (None, "", "nan", "NaN") or shown != shown
    if isinstance(value, pd.Timestamp):
        return pd.Timestamp(shown) == value
    if pd.api.types.is_bool(value):
        return str(shown).lower() == str(value).lower()
    if pd.api.types.is_number(value):
        return shown not in (None, "") and math.isclose(float(shown), value, rel_tol=1e-9, abs_tol=1e-12)
    return shown == str(value)


def assert_same(shown, values):
    shown, values = list(shown), list(values)
    assert len(shown) == len(values), (shown[:20], values[:20])
    assert not [(one, value) for one, value in zip(shown, values, strict=True) if not is_same(one, value)][:5]
