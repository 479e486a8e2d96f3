"""From chunks of points to the store's batches."""

import numpy as np
from numpy.typing import NDArray

from metrana.model.clock import now_micros
from metrana.store.records.batch import Batch
from metrana.store.records.columns import Points
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.names import SERIES_SHIFT, NamedPoints
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.transfer.chunks import ABSENT, Chunk, Codebook


def is_stepwise(chunk: Chunk) -> NDArray[np.bool_]:
    """Which points are at the scale of environment steps."""
    return (chunk["environment"] != ABSENT) & (chunk["step"] != ABSENT)


def as_batch(chunk: Chunk, catalog: Codebook) -> Batch:
    """The points of each series and environment must be in order."""
    series, environments = [key.identity for key in catalog.series.keys], catalog.environments.keys
    run_level, stepwise = chunk["environment"] == ABSENT, is_stepwise(chunk)
    codes = np.where(run_level, chunk["series"], chunk["series"] << SERIES_SHIFT | chunk["environment"])
    step = np.maximum(chunk["step"], 0)
    points = Points(codes, chunk["episode"], step, chunk["rl_step"], chunk["timestamp"], chunk["value"])
    own = points.take(run_level)
    logged_at = np.full(len(own.value), now_micros())
    return Batch(
        StepPoints(NamedPoints(series, environments, points.take(stepwise))),
        EpisodePoints.of_points(NamedPoints(series, environments, points.take(~stepwise & ~run_level))),
        RunPoints(series, RunColumns(own.environment, own.env_step, own.rl_step, own.timestamp, logged_at, own.value)),
    )
