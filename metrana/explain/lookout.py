"""When a live run is worth searching again.

A search of a whole run costs more as the run grows. So a caller that asks again and again searches only the newest
episodes each time, and the whole run when they show something new, or when it has grown by a fixed part.
"""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from metrana.explain.columns import levels_of
from metrana.explain.source import Source
from metrana.explain.stats import changes
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import BLOCKS, FEWEST_BUCKETS
from metrana.explain.stats.population import Population
from metrana.model.limits import MAX_POSITION
from metrana.read.catalog import RL_SCALES, RUN_SCALES, Catalog
from metrana.read.grid import Grid
from metrana.read.keeping import Version, kept, version_of
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.store.databases.expressions import among_ids, is_finite, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes import reach
from metrana.store.public_tables import environments, episode_counts, run_points, series, trace_faults
from metrana.store.runs.rows import latest_rl_step
from metrana.store.segments.searching import RL_STEP
from metrana.store.summaries.reading import read_layouts, read_non_finite

# Each look is another chance of a false alarm, and an alarm may stop the job.
LIVE_ALPHA = changes.SEARCH_ALPHA / 10
# The newest episodes are at least so many, in at least so many RL steps: a change's history, and half as much again.
# More would show fainter and slower changes before the next whole search, and make every look dearer.
NEWEST_EPISODES, NEWEST_RL_STEPS = 10_000, BLOCKS * 3 // 2
# The part by which a run grows between whole searches. A smaller one sees a slow change sooner, and costs more.
GROWTH = 0.05
_LONGEST_LAG_SECS = 300.0  # of an answer that may lag. Less keeps a slow run's figures fresher, and costs more.
# Of each run-level series, that are searched for a NaN at each look. One further back waits for the next whole search.
_NEWEST_POINTS = 500

_Answer = TypeVar("_Answer")


class Extent(NamedTuple):
    """How far a run has come."""

    episodes: int = 0
    rl_step: int = 0
    batch: int = 0  # the number of its latest batch with points of environments

    @classmethod
    def of(cls, scope: Scope, run: StoredRun) -> "Extent":
        c = episode_counts.c
        episodes = sum(scope.values(sa.select(c.completed).where(c.run_id == run.id)))
        batch = reach.since(scope.connection, run.id, None).latest
        return cls(episodes, latest_rl_step(scope.connection, run.id) or 0, batch)

    def has_outgrown(self, earlier: "Extent", most_episodes: float = math.inf) -> bool:
        """Whether a search of the run, or of its last `most_episodes`, is due again. That of a small run always is."""
        return (
            self.episodes <= NEWEST_EPISODES
            or self.episodes - earlier.episodes >= GROWTH * min(earlier.episodes, most_episodes)
            or self.rl_step - earlier.rl_step > GROWTH * earlier.rl_step
        )


class Sighting(NamedTuple):
    """A change, in terms that hold from one search to the next."""

    first: int
    last: int
    direction: float
    is_lasting: bool
    subjects: frozenset[object]  # attributes, or the members of a set; empty if no cause was found

    @classmethod
    def of(cls, population: Population, change: Change) -> "Sighting":
        subjects: set[object] = set()
        for clause in change.assessment.clauses:
            column = population.columns[clause.column]
            members = levels_of(column, clause) if clause.operator == "in" else [None]
            subjects |= {(column.name, one) for one in members}
        return cls(change.first, change.last, change.direction, change.is_lasting, frozenset(subjects))

    def is_same_event(self, other: "Sighting") -> bool:
        if self.direction != other.direction or other.first > self.last + 1 or other.last < self.first:
            return False
        return bool(self.subjects & other.subjects) or other.first <= self.first + FEWEST_BUCKETS or not other.subjects

    def adds_to(self, earlier: "Sighting") -> bool:
        """Whether it is another event, or the same one with a cause, with an end, or twice as long."""
        return (
            not earlier.is_same_event(self)
            or bool(self.subjects and not earlier.subjects)
            or (earlier.is_lasting and not self.is_lasting)
            or self.last - earlier.last > earlier.last - earlier.first
        )


@dataclass
class Lookout:
    """Searches a live run's newest data, at a cost that does not depend on the run's length."""

    _sightings: list[Sighting] = field(default_factory=list)
    _batch: int = 0  # the latest that it has searched for a NaN
    _has_seen_non_finite: bool = False

    def sees_new_change(self, newest: Source, last: int, most_episodes: int) -> bool:
        """`newest` is searched up to the RL step `last`."""

        def search() -> list[Sighting]:
            population = newest.read([(0, last)], most_episodes).population
            return [Sighting.of(population, one) for one in changes.search(population, alpha=LIVE_ALPHA).changes]

        seen = kept(newest.scope, [newest.run], (Sighting, newest.identity, most_episodes), search)
        new = [one for one in seen if all(one.adds_to(earlier) for earlier in self._sightings)]
        self._sightings = [one for one in self._sightings if one.last >= newest.since] + new
        return bool(new)

    def sees_first_non_finite(self, scope: Scope, run: StoredRun, now: Extent, searched: Extent) -> bool:
        """Among what came since the last look, and since the whole run was `searched`."""
        if self._has_seen_non_finite:
            return False
        since = _reached(scope, run, max(self._batch, searched.batch))
        self._has_seen_non_finite, self._batch = _has_non_finite(scope, run, since), now.batch
        return self._has_seen_non_finite


def _reached(scope: Scope, run: StoredRun, batch: int) -> int:
    """The lowest RL step that the batches after this one may have changed."""
    latest, rl_step = reach.since(scope.connection, run.id, batch)
    if not latest:  # the store is of a format that does not say
        return 0
    return MAX_POSITION if rl_step is None else rl_step


def _has_non_finite(scope: Scope, run: StoredRun, since: int) -> bool:
    window = Window({RL_STEP: Grid.undivided(since, MAX_POSITION)})
    stored = stored_rows(scope.dialect, Catalog(scope, [run.id], RL_SCALES).everything(), window, non_finite=True)
    point, later = alias_of(run_points), alias_of(run_points)
    start = sa.select(later.c.step).where(later.c.series_id == series.c.id).order_by(later.c.step.desc())
    start = start.limit(whole(1)).offset(whole(_NEWEST_POINTS)).correlate(series)
    newest = point.c.series_id == series.c.id, point.c.step >= sa.func.coalesce(start.scalar_subquery(), whole(0))
    of_run_level = among_ids(series.c.id, [one.id for one in Catalog(scope, [run.id], RUN_SCALES).everything()])
    searches = [
        sa.select(stored.c.rl_step),
        sa.select(point.c.step)
        .select_from(join_in_order(series, point, *newest))
        .where(of_run_level, point.c.value.is_(None) | ~is_finite(point.c.value)),
        sa.select(trace_faults.c.rl_step).where(
            environments.c.run_id == run.id, trace_faults.c.environment_id == environments.c.id
        ),
    ]
    return any(scope.rows(one.limit(1)) for one in searches) or any(
        read_non_finite(scope.connection, layout, 1) for layout in read_layouts(scope.connection, [run.id])
    )


@dataclass(frozen=True)
class _Given(Generic[_Answer]):
    answer: _Answer
    version: Version
    extent: Extent
    time: float


def kept_answer(
    scope: Scope,
    chosen: Sequence[StoredRun],
    question: Hashable,
    compute: Callable[[], _Answer],
    watched: Callable[[], Source | None] | None,
    most_episodes: int,
) -> _Answer:
    """A copy of the answer to a question on the first of these runs. It is computed again if any has changed.

    With `watched`, which gives the episodes that the answer is about, it may lag behind runs that go on training.
    """
    run = chosen[0]

    def given() -> _Given[_Answer]:
        return _Given(compute(), version_of(scope, run), Extent.of(scope, run), time.monotonic())

    def still_serves(earlier: _Given[_Answer]) -> bool:
        if watched is None or time.monotonic() - earlier.time > _LONGEST_LAG_SECS:
            return False
        if version_of(scope, run) == earlier.version:
            return True
        if (extent := Extent.of(scope, run)).has_outgrown(earlier.extent) or (source := watched()) is None:
            return False
        newest = source.newest(NEWEST_EPISODES, NEWEST_RL_STEPS)
        if _reached(scope, run, earlier.extent.batch) < min(newest.since, earlier.extent.rl_step - NEWEST_RL_STEPS):
            return False  # a late batch, or a replacement
        # It outlives the answers, and only a thread that has this question's turn changes it.
        lookout = kept(scope, [run], (Lookout, question), Lookout, lambda _: True)
        is_new = lookout.sees_new_change(newest, int(newest.counts[0].max(initial=0)) - 1, most_episodes)
        return not (lookout.sees_first_non_finite(scope, run, extent, earlier.extent) or is_new)

    return deepcopy(kept(scope, chosen, question, given, still_serves).answer)
