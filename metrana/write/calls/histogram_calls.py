"""`log_histogram`. The values are sorted into bins before the writer's lock is taken."""

import numpy as np

from metrana.model.arrays import Floats
from metrana.model.errors import MetranaValidationError
from metrana.model.histograms import MAX_BINS, Bins, Histogram, histogram_of_bins, histogram_of_values
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.histograms import HistogramRow, Histograms
from metrana.write.calls.arrays import to_numpy
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import as_position, as_timestamps, check_labels, check_name, refuse


def checked_histogram(values: object, edges: object, counts: object, stats: object) -> Histogram:
    if values is not None and edges is None and counts is None and stats is None:
        return histogram_of_values(_real_numbers("values", values))
    if values is not None or edges is None or counts is None:
        raise MetranaValidationError("log_histogram takes either values, or edges and counts")
    limits, weights = _real_numbers("edges", edges), _real_numbers("counts", counts)
    if weights.ndim != 1 or limits.shape != (len(weights) + 1,):
        raise MetranaValidationError(
            f"edges has shape {list(limits.shape)} and counts {list(weights.shape)}; they must be [n + 1] and [n]"
        )
    if not ((weights >= 0) & (weights <= MAX_POSITION)).all():
        raise refuse("counts", "numbers from 0 to 2**53", counts)
    sums = None
    if stats is not None:
        given = _real_numbers("stats", stats).astype(np.float64)
        if given.shape != (4,) or (given[0] > given[1] and weights.any()):
            raise refuse("stats", "the values' (minimum, maximum, sum, sum of squares)", stats)
        limits, sums = np.fmin(np.fmax(limits.astype(np.float64), given[0]), given[1]), tuple(given[2:].tolist())
    return histogram_of_bins(_filled_bins(limits.astype(np.float64), weights.astype(np.float64)), sums)


def _filled_bins(edges: Floats, counts: Floats) -> Bins:
    bins = Bins(*(column[counts > 0] for column in (edges[:-1], edges[1:], counts)))
    if not ((edges[:-1] <= edges[1:]).all() and np.isfinite(bins).all()):
        raise refuse("edges", "in rising order, and finite around every bin that holds something", edges)
    if len(bins.counts) > MAX_BINS:
        raise MetranaValidationError(
            f"counts has {len(bins.counts):,} bins that are not empty; the limit is {MAX_BINS:,}"
        )
    return bins


def _real_numbers(argument: str, given: object) -> np.ndarray:
    if (array := to_numpy(argument, given)).dtype.kind not in "fiub":
        raise refuse(argument, "real numbers, in a rectangular array", given)
    return array


def log_histogram(
    calls: Calls,
    name: object,
    histogram: Histogram,
    step: object,
    labels: object,
    evaluation: object,
    timestamp: object,
) -> None:
    identity = SeriesIdentity(check_name("name", name), Scale.ML_STEP, check_labels(labels, evaluation))
    position, logged_at = None if step is None else as_position("step", step), calls.now()
    time = (logged_at - calls.clock_offset) // 1000 if timestamp is None else as_timestamps(timestamp)
    if not isinstance(time, int):
        raise refuse("timestamp", "one time", timestamp)
    place = identity.metric, position, identity.labels_json, calls.highest_rl_step, time, logged_at
    row = HistogramRow._make([*place, *histogram])
    calls.add([(Histograms, row.weight, row)])
