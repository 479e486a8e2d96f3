"""Reductions over unpacked points, for curves on which nearly every point has a position of its own.

SQL would have to open a segment again for each of its values, which takes ten times as long.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.read.catalog import StoredSeries
from metrana.read.frames.moments import Moments
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql.lines import Lines, Unpacked
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.store.points import Points
from metrana.store.public_tables import HUGE
from metrana.store.segments.reading import count_steps_in, decode

POINTS_AT_A_TIME = 1_000_000  # more would take fewer statements, and more memory


def fetch(scope: Scope, series: Sequence[StoredSeries], window: Window) -> Points:
    """The points in the window, and some around it."""
    return decode(scope.rows(sa.select(stored_rows(scope.dialect, series, window))), scope.dialect.name)


def summarise(points: Points, keys: list[Ints], function: SummaryFunction) -> pd.Series:
    """The summary of the points that share each key, which must all be finite."""
    values = points.value
    if function in (SummaryFunction.FIRST, SummaryFunction.LAST):
        order = np.lexsort((points.env_step, points.episode))
        values, keys = values[order], [key[order] for key in keys]
    return _reduced(pd.Series(values), keys, [function.value])[0].dropna()


def reduce(values: pd.Series, keys: list[Ints], aggregations: list[str]) -> list[np.ndarray]:
    """Columns: each key in order, each aggregation of the values that share it, and their number."""
    *reduced, counts = _reduced(values.reset_index(drop=True), keys, [*aggregations, "count"])
    levels = [counts.index.get_level_values(level).to_numpy() for level in range(len(keys))]
    return [*levels, *(column.to_numpy() for column in (*reduced, counts))]


def _reduced(values: pd.Series, keys: list[Ints], names: list[str]) -> list[pd.Series]:
    groups = values.groupby(keys)
    is_huge = len(values) > 0 and max(-values.min(), values.max()) > HUGE
    # pandas is quicker for the rest, but loses a deviation's digits, and overflows on the way to a sum or a mean.
    by_moments = {"std", *(("sum", "avg") if is_huge else ())}.intersection(names)
    reduced = {}
    if by_moments:
        moments = Moments.of_each(values.to_numpy()).pooled(groups.ngroup().to_numpy())
        reduced = {name: pd.Series(moments.statistic(name), groups.size().index) for name in by_moments}
    for name in set(names) - by_moments:
        if name.startswith("p") or (name == "median" and is_huge):
            share = 0.5 if name == "median" else int(name[1:]) / 100
            # Interpolation subtracts its two ends, which halves can do without overflow.
            reduced[name] = (values / 2).groupby(keys).quantile(share) * 2 if is_huge else groups.quantile(share)
        else:
            reduced[name] = groups.agg("mean" if name == "avg" else name)
    return [reduced[name].astype(np.float64) for name in names]


def across_environments(scope: Scope, lines: Lines, plan: Unpacked) -> Iterator[tuple[list[np.ndarray], int, Ints]]:
    """For one part of the axis at a time, the columns of `reduce`, the count of points skipped, and the gaps left."""
    grid, axis = plan.grid, lines.levels[-1].name
    size = count_steps_in(scope.connection, [one.id for one in plan.series], Window({axis: grid}))
    for low, high in grid.split(size // POINTS_AT_A_TIME + 1):
        points = fetch(scope, plan.series, Window({axis: Grid(low, high)}))
        x = getattr(points, axis)
        inside, finite = (x >= low) & (x <= high), np.isfinite(points.value)
        points = points.take(inside & finite)
        cells = summarise(points, [grid.labels(getattr(points, axis)), points.environment_id], plan.function)
        columns = reduce(cells, [cells.index.get_level_values(0).to_numpy()], lines.aggregations)
        skipped = x[inside & ~finite]
        yield columns, len(skipped), np.setdiff1d(grid.labels(skipped), columns[0])
