"""For a change that no slice accounts for: did all episodes move, or did a part move while the rest held?"""

from typing import NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import Deviation
from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import Floats, Ints, mixed_within_buckets

# The share of the window that must have held for a change not to be everywhere. Less is the tail of a shift of all.
SIZEABLE = 0.1
# How far the episodes on the good side of the threshold may move and still have held, as a part of the mean's change.
# If all episodes of a normal distribution shift, those move by 0.36 of the shift or more.
_HELD = 0.22
# A minority must also stay within this part of its own standard deviation. It may else be the lucky tail of a fall of
# all episodes, which piles up just above the threshold.
_HELD_AS_MINORITY = 0.3
# A part that moves widens the distribution. Less widening than this is common when all episodes move.
_WIDER = 1.25
_NEARLY_AS_GOOD = 0.97  # of the best threshold's score; a lower one gives rounder thresholds that separate less well


class Affected(NamedTuple):
    """Any threshold above `low` and up to `high` tells the window's episodes from earlier ones about as well."""

    low: float
    high: float
    is_partial: bool  # the episodes on the good side of it are many, and as they were
    rows: Ints  # of the window, in which this was judged


def affected_by(periods: Periods, overall: Deviation) -> Affected | None:
    """None if no threshold tells the window from what came before."""
    found = _in_first_rows(periods, overall, len(periods.window))
    if (found is None or not found.is_partial) and periods.trend and periods.has_widened:
        # While the run learns on, no one threshold fits a long window. One may fit its start.
        steps = periods.population.step[periods.window]
        count = int(np.searchsorted(steps, steps[: len(periods.recent)][-1], side="right"))
        if (at_start := _in_first_rows(periods, overall, count)) and at_start.is_partial:
            return at_start
    return found


def _in_first_rows(periods: Periods, overall: Deviation, count: int) -> Affected | None:
    rows, bucket = periods.window[:count], periods.bucket[periods.split :][:count] - periods.start
    expected = overall.expected
    if count < len(periods.window):
        expected = float(overall.forecast.at(periods.population.step[rows]).mean())
    # Signed so that the change is a fall.
    sign = 1.0 if overall.error < 0 else -1.0
    before, now = (sign * periods.population.value[side] for side in (periods.recent, rows))
    levels = np.unique(np.concatenate([before, now]))
    if len(levels) < 2:
        return None
    # The two-proportion score of the share below each level.
    was, became = (np.searchsorted(np.sort(side), levels[1:]) for side in (before, now))
    pooled = (was + became) / (len(before) + len(now))
    score = (became / len(now) - was / len(before)) / np.sqrt(pooled * (1 - pooled))
    best = int(score.argmax())
    if score[best] <= 0:
        return None
    worse = np.flatnonzero(score < _NEARLY_AS_GOOD * score[best])
    low, high = levels[worse[worse < best].max(initial=-1) + 1], levels[worse[worse > best].min(initial=len(score))]

    threshold = low / 2 + high / 2
    is_partial = (
        np.mean(now >= threshold) >= SIZEABLE
        # If the good episodes are those of other RL steps, all episodes changed, for a part of the time.
        and mixed_within_buckets(np.bincount(bucket, now >= threshold)[:, None], np.bincount(bucket))[0]
        and _has_held(before, now, threshold, sign * expected)
    )
    low, high = sorted([float(sign * low), float(sign * high)])
    return Affected(low, high, bool(is_partial), rows)


def _has_held(before: Floats, now: Floats, threshold: float, expected: float) -> bool:
    """Whether the episodes above the threshold are as good as they were."""
    was, still = before[before >= threshold], now[now >= threshold]
    if min(len(was), len(still)) < 2:
        return False
    # They may have followed the trend or, at a ceiling, have stayed level.
    moved = still.mean() - was.mean()
    least, most = sorted([0.0, expected - before.mean()])
    lost = abs(moved - np.clip(moved, least, most))
    margin = 2 * np.sqrt(was.var() / len(was) + still.var() / len(still))
    allowed = _HELD * (expected - now.mean())
    if 2 * len(still) < len(now):
        allowed = min(allowed, max(_HELD_AS_MINORITY * was.std(), allowed / 10))
    # Where noise leaves it open, the width of the distribution decides.
    noise_of_variance = ((before - before.mean()) ** 2).std() * np.sqrt(1 / len(before) + 1 / len(now))
    is_wider = now.var() > max(_WIDER * before.var(), before.var() + 3 * noise_of_variance)
    return bool(lost + (-margin if is_wider else margin) <= allowed)
