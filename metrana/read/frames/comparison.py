"""Groups of runs compared on one grid."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import Advice, QueryValueError, UnevenRunsWarning
from metrana.model.series import Scale
from metrana.read import arguments, cautions, checks
from metrana.read.catalog import RL_SCALES, RUN_SCALES, Catalog, StoredSeries
from metrana.read.frames import dtypes, line_frames
from metrana.read.frames.bootstrap import Estimate
from metrana.read.grid import Grid
from metrana.read.rendering import some_names
from metrana.read.run_groups import RunGroups
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import aggregate, run_curves, run_series
from metrana.read.sql.axes import Axis
from metrana.read.sql.windows import EPISODE, RL_STEP, ids_at
from metrana.read.timeline import EpisodeRange, RLStepRange, StepRange
from metrana.store.databases.expressions import among_ids
from metrana.store.public_tables import run_points

# A curve counts as whole with this share of its group's positions. More would mean wider buckets and more warnings.
_ENOUGH = 0.9
_NOTHING = np.empty(0, dtype=np.int64)


class _RunCurves:
    """Each run's values on one grid."""

    def __init__(self, scope: Scope, series: list[StoredSeries], summary: SeriesSummary, axis: Axis) -> None:
        # Rows in which every point was skipped come too, for their count.
        most = (2 * scope.max_points + 1000) * max(len({one.run_id for one in series}), 1)
        rows = scope.rows(run_curves.build(scope, series, summary.function, axis).limit(most))
        run_ids, x, values, _, skipped = dtypes.transposed(rows, 5)
        points = pd.DataFrame({"x": np.array(x, dtype=np.int64), "value": dtypes.floats(values)})
        owners = np.array(run_ids, dtype=np.int64)
        self.skipped = pd.Series(np.nan_to_num(dtypes.floats(skipped))).groupby(owners).sum().to_dict()
        present = points["value"].notna().to_numpy()
        is_gap = ~present & (dtypes.floats(skipped) > 0)
        self.gaps = points["x"][is_gap].groupby(owners[is_gap]).agg(list).to_dict()
        self._x, self._values = points["x"].to_numpy()[present], points["value"].to_numpy()[present]
        self._rows: dict[int, Ints] = pd.Series(self._x).groupby(owners[present]).indices
        line_frames.check_size(scope, most if len(rows) == most else max(map(len, self._rows.values()), default=0))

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


def compare(
    scope: Scope, groups: RunGroups, request: aggregate.Request, estimate: Estimate, min_runs: object
) -> pd.DataFrame:
    fewest = checks.optional_integer(min_runs, "min_runs", 1)
    summary, series = _chosen_series(scope, groups, request)
    axis = _axis(scope, groups.everyone, series, request)
    if series and axis.name != EPISODE and not ids_at(series, Scale.ML_STEP):
        cautions.of_compared_episodes(scope, groups.everyone)
    curves = _RunCurves(scope, series, summary, axis)
    if request.buckets_count is None and request.bucket_width is None:
        positions = [[curves.x(run) for run in runs] for runs in groups.members.values()]
        if (width := _default_width(positions, axis, fewest)) > 1:
            axis = replace(axis, grid=Grid.over(axis.grid.low, axis.grid.high, bucket_width=width))
            curves = _RunCurves(scope, series, summary, axis)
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


def _chosen_series(
    scope: Scope, groups: RunGroups, request: aggregate.Request
) -> tuple[SeriesSummary, list[StoredSeries]]:
    selector, run_ids = arguments.selector(request.series, "series"), [run.id for run in groups.everyone]
    summary = selector._summary(selector.function if isinstance(selector, SeriesSummary) else "avg")
    scales = RUN_SCALES if isinstance(request.x_range, StepRange) else RL_SCALES + RUN_SCALES
    catalog = Catalog(scope, run_ids, scales, by_episode=isinstance(request.x_range, EpisodeRange))
    return summary, catalog.match(summary)


def _axis(scope: Scope, runs: list[StoredRun], series: list[StoredSeries], request: aggregate.Request) -> Axis:
    x_range, buckets = request.x_range, (request.buckets_count, request.bucket_width)
    run_level = ids_at(series, Scale.ML_STEP)
    if not run_level and not isinstance(x_range, StepRange):
        return Axis.of(scope, runs, RLStepRange() if x_range is None else x_range, *buckets)
    name = "step"
    if x_range is not None and not isinstance(x_range, StepRange):
        c = run_points.c
        apart = sa.select(c.step).where(among_ids(c.series_id, run_level), c.step != c.rl_step).limit(1)
        if isinstance(x_range, EpisodeRange) or scope.rows(apart):
            raise QueryValueError(
                f"{series[0].identity.metric!r} is a run-level series with steps of its own, so it has no place on "
                "this axis:",
                advice=Advice("use StepRange()", "leave the range out, or use --steps.", "go by its steps."),
            )
        if not isinstance(x_range, RLStepRange):
            return Axis.of(scope, runs, x_range, *buckets)
        name, x_range = RL_STEP, StepRange(*x_range._ends)
    low, high = run_series.checked_ends(x_range)
    return Axis(name, Grid.over(*run_series.extent(scope, series, low or 0, high), *buckets), None)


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
