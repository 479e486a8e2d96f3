"""Updates that are far too large or too small, by the KL, the clipped share, the gradient or the learning rate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import Harm
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series
from metrana.explain.facts import Span


class _Limits(NamedTuple):
    """Lower limits find milder faults, and blame more of the spikes that come with any learner's bad patch."""

    jump: float  # times the median of its own past
    least: float  # a value below this is no jump, whatever the past
    insane: float  # a value above this needs no past
    beside_peers: float  # times the highest of the peers


_LIMITS = {
    "learning_rate": _Limits(4, 0, 0.02, 2.5),
    "kl": _Limits(10, 0.1, 0.5, 4),
    "clip_fraction": _Limits(4, 0.5, 0.6, 3),
    "reference_kl": _Limits(100, 1, np.inf, 20),
    "gradient_norm": _Limits(100, 0, np.inf, 100),
}
_STILL_KL = 1e-6  # an update that moves the policy less than this does nothing
_TOO_LARGE = (
    "Lower the learning rate or the epochs for each batch, clip the gradient, or stop an update at a target KL."
)
_TOO_SMALL = "The policy hardly moves. Check the learning rate and its schedule, and that gradients reach the policy."


def unstable_updates(run: RunData) -> Iterator[Finding]:
    signals = [(role, one) for role in _LIMITS for one in run.signals(role)]
    found = [finding for role, one in signals for finding in (_too_large(run, role, one), _too_small(run, role, one))]
    if seen := [one for one in found if one]:
        # The first in `_LIMITS` among those that began together, so that a learning rate comes before the KL.
        best = min(seen, key=lambda one: (not one.is_fault, one.is_symptom, not one.consequence, one.steps[0]))
        best = next(one for one in seen if _is_with(run, one, best))
        others = [one.evidence for one in seen if one is not best and _is_with(run, one, best, is_strict=False)]
        rate = None if any(one.subject in _names(run) for one in seen) else _rising_rate(run, best.steps[0])
        yield replace(best, evidence=joined(best.evidence, *others[:2], rate))
    if not {role for role, _ in signals} - {"learning_rate"}:
        raise Unchecked("Log each update's approx_kl, clip_fraction or grad_norm, and its learning_rate.")


def _names(run: RunData) -> list[str]:
    return [one.name for one in run.signals("learning_rate")]


def _is_with(run: RunData, one: Finding, best: Finding, *, is_strict: bool = True) -> bool:
    is_as_sure = (one.is_fault, one.is_symptom) == (best.is_fault, best.is_symptom) or not is_strict
    return is_as_sure and one.advice == best.advice and abs(one.steps[0] - best.steps[0]) <= run.outcome.slack


def _too_large(run: RunData, role: str, series: Series) -> Finding | None:
    limits, values = _LIMITS[role], series.values
    has_jumped = values > np.maximum(limits.jump * excursions.usual(series), limits.least)
    if role in ("learning_rate", "gradient_norm", "reference_kl"):
        # These swing or grow widely by design, so only a value far beyond the recent past's highest counts.
        earlier = np.maximum.accumulate(np.append(0, values))[np.maximum(np.arange(len(values)) - 1, 0)]
        has_jumped &= (values > limits.jump / 2 * earlier) & (np.arange(len(values)) > len(values) // 10)
    candidates = excursions.spans(series, has_jumped | (values > limits.insane))
    early = series.part(0, 0.1)
    theirs = excursions.peer_medians(run, series, early)
    if theirs and series.median(early) > limits.beside_peers * max(theirs) > 0:
        evidence = excursions.beside_peers(series, run.namesakes(series), early)
        return _finding(run, role, series, series.span, evidence, run.outcome.harm(series.span), _TOO_LARGE)
    if theirs:
        # What its peers do too is usual for this task.
        candidates = [steps for steps in candidates if not _is_shared(run, series, steps)]
    if not (judged := excursions.worst(run, candidates)):
        return None
    steps, harm = judged
    is_insane = (
        np.count_nonzero(series.within(steps) > limits.insane) >= 3 or series.within(steps).max() > 4 * limits.insane
    )
    if not is_insane and (harm is None or harm.kind == "no_learning"):
        return None
    before, peak = excursions.just_before(series, steps[0]), excursions.highest(series, steps)
    if before:
        evidence = series.movement(before, (steps[0], steps[0]))
    else:
        evidence = say("{0} was {1} in {1:when}, far above the usual range.", series, series.mean((steps[0], steps[0])))
    if series.mean(peak).value > 2 * series.within(steps)[0]:
        evidence = joined(evidence, say("It reached {0} in {0:when}.", series.mean(peak)))
    return _finding(run, role, series, steps, evidence, harm, _TOO_LARGE)


def _is_shared(run: RunData, series: Series, steps: Span) -> bool:
    peaks = [values.max() for one in run.namesakes(series) if len(values := one.within(steps))]
    return bool(peaks) and series.within(steps).max() < 2 * np.median(peaks)


def _too_small(run: RunData, role: str, series: Series) -> Finding | None:
    if role not in ("learning_rate", "kl", "gradient_norm") or len(series) < 10:
        return None
    half, values = series.part(0, 0.5), np.abs(series.values)
    theirs, factor = excursions.peer_medians(run, series, half), 5 if role == "learning_rate" else 30
    # A collapsed policy does not move either, but it had to move a long way to get there.
    if theirs and np.quantile(np.abs(series.within(half)), 0.95) * factor < min(theirs):
        steps, evidence = series.span, excursions.beside_peers(series, run.namesakes(series), half)
    elif role == "kl" and values.any() and np.quantile(values, 0.95) < _STILL_KL:
        steps, evidence = series.span, say("{0} was only {1} in {1:when}.", series, series.mean())
    elif role == "learning_rate" and (ended := excursions.lasts_from(series, series.values <= values.max() / 1000)):
        # A schedule may well reach nothing at the very end.
        if ended[0] > series.part(0, 0.6)[1]:
            return None
        steps, evidence = ended, say("{0} was {1} in {1:when}.", series, series.mean(ended))
        if values.any() and ended[0] > series.span[0]:
            evidence = series.movement(excursions.highest(series, series.span), ended)
    else:
        return None
    harm = run.outcome.harm(steps, run.outcome.slack)
    return _finding(run, role, series, steps, evidence, harm, _TOO_SMALL) if harm else None


def _finding(
    run: RunData, role: str, series: Series, steps: Span, evidence: str, harm: Harm | None, advice: str
) -> Finding:
    return Finding(
        is_fault=bool(harm and harm.is_grave),
        steps=steps,
        subject=series.name,
        evidence=evidence,
        advice=advice,
        consequence=harm.text if harm else "",
        example=run.example(run.signal("return"), harm.steps) if harm else None,
        # The gradient's norm follows the size of the values and of the observations.
        is_symptom=role == "gradient_norm",
    )


def _rising_rate(run: RunData, step: int) -> str | None:
    rate = run.signal("learning_rate")
    if rate is None or not (before := excursions.just_before(rate, step + 1)):
        return None
    first, latest = (rate.span[0], rate.span[0]), (before[1], before[1])
    return rate.movement(first, latest) if rate.mean(latest).value > 2 * rate.mean(first).value else None
