"""What else moved in a window. These are outcomes, so they are reported beside the findings and never as one."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from metrana.explain import wording
from metrana.explain.columns import described
from metrana.explain.source import Source, Span
from metrana.explain.stats.forecasts import FEWEST_BUCKETS, Deviation, Statistic, deviation, log_p
from metrana.explain.stats.periods import NEGLIGIBLE, Periods
from metrana.explain.stats.population import Floats, Mask
from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.read.catalog import stored_series
from metrana.read.frames import run_series_frames
from metrana.read.sql import info, run_series
from metrana.read.timeline import StepRange
from metrana.read.within.non_finite_traces import non_finite_with_traces
from metrana.store import tables

_ALPHA = 0.01
_MOST_OF_A_KIND = 3
_NON_FINITE_READ = 1000
# A trainer's own averages of return and length would only repeat the news.
_ECHO = re.compile(r"(ep|episode|mean)_(rew|return|len)|mean_episode|hist_stats", re.IGNORECASE)


class Symptom(NamedTuple):
    kind: str
    name: str
    expected: float
    after: float
    text: str


def _clearest(moved: Mapping[str, Deviation]) -> list[tuple[str, Deviation]]:
    clear = [(name, one) for name, one in moved.items() if log_p(one.z) < math.log(_ALPHA / len(moved))]
    return sorted(clear, key=lambda item: (item[0] != "episode_length", -abs(item[1].z)))


def of_results(periods: Periods, results: Mapping[str, Floats], inside: Mask | None) -> Iterator[Symptom]:
    """Other results of the same episodes, such as their length."""
    who = "Episodes" if inside is None else "These episodes"
    moved = {name: periods.test_mean(values, inside) for name, values in results.items()}
    for name, one in _clearest(moved)[:_MOST_OF_A_KIND]:
        after = one.expected + one.error
        if name == "episode_length":
            old, new = wording.numbers(one.expected, after)
            text = f"{who} were {'shorter' if one.error < 0 else 'longer'}: {new} steps, from {old}."
        else:
            text = f"{'The' if inside is None else 'Their'} mean {name} {wording.movement(one.expected, after)}."
        yield Symptom("episode", name, one.expected, after, text)


def of_attributes(source: Source, periods: Periods) -> Iterator[Symptom]:
    """Attributes that changed for most episodes at once, and so have no contemporaries to be compared with."""
    population, split = periods.population, periods.split
    clause_index = population.clause_index
    if not clause_index.clauses:
        return
    before, now = (
        clause_index.sums(periods.bins[:, :split]) / split,
        clause_index.sums(periods.bins[:, split:]) / len(periods.window),
    )
    found = []
    for index in clause_index.searched:
        own = np.flatnonzero(clause_index.column == index)
        place, column = own[(now - before)[own].argmax()], population.columns[index]
        if now[place] - before[place] < 0.5 or column.source == "label":
            continue
        clauses = (clause_index.clauses[place],)
        if column.levels is None:
            moved = periods.test_mean(column.values[periods.rows])
            change = f"the mean of attr({column.name}) {wording.movement(moved.expected, moved.expected + moved.error)}"
        else:
            moved = periods.test_share(periods.holds(clauses))
            shares = f"from {wording.percent(before[place])} to {wording.percent(now[place])}"
            change = f"{described(population, clauses, source.selector)[0]} went {shares} of all episodes"
        if abs(moved.z) > 5:
            after = moved.expected + moved.error
            found.append(Symptom("attribute", column.name, moved.expected, after, f"At the same time, {change}."))
    yield from found[:_MOST_OF_A_KIND]


def of_run_series(source: Source, history: Span, window: Span) -> Iterator[Symptom]:
    """Run-level series, such as a loss, that count their steps in RL steps."""
    scope, c = source.scope, tables.series.c
    series = {
        one.identity.key: one
        for one in stored_series(scope, c.run_id == source.run.id, c.scale == Scale.ML_STEP.value)
        if one.identity.metric != TOTAL_ENV_STEPS and not _ECHO.search(one.identity.metric)
    }
    if not series or history[1] >= window[0]:
        return
    frame = run_series_frames.points(
        scope, [source.run], list(series.values()), StepRange(history[0], window[1]), False
    )
    steps, moved = frame.index.get_level_values("step").to_numpy(dtype=float), {}
    for name, column in frame.items():
        values = column.to_numpy(dtype=float)
        kept = (np.abs(values) < 1e100) & ((steps <= history[1]) | (steps >= window[0]))
        x, values = steps[kept], values[kept]
        if FEWEST_BUCKETS <= (start := int(np.searchsorted(x, window[0]))) < len(x):
            negligible = NEGLIGIBLE * (values.std() + abs(values.mean())) + 1e-30
            found = deviation(Statistic(x, np.ones(len(x)), values, np.zeros(len(x))), start, negligible=negligible)
            # The latest level, since the line through a falling loss soon runs below 0.
            level = float(values[start - FEWEST_BUCKETS // 2 - 1 : start].mean())
            moved[name] = found._replace(expected=level, error=float(values[start:].mean()) - level)
    latest, shown = info.read(scope, source.run).latest_rl_step or 0, 0
    for name, one in _clearest(moved):
        # One that runs far past the last RL step counts something else, such as minibatches.
        if shown < _MOST_OF_A_KIND and run_series.extent(scope, [series[name]], None, None)[1] <= latest * 1.1 + 2:
            after, shown = one.expected + one.error, shown + 1
            text = f"At the same time, {name} {wording.movement(one.expected, after)}."
            yield Symptom("run", name, one.expected, after, text)


def of_non_finite(source: Source, window: Span | None) -> Iterator[Symptom]:
    """The first NaN or infinite value of a series that had none until about then; failing that, of the run."""
    points = non_finite_with_traces(source.scope, source.run, None, _NON_FINITE_READ).drop_duplicates("series")
    if window:
        points = points[points["rl_step"] <= window[1]]
        near = points[points["rl_step"] >= 2 * window[0] - window[1] - 1]
        points = near if len(near) else points
    for point in points[:1].to_dict("records"):
        yield Symptom("non_finite", point["series"], math.nan, point["value"], wording.non_finite(point))
