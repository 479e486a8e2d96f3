"""Scan statistics: a quick score for every window of a run, to pick the few that are worth a verdict.

The scores are not calibrated. They only rank windows, and `verdicts` does the testing.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import FEWEST_BUCKETS
from metrana.explain.stats.periods import NEGLIGIBLE, SMALLEST_BUCKET, fitted_effects, winsorise
from metrana.explain.stats.population import (
    ClauseIndex,
    Floats,
    Ints,
    Population,
    bucket_means,
    bucket_sizes,
    bucket_sums,
    centred,
    time_buckets,
)

_MOST_BUCKETS = 256  # more would find shorter changes in long runs, at a cost that grows with their number
_MOST_BROAD_SLICES = 128  # that are paired; the cost grows with the square
_PHASES = 8  # parts of the run, in each of which an attribute may have another usual effect
_BAND_BINS = 3  # 15% of the episodes; narrower bands are more, and noisier
_FEWEST_FOR_PAIRS = 150  # episodes in a window; with fewer, a pair of slices holds only a handful
# Windows of pairs, and cells of windows by members, that are scored together. More take fewer calls, but outgrow the
# processor's cache.
_WINDOWS_AT_A_TIME, _CELLS_AT_A_TIME = 16, 15_000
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
    residuals = centred(standard - fitted_effects([*bins, *wide], standard, len(rows)), bucket)
    sizes = bucket_sizes(bucket)
    size = sizes.astype(float)[:, None]
    clipped = centred(winsorise(residuals), bucket)
    squares = bucket_sums(clipped**2, sizes)[:, None]

    def of_mean(each: Floats) -> tuple[Floats, ...]:
        return size, bucket_sums(each, sizes)[:, None], bucket_sums(centred(each, bucket) ** 2, sizes)[:, None]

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
        count, total, inside = scanned.sums_by_bucket(bins, bucket, clipped, clipped**2)
        share = count / size
        weight = count * (1 - share)
        tables["gap"] = weight, total, inside * (1 - share) ** 2 + (squares - inside) * share**2
        # A share matters only if the slice's episodes differ from the rest.
        matters = np.abs(scanned.sums(bins, standard)) > _DIFFERS * np.sqrt(weight.sum(axis=0) + 1)
        if matters.any():
            tables["share"] = size, 10 * count[:, matters], 100 * weight[:, matters]

    running = {scan: [_running_sums(table) for table in parts] for scan, parts in tables.items()}
    scored: dict[_Scan, list[_Scored]] = {scan: [] for scan in _PICKS}
    members = [_MemberScan(codes, bucket, residuals) for codes in wide]
    for width in _widths(buckets):
        starts = np.arange(buckets - width, max(FEWEST_BUCKETS, width) - 1, -max(width // 4, 1))[::-1]
        for scan, sums in running.items():
            z = _step_scores(scan, sums, starts, width)
            best = np.maximum(-z.min(axis=1), _PICKS[scan].weight_of_rise * z.max(axis=1))
            scored[scan] += zip(best.tolist(), starts.tolist(), (starts + width).tolist(), strict=True)
        for of_column in members:
            scored["members"] += of_column.scores(width)
    if index.clauses:
        scored["pairs"] = _pair_scores(index, bins, part, bucket, residuals)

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
    spreads = np.sqrt(bucket_means(residuals**2, bucket))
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
    running = np.zeros((len(table) + 1, table.shape[1]))
    np.cumsum(table, axis=0, out=running[1:])
    return running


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
    trend = (
        slope**2 * slope / (slope**2 + 6 * slope_variance) * (1 + width / (starts - first)).astype(np.float32)[:, None]
    )
    # A trend may excuse a step but not make one, since curves flatten. On a steep curve, though, a dip may be no more
    # than a smaller rise.
    predicted = trend if scan == "steep" else np.minimum(np.maximum(trend, np.minimum(step, 0)), np.maximum(step, 0))
    z = (step - predicted) / np.sqrt(variance + (trend / 4) ** 2)
    # Scaled down where the earlier windows of this width scored high too.
    past = _running_sums(z**2)
    until, since = np.searchsorted(starts, starts - width, side="right"), np.searchsorted(starts, starts - 9 * width)
    usual = (past[until] - past[since]) / np.maximum(until - since, 1)[:, None]
    return z / np.sqrt(np.maximum(0.6 * usual, 1), dtype=np.float32)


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


def _pair_scores(index: ClauseIndex, bins: Ints, share: Floats, bucket: Ints, residuals: Floats) -> list[_Scored]:
    """A fault in a pair of attributes barely shows in either alone, so pairs of a few broad slices are scored too."""
    broad = _broad_slices(index, share)
    if len(broad) < 2:
        return []
    columns = np.searchsorted(index.searched, index.column[broad])
    low, high = (index.ranges[:2, broad] - index.first_bins[columns]).astype(np.uint8)[:, :, None]
    edges = np.searchsorted(bucket, np.arange(bucket[-1] + 2))
    pairs, buckets = np.flatnonzero(np.triu(np.ones((len(broad), len(broad))), 1)), len(edges) - 1
    totals, squares = np.empty((2, buckets, len(pairs)), dtype=np.float32)
    # Each attribute's effect in each phase of the run is taken out, since slices learn at different speeds.
    phase = (bucket * _PHASES // buckets).astype(np.uint16)
    groups = (of_column * np.uint16(_PHASES) + phase for of_column in bins)
    clipped = centred(winsorise(residuals - fitted_effects(groups, residuals, len(bucket))), bucket).astype(np.float32)
    for row, episodes in enumerate(map(slice, edges, edges[1:])):
        # A bin below `low` wraps round to a high byte.
        inside = (bins[columns, episodes] - low < high - low).astype(np.float32)
        weighted = inside * clipped[episodes]
        totals[row], squares[row] = (weighted @ inside.T).take(pairs), (weighted @ weighted.T).take(pairs)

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
    of_history = (before * ((weights**2 @ size) / (before @ size))[:, None]).astype(np.float32)
    negligible = (NEGLIGIBLE * np.outer(share[broad], share[broad]).take(pairs) + 1e-6).astype(np.float32) ** 2
    scores = np.empty(len(windows), dtype=np.float32)
    for some in (slice(first, first + _WINDOWS_AT_A_TIME) for first in range(0, len(windows), _WINDOWS_AT_A_TIME)):
        used = np.flatnonzero((now[some] | before[some]).any(axis=0))
        near = slice(used[0], used[-1] + 1)
        variance = np.maximum(of_history[some, near] @ squares[near], weights[some, near] ** 2 / 2 @ squares[near])
        z = weights[some, near] @ totals[near] / np.sqrt(variance + negligible)
        scores[some] = np.maximum(-z.min(axis=1), _PICKS["pairs"].weight_of_rise * z.max(axis=1))
    # Narrow windows are many, so the best of them scores higher by chance.
    scores -= _NARROW_PENALTY * np.log(buckets / (end - start)[:, 0] / _PHASES)
    return [(score, *window) for score, window in zip(scores.tolist(), windows, strict=True)]


class _MemberScan:
    """How far the most deviant members of a wide column are from their own recent past."""

    def __init__(self, codes: Ints, bucket: Ints, residuals: Floats) -> None:
        self._codes, self._bucket, self._residuals = codes, bucket, residuals
        self._members, self._buckets = int(codes.max()) + 1, int(bucket[-1]) + 1
        self._squares = _running_sums(bucket_sums(residuals**2, bucket_sizes(bucket))[:, None])[:, 0]
        self._tables: dict[int, list[Floats]] = {}

    def _running(self, stride: int) -> list[Floats]:
        """Each member's count and total before each block of `stride` buckets, and in all."""
        blocks, members = -(-self._buckets // stride), self._members
        for finer, tables in self._tables.items():
            if stride % finer == 0:
                rows = np.minimum(np.arange(blocks + 1) * (stride // finer), len(tables[0]) - 1)
                return tables if finer == stride else [table[rows] for table in tables]
        cell = self._bucket // stride * members + self._codes
        sums = (np.bincount(cell, each, blocks * members).reshape(blocks, members) for each in (None, self._residuals))
        return self._tables.setdefault(stride, [_running_sums(table) for table in sums])

    def scores(self, width: int) -> Iterable[_Scored]:
        """For the windows of this width."""
        members, buckets, episodes = self._members, self._buckets, len(self._codes)
        # The shortest stride between windows at which the table of blocks and members is not much larger than the data.
        strides = [width // parts for parts in (4, 3, 2, 1) if width % parts == 0]
        stride = next((one for one in strides if buckets // one * members <= 2 * episodes), width)
        blocks, span = -(-buckets // stride), width // stride
        if blocks * members > 6 * episodes or blocks < 2 * span + 1:
            return []
        squares = self._squares[np.minimum(np.arange(blocks + 1) * stride, buckets)]
        if not len(starts := np.arange(max(-(-FEWEST_BUCKETS // stride), span), blocks - span + 1)):
            return []
        count, total = self._running(stride)
        parts = np.array_split(starts, len(starts) * members // _CELLS_AT_A_TIME + 1)
        scores = np.concatenate([_member_scores(count, total, squares, some, span) for some in parts if len(some)])
        ends = np.minimum((starts + span) * stride, buckets)
        return zip(scores.tolist(), (starts * stride).tolist(), ends.tolist(), strict=True)


def _member_scores(count: Floats, total: Floats, squares: Floats, starts: Ints, span: int) -> Floats:
    """Of windows of `span` blocks from these consecutive ones. The first three arguments are running sums."""
    first = np.maximum(starts - 2 * _LOOK_BACK * span, 0)
    begun, ended = slice(starts[0], starts[-1] + 1), slice(starts[0] + span, starts[-1] + span + 1)
    now, before, total_now = count[ended] - count[begun], count[begun] - count[first], total[ended] - total[begun]
    present, episodes = np.maximum(np.count_nonzero(now, axis=1), 1), now.sum(axis=1) + before.sum(axis=1)
    # Two episodes of 0 are added to each member's past, which shrinks a short one towards the common mean.
    before += 2
    mean_now = total_now / np.maximum(now, 1)
    moved = mean_now - (total[begun] - total[first]) / before
    # The variance of an episode: from the history, and from within the members in the window.
    within = squares[ended] - squares[first] - np.einsum("ij,ij->i", total_now, mean_now)
    unit_variance = np.maximum(within / np.maximum(episodes - present, 1), 1e-12)
    chi_squared = moved**2 * (now * before) / ((now + before) * unit_variance[:, None])
    # Only members beyond two standard errors count, and a huge one not in full. Under pure noise each member then adds
    # 0.085 on average, with a variance of 0.3.
    far = np.flatnonzero(chi_squared > 4)
    evidence = 40 * np.bincount(far // count.shape[1], np.log1p((chi_squared.take(far) - 4) / 40), len(starts))
    return (evidence - 0.085 * present) / np.sqrt(0.3 * present + 4)


def _best_distinct(windows: list[_Scored], most: int, least_score: float) -> list[tuple[int, int]]:
    """The best windows, of which no two overlap by more than a fifth."""
    picked: list[tuple[int, int]] = []
    for _, first, end in sorted((window for window in windows if window[0] >= least_score), reverse=True):
        if all(min(end, b) - max(first, a) <= 0.2 * max(end - first, b - a) for a, b in picked):
            picked.append((int(first), int(end)))
            if len(picked) == most:
                break
    return picked
