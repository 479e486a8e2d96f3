"""The arguments `group_by` and `aggregations` of an aggregate. `sql/lines.py` carries them out."""

import itertools
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from metrana.model.errors import QueryValueError
from metrana.read import checks
from metrana.read.rendering import render_list, render_name

_MAX_EDGES = 257


class RLAggregation(str, Enum):
    """A reduction across environments, episodes or runs."""

    AVG = "avg"
    MIN = "min"
    MAX = "max"
    SUM = "sum"
    STD = "std"
    MEDIAN = "median"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, init=False, repr=False)
class Bins:
    """Groups a numeric attribute into intervals, closed on the left. Values outside them have a missing key.

    `edges` is a list, or a number of bins: `Bins("friction", 4)` cuts at the quartiles of what is aggregated.
    """

    path: str
    edges: tuple[int | float, ...]
    _count: int | None

    def __init__(self, path: str, edges: Iterable[float] | int) -> None:
        self.__dict__.update(path=checks.text(path, "an attribute's path"), edges=(), _count=None)
        if isinstance(edges, numbers.Real):
            self.__dict__["_count"] = checks.integer(edges, "a number of bins", 1, _MAX_EDGES - 1)
            return
        checked = tuple(checks.number(edge, "each edge of Bins") for edge in checks.listed(edges))
        if not 2 <= len(checked) <= _MAX_EDGES or not all(a < b for a, b in itertools.pairwise(checked)):
            raise QueryValueError(f"Bins needs from 2 to {_MAX_EDGES} edges, each above the one before")
        self.__dict__["edges"] = checked

    def render(self) -> str:
        """The grouping in the expression language."""
        return f"bins({render_name(self.path)}, {self._count or render_list(self.edges)})"

    def __repr__(self) -> str:
        return f"Bins(path={self.path!r}, edges={self._count or self.edges!r})"


@dataclass(frozen=True)
class Label:
    """Groups by a label of the aggregated series, such as `agent`."""

    key: str

    def __post_init__(self) -> None:
        checks.text(self.key, "a label's key")

    def render(self) -> str:
        """The grouping in the expression language."""
        return f"label({render_name(self.key)})"
