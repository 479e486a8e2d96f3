"""The results and attributes of many given episodes, as arrays.

SQL would search for each value, and hand it over in a row as wide as the table. Reading the ranges of episodes
that hold them and lining them up here is several times quicker.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Flags, Floats, Ints, group_sizes, group_starts
from metrana.model.attributes import FLOAT, MAX_EXACT_INT, STRING, UNSET
from metrana.store import tables
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.expressions import Expression, fenced, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.attribute_search import VersionSearch
from metrana.store.episodes.result_search import ResultColumn, by_sheet
from metrana.store.episodes.spans import pair_keys
from metrana.store.episodes.summary_search import SummaryColumn
from metrana.store.episodes.value_lists import listed

# Wanted episodes this close are read as one range. A wider gap saves searches, and reads more unwanted episodes.
_WIDEST_GAP = 8
VALUES_AT_A_TIME = 400_000  # more would take fewer statements, and more memory
_MOST_EPISODES_AT_A_TIME = 100_000  # more would make too long a statement, where each is a range of its own


class Packed(NamedTuple):
    """A `PackedAttribute` for each episode."""

    kind: NDArray[np.int8]
    number: Floats
    text: NDArray[np.object_] | None  # None if no episode has one


class _Ranges:
    """The ranges that hold some sorted episodes. They are laid end to end, so that one number places an episode."""

    def __init__(self, environment_ids: Ints, episodes: Ints) -> None:
        first = np.flatnonzero(_begins_a_range(environment_ids, episodes))
        counts = group_sizes(first, len(episodes))
        low, high = episodes[first], episodes[first + counts - 1]
        self.starts, self.size = np.cumsum(high - low + 1) - (high - low + 1), int((high - low + 1).sum())
        self.wanted = np.repeat(self.starts - low, counts) + episodes
        self.rows = listed(environment_ids[first], low, high, self.starts - low)

    def holding(self, row: sa.FromClause) -> list[Expression]:
        """The conditions for a table's rows in one of the ranges."""
        environment_id, low, high, _ = self.rows.c
        return [row.c.environment_id == environment_id, row.c.episode.between(low, high)]

    def place(self, row: sa.FromClause) -> Expression:
        return self.rows.c[3] + row.c.episode

    def lined_up(self, places: Ints, values: Floats) -> tuple[Floats, Flags]:
        """The wanted episodes' values, and which have one."""
        spread, has = np.full(self.size, np.nan), np.zeros(self.size, dtype=bool)
        spread[places], has[places] = values, True
        return spread[self.wanted], has[self.wanted]


def _begins_a_range(environment_ids: Ints, episodes: Ints) -> Flags:
    return (np.diff(environment_ids, prepend=-1) != 0) | (np.diff(episodes, prepend=0) > _WIDEST_GAP)


class EpisodeValues:
    """For pairs of an environment's id and an episode, in any order. Each result has an item for each pair.

    They are read some at a time, so that this takes little more memory than the results.
    """

    def __init__(self, connection: sa.Connection, environment_ids: Ints, episodes: Ints) -> None:
        self._connection = connection
        self._order = np.argsort(pair_keys(environment_ids, episodes), kind="stable")
        self._pairs = environment_ids[self._order], episodes[self._order]

    def _parts(self, width: int) -> Iterator[tuple[Ints, _Ranges]]:
        """For statements that read `width` values of each episode: which pairs each is for, and their ranges."""
        at_a_time = min(VALUES_AT_A_TIME // width + 1, _MOST_EPISODES_AT_A_TIME)
        read = np.cumsum(np.where(_begins_a_range(*self._pairs), _WIDEST_GAP, np.diff(self._pairs[1], prepend=0)))
        for start, stop in pairwise([*group_starts(read // at_a_time), len(read)]):
            yield self._order[start:stop], _Ranges(*(column[start:stop] for column in self._pairs))

    def attributes(self, search: VersionSearch, paths: Sequence[str]) -> dict[str, Packed]:
        size = len(self._order)
        columns = {path: Packed(np.full(size, UNSET, np.int8), np.full(size, np.nan), None) for path in paths}
        # Most attributes are always a number of one kind, and then the kind and the text need not be read.
        kinds = {path: only for path in paths if (only := search.only_kind(path)) is not None and only < STRING}
        for rows, ranges in self._parts(len(paths)) if paths else ():
            for path, (index, number) in self._versions(search, list(kinds), ranges, ["number"]):
                number = number[index]
                if (number == 0 if kinds[path] == FLOAT else np.abs(number) >= MAX_EXACT_INT).any():
                    del kinds[path]  # its text may tell a -0.0, or more digits
                else:
                    columns[path].kind[rows] = np.where(index < 0, UNSET, kinds[path])
                    columns[path].number[rows] = number
            others = [path for path in paths if path not in kinds]
            for path, (index, kind, number, text) in self._versions(search, others, ranges, Packed._fields):
                packed = columns[path]
                texts = np.full(size, None) if packed.text is None else packed.text
                packed.kind[rows], packed.number[rows], texts[rows] = kind[index], number[index], text[index]
                columns[path] = packed._replace(text=texts)
        return columns

    def _versions(
        self, search: VersionSearch, paths: list[str], ranges: _Ranges, names: Sequence[str]
    ) -> Iterator[tuple[str, list[NDArray[Any]]]]:
        """For each path: which version holds in each wanted episode, or -1 for none; then the versions' columns."""
        index = np.full((len(paths), ranges.size), -1)
        parts = [[np.array([{"kind": UNSET, "number": np.nan}.get(name)]) for name in names]]

        def read(wanted: list[int], *, within: bool) -> None:
            if wanted:
                bases = {paths[row]: row * ranges.size for row in wanted}
                statement, version = search.in_ranges(ranges.rows, bases, within=within)
                places, *values = read_columns(self._connection, statement.add_columns(*(version.c[n] for n in names)))
                index.ravel()[places] = np.arange(len(places)) + sum(len(part[0]) for part in parts[:-1])
                parts.insert(-1, values)

        read([row for row, path in enumerate(paths) if not search.is_constant(path)], within=True)
        read(np.flatnonzero((index[:, ranges.starts] < 0).any(axis=1)).tolist(), within=False)
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        for path, begun in zip(paths, index, strict=True):
            places = ranges.wanted
            if not (begins := begun >= 0).all():
                begins[ranges.starts] = True
                places = np.maximum.accumulate(np.where(begins, np.arange(ranges.size), 0))[places]
            yield path, [begun[places], *columns]

    def results(self, series: Mapping[int, ResultColumn | SummaryColumn]) -> dict[int, tuple[Floats, Flags]]:
        """For each series by id, its values, with NaN where it has none, and where it has one."""
        by_series = {key: (np.empty(len(self._order)), np.empty(len(self._order), dtype=bool)) for key in series}

        def fill(series_id: int, rows: Ints, lined_up: tuple[Floats, Flags]) -> None:
            by_series[series_id][0][rows], by_series[series_id][1][rows] = lined_up

        of_results = {key: one for key, one in series.items() if isinstance(one, ResultColumn)}
        for sheet_id, slots in by_sheet(of_results).items():
            for rows, ranges in self._parts(len(slots)):
                coded, *columns = read_columns(self._connection, _of_sheet(sheet_id, list(slots), ranges))
                for (slot, series_id), values in zip(slots.items(), columns, strict=True):
                    has = np.flatnonzero(coded & 1 << slot)
                    fill(series_id, rows, ranges.lined_up(coded[has] >> tables.SHEET_SLOTS, values[has]))
        of_summaries = {key: one for key, one in series.items() if isinstance(one, SummaryColumn)}
        for layout in {column[:2] for column in of_summaries.values()}:
            wanted = {key: column for key, column in of_summaries.items() if column[:2] == layout}
            for rows, ranges in self._parts(len(wanted)):
                places, *columns = read_columns(self._connection, _of_layout(*layout, list(wanted.values()), ranges))
                for series_id, values in zip(wanted, columns, strict=True):
                    fill(series_id, rows, ranges.lined_up(places, values))
        return by_series


def _of_sheet(sheet_id: int, slots: list[int], ranges: _Ranges) -> sa.Select[Any]:
    row = alias_of(tables.results)
    joined = join_in_order(ranges.rows, row, row.c.sheet_id == whole(sheet_id), *ranges.holding(row))
    coded = ranges.place(row) * whole(1 << tables.SHEET_SLOTS) + row.c.slots
    return sa.select(coded, *(row.c[f"value{slot}"] for slot in slots)).select_from(joined)


def _of_layout(run_id: int, layout: int, columns: list[SummaryColumn], ranges: _Ranges) -> sa.Select[Any]:
    row = alias_of(tables.summaries)
    chosen = row.c.run_id == whole(run_id), row.c.layout == whole(layout), row.c.whole == whole(1)
    values = (one.dialect.element(row.c.data, whole(one.place), whole(one.size)).label(None) for one in columns)
    joined = join_in_order(ranges.rows, row, *chosen, *ranges.holding(row))
    return fenced(sa.select(ranges.place(row), *values).select_from(joined))
