"""Where a signal is far from its own past or from its peers. Several checks ask this, each of its own signals."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from metrana.diagnose.figures import Text, between, say
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series, stretches
from metrana.explain.facts import Span
from metrana.explain.stats.population import Floats, Mask

FEWEST_BEFORE = 3  # points that make a past


def usual(series: Series) -> Floats:
    """For each point, the median of those before it. NaN for the first few."""
    return pd.Series(series.values).expanding(FEWEST_BEFORE).median().shift().to_numpy()


def spans(series: Series, is_far: Mask) -> list[Span]:
    """The RL steps of each stretch of far points. Brief pauses do not end one."""
    found = stretches(is_far, max(len(series) // 40, 1))
    return [(int(series.steps[start]), int(series.steps[end - 1])) for start, end in found]


def lasts_from(series: Series, is_far: Mask) -> Span | None:
    """The stretch of mostly far points that reaches the end, if it has three points and a twentieth of them."""
    excess = np.cumsum(is_far[::-1] - 0.7)
    count = int(excess.argmax()) + 1
    if excess[count - 1] <= 0 or count < max(3, len(series) // 20):
        return None
    return int(series.steps[-count]), int(series.steps[-1])


def just_before(series: Series, step: int) -> Span | None:
    """The RL steps of the last points before this one."""
    end = int(np.searchsorted(series.steps, step))
    return (int(series.steps[max(end - max(10, len(series) // 20), 0)]), int(series.steps[end - 1])) if end else None


def highest(series: Series, steps: Span) -> Span:
    """The RL step of the greatest value in a range."""
    places = series.places(steps)
    step = int(series.steps[places][series.values[places].argmax()])
    return step, step


def worst(run: RunData, candidates: Iterable[Span]) -> Span | None:
    """The first of these stretches that grave harm followed; or else the first with any harm; or else the first."""
    harms = {steps: run.outcome.harm(steps) for steps in candidates}
    return max(harms, key=lambda steps: (bool((harm := harms[steps]) and harm.is_grave), bool(harm)), default=None)


def peer_medians(run: RunData, series: Series, steps: Span) -> list[float]:
    return [level for one in run.namesakes(series) if not math.isnan(level := one.median(steps))]


def beside_peers(series: Series, namesakes: Sequence[Series], steps: Span, style: str = "") -> Text:
    """A sentence on a series' mean and those of its peers, of which at least one has a value in these RL steps."""
    own = series.mean(steps)
    theirs = [figure for one in namesakes if not math.isnan((figure := one.mean(steps)).value)]
    template = "{0} was {1:" + style + "} in {1:when}, against {2} for its peers."
    return say(template, series, own, between(theirs, style))
