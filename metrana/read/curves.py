"""An aggregate of one series or of several: what is settled before its statements are built, and its frame."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read import arguments, checks
from metrana.read.catalog import Catalog
from metrana.read.frames import dtypes, line_frames
from metrana.read.groupings import Bins
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import MetricFilter
from metrana.read.selectors import SeriesSummary
from metrana.read.sql.aggregate import Request
from metrana.read.sql.attributes import NUMBER_KINDS, EnvironmentAttributes
from metrana.read.sql.lines import Level, Lines, checked_groupings, with_distinct_names
from metrana.store.databases.expressions import LARGEST, real, whole

BuildLines = Callable[[Scope, StoredRun, Request], Lines]
ReadLines = Callable[[Scope, Lines], pd.DataFrame]

SERIES_LEVEL = "series"


@dataclass(frozen=True)
class Curves:
    by_series: dict[str, Lines]
    title: str | None  # set where the call asked for several series, however many it found

    def readable(self) -> sa.Select[Any]:
        statements = {name: lines.readable() for name, lines in self.by_series.items()}
        if self.title is None:
            return next(iter(statements.values()))
        named = [sa.select(sa.literal(name).label(SERIES_LEVEL), one.subquery()) for name, one in statements.items()]
        return sa.select(sa.union_all(*named).subquery())


def build(scope: Scope, run: StoredRun, request: Request, build_lines: BuildLines) -> Curves:
    catalog, given = Catalog(scope, [run.id]), request.series
    is_one = isinstance(given, str) or not isinstance(given, Iterable | MetricFilter)
    if is_one and not catalog.is_pattern(selector := arguments.selector(given, "series")):
        catalog.match(selector)  # an unclear scale is the more basic fault, so it is named before a missing function
        return Curves({"": build_lines(scope, run, _with_edges(scope, run, request, build_lines))}, None)
    if not (items := checks.listed(given)):
        raise QueryValueError("series is empty: give at least one summary")
    # A filter that matches nothing has been warned of. An empty frame still needs a statement, for its columns.
    summaries = catalog.summaries(items, "series") or [SeriesSummary("*", "avg")]
    line_frames.check_lines(scope, len(summaries))
    request = _with_edges(scope, run, replace(request, series=summaries[0]), build_lines)
    differ_only_by_metric = len({summary._with(metric="") for summary in summaries}) == 1
    by_series = {}
    for summary in summaries:
        lines = build_lines(scope, run, replace(request, series=summary))
        levels = with_distinct_names([Level(SERIES_LEVEL), *lines.levels])[1:]
        by_series[summary.metric if differ_only_by_metric else summary.render()] = replace(lines, levels=levels)
    title = arguments.summary(given).render() if is_one else ""
    return Curves(by_series, title)


def read(scope: Scope, curves: Curves, read_lines: ReadLines = line_frames.read) -> pd.DataFrame:
    frames: list[pd.DataFrame] = []
    for lines in curves.by_series.values():
        frames.append(read_lines(scope, lines))
        line_frames.check_size(scope, sum(map(len, frames)))
    if curves.title is None:
        return frames[0]
    frame = pd.concat([part for part in frames if len(part)] or frames[:1])
    names = pd.Index(dtypes.texts(list(curves.by_series)), name=SERIES_LEVEL).repeat(list(map(len, frames)))
    levels = [frame.index.get_level_values(n) for n in range(len(lines.levels))]
    frame.index = pd.MultiIndex.from_arrays([names, *levels]) if levels else names
    line_frames.check_lines(scope, len((frame.index.droplevel(-1) if lines.grid else frame.index).unique()))
    frame.attrs = {"series": curves.title or None, "grid": frames[0].attrs["grid"]}
    scope.report_non_finite(frame, sum(part.attrs["non_finite_points"] for part in frames))
    line_frames.note_gaps(frame, line_frames.gaps_of(frames))
    return frame


def _with_edges(scope: Scope, run: StoredRun, request: Request, build_lines: BuildLines) -> Request:
    """The request, with edges for the `Bins` that give only a number."""
    attributes = EnvironmentAttributes(scope, [run.id])

    def settled(grouping: arguments.Grouping) -> arguments.Grouping:
        if not isinstance(grouping, Bins) or grouping._count is None:
            return grouping
        edges = []
        if attributes.kinds(grouping.path) <= NUMBER_KINDS:
            whole_range = {"buckets_count": None if request.x_range is None else 1, "bucket_width": None}
            by_value = replace(request, group_by=[grouping.path], aggregations=["min"], **whole_range)
            edges = _quantiles(scope, build_lines(scope, run, by_value), grouping._count)
        return Bins(grouping.path, [*(edges or [-math.inf]), math.inf])

    return replace(request, group_by=[settled(one) for one in checked_groupings(request.group_by, attributes)])


def _quantiles(scope: Scope, by_value: Lines, count: int) -> list[float]:
    """The least value in each of `count` shares of the episodes or environments. Equal values stay together."""
    c = by_value.statement.order_by(None).subquery().c
    # Twice the rank of the middle one among those with this value.
    middle = sa.func.sum(c.counted).over(order_by=c.g0) * whole(2) - c.counted
    ranked = (
        sa.select(c.g0, middle.label("middle"), sa.func.sum(c.counted).over().label("total"))
        .where(c.counted > whole(0), c.g0.between(real(-LARGEST), real(LARGEST)))
        .subquery()
        .c
    )
    starts = (sa.case((ranked.middle * whole(count) >= ranked.total * whole(2 * n), ranked.g0)) for n in range(count))
    return sorted(set(scope.rows(sa.select(*map(sa.func.min, starts)))[0]) - {None})
