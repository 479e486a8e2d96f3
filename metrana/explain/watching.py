"""Following a live run: each change and the first NaN are told once, and a fall that lasts is a reason to stop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metrana.explain import run_series, wording
from metrana.explain.calls import FEWEST_EPISODES_READ, of_change
from metrana.explain.lookout import LIVE_ALPHA, NEWEST_EPISODES, NEWEST_RL_STEPS, Extent, Lookout, Sighting
from metrana.explain.measuring import Measurer
from metrana.explain.source import NothingToExplainError, Source
from metrana.explain.stats import changes
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.population import Population
from metrana.read import checks
from metrana.read.keeping import version_of
from metrana.read.reader import Reader
from metrana.read.remote import runs_beside_the_store
from metrana.read.scope import Scope, StoredRun

# A fall lasts if it has gone on for 10 RL steps and for a tenth of the run before it, and still costs a quarter of
# what the run had gained. Lower figures stop a broken run sooner, and stop more healthy runs in a passing dip.
_LASTING_STEPS, _LASTING_PART, _LASTING_DEPTH = 10, 0.1, 0.25


class News(NamedTuple):
    text: str
    is_fatal: bool  # a NaN, or a fall that lasts
    is_non_finite: bool = False
    steps: tuple[int, int] = (0, 0)  # of a change, its first and last RL step


class _Told(NamedTuple):
    sighting: Sighting
    is_fatal: bool


class Watcher:
    """Most looks at a large run cover only its newest episodes, and lead to a wider search if those have news."""

    def __init__(self, reader: Reader, run: str, series: str, filter: str | None, max_episodes: int) -> None:
        self._reader, self._run, self._series, self._filter = reader, run, series, filter
        self._most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
        self.missing: NothingToExplainError | None = None  # why the series could not be read at the last look
        self._begin(None)

    def _begin(self, attempt: tuple[str, int] | None) -> None:
        self.attempt = attempt  # after a rewind, or in a new run of the same name, nothing that it knew holds
        self._told: list[_Told] = []
        self._has_told_non_finite = False
        self._seen: tuple[int, bool] | None = None
        self._lookout = Lookout()
        self._searched = self._searched_whole = Extent()  # when it last searched the last `max_episodes`, and all
        self._first_step = 0
        self._may_last_at = math.inf  # the RL step by which a drop will have gone on for long enough to be fatal

    def look(self, *, is_live: bool) -> list[News]:
        """What is new since the last look."""
        state = {name: value for name, value in vars(self).items() if name != "_reader"}
        news, state = _look(self._reader, state, is_live)
        vars(self).update(state)
        return news

    def _news(self, scope: Scope, is_live: bool) -> list[News]:
        run = scope.run(self._run)
        if (attempt := version_of(scope, run).attempt) != self.attempt:
            self._begin(attempt)
        extent = Extent.of(scope, run)
        # It takes the whole run, if only a sample of it, to see a slow decline, or how long a fall has lasted.
        is_whole = not is_live or extent.has_outgrown(self._searched_whole) or extent.rl_step - 1 >= self._may_last_at
        return [*self._non_finite(scope, run, extent, is_whole), *self._changes(scope, extent, is_live, is_whole)]

    def _non_finite(self, scope: Scope, run: StoredRun, extent: Extent, is_whole: bool) -> Iterator[News]:
        if self._has_told_non_finite:
            return
        if is_whole or self._lookout.sees_first_non_finite(scope, run, extent, self._searched_whole):
            for point in run_series.first_non_finite_points(scope, run)[:1]:
                self._has_told_non_finite = True
                yield News(wording.first_non_finite(point), True, True)

    def _changes(self, scope: Scope, extent: Extent, is_live: bool, is_whole: bool) -> Iterator[News]:
        try:
            source, self.missing = Source(scope, self._run, self._series, self._filter), None
        except NothingToExplainError as error:
            self.missing = error
            scope.warnings.clear()
            return
        newest = source if is_whole else source.newest(NEWEST_EPISODES, NEWEST_RL_STEPS)
        steps = newest.counts[0]
        # The newest RL step holds only the episodes that ended first, which are often the failures.
        if len(steps) < 2 or self._seen == (last := int(steps[-1]) - is_live, is_live):
            return
        self._seen = last, is_live
        if not is_whole:
            is_due = extent.has_outgrown(self._searched, self._most)
            if not (is_due or self._lookout.sees_new_change(newest, last, self._most)):
                return
            # A sample of the whole run can miss a short fault in a few environments, which these all show.
            source = source.newest(self._most, NEWEST_RL_STEPS)
        measurer = Measurer(source, sample := source.read([(0, last)], self._most))
        found = changes.search(measurer.population, alpha=LIVE_ALPHA).changes
        if is_whole := not source.since:
            self._searched_whole, self._first_step = extent, int(source.counts[0][0])
        if not is_whole or sample.fraction == 1:
            self._searched = extent
        lasting_at = [_lasts_at(one, self._first_step) for one in found if one.kind == "drop"]
        pending = [step for step in (*lasting_at, self._may_last_at) if step > last or not is_whole]
        self._may_last_at = min(pending, default=math.inf)
        for change in found:
            if not is_live or _is_ripe(change):
                yield from self._tell(measurer, change, is_whole and is_lasting_fall(measurer.population, change))

    def _tell(self, measurer: Measurer, change: Change, is_fatal: bool) -> Iterator[News]:
        """A change is told when it is new, again if its cause is found later, and briefly if it turns out to last."""
        now, steps = Sighting.of(measurer.population, change), (change.first, change.last)
        same = [told for told in self._told if told.sighting.is_same_event(now)]
        if not same or (now.subjects and not any(told.sighting.subjects for told in same)):
            found = of_change(measurer, change)
            first_nan = set(found.symptoms["text"][found.symptoms["kind"] == "non_finite"])
            yield News("\n".join(line for line in found.sentences if line not in first_nan), is_fatal, steps=steps)
        elif is_fatal and not any(told.is_fatal for told in same):
            who = measurer.who(change.assessment.clauses) if now.subjects else f"the mean {measurer.source.name}"
            yield News(wording.has_lasted(who, steps), True, steps=steps)
        for told in same:
            self._told.remove(told)
            first, last, *_, subjects = told.sighting
            now = now._replace(first=min(now.first, first), last=max(now.last, last), subjects=now.subjects | subjects)
        self._told.append(_Told(now, is_fatal or any(told.is_fatal for told in same)))


@runs_beside_the_store
def _look(reader: Reader, state: dict[str, object], is_live: bool) -> tuple[list[News], dict[str, object]]:
    """A server remembers nothing between looks, so the watcher's state goes there and comes back."""
    watcher = Watcher.__new__(Watcher)
    vars(watcher).update(state)
    news = reader.answer(lambda scope: watcher._news(scope, is_live))
    return news, vars(watcher)


def _lasts_at(drop: Change, first_step: int) -> float:
    """The RL step by which a drop has gone on for too long, in a run that began at `first_step`."""
    return drop.first + max(_LASTING_STEPS, _LASTING_PART * (drop.first - first_step)) - 1


def is_lasting_fall(population: Population, change: Change) -> bool:
    """Whether a change of a whole run is a fall that has gone on too long, and is too deep, to be a passing dip."""
    assessment, width = change.assessment, change.last - change.first + 1
    if change.kind != "drop" or change.last < _lasts_at(change, int(population.step[0])):
        return False
    assert assessment.periods is not None and assessment.overall is not None
    is_of_slice = bool(assessment.findings) and assessment.findings[0].kind == "rate"
    inside = population.holds(assessment.clauses if is_of_slice else ())
    expected = assessment.findings[0].expected if is_of_slice else assessment.overall.expected
    # The deepest part of a dip may be long past, so its depth is that of its last quarter.
    latest = population.between(change.last - width // 4, change.last)
    recent, window = (rows[inside[rows]] for rows in (assessment.periods.recent, assessment.periods.window))
    # A curve that only rises more slowly than it did is no reason to stop.
    if not (inside[latest].any() and len(recent)) or population.value[window].mean() >= population.value[recent].mean():
        return False
    start = population.value[
        : max(len(population.step) // 100, np.count_nonzero(population.step == population.step[0]))
    ]
    gained = max(population.value[assessment.periods.recent].mean() - start.mean(), 0)
    return bool(expected - population.value[latest[inside[latest]]].mean() > _LASTING_DEPTH * gained)


def _is_ripe(change: Change) -> bool:
    """A rise or a new mix at the very end of a run may be the start of learning or of a curriculum."""
    is_plain_fall = change.direction < 0 and all(finding.kind == "rate" for finding in change.assessment.findings[:1])
    return is_plain_fall or not change.is_lasting or change.last - change.first + 1 >= FEWEST_BUCKETS
