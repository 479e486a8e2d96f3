"""Steps as points: the statements that fetch their rows, and the unpacking."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints, index_within_groups
from metrana.store import tables
from metrana.store.databases.bulk import in_batches, read_columns
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, fenced, whole
from metrana.store.points import Points, concatenate, join_values
from metrana.store.segments.cutting import MAX_SEGMENT_POINTS
from metrana.store.segments.packing import packed_columns, packed_values, unpack, unpack_values
from metrana.store.segments.searching import SPANS, Region

MAX_ROW_POINTS = MAX_SEGMENT_POINTS
_ROWS_PER_FETCH = 1000  # more would take fewer round trips, and more memory


def point_rows(
    dialect: Dialect,
    series_ids: Sequence[int],
    region: Region,
    plain: Iterable[tuple[sa.Select[Any], Mapping[str, Expression]]],
    *,
    non_finite: bool = False,
) -> sa.Subquery:
    """Rows for `decode` that hold the steps in the region, and may hold some around it.

    A row's `series_id`, `environment_id`, `episode`, `env_step` and `rl_step` are its first point's. `non_finite`
    leaves out the rows of finite steps. Each of `plain` adds rows of one point: it is a statement with no columns yet,
    and its `series_id`, `environment_id`, `episode`, `rl_step`, `timestamp`, `value` and `bits`.
    """
    joined, zone, segment = region.segments(series_ids)
    packed = [*packed_columns(segment, dialect.name), segment.c.series_id]
    packed += [sa.cast(sa.null(), sa.Double).label("value"), sa.cast(sa.null(), sa.BigInteger).label("bits")]
    steps = sa.select(*(column.label(column.name) for column in packed)).select_from(joined)
    if non_finite:
        steps = steps.where(zone.c.has_non_finite > whole(0), segment.c.non_finite > whole(0))
    others = [
        statement.add_columns(*({**known, "env_step": whole(0)}.get(column.name, sa.null()) for column in packed))
        for statement, known in plain
    ]
    return (sa.union_all(steps, *others) if others else steps).subquery()


def decode(rows: Sequence[Any], dialect: str) -> Points:
    """The points of `point_rows`, in the rows' order."""
    is_plain = np.array([row[-4] is None for row in rows], dtype=bool)
    segments, plain = [row for row in rows if row[-4] is not None], [row for row in rows if row[-4] is None]
    points, sizes = unpack(segments, dialect)
    unpacked = points.in_series(np.repeat(np.array([row[-3] for row in segments], dtype=np.int64), sizes))
    if not plain:
        return unpacked
    fields = list(zip(*plain, strict=True))
    place: list[Any] = [np.array(field, dtype=np.int64) for field in fields[:5]]
    single = Points._make([*place, join_values(*fields[-2:])]).in_series(np.array(fields[-3], dtype=np.int64))
    origin = np.concatenate([np.repeat(np.flatnonzero(~is_plain), sizes), np.flatnonzero(is_plain)])
    return concatenate([unpacked, single]).take(np.argsort(origin, kind="stable"))


def read_values(
    connection: sa.Connection, series_ids: Sequence[int], region: Region, axis: str
) -> tuple[Ints, Ints, Floats]:
    """Of the steps that `point_rows` holds, only the environment, the position on an axis, and the value."""
    joined, _, segment = region.segments(series_ids)
    c, dialect = segment.c, connection.dialect.name
    jump = sa.case((c[SPANS[axis]] > whole(0), c.jump), else_=whole(0))
    # Each column costs about as much as finding the row, so two small numbers share one.
    shape, packed = c.stride * whole(MAX_ROW_POINTS + 1) + c.size, packed_values(segment, dialect)
    rows = sa.select(c.environment_id, c[axis], shape.label("shape"), jump.label("jump"), packed).select_from(joined)
    found = (fenced(rows) if dialect == "postgresql" else rows).subquery()  # which would pack the values twice
    statement = sa.select(found, sa.func.length(found.c.packed_values, type_=sa.Integer))
    environment, first, shapes, jumps, data, lengths = read_columns(connection, statement)
    stride, size = np.divmod(shapes, MAX_ROW_POINTS + 1)
    if (stride == 1).all() and (jumps == 1).all():  # as when every step is an episode
        x = np.repeat(first - (np.cumsum(size) - size), size) + np.arange(size.sum())
    else:
        x = np.repeat(first, size) + index_within_groups(size) // np.repeat(stride, size) * np.repeat(jumps, size)
    return np.repeat(environment, size), x, unpack_values(data, lengths, size, dialect)


def iter_steps(connection: sa.Connection, run_id: int) -> Iterator[Points]:
    """Every step of a run, in batches. Those of one series and environment come in order."""
    segments, dialect = tables.segments, connection.dialect.name
    statement = sa.select(*packed_columns(segments, dialect), segments.c.series_id).where(_in_run(run_id))
    for rows in in_batches(connection, statement.order_by(*segments.primary_key), _ROWS_PER_FETCH):
        points, sizes = unpack(rows, dialect)
        yield points.in_series(np.repeat([row[-1] for row in rows], sizes))


def count_steps(connection: sa.Connection, run_id: int) -> int:
    """How many points `iter_steps` gives."""
    return int(connection.scalar(sa.select(sa.func.sum(tables.segments.c.size)).where(_in_run(run_id))) or 0)


def count_steps_in(connection: sa.Connection, series_ids: Sequence[int], region: Region) -> int:
    """How many steps the rows of `point_rows` hold."""
    joined, _, segment = region.segments(series_ids)
    return int(connection.scalar(sa.select(sa.func.sum(segment.c.size)).select_from(joined)) or 0)


def _in_run(run_id: int) -> Expression:
    return tables.segments.c.series_id.in_(sa.select(tables.series.c.id).filter_by(run_id=run_id))
