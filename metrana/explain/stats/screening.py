"""Scan statistics: a quick score for every window of a run, to pick the few that are worth a verdict.

The scores are not calibrated. They only rank windows, and `verdicts` does the testing.
"""

from typing import Literal, NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.periods import NEGLIGIBLE, SMALLEST_BUCKET, fitted_effects, winsorise
from metrana.explain.stats.population import ClauseIndex, Floats, Ints, Population, centred, time_buckets

_MOST_BUCKETS = 256  # more would find shorter changes in long runs, at a cost that grows with their number
_MOST_BROAD_SLICES = 128  # that are paired; the cost grows with the square
_PHASES = 8  # parts of the run, in each of which an attribute may have another usual effect
_BAND_BINS = 3  # 15% of the episodes; narrower bands are more, and noisier
_FEWEST_FOR_PAIRS = 150  # episodes in a window; with fewer, a pair of slices holds only a handful
_LOOK_BACK = 4  # the length of the history, in windows; a longer one is less noisy, but bends more
# Standard errors by which a slice must differ from the rest for its share to be scanned. With fewer, idle attributes
# crowd the shortlist; with more, a change of mix between similar slices is missed.
_DIFFERS = 3
_OUTLIER = 4  # standard deviations; with fewer, ordinary noise would hide a handful of failures
_NARROW_PENALTY = 0.35  # off a pair's score for each factor e by which windows are more numerous

# What is scanned: the mean, the mean on a steep curve, slices' gaps, pairs' gaps, slices' shares, single members of
# wide columns, and the share of outliers.
_Scan = Literal["mean", "steep", "gap", "pairs", "share", "members", "outliers"]


class _Picks(NamedTuple):
    """More windows or a lower score miss fewer changes, and each window costs a verdict."""

    windows: int
    least_score: float
    weight_of_rise: float = 1.0  # below 1 where most rises are learning


_PICKS: dict[_Scan, _Picks] = {
    "mean": _Picks(2, 3.0, 0.7),
    "steep": _Picks(2, 2.0, 0.0),
    "gap": _Picks(3, 4.0, 0.8),
    "pairs": _Picks(3, 4.0, 0.8),
    "share": _Picks(2, 4.0),
    "members": _Picks(3, 2.5),
    "outliers": _Picks(1, 2.2),
}
_Scored = tuple[float, int, int]  # a score, the window's first bucket, and its end


class Shortlist(NamedTuple):
    windows: list[tuple[int, int]]  # first and last RL steps
    searched: int  # about how many independent windows were scored


def shortlist(population: Population, rows: Ints) -> Shortlist:
    step, values, index = population.step[rows], population.value[rows], population.clause_index
    bucket = time_buckets(step, max(SMALLEST_BUCKET, len(rows) // _MOST_BUCKETS))
    buckets = int(bucket[-1]) + 1 if len(rows) else 0
    if buckets <= FEWEST_BUCKETS:
        return Shortlist([], 0)
    bins = index.bins.take(rows, axis=1)
    standard = centred(values, bucket)
    scale = max(float(standard.std()), 1e-9 * float(np.abs(values).max()), 1e-30)
    standard /= _local_spread(standard, bucket, 0.1 * scale)
    wide = [population.columns[column].values[rows] + 2 for column in population.wide_columns]
    residuals = centred(standard - fitted_effects([*bins, *wide], standard, np.ones(len(rows))), bucket)
    size = np.bincount(bucket).astype(float)[:, None]
    clipped = centred(winsorise(residuals), bucket)
    squares = np.bincount(bucket, clipped**2)[:, None]

    def of_mean(each: Floats) -> tuple[Floats, ...]:
        return size, np.bincount(bucket, each)[:, None], np.bincount(bucket, centred(each, bucket) ** 2)[:, None]

    # For each scan, the weight, total and variance of a `Statistic`, with a row for each bucket and a column for each
    # slice. Shares are multiplied by 10, so that `NEGLIGIBLE` suits them.
    tables: dict[_Scan, tuple[Floats, ...]] = {"mean": of_mean((values - values.mean()) / scale)}
    tables["steep"] = tables["mean"]
    tables["outliers"] = of_mean(10.0 * (np.abs(residuals) > _OUTLIER * residuals.std()))
    if index.clauses:
        # Of a slice and its complement only the smaller is needed, and of the broad thresholds only every other one.
        part, is_category = index.sums(bins) / len(rows), np.array([one.operator == "==" for one in index.clauses])
        kept = is_category | (part < 0.22) | ((part < 0.51) & (np.arange(len(part)) % 4 < 2))
        scanned = index._replace(ranges=np.hstack([index.ranges[:, kept], _bands(index)]))
        count, total, inside = (scanned.sums_by_bucket(bins, bucket, each) for each in (None, clipped, clipped**2))
        share = count / size
        weight = count * (1 - share)
        tables["gap"] = weight, total, inside * (1 - share) ** 2 + (squares - inside) * share**2
        # A share matters only if the slice's episodes differ from the rest.
        matters = np.abs(scanned.sums(bins, standard)) > _DIFFERS * np.sqrt(weight.sum(axis=0) + 1)
        if matters.any():
            tables["share"] = size, 10 * count[:, matters], 100 * weight[:, matters]

    running = {scan: [_running_sums(table) for table in parts] for scan, parts in tables.items()}
    scored: dict[_Scan, list[_Scored]] = {scan: [] for scan in _PICKS}
    for width in _widths(buckets):
        starts = np.arange(buckets - width, max(FEWEST_BUCKETS, width) - 1, -max(width // 4, 1))[::-1]
        for scan, sums in running.items():
            z = _step_scores(scan, sums, starts, width)
            best = np.maximum(-z.min(axis=1), _PICKS[scan].weight_of_rise * z.max(axis=1))
            scored[scan] += [(score, start, start + width) for score, start in zip(best, starts, strict=True)]
        for codes in wide:
            scored["members"] += _member_scores(codes, bucket, residuals, width)
    if index.clauses:
        scored["pairs"] = _pair_scores(index, bins, bucket, residuals)

    picked, narrow = [], max(buckets // 12, 4)
    for scan, windows in scored.items():
        # The curvature of learning scores highest in wide windows, which must not crowd out the narrow ones.
        most, least, _ = _PICKS[scan]
        picked += _best_distinct([one for one in windows if one[2] - one[1] <= narrow], most, least)
        picked += _best_distinct([one for one in windows if one[2] - one[1] > narrow], 1, least + 1)
    edges = np.searchsorted(bucket, np.arange(buckets + 1))
    ranges = [(int(step[edges[first]]), int(step[edges[end] - 1])) for first, end in dict.fromkeys(picked)]
    return Shortlist(ranges, 8 * buckets)


def _local_spread(residuals: Floats, bucket: Ints, least: float) -> Floats:
    """For each episode, the usual standard deviation around its time. It may shrink tenfold as the policy learns."""
    spreads = np.sqrt(np.bincount(bucket, residuals**2) / np.bincount(bucket))
    reach = max(len(spreads) // 8, 3)
    # A rolling median, so that a fault does not become its own measure.
    near = np.lib.stride_tricks.sliding_window_view(np.pad(spreads, reach, mode="reflect"), 2 * reach + 1)
    return np.maximum(np.median(near, axis=1), least)[bucket]


def _bands(index: ClauseIndex) -> Ints:
    """Ranges of bins, as in `index.ranges`, for overlapping bands through the middle of each number."""
    below = np.flatnonzero(index.is_below)
    low, high = below[:-_BAND_BINS:2], below[_BAND_BINS::2]
    is_same_column = index.column[low] == index.column[high]
    first, end = index.ranges[1, low[is_same_column]], index.ranges[1, high[is_same_column]]
    return np.array([first, end, first, first])


def _widths(buckets: int) -> list[int]:
    widths = {int(factor * 2**power) for power in range(9) for factor in (1, 1.5)}
    return sorted(width for width in widths if width <= min(buckets // 2, buckets - FEWEST_BUCKETS))


def _running_sums(table: Floats) -> Floats:
    return np.concatenate([np.zeros((1, table.shape[1])), np.cumsum(table, axis=0)])


def _step_scores(scan: _Scan, running: list[Floats], starts: Ints, width: int) -> Floats:
    """For each window and slice, the score of its difference from the buckets before it, less the trend."""
    # A gap's variance was summed around 0, so it includes the square of the gap itself. Most of that is taken out.
    included = 0.8 * (scan == "gap")

    def difference(first: Ints, middle: Ints, end: Ints) -> tuple[Floats, Floats]:
        """The mean from `middle` to `end` less that from `first` to `middle`, and its variance."""
        sums = [(table[middle] - table[first], table[end] - table[middle]) for table in running]
        weight, total, variance = ([part.astype(np.float32) for part in pair] for pair in sums)
        over = [1 / (each + 1e-3) for each in weight]
        before, after = total[0] * over[0], total[1] * over[1]
        unit_variance = np.maximum(variance[0] * over[0], variance[1] * over[1] - included * after**2)
        is_known = (weight[0] >= 1) & (weight[1] >= 2)
        return (after - before) * is_known, unit_variance * (over[0] + over[1]) + NEGLIGIBLE**2

    first = np.maximum(starts - (max(2 * width, 4) if scan == "steep" else _LOOK_BACK * width), 0)
    step, variance = difference(first, starts, starts + width)
    slope, slope_variance = difference(first, (first + starts) // 2, starts)
    # The step that the history's slope predicts, shrunk towards 0 unless the slope is clear.
    trend = slope**3 / (slope**2 + 6 * slope_variance) * (1 + width / (starts - first)).astype(np.float32)[:, None]
    # A trend may excuse a step but not make one, since curves flatten. On a steep curve, though, a dip may be no more
    # than a smaller rise.
    predicted = trend if scan == "steep" else np.clip(trend, np.minimum(step, 0), np.maximum(step, 0))
    z = (step - predicted) / np.sqrt(variance + (trend / 4) ** 2)
    # Scaled down where the earlier windows of this width scored high too.
    past = _running_sums(z**2)
    until, since = np.searchsorted(starts, starts - width, side="right"), np.searchsorted(starts, starts - 9 * width)
    usual = (past[until] - past[since]) / np.maximum(until - since, 1)[:, None]
    return z / np.sqrt(np.maximum(0.6 * usual, 1))


def _broad_slices(index: ClauseIndex, share: Floats) -> list[int]:
    """The places of the common categories, and of the thresholds that keep about 30% and 50% of the episodes."""
    operators = np.array([clause.operator for clause in index.clauses])
    broad: list[int] = np.flatnonzero((operators == "==") & (share >= 0.1) & (share <= 0.7)).tolist()
    for part in (0.3, 0.5):
        for column in index.searched:
            for operator in ("<", ">="):
                if len(places := np.flatnonzero((index.column == column) & (operators == operator))):
                    broad.append(int(places[np.abs(share[places] - part).argmin()]))
    return list(dict.fromkeys(broad))[:_MOST_BROAD_SLICES]


def _pair_scores(index: ClauseIndex, bins: Ints, bucket: Ints, residuals: Floats) -> list[_Scored]:
    """A fault in a pair of attributes barely shows in either alone, so pairs of a few broad slices are scored too."""
    share = index.sums(bins) / len(bucket)
    broad = _broad_slices(index, share)
    if len(broad) < 2:
        return []
    columns, (low, high) = np.searchsorted(index.searched, index.column[broad]), index.ranges[:2, broad, None]
    edges = np.searchsorted(bucket, np.arange(bucket[-1] + 2))
    pairs, buckets = np.triu_indices(len(broad), 1), len(edges) - 1
    totals, squares = np.empty((2, buckets, len(pairs[0])), dtype=np.float32)
    # Each attribute's effect in each phase of the run is taken out, since slices learn at different speeds.
    phase = bucket * _PHASES // buckets
    groups = [(of_column - first) * _PHASES + phase for of_column, first in zip(bins, index.first_bins, strict=False)]
    residuals = residuals - fitted_effects(groups, residuals, np.ones(len(bucket)))
    clipped = centred(winsorise(residuals), bucket).astype(np.float32)
    for row, episodes in enumerate(map(slice, edges, edges[1:])):
        of_slices = bins[columns, episodes]
        inside = ((of_slices >= low) & (of_slices < high)).astype(np.float32)
        weighted = inside * clipped[episodes]
        totals[row], squares[row] = (weighted @ inside.T)[pairs], (weighted @ weighted.T)[pairs]

    # Each window's contrast with the line through the buckets before it, as a row of weights.
    size, place = np.diff(edges), np.arange(buckets)
    windows = [
        (start, start + width)
        for width in _widths(buckets)
        if width & (width - 1) == 0 and width * size.mean() >= _FEWEST_FOR_PAIRS and width <= max(buckets // _PHASES, 4)
        for start in range(buckets - width, max(FEWEST_BUCKETS, 2 * width) - 1, -max(width // 3, 1))
    ]
    if not windows:
        return []
    start, end = np.array(windows).T[:, :, None]
    now, before = (place >= start) & (place < end), (place < start) & (place >= start - 10 * (end - start))
    offset = place - (before @ (size * place) / (before @ size))[:, None]
    # Only half of the slope is extrapolated, since little of one is left and its noise would hide a fault.
    leverage = (now * offset) @ size / (now @ size) / ((before * offset**2) @ size) / 2
    weights = now / (now @ size)[:, None] - before * (1 / (before @ size)[:, None] + leverage[:, None] * offset)
    weights = weights.astype(np.float32)
    # The variance is mostly taken from the history, since a fault inflates the window's.
    usual = before.astype(np.float32) @ squares * ((weights**2 @ size) / (before @ size))[:, None].astype(np.float32)
    negligible = (NEGLIGIBLE * np.outer(share[broad], share[broad])[pairs] + 1e-6).astype(np.float32)
    z = weights @ totals / np.sqrt(np.maximum(usual, weights**2 @ squares / 2) + negligible**2)
    scores = np.maximum(-z.min(axis=1), _PICKS["pairs"].weight_of_rise * z.max(axis=1))
    # Narrow windows are many, so the best of them scores higher by chance.
    scores -= _NARROW_PENALTY * np.log(buckets / (end - start)[:, 0] / _PHASES)
    return [(score, *window) for score, window in zip(scores.tolist(), windows, strict=True)]


def _member_scores(codes: Ints, bucket: Ints, residuals: Floats, width: int) -> list[_Scored]:
    """For windows of this width, how far the most deviant members of a wide column are from their own recent past."""
    members, buckets = int(codes.max()) + 1, int(bucket[-1]) + 1
    # The shortest stride between windows at which the table of blocks and members is not much larger than the data.
    strides = [width // parts for parts in (4, 3, 2, 1) if width % parts == 0]
    stride = next((one for one in strides if buckets // one * members <= 2 * len(codes)), width)
    blocks, span = -(-buckets // stride), width // stride
    if blocks * members > 6 * len(codes) or blocks < 2 * span + 1:
        return []
    cell = bucket // stride * members + codes
    count, total = (
        _running_sums(np.bincount(cell, each, minlength=blocks * members).reshape(blocks, members))
        for each in (None, residuals)
    )
    starts = np.arange(max(-(-FEWEST_BUCKETS // stride), span), blocks - span + 1)
    first, ends = np.maximum(starts - 2 * _LOOK_BACK * span, 0), starts + span
    # Two episodes of 0 are added to each member's past, which shrinks a short one towards the common mean.
    now, before, total_now = count[ends] - count[starts], count[starts] - count[first] + 2, total[ends] - total[starts]
    moved = total_now / np.maximum(now, 1) - (total[starts] - total[first]) / before
    chi_squared = moved**2 / (1 / np.maximum(now, 1) + 1 / before) * (now > 0)
    present = np.maximum(np.count_nonzero(now, axis=1), 1)
    # The variance of an episode: from the history, and from within the members in the window.
    squares = _running_sums(np.bincount(bucket // stride, residuals**2)[:, None])[:, 0]
    within = squares[ends] - squares[first] - (total_now**2 / np.maximum(now, 1)).sum(axis=1)
    unit_variance = within / np.maximum((count[ends] - count[first]).sum(axis=1) - present, 1)
    chi_squared /= np.maximum(unit_variance, 1e-12)[:, None]
    # Only members beyond two standard errors count, and a huge one not in full. Under pure noise each member then adds
    # 0.085 on average, with a variance of 0.3.
    evidence = 40 * np.log1p(np.maximum(chi_squared - 4, 0) / 40).sum(axis=1)
    scores = (evidence - 0.085 * present) / np.sqrt(0.3 * present + 4)
    return [
        (score, start * stride, min((start + span) * stride, buckets))
        for score, start in zip(scores, map(int, starts), strict=True)
    ]


def _best_distinct(windows: list[_Scored], most: int, least_score: float) -> list[tuple[int, int]]:
    """The best windows, of which no two overlap by more than a fifth."""
    picked: list[tuple[int, int]] = []
    for _, first, end in sorted((window for window in windows if window[0] >= least_score), reverse=True):
        if all(min(end, b) - max(first, a) <= 0.2 * max(end - first, b - a) for a, b in picked):
            picked.append((int(first), int(end)))
            if len(picked) == most:
                break
    return picked
