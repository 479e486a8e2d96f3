"""Statistics in exact arithmetic, each with the error that floating point is allowed."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_ROUNDING = Fraction(1, 10**13)
_UNDERFLOW = 1e-150


class Near(NamedTuple):
    value: float
    error: float = 0.0


ANYTHING = Near(math.nan, math.inf)


def summarise(function, points):
    """None where the points give no value."""
    finite = sorted((point for point in points if math.isfinite(point.value)), key=lambda point: point.position)
    if not finite:
        return None
    if function == "count":
        return Near(len(finite))
    if function in ("first", "last"):
        return Near(finite[0 if function == "first" else -1].value)
    return reduce(function, [Near(point.value) for point in finite])


def count_non_finite(points):
    return sum(not math.isfinite(point.value) for point in points)


def reduce(function, inputs):
    values = sorted(near.value for near in inputs)
    inherited = max(near.error for near in inputs)
    if function in ("min", "max"):
        return Near(values[0 if function == "min" else -1], inherited)
    if function == "std" and len(values) == 1:
        return None
    if infinite := [value for value in values if math.isinf(value)]:
        return Near(sum(infinite)) if function in ("sum", "avg") else ANYTHING
    if len(values) == 1 and function in ("sum", "avg"):
        return Near(values[0], inherited)
    exact = [Fraction(value) for value in values]
    if function == "std":
        mean = sum(exact) / len(exact)
        variance = sum((value - mean) ** 2 for value in exact) / (len(exact) - 1)
        std = float((Decimal(variance.numerator) / variance.denominator).sqrt())
        return Near(std, 1e-9 * min(std, 1e308) + 2 * inherited + _UNDERFLOW)
    rounding = _to_float(_ROUNDING * len(exact) * max(-exact[0], exact[-1])) + 1e-320
    if function == "sum":
        adds_exactly = all(value.denominator <= 4 and abs(value) < 2**32 for value in exact)
        return Near(_to_float(sum(exact)), len(exact) * inherited + (0.0 if adds_exactly else rounding))
    if function == "avg":
        return Near(float(sum(exact) / len(exact)), inherited + rounding / len(exact))
    rank = (len(exact) - 1) * Fraction(50 if function == "median" else int(function[1:]), 100)
    below, above = exact[math.floor(rank)], exact[math.ceil(rank)]
    return Near(float(below + (above - below) * (rank % 1)), inherited + rounding)


def _to_float(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return math.inf if fraction > 0 else -math.inf


def grid(lo, hi, buckets_count=None, bucket_width=None):
    """The function from an x to its bucket's label."""
    width = Fraction(str(bucket_width or 1))  # as it was typed: 1.1 is 11/10
    if buckets_count is not None:
        width = math.ceil(Fraction(hi - lo + 1, buckets_count))
    if width <= 1:
        return lambda x: x
    return lambda x: lo + math.ceil((x - lo) // width * width)
