"""How far each environment, or each value of a column that has many, left its own history."""

from typing import NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.forecasts import BLOCKS, chernoff_scores, normal_scores
from metrana.explain.stats.population import Floats, Ints

_MEMORIES = (1.0, 0.8, 0.5)  # the weight that a member's past keeps from one block to the next
_PRIOR_BLOCKS = 10  # how many blocks of its own it takes for a member's spread to count as much as that of all
_FEWEST_ERRORS = 40
_ENOUGH_ERRORS = 400  # to show that their distribution is normal
_ENOUGH_MEMBERS = 500
_ABOUT, _ROUTINE = 0.85, 0.005


class Members(NamedTuple):
    """Those that have episodes in the window."""

    codes: Ints
    episodes: Floats
    error: Floats  # the mean in the window less its forecast
    z: Floats
    earlier: Floats  # the same scores for earlier blocks, each against what came before it
    earlier_errors: Floats

    def is_routine(self, size: int, error: float) -> bool:
        """Whether so many moving about this far, up or down, is what earlier blocks lead one to expect."""
        share = np.count_nonzero(np.abs(self.earlier_errors) >= _ABOUT * abs(error)) / max(len(self.earlier_errors), 1)
        return bool(scipy.special.bdtrc(size - 1, len(self.codes), share) > _ROUTINE)

    def tail(self, z: Floats, sign: float, count: Floats | float = 1.0) -> Floats:
        """Normal scores for a mean of `count` scores being as far out as `z`. Healthy prompts, for one, may flip."""
        if len(self.earlier) < _FEWEST_ERRORS:
            return z * np.sqrt(count)
        size, standard = len(self.earlier), sign * self.earlier / max(np.sqrt((self.earlier**2).mean()), 1e-50)
        # Each less what chance alone would give.
        skew = (standard**3).mean() - 2 * np.sqrt(15 / size)
        kurtosis = (standard**4).mean() - 3 - 2 * np.sqrt(24 / size)
        if size >= _ENOUGH_ERRORS and max(skew, kurtosis) <= 0:
            return z * np.sqrt(count)
        scores = np.minimum(z * np.sqrt(count), chernoff_scores(sign * self.earlier, z, count + 0 * z))
        if kurtosis <= 0:
            return scores
        # The worst of a short history is no limit where tails are heavy, so those of Student's distribution apply too.
        freedom = 4 + 6 / kurtosis
        return np.minimum(scores, np.sqrt(count) * normal_scores(np.abs(z) * np.sqrt(freedom / (freedom - 2)), freedom))


def members_of(codes: Ints, values: Floats, split: int, least_variance: float) -> Members:
    """`values` are centred on their contemporaries, and those from `split` on are the window's."""
    # Others too, where the window has few: the history of all shows better what is usual.
    in_window = np.bincount(codes[split:] + 2, minlength=codes.max() + 3) > 0
    in_history = np.bincount(codes + 2) > 1
    kept = np.flatnonzero(in_window | (in_history & (np.cumsum(in_history) <= _ENOUGH_MEMBERS))) - 2
    place = np.minimum(np.searchsorted(kept, codes), len(kept) - 1)
    blocks = int(np.clip(split // (len(codes) - split), 4, BLOCKS))
    block = np.minimum(np.arange(len(codes)) * blocks // split, blocks)
    known = kept[place] == codes
    cell, shape = (block * len(kept) + place)[known], (blocks + 1, len(kept))
    count, total, squares = (
        np.bincount(cell, each, minlength=shape[0] * shape[1]).reshape(shape)
        for each in (None, values[known], values[known] ** 2)
    )
    mean, seen = total / np.maximum(count, 1), count > 0

    # An episode's own noise, and what members differ by, from the history.
    size, sums = count[:-1].sum(axis=0), total[:-1].sum(axis=0)
    freedom = np.maximum(size - 1, 0).sum()
    overall = max(float(values[:split].var()), least_variance)
    within = (squares[:-1].sum() - (sums**2 / np.maximum(size, 1)).sum()) / freedom if freedom >= 20 else overall
    within = max(within, least_variance)
    prior = within / max(overall - within, within / 50)  # in episodes

    def backtest(memory: float) -> tuple[Floats, Floats]:
        weight, running, spread = np.zeros(len(kept)), np.zeros(len(kept)), np.zeros(len(kept))
        errors, variances = np.empty(shape), np.empty(shape)
        for index in range(blocks + 1):
            errors[index] = mean[index] - running / (weight + prior)
            variances[index] = 1 / np.maximum(count[index], 1) + (spread + prior) / (weight + prior) ** 2
            fade = np.where(seen[index], memory, 1.0)
            weight, running = fade * weight + count[index], fade * running + total[index]
            spread = fade**2 * spread + count[index]
        return errors, within * variances

    tested = seen.copy()
    tested[[0, -1]] = False
    errors, variances = min(map(backtest, _MEMORIES), key=lambda tried: (tried[0] ** 2 * count)[tested].sum())
    strayed = np.where(tested, errors**2 / variances, 0).sum(axis=0)
    pooled = max(strayed.sum() / max(tested.sum(), 1), 1.0)
    own = np.maximum(0.8 * (strayed + _PRIOR_BLOCKS * pooled) / (tested.sum(axis=0) + _PRIOR_BLOCKS), pooled)
    present = seen[-1]
    error = errors[-1, present]
    noise = np.sqrt(variances[-1] * own)[present]
    # Centred on the ordinary members, so that the faulty ones do not drag it along. Episodes count and not members,
    # since a member has more of them when they fail early.
    is_ordinary = np.abs(error - np.sort(error)[len(error) // 2]) <= 3.5 * noise
    error = error - np.average(error[is_ordinary], weights=count[-1, present][is_ordinary])
    z = error / noise
    if len(z) > 8:
        # All may be further apart than they used to be.
        z /= max(float(np.median(np.abs(z))) / 0.6745 / (1 + 2 / np.sqrt(len(z))), 1.0)
    earlier = (errors / np.sqrt(variances * pooled))[tested]
    return Members(kept[present], count[-1, present].astype(float), error, z, earlier, errors[tested])
