"""Reading and writing segment rows. One call covers many series.

S series that are logged in the same calls share their positions, and form a *series group*. A code then names only the
first of them, and the values are `[N, S]`. `series_groups` has a row of S series ids for each group.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Ints, distinct, group_starts, join_arrays
from metrana.store.databases.bulk import copy_rows, delete_rows, in_groups, insert_rows, read_rows
from metrana.store.databases.expressions import among_ids
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT, Points, concatenate
from metrana.store.segments.cutting import Columns, cut, statistics, zones_of
from metrana.store.segments.packing import pack_positions, pack_values, packed_columns, unpack
from metrana.store.segments.rollups import withdraw_rollups
from metrana.store.tables import HUGE, segments, series, zones

Flags = NDArray[np.bool_]

_VALUES_AT_ONCE = 200_000  # which bounds the memory that their rows take


class SegmentedPoints(NamedTuple):
    """Points as they are stored. For each: whether it begins its stream's episode, and whether it begins a segment."""

    points: Points
    starts_episode: Flags
    starts_segment: Flags

    def take(self, selection: Any) -> "SegmentedPoints":
        return SegmentedPoints(
            self.points.take(selection), self.starts_episode[selection], self.starts_segment[selection]
        )


def join_segmented(parts: Sequence[SegmentedPoints]) -> SegmentedPoints:
    points, starts_episode, starts_segment = zip(*parts, strict=True)
    return SegmentedPoints(concatenate(points), join_arrays(starts_episode), join_arrays(starts_segment))


def flags_at(indexes: Ints, length: int) -> Flags:
    flags = np.zeros(length, dtype=bool)
    flags[indexes] = True
    return flags


def episode_starts(points: Points, first: Ints, first_starts: Any) -> Flags:
    """Which points begin an episode, given whether each stream's first point, at `first`, does."""
    starts = np.ones(len(points.value), dtype=bool)
    np.not_equal(points.episode[1:], points.episode[:-1], out=starts[1:])
    starts[first] = first_starts
    return starts


def write_segments(connection: sa.Connection, points: Points, starts_episode: Flags) -> None:
    if len(points.value):
        series_groups = distinct(points.series_id)[:, None]
        insert_segments(connection, series_groups, points, *cut(points, starts_episode))


def insert_segments(
    connection: sa.Connection,
    series_groups: Ints,
    points: Points,
    first: Ints,
    columns: Columns,
    chosen: Flags | None = None,
) -> None:
    """Store the segments that `cut` made, or the chosen ones, for every series that shares their positions."""
    codes, count = columns["environment_id"], len(points.value)
    # In key order, pages fill up and each is written once.
    order = np.lexsort((codes, columns["rl_step"], codes >> SERIES_SHIFT))
    if not len(order := order if chosen is None else order[chosen[order]]):
        return
    places = {name: column[order] for name, column in {**columns, "environment_id": codes & ENVIRONMENT_MASK}.items()}
    place_blobs = pack_positions(points, first, columns, order)
    series_ids, values = members_of(series_groups, codes[order]), points.value.reshape(count, -1).T
    at = np.union1d(group_starts(series_ids[0]), group_starts(places["rl_step"]))
    withdraw_rollups(connection, series_ids[:, at].ravel(), np.tile(places["rl_step"][at], len(values)))
    at_once = max(_VALUES_AT_ONCE // count, 1)
    for start in range(0, len(values), at_once):
        part = values[start : start + at_once]
        copies, flat = np.arange(len(part))[:, None], part.ravel()
        firsts, sizes = (first + copies * count).ravel(), np.tile(columns["size"], len(part))
        wanted = (order + copies * len(first)).ravel()
        rows = {
            "series_id": series_ids[start : start + at_once].ravel(),
            **{name: np.tile(column, len(part)) for name, column in places.items()},
            **{name: column[wanted] for name, column in statistics(flat, firsts, sizes).items()},
        }
        blobs = {name: column * len(part) for name, column in place_blobs.items()}
        _insert(connection, rows, {**blobs, **pack_values(flat, firsts, sizes, wanted, connection.dialect.name)})


def members_of(series_groups: Ints, codes: Ints) -> Ints:
    """The series' ids `[S, n]` for codes that name only the first series of each group."""
    order = np.argsort(series_groups[:, 0])
    return series_groups[order[np.searchsorted(series_groups[:, 0], codes >> SERIES_SHIFT, sorter=order)]].T


def _insert(connection: sa.Connection, columns: Columns, blobs: dict[str, Any]) -> None:
    rows: dict[str, Any] = {**columns, **blobs}
    if (empty := columns["non_finite"] == columns["size"]).any():
        rows.update({name: np.ma.array(columns[name], mask=empty) for name in ("low", "high")})
    copy_rows(connection, segments, rows)
    _widen_zones(connection, zones_of(columns))
    _widen_series(connection, columns)


def delete_segments(connection: sa.Connection, firsts: Points, series_groups: Ints | None = None) -> None:
    """Delete the segments that begin with these points, and the zones that this leaves empty."""
    if not len(firsts.value):
        return
    members = firsts.stream[None] >> SERIES_SHIFT if series_groups is None else members_of(series_groups, firsts.stream)
    series_ids, environment_ids = members.ravel(), firsts.environment_id
    places = {
        "rl_step": firsts.rl_step,
        "environment_id": environment_ids,
        "episode": firsts.episode,
        "env_step": firsts.env_step,
    }
    keys = {"series_id": series_ids, **{name: np.tile(column, len(members)) for name, column in places.items()}}
    withdraw_rollups(connection, series_ids, keys["rl_step"])
    delete_rows(connection, segments, keys)
    connection.execute(
        sa.delete(zones).where(
            among_ids(zones.c.series_id, distinct(series_ids).tolist()),
            zones.c.rl_step.between(int(firsts.rl_step.min()), int(firsts.rl_step.max())),
            ~sa.exists().where(segments.c.series_id == zones.c.series_id, segments.c.rl_step == zones.c.rl_step),
        )
    )


def read_segments(
    connection: sa.Connection, series_id: int, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> SegmentedPoints:
    """Whole segments of one series: the first `limit` in key order, with each stream's points together."""
    statement = (
        sa.select(*packed_columns(segments, connection.dialect.name), segments.c.starts_episode)
        .where(segments.c.series_id == series_id, *conditions)
        .order_by(*segments.primary_key)
        .limit(limit)
    )
    rows = sorted(connection.execute(statement), key=lambda row: row.environment_id)
    points, sizes = unpack(rows, connection.dialect.name)
    points = points.in_series(series_id)
    first = np.cumsum(sizes) - sizes
    starts = episode_starts(points, first, [bool(row.starts_episode) for row in rows])
    return SegmentedPoints(points, starts, flags_at(first, len(starts)))


def read_edges(
    connection: sa.Connection, series_id: int, *conditions: sa.ColumnElement[bool], last: bool
) -> SegmentedPoints:
    """Each stream's first or last segment among those that meet the conditions."""
    key = list(segments.primary_key)[1:]
    position = [segments.c.rl_step, segments.c.episode, segments.c.env_step]
    rank = sa.func.row_number().over(
        partition_by=segments.c.environment_id, order_by=[column.desc() if last else column for column in position]
    )
    ranked = sa.select(*key, rank.label("rank")).where(segments.c.series_id == series_id, *conditions).subquery()
    # The keys are read first: on SQLite 3.26, IN over a subquery with a window function matches nothing.
    edges = read_rows(connection, sa.select(*list(ranked.c)[:-1]).where(ranked.c.rank == 1))
    matches = [sa.and_(segments.c.series_id == series_id, *map(operator.eq, key, edge)) for edge in edges]
    groups = in_groups(matches or [sa.false()], 100)
    return join_segmented([read_segments(connection, series_id, sa.or_(*group)) for group in groups])


def _widen_zones(connection: sa.Connection, columns: Columns) -> None:
    bounds = (
        f"{name} = CASE WHEN excluded.{name} {'<' if name == 'first_episode' else '>'} {zones.name}.{name} "
        f"THEN excluded.{name} ELSE {zones.name}.{name} END"
        for name in columns
        if not zones.c[name].primary_key
    )
    insert_rows(connection, zones, columns, f"DO UPDATE SET {', '.join(bounds)}")


def _widen_series(connection: sa.Connection, columns: Columns) -> None:
    first = group_starts(columns["series_id"])
    ids, spans = columns["series_id"][first], np.maximum.reduceat(columns["rl_span"], first)
    for span in set(spans.tolist()) - {0}:
        wider = sa.update(series).where(among_ids(series.c.id, ids[spans == span].tolist()), series.c.rl_span < span)
        connection.execute(wider.values(rl_span=span))
    # A huge value has a segment to itself, so `low` shows it.
    note_huge_values(connection, columns["series_id"], columns["low"])


def note_huge_values(connection: sa.Connection, series_ids: Ints, values: NDArray[np.float64]) -> None:
    huge = np.abs(values) > HUGE
    if huge.any() and (ids := set(series_ids[huge & np.isfinite(values)].tolist())):
        connection.execute(sa.update(series).where(among_ids(series.c.id, ids)).values(has_huge=True))
