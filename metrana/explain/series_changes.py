"""`explain` and `find_changes` for a run-level series. It has no episodes, so they say when, and what else moved."""

import math

import numpy as np
import pandas as pd

from metrana.explain import run_series, symptoms, wording
from metrana.explain.explanation import CHANGE_COLUMNS, Explanation, Symptom, frame_of, symptom_frame
from metrana.explain.facts import Movement, Sentence, Span
from metrana.explain.run_series import Curve
from metrana.explain.stats.changes import MOST_CHANGES, ChangeKind, kind_of
from metrana.explain.stats.gradual import start_or_peak_and_end
from metrana.explain.stats.level_shifts import FEWEST_POINTS, LevelShift
from metrana.explain.stats.verdicts import Verdict
from metrana.model.errors import EmptyResultWarning
from metrana.model.series import Scale
from metrana.read.catalog import StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesQuery
from metrana.read.timeline import RLStepRange

_CURVE_POINTS = 200


def _read(scope: Scope, run: StoredRun, series: StoredSeries) -> Curve:
    nothing = np.zeros(0, dtype=int)
    return next(run_series.read(scope, run, [series]), Curve(series.identity.key, "step", nothing, nothing, nothing))


def _selector(series: StoredSeries) -> str:
    selector = SeriesQuery(series.identity.metric).with_scale(Scale.ML_STEP)
    for key, value in series.labels.items():
        selector = selector.with_label(key, value)
    return selector.render()


def _kind(curve: Curve, shift: LevelShift) -> ChangeKind:
    return kind_of(shift.direction, shift.end == len(curve.steps))


def find_changes(scope: Scope, run: StoredRun, series: StoredSeries) -> pd.DataFrame:
    curve = _read(scope, run, series)
    rows: list[dict[str, object]] = []
    if len(curve.steps) < FEWEST_POINTS:
        scope.warn(EmptyResultWarning, wording.too_few_points(curve.name, len(curve.steps), FEWEST_POINTS))
    strongest = sorted(curve.shifts(), key=lambda shift: -shift.score)[:MOST_CHANGES]
    for shift in sorted(strongest, key=lambda shift: shift.start):
        mean = curve.movement(shift)
        rows.append(
            {
                "kind": _kind(curve, shift),
                "from_rl_step": mean.after.steps[0],
                "to_rl_step": mean.after.steps[1],
                "verdict": "everywhere",
                "before": mean.before.value,
                "expected": mean.before.value,
                "after": mean.after.value,
                "condition": "",
                "series": _selector(series),
                "p_value": math.nan,
                "score": shift.score,
                "text": wording.series_moved(mean, curve.extreme(shift)),
            }
        )
    frame = frame_of(CHANGE_COLUMNS, rows)
    frame.attrs.update(series=_selector(series), sampled=1.0, episodes=0)
    return frame


def explain(scope: Scope, run: StoredRun, series: StoredSeries, at: Span | None) -> Explanation:
    curve = _read(scope, run, series)
    shifts = curve.shifts()
    within = [
        one for one in shifts if at is None or (curve.steps[one.start] <= at[1] and at[0] <= curve.steps[one.end - 1])
    ]
    verdict: Verdict = "nothing"
    found: list[Symptom] = []
    mean, notes = None, []
    if shift := max(within, key=lambda one: one.score, default=None):
        verdict, mean = "everywhere", curve.movement(shift)
        asked, at = at, mean.after.steps
        headline = wording.series_moved(mean, curve.extreme(shift))
        if curve.axis == "RL step":
            found += symptoms.of_run_series(scope, run, at, at[0], but=series)
        if others := [(_kind(curve, one), curve.span(one.start, one.end)) for one in shifts if one is not shift]:
            notes.append(wording.other_changes(others, curve.axis))
        if asked not in (None, at):
            notes.append(wording.other_range(asked))
    elif isinstance(course := _course(curve, at), Movement):
        mean, headline = course if at else None, wording.no_series_change(course)
    else:
        verdict, headline = "too_little_data", course
    found += symptoms.of_non_finite(scope, run, at if shift and curve.axis == "RL step" else None)
    point = np.arange(len(curve.steps)) // max(len(curve.steps) // _CURVE_POINTS, 1)
    points = (
        pd.DataFrame({"rl_step": curve.steps, "all": curve.means}).groupby(point).agg({"rl_step": "min", "all": "mean"})
    )
    return Explanation(
        run.name,
        _selector(series),
        verdict,
        (headline, *(symptom.text for symptom in found), *notes),
        at=RLStepRange(*(mean.after.steps if mean else at)) if at else None,
        baseline=RLStepRange(*mean.before.steps) if mean else None,
        before=mean.before.value if mean else math.nan,
        expected=mean.before.value if mean else math.nan,
        after=mean.after.value if mean else math.nan,
        symptoms=symptom_frame(found),
        curve=points.set_index("rl_step").assign(slice=np.nan, rest=np.nan, fraction=0.0, episodes=0),
    )


def _course(curve: Curve, at: Span | None) -> Movement | Sentence:
    """How a series without a shift went, in a range or over the run. Or why that cannot be said."""
    if at is None:
        if len(curve.steps) < FEWEST_POINTS:
            return wording.too_few_points(curve.name, len(curve.steps), FEWEST_POINTS)
        early, late = start_or_peak_and_end(curve.steps, curve.means, 1)
        return Movement(curve.mean(early), curve.mean(late))
    start, end = int(np.searchsorted(curve.steps, at[0])), int(np.searchsorted(curve.steps, at[1], side="right"))
    if start == end or start < FEWEST_POINTS - 1:
        return wording.too_few_points_around(curve.name, at, curve.axis, FEWEST_POINTS - 1)
    return Movement(curve.mean(curve.span(max(2 * start - end, 0), start)), curve.mean(curve.span(start, end)))
