"""Several series at once, bins by quantiles, curves within the episode, and runs' scores."""

import math
from fractions import Fraction

from tests.query.naive import aggregates
from tests.query.naive.data import Refused, grouped
from tests.query.naive.maths import grid, summarise
from tests.query.naive.selectors import Attribute, Bins, selectors_in
from tests.query.naive.tables import episode_subject


def of_several(model, run, series, **options):
    """Keyed by the metric, if the summaries differ in nothing else."""
    alike = len({(one.scale, one.labels, one.function) for one in series}) == 1
    each = {one.metric if alike else one.real().render(): model(run, one, **options) for one in series}
    rows = {(name, *key): row for name, found in each.items() for key, row in found.rows.items()}
    return aggregates.Aggregate(rows, sum(found.non_finite_points for found in each.values()))


def by_quantiles(model, run, series, path, count, **options):
    """Each episode or environment goes to the share in which the middle of those with its value falls."""
    whole_range = {**options, "aggregations": ["min"], **({"buckets_count": 1} if "x_range" in options else {})}
    rows = model(run, series, group_by=[Attribute(path)], **whole_range).rows
    values = sorted(key[0] for key, row in rows.items() if key[0] is not None for _ in range(list(row.values())[-1]))
    values = [value for value in values if math.isfinite(value)]

    def share(value):
        return math.floor(Fraction(2 * values.index(value) + values.count(value), 2 * len(values)) * count)

    edges = sorted(min(alike) for alike in grouped(set(values), share).values())
    return model(run, series, group_by=[Bins(path, (*(edges or [-math.inf]), math.inf))], **options)


def within_episodes(
    run, series, *, during=None, steps=None, aggregations=("avg",), filter=None, group_by=(), bucket_width=1
):
    run.check(selectors_in(series, filter, *group_by), by_episode=True)
    if any(point.env_step is None for point in run.points_of(series)):
        raise Refused("no steps")
    place = aggregates.places(run, during.axis) if during else {}
    label_of, members = grid((steps and steps.lo) or 0, None, bucket_width=bucket_width), []
    for (environment, episode), ended in run.ended.items():
        subject = episode_subject(run, environment, episode)
        if during and not during.holds(place.get(episode if during.axis == "episode" else ended)):
            continue
        for point in subject.points(series) if filter is None or filter.of(subject) else ():
            if steps is None or steps.holds(point.env_step):
                row = (*aggregates.group_of(group_by, subject, point), label_of(point.env_step))
                members.append((row, (environment, episode), point))
    return aggregates.across(members, series.function, aggregations, "episodes")


def scores(run, series):
    """The run's final and best score; None where it has none."""
    points = run.points_of(series)
    steps = [point.rl_step for point in points] or [0]
    tenths = grouped(points, lambda point: (max(steps) - point.rl_step) * 10 // (max(steps) - min(steps) + 1))
    means = {tenth: summarise("avg", own) for tenth, own in tenths.items()}
    return means.get(0), max(filter(None, means.values()), default=None)
