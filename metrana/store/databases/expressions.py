"""SQL expressions that read the same on both databases."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

Expression = sa.ColumnElement[Any]

LARGEST = sys.float_info.max


@lru_cache(maxsize=512)
def whole(number: int) -> Expression:
    """An integer in the statement's text, where planners can see it and it needs no parameter."""
    return sa.literal_column(f"{int(number):d}" if number >= 0 else f"({int(number):d})", sa.BigInteger)


def real(number: float) -> Expression:
    return sa.literal_column(f"CAST({float(number)!r} AS DOUBLE PRECISION)", sa.Double)


def among_ids(column: Expression, ids: Iterable[int]) -> Expression:
    """`column IN (ids)` for any number of integers, which are written out so as to need no parameters."""
    listed = ", ".join([f"{one:d}" for one in ids])
    return column.op("IN", precedence=5, is_comparison=True)(sa.literal_column(f"({listed})")) if listed else sa.false()


_FINITE = real(-LARGEST), real(LARGEST)


def is_finite(value: Expression) -> Expression:
    """NULL for NULL, which is how NaN is stored."""
    return value.between(*_FINITE)


def fenced(statement: sa.Select[Any]) -> sa.Select[Any]:
    """Keeps both planners from inlining a subquery, which would compute its columns again at each use."""
    return statement.limit(whole(2**62)).offset(whole(0))


def unindexed(number: Expression) -> Expression:
    """The same integer, in a form for which a planner neither picks an index nor infers other conditions."""
    return number + whole(0)


class Template(FunctionElement[Any]):
    """SQL that the expression language cannot build: aggregates of the outer query inside a subquery's FROM."""

    inherit_cache = False
    type = sa.Double()

    def __init__(self, template: str, *arguments: Expression) -> None:
        super().__init__(*arguments)
        self.template = template


@compiles(Template)
def _compile_template(element: Template, compiler: Any, **options: Any) -> str:
    return element.template.format(*(f"({compiler.process(clause, **options)})" for clause in element.clauses))
