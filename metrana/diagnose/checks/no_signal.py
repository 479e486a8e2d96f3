"""Nothing to learn from: the goal is never reached, or groups of completions have equal rewards or are cut off."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import EVER, Series

_FEWEST = 50  # episodes without the goal that mean something
_RARE = 0.01  # a success rate that is as good as never
_MOST_GROUPS, _MOST_COMPLETIONS = 0.8, 0.5
_EXPLORE = "Check that the goal can be reached and is rewarded. Then explore more, shape the reward or start easier."


def no_signal(run: RunData) -> Iterator[Finding]:
    returns = run.signal("return")
    if returns is None or not run.outcome.is_known:
        raise Unchecked("Log more episodes, each with its episode_reward.")
    found = [_cut_off(run, returns), _equal_groups(run, returns), _never_reached(run, returns), _constant(run, returns)]
    if best := max(filter(None, found), key=lambda one: one.is_fault, default=None):
        yield best


def _never_reached(run: RunData, returns: Series) -> Finding | None:
    success = run.success
    if success is None or len(success) < _FEWEST or success.rows is None:
        return None
    is_reached = success.values > 0
    early, late = success.part(0, 0.1), success.part(0.75, 1)
    # A policy that found the goal at first and then lost it had a signal.
    if max(is_reached.mean(), *(is_reached[success.places(steps)].mean() for steps in (early, late))) > _RARE:
        return None
    if is_reached.any():
        share = success.share(run.by_row(success) > 0, f"{success.name}:last > 0")
        evidence = say("{} was above zero in only {} of {} episodes.", success, share, success.count())
    else:
        evidence = say("The goal was never reached: {} was zero in all {} episodes.", success, success.count())
    theirs = [one for one in run.namesakes(success) if len(one.within(late))]
    have_reached = bool(theirs) and all(np.mean(one.within(late) > 0) > 10 * _RARE for one in theirs)
    if have_reached:
        evidence = joined(evidence, excursions.beside_peers(success, theirs, late))
    # Returns that differ are a signal of their own, and then any fault at all would keep the run from its goal.
    is_symptom = bool(np.mean(returns.values == np.median(returns.values)) < 0.9)
    is_fault = have_reached or not (is_symptom or run.is_live or run.outcome.has_learned)
    example = run.example(returns, late)
    return Finding(is_fault, success.span, success.name, evidence, _EXPLORE, example=example, is_symptom=is_symptom)


def _constant(run: RunData, returns: Series) -> Finding | None:
    """Equal returns above zero may be full marks, as may any that the run had to learn."""
    level = returns.values[-1]
    steps = excursions.lasts_from(returns, returns.values == level)
    if level > 0 or steps is None or returns.rows is None:
        return None
    is_from_start = all(np.mean(returns.within(one) == level) >= 1 - _RARE for one in (returns.part(0, 0.1), EVER))
    steps = returns.span if is_from_start else steps
    harm = run.outcome.harm(steps, run.outcome.slack)
    # A policy that got worse may always get the lowest return, but seldom exactly nothing.
    has_stopped = level == 0 and np.mean(returns.within(steps) == 0) > 0.95 and harm is not None and harm.kind == "fall"
    if len(returns.within(steps)) < _FEWEST or harm is None or not (is_from_start or has_stopped):
        return None
    if level == 0 and returns.values.min() < 0 and is_from_start:
        return None
    share = returns.share(run.by_row(returns) == level, f"{returns.name}:last == {level:.17g}", steps)
    template = "{0} of the {1} episodes in {1:when} had the same return, {2:g}, so no action looks better than another."
    evidence = say(template, share, returns.count(steps), level)
    consequence, example = harm.text if harm.kind != "no_learning" else "", run.example(returns, steps)
    return Finding(harm.is_grave, steps, returns.name, evidence, _EXPLORE, consequence, "", example, not is_from_start)


def _equal_groups(run: RunData, returns: Series) -> Finding | None:
    series = run.signal("group_spread") or run.signal("equal_groups")
    if series is None or len(series) < 10:
        return None
    is_spread = series is run.signal("group_spread")
    blocks = Series("", "", series.steps, (series.values == 0) * 1.0 if is_spread else series.values).blocks(5)
    is_mostly = np.repeat(blocks.means >= _MOST_GROUPS, blocks.counts)
    if not (steps := excursions.lasts_from(series, is_mostly)):
        return None
    condition = f"{series.name}:last == 0" if is_spread and series.rows is not None else ""
    share = series.share(run.by_row(series) == 0, condition, steps) if condition else series.mean(steps)
    evidence = say("{0:%} of the groups in {0:when} had equal rewards, and so taught nothing.", share)
    harm = run.outcome.harm(steps)
    # Groups are also equal once every completion is right.
    is_mastered = returns.mean(steps).value > returns.values.min() + 0.8 * np.ptp(returns.values)
    if is_mastered or harm is None:
        advice = "If these prompts are solved, drop them or add harder ones."
        return Finding(False, steps, series.name, evidence, advice, condition=condition, is_symptom=True)
    advice = (
        "Read a group. If its completions are alike, raise the temperature; if not, check the grader, or ease the task."
    )
    example = run.example(series, steps, 0)
    return Finding(harm.is_grave, steps, series.name, evidence, advice, harm.text, condition, example)


def _cut_off(run: RunData, returns: Series) -> Finding | None:
    series = (run.signal("completion_length") and run.signal("truncated")) or run.signal("cut_off")
    if not series or len(series) < 10:
        return None
    blocks = series.blocks(5)
    if not (steps := excursions.lasts_from(series, np.repeat(blocks.means >= _MOST_COMPLETIONS, blocks.counts))):
        return None
    theirs = excursions.peer_medians(run, series, steps)
    evidence = say("{0:%} of the completions in {0:when} were cut off at the length limit.", series.mean(steps))
    harm = None if theirs and min(theirs) >= _MOST_COMPLETIONS else run.outcome.harm(steps)
    advice = "Raise the limit on a completion's length, and check that the model can give its end token."
    condition = f"{series.name}:last == 1" if series.rows is not None else ""
    is_fault, example = bool(harm and harm.is_grave), run.example(series, steps, 1)
    return Finding(is_fault, steps, series.name, evidence, advice, harm.text if harm else "", condition, example)
