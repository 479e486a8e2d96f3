"""`QueryClient.explain` and `QueryClient.find_changes`, each on one snapshot."""

import math
from typing import Any

import numpy as np
import pandas as pd

from metrana.explain import wording
from metrana.explain.columns import described
from metrana.explain.explanation import Explanation, frame_of
from metrana.explain.reporting import Report, name_of, without_window
from metrana.explain.source import Sample, Source, Span
from metrana.explain.stats import changes, verdicts
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import BLOCKS, FEWEST_BUCKETS
from metrana.explain.stats.periods import Periods
from metrana.model.errors import EmptyResultWarning, NonFiniteWarning, QueryValueError
from metrana.model.limits import MAX_POSITION
from metrana.read import checks
from metrana.read.scope import Scope
from metrana.read.timeline import RLStep, RLStepRange

MOST_FINDINGS = 20
FEWEST_EPISODES_READ = 1000
WHOLE_RUN = (0, MAX_POSITION)
_CHANGE_COLUMNS = {
    "kind": str,
    "from_rl_step": int,
    "to_rl_step": int,
    "verdict": str,
    "expected": float,
    "after": float,
    "condition": str,
    "series": str,
    "p_value": float,
    "score": float,
    "text": str,
}


def find_changes(scope: Scope, run: str, series: object, filter: object, max_episodes: object) -> pd.DataFrame:
    most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
    source = Source(scope, run, series, filter)
    sample = source.read([WHOLE_RUN], most)
    found = changes.search(sample.population, most_findings=1)
    if found.log_windows is None:
        scope.warn(EmptyResultWarning, _too_few_to_search(source, sample))
    if count := len(sample.non_finite_steps):
        left_out = f"{wording.counted(count, 'episode')} whose {name_of(source)} is NaN or infinite"
        scope.warn(
            NonFiniteWarning, f"the search left out {left_out}, the first in RL step {sample.non_finite_steps[0]}"
        )
    frame = frame_of(_CHANGE_COLUMNS, [_row(source, sample, change) for change in found.changes])
    frame.attrs.update(series=source.selector.render(), sampled=sample.fraction, episodes=len(sample.values))
    return frame


def _row(source: Source, sample: Sample, change: Change) -> dict[str, Any]:
    report, findings = Report(source, sample, change.assessment), change.assessment.findings
    clauses = findings[0].clauses if findings else ()
    condition, selector = described(sample.population, clauses, source.selector)
    where = f"Look at {report.who(clauses)}." if findings else "It changed everywhere."
    return {
        "kind": change.kind,
        "from_rl_step": change.first,
        "to_rl_step": change.last,
        "verdict": change.assessment.verdict,
        "expected": report.expected,
        "after": report.after,
        "condition": condition,
        "series": selector.render(),
        "p_value": math.exp(change.assessment.log_p),
        "score": change.prominence,
        "text": f"{report.headline(is_lasting=change.is_lasting)} {where}",
    }


def explain(
    scope: Scope,
    run: str,
    series: object,
    at: object,
    baseline: object,
    filter: object,
    max_findings: object,
    max_episodes: object,
) -> Explanation:
    window, history = _span(at, "at"), _span(baseline, "baseline")
    findings = checks.integer(max_findings, "max_findings", 1, MOST_FINDINGS)
    most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
    source = Source(scope, run, series, filter)
    if window is None:
        return _of_whole_run(source, history, findings, most)
    steps, _ = source.counts
    if window[1] == MAX_POSITION:
        window = window[0], max(window[0], int(steps.max(initial=0)))
    return (
        _of_window(source, window, findings, most)
        if history is None
        else _between(source, window, history, findings, most)
    )


def _span(given: object, what: str) -> Span | None:
    if given is None:
        return None
    if not isinstance(given, RLStepRange | RLStep):
        raise checks.wrong_type(what, "an RLStepRange", given)
    first, last = given._ends
    return first or 0, MAX_POSITION if last is None else last


def _of_whole_run(source: Source, baseline: Span | None, findings: int, most: int) -> Explanation:
    sample = source.read([WHOLE_RUN], most)
    found = changes.search(sample.population, most_findings=findings)
    if found.log_windows is None:
        return without_window(source, sample, "too_little_data", [_too_few_to_search(source, sample)], None)
    if not found.changes:
        size, when = wording.counted(len(sample.values), "episode"), wording.steps(*sample.population.step[[0, -1]])
        sentence = (
            f"Nothing stands out: {name_of(source)} has no dip, drop or jump beyond its noise ({size} in {when})."
        )
        return without_window(source, sample, "nothing", [sentence], None)
    change = max(found.changes, key=lambda one: one.prominence)
    report = Report(source, sample, change.assessment)
    if baseline is not None:
        return _between(source, report.at, baseline, findings, most)
    if sample.fraction < 1 and not change.is_gradual:
        closer = source.read([_surroundings(source, report.at)], most)
        # No further back than before: an earlier change may lie there.
        usable = closer.population.between(int(sample.population.step[report.periods.history[0]]), MAX_POSITION)
        periods = verdicts.periods_of(closer.population, usable, *report.at)
        assessment = verdicts.assess(periods, most=findings, log_windows=found.log_windows)
        if assessment.has_changed:
            report = Report(source, closer, assessment)
    others = [f"a {one.kind} in {wording.steps(one.first, one.last)}" for one in found.changes if one is not change]
    notes = [f"The run also has {wording.listed(others)}."] if others else []
    if not change.is_lasting and change.last > report.at[1]:
        notes.insert(0, f"The change lasted until RL step {change.last}.")
    return report.explanation(is_lasting=change.is_lasting, notes=[*_slowness(change, sample), *notes])


def _slowness(change: Change, sample: Sample) -> list[str]:
    if change.assessment.periods is None or not change.is_gradual:
        return []
    peak = wording.steps(*sample.population.step[change.assessment.periods.history[[0, -1]]])
    return [f"The fall was gradual, so it is measured from the peak in {peak}."]


def _of_window(source: Source, window: Span, findings: int, most: int) -> Explanation:
    sample = source.read([_surroundings(source, window)], most)
    assessment, change = changes.assess_range(sample.population, *window, most_findings=findings)
    if change is not None:
        asked = f"You asked about {wording.steps(*window)}."
        note = f"{asked} The change shows in the steps above, not in that whole range."
        return Report(source, sample, assessment).explanation(notes=_slowness(change, sample) or [note])
    if assessment.periods is not None:
        return Report(source, sample, assessment, window).explanation()
    size, when = len(sample.population.between(*window)), wording.steps(*window)
    sentence = f"Too little data: {wording.counted(size, 'episode')} with {name_of(source)} ended in {when}."
    if size >= verdicts.FEWEST_IN_SLICE:
        sentence = (
            f"Too little data before {when} to know what is usual: that takes {verdicts.FEWEST_IN_HISTORY * 2} "
            f"episodes in {FEWEST_BUCKETS} RL steps, or a baseline of your choice."
        )
    return without_window(source, sample, "too_little_data", [sentence], window)


def _between(source: Source, window: Span, baseline: Span, findings: int, most: int) -> Explanation:
    if baseline[1] == MAX_POSITION:
        last = window[0] - 1 if baseline[0] < window[0] else int(source.counts[0].max(initial=0))
        baseline = baseline[0], max(baseline[0], last)
    if baseline[0] <= window[1] and window[0] <= baseline[1]:
        raise QueryValueError(
            f"the baseline, {wording.steps(*baseline)}, overlaps {wording.steps(*window)}, to be explained"
        )
    after = window[1] + 1, min(window[1] + max(window[1] - window[0] + 1, 3), MAX_POSITION)
    is_recent = 0 < window[0] - baseline[1] <= (baseline[1] - baseline[0]) / 2 + 1
    sample = source.read([baseline, window, *([after] if is_recent else [])], most)
    population = sample.population
    history, now = population.between(*baseline), population.between(*window)
    if len(history) < verdicts.FEWEST_IN_HISTORY or len(now) < verdicts.FEWEST_IN_SLICE:
        sizes = (
            f"{wording.counted(len(now), 'episode')} in {wording.steps(*window)}, and {len(history):,} in the baseline"
        )
        return without_window(source, sample, "too_little_data", [f"Too little data: {sizes}."], window, baseline)
    periods = Periods(population, history, now, population.between(*after), trend=is_recent)
    notes = []
    if not is_recent or periods.start < FEWEST_BUCKETS:
        periods = Periods(population, history, now, now[:0], trend=False)
        notes = ["The baseline is too short or too far off to give a trend, so plain learning counts as a change."]
    assessment = verdicts.assess(periods, most=findings)
    return Report(source, sample, assessment, window, baseline).explanation(
        notes=notes if assessment.has_changed else ()
    )


def _surroundings(source: Source, window: Span) -> Span:
    """The RL steps that the verdict on a window can need: its history, and a little of what follows."""
    steps, counts = source.counts
    ended = np.append(0, np.cumsum(counts))
    begin, end = int(np.searchsorted(steps, window[0])), int(np.searchsorted(steps, window[1], side="right"))
    size, width = int(ended[end] - ended[begin]), window[1] - window[0] + 1
    by_count = int(np.searchsorted(ended, ended[begin] - verdicts.most_history(size), side="right")) - 1
    first = min(int(steps[max(by_count, 0)]) if begin else window[0], window[0] - BLOCKS)
    return max(first, 0), min(window[1] + max(2 * width, 10), MAX_POSITION)


def _too_few_to_search(source: Source, sample: Sample) -> str:
    size, steps = len(sample.values), len(np.unique(sample.population.step))
    passing = " that pass the filter" if source.filter is not None else ""
    return (
        f"Too little data: {name_of(source)} has {wording.counted(size, 'episode')}{passing} in "
        f"{wording.counted(steps, 'RL step')}, and a search takes {changes.FEWEST_EPISODES} in {FEWEST_BUCKETS + 1}."
    )
