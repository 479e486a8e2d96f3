"""Queries' expressions on SQLite. `sqlite_functions.py` has the functions whose names start with `metrana_`."""

import json
from collections.abc import Collection

import sqlalchemy as sa

from metrana.model.clock import now_micros
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, whole


class SqliteDialect(Dialect):
    name = "sqlite"
    infinity = sa.cast(sa.literal_column("9e999"), sa.Double)

    def least(self, *values: Expression) -> Expression:
        return sa.func.min(*values, type_=sa.BigInteger)

    def greatest(self, *values: Expression) -> Expression:
        return sa.func.max(*values, type_=sa.BigInteger)

    def now_micros(self) -> Expression:
        return sa.bindparam(None, callable_=now_micros, type_=sa.BigInteger)

    def truncate(self, value: Expression) -> Expression:
        return sa.cast(value, sa.BigInteger)

    def contains(self, text: Expression, part: str | Expression) -> Expression:
        return sa.func.instr(text, part) > whole(0)

    def in_code_point_order(self, text: Expression) -> Expression:
        return text

    def texts(self, texts: Collection[str]) -> sa.Select[tuple[str]]:
        return sa.select(sa.func.json_each(json.dumps(list(texts))).table_valued("value").c.value)

    def end_value(self, which: str, episode: Expression, env_step: Expression, value: Expression) -> Expression:
        return getattr(sa.func, f"metrana_{which}")(episode, env_step, value, type_=sa.Double)

    def pooled_std(self, count: Expression, low: Expression, excess: Expression, m2: Expression) -> Expression:
        return sa.func.metrana_pooled_std(count, low, excess, m2, type_=sa.Double)

    def std(self, value: Expression) -> Expression:
        return sa.func.metrana_std(value, type_=sa.Double)

    def quantile(self, value: Expression, percent: int, *, huge: bool) -> Expression:
        # SQLite computes equal aggregates once, so several quantiles share one collection of the values.
        return sa.func.metrana_quantile(sa.func.metrana_sorted(value), whole(percent), type_=sa.Double)

    def slice_statistic(self, name: str, segment: sa.FromClause, start: Expression, stop: Expression) -> Expression:
        c, function = segment.c, getattr(sa.func, f"metrana_slice_{name}")
        return function(sa.func.coalesce(c.values32, c.values64), c.size, c.non_finite, start, stop, type_=sa.Double)

    def element(self, data: Expression, index: Expression, size: Expression) -> Expression:
        width = sa.func.length(data).op("/")(size).self_group()
        return sa.func.metrana_float(sa.func.substr(data, width * index + whole(1), width), type_=sa.Double)
