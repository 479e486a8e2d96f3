"""Entropy, exploration or the actions' spread vanished while the task was unsolved."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, moved, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.judging import judged, strongest
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series

# What is left of the starting value when it has vanished. Healthy policies get there too, but only as they succeed.
_VANISHED = 0.12
_NONE = 0.01  # a spread that explores nothing, as a part of the actions' range
_UNIT_ENTROPY = 1.419  # of a Gaussian with a standard deviation of 1
_BESIDE_PEERS = 0.3  # the same, as a part of what the least random peer has at that time
_ADVICE = (
    "Raise the entropy bonus or the exploration, or lower the learning rate. Check the signs in the policy's loss."
)


def policy_collapse(run: RunData) -> Iterator[Finding]:
    role = "action_std" if run.signals("action_std") else "entropy"
    spreads, rates = ([one for one in run.signals(name) if len(one) >= 5] for name in (role, "exploration"))
    if not run.outcome.is_solved:
        yield from strongest(
            [
                *(_never_had(run, role, one) for one in spreads),
                *(_below_peers(run, role, one) for one in spreads),
                *(_below_peers(run, "exploration", one) for one in rates),
                *(_settled_on_worse(run, role, one) for one in spreads),
                *(_vanished(run, role, one) for one in spreads),
                *(_unexplored(run, one) for one in rates),
                _penalised(run),
                _one_action(run),
            ]
        )
    if not (run.signals(role) or run.signals("exploration")) and run.actions is None:
        raise Unchecked("Log the policy's entropy or action_std, or the actions.")


def _never_had(run: RunData, role: str, series: Series) -> Finding | None:
    early, width = series.part(0, 0.03), 2.0
    if run.actions is not None and run.actions.bounds is not None:
        width = min(float(np.min(run.actions.bounds[1] - run.actions.bounds[0])), width)
    # A language model is sure of most tokens from the start.
    if run.is_language_model or _as_spread(run, role, series)[series.places(early)].max() > _NONE * width:
        return None
    evidence = say("The policy began with almost no randomness. {0} was {1} in {1:when}.", series, series.mean(early))
    advice = (
        "Start with a wider policy: check the initial standard deviation, and the size of the last layer's weights."
    )
    return judged(run, "odd", series.span, series.name, evidence, advice, is_setting=_is_gaussian(run, role, series))


def _below_peers(run: RunData, role: str, series: Series) -> Finding | None:
    theirs = [(one.steps, _as_spread(run, role, one)) for one in run.namesakes(series)]
    if not theirs:
        return None
    least = np.min([np.interp(series.steps, *one) for one in theirs], axis=0)
    is_below, early = _as_spread(run, role, series) < _BESIDE_PEERS * least, series.part(0, 0.1)
    # Exploration that a schedule ends at once differs from the peers' only at the start.
    steps = excursions.lasts_from(series, is_below) or (early if is_below[series.places(early)].mean() > 0.5 else None)
    if not steps or not excursions.peer_medians(run, series, steps):
        return None
    return judged(
        run, "odd", steps, series.name, excursions.beside_peers(series, run.namesakes(series), steps), _ADVICE
    )


def _vanished(run: RunData, role: str, series: Series) -> Finding | None:
    spread = _as_spread(run, role, series)
    steps = excursions.lasts_from(series, spread < _VANISHED * np.maximum.accumulate(spread))
    returns = run.signal("return")
    if steps is None or returns is None or not run.outcome.is_known:
        return None
    harm = run.outcome.harm(steps)
    # In a healthy run the return rises first, and the policy then grows sure of what works.
    start, best = run.outcome.blocks.means[0], np.quantile(returns.values, 0.99)
    then = returns.mean((steps[0], steps[0] + run.outcome.slack)).value
    is_premature = then - start < (best - start) / 2
    fall = run.outcome.fall_after(steps)
    is_with_fall = fall is not None and abs(fall.began - steps[0]) <= 2 * run.outcome.slack
    if not (is_premature or (harm and (is_with_fall or harm.kind != "fall"))):
        return None
    evidence = series.movement(excursions.highest(series, (series.span[0], steps[0])), steps)
    # It is also what a run looks like that has learned all it can of a task that cannot always be won.
    is_odd = is_with_fall or (is_premature and steps[0] <= series.part(0, 0.5)[1])
    return judged(run, "odd" if is_odd else "hint", steps, series.name, evidence, _ADVICE)


def _unexplored(run: RunData, series: Series) -> Finding | None:
    """A low rate is the plan, unless the run hardly had a higher one."""
    steps = series.part(0.03, 1)
    highest = series.within(steps).max()
    if highest > 0.05 or (highest > 0.02 and not run.outcome.harm(series.span)):
        return None
    evidence = say("{0} was only {1} in {1:when}.", series, series.mean(steps))
    advice = "Explore for longer: check the steps over which the rate decays."
    return judged(run, "hint" if highest > 0.02 else "odd", series.span, series.name, evidence, advice, is_setting=True)


def _penalised(run: RunData) -> Finding | None:
    returns, setting = run.signal("return"), run.setting("ent_coef", "entropy_coef", "entropy_coeff", "entropy_cost")
    if returns is None or setting is None or setting[1] >= 0:
        return None
    evidence = say("{} is {:g}, so the policy is paid to stop exploring.", *setting)
    return judged(run, "odd", returns.span, setting[0], evidence, "Make it positive, or zero.", is_setting=True)


def _settled_on_worse(run: RunData, role: str, series: Series) -> Finding | None:
    spread, early, late = _as_spread(run, role, series), series.part(0, 0.03), series.part(0.75, 1)
    if not run.outcome.has_worsened or spread[series.places(late)].mean() > 0.7 * spread[series.places(early)].mean():
        return None
    evidence = joined(
        "The policy grew sure of actions that are worse than its first ones.", series.movement(early, late)
    )
    advice = "Check the signs of the policy's loss, the advantages and the reward that the learner is given."
    return judged(run, "hint", series.span, series.name, evidence, advice)


def _is_gaussian(run: RunData, role: str, series: Series) -> bool:
    has_bounds = run.actions is not None and run.actions.bounds is not None
    return role == "action_std" or (role == "entropy" and (has_bounds or series.values.min() < -1e-3))


def _as_spread(run: RunData, role: str, series: Series) -> np.ndarray:
    """The values on a scale whose 0 is no randomness. A Gaussian's entropy is the logarithm of its spread."""
    if role != "entropy" or not _is_gaussian(run, role, series):
        return series.values
    components = len(run.actions.names) if run.actions else max(round(series.values[0] / _UNIT_ENTROPY), 1)
    return np.exp(np.clip(series.values / components - _UNIT_ENTROPY, -50, 50))


def _one_action(run: RunData) -> Finding | None:
    """Every fixed policy repeats itself, so that alone does not say why it is a bad one."""
    actions, length = run.actions, run.signal("length")
    if actions is None or length is None or length.rows is None:
        return None
    is_long = run.by_row(length)[actions.rows] >= 5
    ranges = np.where(is_long, (actions.high - actions.low).max(axis=1), np.nan)
    if len(widest := run.of_episodes("action/range", ranges, actions.rows)) < 20:
        return None
    steps = excursions.lasts_from(widest, widest.values <= 0.01 * widest.values.max())
    if not steps or not run.outcome.harm(steps):
        return None
    evidence = say("The range of the actions within an episode was only {0} in {0:when}.", widest.mean(steps))
    if excursions.just_before(widest, steps[0]):
        change = moved(widest.mean((widest.span[0], steps[0] - 1)), widest.mean(steps))
        evidence = say("The range of the actions within an episode {}.", change)
    return judged(run, "hint", steps, widest.name, evidence, _ADVICE)
