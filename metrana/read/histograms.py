"""A run's histograms: their names, and those of one name merged into buckets of steps."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Floats
from metrana.model.errors import QueryNotFoundError, QueryValueError, suggest
from metrana.model.histograms import GRID_BINS, Bins, grid_edges, pooled_moments
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read import checks
from metrana.read.frames import dtypes
from metrana.read.grid import Grid, checked_chart_buckets
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql.run_series import checked_ends
from metrana.store.databases.bulk import in_batches
from metrana.store.public_tables import histograms

_QUANTILES = {"p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}
_TALLIES = ("histograms", "nan", "inf", "neg_inf")
_STATISTICS = ("count", "min", "max", "mean", "std", *_QUANTILES)
_MOST_EDGES = 1001
# Histograms that are unpacked together, and the bins that a bucket keeps for its quantiles from one such batch to the
# next. More would take more memory, and make those quantiles a little more exact.
_BATCH_ROWS = 100
_KEPT_BINS = 5000


def list_histograms(scope: Scope, run: StoredRun) -> pd.DataFrame:
    c = histograms.c
    totals = sa.func.count(), sa.func.min(c.step), sa.func.max(c.step), sa.func.sum(c.nan + c.inf + c.neg_inf)
    statement = sa.select(c.metric, c.labels, *totals).where(c.run_id == run.id).group_by(c.metric, c.labels)
    rows = [
        (name, json.loads(labels), *rest)
        for name, labels, *rest in scope.rows(statement.order_by(*c["metric", "labels"]))
    ]
    rows = [row for row in rows if scope.evaluation in (None, EVALUATION_LABEL in row[1])]
    names, labels, *numbers = dtypes.transposed(rows, 6)
    columns = zip(("histograms", "first_step", "last_step", "non_finite"), numbers, strict=True)
    return pd.DataFrame(
        {
            "name": dtypes.texts(names),
            "labels": pd.Series(labels, dtype=object),
            **{name: np.array(column, dtype=np.int64) for name, column in columns},
        }
    )


def fetch_histograms(
    scope: Scope, run: StoredRun, name: object, labels: object, x_range: object, buckets_count: object, bins: object
) -> pd.DataFrame:
    c, metric, (first, last) = histograms.c, checks.text(name, "name"), checked_ends(x_range)
    matched = _matching_series(scope, run, metric, labels)
    chosen = [c.run_id == run.id, c.metric == metric, c.digest.in_([one.digest for one in matched])]
    chosen += [*([] if first is None else [c.step >= first]), *([] if last is None else [c.step <= last])]
    extent = sa.select(sa.func.min(c.step), sa.func.max(c.step), sa.func.min(c.low), sa.func.max(c.high))
    ((first, last, low, high),) = scope.rows(extent.where(*chosen))
    grid, edges = Grid.over(first or 0, last or 0, checked_chart_buckets(buckets_count)), _edges(bins, low, high)
    columns = (
        grid.label(c.step).label("bucket"),
        *c["nan", "inf", "neg_inf", "size", "low", "high", "mean", "std", "data"],
    )
    stored = in_batches(scope.connection, sa.select(*columns).where(*chosen).order_by(c.step, c.digest), _BATCH_ROWS)
    buckets = itertools.groupby(itertools.chain.from_iterable(stored), key=lambda row: row.bucket)
    steps, tallies, statistics, counts = dtypes.transposed([(step, *_merged(rows, edges)) for step, rows in buckets], 4)
    index = pd.Index(steps, dtype=np.int64, name="step")
    frame = pd.DataFrame(np.reshape(statistics, (-1, len(_STATISTICS))), index, list(_STATISTICS))
    frame[list(_TALLIES)] = np.array(tallies, dtype=np.int64).reshape(-1, len(_TALLIES))
    frame["counts"] = pd.Series([one.tolist() for one in counts], index, dtype=object)
    frame.attrs.update(name=metric, series=[one.key for one in matched], edges=edges.tolist(), grid=grid.describe())
    return frame


def _matching_series(scope: Scope, run: StoredRun, metric: str, labels: object) -> list[SeriesIdentity]:
    if labels is not None and not isinstance(labels, Mapping):
        raise checks.wrong_type("labels", "a mapping", labels)
    given = (labels or {}).items()
    wanted = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in given}
    is_evaluation = wanted.pop(EVALUATION_LABEL, "true" if scope.evaluation else "false") == "true"
    c = histograms.c
    stored = scope.values(sa.select(c.labels).where(c.run_id == run.id, c.metric == metric).distinct())
    namesakes = sorted(SeriesIdentity.from_row(metric, Scale.ML_STEP, text) for text in stored)
    of_kind = (one for one in namesakes if (EVALUATION_LABEL in dict(one.labels)) == is_evaluation)
    if matched := [one for one in of_kind if wanted.items() <= set(one.labels)]:
        return matched
    if namesakes:
        keys = ", ".join(one.key for one in namesakes[:5])
        raise QueryNotFoundError(f"no histogram {metric!r} has those labels and that evaluation. There is {keys}.")
    names = scope.values(sa.select(c.metric).where(c.run_id == run.id).distinct())
    raise QueryNotFoundError(f"the run {run.name!r} has no histogram {metric!r}.{suggest(metric, names)}")


def _edges(bins: object, low: float | None, high: float | None) -> Floats:
    if not isinstance(bins, Iterable):
        return grid_edges(low or 0.0, high or 0.0, checks.integer(bins, "bins", 4, GRID_BINS))
    edges = np.array([checks.number(edge, "each edge") for edge in itertools.islice(bins, _MOST_EDGES + 1)], float)
    if not (2 <= len(edges) <= _MOST_EDGES and np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()):
        raise QueryValueError(f"bins must be a number, or 2 to {_MOST_EDGES:,} finite edges in rising order")
    return edges


def _merged(rows: Iterable[sa.Row[Any]], edges: Floats) -> tuple[list[int], list[float], Floats]:
    """One bucket's `_TALLIES`, its `_STATISTICS` and its counts between the edges, in bounded memory."""
    tallies, counts, remaining = np.zeros(len(_TALLIES), np.int64), np.zeros(len(edges) - 1), iter(rows)
    pooled: list[tuple[float, ...]] = []  # the size, low, high, mean and std so far
    kept: list[Bins] = []
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        tallies += np.sum([(1, row.nan, row.inf, row.neg_inf) for row in batch], axis=0)
        if filled := [row for row in batch if row.size]:
            size, low, high, mean, std = np.array([*pooled, *(row[4:9] for row in filled)]).T
            pooled = [(size.sum(), low.min(), high.max(), *pooled_moments(mean, std, size))]
            bins = Bins.joined([Bins.unpack(row.data) for row in filled])
            counts += bins.counts_between(edges)
            kept = [Bins.joined([*(earlier.thinned(_KEPT_BINS) for earlier in kept), bins])]
    if not kept:
        return tallies.tolist(), [0.0, *[np.nan] * (len(_STATISTICS) - 1)], counts
    return tallies.tolist(), [*pooled[0], *kept[0].quantiles(np.array([*_QUANTILES.values()]))], counts
