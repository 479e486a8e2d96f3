"""Run-length encoding of episodes. A *span* is consecutive episodes with the same first and last steps and RL steps.

These functions touch no database. Spans are the columns of an integer array whose rows are named below.
An *owner* is an environment's id times two, plus one for evaluation. A step that a span lacks is `NONE`.
"""

from collections.abc import Mapping

import numpy as np

from metrana.model.arrays import Ints, index_within_groups
from metrana.store.tables import MAX_POSITIONS, NONE

OWNER, EPISODE, COUNT = range(3)
FIRST_ENV_STEP, FIRST_STEP_AT, FIRST_RESULT_AT, LAST_RESULT_AT, LAST_STEP_AT, LAST_ENV_STEP, GROWING = range(3, 10)
STRIDE, JUMP = 10, 11  # only in the rows of the episodes table
MAX_ROW_EPISODES = MAX_POSITIONS**2  # so that two joins with the table of numbers list them

RL_STEPS = slice(FIRST_STEP_AT, LAST_STEP_AT + 1)
RESULTS = slice(FIRST_RESULT_AT, LAST_RESULT_AT + 1)
_LOWS, _HIGHS, _FACTS = slice(FIRST_ENV_STEP, LAST_RESULT_AT), slice(LAST_RESULT_AT, STRIDE), slice(3, STRIDE)


def spans_of(owner: Ints, episode: Ints, facts: Mapping[int, Ints]) -> Ints:
    """From single episodes. Neighbours that are alike become one span."""
    begins = np.ones(len(owner), dtype=bool)
    np.not_equal(episode[1:] - episode[:-1], 1, out=begins[1:])
    for column in {id(column): column for column in (owner, *facts.values())}.values():
        begins[1:] |= column[1:] != column[:-1]
    first = np.flatnonzero(begins)
    spans = np.full((STRIDE, len(first)), NONE)
    spans[COUNT], spans[GROWING] = np.diff(first, append=len(owner)), 0
    for row, column in {OWNER: owner, EPISODE: episode, **facts}.items():
        spans[row] = column[first]
    return spans


def blank_spans(owner: Ints, episode: Ints) -> Ints:
    """An empty span for each of these episodes. `merged` cuts longer spans there, so each can be changed alone."""
    spans = np.full((STRIDE, len(owner)), NONE)
    spans[OWNER], spans[EPISODE], spans[COUNT] = owner, episode, 1
    return spans


def pair_keys(major: Ints, minor: Ints) -> Ints:
    """An integer for each pair of numbers, none of them negative, that sorts as the pairs do."""
    if (int(major.max(initial=0)) + 1) * (int(minor.max(initial=0)) + 1) >= 2**63:
        major, minor = (np.unique(column, return_inverse=True)[1] for column in (major, minor))
    return major * (minor.max(initial=0) + 1) + minor


def find_among(owner: Ints, episode: Ints, among_owner: Ints, among_episode: Ints) -> tuple[Ints, Ints]:
    """For each pair, the index of the last of the sorted others that is not after it, and whether the two are equal."""
    keys = pair_keys(np.concatenate([owner, among_owner]), np.concatenate([episode, among_episode]))
    wanted, others = keys[: len(owner)], keys[len(owner) :]
    at = np.searchsorted(others, wanted, side="right") - 1
    return at, np.append(others, -1)[at] == wanted


def overlap(spans: Ints, others: Ints) -> bool:
    """Whether any of these spans shares an episode with the others, which are sorted and do not overlap."""
    if not others.size:
        return False
    at, _ = find_among(spans[OWNER], spans[EPISODE] + spans[COUNT] - 1, *others[:2])
    owner, episode, count = others[:3, at]
    return bool(((at >= 0) & (owner == spans[OWNER]) & (episode + count > spans[EPISODE])).any())


def merged(spans: Ints) -> Ints:
    """Sorted spans that do not overlap, cut wherever any of these begins or ends."""
    size = spans.shape[1]
    if ((np.diff(spans[OWNER]) > 0) | _adjacent(spans)).all():
        return spans
    owners, bounds = np.tile(spans[OWNER], 2), np.concatenate([spans[EPISODE], spans[EPISODE] + spans[COUNT]])
    _, sample, rank = np.unique(pair_keys(owners, bounds), return_index=True, return_inverse=True)
    covered = rank[size:] - rank[:size]
    interval = np.repeat(rank[:size], covered) + index_within_groups(covered)
    order = np.argsort(interval, kind="stable")
    interval, parts = interval[order], spans.take(np.repeat(np.arange(size), covered)[order], axis=1)
    first = np.flatnonzero(np.diff(interval, prepend=-1))
    result = parts.take(first, axis=1)
    result[EPISODE] = bounds[sample[interval[first]]]
    result[COUNT] = bounds[sample[interval[first] + 1]] - result[EPISODE]
    # Read as unsigned, NONE is the highest number, so it loses to any that is present.
    result[_LOWS] = np.minimum.reduceat(parts[_LOWS].view(np.uint64), first, axis=1).view(np.int64)
    result[_HIGHS] = np.maximum.reduceat(parts[_HIGHS], first, axis=1)
    return result


def to_rows(spans: Ints) -> Ints:
    """The rows of the episodes table for sorted spans that do not overlap."""
    if not spans.size:
        return np.empty((JUMP + 1, 0), dtype=np.int64)
    spans = _joined(spans)
    ahead, behind = spans[:, 1:], spans[:, :-1]
    shifts = ahead[RL_STEPS] - behind[RL_STEPS]
    jump = shifts.max(axis=0)
    linked = _adjacent(spans) & (jump > 0) & (shifts == jump * (behind[RL_STEPS] != NONE)).all(axis=0)
    for row in (COUNT, FIRST_ENV_STEP, LAST_ENV_STEP, GROWING):
        linked &= ahead[row] == behind[row]
    begins = np.append(True, ~linked)
    begins[2:] |= linked[:-1] & (jump[1:] != jump[:-1])
    most = np.minimum(MAX_POSITIONS, MAX_ROW_EPISODES // spans[COUNT])
    first = np.flatnonzero(index_within_groups(np.diff(np.flatnonzero(begins), append=len(begins))) % most == 0)
    strides = np.diff(first, append=len(begins))
    rows = np.vstack([spans.take(first, axis=1), spans[COUNT, first], np.append(jump, 0)[first] * (strides > 1)])
    rows[COUNT] *= strides
    return rows


def from_rows(rows: Ints) -> Ints:
    strides = rows[COUNT] // rows[STRIDE]
    rows, index = np.repeat(rows, strides, axis=1), index_within_groups(strides)
    rows[EPISODE] += index * rows[STRIDE]
    rows[COUNT] = rows[STRIDE]
    rows[RL_STEPS] += index * rows[JUMP] * (rows[RL_STEPS] != NONE)
    return rows[:STRIDE]


def _adjacent(spans: Ints) -> Ints:
    return (spans[OWNER, 1:] == spans[OWNER, :-1]) & (spans[EPISODE, 1:] == spans[EPISODE, :-1] + spans[COUNT, :-1])


def _joined(spans: Ints) -> Ints:
    """Neighbours that are alike as one span, but none too long for a row."""
    alike = _adjacent(spans) & (spans[_FACTS, 1:] == spans[_FACTS, :-1]).all(axis=0)
    first = np.flatnonzero(np.append(True, ~alike))
    counts = np.add.reduceat(spans[COUNT], first)
    row_counts = -(-counts // MAX_ROW_EPISODES)
    result, skipped = (
        spans.take(np.repeat(first, row_counts), axis=1),
        index_within_groups(row_counts) * MAX_ROW_EPISODES,
    )
    result[EPISODE] += skipped
    result[COUNT] = np.minimum(np.repeat(counts, row_counts) - skipped, MAX_ROW_EPISODES)
    return result
