"""Values that diverge, or that never explain the returns."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series

# Times the largest return that the rewards allow. Healthy critics overshoot it, and an entropy bonus adds to it.
_BEYOND, _HOPELESS = 3, 100
_BLIND = 0.1  # an explained variance that is as good as none
_BESIDE_PEERS = 10  # times the largest of the peers' values; their losses, being squares, may differ by its square
_DIVERGED = (
    "Check that values stop at a terminal state, that the discount is below 1, and that the target network lags."
)
_UNFIT = (
    "Check the value targets: the discount, the order of the steps and the episodes' ends. Normalise large rewards."
)


def value_function(run: RunData) -> Iterator[Finding]:
    sized = [(role, one) for role in ("value", "value_loss") for one in run.signals(role) if len(one) >= 10]
    fits = [one for one in run.signals("explained_variance") if len(one) >= 10]
    found = [
        *(
            _diverged(run, one, np.sqrt(np.abs(one.values)) if role == "value_loss" else one.values)
            for role, one in sized
        ),
        *(_never_explains(run, one) for one in fits),
        *(_unlike_peers(run, one, 2 if role == "value_loss" else 1) for role, one in sized),
    ]
    if best := max(filter(None, found), key=lambda one: one.is_fault, default=None):
        yield best
    if not sized and not fits and not run.signal("completion_length"):
        raise Unchecked("Log the critic's value_loss, its explained_variance, or its mean value as q_values.")


def _largest_return(run: RunData) -> float:
    """The most that any state can be worth. Where episodes are cut off, values count the rewards beyond the cut."""
    returns, length, truncated = (run.signal(role) for role in ("return", "length", "truncated"))
    if returns is None:
        return np.inf
    largest = float(np.abs(returns.values).max())
    if length is None or length.rows is None or returns.rows is None or not (truncated and truncated.values.any()):
        return largest
    discounts = [value for path, value in run.config.items() if path.lower().endswith(("/gamma", "/discount"))]
    discount = next((one for one in discounts if isinstance(one, float) and 0 < one < 1), 0.99)
    per_step = np.nanmax(np.abs(run.by_row(returns)) / np.maximum(run.by_row(length), 1))
    return max(largest, float(per_step) / (1 - discount))


def _diverged(run: RunData, series: Series, values: np.ndarray) -> Finding | None:
    size, start = np.abs(values), series.part(0, 0.05)
    # The critic may see rewards in another unit than the logged one, so it must also have left its own start.
    limit = max(_BEYOND * _largest_return(run), 10 * float(np.median(size[: max(len(size) // 100, 3)])))
    if not (steps := excursions.lasts_from(series, size > limit)):
        return None
    # It began when it passed what the rewards allow, which may be well before it was beyond doubt.
    steps = excursions.lasts_from(series, size > limit / _BEYOND) or steps
    harm = run.outcome.harm((min(steps[0], series.part(0, 0.5)[1]), steps[1]), run.outcome.slack)
    is_hopeless = np.median(size[-3:]) > _HOPELESS / _BEYOND * limit and not run.outcome.is_solved
    evidence = joined(series.movement(start, series.part(0.95, 1)), "The rewards cannot add up to values of that size.")
    example = run.example(run.signal("return"), steps)
    is_fault = bool(harm and harm.is_grave) or bool(is_hopeless)
    return Finding(is_fault, steps, series.name, evidence, _DIVERGED, harm.text if harm else "", example=example)


def _never_explains(run: RunData, series: Series) -> Finding | None:
    later = series.part(0.25, 1)
    harm = run.outcome.harm(series.span)
    if harm is None or harm.kind == "fall":
        return None
    own, theirs = np.quantile(series.within(later), 0.75), excursions.peer_medians(run, series, later)
    if theirs and min(theirs) > max(own, 0) + 0.3:
        evidence, is_fault = excursions.beside_peers(series, run.namesakes(series), later), True
    elif own < _BLIND and not (theirs and min(theirs) < _BLIND):
        # Without peers, this may just be a slow start.
        evidence, is_fault = say("{0} was only {1} in {1:when}.", series, series.mean(later)), False
    else:
        return None
    evidence = joined("The values do not explain the returns.", evidence)
    example = run.example(run.signal("return"), harm.steps)
    return Finding(is_fault, series.span, series.name, evidence, _UNFIT, harm.text, example=example, is_symptom=True)


def _unlike_peers(run: RunData, series: Series, power: int) -> Finding | None:
    harm = run.outcome.harm(series.span)
    if harm is None or not run.outcome.lag:
        return None
    for steps in (series.part(0, 0.25), series.part(0.5, 1)):
        theirs = [np.quantile(np.abs(one.values), 0.9) for one in run.namesakes(series) if len(one.within(steps))]
        if theirs and abs(series.median(steps)) > _BESIDE_PEERS**power * max(theirs):
            evidence = excursions.beside_peers(series, run.namesakes(series), steps)
            example = run.example(run.signal("return"), harm.steps)
            span = steps[0], series.span[1]
            return Finding(harm.is_grave, span, series.name, evidence, _UNFIT, harm.text, "", example, True)
    return None
