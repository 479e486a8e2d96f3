"""The frames of aggregates."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from metrana.model.errors import Advice, QueryValueError
from metrana.read.frames import dtypes, result_curves, unpacked
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope
from metrana.read.sql.aggregate import ResultLines
from metrana.read.sql.lines import Level, Lines


def read(scope: Scope, lines: Lines) -> pd.DataFrame:
    if isinstance(lines, ResultLines) and (reduced := result_curves.reduce(scope, lines)):
        check_size(scope, len(reduced[0][-1]))
        return from_columns(scope, lines, *reduced)
    if lines.unpacked is None:
        return from_columns(scope, lines, *_fetch(scope, lines))
    parts, skipped, gaps = [], 0, set[int]()
    for columns, count, without_value in unpacked.across_environments(scope, lines, lines.unpacked):
        parts.append(columns)
        skipped += count
        gaps.update(without_value.tolist())
        check_size(scope, sum(len(part[0]) for part in parts))
    return from_columns(scope, lines, [np.concatenate(column) for column in zip(*parts, strict=True)], skipped, gaps)


def read_with_gaps(scope: Scope, lines: Lines) -> pd.DataFrame:
    """As `read`, with a count of each row's `non_finite` points, and rows of NaN where there were no others."""
    if not (frame := read(scope, lines)).attrs["non_finite_points"]:
        return frame.assign(non_finite=0)
    rows = [row for row in scope.rows(lines.statement) if row[-2] or row[-1]]
    *columns, skipped = dtypes.transposed(rows, len(lines.statement.selected_columns))
    counts = [int(count or 0) for count in skipped]
    return from_columns(scope, lines, columns, sum(counts)).assign(non_finite=counts)


def _fetch(scope: Scope, lines: Lines) -> tuple[Sequence[dtypes.Column], int, set[int]]:
    # Rows in which every point was skipped come too, for their count.
    most = 2 * scope.max_points + 1000
    rows = scope.rows(lines.statement.limit(most))
    kept = [row for row in rows if row[-2]]
    check_size(scope, most if len(rows) == most else len(kept))
    columns = dtypes.transposed(kept, len(lines.statement.selected_columns))[:-1]
    without_value = {row[len(lines.levels) - 1] for row in rows if row[-1] and not row[-2]} if lines.grid else set()
    return columns, sum(row[-1] or 0 for row in rows), without_value


def note_gaps(frame: pd.DataFrame, positions: Iterable[int]) -> None:
    """List the positions at which some line has no row because all its points there were NaN or infinite."""
    if listed := sorted(set(map(int, positions))):
        frame.attrs["non_finite_positions"] = listed


def gaps_of(frames: Iterable[pd.DataFrame]) -> list[int]:
    return [position for frame in frames for position in frame.attrs.get("non_finite_positions", ())]


def check_size(scope: Scope, rows: int) -> None:
    if rows > scope.max_points:
        raise QueryValueError(
            f"the result has more than max_points={scope.max_points} rows:",
            advice=Advice(
                "narrow the range, pass buckets_count, or raise QueryClient(max_points=...)",
                "narrow the range, or use --buckets.",
                "narrow the range, or ask for fewer buckets.",
            ),
        )


def check_lines(scope: Scope, count: int) -> None:
    if count > scope.max_series:
        plainly = "add a filter, or group more coarsely."
        raise QueryValueError(
            f"the grouping gives {count} lines, more than max_series={scope.max_series}:",
            advice=Advice(
                "add a filter, group more coarsely (Bins(path, 4) for a number), or raise QueryClient(max_series=...)",
                plainly,
                plainly,
            ),
        )


def from_columns(
    scope: Scope, lines: Lines, columns: Sequence[dtypes.Column], skipped: int, gaps: Iterable[int] = ()
) -> pd.DataFrame:
    """`columns` are the levels, the aggregations and the count."""
    *fields, counted = columns
    groupings = len(lines.levels) - (lines.grid is not None)
    check_lines(scope, len(set(zip(*fields[:groupings], strict=True))))
    levels = [_keys(level, values) for level, values in zip(lines.levels[:groupings], fields, strict=False)]
    if lines.grid is not None:
        levels.append(pd.Index(np.array(fields[groupings], dtype=np.int64), name=lines.levels[-1].name))
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0] if levels else None
    data = [*map(dtypes.floats, fields[len(levels) :]), np.array(counted, dtype=np.int64)]
    frame = dtypes.assemble(data, [*lines.aggregations, lines.counted], index)
    scope.report_non_finite(frame, skipped)
    note_gaps(frame, gaps)
    frame.attrs.update(series=lines.series, grid=lines.grid and lines.grid.describe())
    return frame


def _keys(level: Level, values: Iterable[Hashable]) -> pd.Index:
    decoded = {value: None if value is None else level.decode(value) for value in dict.fromkeys(values)}
    keys = list(decoded.values())
    # A missing key would turn ints into floats, and lose the large ones.
    distinct = pd.Index(keys, dtype="Int64" if None in keys and int in map(type, keys) else None)
    codes = {value: code for code, value in enumerate(decoded)}
    return distinct.take(np.array([codes[value] for value in values], dtype=np.intp)).rename(level.name)


def stacked(scope: Scope, groups: RunGroups, curves: list[pd.DataFrame], empty: pd.DataFrame) -> pd.DataFrame:
    """Each group's curve under its key. `empty` gives the columns, should there be no group."""
    frame = pd.concat(curves) if curves else empty
    frame.index = pd.MultiIndex.from_arrays([*groups.index(list(map(len, curves))), frame.index])
    scope.report_non_finite(frame, sum(curve.attrs["non_finite_points"] for curve in curves))
    note_gaps(frame, gaps_of(curves))
    return frame
