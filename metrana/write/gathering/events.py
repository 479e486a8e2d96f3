"""What a recorder appends to a `StepBacklog`: plain data that nobody changes afterwards, unless it says so.

These events are never stored, and have nothing to do with those of a run's timeline, which `log_event` writes.
A slot is an environment's index in the backlog. Times are milliseconds since the epoch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.summaries import SummaryLayout
from metrana.write.episodes.step_block import Channel
from metrana.write.gathering.held_steps import HeldSteps

# After this many, a recorder has its backlog drained. More would take memory, and fewer make each value slower to log.
MAX_WAITING_VALUES = 2**19
STEP_WEIGHT = 64  # in values: the memory that a waiting step takes besides its values

# One environment's step: its slot, the RL step, the time, and values by channel. A bare tuple is quickest to make.
Step = tuple[int, int, int, dict[Channel, Any]]


class VectorStep(NamedTuple):
    """A step of all environments. Each channel has `[N, ...]` values, and a mask of those that are present."""

    rl_step: int
    time: int
    stepped: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    values: dict[Channel, tuple[np.ndarray, np.ndarray]]


class NewEnvironments(NamedTuple):
    """More environments, which take the next slots."""

    env_ids: Sequence[str]
    first_episodes: Sequence[int]


class Restart(NamedTuple):
    """These environments abandon their episodes. The next ones are joined after `from_step` steps."""

    slots: Sequence[int] | np.ndarray
    from_step: int = 0


class NoResults(NamedTuple):
    """These environments' current episodes keep their steps and traces, and get no results."""

    slots: np.ndarray


@dataclass(eq=False, slots=True)
class StepCount:
    """The steps that count towards `total_env_steps` at one RL step. It goes on growing until the next one comes."""

    rl_step: int
    steps: int = 0
    _taken: int | None = None

    @property
    def has_grown(self) -> bool:
        return self.steps != self._taken

    def take(self) -> int:
        """The steps that are new."""
        before, self._taken = self._taken or 0, self.steps
        return self._taken - before


class EpisodeStart(NamedTuple):
    """Follows the first step of these environments' episodes.

    Attributes:
        attributes: By path, a value for each slot; None if attributes are not recorded.
        resets: For each slot, what it takes to repeat its reset, if that is known.
    """

    slots: np.ndarray
    attributes: Mapping[str, Any] | None
    resets: Sequence[Mapping[str, Any] | None] | None


@dataclass(slots=True)
class EpisodeEnd:
    """Follows the last step of an episode.

    Attributes:
        results: Its `EPISODE` points besides the channels' own reductions.
        final: The observation that its last step returned.
        held: Its observations and actions, for its summaries.
        episode: Its number, which the backlog fills in.
    """

    slot: int
    truncated: bool
    rl_step: int
    time: int
    results: Mapping[Channel, float]
    final: Mapping[Channel, Any]
    held: Sequence[HeldSteps] = ()
    episode: int | None = None


class ReducedEpisodes(NamedTuple):
    """Follows a `VectorStep`: the aggregates of the episodes that it ended. Their `rows` are not filled in."""

    reduced: Sequence[Reduced]


class OpenAggregates(NamedTuple):
    """Those of these environments' open episodes, which may never end, to be stored if they are not finite."""

    slots: np.ndarray
    rl_step: int
    layout: SummaryLayout
    aggregates: Aggregates


class LateValues(NamedTuple):
    """`[T, N]` values for the latest T steps, which were not known when those were taken."""

    time: int
    values: Mapping[Channel, np.ndarray]
