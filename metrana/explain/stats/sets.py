"""The test of a set of members, each against its own history.

A member is an environment, or one value of an attribute that has too many values to be searched as categories.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from metrana.explain.stats.forecasts import BLOCKS, MAD_OF_NORMAL, chernoff_scores, log_p, normal_scores
from metrana.explain.stats.population import Floats, Ints

_LARGEST_SET = 500  # a larger one is no use as a condition, and is better described by an attribute
# Of exponential smoothing: the weight that a member's past keeps from one block to the next. The best one is used.
_MEMORIES = (1.0, 0.8, 0.5)
# The blocks that it takes for a member's own variance to count as much as the pooled one. With fewer, an erratic
# member is excused sooner, but so is one that was unlucky once.
_PRIOR_BLOCKS = 10
_FEWEST_ERRORS = 40  # past forecast errors, to say anything about their tails
_ENOUGH_ERRORS = 400  # to show that their distribution is normal
_ENOUGH_MEMBERS = 500  # outside the window, to show what is usual; more only cost time
# A set is routine if members moved 85% as far so often in the history that as many would do so by chance with this
# probability. A higher one names more small faults, and more of the prompts that a healthy policy forgets.
_ALMOST_AS_FAR, _ROUTINE = 0.85, 0.005
_FEWEST_IN_HALF = 8  # episodes of a member in each half of the history, for the difference to be more than noise
# The score that a set needs on episodes that did not pick it. At 3, chance passes at most 1% of the time.
_HELD_OUT_SCORE = 3.0
# Without its worst episode, a member must still show this part of the set's shift. More would lose noisy members.
_REPEATED = 1 / 3
# The posterior probability at which a member is named. A higher one names fewer innocent members, and fewer guilty.
_LIKELY = 0.7
# Members fall into two camps if these are this many of their own standard deviations apart. Cutting one normal
# distribution in two gives 2.7, and a uniform one 3.5.
_CAMPS_APART = 5.0
_FEWEST_IN_CAMP = 2


class Members(NamedTuple):
    """The members that have episodes in the window."""

    codes: Ints
    episodes: Floats
    error: Floats  # the mean in the window less its forecast
    z: Floats
    place: Ints  # for each episode of the window, its member's place among these
    episode_errors: Floats  # for each episode of the window, its value less its member's forecast
    past_scores: Floats  # like `z`, for each member and block of the history, against the blocks before it
    past_moves: list[Floats]  # like `error`: from block to block, and for a long window also from half to half

    def is_routine(self, size: int, error: float) -> bool:
        """Whether it is usual for so many members to move by about `error`.

        A policy that learns is always gaining some prompts and losing others. That shows in the history, and in the
        members that clearly moved as far the other way in the window.
        """
        far, sign = _ALMOST_AS_FAR * abs(error), np.sign(error)
        is_opposite = (-sign * self.error >= far) & (-sign * self.z > math.sqrt(2 * math.log(len(self.codes))))
        share = max(is_opposite.mean(), *(np.mean(np.abs(one) >= far) if len(one) else 0 for one in self.past_moves))
        return bool(scipy.special.bdtrc(size - 1, len(self.codes), share) > _ROUTINE)

    def calibrated(self, z: Floats, sign: float, count: float = 1.0) -> Floats:
        """Normal scores for the mean of `count` members' scores being `z`, given the tails of the past scores."""
        size, if_normal = len(self.past_scores), z * np.sqrt(count)
        if size < _FEWEST_ERRORS:
            return if_normal
        standard = sign * self.past_scores / max(np.sqrt((self.past_scores**2).mean()), 1e-50)
        # Each is less two of its standard errors, so that normal scores seldom look skewed or heavy-tailed.
        skew = (standard**3).mean() - 2 * np.sqrt(15 / size)
        kurtosis = (standard**4).mean() - 3 - 2 * np.sqrt(24 / size)
        if size >= _ENOUGH_ERRORS and max(skew, kurtosis) <= 0:
            return if_normal
        scores = np.minimum(if_normal, chernoff_scores(sign * self.past_scores, z, count + 0 * z))
        if kurtosis <= 0:
            return scores
        # With heavy tails, worse will come than a short history has seen, so a t of this kurtosis applies too.
        freedom = 4 + 6 / kurtosis
        return np.minimum(scores, np.sqrt(count) * normal_scores(np.abs(z) * np.sqrt(freedom / (freedom - 2)), freedom))


def members_of(codes: Ints, values: Floats, split: int, least_variance: float) -> Members:
    """`codes` gives each episode's member. `values` are centred in buckets, and the window's from `split` on."""
    in_window = np.bincount(codes[split:] + 2, minlength=codes.max() + 3) > 0
    in_history = np.bincount(codes + 2) > 1
    kept = np.flatnonzero(in_window | (in_history & (np.cumsum(in_history) <= _ENOUGH_MEMBERS))) - 2
    place = np.minimum(np.searchsorted(kept, codes), len(kept) - 1)
    # Tables with a column for each member, and a row for each block of the history and then one for the window.
    blocks = int(np.clip(split // (len(codes) - split), 4, BLOCKS))
    block = np.minimum(np.arange(len(codes)) * blocks // split, blocks)
    known = kept[place] == codes
    cell, shape = (block * len(kept) + place)[known], (blocks + 1, len(kept))
    count, total, squares = (
        np.bincount(cell, each, minlength=shape[0] * shape[1]).reshape(shape)
        for each in (None, values[known], values[known] ** 2)
    )
    mean, seen = total / np.maximum(count, 1), count > 0

    # The variance within members and between them, from the history.
    size, sums = count[:-1].sum(axis=0), total[:-1].sum(axis=0)
    freedom = np.maximum(size - 1, 0).sum()
    overall = max(float(values[:split].var()), least_variance)
    within = (squares[:-1].sum() - (sums**2 / np.maximum(size, 1)).sum()) / freedom if freedom >= 20 else overall
    within = max(within, least_variance)
    prior = within / max(overall - within, within / 50)  # the weight of the common mean in a forecast, in episodes

    def backtest(memory: float) -> tuple[Floats, Floats]:
        """Each block's error against the forecast from the blocks before it, and that error's variance."""
        weight, running, squared_weight = np.zeros(len(kept)), np.zeros(len(kept)), np.zeros(len(kept))
        errors, variances = np.empty(shape), np.empty(shape)
        for index in range(blocks + 1):
            errors[index] = mean[index] - running / (weight + prior)
            variances[index] = 1 / np.maximum(count[index], 1) + (squared_weight + prior) / (weight + prior) ** 2
            fade = np.where(seen[index], memory, 1.0)
            weight, running = fade * weight + count[index], fade * running + total[index]
            squared_weight = fade**2 * squared_weight + count[index]
        return errors, within * variances

    tested = seen.copy()
    tested[[0, -1]] = False
    errors, variances = min(map(backtest, _MEMORIES), key=lambda tried: (tried[0] ** 2 * count)[tested].sum())
    # Overdispersion: how much larger the past errors were than their variances say, pooled and for each member.
    chi_squared = np.where(tested, errors**2 / variances, 0).sum(axis=0)
    pooled = max(chi_squared.sum() / max(tested.sum(), 1), 1.0)
    dispersion = np.maximum(0.8 * (chi_squared + _PRIOR_BLOCKS * pooled) / (tested.sum(axis=0) + _PRIOR_BLOCKS), pooled)
    present = seen[-1]
    error, episodes = errors[-1, present], count[-1, present]
    standard_error = np.sqrt(variances[-1] * dispersion)[present]
    # Centred on the ordinary members, so that the faulty ones do not move the centre. The weights are episodes, since
    # a member that fails early has more of them.
    is_ordinary = np.abs(error - np.sort(error)[len(error) // 2]) <= 3.5 * standard_error
    error = error - np.average(error[is_ordinary], weights=episodes[is_ordinary])
    z = error / standard_error
    if len(z) > 8:
        # All members may be further apart than they used to be, and that singles out none.
        z /= max(float(np.median(np.abs(z))) / MAD_OF_NORMAL / (1 + 2 / np.sqrt(len(z))), 1.0)

    past_moves = [errors[tested]]
    if 3 * (len(codes) - split) >= split:
        # The window is longer than a block, and members drift further in a longer time.
        halves = slice(blocks // 2), slice(blocks // 2, blocks)
        sizes, totals = (np.array([table[half].sum(axis=0) for half in halves]) for table in (count, total))
        is_known = (sizes >= _FEWEST_IN_HALF).all(axis=0)
        past_moves.append(np.diff(totals[:, is_known] / sizes[:, is_known], axis=0)[0])
    in_present = np.searchsorted(kept[present], codes[split:])
    episode_errors = values[split:] - (mean[-1, present] - error)[in_present]
    past_scores = (errors / np.sqrt(variances * pooled))[tested]
    return Members(kept[present], episodes.astype(float), error, z, in_present, episode_errors, past_scores, past_moves)


class ChangedSet(NamedTuple):
    codes: tuple[int, ...]
    z: float  # the joint score of its members, negative for a fall
    log_comparisons: float  # the logarithm of the number of sets that it was picked from


class _Leaders(NamedTuple):
    """The members with the highest scores."""

    size: int
    z: float
    log_comparisons: float

    @property
    def is_significant(self) -> bool:
        return log_p(self.z) + self.log_comparisons <= math.log(0.05)


def _best_size(scores: Floats, total: int) -> _Leaders:
    """How many of these descending scores make the most significant set, given all sets of that size among `total`."""
    sizes = np.arange(1, len(scores) + 1)
    choices = -scipy.special.betaln(sizes + 1, total - sizes + 1) - np.log(total + 1) + np.log(sizes * (sizes + 1))
    joint = np.cumsum(scores) / np.sqrt(sizes)
    best = int((scipy.special.log_ndtr(-joint) + choices).argmin())
    return _Leaders(best + 1, float(joint[best]), float(choices[best]))


def changed_sets(members: Members, residuals: Floats, split: int) -> Iterator[ChangedSet]:
    """The set that fell and the set that rose, if any. `residuals` are all episodes', the window's from `split` on."""
    total = len(members.codes)
    largest = min(total // 2, _LARGEST_SET)
    for sign in (-1, 1):
        order = np.flatnonzero((sign * members.z > 1) & (members.codes >= 0))
        if total < 2 or not len(order):
            continue
        raw, moved, count = sign * members.z[order], sign * members.error[order], members.episodes[order]
        # Heavy tails can only lower the scores, so they are not worth measuring unless the raw scores suffice.
        if not _best_size(np.sort(raw)[::-1][:largest], total).is_significant:
            continue
        scores = np.minimum(members.calibrated(raw, sign), chernoff_scores(sign * residuals, moved, count))
        ranked = np.argsort(-scores)[:largest]
        order, raw, moved, count, scores = (each[ranked] for each in (order, raw, moved, count, scores))
        size, z, log_comparisons = best = _best_size(scores, total)
        shift = float(np.median(moved[:size]))
        if not best.is_significant or members.is_routine(size, sign * shift):
            continue
        # Failures may be new and still strike at random, so the set must also stand out from the window itself.
        within = chernoff_scores(sign * residuals[split:], moved[:size], count[:size]).sum() / math.sqrt(size)
        if members.episodes.mean() >= 2 and log_p(within) + log_comparisons > math.log(0.01):
            continue
        # The leaders are the most extreme of the faulty members. EM on a mixture of two normals finds the rest.
        posterior = (np.arange(len(order)) < size).astype(float)
        for _ in range(8):
            apart = (posterior * moved) @ count / (posterior @ count) * raw / moved
            posterior = scipy.special.expit(apart * (raw - apart / 2) + scipy.special.logit(posterior.sum() / total))
            posterior[0] = 1
        is_named = (posterior > _LIKELY) | (scores > math.sqrt(2 * math.log(total)) + 1.5)
        named = order[is_named & (_shift_without_worst(members, sign)[order] >= _REPEATED * shift)]
        if len(named) and _held_out_score(members, sign, len(named)) >= _HELD_OUT_SCORE:
            yield ChangedSet(tuple(sorted(members.codes[named].tolist())), sign * z, log_comparisons)


def fallen_camp(members: Members, values: Floats) -> ChangedSet | None:
    """The lower camp, if the members fall into two. `values` are those of the window's episodes.

    `changed_sets` takes most members to be ordinary, and so cannot see a fault in half of them or more.
    """
    order, total = np.argsort(members.error), len(members.codes)
    sizes = np.arange(_FEWEST_IN_CAMP, total - _FEWEST_IN_CAMP + 1)
    if not len(sizes):
        return None
    errors = members.error[order] - members.error.mean()
    distances = -np.cumsum(errors)[sizes - 1] * total / (sizes * (total - sizes))
    between = distances**2 * sizes * (total - sizes) / total
    best = int(between.argmax())
    size, distance, within = int(sizes[best]), distances[best], (errors @ errors - between[best]) / (total - 2)
    if not total / 4 <= size <= _LARGEST_SET or distance**2 <= _CAMPS_APART**2 * within:
        return None
    named = order[:size]
    inside = np.isin(members.place, named)
    # A collapse of all takes most from those who had most, and leaves them no worse off than the others.
    if values[~inside].mean() - values[inside].mean() < distance / 2 or members.is_routine(size, -distance):
        return None
    if members.codes[named].min() < 0 or members.episodes[named].min() < 2:
        return None
    if _held_out_score(members, -1, size) < _HELD_OUT_SCORE:
        return None
    excess = np.array([members.episode_errors.mean() - members.episode_errors[inside].mean()])
    z = float(chernoff_scores(-members.episode_errors, excess, np.array([inside.sum()]))[0])
    choices = -scipy.special.betaln(size + 1, total - size + 1)
    return ChangedSet(tuple(sorted(members.codes[named].tolist())), -z, float(choices))


def _shift_without_worst(members: Members, sign: int) -> Floats:
    """How far each member moved in the direction of `sign`, without its most extreme episode. 0 if it has only one."""
    errors, worst = sign * members.episode_errors, np.full(len(members.codes), -np.inf)
    np.maximum.at(worst, members.place, errors)
    return (np.bincount(members.place, errors) - worst) / np.maximum(members.episodes - 1, 1)


def _held_out_score(members: Members, sign: int, size: int) -> float:
    """Two-fold cross-validation: pick `size` members on every other episode of each, and score them on the rest.

    Members that were only unlucky are no worse than the others in the episodes that did not pick them.
    """
    order = np.argsort(members.place, kind="stable")
    place, errors = members.place[order], sign * members.episode_errors[order]
    is_odd = (np.arange(len(place)) - np.searchsorted(place, place)) % 2 == 1
    scores = []
    for picks in (is_odd, ~is_odd):
        count, total = (np.bincount(place[picks], each, len(members.codes)) for each in (None, errors[picks]))
        evidence = np.where(members.episodes >= 2, total / np.sqrt(np.maximum(count, 1)), -np.inf)
        held_out = errors[~picks]
        picked = held_out[np.isin(place[~picks], np.argsort(-evidence)[:size])]
        excess = np.array([picked.mean() - held_out.mean()])
        scores.append(chernoff_scores(held_out, excess, np.array([len(picked)]))[0])
    return float(np.mean(scores))
