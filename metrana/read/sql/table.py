"""What the tables of environments, episodes and runs share: filtering, ordering, paging and chosen columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read import arguments, checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import AttrOrderBy
from metrana.read.rendering import render_name
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import predicates
from metrana.read.sql.attributes import Attributes, Lookup, Value
from metrana.read.sql.episode_rows import SPAN
from metrana.read.sql.summaries import MAX_SUMMARIES, Joined, single_result_series
from metrana.store.databases.expressions import Expression, fenced, whole

_MAX_ATTRIBUTE_COLUMNS = 1000  # Postgres allows 1,664 columns in a result, and SQLite 2,000
_MAX_LABEL_BYTES = 63  # Postgres cuts a longer one


@dataclass(frozen=True)
class Request:
    """A table call's arguments, as given."""

    filter: object = None
    order_by: object = None
    attributes: object = None
    series_summaries: object = None
    limit: int | None = None
    skip: object = 0
    texts: object = None  # of episodes alone


@dataclass(frozen=True)
class Source:
    """The rows of a table before any filter. The callables take those rows, or a page of them."""

    rows: sa.Select[Any]
    shown: Sequence[str]
    default_order: Callable[[sa.FromClause], list[Expression]]
    catalog: Catalog
    attributes: Attributes
    lookup: Callable[[sa.FromClause], Lookup]
    summarise: Callable[[sa.FromClause, list[SeriesSummary], bool], Joined]  # the flag: whether the rows are few
    total_count: int | None = None  # where `rows` are already just the page


@dataclass(frozen=True)
class Table:
    """A built table. `statement` leaves out the *gathered* columns, which are quicker to fetch for the page afterwards.

    `readable` builds the statement that `client.sql` hands out, which has every column.
    """

    statement: sa.Select[Any]  # the shown columns, tagged attributes, summaries, `skipped`, `total_count`, the place
    readable: Callable[[], sa.Select[Any]]
    count: sa.Select[Any]  # for an empty page, which has no row to carry the total
    page: sa.Select[Any]  # every column of the source's rows, in order
    shown: Sequence[str]
    paths: dict[str, frozenset[str]]  # each attribute column's kinds
    summaries: list[SeriesSummary]
    names: list[str]  # of all those columns
    attributes: Attributes
    gathered_paths: set[str]
    gathered_summaries: dict[SeriesSummary, StoredSeries]
    texts: list[str]
    # Where it lists all its episodes in the default order, and has only gathered columns: those episodes, in no order.
    unsorted: sa.Subquery | None


def build(source: Source, request: Request) -> Table:
    attributes = source.attributes
    # A path that is a fixed column's name means that column, unless an attribute was logged under it.
    paths = [
        path
        for path in attributes.paths(request.attributes)
        if path not in source.shown or (attributes.is_logged(path) and path not in attributes.fields)
    ]
    if len(paths) > _MAX_ATTRIBUTE_COLUMNS:
        raise QueryValueError(f"{len(paths)} attribute columns are too many; {_MAX_ATTRIBUTE_COLUMNS} at most")
    kinds = {path: attributes.kinds(path) for path in paths}
    summaries = source.catalog.summaries(request.series_summaries)
    if len(summaries) > MAX_SUMMARIES:
        raise QueryValueError(f"{len(summaries)} series summaries are too many for one query; {MAX_SUMMARIES} at most")
    names = _column_names(source.shown, paths, [summary.render() for summary in summaries])
    chosen, directions = _filtered(source, request)

    def order(rows: sa.FromClause) -> list[Expression]:
        keys = [predicates.missing_last(rows.c[f"key{index}"], down) for index, down in enumerate(directions)]
        return [*(term for terms in keys for term in terms), *source.default_order(rows)]

    total = sa.func.count().over() if source.total_count is None else whole(source.total_count)
    page = (
        sa.select(chosen, total.label("total_count"))
        .order_by(*order(chosen))
        .limit(whole(2**62 if request.limit is None else request.limit))
        .offset(whole(checks.integer(request.skip, "skip")))
        .cte()
    )
    lookup, shown = source.lookup(page), [page.c[name] for name in source.shown]

    def with_summaries(wanted: list[SeriesSummary], *before: Expression) -> tuple[sa.Select[Any], Joined]:
        joined = source.summarise(page, wanted, request.limit is not None)
        return sa.select(*before).select_from(joined.rows).order_by(*order(page)), joined

    def readable() -> sa.Select[Any]:
        plain = [lookup(path, lambda value, path=path: value.plain(kinds[path])) for path in paths]  # type: ignore[misc]
        statement, joined = with_summaries(summaries)
        return statement.add_columns(
            *labelled_columns([*shown, *plain, *map(joined.values.__getitem__, summaries)], names)
        )

    place = [page.c[name] for name in ("environment_key", "episode", "current_episode") if name in page.c]
    gathered_paths = {path for path in paths if place and path not in attributes.fields}
    gathered = single_result_series(source.catalog, summaries) if "episode" in page.c else {}
    computed = [summary for summary in summaries if summary not in gathered]
    tagged = [lookup(path, Value.tagged).label(f"a{n}") for n, path in enumerate(paths) if path not in gathered_paths]
    statement, joined = with_summaries(computed, *shown, *tagged)
    last = [joined.skipped.label("skipped"), page.c.total_count, *(key.label(f"at{n}") for n, key in enumerate(place))]
    is_whole = request.limit is None and not (request.skip or directions or computed or tagged)
    unsorted = source.rows.subquery() if request.filter is None else chosen
    return Table(
        statement=statement.add_columns(*map(joined.values.__getitem__, computed), *last),
        readable=readable,
        count=sa.select(sa.func.count()).select_from(chosen) if source.total_count is None else sa.select(total),
        page=sa.select(page).order_by(*order(page)),
        shown=source.shown,
        paths=kinds,
        summaries=summaries,
        names=names,
        attributes=attributes,
        gathered_paths=gathered_paths,
        gathered_summaries=gathered,
        texts=[] if request.texts is None else list(dict.fromkeys(checks.texts(request.texts, "each of texts"))),
        unsorted=unsorted if is_whole and list(source.shown[1:]) == ["episode", *SPAN] else None,
    )


def _column_names(shown: Sequence[str], paths: list[str], summaries: list[str]) -> list[str]:
    return [*shown, *distinct_column_names(paths, [*shown, *summaries], "attr"), *summaries]


def distinct_column_names(names: list[str], others: list[str], function: str) -> list[str]:
    """A name that another column has is written as conditions write it, such as `attr(episode)`."""
    clashing, taken, result = set(others), {*others, *names}, []
    for original in names:
        name = original
        while original in clashing and name in taken:
            name = f"{function}({render_name(name)})"
        taken.add(name)
        result.append(name)
    return result


def _filtered(source: Source, request: Request) -> tuple[sa.Subquery, list[bool]]:
    """The rows that pass the filter, with sort keys `key0`, `key1`, ..., and whether each key descends."""
    condition, orderings = arguments.condition(request.filter), arguments.orderings(request.order_by)
    by_summary = [item._summary(item.function) for item in orderings if not isinstance(item, AttrOrderBy)]
    needed = list(dict.fromkeys([*predicates.summaries_in([condition]), *by_summary]))
    rows = fenced(source.rows).cte()
    joined, lookup = source.summarise(rows, needed, source.total_count is not None), source.lookup(rows)
    keys: list[Expression] = []
    directions: list[bool] = []
    for ordering in orderings:
        if isinstance(ordering, AttrOrderBy):
            sort_keys = predicates.sort_keys(ordering.path, source.attributes, lookup)
        else:
            sort_keys = [joined.values[ordering._summary(ordering.function)]]
        keys += sort_keys
        directions += [ordering.descending] * len(sort_keys)
    chosen = (
        sa.select(rows, *(key.label(f"key{index}") for index, key in enumerate(keys)))
        .select_from(joined.rows)
        .where(predicates.to_sql(condition, source.attributes, lookup, joined.values))
    )
    return fenced(chosen).subquery(), directions


def labelled_columns(columns: Sequence[Expression], names: Sequence[str]) -> list[Expression]:
    """Each column under its name, changed only where SQL could not tell it from a parameter or another column."""
    taken: set[str] = set()
    labels: list[Expression] = []
    for index, (column, name) in enumerate(zip(columns, names, strict=True)):
        label = name.replace("%(", "% (").replace("__[", "__ [")
        if not label or label.lower() in taken or len(label.encode()) > _MAX_LABEL_BYTES:
            label = f"{label.encode()[: _MAX_LABEL_BYTES - 6].decode(errors='ignore')}_{index}"
        taken.add(label.lower())
        labels.append(column.label(sa.quoted_name(label, quote=True)))
    return labels
