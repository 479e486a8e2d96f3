"""Actions that sit at or beyond their bounds, or whose spread grows without limit."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.judging import Rarity, judged, strongest
from metrana.diagnose.run_data import RunData, Summaries
from metrana.diagnose.series import Series

# A spread of this many times its start has grown without limit. A healthy policy's may rise by half before it falls.
_GROWN, _HOPELESS = 2, 10
_PINNED = 0.8  # of an episode's steps. A new Gaussian policy has about a third of its actions beyond the bounds.
_SPREAD = (
    "Lower the entropy bonus, or bound the policy's standard deviation. Clipped actions give it no reason to shrink."
)
_BOUNDS = "Check how actions are scaled to the action space, and the size of the observations that the policy is given."


def action_saturation(run: RunData) -> Iterator[Finding]:
    spreads = [(one, one.values) for one in run.signals("action_std")]
    actions = run.actions if run.actions is not None and run.actions.bounds is not None else None
    if actions and not spreads:
        spreads = [(one, np.exp(np.clip(one.values / len(actions.names), -50, 50))) for one in run.signals("entropy")]
    yield from strongest(
        [*(_grown(run, *one) for one in spreads), _at_bounds(run, actions) if actions else None, _still_random(run)]
    )
    if run.actions is None and not spreads and not run.is_language_model:
        raise Unchecked("Log the actions and their bounds, or the policy's action_std.")


def _grown(run: RunData, series: Series, spread: np.ndarray) -> Finding | None:
    start = np.minimum.accumulate(spread)
    if not (grown := excursions.lasts_from(series, spread > _GROWN * start)):
        return None
    rising = excursions.lasts_from(series, spread > 1.2 * start) or grown
    lowest = int(series.steps[spread.argmin()])
    evidence = series.movement((lowest, lowest), series.part(0.95, 1))
    rarity: Rarity = "broken" if spread[-1] > _HOPELESS * start[-1] else "odd"
    return judged(run, rarity, rising, series.name, evidence, _SPREAD)


def _still_random(run: RunData) -> Finding | None:
    """The opposite of a collapse. A critic that works, and updates that move the policy, rule out other reasons."""
    rate, entropy, fit = (run.signal(role) for role in ("exploration", "entropy", "explained_variance"))
    if run.is_live or not run.outcome.is_known:
        return None
    if rate and rate.median(late := rate.part(0.8, 1)) > 0.5:
        evidence = say("Most actions were still random at the end: {0} was {1} in {1:when}.", rate, rate.mean(late))
        advice = "Check the schedule of the exploration rate, and the steps that it counts."
        return judged(run, "hint", rate.span, rate.name, evidence, advice, is_setting=True)
    if not entropy or not fit or fit.median(fit.part(0.5, 1)) < 0.3 or not run.outcome.harm(entropy.span):
        return None
    if len(entropy) < 30 or entropy.values.min() < 0.95 * entropy.values.max():
        return None
    stayed = entropy.movement(entropy.part(0, 0.03), entropy.part(0.8, 1))
    evidence = joined("The policy stayed as random as it began.", stayed)
    return judged(
        run, "hint", entropy.span, entropy.name, evidence, "Lower the entropy bonus, or scale up the rewards."
    )


def _at_bounds(run: RunData, actions: Summaries) -> Finding | None:
    assert actions.at_bound is not None
    late = actions.at_bound[-max(len(actions.rows) // 10, 1) :]
    is_pinned = np.nansum(late, axis=0) >= _PINNED * np.maximum(np.isfinite(late).sum(axis=0), 1)
    # One joint of many may rightly rest at its limit.
    if is_pinned.mean() < 1 / 3:
        return None
    component = int(np.where(is_pinned, np.nansum(actions.at_bound, axis=0), -1).argmax())
    name = actions.names[component]
    series = run.of_episodes(f"{name}/at_bound", actions.at_bound[:, component], actions.rows)
    blocks = series.blocks(5)
    steps = excursions.lasts_from(series, np.repeat(blocks.means >= _PINNED, blocks.counts))
    if steps is None or _is_usual(run, component, series.mean(steps).value):
        return None
    template = "In {0:when}, {1} was at or beyond its bounds in {0:%} of an episode's steps."
    evidence, start = say(template, series.mean(steps), name), blocks.span(0, 1)
    is_from_start = steps[0] <= start[1]
    if not is_from_start:
        evidence = joined(evidence, say("In {0:when} it was {0:%}.", series.mean(start)))
    # Full force is the best policy for many tasks, but no policy should begin with it.
    if is_from_start:
        return judged(run, "odd", steps, name, evidence, _BOUNDS)
    return judged(run, "hint", steps, name, evidence, _BOUNDS) if run.outcome.harm(steps) else None


def _is_usual(run: RunData, component: int, share: float) -> bool:
    """Whether peers that do better have their actions at the bounds about as often."""
    assert run.actions is not None
    same = [peer.actions for peer in run.peers if peer.actions and peer.actions.components == run.actions.components]
    theirs = [
        np.nanmean(one.at_bound[-max(len(one.rows) // 4, 1) :, component]) for one in same if one.at_bound is not None
    ]
    return bool(theirs) and share < np.median(theirs) + 0.05 and share < 0.95
