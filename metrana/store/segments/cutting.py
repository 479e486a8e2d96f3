"""Where points are cut into segments, and each segment's statistics."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints, group_sizes, group_starts
from metrana.store.points import Points
from metrana.store.tables import HUGE, MAX_POSITIONS

MAX_SEGMENT_POINTS = 256  # a row then stays within its SQLite page
MAX_STRIDE = 16  # points in one episode and RL step; more are worth a row, whose values no query has to open

Columns = dict[str, NDArray[Any]]


def cut(points: Points, starts_episode: NDArray[np.bool_]) -> tuple[Ints, Columns]:
    """Each segment's first index in `points`, and the columns of the segments table that follow from its positions.

    `starts_episode` marks each point that is its stream's first in its episode. There must be at least one point.
    """
    values = points.value.reshape(len(points.value), -1)
    huge: Any = None
    if not -HUGE <= values.min() <= values.max() <= HUGE:
        huge = ((np.abs(values) > HUGE) & np.isfinite(values)).any(axis=1)
    cells = _cell_starts(points, huge)
    cell_sizes = group_sizes(cells, len(values))
    kept = np.flatnonzero(~_continues_stride(points, cells, cell_sizes, starts_episode, huge))
    first = cells[kept]
    size = group_sizes(first, len(values))
    last = first + size - 1
    rl_span = points.rl_step[last] - points.rl_step[first]
    episode_span = points.episode[last] - points.episode[first]
    stride = cell_sizes[kept]
    return first, {
        "rl_step": points.rl_step[first],
        "environment_id": points.stream[first],
        "episode": points.episode[first],
        "env_step": points.env_step[first],
        "rl_span": rl_span,
        "episode_span": episode_span,
        "size": size,
        "stride": stride,
        "jump": (rl_span + episode_span) // np.maximum(size // stride - 1, 1),
        "starts_episode": starts_episode[first].astype(np.int64),
        "timestamp": points.timestamp[first],
    }


def zones_of(columns: Columns) -> Columns:
    """The rows of the zones table that cover these segments, which must have `series_id` and be in key order."""
    first = np.union1d(group_starts(columns["series_id"]), group_starts(columns["rl_step"]))

    def highest(values: Ints) -> Ints:
        return np.maximum.reduceat(values, first)

    return {
        "series_id": columns["series_id"][first],
        "rl_step": columns["rl_step"][first],
        "rl_span": highest(columns["rl_span"]),
        "episode_span": highest(columns["episode_span"]),
        "first_episode": np.minimum.reduceat(columns["episode"], first),
        "last_episode": highest(columns["episode"] + columns["episode_span"]),
        "has_non_finite": np.minimum(highest(columns["non_finite"]), 1),
        "rolled_up": np.zeros(len(first), dtype=np.int64),
    }


def _cell_starts(points: Points, huge: NDArray[np.bool_] | None) -> Ints:
    """A cell is the consecutive points that share an environment, an episode and an RL step."""
    begins = np.ones(len(points.value), dtype=bool)
    np.not_equal(points.stream[1:], points.stream[:-1], out=begins[1:])
    begins[1:] |= points.episode[1:] != points.episode[:-1]
    begins[1:] |= points.rl_step[1:] != points.rl_step[:-1]
    if huge is not None:
        # A huge value stands alone, so that no stored statistic overflows.
        begins |= huge
        begins[1:] |= huge[:-1]
    cells = np.flatnonzero(begins)
    sizes = group_sizes(cells, len(begins))
    oversized = np.flatnonzero(sizes > MAX_SEGMENT_POINTS)
    for start, size in zip(cells[oversized].tolist(), sizes[oversized].tolist(), strict=True):
        begins[start : start + size : MAX_SEGMENT_POINTS] = True
    return np.flatnonzero(begins) if len(oversized) else cells


def _continues_stride(
    points: Points, cells: Ints, sizes: Ints, starts_episode: NDArray[np.bool_], huge: NDArray[np.bool_] | None
) -> NDArray[np.bool_]:
    """For each cell, whether it joins the segment of the cell before it."""
    joins = np.zeros(len(cells), dtype=bool)
    linked = (sizes[1:] == sizes[:-1]) & (sizes[1:] <= MAX_STRIDE)
    if not linked.any():
        return joins
    at = slice(None) if len(cells) == len(starts_episode) else cells
    environment, episode, rl_step = points.stream[at], points.episode[at], points.rl_step[at]
    episode_jump, rl_jump = np.diff(episode), np.diff(rl_step)
    along_episodes = episode_jump != 0
    linked &= (environment[1:] == environment[:-1]) & (along_episodes != (rl_jump != 0))
    linked &= ~along_episodes | starts_episode[at][:-1]
    if huge is not None:
        linked &= ~huge[cells[1:]] & ~huge[cells[:-1]]
    # Aligned cuts let buckets of power-of-two widths take whole segments.
    place, jump = np.where(along_episodes, episode[1:], rl_step[1:]), episode_jump + rl_jump
    np.floor_divide(place, jump, out=place, where=linked & (jump > 1))
    is_light = sizes[1:] <= MAX_SEGMENT_POINTS // MAX_POSITIONS
    place = place.astype(np.uint8)  # only its low bits matter
    linked &= (place & 15 != 0) | (is_light & (place & MAX_POSITIONS - 1 != 0))
    joins[1:] = linked
    joins[2:] &= ~linked[:-1] | ((episode_jump[1:] == episode_jump[:-1]) & (rl_jump[1:] == rl_jump[:-1]))
    # Two cells that happen to be alike stay apart: one stride along RL steps would slow every query of the series.
    joins[1:] &= along_episodes | joins[:-1] | np.append(joins[2:], False)
    return joins


def statistics(values: Floats, first: Ints, size: Ints) -> Columns:
    """Of the finite points. `low` and `high` are NaN where there is none, to be stored as NULL."""
    finite = np.isfinite(values)
    skipped = None if finite.all() else ~finite

    def add_up(terms: Floats) -> Floats:
        return np.add.reduceat(terms if skipped is None else np.where(skipped, 0.0, terms), first)

    if skipped is None:
        non_finite = np.zeros(len(first), dtype=np.int64)
    else:
        non_finite = np.add.reduceat(skipped.astype(np.int64), first)
        values = np.where(skipped, np.nan, values)
    low = (np.minimum if skipped is None else np.fmin).reduceat(values, first)
    high = (np.maximum if skipped is None else np.fmax).reduceat(values, first)
    with np.errstate(under="ignore"):
        deviation = values - np.repeat(low, size)
        excess = add_up(deviation)
        deviation -= np.repeat(excess / np.maximum(size - non_finite, 1), size)
        deviation *= deviation
    return {
        "non_finite": non_finite,
        "total": add_up(values),
        "low": low,
        "high": high,
        "excess": excess,
        "m2": add_up(deviation),
    }
