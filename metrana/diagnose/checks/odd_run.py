"""The run differs from its peers: from when, and in what first."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import FAR_BEHIND, Lag
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series, stretches
from metrana.explain.facts import Span

_PARTS = 20  # of the run, in each of which a signal is compared


def odd_run(run: RunData) -> Iterator[Finding]:
    returns, lag = run.signal("return"), run.outcome.lag
    if not run.peers:
        raise Unchecked("Give the seeds of one config the same experiment, or name the runs to compare with.")
    if returns is None or lag is None:
        return
    signals = [one for role, filled in run.roles.items() if role not in ("return", "length") for one in filled]
    apart = [(steps, one) for one in (*signals, *run.terms) if (steps := _apart(one, run.namesakes(one)))]
    steps, first = min(apart, key=lambda pair: pair[0][0], default=(None, None))
    evidence, subject = f"This run has been behind its peers since {run.axis} {lag.since}.", returns.name
    if first and steps and steps[0] <= lag.since:
        subject = first.name
        evidence = joined(
            evidence, "The first signal to differ:", excursions.beside_peers(first, run.namesakes(first), steps)
        )
    yield Finding(
        is_fault=_is_beyond_luck(run, returns, lag),
        steps=(lag.since, lag.own.steps[1]),
        subject=subject,
        evidence=evidence,
        advice="Compare its code and its machine with the peers'. If they are the same, it depends on the seed.",
        consequence=run.outcome.of_lag(lag).text,
        example=run.example(returns, lag.own.steps),
        is_symptom=True,
    )


def _is_beyond_luck(run: RunData, returns: Series, lag: Lag) -> bool:
    outcome, levels = run.outcome, np.array([one.value for one in lag.peers])
    if len(levels) < 2 or lag.gap < FAR_BEHIND or lag.gap * outcome.scale < np.ptp(levels):
        return False
    # A run that once kept up has fallen, which is for the other checks to judge.
    if outcome.blocks.means[len(outcome.blocks.means) // 4 :].max() > levels.min() - FAR_BEHIND / 2 * outcome.scale:
        return False
    # A seed that is merely late does as well as its peers did at half its age.
    first, last = returns.span[0], lag.own.steps[1]
    halfway = first + (last - first) * 3 // 8, first + (last - first) // 2
    earlier = np.nanmin([np.inf, *(one.mean(halfway).value for one in outcome.peers)])
    is_climbing = outcome.blocks.means[-3:].mean() - returns.mean(returns.part(0.5, 0.75)).value > outcome.scale / 10
    return bool(earlier - lag.own.value > FAR_BEHIND / 2 * outcome.scale or not (run.is_live or is_climbing))


def _apart(series: Series, theirs: list[Series]) -> Span | None:
    """The first RL steps in which it stays further from the peers' range than twice that range's width."""
    if len(theirs) < 2:
        return None
    blocks = series.blocks(1 if series.rows is None else 10, _PARTS)
    parts = [blocks.span(place, place + 1) for place in range(len(blocks.means))]
    own, levels = (
        np.array([series.median(one) for one in parts]),
        np.array([[peer.median(one) for peer in theirs] for one in parts]),
    )
    low, high = levels.min(axis=1), levels.max(axis=1)
    margin = np.maximum(2 * (high - low), 0.25 * np.abs(levels).max(axis=1))
    lasting = [one for one in stretches((own < low - margin) | (own > high + margin)) if one[1] - one[0] >= 3]
    return blocks.span(lasting[0][0], lasting[0][0] + 3) if lasting else None
