"""Merging the small segments that frequent flushes cut."""

import numpy as np
import sqlalchemy as sa

from metrana.store.records.columns import Points, stretch_starts
from metrana.store.segments.cutting import MAX_SEGMENT_POINTS, MAX_STRIDE, cut
from metrana.store.segments.rollups import RollupPlanner
from metrana.store.segments.rows import Flags, Stretch, delete_segments, flags_at, insert_segments, join_stretches

MAX_HELD_POINTS = 500_000
_MAX_HELD_BATCHES = 256
_WORTHWHILE_SHARE = 0.1  # of rows saved


class Merger:
    """Writes each batch's segments at once and remembers them; when enough have gathered, cuts them anew.

    Remembering, rather than reading back, costs the database nothing where there is nothing to gain, and needs no
    axis to advance. It holds only while nobody else writes these streams.
    """

    def __init__(self) -> None:
        self._rollups = RollupPlanner()
        self._forget()

    def _forget(self) -> None:
        self._held: list[Stretch] = []
        self._streams: set[int] = set()
        self._points = self._rows = self._seams = 0

    def write(self, connection: sa.Connection, points: Points, starts_episode: Flags, continues_cell: Flags) -> None:
        """`continues_cell` says, for each stream, whether its first point has its last one's episode and RL step."""
        first, columns = cut(points, starts_episode)
        self._rollups.note(insert_segments(connection, points, first, columns))
        leading = stretch_starts(columns["environment_id"])
        seams = int(np.count_nonzero(continues_cell | (columns["stride"][leading] <= MAX_STRIDE)))
        if len(points.value) >= MAX_SEGMENT_POINTS * len(leading) and len(leading) < _WORTHWHILE_SHARE * len(first):
            # Long enough by itself. What is held must stay adjacent in each stream, so that ends here.
            self.merge(connection, finishing=False)
            self._forget()
            return
        self._seams += seams if self._held else 0
        self._hold(Stretch(points, starts_episode, flags_at(first, len(points.value))), len(first))
        self._streams.update(columns["environment_id"][leading].tolist())
        full = min(MAX_HELD_POINTS, 2 * MAX_SEGMENT_POINTS * len(self._streams))
        if self._points >= full or len(self._held) >= _MAX_HELD_BATCHES:
            self.merge(connection, finishing=False)

    def merge(self, connection: sa.Connection, *, finishing: bool) -> None:
        # In this order, since rewriting segments withdraws their roll-ups.
        self._cut_anew(connection)
        self._rollups.roll_up(connection, finishing=finishing)

    def _cut_anew(self, connection: sa.Connection) -> None:
        """Rewrite what is held, if that saves enough rows."""
        held, streams, worthwhile = self._held, self._streams, self._seams >= max(_WORTHWHILE_SHARE * self._rows, 1)
        self._forget()
        if not worthwhile:
            return
        old = join_stretches(held)
        old = old.take(np.argsort(old.points.environment, kind="stable"))
        count = len(old.starts_segment)
        old_first = np.flatnonzero(old.starts_segment)
        first, columns = cut(old.points, old.starts_episode)
        old_size, new_size = np.zeros((2, count), dtype=np.int32)
        old_size[old_first], new_size[first] = np.diff(old_first, append=count), columns["size"]
        changed = old_size != new_size
        delete_segments(connection, old.points.take(old_first[changed[old_first]]))
        insert_segments(connection, old.points, first, columns, changed[first])

        # Each stream's last segment may yet grow.
        is_last = np.append(columns["environment_id"][1:] != columns["environment_id"][:-1], True)
        tails = np.repeat(is_last, columns["size"])
        if np.count_nonzero(tails) <= MAX_HELD_POINTS // 2:
            self._hold(old._replace(starts_segment=new_size > 0).take(tails), len(streams))
            self._streams = streams

    def _hold(self, stretch: Stretch, rows: int) -> None:
        self._held.append(stretch)
        self._points += len(stretch.starts_segment)
        self._rows += rows
