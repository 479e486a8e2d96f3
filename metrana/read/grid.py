"""The bucket grid: one rule for every call."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

from metrana.model.arrays import Ints
from metrana.model.errors import QueryValueError
from metrana.read import checks
from metrana.store.databases.expressions import Expression, whole

MAX_CHART_BUCKETS = 5000  # more than a screen has pixels; the raw points have calls of their own


def checked_chart_buckets(buckets_count: object) -> int:
    return checks.integer(buckets_count, "buckets_count", 1, MAX_CHART_BUCKETS)


@dataclass(frozen=True)
class Grid:
    """Buckets over `low`..`high`, both included. A bucket's label is the least integer that falls in it."""

    low: int
    high: int
    width: Fraction = Fraction(1)

    @classmethod
    def over(cls, low: int, high: int, buckets_count: object = None, bucket_width: object = None) -> "Grid":
        if buckets_count is not None and bucket_width is not None:
            raise QueryValueError("give buckets_count or bucket_width, not both")
        span = max(high - low + 1, 1)
        if buckets_count is not None:
            return cls(low, high, Fraction(-(-span // checks.integer(buckets_count, "buckets_count", 1))))
        width = 1 if bucket_width is None else checks.number(bucket_width, "bucket_width")
        if math.isnan(width):
            raise QueryValueError("bucket_width must be a number, not NaN")
        # 1.1 means 11/10, and the products of `label` must fit in 64 bits.
        return cls(low, high, Fraction(min(max(width, 1), span)).limit_denominator(min(10**9, 2**61 // span)))

    @classmethod
    def undivided(cls, low: int, high: int) -> "Grid":
        return cls.over(low, high, 1)

    @property
    def is_undivided(self) -> bool:
        return self.width > self.high - self.low

    def label(self, x: Expression, buckets_later: int = 0) -> Expression:
        """The label of the bucket of `x`, which must not be below `low`, or of a later bucket."""
        if self.width == 1:
            return x + whole(buckets_later) if buckets_later else x
        numerator, denominator = whole(self.width.numerator), whole(self.width.denominator)
        offset = x - whole(self.low) if self.low else x
        fractional = self.width.denominator > 1
        bucket = (offset * denominator if fractional else offset) // numerator
        start = (bucket + whole(buckets_later) if buckets_later else bucket).self_group() * numerator
        if fractional:
            start = (start + whole(self.width.denominator - 1)) // denominator
        return start + whole(self.low) if self.low else start

    def labels(self, x: Ints) -> Ints:
        """As `label`, for an array."""
        if self.width == 1:
            return x
        numerator, denominator = self.width.numerator, self.width.denominator
        return self.low - (-((x - self.low) * denominator // numerator * numerator) // denominator)

    def split(self, count: int) -> list[tuple[int, int]]:
        """The range in at most `count` parts of whole buckets, each as its two ends."""
        buckets = math.ceil((self.high - self.low + 1) / self.width)
        starts = [self.low + math.ceil(n * self.width) for n in range(0, buckets, max(-(-buckets // count), 1))]
        return [(low, after - 1) for low, after in itertools.pairwise([*starts, self.high + 1]) if low < after]

    def describe(self) -> dict[str, float]:
        width = int(self.width) if self.width.denominator == 1 else float(self.width)
        return {"first": self.low, "last": self.high, "width": width}
