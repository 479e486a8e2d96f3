"""Actions that sit at or beyond their bounds, or whose spread grows without limit."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import Text, joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.run_data import RunData, Summaries
from metrana.explain.facts import Span

# A spread of this many times its start has grown without limit. A healthy policy's may rise by half before it falls.
_GROWN, _HOPELESS = 2.5, 20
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
    for series, spread in spreads:
        start = np.minimum.accumulate(spread)
        if grown := excursions.lasts_from(series, spread > _GROWN * start):
            rising = excursions.lasts_from(series, spread > 1.2 * start) or grown
            evidence = series.movement(series.part(0, 0), series.part(0.95, 1))
            yield from _judged(
                run,
                series.name,
                rising,
                evidence,
                _SPREAD,
                is_odd=True,
                is_hopeless=bool(spread[-1] > _HOPELESS * start[-1]),
            )
            return
    if actions:
        yield from _at_bounds(run, actions)
    elif run.actions is None and not spreads:
        raise Unchecked("Log the actions and their bounds, or the policy's action_std.")


def _at_bounds(run: RunData, actions: Summaries) -> Iterator[Finding]:
    assert actions.at_bound is not None
    late = actions.at_bound[-max(len(actions.rows) // 10, 1) :]
    is_pinned = np.nansum(late, axis=0) >= _PINNED * np.maximum(np.isfinite(late).sum(axis=0), 1)
    # One joint of many may rightly rest at its limit.
    if is_pinned.mean() < 1 / 3:
        return
    component = int(np.where(is_pinned, np.nansum(actions.at_bound, axis=0), -1).argmax())
    name = actions.names[component]
    series = run.of_episodes(f"{name}/at_bound", actions.at_bound[:, component], actions.rows)
    blocks = series.blocks(5)
    steps = excursions.lasts_from(series, np.repeat(blocks.means >= _PINNED, blocks.counts))
    if steps is None or _is_usual(run, component, series.mean(steps).value):
        return
    template = "In {0:when}, {1} was at or beyond its bounds in {0:%} of an episode's steps."
    evidence, start = say(template, series.mean(steps), name), blocks.span(0, 1)
    is_from_start = steps[0] <= start[1]
    if not is_from_start:
        evidence = joined(evidence, say("In {0:when} it was {0:%}.", series.mean(start)))
    # Full force is the best policy for many tasks, but no policy should begin with it.
    yield from _judged(run, name, steps, evidence, _BOUNDS, is_odd=is_from_start)


def _is_usual(run: RunData, component: int, share: float) -> bool:
    """Whether peers that do better have their actions at the bounds about as often."""
    assert run.actions is not None
    same = [peer.actions for peer in run.peers if peer.actions and peer.actions.components == run.actions.components]
    theirs = [
        np.nanmean(one.at_bound[-max(len(one.rows) // 4, 1) :, component]) for one in same if one.at_bound is not None
    ]
    return bool(theirs) and share < np.median(theirs) + 0.05 and share < 0.95


def _judged(
    run: RunData, subject: str, steps: Span, evidence: Text, advice: str, *, is_odd: bool, is_hopeless: bool = False
) -> Iterator[Finding]:
    """What `is_odd` is told even if no harm shows, and what `is_hopeless` is then a fault."""
    harm = run.outcome.harm(steps)
    if harm or is_odd:
        is_fault = bool(harm and harm.is_grave) or (is_hopeless and not run.outcome.is_solved)
        example = run.example(run.signal("return"), harm.steps if harm else steps)
        yield Finding(is_fault, steps, subject, evidence, advice, harm.text if harm else "", example=example)
