"""What happened in a run, in order: its events, and the series that changed."""

from collections.abc import Iterator

from metrana.diagnose.figures import moved, say
from metrana.diagnose.run_data import Event, RunData
from metrana.diagnose.series import Series
from metrana.explain.facts import Span
from metrana.explain.stats.level_shifts import is_counter, level_shifts

_MOST_OF_A_SERIES = 3
# Each series that is searched costs time, and some trainers log hundreds. Those with a role come first.
_MOST_SERIES = 40
_MOST_POINTS = 500  # a longer series is searched by the means of its blocks


def timeline(run: RunData) -> list[Event]:
    with_role = {one.name for filled in run.roles.values() for one in filled}
    run_level = sorted(
        (one for one in run.series.values() if one.rows is None), key=lambda one: one.name not in with_role
    )
    shifts = [event for one in run_level[:_MOST_SERIES] for event in _shifts(one)]
    # An event comes after the RL step that it is dated by.
    dated = [
        (one.rl_step, place, one) for place, part in enumerate([[*_of_return(run)], shifts, run.events]) for one in part
    ]
    return [event for *_, event in sorted(dated, key=lambda one: one[:2])]


def _event(series: Series, before: Span, after: Span) -> Event:
    old, new = series.mean(before), series.mean(after)
    text = say("{} {}.", series, moved(old, new))
    return Event(new.steps[0], "series", series.name, old.value, new.value, text)


def _shifts(series: Series) -> Iterator[Event]:
    first, last, values = series.steps, series.steps, series.values
    if len(series) > _MOST_POINTS:
        first, last, values, _ = series.blocks(1, _MOST_POINTS)
    if values.min() < values.max() and not is_counter(values):
        for shift in sorted(level_shifts(values), key=lambda one: -one.score)[:_MOST_OF_A_SERIES]:
            before, after = (first[shift.before], last[shift.start - 1]), (first[shift.start], last[shift.end - 1])
            yield _event(series, before, after)


def _of_return(run: RunData) -> Iterator[Event]:
    returns, outcome = run.signal("return"), run.outcome
    if returns is None or returns.rows is None:
        return
    yield from (_event(returns, fall.before.steps, fall.after.steps) for fall in outcome.falls)
    for change in run.changes:
        first, last = change.steps
        before = first - max(min(last - first, 3 * outcome.slack), outcome.slack), first - 1
        if len(returns.within(before)) and not any(one.began <= last and first <= one.last for one in outcome.falls):
            yield _event(returns, before, change.steps)
