"""A run's points of every scale, read back in bounded batches from a store of any format."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from metrana.store import tables
from metrana.store.records.columns import join_values
from metrana.store.segments.reading import count_steps, in_batches, iter_steps

# Of `series`, `environment` (both the store's ids), `episode`, `step`, `rl_step`, `timestamp` and `value`, those that
# the points' scale has.
PointColumns = dict[str, Any]

_ROWS_PER_FETCH = 20_000
_NAMES = {"series_id": "series", "environment_id": "environment", "env_step": "step"}


def count_points(connection: sa.Connection, run_id: int) -> int:
    plain = (
        connection.execute(sa.select(sa.func.count()).where(_of_run(table, run_id))).scalar_one()
        for table in (tables.run_points, tables.episode_points)
    )
    return sum(plain) + count_steps(connection, run_id)


def all_points(connection: sa.Connection, run_id: int) -> Iterator[PointColumns]:
    """Those of one series and environment come in order."""
    for table in (tables.run_points, tables.episode_points):
        yield from _plain_points(connection, table, _of_run(table, run_id))
    for series_ids, points in iter_steps(connection, run_id):
        yield {"series": series_ids, **{_NAMES.get(name, name): column for name, column in points._asdict().items()}}


def stream_points(
    connection: sa.Connection, run_id: int, digest: str, environment: str | None, first: int, last: int
) -> Iterator[PointColumns]:
    """A run-level series from step `first` to `last`, or an environment's `EPISODE` series between those episodes."""

    def id_of(table: sa.Table, **name: str) -> sa.ScalarSelect[int]:
        return sa.select(table.c.id).filter_by(run_id=run_id, **name).scalar_subquery()

    table, axis = (tables.run_points, "step") if environment is None else (tables.episode_points, "episode")
    where = [table.c.series_id == id_of(tables.series, digest=digest), table.c[axis].between(first, last)]
    if environment is not None:
        where.append(table.c.environment_id == id_of(tables.environments, name=environment))
    return _plain_points(connection, table, *where)


def _of_run(table: sa.Table, run_id: int) -> sa.ColumnElement[bool]:
    return table.c.series_id.in_(sa.select(tables.series.c.id).filter_by(run_id=run_id))


def _plain_points(connection: sa.Connection, table: sa.Table, *where: sa.ColumnElement[bool]) -> Iterator[PointColumns]:
    names = [*table.primary_key.columns.keys(), "rl_step", "timestamp"]
    statement = sa.select(*(table.c[name] for name in names), table.c.value, table.c.bits).where(*where)
    for rows in in_batches(connection, statement.order_by(*table.primary_key), _ROWS_PER_FETCH):
        *columns, values, bits = zip(*rows, strict=True)
        known = {_NAMES.get(name, name): column for name, column in zip(names, columns, strict=True)}
        yield {**known, "value": join_values(values, bits)}
