"""Groups of runs compared on one grid, with bootstrap intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.errors import QueryValueError
from metrana.query import arguments, checks
from metrana.query.catalog import Catalog
from metrana.query.frames import line_frames
from metrana.query.grid import Grid
from metrana.query.scope import Scope, StoredRun
from metrana.query.sql import aggregate, axes
from metrana.query.sql.across_episodes import across_episodes
from metrana.store.records.columns import Floats

RESAMPLES = 2000
_VALUES_AT_A_TIME = 4_000_000


def _interquartile_mean(values: Floats) -> Floats:
    count = values.shape[-1]
    return np.sort(values, axis=-1)[..., count // 4 : count - count // 4].mean(axis=-1)


_STATISTICS: dict[str, Callable[[Floats], Floats]] = {
    "iqm": _interquartile_mean,
    "mean": lambda values: values.mean(axis=-1),
    "median": lambda values: np.median(values, axis=-1),
}


@dataclass(frozen=True)
class Estimate:
    """How the runs' values at one position become a value and an interval."""

    statistic: str
    confidence: float
    min_runs: int | None
    seed: int

    def __post_init__(self) -> None:
        if checks.text(self.statistic, "statistic") not in _STATISTICS:
            raise QueryValueError(f"statistic must be one of {', '.join(_STATISTICS)}, not {self.statistic!r}")
        if not 0 < checks.number(self.confidence, "confidence") < 1:
            raise QueryValueError(f"confidence must be between 0 and 1, not {self.confidence}")
        checks.optional_integer(self.min_runs, "min_runs", 1)
        checks.integer(self.seed, "seed")

    def of(self, curves: list[pd.DataFrame], axis: str) -> pd.DataFrame:
        x = np.unique(np.concatenate([np.empty(0, dtype=np.int64), *(curve.index for curve in curves)]))
        values = np.full((len(x), len(curves)), np.nan)
        for column, curve in enumerate(curves):
            values[np.searchsorted(x, curve.index), column] = curve["avg"]
        counts = np.count_nonzero(~np.isnan(values), axis=1)
        kept = counts >= (self.min_runs or len(curves))
        # Sorting puts the absent runs last, and makes the interval independent of the runs' order.
        values, counts = np.sort(values[kept], axis=1), counts[kept]
        result = np.empty((len(counts), 3))
        with np.errstate(all="ignore"):
            for count in np.unique(counts).tolist():
                result[counts == count] = self._bootstrap(values[counts == count, :count])
        frame = pd.DataFrame(result, columns=["value", "low", "high"], index=pd.Index(x[kept], name=axis))
        frame["runs"] = counts.astype(np.int64)
        frame.attrs["non_finite_points"] = sum(curve.attrs["non_finite_points"] for curve in curves)
        return frame

    def _bootstrap(self, values: Floats) -> Floats:
        """Every position takes the same resamples, so that the band is smooth."""
        statistic, count = _STATISTICS[self.statistic], values.shape[1]
        picks = np.random.default_rng(self.seed).integers(count, size=(RESAMPLES, count))
        tails = [(1 - self.confidence) / 2, (1 + self.confidence) / 2]
        parts = np.array_split(values, min(-(-len(values) * picks.size // _VALUES_AT_A_TIME), len(values)))
        bounds = np.concatenate([np.quantile(statistic(part[:, picks]), tails, axis=1).T for part in parts])
        return np.column_stack([statistic(values), bounds])


def compare(
    scope: Scope, groups: dict[Any, list[StoredRun]], request: aggregate.Request, estimate: Estimate
) -> pd.DataFrame:
    summary, x_range = arguments.summary(request.series), axes.checked_range(request.x_range)
    everyone = dict.fromkeys(run for runs in groups.values() for run in runs)
    low = x_range._ends[0] or 0
    high = max([low, *(request.axis(scope, run).grid.high for run in everyone)])
    shared = replace(request, x_range=type(x_range)(low, high))

    def curve(run: StoredRun) -> pd.DataFrame:
        episodic = all(one.episodic for one in Catalog(scope, [run.id]).match(summary))
        return line_frames.read(
            scope, (across_episodes if episodic else aggregate.across_environments)(scope, run, shared)
        )

    curves, name = {run: curve(run) for run in everyone}, axes.name_of(x_range)
    frame = line_frames.stacked(
        scope, {key: estimate.of([curves[run] for run in runs], name) for key, runs in groups.items()}
    )
    grid = Grid.over(low, high, request.buckets_count, request.bucket_width)
    frame.attrs.update(
        series=summary.render(), grid=grid.describe(), statistic=estimate.statistic, confidence=estimate.confidence
    )
    return frame
