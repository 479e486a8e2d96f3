"""The dips, drops and jumps of a run, each listed once, and the verdict on a given range in their light."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import FEWEST_BUCKETS, Statistic, deviation
from metrana.explain.stats.gradual import deepest_decline, is_only_a_plateau, is_only_curvature
from metrana.explain.stats.periods import SMALLEST_BUCKET
from metrana.explain.stats.population import Ints, Population, centred, time_buckets
from metrana.explain.stats.screening import shortlist
from metrana.explain.stats.verdicts import (
    FEWEST_FOR_NOTHING,
    Assessment,
    assess,
    periods_of,
    remeasured,
    without_cause,
)

SEARCH_ALPHA = 0.01  # well below the 5% of false alarms that are promised, since no run quite follows the model
# Times `alpha`, for the first test of a shortlisted window. More costs time; less loses windows that are a bit off.
_FIRST_TEST = 20
# A bucket beside a change is a part of it if it shows a fifth of the change, with this score. Lower figures would let
# noise widen a change; with higher ones, its first and last RL steps count as usual, or as changes of their own.
_FRINGE, _FRINGE_SCORE = 0.2, 4.0
# A slice with a smaller share of the episodes is narrow, as are the few prompts that a healthy policy forgets. With a
# higher figure, more real faults would be listed below a fainter change of all episodes.
_NARROW = 0.03
MOST_CHANGES = 20
FEWEST_EPISODES = 100  # of a run that is searched

ChangeKind = Literal["dip", "drop", "spike", "jump"]


def kind_of(direction: float, is_lasting: bool) -> ChangeKind:
    if direction < 0:
        return "drop" if is_lasting else "dip"
    return "jump" if is_lasting else "spike"


class Change(NamedTuple):
    """`assessment` is of exactly the RL steps `first` to `last`. A lasting change reaches the last episode."""

    first: int
    last: int
    is_lasting: bool
    assessment: Assessment

    @property
    def direction(self) -> float:
        return self.assessment.direction

    @property
    def kind(self) -> ChangeKind:
        return kind_of(self.direction, self.is_lasting)

    @property
    def is_gradual(self) -> bool:
        """Whether it is measured from the curve's peak, and not from its trend."""
        return self.assessment.periods is not None and not self.assessment.periods.trend

    @property
    def is_narrow(self) -> bool:
        findings = self.assessment.findings
        return bool(findings) and all(one.kind == "rate" and one.expected_share < _NARROW for one in findings)

    @property
    def prominence(self) -> float:
        """Its evidence as a normal score, halved for a rise and for a narrow slice, which matter less often."""
        return math.sqrt(max(-2 * self.assessment.log_p, 0)) / 2 ** ((self.direction >= 0) + self.is_narrow)


class Search(NamedTuple):
    changes: list[Change]  # in order of time
    log_windows: float | None  # the logarithm of the number of windows; None if there was too little to search


class _Settings(NamedTuple):
    most_findings: int
    log_windows: float
    alpha: float

    def assess(self, population: Population, usable: Ints, first: int, last: int) -> Assessment:
        periods = periods_of(population, usable, first, last)
        return assess(periods, most=self.most_findings, log_windows=self.log_windows, alpha=self.alpha)


def search(population: Population, *, most_findings: int = 3, alpha: float = SEARCH_ALPHA) -> Search:
    """Binary segmentation: finds the most marked change, and then searches the RL steps on each side of it."""
    if len(population.step) < FEWEST_EPISODES:
        return Search([], None)
    changes: list[Change] = []
    pending, settings = [np.arange(len(population.step))], None
    while pending and len(changes) < MOST_CHANGES:
        rows = pending.pop()
        windows, searched = shortlist(population, rows)
        if not searched:
            continue
        settings = settings or _Settings(most_findings, math.log(searched), alpha)
        found = _confirmed(population, rows, windows, settings)
        found = [one for one in found if not any(_is_end_of(population, other, one) for other in found)]
        if not found:
            continue
        # Falls first: the end of a long dip looks like a jump until the dip is set aside.
        change = max(found, key=lambda one: (one.direction < 0, one.prominence))
        changes.append(change)
        # Each side apart, since learning goes on during a dip, and the two sides joined would show a jump.
        steps = population.step[rows]
        later = steps >= change.first if change.last == steps[-1] else steps > change.last
        pending += [rows[steps < change.first], rows[later]]
    if settings is None:
        return Search([], None)
    changes = _each_event_once(population, changes, settings)
    if len(changes) < MOST_CHANGES:
        changes += _slow_decline(population, changes, settings)
    return Search(sorted(changes, key=lambda change: change.first), settings.log_windows)


def rows_outside(population: Population, changes: Iterable[Change], until: float = math.inf) -> Ints:
    """The rows that are in none of these changes, and all rows from the RL step `until` on."""
    usable = np.ones(len(population.step), dtype=bool)
    for change in changes:
        usable[population.between(change.first, change.last)] = False
    return np.flatnonzero(usable | (population.step >= until))


def _confirmed(population: Population, rows: Ints, windows: list[tuple[int, int]], settings: _Settings) -> list[Change]:
    """The changes that these shortlisted windows lead to."""
    found: list[Change] = []
    tried, starts_of_falls = set(), []
    for first, last in windows:
        # A long change of a narrow slice may have a brief one of other episodes within it.
        alike = [one for one in found if not one.is_narrow or one.last - one.first <= 2 * (last - first)]
        if any(min(last, one.last) - max(first, one.first) + 1 > (last - first + 1) / 2 for one in alike):
            continue
        # The window is only roughly right, so its first test is not corrected for having picked it.
        rough = assess(periods_of(population, rows, first, last), most=1, alpha=_FIRST_TEST * settings.alpha)
        if not rough.has_changed:
            continue
        starts_of_falls += [first] * (rough.direction < 0)
        begin, end = _extent(population, rows, rough)
        # The further a line is extended the less it says, so a long change may be significant only near its start.
        reach = 2 * begin - int(population.step[rows[0]])
        for window in dict.fromkeys([(begin, min(end, reach)), (begin, min(end, max(last, begin)))]):
            if window in tried:
                continue
            tried.add(window)
            exact = settings.assess(population, rows, *window)
            if exact.has_changed and exact.direction == rough.direction and not is_only_curvature(exact):
                change = Change(*window, bool(window[1] == population.step[-1]), exact)
                change = _extended(population, rows, change, begin, end, settings)
                found += [] if is_only_a_plateau(change.assessment) else [change]
                break
    for rise in [one for one in found if one.direction > 0]:
        found += _dip_before(population, rows, rise, starts_of_falls, found, settings)
    return found


def _dip_before(
    population: Population, rows: Ints, rise: Change, starts: list[int], known: list[Change], settings: _Settings
) -> list[Change]:
    """The dip that this rise is the end of, if one of these RL steps begins one and it is not known yet.

    On a steep curve the end of a dip is plainer than its start. The rise gives one edge, so fewer windows compete.
    """
    if any(one.direction < 0 and one.first < rise.first <= one.last + 1 + _length(one) for one in known):
        return []
    with_one_edge = settings._replace(log_windows=settings.log_windows / 2)
    for first in sorted(set(starts), reverse=True):
        if 0 < 3 * (rise.first - first) <= first - population.step[rows[0]]:
            dip = Change(first, rise.first - 1, False, with_one_edge.assess(population, rows, first, rise.first - 1))
            if dip.assessment.has_changed and dip.direction < 0 and _is_end_of(population, dip, rise):
                return [dip]
    return []


def _extended(population: Population, usable: Ints, part: Change, first: int, last: int, settings: _Settings) -> Change:
    """A change that was established in a part of these RL steps, assessed in all of them if it shows there."""
    if (first, last) == (part.first, part.last) or not (periods := periods_of(population, usable, first, last)):
        return part
    known = part.assessment
    whole = settings.assess(population, usable, first, last)
    # More episodes give a better slice. But a long window may also turn up another one, which only learns more slowly.
    is_same_slice = not known.findings or (whole.findings and _overlap(population, periods.window, whole, known) > 0.5)
    if not (whole.has_changed and whole.direction == part.direction and is_same_slice):
        whole = remeasured(periods, known.findings, known.log_p)
    if whole.direction != part.direction:
        return part
    return Change(first, last, bool(last == population.step[-1]), whole._replace(log_p=min(whole.log_p, known.log_p)))


def _overlap(population: Population, rows: Ints, one: Assessment, other: Assessment) -> float:
    """The share of the smaller of two first slices that is in the larger. A change without a slice contains any."""
    first, second = (population.holds(found.clauses, rows) for found in (one, other))
    return float((first & second).sum() / max(min(first.sum(), second.sum()), 1))


def _each_event_once(population: Population, changes: list[Change], settings: _Settings) -> list[Change]:
    """Joins the stages of one change, and drops the changes that are only the end of another."""
    events: list[Change] = []
    for change in sorted(changes, key=lambda one: one.first):
        if events:
            events[-1] = _cut_short(population, events[-1], change, settings)
        if events and _continues(population, events[-1], change):
            earlier = events.pop()
            stronger = max(earlier, change, key=lambda one: one.prominence)
            usable = rows_outside(population, [one for one in events if one.last < earlier.first])
            events.append(
                _extended(population, usable, stronger, earlier.first, max(earlier.last, change.last), settings)
            )
        elif not any(_is_end_of(population, earlier, change) for earlier in events):
            events.append(change)
    return [one for one in events if not any(_is_learning_lost_in(population, one, other) for other in events)]


def _is_learning_lost_in(population: Population, rise: Change, fall: Change) -> bool:
    """Whether a rise would be listed as a spike only because this fall took away what the run had learnt."""
    ends_it = fall.direction < 0 and abs(fall.first - rise.last - 1) <= _length(rise) // 4
    return rise.kind == "spike" and ends_it and not _is_brief(population, rise)


def _cut_short(population: Population, rise: Change, fall: Change, settings: _Settings) -> Change:
    """A rise as the spike that it was, if this fall soon undid it for good. Otherwise the rise as it is.

    On a steep curve a statistic stays above its old forecast by learning alone, so a spike can seem to last.
    """
    spike = rise._replace(last=fall.first - 1, is_lasting=False)
    is_within = rise.first < fall.first <= rise.last
    if not (is_within and fall.direction < 0 < rise.direction and _is_brief(population, spike)):
        return rise
    width = max((fall.first - rise.first) // 2, 1)
    up, down, back = (
        _step_at(population, rise.assessment, edge, width) for edge in (rise.first, fall.first, fall.last + 1)
    )
    if down > -up / 2 or back > -down / 2:
        return rise
    return _extended(population, np.arange(len(population.step)), rise, spike.first, spike.last, settings)


def _step_at(population: Population, found: Assessment, edge: int, width: int) -> float:
    """How far the statistic of a change moved from the `width` RL steps before `edge` to those from it on."""
    sides = population.between(edge - width, edge - 1), population.between(edge, edge + width - 1)
    if not all(map(len, sides)):
        return 0.0
    statistic = found.statistic(np.concatenate(sides), np.repeat([0, 1], list(map(len, sides))), 1)
    return statistic.part(1).mean - statistic.part(0, 1).mean


def _continues(population: Population, earlier: Change, later: Change) -> bool:
    """Whether the same episodes moved the same way, from about the same time or with hardly a break."""
    if earlier.direction != later.direction:
        return False
    if (earlier.is_narrow or later.is_narrow) and not (earlier.assessment.findings and later.assessment.findings):
        return False
    rows = population.between(later.first, later.last)
    if later.first <= earlier.last:
        is_joined = later.first - earlier.first <= (earlier.last - earlier.first) // 20
    else:
        pause = len(population.between(earlier.last + 1, later.first - 1))
        is_short = pause <= len(population.between(earlier.first, later.last)) // 5
        # In RL steps too, and beside the first stage, since a collapse ends many short episodes and may go on for long.
        is_joined = pause <= SMALLEST_BUCKET or (is_short and later.first - earlier.last - 1 <= _length(earlier))
    return is_joined and _overlap(population, rows, earlier.assessment, later.assessment) > 0.5


def _length(change: Change) -> int:
    return change.last - change.first + 1


def _is_end_of(population: Population, earlier: Change, later: Change) -> bool:
    """The end of a dip looks like a rise, and that of a spike like a fall, until it is taken out of the history."""
    length, pause = _length(earlier), later.first - earlier.last - 1
    if earlier.direction == later.direction or later.first <= earlier.first:
        return False
    if earlier.direction < 0:
        if not -(length // 4) <= pause <= length:
            return False
    elif abs(pause) > length // 4 or not _is_brief(population, earlier):
        return False
    usable = rows_outside(population, [earlier._replace(last=later.first)], later.first)
    again = assess(periods_of(population, usable, later.first, min(later.last, later.first + length)), most=1)
    return not (again.has_changed and again.direction == later.direction)


def _slow_decline(population: Population, known: list[Change], settings: _Settings) -> list[Change]:
    """A slow decline that none of the known changes accounts for, if there is one."""
    decline = deepest_decline(population, rows_outside(population, _excursions(population, known)))
    if decline is None:
        return []
    periods = decline.periods
    peak, (first, last) = population.step[periods.history[0]], population.step[periods.window[[0, -1]]].tolist()
    if any(change.kind == "drop" and peak <= change.first <= last for change in known):
        return []
    found = assess(periods, most=settings.most_findings, alpha=settings.alpha)
    if not found.has_changed or found.direction > 0:
        # A short peak has too few buckets for the usual test, which judges the noise by the history alone.
        if decline.log_p >= math.log(settings.alpha):
            return []
        found = without_cause(periods, decline.log_p)
    return [Change(first, last, bool(last == population.step[-1]), found)]


def _excursions(population: Population, changes: list[Change]) -> list[Change]:
    """The changes that passed, and are no part of what is usual. Each is widened by a tenth, for its fading edges."""
    passed = [one for one in changes if one.kind == "dip" or (one.kind == "spike" and _is_brief(population, one))]
    margins = [(one.last - one.first + 6) // 10 for one in passed]
    return [one._replace(first=one.first - by, last=one.last + by) for one, by in zip(passed, margins, strict=True)]


def _is_brief(population: Population, rise: Change) -> bool:
    """A rise that lasted a third as long as the run before it is learning, and losing it again is a collapse."""
    return bool(3 * _length(rise) <= rise.first - population.step[0])


def _extent(population: Population, usable: Ints, found: Assessment) -> tuple[int, int]:
    """The RL steps in which the statistic was nearer to its changed level than to its forecast, by a CUSUM."""
    assert found.periods is not None
    history, window = found.periods.history, found.periods.window
    later = usable[np.searchsorted(usable, window[-1]) + 1 :]
    before, within, after = (time_buckets(population.step[part], SMALLEST_BUCKET) for part in (history, window, later))
    start = int(before[-1]) + 1
    end = start + int(within[-1]) + 1
    rows, bucket = np.concatenate([history, window, later]), np.concatenate([before, within + start, after + end])
    statistic = found.statistic(rows, bucket, start)
    if found.verdict == "unexplained" and found.periods.has_widened:
        # Learning may bring the mean back while a part of the episodes still fails. Their spread shows that.
        statistic = Statistic.of_mean(statistic.x, bucket, np.abs(centred(population.value[rows], bucket)))
    # Twice, since the first edges give a better estimate of the change's size.
    for _ in range(2):
        moved = deviation(statistic.part(0, end), start)
        if not moved.error:
            break
        expected = moved.forecast.at(np.minimum(statistic.x, statistic.x[end - 1]))
        excess = (statistic.total - statistic.weight * expected) / moved.error - statistic.weight / 2
        evidence = np.append(0, np.cumsum(excess))
        earliest = max(start - 3 * (end - start), start // 2, 1)
        # Of equally good edges, the innermost: buckets without the slice say nothing.
        start = end - 1 - int(evidence[earliest:end][::-1].argmin())
        end = start + 1 + int(evidence[start + 1 :].argmax())
        # The change lasts unless the remaining buckets are enough to show a recovery.
        tail = statistic.part(end)
        if len(tail.x) and evidence[end] - evidence[-1] < 2 * tail.unit_variance / moved.error**2 + 1e-9:
            end = len(statistic.x)
    edges = np.searchsorted(bucket, _with_fringes(statistic, start, end))
    return int(population.step[rows[edges[0]]]), int(population.step[rows[edges[1] - 1]])


def _with_fringes(statistic: Statistic, start: int, end: int) -> tuple[int, int]:
    """Adds the buckets on either side in which the change clearly had begun, or was not yet over."""
    if start <= FEWEST_BUCKETS:
        return start, end
    moved, usual = deviation(statistic.part(0, end), start), statistic.part(0, start)
    weight = np.maximum(statistic.weight, 1e-9)
    expected = moved.forecast.at(np.minimum(statistic.x, statistic.x[end - 1]))
    excess = (statistic.total / weight - expected) * np.sign(moved.error)
    noise = np.sqrt(usual.unit_variance / weight)
    is_fringe = excess > np.maximum(_FRINGE * abs(moved.error), _FRINGE_SCORE * noise)
    # At most half the change's length. One that still clearly shows in the last bucket has not passed.
    reach = (end - start + 1) // 2
    earlier, later = is_fringe[max(start - reach, FEWEST_BUCKETS) : start][::-1], is_fringe[end : end + reach]
    return start - int(np.cumprod(earlier).sum()), end + int(np.cumprod(later).sum())


def assess_range(
    population: Population, searched: Search, first: int, last: int, *, most_findings: int = 3
) -> tuple[Assessment, Change | None]:
    """The verdict on the RL steps `first` to `last`, and the run's change if the verdict is that change's.

    It is if the range is exactly the change's, or if a change within the range does not show in the range as a whole.
    """
    for change in searched.changes:
        if (change.first, change.last) == (first, last):
            return change.assessment, change
    begun = [change for change in searched.changes if change.first < first]
    # Against a history with a dip in it, the recovery would look like a change with a cause.
    passed = _excursions(population, begun)
    found = assess(periods_of(population, rows_outside(population, passed, first), first, last), most=most_findings)
    if found.has_changed or len(population.between(first, last)) < FEWEST_FOR_NOTHING:
        return found, None
    # Within a drop nothing may be new, but the range is still below what came before the drop.
    if drops := [change for change in begun if change.kind == "drop"]:
        usable = rows_outside(population, passed + drops, first)
        again = assess(periods_of(population, usable, first, last), most=most_findings)
        if again.has_changed and again.direction < 0:
            return again, None
    within = [
        one for one in searched.changes if one.first <= last and first <= (one.last if one.is_gradual else one.first)
    ]
    if marked := max(within, key=lambda one: one.prominence, default=None):
        return marked.assessment, marked
    return found, None
