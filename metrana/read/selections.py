"""Selections of environments, runs, metrics and attributes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from metrana.model.attributes import AttributeKind
from metrana.model.series import Scale
from metrana.read import checks
from metrana.read.conditions import AttrOrderBy, Condition
from metrana.read.selectors import SeriesOrderBy, SummaryFunction

Filter = Condition | str | None
OrderBy = AttrOrderBy | SeriesOrderBy | str | Sequence[AttrOrderBy | SeriesOrderBy | str] | None


@dataclass(frozen=True)
class EnvironmentsSelection:
    """The environments that `fetch_rl_envs` would list with this filter, in this order."""

    filter: Filter = None
    order_by: OrderBy = None


@dataclass(frozen=True)
class RunsSelection:
    """The runs that `fetch_runs` would list with this filter, in this order."""

    filter: Filter = None
    order_by: OrderBy = None


Environments = str | Iterable[str] | Condition | EnvironmentsSelection | None
Runs = str | Iterable[str] | Condition | RunsSelection | None


@dataclass(frozen=True, init=False)
class MetricFilter:
    """Every stored metric whose name has one of the prefixes and matches the regex, at any of the scales.

    As summary columns, each is summarised by each of `functions`. It reads training data.
    """

    prefixes: tuple[str, ...]
    regex: str | None
    scales: tuple[Scale, ...]
    functions: tuple[SummaryFunction, ...]

    def __init__(
        self,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        functions: SummaryFunction | str | Iterable[SummaryFunction | str] = ("last",),
    ) -> None:
        self.__dict__.update(
            prefixes=checks.texts(prefixes, "each prefix"),
            regex=None if regex is None else checks.pattern(regex, "regex"),
            scales=tuple(checks.choice(Scale, scale, "each scale") for scale in checks.listed(scales)),
            functions=tuple(checks.choice(SummaryFunction, name, "each function") for name in checks.listed(functions)),
        )

    def _accepts(self, metric: str, scale: Scale) -> bool:
        return _name_passes(metric, self.prefixes, self.regex) and (not self.scales or scale in self.scales)


@dataclass(frozen=True, init=False)
class AttributeFilter:
    """Every stored attribute whose path has the prefix and matches the regex, of any of the kinds."""

    prefix: str | None
    regex: str | None
    kinds: tuple[AttributeKind, ...]

    def __init__(
        self,
        prefix: str | None = None,
        regex: str | None = None,
        kinds: AttributeKind | str | Iterable[AttributeKind | str] | None = None,
    ) -> None:
        self.__dict__.update(
            prefix=None if prefix is None else checks.text(prefix, "prefix"),
            regex=None if regex is None else checks.pattern(regex, "regex"),
            kinds=tuple(checks.choice(AttributeKind, kind, "each kind") for kind in checks.listed(kinds)),
        )

    def _accepts(self, path: str, kind: str) -> bool:
        return _name_passes(path, (self.prefix or "",), self.regex) and (not self.kinds or kind in self.kinds)


def _name_passes(name: str, prefixes: tuple[str, ...], regex: str | None) -> bool:
    return (not prefixes or name.startswith(prefixes)) and (regex is None or bool(checks.compiled(regex).search(name)))
