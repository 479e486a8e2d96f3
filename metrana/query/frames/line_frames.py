"""The frames of aggregates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.errors import QueryValueError
from metrana.query.frames import dtypes
from metrana.query.scope import Scope
from metrana.query.sql.lines import Level, Lines


def read(scope: Scope, lines: Lines) -> pd.DataFrame:
    # Rows in which every point was skipped come too, for their count.
    most = 2 * scope.max_points + 1000
    rows = scope.rows(lines.statement.limit(most))
    kept = [row for row in rows if row[-2]]
    if len(kept) > scope.max_points or len(rows) == most:
        raise QueryValueError(
            f"the result has more than max_points={scope.max_points} rows: narrow the range, pass buckets_count, "
            "or raise QueryClient(max_points=...)"
        )
    groupings = len(lines.levels) - (lines.grid is not None)
    *fields, counted, _ = dtypes.transposed(kept, len(lines.statement.selected_columns))
    if (count := len(set(zip(*fields[:groupings], strict=True)))) > scope.max_series:
        raise QueryValueError(
            f"the grouping gives {count} lines, more than max_series={scope.max_series}: add a filter, group more "
            "coarsely, or raise QueryClient(max_series=...)"
        )
    levels = [_keys(level, values) for level, values in zip(lines.levels[:groupings], fields, strict=False)]
    if lines.grid is not None:
        levels.append(pd.Index(np.array(fields[groupings], dtype=np.int64), name=lines.levels[-1].name))
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0] if levels else None
    data = [*map(dtypes.floats, fields[len(levels) :]), np.array(counted, dtype=np.int64)]
    frame = dtypes.assemble(data, [*lines.aggregations, lines.counted], index)
    scope.report_non_finite(frame, sum(row[-1] or 0 for row in rows))
    frame.attrs.update(series=lines.series, grid=lines.grid and lines.grid.describe())
    return frame


def _keys(level: Level, values: Sequence[Any]) -> pd.Index:
    decoded = {value: None if value is None else level.decode(value) for value in dict.fromkeys(values)}
    keys = list(decoded.values())
    # A missing key would turn ints into floats, and lose the large ones.
    distinct = pd.Index(keys, dtype="Int64" if None in keys and int in map(type, keys) else None)
    codes = {value: code for code, value in enumerate(decoded)}
    return distinct.take(np.array([codes[value] for value in values], dtype=np.intp)).rename(level.name)


def stacked(scope: Scope, curves: dict[Any, pd.DataFrame]) -> pd.DataFrame:
    """The curves of groups of runs, under a first level `group`."""
    frame = pd.concat(list(curves.values()))
    names = pd.Index(list(curves), tupleize_cols=False).repeat([len(curve) for curve in curves.values()])
    frame.index = pd.MultiIndex.from_arrays([names, frame.index], names=["group", frame.index.name])
    scope.report_non_finite(frame, sum(curve.attrs["non_finite_points"] for curve in curves.values()))
    return frame
