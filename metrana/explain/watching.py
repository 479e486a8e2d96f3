"""Following a live run: each change and the first NaN are told once, and a fall that lasts is a reason to stop."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metrana.explain import wording
from metrana.explain.calls import FEWEST_EPISODES_READ, of_change
from metrana.explain.columns import levels_of
from metrana.explain.measuring import Measurer
from metrana.explain.source import NothingToExplainError, Source
from metrana.explain.stats import changes
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.population import Population
from metrana.read import checks
from metrana.read.reader import Reader
from metrana.read.remote import runs_beside_the_store
from metrana.read.scope import Scope
from metrana.read.within.non_finite_traces import non_finite_with_traces

# Each look is another chance of a false alarm, and an alarm may stop the job.
LIVE_ALPHA = changes.SEARCH_ALPHA / 10
# A fall lasts if it has gone on for 10 RL steps and for a tenth of the run before it, and still costs a quarter of
# what the run had gained. Lower figures stop a broken run sooner, and stop more healthy runs in a passing dip.
_LASTING_STEPS, _LASTING_PART, _LASTING_DEPTH = 10, 0.1, 0.25
_GROWTH_BETWEEN_FULL_LOOKS = 1.1  # of a run that is too large to read whole; a smaller one sees a slow decline sooner


class News(NamedTuple):
    text: str
    is_fatal: bool  # a NaN, or a fall that lasts
    is_non_finite: bool = False
    steps: tuple[int, int] = (0, 0)  # of a change, its first and last RL step


class _Told(NamedTuple):
    first: int
    last: int
    direction: float
    subjects: frozenset[object]  # empty if no cause was found
    is_fatal: bool

    def is_same_event(self, other: "_Told") -> bool:
        if self.direction != other.direction or other.first > self.last + 1 or other.last < self.first:
            return False
        return bool(self.subjects & other.subjects) or other.first <= self.first + FEWEST_BUCKETS or not other.subjects


class Watcher:
    def __init__(self, reader: Reader, run: str, series: str, filter: str | None, max_episodes: int) -> None:
        self._reader, self._run, self._series, self._filter = reader, run, series, filter
        self._most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
        self._told: list[_Told] = []
        self._has_told_non_finite = False
        self._seen: tuple[int, bool] | None = None
        self._next_full_look = 0.0  # the RL step from which a look covers the whole run again
        self.missing: NothingToExplainError | None = None  # why the series could not be read at the last look

    def look(self, *, is_live: bool) -> list[News]:
        """What is new since the last look."""
        state = {name: value for name, value in vars(self).items() if name != "_reader"}
        news, state = _look(self._reader, state, is_live)
        vars(self).update(state)
        return news

    def _non_finite(self, scope: Scope) -> Iterator[News]:
        if not self._has_told_non_finite:
            for point in non_finite_with_traces(scope, scope.run(self._run), None, 1).to_dict("records"):
                self._has_told_non_finite = True
                yield News(wording.first_non_finite(point), True, True)

    def _changes(self, scope: Scope, is_live: bool) -> Iterator[News]:
        try:
            source, self.missing = Source(scope, self._run, self._series, self._filter), None
        except NothingToExplainError as error:
            self.missing = error
            scope.warnings.clear()
            return
        steps, counts = source.counts
        # The newest RL step holds only the episodes that ended first, which are often the failures.
        if len(steps) < 2 or self._seen == (last := int(steps[-1]) - is_live, is_live):
            return
        self._seen = last, is_live
        # Most looks read all of the newest episodes. Some cover the whole run, if only by a sample, since it takes that
        # to see a slow decline, or how long a fall has lasted.
        newest = len(steps) - max(int(np.searchsorted(np.cumsum(counts[::-1]), self._most)), 4 * FEWEST_BUCKETS)
        is_full = newest <= 0 or last >= self._next_full_look or not is_live
        measurer = Measurer(source, source.read([(0 if is_full else int(steps[newest]), last)], self._most))
        found = changes.search(measurer.population, alpha=LIVE_ALPHA).changes
        if any(change.kind == "drop" for change in found) and not is_full:
            self._next_full_look = 0
        elif is_full:
            self._next_full_look = last * _GROWTH_BETWEEN_FULL_LOOKS
        for change in found:
            if not is_live or _is_ripe(change):
                yield from self._tell(measurer, change, is_full and is_lasting_fall(measurer.population, change))

    def _tell(self, measurer: Measurer, change: Change, is_fatal: bool) -> Iterator[News]:
        """A change is told when it is new, again if its cause is found later, and briefly if it turns out to last."""
        now = _Told(change.first, change.last, change.direction, _subjects(measurer.population, change), is_fatal)
        same = [told for told in self._told if told.is_same_event(now)]
        if not same or (now.subjects and not any(told.subjects for told in same)):
            found = of_change(measurer, change)
            first_nan = set(found.symptoms["text"][found.symptoms["kind"] == "non_finite"])
            yield News("\n".join(line for line in found.sentences if line not in first_nan), is_fatal, steps=now[:2])
        elif is_fatal and not any(told.is_fatal for told in same):
            who = measurer.who(change.assessment.clauses) if now.subjects else f"the mean {measurer.source.name}"
            yield News(wording.has_lasted(who, (change.first, change.last)), True, steps=now[:2])
        for told in same:
            self._told.remove(told)
            subjects, last = now.subjects | told.subjects, max(now.last, told.last)
            now = _Told(min(now.first, told.first), last, now.direction, subjects, now.is_fatal or told.is_fatal)
        self._told.append(now)


@runs_beside_the_store
def _look(reader: Reader, state: dict[str, object], is_live: bool) -> tuple[list[News], dict[str, object]]:
    """A server remembers nothing between looks, so the watcher's state goes there and comes back."""
    watcher = Watcher.__new__(Watcher)
    vars(watcher).update(state)
    news = reader.answer(lambda scope: [*watcher._non_finite(scope), *watcher._changes(scope, is_live)])
    return news, vars(watcher)


def is_lasting_fall(population: Population, change: Change) -> bool:
    """Whether a change of a whole run is a fall that has gone on too long, and is too deep, to be a passing dip."""
    assessment, width = change.assessment, change.last - change.first + 1
    if change.kind != "drop" or width < max(_LASTING_STEPS, _LASTING_PART * (change.first - population.step[0])):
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


def _subjects(population: Population, change: Change) -> frozenset[object]:
    """What the change is about: attributes, or the members of a set. Thresholds move from one look to the next."""
    subjects: set[object] = set()
    for clause in change.assessment.clauses:
        column = population.columns[clause.column]
        subjects |= {(column.name, one) for one in (levels_of(column, clause) if clause.operator == "in" else [None])}
    return frozenset(subjects)
