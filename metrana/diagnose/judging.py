"""From what a check saw to a finding. How much harm it takes to call that a fault depends on how rare it is."""

from collections.abc import Iterable
from typing import Literal

from metrana.diagnose.finding import Finding
from metrana.diagnose.run_data import RunData
from metrana.explain.facts import Span

# "broken": no working training has it, so it is a fault unless the task was solved all the same.
# "odd": a fault if grave harm goes with it, and otherwise a notice.
# "hint": many faults look like this, and some healthy runs do. It is a notice, and none if the task was solved.
Rarity = Literal["broken", "odd", "hint"]


def judged(
    run: RunData, rarity: Rarity, steps: Span, subject: str, evidence: str, advice: str, *, is_setting: bool = False
) -> Finding | None:
    outcome = run.outcome
    harm = outcome.harm(steps)
    is_grave = bool(harm and harm.is_grave)
    if rarity == "hint" and outcome.is_solved:
        return None
    return Finding(
        is_fault={"broken": is_grave or not outcome.is_solved, "odd": is_grave, "hint": False}[rarity],
        steps=steps,
        subject=subject,
        evidence=evidence,
        advice=advice,
        consequence=harm.text if harm else "",
        example=run.example(run.signal("return"), harm.steps if harm else steps),
        is_symptom=rarity == "hint",
        is_setting=is_setting,
    )


def strongest(findings: Iterable[Finding | None]) -> list[Finding]:
    """The first of the surest, in a list that is empty if there is none."""
    return sorted(filter(None, findings), key=lambda one: (not one.is_fault, one.is_symptom))[:1]
