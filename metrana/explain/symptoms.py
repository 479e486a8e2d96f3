"""What else moved around a change. These may be its effects or its causes, so they stand beside the findings."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from metrana.explain import run_series, wording
from metrana.explain.explanation import Symptom
from metrana.explain.facts import Movement, Span
from metrana.explain.measuring import Group, Measurer
from metrana.explain.stats.forecasts import log_p
from metrana.explain.stats.level_shifts import is_counter
from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import Floats
from metrana.read.catalog import StoredSeries
from metrana.read.scope import Scope, StoredRun

_ALPHA = 0.01  # for all the results together
# More lines would bury the finding. A learner's series tend to move together, so a few more of them are shown.
_MOST_OF_A_KIND, _MOST_RUN_SERIES = 3, 5
_MOST_EPISODES = 0.5  # the share that must have moved across a threshold, for an attribute to have changed "for most"
_ATTRIBUTE_SCORE = 5  # high, since every attribute is tried with no correction
# A run-level change is shown if it began this many RL steps before the explained one, or this part of the run so far.
# Looking further back finds slower causes, and more coincidences.
_LOOK_BACK, _LOOK_BACK_PART = 20, 0.25
# A trainer's own averages of return, length and success would only repeat the news, as would its series on a second
# axis. Its timings are about the machine.
_ECHO = re.compile(
    r"(ep|episode|mean)_(rew|return|len)|mean_episode|hist_stats|success_rate|^by_timestep/", re.IGNORECASE
)
_TIMING = re.compile(
    r"(^|[/_.])(time|timers?|timing|perf|system|fps|sps|throughput|elapsed|timestamp|duration|ms|secs?|seconds?)($|[/_.])",
    re.IGNORECASE,
)


def of_results(
    measurer: Measurer, periods: Periods, results: Iterable[tuple[str, Floats]], group: Group, baseline: Span, at: Span
) -> Iterator[Symptom]:
    """Other results of the same episodes, such as their length."""
    tested = []
    for result in results:
        deviation = periods.test_mean(result[1][periods.rows], group.inside[periods.rows])
        tested.append((deviation, Movement(measurer.mean(group, baseline, result), measurer.mean(group, at, result))))
    tested.sort(key=lambda pair: (pair[1].after.quantity != "episode_length", -abs(pair[0].z)))
    # One that only levelled off has left its trend, but has not moved.
    moved = [
        pair for pair in tested if log_p(pair[0].z) < math.log(_ALPHA / len(tested)) and pair[1].change * pair[0].z > 0
    ]
    for deviation, mean in moved[:_MOST_OF_A_KIND]:
        yield Symptom.of("episode", mean.after.quantity, mean, deviation.expected, wording.result_moved(mean))


def of_attributes(measurer: Measurer, periods: Periods, baseline: Span, at: Span) -> Iterator[Symptom]:
    """Attributes that changed for most episodes at once, and so have no other episodes to be compared with."""
    population, index = measurer.population, measurer.population.clause_index
    if not index.clauses:
        return
    before, now = (index.sums(index.bins[:, rows]) / len(rows) for rows in (periods.history, periods.window))
    found = []
    for place in index.searched:
        candidates, column = np.flatnonzero(index.column == place), population.columns[place]
        best = candidates[(now - before)[candidates].argmax()]
        if now[best] - before[best] < _MOST_EPISODES or column.source == "label":
            continue
        if column.levels is None:
            deviation, of = periods.test_mean(column.values[periods.rows]), (f"attr({column.name})", column.values)
            moved = Movement(measurer.mean(measurer.everyone, baseline, of), measurer.mean(measurer.everyone, at, of))
        else:
            group = measurer.in_slice((index.clauses[best],))
            deviation = periods.test_share(group.inside[periods.rows])
            moved = Movement(measurer.share(group, baseline), measurer.share(group, at))
        is_clock = column.levels is None and is_counter(
            np.bincount(periods.bucket, column.values[periods.rows]) / np.bincount(periods.bucket)
        )
        if abs(deviation.z) > _ATTRIBUTE_SCORE and moved.change * deviation.z > 0 and not is_clock:
            found.append(
                Symptom.of("attribute", column.name, moved, deviation.expected, wording.attribute_moved(moved))
            )
    yield from found[:_MOST_OF_A_KIND]


def of_run_series(
    scope: Scope, run: StoredRun, at: Span, since: int, *, but: StoredSeries | None = None
) -> Iterator[Symptom]:
    """Run-level series, such as a loss, that changed shortly before the RL step `since` or up to the end of `at`.

    Each is dated by its own change, and they come in order of time.
    """
    wanted = [
        one
        for one in run_series.all_of(scope, run)
        if one != but and not _ECHO.search(one.identity.metric) and not _TIMING.search(one.identity.metric)
    ]
    earliest, found = since - max(_LOOK_BACK, _LOOK_BACK_PART * since), []
    for curve in run_series.read(scope, run, wanted):
        if curve.axis == "RL step" and not is_counter(curve.means):
            # One step past the end, since an update's figures may be logged with the next step.
            near = [shift for shift in curve.shifts() if earliest <= curve.steps[shift.start] <= at[1] + 1]
            if near:
                found.append((curve, max(near, key=lambda shift: shift.score)))
    strongest = sorted(found, key=lambda pair: -pair[1].score)[:_MOST_RUN_SERIES]
    for curve, shift in sorted(strongest, key=lambda pair: pair[0].steps[pair[1].start]):
        mean = curve.movement(shift)
        text = wording.series_moved(mean, curve.extreme(shift), onset=at[0])
        yield Symptom.of("run", curve.name, mean, mean.before.value, text)


def of_non_finite(scope: Scope, run: StoredRun, at: Span | None) -> Iterator[Symptom]:
    """The first NaN or infinite value of a series that had none until about then; failing that, of the run."""
    points = run_series.first_non_finite_points(scope, run)
    if at:
        points = [point for point in points if point["rl_step"] <= at[1]]
        points = [point for point in points if point["rl_step"] >= 2 * at[0] - at[1] - 1] or points
    for point in points[:1]:
        text = wording.first_non_finite(point)
        yield Symptom("non_finite", point["series"], math.nan, point["value"], text, math.nan, point["rl_step"])
