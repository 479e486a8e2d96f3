"""The dips, drops and jumps of a run, with no window given."""

import math
from typing import Literal, NamedTuple

import numpy as np

from metrana.explain.stats.bends import is_a_bend
from metrana.explain.stats.forecasts import deviation
from metrana.explain.stats.periods import SMALLEST_BUCKET
from metrana.explain.stats.population import Ints, Population, time_buckets
from metrana.explain.stats.screening import shortlist
from metrana.explain.stats.slides import deepest_slide
from metrana.explain.stats.verdicts import FEWEST_FOR_NOTHING, Assessment, assess, periods_of

SEARCH_ALPHA = 0.01  # well below the 5% of false alarms that are promised, since no run quite follows the model
_ROUGH = 20  # times the `alpha`, for a first look at a window
MOST_CHANGES = 20
FEWEST_EPISODES = 100  # of a run that is searched


class Change(NamedTuple):
    first: int
    last: int
    is_lasting: bool
    assessment: Assessment

    @property
    def kind(self) -> Literal["dip", "drop", "spike", "jump"]:
        if self.assessment.direction < 0:
            return "drop" if self.is_lasting else "dip"
        return "jump" if self.is_lasting else "spike"

    @property
    def is_gradual(self) -> bool:
        """Whether it is measured from the curve's peak, and not from its trend."""
        return self.assessment.periods is not None and not self.assessment.periods.trend

    @property
    def prominence(self) -> float:
        """Its evidence as a normal score, halved for a rise, which is seldom what one is looking for."""
        return math.sqrt(max(-2 * self.assessment.log_p, 0)) * (1 if self.assessment.direction < 0 else 0.5)


class Search(NamedTuple):
    changes: list[Change]  # in order of time
    log_windows: float | None  # None if there was too little to search

    def usable_for(self, population: Population, first: int) -> Ints:
        """The rows that show what was usual at RL step `first`: none within a change, or before a lasting one."""
        usable = np.ones(len(population.step), dtype=bool)
        for change in self.changes:
            if change.is_lasting and change.last < first:
                usable &= population.step >= change.first
            else:
                usable &= (population.step < change.first) | (population.step > min(change.last, first - 1))
        return np.flatnonzero(usable)


def search(population: Population, *, most_findings: int = 3, alpha: float = SEARCH_ALPHA) -> Search:
    everything = np.arange(len(population.step))
    if len(everything) < FEWEST_EPISODES:
        return Search([], None)
    changes: list[Change] = []
    pending, log_windows = [everything], None
    while pending and len(changes) < MOST_CHANGES:
        rows = pending.pop()
        windows, searched = shortlist(population, rows)
        if not searched:
            continue
        log_windows = log_windows or math.log(searched)
        found = _confirmed(population, rows, windows, most_findings, log_windows, alpha)
        if not found:
            continue
        found = [one for one in found if not any(_only_ends(population, rows, one, other) for other in found)]
        # Falls first: the end of a long dip looks like a jump until the dip is set aside.
        change = max(found, key=lambda one: (one.assessment.direction < 0, one.prominence))
        if not any(
            change.first <= known.first <= change.first + (change.last - change.first) // 20 for known in changes
        ):
            changes.append(change)
        steps = population.step[rows]
        # Apart, since learning goes on during a dip, and the two sides joined would show a jump.
        pending += [
            rows[steps < change.first],
            rows[steps >= change.first if change.is_lasting else steps > change.last],
        ]
    if log_windows and len(changes) < MOST_CHANGES:
        changes += _slide(population, changes, most_findings, alpha)
    return Search(sorted(changes, key=lambda change: change.first), log_windows)


def _only_ends(population: Population, rows: Ints, fall: Change, spike: Change) -> bool:
    """The end of a short spike looks like a fall, until the spike is taken out of the history."""
    steps, length = population.step[rows], spike.last - spike.first + 1
    if fall.assessment.direction > 0 or spike.kind != "spike" or 3 * length > spike.first - steps[0]:
        return False
    if fall.first <= spike.first or abs(fall.first - spike.last - 1) > length // 4:
        return False
    usable = rows[(steps < spike.first) | (steps >= fall.first)]
    again = assess(periods_of(population, usable, fall.first, min(fall.last, fall.first + length)), most=1)
    return not (again.has_changed and again.direction < 0)


def _confirmed(
    population: Population, rows: Ints, windows: list[tuple[int, int]], most: int, log_windows: float, alpha: float
) -> list[Change]:
    found: list[Change] = []
    tried = set()
    for first, last in windows:
        if any(min(last, one.last) - max(first, one.first) + 1 > (last - first + 1) / 2 for one in found):
            continue
        # The window is only roughly right, so at first it need not make up for having been picked.
        rough = assess(periods_of(population, rows, first, last), most=1, alpha=_ROUGH * alpha)
        if not rough.has_changed:
            continue
        begin, end, is_lasting = _extent(population, rows, rough)
        # The further a line is extended the less it says, so a long change may be clear only near its start.
        reach = 2 * begin - int(population.step[rows[0]])
        for window in dict.fromkeys([(begin, min(end, reach)), (begin, min(end, max(last, begin)))]):
            if window in tried:
                continue
            tried.add(window)
            exact = assess(periods_of(population, rows, *window), most=most, log_windows=log_windows, alpha=alpha)
            if exact.has_changed and exact.direction == rough.direction and not is_a_bend(exact):
                found.append(Change(begin, end, is_lasting, exact))
                break
    return found


def _slide(population: Population, known: list[Change], most: int, alpha: float) -> list[Change]:
    """A slow fall that none of the known changes accounts for, if there is one."""
    usable = np.ones(len(population.step), dtype=bool)
    for change in known:
        usable[population.between(change.first, change.last)] &= change.is_lasting
    rows = np.flatnonzero(usable)
    if (periods := deepest_slide(population, rows)) is None:
        return []
    peak, (first, last) = population.step[periods.history[0]], population.step[periods.window[[0, -1]]].tolist()
    if any(change.kind == "drop" and peak <= change.first <= last for change in known):
        return []
    found = assess(periods, most=most, alpha=alpha)  # its depth has made up for the choice of the window
    is_lasting = bool(periods.window[-1] == rows[-1])
    return [Change(first, last, is_lasting, found)] if found.has_changed and found.direction < 0 else []


def _extent(population: Population, usable: Ints, found: Assessment) -> tuple[int, int, bool]:
    """The RL steps in which the change was nearer to being there than not, and whether they reach the end."""
    assert found.periods is not None
    history, window = found.periods.history, found.periods.window
    later = usable[np.searchsorted(usable, window[-1]) + 1 :]
    before, within, after = (time_buckets(population.step[part], SMALLEST_BUCKET) for part in (history, window, later))
    start = int(before[-1]) + 1
    end = start + int(within[-1]) + 1
    rows, bucket = np.concatenate([history, window, later]), np.concatenate([before, within + start, after + end])
    statistic = found.statistic(rows, bucket, start)
    for _ in range(2):
        moved = deviation(statistic.part(0, end), start)
        if not moved.error:
            break
        expected = moved.forecast.at(np.minimum(statistic.x, statistic.x[end - 1]))
        evidence = np.append(
            0, np.cumsum((statistic.total - statistic.weight * expected) / moved.error - statistic.weight / 2)
        )
        earliest = max(start - 3 * (end - start), start // 2, 1)
        # Of equal edges, the innermost: buckets without the slice say nothing.
        start = end - 1 - int(evidence[earliest:end][::-1].argmin())
        end = start + 1 + int(evidence[start + 1 :].argmax())
        # A tail too small to show a recovery is no recovery.
        tail = statistic.part(end)
        if len(tail.x) and evidence[end] - evidence[-1] < 2 * tail.unit_variance / moved.error**2 + 1e-9:
            end = len(statistic.x)
    edges = np.searchsorted(bucket, [start, end])
    return int(population.step[rows[edges[0]]]), int(population.step[rows[edges[1] - 1]]), end == len(statistic.x)


def assess_range(
    population: Population, first: int, last: int, *, most_findings: int = 3, searched: Search | None = None
) -> tuple[Assessment, Change | None]:
    """The verdict on a given window. If only a part of it changed, the verdict on that part, with the change.

    `searched` saves searching the population again.
    """
    everything = np.arange(len(population.step))
    found = assess(periods_of(population, everything, first, last), most=most_findings)
    if found.has_changed or len(population.between(first, last)) < FEWEST_FOR_NOTHING:
        return found, None
    # An earlier dip, or the start of this one, may have made the history look wild.
    searched = searched or search(population, most_findings=most_findings)
    if any(change.first < first for change in searched.changes):
        again = assess(periods_of(population, searched.usable_for(population, first), first, last), most=most_findings)
        if again.has_changed and again.direction < 0:
            return again, None
    begun = (one for one in searched.changes if one.first <= last)
    within = [one for one in begun if first <= (one.last if one.is_gradual else one.first)]
    if change := max(within, key=lambda one: one.prominence, default=None):
        return change.assessment, change
    return found, None
