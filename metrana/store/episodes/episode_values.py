"""The results and attributes of many given episodes, as arrays.

SQL would search for each value, and hand it over in a row as wide as the table. Reading the ranges of episodes
that hold them and lining them up here is several times quicker.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints
from metrana.model.attributes import UNSET
from metrana.store import tables
from metrana.store.databases.expressions import Expression, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.attribute_search import VersionSearch
from metrana.store.episodes.result_search import ResultColumn, by_sheet
from metrana.store.episodes.summary_search import SummaryColumn
from metrana.store.episodes.value_lists import in_lists

# Wanted episodes this close are read as one range. A wider gap saves searches, and reads more unwanted episodes.
_WIDEST_GAP = 8
_KINDS = UNSET + 1


class Packed(NamedTuple):
    """A `PackedAttribute` for each episode."""

    kind: Ints
    number: Floats
    text: NDArray[np.object_]


class EpisodeValues:
    """For pairs of an environment's id and an episode, in any order. Each result has an item for each pair."""

    def __init__(self, connection: sa.Connection, environment_ids: Ints, episodes: Ints) -> None:
        self._connection = connection
        order = np.lexsort((episodes, environment_ids))
        environment_ids, episodes = environment_ids[order], episodes[order]
        begins = (np.diff(environment_ids, prepend=-1) != 0) | (np.diff(episodes, prepend=0) > _WIDEST_GAP)
        first, range_index = np.flatnonzero(begins), np.cumsum(begins) - 1
        low, high = episodes[first], episodes[np.append(first, len(order))[1:] - 1]
        # The ranges are laid end to end, so that one number places an episode.
        self._starts, self._size = np.cumsum(high - low + 1) - (high - low + 1), int((high - low + 1).sum())
        self._wanted = np.empty_like(order)
        self._wanted[order] = self._starts[range_index] + episodes - low[range_index]
        self._bounds = environment_ids[first], low, high, self._starts

    @cached_property
    def _ranges(self) -> list[sa.Subquery]:
        return list(in_lists(*self._bounds))

    def attribute(self, search: VersionSearch, path: str) -> Packed:
        def statement(ranges: sa.FromClause) -> sa.Select[Any]:
            joined, version = search.overlapping(ranges, path)
            kind, number, text = search.packed(version)
            episode = sa.case((version.c.episode < ranges.c[1], ranges.c[1]), else_=version.c.episode)
            return sa.select(_place(ranges, episode) * whole(_KINDS) + kind, number, text).select_from(joined)

        coded, numbers, texts = self._fetch(map(statement, self._ranges), 3)
        places, kinds = np.divmod(np.array(coded, dtype=np.int64), _KINDS)
        index, begun = np.full(self._size, -1), np.zeros(self._size, dtype=np.int64)
        index[places], begun[places], begun[self._starts] = np.arange(len(places)), places, self._starts
        index = index[np.maximum.accumulate(begun)[self._wanted]]
        columns = np.append(kinds, UNSET), np.array([*numbers, None], np.float64), np.array([*texts, None], object)
        return Packed(*(column[index] for column in columns))

    def results(
        self, series: Mapping[int, ResultColumn | SummaryColumn]
    ) -> dict[int, tuple[Floats, NDArray[np.bool_]]]:
        """For each series by id, its values, with NaN where it has none, and where it has one."""
        by_series = self._summaries({key: one for key, one in series.items() if isinstance(one, SummaryColumn)})
        of_results = {key: one for key, one in series.items() if isinstance(one, ResultColumn)}
        for sheet_id, slots in by_sheet(of_results).items():
            statements = (_of_sheet(sheet_id, list(slots), ranges) for ranges in self._ranges)
            coded, *columns = self._fetch(statements, 1 + len(slots))
            at, masks = np.divmod(np.array(coded, dtype=np.int64), 1 << tables.SHEET_SLOTS)
            for (slot, series_id), values in zip(slots.items(), columns, strict=True):
                has = masks >> slot & 1 != 0
                by_series[series_id] = self._lined_up(at[has], np.array(values, dtype=np.float64)[has])
        return by_series

    def _summaries(self, series: Mapping[int, SummaryColumn]) -> dict[int, tuple[Floats, NDArray[np.bool_]]]:
        by_series = {}
        for run_id, layout in {column[:2] for column in series.values()}:
            wanted = {key: column for key, column in series.items() if column[:2] == (run_id, layout)}
            statements = (_of_layout(run_id, layout, list(wanted.values()), ranges) for ranges in self._ranges)
            places, *columns = self._fetch(statements, 1 + len(wanted))
            for key, values in zip(wanted, columns, strict=True):
                by_series[key] = self._lined_up(np.array(places, dtype=np.int64), np.array(values, dtype=np.float64))
        return by_series

    def _lined_up(self, places: Ints, values: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        index = np.full(self._size, -1)
        index[places] = np.arange(len(places))
        return np.append(values, np.nan)[index[self._wanted]], index[self._wanted] >= 0

    def _fetch(self, statements: Iterator[sa.Select[Any]], width: int) -> list[Sequence[Any]]:
        rows: list[Any] = []
        for statement in statements:
            with self._connection.execute(statement) as result:
                rows += _plain_rows(result)
        return [[row[index] for row in rows] for index in range(width)]


def _plain_rows(result: sa.CursorResult[Any]) -> Sequence[Any]:
    """The driver's own tuples, for columns that need no conversion. SQLAlchemy's rows would double the time."""
    driver_error = result.context.dialect.loaded_dbapi.Error
    try:
        return result.cursor.fetchall()
    except driver_error as error:
        raise sa.exc.DBAPIError.instance(None, None, error, driver_error) from error


def _place(ranges: sa.FromClause, episode: Expression) -> Expression:
    return ranges.c[3] + (episode - ranges.c[1]).self_group()


def _within(ranges: sa.FromClause, columns: Any) -> list[Expression]:
    return [columns.environment_id == ranges.c[0], columns.episode.between(ranges.c[1], ranges.c[2])]


def _of_sheet(sheet_id: int, slots: list[int], ranges: sa.FromClause) -> sa.Select[Any]:
    row = alias_of(tables.results)
    joined = join_in_order(ranges, row, row.c.sheet_id == whole(sheet_id), *_within(ranges, row.c))
    coded = _place(ranges, row.c.episode) * whole(1 << tables.SHEET_SLOTS) + row.c.slots
    return sa.select(coded, *(row.c[f"value{slot}"] for slot in slots)).select_from(joined)


def _of_layout(run_id: int, layout: int, columns: list[SummaryColumn], ranges: sa.FromClause) -> sa.Select[Any]:
    row = alias_of(tables.summaries)
    chosen = row.c.run_id == whole(run_id), row.c.layout == whole(layout), row.c.whole == whole(1)
    values = (one.dialect.element(row.c.data, whole(one.place), whole(one.size)) for one in columns)
    joined = join_in_order(ranges, row, *chosen, *_within(ranges, row.c))
    return sa.select(_place(ranges, row.c.episode), *values).select_from(joined)
