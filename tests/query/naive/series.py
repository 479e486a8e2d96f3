"""Raw points and buckets."""

import math
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from tests.query.naive.data import Undecided, grouped
from tests.query.naive.maths import grid, summarise
from tests.query.naive.tables import current_episode, default_anchor, select_environments

_NON_FINITE_NAMES = {"nan": "nan", "inf": "inf", "-inf": "neg_inf"}


class Buckets(NamedTuple):
    keys: set
    cells: dict  # (environment or run, label) to {(key, quantity): value}, in the rows' order
    non_finite: dict


def moment(millis):
    return datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=millis)


def keys_of(runs, selectors):
    found = {series for run in runs for selector in selectors for series in run.series_of(selector)}
    keys = {series: series.key(found) for series in found}
    if keys != {series: series.key(selectors) for series in found}:
        raise Undecided  # a metric is asked for at both scales, and found at one
    return keys


def point_row(point, key):
    """The value is text, so that NaN and the sign of zero count."""
    return {
        "environment_id": point.environment,
        "series": key,
        "episode": point.episode,
        "env_step": point.env_step,
        "rl_step": point.rl_step,
        "timestamp": moment(point.timestamp),
        "value": repr(point.value),
    }


def raw_points(run, series, *, environments=None, at=None):
    run.check(series, by_episode=at is not None and at.axis == "episode")
    names = select_environments(run, environments, at)
    keys = keys_of([run], series)
    points = [
        point
        for point in run.points
        if point.series in keys and point.environment in names and (at is None or at.holds(getattr(point, at.axis)))
    ]
    points.sort(key=lambda point: (point.environment, keys[point.series], point.position))
    return [point_row(point, keys[point.series]) for point in points]


def environment_buckets(run, environments, series, *, at=None, include_timestamps=False, **options):
    """The buckets, and the episode that each environment shows."""
    at = at or default_anchor(run)
    run.check(series, by_episode=at.axis == "episode")
    names = select_environments(run, environments, at)[: options.get("max_environments")]
    keys = keys_of([run], series)
    episodes = {name: current_episode(run, name, at) for name in names}
    lines = {}
    for name in names:
        for one, key in keys.items():
            points = sorted((p for p in run.by_series[one] if p.environment == name), key=lambda p: p.position)
            if at.axis == "episode":
                lines[name, key] = [(p.env_step or 0, p) for p in points if p.episode == episodes[name]]
            else:
                lines[name, key] = list(enumerate(p for p in points if p.rl_step == at.number))
    extras = ("timestamp", "rl_step") if at.axis == "episode" else ("timestamp", "episode", "env_step")
    buckets = _buckets(names, keys, lines, options.get("buckets_count", 1000), extras if include_timestamps else ())
    return buckets, episodes


def run_buckets(runs, series, *, x_range=None, buckets_count=1000, include_timestamps=False):
    keys = keys_of(runs, series)
    lines = {
        (run.name, key): sorted(
            (point.rl_step, point)
            for point in run.by_series.get(one, [])
            if x_range is None or x_range.holds(point.rl_step)
        )
        for run in runs
        for one, key in keys.items()
    }
    ends = (x_range.lo, x_range.hi) if x_range else (None, None)
    extras = ("timestamp",) if include_timestamps else ()
    return _buckets([run.name for run in runs], keys, lines, buckets_count, extras, ends)


def _buckets(owners, keys, lines, buckets_count, extras, ends=(None, None)):
    xs = [x for line in lines.values() for x, _ in line] or [0]
    lo, hi = (found if given is None else given for given, found in zip(ends, (min(xs), max(xs)), strict=True))
    label_of = grid(lo, hi, buckets_count)
    cells, non_finite = {}, {}
    for (owner, key), line in lines.items():
        for label, members in grouped(line, lambda pair: label_of(pair[0])).items():
            points = [point for _, point in members]
            last = point_row(points[-1], key)
            cells.setdefault((owner, label), {}).update(
                {
                    (key, "value"): summarise("avg", points),
                    (key, "min"): summarise("min", points),
                    (key, "max"): summarise("max", points),
                    (key, "count"): sum(math.isfinite(point.value) for point in points),
                    **{(key, extra): last[extra] for extra in extras},
                }
            )
            for text in {repr(point.value) for point in points} & _NON_FINITE_NAMES.keys():
                marks = non_finite.setdefault((owner, key), {name: [] for name in _NON_FINITE_NAMES.values()})
                marks[_NON_FINITE_NAMES[text]].append(label)
    columns = [(key, quantity) for key in keys.values() for quantity in ("value", "min", "max", "count", *extras)]
    rows = sorted(cells, key=lambda row: (owners.index(row[0]), row[1]))
    return Buckets(set(columns), {row: {c: cells[row].get(c) for c in columns} for row in rows}, non_finite)
