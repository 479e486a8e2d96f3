"""The last stage of an aggregate: its groups, and the reduction across environments, episodes or runs.

Each group is one *line* of a chart. `read/frames/cells.py` has the same reductions in NumPy, for the curves that
are not reduced in SQL, so a new one goes in both.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa

from metrana.model.attributes import decode_attribute
from metrana.model.errors import QueryValueError
from metrana.model.series import EVALUATION_LABEL
from metrana.read import arguments, checks
from metrana.read.catalog import StoredSeries
from metrana.read.conditions import Condition
from metrana.read.grid import Grid
from metrana.read.groupings import Bins, Label, RLAggregation
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import pieces, predicates
from metrana.read.sql.attributes import NUMBER_KINDS, Attributes, Lookup, Value
from metrana.read.sql.table import labelled_columns
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, whole

_QUANTILE = re.compile(r"p(\d\d?|100)", re.ASCII)
_MAX_GROUPINGS = 16  # each adds a look-up for every row, and more than a few make no readable result


class Level(NamedTuple):
    """A level of the result's index, and how to get its keys from the statement's values."""

    name: str
    decode: Callable[[Any], Hashable] = lambda value: value
    alias: str | None = None  # its name where another level has the same one


def with_distinct_names(levels: list[Level]) -> list[Level]:
    names = [level.name for level in levels]
    return [
        level._replace(name=level.alias) if level.alias and names.count(level.name) > 1 else level for level in levels
    ]


class Unpacked(NamedTuple):
    """What a plain curve across environments needs, to be computed from its points instead."""

    series: list[StoredSeries]
    function: SummaryFunction
    grid: Grid


@dataclass(frozen=True)
class Lines:
    statement: sa.Select[Any]  # the levels, the aggregations, the count, `skipped`; also where the count is 0
    levels: list[Level]
    aggregations: list[str]
    counted: str
    grid: Grid | None
    series: str
    unpacked: Unpacked | None = None  # set where that is quicker than the statement

    def readable(self) -> sa.Select[Any]:
        *columns, count, _ = self.statement.selected_columns
        names = [*(level.name for level in self.levels), *self.aggregations, self.counted]
        statement = self.statement.with_only_columns(*labelled_columns([*columns, count], names))
        if self.levels:
            return statement.having(count > whole(0))
        # SQLite before 3.39 refuses HAVING without GROUP BY.
        row = statement.subquery()
        return sa.select(row).where(row.c[len(columns)] > whole(0))


def checked_aggregations(aggregations: object) -> list[str]:
    names = [
        checks.text(item.value if isinstance(item, Enum) else item, "each of aggregations").lower()
        for item in checks.listed(aggregations)
    ]
    known = [member.value for member in RLAggregation]
    for name in names:
        if name not in known and not _QUANTILE.fullmatch(name):
            raise QueryValueError(f"an aggregation is one of {', '.join(known)} or a quantile like p95, not {name!r}")
        if names.count(name) > 1:
            raise QueryValueError(f"the aggregation {name!r} is repeated")
    if not names:
        raise QueryValueError('aggregations is empty: give at least one, such as "avg"')
    return names


def reduce_cells(
    dialect: Dialect, cells: sa.FromClause, keys: Sequence[str], aggregations: list[str], *, huge: bool
) -> sa.Select[Any]:
    """Reduces the `value` of cells that share the keys."""
    value, grouped = cells.c.value, [cells.c[key] for key in keys]

    def across(name: str) -> Expression:
        if name in ("min", "max"):
            return getattr(sa.func, name)(value)
        if name in ("sum", "avg"):
            return dialect.total(value, huge=huge, over=sa.func.count(value) if name == "avg" else None)
        if name == "std":
            return dialect.std(value)
        return dialect.quantile(value, 50 if name == "median" else int(name[1:]), huge=huge)

    reduced = [across(name).label(f"r{index}") for index, name in enumerate(aggregations)]
    order = [term for key in grouped for term in ([key] if key.name == "x" else predicates.missing_last(key))]
    return (
        sa.select(*grouped, *reduced, sa.func.count(value).label("counted"), pieces.skipped(cells).label("skipped"))
        .group_by(*grouped)
        .order_by(*order)
    )


def checked_groupings(group_by: object, attributes: Attributes) -> list[arguments.Grouping]:
    groupings = [arguments.grouping(item, attributes.is_known) for item in checks.listed(group_by)]
    if len(groupings) > _MAX_GROUPINGS:
        raise QueryValueError(f"group_by has {len(groupings)} groupings; {_MAX_GROUPINGS} at most")
    if len(set(groupings)) < len(groupings):
        raise QueryValueError("group_by repeats a grouping")
    return groupings


def grouped_paths(groupings: Sequence[object]) -> list[str]:
    return [item if isinstance(item, str) else item.path for item in groupings if isinstance(item, str | Bins)]


def label_key(dialect: Dialect, label: Label, series: Sequence[StoredSeries], series_id: Expression) -> Expression:
    by_value: dict[str, list[int]] = {}
    for one in series:
        if (value := one.labels.get(label.key, "false" if label.key == EVALUATION_LABEL else None)) is not None:
            by_value.setdefault(value, []).append(one.id)
    cases = [(among_ids(series_id, ids), value) for value, ids in by_value.items()]
    return dialect.in_code_point_order(sa.cast(sa.case(*cases) if cases else sa.null(), sa.Text))


def group_key(
    grouping: str | Condition | Bins,
    attributes: Attributes,
    lookup: Lookup,
    summaries: Mapping[SeriesSummary, Expression],
) -> tuple[Expression, Level]:
    if isinstance(grouping, Condition):
        passed = predicates.as_flag(predicates.to_sql(grouping, attributes, lookup, summaries))
        return passed, Level(grouping.render(), bool)
    path = grouping if isinstance(grouping, str) else grouping.path
    kinds = attributes.kinds(path)
    if isinstance(grouping, Bins):
        if kinds - NUMBER_KINDS:
            raise QueryValueError(f"Bins needs numbers, but {path!r} holds {' and '.join(sorted(kinds))} values")
        edges = grouping.edges
        key = lookup(path, lambda value: _bin_index(value, edges))
        return key, Level(path, lambda index: pd.Interval(edges[index], edges[index + 1], closed="left"))
    if "string_set" in kinds or (len(kinds) > 1 and kinds != NUMBER_KINDS):
        held = "sets" if "string_set" in kinds else f"mixed kinds ({', '.join(sorted(kinds))})"
        raise QueryValueError(f"cannot group by {path!r}, which holds {held}; group by a condition on it")
    key = lookup(path, lambda value: value.plain(kinds))
    if kinds == {"string"}:
        return attributes.scope.dialect.in_code_point_order(key), Level(path)
    if kinds == {"bool"}:
        return key, Level(path, bool)
    return key, Level(path, _as_time) if kinds == {"timestamp"} else Level(path)


def _as_time(micros: int) -> datetime:
    return decode_attribute("timestamp", micros, None)  # type: ignore[return-value]


def _bin_index(value: Value, edges: Sequence[float]) -> Expression:
    indexes = [sa.null(), *map(whole, range(len(edges) - 1))]
    return sa.case(*((predicates.compare(value, "<", edge), index) for edge, index in zip(edges, indexes, strict=True)))
