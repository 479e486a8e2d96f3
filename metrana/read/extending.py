"""Bringing an earlier answer up to date by reading only the part of the run that has changed since.

The portal asks the same of a live run every few seconds. The store says how far back each batch reached, so the result
is what reading everything would give. Whatever cannot be sure of that reads everything.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.model.series import Scale
from metrana.read import arguments
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.groupings import Label
from metrana.read.keeping import Cache, Entry, kept
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql.aggregate import Request
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.lines import checked_groupings
from metrana.read.sql.windows import results_of
from metrana.read.timeline import RLStepRange
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import fenced, is_finite, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes import reach
from metrana.store.episodes.value_lists import listed

_Answer = TypeVar("_Answer")

# The frames of about fifty heatmaps. More would serve more live pages at once, and stay in the server's memory.
_MOST_BYTES = 32_000_000
_ENTRY_BYTES = 2000

# A rewind, an import or a batch that fills a gap changes this, and may move points with no record of how far back.
_ATTEMPT = sa.select(*tables.runs.c["uid", "rewinds", "generation"]).where(tables.runs.c.id == sa.bindparam("run"))

_earlier = Cache(_MOST_BYTES)
_is_wanted: ContextVar[bool] = ContextVar("extends_answers", default=False)


@contextmanager
def extending_answers() -> Iterator[None]:
    """For a caller that will ask again, and that changes no result."""
    before = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(before)


def shared(scope: Scope, run: StoredRun, question: Hashable, compute: Callable[[], _Answer]) -> _Answer:
    """What `compute` gives, once for all of a page's calls that need it."""
    return kept(scope, [run], question, compute) if _is_wanted.get() else compute()


def _extended(
    scope: Scope,
    run: StoredRun,
    question: Hashable,
    compute: Callable[[], _Answer],
    extend: Callable[[_Answer, int | None], _Answer | None],
    size_of: Callable[[_Answer], int],
) -> _Answer:
    """`extend` gets the earlier answer and the lowest RL step that has changed, if any. It gives None to decline."""
    attempt = scope.rows(_ATTEMPT.params(run=run.id))
    key = scope.connection.engine.url, run.id, question, scope.evaluation, scope.max_series, scope.max_points
    with _earlier.turn(key):
        entry, answer = _earlier.take(key), None
        number = entry.answer[0] if entry and entry.versions == attempt else None
        reached = reach.since(scope.connection, run.id, number)
        # This snapshot may be older than the one that another thread has just answered from.
        if entry and number is not None and number <= reached.latest:
            answer = extend(entry.answer[1], reached.rl_step)
        if answer is None or scope.warnings:
            scope.warnings.clear()  # those of a part would not hold for the whole
            answer = compute()
        if reached.latest and not scope.warnings:
            _earlier.put(key, Entry(attempt, (reached.latest, answer), {}, _ENTRY_BYTES + size_of(answer)))
    return answer


def curve(
    scope: Scope, run: StoredRun, request: Request, read: Callable[[Request], pd.DataFrame], *, of_episodes: bool
) -> pd.DataFrame:
    """What `read` gives for an aggregate."""
    x_range, width = request.x_range, request.bucket_width
    if not (_is_wanted.get() and isinstance(x_range, RLStepRange) and type(width) is int and width > 0):
        return read(request)
    first, last = x_range._ends
    if first is None or last is None or not _goes_by_points_alone(scope, run, request, of_episodes):
        return read(request)

    def extend(old: pd.DataFrame, changed: int | None) -> pd.DataFrame | None:
        start = min(last, old.attrs["grid"]["last"] + 1, last if changed is None else changed)
        start -= (start - first) % width
        if start <= first or old.attrs["grid"]["width"] != width:
            return None
        frame = _joined(old, start, read(replace(request, x_range=RLStepRange(start, last))))
        if frame is None or len(frame) > scope.max_points:
            return None
        frame.attrs = {**old.attrs, "grid": {"first": first, "last": last, "width": width}}
        return frame

    question = repr(replace(request, x_range=first)), of_episodes
    return _extended(scope, run, question, lambda: read(request), extend, lambda frame: 64 * len(frame))


def _goes_by_points_alone(scope: Scope, run: StoredRun, request: Request, of_episodes: bool) -> bool:
    """Attributes, summaries and the steps of a completed episode can change the past with no record of how far back."""
    if request.filter is not None or not isinstance(request.series, str):
        return False
    catalog, selector = Catalog(scope, [run.id]), arguments.selector(request.series, "series")
    series = [] if catalog.is_pattern(selector) else catalog.match(selector)
    groupings = checked_groupings(request.group_by, EnvironmentAttributes(scope, [run.id]))
    return (
        bool(series)
        and not scope.warnings
        and not any(one.summary or (of_episodes and one.identity.scale is not Scale.EPISODE) for one in series)
        and all(isinstance(one, Label) or (isinstance(one, str) and one == "environment_id") for one in groupings)
    )


def _joined(old: pd.DataFrame, start: int, tail: pd.DataFrame) -> pd.DataFrame | None:
    """None if the tail is empty, or has a new group, whose place among the others the database decides."""
    if tail.empty:
        return None
    frame = pd.concat([old[old.index.get_level_values(-1) < start], tail])
    if frame.index.nlevels == 1:
        return frame
    places = old.index.droplevel(-1).unique().get_indexer(frame.index.droplevel(-1))
    return None if (places < 0).any() else frame.iloc[np.argsort(places, kind="stable")]


class _Ranked(NamedTuple):
    order: float  # the value, negated if the highest come first
    environment: str
    episode: int
    environment_id: int


def ranking(
    episodes: EpisodeRows,
    series: StoredSeries,
    descending: bool,
    skip: int,
    size: int,
    best: Callable[[EpisodeRows, StoredSeries, bool, int, int], Ints],
) -> Ints:
    """What `best` gives for these arguments: a page of episodes by a result, as rows of (environment's id, episode)."""
    scope, is_whole_run = episodes.scope, (episodes.environment_ids, episodes.x_range, episodes.ended_in) == (None,) * 3
    if not (_is_wanted.get() and is_whole_run) or series.summary or scope.warnings:
        return best(episodes, series, descending, skip, size)
    points, owner, count = results_of([series]), tables.environments, skip + size
    c = points.c

    def ranked(rows: sa.Select[Any]) -> list[_Ranked]:
        values = rows.where(is_finite(c.value)).add_columns(c.value.label("value"), c.episode, c.environment_id)
        row = (found := fenced(values).subquery()).c
        order = -row.value if descending else row.value, owner.c.name, row.episode
        named = sa.select(*order, row.environment_id).select_from(
            join_in_order(found, owner, owner.c.id == row.environment_id)
        )
        return [_Ranked(*one) for one in scope.rows(named.order_by(*order).limit(whole(count)))]

    def among(keys: Ints) -> list[_Ranked]:
        if not len(keys):
            return []
        key, episode = (table := listed(*keys.T)).c
        return ranked(sa.select().select_from(points.after(table, c.environment_id == key, c.episode == episode)))

    def extend(old: list[_Ranked], changed: int | None) -> list[_Ranked] | None:
        if changed is None:
            return old
        # While these stand, no unchanged episode can have come onto the page.
        if len(old) < count or among(_keys(old)) != old:
            return None
        return sorted({*old, *ranked(points.select(c.rl_step >= whole(changed)))})[:count]

    def compute() -> list[_Ranked]:
        return among(best(episodes, series, descending, 0, count))

    rows = _extended(scope, episodes.run, (series.id, descending, count), compute, extend, lambda rows: 200 * len(rows))
    return _keys(rows[skip:])


def _keys(rows: list[_Ranked]) -> Ints:
    return np.array([(row.environment_id, row.episode) for row in rows], dtype=np.int64).reshape(-1, 2)
