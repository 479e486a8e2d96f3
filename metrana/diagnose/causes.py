"""From what the checks saw to one finding for each cause, with its effects in its text."""

from collections.abc import Sequence
from dataclasses import replace

from metrana.diagnose.checks import CHECKS
from metrana.diagnose.figures import joined
from metrana.diagnose.finding import Finding
from metrana.diagnose.outcome import Outcome

_RANKS = {check.__name__: rank for rank, check in enumerate(CHECKS)}
_EVENTS = ("resume", "task_change")  # even as notices, they account for what begins with them
_OF_THE_RETURN = ("odd_run", "change")  # they only say that the return is low, as a cause's own text does
_NEVER_EFFECTS = (*_EVENTS, "reward_hacking", "time_limit")
_OF_THE_LEARNER = ("unstable_updates", "non_finite", "action_saturation", "policy_collapse", "value_function")
_MOST_EFFECTS = 3  # that are told; more bury the cause


def by_cause(findings: Sequence[Finding], outcome: Outcome) -> list[Finding]:
    """Faults come before notices, and the earlier of two causes first."""
    pending = _promoted(findings, outcome.slack)
    causes: list[Finding] = []
    while pending:
        cause = _next_cause(pending, outcome.slack)
        effects = [one for one in pending if one is not cause and _accounts_for(cause, one, outcome)]
        pending = [one for one in pending if one is not cause and not any(one is effect for effect in effects)]
        # Later stages of one curriculum are no news.
        if not any(
            (one.check, one.subject) == ("task_change", cause.subject) == (cause.check, one.subject) for one in causes
        ):
            causes.append(_with_effects(cause, effects))
    causes.sort(key=lambda one: (not one.is_fault, not one.is_fault and _is_idle(one)))
    return _with_failure(causes, outcome)


def _with_failure(causes: list[Finding], outcome: Outcome) -> list[Finding]:
    """A run that failed outright has a fault. If no check is sure of one, it is the first lead."""
    # A task that got harder lowers the return of a healthy learner too.
    if not causes or causes[0].is_fault or any(one.check == "task_change" for one in causes):
        return causes
    lead = causes[0]
    if lead.check not in (*_OF_THE_LEARNER, "observation") or _is_idle(lead):
        return causes
    if not (failure := outcome.failure(lead.steps[0])):
        return causes
    others = [one for one in causes[1:] if one.consequence != failure.text or one.check not in _OF_THE_RETURN]
    return [replace(lead, is_fault=True, consequence=failure.text), *others]


def _promoted(findings: Sequence[Finding], slack: int) -> list[Finding]:
    """A notice on the learner is a fault if it lasted until a fault that it can have caused."""

    def has_led_to(notice: Finding, fault: Finding) -> bool:
        # Actions go to their bounds, and entropy goes, after a collapse of any cause.
        may_precede = not notice.is_symptom or notice.check not in ("action_saturation", "policy_collapse")
        is_effect = (fault.check == "change" and may_precede) or (
            not notice.is_symptom and fault.check in _OF_THE_LEARNER and not fault.is_setting and not fault.condition
        )
        return fault.is_fault and is_effect and notice.steps[0] - slack <= fault.steps[0] <= notice.steps[1] + slack

    causes = [
        one
        for one in findings
        if one.check in (*_OF_THE_LEARNER, "observation")
        and one.check != "non_finite"
        and any(has_led_to(one, other) for other in findings if other.check != "non_finite" or not other.example)
    ]
    return [replace(one, is_fault=True) if any(one is cause for cause in causes) else one for one in findings]


def _is_idle(notice: Finding) -> bool:
    """Whether a notice says nothing on why the training went as it did."""
    return notice.check in _OF_THE_RETURN or (notice.check in ("time_limit", "non_finite") and not notice.consequence)


def _rank(finding: Finding) -> int:
    """A user's own check knows the task best, and so comes first."""
    return _RANKS.get(finding.check, -1)


def _next_cause(pending: Sequence[Finding], slack: int) -> Finding:
    def standing(one: Finding) -> tuple[bool, ...]:
        return (
            not (one.is_fault or one.check in _EVENTS),
            one.check in _OF_THE_RETURN,
            not one.is_fault and _is_idle(one),
            one.is_symptom,
        )

    best = min(map(standing, pending))
    rivals = [one for one in pending if standing(one) == best]
    # A symptom often has no date of its own.
    first = min(one.steps[0] for one in rivals)
    earliest = [one for one in rivals if one.is_symptom or one.steps[0] <= first + slack]
    return min(earliest, key=lambda one: (_rank(one) > _RANKS["task_change"], not one.is_setting, _rank(one)))


def _accounts_for(cause: Finding, effect: Finding, outcome: Outcome) -> bool:
    slack, (first, last) = outcome.slack, cause.steps
    begins_with = abs(effect.steps[0] - first) <= slack
    if fall := outcome.fall_after(cause.steps, slack):
        last = max(last, fall.last)
    overlaps = effect.steps[0] <= last + 2 * slack and effect.steps[1] >= first
    if effect.check not in _RANKS:
        return False
    if effect.check == "change" and not effect.evidence:
        return cause.is_fault or cause.consequence == effect.consequence
    if effect.check == "change" and (cause.is_fault or cause.check in _EVENTS or not effect.is_fault):
        is_news = cause.check == "change" or (not cause.is_fault and cause.check != "task_change" and not begins_with)
        is_same_slice = bool(cause.condition) and cause.condition == effect.condition
        return overlaps and (effect.steps[0] >= first - 3 * slack or is_same_slice) and not is_news
    if cause.check == "task_change":
        is_part = effect.check in ("reward_hacking", "odd_run") or effect.subject in cause.subject
        is_gentle = begins_with and not cause.is_symptom and effect.check not in ("non_finite", *_EVENTS)
        return is_gentle or (
            is_part and overlaps and not (effect.check == "odd_run" and effect.is_fault) and effect.check not in _EVENTS
        )
    if cause.check == "resume" and begins_with:
        return effect.check != "resume"
    if not cause.is_fault:
        return bool(effect.consequence) and effect.consequence == cause.consequence and not effect.is_fault
    if effect.check in _NEVER_EFFECTS or cause.check in _OF_THE_RETURN:
        return False
    if effect.check == "weak_slice":
        return bool(cause.condition) or begins_with
    has_passed = fall is not None and not fall.reaches_end
    return overlaps if has_passed else effect.steps[1] >= first


def _with_effects(cause: Finding, effects: list[Finding]) -> Finding:
    effects = sorted(effects, key=lambda one: (one.is_symptom, one.steps[0]))
    told = [
        one for one in effects if one.check not in (*_OF_THE_RETURN, "weak_slice") and (one.is_fault or one.consequence)
    ]
    told = [one for one in told if one.subject not in cause.evidence]
    is_fault = cause.is_fault or (cause.check == "resume" and any(one.is_fault for one in effects))
    return replace(
        cause,
        is_fault=is_fault,
        evidence=joined(
            cause.evidence, *(one.evidence for one in told[:_MOST_EFFECTS] if cause.check != "task_change")
        ),
        consequence=cause.consequence
        or next((one.consequence for one in effects if one.consequence and cause.check != "reward_hacking"), ""),
        example=cause.example or next((one.example for one in effects if one.example), None),
    )
