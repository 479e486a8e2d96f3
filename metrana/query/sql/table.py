"""What the tables of environments, episodes and runs share: filtering, ordering, paging and chosen columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.query import arguments, checks
from metrana.query.catalog import Catalog
from metrana.query.conditions import AttrOrderBy
from metrana.query.selectors import SeriesSummary
from metrana.query.sql import predicates
from metrana.query.sql.attributes import Attributes, Lookup, Value
from metrana.query.sql.naming import named
from metrana.query.sql.summaries import Joined
from metrana.store.databases.dialects import Expression, fenced, whole

_MAX_ATTRIBUTE_COLUMNS = 1000


@dataclass(frozen=True)
class Request:
    """A table call's arguments, as given."""

    filter: object = None
    order_by: object = None
    attributes: object = None
    series_summaries: object = None
    limit: int | None = None
    skip: object = 0


@dataclass(frozen=True)
class Source:
    """The rows of a table before any filter. Both callables take those rows, or a page of them."""

    rows: sa.Select[Any]
    shown: Sequence[str]
    default_order: Callable[[sa.FromClause], list[Expression]]
    catalog: Catalog
    attributes: Attributes
    lookup: Callable[[sa.FromClause], Lookup]
    summarise: Callable[[sa.FromClause, list[SeriesSummary], bool], Joined]  # the flag: whether the rows are few


@dataclass(frozen=True)
class Table:
    statement: sa.Select[Any]  # the shown columns, tagged attributes, summaries, `skipped`, `total_count`
    readable: Callable[[], sa.Select[Any]]
    count: sa.Select[Any]  # for an empty page, which has no row to carry the total
    page: sa.Select[Any]  # every column of the source's rows, in order
    shown: Sequence[str]
    paths: dict[str, frozenset[str]]  # each attribute column's kinds
    summaries: list[SeriesSummary]


def build(source: Source, request: Request) -> Table:
    paths = [
        path
        for path in source.attributes.paths(request.attributes)
        if path not in source.shown or _shadows(source, path)
    ]
    if len(paths) > _MAX_ATTRIBUTE_COLUMNS:
        raise QueryValueError(f"{len(paths)} attribute columns are too many; {_MAX_ATTRIBUTE_COLUMNS} at most")
    kinds = {path: source.attributes.kinds(path) for path in paths}
    summaries = source.catalog.summaries(request.series_summaries)
    chosen, directions = _filtered(source, request)

    def order(rows: sa.FromClause) -> list[Expression]:
        keys = [predicates.missing_last(rows.c[f"key{index}"], down) for index, down in enumerate(directions)]
        return [*(term for terms in keys for term in terms), *source.default_order(rows)]

    page = (
        sa.select(chosen, sa.func.count().over().label("total_count"))
        .order_by(*order(chosen))
        .limit(whole(2**62 if request.limit is None else request.limit))
        .offset(whole(checks.integer(request.skip, "skip")))
        .cte()
    )
    joined = source.summarise(page, summaries, request.limit is not None)
    lookup, shown, values = source.lookup(page), [page.c[name] for name in source.shown], list(joined.values.values())
    ordered = sa.select().select_from(joined.rows).order_by(*order(page))
    tagged = [lookup(path, Value.tagged).label(f"a{index}") for index, path in enumerate(paths)]

    def readable() -> sa.Select[Any]:
        plain = [lookup(path, lambda value, path=path: value.plain(kinds[path])) for path in paths]  # type: ignore[misc]
        names = [*source.shown, *paths, *(summary.render() for summary in summaries)]
        return ordered.add_columns(*named([*shown, *plain, *values], names))

    return Table(
        statement=ordered.add_columns(*shown, *tagged, *values, joined.skipped.label("skipped"), page.c.total_count),
        readable=readable,
        count=sa.select(sa.func.count()).select_from(chosen),
        page=sa.select(page).order_by(*order(page)),
        shown=source.shown,
        paths=kinds,
        summaries=summaries,
    )


def _shadows(source: Source, path: str) -> bool:
    """Whether a logged attribute has the name of a fixed column, as opposed to being that column."""
    return any(path == stored for stored, _ in source.attributes.definitions)


def _filtered(source: Source, request: Request) -> tuple[sa.Subquery, list[bool]]:
    """The rows that pass the filter, with sort keys `key0`, `key1`, ..., and whether each key descends."""
    condition, orderings = arguments.condition(request.filter), arguments.orderings(request.order_by)
    by_summary = [item._summary(item.function) for item in orderings if not isinstance(item, AttrOrderBy)]
    needed = list(dict.fromkeys([*predicates.summaries_in([condition]), *by_summary]))
    rows = fenced(source.rows).cte()
    joined, lookup = source.summarise(rows, needed, False), source.lookup(rows)
    keys: list[Expression] = []
    directions: list[bool] = []
    for ordering in orderings:
        if isinstance(ordering, AttrOrderBy):
            own = predicates.sort_keys(ordering.path, source.attributes, lookup)
        else:
            own = [joined.values[ordering._summary(ordering.function)]]
        keys += own
        directions += [ordering.descending] * len(own)
    chosen = (
        sa.select(rows, *(key.label(f"key{index}") for index, key in enumerate(keys)))
        .select_from(joined.rows)
        .where(predicates.to_sql(condition, source.attributes, lookup, joined.values))
    )
    return fenced(chosen).subquery(), directions
