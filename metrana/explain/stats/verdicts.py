"""The verdict on one window: which slices changed, and how much of the whole change each accounts for."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

from metrana.explain.stats import candidates
from metrana.explain.stats.affected import SIZEABLE, Affected, affected_by
from metrana.explain.stats.candidates import FEWEST_IN_SLICE, Candidate
from metrana.explain.stats.forecasts import (
    BLOCKS,
    FEWEST_BUCKETS,
    Deviation,
    Statistic,
    chernoff_scores,
    gap_regression,
    log_p,
)
from metrana.explain.stats.periods import SMALLEST_BUCKET, Kind, Periods, effects_within_buckets, statistic_of
from metrana.explain.stats.population import (
    Ints,
    Mask,
    Population,
    Slice,
    bucket_means,
    centred,
    centred_in_groups,
    time_buckets,
)

Verdict = Literal["explained", "unexplained", "everywhere", "nothing", "too_little_data"]

ALPHA = 0.05
FEWEST_IN_HISTORY = 20  # episodes; fewer do not show what is usual
FEWEST_FOR_NOTHING = 30  # in a smaller window even a fall of one standard deviation for all could be missed
_LOG_KINDS = math.log(5)  # Bonferroni's correction for testing the mean, single clauses, pairs, sets and mixes
_LOG_RISE = math.log(20)  # healthy runs are full of rises, so a rise needs a p-value this many times smaller
# Slices that cover more of the window are the cause only if the rest clearly held. Else they are just most of "all".
_MOST_OF_WINDOW = 0.8
# In a search, the score of a change below 0.45 standard deviations is cut in proportion, but at most to 65%. That
# loses some small real changes, and most of the false alarms from the wandering of healthy runs.
_SMALL_CHANGE, _LEAST_CREDIT = 0.45, 0.65
# A fall of 0.7 standard deviations in 40 episodes is more than any wandering, so it gets a milder correction.
_LARGE_FALL, _EPISODES_OF_LARGE_FALL = 0.7, 40
# In standard deviations of the history: how far below its forecast an episode has failed, and how far failures must
# pull the mean down to be a change. Lower figures report more of the brief stumbles of healthy runs.
_FAILURE, _FALL_BY_FAILURES = 4.0, 1.0
_FEW_ENVIRONMENTS = 30  # a slice of more has enough of them for the clustered variance to hold
_HANDFUL = 0.03  # of the environments. With more, a real fault in a small group of prompts would pass for routine.
_SUPPORT = 3.0  # the score that a supporting test needs. It is not searched for, so it gets no correction.
# The start of a history is dropped if its spread was this many times the later one. A lower ratio would often halve
# the history for nothing.
_UNSETTLED = 1.7
# If the other episodes moved a third as far as the slice, or half as far in proportion, the change is not the slice's.
_SHARED, _SHARED_IN_PROPORTION = 1 / 3, 0.5


class Finding(NamedTuple):
    clauses: Slice
    kind: Kind
    log_p: float
    tested_as: Kind  # a slice whose episodes fail early may be found by its share, and still be a change of rate
    expected: float  # the slice's mean; NaN if the slice is new
    expected_share: float
    contribution: float  # to the overall mean's deviation from its forecast
    shift: float  # the same, for each episode of the slice


class Assessment(NamedTuple):
    verdict: Verdict
    periods: Periods | None = None
    overall: Deviation | None = None  # of the mean of all episodes
    findings: tuple[Finding, ...] = ()
    log_p: float = 0.0  # of the best finding, or of the mean
    affected: Affected | None = None  # for a change without findings

    @property
    def has_changed(self) -> bool:
        return self.verdict in ("explained", "unexplained", "everywhere")

    @property
    def clauses(self) -> Slice:
        """Those of the first finding. Without one there are none, and all episodes pass."""
        return self.findings[0].clauses if self.findings else ()

    @property
    def direction(self) -> float:
        if self.findings:
            return float(np.sign(self.findings[0].contribution))
        return float(np.sign(self.overall.error)) if self.overall else 0.0

    def statistic(self, rows: Ints, bucket: Ints, start: int) -> Statistic:
        """The statistic that shows this change, which begins at the bucket `start`, over any rows."""
        assert self.periods is not None
        kind = self.findings[0].tested_as if self.findings else None
        return statistic_of(self.periods.population, rows, bucket, kind, self.clauses, start)


class _Significance(NamedTuple):
    """The evidence that a change needs."""

    log_windows: float
    alpha: float

    def log_p(self, z: float, size: float = math.inf) -> float:
        """Corrected for the windows and the kinds of change that were searched. `size` is in standard deviations."""
        if self.log_windows:
            z *= min(max(abs(size) / _SMALL_CHANGE, _LEAST_CREDIT), 1)
        return log_p(z) + self.log_windows + _LOG_KINDS


def most_history(size: int) -> int:
    """The episodes beyond which a longer history of a window of this size adds little but time."""
    return max(20_000, 3 * size)


def periods_of(population: Population, usable: Ints, first: int, last: int) -> Periods | None:
    """The RL steps `first` to `last` and their recent past, among the usable rows. None if either is too small."""
    history, steps = _history_of(population, usable, first, last), population.step[usable]
    begin, end = np.searchsorted(steps, first), np.searchsorted(steps, last, side="right")
    if len(history) < FEWEST_IN_HISTORY or end - begin < FEWEST_IN_SLICE:
        return None
    history = _without_unsettled_start(population, history, usable[begin:end])
    ahead = max(2 * end - begin, np.searchsorted(steps, last + 3, side="right"), end + 3 * SMALLEST_BUCKET)
    periods = Periods(population, history, usable[begin:end], usable[end:ahead])
    return periods if periods.start >= FEWEST_BUCKETS else None


def _history_of(population: Population, usable: Ints, first: int, last: int) -> Ints:
    """Whole RL steps before `first`: about 20 times as many steps or episodes as the window has."""
    steps = population.step[usable]
    end = int(np.searchsorted(steps, first))
    size = int(np.searchsorted(steps, last, side="right")) - end
    by_steps = end - int(np.searchsorted(steps, first - BLOCKS * (last - first + 1)))
    fewest = max(end - int(np.searchsorted(steps, first - BLOCKS)), BLOCKS * SMALLEST_BUCKET)
    wanted = max(min(max(by_steps, BLOCKS * size), most_history(size)), fewest)
    return usable[int(np.searchsorted(steps, steps[max(end - wanted, 0)])) if end else 0 : end]


def _without_unsettled_start(population: Population, history: Ints, window: Ints) -> Ints:
    """If returns were far more spread out early in the history, that part says little about the noise now."""
    rows = np.concatenate([history, window])
    bucket = time_buckets(population.step[rows], max(len(history) // BLOCKS, SMALLEST_BUCKET))
    spreads = bucket_means(np.abs(centred(population.value[rows], bucket)), bucket)
    count = int(bucket[len(history) - 1]) + 1
    if count < 2 * FEWEST_BUCKETS + 2:
        return history
    is_unsettled = spreads[: count // 2] > _UNSETTLED * spreads[count // 2 :].mean()
    return history[np.searchsorted(bucket, np.flatnonzero(is_unsettled).max(initial=-1) + 1) :]


def assess(periods: Periods | None, *, most: int = 3, log_windows: float = 0.0, alpha: float = ALPHA) -> Assessment:
    """`most` limits the findings. `log_windows` is the logarithm of the number of windows this one was picked from."""
    if periods is None:
        return Assessment("too_little_data")
    needed, overall = _Significance(log_windows, alpha), periods.test_mean(periods.values)
    findings: list[Finding] = []
    rest: Periods | None = periods
    # Three even if fewer are wanted: the rest would seem to have changed too while a further slice is among them.
    while rest is not None and len(findings) < max(most, 3) and (found := _best_finding(rest, needed)):
        findings.append(found._replace(contribution=found.contribution * len(rest.window) / len(periods.window)))
        rest = rest.without(found.clauses)
    if findings and not _is_shared_by_the_rest(periods, findings[0], rest):
        return Assessment("explained", periods, overall, tuple(findings[:most]), findings[0].log_p)
    of_mean = min(_log_p_of_mean(periods, overall, needed), _log_p_of_failures(periods, overall, needed))
    if findings and overall.z:
        of_mean = min(of_mean, findings[0].log_p)
    if of_mean < math.log(alpha):
        return without_cause(periods, of_mean)
    return Assessment("nothing" if len(periods.window) >= FEWEST_FOR_NOTHING else "too_little_data", periods, overall)


def without_cause(periods: Periods, log_p: float) -> Assessment:
    """The verdict on a change that is established, and that no slice accounts for."""
    overall = periods.test_mean(periods.values)
    affected = affected_by(periods, overall)
    verdict: Verdict = "unexplained" if affected and affected.is_partial else "everywhere"
    return Assessment(verdict, periods, overall, (), log_p, affected)


def remeasured(periods: Periods, known: Sequence[Finding], log_p: float) -> Assessment:
    """A change that was established in a part of this window, with its slices measured in all of it."""
    findings: list[Finding] = []
    rest: Periods | None = periods
    for one in known:
        if rest is not None:
            found = measure(rest, one.clauses, one.log_p, one.tested_as)
            findings.append(found._replace(contribution=found.contribution * len(rest.window) / len(periods.window)))
            rest = rest.without(one.clauses)
    if not findings or _is_shared_by_the_rest(periods, findings[0], rest):
        return without_cause(periods, log_p)
    return Assessment("explained", periods, periods.test_mean(periods.values), tuple(findings), log_p)


def _log_p_of_mean(periods: Periods, overall: Deviation, needed: _Significance) -> float:
    if abs(overall.z) < 2:
        return 0.0
    # The score is the least of three: that of the mean, that which allows for outliers, and that with the mix of
    # episodes held fixed, since a curriculum moves the mean by its mix alone.
    residuals = centred(periods.values, periods.bucket) * np.sign(overall.z)
    residuals[periods.split :] += abs(overall.error)
    size = np.array([float(len(periods.window))])
    with_outliers = chernoff_scores(residuals, np.array([abs(overall.error)]), size * (1 + size / periods.split))[0]
    like_for_like = periods.test_mean(periods.adjusted).z * np.sign(overall.z)
    z = min(abs(overall.z), float(with_outliers), max(1.25 * like_for_like, 0.0))
    # Learning makes gradual changes, but no fall of half a standard deviation below both the trend and the last level.
    latest = periods.values[max(periods.split - len(periods.window), 0) : periods.split].mean()
    is_collapse = max(overall.error, periods.values[periods.split :].mean() - latest) < -0.5 * periods.spread
    if not is_collapse and not periods.is_abrupt(None, ()):
        return 0.0
    if needed.log_p(z) < math.log(needed.alpha):
        z = min(z, max(1.25 * _score_without_curriculum(periods, overall), 0.0))
    return needed.log_p(z, overall.error / periods.spread) + _LOG_RISE * (overall.z > 0)


def _score_without_curriculum(periods: Periods, overall: Deviation) -> float:
    """The mean's score without the attributes' effects, if these were drifting at about this pace before the window.

    A curriculum reaches values that the history never had, so their effects are fitted on the window too.
    """
    effects = effects_within_buckets(periods.population, periods.rows, periods.bucket)
    if not periods.continues_a_drift(effects, np.sign(overall.z)):
        return math.inf
    return float(periods.test_mean(periods.values - effects).z * np.sign(overall.z))


def _log_p_of_failures(periods: Periods, overall: Deviation, needed: _Significance) -> float:
    """A binomial test of the episodes far below the forecast. They inflate the variance in the test of the mean."""
    split, size = periods.split, len(periods.window)
    spread = centred(periods.values, periods.bucket)[:split].std()
    if overall.z > -2 or overall.error > -_FALL_BY_FAILURES * spread:
        return 0.0
    errors = periods.values - overall.forecast.at(periods.x)[periods.bucket]
    has_failed = errors < -_FAILURE * spread
    failures = int(has_failed[split:].sum())
    # As many far above the forecast would only be more noise.
    if failures < max(FEWEST_IN_SLICE, 5 * np.sum(errors[split:] > _FAILURE * spread)):
        return 0.0
    # Failures come in bursts, so the usual rate is that of the history's worst stretch of this size, with one more.
    running, length = np.append(0, np.cumsum(has_failed[:split])), min(size, split)
    usual = min(((running[length:] - running[:-length]).max() + 1) / length, 1.0)
    return math.log(max(scipy.special.bdtrc(failures - 1, size, usual), 1e-300)) + needed.log_windows + _LOG_KINDS


def _is_shared_by_the_rest(periods: Periods, first: Finding, rest: Periods | None) -> bool:
    """Whether the episodes outside all findings changed too, so that the findings are no cause."""
    if rest is None:
        return True
    others = rest.test_mean(rest.values)
    if len(rest.window) < (1 - _MOST_OF_WINDOW) * len(periods.window):
        return first.kind == "rate" and not _has_clearly_held(periods, first, rest, others)
    if others.z * np.sign(first.shift) < _SUPPORT:
        return False
    # Where learning speeds up, all episodes leave their trend, but only gradually.
    if first.shift > 0 and not rest.is_abrupt(None, ()):
        return False
    # A collapse takes more from those who had more, and that makes no slice its cause.
    is_comparable = first.kind == "rate" and first.expected * others.expected > 0
    in_proportion = abs(others.error * first.expected) >= _SHARED_IN_PROPORTION * abs(first.shift * others.expected)
    return bool(abs(others.error) >= _SHARED * abs(first.shift) or (is_comparable and in_proportion))


def _has_clearly_held(periods: Periods, first: Finding, rest: Periods, others: Deviation) -> bool:
    """For a small rest: whether it is sizeable, stayed as it was, and had as much to lose as the slice."""
    sign = np.sign(first.shift)
    at_most = others.error * sign + 2 * math.sqrt(others.forecast.variance)
    had_room = (first.expected + first.shift - others.expected) * sign > abs(first.shift) / 2
    # A slice whose episodes fail early ends many more of them, so the rest's usual share counts too.
    is_sizeable = max(len(rest.window) / len(periods.window), rest.split / periods.split) >= SIZEABLE
    return bool(is_sizeable and at_most < _SHARED * abs(first.shift) and had_room)


def _best_finding(periods: Periods, needed: _Significance) -> Finding | None:
    # For a large fall, only the windows of this one's length count as comparisons.
    of_this_length = math.log(len(periods.population.step) / len(periods.window))
    milder = needed._replace(log_windows=min(needed.log_windows, of_this_length + 1e-9))

    def if_significant(candidate: Candidate, z: float, tested_as: Kind) -> Finding | None:
        if milder.log_p(z) + candidate.log_comparisons >= math.log(needed.alpha):
            return None
        found = measure(periods, candidate.clauses, 0.0, tested_as)
        size = found.shift / periods.spread if tested_as == "rate" else math.inf
        episodes = periods.population.holds(candidate.clauses, periods.window).sum()
        applied = milder if size <= -_LARGE_FALL and episodes >= _EPISODES_OF_LARGE_FALL else needed
        corrected = applied.log_p(z, size) + candidate.log_comparisons + _LOG_RISE * (found.contribution > 0)
        if corrected >= math.log(needed.alpha):
            return None
        # Learning raises slices and curricula shift the mix, but gradually.
        may_be_gradual = tested_as == "rate" and found.contribution < 0
        is_change = may_be_gradual or periods.is_abrupt(tested_as, candidate.clauses)
        return found._replace(log_p=corrected) if is_change else None

    def description_length(candidate: Candidate) -> float:
        inside = periods.population.holds(candidate.clauses, periods.window)
        return candidates.negative_log_likelihood(periods.forecast_errors, inside) + candidate.log_comparisons

    best = None
    rejected: dict[Slice, float] = {}
    for candidate in sorted([*candidates.of_attributes(periods), *candidates.of_sets(periods)], key=description_length):
        inside = periods.holds(candidate.clauses)
        is_new = candidate.z is None and _is_new(periods, inside)
        z = _mix_score(periods, candidate.clauses, inside) if is_new else _rate_score(periods, candidate, inside)
        if best := if_significant(candidate, z, "mix" if is_new else "rate"):
            best = best if is_new else _best_description(periods, best, z, rejected)
            break
        rejected[candidate.clauses] = z
    for candidate in candidates.of_mixes(periods):
        z = _mix_score(periods, candidate.clauses, periods.holds(candidate.clauses))
        if mix := if_significant(candidate, z, "mix"):
            # A slice that fails early also ends more episodes, so a mix must account for clearly more than it does.
            if best is None or (mix.kind == "mix" and abs(mix.contribution) > 1.1 * abs(best.contribution)):
                return mix
            break
    return best


def _best_description(periods: Periods, found: Finding, z: float, rejected: dict[Slice, float]) -> Finding:
    """A significant change of rate, narrowed or widened to the slice that describes it best."""
    inside = periods.holds(found.clauses)
    # A pair within the slice that fits better, with about as high a score, failed only by its larger correction.
    for clauses, score in rejected.items():
        if score > z - 0.3 and len(clauses) > len(found.clauses) and inside[periods.holds(clauses)].mean() > 0.9:
            found = measure(periods, clauses, found.log_p, "rate")
    if (wider := candidates.widened(periods, found.clauses)) != found.clauses:
        whole = measure(periods, wider, found.log_p, "rate")
        return whole if whole.contribution * found.contribution > 0 else found
    return found


def _is_new(periods: Periods, inside: Mask) -> bool:
    """Whether the slice has too little history to be tested against."""
    before, now = inside[: periods.split].sum(), inside[periods.split :].sum()
    return bool(before < FEWEST_IN_SLICE or before < now / 4 * min(periods.split / len(periods.window), 1))


def _rate_score(periods: Periods, candidate: Candidate, inside: Mask) -> float:
    """The score of a change in the slice's gap from the other episodes: a difference in differences."""
    is_set = candidate.z is not None
    if is_set and inside[: periods.split].sum() < FEWEST_IN_SLICE:
        return 0.0
    # One clause of a pair may learn at its own speed. Then the other episodes of that clause are the steadier control.
    controls: list[Ints | slice] = [slice(None)]
    controls += [np.flatnonzero(periods.holds((clause,))) for clause in candidate.clauses if len(candidate.clauses) > 1]
    gaps = [_test_gap(periods, inside, among, is_set=is_set) for among in controls]
    gap, weight = min(gaps, key=lambda tested: tested[0].forecast.variance)
    sign = float(np.sign(gap.z))
    # The gap also opens when the others pull ahead, so the slice's own mean must have moved a little too.
    if abs(gap.z) < _SUPPORT or periods.test_mean(periods.winsorised, inside).z * sign < 1.5:
        return 0.0
    if candidate.z is not None:
        return candidate.z if candidate.z * sign > 0 and abs(gap.z) > _SUPPORT + 1 else 0.0
    residuals = centred(periods.winsorised, periods.bucket) * sign
    spreads = [max(float(residuals[side].std()), 1e-3 * periods.spread) for side in (inside, ~inside)]
    standard = centred_in_groups(residuals, inside.astype(int)) / np.where(inside, *spreads)
    with_outliers = float(chernoff_scores(standard, np.array([abs(gap.error) / spreads[0]]), np.array([weight]))[0])
    return min(abs(gap.z), with_outliers, _score_as_environments(periods, inside, sign))


def _test_gap(periods: Periods, inside: Mask, among: Ints | slice, *, is_set: bool) -> tuple[Deviation, float]:
    """The test of a slice's gap from the others `among` some episodes, and the gap's effective size in the window."""
    bucket, values, inside = periods.bucket[among], periods.winsorised[among], inside[among]
    regression = gap_regression(bucket, values, inside, periods.start)
    now = slice(np.searchsorted(bucket, periods.start), None)
    sums = np.bincount(periods.population.environment[periods.rows[among][now]], regression.influence[now])
    # An environment's episodes are correlated, so the variance is at least the cluster-robust one, less its own error.
    clustered = float(sums @ sums / (1 + math.sqrt(2 / max(int(np.count_nonzero(sums)), 1))))
    gap = Statistic.of_regression(periods.x, bucket, regression)
    return periods.test(gap, least_variance=0.0 if is_set else clustered), float(gap.weight[periods.start :].sum())


def _score_as_environments(periods: Periods, inside: Mask, sign: float) -> float:
    """A slice that is always the same few environments has only as much evidence as they have."""
    environment = periods.population.environment[periods.rows]
    codes = np.unique(environment[periods.split :][inside[periods.split :]])
    if len(codes) > _FEW_ENVIRONMENTS or inside[np.isin(environment, codes)].mean() < 0.9:
        return math.inf
    members = periods.members(0)
    if len(codes) > len(members.codes) / 4:
        return math.inf
    chosen = np.isin(members.codes, codes)
    # A handful of environments that share an attribute do so by chance, so they must pass as a set would.
    is_handful = len(codes) <= 2 or len(np.unique(environment[inside])) <= _HANDFUL * len(np.unique(environment))
    if is_handful and members.is_routine(len(codes), float(members.error[chosen].mean())):
        return 0.0
    return max(float(members.calibrated(np.array([sign * members.z[chosen].mean()]), sign, len(codes))[0]), 0.0)


def _mix_score(periods: Periods, clauses: Slice, inside: Mask) -> float:
    """The score of a change in the slice's share. 0 unless its episodes differ from the rest, so that it matters."""
    share = periods.test_share(inside)
    if abs(share.z) < _SUPPORT:
        return 0.0
    # The gap is taken within buckets, so an attribute that merely tells the time has none.
    gap = Statistic.of_gap(periods.x, periods.bucket, periods.values, inside, periods.start)
    weight = float(gap.weight.sum())
    if weight < FEWEST_IN_SLICE / 2:
        return 0.0
    standard_error = max(math.sqrt(gap.unit_variance), periods.spread) / math.sqrt(weight)
    if abs(gap.mean) < max(4 * standard_error, 0.2 * periods.spread):
        return 0.0
    for clause in clauses:
        column = periods.population.columns[clause.column]
        if column.levels is not None:
            continue
        values = column.values[periods.rows]
        known = np.sort(values[~np.isnan(values)])
        values = np.clip(values, known[len(known) // 1000], known[-1 - len(known) // 1000])
        # The share beyond a threshold sets off abruptly when a steady drift reaches that threshold.
        if periods.continues_a_drift(values, np.sign(share.z) * (-1 if clause.operator == "<" else 1)):
            return 0.0
        # A curriculum always has a newest level, so the attribute's mean must have left its own trend too.
        if _is_new(periods, inside) and abs(periods.test_mean(values).z) < 2:
            return 0.0
    return abs(share.z)


def measure(periods: Periods, clauses: Slice, log_p: float, tested_as: Kind) -> Finding:
    """Splits the overall mean's deviation into the slice's rate, its mix, and what is left for the other episodes."""
    inside, values = periods.holds(clauses), periods.values
    now, window = inside[periods.split :], values[periods.split :]
    overall, share = periods.test_mean(values).expected, float(now.mean())
    expected_share = float(np.clip(periods.test_share(inside).expected, 0, 1))
    if _is_new(periods, inside) and tested_as == "mix":
        gap = float(window[now].mean() - window[~now].mean()) if 0 < share < 1 else 0.0
        expected, rate = math.nan, 0.0
    else:
        gap = periods.test(Statistic.of_gap(periods.x, periods.bucket, values, inside, periods.start)).expected
        expected = float(np.clip(overall + (1 - expected_share) * gap, values.min(), values.max()))
        rate = share * (float(window[now].mean()) - expected) if share else 0.0
    mix = (share - expected_share) * gap
    kind = tested_as
    if kind == "mix" and abs(rate) > abs(mix) and abs(periods.test_mean(periods.adjusted, inside).z) > _SUPPORT:
        kind = "rate"
    # More episodes of a failing slice are part of the failure. A mix takes no credit for noise in the rate.
    contribution = rate + mix if kind == "rate" else mix
    shift = rate / share if kind == "rate" and share else math.copysign(gap, mix)
    return Finding(clauses, kind, log_p, tested_as, expected, expected_share, contribution, shift)
