"""Values that diverge, or that never explain the returns, and a discount that makes them do so."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.judging import Rarity, judged, strongest
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series

# Times the largest return that the rewards allow. Healthy critics overshoot it, and an entropy bonus adds to it.
_BEYOND, _HOPELESS = 3, 100
_BLIND = 0.15  # an explained variance that is as good as none
_FITTED = 20  # a loss that fell by this factor shows a critic that works, though what is left to explain is noise
_HUGE_LOSS = 1e5  # targets of this size take a network with the usual initial weights very long to reach
_BESIDE_PEERS = 10  # times the largest of the peers' values; their losses, being squares, may differ by its square
_DISCOUNTS = ("gamma", "discount", "discount_factor", "discounting")
_DIVERGED = (
    "Check that values stop at a terminal state, that the discount is below 1, and that the target network lags."
)
_UNFIT = (
    "Check the value targets: the discount, the order of the steps and the episodes' ends. Normalise large rewards."
)
_UNDERRATED = "Check that the target network is updated, and that only the last step of an episode counts as terminal."


def value_function(run: RunData) -> Iterator[Finding]:
    values, losses, fits = (
        [one for one in run.signals(role) if len(one) >= 10] for role in ("value", "value_loss", "explained_variance")
    )
    yield from strongest(
        [
            _discount(run),
            *(_diverged(run, one, np.abs(one.values)) for one in values),
            *(_diverged(run, one, np.sqrt(np.abs(one.values))) for one in losses),
            *(_never_explains(run, one) for one in fits),
            *(_unlike_peers(run, one, 1) for one in values),
            *(_unlike_peers(run, one, 2) for one in losses),
            *(_unlike_returns(run, one) for one in values),
            *(_large_loss(run, one) for one in losses),
        ]
    )
    if not (values or losses or fits or run.is_language_model):
        raise Unchecked("Log the critic's value_loss, its explained_variance, or its mean value as q_values.")


def _discount(run: RunData) -> Finding | None:
    returns, length, truncated = (run.signal(role) for role in ("return", "length", "truncated"))
    if returns is None or run.is_language_model or not (setting := run.setting(*_DISCOUNTS)):
        return None
    path, discount = setting
    rarity: Rarity
    if discount > 1:
        rarity, reason = "broken", "so values grow without limit"
    elif discount == 1 and truncated and truncated.values.mean() > 0.3:
        rarity, reason = "odd", "and episodes that are cut off have no end at which values stop growing"
    elif discount <= 0.5 and length and length.median() >= 10:
        rarity, reason = "hint", "so the learner sees only the next step or two of an episode"
    else:
        return None
    evidence, advice = say("{} is {:g}, {}.", path, discount, reason), "Use a discount a little below 1, such as 0.99."
    return judged(run, rarity, returns.span, path, evidence, advice, is_setting=True)


def _largest_return(run: RunData) -> float:
    """The most that any state can be worth. Where episodes are cut off, values count the rewards beyond the cut."""
    returns, length, truncated = (run.signal(role) for role in ("return", "length", "truncated"))
    if returns is None:
        return np.inf
    largest = float(np.abs(returns.values).max())
    if length is None or length.rows is None or returns.rows is None or not (truncated and truncated.values.any()):
        return largest
    _, discount = run.setting(*_DISCOUNTS) or ("", 1)
    per_step = np.nanmax(np.abs(run.by_row(returns)) / np.maximum(run.by_row(length), 1))
    return max(largest, float(per_step) / (1 - discount if discount < 1 else 0.01))


def _diverged(run: RunData, series: Series, size: np.ndarray) -> Finding | None:
    # The critic may see rewards in another unit than the logged one, so it must also have left its own start.
    limit = max(_BEYOND * _largest_return(run), 10 * float(np.median(size[: max(len(size) // 100, 3)])))
    if not (steps := excursions.lasts_from(series, size > limit)):
        return None
    # It began when it passed what the rewards allow, which may be well before it was beyond doubt.
    steps = excursions.lasts_from(series, size > limit / _BEYOND) or steps
    rise = series.movement(series.part(0, 0.05), series.part(0.95, 1))
    evidence = joined(rise, "The rewards cannot add up to values of that size.")
    rarity: Rarity = "broken" if np.median(size[-3:]) > _HOPELESS / _BEYOND * limit else "odd"
    # With no reward at all, any drift is beyond the rewards.
    return judged(run, rarity if _largest_return(run) else "hint", steps, series.name, evidence, _DIVERGED)


def _never_explains(run: RunData, series: Series) -> Finding | None:
    if not run.outcome.is_known:
        return None
    later, loss = series.part(0.25, 1), run.signal("value_loss")
    own, theirs = np.quantile(series.within(later), 0.75), excursions.peer_medians(run, series, later)
    is_unlike_peers = bool(theirs) and min(theirs) > max(own, 0) + 0.3
    has_fitted = loss is None or np.quantile(loss.values, 0.25) * _FITTED < np.quantile(loss.values, 0.95)
    if is_unlike_peers:
        evidence = excursions.beside_peers(series, run.namesakes(series), later)
    elif own < _BLIND and not (has_fitted and (run.outcome.has_gained or not run.outcome.harm(series.span))):
        evidence = say("{0} was only {1} in {1:when}.", series, series.mean(later))
    else:
        return None
    evidence = joined("The values do not explain the returns.", evidence)
    rarity: Rarity = "odd" if is_unlike_peers and len(theirs) > 1 and own < _BLIND else "hint"
    return judged(run, rarity, series.span, series.name, evidence, _UNFIT)


def _unlike_peers(run: RunData, series: Series, power: int) -> Finding | None:
    for steps in (series.part(0, 0.25), series.part(0.5, 1)):
        theirs = [np.quantile(np.abs(one.values), 0.9) for one in run.namesakes(series) if len(one.within(steps))]
        if theirs and abs(series.median(steps)) > _BESIDE_PEERS**power * max(theirs):
            evidence = excursions.beside_peers(series, run.namesakes(series), steps)
            return judged(run, "hint", (steps[0], series.span[1]), series.name, evidence, _UNFIT)
    return None


def _unlike_returns(run: RunData, series: Series) -> Finding | None:
    """Values far above or below what the latest episodes earned. Scaled or clipped rewards would do that too."""
    returns, length, late = run.signal("return"), run.signal("length"), series.part(0.75, 1)
    if not returns or not length or not len(earned := returns.within(late)) or not run.outcome.harm(series.span):
        return None
    value, (_, discount) = series.median(late), run.setting(*_DISCOUNTS) or ("", 0.99)
    # From the middle of an episode, if its rewards come evenly.
    implied = abs(earned.mean()) * min(0.5, 1 / max((1 - discount) * length.median(late), 1))
    is_high = value > max(_BEYOND * np.abs(earned).max(), 0) > 0
    if not is_high and not (abs(value) < implied / 3 and abs(earned.mean()) > earned.std()):
        return None
    evidence = say("{0} was {1} in {1:when}, where episodes earned {2}.", series, series.mean(late), returns.mean(late))
    return judged(run, "hint", series.span, series.name, evidence, _DIVERGED if is_high else _UNDERRATED)


def _large_loss(run: RunData, series: Series) -> Finding | None:
    early, late, returns = series.part(0, 0.25), series.part(0.85, 1), run.signal("return")
    if series.median() > _HUGE_LOSS:
        evidence = say("{0} was as large as {1} in {1:when}.", series, series.mean())
        return judged(run, "hint", series.span, series.name, evidence, _UNFIT)
    if returns is None or not len(returns.within(early)) or not len(returns.within(late)):
        return None
    # A loss grows with the square of the returns.
    growth = max(np.abs(returns.within(late)).max() / max(np.abs(returns.within(early)).max(), 1e-9), 1) ** 2
    if series.median(late) > 100 * growth * np.quantile(series.within(early), 0.9) > 0:
        steps = excursions.lasts_from(series, series.values > 10 * series.median(early)) or late
        return judged(run, "hint", steps, series.name, series.movement(early, late), _DIVERGED)
    return None
