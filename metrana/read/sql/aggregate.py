"""A series reduced across environments, and the stages that all aggregates share.

An aggregate has two stages. Pieces (see `pieces.py`) are first pooled into *cells*: a cell is the summary of one
environment or episode, in one group and one bucket of x. `lines.py` then reduces those of each group and bucket.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.model.series import Scale
from metrana.read import arguments
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP, Condition
from metrana.read.grid import Grid
from metrana.read.groupings import Label
from metrana.read.rendering import render_name
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import info, lines, pieces, predicates
from metrana.read.sql.attributes import ENVIRONMENT_FIELDS, EnvironmentAttributes, Lookup
from metrana.read.sql.axes import Axis
from metrana.read.sql.summaries import join_summaries, pool_by
from metrana.read.sql.windows import EACH, EPISODE, RL_STEP, Window, ids_at
from metrana.store.databases.expressions import Expression, whole
from metrana.store.public_tables import environments
from metrana.store.segments.summarising import is_better_unpacked

# Up to this many environments that pass a filter are searched by index. For more, one scan of all is quicker.
_FEW_ENVIRONMENTS = 200


@dataclass(frozen=True)
class Request:
    """An aggregate call's arguments, as given."""

    series: object
    x_range: object
    aggregations: object = ("avg",)
    filter: object = None
    group_by: object = None
    buckets_count: object = None
    bucket_width: object = None

    def axis(self, scope: Scope, run: StoredRun) -> Axis:
        return Axis.of(scope, [run], self.x_range, self.buckets_count, self.bucket_width)


class Plan:
    """The checked request, and the stages that aggregates across environments and across episodes share."""

    def __init__(self, scope: Scope, run: StoredRun, request: Request, *, by_episode: bool) -> None:
        self.dialect = scope.dialect
        self.catalog = Catalog(scope, [run.id], by_episode=by_episode)
        self.summary = arguments.summary(request.series)
        self.series = self.catalog.match(self.summary)
        of_evaluation = {one.is_evaluation for one in self.series} == {True}
        self.attributes = EnvironmentAttributes(scope, [run.id], evaluation=of_evaluation or None)
        self.huge = pieces.any_huge(self.series)
        self.aggregations = lines.checked_aggregations(request.aggregations)
        self.filter = arguments.condition(request.filter)
        self.groupings = lines.checked_groupings(request.group_by, self.attributes)
        self.tested = predicates.summaries_in([self.filter, *self.groupings])
        self.paths = [*predicates.paths_in([self.filter, *self.groupings]), *lines.grouped_paths(self.groupings)]
        self.labels = {f"g{index}": item for index, item in enumerate(self.groupings) if isinstance(item, Label)}
        self.columns = [*(["series_id"] if self.labels else []), *pieces.columns_for([self.summary.function])]
        self.levels: list[lines.Level] = []
        if {ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP} & set(predicates.paths_in([self.filter])):
            raise QueryValueError(
                f"an aggregate's filter is judged at each point, so it cannot test {ENV_LATEST_EPISODE} or "
                f"{ENV_LATEST_RL_STEP}; pick environments with fetch_rl_envs and filter on {ENV_ID}"
            )

    @cached_property
    def environments(self) -> sa.Subquery:
        """Their `id`, beside the attributes that are tested and never change."""
        return self.attributes.environments_with(self.paths)

    def label_keys(self, piece_rows: sa.FromClause) -> dict[str, Expression]:
        return {
            name: lines.label_key(self.dialect, label, self.series, piece_rows.c.series_id)
            for name, label in self.labels.items()
        }

    def group_key(
        self, index: int, lookup: Lookup, labels: Mapping[str, Expression], tested: Mapping[SeriesSummary, Expression]
    ) -> tuple[Expression, lines.Level]:
        if isinstance(grouping := self.groupings[index], Label):
            return labels[f"g{index}"], lines.Level(grouping.key, alias=grouping.render())
        key, level = lines.group_key(grouping, self.attributes, lookup, tested)
        if isinstance(grouping, Condition):
            return key, level
        return key, level._replace(
            alias=f"attr({render_name(grouping)})" if isinstance(grouping, str) else grouping.render()
        )

    def grouped(
        self,
        statement: sa.Select[Any],
        place: tuple[Expression, Expression],
        labels: Mapping[str, Expression],
        tested: Mapping[SeriesSummary, Expression],
    ) -> sa.Select[Any]:
        """The rows that pass the filter at their (environment, episode), with the keys `g0`, `g1`, ..."""
        lookup = self.attributes.as_of(*place)
        for index in range(len(self.groupings)):
            key, level = self.group_key(index, lookup, labels, tested)
            statement = statement.add_columns(key.label(f"g{index}"))
            self.levels.append(level)
        return statement.where(predicates.to_sql(self.filter, self.attributes, lookup, tested))

    def cells(self, of: sa.FromClause, keys: Sequence[str]) -> sa.Subquery:
        value = pieces.summarise(self.dialect, self.summary.function, of, huge=self.huge).label("value")
        grouped = [of.c[key] for key in keys]
        skipped = [pieces.skipped(of).label("skipped")] if "skipped" in of.c else []
        return sa.select(*grouped, value, *skipped).group_by(*grouped).subquery()

    def keys(self, axis: Axis | None) -> list[str]:
        return [*(f"g{index}" for index in range(len(self.groupings))), *(["x"] if axis else [])]

    def finish(self, cells: sa.FromClause, axis: Axis | None, counted: str) -> lines.Lines:
        statement = lines.reduce_cells(self.dialect, cells, self.keys(axis), self.aggregations, huge=self.huge)
        levels = lines.with_distinct_names([*self.levels, *([lines.Level(axis.name)] if axis else [])])
        return lines.Lines(
            statement, levels, self.aggregations, counted, axis.grid if axis else None, self.summary.render()
        )


@dataclass(frozen=True, kw_only=True)
class ResultLines(lines.Lines):
    """A curve of one EPISODE series, with what `frames/result_curves.py` needs to compute it without its statement."""

    run: StoredRun
    plan: Plan
    axis: Axis | None
    result: StoredSeries


def of_one_result(finished: lines.Lines, run: StoredRun, plan: Plan, axis: Axis | None) -> lines.Lines:
    """These lines as `ResultLines`, if they are such a curve."""
    if [one.episodic and one.column is not None for one in plan.series] != [True]:
        return finished
    return ResultLines(**vars(finished), run=run, plan=plan, axis=axis, result=plan.series[0])


def _at_every_episode(environment_id: Expression, first: Expression, last: Expression) -> Expression:
    return last > first


def across_environments(scope: Scope, run: StoredRun, request: Request) -> lines.Lines:
    axis = request.axis(scope, run)
    plan = Plan(scope, run, request, by_episode=axis.name == EPISODE)
    changes = plan.attributes.changes_within(
        [path for path in dict.fromkeys(plan.paths) if path not in ENVIRONMENT_FIELDS]
    )
    if predicates.tests_content([plan.filter, *plan.groupings]):
        changes = _at_every_episode
    window = Window(changes=changes, latest_rl_step=info.read(scope, run).latest_rl_step)
    cells = (_cells_filtered_before_pooling if changes or plan.tested else _cells_filtered_after_pooling)(
        scope, plan, axis, window
    )
    finished = plan.finish(cells, axis, "environments")
    step_ids = ids_at(plan.series, Scale.ENVIRONMENT_STEP)
    is_plain = step_ids and axis.positions is None and not (plan.filter is not None or plan.groupings or plan.huge)
    if is_plain and is_better_unpacked(scope.connection, step_ids, axis.name, float(axis.grid.width)):
        return replace(finished, unpacked=lines.Unpacked(plan.series, plan.summary.function, axis.grid))
    return finished if changes or plan.tested else of_one_result(finished, run, plan, axis)


def _cells_filtered_after_pooling(scope: Scope, plan: Plan, axis: Axis, window: Window) -> sa.Subquery:
    """The quick way, for a filter and groups that test only what never changes within an environment."""
    if plan.filter is not None and not scope.builds_only:
        window = replace(window, environment_ids=_few_passing_environments(scope, plan))
    piece_rows = _pieces_with_x(scope, plan.series, axis, axis.grid, window, plan.columns)
    labels = (key.label(name) for name, key in plan.label_keys(piece_rows).items())
    cells = plan.cells(
        _bucketed(piece_rows, axis).add_columns(*labels).subquery(), [*plan.labels, "x", "environment_id"]
    )
    if plan.filter is None and not plan.groupings:
        return cells
    pooled = sa.select(*(column for column in cells.c if column.name not in plan.labels))
    return plan.grouped(
        pooled, (cells.c.environment_id, whole(0)), {name: cells.c[name] for name in plan.labels}, {}
    ).subquery()


def _few_passing_environments(scope: Scope, plan: Plan) -> list[int] | None:
    """The ids of the environments that pass the filter, unless they are too many to be looked up one by one."""
    owner = sa.select(environments.c.id).where(plan.attributes.search.chosen).subquery().c.id
    passes = predicates.to_sql(plan.filter, plan.attributes, plan.attributes.as_of(owner, whole(0)), {})
    passing = scope.values(sa.select(owner).where(passes).limit(_FEW_ENVIRONMENTS + 1))
    return passing if len(passing) <= _FEW_ENVIRONMENTS else None


def _cells_filtered_before_pooling(scope: Scope, plan: Plan, axis: Axis, window: Window) -> sa.Subquery:
    """The general way: the filter and the groups are worked out at each position of each environment."""
    each_x = Grid(axis.grid.low, axis.grid.high)
    names = [*plan.columns, *(["episode"] if plan.paths or window.changes else [])]
    piece_rows = _pieces_with_x(scope, plan.series, axis, each_x if plan.tested else axis.grid, window, names)

    def pool(series: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
        placed = _pieces_with_x(
            scope, series, axis, each_x, replace(window, changes=None), pieces.columns_for(functions)
        )
        return pool_by(plan.dialect, placed, ["environment_id", "x"], functions, huge=pieces.any_huge(series))

    on = {"environment_id": piece_rows.c.environment_id, "x": piece_rows.c.x}
    joined = join_summaries(piece_rows, on, plan.tested, plan.catalog, pool)
    place = piece_rows.c.environment_id, piece_rows.c.get("episode", piece_rows.c.x)
    surviving = plan.grouped(
        _bucketed(piece_rows, axis).select_from(joined.rows), place, plan.label_keys(piece_rows), joined.values
    )
    return plan.cells(surviving.subquery(), [*plan.keys(axis), "environment_id"])


def _bucketed(piece_rows: sa.Subquery, axis: Axis) -> sa.Select[Any]:
    return sa.select(
        *(column for column in piece_rows.c if column.name != "x"), axis.grid.label(piece_rows.c.x).label("x")
    )


def _pieces_with_x(
    scope: Scope, series: list[StoredSeries], axis: Axis, grid: Grid, window: Window, names: list[str]
) -> sa.Subquery:
    """Pieces with their `x`, none of which spans two buckets of the grid."""
    grids = {axis.name: grid} if axis.positions is None else {RL_STEP: EACH}
    window = replace(window, grids=grids)
    if not scope.builds_only and (step_ids := ids_at(series, Scale.ENVIRONMENT_STEP)):
        window = window.surveyed(scope.connection, step_ids)
    names = [name for name in names if name != "skipped" or not window.all_finite]
    piece_rows = pieces.pieces(scope.dialect, series, window, ["environment_id", *grids, *names])
    position = piece_rows.c[next(iter(grids))]
    joined, x = axis.place(piece_rows, position, position)
    placed = sa.select(piece_rows, x.label("x")).select_from(joined)
    return (placed if axis.positions is None else placed.where(axis.holds(x))).subquery()
