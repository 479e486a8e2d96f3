"""The points of many runs' curves. Small runs are read together in one statement, and large ones each in NumPy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.read.catalog import StoredSeries
from metrana.read.frames import line_frames, result_curves
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import aggregate, run_curves
from metrana.read.sql.across_episodes import across_episodes
from metrana.read.sql.axes import Axis
from metrana.read.timeline import RLStepRange
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.expressions import Expression, among_ids, fenced, whole
from metrana.store.public_tables import episode_counts

# Of a large run. Reading a run apart has a fixed cost, which is about that of sorting this many episodes in SQL.
FEWEST_EPISODES = 30_000
_COLUMNS = ("run_id", "x", "count", "skipped", "value")


def read(
    scope: Scope,
    runs: list[StoredRun],
    series: list[StoredSeries],
    summary: SeriesSummary,
    axis: Axis,
    *,
    by_environment: bool = False,
) -> pd.DataFrame:
    """A row for each run and position, in that order, also where every point was skipped."""
    large = [] if by_environment else _large(scope, runs, series)
    apart = {run.id: columns for run in large if (columns := _of_one(scope, run, summary, axis))}
    rest = [one for one in series if one.run_id not in apart]
    parts = [*apart.values(), *([_of_many(scope, rest, summary, axis, by_environment)] if rest or not apart else [])]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.lexsort((columns[1], columns[0]))
    return pd.DataFrame({name: column[order] for name, column in zip(_COLUMNS, columns, strict=True)})


def _of_many(
    scope: Scope, series: list[StoredSeries], summary: SeriesSummary, axis: Axis, by_environment: bool
) -> list[np.ndarray]:
    most = (2 * scope.max_points + 1000) * max(len({one.run_id for one in series}), 1)
    statement = fenced(run_curves.build(scope, series, summary.function, axis, by_environment=by_environment)).limit(
        most
    )
    run_id, x, value, count, skipped = statement.subquery().c
    sent: list[Expression] = [
        sa.cast(sa.func.coalesce(one, whole(0)), sa.BigInteger) for one in (run_id, x, count, skipped)
    ]
    sent.append(sa.type_coerce(value, sa.Double))
    columns = read_columns(scope.connection, sa.select(*sent))
    if len(columns[0]) == most:
        line_frames.check_size(scope, most)
    return columns


def _large(scope: Scope, runs: list[StoredRun], series: list[StoredSeries]) -> list[StoredRun]:
    c = episode_counts.c
    of_results = among_ids(c.run_id, {one.run_id for one in series if one.column})
    large = set(scope.values(sa.select(c.run_id).where(of_results, c.completed >= whole(FEWEST_EPISODES))))
    return [run for run in runs if run.id in large]


def _of_one(scope: Scope, run: StoredRun, summary: SeriesSummary, axis: Axis) -> list[np.ndarray] | None:
    """None leaves the run to the statement, which also knows where any points were skipped."""
    lines = across_episodes(scope, run, aggregate.Request(summary, RLStepRange(0, 0)))
    if not isinstance(lines, aggregate.ResultLines):
        return None
    if axis.positions is not None:
        positions = axis.positions.subquery()
        axis = replace(axis, positions=sa.select(positions).where(positions.c.run_id == whole(run.id)))
    reduced = result_curves.reduce(scope, replace(lines, axis=axis, grid=axis.grid))
    if reduced is None or reduced[1]:
        return None
    x, value, count = map(np.asarray, reduced[0])
    return [np.full(len(x), run.id), x, count.astype(np.int64), np.zeros(len(x), np.int64), value]
