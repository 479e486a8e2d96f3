"""The abrupt changes of a run-level series, such as a loss or a learning rate, each dated on its own.

A point begins a shift if it is much further from the points just before it than any recent point was. The same test on
the medians of 3, 9, 27 and more points finds shifts that are small beside the noise, or that take a while.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metrana.explain.stats.population import Floats, Mask

FEWEST_POINTS = 9  # three for a level, five jumps to compare with, and the shift
_LEVEL = 3  # the points whose median a jump is measured from; with three, one spike does not move it
_MEMORY = 20  # past jumps. With more, the wild start of a training would hide later shifts for longer.
# A jump must be twice the largest recent one, and have this score. Lower ones flag heavy-tailed noise.
_RECORD, _LEAST_SCORE = 2.0, 6.0
# A rise by this factor counts even if the series, while it was larger, had greater jumps. A lower one flags a noisy KL.
_MANYFOLD = 5
_LEAST_SIZE = 0.02  # as a part of the level, since a series without noise gives any jump a high score
_MOST_ALIKE = 4  # a series with more jumps of about the same size is one that jumps all the time
_BEFORE = 5  # the points that a shift is described from


class LevelShift(NamedTuple):
    """Places among the points: the level was that of `before:start`, and is another in `start:end`."""

    before: int
    start: int
    end: int
    direction: float
    score: float  # the jump, in standard deviations of recent jumps


def level_shifts(values: Floats) -> list[LevelShift]:
    """In order. The return of a series to its earlier level is the end of a shift, and not another."""
    found: list[LevelShift] = []
    width = 1
    while (count := len(values) // width) >= FEWEST_POINTS:
        medians = np.median(values[: count * width].reshape(count, width), axis=1)
        for block, direction, score in _onsets(medians):
            shift = _located(values, block * width, width, direction, score)
            if not any(_repeats(known, shift, _LEVEL * width) for known in found):
                found.append(shift)
        width *= 3
    return sorted(found, key=lambda shift: shift.start)


def is_counter(values: Floats) -> bool:
    """Whether the series only ever grows, a little at a time, as a clock or a count of updates does."""
    steps = np.diff(values)
    return bool(len(steps) and steps.min() >= 0 and np.mean(steps > 0) > 0.5 and 3 * steps.max() < steps.sum())


def _jumps(values: Floats) -> tuple[Floats, Mask]:
    """Each value less the level before it, and whether that is a record."""
    levels = np.sort(sliding_window_view(values[:-1], _LEVEL))[:, _LEVEL // 2]
    jumps = values - np.append(np.full(_LEVEL, np.nan), levels)
    sizes = np.nan_to_num(np.abs(jumps))
    is_record = sizes > _RECORD * sliding_window_view(np.append(np.zeros(_MEMORY), sizes[:-1]), _MEMORY).max(axis=1)
    is_record[: FEWEST_POINTS - 1] = False
    return jumps, is_record


def _onsets(values: Floats) -> Iterator[tuple[int, float, float]]:
    """The place, direction and score of each jump that begins a shift."""
    jumps, is_record = _jumps(values)
    in_logs = None
    if values.min() > 0:
        # The noise of a positive series, such as a loss, is mostly in proportion to its level.
        in_logs, is_record_in_logs = _jumps(np.log(values))
        is_record = is_record_in_logs & (is_record | (in_logs > np.log(_MANYFOLD)))
    for place in np.flatnonzero(is_record).tolist():
        scale, score = jumps, _score(jumps, place, _LEAST_SIZE * abs(values[place] - jumps[place]))
        if in_logs is not None and (log_score := _score(in_logs, place, _LEAST_SIZE)) > score:
            scale, score = in_logs, log_score
        is_alike = scale * np.sign(scale[place]) >= abs(scale[place]) / 2
        if score >= _LEAST_SCORE and np.count_nonzero(is_alike[1:] & ~is_alike[:-1]) <= _MOST_ALIKE:
            yield place, float(np.sign(jumps[place])), score


def _score(jumps: Floats, place: int, least_size: float) -> float:
    """How far a jump is from the recent ones, in their standard deviations. One below `least_size` cannot pass."""
    jump, past = jumps[place], jumps[max(place - _MEMORY, _LEVEL) : place]
    noise = max(past.std(), least_size / _LEAST_SCORE, 1e-6 * abs(jump))
    return float((jump - np.median(past)) * np.sign(jump) / noise)


def _located(values: Floats, near: int, width: int, direction: float, score: float) -> LevelShift:
    """The shift that was seen in the `width` points from `near`: the points that are nearer its level than the old."""
    old, new = np.median(values[near - _LEVEL * width : near]), np.median(values[near : near + width])
    first = near - width + 1
    # Clipped, so that one huge value does not outvote many ordinary ones.
    votes = np.append(0, np.cumsum(np.clip((values[first:] - old) / (new - old) - 0.5, -0.5, 0.5)))
    start = int(votes[: 2 * width - 1].argmin())
    end = start + 1 + int(votes[start + 1 :].argmax())
    return LevelShift(max(first + start - _BEFORE * width, 0), first + start, first + end, direction, score)


def _repeats(known: LevelShift, shift: LevelShift, reach: int) -> bool:
    is_its_end = shift.direction != known.direction and abs(shift.start - known.end) <= reach
    return is_its_end or abs(shift.start - known.start) <= reach
