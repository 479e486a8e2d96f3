"""From the verdict on a window to an `Explanation`: the figures, terms, examples and sentences."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from metrana.explain import symptoms, wording
from metrana.explain.columns import described, levels_of
from metrana.explain.explanation import FINDING_COLUMNS, SYMPTOM_COLUMNS, TERM_COLUMNS, Explanation, frame_of
from metrana.explain.source import Sample, Source, Span
from metrana.explain.stats.forecasts import Statistic
from metrana.explain.stats.population import Floats, Ints, Mask, Slice, time_buckets
from metrana.explain.stats.verdicts import Assessment, Finding
from metrana.read.timeline import RLStepRange

_CURVE_POINTS = 200
_TERMS = "terms/"


def without_window(
    source: Source,
    sample: Sample,
    verdict: Any,
    sentences: Sequence[str],
    at: Span | None,
    baseline: Span | None = None,
) -> Explanation:
    """For a run in which no change was found, or a window that could not be judged."""
    found = list(symptoms.of_non_finite(source, at))
    everything = np.arange(len(sample.values))
    return Explanation(
        source.run.name,
        source.selector.render(),
        verdict,
        (*sentences, *(symptom.text for symptom in found), *_caveats(source, sample, at)),
        at=RLStepRange(*at) if at else None,
        baseline=RLStepRange(*baseline) if baseline else None,
        episodes=len(sample.population.between(*at)) if at else len(everything),
        sampled=sample.fraction,
        symptoms=frame_of(SYMPTOM_COLUMNS, [symptom._asdict() for symptom in found]),
        curve=_curve(sample, everything, (), at),
    )


def name_of(source: Source) -> str:
    name = (
        source.selector.metric if source.selector.scale == "EPISODE" else f"{source.selector.metric}:{source.function}"
    )
    return f"evaluation {name}" if source.is_evaluation else name


class Report:
    """`at` and `baseline` are the ranges as the caller gave them, if so."""

    def __init__(
        self,
        source: Source,
        sample: Sample,
        assessment: Assessment,
        at: Span | None = None,
        baseline: Span | None = None,
    ) -> None:
        assert assessment.periods is not None and assessment.overall is not None
        self.source, self.sample, self.assessment, self.periods, self.overall = (
            source,
            sample,
            assessment,
            assessment.periods,
            assessment.overall,
        )
        step, window = sample.population.step, self.periods.window
        self.at = at or (int(step[window[0]]), int(step[window[-1]]))
        recent = 0 if baseline else self.overall.forecast.first_bucket
        self._before = slice(int(np.searchsorted(self.periods.bucket, recent)), self.periods.split)
        self._now = slice(self.periods.split, None)
        earlier = step[self.periods.rows[self._before]]
        self.baseline = baseline or (int(earlier[0]), int(earlier[-1]))
        self._values = sample.values[self.periods.rows]
        self.expected, self.after = self.overall.expected * sample.unit, _mean(self._values[self._now])
        # Whether the mean of all episodes shows the change, so that parts of it are worth stating.
        is_visible = abs(self.overall.error) > 2 * math.sqrt(self.overall.forecast.variance)
        self._is_clear = not assessment.findings or (is_visible and self.overall.error * assessment.direction > 0)

    def headline(self, *, is_lasting: bool = False) -> str:
        name, when = name_of(self.source), wording.steps(*self.at)
        if self.assessment.has_changed:
            return wording.headline(
                name, when, self.expected, self.after, is_clear=self._is_clear, is_lasting=is_lasting
            )
        old, new = wording.numbers(self.expected, self.after)
        size = wording.counted(len(self.periods.window), "episode")
        if self.assessment.verdict == "too_little_data":
            return f"Too little data: {size} in {when} cannot show whether {name} changed. Try a wider range."
        return f"Nothing stands out in {when}: the mean {name} was {new}, with {old} expected ({size})."

    def explanation(self, *, is_lasting: bool = False, notes: Sequence[str] = ()) -> Explanation:
        assessment, sample = self.assessment, self.sample
        rows = [self._row(finding) for finding in assessment.findings]
        sentences = [self.headline(is_lasting=is_lasting)]
        found = list(self._symptoms())
        for place, (finding, row) in enumerate(zip(assessment.findings, rows, strict=True)):
            others = _mean(self._values[self._now][~self.periods.holds(finding.clauses)[self._now]])
            is_new = not self.periods.holds(finding.clauses)[: self.periods.split].any()
            who = self.who(finding.clauses)
            sentences.append(wording.finding(row, who, is_clear=self._is_clear, is_new=is_new, rest=others))
            sentences += [symptom.text for symptom in found if symptom.kind == "episode" and not place]
            sentences += self._look_alikes(finding.clauses)
        terms = self._terms(assessment.findings[0] if assessment.findings else None) if assessment.has_changed else []
        if assessment.verdict == "everywhere":
            term = _main_term(terms, self.after - self.expected)
            mostly = f" It is mostly in the term {term.removeprefix(_TERMS)}." if term else ""
            sentences.append(f"It changed everywhere: no attribute, label or environment accounts for it.{mostly}")
        elif assessment.rest is not None:
            expected, after = (
                assessment.rest.expected * sample.unit,
                (assessment.rest.expected + assessment.rest.error) * sample.unit,
            )
            old, new = wording.numbers(expected, after)
            change = (
                wording.movement(expected, after)
                if abs(assessment.rest.z) > 3
                else f"held at {new}, with {old} expected"
            )
            sentences.append(f"The other episodes {change}.")
        sentences += [symptom.text for symptom in found if symptom.kind != "episode" or not rows]
        sentences += [*notes, *_caveats(self.source, sample, self.at), *([wording.ASSOCIATION] if rows else [])]
        step = sample.population.step
        width = self.at[1] - self.at[0] + 1
        first = min(max(int(step[self.periods.history[0]]), self.at[0] - max(6 * width, 20)), self.baseline[0])
        shown = sample.population.between(first, max(self.at[1] + max(2 * width, 10), self.baseline[1]))
        return Explanation(
            self.source.run.name,
            self.source.selector.render(),
            assessment.verdict,
            tuple(sentences),
            at=RLStepRange(*self.at),
            baseline=RLStepRange(*self.baseline),
            before=_mean(self._values[self._before]),
            expected=self.expected,
            after=self.after,
            episodes=len(self.periods.window),
            sampled=sample.fraction,
            findings=frame_of(FINDING_COLUMNS, rows),
            symptoms=frame_of(SYMPTOM_COLUMNS, [symptom._asdict() for symptom in found]),
            terms=frame_of(TERM_COLUMNS, terms),
            curve=_curve(sample, shown, assessment.findings[0].clauses if rows else (), self.at),
        )

    def who(self, clauses: Slice) -> str:
        """The slice in words."""
        population, parts = self.sample.population, []
        for clause in clauses:
            column = population.columns[clause.column]
            if column.source == "environment":
                parts.append(f"episodes of {wording.listed(_in_natural_order(levels_of(column, clause)))}")
            elif column.source == "label":
                other = "other than " if clause.operator == "!=" else ""
                parts.append(f"episodes of {column.name} {other}{wording.listed(levels_of(column, clause))}")
            elif clause.operator == "in" and len(clause.value) > 1:
                parts.append(
                    f"episodes with {column.name} {wording.listed(list(map(repr, levels_of(column, clause))))}"
                )
            else:
                continue
            clauses = tuple(other for other in clauses if other != clause)
        condition, _ = described(population, clauses, self.source.selector)
        return (" and ".join(parts) or "episodes") + (f" with {condition}" if condition else "")

    def _row(self, finding: Finding) -> dict[str, Any]:
        periods, sample = self.periods, self.sample
        inside = periods.holds(finding.clauses)
        now = inside[self._now]
        condition, selector = described(sample.population, finding.clauses, self.source.selector)
        example = self._example(finding, inside)
        names = sample.population.columns[0].levels or ()
        change = finding.shift * sample.unit
        return {
            "condition": condition,
            "series": selector.render(),
            "kind": finding.kind,
            "share": finding.contribution / self.overall.error
            if finding.contribution * self.overall.error > 0
            else math.nan,
            "before": _mean(self._values[self._before][inside[self._before]]),
            "after": _mean(self._values[self._now][now]),
            "episodes": int(now.sum()),
            "p_value": math.exp(finding.log_p),
            "term": _main_term(self._terms(finding), change),
            "environment_id": names[sample.population.environment[example]],
            "episode": int(sample.episode[example]),
            "expected": finding.expected * sample.unit,
            "fraction_before": float(inside[self._before].mean()),
            "fraction_after": float(now.mean()),
        }

    def _example(self, finding: Finding, inside: Mask) -> int:
        """The slice's most extreme episode in the window; for one that has vanished, its last before."""
        rows = self.periods.window[inside[self._now]]
        if not len(rows):
            return int(self.periods.rows[inside][-1])
        values = self.sample.values[rows]
        if finding.kind == "mix":
            return int(rows[np.argsort(values)[len(rows) // 2]])
        return int(rows[(values * np.sign(finding.shift)).argmax()])

    @cached_property
    def _results(self) -> dict[str, Floats]:
        return {
            name: np.where(np.abs(values) < 1e100, values, np.nan)
            for name, values in self.source.results(self.sample, self.periods.rows)
        }

    def _terms(self, finding: Finding | None) -> list[dict[str, Any]]:
        """Each term's change in the slice, largest first. For a change of mix, how the slice differs from the rest."""
        periods, rows = self.periods, []
        inside = None if finding is None else periods.holds(finding.clauses)
        for name, values in self._results.items():
            known = ~np.isnan(values)
            if not name.startswith(_TERMS) or not (known if inside is None else known & inside).any():
                continue
            if finding is not None and inside is not None and finding.kind == "mix":
                gap = Statistic.of_gap(
                    periods.x, periods.bucket[known], values[known], inside[known], periods.start
                ).mean
                grew = inside[self._now].mean() > finding.expected_share
                after, change = _mean(values[known & inside]), gap if grew else -gap
            else:
                moved = periods.test_mean(values, inside)
                after, change = moved.expected + moved.error, moved.error
            rows.append({"term": name, "expected": after - change, "after": after, "change": change})
        return sorted(rows, key=lambda row: -abs(row["change"]))

    def _symptoms(self) -> Iterator[symptoms.Symptom]:
        assessment, periods = self.assessment, self.periods
        if assessment.has_changed:
            inside = periods.holds(assessment.findings[0].clauses) if assessment.findings else None
            others = {name: values for name, values in self._results.items() if not name.startswith(_TERMS)}
            yield from symptoms.of_results(periods, others, inside)
            if not assessment.findings:
                yield from symptoms.of_attributes(self.source, periods)
            earlier = self.sample.population.step[periods.history]
            yield from symptoms.of_run_series(self.source, (int(earlier[0]), int(earlier[-1])), self.at)
        yield from symptoms.of_non_finite(self.source, self.at)

    def _look_alikes(self, clauses: Slice) -> Iterator[str]:
        """Other descriptions of nearly the same episodes, between which the data cannot choose."""
        population, window = self.sample.population, self.periods.window
        inside, clause_index, used = (
            population.holds(clauses, window),
            population.clause_index,
            {clause.column for clause in clauses},
        )
        if not inside.any():
            return
        environments = np.unique(population.environment[window[inside]])
        if 0 not in used and np.isin(population.environment[window], environments).sum() < 1.5 * inside.sum():
            names = [(population.columns[0].levels or ())[place] for place in environments]
            if 2 * len(names) <= inside.sum() and 2 * inside.sum() < len(window):
                yield f"They ran in {wording.listed(_in_natural_order(names))}."
        if clause_index.clauses:
            bins = self.periods.bins[:, self._now]
            shared = clause_index.sums(bins[:, inside])
            overlap = shared / (clause_index.sums(bins) + inside.sum() - shared)
            best = {
                int(clause_index.column[place]): clause_index.clauses[place]
                for place in np.argsort(overlap)
                if overlap[place] >= 0.9
            }
            if others := [self.who((clause,)) for column, clause in best.items() if column not in used]:
                yield f"Nearly the same episodes are the {wording.listed(others)}."


def _main_term(terms: list[dict[str, Any]], change: float) -> str | None:
    best = max(terms, key=lambda row: row["change"] * np.sign(change), default=None)
    return best["term"] if best and change and best["change"] / change > 0.5 else None


def _mean(values: Floats) -> float:
    return float((values / len(values)).sum()) if len(values) else math.nan


def _in_natural_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _caveats(source: Source, sample: Sample, at: Span | None) -> Iterator[str]:
    first, last = at or (0, math.inf)
    if count := int(((sample.non_finite_steps >= first) & (sample.non_finite_steps <= last)).sum()):
        yield f"Left out: {wording.counted(count, 'episode')} whose {name_of(source)} is NaN or infinite."
    rows = sample.population.between(*at) if at else np.arange(len(sample.values))
    wild = rows[np.abs(sample.population.value[rows] * sample.unit) < np.abs(sample.values[rows]) / 2]
    if len(wild):
        row = wild[np.abs(sample.values[wild]).argmax()]
        environment = (sample.population.columns[0].levels or ())[sample.population.environment[row]]
        yield (
            f"The tests gave less weight to {wording.counted(len(wild), 'extreme value')}, such as "
            f"{sample.values[row]:.3g} in {environment}, episode {sample.episode[row]}."
        )
    if sample.fraction < 1:
        yield f"This is from a sample of {wording.percent(sample.fraction)} of the episodes, counts included."


def _curve(sample: Sample, rows: Ints, clauses: Slice, at: Span | None) -> pd.DataFrame:
    step = sample.population.step[rows]
    inside = sample.population.holds(clauses, rows) if clauses else np.zeros(len(rows), dtype=bool)
    bucket = time_buckets(step, len(rows) // _CURVE_POINTS)
    if at:
        # No point pools episodes from inside and outside the window.
        bucket = bucket + (step >= at[0]) + (step > at[1])
    values = sample.values[rows]
    parts = {"all": values, "slice": np.where(inside, values, np.nan), "rest": np.where(inside, np.nan, values)}
    grouped = pd.DataFrame({**parts, "fraction": inside, "rl_step": step}).groupby(bucket)
    curve = grouped[[*parts, "fraction"]].mean().assign(episodes=grouped.size())
    return curve.set_index(grouped["rl_step"].min())
