"""A quick look at every window of a run, to pick the few that are worth a study."""

from typing import NamedTuple

import numpy as np

from metrana.explain.stats.forecasts import FEWEST_TICKS
from metrana.explain.stats.periods import NEGLIGIBLE, SMALLEST_TICK, fitted_effects
from metrana.explain.stats.population import Floats, Ints, Population, centred, ticks_of

_MOST_TICKS = 256
_LOOK_BACK = 4  # widths of the window
# For each kind of signal: the windows picked, and the least score.
_PICKS = {"mean": (3, 3.0), "gap": (6, 4.5), "share": (2, 4.0), "members": (3, 3.0), "outliers": (2, 2.2)}


class Shortlist(NamedTuple):
    windows: list[tuple[int, int]]  # first and last RL steps
    searched: int


def shortlist(population: Population, rows: Ints) -> Shortlist:
    step, values, cuts = population.step[rows], population.value[rows], population.cuts
    tick = ticks_of(step, max(SMALLEST_TICK, len(rows) // _MOST_TICKS))
    ticks = int(tick[-1]) + 1 if len(rows) else 0
    if ticks <= FEWEST_TICKS:
        return Shortlist([], 0)
    bins = cuts.bins.take(rows, axis=1)
    raw = centred(values, tick)
    scale = max(float(raw.std()), 1e-9 * float(np.abs(values).max()), 1e-30)
    raw /= scale
    wide = [population.columns[column].values[rows] + 2 for column in population.wide_columns]
    errors = centred(raw - fitted_effects([*bins, *wide], raw, np.ones(len(rows))), tick)
    size = np.bincount(tick).astype(float)[:, None]
    squares = np.bincount(tick, errors**2)[:, None]

    def of_mean(each: Floats) -> tuple[Floats, ...]:
        return size, np.bincount(tick, each)[:, None], np.bincount(tick, centred(each, tick) ** 2)[:, None]

    tables = {"mean": of_mean((values - values.mean()) / scale)}
    tables["outliers"] = of_mean(10.0 * (np.abs(errors) > 4 * errors.std()))
    if cuts.clauses:
        # Complements add nothing here, and neighbouring thresholds little.
        kept = np.array([clause.operator == "==" for clause in cuts.clauses])
        kept[np.flatnonzero([clause.operator == "<" for clause in cuts.clauses])[::2]] = True
        cuts = cuts._replace(ranges=cuts.ranges[:, kept])
        count, total, inside = (cuts.sums_by_tick(bins, tick, each) for each in (None, errors, errors**2))
        share = count / size
        weight = count * (1 - share)
        tables["gap"] = weight, total, inside * (1 - share) ** 2 + (squares - inside) * share**2
        matters = np.abs(cuts.sums(bins, raw)) > 3 * np.sqrt(weight.sum(axis=0) + 1)
        if matters.any():
            tables["share"] = size, 10 * count[:, matters], 100 * weight[:, matters]
        owners = cuts.column[kept]

    running = {name: [_running(table) for table in own] for name, own in tables.items()}
    scored: dict[str, list[tuple[float, int, int]]] = {name: [] for name in _PICKS}
    for width in _widths(ticks):
        starts = np.arange(ticks - width, max(FEWEST_TICKS, width // 2) - 1, -max(width // 4, 1))[::-1]
        for name, sums in running.items():
            z = _scores(*sums, starts, width)
            if name == "mean":
                z = np.where(z > 0, 0.7 * z, z)  # most rises are learning
            best = _two_best(z**2, owners) if name == "gap" else np.abs(z).max(axis=1)
            scored[name] += [(score, start, start + width) for score, start in zip(best, starts, strict=True)]
        if width & (width - 1) == 0:
            for codes in wide:
                scored["members"] += _member_scores(codes, tick, errors, width)

    edges = np.searchsorted(tick, np.arange(ticks + 1))
    picked = [window for name, windows in scored.items() for window in _distinct(windows, *_PICKS[name])]
    windows = [(int(step[edges[first]]), int(step[edges[end] - 1])) for first, end in dict.fromkeys(picked)]
    return Shortlist(windows, 3 * ticks)


def _widths(ticks: int) -> list[int]:
    widths = {int(factor * 2**power) for power in range(9) for factor in (1, 1.5)}
    return sorted(width for width in widths if width <= min(ticks // 2, ticks - FEWEST_TICKS))


def _running(table: Floats) -> Floats:
    return np.concatenate([np.zeros((1, table.shape[1])), np.cumsum(table, axis=0)])


def _scores(weight: Floats, total: Floats, noise: Floats, starts: Ints, width: int) -> Floats:
    """For each window and column, the step from the ticks before it, measured by the steps that came earlier."""

    def contrast(first: Ints, middle: Ints, end: Ints) -> Floats:
        sums = [(table[middle] - table[first], table[end] - table[middle]) for table in (weight, total, noise)]
        (w0, w1), (t0, t1), (n0, n1) = ([part.astype(np.float32) for part in pair] for pair in sums)
        over0, over1 = 1 / (w0 + 1e-3), 1 / (w1 + 1e-3)
        variance = np.maximum(n0 * over0, n1 * over1) * (over0 + over1) + NEGLIGIBLE**2
        return (t1 * over1 - t0 * over0) / np.sqrt(variance) * ((w0 >= 1) & (w1 >= 2))

    first = np.maximum(starts - _LOOK_BACK * width, 0)
    z = contrast(first, starts, starts + width)
    past = _running(np.minimum(z**2, 1e6))
    until, since = np.searchsorted(starts, starts - width, side="right"), np.searchsorted(starts, starts - 9 * width)
    usual = (past[until] - past[since]) / np.maximum(until - since, 1)[:, None]
    early = until - since < 4
    bend = contrast(first[early], (first + starts)[early] // 2, starts[early]) ** 2
    usual[early] = np.maximum(usual[early], bend / 2)
    return z / np.sqrt(np.maximum(0.6 * usual, 1))


def _two_best(squares: Floats, owners: Ints) -> Floats:
    """A fault in a pair of attributes shows weakly in each, so the second best column counts too."""
    each = np.maximum.reduceat(squares, np.flatnonzero(np.append(True, owners[1:] != owners[:-1])), axis=1)
    top = np.sort(each, axis=1)[:, -2:]
    return np.sqrt(top[:, -1] + 0.8 * top[:, 0]) if top.shape[1] == 2 else np.sqrt(top[:, 0] + 6)


def _member_scores(codes: Ints, tick: Ints, errors: Floats, width: int) -> list[tuple[float, int, int]]:
    """For windows of this width, how far the oddest environments stand from their own recent past."""
    half, members, ticks = max(width // 2, 1), int(codes.max()) + 1, int(tick[-1]) + 1
    blocks, span = -(-ticks // half), width // half
    if blocks * members > 6 * len(codes) or blocks < 2 * span + 1:
        return []
    cell = tick // half * members + codes
    count, total = (
        _running(np.bincount(cell, each, minlength=blocks * members).reshape(blocks, members))
        for each in (None, errors)
    )
    starts = np.arange(max(-(-FEWEST_TICKS // half), span), blocks - span + 1)
    first = np.maximum(starts - 2 * _LOOK_BACK * span, 0)
    now, before = count[starts + span] - count[starts], count[starts] - count[first] + 2
    moved = (total[starts + span] - total[starts]) / np.maximum(now, 1) - (total[starts] - total[first]) / before
    squares = moved**2 / (1 / np.maximum(now, 1) + 1 / before) * (now > 0)
    present = np.maximum(np.count_nonzero(now, axis=1), 1)
    noise = _running(np.bincount(tick // half, errors**2)[:, None])[:, 0]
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
        (score, start * half, min((start + span) * half, ticks)) for score, start in zip(scores, starts, strict=True)
    ]


def _distinct(windows: list[tuple[float, int, int]], most: int, least: float) -> list[tuple[int, int]]:
    """The best windows, of which no two are much the same."""
    picked: list[tuple[int, int]] = []
    for _, first, end in sorted((window for window in windows if window[0] >= least), reverse=True):
        if all(min(end, b) - max(first, a) <= 0.3 * max(end - first, b - a) for a, b in picked):
            picked.append((int(first), int(end)))
            if len(picked) == most:
                break
    return picked
