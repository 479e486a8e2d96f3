"""The traces' share of `find_non_finite`."""

import json

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.frames import dtypes, point_frames
from metrana.read.scope import Scope, StoredRun
from metrana.store import tables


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
    if not rows:
        return points
    environment, episode, env_step, rl_step, timestamp, name, value = zip(*rows, strict=True)
    present = np.zeros(len(rows), dtype=bool)
    faults = pd.DataFrame(
        {
            "environment_id": dtypes.texts(environment),
            "series": dtypes.texts(name),
            "episode": dtypes.optional_ints(episode, present),
            "env_step": dtypes.optional_ints(env_step, present),
            "rl_step": np.array(rl_step, dtype=np.int64),
            "timestamp": dtypes.times(timestamp),
            "value": dtypes.floats(value),
        }
    )
    both = pd.concat([faults, points]) if len(points) else faults
    return both.sort_values("rl_step", kind="stable")[:max_rows].reset_index(drop=True)


def _name(component: str, labels_json: str, evaluation: int) -> str:
    labels = {**json.loads(labels_json), EVALUATION_LABEL: "true" if evaluation else "false"}
    return SeriesIdentity.of(component, Scale.ENVIRONMENT_STEP, labels).key
