"""One score for each group of runs, with an interval."""

import math
from collections.abc import Hashable

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import QueryValueError, UnevenRunsWarning
from metrana.read import arguments, checks
from metrana.read.catalog import RUN_SCALES, Catalog
from metrana.read.frames import dtypes
from metrana.read.frames.bootstrap import Estimate
from metrana.read.rendering import some_names
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import scores, step_counts
from metrana.store import public_tables as tables

_ORDERS = ("asc", "desc")


def compare(scope: Scope, groups: RunGroups, series: object, estimate: Estimate, order: object) -> pd.DataFrame:
    selector = arguments.selector(series, "series")
    summary = selector._summary(selector.function if isinstance(selector, SeriesSummary) else "final")
    if not summary._score:
        raise QueryValueError(f"a score is final or best, not {summary.function}: {summary._query().render()}:final")
    if order is not None and checks.text(order, "order") not in _ORDERS:
        raise QueryValueError(f"order must be 'asc' for the lowest score first, 'desc' or None, not {order!r}")
    groups = groups.of_seeds(scope)
    matched = Catalog(scope, [run.id for run in groups.everyone], RUN_SCALES, ranks_runs=True).match(summary)
    rows = scope.rows(scores.build(scope.dialect, matched, [summary.function]))
    scored = {row.run_id: row for row in rows if getattr(row, summary.function.value) is not None}
    table = np.full((len(groups.members), max(map(len, groups.members.values()), default=0)), np.nan)
    for place, runs in enumerate(groups.members.values()):
        values = [getattr(scored[run.id], summary.function.value) for run in runs if run.id in scored]
        table[place, : len(values)] = values
    unscored = _names_by_group(groups, [{run.id for run in groups.everyone} - scored.keys()] * len(table))
    short = _names_by_group(groups, _stopped_early(scope, groups, {key: row.last_step for key, row in scored.items()}))
    if matched and unscored:
        scope.warn(UnevenRunsWarning, f"the score leaves out {_listed(unscored)}, with no finite value to score")
    if short:
        scope.warn(UnevenRunsWarning, f"the score counts {_listed(short)}, which stopped well before the others")
    estimates, counts = estimate.of(table)
    estimates[counts == 1, 1:] = np.nan  # one run has no interval, rather than one of no width
    levels = groups.index([1] * len(table))
    frame = dtypes.assemble(
        [*estimates.T, counts, dtypes.texts([_as_text(*row) for row in estimates.tolist()])],
        ["value", "low", "high", "runs", "text"],
        levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels),
    )
    if order is not None:
        frame = frame.sort_values("value", ascending=order == "asc", kind="stable")
    scope.report_non_finite(frame, sum(row.skipped for row in rows))
    frame.attrs.update(series=summary.render(), statistic=estimate.statistic, confidence=estimate.confidence)
    frame.attrs.update(unscored_runs=unscored, short_runs=short)
    return frame


def _names_by_group(groups: RunGroups, ids_by_group: list[set[int]]) -> dict[Hashable, list[str]]:
    pairs = zip(groups.members.items(), ids_by_group, strict=True)
    named = {key: [run.name for run in runs if run.id in ids] for (key, runs), ids in pairs}
    return {key[0] if len(key) == 1 else key: names for key, names in named.items() if names}


def _listed(names: dict[Hashable, list[str]]) -> str:
    return some_names(list(dict.fromkeys(name for of_group in names.values() for name in of_group)))


def _stopped_early(scope: Scope, groups: RunGroups, last_steps: dict[int, int]) -> list[set[int]]:
    """For each group, the runs that are more than a tenth short.

    With another batch size, a whole training is short in RL steps or in environment steps, but not in both. So a run
    that finished must be short of its group's longest in both. Any other is held against the runs of all groups, by
    environment steps where those are known.
    """
    members = [[run.id for run in runs if run.id in last_steps] for runs in groups.members.values()]
    c, everyone = tables.runs.c, list(last_steps)
    unfinished = set(scope.values(sa.select(c.id).where(scope.in_project, c.status != "finished"))) & set(everyone)
    asked = everyone if unfinished else [run for runs in members if _short(runs, last_steps) for run in runs]
    totals = step_counts.highest(scope, step_counts.total_steps(scope, asked).rows) if asked else {}
    cut_off = unfinished & (_short(everyone, totals) | (_short(everyone, last_steps) - totals.keys()))

    def stopped(runs: list[int]) -> set[int]:
        short = _short(runs, last_steps)
        return cut_off | (short & _short(runs, totals)) | (short - totals.keys())

    return list(map(stopped, members))


def _short(run_ids: list[int], ends: dict[int, int]) -> set[int]:
    known = {run_id: ends[run_id] for run_id in run_ids if run_id in ends}
    enough = max(known.values(), default=0) * (1 - 1 / scores.PARTS)
    return {run_id for run_id, end in known.items() if end < enough}


def _as_text(value: float, low: float, high: float) -> str | None:
    """Rounded so that the interval's width has two digits."""
    if math.isnan(value):
        return None
    if not 0 < high - low < math.inf:
        return f"{value:.4g}" if math.isnan(low) else f"{value:.4g} [{low:.4g}, {high:.4g}]"
    digits = max(1 - math.floor(math.log10(high - low)), 0)
    return f"{value:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
