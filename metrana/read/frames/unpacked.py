"""Reductions over unpacked points, for curves on which nearly every point has a position of its own.

SQL would have to open a segment again for each of its values, which takes ten times as long.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.read.catalog import StoredSeries
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql.lines import Lines, Unpacked
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.store.segments.reading import Found, count_steps_in, decode

POINTS_AT_A_TIME = 1_000_000


def fetch(scope: Scope, series: Sequence[StoredSeries], window: Window) -> Found:
    """The points in the window, and some around it."""
    return decode(scope.rows(sa.select(stored_rows(scope.dialect, series, window))), scope.dialect.name)


def summarise(points: Found, keys: list[Any], function: SummaryFunction) -> pd.Series:
    """The summary of the points that share each key, which must all be finite."""
    values = points.value
    if function in (SummaryFunction.FIRST, SummaryFunction.LAST):
        order = np.lexsort((points.env_step, points.episode))
        values, keys = values[order], [key[order] for key in keys]
    return _reduced(pd.Series(values), keys, [function.value])[0].dropna()


def reduce(values: pd.Series, keys: list[Any], aggregations: list[str]) -> list[Any]:
    """Columns: each key in order, each aggregation of the values that share it, and their number."""
    *reduced, counts = _reduced(values.reset_index(drop=True), keys, [*aggregations, "count"])
    levels = [counts.index.get_level_values(level).to_numpy() for level in range(len(keys))]
    return [*levels, *(column.to_numpy() for column in (*reduced, counts))]


def _reduced(values: pd.Series, keys: list[Any], names: list[str]) -> list[pd.Series]:
    groups = values.groupby([np.asarray(key) for key in keys])

    def one(name: str) -> pd.Series:
        if name == "std":
            # Measured from each group's least value, or 1e9 ± 1 would lose its digits.
            return (values - groups.transform("min")).groupby([np.asarray(key) for key in keys]).std()
        if name.startswith("p"):
            return groups.quantile(int(name[1:]) / 100)
        return groups.agg("mean" if name == "avg" else name)

    return [one(name).astype(np.float64) for name in names]


def across_environments(scope: Scope, lines: Lines, plan: Unpacked) -> Iterator[tuple[list[Any], int]]:
    """For each stretch of the axis, the columns of `reduce` and the number of points skipped."""
    grid, axis = plan.grid, lines.levels[-1].name
    size = count_steps_in(scope.connection, [one.id for one in plan.series], Window({axis: grid}))
    for low, high in grid.stretches(size // POINTS_AT_A_TIME + 1):
        points = fetch(scope, plan.series, Window({axis: Grid(low, high)}))
        x = getattr(points, axis)
        inside, finite = (x >= low) & (x <= high), np.isfinite(points.value)
        points = points.take(inside & finite)
        cells = summarise(points, [grid.labels(getattr(points, axis)), points.environment], plan.function)
        yield reduce(cells, [cells.index.get_level_values(0)], lines.aggregations), int((inside & ~finite).sum())
