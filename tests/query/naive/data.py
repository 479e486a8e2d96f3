"""A run as the calls that wrote it describe it."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

STEP, EPISODE, RUN = "ENVIRONMENT_STEP", "EPISODE", "ML_STEP"


class Refused(Exception):
    """The query must raise `QueryValueError`."""


class Undecided(Exception):
    """Rounding may tip the answer either way, so there is no single right one."""


class Series(NamedTuple):
    metric: str
    scale: str
    labels: tuple = ()

    def key(self, among=()):
        text = self.metric
        if self.labels:
            text += "{" + ",".join(f"{key}={value}" for key, value in self.labels) + "}"
        at_both_scales = any(other.metric == self.metric and other.scale == STEP for other in among)
        return f"{text}@EPISODE" if self.scale == EPISODE and at_both_scales else text


class Point(NamedTuple):
    environment: str | None
    series: Series
    episode: int | None
    env_step: int | None
    rl_step: int  # of a run-level point, its step
    timestamp: int
    value: float

    @property
    def position(self):
        if self.series.scale == RUN:
            return (self.rl_step, 0)
        return (-1 if self.episode is None else self.episode, self.env_step or 0)


class AttributeCall(NamedTuple):
    environment: str
    path: str
    episode: int
    value: object


def highest(numbers):
    return max((number for number in numbers if number is not None), default=None)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class NaiveRun:
    def __init__(self, name, points, attribute_calls=(), *, began=0, experiment=None, attributes=None):
        self.name, self.began, self.experiment, self.attributes = name, began, experiment, attributes or {}
        self.run_points = [point for point in points if point.series.scale == RUN]
        self.points = [point for point in points if point.series.scale != RUN]
        self.by_environment = grouped(self.points, lambda point: point.environment)
        self.by_series = grouped(points, lambda point: point.series)
        self.versions = {}
        for call in attribute_calls:
            self.versions.setdefault((call.environment, call.path), {})[call.episode] = call.value
        self.environments = sorted({*self.by_environment, *(environment for environment, _ in self.versions)})
        self.latest_episode = highest(point.episode for point in self.points)
        self.latest_rl_step = highest(point.rl_step for point in self.points)

    @cached_property
    def latest(self):
        """Each environment's latest episode and RL step."""
        return {
            name: tuple(highest(getattr(p, axis) for p in self.by_environment[name]) for axis in ("episode", "rl_step"))
            for name in self.environments
        }

    @cached_property
    def episodes(self):
        episodic = (point for point in self.points if point.episode is not None)
        return dict(grouped(episodic, lambda point: (point.environment, point.episode)))

    @cached_property
    def ended(self):
        """The RL step at which each completed episode ended."""
        ends = {key: [p.rl_step for p in points if p.series.scale == EPISODE] for key, points in self.episodes.items()}
        return {key: min(steps) for key, steps in ends.items() if steps}

    def attribute(self, environment, path, episode):
        if path == "environment_id":
            return environment
        if path in ("latest_episode", "latest_rl_step"):
            return self.latest[environment][path == "latest_rl_step"]
        versions = self.versions.get((environment, path), {})
        return versions.get(highest(since for since in versions if episode is None or since <= episode))

    def series_of(self, selector):
        return [series for series in self.by_series if selector.matches(series)]

    def points_of(self, selector):
        return [point for series in self.series_of(selector) for point in self.by_series[series]]

    def check(self, selectors, *, by_episode=False):
        """Raise `Refused` if one of the selectors cannot be answered on this axis."""
        for selector in selectors:
            points = self.points_of(selector)
            if by_episode and any(point.episode is None for point in points):
                raise Refused("non-episodic")
            streams = {(point.environment, point.series) for point in points}
            if selector.function in ("first", "last") and len(streams) > len({name for name, _ in streams}):
                raise Refused("first or last of several series")
