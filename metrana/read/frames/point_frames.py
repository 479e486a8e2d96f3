"""Raw points, from the stored rows that hold them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.model.series import Scale
from metrana.read import cautions
from metrana.read.catalog import RL_SCALES, RUN_SCALES, Catalog, StoredSeries, result_keys
from metrana.read.frames import dtypes
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import envs, info
from metrana.read.sql.point_rows import NO_ENVIRONMENT, by_stream, stored_rows
from metrana.read.sql.windows import EPISODE, Window, axis_of, ends_of, ids_at
from metrana.read.timeline import At
from metrana.store.databases.bulk import in_batches
from metrana.store.episodes.result_search import by_sheet, has_non_finite
from metrana.store.points import Points, concatenate
from metrana.store.public_tables import NO_EPISODE
from metrana.store.segments.reading import MAX_ROW_POINTS, decode

_ROWS_AT_A_TIME = 4096  # stored rows: more would take fewer round trips, and more memory


def ranks(ids: Ints, order: Iterable[int]) -> Ints:
    """The place of each id in `order`, which holds them all."""
    known = np.fromiter(order, dtype=np.int64)
    sorter = np.argsort(known)
    return sorter[np.searchsorted(known, ids, sorter=sorter)]


class _FrameMaker:
    """Turns points into the long frame."""

    def __init__(self, names: dict[int, str], series: Sequence[StoredSeries]) -> None:
        self.names: dict[int, str | None] = {NO_ENVIRONMENT: None, **dict(sorted(names.items(), key=lambda i: i[1]))}
        self.keys = dict(sorted(result_keys(series).items(), key=lambda item: item[1]))
        self._step_series = ids_at(series, Scale.ENVIRONMENT_STEP)

    def frame(self, points: Points) -> pd.DataFrame:
        def names_of(ids: Ints, names: Mapping[int, str | None]) -> dtypes.Column:
            return dtypes.texts(list(names.values())).array.take(ranks(ids, names))

        return pd.DataFrame(
            {
                "environment_id": dtypes.texts(names_of(points.environment_id, self.names)),
                "series": dtypes.texts(names_of(points.series_id, self.keys)),
                "episode": dtypes.optional_ints(points.episode, points.episode == NO_EPISODE),
                "env_step": dtypes.optional_ints(points.env_step, ~np.isin(points.series_id, self._step_series)),
                "rl_step": points.rl_step,
                "timestamp": dtypes.times(points.timestamp),
                "value": points.value,
            }
        )


class PointsQuery:
    def __init__(self, scope: Scope, run: StoredRun, series: object, selection: object, at: object) -> None:
        self._scope = scope
        self._at: At | None = info.checked_at(at)
        selected = Catalog(scope, [run.id], by_episode=axis_of(self._at) == EPISODE).select(series)
        # With no selection, every environment is named: a selector may ask for the other kind of data.
        chosen = envs.select(replace(scope, evaluation=None) if selection is None else scope, run, selection, self._at)
        self._maker, self.has_environments = _FrameMaker(chosen, selected), bool(chosen)
        cautions.of_selection(scope, run, selection, selected, self._at)
        window = Window.at(self._at, None if selection is None else list(chosen))
        self.statement = by_stream(stored_rows(scope.dialect, selected, window), list(self._maker.keys))

    def _parts(self, rows_at_a_time: int) -> Iterator[Points]:
        for rows in in_batches(self._scope.connection, self.statement, rows_at_a_time):
            points = decode(rows, self._scope.dialect.name)
            if self._at is not None:
                x, (low, high) = getattr(points, axis_of(self._at)), ends_of(self._at)
                points = points.take((x >= low) & (x <= high))
            yield points

    def frame(self) -> pd.DataFrame:
        return self._maker.frame(concatenate([decode([], ""), *self._parts(_ROWS_AT_A_TIME)]))

    def frames(self, chunk_points: int) -> Iterator[pd.DataFrame]:
        held: list[Points] = []
        count = 0
        for part in self._parts(min(max(chunk_points // MAX_ROW_POINTS, 64), _ROWS_AT_A_TIME)):
            held.append(part)
            count += len(part.value)
            if count >= chunk_points:
                ready = concatenate(held)
                for start in range(0, count - chunk_points + 1, chunk_points):
                    yield self._maker.frame(ready.take(slice(start, start + chunk_points)))
                held = [ready.take(np.arange(count - count % chunk_points, count))]
                count %= chunk_points
        if count:
            yield self._maker.frame(concatenate(held))


def non_finite(scope: Scope, run: StoredRun, series: object, max_rows: int | None) -> pd.DataFrame:
    catalog = Catalog(scope, [run.id], RL_SCALES + RUN_SCALES)
    selected = catalog.everything() if series is None else catalog.select(series)
    return non_finite_among(scope, run, selected, max_rows)


def non_finite_among(scope: Scope, run: StoredRun, selected: list[StoredSeries], max_rows: int | None) -> pd.DataFrame:
    sheets = by_sheet({one.id: one.column for one in selected if one.column})
    clean = {sheet for sheet in sheets if not has_non_finite(scope.connection, sheet)}
    suspects = [one for one in selected if not (one.column and one.column.sheet_id in clean)]
    maker = _FrameMaker(envs.select(replace(scope, evaluation=None), run, None, None), selected)
    stored = stored_rows(scope.dialect, suspects, Window(), non_finite=True)
    best = decode([], "")
    for rows in in_batches(scope.connection, sa.select(stored).order_by(stored.c.rl_step), _ROWS_AT_A_TIME):
        # Rows come by the RL step at which they start, so none from here on can hold an earlier point.
        if len(best.value) == max_rows and (not max_rows or rows[0].rl_step > best.rl_step[-1]):
            break
        points = decode(rows, scope.dialect.name)
        best = concatenate([best, points.take(~np.isfinite(points.value))])
        streams = ranks(best.series_id, maker.keys), ranks(best.environment_id, maker.names)
        best = best.take(np.lexsort((best.env_step, best.episode, *streams, best.rl_step))[:max_rows])
    return maker.frame(best)
