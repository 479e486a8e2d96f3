"""NaN and infinite points, those of traces and summaries included: all of them, or the first of each series."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.catalog import RUN_SCALES, Catalog, result_keys
from metrana.read.frames import dtypes, point_frames
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info
from metrana.read.sql.point_rows import stored_rows
from metrana.read.sql.windows import Window
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids, is_finite
from metrana.store.summaries.reading import read_layouts, read_non_finite

# The environment, episode, env step, RL step, time, name and value; among the first points, then the series' own step.
_Row = tuple[Any, ...]


def non_finite_with_traces(scope: Scope, run: StoredRun, series: object, max_rows: int | None) -> pd.DataFrame:
    """The series' rows, and one for each component that was the first of its trace to fail in an episode.

    Within an RL step the traces come first, since they tend to hold the cause.
    """
    points = point_frames.non_finite(scope, run, series, max_rows)
    if series is not None:
        return points
    rows = _by_component(scope, _faults(scope, run).limit(max_rows))
    rows += _of_summaries(scope, run, max_rows)
    if not rows:
        return points
    environment, episode, env_step, rl_step, timestamp, name, value = zip(*rows, strict=True)
    present = np.zeros(len(rows), dtype=bool)
    faults = pd.DataFrame(
        {
            "environment_id": dtypes.texts(environment),
            "series": dtypes.texts(name),
            "episode": dtypes.optional_ints(episode, present),
            "env_step": dtypes.optional_ints([at or 0 for at in env_step], [at is None for at in env_step]),
            "rl_step": np.array(rl_step, dtype=np.int64),
            "timestamp": dtypes.times(timestamp),
            "value": dtypes.floats(value),
        }
    )
    both = pd.concat([faults, points]) if len(points) else faults
    return both.sort_values("rl_step", kind="stable")[:max_rows].reset_index(drop=True)


def first_non_finite(scope: Scope, run: StoredRun, max_rows: int | None) -> pd.DataFrame:
    """The first point of each series, and of each trace, so that one that fails everywhere hides no other."""
    # An episode's result comes after its steps.
    of_environments = sorted(_first_of_environment_series(scope, run), key=lambda row: pd.isna(row[2]))
    of_series = [*of_environments, *_first_of_run_series(scope, run)]
    by_trace: dict[str, _Row] = {}
    for row in sorted([*_first_of_traces(scope, run), *_of_summaries(scope, run, 1)], key=lambda row: row[3:5]):
        by_trace.setdefault(re.sub(r"\[[\d, ]+\](?=\{|$)", "", row[5]), (*row, None))
    # As in `find_non_finite`, within an RL step the traces come first.
    rows = sorted([*by_trace.values(), *of_series], key=lambda row: row[3])
    environment, episode, env_step, rl_step, timestamp, name, value, step = dtypes.transposed(rows[:max_rows], 8)
    frame = pd.DataFrame(
        {
            "series": dtypes.texts(name),
            "value": dtypes.floats(value),
            "rl_step": pd.array([at if at >= 0 else None for at in rl_step], dtype="Int64"),
            "environment_id": dtypes.texts(environment),
            "episode": pd.array(episode, dtype="Int64"),
            "env_step": pd.array(env_step, dtype="Int64"),
            "step": pd.array(step, dtype="Int64"),
            "timestamp": dtypes.times(timestamp),
        }
    )
    frame.attrs["total_count"] = len(rows)
    return frame


def _first_of_environment_series(scope: Scope, run: StoredRun) -> Iterator[_Row]:
    series = Catalog(scope, [run.id]).everything()
    keys, c = result_keys(series), stored_rows(scope.dialect, series, Window(), non_finite=True).c
    broken = set(scope.values(sa.select(c.series_id).distinct()))
    for one in (one for one in series if one.id in broken):
        for row in point_frames.non_finite_among(scope, run, [one], 1).itertuples():
            place = row.environment_id, row.episode, row.env_step, row.rl_step
            yield *place, row.timestamp.value // 1_000_000, keys[one.id], row.value, None


def _first_of_run_series(scope: Scope, run: StoredRun) -> Iterator[_Row]:
    """Their own steps may count anything, such as frames, so each is placed at the RL step of its logging."""
    series, c = {one.id: one for one in Catalog(scope, [run.id], RUN_SCALES).everything()}, tables.run_points.c
    is_broken = among_ids(c.series_id, series), c.value.is_(None) | ~is_finite(c.value)
    has_rl_steps = info.read(scope, run).latest_rl_step is not None
    firsts = scope.rows(sa.select(c.series_id, sa.func.min(c.step)).where(*is_broken).group_by(c.series_id))
    for series_id, step in sorted(firsts, key=lambda row: (row[1], series[row[0]].identity)):
        point = sa.select(c.rl_step, c.timestamp, c.value).where(c.series_id == series_id, c.step == step)
        ((rl_step, timestamp, value),) = scope.rows(point)
        yield None, None, None, rl_step if has_rl_steps else -1, timestamp, series[series_id].identity.key, value, step


def _first_of_traces(scope: Scope, run: StoredRun) -> Iterator[_Row]:
    c, faults = tables.trace_faults.c, _faults(scope, run)
    for trace in scope.rows(faults.with_only_columns(c.metric, c.labels, c.evaluation).order_by(None).distinct()):
        same = c.metric == trace.metric, c.labels == trace.labels, c.evaluation == trace.evaluation
        yield from _by_component(scope, faults.where(*same).limit(1))


def _faults(scope: Scope, run: StoredRun) -> sa.Select[Any]:
    c, environments = tables.trace_faults.c, tables.environments.c
    place = environments.name, c.episode, c.env_step, c.rl_step, c.timestamp
    statement = sa.select(*place, c.metric, c.labels, c.evaluation, c.components).where(
        environments.run_id == run.id, c.environment_id == environments.id
    )
    if scope.evaluation is not None:
        statement = statement.where(c.evaluation == int(scope.evaluation))
    return statement.order_by(c.rl_step, c.timestamp, *place[:3], c.metric, c.labels)


def _by_component(scope: Scope, faults: sa.Select[Any]) -> list[_Row]:
    return [
        (*where, _name(metric + index, labels, evaluation), float(value))
        for *where, metric, labels, evaluation, components in scope.rows(faults)
        for index, value in json.loads(components).items()
    ]


def _of_summaries(scope: Scope, run: StoredRun, max_rows: int | None) -> list[_Row]:
    """For what was summarised and not traced. A summary does not know the step within its episode."""
    rows, c, faults = [], tables.environments.c, tables.trace_faults.c
    for stored in read_layouts(scope.connection, [run.id]):
        layout, is_evaluation = stored.layout, EVALUATION_LABEL in dict(stored.layout.labels)
        if scope.evaluation in (None, is_evaluation) and (bad := read_non_finite(scope.connection, stored, max_rows)):
            ids = {one.environment_id for one in bad}
            names = dict(scope.rows(sa.select(c.id, c.name).where(among_ids(c.id, ids))))
            of_name = faults.metric == layout.name, faults.evaluation == int(is_evaluation)
            with_fault = sa.select(faults.environment_id, faults.episode).where(among_ids(faults.environment_id, ids))
            traced = set(map(tuple, scope.rows(with_fault.where(*of_name))))
            rows += [
                (
                    names[one.environment_id],
                    one.episode,
                    None,
                    one.rl_step,
                    one.timestamp,
                    layout.identity(name).key,
                    value,
                )
                for one in bad
                if one[:2] not in traced
                for name, value in one.components.items()
            ]
    return rows


def _name(component: str, labels_json: str, evaluation: int) -> str:
    labels = {**json.loads(labels_json), EVALUATION_LABEL: "true" if evaluation else "false"}
    return SeriesIdentity.of(component, Scale.ENVIRONMENT_STEP, labels).key
