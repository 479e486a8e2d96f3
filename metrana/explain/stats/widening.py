"""From a slice that holds the worst of a change to the simpler one that holds all of it.

A broken grader zeroes a whole source of prompts, but only those that the policy had solved show a fall. The best fit
is then a list of prompts, or the source with a second condition, and the true answer is the source.
"""

import numpy as np
import scipy

from metrana.explain.stats.candidates import refined
from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import Clause, Mask, Slice

_LEAST_CONTAINED = 0.75  # of a set's members
_CHANCE = 0.01  # that they share an attribute by accident


def widened(periods: Periods, clauses: Slice) -> Slice:
    """One clause that contains this pair or set, if none of its further episodes were spared. Or else `clauses`."""
    inside = periods.population.holds(clauses, periods.window)
    if clauses[0].operator == "in":
        candidates = _shared_by_members(periods, clauses[0], inside)
    else:
        candidates = [(clause,) for clause in clauses] if len(clauses) > 1 else []
    return next((wide for wide in candidates if _spares_none(periods, inside, wide)), clauses)


def _shared_by_members(periods: Periods, members: Clause, inside: Mask) -> list[Slice]:
    """The clause that most of a set's members pass, if that is no accident."""
    clause_index, bins = periods.population.clause_index, periods.bins[:, periods.split :]
    if not clause_index.clauses or not inside.any():
        return []
    codes = periods.population.columns[members.column].values[periods.window]
    _, member, episodes = np.unique(codes, return_inverse=True, return_counts=True)
    weight, size = 1 / episodes[member], len(np.unique(codes[inside]))
    passing = np.floor(clause_index.sums(bins[:, inside], weight[inside]) + 1e-6).astype(int)
    share = np.clip(clause_index.sums(bins, weight) / len(episodes), 0, 1)
    chance = np.where(passing >= _LEAST_CONTAINED * size, scipy.special.bdtrc(passing - 1, size, share), 1.0)
    best = int(chance.argmin())
    if chance[best] * len(clause_index.clauses) > _CHANCE:
        return []
    return [refined(periods, (clause_index.clauses[best],), periods.window, periods.forecast_errors)]


def _spares_none(periods: Periods, inside: Mask, wide: Slice) -> bool:
    """Whether the episodes that `wide` adds lost at least half as much as those `inside`, or half of what they had."""
    around = periods.population.holds(wide, periods.window)
    added, others = around & ~inside, ~around & ~inside
    if not inside.any() or others.sum() < around.sum():
        return False
    if not added.any():
        return True
    forecast_errors = periods.forecast_errors - periods.forecast_errors[others].mean()
    shift = forecast_errors[inside].mean()
    # Signed so that the change is a fall.
    values, lost = -np.sign(shift) * periods.values, np.sign(shift) * forecast_errors[added].mean()
    left = values[periods.split :][added].mean() - values.min()
    return bool(lost >= abs(shift) / 2 or left <= max(lost, abs(shift) / 10))
