"""A curve of one EPISODE series, reduced in NumPy.

In SQL most of such a curve's time goes to finding where each episode ended, and to sorting the episodes into buckets.
Here the episodes are listed and put in buckets first. A *stretch* is consecutive episodes of one environment in one
bucket. If stretches are long, and their sums and extremes are all that is needed, SQL pools each. Else it hands over
every value.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints, group_sizes, group_starts
from metrana.read.episode_arrays import MOST_EPISODES, ListedEpisodes, listed_episodes
from metrana.read.frames import dtypes
from metrana.read.frames.cells import Cells
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import info
from metrana.read.sql.aggregate import ResultLines
from metrana.read.sql.axes import Axis
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.result_points import Grouping, ResultPoints
from metrana.read.sql.windows import EPISODE, RL_STEP
from metrana.read.timeline import EpisodeRange, RLStepRange
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.expressions import whole
from metrana.store.public_tables import environments, episode_counts

_MOST_ENVIRONMENTS = 50_000  # each is a row in a statement's text
SHORTEST_STRETCH = 24  # on average. A search for a stretch takes as long as handing over about this many values.
_SQL_FUNCTIONS = {"avg": "sum", "sum": "sum", "count": "sum", "min": "min", "max": "max"}  # from which each follows


class _Pieces(NamedTuple):
    """Stretches or single episodes."""

    groupings: dict[int, Grouping]
    x: Ints
    environment: Ints
    size: Ints  # the number of finite values
    skipped: Ints
    statistics: dict[str, Floats]  # of those values; a single episode's value is under "sum"


def reduce(scope: Scope, lines: ResultLines) -> tuple[list[dtypes.Column], int, list[int]] | None:
    """The columns of the curve, the number of points skipped, and the gaps left. None leaves it to the statement."""
    by_environment, function = lines.counted == "environments", lines.plan.summary.function
    completed = _completed_if_few_enough(scope, lines.run)
    every = EpisodeRows(scope, lines.run)
    if not (completed and every.are_stored and lines.result.is_evaluation in every.kinds):
        return None
    episodes = _in_range(scope, lines.run, lines.axis)
    points, names = (
        ResultPoints(lines.plan, lines.result, episodes),
        [function.value] if by_environment else lines.aggregations,
    )
    may_pool = points.can_pool and _SQL_FUNCTIONS.keys() >= set(names)
    if by_environment and not (may_pool and _are_few_and_end_at_once(scope, lines.run, completed)):
        return None
    ended, x = _placed(scope, listed_episodes(episodes), lines.axis)
    if not len(x):
        return None
    pieces = None
    if may_pool and (by_environment or function not in (SummaryFunction.COUNT, SummaryFunction.STD)):
        pieces = _stretches(points, ended, x, sorted({"sum", *map(_SQL_FUNCTIONS.__getitem__, names)}))
    if pieces is not None:
        return _columns(
            lines, _by_environment(pieces, function.value) if by_environment else pieces, pooled=not by_environment
        )
    return None if by_environment else _columns(lines, _single_episodes(points, ended, x, function), pooled=False)


def _completed_if_few_enough(scope: Scope, run: StoredRun) -> int:
    """The number of completed episodes; 0 if they are too many to hold, or to be numbered in 64 bits."""
    completed = sum(scope.values(sa.select(episode_counts.c.completed).filter_by(run_id=run.id)))
    extent = info.read(scope, run)
    places = extent.environments_count * ((extent.latest_episode or 0) + 1)
    is_small = completed <= MOST_EPISODES and extent.environments_count <= _MOST_ENVIRONMENTS and places < 2**62
    return completed if is_small else 0


def _are_few_and_end_at_once(scope: Scope, run: StoredRun, completed: int) -> bool:
    """Whether the table of episodes has few rows to read, and each episode has all its results in one RL step.

    Across environments a point counts at its own RL step, which is then where its episode ended.
    """
    episodes, most = EpisodeRows(scope, run, completed=True), completed // SHORTEST_STRETCH + 1
    for joined, row in episodes.table_rows(environments):
        spread = (row.c.last_result_at - row.c.first_result_at).label("spread")
        rows = sa.select(spread).select_from(joined).where(*episodes.chosen()).limit(whole(most)).subquery()
        count, widest = scope.rows(sa.select(sa.func.count(), sa.func.max(rows.c.spread)))[0]
        if count == most or widest:
            return False
    return True


def _in_range(scope: Scope, run: StoredRun, axis: Axis | None) -> EpisodeRows:
    if axis and axis.name == EPISODE:
        return EpisodeRows(scope, run, x_range=EpisodeRange(axis.grid.low, axis.grid.high), completed=True)
    ended_in = RLStepRange(axis.grid.low, axis.grid.high) if axis and axis.name == RL_STEP else None
    return EpisodeRows(scope, run, completed=True, ended_in=ended_in)


def _placed(scope: Scope, ended: ListedEpisodes, axis: Axis | None) -> tuple[ListedEpisodes, Ints]:
    """The episodes that lie on the axis, and the labels of their buckets."""
    if axis is None:
        return ended, np.zeros(len(ended.episode), dtype=np.int64)
    if axis.positions is None:
        return ended, axis.grid.labels(ended.episode if axis.name == EPISODE else ended.ended_at)
    c = axis.positions.subquery().c
    on_axis = sa.select(*(sa.cast(column, sa.BigInteger) for column in (c.rl_step, c.x))).where(axis.holds(c.x))
    rl_steps, x = read_columns(scope.connection, on_axis)
    at = pd.Index(rl_steps).get_indexer(pd.Index(ended.ended_at))
    return ended.take(at >= 0), axis.grid.labels(x)[at[at >= 0]]


def _stretches(points: ResultPoints, ended: ListedEpisodes, x: Ints, functions: list[str]) -> _Pieces | None:
    """None if they are short, or if one holds an infinity, which was not skipped."""
    key, first = ended.environment_key, ended.stretch_starts(x)
    if len(first) * SHORTEST_STRETCH > len(x):
        return None
    count, size, *statistics = points.pooled(ended.ranges(first), functions).T
    if not all(np.isfinite(column[size > 0]).all() for column in statistics):
        return None
    named = dict(zip(functions, statistics, strict=True))
    counts = size.astype(np.int64), (count - size).astype(np.int64)
    return _Pieces(points.constant_groupings(key[first]), x[first], key[first], *counts, named)


def _single_episodes(points: ResultPoints, ended: ListedEpisodes, x: Ints, function: SummaryFunction) -> _Pieces:
    # Each environment is read as one range. The ranges are laid end to end, so that one number places an episode.
    first = group_starts(ended.environment_key)
    (keys, low, high), counts = ended.ranges(first), group_sizes(first, len(x))
    offsets = np.cumsum(high - low + 1) - high - 1
    row, values, groupings = points.each((keys, low, high), offsets)
    if (high - low + 1).sum() > len(x):  # the ranges hold episodes that do not count
        places = np.repeat(offsets, counts) + ended.episode
        at = np.searchsorted(places, row)
        counted = places[at] == row
        row, values = at[counted], values[counted]
        groupings = {index: (codes[counted], distinct) for index, (codes, distinct) in groupings.items()}
    for index, (codes, distinct) in points.constant_groupings(keys).items():
        groupings[index] = np.repeat(codes, counts)[row], distinct
    finite = np.isfinite(values)
    if function is SummaryFunction.COUNT:
        values = np.ones(len(values))
    size = finite & (function is not SummaryFunction.STD)
    return _Pieces(
        groupings, x[row], np.empty(0, np.int64), size.view(np.int8), (~finite).view(np.int8), {"sum": values}
    )


def _keys(pieces: _Pieces) -> list[Ints]:
    return [*(pieces.groupings[index][0] for index in sorted(pieces.groupings)), pieces.x]


def _pooled(cells: Cells, pieces: _Pieces, rows: Ints | slice, name: str) -> Floats:
    """A statistic of each cell, from these of the pieces, which all have a value."""
    if name in ("min", "max"):
        return cells.reduced(pieces.statistics[name][rows], [name])[0]
    total, size = (
        cells.reduced(column[rows], ["sum"])[0] for column in (pieces.statistics["sum"], pieces.size.astype(float))
    )
    return {"sum": total, "count": size, "avg": total / size}[name]


def _by_environment(stretches: _Pieces, function: str) -> _Pieces:
    """Each environment's summary in each bucket as a single value, followed by the stretches that have no value."""
    filled, empty = np.flatnonzero(stretches.size), np.flatnonzero(stretches.size == 0)
    cells = Cells([stretches.environment[filled], stretches.x[filled]], len(filled))
    samples = np.empty(len(cells.sizes), dtype=np.int64)
    samples[cells.of_row] = filled
    rows = np.concatenate([samples, empty])
    skipped = np.bincount(cells.of_row, stretches.skipped[filled]).astype(np.int64)
    return _Pieces(
        {index: (codes[rows], distinct) for index, (codes, distinct) in stretches.groupings.items()},
        stretches.x[rows],
        stretches.environment[rows],
        np.minimum(stretches.size[rows], 1),
        np.concatenate([skipped, stretches.skipped[empty]]),
        {"sum": np.concatenate([_pooled(cells, stretches, filled, function), np.zeros(len(empty))])},
    )


def _columns(lines: ResultLines, pieces: _Pieces, *, pooled: bool) -> tuple[list[dtypes.Column], int, list[int]]:
    keys = _keys(pieces)
    rows = slice(None) if pieces.size.all() else np.flatnonzero(pieces.size)
    cells = Cells([key[rows] for key in keys], len(pieces.x[rows]))
    if pooled:
        values = [_pooled(cells, pieces, rows, name) for name in (*lines.aggregations, "count")]
    else:
        values = [*cells.reduced(pieces.statistics["sum"][rows], lines.aggregations), cells.sizes.astype(float)]
    *codes, x = cells.keys
    groups = [np.array(pieces.groupings[index][1], dtype=object)[column] for index, column in enumerate(codes)]
    gaps: list[int] = []
    if lines.axis and pieces.skipped.any():
        every = Cells(keys, len(pieces.x))
        has_value, has_skipped = (np.bincount(every.of_row, counts) > 0 for counts in (pieces.size, pieces.skipped))
        gaps = every.keys[-1][has_skipped & ~has_value].tolist()
    return [*groups, *([x] if lines.axis else []), *values], int(pieces.skipped.sum()), gaps
