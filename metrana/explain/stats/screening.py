"""A quick look at every window of a run, to pick the few that are worth a assessment."""

from typing import NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.periods import NEGLIGIBLE, SMALLEST_BUCKET, fitted_effects
from metrana.explain.stats.population import ClauseIndex, Floats, Ints, Population, centred, time_buckets

_MOST_BUCKETS = 256
_MOST_BROAD_SLICES = 128
_STRETCHES = 8
_BAND_BINS = 3  # 15% of the episodes
_FEWEST_FOR_PAIRS = 150  # episodes in a window
_LOOK_BACK = 4  # widths of the window
_NARROWNESS = 0.35
_RISE = {"mean": 0.7, "steep": 0.0, "gap": 0.8}  # what a rise counts for, since most are learning
# For each kind of statistic: the narrow windows picked, and the least score.
_PICKS = {
    "mean": (2, 3.0),
    "steep": (2, 2.0),
    "gap": (3, 4.0),
    "pairs": (3, 4.0),
    "share": (2, 4.0),
    "members": (3, 2.5),
    "outliers": (1, 2.2),
}


class Shortlist(NamedTuple):
    windows: list[tuple[int, int]]  # first and last RL steps
    searched: int


def shortlist(population: Population, rows: Ints) -> Shortlist:
    step, values, clause_index = population.step[rows], population.value[rows], population.clause_index
    bucket = time_buckets(step, max(SMALLEST_BUCKET, len(rows) // _MOST_BUCKETS))
    buckets = int(bucket[-1]) + 1 if len(rows) else 0
    if buckets <= FEWEST_BUCKETS:
        return Shortlist([], 0)
    bins = clause_index.bins.take(rows, axis=1)
    raw = centred(values, bucket)
    scale = max(float(raw.std()), 1e-9 * float(np.abs(values).max()), 1e-30)
    raw /= _local_spread(raw, bucket, 0.1 * scale)
    wide = [population.columns[column].values[rows] + 2 for column in population.wide_columns]
    errors = centred(raw - fitted_effects([*bins, *wide], raw, np.ones(len(rows))), bucket)
    size = np.bincount(bucket).astype(float)[:, None]
    winsorised = centred(np.clip(errors, -3 * errors.std(), 3 * errors.std()), bucket)
    squares = np.bincount(bucket, winsorised**2)[:, None]

    def of_mean(each: Floats) -> tuple[Floats, ...]:
        return size, np.bincount(bucket, each)[:, None], np.bincount(bucket, centred(each, bucket) ** 2)[:, None]

    tables = {"mean": of_mean((values - values.mean()) / scale)}
    tables["steep"] = tables["mean"]
    tables["outliers"] = of_mean(10.0 * (np.abs(errors) > 4 * errors.std()))
    if clause_index.clauses:
        # Of a slice and its complement only the smaller is needed, and of large thresholds only some.
        part, is_category = (
            clause_index.sums(bins) / len(rows),
            np.array([one.operator == "==" for one in clause_index.clauses]),
        )
        kept = is_category | (part < 0.22) | ((part < 0.51) & (np.arange(len(part)) % 4 < 2))
        clause_index = clause_index._replace(ranges=np.hstack([clause_index.ranges[:, kept], _bands(clause_index)]))
        count, total, inside = (
            clause_index.sums_by_bucket(bins, bucket, each) for each in (None, winsorised, winsorised**2)
        )
        share = count / size
        weight = count * (1 - share)
        tables["gap"] = weight, total, inside * (1 - share) ** 2 + (squares - inside) * share**2
        matters = np.abs(clause_index.sums(bins, raw)) > 3 * np.sqrt(weight.sum(axis=0) + 1)
        if matters.any():
            tables["share"] = size, 10 * count[:, matters], 100 * weight[:, matters]

    running = {name: [_running(table) for table in own] for name, own in tables.items()}
    scored: dict[str, list[tuple[float, int, int]]] = {name: [] for name in _PICKS}
    for width in _widths(buckets):
        starts = np.arange(buckets - width, max(FEWEST_BUCKETS, width) - 1, -max(width // 4, 1))[::-1]
        for name, sums in running.items():
            z = _scores(name, sums, starts, width)
            best = np.maximum(-z.min(axis=1), _RISE.get(name, 1) * z.max(axis=1))
            scored[name] += [(score, start, start + width) for score, start in zip(best, starts, strict=True)]
        for codes in wide:
            scored["members"] += _member_scores(codes, bucket, errors, width)

    if clause_index.clauses:
        scored["pairs"] = _pair_scores(population.clause_index, bins, bucket, errors)

    edges = np.searchsorted(bucket, np.arange(buckets + 1))
    picked = []
    for name, found in scored.items():
        # Learning bends show best in wide windows, which must not crowd out the narrow ones.
        most, least = _PICKS[name]
        picked += _distinct([one for one in found if one[2] - one[1] <= max(buckets // 12, 4)], most, least)
        picked += _distinct([one for one in found if one[2] - one[1] > max(buckets // 12, 4)], 1, least + 1)
    windows = [(int(step[edges[first]]), int(step[edges[end] - 1])) for first, end in dict.fromkeys(picked)]
    return Shortlist(windows, 8 * buckets)


def _local_spread(errors: Floats, bucket: Ints, least: float) -> Floats:
    """For each episode, the usual spread around its time. It may shrink tenfold as the policy learns."""
    spreads = np.sqrt(np.bincount(bucket, errors**2) / np.bincount(bucket))
    reach = max(len(spreads) // 8, 3)
    # A median, so that a fault does not become its own measure.
    near = np.lib.stride_tricks.sliding_window_view(np.pad(spreads, reach, mode="reflect"), 2 * reach + 1)
    return np.maximum(np.median(near, axis=1), least)[bucket]


def _bands(clause_index: ClauseIndex) -> Ints:
    """Ranges of bins, as in `clause_index.ranges`, for overlapping bands through the middle of each number."""
    below = np.flatnonzero(clause_index.is_below)
    low, high = below[:-_BAND_BINS:2], below[_BAND_BINS::2]
    own = clause_index.column[low] == clause_index.column[high]
    first, end = clause_index.ranges[1, low[own]], clause_index.ranges[1, high[own]]
    return np.array([first, end, first, first])


def _widths(buckets: int) -> list[int]:
    widths = {int(factor * 2**power) for power in range(9) for factor in (1, 1.5)}
    return sorted(width for width in widths if width <= min(buckets // 2, buckets - FEWEST_BUCKETS))


def _running(table: Floats) -> Floats:
    return np.concatenate([np.zeros((1, table.shape[1])), np.cumsum(table, axis=0)])


def _scores(name: str, running: list[Floats], starts: Ints, width: int) -> Floats:
    """For each window and column, the step from the buckets before it, measured by the steps that came earlier."""
    explained = 0.8 * (name == "gap")  # a gap's noise holds its own square too

    def contrast(first: Ints, middle: Ints, end: Ints) -> tuple[Floats, Floats]:
        sums = [(table[middle] - table[first], table[end] - table[middle]) for table in running]
        (w0, w1), (t0, t1), (n0, n1) = ([part.astype(np.float32) for part in pair] for pair in sums)
        over0, over1 = 1 / (w0 + 1e-3), 1 / (w1 + 1e-3)
        variance = np.maximum(n0 * over0, n1 * over1 - explained * (t1 * over1) ** 2) * (over0 + over1) + NEGLIGIBLE**2
        return (t1 * over1 - t0 * over0) * ((w0 >= 1) & (w1 >= 2)), variance

    first = np.maximum(starts - (max(2 * width, 4) if name == "steep" else _LOOK_BACK * width), 0)
    step, variance = contrast(first, starts, starts + width)
    slope, slope_variance = contrast(first, (first + starts) // 2, starts)
    # A clear slope accounts for a step that carries it on, and makes any forecast less sure.
    trend = slope**3 / (slope**2 + 6 * slope_variance) * (1 + width / (starts - first)).astype(np.float32)[:, None]
    # On a steep curve a dip may be no more than a smaller step.
    carried_on = trend if name == "steep" else np.clip(trend, np.minimum(step, 0), np.maximum(step, 0))
    z = (step - carried_on) / np.sqrt(variance + (trend / 4) ** 2)
    past = _running(z**2)
    until, since = np.searchsorted(starts, starts - width, side="right"), np.searchsorted(starts, starts - 9 * width)
    usual = (past[until] - past[since]) / np.maximum(until - since, 1)[:, None]
    return z / np.sqrt(np.maximum(0.6 * usual, 1))


def _pair_scores(clause_index: ClauseIndex, bins: Ints, bucket: Ints, errors: Floats) -> list[tuple[float, int, int]]:
    """A fault in a pair of attributes barely shows in either alone, so pairs of a few broad slices are scored too."""
    share = clause_index.sums(bins) / len(bucket)
    is_category = np.array([clause.operator == "==" for clause in clause_index.clauses])
    broad = list(np.flatnonzero(is_category & (share >= 0.1) & (share <= 0.7)))
    thresholds = np.array([clause.operator for clause in clause_index.clauses])
    for part in (0.3, 0.5):
        for column in clause_index.searched:
            for operator in ("<", ">="):
                if len(own := np.flatnonzero((clause_index.column == column) & (thresholds == operator))):
                    broad.append(own[np.abs(share[own] - part).argmin()])
    broad = list(dict.fromkeys(broad))[:_MOST_BROAD_SLICES]
    if len(broad) < 2:
        return []
    owners, (low, high) = (
        np.searchsorted(clause_index.searched, clause_index.column[broad]),
        clause_index.ranges[:2, broad, None],
    )
    edges = np.searchsorted(bucket, np.arange(bucket[-1] + 2))
    pairs, buckets = np.triu_indices(len(broad), 1), len(edges) - 1
    totals, squares = np.empty((2, buckets, len(pairs[0])), dtype=np.float32)
    # Each attribute's own course through the run is taken out, since slices learn at different speeds.
    stretch = bucket * _STRETCHES // buckets
    groups = [(own - first) * _STRETCHES + stretch for own, first in zip(bins, clause_index.first_bins, strict=False)]
    errors = errors - fitted_effects(groups, errors, np.ones(len(bucket)))
    winsorised = centred(np.clip(errors, -3 * errors.std(), 3 * errors.std()), bucket).astype(np.float32)
    for index, rows in enumerate(map(slice, edges, edges[1:])):
        own = bins[owners, rows]
        inside = ((own >= low) & (own < high)).astype(np.float32)
        weighted = inside * winsorised[rows]
        totals[index], squares[index] = (weighted @ inside.T)[pairs], (weighted @ weighted.T)[pairs]

    # Each window's contrast with the line through the buckets before it, as a row of weights.
    size, place = np.diff(edges), np.arange(buckets)
    windows = [
        (start, start + width)
        for width in _widths(buckets)
        if width & (width - 1) == 0
        and width * size.mean() >= _FEWEST_FOR_PAIRS
        and width <= max(buckets // _STRETCHES, 4)
        for start in range(buckets - width, max(FEWEST_BUCKETS, 2 * width) - 1, -max(width // 3, 1))
    ]
    if not windows:
        return []
    start, end = np.array(windows).T[:, :, None]
    now, before = (place >= start) & (place < end), (place < start) & (place >= start - 10 * (end - start))
    offset = place - (before @ (size * place) / (before @ size))[:, None]
    # Only half of the slope is carried on, since little of one is left and its noise would hide a fault.
    lever = (now * offset) @ size / (now @ size) / ((before * offset**2) @ size) / 2
    weights = now / (now @ size)[:, None] - before * (1 / (before @ size)[:, None] + lever[:, None] * offset)
    weights = weights.astype(np.float32)
    # The noise is mostly taken from the history, since the window's holds a fault's own square too.
    usual = before.astype(np.float32) @ squares * ((weights**2 @ size) / (before @ size))[:, None].astype(np.float32)
    negligible = (NEGLIGIBLE * np.outer(share[broad], share[broad])[pairs] + 1e-6).astype(np.float32)
    z = weights @ totals / np.sqrt(np.maximum(usual, weights**2 @ squares / 2) + negligible**2)
    scores = np.maximum(-z.min(axis=1), _RISE["gap"] * z.max(axis=1))
    # Narrow windows are many, so the best of them scores higher by chance.
    scores -= _NARROWNESS * np.log(buckets / (end - start)[:, 0] / _STRETCHES)
    return [(score, *window) for score, window in zip(scores.tolist(), windows, strict=True)]


def _member_scores(codes: Ints, bucket: Ints, errors: Floats, width: int) -> list[tuple[float, int, int]]:
    """For windows of this width, how far the oddest environments stand from their own recent past."""
    members, buckets = int(codes.max()) + 1, int(bucket[-1]) + 1
    # The finest steps between windows at which the table of blocks and members is not much larger than the data.
    strides = [width // parts for parts in (4, 3, 2, 1) if width % parts == 0]
    stride = next((one for one in strides if buckets // one * members <= 2 * len(codes)), width)
    blocks, span = -(-buckets // stride), width // stride
    if blocks * members > 6 * len(codes) or blocks < 2 * span + 1:
        return []
    cell = bucket // stride * members + codes
    count, total = (
        _running(np.bincount(cell, each, minlength=blocks * members).reshape(blocks, members))
        for each in (None, errors)
    )
    starts = np.arange(max(-(-FEWEST_BUCKETS // stride), span), blocks - span + 1)
    first = np.maximum(starts - 2 * _LOOK_BACK * span, 0)
    now, before = count[starts + span] - count[starts], count[starts] - count[first] + 2
    moved = (total[starts + span] - total[starts]) / np.maximum(now, 1) - (total[starts] - total[first]) / before
    squares = moved**2 / (1 / np.maximum(now, 1) + 1 / before) * (now > 0)
    present = np.maximum(np.count_nonzero(now, axis=1), 1)
    noise = _running(np.bincount(bucket // stride, errors**2)[:, None])[:, 0]
    # The window's own noise counts, but not the part of it that is being measured.
    within = (
        noise[starts + span]
        - noise[starts]
        - ((total[starts + span] - total[starts]) ** 2 / np.maximum(now, 1)).sum(axis=1)
    )
    unit = (noise[starts] - noise[first] + within) / np.maximum(
        (count[starts + span] - count[first]).sum(axis=1) - present, 1
    )
    squares /= np.maximum(unit, 1e-12)[:, None]
    # Under pure noise each member adds 0.085 on average, with a variance of 0.3.
    scores = (40 * np.log1p(np.maximum(squares - 4, 0) / 40).sum(axis=1) - 0.085 * present) / np.sqrt(0.3 * present + 4)
    return [
        (score, start * stride, min((start + span) * stride, buckets))
        for score, start in zip(scores, map(int, starts), strict=True)
    ]


def _distinct(windows: list[tuple[float, int, int]], most: int, least: float) -> list[tuple[int, int]]:
    """The best windows, of which no two are much the same."""
    picked: list[tuple[int, int]] = []
    for _, first, end in sorted((window for window in windows if window[0] >= least), reverse=True):
        if all(min(end, b) - max(first, a) <= 0.2 * max(end - first, b - a) for a, b in picked):
            picked.append((int(first), int(end)))
            if len(picked) == most:
                break
    return picked
