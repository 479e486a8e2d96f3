"""Following a live run, and telling each change and its first NaN once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metrana.explain import wording
from metrana.explain.calls import FEWEST_EPISODES_READ
from metrana.explain.columns import levels_of
from metrana.explain.reporting import Report
from metrana.explain.source import NothingToExplainError, Source
from metrana.explain.stats import changes
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.population import Population
from metrana.read import checks
from metrana.read.reader import Reader
from metrana.read.scope import Scope
from metrana.read.within.non_finite_traces import non_finite_with_traces

# Each look is another chance of a false alarm, and an alarm may stop the job.
LIVE_ALPHA = changes.SEARCH_ALPHA / 10


class News(NamedTuple):
    text: str
    is_bad: bool  # a fall or a NaN


class _Told(NamedTuple):
    first: int
    last: int
    direction: float
    subjects: frozenset[object]

    def is_repeated_by(self, other: "_Told") -> bool:
        if self.direction != other.direction or other.first > self.last + 1 or other.last < self.first:
            return False
        return bool(self.subjects & other.subjects) or other.first <= self.first + FEWEST_BUCKETS


class Watcher:
    def __init__(self, reader: Reader, run: str, series: str, filter: str | None, max_episodes: int) -> None:
        self._reader, self._run, self._series, self._filter = reader, run, series, filter
        self._most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
        self._told: list[_Told] = []
        self._has_told_non_finite = False
        self._seen: tuple[int, bool] | None = None
        self.missing: NothingToExplainError | None = None  # why the series could not be read at the last look

    def look(self, *, is_live: bool) -> list[News]:
        """What is new since the last look."""
        return self._reader.answer(lambda scope: [*self._non_finite(scope), *self._changes(scope, is_live)])

    def _non_finite(self, scope: Scope) -> Iterator[News]:
        if not self._has_told_non_finite:
            for point in non_finite_with_traces(scope, scope.run(self._run), None, 1).to_dict("records"):
                self._has_told_non_finite = True
                yield News(wording.non_finite(point), True)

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
        # The first look covers the whole run, if only by a sample. Later ones read the newest episodes, all of them.
        newest = len(steps) - max(int(np.searchsorted(np.cumsum(counts[::-1]), self._most)), 4 * FEWEST_BUCKETS)
        sample = source.read([(int(steps[max(newest, 0)]) if self._seen else 0, last)], self._most)
        self._seen = last, is_live
        for change in changes.search(sample.population, alpha=LIVE_ALPHA).changes:
            if is_live and not is_ripe(change):
                continue
            told = _Told(change.first, change.last, change.assessment.direction, _subjects(sample.population, change))
            repeated = [place for place, earlier in enumerate(self._told) if earlier.is_repeated_by(told)]
            for place in repeated:
                self._told[place] = self._told[place]._replace(last=max(self._told[place].last, told.last))
            if not repeated:
                self._told.append(told)
                found = Report(source, sample, change.assessment).explanation()
                known = set(found.symptoms["text"][found.symptoms["kind"] == "non_finite"])
                yield News("\n".join(line for line in found.sentences if line not in known), told.direction < 0)


def is_ripe(change: Change) -> bool:
    """A rise or a new mix at the very end of a run may be the start of learning or of a curriculum."""
    assessment = change.assessment
    is_plain_fall = assessment.direction < 0 and all(finding.kind == "rate" for finding in assessment.findings[:1])
    return is_plain_fall or not change.is_lasting or change.last - change.first + 1 >= FEWEST_BUCKETS


def _subjects(population: Population, change: Change) -> frozenset[object]:
    """What the change is about: attributes, or the members of a set. Thresholds move from one look to the next."""
    if not change.assessment.findings:
        return frozenset({"everywhere"})
    subjects: set[object] = set()
    for clause in change.assessment.findings[0].clauses:
        column = population.columns[clause.column]
        subjects |= {(column.name, one) for one in (levels_of(column, clause) if clause.operator == "in" else [None])}
    return frozenset(subjects)
