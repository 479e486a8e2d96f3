"""The client's calls on a run's environments and episodes. Each builds a statement, reads it, and adds cautions."""

from collections.abc import Iterator

import pandas as pd

from metrana.model.limits import MAX_POSITION
from metrana.read import cautions, curves, extending
from metrana.read.arguments import Series
from metrana.read.frames import bucket_frames, line_frames, table_frames
from metrana.read.frames.point_frames import PointsQuery
from metrana.read.grid import checked_chart_buckets
from metrana.read.reader import Reader, issue_warnings
from metrana.read.remote import runs_beside_the_store
from metrana.read.scope import Scope
from metrana.read.selections import Environments
from metrana.read.sql import aggregate, envs, episodes, info, point_rows, table
from metrana.read.sql.across_episodes import across_episodes
from metrana.read.timeline import At, Episode, EpisodeRange, RLStep, RLStepRange


def rl_info(scope: Scope, run: str) -> info.RLInfo:
    stored = scope.run(run)
    cautions.of_mixed_episodes(scope, stored, Episode(MAX_POSITION))
    return info.read(scope, stored)


def environment_table(scope: Scope, run: str, at: At | None, request: table.Request, completed: bool) -> pd.DataFrame:
    stored = scope.run(run)
    built = envs.build(scope, stored, at, request, completed=completed)
    frame = table_frames.of_environments(scope, stored, at, built, completed=completed)
    cautions.of_environments(scope, stored, at, request, frame, completed=completed)
    return frame


def episode_table(
    scope: Scope,
    run: str,
    environments: Environments,
    x_range: EpisodeRange | RLStepRange | None,
    ended_in: RLStepRange | None,
    request: table.Request,
    completed: bool,
) -> pd.DataFrame:
    stored = scope.run(run)
    built = episodes.build(scope, stored, environments, x_range, request, completed=completed, ended_in=ended_in)
    frame = table_frames.read(scope, built)
    cautions.of_selection(scope, stored, environments, [], x_range or ended_in)
    if frame.attrs["total_count"] == 0:
        filtered = request.filter is not None or environments is not None
        cautions.of_no_episodes(scope, stored, x_range, ended_in, filtered=filtered, completed=completed)
    return frame


def step_buckets(
    scope: Scope,
    run: str,
    environments: Environments,
    series: Series,
    at: Episode | RLStep | None,
    buckets_count: int,
    include_timestamps: bool,
    max_environments: int | None,
) -> pd.DataFrame:
    count, stored = checked_chart_buckets(buckets_count), scope.run(run)
    built = point_rows.episode_or_rl_step(scope, stored, environments, series, at, max_environments)
    frame = bucket_frames.of_environments(scope, built, count, include_timestamps)
    if built.episodes is not None:
        cautions.of_mixed_episodes(scope, stored, built.at)
        cautions.of_steps_shown(scope, at, frame)
    cautions.of_selection(scope, stored, environments, built.series, built.at)
    if frame.empty:
        cautions.of_nothing(scope, stored, built.at, filtered=not built.environments)
    return frame


def aggregate_curves(
    scope: Scope,
    run: str,
    request: aggregate.Request,
    build_lines: curves.BuildLines,
    read_lines: curves.ReadLines = line_frames.read,
) -> pd.DataFrame:
    stored = scope.run(run)

    def read(part: aggregate.Request) -> pd.DataFrame:
        return curves.read(scope, curves.build(scope, stored, part, build_lines), read_lines)

    frame = extending.curve(scope, stored, request, read, of_episodes=build_lines is not aggregate.across_environments)
    if frame.empty:
        cautions.of_nothing(
            scope,
            stored,
            request.x_range,
            filtered=request.filter is not None,
            completed="episodes" in frame.columns,
            series=frame.attrs["series"],
        )
    return frame


def points(scope: Scope, run: str, series: Series, environments: Environments, at: At | None) -> pd.DataFrame:
    stored = scope.run(run)
    query = PointsQuery(scope, stored, series, environments, at)
    if (frame := query.frame()).empty:
        cautions.of_nothing(scope, stored, at, filtered=not query.has_environments)
    return frame


@runs_beside_the_store
def curves_with_gaps(
    reader: Reader, run: str, request: aggregate.Request, *, of_episodes: bool, evaluation: bool
) -> pd.DataFrame:
    """For a chart: an aggregate that counts its `non_finite` points, and is NaN where there were no others."""
    build = across_episodes if of_episodes else aggregate.across_environments
    return reader.answer(
        lambda scope: aggregate_curves(scope, run, request, build, line_frames.read_with_gaps), evaluation=evaluation
    )


def point_chunks(
    reader: Reader, run: str, series: Series, environments: Environments, at: At | None, size: int
) -> Iterator[pd.DataFrame]:
    """Frames of `size` points. The snapshot stays open until the last one is taken."""

    def frames() -> Iterator[pd.DataFrame]:
        with reader.snapshot() as scope:
            query = PointsQuery(scope, scope.run(run), series, environments, at)
            issue_warnings(scope)
            yield pd.DataFrame()
            yield from query.frames(size)

    started = frames()
    next(started)  # runs up to the empty frame, so that bad arguments raise here and not in the caller's loop
    return started
