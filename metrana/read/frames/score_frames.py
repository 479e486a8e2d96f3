"""One score for each group of runs, with an interval."""

import math

import numpy as np
import pandas as pd

from metrana.model.errors import QueryValueError, UnevenRunsWarning
from metrana.read import arguments
from metrana.read.catalog import RUN_SCALES, Catalog
from metrana.read.frames import dtypes
from metrana.read.frames.bootstrap import Estimate
from metrana.read.rendering import some_names
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import scores


def compare(scope: Scope, groups: RunGroups, series: object, estimate: Estimate) -> pd.DataFrame:
    selector = arguments.selector(series, "series")
    summary = selector._summary(selector.function if isinstance(selector, SeriesSummary) else "final")
    if not summary._score:
        raise QueryValueError(f"a score is final or best, not {summary.function}: {summary._query().render()}:final")
    matched = Catalog(scope, [run.id for run in groups.everyone], RUN_SCALES, ranks_runs=True).match(summary)
    rows = {row.run_id: row for row in scope.rows(scores.build(scope.dialect, matched))}
    table = np.full((len(groups.members), max(map(len, groups.members.values()), default=0)), np.nan)
    for place, (key, runs) in enumerate(groups.members.items()):
        scored = {run.name: rows[run.id] for run in runs if run.id in rows}
        scored = {name: row for name, row in scored.items() if getattr(row, summary.function.value) is not None}
        table[place, : len(scored)] = [getattr(row, summary.function.value) for row in scored.values()]
        if matched:
            ends = {name: row.last_step for name, row in scored.items()}
            _warn_of_uneven_runs(scope, groups.name(key), [run.name for run in runs], ends)
    estimates, counts = estimate.of(table)
    estimates[counts == 1, 1:] = np.nan  # one run has no interval, rather than one of no width
    levels = groups.index([1] * len(table))
    frame = dtypes.assemble(
        [*estimates.T, counts, dtypes.texts([_as_text(*row) for row in estimates.tolist()])],
        ["value", "low", "high", "runs", "text"],
        levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels),
    )
    scope.report_non_finite(frame, sum(row.skipped for row in rows.values()))
    frame.attrs.update(series=summary.render(), statistic=estimate.statistic, confidence=estimate.confidence)
    return frame


def _warn_of_uneven_runs(scope: Scope, group: str, names: list[str], ends: dict[str, int]) -> None:
    if absent := [name for name in names if name not in ends]:
        message = f"the score of the group {group} leaves out {some_names(absent)}, with no finite value to score"
        scope.warn(UnevenRunsWarning, message)
    longest = max(ends.values(), default=0)
    if short := [name for name, end in ends.items() if end < longest * (1 - 1 / scores.PARTS)]:
        message = (
            f"the score of the group {group} counts {some_names(short)}, which stopped well before step {longest:,}"
        )
        scope.warn(UnevenRunsWarning, message)


def _as_text(value: float, low: float, high: float) -> str | None:
    """Rounded so that the interval's width has two digits."""
    if math.isnan(value):
        return None
    if not 0 < high - low < math.inf:
        return f"{value:.4g}" if math.isnan(low) else f"{value:.4g} [{low:.4g}, {high:.4g}]"
    digits = max(1 - math.floor(math.log10(high - low)), 0)
    return f"{value:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
