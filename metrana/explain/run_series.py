"""Run-level series, such as losses, as curves over RL steps, and the facts about their changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.explain.facts import Measured, Movement, Span
from metrana.explain.stats.level_shifts import LevelShift, level_shifts
from metrana.explain.stats.population import Floats, Ints
from metrana.model.errors import QueryValueError
from metrana.model.series import EXACT_RL_STEPS, Scale
from metrana.read import arguments
from metrana.read.catalog import RUN_SCALES, Catalog, StoredSeries
from metrana.read.frames import dtypes
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info
from metrana.read.within.non_finite_traces import first_non_finite, non_finite_with_traces
from metrana.store.databases.expressions import among_ids
from metrana.store.public_tables import run_attributes, run_points

# Larger values are left out with NaN and the infinities, since their sums and squares could overflow.
_LARGEST = 1e100
# A change's furthest point is named too if it went this many times as far as the change's mean.
_MUCH_FURTHER = 1.5

_Dating = Literal["step", "rl_step"] | None


@dataclass(frozen=True)
class Curve:
    """The mean of a series' finite points at each step that has any."""

    name: str
    axis: Literal["RL step", "step"]  # the latter if it cannot be dated in RL steps, and so goes by its own
    steps: Ints
    means: Floats
    counts: Ints

    def shifts(self) -> list[LevelShift]:
        return level_shifts(self.means)

    def span(self, start: int, end: int) -> Span:
        """The steps of the places `start:end`."""
        return int(self.steps[start]), int(self.steps[end - 1])

    def mean(self, steps: Span) -> Measured:
        inside = (self.steps >= steps[0]) & (self.steps <= steps[1])
        means, value = self.means[inside], np.nan
        if inside.any():
            value = np.clip(np.average(means, weights=self.counts[inside]), means.min(), means.max())
        return Measured("mean", self.name, None, steps, float(value), self.axis)

    def movement(self, shift: LevelShift) -> Movement:
        return Movement(self.mean(self.span(shift.before, shift.start)), self.mean(self.span(shift.start, shift.end)))

    def extreme(self, shift: LevelShift) -> Measured | None:
        """The furthest point of a change, if its mean understates that."""
        place = shift.start + int((shift.direction * self.means[shift.start : shift.end]).argmax())
        moved = self.movement(shift)
        is_further = abs(self.means[place] - moved.before.value) > _MUCH_FURTHER * abs(moved.change)
        return self.mean(self.span(place, place + 1)) if is_further else None


def all_of(scope: Scope, run: StoredRun) -> list[StoredSeries]:
    return Catalog(scope, [run.id], RUN_SCALES).everything()


def meant_by(scope: Scope, run: StoredRun, series: object) -> StoredSeries | None:
    """The run-level series that an argument means, if it means one. A name alone means an episode's result first."""
    selector = arguments.selector(series, "series")
    if selector.scale is None:
        scales = {one.identity.scale for one in _namesakes(scope, run, selector.metric)}
        if scales != {Scale.ML_STEP}:
            return None
    elif selector.scale is not Scale.ML_STEP:
        return None
    found = Catalog(scope, [run.id], RUN_SCALES).match(selector.with_scale(Scale.ML_STEP)._query())
    if not found:
        raise QueryValueError(str(list(scope.warnings.values())[-1]))
    if len(found) > 1:
        names = ", ".join(one.identity.key for one in found[:3])
        raise QueryValueError(f"{selector.render()} matches several run-level series, such as {names}: give its labels")
    return found[0]


def _namesakes(scope: Scope, run: StoredRun, metric: str) -> list[StoredSeries]:
    everything = Catalog(scope, [run.id], (Scale.EPISODE, *RUN_SCALES)).everything(with_system=True)
    return [one for one in everything if one.identity.metric == metric]


def read(scope: Scope, run: StoredRun, series: Sequence[StoredSeries]) -> Iterator[Curve]:
    """A curve for each of these series that has points."""
    if not series:
        return
    c, datings = run_points.c, _datings(scope, run, series)
    for one in series:
        if one.id not in datings:
            continue
        dated_by = datings[one.id]
        x = c.rl_step if dated_by == "rl_step" else c.step
        finite = c.series_id == one.id, c.value.between(-_LARGEST, _LARGEST)
        by_step = sa.select(x, sa.func.avg(c.value), sa.func.count()).where(*finite).group_by(x).order_by(x)
        steps, means, counts = dtypes.transposed(scope.rows(by_step), 3)
        arrays = np.array(steps, dtype=np.int64), np.array(means, dtype=float), np.array(counts, dtype=np.int64)
        yield Curve(one.identity.key, "RL step" if dated_by else "step", *arrays)


def first_non_finite_points(scope: Scope, run: StoredRun) -> list[dict[Any, Any]]:
    """The rows of `find_first_non_finite`, with a run-level point at the RL step that its curve gives it.

    In a run without RL steps, its own step stands for that.
    """
    if non_finite_with_traces(scope, run, None, 1).empty:  # the usual case, which this finds sooner
        return []
    points = first_non_finite(scope, run, None).to_dict("records")
    run_level = {point["series"]: point for point in points if not pd.isna(point["step"])}
    series = [one for one in all_of(scope, run) if one.identity.key in run_level]
    datings = _datings(scope, run, series)
    for one in series:
        point = run_level[one.identity.key]
        if datings[one.id] == "step" or pd.isna(point["rl_step"]):
            point["rl_step"] = point["step"]
    return sorted(points, key=lambda point: (point["rl_step"], not pd.isna(point["step"])))


def _datings(scope: Scope, run: StoredRun, series: Sequence[StoredSeries]) -> dict[int, _Dating]:
    """By id, for those of the series that have points."""
    c, latest = run_points.c, info.read(scope, run).latest_rl_step
    ends = (function(column) for column in (c.step, c.rl_step) for function in (sa.func.min, sa.func.max))
    wanted = sa.select(c.series_id, *ends).where(among_ids(c.series_id, [one.id for one in series]))
    is_exact = has_exact_rl_steps(scope, run)
    return {row[0]: _dated_by(row[1:3], row[3:], latest, is_exact) for row in scope.rows(wanted.group_by(c.series_id))}


def has_exact_rl_steps(scope: Scope, run: StoredRun) -> bool:
    c = run_attributes.c
    return bool(scope.rows(sa.select(c.path).where(c.run_id == run.id, c.path == EXACT_RL_STEPS)))


def _dated_by(steps: Span, rl_steps: Span, latest: int | None, is_exact: bool) -> _Dating:
    """Which column of a series' points counts RL steps, given the range of each and the run's latest RL step.

    `rl_step` is the highest RL step that the writer had seen when the point was logged, or else the point's own step.
    It may lag, so the series' own steps are better where they are RL steps and not, say, steps of the environments.
    """
    if latest is None:
        return None
    slack = latest / 10 + 2
    if is_exact and rl_steps[1] <= latest + slack:
        return "rl_step"
    is_stamped = rl_steps[0] < rl_steps[1] <= latest + slack
    if steps[1] <= latest + slack and not (is_stamped and abs(steps[1] - rl_steps[1]) > slack):
        return "step"
    return "rl_step" if is_stamped else None
