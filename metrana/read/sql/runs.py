"""The runs table, and selections of runs."""

from typing import Any

import sqlalchemy as sa

from metrana.model.series import TOTAL_ENV_STEPS, Scale
from metrana.read import arguments, checks
from metrana.read.catalog import RUN_SCALES, Catalog, StoredSeries
from metrana.read.conditions import AttributeTest, Condition, leaves
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import RunsSelection
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import pieces, scores, table
from metrana.read.sql.attributes import RunAttributes
from metrana.read.sql.summaries import Joined, join_summaries, pool_by
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, whole
from metrana.store.public_tables import CRASHED_AFTER_MILLIS, runs, writers

# A sibling that nobody has logged to since: it holds only rewound or displaced data.
IS_SET_ASIDE = sa.and_(runs.c.sibling_of.is_not(None), ~sa.exists().where(writers.c.run_id == runs.c.id))
_NAME = "sys/name"


def fields(dialect: Dialect) -> dict[str, tuple[str, Expression]]:
    """The reserved attributes of a run, with their kinds. `sys/tags` is stored like any other."""
    silent = (runs.c.heartbeat_at + whole(CRASHED_AFTER_MILLIS)) * whole(1000) < dialect.now_micros()
    return {
        _NAME: ("string", runs.c.name),
        "sys/experiment": ("string", runs.c.experiment),
        "sys/status": (
            "string",
            sa.case((sa.and_(runs.c.status == "running", silent), "crashed"), else_=runs.c.status),
        ),
        "sys/created_at": ("timestamp", runs.c.created_at * whole(1000)),
        "sys/description": ("string", runs.c.description),
    }


def build(scope: Scope, request: table.Request, experiment: object = None, *, siblings: bool = False) -> table.Table:
    chosen = scope.in_project
    if experiment is not None:
        chosen &= runs.c.experiment == checks.text(experiment, "experiment")
    if not siblings:
        named = scope.dialect.among_texts(runs.c.name, _names_in(arguments.condition(request.filter)))
        chosen &= sa.or_(runs.c.sibling_of.is_(None), named)
    reserved = fields(scope.dialect)
    attributes = RunAttributes(scope, chosen, reserved)
    catalog = Catalog(scope, scope.values(sa.select(runs.c.id).where(chosen)), RUN_SCALES, ranks_runs=True)
    shown = {path.removeprefix("sys/"): column for path, (_, column) in reserved.items()}
    shown["created_at"] = runs.c.created_at

    def summarise(rows: sa.FromClause, summaries: list[SeriesSummary], _: bool) -> Joined:
        run_ids = sa.select(rows.c.id).correlate(None)

        def pool(series: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
            def pooled(*keys: str) -> sa.Select[Any]:
                piece_rows = scores.pieces_of_runs(scope.dialect, series, functions)
                by_keys = pool_by(scope.dialect, piece_rows, keys, functions, huge=pieces.any_huge(series))
                return by_keys.where(piece_rows.c.run_id.in_(run_ids))

            if SummaryFunction.MAX in functions and _are_shared_counts(series):
                return _with_counts_summed(pooled("run_id").subquery(), pooled("run_id", "series_id").subquery())
            return pooled("run_id")

        on = {"run_id": rows.c.id}
        plain = join_summaries(rows, on, [one for one in summaries if not one._score], catalog, pool)
        if not (scoring := [one for one in summaries if one._score]):
            return plain
        scored = join_summaries(
            plain.rows,
            on,
            scoring,
            catalog,
            lambda series, wanted: scores.build(scope.dialect, series, wanted, run_ids),
        )
        values = plain.values | scored.values
        skipped = sa.func.coalesce(plain.skipped, whole(0)) + sa.func.coalesce(scored.skipped, whole(0))
        return Joined(scored.rows, {summary: values[summary] for summary in summaries}, skipped)

    source = table.Source(
        rows=sa.select(runs.c.id, *(column.label(name) for name, column in shown.items())).where(chosen),
        shown=list(shown),
        default_order=lambda rows: [rows.c.created_at.desc(), rows.c.id.desc()],
        catalog=catalog,
        attributes=attributes,
        lookup=lambda rows: attributes.of(rows.c.id),
        summarise=summarise,
    )
    return table.build(source, request)


def _are_shared_counts(series: list[StoredSeries]) -> bool:
    """Whether these count environment steps, and some run has a count for each of its ranks or wrappers."""
    kinds = {(one.identity.metric, one.identity.scale, one.is_evaluation) for one in series}
    return kinds == {(TOTAL_ENV_STEPS, Scale.ML_STEP, False)} and len(series) > len({one.run_id for one in series})


def _with_counts_summed(by_run: sa.Subquery, by_series: sa.Subquery) -> sa.Select[Any]:
    """A run has taken the steps of all its counts together, as on the axis of environment steps."""
    highest = SummaryFunction.MAX.value
    total = sa.func.sum(by_series.c[highest]).label(highest)
    summed = sa.select(by_series.c.run_id, total).group_by(by_series.c.run_id).subquery()
    columns = [summed.c[highest] if column.name == highest else column for column in by_run.c]
    return sa.select(*columns).where(summed.c.run_id == by_run.c.run_id)


def _names_in(condition: Condition | None) -> list[str]:
    tests = [] if condition is None else [test for test in leaves(condition) if isinstance(test, AttributeTest)]
    naming = [test for test in tests if test.path == _NAME and test.operator in ("==", "IN")]
    return [value for test in naming for value in test.values if isinstance(value, str)]


def select(scope: Scope, selection: object, max_runs: object = None) -> list[StoredRun]:
    """The runs that a `runs` argument means, in its order."""
    limit = checks.optional_integer(max_runs, "max_runs")
    if selection is None or isinstance(selection, Condition):
        selection = RunsSelection(selection)
    if isinstance(selection, RunsSelection):
        page = build(scope, table.Request(selection.filter, selection.order_by, limit=limit)).page
        return [StoredRun(row.id, row.name, row.created_at) for row in scope.rows(page)]
    names = list(dict.fromkeys(checks.texts(selection, "a run's name")))
    named = sa.select(runs.c.id, runs.c.name, runs.c.created_at).where(scope.dialect.among_texts(runs.c.name, names))
    by_name = {row.name: StoredRun(*row) for row in scope.rows(named.where(scope.in_project))}
    return [by_name.get(name) or scope.run(name) for name in names][:limit]
