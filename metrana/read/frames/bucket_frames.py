"""Bucketed series: of environments in one slice of the timeline, and of runs."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from metrana.model.arrays import Flags, Floats, Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.read.catalog import StoredSeries, result_keys
from metrana.read.frames import dtypes
from metrana.read.frames.point_frames import ranks
from metrana.read.grid import Grid
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import run_series
from metrana.read.sql.point_rows import Slice
from metrana.read.sql.windows import ids_at
from metrana.store.points import Points
from metrana.store.public_tables import HUGE, NO_EPISODE
from metrana.store.segments.reading import decode

_NON_FINITE_TESTS: dict[str, Callable[[Floats], Flags]] = {"nan": np.isnan, "inf": np.isposinf, "neg_inf": np.isneginf}


def of_environments(scope: Scope, built: Slice, buckets_count: int, include_timestamps: bool) -> pd.DataFrame:
    points = decode(scope.rows(built.statement), scope.dialect.name)
    episodes = None if built.episodes is None else dict.fromkeys(built.environments) | dict(scope.rows(built.episodes))
    if episodes is None:
        points = points.take(points.rl_step == built.at.number)
    else:
        wanted = np.array([episode or 0 for episode in episodes.values()], dtype=np.int64)
        points = points.take(points.episode == wanted[ranks(points.environment_id, episodes)])
    points = points.take(np.lexsort((points.env_step, points.episode, points.series_id, points.environment_id)))
    x = points.env_step if episodes is not None else _rollout_indexes(points)
    grid = Grid.over(int(x.min()), int(x.max()), buckets_count) if len(x) else Grid(0, 0)
    labels = grid.low + (x - grid.low) // int(grid.width) * int(grid.width)
    first = _starts(points.environment_id, points.series_id, labels)
    last = points.take(np.append(first, len(x))[1:] - 1)

    quantities = statistics(points.value, first)
    if include_timestamps:
        quantities["timestamp"] = dtypes.times(last.timestamp).array
        if episodes is not None:
            quantities["rl_step"] = pd.array(last.rl_step, dtype="Int64")
        else:
            stepless = np.isin(last.series_id, ids_at(built.series, Scale.EPISODE))
            quantities["episode"] = dtypes.optional_ints(last.episode, last.episode == NO_EPISODE)
            quantities["env_step"] = dtypes.optional_ints(last.env_step, stepless)
    non_finite_flags = {
        kind: np.logical_or.reduceat(test(points.value), first) for kind, test in _NON_FINITE_TESTS.items()
    }
    levels = ["environment", "rollout_idx" if episodes is None else "env_step"]
    owners, names = ranks(last.environment_id, built.environments), list(built.environments.values())
    frame = _with_attrs(
        built.series, grid, levels, names, (owners, labels[first], last.series_id), quantities, non_finite_flags
    )
    if episodes is not None:
        current = ((name, episodes[id_]) for id_, name in built.environments.items())
        frame.attrs["current_episodes"] = {name: episode for name, episode in current if episode is not None}
    return frame


def of_runs(
    scope: Scope, runs: list[StoredRun], series: list[StoredSeries], grid: Grid, include_timestamps: bool
) -> pd.DataFrame:
    statement = run_series.buckets(scope.dialect, series, grid)
    names = statement.selected_columns.keys()
    field = dict(zip(names, dtypes.transposed(scope.rows(statement), len(names)), strict=True))
    quantities: dict[str, dtypes.Column] = {
        name: dtypes.floats(field[function])
        for name, function in {"value": "avg", "min": "min", "max": "max", "count": "count"}.items()
    }
    quantities["count"] = np.nan_to_num(quantities["count"])
    if include_timestamps:
        quantities["timestamp"] = dtypes.times(field["timestamp"]).array
    non_finite_flags = {kind: np.array(field[kind], dtype=bool) for kind in _NON_FINITE_TESTS}
    place = run_places(runs, series, field["series_id"], field["x"])
    return _with_attrs(series, grid, ["run", "step"], [run.name for run in runs], place, quantities, non_finite_flags)


Places = tuple[Ints, Ints, Ints]  # for each value: its owner's place in the list of names, its x, its series' id


def run_places(
    runs: list[StoredRun], series: list[StoredSeries], series_ids: Sequence[int], x: Sequence[int]
) -> Places:
    ids = np.array(series_ids, dtype=np.int64)
    run_ids = np.array([one.run_id for one in series], dtype=np.int64)[ranks(ids, (one.id for one in series))]
    return ranks(run_ids, (run.id for run in runs)), np.array(x, dtype=np.int64), ids


def side_by_side(
    series: Sequence[StoredSeries],
    levels: list[str],
    names: list[str],
    places: Places,
    quantities: dict[str, dtypes.Column],
) -> pd.DataFrame:
    """Index (owner, x), columns (series, quantity). Series of one name in different runs share a column."""
    owners, x, series_ids = places
    order = np.lexsort((x, owners))
    first = _starts(owners[order], x[order])
    row = np.empty(len(x), dtype=np.int64)
    row[order] = np.repeat(np.arange(len(first)), np.diff(first, append=len(x)))
    keys = result_keys(series)
    by_column: dict[tuple[str, SeriesIdentity], list[int]] = {}
    for one in series:
        by_column.setdefault((keys[one.id], one.identity), []).append(one.id)
    data = []
    for ids in by_column.values():
        positions, source = np.flatnonzero(np.isin(series_ids, ids)), np.full(len(first), -1)
        source[row[positions]] = positions
        data += [pd.api.extensions.take(values, source, allow_fill=True) for values in quantities.values()]
    owner_names = dtypes.texts(names).take(owners[order][first])
    headings = [[key for key, _ in by_column for _ in quantities], list(quantities) * len(by_column)]
    return dtypes.assemble(
        data,
        pd.MultiIndex.from_arrays(headings, names=["series", "quantity"]),
        pd.MultiIndex.from_arrays([owner_names, x[order][first]], names=levels),
    )


def _with_attrs(
    series: list[StoredSeries],
    grid: Grid,
    levels: list[str],
    names: list[str],
    places: Places,
    quantities: dict[str, dtypes.Column],
    non_finite_flags: dict[str, Flags],
) -> pd.DataFrame:
    frame, keys = side_by_side(series, levels, names, places, quantities), result_keys(series)
    non_finite: dict[tuple[str, str], dict[str, list[int]]] = {}
    for kind, present in non_finite_flags.items():
        for owner, label, id_ in sorted(zip(*(column[present].tolist() for column in places), strict=True)):
            non_finite.setdefault((names[owner], keys[id_]), {name: [] for name in non_finite_flags})[kind].append(
                label
            )
    described = {
        keys[one.id]: {"metric_name": one.identity.metric, "scale": one.identity.scale.value, "labels": one.labels}
        for one in series
    }
    frame.attrs.update(non_finite_buckets=non_finite, grid=grid.describe(), series=described)
    return frame


def _starts(*keys: Ints) -> Ints:
    changes = np.zeros(len(keys[0]), dtype=bool)
    changes[:1] = True
    for key in keys:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def _rollout_indexes(points: Points) -> Ints:
    first, count = _starts(points.environment_id, points.series_id), len(points.value)
    return np.arange(count) - np.repeat(first, np.diff(first, append=count))


def statistics(values: Floats, first: Ints) -> dict[str, dtypes.Column]:
    finite = np.isfinite(values)
    count = np.add.reduceat(finite.astype(np.float64), first)
    huge = finite & (np.abs(values) > HUGE)
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(np.where(finite & ~huge, values, 0), first) / count
        # Scaled down, so that the mean of values near the largest float is not infinite.
        mean += np.add.reduceat(np.where(huge, values * 2.0**-64, 0), first) / count * 2.0**64
    kept = np.where(finite, values, np.nan)
    return {"value": mean, "min": np.fmin.reduceat(kept, first), "max": np.fmax.reduceat(kept, first), "count": count}
