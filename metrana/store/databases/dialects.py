"""The SQL of queries where SQLite and Postgres differ."""

import json
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from metrana.store.databases.sqlite_functions import SHRINK
from metrana.store.tables import HUGE, numbers

Expression = sa.ColumnElement[Any]

_LARGEST = sys.float_info.max
_MAX_BOUND_VALUES = 200


def whole(number: int) -> Expression:
    """An integer in the statement's text, where planners can see it and it needs no parameter."""
    return sa.literal_column(f"{int(number):d}" if number >= 0 else f"({int(number):d})", sa.BigInteger)


def real(number: float) -> Expression:
    return sa.cast(sa.literal_column(repr(float(number))), sa.Double)


def among_ids(column: Expression, ids: Collection[int]) -> Expression:
    if not ids:
        return sa.false()
    return column.op("IN", precedence=5, is_comparison=True)(sa.literal_column(f"({', '.join(f'{i:d}' for i in ids)})"))


def is_finite(value: Expression) -> Expression:
    return sa.func.abs(value) <= real(_LARGEST)


def fenced(statement: sa.Select[Any]) -> sa.Select[Any]:
    """Keeps both planners from inlining a subquery, which would compute its columns again at each use."""
    return statement.limit(whole(2**62)).offset(whole(0))


def unindexed(number: Expression) -> Expression:
    """The same integer, in a form for which a planner neither picks an index nor infers other conditions."""
    return number + whole(0)


class _OrderedJoin(sa.Join):
    inherit_cache = True


def join_in_order(left: sa.FromClause, table: sa.FromClause, *conditions: Expression) -> sa.FromClause:
    """An inner join that searches a table for each row of `left`. Without statistics, planners guess badly."""
    return _OrderedJoin(left, table, sa.and_(*conditions))


class _KeyedJoin(sa.Join):
    inherit_cache = True


def join_by_keys(
    left: sa.FromClause, computed: sa.Subquery, keys: Mapping[str, Expression], *, outer: bool = False
) -> sa.FromClause:
    """A join on a subquery's integer keys that is never quadratic. On Postgres a connection setting sees to that."""
    on = sa.and_(*(computed.c[name] == unindexed(value) for name, value in keys.items()))
    return _KeyedJoin(left, computed, on, isouter=outer)


def _sides(join: sa.Join, compiler: Any, options: dict[str, Any]) -> tuple[str, str, str]:
    options.pop("asfrom", None)
    if linter := options.get("from_linter"):
        linter.edges.update((left, right) for left in join.left._from_objects for right in join.right._from_objects)
    left, right = (compiler.process(side, asfrom=True, **options) for side in (join.left, join.right))
    return left, right, compiler.process(join.onclause, **options)


@compiles(_OrderedJoin, "sqlite", "postgresql")
def _compile_ordered_join(join: _OrderedJoin, compiler: Any, **options: Any) -> str:
    left, right, on = _sides(join, compiler, options)
    if compiler.dialect.name == "sqlite":
        return f"{left} CROSS JOIN {right} ON {on}"
    return f"{left} CROSS JOIN LATERAL (SELECT * FROM {right} WHERE {on} OFFSET 0) AS {right.split()[-1]}"


@compiles(_KeyedJoin, "sqlite")
def _compile_keyed_join(join: _KeyedJoin, compiler: Any, **options: Any) -> str:
    """SQLite indexes a subquery only if it expects many rows on both sides, so each gains a large, empty branch."""
    left, right, on = _sides(join, compiler, options)

    def padded(rows: str, width: int) -> str:
        nothing = f"SELECT {', '.join(['NULL'] * width)} FROM {numbers.name} AS a, {numbers.name} AS b WHERE 0"
        return f"({rows} UNION ALL {nothing} LIMIT -1 OFFSET 0)"

    inner = f"{padded(f'SELECT * FROM {right}', len(join.right.c))} AS {right.split()[-1]}"
    return f"{left} CROSS JOIN {padded('SELECT 1', 1)} {'LEFT' if join.isouter else 'CROSS'} JOIN {inner} ON {on}"


class _Template(FunctionElement[Any]):
    """SQL that the expression language cannot build: aggregates of the outer query inside a subquery's FROM."""

    inherit_cache = False
    type = sa.Double()

    def __init__(self, template: str, *arguments: Expression) -> None:
        super().__init__(*arguments)
        self.template = template


@compiles(_Template)
def _compile_template(element: _Template, compiler: Any, **options: Any) -> str:
    return element.template.format(*(f"({compiler.process(clause, **options)})" for clause in element.clauses))


def _unless_tiny(value: str, result: str, limit: str = "1e-150") -> str:
    """Postgres raises where a product or a quotient underflows."""
    return f"CASE WHEN abs({value}) < {limit} THEN 0 ELSE {result} END"


def _scaled(value: str) -> str:
    return _unless_tiny(value, f"{value} * scale", "1e-300 / scale")


_POSTGRES_SLICE = (
    "(SELECT {statistic} FROM (SELECT v, place, min(v) OVER () AS low FROM "
    "unnest(coalesce({{0}}[{{2}} + 1:{{3}}]::float8[], {{1}}[{{2}} + 1:{{3}}])) WITH ORDINALITY AS points(v, place) "
    "WHERE abs(v) < 'Infinity') AS finite)"
)
_POSTGRES_SLICE_STATISTICS = {
    "count": "count(v)",
    "total": "sum(v)",
    "low": "min(v)",
    "high": "max(v)",
    "excess": "sum(v - low)",
    "m2": "var_pop(v - low) * count(v)",
    "first": "(array_agg(v ORDER BY place))[1]",
    "last": "(array_agg(v ORDER BY place DESC))[1]",
}
_POSTGRES_STD = f"""(SELECT CASE WHEN deviation = 'NaN' THEN NULL
    WHEN deviation > {_LARGEST!r} * scale THEN 'Infinity' ELSE deviation / scale END FROM (
  SELECT min(scale) AS scale, sqrt(sum(m2 + {_unless_tiny("d", "n * d * d")}) / nullif(sum(n) - 1, 0)) AS deviation
  FROM (SELECT n, m2, scale, mean - {_unless_tiny("sum(n * mean) OVER ()", "sum(n * mean) OVER () / sum(n) OVER ()")} AS d
    FROM (SELECT n, scale, {_unless_tiny("m2", "m2 * scale * scale", "CASE WHEN scale = 1 THEN 1e-300 ELSE 1e70 END")} AS m2,
        {_scaled("low")} - {_scaled("origin")} + {_scaled("excess")} / n AS mean
      FROM unnest(array_agg({{0}}::float8), array_agg({{1}}), array_agg({{2}}), array_agg({{3}})) AS parts(n, low, excess, m2),
        (SELECT min({{1}}) AS origin, CASE WHEN max(abs({{1}})) > {HUGE!r} THEN {SHRINK!r} ELSE 1 END::float8 AS scale) AS whole
      WHERE n > 0 AND low IS NOT NULL) AS means) AS deviations) AS pooled)"""  # noqa: E501


@dataclass(frozen=True)
class Dialect:
    """Expressions that give the same result on either database, and never raise over a float's range."""

    name: str

    @property
    def _postgres(self) -> bool:
        return self.name == "postgresql"

    @property
    def infinity(self) -> Expression:
        return sa.cast(sa.literal_column("'Infinity'" if self._postgres else "9e999"), sa.Double)

    def least(self, *values: Expression) -> Expression:
        return (sa.func.least if self._postgres else sa.func.min)(*values, type_=sa.BigInteger)

    def truncate(self, value: Expression) -> Expression:
        return sa.cast(sa.func.trunc(value) if self._postgres else value, sa.BigInteger)

    def contains(self, text: Expression, part: str) -> Expression:
        """SQLite's LIKE ignores case, and either one's reads % and _ as patterns."""
        return (sa.func.strpos if self._postgres else sa.func.instr)(text, part) > whole(0)

    def in_code_point_order(self, text: Expression) -> Expression:
        return text.collate("C") if self._postgres else text

    def among_texts(self, column: Expression, texts: Collection[str]) -> Expression:
        """One parameter holds a long list, since both databases limit their number."""
        if len(texts) <= _MAX_BOUND_VALUES:
            return column.in_(list(texts))
        if self._postgres:
            return column == sa.any_(sa.literal(list(texts), postgresql.ARRAY(sa.Text)))
        return column.in_(sa.select(sa.func.json_each(json.dumps(list(texts))).table_valued("value").c.value))

    def slice_statistic(self, name: str, segment: sa.FromClause, start: Expression, stop: Expression) -> Expression:
        """A statistic of the finite ones among a segment's points `start` to `stop - 1`; NULL or 0 if there is none."""
        c = segment.c
        if self._postgres:
            template = _POSTGRES_SLICE.format(statistic=_POSTGRES_SLICE_STATISTICS[name])
            return _Template(template, c.values32, c.values64, sa.cast(start, sa.Integer), sa.cast(stop, sa.Integer))
        function = getattr(sa.func, f"metrana_slice_{name}")
        return function(sa.func.coalesce(c.values32, c.values64), c.size, c.non_finite, start, stop, type_=sa.Double)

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
            (sa.func.abs(shrunk) <= real(_LARGEST * 2.0**-64), shrunk * real(2.0**64)),
            (sa.func.abs(shrunk) <= self.infinity, sa.case((shrunk > real(0), self.infinity), else_=-self.infinity)),
        )

    def _divide(self, value: Expression, count: Expression | None) -> Expression:
        if count is None:
            return value
        divisor = sa.cast(sa.func.nullif(count, whole(0)), sa.Double)
        quotient = value.op("/", precedence=8, return_type=sa.Double)(divisor)
        if not self._postgres:
            return quotient
        return sa.case((sa.func.abs(value) < divisor * real(5e-324), real(0)), else_=quotient)

    def end_value(self, which: str, episode: Expression, env_step: Expression, value: Expression) -> Expression:
        """The aggregate `first` or `last` value that is not NULL."""
        if not self._postgres:
            return getattr(sa.func, f"metrana_{which}")(episode, env_step, value, type_=sa.Double)
        order = "ASC" if which == "first" else "DESC"
        template = f"(array_agg({{2}} ORDER BY {{0}} {order}, {{1}} {order}) FILTER (WHERE {{2}} IS NOT NULL))[1]"
        return _Template(template, episode, env_step, value)

    def pooled_std(self, count: Expression, low: Expression, excess: Expression, m2: Expression) -> Expression:
        """The aggregate sample deviation of the points behind these statistics."""
        if self._postgres:
            return _Template(_POSTGRES_STD, count, low, excess, m2)
        return sa.func.metrana_pooled_std(count, low, excess, m2, type_=sa.Double)

    def std(self, value: Expression) -> Expression:
        """The aggregate sample deviation. Postgres's own loses digits at 1e9 ± 1."""
        if not self._postgres:
            return sa.func.metrana_std(value, type_=sa.Double)
        # Each argument must name a column, or it would be aggregated by the subquery and not by the outer query.
        one, zero = (sa.case((value.is_not(None), real(constant))) for constant in (1, 0))
        return self.pooled_std(one, value, zero, zero)

    def quantile(self, value: Expression, percent: int, *, huge: bool) -> Expression:
        """The aggregate quantile, interpolated linearly."""
        if not self._postgres:
            return getattr(sa.func, f"metrana_p{percent:d}")(value, type_=sa.Double)
        within = f"({percent / 100!r}) WITHIN GROUP (ORDER BY"
        if not huge:
            return _Template(f"percentile_cont{within} {{0}})", value)
        # Interpolation subtracts its two ends: halves cannot overflow there, and infinite ones give NaN.
        halved = f"percentile_cont{within} {_unless_tiny('{0}', '{0} / 2', '1e-323')})"
        return _Template(f"coalesce(2 * nullif({halved}, 'NaN'), percentile_disc{within} {{0}}))", value)


@contextmanager
def time_limit(connection: sa.Connection, seconds: float | None) -> Iterator[None]:
    """Make the database abandon the block's statements after this long."""
    if seconds is None:
        yield
    elif connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = {min(int(seconds * 1000) + 1, 2**31 - 1):d}")
        yield
    else:
        raw: Any = connection.connection.driver_connection
        deadline = time.monotonic() + seconds
        raw.set_progress_handler(lambda: time.monotonic() > deadline, 20_000)
        try:
            yield
        finally:
            raw.set_progress_handler(None, 0)


def is_timeout(error: sa.exc.DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) == "57014" or str(error.orig) == "interrupted"


def is_too_complex(error: sa.exc.DBAPIError) -> bool:
    signs = ("parser stack overflow", "tree is too large", "too many", "number of parameters", "recursion limit")
    return str(getattr(error.orig, "sqlstate", "")).startswith("54") or (
        "too many clients" not in str(error.orig) and any(sign in str(error.orig).lower() for sign in signs)
    )
