"""A run's points of every scale, read back in bounded batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.bulk import in_batches
from metrana.store.episodes.result_rows import SLOT_BITS, SheetRows, stored_columns
from metrana.store.episodes.result_search import ResultSearch, by_sheet, result_places
from metrana.store.points import join_values
from metrana.store.segments.reading import count_steps, iter_steps

# Of `series`, `environment` (both the store's ids), `episode`, `step`, `rl_step`, `timestamp` and `value`, those that
# the points' scale has.
PointColumns = dict[str, Any]

_ROWS_PER_FETCH = 20_000
_NAMES = {"series_id": "series", "environment_id": "environment", "env_step": "step"}


def count_points(connection: sa.Connection, run_id: int) -> int:
    search = _results_of(tables.series.c.run_id == run_id)
    plain = (
        sa.select().select_from(tables.run_points).where(_of_run(tables.run_points.c.series_id, run_id)),
        search.select(),
    )
    counts = (connection.execute(rows.add_columns(sa.func.count())).scalar_one() for rows in plain)
    return sum(counts) + count_steps(connection, run_id)


def all_points(connection: sa.Connection, run_id: int) -> Iterator[PointColumns]:
    """Those of one series and environment come in order."""
    yield from _run_points(connection, _of_run(tables.run_points.c.series_id, run_id))
    yield from _sheets(connection, run_id)
    for series_ids, points in iter_steps(connection, run_id):
        yield {"series": series_ids, **{_NAMES.get(name, name): column for name, column in points._asdict().items()}}


def stream_points(
    connection: sa.Connection, run_id: int, digest: str, environment: str | None, first: int, last: int
) -> Iterator[PointColumns]:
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


def _run_points(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> Iterator[PointColumns]:
    return _plain_points(connection, sa.select().where(*where), tables.run_points.c, ["series_id", "step"])


def _results(connection: sa.Connection, search: ResultSearch, *where: sa.ColumnElement[bool]) -> Iterator[PointColumns]:
    return _plain_points(connection, search.select(*where), search.c, ["series_id", "environment_id", "episode"])


def _plain_points(connection: sa.Connection, rows: sa.Select[Any], c: Any, key: list[str]) -> Iterator[PointColumns]:
    names = [*key, "rl_step", "timestamp"]
    statement = rows.add_columns(*(c[name] for name in (*names, "value", "bits"))).order_by(*(c[name] for name in key))
    for batch in in_batches(connection, statement, _ROWS_PER_FETCH):
        *columns, values, bits = zip(*batch, strict=True)
        known = {_NAMES.get(name, name): column for name, column in zip(names, columns, strict=True)}
        yield {**known, "value": join_values(values, bits)}


def _sheets(connection: sa.Connection, run_id: int) -> Iterator[PointColumns]:
    """Series that share rows come together, so that a copy lets them share again."""
    places = result_places(connection, tables.series.c.run_id == run_id)
    for sheet_id, slots in by_sheet(places).items():
        statement = sa.select(*stored_columns(tables.results)).filter_by(sheet_id=sheet_id)
        for batch in in_batches(connection, statement.order_by(*tables.results.primary_key), _ROWS_PER_FETCH):
            rows = SheetRows.of_stored(batch)
            slot, at = np.nonzero(rows.slots & SLOT_BITS)
            yield {
                "series": np.array([slots.get(index, 0) for index in range(len(SLOT_BITS))])[slot],
                **{
                    _NAMES.get(name, name): getattr(rows, name)[at]
                    for name in ("environment_id", "episode", "rl_step", "timestamp")
                },
                "value": rows.patterns[slot, at].view(np.float64),
            }
