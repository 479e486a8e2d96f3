"""A summary of a series of steps, such as `reward:sum`, for each of many given episodes."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.explain.stats.population import Floats, Ints, Mask
from metrana.read.catalog import StoredSeries
from metrana.read.frames import dtypes, unpacked
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import pieces
from metrana.read.sql.summaries import pool_by
from metrana.read.sql.windows import EPISODE, Window
from metrana.store.episodes.spans import find_among
from metrana.store.episodes.value_lists import in_lists
from metrana.store.segments.reading import count_steps_in, read_values
from metrana.store.segments.summarising import is_better_unpacked

_POINTS_A_SEARCH = 50  # unpacking so many points takes about as long as SQL's search for one episode

_Summaries = Iterator[tuple[Ints, Ints | int, Floats | float]]  # places among the episodes and the series, and values


def step_summaries(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
) -> tuple[Floats, Mask]:
    """For distinct episodes, a column of each series' summary, and whether it has a step at all."""
    values = np.full((len(keys), len(series)), np.nan)
    is_logged = np.zeros(values.shape, dtype=bool)
    order = np.lexsort((episode, keys))
    if len(order):
        for rows, columns, summaries in _summaries(scope, series, function, keys[order], episode[order]):
            values[order[rows], columns], is_logged[order[rows], columns] = summaries, True
    return values, is_logged


def _summaries(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
) -> _Summaries:
    ids, grid = [one.id for one in series], Grid(int(episode.min()), int(episode.max()))
    if is_better_unpacked(scope.connection, ids, EPISODE, 1):
        points = count_steps_in(scope.connection, ids, Window({EPISODE: grid}))
        if points <= _POINTS_A_SEARCH * len(keys) * len(series):
            for low, high in grid.split(points // unpacked.POINTS_AT_A_TIME + 1):
                yield from _unpacked(scope, series, function, keys, episode, Grid(low, high))
            return
    names = ["series_id", "environment_id", "episode"]
    for listed in in_lists(keys, episode):
        targets = sa.select(listed.c[0].label("environment_key"), listed.c[1].label("episode")).subquery()
        parts = pieces.pieces(scope.dialect, series, Window(targets=targets), [*names, *pieces.columns_for([function])])
        rows = scope.rows(pool_by(scope.dialect, parts, names, [function], huge=pieces.any_huge(series)))
        series_ids, *place, value, _ = dtypes.transposed(rows, 5)
        row, _ = find_among(np.array(place[0], dtype=np.int64), np.array(place[1], dtype=np.int64), keys, episode)
        yield row, pd.Index(ids).get_indexer(series_ids), dtypes.floats(value)


def _unpacked(
    scope: Scope, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints, part: Grid
) -> _Summaries:
    """For episodes of so few steps that many share a stored row, which SQL would open again for each."""
    window = Window({EPISODE: part})
    for column, one in enumerate(series):
        if function in (SummaryFunction.FIRST, SummaryFunction.LAST):
            points = unpacked.fetch(scope, [one], window)
            points = points.take(np.argsort(points.env_step, kind="stable"))
            environment, number, values = points.environment_id, points.episode, points.value
        else:
            environment, number, values = read_values(scope.connection, [one.id], window, EPISODE)
        row, is_wanted = find_among(environment, number, keys, episode)
        is_wanted &= (number >= part.low) & (number <= part.high)
        yield row[is_wanted], column, np.nan
        is_wanted &= np.isfinite(values)
        rows, summaries, _ = unpacked.reduce(values[is_wanted], [row[is_wanted]], [function.value])
        yield rows, column, summaries
