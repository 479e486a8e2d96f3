"""`QueryClient.explain` and `QueryClient.find_changes`, each on one snapshot."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from metrana.explain import non_finite, run_series, series_changes, wording
from metrana.explain.explanation import CHANGE_COLUMNS, Explanation, frame_of
from metrana.explain.facts import Movement, Sentence, Span
from metrana.explain.lookout import kept_answer
from metrana.explain.measuring import Measurer
from metrana.explain.narrating import Narrator, without_change
from metrana.explain.non_finite import NonFiniteStretch
from metrana.explain.source import Sample, Source
from metrana.explain.stats import changes, verdicts
from metrana.explain.stats.changes import Change, Search
from metrana.explain.stats.forecasts import BLOCKS, FEWEST_BUCKETS
from metrana.explain.stats.gradual import start_or_peak_and_end
from metrana.explain.stats.periods import SMALLEST_BUCKET, Periods
from metrana.explain.stats.population import centred, time_buckets
from metrana.model.errors import EmptyResultWarning, NonFiniteWarning, QueryValueError
from metrana.model.limits import MAX_POSITION
from metrana.read import checks
from metrana.read.catalog import StoredSeries
from metrana.read.keeping import kept
from metrana.read.scope import Scope
from metrana.read.timeline import RLStep, RLStepRange

MOST_FINDINGS = 20
FEWEST_EPISODES_READ, DEFAULT_EPISODES_READ = 1000, 200_000
WHOLE_RUN = (0, MAX_POSITION)
# Standard deviations of the episodes. A run that ends further than this below its peak is not called unremarkable.
_SLIGHT = 0.5
# Episodes of a slice, whose mean is then within 0.06 standard deviations. With more, a sampled run is read twice more
# often, and a faint second slice is found more often.
_PLENTY = 300
_NON_FINITE_SCORE = 1000.0  # for mostly NaN; above that of any change of finite values, so that it is listed first


def find_changes(
    scope: Scope, run: str, series: object, filter: object, max_episodes: object, may_lag: object = False
) -> pd.DataFrame:
    most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
    may_lag = checks.flag(may_lag, "may_lag")
    if run_level := _run_level(scope, run, series, filter=filter):
        return series_changes.find_changes(scope, scope.run(run), run_level)
    source = Source(scope, run, series, filter)
    question, watched = ("find_changes", source.identity, source.selector.render(), most), lambda: source
    return kept_answer(
        scope,
        [source.run],
        question,
        lambda: _listed(*searched(source, most), most),
        watched if may_lag else None,
        most,
    )


def changes_explained(scope: Scope, run: str, series: object, count: int) -> tuple[pd.DataFrame, list[Explanation]]:
    """From one search: what `find_changes` gives, and what `explain` gives for each of the `count` most marked changes.

    If there are none, the one explanation says so.
    """
    measurer, found = searched(Source(scope, run, series, None), DEFAULT_EPISODES_READ)
    listed, stretch = _listed(measurer, found, DEFAULT_EPISODES_READ), non_finite.stretch_of(measurer)
    by_range = {(change.first, change.last): change for change in found.changes}
    explanations = []
    for at in sorted(
        listed.nlargest(count, "score")[["from_rl_step", "to_rl_step"]].itertuples(index=False, name=None)
    ):
        if stretch and stretch.steps == at and (stretch.is_dominant or at not in by_range):
            explanations.append(non_finite.explanation(measurer, stretch, DEFAULT_EPISODES_READ, []))
        else:
            explanations.append(of_change(measurer, by_range[at]))
    return listed, explanations or [_of_no_change(measurer, found)]


def searched(source: Source, most: int, findings: int = 3) -> tuple[Measurer, Search]:
    """The search of a whole run, which `explain`, `find_changes` and `diagnose` share."""

    def search() -> tuple[Sample, Search]:
        sample = source.read([WHOLE_RUN], most)
        return sample, changes.search(sample.population, most_findings=findings)

    sample, found = kept(source.scope, [source.run], (Search, source.identity, most, findings), search)
    return Measurer(source, sample), found


def _listed(measurer: Measurer, found: Search, most: int) -> pd.DataFrame:
    source, sample = measurer.source, measurer.sample
    if found.log_windows is None:
        source.scope.warn(EmptyResultWarning, _too_few_to_search(measurer))
    if count := len(sample.non_finite_steps):
        left_out = f"{wording.counted(count, 'episode')} whose {source.name} is NaN or infinite"
        first = wording.steps(*sample.non_finite_steps[[0, 0]])
        source.scope.warn(NonFiniteWarning, f"the search left out {left_out}, the first in {first}")
    rows = [_row(measurer, change) for change in found.changes]
    if stretch := non_finite.stretch_of(measurer):
        rows.append(_row_of_non_finite(stretch, non_finite.explanation(measurer, stretch, most, [])))
    frame = frame_of(CHANGE_COLUMNS, rows).sort_values("from_rl_step", kind="stable", ignore_index=True)
    frame.attrs.update(series=source.selector.render(), sampled=sample.fraction, episodes=len(sample.values))
    return frame


def _row(measurer: Measurer, change: Change) -> dict[str, object]:
    narrator, condition = Narrator(measurer, change.assessment), measurer.condition(change.assessment.clauses)
    return {
        "kind": change.kind,
        "from_rl_step": change.first,
        "to_rl_step": change.last,
        "verdict": change.assessment.verdict,
        "before": narrator.overall.before.value,
        "expected": narrator.expected,
        "after": narrator.overall.after.value,
        "condition": condition.filter,
        "series": condition.series,
        "p_value": math.exp(change.assessment.log_p),
        "score": change.prominence,
        "text": " ".join(narrator.summary(change)),
    }


def _row_of_non_finite(stretch: NonFiniteStretch, found: Explanation) -> dict[str, object]:
    slices = found.findings[["condition", "series"]].to_dict("records")
    return {
        **dict.fromkeys(["before", "expected", "after", "p_value"], math.nan),
        **(slices[0] if slices else {"condition": "", "series": found.series}),
        "kind": changes.kind_of(-1, stretch.is_lasting),
        "from_rl_step": stretch.steps[0],
        "to_rl_step": stretch.steps[1],
        "verdict": found.verdict,
        "score": _NON_FINITE_SCORE if stretch.is_dominant else 0.0,
        "text": " ".join(found.sentences[: 1 + len(slices)]),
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
    if run_level := _run_level(scope, run, series, filter=filter, baseline=baseline):
        return series_changes.explain(scope, scope.run(run), run_level, window)
    source = Source(scope, run, series, filter)
    if window is None:
        return _of_whole_run(source, history, findings, most)
    if window[1] == MAX_POSITION:
        window = window[0], max(window[0], int(source.counts[0].max(initial=0)))
    if history is None:
        return _of_range(source, window, findings, most)
    return _against_baseline(source, window, history, findings, most)


def _run_level(scope: Scope, run: str, series: object, **for_episodes: object) -> StoredSeries | None:
    found = run_series.meant_by(scope, scope.run(run), series)
    if found and (given := [name for name, value in for_episodes.items() if value is not None]):
        raise QueryValueError(f"{found.identity.key} is a run-level series, and {given[0]} applies only to episodes")
    return found


def _span(given: object, what: str) -> Span | None:
    if given is None:
        return None
    if not isinstance(given, RLStepRange | RLStep):
        raise checks.wrong_type(what, "an RLStepRange", given)
    first, last = given._ends
    return first or 0, MAX_POSITION if last is None else last


def of_change(measurer: Measurer, change: Change, notes: Sequence[Sentence] = ()) -> Explanation:
    """The explanation of one change, which is the same whichever call asks for it."""
    narrator = Narrator(measurer, change.assessment)
    gradual = [wording.gradual(narrator.baseline)] if change.is_gradual else []
    return narrator.explanation(change, [*gradual, *notes])


def _of_whole_run(source: Source, baseline: Span | None, findings: int, most: int) -> Explanation:
    measurer, found = searched(source, most, findings)
    sample, stretch = measurer.sample, non_finite.stretch_of(measurer)
    change = max(found.changes, key=lambda one: one.prominence, default=None)
    if stretch and (stretch.is_dominant or change is None):
        return non_finite.explanation(measurer, stretch, most, _other_changes(found, None))
    if change is None or found.log_windows is None:
        return _of_no_change(measurer, found)
    at = change.first, change.last
    if baseline is not None:
        return _against_baseline(source, at, baseline, findings, most)
    notes = [*_other_changes(found, change), *([stretch.sentence] if stretch else [])]
    if sample.fraction < 1 and not change.is_gradual and not _is_plain(measurer, change):
        # The change's own surroundings can be read more fully than the whole run.
        closer = source.read([_surroundings(source, at)], most)
        assert change.assessment.periods is not None
        # No further back than before, since an earlier change may lie there.
        earliest = int(sample.population.step[change.assessment.periods.history[0]])
        periods = verdicts.periods_of(closer.population, closer.population.between(earliest, MAX_POSITION), *at)
        assessment = verdicts.assess(periods, most=findings, log_windows=found.log_windows)
        if assessment.has_changed and assessment.direction == change.direction:
            return of_change(Measurer(source, closer), change._replace(assessment=assessment), notes)
    return of_change(measurer, change, notes)


def _is_plain(measurer: Measurer, change: Change) -> bool:
    """Whether the sample holds so many episodes of each slice that more would add only digits.

    Of a set, more episodes may show more members.
    """
    slices, window = [one.clauses for one in change.assessment.findings], (change.first, change.last)
    if not slices or any(clause.operator == "in" for clauses in slices for clause in clauses):
        return False
    return all(measurer.count(measurer.in_slice(clauses), window).value >= _PLENTY for clauses in slices)


def _other_changes(found: Search, but: Change | None) -> list[Sentence]:
    others = [(one.kind, (one.first, one.last)) for one in found.changes if one is not but]
    return [wording.other_changes(others)] if others else []


def _of_no_change(measurer: Measurer, found: Search) -> Explanation:
    if found.log_windows is None:
        return without_change(measurer, "too_little_data", [_too_few_to_search(measurer)], None)
    sample, everyone = measurer.sample, measurer.everyone
    early, late = start_or_peak_and_end(sample.population.step, sample.population.value, verdicts.FEWEST_FOR_NOTHING)
    course = Movement(measurer.mean(everyone, early), measurer.mean(everyone, late))
    count = measurer.count(everyone, sample.steps)
    tolerance = _SLIGHT * sample.unit * centred(sample.population.value, time_buckets(sample.population.step, 10)).std()
    sentence = wording.no_change_in_run(
        course, count, float(tolerance), has_non_finite=bool(len(sample.non_finite_steps))
    )
    return without_change(measurer, "nothing", [sentence, wording.SEE_DIAGNOSIS], None)


def _of_range(source: Source, at: Span, findings: int, most: int) -> Explanation:
    # The whole run if that needs no sample, so that its changes are those that `find_changes` lists.
    if source.rows_in([WHOLE_RUN]) <= most:
        measurer, found = searched(source, most, findings)
    else:
        measurer = Measurer(source, source.read([_surroundings(source, at)], most))
        found = changes.search(measurer.population, most_findings=findings)
    assessment, change = changes.assess_range(measurer.population, found, *at, most_findings=findings)
    stretch, is_exact = non_finite.stretch_of(measurer, at), change is not None and (change.first, change.last) == at
    if stretch and not is_exact and (stretch.is_dominant or not assessment.has_changed):
        return non_finite.explanation(measurer, stretch, most, [])
    if change is not None:
        # The end of what was read need not be the end of the run.
        change = change._replace(is_lasting=change.is_lasting and change.last >= source.counts[0][-1])
        return of_change(measurer, change, [] if is_exact else [wording.other_range(at)])
    if assessment.periods is not None:
        narrator = Narrator(measurer, assessment, at)
        skipped = [one for one in found.changes if narrator.baseline[1] < one.first and one.last < at[0]]
        return narrator.explanation(notes=[wording.follows(one.kind, (one.first, one.last)) for one in skipped[-1:]])
    sentence = wording.too_few_in_range(count := measurer.count(measurer.everyone, at))
    if count.value >= verdicts.FEWEST_IN_SLICE:
        sentence = wording.too_short_history(at, FEWEST_BUCKETS * SMALLEST_BUCKET, FEWEST_BUCKETS)
    return without_change(measurer, "too_little_data", [sentence], at)


def _against_baseline(source: Source, at: Span, baseline: Span, findings: int, most: int) -> Explanation:
    if baseline[1] == MAX_POSITION:
        last = at[0] - 1 if baseline[0] < at[0] else int(source.counts[0].max(initial=0))
        baseline = baseline[0], max(baseline[0], last)
    if baseline[0] <= at[1] and at[0] <= baseline[1]:
        raise QueryValueError(
            f"the baseline, {wording.steps(*baseline)}, overlaps {wording.steps(*at)}, to be explained"
        )
    after = at[1] + 1, min(at[1] + max(at[1] - at[0] + 1, 3), MAX_POSITION)
    # A line is extrapolated over a gap of at most half its length.
    is_recent = 0 < at[0] - baseline[1] <= (baseline[1] - baseline[0]) / 2 + 1
    measurer = Measurer(source, source.read([baseline, at, *([after] if is_recent else [])], most))
    population = measurer.population
    if (stretch := non_finite.stretch_of(measurer, at)) and stretch.is_dominant:
        return replace(non_finite.explanation(measurer, stretch, most, []), baseline=RLStepRange(*baseline))
    history, window = population.between(*baseline), population.between(*at)
    if len(history) < verdicts.FEWEST_IN_HISTORY or len(window) < verdicts.FEWEST_IN_SLICE:
        sentence = wording.too_few_in_either(*(measurer.count(measurer.everyone, steps) for steps in (at, baseline)))
        return without_change(measurer, "too_little_data", [sentence], at, baseline)
    periods = Periods(population, history, window, population.between(*after), trend=is_recent)
    if not is_recent or periods.start < FEWEST_BUCKETS:
        periods = Periods(population, history, window, window[:0], trend=False)
    assessment = verdicts.assess(periods, most=findings)
    notes = [wording.NO_TREND] if assessment.has_changed and not periods.trend else []
    return Narrator(measurer, assessment, at, baseline).explanation(notes=notes)


def _surroundings(source: Source, at: Span) -> Span:
    """The RL steps that the verdict on a range can need: its history, and a little of what follows."""
    steps, counts = source.counts
    ended = np.append(0, np.cumsum(counts))
    begin, end = int(np.searchsorted(steps, at[0])), int(np.searchsorted(steps, at[1], side="right"))
    size, width = int(ended[end] - ended[begin]), at[1] - at[0] + 1
    by_count = int(np.searchsorted(ended, ended[begin] - verdicts.most_history(size), side="right")) - 1
    first = min(int(steps[max(by_count, 0)]) if begin else at[0], at[0] - BLOCKS)
    return max(first, 0), min(at[1] + max(2 * width, 10), MAX_POSITION)


def _too_few_to_search(measurer: Measurer) -> Sentence:
    source, steps = measurer.source, measurer.population.step
    has, needs = (len(steps), len(np.unique(steps))), (changes.FEWEST_EPISODES, FEWEST_BUCKETS + 1)
    return wording.too_few_to_search(source.name, has, needs, is_filtered=source.filter is not None)
