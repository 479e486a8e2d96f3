"""A run's points of every scale, read back in bounded batches.

A run-level point has environment 0, and its step in `env_step`. A position that a point lacks is `NONE`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.bulk import in_batches
from metrana.store.databases.expressions import whole
from metrana.store.episodes.result_rows import SLOT_BITS, SheetRows, stored_columns
from metrana.store.episodes.result_search import ResultSearch, by_sheet, result_places
from metrana.store.points import Points, join_values
from metrana.store.segments.reading import count_steps, iter_steps

_ROWS_PER_FETCH = 20_000  # more would take fewer round trips, and more memory


def count_points(connection: sa.Connection, run_id: int) -> int:
    search = _results_of(tables.series.c.run_id == run_id)
    plain = (
        sa.select().select_from(tables.run_points).where(_of_run(tables.run_points.c.series_id, run_id)),
        search.select(),
    )
    counts = (connection.execute(rows.add_columns(sa.func.count())).scalar_one() for rows in plain)
    return sum(counts) + count_steps(connection, run_id)


def all_points(connection: sa.Connection, run_id: int) -> Iterator[Points]:
    """Those of one series and environment come in order."""
    yield from _run_points(connection, _of_run(tables.run_points.c.series_id, run_id))
    yield from _sheets(connection, run_id)
    yield from iter_steps(connection, run_id)


def stream_points(
    connection: sa.Connection, run_id: int, digest: str, environment: str | None, first: int, last: int
) -> Iterator[Points]:
    """A run-level series from step `first` to `last`, or an environment's `EPISODE` series between those episodes."""
    named = (tables.series.c.run_id == run_id) & (tables.series.c.digest == digest)
    if environment is None:
        c = tables.run_points.c
        series_id = sa.select(tables.series.c.id).where(named).scalar_subquery()
        return _run_points(connection, c.series_id == series_id, c.step.between(first, last))
    search = _results_of(named)
    owner = sa.select(tables.environments.c.id).filter_by(run_id=run_id, name=environment).scalar_subquery()
    return _results(connection, search, search.c.environment_id == owner, search.c.episode.between(first, last))


def _of_run(series_id: sa.ColumnElement[int], run_id: int) -> sa.ColumnElement[bool]:
    return series_id.in_(sa.select(tables.series.c.id).filter_by(run_id=run_id))


def _results_of(which_series: sa.ColumnElement[bool]) -> ResultSearch:
    ids = sa.select(tables.series.c.id).where(which_series)
    return ResultSearch.where(lambda series_id: series_id.in_(ids))


def _run_points(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> Iterator[Points]:
    c = tables.run_points.c
    statement = sa.select(whole(0), whole(tables.NONE), c.step).where(*where).order_by(c.series_id, c.step)
    return _plain_points(connection, statement, c)


def _results(connection: sa.Connection, search: ResultSearch, *where: sa.ColumnElement[bool]) -> Iterator[Points]:
    c = search.c
    statement = search.select(*where).add_columns(c.environment_id, c.episode, whole(tables.NONE))
    return _plain_points(connection, statement.order_by(c.series_id, c.environment_id, c.episode), c)


def _plain_points(connection: sa.Connection, positions: sa.Select[Any], c: Any) -> Iterator[Points]:
    """`positions` selects each point's environment, episode and env step, and `c` has its other columns."""
    statement = positions.add_columns(c.rl_step, c.timestamp, c.series_id, c.value, c.bits)
    for batch in in_batches(connection, statement, _ROWS_PER_FETCH):
        *integers, values, bits = zip(*batch, strict=True)
        *place, series_ids = np.array(integers, dtype=np.int64)
        yield Points._make([*place, join_values(values, bits)]).in_series(series_ids)


def _sheets(connection: sa.Connection, run_id: int) -> Iterator[Points]:
    """Series that share rows come together, so that a copy lets them share again."""
    places = result_places(connection, tables.series.c.run_id == run_id)
    for sheet_id, slots in by_sheet(places).items():
        statement = sa.select(*stored_columns(tables.results)).filter_by(sheet_id=sheet_id)
        for batch in in_batches(connection, statement.order_by(*tables.results.primary_key), _ROWS_PER_FETCH):
            rows = SheetRows.of_stored(batch)
            slot, at = np.nonzero(rows.slots & SLOT_BITS)
            series_ids = np.array([slots.get(index, 0) for index in range(len(SLOT_BITS))])
            place = rows.environment_id[at], rows.episode[at], np.full(len(at), tables.NONE)
            values = rows.patterns[slot, at].view(np.float64)
            yield Points(*place, rows.rl_step[at], rows.timestamp[at], values).in_series(series_ids[slot])
