"""A short form for the values of a segment that is constant, two-valued or mostly zero.

It is a list of floats like the full form, and is known by having fewer elements than the segment has points:

- the *fill*: 0 if any point is, else the first point's value. In a constant segment that is all.
- a mask, with a bit set for each point that differs from the fill. Each element holds 24, as a whole number.
- the values of those points, or just one if they are all the same.
"""

from typing import Any

import numpy as np

from metrana.model.arrays import Floats, Ints, index_within_groups

MASK_BITS = 24  # the whole numbers that a float32 holds exactly


def shorten(values: Floats, first: Ints, size: Ints) -> tuple[Floats, Ints, Ints]:
    """Elements for consecutive segments, each in the shorter form; where each segment's begin, and how many it has."""
    bits = values.view(np.int64)  # so that NaNs and the two zeros are told apart
    # Noise seldom has a value twice in a row, or with one between, which is quick to see.
    if np.count_nonzero((bits[2:] == bits[1:-1]) | (bits[2:] == bits[:-2])) * 16 < len(bits):
        return values, first, size
    fill = np.where(np.logical_or.reduceat(bits == 0, first), 0, bits[first])
    differs = bits != np.repeat(fill, size)
    others = np.add.reduceat(differs, first, dtype=np.int64)
    at, owner = np.flatnonzero(differs), np.repeat(np.arange(len(first)), others)
    rank = index_within_groups(others)
    is_varied = np.bincount(owner[bits[at] != bits[at[np.arange(len(at)) - rank]]], minlength=len(first)) > 0
    words = _mask_words(size) * (others > 0)
    count = np.minimum(1 + words + np.where(is_varied, others, others > 0), size)
    is_short, start = count < size, np.cumsum(count) - count

    at, owner, rank = (column[is_short[owner]] for column in (at, owner, rank))
    word, bit = np.divmod(at - first[owner], MASK_BITS)
    elements = np.bincount(start[owner] + 1 + word, 1 << bit, minlength=count.sum()).astype(np.float64)
    element_bits = elements.view(np.int64)
    element_bits[start[is_short]] = fill[is_short]
    element_bits[(start + 1 + words)[owner] + rank * is_varied[owner]] = bits[at]
    element_bits[np.repeat(~is_short, count)] = bits[np.repeat(~is_short, size)]
    return elements, start, count


def lengthen(elements: Floats, count: Ints, size: Ints) -> Floats:
    """The inverse of `shorten`."""
    if not (is_short := count < size).any():
        return elements
    index, count_by_point = index_within_groups(size), np.repeat(count, size)
    start = np.repeat(np.cumsum(count) - count, size)
    masked = np.flatnonzero(np.repeat(is_short & (count > 1), size))
    word, bit = np.divmod(index[masked], MASK_BITS)
    differs = np.zeros(len(index), dtype=np.int64)
    differs[masked] = elements[start[masked] + 1 + word].astype(np.int64) >> bit & 1
    seen = np.cumsum(differs)
    rank = seen - (seen - differs)[np.arange(len(index)) - index]
    short_index = differs * np.minimum(np.repeat(_mask_words(size), size) + rank, count_by_point - 1)
    return elements[start + np.where(np.repeat(is_short, size), short_index, index)]


def lengthen_one(elements: tuple[float, ...], size: int) -> list[float]:
    """As `lengthen`, for one short segment, without NumPy's cost for each call."""
    values, words = [elements[0]] * size, _mask_words(size)
    mask = sum(int(word) << MASK_BITS * place for place, word in enumerate(elements[1 : 1 + words]))
    others = iter(elements[1 + words :])
    while mask:
        values[(mask & -mask).bit_length() - 1] = next(others, elements[-1])
        mask &= mask - 1
    return values


def _mask_words(size: Any) -> Any:
    return (size + MASK_BITS - 1) // MASK_BITS
