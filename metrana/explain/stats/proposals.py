"""The search for slices that might have changed. It looks at the window; `verdicts` then consults the history."""

import math
from typing import NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import BLOCKS, tail_scores
from metrana.explain.stats.periods import Periods
from metrana.explain.stats.population import Clause, Floats, Ints, Mask, Slice, centred

FEWEST_IN_SLICE = 5
_FINALISTS = 4
_WORTH_TESTING = 3.5  # as a normal score
_LARGEST_SET = 500
_PRIOR_BLOCKS = 10  # how many blocks of its own history a member needs to count as much as all the others


class Proposal(NamedTuple):
    clauses: Slice
    log_rivals: float  # the logarithm of the number of slices like it that were searched
    z: float | None = None  # for a set of values, the joint score of its members


def misfit(surprises: Floats, inside: Mask) -> float:
    """Minus the log likelihood of the window's episodes, given one mean for the slice and one for the rest."""
    errors = centred(surprises, inside.astype(int))
    return len(surprises) / 2 * math.log(max(float(errors @ errors), 1e-6 * len(errors) * surprises.var(), 1e-100))


def of_attributes(periods: Periods) -> list[Proposal]:
    """The slices of one or two clauses whose episodes were most surprising."""
    cuts, surprises = periods.population.cuts, periods.surprises
    if not cuts.clauses:
        return []
    bins = periods.bins[:, periods.split :]
    variance = max(float(surprises.var()), 1e-100)

    def gains(within: Slice) -> Floats:
        inside = periods.population.holds(within, periods.window)
        own = bins[:, inside]
        return _gains(cuts.sums(own), cuts.sums(own, surprises[inside]), surprises) / variance

    alone = gains(())
    singles = _best_of_each_column(alone, cuts.column)[:_FINALISTS]
    pairs: dict[frozenset[int], float] = {}
    for first in singles:
        second = int(gains((cuts.clauses[first],)).argmax())
        again = gains((cuts.clauses[second],))
        first = int(again.argmax())
        # The second clause must earn its place.
        if again[first] > max(alone[first], alone[second]) + 2 * _log_rivals(periods):
            pairs[frozenset((first, second))] = again[first]
    chosen = [*([one] for one in singles if alone[one] > _WORTH_TESTING**2), *map(sorted, pairs)]
    found = []
    for places in chosen:
        clauses = tuple(cuts.clauses[place] for place in places)
        rivals = len(clauses) * _log_rivals(periods) - math.log(len(clauses))
        found.append(Proposal(refined(periods, clauses, periods.window, surprises), rivals))
    return list(dict.fromkeys(found))


def _log_rivals(periods: Periods) -> float:
    # A slice and its complement are one test.
    return math.log(max(len(periods.population.cuts.clauses) / 2, 2))


def _gains(count: Floats, total: Floats, surprises: Floats) -> Floats:
    """The sum of squares that each slice explains. A slice and its complement tie, so the one that moved counts."""
    others = len(surprises) - count
    inside, outside = total / np.maximum(count, 1), (surprises.sum() - total) / np.maximum(others, 1)
    # Where both moved alike, in opposite ways, the fall is the news.
    moved = np.abs(inside) - 0.1 * inside > np.abs(outside) - 0.1 * outside
    usable = moved & (count >= FEWEST_IN_SLICE) & (others >= FEWEST_IN_SLICE)
    return np.where(usable, (inside - outside) ** 2 * count * others / len(surprises), 0.0)


def _best_of_each_column(scores: Floats, column: Ints) -> list[int]:
    order = np.argsort(-scores, kind="stable")
    _, firsts = np.unique(column[order], return_index=True)
    return [int(place) for place in order[np.sort(firsts)] if scores[place] > 0]


def refined(periods: Periods, clauses: Slice, rows: Ints, outcome: Floats) -> Slice:
    """Moves each threshold to the roundest number that separates the outcomes of these rows about as well as any."""
    population, moved = periods.population, list(clauses)
    outcome = outcome - outcome.mean()
    for place, clause in enumerate(moved):
        if clause.operator not in ("<", ">="):
            continue
        sign = np.sign(outcome[population.holds(tuple(moved), rows)].sum())
        values = population.columns[clause.column].values[rows]
        usable = population.holds((*moved[:place], *moved[place + 1 :]), rows) & ~np.isnan(values)
        order = np.argsort(values[usable])
        values, running = values[usable][order], np.cumsum(outcome[usable][order])
        gaps = np.flatnonzero(values[1:] > values[:-1])
        count, total = gaps + 1, running[gaps]
        if clause.operator == ">=" and len(gaps):
            count, total = len(values) - count, running[-1] - total
        gain = np.maximum(total * sign, 0) ** 2 * len(outcome) / (count * (len(outcome) - count))
        gain[count < FEWEST_IN_SLICE] = 0
        if not gain.any():
            continue
        best = int(gain.argmax())
        worse = np.flatnonzero(gain < gain[best] - max(outcome @ outcome - gain[best], 0) / len(outcome))
        first, last = worse[worse < best].max(initial=-1) + 1, worse[worse > best].min(initial=len(gaps)) - 1
        moved[place] = clause._replace(value=_roundest(values[gaps[first]], values[gaps[last] + 1]))
    return tuple(moved)


def _roundest(above: float, up_to: float) -> float:
    middle = float(above) / 2 + float(up_to) / 2
    if math.isfinite(middle):
        for digits in range(17):
            for near in (middle, up_to):
                if above < (rounded := float(f"{near:.{digits}e}")) <= up_to:
                    return rounded
    return float(up_to)


def of_mixes(periods: Periods) -> list[Proposal]:
    """The slices that do better or worse than the rest, and of which there was most surprisingly more or less."""
    cuts, split = periods.population.cuts, periods.split
    if not cuts.clauses:
        return []
    size = len(periods.window)
    first = max(split - 4 * size, 0)
    earlier, middle = slice(first, (first + split) // 2), slice((first + split) // 2, split)
    old, recent, now = (cuts.sums(periods.bins[:, part]) for part in (earlier, middle, slice(split, None)))
    count = old + recent + now
    pooled = count / (len(periods.rows) - first)
    before = (old + recent) / (split - first)
    variance = np.maximum(pooled * (1 - pooled), 1e-12)
    drift = recent / max(split - middle.start, 1) - old / max(middle.start - first, 1)
    z = (now / size - before) / np.sqrt(variance * (1 / size + 1 / (split - first)) + drift**2 / 4)
    gap = cuts.sums(periods.bins[:, first:], centred(periods.values, periods.tick)[first:])
    matters = np.abs(gap) > 3 * periods.spread * np.sqrt(np.maximum(count * (1 - pooled), 1))
    # Of a slice and its complement, name the one that grew, unless that is most of the episodes.
    scores = np.where(matters, np.abs(z), 0) * (1 + 0.02 * (z > 0) + 0.03 * (np.minimum(before, now / size) < 0.5))
    in_window = (np.arange(first, len(periods.rows)) >= split).astype(float)
    return [
        Proposal(refined(periods, (cuts.clauses[place],), periods.rows[first:], in_window), _log_rivals(periods))
        for place in _best_of_each_column(scores, cuts.column)[:_FINALISTS]
        if scores[place] > _WORTH_TESTING
    ]


def of_sets(periods: Periods) -> list[Proposal]:
    """Sets of environments, or of the values of a column that has many, whose members each left their own history."""
    return [proposal for column in periods.population.wide_columns for proposal in _sets_of(periods, column)]


def _sets_of(periods: Periods, column: int) -> list[Proposal]:
    from scipy import special

    codes, split = periods.population.columns[column].values[periods.rows], periods.split
    members, member = np.unique(codes[split:], return_inverse=True)
    if len(members) < 2:
        return []
    count = np.bincount(member).astype(float)
    surprises = centred(periods.surprises, periods.tick[split:])
    means = np.bincount(member, surprises) / count
    # Centred on a typical member, which the faulty ones do not drag along.
    means -= np.median(means) if len(members) > 2 else means[np.argmin(np.abs(np.bincount(member, periods.surprises)))]
    usual = centred(periods.adjusted, periods.tick)[:split]
    z = means / np.sqrt(_member_variances(periods, members, codes[:split], usual, count))
    if len(members) > 8:
        z /= max(float(np.median(np.abs(z))) / 0.6745 / (1 + 1 / np.sqrt(len(members))), 1.0)
    found = []
    for sign in (-1, 1):
        order = np.flatnonzero((sign * z > 1.5) & (members >= 0))
        if not len(order):
            continue
        pool = sign * np.concatenate([usual, surprises])
        scores = np.minimum(sign * z[order], tail_scores(pool, sign * means[order], count[order]))
        ranked = np.argsort(-scores)[: min(len(members) // 2, _LARGEST_SET)]
        order, scores, sizes = order[ranked], scores[ranked], np.arange(1, len(ranked) + 1)
        rivals = -special.betaln(sizes + 1, len(members) - sizes + 1) - np.log(len(members) + 1) + 2 * np.log(sizes)
        joint = np.cumsum(scores) / np.sqrt(sizes)
        best = int((special.log_ndtr(-joint) + rivals).argmin())
        if special.log_ndtr(-joint[best]) + rivals[best] > math.log(0.05):
            continue
        # Failures may be new and still strike at random. Given several episodes each, they must gather in the set.
        gathered = tail_scores(sign * surprises, sign * means[order[: best + 1]], count[order[: best + 1]])
        if count.mean() >= 2 and special.log_ndtr(-gathered.sum() / math.sqrt(best + 1)) + rivals[best] > math.log(
            0.002
        ):
            continue
        # A member is one whose mean is nearer, all odds considered, to that of the set than to that of the others.
        shift = abs(means[order[: best + 1]] @ count[order[: best + 1]]) / count[order[: best + 1]].sum()
        own = sign * z[order]
        apart = shift * own / (sign * means[order])
        likely = apart * (own - apart / 2) > math.log((len(members) - best - 1) / (best + 1))
        chosen = members[order[likely | (scores > math.sqrt(2 * math.log(len(members))) + 1.5) | (sizes == 1)]]
        clause = Clause(column, "in", tuple(sorted(chosen.tolist())))
        found.append(Proposal((clause,), float(rivals[best]), sign * float(joint[best])))
    return found


def _member_variances(periods: Periods, members: Ints, codes: Ints, errors: Floats, count: Floats) -> Floats:
    """The variance of each member's mean in the window, from how its means varied between blocks of its history."""
    place = np.minimum(np.searchsorted(members, codes), len(members) - 1)
    known = members[place] == codes
    blocks = int(np.clip(periods.split // len(periods.window), 4, BLOCKS))
    cell = (place * blocks + np.arange(len(codes)) * blocks // len(codes))[known]
    sizes = np.bincount(cell, minlength=len(members) * blocks).reshape(-1, blocks)
    totals = np.bincount(cell, errors[known], minlength=sizes.size).reshape(-1, blocks)
    seen = sizes.sum(axis=1)
    squares = (totals**2 / np.maximum(sizes, 1)).sum(axis=1) - totals.sum(axis=1) ** 2 / np.maximum(seen, 1)
    freedom = np.maximum(np.count_nonzero(sizes, axis=1) - 1, 0)
    pooled = max(squares.sum() / max(freedom.sum(), 1), errors.var(), (1e-3 * periods.spread) ** 2)
    own = (squares + _PRIOR_BLOCKS * pooled) / (freedom + _PRIOR_BLOCKS)
    return np.maximum(own, pooled) * (1 / count + 1 / (seen + 4))
