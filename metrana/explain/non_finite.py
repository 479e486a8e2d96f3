"""A stretch of RL steps in which many values are NaN or infinite. The statistics alone would be silent on it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from metrana.explain import symptoms, wording
from metrana.explain.explanation import FINDING_COLUMNS, Explanation, frame_of, symptom_frame
from metrana.explain.facts import Measured, Sentence, Span
from metrana.explain.measuring import Measurer
from metrana.explain.narrating import curve
from metrana.explain.stats import verdicts
from metrana.explain.stats.affected import SIZEABLE
from metrana.explain.stats.candidates import FEWEST_IN_SLICE
from metrana.explain.stats.population import Slice
from metrana.read.timeline import RLStepRange

# The share of NaN that makes RL steps a stretch: first one with mostly NaN is looked for, and then one with many. Below
# that, NaN is a note beside the explanation of the finite values.
_SHARES = (0.5, 0.05)


@dataclass(frozen=True)
class NonFiniteStretch:
    count: Measured
    finite: Measured
    is_lasting: bool

    @property
    def steps(self) -> Span:
        return self.count.steps

    @property
    def share(self) -> float:
        return self.count.value / (self.count.value + self.finite.value)

    @property
    def is_dominant(self) -> bool:
        """Whether it matters more than any change of the finite values."""
        return self.share >= _SHARES[0]

    @property
    def sentence(self) -> Sentence:
        return wording.non_finite(self.count, self.finite)


def stretch_of(measurer: Measurer, within: Span | None = None) -> NonFiniteStretch | None:
    """The RL steps with the greatest excess of NaN, if there are any."""
    sample = measurer.sample
    first, last = within or sample.steps
    bad, good = (
        steps[(steps >= first) & (steps <= last)] for steps in (sample.non_finite_steps, sample.population.step)
    )
    if len(bad) < FEWEST_IN_SLICE:
        return None
    steps, place = np.unique(np.concatenate([bad, good]), return_inverse=True)
    for share in _SHARES:
        excess = np.append(0, np.cumsum(np.bincount(place, (np.arange(len(place)) < len(bad)) - share)))
        end = int((excess - np.minimum.accumulate(excess)).argmax())
        if not end:
            continue
        span = int(steps[excess[:end].argmin()]), int(steps[end - 1])
        # A few NaN in one small RL step are no stretch if most of the run's are elsewhere.
        if (count := measurer.non_finite(span)).value >= max(FEWEST_IN_SLICE, len(bad) / 2):
            return NonFiniteStretch(count, measurer.count(measurer.everyone, span), span[1] == sample.steps[1])
    return None


def explanation(
    measurer: Measurer, stretch: NonFiniteStretch, most_episodes: int, notes: list[Sentence]
) -> Explanation:
    source, sample, at = measurer.source, measurer.sample, stretch.steps
    found = [
        *symptoms.of_run_series(source.scope, source.run, at, at[0]),
        *symptoms.of_non_finite(source.scope, source.run, at),
    ]
    notes = [*notes, wording.sampled(sample.fraction)] if sample.fraction < 1 else notes
    plain = Explanation(
        source.run.name,
        source.selector.render(),
        "everywhere",
        (stretch.sentence, *(symptom.text for symptom in found), *notes),
        at=RLStepRange(*at),
        episodes=int(stretch.count.value + stretch.finite.value),
        sampled=sample.fraction,
        symptoms=symptom_frame(found),
        curve=curve(measurer, np.arange(len(sample.values)), None, at),
    )
    if stretch.share > 1 - SIZEABLE:
        return plain
    # The usual search for a slice, on 1 for a finite value and 0 for any other.
    flags = Measurer(source, source.read(sample.spans, most_episodes, is_finite=True))
    assessment = verdicts.assess(
        verdicts.periods_of(flags.population, np.arange(len(flags.sample.values)), *at), most=1
    )
    if not assessment.findings:
        return replace(plain, verdict="unexplained")
    sentence, row = _finding(flags, assessment.clauses, stretch, math.exp(assessment.log_p))
    sentences = (stretch.sentence, sentence, *plain.sentences[1:], wording.ASSOCIATION)
    return replace(plain, verdict="explained", sentences=sentences, findings=frame_of(FINDING_COLUMNS, [row]))


def _finding(
    flags: Measurer, clauses: Slice, stretch: NonFiniteStretch, p_value: float
) -> tuple[Sentence, dict[str, object]]:
    group, condition = flags.in_slice(clauses), flags.condition(clauses)
    rows = flags.rows(group, stretch.steps)
    is_finite = flags.sample.values[rows] == 1
    count = replace(stretch.count, episodes=group.episodes, value=float(np.sum(~is_finite)))
    finite = replace(stretch.finite, episodes=group.episodes, value=float(np.sum(is_finite)))
    example = flags.example(group, rows[is_finite.argmin()])
    return wording.non_finite_in(flags.who(clauses), count, finite, example), {
        **dict.fromkeys(["before", "after", "expected", "fraction_before"], math.nan),
        "condition": condition.filter,
        "series": condition.series,
        "kind": "rate",
        "share": count.value / stretch.count.value,
        "episodes": len(rows),
        "p_value": p_value,
        "term": None,
        "environment_id": example.environment_id,
        "episode": example.episode,
        "fraction_after": flags.share(group, stretch.steps).value,
    }
