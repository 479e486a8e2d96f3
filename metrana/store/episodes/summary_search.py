"""One value of episodes' summaries as SQL, in the form of an EPISODE series' points."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, unindexed, whole
from metrana.store.databases.joins import alias_of
from metrana.store.episodes.value_lists import listed
from metrana.store.tables import summaries


class SummaryColumn(NamedTuple):
    """Where a selector such as `observation[3]/min` has its values: at `place` among the `size` of each summary."""

    run_id: int
    layout: int
    place: int
    size: int
    dialect: Dialect


class SummaryRows(NamedTuple):
    row: sa.FromClause
    conditions: tuple[Expression, ...]
    columns: dict[str, Expression]  # those of `ResultSearch.c`
    places: sa.FromClause | None  # of several series: a table to which `row` is joined


def summary_rows(series: Mapping[int, SummaryColumn]) -> SummaryRows:
    row, dialect = alias_of(summaries), next(iter(series.values())).dialect
    numbers = [(series_id, *column[:4]) for series_id, column in series.items()]
    places = listed(*np.array(numbers).T) if len(numbers) > 1 else None
    series_id, run_id, layout, place, size = map(whole, numbers[0]) if places is None else places.c
    columns: dict[str, Expression] = {
        name: row.c[name] for name in ("environment_id", "episode", "rl_step", "timestamp")
    }
    columns |= {
        "bits": sa.cast(sa.null(), sa.BigInteger),
        "series_id": unindexed(series_id),
        "value": dialect.element(row.c.data, place, size),
    }
    return SummaryRows(row, (row.c.run_id == run_id, row.c.layout == layout, row.c.whole == whole(1)), columns, places)
