"""Merging the small segments that frequent flushes cut."""

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, distinct, group_sizes, group_starts
from metrana.store.points import Points
from metrana.store.segments.cutting import MAX_SEGMENT_POINTS, MAX_STRIDE, Columns, cut
from metrana.store.segments.rollups import RollupPlanner
from metrana.store.segments.rows import (
    Flags,
    SegmentedPoints,
    delete_segments,
    flags_at,
    insert_segments,
    join_segmented,
)

# Holding more gives longer segments, and costs memory. A further series at the same position counts as a sixth of a
# point, since it adds only its value.
MAX_HELD_POINTS = 500_000
_MAX_HELD_ROWS = 100_000  # so that no one transaction has much to delete
_MAX_HELD_BATCHES = 256  # so that a slow run's segments are merged every few minutes
_WORTHWHILE_SHARE = 0.1  # of rows saved; below it, rewriting costs more than queries gain


class SegmentMerger:
    """Writes each batch's segments at once and remembers them; when enough have gathered, cuts them anew.

    Remembering, rather than reading back, costs the database nothing where there is nothing to gain, and needs no
    axis to advance. It holds only while nobody else writes these streams.
    """

    def __init__(self) -> None:
        self._rollups = RollupPlanner()
        self._held: dict[int, _RecentSegments] = {}  # by the number of series in a group
        self._widths: dict[int, int] = {}  # by series

    def write(
        self, connection: sa.Connection, series_groups: Ints, points: Points, starts_episode: Flags, *same: Flags
    ) -> None:
        """`same` says, for each stream, whether it carries on in its last episode, and in its last RL step."""
        width, ids = points.width, series_groups.ravel().tolist()
        if width not in self._held:
            self._held[width] = _RecentSegments(width)
        # A stream's held points must be consecutive. So when a series moves to another group, its old group's
        # points are merged and let go first.
        for other in {self._widths.get(series_id, width) for series_id in ids} - {width}:
            self._held[other].release(connection)
        if not self._held[width].admits(series_groups):
            self._held[width].release(connection)
        self._widths.update(dict.fromkeys(ids, width))

        first, columns = cut(points, starts_episode)
        self._rollups.note(series_groups, columns)
        new = SegmentedPoints(points, starts_episode, flags_at(first, len(points.value)))
        if self._held[width].write(connection, series_groups, new, columns, _count_mergeable(columns, *same)):
            self._rollups.roll_up(connection, finishing=False)

    def finish(self, connection: sa.Connection) -> None:
        # In this order, since rewriting segments withdraws their roll-ups.
        for held in self._held.values():
            held.release(connection)
        self._rollups.roll_up(connection, finishing=True)


def _count_mergeable(columns: Columns, same_episode: Flags, same_rl_step: Flags) -> int:
    """How many streams begin with a segment that could have been part of their last one."""
    may_stride = columns["stride"][group_starts(columns["environment_id"])] <= MAX_STRIDE
    return int(np.count_nonzero((same_episode & same_rl_step) | (may_stride & (same_episode | same_rl_step))))


class _RecentSegments:
    """The latest points of the series groups of one size, as they are stored."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._most_points = MAX_HELD_POINTS * 6 // (width + 5)
        self._series_groups: dict[int, list[int]] = {}  # by each of their series
        self._forget()

    def _forget(self) -> None:
        self._batches: list[SegmentedPoints] = []
        self._streams = np.empty(0, dtype=np.int64)
        self._points = self._rows = self._mergeable = 0

    def admits(self, series_groups: Ints) -> bool:
        return all(
            self._series_groups.get(series_id, group) == group
            for group in series_groups.tolist()
            for series_id in group
        )

    def write(
        self, connection: sa.Connection, series_groups: Ints, new: SegmentedPoints, columns: Columns, mergeable: int
    ) -> bool:
        """Returns whether the held segments were due for merging, and have been let go."""
        self._series_groups.update({series_id: group for group in series_groups.tolist() for series_id in group})
        self._mergeable += mergeable if self._batches else 0
        self._hold(new, columns["environment_id"])
        is_due = (
            self._points >= min(self._most_points, 2 * MAX_SEGMENT_POINTS * len(self._streams))
            or self._rows * self._width >= _MAX_HELD_ROWS
            or len(self._batches) >= _MAX_HELD_BATCHES
        )
        if is_due and self._is_worthwhile():
            new, columns = self._recut(connection, unwritten=True)
        else:
            insert_segments(connection, series_groups, new.points, np.flatnonzero(new.starts_segment), columns)
        if is_due:
            # Only each stream's last segment may yet grow.
            self._forget()
            codes = columns["environment_id"]
            is_last = np.append(codes[1:] != codes[:-1], True)
            # A large batch that did not carry on a segment is most likely followed by another.
            if columns["size"][is_last].sum() <= (self._most_points if mergeable else self._most_points // 8):
                self._hold(new.take(np.repeat(is_last, columns["size"])), codes[is_last])
        return is_due

    def release(self, connection: sa.Connection) -> None:
        if self._is_worthwhile():
            self._recut(connection, unwritten=False)
        self._forget()
        self._series_groups.clear()

    def _is_worthwhile(self) -> bool:
        return self._mergeable >= max(_WORTHWHILE_SHARE * self._rows, 1)

    def _hold(self, batch: SegmentedPoints, segment_codes: Ints) -> None:
        self._batches.append(batch)
        self._streams = distinct(np.concatenate([self._streams, segment_codes]))
        self._points += len(batch.starts_segment)
        self._rows += len(segment_codes)

    def _recut(self, connection: sa.Connection, *, unwritten: bool) -> tuple[SegmentedPoints, Columns]:
        """Rewrite the rows that differ. With `unwritten`, the last batch has no rows yet."""
        series_groups = np.array([group for series_id, group in self._series_groups.items() if series_id == group[0]])
        count = self._points
        stored = count - (len(self._batches[-1].starts_segment) if unwritten else 0)
        old = join_segmented(self._batches)
        self._batches.clear()
        order = np.argsort(old.points.stream, kind="stable")
        old = old.take(order)
        first, columns = cut(old.points, old.starts_episode)
        old_first, is_row = np.flatnonzero(old.starts_segment), old.starts_segment & (order < stored)
        old_size, new_size = np.zeros((2, count), dtype=np.int32)
        old_size[old_first], new_size[first] = group_sizes(old_first, count) * is_row[old_first], columns["size"]
        changed = old_size != new_size
        delete_segments(connection, old.points.take(np.flatnonzero(changed & is_row)), series_groups)
        insert_segments(connection, series_groups, old.points, first, columns, changed[first])
        return old._replace(starts_segment=new_size > 0), columns
