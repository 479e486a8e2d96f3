"""Reductions across environments, episodes and runs."""

from functools import cache, partial
from typing import NamedTuple

from tests.query.naive.data import RUN, grouped, highest
from tests.query.naive.maths import count_non_finite, grid, reduce, summarise
from tests.query.naive.selectors import Label, Selector, Subject, is_missing, selectors_in
from tests.query.naive.tables import episode_subject


class Aggregate(NamedTuple):
    rows: dict  # (*group keys, label) to {column: value}
    non_finite_points: int


def places(run, axis):
    """The x of each episode or RL step that has one."""
    if axis in ("episode", "rl_step"):
        return {getattr(point, axis): getattr(point, axis) for point in run.points}
    totals = grouped(run.points_of(Selector("total_env_steps", RUN)), lambda point: point.rl_step)
    if axis == "total_env_steps":
        return {step: int(sum(point.value for point in points)) for step, points in totals.items()}
    return {step: (points[0].timestamp - run.began) // 1000 for step, points in totals.items()}


def _grid(run, x_range, buckets):
    hi = highest(places(run, x_range.axis).values()) if x_range.hi is None else x_range.hi
    return grid(x_range.lo or 0, hi or 0, **buckets)


def group_of(groupings, subject, point):
    keys = (dict(point.series.labels).get(by.key) if isinstance(by, Label) else by.of(subject) for by in groupings)
    return tuple(None if is_missing(key) else key for key in keys)


def across(members, function, aggregations, counted):
    """`members` holds (row, unit, point): a unit's points are summarised, and then a row's units are reduced."""
    rows = {}
    for row, triples in grouped(members, lambda triple: triple[0]).items():
        units = grouped(triples, lambda triple: triple[1]).values()
        summaries = [summarise(function, [point for *_, point in unit]) for unit in units]
        if values := [summary for summary in summaries if summary is not None]:
            rows[row] = {**{name: reduce(name, values) for name in aggregations}, counted: len(values)}
    return Aggregate(rows, count_non_finite(point for *_, point in members))


def across_environments(run, series, x_range, *, aggregations=("avg",), filter=None, group_by=(), **buckets):
    run.check(selectors_in(series, filter, *group_by), by_episode=x_range.axis == "episode")
    place, label_of = places(run, x_range.axis), _grid(run, x_range, buckets)

    def cell_of(point):
        return point.environment, place.get(point.episode if x_range.axis == "episode" else point.rl_step)

    cells = cache(lambda selector: grouped(run.points_of(selector), cell_of))
    members = []
    for (environment, x), points in cells(series).items():
        for point in points if x_range.holds(x) else ():
            attribute = partial(run.attribute, environment, episode=point.episode)
            subject = Subject(attribute, lambda selector, cell=(environment, x): cells(selector)[cell])
            if filter is None or filter.of(subject):
                members.append(((*group_of(group_by, subject, point), label_of(x)), environment, point))
    return across(members, series.function, aggregations, "environments")


def across_episodes(run, series, x_range=None, *, aggregations=("avg",), filter=None, group_by=(), **buckets):
    run.check(selectors_in(series, filter, *group_by), by_episode=True)
    if x_range:
        place, label_of = places(run, x_range.axis), _grid(run, x_range, buckets)
    members = []
    for (environment, episode), ended in run.ended.items():
        label = ()
        if x_range:
            x = place.get(episode if x_range.axis == "episode" else ended)
            if not x_range.holds(x):
                continue
            label = (label_of(x),)
        subject = episode_subject(run, environment, episode)
        if filter is None or filter.of(subject):
            for point in subject.points(series):
                members.append(((*group_of(group_by, subject, point), *label), (environment, episode), point))
    return across(members, series.function, aggregations, "episodes")


def across_runs(groups, series, *, aggregations, x_range, buckets_count=None):
    for runs in groups.values():
        for run in runs:
            run.check([series])
    label_of = grid(x_range.lo, x_range.hi, buckets_count)
    members = [
        ((group, label_of(point.rl_step)), run.name, point)
        for group, runs in groups.items()
        for run in runs
        for point in run.points_of(series)
        if x_range.holds(point.rl_step)
    ]
    return across(members, series.function or "avg", aggregations, "runs")


def _curve(run, series, x_range, buckets):
    if series.scale == RUN:
        label_of = grid(x_range.lo or 0, x_range.hi, **buckets)
        points = [point for point in run.points_of(series) if x_range.holds(point.rl_step)]
        run.check([series])
        rows = across([((label_of(p.rl_step),), run.name, p) for p in points], series.function, ["avg"], "runs").rows
    else:
        episodic = all(point.episode is not None for point in run.points_of(series))
        episodic &= bool(run.ended) or x_range.axis == "episode"
        rows = (across_episodes if episodic else across_environments)(run, series, x_range, **buckets).rows
    return {x: row["avg"].value for (x,), row in rows.items()}


def _share_kept(runs, min_runs, width):
    """`runs` are sets of positions. Of those where enough runs have begun and not ended, how many do enough have?"""
    runs = [positions for positions in runs if positions]
    needed = min(min_runs or len(runs), len(runs))
    equally_far = bool(runs) and sum(max(run) >= 0.9 * max(map(max, runs)) for run in runs) >= needed
    runs = [{x // width for x in run} for run in runs]
    covered = [
        x
        for x in set().union(*runs)
        if min(sum(min(run) <= x for run in runs), sum(max(run) >= x for run in runs)) >= needed
    ]
    return sum(sum(x in run for run in runs) >= needed for x in covered) / len(covered) if covered else not equally_far


def _chosen_width(groups, x_range, min_runs):
    def least_share(width):
        from_start = ([{x - (x_range.lo or 0) for x in run} for run in runs] for runs in groups)
        return min(_share_kept(runs, min_runs, width) for runs in from_start)

    if least_share(1) > 0 if x_range.axis in ("episode", "rl_step") else least_share(1) >= 0.5:
        return 1
    return next(w for power in range(17) for w in (10**power, 2 * 10**power, 5 * 10**power) if least_share(w) >= 0.9)


def curves(groups, series, x_range, *, min_runs=None, **buckets):
    """For each (group, x) that enough runs reach, their values."""
    everyone = [run for runs in groups.values() for run in runs]
    if x_range.hi is None and series.scale == RUN:
        latest = highest(p.rl_step for run in everyone for p in run.points_of(series) if x_range.holds(p.rl_step))
        x_range = type(x_range)(x_range.axis, x_range.lo, latest or 0)
    elif x_range.hi is None:
        latest = highest(x for run in everyone for x in places(run, x_range.axis).values())
        x_range = type(x_range)(x_range.axis, x_range.lo, latest or 0)
    if not buckets:
        positions = [[set(_curve(run, series, x_range, {})) for run in runs] for runs in groups.values()]
        buckets = {"bucket_width": _chosen_width(positions, x_range, min_runs)}
    values = {}
    for group, runs in groups.items():
        for run in runs:
            for x, value in _curve(run, series, x_range, buckets).items():
                values.setdefault((group, x), []).append(value)
    return {key: found for key, found in values.items() if len(found) >= (min_runs or len(groups[key[0]]))}
