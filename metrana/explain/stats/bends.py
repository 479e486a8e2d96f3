"""Telling a change in a long window from what any healthy run does, given that much time."""

import math

import numpy as np

from metrana.explain.stats.forecasts import Statistic
from metrana.explain.stats.periods import SMALLEST_BUCKET, Periods
from metrana.explain.stats.population import centred
from metrana.explain.stats.verdicts import Assessment, Finding


def is_a_bend(found: Assessment) -> bool:
    """Over a long window any curve leaves its line. A change, unlike a bend, is there from the window's start."""
    periods = found.periods
    assert periods is not None
    if 3 * len(periods.window) < periods.split:
        return False
    statistics = [found.statistic(periods.rows, periods.bucket, periods.start)]
    whole = periods.test(statistics[0]).error
    if found.findings and found.findings[0].shows_in == "rate":
        if _is_routine_turnover(periods, found.findings[0]):
            return True
        # A slice's gap also changes when the others learn, so its own mean must agree. A deep fall is no bend.
        inside = periods.holds(found.findings[0].clauses)
        statistics.append(own := Statistic.of_mean(periods.x, periods.bucket[inside], periods.values[inside]))
        if own.part(periods.start * 3 // 4, periods.start).mean - own.part(periods.start).mean > periods.spread:
            return False
    early = (periods.test(statistic.part(0, periods.start + max(periods.start // 8, 1))) for statistic in statistics)
    return any(one.error * np.sign(whole) < 0.7 * abs(whole) - math.sqrt(one.forecast.variance) for one in early)


def _is_routine_turnover(periods: Periods, finding: Finding) -> bool:
    """Whether as many members as a set has moved as far, up or down, between the halves of the history."""
    column, operator, members = finding.clauses[0]
    if operator != "in":
        return False
    codes = periods.population.columns[column].values[periods.history] + 2
    cells = 2 * codes + (np.arange(periods.split) >= periods.split // 2)
    errors, size = centred(periods.values, periods.bucket)[: periods.split], 2 * codes.max() + 2
    count, total = (np.bincount(cells, each, minlength=size).reshape(-1, 2) for each in (None, errors))
    is_seen = (count >= SMALLEST_BUCKET).all(axis=1)
    moved = np.abs(np.diff(total[is_seen] / count[is_seen]))
    return bool(np.count_nonzero(moved >= 0.75 * abs(finding.shift)) >= len(members))
