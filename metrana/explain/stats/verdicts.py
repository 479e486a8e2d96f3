"""The verdict on one window: which slices changed, and how much of the whole change each accounts for."""

import math
from typing import Literal, NamedTuple

import numpy as np

from metrana.explain.stats import candidates
from metrana.explain.stats.candidates import FEWEST_IN_SLICE, Candidate
from metrana.explain.stats.forecasts import (
    BLOCKS,
    FEWEST_BUCKETS,
    Deviation,
    Statistic,
    chernoff_scores,
    gap_errors,
    log_p,
)
from metrana.explain.stats.periods import SMALLEST_BUCKET, Periods, statistic_of
from metrana.explain.stats.population import Ints, Mask, Population, Slice, centred, time_buckets
from metrana.explain.stats.widening import widened

Verdict = Literal["explained", "everywhere", "nothing", "too_little_data"]

ALPHA = 0.05
FEWEST_IN_HISTORY = 20
FEWEST_FOR_NOTHING = 30  # in a smaller window even a fall of one standard deviation for all could be missed
_LOG_SEARCHES = math.log(5)  # the mean, single clauses, pairs, sets and mixes
_LOG_RISE = math.log(20)  # healthy runs are full of rises, so one needs this much more evidence than a fall
_MOST_OF_WINDOW = 0.8  # slices that cover more are everywhere
_SMALL_CHANGE = 0.45  # standard deviations
_LEAST_CREDIT = 0.65  # the part of its score that the smallest change keeps
_CLEAR_FALL, _ENOUGH_FOR_CLEAR = 0.7, 40  # standard deviations, and episodes
_FEW_ENVIRONMENTS = 30
_CLEAR = 3.0  # the normal score of a supporting test, which needs no correction


class Finding(NamedTuple):
    clauses: Slice
    kind: Literal["rate", "mix"]
    log_p: float
    shows_in: Literal["rate", "mix"]  # the statistic that was tested
    expected: float  # the slice's mean; NaN if the slice is new
    expected_share: float
    contribution: float  # to the change of the mean of all episodes
    shift: float  # the same, for each episode of the slice


class Assessment(NamedTuple):
    verdict: Verdict
    periods: Periods | None = None
    overall: Deviation | None = None
    findings: tuple[Finding, ...] = ()
    rest: Deviation | None = None  # of the episodes in no finding
    log_p: float = 0.0  # of the best finding, or of the mean

    @property
    def has_changed(self) -> bool:
        return self.verdict in ("explained", "everywhere")

    @property
    def direction(self) -> float:
        if self.findings:
            return float(np.sign(self.findings[0].contribution))
        return float(np.sign(self.overall.error)) if self.overall else 0.0

    def statistic(self, rows: Ints, bucket: Ints, start: int) -> Statistic:
        """What shows its change, which begins at the bucket `start`."""
        assert self.periods is not None
        kind, clauses = (self.findings[0].shows_in, self.findings[0].clauses) if self.findings else ("all", ())
        return statistic_of(self.periods.population, rows, bucket, kind, clauses, start)


class _Significance(NamedTuple):
    """The evidence that a change needs."""

    log_windows: float
    alpha: float

    def log_p(self, z: float, size: float = math.inf) -> float:
        """Corrected for the windows and the kinds of change that were searched. `size` is in standard deviations."""
        if self.log_windows:
            # Healthy runs wander a little, and a search finds the one stretch whose history happens to hide that.
            z *= min(max(abs(size) / _SMALL_CHANGE, _LEAST_CREDIT), 1)
        return log_p(z) + self.log_windows + _LOG_SEARCHES


def history_of(population: Population, usable: Ints, first: int, last: int) -> Ints:
    """The recent past of the RL steps `first` to `last`, among the usable rows: about 20 times as long or as large."""
    steps = population.step[usable]
    end = int(np.searchsorted(steps, first))
    size = int(np.searchsorted(steps, last, side="right")) - end
    by_steps = end - int(np.searchsorted(steps, first - BLOCKS * (last - first + 1)))
    by_buckets = end - int(np.searchsorted(steps, first - BLOCKS))
    wanted = max(min(max(by_steps, BLOCKS * size), most_history(size)), by_buckets, BLOCKS * SMALLEST_BUCKET)
    return usable[int(np.searchsorted(steps, steps[max(end - wanted, 0)])) if end else 0 : end]


def most_history(size: int) -> int:
    """The episodes beyond which a longer history of a window of this size adds little."""
    return max(20_000, 3 * size)


def periods_of(population: Population, usable: Ints, first: int, last: int) -> Periods | None:
    """None if the history is too short to show what is usual."""
    history, steps = history_of(population, usable, first, last), population.step[usable]
    begin, end = np.searchsorted(steps, first), np.searchsorted(steps, last, side="right")
    if len(history) < FEWEST_IN_HISTORY or end - begin < FEWEST_IN_SLICE:
        return None
    history = _settled(population, history, usable[begin:end])
    ahead = max(2 * end - begin, np.searchsorted(steps, last + 3, side="right"), end + 3 * SMALLEST_BUCKET)
    periods = Periods(population, history, usable[begin:end], usable[end:ahead])
    return periods if periods.start >= FEWEST_BUCKETS else None


def _settled(population: Population, history: Ints, window: Ints) -> Ints:
    """Without its start, if returns were far more spread out then: early learning says little of later noise."""
    rows = np.concatenate([history, window])
    bucket = time_buckets(population.step[rows], max(len(history) // BLOCKS, SMALLEST_BUCKET))
    spreads = np.bincount(bucket, np.abs(centred(population.value[rows], bucket))) / np.bincount(bucket)
    count = int(bucket[len(history) - 1]) + 1
    if count < 2 * FEWEST_BUCKETS + 2:
        return history
    is_wild = spreads[: count // 2] > 1.7 * spreads[count // 2 :].mean()
    return history[np.searchsorted(bucket, np.flatnonzero(is_wild).max(initial=-1) + 1) :]


def assess(periods: Periods | None, *, most: int = 3, log_windows: float = 0.0, alpha: float = ALPHA) -> Assessment:
    """`log_windows` is the logarithm of the number of windows from which this one was picked."""
    if periods is None:
        return Assessment("too_little_data")
    standard, overall = _Significance(log_windows, alpha), periods.test_mean(periods.values)
    findings: list[Finding] = []
    rest: Periods | None = periods
    # One more than is shown: whether the others changed too cannot be told while a further slice is among them.
    while rest is not None and len(findings) < max(most, 3) and (found := _best_finding(rest, standard)):
        findings.append(found._replace(contribution=found.contribution * len(rest.window) / len(periods.window)))
        rest = rest.without(found.clauses)
    for_all = _log_p_for_all(periods, overall, standard)
    if findings:
        others = None if rest is None else rest.test_mean(rest.values)
        if not _is_everywhere(periods, findings, rest, others):
            return Assessment("explained", periods, overall, tuple(findings[:most]), others, findings[0].log_p)
        if overall.z:
            for_all = min(for_all, findings[0].log_p)
    if for_all < math.log(alpha):
        return Assessment("everywhere", periods, overall, log_p=for_all)
    return Assessment("nothing" if len(periods.window) >= FEWEST_FOR_NOTHING else "too_little_data", periods, overall)


def _log_p_for_all(periods: Periods, overall: Deviation, standard: _Significance) -> float:
    if abs(overall.z) < 2:
        return 0.0
    # A curriculum moves the mean by its mix alone.
    like_for_like = periods.test_mean(periods.adjusted).z * np.sign(overall.z)
    pool = centred(periods.values, periods.bucket) * np.sign(overall.z)
    pool[periods.split :] += abs(overall.error)
    size = np.array([float(len(periods.window))])
    z = min(
        abs(overall.z),
        float(chernoff_scores(pool, np.array([abs(overall.error)]), size * (1 + size / periods.split))[0]),
    )
    z = min(z, max(1.25 * like_for_like, 0.0))
    latest = periods.values[max(periods.split - len(periods.window), 0) : periods.split].mean()
    is_collapse = max(overall.error, periods.values[periods.split :].mean() - latest) < -0.5 * periods.spread
    if not is_collapse and not periods.is_abrupt("all", ()):
        return 0.0
    return standard.log_p(z, overall.error / periods.spread) + _LOG_RISE * (overall.z > 0)


def _is_everywhere(periods: Periods, findings: list[Finding], rest: Periods | None, others: Deviation | None) -> bool:
    if rest is None or others is None or len(rest.window) < (1 - _MOST_OF_WINDOW) * len(periods.window):
        return findings[0].kind == "rate" or rest is None
    first = findings[0]
    if others.z * np.sign(first.shift) < _CLEAR:
        return False
    # Where learning speeds up, all episodes leave their trend, but only gradually.
    if first.shift > 0 and not rest.is_abrupt("all", ()):
        return False
    # A collapse takes more from those who had more, and that makes no slice its cause.
    alike_in_sign = first.kind == "rate" and first.expected * others.expected > 0
    in_proportion = alike_in_sign and abs(others.error * first.expected) >= 0.5 * abs(first.shift * others.expected)
    return bool(abs(others.error) >= abs(first.shift) / 3 or in_proportion)


def _best_finding(periods: Periods, standard: _Significance) -> Finding | None:
    # No wandering of a healthy run makes a large slice fall far, so only windows of its own length are its rivals.
    lengths = math.log(len(periods.population.step) / len(periods.window))
    lenient = standard._replace(log_windows=min(standard.log_windows, lengths + 1e-9))

    def passing(candidate: Candidate, z: float, shows_in: Literal["rate", "mix"]) -> Finding | None:
        if lenient.log_p(z) + candidate.log_comparisons >= math.log(standard.alpha):
            return None
        found = _measured(periods, candidate.clauses, 0.0, shows_in)
        size = found.shift / periods.spread if shows_in == "rate" else math.inf
        episodes = periods.population.holds(candidate.clauses, periods.window).sum()
        own = lenient if size <= -_CLEAR_FALL and episodes >= _ENOUGH_FOR_CLEAR else standard
        found = found._replace(
            log_p=own.log_p(z, size) + candidate.log_comparisons + _LOG_RISE * (found.contribution > 0)
        )
        if found.log_p >= math.log(standard.alpha):
            return None
        # Learning raises slices and curricula shift the mix, but gradually.
        may_be_gradual = shows_in == "rate" and found.contribution < 0
        return found if may_be_gradual or periods.is_abrupt(shows_in, candidate.clauses) else None

    def cost(candidate: Candidate) -> float:
        inside = periods.population.holds(candidate.clauses, periods.window)
        return candidates.negative_log_likelihood(periods.forecast_errors, inside) + candidate.log_comparisons

    found = []
    unproven: dict[Slice, float] = {}
    for candidate in sorted([*candidates.of_attributes(periods), *candidates.of_sets(periods)], key=cost):
        inside = periods.holds(candidate.clauses)
        is_new = candidate.z is None and _is_new(periods, inside)
        z = _mix_score(periods, candidate.clauses, inside) if is_new else _rate_score(periods, candidate, inside)
        if one := passing(candidate, z, "mix" if is_new else "rate"):
            # A pair that fits better, and is as clear, only lost to the size of its search.
            for clauses, score in unproven.items():
                narrow = periods.holds(clauses)
                if score > z - 0.3 and not is_new and inside[narrow].mean() > 0.9 and len(clauses) > len(one.clauses):
                    one = _measured(periods, clauses, one.log_p, "rate")
            if not is_new and (wide := widened(periods, one.clauses)) != one.clauses:
                whole = _measured(periods, wide, one.log_p, "rate")
                one = whole if whole.contribution * one.contribution > 0 else one
            found.append(one)
            break
        unproven[candidate.clauses] = z
    for candidate in candidates.of_mixes(periods):
        if one := passing(candidate, _mix_score(periods, candidate.clauses, periods.holds(candidate.clauses)), "mix"):
            # A slice that fails also ends more episodes, and those of overlapping slices with it.
            if not found or (one.kind == "mix" and abs(one.contribution) > 1.1 * abs(found[0].contribution)):
                found.insert(0, one)
            break
    return found[0] if found else None


def _is_new(periods: Periods, inside: Mask) -> bool:
    before, now = inside[: periods.split].sum(), inside[periods.split :].sum()
    return bool(before < FEWEST_IN_SLICE or before < now / 4 * min(periods.split / len(periods.window), 1))


def _rate_score(periods: Periods, candidate: Candidate, inside: Mask) -> float:
    split = periods.split
    if candidate.z is not None and inside[:split].sum() < FEWEST_IN_SLICE:
        return 0.0
    # Half of a pair may learn at its own speed, and then the rest of that half is the steadier thing to compare with.
    controls: list[Mask | slice] = [slice(None)]
    controls += [periods.holds((clause,)) for clause in candidate.clauses if len(candidate.clauses) > 1]
    gaps = [_gap(periods, inside, among, is_set=candidate.z is not None) for among in controls]
    gap, weight = min(gaps, key=lambda tested: tested[0].forecast.variance)
    # The gap also opens when the others pull ahead, which is no change of this slice.
    if abs(gap.z) < _CLEAR or periods.test_mean(periods.winsorised, inside).z * np.sign(gap.z) < 1.5:
        return 0.0
    if candidate.z is not None:
        return candidate.z if candidate.z * gap.z > 0 and abs(gap.z) > _CLEAR + 1 else 0.0
    pool = centred(periods.winsorised, periods.bucket) * np.sign(gap.z)
    sides = [max(float(pool[side].std()), 1e-3 * periods.spread) for side in (inside, ~inside)]
    pool = centred(pool, inside.astype(int)) / np.where(inside, *sides)
    size = np.array([weight])
    by_episodes = float(chernoff_scores(pool, np.array([abs(gap.error) / sides[0]]), size)[0])
    return min(abs(gap.z), by_episodes, _score_as_environments(periods, inside, float(np.sign(gap.z))))


def _gap(periods: Periods, inside: Mask, among: Mask | slice, *, is_set: bool) -> tuple[Deviation, float]:
    """The test of a slice's gap from the others `among` some episodes, and its weight in the window."""
    bucket, values, inside = periods.bucket[among], periods.winsorised[among], inside[among]
    contrast, errors = gap_errors(bucket, values, inside, periods.start)
    now = bucket >= periods.start
    by_environment = np.bincount(periods.population.environment[periods.rows[among][now]], (contrast * errors)[now])
    # An environment's episodes are correlated. With few environments this estimate is rough, so it gets some slack.
    clustered = by_environment @ by_environment / (1 + math.sqrt(2 / max(int(np.count_nonzero(by_environment)), 1)))
    statistic = Statistic.of_gap(periods.x, bucket, values, inside, periods.start)
    return periods.test(statistic, least_noise=0.0 if is_set else float(clustered)), float(
        statistic.weight[periods.start :].sum()
    )


def _score_as_environments(periods: Periods, inside: Mask, sign: float) -> float:
    """A slice that is always the same few environments has only as much evidence as they have."""
    environment = periods.population.environment[periods.rows]
    own = np.unique(environment[periods.split :][inside[periods.split :]])
    if len(own) > _FEW_ENVIRONMENTS or inside[np.isin(environment, own)].mean() < 0.9:
        return math.inf
    members = periods.members(0)
    if len(own) > len(members.codes) / 4:
        return math.inf
    mean = sign * members.z[np.isin(members.codes, own)].mean()
    return max(float(members.tail(np.array([mean]), sign, len(own))[0]), 0.0)


def _mix_score(periods: Periods, clauses: Slice, inside: Mask) -> float:
    share = periods.test_share(inside)
    if abs(share.z) < _CLEAR:
        return 0.0
    gap = Statistic.of_gap(periods.x, periods.bucket, periods.values, inside, periods.start)
    weight = float(gap.weight.sum())
    # Only among contemporaries: an attribute that merely tells the time has no gap.
    if weight < FEWEST_IN_SLICE / 2 or abs(gap.mean) < 4 * math.sqrt(max(gap.unit_variance, 1e-100) / weight):
        return 0.0
    if abs(gap.mean) < 4 * periods.spread / math.sqrt(weight) or abs(gap.mean) < 0.2 * periods.spread:
        return 0.0
    for clause in clauses:
        column = periods.population.columns[clause.column]
        # A curriculum always has a newest level, so the number as a whole must have left its course.
        if column.levels is None and _is_new(periods, inside):
            values = column.values[periods.rows]
            known = np.sort(values[~np.isnan(values)])
            if abs(periods.test_mean(np.clip(values, known[len(known) // 1000], known[-1 - len(known) // 1000])).z) < 2:
                return 0.0
    return abs(share.z)


def _measured(periods: Periods, clauses: Slice, corrected: float, shows_in: Literal["rate", "mix"]) -> Finding:
    """Splits the change of the mean exactly: the slice's rate, its mix, and the rate of the rest."""
    inside, values = periods.holds(clauses), periods.values
    now, window = inside[periods.split :], values[periods.split :]
    overall, share = periods.test_mean(values).expected, float(now.mean())
    expected_share = float(np.clip(periods.test_share(inside).expected, 0, 1))
    if _is_new(periods, inside) and shows_in == "mix":
        gap = float(window[now].mean() - window[~now].mean()) if 0 < share < 1 else 0.0
        expected, rate = math.nan, 0.0
    else:
        gap = periods.test(Statistic.of_gap(periods.x, periods.bucket, values, inside, periods.start)).expected
        expected = float(np.clip(overall + (1 - expected_share) * gap, values.min(), values.max()))
        rate = share * (float(window[now].mean()) - expected) if share else 0.0
    mix = (share - expected_share) * gap
    kind: Literal["rate", "mix"] = shows_in
    if shows_in == "mix" and abs(rate) > abs(mix) and abs(periods.test_mean(periods.adjusted, inside).z) > _CLEAR:
        kind = "rate"
    # More of a slice that has just failed is part of the failure. A mix takes no credit for noise in the rate.
    contribution = rate + mix if kind == "rate" else mix
    shift = rate / share if kind == "rate" and share else math.copysign(gap, mix)
    return Finding(clauses, kind, corrected, shows_in, expected, expected_share, contribution, shift)
