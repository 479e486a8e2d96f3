"""Writing one batch's EPISODE points to one *sheet*: the series, up to eight, that share rows of the table `results`.

It finds which points replace stored ones, and each stream's new highest position.
"""

from collections.abc import Sequence

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints, group_starts
from metrana.store.episodes.episode_rows import EpisodeRowWriter
from metrana.store.episodes.result_rows import SLOT_BITS, ResultColumns, SheetRows, insert, pop_rows, without_replaced
from metrana.store.episodes.result_search import ResultSearch
from metrana.store.episodes.spans import pair_keys
from metrana.store.ids import RunIds
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT
from metrana.store.tables import SHEET_SLOTS


class SheetWriter:
    """Call `add` for each group of points, then `sort`, then `write`."""

    def __init__(self, sheet_id: int, evaluation: bool) -> None:
        self._id, self._evaluation = sheet_id, evaluation
        self._series_ids = np.zeros((SHEET_SLOTS, 1), dtype=np.int64)
        self._parts: list[SheetRows] = []
        self._ages: list[Ints] = []

    def add(self, series_ids: Ints, slots: Ints, values: Floats, place: Sequence[Ints], age: Ints) -> None:
        """`values` has a row for each series. `place` is the environment's id, episode, RL step and timestamp."""
        self._series_ids[slots, 0] = series_ids
        patterns = np.zeros((SHEET_SLOTS, len(age)), dtype=np.int64)
        patterns[slots] = values.view(np.int64)
        mask = np.full(len(age), SLOT_BITS[slots].sum())
        self._parts.append(SheetRows._make((*place[:2], mask, *place[2:], patterns)))
        self._ages.append(age)

    def sort(self) -> Ints:
        """Put its rows in order, and give the codes of their streams."""
        rows = SheetRows.joined(self._parts)
        keys = pair_keys(rows.environment_id, rows.episode)
        self._rows = rows = without_replaced(rows.take(np.lexsort((np.concatenate(self._ages), keys))))
        self._first = group_starts(rows.environment_id)
        self._has_stream = np.bitwise_or.reduceat(rows.slots, self._first) & SLOT_BITS != 0
        self._codes = (self._series_ids << SERIES_SHIFT | rows.environment_id[self._first])[self._has_stream]
        return self._codes

    def write(
        self, connection: sa.Connection, ids: RunIds, episode_rows: EpisodeRowWriter, columns: ResultColumns
    ) -> tuple[Ints, Ints]:
        """Returns the codes of its streams, and their new positions."""
        rows, first = self._rows, self._first
        episode_rows.note_results(self._evaluation, rows.environment_id, rows.episode, rows.rl_step)
        before = ids.positions(connection, self._codes)
        last_episodes = np.full(self._has_stream.shape, -1)
        last_episodes[self._has_stream] = before[0]
        reached = np.zeros((3, *self._has_stream.shape), dtype=np.int64)
        may_replace, sizes = np.zeros(len(rows.slots), dtype=bool), np.diff(first, append=len(rows.slots))
        for slot in np.flatnonzero(self._series_ids):
            has = rows.slots & 1 << slot != 0
            may_replace |= has & (rows.episode <= np.repeat(last_episodes[slot], sizes))
            reached[::2, slot] = [np.maximum.reduceat(column * has, first) for column in (rows.episode, rows.rl_step)]
        reached = reached[:, self._has_stream]

        stored = []
        if may_replace.any():
            wanted = np.unique([rows.environment_id[may_replace], rows.episode[may_replace]], axis=1)
            stored = list(pop_rows(connection, self._id, *wanted))
        for old in stored:
            episode_rows.note_replaced(old.environment_id * 2 + self._evaluation, old.episode)
        if stored:
            rows = SheetRows.joined([*stored, rows])
            rows = without_replaced(rows.take(np.lexsort((rows.episode, rows.environment_id))))
        insert(connection, self._id, rows)

        after = np.maximum(reached, before)
        # The point that held a stream's highest RL step may just have been replaced.
        for at in np.flatnonzero(reached[2] < before[2]) if stored else ():
            search = stored_points_of(connection, columns, int(self._codes[at]) >> SERIES_SHIFT)
            of_stream = search.select(search.c.environment_id == int(self._codes[at]) & ENVIRONMENT_MASK)
            after[2, at] = connection.execute(of_stream.add_columns(sa.func.max(search.c.rl_step + 0))).scalar_one()
        return self._codes, after


def stored_points_of(connection: sa.Connection, columns: ResultColumns, series_id: int) -> ResultSearch:
    return ResultSearch.of({series_id: columns.find(connection, [series_id])[series_id]})
