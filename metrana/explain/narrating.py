"""From the verdict on a range to an `Explanation`: which facts to state, and in what order."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from metrana.explain import symptoms, wording
from metrana.explain.explanation import FINDING_COLUMNS, TERM_COLUMNS, Explanation, Symptom, frame_of, symptom_frame
from metrana.explain.facts import Attributed, Example, Expected, Movement, Sentence, Span
from metrana.explain.measuring import Group, Measurer, mean_of
from metrana.explain.stats.candidates import roundest
from metrana.explain.stats.changes import Change
from metrana.explain.stats.forecasts import Statistic
from metrana.explain.stats.population import Floats, Ints, time_buckets
from metrana.explain.stats.verdicts import Assessment, Finding, Verdict, measure
from metrana.read.timeline import RLStepRange

_CURVE_POINTS = 200
_EPISODES_AFTERWARDS = 20  # whose mean says whether a change passed; fewer are nearer in time, but noisier
# A movement does not matter if it is less than this part of a slice's change, or of the episodes' standard deviation.
_UNIMPORTANT = 0.2
_NEARLY_THE_SAME = 0.9  # the overlap, as intersection over union, at which data cannot choose between two slices


class _Term(NamedTuple):
    term: str
    expected: float
    after: float
    change: float


def without_change(
    measurer: Measurer, verdict: Verdict, sentences: Sequence[Sentence], at: Span | None, baseline: Span | None = None
) -> Explanation:
    """For a run in which no change was found, or a range that could not be compared with another."""
    source, sample = measurer.source, measurer.sample
    found = list(symptoms.of_non_finite(source.scope, source.run, at))
    return Explanation(
        source.run.name,
        source.selector.render(),
        verdict,
        (*sentences, *(symptom.text for symptom in found), *caveats(measurer, at)),
        at=RLStepRange(*at) if at else None,
        baseline=RLStepRange(*baseline) if baseline else None,
        episodes=len(sample.population.between(*at)) if at else len(sample.values),
        sampled=sample.fraction,
        symptoms=symptom_frame(found),
        curve=curve(measurer, np.arange(len(sample.values)), None, at),
    )


class Narrator:
    """States one assessment. `at` and `baseline` are the ranges as the caller gave them, if so."""

    def __init__(
        self, measurer: Measurer, assessment: Assessment, at: Span | None = None, baseline: Span | None = None
    ) -> None:
        assert assessment.periods is not None and assessment.overall is not None
        self._measurer, self._assessment, self._periods = measurer, assessment, assessment.periods
        self._deviation, self._unit = assessment.overall, measurer.sample.unit
        self.at = at or self._span(self._periods.window)
        self.baseline = baseline or self._span(self._periods.recent)
        self.overall = self._movement(measurer.everyone, self._deviation.expected)
        self._subject = measurer.in_slice(assessment.clauses)
        # Whether the mean of all episodes shows the change, so that parts of it are worth stating.
        is_significant = abs(self._deviation.error) > 2 * math.sqrt(self._deviation.forecast.variance)
        self._shows_in_mean = not assessment.findings or (
            is_significant
            and min(self._deviation.error * assessment.direction, self.overall.deviation * assessment.direction) > 0
        )

    def _span(self, rows: Ints) -> Span:
        first, last = self._measurer.population.step[rows[[0, -1]]].tolist()
        return first, last

    def _movement(self, group: Group, expected: float) -> Movement:
        """A group's mean in the baseline and in `at`. `expected` is in the statistics' unit."""
        before, after = (self._measurer.mean(group, steps) for steps in (self.baseline, self.at))
        return Movement(before, after, Expected(after.quantity, group.episodes, self.at, expected * self._unit))

    def _shares(self, group: Group) -> Movement:
        return Movement(self._measurer.share(group, self.baseline), self._measurer.share(group, self.at))

    def headline(self) -> Sentence:
        assessment, tolerance = self._assessment, _UNIMPORTANT * self._periods.spread * self._unit
        if assessment.has_changed and self._shows_in_mean:
            return wording.headline(self.overall)
        if assessment.has_changed:
            return wording.hidden_headline(self.overall, _UNIMPORTANT * abs(assessment.findings[0].shift) * self._unit)
        count = self._measurer.count(self._measurer.everyone, self.at)
        if assessment.verdict == "too_little_data":
            return wording.too_few_in_range(count)
        return wording.no_change(self.overall, count, tolerance)

    def summary(self, change: Change) -> list[Sentence]:
        """What `find_changes` says of a change."""
        if self._assessment.findings:
            where = wording.look_at(self._measurer.who(self._assessment.clauses))
        else:
            where = self._extent()[0]
        return [self.headline(), where, *self._afterwards(change)]

    def _afterwards(self, change: Change) -> Iterator[Sentence]:
        """Whether the change passed. Nothing if the measured mean never left its level, and so cannot come back."""
        measurer, findings = self._measurer, self._assessment.findings
        group = self._subject if findings and findings[0].kind == "rate" else measurer.everyone
        movement = Movement(measurer.mean(group, self.baseline), measurer.mean(group, self.at))
        steps, width = measurer.population.step[group.inside], change.last - change.first + 1
        if not movement.change * change.direction > 0 or (
            findings and group is measurer.everyone and not self._shows_in_mean
        ):
            return
        if change.is_lasting:
            first = min(change.last - width // 4, int(steps[-_EPISODES_AFTERWARDS:][0]))
            later = max(first, change.first), change.last
        elif len(following := steps[steps > change.last]):
            last = max(change.last + width, int(following[:_EPISODES_AFTERWARDS][-1]))
            later = change.last + 1, min(last, int(following[-1]))
        else:
            return
        yield wording.afterwards(movement, measurer.mean(group, later), is_lasting=change.is_lasting)

    def explanation(self, change: Change | None = None, notes: Sequence[Sentence] = ()) -> Explanation:
        """`change` is the run's change that the assessment is of, if it is of one."""
        measurer, assessment = self._measurer, self._assessment
        found = list(self._symptoms())

        def of_kind(*kinds: str) -> list[Sentence]:
            return [symptom.text for symptom in found if symptom.kind in kinds]

        terms = self._terms(assessment.findings[0] if assessment.findings else None) if assessment.has_changed else []
        sentences, rows, afterwards = [self.headline()], [], list(self._afterwards(change)) if change else []
        for place, finding in enumerate(assessment.findings):
            sentence, row = self._finding(finding, self._terms(finding) if place else terms)
            rows.append(row)
            sentences += [sentence, *([] if place else of_kind("episode")), *self._look_alikes(finding)]
            sentences += [] if place else afterwards
        if rows:
            sentences += self._rest()
        elif assessment.has_changed:
            extent, example = self._extent()
            moved_for_all, term = of_kind("attribute"), _main_term(terms, self.overall.deviation)
            sentences += [extent, *([wording.main_term(term)] if term else [])]
            if example or not moved_for_all:
                sentences.append(wording.no_cause(example, but_attributes=bool(moved_for_all)))
            sentences += [*moved_for_all, *of_kind("episode"), *afterwards]
        sentences += [*of_kind("run", "non_finite"), *notes, *caveats(measurer, self.at)]
        width, earliest = self.at[1] - self.at[0] + 1, self._span(self._periods.history)[0]
        first = min(max(earliest, self.at[0] - max(6 * width, 20)), self.baseline[0])
        shown = measurer.population.between(first, max(self.at[1] + max(2 * width, 10), self.baseline[1]))
        return Explanation(
            measurer.source.run.name,
            measurer.source.selector.render(),
            assessment.verdict,
            (*sentences, *([wording.ASSOCIATION] if rows else [wording.SEE_DIAGNOSIS] * assessment.has_changed)),
            at=RLStepRange(*self.at),
            baseline=RLStepRange(*self.baseline),
            before=self.overall.before.value,
            expected=self.expected,
            after=self.overall.after.value,
            episodes=len(measurer.population.between(*self.at)),
            sampled=measurer.sample.fraction,
            findings=frame_of(FINDING_COLUMNS, rows),
            symptoms=symptom_frame(found),
            terms=frame_of(TERM_COLUMNS, [term._asdict() for term in terms]),
            curve=curve(measurer, shown, self._subject if rows else None, self.at),
        )

    @property
    def expected(self) -> float:
        return self._deviation.expected * self._unit

    def _finding(self, finding: Finding, terms: list[_Term]) -> tuple[Sentence, dict[str, object]]:
        """Its sentence, and its row of `findings`."""
        measurer, clauses = self._measurer, finding.clauses
        group, who = measurer.in_slice(clauses), measurer.who(clauses)
        # A later finding was tested without the earlier ones' episodes, but its figures are of all that pass it.
        mean = self._movement(group, measure(self._periods, clauses, finding.log_p, finding.tested_as).expected)
        size, count = self._shares(group), measurer.count(group, self.at)
        part = (
            finding.contribution / self._deviation.error
            if finding.contribution * self._deviation.error > 0
            else math.nan
        )
        share = Attributed(group.episodes, self.at, part) if self._shows_in_mean and part > 0 else None
        term = _main_term(terms, finding.shift * self._unit)
        example = self._example(group, 0 if finding.kind == "mix" else finding.shift)
        if finding.kind == "rate":
            sentence = wording.rate_finding(who, share, self.overall, mean, count, term, example)
        else:
            means = mean.after, measurer.mean(measurer.outside([clauses]), self.at)
            sentence = wording.mix_finding(who, share, self.overall, size, means, count, term, example)
        condition = measurer.condition(clauses)
        return sentence, {
            "condition": condition.filter,
            "series": condition.series,
            "kind": finding.kind,
            "share": part,
            "before": mean.before.value,
            "after": mean.after.value,
            "episodes": int(count.value),
            "p_value": math.exp(finding.log_p),
            "term": term,
            "environment_id": example.environment_id,
            "episode": example.episode,
            "expected": mean.expected and mean.expected.value,
            "fraction_before": size.before.value,
            "fraction_after": size.after.value,
        }

    def _example(self, group: Group, direction: float) -> Example:
        """The group's most extreme episode in this direction, or for 0 its median. If it has vanished, its last."""
        rows = self._measurer.rows(group, self.at)
        if not len(rows):
            return self._measurer.example(group, self._periods.history[group.inside[self._periods.history]][-1])
        order = np.argsort(self._measurer.sample.values[rows] * (np.sign(direction) or 1), kind="stable")
        return self._measurer.example(group, rows[order[-1 if direction else len(rows) // 2]])

    def _rest(self) -> Iterator[Sentence]:
        slices = [finding.clauses for finding in self._assessment.findings]
        rest = self._measurer.outside(slices)
        if len(self._measurer.rows(rest, self.at)):
            expected = self._periods.test_mean(self._periods.values, rest.inside[self._periods.rows]).expected
            tolerance = _UNIMPORTANT * abs(self._assessment.findings[0].shift) * self._unit
            yield wording.the_rest(self._movement(rest, expected), tolerance)

    def _extent(self) -> tuple[Sentence, Example | None]:
        """What share of the episodes changed, and one of them if the others held."""
        affected, direction = self._assessment.affected, self._assessment.direction
        if affected is None:
            return wording.everywhere(None), None
        sides = self._measurer.split_at(roundest(affected.low * self._unit, affected.high * self._unit))
        changed, others = sides if direction < 0 else sides[::-1]
        if not affected.is_partial:
            return wording.everywhere(self._shares(changed)), None
        steps = self.at if len(affected.rows) == len(self._periods.window) else self._span(affected.rows)
        size = Movement(self._measurer.share(changed, self.baseline), self._measurer.share(changed, steps))
        means = (self._measurer.mean(group, steps) for group in (changed, others))
        return wording.in_part(size, *means, dated=steps != self.at), self._example(changed, direction)

    @cached_property
    def _results(self) -> tuple[Ints, dict[str, Floats]]:
        """The rows that were tested or are described, and the run's other results in each of them."""
        between = self._measurer.population.between
        rows = np.unique(np.concatenate([self._periods.rows, between(*self.baseline), between(*self.at)]))
        results = self._measurer.source.results(self._measurer.sample, rows)
        # Values whose squares would overflow are left out.
        return rows, {name: np.where(np.abs(values) < 1e100, values, np.nan) for name, values in results}

    def _each_result(self, *, terms: bool) -> Iterator[tuple[str, Floats]]:
        """The reward terms, or the other results, each with a value for every row of the sample."""
        rows, results = self._results
        for name, known in results.items():
            if name.startswith(wording.TERMS) == terms:
                values = np.full(len(self._measurer.sample.values), np.nan)
                values[rows] = known
                yield name, values

    def _terms(self, finding: Finding | None) -> list[_Term]:
        """Each term's change in the slice, largest first. For a change of mix, how the slice differs from the rest."""
        periods, terms = self._periods, []
        inside = None if finding is None else periods.holds(finding.clauses)
        for name, everywhere in self._each_result(terms=True):
            values = everywhere[periods.rows]
            known = ~np.isnan(values)
            if not (known if inside is None else known & inside).any():
                continue
            if finding is not None and inside is not None and finding.kind == "mix":
                gap = Statistic.of_gap(
                    periods.x, periods.bucket[known], values[known], inside[known], periods.start
                ).mean
                has_grown = inside[periods.split :].mean() > finding.expected_share
                after, change = mean_of(values[known & inside]), gap if has_grown else -gap
            else:
                moved = periods.test_mean(values, inside)
                after, change = moved.expected + moved.error, moved.error
            terms.append(_Term(name, after - change, after, change))
        return sorted(terms, key=lambda term: -abs(term.change))

    def _symptoms(self) -> Iterator[Symptom]:
        source, ranges = self._measurer.source, (self.baseline, self.at)
        if self._assessment.has_changed:
            results = self._each_result(terms=False)
            yield from symptoms.of_results(self._measurer, self._periods, results, self._subject, *ranges)
            if not self._assessment.findings:
                yield from symptoms.of_attributes(self._measurer, self._periods, *ranges)
            # A gradual fall began at the peak, long before its lower half.
            since = self.at[0] if self._periods.trend else min(self.at[0], self.baseline[1] + 1)
            yield from symptoms.of_run_series(source.scope, source.run, self.at, since)
        yield from symptoms.of_non_finite(source.scope, source.run, self.at)

    def _look_alikes(self, finding: Finding) -> Iterator[Sentence]:
        """Other descriptions of nearly the same episodes, between which the data cannot choose."""
        population, window = self._measurer.population, self._measurer.population.between(*self.at)
        inside, used = population.holds(finding.clauses, window), {clause.column for clause in finding.clauses}
        if not inside.any():
            return
        # The environments are worth naming if the slice is most of their episodes, and they are few.
        in_them = np.isin(population.environment[window], population.environment[window[inside]]).sum()
        names = self._measurer.environments(window[inside]) if 0 not in used and in_them < 1.5 * inside.sum() else []
        if names and 2 * len(names) <= inside.sum() and 2 * inside.sum() < len(window):
            yield wording.ran_in(names)
        if (index := population.clause_index).clauses:
            bins = index.bins[:, window]
            shared = index.sums(bins[:, inside])
            overlap = shared / (index.sums(bins) + inside.sum() - shared)
            alike = (place for place in np.argsort(overlap) if overlap[place] >= _NEARLY_THE_SAME)
            best = {int(index.column[place]): index.clauses[place] for place in alike}
            if others := [self._measurer.who((clause,)) for column, clause in best.items() if column not in used]:
                yield wording.look_alikes(others)


def _main_term(terms: list[_Term], change: float) -> str | None:
    """The term that carries more than half of the change."""
    best = max(terms, key=lambda term: term.change * np.sign(change), default=None)
    return best.term if best and change and best.change / change > 0.5 else None


def caveats(measurer: Measurer, at: Span | None) -> Iterator[Sentence]:
    sample = measurer.sample
    steps = at or sample.steps
    if (count := measurer.non_finite(steps)).value:
        yield wording.left_out(count)
    rows = sample.population.between(*steps)
    clipped = rows[np.abs(sample.population.value[rows] * sample.unit) < np.abs(sample.values[rows]) / 2]
    if len(clipped):
        row = clipped[np.abs(sample.values[clipped]).argmax()]
        yield wording.extreme_values(len(clipped), sample.values[row], measurer.example(measurer.everyone, row))
    if sample.fraction < 1:
        yield wording.sampled(sample.fraction)


def curve(measurer: Measurer, rows: Ints, group: Group | None, at: Span | None) -> pd.DataFrame:
    step, values = measurer.population.step[rows], measurer.sample.values[rows]
    inside = group.inside[rows] if group else np.zeros(len(rows), dtype=bool)
    point = time_buckets(step, len(rows) // _CURVE_POINTS)
    if at:
        # No point pools episodes from inside and outside the range.
        point = point + (step >= at[0]) + (step > at[1])
    parts = {"all": values, "slice": np.where(inside, values, np.nan), "rest": np.where(inside, np.nan, values)}
    grouped = pd.DataFrame({**parts, "fraction": inside, "rl_step": step}).groupby(point)
    means = grouped[[*parts, "fraction"]].mean().assign(episodes=grouped.size())
    return means.set_index(grouped["rl_step"].min())
