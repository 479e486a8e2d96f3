"""Updates that are far too large or too small, by the KL, the clipped share, the gradient or the learning rate."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.judging import Rarity, judged
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series
from metrana.explain.facts import Span


class _Limits(NamedTuple):
    """Lower limits find milder faults, and blame more of the spikes that come with any learner's bad patch."""

    jump: float  # times the median of its own past
    least: float  # a value below this is no jump, whatever the past
    high: float  # a median above this is a hint
    insane: float  # a value above this needs no past
    beside_peers: float  # times the highest of the peers


_LIMITS = {
    "learning_rate": _Limits(4, 0, 0.015, np.inf, 2.5),
    "kl": _Limits(10, 0.1, 0.08, 0.5, 4),
    "clip_fraction": _Limits(4, 0.5, 0.4, 0.65, 3),
    "reference_kl": _Limits(100, 1, np.inf, np.inf, 20),
    "gradient_norm": _Limits(100, 0, np.inf, np.inf, 100),
}
_OF_A_NETWORK = ("gradient_norm", "value_loss", "policy_loss")
_STILL_KL = 1e-6  # an update that moves the policy less than this does nothing
_TINY_RATE = 3e-6  # only a language model learns at less
_GROWN = 10  # times its earlier level, for a learning rate or a gradient that never stops growing
# A plain "kl" may be a world model's, or the distance from a reference model. Those are large by design.
_OF_AN_UPDATE = re.compile(r"approx|ppo|policy|mean_kl|clip", re.IGNORECASE)
_TOO_LARGE = (
    "Lower the learning rate or the epochs for each batch. Check the clip range, and the old log-probabilities."
)
_TOO_SMALL = "The policy hardly moves. Check the learning rate and its schedule, and that gradients reach the policy."
_SCHEDULE = "Check the learning rate's schedule: its direction, and the steps that it counts."


def unstable_updates(run: RunData) -> Iterator[Finding]:
    signals = [(role, one) for role in _LIMITS for one in run.signals(role)]
    tests = _negative, _growing, _too_large, _always_high, _too_small
    seen = [finding for role, one in signals for test in tests if (finding := test(run, role, one))]
    # What follows a NaN means nothing: a ratio of NaN counts as clipped.
    lost = min(
        (one.rl_step for one in run.non_finite if one.is_lasting and one.is_nan and one.role in _LIMITS), default=np.inf
    )
    if seen := [one for one in seen if one.steps[0] < lost or one.is_setting]:
        best = min(seen, key=lambda one: (not one.is_fault, one.is_symptom, not one.consequence, one.steps[0]))
        together = [one for one in seen if _go_together(run, one, best)]
        # A learning rate that goes with it is the reason for a KL, and so is told first.
        first = together[0] if together[0].is_setting else best
        others = {one.subject: one.evidence for one in reversed(together) if one.subject != first.subject}
        evidence = joined(first.evidence, *list(others.values())[::-1][:2])
        yield replace(best, subject=first.subject, evidence=evidence, advice=first.advice, is_setting=first.is_setting)
    if not {role for role, _ in signals} - {"learning_rate"}:
        raise Unchecked("Log each update's approx_kl, clip_fraction or grad_norm, and its learning_rate.")


def _go_together(run: RunData, one: Finding, best: Finding) -> bool:
    slack = run.outcome.slack
    is_alike = (one.advice == _TOO_SMALL) == (best.advice == _TOO_SMALL)
    return is_alike and one.steps[0] <= best.steps[1] + slack and best.steps[0] <= one.steps[1] + slack


def _negative(run: RunData, role: str, series: Series) -> Finding | None:
    if role != "learning_rate" or np.count_nonzero(series.values < 0) < 3:
        return None
    steps = int(series.steps[(series.values < 0).argmax()]), series.span[1]
    evidence = say("{0} went below zero, which undoes learning: it was {1} in {1:when}.", series, series.mean(steps))
    return judged(run, "broken", steps, series.name, evidence, _SCHEDULE, is_setting=True)


def _growing(run: RunData, role: str, series: Series) -> Finding | None:
    """A warm-up is over by a quarter of the run, and an adaptive rate goes both ways."""
    if role not in ("learning_rate", "gradient_norm") or len(series) < 10:
        return None
    is_rate, (early, late) = role == "learning_rate", (series.part(0.15, 0.25), series.part(0.9, 1))
    means, harm = series.blocks(1, 10).means, run.outcome.harm(series.span)
    if np.mean(np.diff(means) > 0) < 0.85 or series.median(late) < _GROWN / 3 * series.median(early):
        return None
    if series.median(late) < _GROWN * series.median(series.part(0, 0.02)) or not (
        harm or (is_rate and not run.is_live)
    ):
        return None
    evidence = series.movement(series.part(0, 0), series.part(1, 1))
    # Some warm-ups take the whole of a short run. Those rise in a straight line, to a modest rate.
    rarity: Rarity = "odd" if is_rate and series.values[-1] > _LIMITS[role].high else "hint"
    advice = _SCHEDULE if is_rate else "Check that the gradients are set to zero before each update."
    return judged(run, rarity, series.span, series.name, evidence, advice, is_setting=is_rate)


def _too_large(run: RunData, role: str, series: Series) -> Finding | None:
    limits, values, is_rate = _LIMITS[role], series.values, role == "learning_rate"
    if role == "kl" and not _OF_AN_UPDATE.search(series.name) and (run.is_language_model or values.min() > 0.1):
        limits = _LIMITS["reference_kl"]
    early = series.part(0, 0.1)
    theirs = excursions.peer_medians(run, series, early)
    if theirs and series.median(early) > limits.beside_peers * max(theirs) > 0:
        evidence = excursions.beside_peers(series, run.namesakes(series), early)
        rarity: Rarity = "odd" if is_rate or series.median(early) > limits.high else "hint"
        return judged(run, rarity, series.span, series.name, evidence, _TOO_LARGE, is_setting=is_rate)
    has_jumped = values > np.maximum(limits.jump * excursions.usual(series), limits.least)
    if limits.insane == np.inf:
        # These swing or grow widely by design, so only a value far beyond the recent past's highest counts.
        earlier = np.maximum.accumulate(np.append(0, values))[np.maximum(np.arange(len(values)) - 1, 0)]
        has_jumped &= (values > limits.jump / 2 * earlier) & (np.arange(len(values)) > len(values) // 10)
    is_insane = values > limits.insane

    def counts(steps: Span) -> bool:
        within, harm = series.within(steps), run.outcome.harm(steps)
        is_far = np.count_nonzero(within > limits.insane) >= 3 or within.max() > 2 * limits.insane
        return bool(is_far) or bool(harm and (harm.kind == "fall" or is_rate))

    if not (steps := excursions.worst(run, filter(counts, excursions.spans(series, has_jumped | is_insane)))):
        return None
    within = series.within(steps)
    first, before = (steps[0], steps[0]), excursions.just_before(series, steps[0])
    if before:
        evidence = series.movement(before, first)
    else:
        evidence = say("{0} was {1} in {1:when}, far above the usual range.", series, series.mean(first))
    if series.mean(peak := excursions.highest(series, steps)).value > 2 * within[0]:
        evidence = joined(evidence, say("It reached {0} in {0:when}.", series.mean(peak)))
    is_chronic = role == "kl" and is_insane.sum() >= max(10, len(values) / 3) and _OF_AN_UPDATE.search(series.name)
    # The gradient's norm follows the size of the values and of the observations.
    rarity = "hint" if role == "gradient_norm" else "broken" if is_chronic else "odd"
    if is_rate or is_chronic:
        steps = steps[0], int(series.steps[values >= min(within[0], limits.insane)][-1])
    return judged(run, rarity, steps, series.name, evidence, _TOO_LARGE, is_setting=is_rate)


def _always_high(run: RunData, role: str, series: Series) -> Finding | None:
    high = _LIMITS[role].high / (10 if role == "learning_rate" and run.is_language_model else 1)
    if series.median() <= high or (role == "kl" and not _OF_AN_UPDATE.search(series.name)):
        return None
    is_rate, steps = role == "learning_rate", (int(series.steps[(series.values > high).argmax()]), series.span[1])
    evidence = say("{0} was {1} in {1:when}, which is high for a neural network.", series, series.mean(steps))
    if not is_rate:
        evidence = say("{0} was {1} in {1:when}, above the usual range.", series, series.mean(steps))
    # A table or a linear policy takes a rate that would wreck a network. The first has no loss, the second a sane KL.
    kl = run.signal("kl")
    is_network = kl.values.max() > _LIMITS["kl"].high if kl else any(map(run.signal, _OF_A_NETWORK))
    if is_rate and not is_network:
        return None
    rarity: Rarity = "odd" if is_rate and series.median() > 3 * high else "hint"
    return judged(run, rarity, steps, series.name, evidence, _TOO_LARGE, is_setting=is_rate)


def _too_small(run: RunData, role: str, series: Series) -> Finding | None:
    if role not in ("learning_rate", "kl", "gradient_norm") or len(series) < 10 or run.outcome.is_solved:
        return None
    is_rate, half, values = role == "learning_rate", series.part(0, 0.5), np.abs(series.values)
    theirs, steps = excursions.peer_medians(run, series, half), series.span
    evidence = say("{0} was only {1} in {1:when}.", series, series.mean())
    # A collapsed policy does not move either, but it had to move a long way to get there.
    if theirs and np.quantile(np.abs(series.within(half)), 0.95) * (5 if is_rate else 30) < min(theirs):
        evidence = excursions.beside_peers(series, run.namesakes(series), half)
    elif is_rate and (ended := excursions.lasts_from(series, values <= values.max() / 300)):
        # A schedule may well reach nothing at the very end.
        if ended[0] > series.part(0, 0.6)[1]:
            return None
        if values.any():
            evidence = series.movement(excursions.highest(series, series.span), ended)
    elif not _is_still(run, role, values):
        return None
    # With no reward to go by, the gradient is nothing too. That is for `no_signal` to tell.
    returns = run.signal("return")
    has_rewards = returns is not None and np.mean(returns.values == returns.median()) < 0.9
    rarity: Rarity = "odd" if has_rewards or (is_rate and not values.any()) else "hint"
    return judged(run, rarity, steps, series.name, evidence, _TOO_SMALL, is_setting=is_rate)


def _is_still(run: RunData, role: str, values: np.ndarray) -> bool:
    if role == "learning_rate":
        return bool(values.max() < _TINY_RATE / (1000 if run.is_language_model else 1)) and not run.outcome.has_learned
    if role == "gradient_norm":
        return not values.any()
    # A learner that takes one step on each batch has a KL of exactly zero, but its entropy moves.
    entropy = run.signal("entropy")
    is_frozen = entropy is not None and np.ptp(entropy.values) <= 0.02 * np.abs(entropy.values).max()
    return bool(
        np.quantile(values, 0.95) < _STILL_KL
        and not run.outcome.has_learned
        and (is_frozen or (entropy is None and values.any()))
    )
