"""A batch: what one transaction writes. It goes by names alone, so it means the same whenever it arrives."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from metrana.model.attributes import StoredAttribute
from metrana.model.series import SeriesIdentity
from metrana.store.records.columns import Floats, Ints, Points, no_points

StreamName = tuple[SeriesIdentity, str]  # a series and an environment


def now_micros() -> int:
    return time.time_ns() // 1000


class RunPoints(NamedTuple):
    """Run-level points. `series` indexes the batch's `run_series`; `rl_step` is what a rewind goes by."""

    series: Ints
    step: Ints
    rl_step: Ints
    timestamp: Ints
    logged_at: Ints
    value: Floats

    def take(self, selection: Any) -> "RunPoints":
        return RunPoints(*(column[selection] for column in self))


class EnvironmentAttribute(NamedTuple):
    """With `or_current`, the episode is raised to the environment's current one in the store."""

    environment: str
    path: str
    episode: int
    rl_step: int | None
    value: StoredAttribute
    logged_at: int
    or_current: bool = False


class RunAttribute(NamedTuple):
    path: str
    rl_step: int | None
    value: StoredAttribute
    logged_at: int


class TagChange(NamedTuple):
    tag: str
    present: bool
    logged_at: int


@dataclass
class Batch:
    """In `steps` and `episodes`, `environment` is a key of `streams`, and each stream's points stand together."""

    streams: dict[int, StreamName] = field(default_factory=dict)
    steps: Points = field(default_factory=no_points)
    episodes: Points = field(default_factory=no_points)
    numbered: list[int] = field(default_factory=list)  # episode streams whose writer chose the episodes by counting
    run_series: dict[int, SeriesIdentity] = field(default_factory=dict)
    run_points: RunPoints = field(default_factory=lambda: RunPoints(*no_points()))
    environment_attributes: list[EnvironmentAttribute] = field(default_factory=list)
    run_attributes: list[RunAttribute] = field(default_factory=list)
    tags: list[TagChange] = field(default_factory=list)
    descriptions: dict[str, str] = field(default_factory=dict)

    @property
    def points(self) -> int:
        return len(self.steps.value) + len(self.episodes.value) + len(self.run_points.value)

    @property
    def changes(self) -> int:
        """How many things other than points it holds."""
        return len(self.environment_attributes) + len(self.run_attributes) + len(self.tags) + len(self.descriptions)

    def __bool__(self) -> bool:
        return bool(self.points or self.changes)

    def split(self, rl_step: int) -> tuple["Batch", "Batch"]:
        """What was logged up to this RL step, and what was logged after it."""
        return self._side(rl_step, after=False), replace(self._side(rl_step, after=True), tags=[], descriptions={})

    def _side(self, rl_step: int, *, after: bool) -> "Batch":
        steps = self.steps.take((self.steps.rl_step > rl_step) == after)
        episodes = self.episodes.take((self.episodes.rl_step > rl_step) == after)
        run_points = self.run_points.take((self.run_points.rl_step > rl_step) == after)
        return replace(
            self,
            streams={key: self.streams[key] for key in np.union1d(steps.environment, episodes.environment).tolist()},
            steps=steps,
            episodes=episodes,
            run_series={key: self.run_series[key] for key in np.unique(run_points.series).tolist()},
            run_points=run_points,
            environment_attributes=[a for a in self.environment_attributes if ((a.rl_step or 0) > rl_step) == after],
            run_attributes=[a for a in self.run_attributes if ((a.rl_step or 0) > rl_step) == after],
        )


class Envelope(NamedTuple):
    """Who sent a batch, and when. Times are in microseconds."""

    run: str  # the run's uid
    writer: str
    sequence: int  # from 1; 0 for a heartbeat, which holds nothing and may be repeated
    rewinds: int  # how many the run had when the writer joined it
    began_at: int  # no later than the batch's first call
    sealed_at: int
    status: str | None = None
    closing: bool = False
