"""Groups of runs compared on one grid."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import Advice, EmptyResultWarning, QueryValueError, UnevenRunsWarning
from metrana.model.series import Scale
from metrana.read import arguments, cautions, checks
from metrana.read.catalog import RL_SCALES, RUN_SCALES, Catalog, StoredSeries
from metrana.read.frames import curve_points, dtypes, line_frames
from metrana.read.frames.bootstrap import Estimate
from metrana.read.grid import Grid
from metrana.read.rendering import some_names
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import aggregate, run_curves, run_series
from metrana.read.sql.axes import Axis, checked_range, name_of
from metrana.read.sql.windows import EPISODE, RL_STEP, ids_at
from metrana.read.timeline import EpisodeRange, RLStepRange, StepRange, TotalStepRange

# A curve counts as whole with this share of its group's positions. More would mean wider buckets and more warnings.
_ENOUGH = 0.9
_NOTHING = np.empty(0, dtype=np.int64)


class _RunCurves:
    """Each run's values on one grid."""

    def __init__(self, scope: Scope, points: pd.DataFrame) -> None:
        present, faulty = points[points["value"].notna()], points[points["skipped"] > 0]
        self.skipped = faulty.groupby("run_id")["skipped"].sum().to_dict()
        self.gaps = faulty[faulty["value"].isna()].groupby("run_id")["x"].agg(list).to_dict()
        self._x, self._values = present["x"].to_numpy(), present["value"].to_numpy()
        self._rows = cast(dict[int, Ints], present.groupby("run_id").indices)
        line_frames.check_size(scope, max(map(len, self._rows.values()), default=0))

    def x(self, run: StoredRun) -> Ints:
        return self._x[self._rows.get(run.id, _NOTHING)]

    def table(self, runs: list[StoredRun], x: Ints) -> Floats:
        """A row for each of `x`, and a column for each run; NaN where it has no value."""
        table = np.full((len(x), len(runs)), np.nan)
        rows = [self._rows.get(run.id, _NOTHING) for run in runs]
        selected, columns = np.concatenate([_NOTHING, *rows]), np.repeat(np.arange(len(runs)), list(map(len, rows)))
        places = pd.Index(x).get_indexer(pd.Index(self._x[selected]))
        table[places[places >= 0], columns[places >= 0]] = self._values[selected[places >= 0]]
        return table


def of_each_run(scope: Scope, runs: list[StoredRun], request: aggregate.Request, across: object) -> pd.DataFrame:
    if checks.text(across, "across") not in ("episodes", "environments"):
        raise QueryValueError(f"across must be 'episodes' or 'environments', not {across!r}")
    if (by_environment := across == "environments") and isinstance(request.x_range, EpisodeRange):
        raise QueryValueError("an EpisodeRange goes with across='episodes'")
    summary, series, axis = _prepared(scope, runs, request)
    points = curve_points.read(scope, runs, series, summary, axis, by_environment=by_environment)
    points = points[points["value"].notna() | (points["skipped"] > 0)]
    line_frames.check_size(scope, len(points))
    places = pd.Index([run.id for run in runs]).get_indexer(points["run_id"])
    order = np.argsort(places, kind="stable")
    names = pd.Index(dtypes.texts([run.name for run in runs]), name="run").take(places[order])
    frame = points[["value", "count"]].take(order)
    frame.index = pd.MultiIndex.from_arrays([names, pd.Index(points["x"].take(order), name=axis.name)])
    drawn = set(places.tolist())
    if not scope.warnings and (absent := [run.name for place, run in enumerate(runs) if place not in drawn]):
        scope.warn(EmptyResultWarning, f"there is no value in this range for {some_names(absent)}")
    scope.report_non_finite(frame, points["skipped"].sum())
    frame.attrs.update(series=summary.render(), grid=axis.grid.describe())
    return frame


def compare(
    scope: Scope, groups: RunGroups, request: aggregate.Request, estimate: Estimate, min_runs: object
) -> pd.DataFrame:
    fewest = checks.optional_integer(min_runs, "min_runs", 1)
    groups = groups.of_seeds(scope)
    summary, series, axis = _prepared(scope, groups.everyone, request)
    curves = _RunCurves(scope, curve_points.read(scope, groups.everyone, series, summary, axis))
    if request.buckets_count is None and request.bucket_width is None:
        positions = [[curves.x(run) for run in runs] for runs in groups.members.values()]
        if (width := _default_width(positions, axis, fewest)) > 1:
            axis = replace(axis, grid=Grid.over(axis.grid.low, axis.grid.high, bucket_width=width))
            curves = _RunCurves(scope, curve_points.read(scope, groups.everyone, series, summary, axis))
    limiting: dict[Hashable, list[str]] = {}

    def curve(key: tuple[Hashable, ...], runs: list[StoredRun]) -> pd.DataFrame:
        x = _shared_positions([curves.x(run) for run in runs], fewest)
        estimates, counts = estimate.of(curves.table(runs, x))
        frame = pd.DataFrame(estimates, columns=["value", "low", "high"], index=pd.Index(x, name=axis.name))
        frame["runs"] = counts
        frame.attrs["non_finite_points"] = sum(curves.skipped.get(run.id, 0) for run in runs)
        line_frames.note_gaps(frame, (gap for run in runs for gap in curves.gaps.get(run.id, ())))
        if series and runs and (not len(x) or counts.sum() < sum(len(curves.x(run)) for run in runs)):
            by_name = {run.name: curves.x(run) for run in runs}
            if names := _warn_of_gaps(scope, groups.name(key), by_name, axis, fewest):
                limiting[key[0] if len(key) == 1 else key] = names
        return frame

    frame = line_frames.stacked(scope, groups, list(itertools.starmap(curve, groups.members.items())), curve((), []))
    frame.attrs.update(series=summary.render(), grid=axis.grid.describe(), limiting_runs=limiting)
    frame.attrs.update(statistic=estimate.statistic, confidence=estimate.confidence)
    return frame


def _prepared(
    scope: Scope, runs: list[StoredRun], request: aggregate.Request
) -> tuple[SeriesSummary, list[StoredSeries], Axis]:
    selector, x_range = arguments.selector(request.series, "series"), request.x_range
    summary = selector._summary(selector.function if isinstance(selector, SeriesSummary) else "avg")
    scales = RUN_SCALES if isinstance(x_range, StepRange) else RL_SCALES + RUN_SCALES
    catalog = Catalog(scope, [run.id for run in runs], scales, by_episode=isinstance(x_range, EpisodeRange))
    series, buckets = catalog.match(summary), (request.buckets_count, request.bucket_width)
    if ids_at(series, Scale.ML_STEP) or isinstance(x_range, StepRange):
        return summary, series, _run_level_axis(scope, runs, series, x_range, buckets)
    axis = Axis.of(scope, runs, RLStepRange() if x_range is None else x_range, *buckets)
    if series and axis.name != EPISODE:
        cautions.of_compared_episodes(scope, runs)
    return summary, series, axis


def _run_level_axis(
    scope: Scope, runs: list[StoredRun], series: list[StoredSeries], x_range: object, buckets: tuple[object, object]
) -> Axis:
    if x_range is None or isinstance(x_range, StepRange):
        low, high = run_series.checked_ends(x_range)
        return Axis(run_curves.OWN_STEP, Grid.over(*run_series.extent(scope, series, low or 0, high), *buckets), None)
    name, metric = name_of(x_range := checked_range(x_range)), series[0].identity.metric
    by_its_steps = Advice("use StepRange()", "leave the range out, or use --steps.", "go by its steps.")
    if name == EPISODE:
        raise QueryValueError(f"{metric!r} is a run-level series, so it has no episodes:", advice=by_its_steps)
    c = run_curves.run_level_points(series, name).c
    spans = sa.select(c.run_id, sa.func.min(c.position), sa.func.max(c.position), sa.func.count())
    rows = scope.rows(spans.group_by(c.series_id, c.run_id))
    heaped = {run_id for run_id, first, last, points in rows if first == last and points > 1}
    if heaped and name != run_curves.WALL_TIME:
        names = some_names([run.name for run in runs if run.id in heaped])
        scope.warn(UnevenRunsWarning, f"{names} logged all points of {metric!r} in one RL step:", by_its_steps)
    if isinstance(x_range, TotalStepRange):
        return Axis.of(scope, runs, x_range, *buckets)
    low, high = x_range._ends
    high = max((last for _, _, last, _ in rows), default=0) if high is None else high
    return Axis(name, Grid.over(low or 0, max(low or 0, high), *buckets), None)


def _shared_positions(positions: list[Ints], fewest: int | None) -> Ints:
    """The positions that enough of the runs have."""
    x, counts = np.unique(np.concatenate([_NOTHING, *positions]), return_counts=True)
    return x[counts >= (fewest or len(positions))]


def _share_kept(positions: list[Ints], fewest: int | None, low: int, width: int = 1) -> float:
    """Of the buckets that any run has in the range that enough runs cover, the share that enough runs have."""
    positions = [x - low for x in positions if len(x)]
    needed = min(fewest or len(positions), len(positions))
    if not needed:
        return 1.0
    starts, ends = sorted(x.min() for x in positions), sorted(x.max() for x in positions)
    x, counts = np.unique(np.concatenate([np.unique(x // width) for x in positions]), return_counts=True)
    covered = counts[(x >= starts[needed - 1] // width) & (x <= ends[-needed] // width)]
    if len(covered):
        return float(np.mean(covered >= needed))
    # With no range in common, wider buckets are the cure only if the runs came about equally far.
    return 0.0 if ends[-needed] >= _ENOUGH * ends[-1] else 1.0


def _round_widths() -> Iterator[int]:
    return (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))


def _narrowest_width(groups: list[list[Ints]], low: int, fewest: int | None) -> int:
    """The first of 1, 2, 5, 10, ... at which nearly every bucket has enough runs."""
    return next(
        width for width in _round_widths() if all(_share_kept(runs, fewest, low, width) >= _ENOUGH for runs in groups)
    )


def _default_width(groups: list[list[Ints]], axis: Axis, fewest: int | None) -> int:
    """Seeds reach totals of their own, so most positions may belong to one run alone. Buckets then bring them together.

    Runs do share episodes and RL steps, so there the grid changes only if it would leave a group with nothing.
    """
    least = min((_share_kept(positions, fewest, axis.grid.low) for positions in groups), default=1.0)
    works = least > 0 if axis.name in (EPISODE, RL_STEP) else least >= 0.5
    return 1 if works else _narrowest_width(groups, axis.grid.low, fewest)


def _warn_of_gaps(scope: Scope, group: str, positions: dict[str, Ints], axis: Axis, fewest: int | None) -> list[str]:
    """Says why the group's curve lacks positions that some of its runs have. Returns the runs that are the cause."""
    unit, present = (
        axis.name.replace("rl_", "RL_").replace("_", " "),
        {name: x for name, x in positions.items() if len(x)},
    )
    needed = fewest or len(positions)
    advice = Advice(
        "Leave them out, or pass a lower min_runs to go on with the others.",
        "Leave them out, or use --min-runs to go on with the others.",
    )

    def warn(cause: str, names: list[str], advice: Advice | None = advice) -> list[str]:
        scope.warn(UnevenRunsWarning, f"the curve of the group {group} {cause}.", advice)
        return names

    if len(present) < needed:
        if absent := [name for name in positions if name not in present]:
            return warn(
                f"is empty: there is no value in this range for {some_names(absent)}",
                absent,
                advice if present else None,
            )
        return warn(f"is empty: it has {len(positions)} runs, and {needed} are needed", [], None)
    ends, starts = ({name: int(end(x)) for name, x in present.items()} for end in (np.max, np.min))
    first, last = sorted(starts.values())[needed - 1], sorted(ends.values())[-needed]
    # Seeds that ran equally long may still end one bucket apart, and finish their first episodes at different times.
    slack, head_start = (
        (0 if axis.grid.width == 1 else axis.grid.width + 1),
        (max(ends.values()) - axis.grid.low) * (1 - _ENOUGH),
    )
    short = sorted(
        (name for name, end in ends.items() if end <= last + slack and end < max(ends.values()) - slack),
        key=ends.__getitem__,
    )
    late = [name for name, start in starts.items() if start >= first > min(starts.values()) + head_start + slack]
    if first > last:
        short, latest = [name for name in ends if ends[name] < first], max(starts, key=starts.__getitem__)
        return warn(f"is empty: {some_names(short)} ended before {latest!r} began", short)
    names = []
    if short and last < max(ends.values()) - slack:
        names += warn(
            f"stops at {unit} {last:,} with {some_names(short)}, though others reach {max(ends.values()):,}", short
        )
    if late:
        names += warn(f"begins only at {unit} {first:,} with {some_names(late)}", late)
    if (share := _share_kept(list(present.values()), fewest, axis.grid.low)) < _ENOUGH:
        sparsest = min(present, key=lambda name: len(present[name]))
        width = _narrowest_width([list(present.values())], axis.grid.low, fewest)
        names += warn(
            f"lacks {1 - share:.0%} of its positions, at which not every run has a value; {sparsest!r} has the fewest",
            [sparsest],
            Advice(f"Pass bucket_width={width}.", f"Use --bucket-width {width}.", "Ask for fewer buckets."),
        )
    return list(dict.fromkeys(names))
