"""Entropy, exploration or the actions' spread vanished while the task was unsolved."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import Text, moved, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import Harm
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series
from metrana.explain.facts import Span

# What is left of the starting value when it has vanished. Healthy policies get there too, but only as they succeed.
_VANISHED = 0.1
_BESIDE_PEERS = 0.3  # the same, as a part of what the least random peer has at that time
_ADVICE = (
    "Raise the entropy bonus or the exploration, or lower the learning rate. Check the signs in the policy's loss."
)


def policy_collapse(run: RunData) -> Iterator[Finding]:
    roles = ["action_std"] if run.signals("action_std") else ["entropy"]
    signals = [(role, one) for role in (*roles, "exploration") for one in run.signals(role)]
    seen = [(series, *found) for role, series in signals if (found := _vanished(run, role, series))]
    for series, steps, evidence in [*seen, *_one_action(run)]:
        harm = run.outcome.harm(steps)
        if harm is None and _is_unsolved(run) and not run.is_live and steps[0] <= series.part(0, 0.5)[1]:
            harm = _stalled(run)
        if harm and not run.outcome.is_solved:
            example = run.example(run.signal("return"), harm.steps)
            # Every fixed policy repeats itself, so that alone does not say why it is a bad one.
            is_symptom = series.rows is not None
            yield Finding(harm.is_grave, steps, series.name, evidence, _ADVICE, harm.text, "", example, is_symptom)
            return
    if not signals and run.actions is None:
        raise Unchecked("Log the policy's entropy or action_std, or the actions.")


def _vanished(run: RunData, role: str, series: Series) -> tuple[Span, Text] | None:
    if len(series) < 5:
        return None
    spread = _as_spread(run, role, series)
    theirs = [(one.steps, _as_spread(run, role, one)) for one in run.namesakes(series)]
    if theirs:
        least = np.min([np.interp(series.steps, *one) for one in theirs], axis=0)
        steps = excursions.lasts_from(series, spread < _BESIDE_PEERS * least)
        # Exploration that a schedule ends at once differs from the peers' only at the start.
        early = series.part(0, 0.1)
        if steps is None and np.mean((spread < _BESIDE_PEERS * least)[series.places(early)]) > 0.5:
            steps = early
        if steps and excursions.peer_medians(run, series, steps):
            return steps, excursions.beside_peers(series, run.namesakes(series), steps)
    if role == "exploration":
        # A low rate is the plan, unless the run never had a higher one.
        is_absent = np.quantile(spread, 0.98) < 0.02
        return (series.span, say("{0} was only {1} in {1:when}.", series, series.mean())) if is_absent else None
    steps = excursions.lasts_from(series, spread < _VANISHED * np.maximum.accumulate(spread))
    if steps is None:
        return None
    return steps, series.movement(excursions.highest(series, (series.span[0], steps[0])), steps)


def _as_spread(run: RunData, role: str, series: Series) -> np.ndarray:
    """The values on a scale whose 0 is no randomness. A continuous policy's entropy is the logarithm of that."""
    is_continuous = series.values.min() < 0 or (run.actions is not None and run.actions.bounds is not None)
    if role != "entropy" or not is_continuous:
        return series.values
    components = len(run.actions.names) if run.actions else max(round(series.values[0] / 1.42), 1)
    return np.exp(np.clip(series.values / components, -50, 50))


def _one_action(run: RunData) -> Iterator[tuple[Series, Span, Text]]:
    actions, length = run.actions, run.signal("length")
    if actions is None or length is None or length.rows is None:
        return
    is_long = run.by_row(length)[actions.rows] >= 5
    widest = run.of_episodes(
        "action/range", np.where(is_long, (actions.high - actions.low).max(axis=1), np.nan), actions.rows
    )
    if len(widest) < 20:
        return
    is_still = widest.values <= 0.01 * widest.values.max()
    steps = excursions.lasts_from(widest, is_still)
    if steps and (before := excursions.just_before(widest, steps[0])):
        change = moved(widest.mean((widest.span[0], before[1])), widest.mean(steps))
        yield widest, steps, say("The range of the actions within an episode {}.", change)


def _is_unsolved(run: RunData) -> bool:
    success = run.signal("success")
    return success is not None and success.mean(success.part(0.8, 1)).value < 0.2 and not run.peers


def _stalled(run: RunData) -> Harm:
    success = run.signal("success")
    assert success is not None
    late = success.mean(success.part(0.8, 1))
    return Harm("no_learning", True, late.steps, say("{0} was only {1:%} in {1:when}.", success, late))
