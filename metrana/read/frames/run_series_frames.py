"""Run-level series: their points and summaries, and their reduction across runs."""

import pandas as pd

from metrana.model.errors import QueryValueError
from metrana.read import arguments, checks
from metrana.read.catalog import RUN_SCALES, Catalog, StoredSeries, result_keys
from metrana.read.frames import dtypes, line_frames
from metrana.read.frames.bucket_frames import run_places, side_by_side
from metrana.read.grid import Grid
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import run_series
from metrana.read.sql.lines import Level, Lines, checked_aggregations
from metrana.store.points import join_values


def catalog_of(scope: Scope, runs: list[StoredRun]) -> Catalog:
    return Catalog(scope, [run.id for run in runs], RUN_SCALES)


def points(
    scope: Scope, runs: list[StoredRun], series: list[StoredSeries], steps: object, include_timestamps: bool
) -> pd.DataFrame:
    ids, step, timestamp, value, bits = dtypes.transposed(scope.rows(run_series.points(series, steps)), 5)
    quantities: dict[str, dtypes.Column] = {"value": join_values(value, bits)}
    if include_timestamps:
        quantities["timestamp"] = dtypes.times(timestamp).array
    places = run_places(runs, series, ids, step)
    frame = side_by_side(series, ["run", "step"], [run.name for run in runs], places, quantities)
    return frame if include_timestamps else frame.droplevel("quantity", axis="columns")


def summaries(scope: Scope, runs: list[StoredRun], series: list[StoredSeries], functions: object) -> pd.DataFrame:
    chosen = [checks.choice(SummaryFunction, name, "each of functions") for name in checks.listed(functions)]
    if not (chosen := list(dict.fromkeys(chosen))):
        raise QueryValueError('functions is empty: give at least one, such as "last"')
    by_id = {row[0]: row for row in scope.rows(run_series.summaries(scope.dialect, series, chosen))}
    keys, names = result_keys(series), {run.id: run.name for run in runs}
    place = {run.id: index for index, run in enumerate(runs)}
    present = sorted((one for one in series if one.id in by_id), key=lambda one: place[one.run_id])
    _, *values, skipped = dtypes.transposed([by_id[one.id] for one in present], len(chosen) + 2)
    levels = [dtypes.texts([names[one.run_id] for one in present]), dtypes.texts([keys[one.id] for one in present])]
    index = pd.MultiIndex.from_arrays(levels, names=["run", "series"])
    frame = dtypes.assemble(list(map(dtypes.floats, values)), [function.value for function in chosen], index)
    scope.report_non_finite(frame, sum(skipped))
    return frame


def across_runs(
    scope: Scope,
    groups: RunGroups,
    series: object,
    aggregations: object,
    x_range: object,
    buckets_count: object,
) -> pd.DataFrame:
    selector, names = arguments.selector(series, "series"), checked_aggregations(aggregations)
    summary = selector._summary(selector.function if isinstance(selector, SeriesSummary) else "avg")
    matched = {name: catalog_of(scope, runs).match(summary) for name, runs in groups.members.items()}
    low, high = run_series.checked_ends(x_range)
    everything = [one for of_group in matched.values() for one in of_group]
    grid = Grid.over(*run_series.extent(scope, everything, low or 0, high), buckets_count)

    def curve(of_group: list[StoredSeries]) -> pd.DataFrame:
        statement = run_series.across_runs(scope.dialect, of_group, summary.function, grid, names)
        return line_frames.read(scope, Lines(statement, [Level("step")], names, "runs", grid, summary.render()))

    frame = line_frames.stacked(scope, groups, list(map(curve, matched.values())), curve([]))
    frame.attrs.update(series=summary.render(), grid=grid.describe())
    return frame
