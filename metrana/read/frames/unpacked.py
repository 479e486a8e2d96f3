"""Reductions over unpacked points, for curves on which nearly every point has a position of its own.

SQL would have to open a segment again for each of its values, which takes ten times as long.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints
from metrana.read.catalog import StoredSeries
from metrana.read.frames.cells import Cells
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql.lines import Lines, Unpacked
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.store.points import Points
from metrana.store.segments.reading import count_steps_in, decode, read_values

POINTS_AT_A_TIME = 1_000_000  # more would take fewer statements, and more memory
_BY_ORDER = (SummaryFunction.FIRST, SummaryFunction.LAST)


def fetch(scope: Scope, series: Sequence[StoredSeries], window: Window) -> Points:
    """The points in the window, and some around it."""
    return decode(scope.rows(sa.select(stored_rows(scope.dialect, series, window))), scope.dialect.name)


def summarise(points: Points, keys: list[Ints], function: SummaryFunction) -> tuple[list[Ints], Floats]:
    """The distinct keys, and the summary of the points that share each, which must all be finite."""
    order = np.lexsort((points.env_step, points.episode)) if function in _BY_ORDER else slice(None)
    return _summarised(points.value[order], [key[order] for key in keys], function)


def _summarised(values: Floats, keys: list[Ints], function: SummaryFunction) -> tuple[list[Ints], Floats]:
    cells = Cells(keys, len(values))
    (summaries,) = cells.reduced(values, [function.value])
    kept = ~np.isnan(summaries) if function is SummaryFunction.STD else slice(None)
    return [key[kept] for key in cells.keys], summaries[kept]


def reduce(values: Floats, keys: list[Ints], aggregations: list[str]) -> list[np.ndarray]:
    """Columns: each key in order, each aggregation of the values that share it, and their number."""
    cells = Cells(keys, len(values))
    return [*cells.keys, *cells.reduced(values, aggregations), cells.sizes]


def across_environments(scope: Scope, lines: Lines, plan: Unpacked) -> Iterator[tuple[list[np.ndarray], int, Ints]]:
    """For one part of the axis at a time, the columns of `reduce`, the count of points skipped, and the gaps left."""
    grid, axis, series_ids = plan.grid, lines.levels[-1].name, [one.id for one in plan.series]
    size = count_steps_in(scope.connection, series_ids, Window({axis: grid}))
    for low, high in grid.split(size // POINTS_AT_A_TIME + 1):
        window = Window({axis: Grid(low, high)})
        if plan.function in _BY_ORDER:
            points = fetch(scope, plan.series, window)
            points = points.take(np.lexsort((points.env_step, points.episode)))
            environment, x, values = points.environment_id, getattr(points, axis), points.value
        else:
            environment, x, values = read_values(scope.connection, series_ids, window, axis)
        inside, finite = (x >= low) & (x <= high), np.isfinite(values)
        skipped = x[inside & ~finite]
        if not (kept := inside & finite).all():
            environment, x, values = environment[kept], x[kept], values[kept]
        (labels, _), summaries = _summarised(values, [grid.labels(x), environment], plan.function)
        columns = reduce(summaries, [labels], lines.aggregations)
        yield columns, len(skipped), np.setdiff1d(grid.labels(skipped), columns[0])
