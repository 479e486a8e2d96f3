"""A round: the `log_rollout` calls of all agents for one rollout, and the block of steps that they make together."""

import time
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.keep import Keep
from metrana.model.totals import Slots
from metrana.model.tracker import NEXT_STEP, Steps
from metrana.write.calls.attribute_calls import log_attribute_rows
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import REWARD
from metrana.write.calls.validation import CheckedLabels
from metrana.write.episodes.rollout_arguments import Rollout
from metrana.write.episodes.step_block import (
    Channel,
    ChannelKind,
    Column,
    Finals,
    ReportFault,
    Result,
    Source,
    StepBlock,
)

_CACHED_CHANNELS = 4096  # enough for hundreds of agents with a dozen series each


class Columns(NamedTuple):
    """The environments of a round."""

    source: Source
    env_ids: tuple[str, ...]
    numbers: Ints
    slots: Slots


class Round:
    """Calls belong to one round while they have the same ids, shape and RL step, and no labels repeat.

    Attributes:
        rollouts: Those that have come. They are dropped once nothing can need them again.
        called_at: When the latest came, by the monotonic clock.
        counted_before: For agents that missed their round and make another: the steps that the first one counted.
    """

    def __init__(self, columns: Columns, first: Rollout, keep: Keep) -> None:
        self.columns, self.keep = columns, keep
        self.rl_step = first.rl_step
        self.agents: set[CheckedLabels] = set()
        self.rollouts: list[Rollout] = []
        self.called_at = 0.0
        self.counted_before: np.ndarray | None = None
        self._signature = _signature(first)

    def takes(self, rollout: Rollout) -> bool:
        return rollout.labels not in self.agents and _signature(rollout) == self._signature

    def add(self, rollout: Rollout) -> None:
        self.agents.add(rollout.labels)
        self.rollouts.append(rollout)
        self.called_at = time.monotonic()

    def has_gaps(self) -> bool:
        """Whether some environment steps after padding, which is most likely where another agent has its turn."""
        valid = _flags(self.rollouts)[2]
        return valid is not None and bool((valid[1:] & ~valid[:-1]).any())

    def block(self, rollouts: Sequence[Rollout], report: ReportFault | None = None) -> StepBlock:
        terminated, truncated, valid = _flags(rollouts)
        first, values = rollouts[0], dict[Channel, Column]()
        for one in rollouts:
            present = one.valid
            for name, array in one.series.items():
                how = "sum" if name == REWARD else one.reductions.get(name)
                values[_channel(name, one.labels, "series", how)] = array, present
            for name, array in one.terms.items():
                values[_channel(name, one.labels, "trace", "sum")] = array, present
            for name, array in one.traces.items():
                values[_channel(name, one.labels, "trace", None)] = array, present
            for name, array in one.summarised.items():
                values[_channel(name, one.labels, "summary", None)] = array, present
            for name, array in one.results.items():
                values[_channel(name, one.labels, "result", "last")] = array, present
        return StepBlock(
            **self.columns._asdict(),
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            values=values,
            rl_step=self.rl_step,
            keep=self.keep,
            next_step_reset=first.autoreset == NEXT_STEP,
            step_every=first.step_every,
            phases=0 if first.step_every == 1 else np.arange(len(first.env_ids)),
            bounds={Result(name, one.labels): pair for one in rollouts for name, pair in one.bounds.items()},
            reduced=[reduced for one in rollouts for reduced in one.reduced],
            report=report,
        )


class FinalValues:
    """Finds each agent's `finals` at its own last step of an episode, which may lie in an earlier rollout."""

    def __init__(self) -> None:
        # By agent: the episode of its latest step in each column, and its `finals` there.
        self._latest: dict[CheckedLabels, tuple[Ints, dict[str, np.ndarray]]] = {}

    def of_ended(self, rollout: Rollout, steps: Steps) -> Finals:
        ended, labels = steps.ended, rollout.labels
        acted = steps.stepped & acting(rollout)
        episodes, earlier = self._latest.get(labels) or (np.full(acted.shape[1], -1), {})
        finals = []
        for index, (row, column, episode) in enumerate(zip(ended.row, ended.column, ended.episode, strict=True)):
            rows = (
                [row]
                if acted[row, column]
                else np.flatnonzero(acted[:, column] & (steps.episode[:, column] == episode))
            )
            if len(rows):
                arrays = {name: array[rows[-1], column] for name, array in rollout.finals.items()}
            else:
                arrays = {name: array[column] for name, array in earlier.items() if episodes[column] == episode}
            finals.append((index, {_channel(name, labels, "trace", None): array for name, array in arrays.items()}))
        if labels:  # without labels there is no other agent to carry the episode on
            at = len(acted) - 1 - acted[::-1].argmax(axis=0), np.arange(acted.shape[1])
            latest, absent = {name: array[at] for name, array in rollout.finals.items()}, ~acted.any(axis=0)
            if is_alike := _shapes(latest) == _shapes(earlier):
                for name, array in latest.items():
                    array[absent] = earlier[name][absent]
            self._latest[labels] = np.where(absent, episodes if is_alike else -1, steps.episode[at]), latest
        return finals


def acting(rollout: Rollout) -> np.ndarray:
    return np.ones_like(rollout.terminated) if rollout.valid is None else rollout.valid


def log_attributes(calls: Calls, rollout: Rollout, steps: Steps) -> None:
    """Each episode that begins in the rollout takes the values at its first step."""
    rows, columns = (steps.stepped & (steps.env_step == 0)).nonzero()
    if len(rows):
        firsts = {
            path: np.broadcast_to(array, steps.stepped.shape)[rows, columns]
            for path, array in rollout.attributes.items()
        }
        values = {path: first if first.dtype.kind in "biuf" else first.tolist() for path, first in firsts.items()}
        place = rollout.env_ids, columns, steps.episode[rows, columns], rollout.rl_step
        log_attribute_rows(calls, *place, values, rollout.evaluation)


def _flags(rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The environments' own `terminated`, `truncated` and `valid`.

    An environment steps where any agent does. Its episode ends where all the agents that step are done.
    """
    if len(rollouts) == 1:
        return rollouts[0].terminated, rollouts[0].truncated, rollouts[0].valid
    absent = [~acting(one) for one in rollouts]
    terminated = reduce(np.logical_and, (one.terminated | out for one, out in zip(rollouts, absent, strict=True)))
    done = (one.terminated | one.truncated | out for one, out in zip(rollouts, absent, strict=True))
    return terminated, reduce(np.logical_and, done), ~reduce(np.logical_and, absent)


@lru_cache(maxsize=_CACHED_CHANNELS)
def _channel(name: str, labels: CheckedLabels, kind: ChannelKind, how: str | None) -> Channel:
    return Channel(name, dict(labels), kind, how)


def _signature(rollout: Rollout) -> tuple[object, ...]:
    return rollout.rl_step, rollout.terminated.shape, rollout.autoreset


def _shapes(arrays: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
