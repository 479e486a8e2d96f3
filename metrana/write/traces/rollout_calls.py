"""`log_rollout`: from a trainer's buffer to steps, episode results, attributes and traces.

The calls of several agents for one rollout are a round. Only the whole round says where an environment stepped and
where its episodes ended. So a call waits until all the agents of the round before have come, or the next round begins.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.model.tracker import EpisodeTracker, Steps
from metrana.write.calls.attribute_calls import log_attribute_rows
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.run_point_calls import last_point, log_run_points
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import log_block
from metrana.write.traces.blocks import TraceBlock, Traced, log_traces
from metrana.write.traces.rollout_arguments import Rollout

_log = logging.getLogger("metrana")

_RETURN = "episode_reward"
_MOST_OPEN_ROUNDS = 32
_MOST_GROUPS = 256  # lists of ids that are remembered; a trainer of language models has another in every call

Agent = tuple[tuple[str, str], ...]  # its labels


def log_rollout(calls: Calls, rollout: Rollout, keep: Keep) -> None:
    if rollout.terminated.size:
        calls.memory(Rollouts).timelines[rollout.evaluation].log(calls, rollout, keep)


class Rollouts:
    """What a writer's `log_rollout` calls carry from one to the next. Evaluation has episodes of its own."""

    def __init__(self) -> None:
        self.timelines = {evaluation: _Timeline() for evaluation in (False, True)}

    def settle(self, calls: Calls) -> None:
        for timeline in self.timelines.values():
            timeline.settle(calls)


class _Clock(NamedTuple):
    """The environments' own flags in a round."""

    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None

    @classmethod
    def of(cls, rollouts: Sequence[Rollout]) -> "_Clock":
        """An environment steps where any agent does. Its episode ends where all the agents that step are done."""
        if len(rollouts) == 1:
            return cls(rollouts[0].terminated, rollouts[0].truncated, rollouts[0].valid)
        valid = np.array([_acting(one) for one in rollouts])
        terminated, truncated = np.array([(one.terminated, one.truncated) for one in rollouts]).swapaxes(0, 1)
        done, ended = (np.all(flags | ~valid, axis=0) for flags in (terminated | truncated, terminated))
        return cls(ended, done, np.asarray(valid.any(axis=0)))


class _Round:
    """The calls for one rollout of some environments."""

    def __init__(self, first: Rollout, slots: np.ndarray, keep: Keep) -> None:
        self.env_ids, self.slots, self.keep = first.env_ids, slots, keep
        self.signature = _signature(first)
        self.agents: set[Agent] = set()
        self.waiting: list[Rollout] = []

    def takes(self, rollout: Rollout) -> bool:
        return rollout.labels not in self.agents and _signature(rollout) == self.signature


class _Numbered(NamedTuple):
    """A round that has been written."""

    round: _Round
    steps: Steps
    padding: np.ndarray
    done: np.ndarray


class _Timeline:
    """The episodes of training, or those of evaluation."""

    def __init__(self) -> None:
        self._tracker = EpisodeTracker()
        self._slot_of: dict[str, int] = {}
        self._groups: dict[tuple[str, ...], np.ndarray] = {}
        self._rl_steps = np.zeros(0, dtype=np.int64)  # each environment's latest
        self._open: dict[tuple[str, ...], _Round] = {}
        self._written: dict[tuple[str, ...], _Round] = {}  # these environments' last round
        self._latest: _Numbered | None = None  # of the last of all, which the tracker can still add to
        self._count: _StepCount | None = None

    def log(self, calls: Calls, rollout: Rollout, keep: Keep) -> None:
        ids = rollout.env_ids
        current = self._open.get(ids)
        if current is None and ids in self._written and self._written[ids].takes(rollout):
            self._join_late(calls, self._written[ids], rollout)
            return
        if current is None or not current.takes(rollout):
            slots = self._slots(calls, rollout)
            for other in list(self._open.values()):
                if len(self._open) > _MOST_OPEN_ROUNDS or np.isin(other.slots, slots).any():
                    self._write(calls, other)
            current = _Round(rollout, slots, keep)
        current.agents.add(rollout.labels)
        if current.agents >= (self._written[ids].agents if ids in self._written else {()}):
            current.waiting.append(rollout)
            self._write(calls, current)
        else:
            current.waiting.append(rollout.copy())
            self._open[ids] = current
            self._rl_steps[current.slots] = rollout.rl_step
            calls.add([], rollout.rl_step)

    def settle(self, calls: Calls) -> None:
        for waiting in list(self._open.values()):
            try:
                self._write(calls, waiting)
            except MetranaValidationError as error:  # its call has returned, and a flush must go on
                _log.warning("Could not store a rollout: %s", error)

    def latest_episode(self, env_id: str) -> int | None:
        """The episode of the environment's latest step, if that came through here."""
        slot = self._slot_of.get(env_id)
        if slot is None or self._rl_steps[slot] < 0:
            return None
        return int(self._tracker.episode[slot]) - int(self._tracker.length[slot] == 0)

    def _slots(self, calls: Calls, rollout: Rollout) -> np.ndarray:
        """The environments' places in the tracker. A new one carries on after the run's latest episode in it."""
        ids = rollout.env_ids
        if (slots := self._groups.get(ids)) is None:
            if new := [name for name in ids if name not in self._slot_of]:
                episodes = calls.latest_of(new)[1]
                if self._count is None and not rollout.evaluation:
                    self._count = _StepCount(calls, ids[0], resumed=bool((episodes >= 0).any()))
                self._slot_of.update(zip(new, range(len(self._tracker), len(self._tracker) + len(new)), strict=True))
                self._tracker.grow(episodes + 1)
                self._rl_steps = np.concatenate([self._rl_steps, np.full(len(new), -1)])
            if len(self._groups) >= _MOST_GROUPS:
                self._groups.clear()
                self._written.clear()
            slots = self._groups[ids] = np.array([self._slot_of[name] for name in ids])
        if (latest := int(self._rl_steps[slots].max())) > rollout.rl_step:
            raise MetranaValidationError(
                f"rl_step cannot go back to {rollout.rl_step}: these environments have steps at {latest}. "
                "To resume from a checkpoint, pass rewind_to_rl_step to metrana.init."
            )
        return slots

    def _write(self, calls: Calls, finished: _Round) -> None:
        self._open.pop(finished.env_ids, None)
        rollouts, finished.waiting = finished.waiting, []
        (first, *others), tracker, slots = rollouts, self._tracker, finished.slots
        clock = _Clock.of(rollouts)
        tracker.autoreset = first.autoreset
        if any(one.after_reset for one in rollouts):
            tracker.reset(slots)
        steps = tracker.advance(*clock, slots=slots, accept=lambda steps: _log_series(calls, first, steps))
        padding = np.zeros_like(clock.terminated) if clock.valid is None else ~clock.valid
        self._latest = _Numbered(finished, steps, padding, clock.terminated | clock.truncated)
        self._written[first.env_ids] = finished
        self._rl_steps[slots] = first.rl_step
        if self._count is not None:
            self._count.add(calls, steps.count, first.rl_step)
        self._log_episodes(calls, finished, rollouts, steps, with_clock=True)
        for rollout in others:
            _log_series(calls, rollout, steps)

    def _join_late(self, calls: Calls, written: _Round, rollout: Rollout) -> None:
        """An agent that was not waited for must fit the clock that the others have set."""
        assert self._latest is not None
        latest, steps, padding, done = self._latest
        goes_on = steps.stepped & done & ~(rollout.terminated | rollout.truncated)
        if latest is not written or (_acting(rollout) & (goes_on | padding)).any():
            raise MetranaValidationError(
                f"labels={dict(rollout.labels)} comes after the other agents have settled this rollout's steps and "
                "episodes, and does not fit them. Log every agent in every rollout, with valid=False where it is "
                "absent, and do not flush between them."
            )
        _log_series(calls, rollout, steps)
        written.agents.add(rollout.labels)
        self._log_episodes(calls, written, [rollout], steps, with_clock=False)

    def _log_episodes(
        self, calls: Calls, current: _Round, rollouts: Sequence[Rollout], steps: Steps, *, with_clock: bool
    ) -> None:
        """Everything but the series of steps. `with_clock` adds what the agents share."""
        tracker, first, ended = self._tracker, rollouts[0], steps.ended
        for one in rollouts:
            for name, values in {_RETURN: one.series["reward"], **one.terms}.items():
                tracker.add((name, one.labels), values, one.valid)
            _log_attributes(calls, one, steps)
        # An agent that is missing from the round still has a return, for the steps that it took before.
        totals = [
            (name, agent, values, known)
            for (name, agent), (values, known) in tracker.totals().items()
            if with_clock or agent == first.labels
        ]
        shared = [("episode_length", ended.length), ("episode_truncated", ended.truncated)] if with_clock else []
        _log_results(calls, first, steps, [*totals, *((name, (), values, ended.whole) for name, values in shared)])
        traced = [Traced({**one.terms, **one.traces}, dict(one.labels), one.valid) for one in rollouts]
        block = TraceBlock(
            env_ids=first.env_ids,
            steps=steps,
            rl_step=first.rl_step,
            traced=traced,
            keep=current.keep,
            evaluation=first.evaluation,
            results=[(name, values, known) for name, _, values, known in totals],
            finals=[
                (index, {name: array[at] for name, array in one.finals.items()}, dict(one.labels))
                for one in rollouts
                if one.finals
                for index, at in enumerate(zip(ended.row, ended.column, strict=True))
                if one.valid is None or one.valid[at]
            ],
        )
        if any(one.arrays for one in traced):
            block.non_finite = _non_finite(rollouts)
            block.returns = reduce(np.fmin, (tracker.so_far((_RETURN, one.labels))[current.slots] for one in rollouts))
        log_traces(calls, block)


class _StepCount:
    """`total_env_steps`. Queries add up its labelled series, so a process that joins a run counts apart."""

    def __init__(self, calls: Calls, first_id: str, *, resumed: bool) -> None:
        own = {"first_env": first_id}
        is_apart = calls.past.shared and (not resumed or last_point(calls, TOTAL_ENV_STEPS, own)[0] is not None)
        self._labels = own if is_apart else None
        self._rl_step, total = last_point(calls, TOTAL_ENV_STEPS, self._labels)
        self._total = total or 0.0

    def add(self, calls: Calls, steps: int, rl_step: int) -> None:
        # Environments may be at different RL steps, and the count must not fall.
        self._total, self._rl_step = self._total + steps, max(rl_step, self._rl_step or 0)
        log_run_points(calls, TOTAL_ENV_STEPS, self._total, self._rl_step, self._labels, None, None, True)


def _signature(rollout: Rollout) -> tuple[object, ...]:
    return rollout.rl_step, rollout.terminated.shape, rollout.autoreset


def _acting(rollout: Rollout) -> np.ndarray:
    return np.ones_like(rollout.terminated) if rollout.valid is None else rollout.valid


def _non_finite(rollouts: Sequence[Rollout]) -> np.ndarray | None:
    marks = [
        ~finite & _acting(one)
        for one in rollouts
        for values in one.series.values()
        if not (finite := np.isfinite(values)).all()
    ]
    return reduce(np.logical_or, marks) if marks else None


def _log_series(calls: Calls, rollout: Rollout, steps: Steps) -> None:
    counted = steps.stepped if rollout.valid is None else steps.stepped & rollout.valid
    if counted.any():
        series = [(name, dict(rollout.labels), rollout.evaluation) for name in rollout.series]
        values = [array.T for array in rollout.series.values()]
        positions = steps.episode.T, steps.env_step.T, rollout.rl_step
        log_block(calls, series, values, rollout.env_ids, *positions, None, None if counted.all() else counted.T)


def _log_results(
    calls: Calls, rollout: Rollout, steps: Steps, results: Sequence[tuple[str, Agent, np.ndarray, np.ndarray]]
) -> None:
    """One call for all the results that an agent has in the same episodes."""
    together: dict[tuple[Agent, bytes], dict[str, np.ndarray]] = defaultdict(dict)
    for name, agent, values, known in results:
        if known.any():
            together[agent, known.tobytes()][name] = values[known]
    for (agent, flags), named in together.items():
        known = np.frombuffer(flags, dtype=bool)
        place = rollout.env_ids, steps.ended.column[known], steps.ended.episode[known], rollout.rl_step
        log_episode_rows(calls, *place, named, dict(agent), rollout.evaluation)


def _log_attributes(calls: Calls, rollout: Rollout, steps: Steps) -> None:
    if not rollout.attributes:
        return
    rows, columns = (steps.stepped & (steps.env_step == 0)).nonzero()
    if len(rows):
        firsts = {
            path: np.broadcast_to(array, steps.stepped.shape)[rows, columns]
            for path, array in rollout.attributes.items()
        }
        values = {path: first if first.dtype.kind in "biuf" else first.tolist() for path, first in firsts.items()}
        place = rollout.env_ids, columns, steps.episode[rows, columns], rollout.rl_step
        log_attribute_rows(calls, *place, values, rollout.evaluation)
