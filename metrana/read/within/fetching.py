"""Reading one episode's steps, results, traces, text and video, for `fetch_episode`."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import (
    Advice,
    MissingTracesWarning,
    MixedEvaluationWarning,
    NoMatchingSeriesWarning,
    QueryNotFoundError,
    suggest,
)
from metrana.model.limits import MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.model.video import Video
from metrana.read import checks, listings
from metrana.read.catalog import Catalog
from metrana.read.frames import dtypes
from metrana.read.scope import Scope
from metrana.read.sql import envs, run_series
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.read.within.fetched import FetchedEpisode
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import whole
from metrana.store.points import Points
from metrana.store.segments.reading import decode
from metrana.store.summaries.reading import read_layouts, read_summaries
from metrana.store.traces import trace_reading
from metrana.store.traces.trace_packing import DamagedTraceError
from metrana.store.traces.trace_reading import MAX_FETCHED_BYTES, EpisodeKey, StoredTraces, StoredVideo

_Item = TypeVar("_Item")
_MOST_NAMED = 3  # cut traces in one message
_STATISTICS = ("min", "max", "mean", "std", "at_bound")
_ALL_STEPS = (0, MAX_POSITION)


def checked_steps(steps: object) -> tuple[int, int]:
    low, high = run_series.checked_ends(steps, "steps")
    return low or 0, MAX_POSITION if high is None else high


class EpisodeReader:
    """Finds an episode, and reads its parts. With no `evaluation`, it is of whichever kind there is."""

    def __init__(self, scope: Scope, run: object, environment: object, episode: object, evaluation: object) -> None:
        if evaluation is not None and not isinstance(evaluation, bool | np.bool_):
            raise checks.wrong_type("evaluation", "True, False or None", evaluation)
        scope.evaluation = None if evaluation is None else bool(evaluation)
        self.scope = scope
        self.run = scope.run(run)
        self.missing_traces: str | None = None  # set by `traces`
        self.environment = checks.text(environment, "environment")
        self._episode = checks.integer(episode, "episode")
        (self._environment_id,) = envs.select(scope, self.run, self.environment, None)

    @cached_property
    def key(self) -> EpisodeKey:
        scope, place = self.scope, (self._environment_id, self._episode)
        kinds = trace_reading.kinds_with_content(scope.connection, *place)
        if scope.evaluation not in kinds:
            kinds |= {evaluation for evaluation, _, _ in self._series}
        if not kinds or scope.evaluation not in (None, *kinds):
            raise self._not_found()
        if scope.evaluation is None and len(kinds) > 1:
            scope.warn(
                MixedEvaluationWarning,
                f"{self.environment!r} has an episode {self._episode} in training, which this is, and in evaluation.",
                Advice("Pass evaluation=True for the other.", "Use --evaluation for the other."),
            )
        scope.evaluation = min(kinds) if scope.evaluation is None else scope.evaluation
        return EpisodeKey(*place, scope.evaluation)

    def step_points(self) -> dict[str, Points]:
        return self._points_at(Scale.ENVIRONMENT_STEP)

    def steps(self) -> pd.DataFrame:
        columns = {name: pd.Series(points.value, index=points.env_step) for name, points in self.step_points().items()}
        frame = pd.DataFrame(columns, index=None if columns else pd.Index([], dtype=np.int64))
        return frame.sort_index().rename_axis("env_step")

    def results(self) -> dict[str, float]:
        return {name: float(points.value[0]) for name, points in self._points_at(Scale.EPISODE).items()}

    def summaries(self) -> pd.DataFrame:
        """A row for each component. A statistic that its kind does not have is NaN."""
        place = np.array([self.key.environment_id]), np.array([self.key.episode])
        names: list[str] = []
        columns: dict[str, list[float]] = {statistic: [] for statistic in _STATISTICS}
        for stored in read_layouts(self.scope.connection, [self.run.id]):
            labels = dict((layout := stored.layout).labels)
            if (labels.pop(EVALUATION_LABEL, None) is not None) != self.key.evaluation:
                continue
            values, (is_present,) = read_summaries(self.scope.connection, stored, *place)
            if is_present:
                names += [SeriesIdentity.of(name, Scale.EPISODE, labels).key for name in layout.components]
                for statistic, column in columns.items():
                    column += values[statistic][0].tolist() if statistic in values else [np.nan] * layout.width
        index = pd.Index(dtypes.texts(names), name="component")
        return pd.DataFrame({name: dtypes.floats(column) for name, column in columns.items()}, index=index)

    def attributes(self) -> dict[str, Any]:
        return listings.attributes_at(self.scope, self.key.environment_id, self.key.episode, None)

    def traces(
        self, wanted: bool | Iterable[str], between: tuple[int, int] | None = None, most_bytes: int = MAX_FETCHED_BYTES
    ) -> StoredTraces:
        """`wanted` says which have their values read: all, none, or those of some names, with or without labels."""
        key, names = self.key, set() if isinstance(wanted, bool) else set(checks.texts(wanted, "each of traces"))

        def is_wanted(name: str) -> bool:
            return wanted is True or name in names or name.partition("{")[0] in names

        stored = trace_reading.read_traces(self.scope.connection, key, is_wanted, between or _ALL_STEPS, most_bytes)
        known = {*stored.fields, *(name.partition("{")[0] for name in stored.fields)}
        for name in sorted(names - known) if known else ():
            where = "" if between in (None, _ALL_STEPS) else " at those steps"
            self.scope.warn(NoMatchingSeriesWarning, f"the episode has no trace {name!r}{where}.{suggest(name, known)}")
        if between is None and (missing := self._missing_traces(stored, is_wanted if names else None)):
            self.missing_traces, advice = missing
            self.scope.warn(MissingTracesWarning, f"{self.missing_traces} {advice}".rstrip())
        return stored

    def texts(self) -> list[tuple[str, int | None, str]]:
        return trace_reading.read_texts(self.scope.connection, self.key)

    def videos(self) -> list[StoredVideo]:
        return list(trace_reading.list_videos(self.scope.connection, self.key))

    @cached_property
    def _series(self) -> list[tuple[bool, SeriesIdentity, Points]]:
        """Each series with a point in the episode: whether it is of evaluation, its name without that, its points."""
        scope = self.scope
        series = {one.id: one for one in Catalog(scope, [self.run.id]).everything() if one.episodic}
        if not series:
            return []
        target = sa.select(whole(self._environment_id).label("environment_key"), whole(self._episode).label("episode"))
        rows = stored_rows(scope.dialect, list(series.values()), Window(targets=target.subquery()))
        points = decode(scope.rows(sa.select(rows)), scope.dialect.name)
        points = points.take(points.episode == self._episode)
        points = points.take(np.lexsort((points.env_step, points.series_id)))
        ids, starts = np.unique(points.series_id, return_index=True)
        listed = []
        for id_, start, end in zip(ids.tolist(), starts, [*starts[1:], None], strict=False):
            labels, identity = series[id_].labels, series[id_].identity
            evaluation = labels.pop(EVALUATION_LABEL, None) is not None
            listed.append((evaluation, SeriesIdentity.of(*identity[:2], labels), points.take(slice(start, end))))
        return sorted(listed, key=lambda item: item[1].key)

    def _missing_traces(self, stored: StoredTraces, is_wanted: Callable[[str], bool] | None) -> tuple[str, str] | None:
        """What the reader should know, and what to do about it."""
        if cut := sorted(filter(is_wanted, stored.cut & stored.fields.keys())):
            return _cut_message(cut, stored), 'Keep(open_mb=) gives them more; keep="all" cuts none.'
        if not stored.fields:
            if not trace_reading.run_has_traces(self.scope.connection, self.run.id, self.key.evaluation):
                return None
            if self.results():
                cause = "were not kept, or none was recorded for it. A large run keeps those of only a few episodes."
            else:
                cause = "are not in the store. It has no results, and traces are as a rule stored when an episode ends."
            return f"The episode's traces {cause}", "has(trace) finds the episodes that have them."
        first = min(int(steps[0]) for steps in stored.env_steps.values())
        last = max(int(steps[-1]) for steps in stored.env_steps.values())
        logged = [points.env_step for points in self.step_points().values()]
        if not stored.cut and any(steps[0] < first for steps in logged):
            return f"The episode's traces begin only at step {first}.", ""
        if not self.results() and any(steps[-1] > last for steps in logged):
            return f"The episode's traces stop at step {last}. The rest are stored when it ends or its run closes.", ""
        return None

    def _points_at(self, scale: Scale) -> dict[str, Points]:
        kind = self.key.evaluation
        return {name.key: points for of, name, points in self._series if of == kind and name.scale is scale}

    def _not_found(self) -> QueryNotFoundError:
        kind = {None: "", True: "evaluation ", False: "training "}[self.scope.evaluation]
        c = tables.environments.c
        (latest,) = self.scope.values(sa.select(c.latest_episode).where(c.id == self._environment_id))
        hint = "" if latest is None else f" Its latest episode is {latest}."
        return QueryNotFoundError(
            f"no {kind}episode {self._episode} in environment {self.environment!r} of run {self.run.name!r}.{hint}"
        )


def fetch_episode(
    reader: EpisodeReader, traces: bool | Iterable[str], steps: object, with_videos: bool
) -> FetchedEpisode:
    key, (first, last) = reader.key, checked_steps(steps)

    def is_wanted(env_step: int | None) -> bool:
        return env_step is None or first <= env_step <= last

    stored = StoredTraces() if traces is False else reader.traces(traces, None if steps is None else (first, last))
    frame = reader.steps().loc[first:last]
    logged = {name: points.env_step for name, points in reader.step_points().items()}
    logged = {name: at[(first <= at) & (at <= last)] for name, at in logged.items()}
    traced_steps = {name: stored.env_steps[name] for name in stored.arrays}
    videos = (
        (one.name, one.env_step, Video(one.read(reader.scope.connection), one.container, one.fps, one.frames))
        for one in reader.videos()
        if with_videos and is_wanted(one.env_step)
    )
    return FetchedEpisode(
        run=reader.run.name,
        environment=reader.environment,
        episode=key.episode,
        evaluation=key.evaluation,
        steps=frame,
        sparse_steps={name: at for name, at in logged.items() if len(at) < len(frame)},
        results=reader.results(),
        attributes=reader.attributes(),
        summaries=reader.summaries(),
        traces=stored.arrays,
        first_traced_step=min((int(steps[0]) for steps in traced_steps.values()), default=None),
        traced_steps=traced_steps,
        missing_traces=reader.missing_traces,
        final=stored.final,
        texts=_by_name(text for text in reader.texts() if is_wanted(text[1])),
        videos=_by_name(videos),
        reset_state=_parsed(stored.reset_state),
    )


def _cut_message(names: list[str], stored: StoredTraces) -> str:
    def described(name: str) -> str:
        steps = stored.env_steps[name]
        return f"{name!r} ({len(steps):,} steps are left, between {steps[0]} and {steps[-1]})"

    listed = ", ".join(map(described, names[:_MOST_NAMED]))
    others = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"Running episodes were short of memory, so this one's traces were cut: {listed}{others}."


def _by_name(items: Iterable[tuple[str, int | None, _Item]]) -> dict[str, _Item | dict[int | None, _Item]]:
    by_step: dict[str, dict[int | None, _Item]] = {}
    for name, env_step, item in items:
        by_step.setdefault(name, {})[env_step] = item
    return {name: steps[None] if steps.keys() == {None} else steps for name, steps in by_step.items()}


def _parsed(reset_state: str | None) -> dict[str, Any] | None:
    try:
        return None if reset_state is None else dict(json.loads(reset_state))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedTraceError(f"the episode's stored reset is damaged: {error}") from error
