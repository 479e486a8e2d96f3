"""What a recorder appends to a `StepBacklog`: plain data that nobody changes afterwards.

A slot is an environment's index in the backlog. Times are milliseconds since the epoch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass(eq=False, slots=True)
class Channel:
    """One quantity that steps have, such as an agent's reward.

    Attributes:
        kind: How its steps are stored. A "fault" is not: it marks the steps at which others could not be read.
        how: The reduction that gives its `EPISODE` point, if it has one.
        fault: The channel that, if an episode has it at any step, withholds that point.
    """

    name: str
    labels: dict[str, str] | None = None
    kind: Literal["series", "trace", "fault"] = "series"
    how: str | None = None
    fault: "Channel | None" = None

    @property
    def episode_name(self) -> str:
        return "episode_reward" if self.name == "reward" else self.name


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


class Arrival(NamedTuple):
    """More environments, which take the next slots."""

    env_ids: Sequence[str]
    first_episodes: Sequence[int]


class Restart(NamedTuple):
    """These environments abandon their episodes. The next ones are joined after `from_step` steps."""

    slots: Sequence[int] | np.ndarray
    from_step: int = 0


class Opening(NamedTuple):
    """Follows the first step of these environments' episodes.

    Attributes:
        attributes: By path, a value for each slot; None if attributes are not recorded.
        resets: For each slot, what it takes to repeat its reset, if that is known.
    """

    slots: np.ndarray
    attributes: Mapping[str, Any] | None
    resets: Sequence[Mapping[str, Any] | None] | None


@dataclass(slots=True)
class Ending:
    """Follows the last step of an episode.

    Attributes:
        results: Its `EPISODE` points besides the channels' own reductions.
        final: The observation that its last step returned.
        episode: Its number, which the backlog fills in.
    """

    slot: int
    truncated: bool
    rl_step: int
    time: int
    results: Mapping[Channel, float]
    final: Mapping[Channel, Any]
    episode: int | None = None


class Afterthought(NamedTuple):
    """`[T, N]` values for the latest T steps, which were not known when those were taken."""

    time: int
    values: Mapping[Channel, np.ndarray]
