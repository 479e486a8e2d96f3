"""Reading summaries whole, as arrays. `episodes/summary_search.py` gives one of their values to SQL."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.aggregates import non_finite_components
from metrana.model.arrays import Ints
from metrana.model.summaries import SummaryLayout
from metrana.store.databases.bulk import in_batches
from metrana.store.databases.expressions import Expression, among_ids, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes.value_lists import in_lists
from metrana.store.tables import summaries, summary_layouts

_ROWS_AT_A_TIME = 2000  # more would take fewer round trips, and more memory


class StoredLayout(NamedTuple):
    run_id: int
    key: int
    layout: SummaryLayout
    sampled: bool  # whether some episodes were left out to save space


class Summaries(NamedTuple):
    values: dict[str, np.ndarray]  # by statistic, `[episodes, components]`; NaN where an episode has no summary
    present: np.ndarray


class NonFinite(NamedTuple):
    """An episode that had a NaN or an infinity, by this RL step."""

    environment_id: int
    episode: int
    rl_step: int
    timestamp: int
    ended: bool
    components: dict[str, float]


def read_layouts(connection: sa.Connection, run_ids: Iterable[int]) -> list[StoredLayout]:
    c = summary_layouts.c
    rows = connection.execute(
        sa.select(c.run_id, c.layout, c.description, c.sampled).where(among_ids(c.run_id, run_ids))
    )
    stored = [StoredLayout(run, key, SummaryLayout.from_json(text), bool(sampled)) for run, key, text, sampled in rows]
    return sorted(stored, key=lambda one: (one.layout[:3], one.run_id, one.key))


def read_summaries(connection: sa.Connection, stored: StoredLayout, environment_ids: Ints, episodes: Ints) -> Summaries:
    """Those of these episodes, in their order. The arrays are float32, unless an episode's values needed float64."""
    layout = stored.layout
    size = len(layout.statistics) * layout.width
    values, present = np.full((len(episodes), size), np.nan, np.float32), np.zeros(len(episodes), dtype=bool)
    for wanted in in_lists(environment_ids, episodes, np.arange(len(episodes))):
        row = summaries.alias()
        same = row.c.environment_id == wanted.c[0], row.c.episode == wanted.c[1], row.c.whole == whole(1)
        joined = join_in_order(wanted, row, *_of_layout(row, stored), *same)
        for rows in in_batches(connection, sa.select(wanted.c[2], row.c.data).select_from(joined), _ROWS_AT_A_TIME):
            for itemsize in (4, 8):
                if alike := [one for one in rows if len(one[1]) == size * itemsize]:
                    places, data = zip(*alike, strict=True)
                    values = values.astype(np.float64, copy=False) if itemsize == 8 else values
                    values[list(places)] = np.frombuffer(b"".join(data), f">f{itemsize}").reshape(-1, size)
                    present[list(places)] = True
    by_statistic = np.split(values, len(layout.statistics), axis=1)
    return Summaries(dict(zip(layout.statistics, by_statistic, strict=True)), present)


def read_non_finite(connection: sa.Connection, stored: StoredLayout, limit: int | None = None) -> list[NonFinite]:
    """The earliest first. It includes episodes that never ended."""
    c, layout = summaries.c, stored.layout
    size = len(layout.statistics) * layout.width
    statement = sa.select(c.environment_id, c.episode, c.rl_step, c.timestamp, c.whole, c.data)
    statement = statement.where(*_of_layout(summaries, stored), c.finite == whole(0))
    rows = connection.execute(statement.order_by(c.rl_step, c.timestamp, c.environment_id, c.episode).limit(limit))
    return [
        NonFinite._make(
            [*place, bool(ended), dict(non_finite_components(layout, np.frombuffer(data, f">f{len(data) // size}")))]
        )
        for *place, ended, data in rows
    ]


def _of_layout(row: sa.FromClause, stored: StoredLayout) -> tuple[Expression, Expression]:
    return row.c.run_id == whole(stored.run_id), row.c.layout == whole(stored.key)
