"""The lines of a report's charts. Each knows the buckets in which something was NaN or infinite."""

from collections.abc import Sequence

import numpy as np

from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.query import Label, QueryClient, RLStepRange, SeriesQuery, SeriesSummary
from metrana.query.environment_calls import curves_with_gaps
from metrana.read.display.charts import Line
from metrana.read.sql.aggregate import Request

_BUCKETS = 200  # more would show finer detail, in a larger file


def environment_lines(
    client: QueryClient, run: str, name: str, scale: Scale, label_keys: Sequence[str], *, evaluation: bool, band: bool
) -> list[Line]:
    """The mean by RL step, with a line for each set of these labels' values. The band is from 5% to 95%."""
    request = Request(
        SeriesSummary(name, "avg").with_scale(scale),
        RLStepRange(),
        aggregations=["avg", "p05", "p95"] if band else ["avg"],
        group_by=list(map(Label, label_keys)),
        buckets_count=_BUCKETS,
    )
    frame = curves_with_gaps(client._reader, run, request, of_episodes=scale is Scale.EPISODE, evaluation=evaluation)
    groups = [(name, frame)]
    if label_keys:
        labels = frame.index.droplevel(-1)
        groups = [(label, frame[labels.isin([label])]) for label in labels.unique()]
    return [
        Line(
            " ".join(map(str, label)) if isinstance(label, tuple) else str(label),
            rows.index.get_level_values(-1).to_numpy(),
            rows["avg"].to_numpy(),
            (rows["p05"].to_numpy(), rows["p95"].to_numpy()) if band else None,
            rows["non_finite"].to_numpy() > 0,
        )
        for label, rows in groups
    ]


def run_level_lines(client: QueryClient, run: str, name: str) -> list[Line]:
    """A line for each series of a run-level metric, of training and of evaluation."""
    both_kinds = SeriesQuery(name).with_scale(Scale.ML_STEP).with_label_in(EVALUATION_LABEL, ["false", "true"])
    frame = client.fetch_float_series_buckets(run, both_kinds, buckets_count=_BUCKETS)
    steps, lines = frame.index.get_level_values(-1).to_numpy(), []
    for key in frame.attrs["series"]:
        # The count is 0 in a bucket with no finite value, and missing where only other series have a point.
        logged = ~np.isnan(frame[key, "count"].to_numpy())
        mean, least, most = (frame[key, quantity].to_numpy()[logged] for quantity in ("value", "min", "max"))
        broken = [step for kind in frame.attrs["non_finite_buckets"].get((run, key), {}).values() for step in kind]
        band = (least, most) if frame.attrs["grid"]["width"] > 1 else None
        lines.append(Line(key, steps[logged], mean, band, np.isin(steps[logged], broken)))
    return lines
