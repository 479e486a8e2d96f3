"""Statistics of a part of a segment's values, as SQL for Postgres."""

from metrana.store.sparse import MASK_BITS

# In these templates {0} and {1} are the two columns of values, {2} and {3} the slice's ends, and {4} the size.
_SLICE = (
    "(SELECT {statistic} FROM (SELECT v, place, min(v) OVER () AS low FROM {points} AS points(v, place) "
    "WHERE abs(v) < 'Infinity') AS finite)"
)
_FULL = "unnest(coalesce({0}[{2} + 1:{3}]::float8[], {1}[{2} + 1:{3}])) WITH ORDINALITY"
_BIT = f"(a[2 + i / {MASK_BITS}]::int >> mod(i, {MASK_BITS})) & 1 = 1"
_SHORT = (  # `segments/sparse.py` describes the form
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


def slice_template(statistic: str) -> str:
    short, full = (_SLICE.format(statistic=_STATISTICS[statistic], points=points) for points in (_SHORT, _FULL))
    return f"CASE WHEN coalesce(cardinality({{0}}), cardinality({{1}})) < {{4}} THEN {short} ELSE {full} END"
