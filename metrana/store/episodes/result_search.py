"""EPISODE points as SQL, a row for each.

In the table `results`, up to eight series share rows. Together they are a *sheet*, in which each has a *slot*.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.store import tables
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.summary_search import SummaryColumn, summary_rows
from metrana.store.tables.episode_tables import IS_ODD_RESULT


class ResultColumn(NamedTuple):
    """Where an EPISODE series has its values: its sheet, and its slot in that."""

    sheet_id: int
    slot: int


class _Columns(dict[str, Expression]):
    __getattr__ = dict.__getitem__


@dataclass(frozen=True)
class ResultSearch:
    """One search for EPISODE points, which are indexed by series, environment and episode, and by series and RL step.

    `c` has `series_id`, `environment_id`, `episode`, `rl_step`, `timestamp`, `value` and `bits`.
    """

    c: Any
    row: sa.FromClause
    conditions: tuple[Expression, ...]
    place: tuple[sa.FromClause, Expression] | None = None  # the series' columns, where the statement looks them up

    @classmethod
    def of(cls, series: Mapping[int, ResultColumn | SummaryColumn]) -> "ResultSearch":
        """For these series, by id."""
        results = {key: column for key, column in series.items() if isinstance(column, ResultColumn)}
        if len(results) == len(series):
            return cls._of_results(results)
        rows = summary_rows({key: column for key, column in series.items() if isinstance(column, SummaryColumn)})
        place = None if rows.places is None else (rows.places, sa.true())
        searches = [cls(_Columns(rows.columns), rows.row, rows.conditions, place)]
        if not results:
            return searches[0]
        searches.append(cls._of_results(results))
        each = (one.select().add_columns(*(one.c[name].label(name) for name in rows.columns)) for one in searches)
        both = sa.union_all(*each).subquery()
        return cls(_Columns(both.c.items()), both, (sa.true(),))

    @classmethod
    def _of_results(cls, series: Mapping[int, ResultColumn]) -> "ResultSearch":
        if len(series) != 1:
            return cls.where(lambda series_id: among_ids(series_id, series))
        row, ((sheet_id, slot),) = alias_of(tables.results), series.values()
        of_series = row.c.sheet_id == whole(sheet_id), _has_slot(row, whole(slot))
        return cls._over(row, of_series, unindexed(whole(*series)), row.c[f"value{slot}"])

    @classmethod
    def where(cls, chosen: Callable[[Expression], Expression]) -> "ResultSearch":
        """For the series whose id passes a test."""
        row, place = alias_of(tables.results), alias_of(tables.result_columns)
        slots = ((whole(slot), row.c[f"value{slot}"]) for slot in range(tables.SHEET_SLOTS))
        value = sa.case(*slots, value=place.c.slot)
        search = cls._over(
            row, (row.c.sheet_id == place.c.sheet_id, _has_slot(row, place.c.slot)), place.c.series_id, value
        )
        return cls(search.c, row, search.conditions, (place, chosen(place.c.series_id)))

    @classmethod
    def _over(
        cls,
        row: sa.FromClause,
        conditions: tuple[Expression, ...],
        series_id: Expression,
        value: Expression,
    ) -> "ResultSearch":
        names = ("environment_id", "episode", "rl_step", "timestamp", "bits")
        plain = {name: row.c[name] for name in names}
        return cls(_Columns(plain, series_id=series_id, value=value), row, conditions)

    def beside(self, column: ResultColumn) -> tuple[Expression, Expression]:
        """For another series of the same sheet: whether a point's row has its point too, and if so the value."""
        return _has_slot(self.row, whole(column.slot)), self.row.c[f"value{column.slot}"]

    def end_rl_step(self, *, last: bool) -> Expression:
        """The lowest or the highest RL step among the points of one series that `where` chose: one look in an index."""
        assert self.place is not None
        place, chosen = self.place
        search = sa.select(self.c.rl_step).where(*self.conditions).correlate_except(self.row)
        end = search.order_by(self.c.rl_step.desc() if last else self.c.rl_step).limit(whole(1)).scalar_subquery()
        return sa.select(end).select_from(place).where(chosen).correlate_except(place).scalar_subquery()

    def after(self, left: sa.FromClause, *conditions: Expression) -> sa.FromClause:
        """A join of each row of `left` with the points that pass."""
        if self.place is not None:
            left = join_in_order(left, *self.place)
        return join_in_order(left, self.row, *self.conditions, *conditions)

    def select(self, *conditions: Expression) -> sa.Select[Any]:
        """A statement with no columns yet, over the points that pass. It may stand within another, and refer to it."""
        if self.place is None:
            return sa.select().select_from(self.row).where(*self.conditions, *conditions).correlate_except(self.row)
        place, chosen = self.place
        joined = join_in_order(place, self.row, *self.conditions, *conditions)
        return sa.select().select_from(joined).where(chosen).correlate_except(self.row, place)


def episodes_with_results(sheet_ids: Iterable[int], first: int, last: int) -> sa.Subquery:
    """Each `environment_id`, with its `lowest` and `highest` episode that has a point in these sheets and RL steps."""
    c = alias_of(tables.results).c
    # So that no planner reads every point for the sake of their order.
    environment_id = unindexed(c.environment_id)
    ends = sa.func.min(c.episode).label("lowest"), sa.func.max(c.episode).label("highest")
    in_steps = among_ids(c.sheet_id, sheet_ids), c.rl_step.between(whole(first), whole(last))
    return sa.select(environment_id.label("environment_id"), *ends).where(*in_steps).group_by(environment_id).subquery()


def result_places(connection: sa.Connection, *conditions: Expression) -> dict[int, ResultColumn]:
    """The columns of the series that pass these conditions."""
    place = alias_of(tables.result_columns)
    joined = join_in_order(tables.series, place, place.c.series_id == tables.series.c.id)
    statement = sa.select(place.c.series_id, place.c.sheet_id, place.c.slot).select_from(joined).where(*conditions)
    return {series_id: ResultColumn(*column) for series_id, *column in connection.execute(statement)}


def series_with_places(*columns: Expression) -> sa.Select[Any]:
    """These columns of series, then the two of a `ResultColumn`, which are NULL where a series has none."""
    place = tables.result_columns.c
    of_series = place.series_id == tables.series.c.id
    return sa.select(
        *columns, *(sa.select(one).where(of_series).scalar_subquery() for one in (place.sheet_id, place.slot))
    )


def has_non_finite(connection: sa.Connection, sheet_id: int) -> bool:
    """False only if all values of the sheet are finite."""
    c = tables.results.c
    odd = sa.select(c.timestamp).where(c.sheet_id == whole(sheet_id), sa.text(f"({IS_ODD_RESULT})"))
    # The order makes both planners choose the index of these rows.
    return bool(connection.execute(odd.order_by(c.timestamp).limit(1)).all())


def by_sheet(places: Mapping[int, ResultColumn]) -> dict[int, dict[int, int]]:
    """For each sheet, the id of the series in each slot."""
    sheets: dict[int, dict[int, int]] = {}
    for series_id, (sheet_id, slot) in places.items():
        sheets.setdefault(sheet_id, {})[slot] = series_id
    return sheets


def _has_slot(row: sa.FromClause, slot: Expression) -> Expression:
    return row.c.slots.op(">>")(slot).self_group().op("&")(whole(1)).self_group() != whole(0)
