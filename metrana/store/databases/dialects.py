"""The expressions of queries that each database spells in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import sqlalchemy as sa

from metrana.store.databases.expressions import LARGEST, Expression, real, whole

_MAX_BOUND_VALUES = 200  # in an IN list. A longer list is one parameter, which is slower to search but has no limit.


class Dialect(ABC):
    """Each gives the same result on either database, and never raises over a float's range."""

    name: str
    infinity: Expression

    @abstractmethod
    def least(self, *values: Expression) -> Expression:
        """Of integers, none of them NULL."""

    @abstractmethod
    def greatest(self, *values: Expression) -> Expression:
        """Of integers, none of them NULL."""

    @abstractmethod
    def now_micros(self) -> Expression:
        """The time by the database's own clock."""

    @abstractmethod
    def truncate(self, value: Expression) -> Expression: ...

    @abstractmethod
    def contains(self, text: Expression, part: str | Expression) -> Expression:
        """Unlike LIKE, it minds case, and reads % and _ as themselves."""

    @abstractmethod
    def in_code_point_order(self, text: Expression) -> Expression: ...

    @abstractmethod
    def texts(self, texts: Collection[str]) -> sa.Select[tuple[str]]:
        """The texts as rows of one column, `value`. They take one parameter, however many they are."""

    @abstractmethod
    def end_value(self, which: str, episode: Expression, env_step: Expression, value: Expression) -> Expression:
        """The aggregate `first` or `last` value that is not NULL."""

    @abstractmethod
    def pooled_std(self, count: Expression, low: Expression, excess: Expression, m2: Expression) -> Expression:
        """The aggregate sample deviation of the points behind these statistics."""

    @abstractmethod
    def std(self, value: Expression) -> Expression:
        """The aggregate sample deviation."""

    @abstractmethod
    def quantile(self, value: Expression, percent: int, *, huge: bool) -> Expression:
        """The aggregate quantile, interpolated linearly."""

    @abstractmethod
    def slice_statistic(self, name: str, segment: sa.FromClause, start: Expression, stop: Expression) -> Expression:
        """A statistic of the finite ones among a segment's points `start` to `stop - 1`; NULL or 0 if there is none."""

    @abstractmethod
    def element(self, data: Expression, index: Expression, size: Expression) -> Expression:
        """One of `size` big-endian floats in a binary value, whose length tells their type. NULL for NaN."""

    def among_texts(self, column: Expression, texts: Collection[str]) -> Expression:
        """Both databases limit the number of parameters, so a long list takes one."""
        return column.in_(list(texts) if len(texts) <= _MAX_BOUND_VALUES else self.texts(texts))

    def total(self, value: Expression, *, huge: bool, over: Expression | None = None) -> Expression:
        """The aggregate sum, divided by `over` if given. `huge` says that partial sums might overflow."""
        if not huge:
            return self._divide(sa.func.sum(value), over)
        shrink, is_big = real(2.0**-64), sa.func.abs(value) >= real(1e280)
        small = sa.func.sum(sa.case((is_big, real(0)), else_=value))
        big = sa.func.sum(sa.case((is_big, value * shrink), else_=real(0)))
        shrunk = self._divide(big + sa.case((sa.func.abs(small) < real(1), real(0)), else_=small * shrink), over)
        return sa.case(
            (big == real(0), self._divide(small, over)),
            (sa.func.abs(shrunk) <= real(LARGEST * 2.0**-64), shrunk * real(2.0**64)),
            (sa.func.abs(shrunk) <= self.infinity, sa.case((shrunk > real(0), self.infinity), else_=-self.infinity)),
        )

    def _divide(self, value: Expression, count: Expression | None) -> Expression:
        if count is None:
            return value
        return self._quotient(value, sa.cast(sa.func.nullif(count, whole(0)), sa.Double))

    def _quotient(self, value: Expression, divisor: Expression) -> Expression:
        return value.op("/", precedence=8, return_type=sa.Double)(divisor)
