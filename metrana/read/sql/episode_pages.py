"""The two commonest pages of episodes, found without listing every episode: in order, and the best by a result."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.read import arguments, checks, extending
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import AttrOrderBy
from metrana.read.episode_arrays import MOST_EPISODES, listed_episodes
from metrana.read.selectors import SeriesOrderBy, SummaryFunction
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.summaries import single_result_series
from metrana.read.sql.table import Request
from metrana.read.sql.windows import results_of
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids, fenced, is_finite, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.value_lists import listed

_MAX_ROWS = 10_000  # a page's episodes are written into the statement, so a longer page takes the general way
_SAMPLE_POINTS = 5000  # a larger sample takes longer to read, and leaves fewer points to sort


class Page(NamedTuple):
    listed: sa.FromClause  # rows of (environment's id, episode)
    total_count: int


def find(episodes: EpisodeRows, catalog: Catalog, request: Request) -> Page | None:
    """The page, or None if the request is not one of the two that have a shortcut."""
    orderings, limit, skip = arguments.orderings(request.order_by), request.limit, checks.integer(request.skip, "skip")
    if request.filter is not None or len(orderings) > 1 or limit is None or limit > _MAX_ROWS:
        return None
    if episodes.scope.builds_only or not episodes.are_stored:
        return None
    ranked_by = _one_result(episodes, catalog, orderings[0]) if orderings else None
    if orderings and ranked_by is None:
        return None
    total, ranges = _total_count(episodes), None
    if episodes.x_range is not None or episodes.ended_in is not None:
        if ranked_by is None or total > MOST_EPISODES:
            return None
        inside = listed_episodes(episodes)
        total, ranges = len(inside.episode), inside.ranges(inside.stretch_starts())
        if len(ranges[0]) > _MAX_ROWS:
            return None
    if not (size := min(limit, max(total - skip, 0))):
        return Page(listed(np.zeros(1, dtype=np.int64), np.zeros(1, dtype=np.int64)), total)
    if ranked_by is None:
        return Page(listed(*_in_order(episodes, skip, size)), total)
    best = extending.ranking(episodes, ranked_by, orderings[0].descending, skip, size, partial(_best, ranges=ranges))
    # Episodes that have no such point would come last, and only the full statement finds those.
    return Page(listed(*best.T), total) if len(best) == size else None


def _one_result(episodes: EpisodeRows, catalog: Catalog, by: AttrOrderBy | SeriesOrderBy) -> StoredSeries | None:
    """The EPISODE series whose values an ordering goes by, if it is one."""
    if isinstance(by, AttrOrderBy) or by.function in (SummaryFunction.COUNT, SummaryFunction.STD):
        return None
    series = single_result_series(catalog, [by._summary(by.function)]).values()
    return next((one for one in series if one.is_evaluation in episodes.kinds), None)


def _total_count(episodes: EpisodeRows) -> int:
    """With a range, at least that many."""
    if episodes.environment_ids is None:
        c = tables.episode_counts.c
        counts = [
            sa.select(c.completed if episodes.completed else c.episodes).where(
                c.run_id == episodes.run.id, among_ids(c.evaluation, episodes.kinds)
            )
        ]
    else:
        counts = [
            sa.select(sa.func.sum(row.c["count"])).select_from(joined).where(*episodes.chosen())
            for joined, row in episodes.table_rows(tables.environments)
        ]
    return sum(int(count or 0) for statement in counts for count in episodes.scope.values(statement))


def _in_order(episodes: EpisodeRows, skip: int, size: int) -> tuple[Ints, Ints]:
    """Each row of the table holds an episode at least, so the page lies within its first `skip + size`."""
    owner, most, table_rows = tables.environments, whole(skip + size), []
    for kind in episodes.kinds:
        row, other = alias_of(tables.episodes), alias_of(tables.episodes)

        def join_on(row: sa.FromClause, kind: int = kind) -> list[sa.ColumnElement[bool]]:
            counts = row.c.first_result_at >= whole(0) if episodes.completed else sa.true()
            return [row.c.environment_id == owner.c.id, row.c.evaluation == whole(kind), counts]

        # Without this bound, Postgres would sort all of an environment's rows.
        end = sa.select(other.c.episode).where(*join_on(other)).order_by(other.c.episode).limit(whole(1)).offset(most)
        near = row.c.episode < sa.func.coalesce(end.correlate_except(other).scalar_subquery(), whole(tables.FOREVER))
        rows = sa.select(owner.c.name, row.c.episode, row.c["count"], owner.c.id).where(*episodes.chosen())
        rows = rows.select_from(join_in_order(owner, row, *join_on(row), near))
        table_rows += episodes.scope.rows(rows.order_by(owner.c.name, row.c.episode).limit(most))
    first, counts, owners = np.array([row[1:] for row in sorted(map(tuple, table_rows))], dtype=np.int64).T
    ends, wanted = np.cumsum(counts), np.arange(skip, skip + size)
    at = np.searchsorted(ends, wanted, side="right")
    return owners[at], first[at] + wanted - (ends - counts)[at]


def _best(
    episodes: EpisodeRows, series: StoredSeries, descending: bool, skip: int, size: int, ranges: Sequence[Ints] | None
) -> Ints:
    """Of all chosen episodes, or of those in `ranges`: environments' ids, and first and last episodes."""
    owner, points = tables.environments, results_of([series])
    c = points.c
    if ranges is None:
        sample = sa.select().select_from(points.after(owner, c.environment_id == owner.c.id)).where(*episodes.chosen())
        # In one pass: Postgres takes several times as long to search each environment apart.
        every = points.select(
            *([] if (ids := episodes.environment_ids) is None else [among_ids(c.environment_id, ids)])
        )
    else:
        key, low, high = (table := listed(*ranges)).c
        sample = every = sa.select().select_from(
            points.after(table, c.environment_id == key, c.episode.between(low, high))
        )
    # The same page of a sample gives a bound that every value on the real page must reach, so only those are sorted.
    some = (
        sample.add_columns(c.value.label("value"))
        .where(is_finite(c.value))
        .limit(whole(_SAMPLE_POINTS))
        .subquery()
        .c.value
    )
    last = sa.select(some).order_by(some.desc() if descending else some).limit(whole(1)).offset(whole(skip + size - 1))
    wanted = [c.value >= bar if descending else c.value <= bar for bar in episodes.scope.values(last)]
    good = every.where(*wanted, is_finite(c.value)).add_columns(c.environment_id, c.episode, c.value.label("value"))
    rows = fenced(good).subquery()
    c = rows.c
    ranked = sa.select(c.environment_id, c.episode).select_from(
        join_in_order(rows, owner, owner.c.id == c.environment_id)
    )
    ranked = ranked.order_by(c.value.desc() if descending else c.value, owner.c.name, c.episode)
    return np.array(episodes.scope.rows(ranked.limit(whole(size)).offset(whole(skip))), dtype=np.int64)
