"""From chunks of points to the store's batches."""

import numpy as np
from numpy.typing import NDArray

from metrana.store.records.batch import Batch, RunPoints, now_micros
from metrana.store.records.columns import Points
from metrana.transfer.points import ABSENT, Catalog, Chunk, starts_of_groups


def is_stepwise(chunk: Chunk) -> NDArray[np.bool_]:
    """Which points are at the scale of environment steps."""
    return (chunk["environment"] != ABSENT) & (chunk["step"] != ABSENT)


def as_batch(chunk: Chunk, catalog: Catalog) -> Batch:
    """The points of each series and environment must stand together, in order."""
    starts = starts_of_groups(chunk["series"], chunk["environment"])
    stream = np.cumsum(starts) - 1
    batch = Batch()
    for key, (series, environment) in enumerate(chunk[["series", "environment"]][starts].tolist()):
        identity = catalog.series.keys[series].identity
        if environment == ABSENT:
            batch.run_series[key] = identity
        else:
            batch.streams[key] = (identity, catalog.environments.keys[environment])
    run_level, stepwise = chunk["environment"] == ABSENT, is_stepwise(chunk)
    step = np.maximum(chunk["step"], 0)
    points = Points(stream, chunk["episode"], step, chunk["rl_step"], chunk["timestamp"], chunk["value"])
    batch.steps, batch.episodes = points.take(stepwise), points.take(~stepwise & ~run_level)
    own = points.take(run_level)
    logged_at = np.full(len(own.value), now_micros())
    batch.run_points = RunPoints(own.environment, own.env_step, own.rl_step, own.timestamp, logged_at, own.value)
    return batch
