"""Warnings for answers that are as documented, but could mislead. Each check runs on its call's own snapshot."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import (
    Advice,
    EarlierEpisodeWarning,
    EmptyResultWarning,
    MixedEvaluationWarning,
    VaryingAttributeWarning,
    suggest,
)
from metrana.model.series import Scale
from metrana.read import arguments, checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import AttrOrderBy, Condition
from metrana.read.rendering import some_names
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import EnvironmentsSelection
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import envs, info, pieces, predicates, table
from metrana.read.sql.attributes import ENVIRONMENT_FIELDS, EnvironmentAttributes
from metrana.read.sql.episode_rows import ASK_FOR_ONE
from metrana.read.sql.summaries import pool_window
from metrana.read.sql.windows import EACH, EPISODE, Window, axis_of, ids_at
from metrana.read.timeline import At, Episode, EpisodeRange, Range, RLStep, RLStepRange, as_range
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import fenced, whole
from metrana.store.databases.joins import join_by_keys, join_in_order

_JUDGE_EACH_EPISODE = Advice(
    "Pass per_episode=True to fetch_rl_envs, or use fetch_rl_episodes, to see each episode beside its own attributes.",
    "Use --per-episode to see each episode beside its own attributes.",
    "List the episodes to see each beside its own attributes.",
)


def of_environments(
    scope: Scope, run: StoredRun, at: object, request: table.Request, frame: pd.DataFrame, *, completed: bool
) -> None:
    """For the result of `fetch_rl_envs`."""
    place = info.checked_at(at) or info.latest_anchor(scope, run)
    if frame.attrs["total_count"] == 0 or isinstance(place, RLStep):
        of_nothing(scope, run, place, filtered=request.filter is not None or not frame.empty)
    of_mixed_episodes(scope, run, place, completed=completed)
    varying = []
    if not completed and not isinstance(place, Episode):
        catalog, tested = Catalog(scope, [run.id]), _FilterAndOrder(request.filter, request.order_by)
        summaries = [*catalog.summaries(request.series_summaries), *tested.summaries]
        shown = EnvironmentAttributes(scope, [run.id]).paths(request.attributes)
        pooled = list(dict.fromkeys(tuple(catalog.match(summary)) for summary in summaries))
        # Every page of one table gives the same answer, so that a caller can choose its kind of row by any of them.
        everywhere = [*tested.paths, *shown] if len(frame) < frame.attrs["total_count"] else tested.paths
        varying = _warn_of_varying(scope, run, place, pooled, everywhere, shown, frame.iloc[:, 0].tolist())
    frame.attrs["varying_attributes"] = varying


def of_selection(scope: Scope, run: StoredRun, selection: object, series: list[StoredSeries], at: At | None) -> None:
    """For environments that a condition chose, whose points at `at` are then read."""
    if isinstance(selection, Condition):
        selection = EnvironmentsSelection(selection)
    if isinstance(selection, EnvironmentsSelection) and not isinstance(at, Episode):
        paths = _FilterAndOrder(selection.filter, selection.order_by).paths
        _warn_of_varying(scope, run, as_range(at) or RLStepRange(), [series], paths, [], [])


class _FilterAndOrder:
    """The attributes and summaries that decide which rows come, and in what order."""

    def __init__(self, filter: object, order_by: object) -> None:
        condition, orderings = arguments.condition(filter), arguments.orderings(order_by)
        self.paths = [*predicates.paths_in([condition]), *(by.path for by in orderings if isinstance(by, AttrOrderBy))]
        self.summaries = predicates.summaries_in([condition]) + [
            by for by in orderings if not isinstance(by, AttrOrderBy)
        ]


def _warn_of_varying(
    scope: Scope,
    run: StoredRun,
    at: At,
    pooled: Sequence[Sequence[StoredSeries]],
    tested: list[str],
    shown: list[str],
    listed: list[str],
) -> list[str]:
    """The attributes that change between an environment's first pooled episode and the one at which they are read.

    Tested ones matter in every environment, and the shown ones in those that are `listed`.
    """
    attributes, c = EnvironmentAttributes(scope, [run.id]), tables.environments.c
    paths = [path for path in dict.fromkeys([*tested, *shown]) if path not in ENVIRONMENT_FIELDS]
    if not paths or (isinstance(at, RLStep) and not pooled):
        return []
    concerned = sa.true() if tested else scope.dialect.among_texts(c.name, listed)
    ever = sa.select(c.id).where(c.run_id == run.id, concerned)
    paths = [
        path
        for path in paths
        if scope.rows(ever.where(attributes.varies_within(path)(c.id, whole(0), c.latest_episode)).limit(1))
    ]
    if not paths:
        return []
    rows, first = fenced(envs.rows_at(scope, run, at)).subquery(), _first_episodes(scope, run, at, pooled)
    spans = sa.select(rows, first.c.episode).select_from(
        join_by_keys(rows, first, {"environment_id": rows.c.environment_key})
    )
    span = fenced(spans.where(first.c.episode < rows.c.current_episode)).subquery().c
    is_listed = scope.dialect.among_texts(span.environment_id, listed)
    examples = [
        sa.func.min(
            sa.case(
                (
                    attributes.varies_within(path)(span.environment_key, span.episode, span.current_episode)
                    & (sa.true() if path in tested else is_listed),
                    span.environment_id,
                )
            )
        )
        for path in paths
    ]
    example_by_path = {
        path: name for path, name in zip(paths, scope.rows(sa.select(*examples))[0], strict=True) if name is not None
    }
    if example_by_path:
        names, example = list(example_by_path), next(iter(example_by_path.values()))
        scope.warn(
            VaryingAttributeWarning,
            f"{some_names(names)} {'changes' if len(names) == 1 else 'change'} among the "
            f"episodes that this result draws on, in {example!r} for one. An attribute is read at an environment's "
            "last episode there, so it may not be the value under which the numbers arose.",
            _JUDGE_EACH_EPISODE,
        )
    return list(example_by_path)


def _first_episodes(scope: Scope, run: StoredRun, at: At, pooled: Sequence[Sequence[StoredSeries]]) -> sa.Subquery:
    """For each environment, the lowest episode that goes into the summaries of any of these sets of series."""
    keys = ["environment_id", "episode"]
    if isinstance(at, RLStep):
        by_episode = pool_window(scope.dialect, Window({**Window.at(at).grids, EPISODE: EACH}), keys)
        cells = [by_episode(list(series), [SummaryFunction.COUNT]).subquery().c for series in pooled]
        highest = [
            sa.select(c.environment_id, sa.func.max(c.episode).label("episode"))
            .where(c["count"].is_not(None))
            .group_by(c.environment_id)
            for c in cells
        ]
        pooled_rows = (sa.union_all(*highest) if len(highest) > 1 else highest[0]).subquery()
    else:
        series = list(dict.fromkeys(one for group in pooled for one in group))
        if not series or not all(one.episodic for one in series):
            series = [one for one in Catalog(scope, [run.id]).everything() if one.episodic]
        pooled_rows = pieces.pieces(scope.dialect, series, Window.at(at), keys)
    lowest = sa.func.min(pooled_rows.c.episode).label("episode")
    return sa.select(pooled_rows.c.environment_id, lowest).group_by(pooled_rows.c.environment_id).subquery()


def of_mixed_episodes(scope: Scope, run: StoredRun, at: At, *, completed: bool = False) -> None:
    """Where an environment's current episode comes from the other kind of data than the call reads."""
    if scope.evaluation is not None or not info.shared_environment(scope, [run.id]):
        return
    for kind in scope.kinds_read or {False}:
        mixed, apart = (
            envs.rows_at(replace(scope, evaluation=k), run, at, completed=completed).subquery() for k in (None, kind)
        )
        both = join_by_keys(mixed, apart, {"environment_key": mixed.c.environment_key})
        differing = sa.select(mixed.c.environment_id, mixed.c.current_episode, apart.c.current_episode).select_from(
            both
        )
        differing = differing.where(mixed.c.current_episode != apart.c.current_episode).order_by(mixed.c.environment_id)
        for name, shown, latest_of_kind in scope.rows(differing.limit(1)):
            kinds = ("evaluation", "training") if kind else ("training", "evaluation")
            scope.warn(
                MixedEvaluationWarning,
                f"training and evaluation share the environment {name!r}, each with episode numbers of its own: here "
                f"{kinds[0]} is at episode {latest_of_kind}, but the result goes by {kinds[1]}'s {shown}.",
                ASK_FOR_ONE,
            )


def of_compared_episodes(scope: Scope, runs: Sequence[StoredRun]) -> None:
    """Where a training episode could be placed by the end of the evaluation episode of that number, or the reverse."""
    if scope.evaluation is None and (shared := info.shared_environment(scope, [run.id for run in runs])):
        name = next(run.name for run in runs if run.id == shared.run_id)
        scope.warn(
            MixedEvaluationWarning,
            f"in the run {name!r}, training and evaluation share the environment {shared.name!r}, and here their "
            "episodes of one number count as one.",
            ASK_FOR_ONE,
        )


def of_run_attributes(scope: Scope, names: Sequence[str], paths: Sequence[str]) -> None:
    """Where these runs' numbers stand beside an attribute that was changed during training, as a resume may do."""
    if not paths:
        return
    runs, c = tables.runs, tables.run_attribute_versions.c
    value = sa.func.coalesce(c.text_value, sa.cast(c.int_value, sa.Text))
    versions = join_in_order(runs, tables.run_attribute_versions, c.run_id == runs.c.id)
    changed = (
        sa.select(c.path, runs.c.name)
        .select_from(versions)
        .where(
            scope.in_project, scope.dialect.among_texts(runs.c.name, names), scope.dialect.among_texts(c.path, paths)
        )
        .group_by(runs.c.name, c.path)
        .having(sa.func.min(value) != sa.func.max(value))
    )
    for path, name in scope.rows(changed.limit(1)):
        message = f"{path!r} was changed during the run {name!r}, and only its last value is used here"
        scope.warn(VaryingAttributeWarning, message)


def of_steps_shown(scope: Scope, at: object, frame: pd.DataFrame) -> None:
    """Where the episode that was asked for by number is not the one whose steps are shown."""
    if not isinstance(at, Episode):
        return
    if earlier := [(name, shown) for name, shown in frame.attrs["current_episodes"].items() if shown != at.number]:
        others = f" The same goes for {len(earlier) - 1} more." if len(earlier) > 1 else ""
        message = "{!r} has no episode {number}, so its steps are those of episode {}.".format(
            *earlier[0], number=at.number
        )
        scope.warn(EarlierEpisodeWarning, message + others)


def of_nothing(
    scope: Scope, run: StoredRun, place: object, *, filtered: bool, completed: bool = False, series: str | None = None
) -> None:
    """Says why a result about a run's environments holds nothing, unless a warning or the caller's filter already does.

    `completed` says that only completed episodes count.
    """
    if scope.warnings:
        return
    reached, advice = info.read(scope, run), None
    kind = {None: "", False: "training ", True: "evaluation "}[scope.evaluation]
    on_timeline = isinstance(place, At)
    unit = "episode" if axis_of(place) == EPISODE else "RL step"
    latest = reached.latest_episode if unit == "episode" else reached.latest_rl_step
    if reached.latest_rl_step is None:
        cause = f"has logged no {kind}points for any environment."
    elif completed and not ids_at(Catalog(scope, [run.id]).everything(), Scale.EPISODE):
        cause = (
            f"has no completed {kind}episode: an episode is completed by its first EPISODE point, such as its return."
        )
        advice = Advice(
            "Log one with log_rl_episode, or read the steps with aggregate_rl_env_series or "
            "fetch_rl_episodes(completed=False).",
            "Read the steps with `aggregate --across environments`, or `episodes --running`.",
        )
    elif latest is None and (on_timeline or place is None):
        cause = f"has no {kind}episodes: its series were logged with episode=None."
    elif isinstance(place, At) and (place._ends[0] or 0) > (latest or 0):
        cause = f"has no {kind}points after {unit} {latest}, so there are none at {place!r}."
    elif filtered:
        return
    else:
        what = f"value of {series}" if series else "such points"
        where = (" in a completed episode" if completed else "") + ("" if place is None else f" at {place!r}")
        cause = f"has no {what}{where}." + (" A deviation takes two points." if str(series).endswith(":std") else "")
    scope.warn(EmptyResultWarning, f"run {run.name!r} {cause}", advice)


def of_no_episodes(
    scope: Scope,
    run: StoredRun,
    x_range: EpisodeRange | RLStepRange | None,
    ended_in: RLStepRange | None,
    *,
    filtered: bool,
    completed: bool,
) -> None:
    """Says why a list of episodes is empty."""
    # With `ended_in`, the run may well have points in the range, so only the plainer causes are taken from there.
    of_nothing(
        scope, run, ended_in or x_range, filtered=filtered or bool(ended_in), completed=completed or bool(ended_in)
    )
    if ended_in and not filtered and not scope.warnings:
        within = "" if x_range is None else f" in {x_range!r}"
        scope.warn(EmptyResultWarning, f"run {run.name!r} has no episode{within} that ended in {ended_in!r}.")


def of_run_series(scope: Scope, frame: pd.DataFrame, runs: Sequence[StoredRun], steps: object) -> pd.DataFrame:
    """Says why a result about run-level series is empty, and returns it."""
    if frame.empty and runs and steps is not None and not scope.warnings:
        where = repr(steps) if isinstance(steps, Range) else f"the steps {some_names(checks.listed(steps))}"
        scope.warn(EmptyResultWarning, f"no value of these series lies in {where}")
    return frame


def of_runs(
    scope: Scope, built: table.Table, request: table.Request, experiment: str | None, frame: pd.DataFrame
) -> None:
    """For the result of `fetch_runs`."""
    tested = _FilterAndOrder(request.filter, request.order_by)
    if frame.empty:
        _of_no_runs(scope, experiment)
    elif built.summaries or tested.summaries:
        of_run_attributes(scope, frame["name"].tolist(), [*built.paths, *tested.paths])


def _of_no_runs(scope: Scope, experiment: str | None) -> None:
    """Says why no run is listed, unless the caller's filter does."""
    c = tables.runs.c
    experiments = scope.values(sa.select(c.experiment).where(scope.in_project).distinct())
    newest = sa.select(c.workspace, c.project).where(scope.visible).order_by(c.id.desc()).limit(1)
    if not experiments and (elsewhere := scope.rows(newest)):
        message = f"the project {scope.project!r} of workspace {scope.workspace!r} has no runs."
        scope.warn(
            EmptyResultWarning, message + " The newest is in project {1!r} of workspace {0!r}.".format(*elsewhere[0])
        )
    elif experiments and experiment is not None and experiment not in experiments:
        hint = suggest(experiment, filter(None, experiments))
        scope.warn(EmptyResultWarning, f"no run belongs to the experiment {experiment!r}.{hint}")
