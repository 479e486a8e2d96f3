"""The rows of `find_non_finite` that come from traces and from summaries."""

import json
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.frames import dtypes, point_frames
from metrana.read.scope import Scope, StoredRun
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids
from metrana.store.summaries.reading import read_layouts, read_non_finite


def non_finite_with_traces(scope: Scope, run: StoredRun, series: object, max_rows: int | None) -> pd.DataFrame:
    """The series' rows, and one for each component that was the first of its trace to fail in an episode.

    Within an RL step the traces come first, since they tend to hold the cause.
    """
    points = point_frames.non_finite(scope, run, series, max_rows)
    if series is not None:
        return points
    c, environments = tables.trace_faults.c, tables.environments.c
    place = environments.name, c.episode, c.env_step, c.rl_step, c.timestamp
    statement = sa.select(*place, c.metric, c.labels, c.evaluation, c.components).where(
        environments.run_id == run.id, c.environment_id == environments.id
    )
    if scope.evaluation is not None:
        statement = statement.where(c.evaluation == int(scope.evaluation))
    statement = statement.order_by(c.rl_step, c.timestamp, *place[:3], c.metric, c.labels).limit(max_rows)
    rows = [
        (*where, _name(metric + index, labels, evaluation), float(value))
        for *where, metric, labels, evaluation, components in scope.rows(statement)
        for index, value in json.loads(components).items()
    ]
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


def _of_summaries(scope: Scope, run: StoredRun, max_rows: int | None) -> list[tuple[Any, ...]]:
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
