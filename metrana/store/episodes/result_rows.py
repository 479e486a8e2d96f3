"""Writing EPISODE points. Up to eight series, a *sheet*, share rows, since a row costs far more than a value in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.model.series import EVALUATION_LABEL, SeriesIdentity
from metrana.store.databases.bulk import as_columns, copy_rows, delete_rows, in_groups, insert_rows, read_rows
from metrana.store.databases.expressions import whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes.result_search import ResultColumn
from metrana.store.episodes.value_lists import in_lists
from metrana.store.tables import SHEET_SLOTS, result_columns, results

SLOT_BITS = 1 << np.arange(SHEET_SLOTS)[:, None]
_VALUES = [f"value{slot}" for slot in range(SHEET_SLOTS)]


class SheetRows(NamedTuple):
    """Rows of one sheet, as columns. `patterns` has a row for each slot: the bits of its values, or 0 where absent."""

    environment_id: Ints
    episode: Ints
    slots: Ints
    rl_step: Ints
    timestamp: Ints
    patterns: Ints

    def take(self, indexes: Ints) -> "SheetRows":
        return SheetRows(*(column.take(indexes, axis=-1) for column in self))

    @classmethod
    def joined(cls, parts: Sequence["SheetRows"]) -> "SheetRows":
        return parts[0] if len(parts) == 1 else cls(*(np.concatenate(c, axis=-1) for c in zip(*parts, strict=True)))

    @classmethod
    def of_stored(cls, rows: Sequence[Sequence[Any]]) -> "SheetRows":
        """From rows of `stored_columns`."""
        fields = list(zip(*rows, strict=True))
        place = np.array(fields[:5], dtype=np.int64)
        patterns = np.array(fields[5:-1], dtype=np.float64).view(np.int64)
        for index, bits in enumerate(fields[-1]):
            if bits is not None:
                patterns[:, index] = bits
        return cls(*place, patterns * (place[2] & SLOT_BITS != 0))  # type: ignore[call-arg]


def stored_columns(row: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    return [row.c[name] for name in (*SheetRows._fields[:5], *_VALUES, "bits")]


def is_for_evaluation(identity: SeriesIdentity) -> bool:
    return EVALUATION_LABEL in dict(identity.labels)


class ResultColumns:
    """Where a run's series have their values. A place never changes, so a writer may remember it."""

    def __init__(self) -> None:
        self._known: dict[int, ResultColumn] = {}

    def find(self, connection: sa.Connection, series_ids: Sequence[int]) -> dict[int, ResultColumn]:
        c = result_columns.c
        for group in in_groups([series_id for series_id in series_ids if series_id not in self._known]):
            rows = read_rows(connection, sa.select(c.series_id, c.sheet_id, c.slot).where(c.series_id.in_(group)))
            self._known.update((series_id, ResultColumn(*place)) for series_id, *place in rows)
        return self._known

    def assign(
        self, connection: sa.Connection, run_id: int, series: dict[int, SeriesIdentity]
    ) -> dict[int, ResultColumn]:
        """New series with the same labels share sheets, since they tend to be logged for the same episodes."""
        known, new = self.find(connection, list(series)), defaultdict(list)
        for series_id, identity in series.items():
            if series_id not in known:
                new[identity.labels].append(series_id)
        rows = []
        for sheet in (sheet for ids in new.values() for sheet in in_groups(ids, SHEET_SLOTS)):
            for slot, series_id in enumerate(sheet):
                known[series_id] = ResultColumn(sheet[0], slot)
                rows.append((series_id, run_id, int(is_for_evaluation(series[series_id])), sheet[0], slot))
        insert_rows(connection, result_columns, as_columns(result_columns.c.keys(), rows))
        return known


def pop_rows(connection: sa.Connection, sheet_id: int, environment_id: Ints, episode: Ints) -> Iterator[SheetRows]:
    """Delete and give the rows of these distinct episodes."""
    for named in in_lists(environment_id, episode):
        row = results.alias()
        matching = row.c.sheet_id == whole(sheet_id), row.c.environment_id == named.c[0], row.c.episode == named.c[1]
        statement = sa.select(*stored_columns(row)).select_from(join_in_order(named, row, *matching))
        if stored := connection.execute(statement).all():
            rows = SheetRows.of_stored(stored)
            key = dict(zip(SheetRows._fields[:3], rows, strict=False))
            delete_rows(connection, results, {"sheet_id": np.full(len(stored), sheet_id), **key})
            yield rows


def without_replaced(rows: SheetRows) -> SheetRows:
    """From rows sorted by environment, episode and age: only each slot's latest point, and in fewer rows."""
    same = (rows.environment_id[1:] == rows.environment_id[:-1]) & (rows.episode[1:] == rows.episode[:-1])
    if not same.any():
        return rows
    cell, has = np.cumsum(np.append(True, ~same)), rows.slots & SLOT_BITS != 0
    for in_slot in has:
        holders = np.flatnonzero(in_slot)
        in_slot[holders[:-1][cell[holders[:-1]] == cell[holders[1:]]]] = False
    same &= (rows.rl_step[1:] == rows.rl_step[:-1]) & (rows.timestamp[1:] == rows.timestamp[:-1])
    first = np.flatnonzero(np.append(True, ~same))
    slots = np.add.reduceat((has * SLOT_BITS).sum(axis=0), first)
    joined = rows.take(first)._replace(slots=slots, patterns=np.add.reduceat(rows.patterns * has, first, axis=1))
    return joined.take(np.flatnonzero(slots))


def insert(connection: sa.Connection, sheet_id: int, rows: SheetRows) -> None:
    used = np.flatnonzero(np.bitwise_or.reduce(rows.slots) & SLOT_BITS)
    patterns = rows.patterns[used]
    values = patterns.view(np.float64)
    place = {"sheet_id": np.full(len(rows.slots), sheet_id), **dict(zip(SheetRows._fields[:5], rows, strict=False))}
    columns = {**place, **{_VALUES[slot]: column for slot, column in zip(used, values, strict=True)}}
    if (odd := np.isnan(values) | (patterns == -(2**63))).any():
        slot, at = np.nonzero(odd)
        alone = {name: column[at] for name, column in place.items()} | {"slots": 1 << used[slot], "bits": patterns[odd]}
        is_nan = np.isnan(values[odd])
        copy_rows(connection, results, {name: column[is_nan] for name, column in alone.items()})
        alone |= {_VALUES[slot]: np.zeros(len(at)) for slot in used}
        copy_rows(connection, results, {name: column[~is_nan] for name, column in alone.items()})
        values[odd] = 0.0
        columns["slots"] = rows.slots - (odd * SLOT_BITS[used]).sum(axis=0)
        columns = {name: column[columns["slots"] != 0] for name, column in columns.items()}
    copy_rows(connection, results, columns)
