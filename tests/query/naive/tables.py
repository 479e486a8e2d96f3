"""The environments table, the episodes table and the runs table."""

import math
from functools import partial
from typing import NamedTuple

from tests.query.naive.data import Refused, highest
from tests.query.naive.maths import count_non_finite
from tests.query.naive.selectors import Anchor, Range, Selection, Subject, filtered_and_ordered, selectors_in


class Table(NamedTuple):
    rows: list
    total_count: int
    non_finite_points: range  # every defensible count: columns may share a point


def default_anchor(run):
    if run.latest_episode is None:
        return Anchor("rl_step", run.latest_rl_step or 0)
    return Anchor("episode", run.latest_episode)


def current_episode(run, environment, at, completed=False):
    if completed:
        ended = {episode: step for (name, episode), step in run.ended.items() if name == environment}
        return highest(e for e, step in ended.items() if (e if at.axis == "episode" else step) <= at.number)
    reach = at if isinstance(at, Range) else Range(at.axis, 0, at.number)
    return highest(p.episode for p in run.by_environment[environment] if reach.holds(getattr(p, at.axis)))


def _environment(run, name, at, completed):
    episode = current_episode(run, name, at, completed)

    def points(selector):
        if isinstance(at, Anchor) and (completed or at.axis == "episode"):
            return selector.among(run.episodes.get((name, episode), []))
        inside = [p for p in selector.among(run.by_environment[name]) if at.holds(getattr(p, at.axis))]
        if isinstance(at, Range):
            return inside
        # The step's non-finite points are skipped first, so all of them count; then the episode is chosen.
        chosen = highest(point.episode for point in inside if math.isfinite(point.value))
        return [point for point in inside if point.episode == chosen or not math.isfinite(point.value)]

    return Subject(partial(run.attribute, name, episode=episode), points)


def episode_subject(run, environment, episode):
    points = run.episodes[environment, episode]
    return Subject(partial(run.attribute, environment, episode=episode), lambda selector: selector.among(points))


def _table(subjects, leading, limit, filter=None, order_by=(), attributes=(), series_summaries=(), skip=0):
    kept = filtered_and_ordered(subjects, filter, order_by)
    page = kept[skip:][:limit]
    rows = [
        {
            **leading(key),
            **{path: subjects[key].attribute(path) for path in attributes},
            **{summary.real().render(): summary.of(subjects[key]) for summary in series_summaries},
        }
        for key in page
    ]
    skipped = [sum(count_non_finite(subjects[key].points(summary)) for key in page) for summary in series_summaries]
    return Table(rows, len(kept), range(max(skipped, default=0), sum(skipped) + 1))


def _selectors(options):
    return selectors_in(options.get("filter"), *options.get("order_by", ()), *options.get("series_summaries", ()))


def environments_table(run, *, at=None, completed=False, max_environments=None, **options):
    at = at or default_anchor(run)
    if completed and isinstance(at, Range):
        raise Refused("completed needs an anchor")
    run.check(_selectors(options), by_episode=at.axis == "episode" or completed)
    subjects = {
        name: _environment(run, name, at, completed)
        for name in run.environments
        if isinstance(at, Anchor) or any(at.holds(getattr(point, at.axis)) for point in run.by_environment[name])
    }

    def leading(name):
        return {
            "environment_id": name,
            "latest_episode": run.latest[name][0],
            "latest_rl_step": run.latest[name][1],
            "current_episode": current_episode(run, name, at, completed),
        }

    return _table(subjects, leading, max_environments, **options)


def select_environments(run, environments, at):
    if environments is None:
        return run.environments
    if isinstance(environments, str | list):
        return [environments] if isinstance(environments, str) else environments
    selection = environments if isinstance(environments, Selection) else Selection(environments)
    table = environments_table(run, at=at, filter=selection.filter, order_by=selection.order_by)
    return [row["environment_id"] for row in table.rows]


def episodes_table(
    run, *, environments=None, x_range=None, ended_in=None, completed=False, max_episodes=None, **options
):
    run.check(_selectors(options), by_episode=True)
    names = select_environments(run, environments, x_range or ended_in)

    def span(key):
        steps = [point.rl_step for point in run.episodes[key]]
        return min(steps), max(steps)

    def in_range(key):
        if ended_in is not None and not (key in run.ended and ended_in.holds(run.ended[key])):
            return False
        if x_range is None or x_range.axis == "episode":
            return x_range is None or x_range.holds(key[1])
        first, last = span(key)
        return any(x_range.holds(step) for step in range(first, last + 1))

    subjects = {
        key: episode_subject(run, *key)
        for key in sorted(run.episodes)
        if key[0] in names and in_range(key) and (key in run.ended or not completed)
    }
    columns = ("environment_id", "episode", "first_rl_step", "last_rl_step")
    return _table(subjects, lambda key: dict(zip(columns, key + span(key), strict=True)), max_episodes, **options)


def runs_table(runs, *, experiment=None, max_runs=None, **options):
    """`runs` are oldest first."""
    for run in runs:
        run.check(_selectors(options))
    by_name = {run.name: run for run in reversed(runs) if experiment in (None, run.experiment)}
    subjects = {name: Subject(run.attributes.get, run.points_of) for name, run in by_name.items()}
    return _table(subjects, lambda name: {"name": name, "experiment": by_name[name].experiment}, max_runs, **options)
