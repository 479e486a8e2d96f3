"""A change that begins at a resume, a rewind, a fork or a change of config."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import Text, joined
from metrana.diagnose.finding import Finding
from metrana.diagnose.outcome import Harm
from metrana.diagnose.run_data import Event, RunData
from metrana.diagnose.series import Series

_KINDS = ("config", "resume", "rewind", "fork")
# What a checkpoint should restore, and by what factor it must jump across the event to count as lost.
_STATE = {"normaliser_count": 2, "learning_rate": 2, "exploration": 2, "action_std": 1.5, "entropy": 1.5}
_DEEP = 0.5  # a fall of this depth right at a resume is a fault even if the run learned it all again
_RESTORE = "Check that the checkpoint restores everything: the weights, the optimiser, schedules and any normaliser."


def resume(run: RunData) -> Iterator[Finding]:
    for step, grouped in groupby(
        (one for one in run.events if one.kind in _KINDS and one.rl_step >= 0), lambda one: one.rl_step
    ):
        events = sorted(grouped, key=lambda one: _KINDS.index(one.kind))
        is_resume = events[-1].kind != "config"
        lost = [found for role in _STATE for one in run.signals(role) if (found := _jump(role, one, step))]
        harm, is_fault = _harm(run, step, has_lost_state=is_resume and bool(lost), is_resume=is_resume)
        if harm is None and not (lost and events[0].kind != "config"):
            continue
        subject = events[0].subject if events[0].kind == "config" else lost[0][0] if lost else events[0].kind
        evidence = joined(*_told(events), *(text for _, text in lost[:2]))
        advice = _RESTORE if events[0].kind != "config" else f"If {subject} was not meant to change so, set it back."
        steps = step + 1, max(harm.steps[1] if harm else 0, step + 1)
        example = run.example(run.signal("return"), harm.steps) if harm else None
        yield Finding(is_fault, steps, subject, evidence, advice, harm.text if harm else "", example=example)


def _told(events: list[Event]) -> Iterator[str]:
    if events[-1].kind != "config":
        yield events[-1].text
    yield from [one.text for one in events if one.kind == "config"][:3]


def _jump(role: str, series: Series, step: int) -> tuple[str, Text] | None:
    """How a signal jumped across the event, if it did so by more than it had been moving."""
    before, place = excursions.just_before(series, step + 1), int(np.searchsorted(series.steps, step, side="right"))
    if before is None or place == len(series):
        return None
    # A signal that is logged after the update may show the old state once more.
    for later in range(place, min(place + 2, len(series))):
        old, new = series.values[place - 1], series.values[later]
        has_jumped = max(abs(old), abs(new)) > _STATE[role] * min(abs(old), abs(new))
        is_new = abs(new - old) > 2 * np.abs(np.diff(series.within(before))).max(initial=0)
        if has_jumped and (new < old if role == "normaliser_count" else is_new):
            after = int(series.steps[later])
            return series.name, series.movement((before[1], before[1]), (after, after))
    return None


def _harm(run: RunData, step: int, *, has_lost_state: bool, is_resume: bool) -> tuple[Harm | None, bool]:
    outcome = run.outcome
    fall = outcome.fall_after((step, step + 1), lead=0)
    if fall and fall.began >= step - outcome.slack:
        # The first episodes to end after a restart are the short ones, which can look like a brief dip.
        is_real = fall.last - step > outcome.slack
        return outcome.of_fall(fall), fall.is_lasting or (
            is_resume and (has_lost_state or (is_real and fall.depth > _DEEP))
        )
    lag = outcome.lag
    if (
        lag
        and step - outcome.slack <= lag.since <= step + (3 if has_lost_state or not is_resume else 1) * outcome.slack
    ):
        return outcome.of_lag(lag), has_lost_state or not is_resume
    return None, False
