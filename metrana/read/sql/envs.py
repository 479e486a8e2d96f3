"""The environments table, and selections of environments."""

from typing import Any

import sqlalchemy as sa

from metrana.model.errors import Advice, QueryNotFoundError, QueryValueError, suggest
from metrana.model.limits import MAX_POSITION
from metrana.read import checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import Condition
from metrana.read.grid import Grid
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import EnvironmentsSelection
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import info, pieces, table
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.read.sql.summaries import Joined, Pool, join_summaries, pool_window
from metrana.read.sql.windows import EPISODE, RL_STEP, Window, axis_of, ends_of
from metrana.read.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import join_by_keys
from metrana.store.episodes.episode_search import highest_ended_episode, step_streams
from metrana.store.public_tables import NO_EPISODE, environments
from metrana.store.segments.searching import highest_stepped_episode

_SHOWN = ("environment_id", "latest_episode", "latest_rl_step", "current_episode")


def refuse_ended_in(ended_in: object) -> None:
    """A row of this table is an environment, which ends many episodes."""
    if ended_in is not None:
        raise QueryValueError(
            "only a list of episodes can go by where they ended:",
            advice=Advice(
                "pass per_episode=True with ended_in.", "use --per-episode with --ended-in.", "set perEpisode."
            ),
        )


def build(scope: Scope, run: StoredRun, at: object, request: table.Request, *, completed: bool = False) -> table.Table:
    place = info.checked_at(at) or info.latest_anchor(scope, run)
    if completed and not isinstance(place, Episode | RLStep):
        raise QueryValueError("completed=True needs an anchor, Episode or RLStep, not a range")
    catalog = Catalog(scope, [run.id], by_episode=completed or axis_of(place) == EPISODE)
    attributes = EnvironmentAttributes(scope, [run.id])

    def summarise(rows: sa.FromClause, summaries: list[SeriesSummary], _: bool) -> Joined:
        if completed or isinstance(place, Episode):
            targets = sa.select(rows.c.environment_key, rows.c.current_episode.label("episode")).subquery()
            pool = pool_window(scope.dialect, Window(targets=targets), ["environment_id"])
        elif isinstance(place, RLStep):
            pool = _pool_highest_episode(scope.dialect, place.number)
        else:
            pool = pool_window(scope.dialect, Window.at(place), ["environment_id"])
        return join_summaries(rows, {"environment_id": rows.c.environment_key}, summaries, catalog, pool)

    source = table.Source(
        rows=rows_at(scope, run, place, completed=completed),
        shown=_SHOWN,
        default_order=lambda rows: [rows.c.environment_id],
        catalog=catalog,
        attributes=attributes,
        lookup=lambda rows: attributes.as_of(rows.c.environment_key, rows.c.current_episode),
        summarise=summarise,
    )
    return table.build(source, request)


def rows_at(scope: Scope, run: StoredRun, at: At, *, completed: bool = False) -> sa.Select[Any]:
    """The environments at `at`, each with its `current_episode`."""
    of_kind, catalog = info.environments_of(scope, [run.id]), Catalog(scope, [run.id])
    c = of_kind.c
    rows = sa.select(c.id.label("environment_key"), c.name.label("environment_id"), c.latest_episode, c.latest_rl_step)
    if isinstance(at, RLStepRange):
        piece_rows = pieces.pieces(
            scope.dialect, catalog.everything(), Window.at(at), ["environment_id", "last_episode"]
        )
        highest = sa.func.nullif(sa.func.max(piece_rows.c.last_episode), whole(NO_EPISODE)).label("current_episode")
        active = sa.select(piece_rows.c.environment_id, highest).group_by(piece_rows.c.environment_id).subquery()
        joined = join_by_keys(of_kind, active, {"environment_id": c.id})
        return rows.add_columns(active.c.current_episode).select_from(joined)
    low, high = ends_of(at)
    series_ids = None if scope.evaluation is None else [one.id for one in catalog.everything()]
    current = _highest_episode(scope, of_kind, axis_of(at), high, completed=completed, series_ids=series_ids)
    rows = rows.add_columns(current.label("current_episode"))
    return rows.where(current >= whole(low)) if isinstance(at, EpisodeRange) else rows


def _pool_highest_episode(dialect: Dialect, rl_step: int) -> Pool:
    """Pools each environment's points at the RL step, in the highest episode that has a finite one there."""
    window = Window({RL_STEP: Grid(rl_step, rl_step), EPISODE: Grid(NO_EPISODE, MAX_POSITION)})
    by_episode = pool_window(dialect, window, ["environment_id", "episode"])

    def pool(series: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
        cells = by_episode(series, list(dict.fromkeys([*functions, SummaryFunction.COUNT]))).subquery()
        environment = cells.c.environment_id
        ranked = sa.select(
            environment,
            *(cells.c[function.value] for function in functions),
            sa.cast(sa.func.sum(cells.c.skipped).over(partition_by=environment), sa.BigInteger).label("skipped"),
            sa.func.row_number()
            .over(partition_by=environment, order_by=[cells.c["count"].is_(None), cells.c.episode.desc()])
            .label("place"),
        ).subquery()
        return sa.select(ranked).where(ranked.c.place == whole(1))

    return pool


def select(scope: Scope, run: StoredRun, selection: object, at: At | None, limit: int | None = None) -> dict[int, str]:
    """The ids and names of the environments that an `environments` argument means, in its order."""
    if selection is None or isinstance(selection, Condition):
        selection = EnvironmentsSelection(selection)
    if selection == EnvironmentsSelection():
        c = info.environments_of(scope, [run.id]).c
        return dict(scope.rows(sa.select(c.id, c.name).order_by(c.name).limit(limit)))
    if isinstance(selection, EnvironmentsSelection):
        page = build(scope, run, at, table.Request(selection.filter, selection.order_by, limit=limit)).page
        return {row.environment_key: row.environment_id for row in scope.rows(page)}
    names = list(dict.fromkeys(checks.texts(selection, "an environment's id")))
    of_run = sa.select(environments.c.name, environments.c.id).where(environments.c.run_id == run.id)
    ids = dict(scope.rows(of_run.where(scope.dialect.among_texts(environments.c.name, names))))
    for name in names:
        if name not in ids:
            raise QueryNotFoundError(
                f"no environment {name!r} in run {run.name!r}.{suggest(name, scope.values(of_run))}"
            )
    return {ids[name]: name for name in names[:limit]}


def _highest_episode(
    scope: Scope,
    environment: sa.FromClause,
    axis: str,
    limit: int,
    *,
    completed: bool = False,
    series_ids: list[int] | None = None,
) -> Expression:
    """The highest episode that has a point, or an EPISODE point, at or before `limit` on the axis; else NULL.

    `series_ids` are the series that count, if not all. `environment` must go by the same ones. It takes a
    few index searches for each series.
    """
    kinds = (0, 1) if scope.evaluation is None else (int(scope.evaluation),)
    ends = [
        highest_ended_episode(scope.dialect, environment.c.id, kind, limit, by_rl_step=axis == RL_STEP)
        for kind in kinds
    ]

    def highest(*episodes: Expression) -> Expression:
        none = whole(NO_EPISODE)
        return sa.func.nullif(scope.dialect.greatest(none, *episodes), none, type_=sa.BigInteger)

    if completed:
        return highest(*ends)
    joined, stream, series = step_streams(None, environment.c.id)
    of_stream = sa.case(
        (stream.c[f"last_{axis}"] <= whole(limit), stream.c.last_episode),
        else_=highest_stepped_episode(stream, axis, limit),
    )
    stepped = (
        sa.select(sa.func.coalesce(sa.func.max(of_stream), whole(NO_EPISODE)))
        .select_from(joined)
        .where(stream.c.environment_id == environment.c.id, stream.c.last_episode >= whole(0))
        .where(sa.true() if series_ids is None else among_ids(unindexed(stream.c.series_id), series_ids))
        .correlate_except(stream, series)
        .scalar_subquery()
    )
    is_past_the_end = environment.c[f"latest_{axis}"] <= whole(limit)
    return sa.case((is_past_the_end, environment.c.latest_episode), else_=highest(stepped, *ends))
