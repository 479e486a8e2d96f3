"""Queries' expressions on Postgres."""

from collections.abc import Collection

import sqlalchemy as sa

from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import LARGEST, Expression, Template, real, whole
from metrana.store.databases.sqlite_functions import SHRINK
from metrana.store.sparse import MASK_BITS
from metrana.store.tables import HUGE


def _unless_tiny(value: str, result: str, limit: str = "1e-150") -> str:
    """Postgres raises where a product or a quotient underflows."""
    return f"CASE WHEN abs({value}) < {limit} THEN 0 ELSE {result} END"


def _scaled(value: str) -> str:
    return _unless_tiny(value, f"{value} * scale", "1e-300 / scale")


_STD = f"""(SELECT CASE WHEN deviation = 'NaN' THEN NULL
    WHEN deviation > {LARGEST!r} * scale THEN 'Infinity' ELSE deviation / scale END FROM (
  SELECT min(scale) AS scale, sqrt(sum(m2 + {_unless_tiny("d", "n * d * d")}) / nullif(sum(n) - 1, 0)) AS deviation
  FROM (SELECT n, m2, scale, mean - {_unless_tiny("sum(n * mean) OVER ()", "sum(n * mean) OVER () / sum(n) OVER ()")} AS d
    FROM (SELECT n, scale, {_unless_tiny("m2", "m2 * scale * scale", "CASE WHEN scale = 1 THEN 1e-300 ELSE 1e70 END")} AS m2,
        {_scaled("low")} - {_scaled("origin")} + {_scaled("excess")} / n AS mean
      FROM unnest(array_agg({{0}}::float8), array_agg({{1}}), array_agg({{2}}), array_agg({{3}})) AS parts(n, low, excess, m2),
        (SELECT min({{1}}) AS origin, CASE WHEN max(abs({{1}})) > {HUGE!r} THEN {SHRINK!r} ELSE 1 END::float8 AS scale) AS whole
      WHERE n > 0 AND low IS NOT NULL) AS means) AS deviations) AS pooled)"""  # noqa: E501


class PostgresDialect(Dialect):
    name = "postgresql"
    infinity = sa.cast(sa.literal_column("'Infinity'"), sa.Double)

    def least(self, *values: Expression) -> Expression:
        return sa.func.least(*values, type_=sa.BigInteger)

    def greatest(self, *values: Expression) -> Expression:
        return sa.func.greatest(*values, type_=sa.BigInteger)

    def now_micros(self) -> Expression:
        return sa.literal_column("CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)", sa.BigInteger)

    def truncate(self, value: Expression) -> Expression:
        return sa.cast(sa.func.trunc(value), sa.BigInteger)

    def contains(self, text: Expression, part: str | Expression) -> Expression:
        return sa.func.strpos(text, part) > whole(0)

    def in_code_point_order(self, text: Expression) -> Expression:
        return text.collate("C")

    def texts(self, texts: Collection[str]) -> sa.Select[tuple[str]]:
        return sa.select(sa.func.unnest(sa.literal(list(texts), sa.ARRAY(sa.Text)), type_=sa.Text).label("value"))

    def end_value(self, which: str, episode: Expression, env_step: Expression, value: Expression) -> Expression:
        order = "ASC" if which == "first" else "DESC"
        template = f"(array_agg({{2}} ORDER BY {{0}} {order}, {{1}} {order}) FILTER (WHERE {{2}} IS NOT NULL))[1]"
        return Template(template, episode, env_step, value)

    def pooled_std(self, count: Expression, low: Expression, excess: Expression, m2: Expression) -> Expression:
        return Template(_STD, count, low, excess, m2)

    def std(self, value: Expression) -> Expression:
        """Postgres's own loses digits at 1e9 ± 1."""
        # Each argument must name a column, or it would be aggregated by the subquery and not by the outer query.
        one, zero = (sa.case((value.is_not(None), real(constant))) for constant in (1, 0))
        return self.pooled_std(one, value, zero, zero)

    def quantile(self, value: Expression, percent: int, *, huge: bool) -> Expression:
        within = f"({percent / 100!r}) WITHIN GROUP (ORDER BY"
        if not huge:
            return Template(f"percentile_cont{within} {{0}})", value)
        # Interpolation subtracts its two ends: halves cannot overflow there, and infinite ones give NaN.
        halved = f"percentile_cont{within} {_unless_tiny('{0}', '{0} / 2', '1e-323')})"
        return Template(f"coalesce(2 * nullif({halved}, 'NaN'), percentile_disc{within} {{0}}))", value)

    def slice_statistic(self, name: str, segment: sa.FromClause, start: Expression, stop: Expression) -> Expression:
        c, ends = segment.c, (sa.cast(end, sa.Integer) for end in (start, stop))
        return Template(_slice_template(name), c.values32, c.values64, *ends, c.size)

    def element(self, data: Expression, index: Expression, size: Expression) -> Expression:
        single, double = _float_template(4, 23), _float_template(8, 52)
        return Template(f"CASE WHEN length({{0}}) = 4 * {{2}} THEN {single} ELSE {double} END", data, index, size)

    def _quotient(self, value: Expression, divisor: Expression) -> Expression:
        underflows = sa.func.abs(value) < divisor * real(5e-324)
        return sa.case((underflows, real(0)), else_=super()._quotient(value, divisor))


def _float_template(width: int, fraction_bits: int) -> str:
    """Postgres has no cast from bytes to a float, so this takes one apart as IEEE 754 defines it."""
    raw = f"substring({{0}} FROM ({{1}} * {width} + 1)::int FOR {width})"
    bits = f"('x' || encode({raw}, 'hex'))::bit({8 * width})::bigint"
    top, one = 2 ** (8 * width - 1 - fraction_bits) - 1, 2**fraction_bits
    fields = f"bits >> {8 * width - 1} AS negative, (bits >> {fraction_bits}) & {top} AS e, bits & {one - 1} AS f"
    finite = f"(f + least(e, 1) * {one})::float8 * power(2::float8, greatest(e, 1) - {top // 2 + fraction_bits})"
    magnitude = f"CASE WHEN e < {top} THEN {finite} WHEN f = 0 THEN 'Infinity'::float8 END"
    return (
        f"(SELECT CASE WHEN negative = 0 THEN 1 ELSE -1 END * {magnitude} "
        f"FROM (SELECT {fields} FROM (SELECT {bits} AS bits OFFSET 0) AS raw) AS fields)"
    )


# Statistics of a part of a segment's values.
# In these templates {0} and {1} are the two columns of values, {2} and {3} the slice's ends, and {4} the size.
_SLICE = (
    "(SELECT {statistic} FROM (SELECT v, place, min(v) OVER () AS low FROM {points} AS points(v, place) "
    "WHERE abs(v) < 'Infinity') AS finite)"
)
_FULL = "unnest(coalesce({0}[{2} + 1:{3}]::float8[], {1}[{2} + 1:{3}])) WITH ORDINALITY"
_BIT = f"(a[2 + i / {MASK_BITS}]::int >> mod(i, {MASK_BITS})) & 1 = 1"
_SHORT = (  # `store/sparse.py` describes the form
    f"(SELECT a[CASE WHEN {_BIT} THEN CASE WHEN cardinality(a) = words + 2 THEN words + 2 ELSE 1 + words + "
    f"(SELECT count(*) FROM generate_series(0, at.i) AS earlier(i) WHERE {_BIT}) END ELSE 1 END], i "
    f"FROM (SELECT coalesce({{0}}::float8[], {{1}}) AS a, ({{4}} - 1) / {MASK_BITS} + 1 AS words OFFSET 0) AS short, "
    "generate_series({2}, {3} - 1) AS at(i))"
)
_STATISTICS = {
    "count": "count(v)",
    "total": "sum(v)",
    "low": "min(v)",
    "high": "max(v)",
    "excess": "sum(v - low)",
    "m2": "var_pop(v - low) * count(v)",
    "first": "(array_agg(v ORDER BY place))[1]",
    "last": "(array_agg(v ORDER BY place DESC))[1]",
}


def _slice_template(statistic: str) -> str:
    short, full = (_SLICE.format(statistic=_STATISTICS[statistic], points=points) for points in (_SHORT, _FULL))
    return f"CASE WHEN coalesce(cardinality({{0}}), cardinality({{1}})) < {{4}} THEN {short} ELSE {full} END"
