"""`log_rollout`: deciding when a round of calls is complete, and handing it to the episode engine.

Only the calls of all agents together say where an environment stepped and where its episodes ended. So a labelled call
waits until all the agents of the round before have come, the next round begins, or a flush needs it.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.store.names import pick
from metrana.write.calls.environments import as_slice
from metrana.write.calls.run_point_calls import last_point
from metrana.write.calls.state import Calls, Cause
from metrana.write.calls.validation import CheckedLabels
from metrana.write.episodes.engine import EpisodeEngine
from metrana.write.episodes.rollout_arguments import EndFlagCheck, Rollout
from metrana.write.episodes.rounds import Columns, FinalValues, Round, acting, log_attributes
from metrana.write.episodes.step_block import Channel, NumberedBlock, Source, StepBlock
from metrana.write.episodes.step_counter import CountLabels

_log = logging.getLogger("metrana")

# A longer wait keeps more slow agents in their round, and loses more to `kill -9`.
_PATIENCE_SECS = 0.5
_PATIENCE_FOR_EXPECTED_AGENTS_SECS = 10.0
# Each of these bounds memory where every call has other ids, as with a language model's prompts. A loop that goes
# through more lists of ids than this in turn is still stored rightly, but its agents must come together.
_MOST_ROUNDS = 32  # that wait, and again that a late agent can join
_MOST_GROUPS = 256
_MOST_GROUPED_ENVIRONMENTS = 8192


def log_rollout(calls: Calls, rollout: Rollout, keep: Keep) -> None:
    if rollout.terminated.size:
        calls.collect_backlogs()  # so that episodes and the count of steps follow the order of the calls
        calls.memory(_EvaluationRollouts if rollout.evaluation else _Rollouts).log(calls, rollout, keep)


@dataclass
class _StoredRound:
    """What it takes for an agent to join a round that has been stored.

    Attributes:
        cause: Why it was stored before it was known to be complete, or None.
        padding: `[T, N]`, the entries at which none of its agents acted.
        after: Its environments' state just after it, by which later steps in them are noticed.
    """

    round: Round
    numbered: NumberedBlock
    padding: np.ndarray
    cause: Cause | None
    after: bytes


class _Group:
    """A list of environments that calls have named together. While a round of it waits, it is a `WaitingRound`."""

    def __init__(self, rollouts: "_Rollouts", columns: Columns) -> None:
        self.columns = columns
        self.evaluation = columns.source.evaluation
        self.agents: set[CheckedLabels] = {()}  # of its last round, which the next is expected to have too
        self.latest: Round | None = None  # that has been stored
        self.waiting: Round | None = None
        self.stored: _StoredRound | None = None
        self.afterwards: list[Callable[[], None]] = []
        self.finals = FinalValues()
        self._rollouts = rollouts
        self._names: frozenset[str] | None = None

    @property
    def names(self) -> frozenset[str]:
        if self._names is None:
            self._names = frozenset(self.columns.env_ids)
        return self._names

    def forget_details(self) -> None:
        """No agent can join its latest round any more."""
        if self.stored is not None:
            self.stored.round.rollouts, self.stored = [], None

    def is_overdue(self) -> bool:
        assert self.waiting is not None
        expects_more = self.latest is not None or self.waiting.has_gaps()
        patience = _PATIENCE_FOR_EXPECTED_AGENTS_SECS if expects_more else _PATIENCE_SECS
        return time.monotonic() >= self.waiting.called_at + patience

    def store(self, calls: Calls, cause: Cause | None) -> None:
        self._rollouts.store_waiting(calls, self, cause)


class _Rollouts:
    """What a writer's `log_rollout` calls for training carry from one to the next."""

    evaluation = False

    def __init__(self) -> None:
        self._source = Source("log_rollout", self.evaluation)
        self._groups: dict[tuple[str, ...], _Group] = {}
        self._grouped = 0  # environments, over all groups
        self._joinable: deque[_Group] = deque()
        self._count_labels: CountLabels = None
        self._flags = EndFlagCheck()

    def log(self, calls: Calls, rollout: Rollout, keep: Keep) -> None:
        group = self._groups.get(rollout.env_ids) or self._add_group(calls, rollout.env_ids)
        self._source.has_terms |= rollout.has_terms
        current, stored = group.waiting, group.stored
        if current is None and group.latest is not None and group.latest.takes(rollout):
            if stored is None:
                raise _too_late(rollout)
            if not self._join_late(calls, group, stored, rollout):
                self._wait(calls, group, self._round_apart(calls, stored, rollout), rollout)
        else:
            if current is None or not current.takes(rollout):
                self._make_room_for_round(calls, group, rollout.rl_step)
                current = Round(group.columns, rollout, keep)
            if current.agents | {rollout.labels} >= group.agents:
                self._store(calls, group, current, rollout)
            else:
                self._wait(calls, group, current, rollout)
        if rollout.has_truncated:
            self._flags.check(rollout)

    def store_waiting(self, calls: Calls, group: _Group, cause: Cause | None) -> None:
        assert group.waiting is not None
        self._store(calls, group, group.waiting, None, cause)

    def _wait(self, calls: Calls, group: _Group, current: Round, rollout: Rollout) -> None:
        current.add(rollout.copy())
        if group.waiting is None:
            calls.waiting_rounds.append(group)
        group.waiting = current
        calls.add([], rollout.rl_step)

    def _make_room_for_round(self, calls: Calls, group: _Group, rl_step: int) -> None:
        """Check the new round's RL step, and store the rounds that must come before it."""
        earlier = [
            other
            for other in calls.waiting_rounds
            if isinstance(other, _Group)
            and other.evaluation == self.evaluation
            and (other is group or not group.names.isdisjoint(other.names))
        ]
        progress = calls.streams.environments.progress(self.evaluation)
        reached = [other.waiting.rl_step for other in earlier if other.waiting]
        if (latest := max([int(progress.tracked_rl_step[group.columns.numbers].max()), *reached])) > rl_step:
            raise MetranaValidationError(
                f"rl_step cannot go back to {rl_step}: these environments have steps at {latest}. "
                "To resume from a checkpoint, pass rewind_to_rl_step to metrana.init."
            )
        for other in earlier:
            other.store(calls, None)
        if len(calls.waiting_rounds) >= _MOST_ROUNDS:
            calls.waiting_rounds[0].store(calls, Cause.AUTOMATIC)

    def _store(
        self, calls: Calls, group: _Group, current: Round, last: Rollout | None, cause: Cause | None = None
    ) -> None:
        """`last` is the call under way, which raises if it is refused. The other calls have returned already."""
        engine, slots = calls.memory(EpisodeEngine), group.columns.slots
        rollouts = current.rollouts if last is None else [*current.rollouts, last]
        block = current.block(rollouts, None if last else _report)
        if any(one.after_reset for one in rollouts):
            engine.tracker.reset(slots)
        try:
            numbered = engine.advance(calls, block, revisable=cause is not None)
        except BaseException:
            if last is None:
                self._stop_waiting(calls, group)
            raise
        self._stop_waiting(calls, group)
        current.agents = {one.labels for one in rollouts}
        expected, group.agents = group.agents, current.agents
        group.latest = current
        counted = numbered.steps.stepped
        if current.counted_before is not None:  # its open episodes lack the steps of the agents that came earlier
            counted = counted & ~current.counted_before
            engine.tracker.whole[slots] &= engine.tracker.length[slots] == 0
            group.agents = group.agents | expected
        self._remember(calls, group, current, numbered, cause)
        self._count(calls, int(np.count_nonzero(counted)), current.rl_step)
        afterwards, group.afterwards = group.afterwards, []
        try:
            self._finish(calls, group, numbered, rollouts)
        finally:
            for action in afterwards:
                replace(block, report=_report).guarded("text, video or attributes", action)
        # A revision needs the flags and the totalled and summarised values again, but not the other traces.
        current.rollouts = [one.without_traces() for one in rollouts] if cause else []
        block.values = {}

    def _finish(
        self,
        calls: Calls,
        group: _Group,
        numbered: NumberedBlock,
        rollouts: Sequence[Rollout],
        traced: StepBlock | None = None,
    ) -> None:
        steps, finals = numbered.steps, list[tuple[int, Mapping[Channel, np.ndarray]]]()
        for one in rollouts:
            if one.attributes:
                numbered.block.guarded("the attributes", partial(log_attributes, calls, one, steps))
            if one.finals:
                finals += group.finals.of_ended(one, steps)
        calls.memory(EpisodeEngine).finish(calls, numbered, finals=finals, traced=traced)

    def _join_late(self, calls: Calls, group: _Group, stored: _StoredRound, rollout: Rollout) -> bool:
        """Add an agent that was not waited for. False if it does not fit, through no fault of the caller."""
        engine, current, steps = calls.memory(EpisodeEngine), stored.round, stored.numbered.steps
        added, numbered = current.block([rollout]), None
        if stored.after == self._state_of(calls, group):
            if stored.cause is not None:
                numbered = engine.revise(calls, stored.numbered, current.block([*current.rollouts, rollout]), added)
            elif not (acting(rollout) & self._misfits(stored, rollout)).any():
                numbered = engine.add_agent(calls, stored.numbered, added)
        if numbered is None:
            if stored.cause is Cause.AUTOMATIC:
                return False
            raise _too_late(rollout)
        current.agents.add(rollout.labels)
        if stored.cause is not None:
            current.rollouts.append(rollout.without_traces().copy())
            self._remember(calls, group, current, numbered, stored.cause)
            more = np.count_nonzero(numbered.steps.stepped) - np.count_nonzero(steps.stepped)
            self._count(calls, int(more), current.rl_step)
        self._finish(calls, group, numbered, [rollout], added)
        numbered.block.values = {}
        return True

    @staticmethod
    def _misfits(stored: _StoredRound, rollout: Rollout) -> np.ndarray:
        """The entries at which an agent cannot have acted: padding, and ends at which it is not done."""
        steps = stored.numbered.steps
        misfits = stored.padding.copy()
        at = steps.ended.row, steps.ended.column
        misfits[at] = ~(rollout.terminated[at] | rollout.truncated[at])
        return misfits

    def _round_apart(self, calls: Calls, stored: _StoredRound, rollout: Rollout) -> Round:
        """For agents that came so slowly that the others' steps were stored under numbers that do not fit theirs."""
        _log.warning(
            "labels=%s came too long after the other agents' calls for its rollout, and does not fit the episodes "
            "that they were stored in. It gets episodes of its own for this rollout. Log a rollout's agents together.",
            dict(rollout.labels),
        )
        columns, before = stored.round.columns, stored.numbered.before
        assert before is not None
        tracker = calls.memory(EpisodeEngine).tracker
        tracker.reset(columns.slots)
        tracker.whole[columns.slots] = before.length == 0
        tracker.restarting[columns.slots] = before.restarting
        apart = Round(columns, rollout, stored.round.keep)
        apart.counted_before = stored.numbered.steps.stepped
        return apart

    def _stop_waiting(self, calls: Calls, group: _Group) -> None:
        if group.waiting is not None:
            group.waiting = None
            calls.waiting_rounds.remove(group)

    def _remember(
        self, calls: Calls, group: _Group, current: Round, numbered: NumberedBlock, cause: Cause | None
    ) -> None:
        if group.stored is None:
            self._joinable.append(group)
            if len(self._joinable) > _MOST_ROUNDS:
                self._joinable.popleft().forget_details()
        valid = numbered.block.valid
        padding = np.zeros_like(numbered.kept) if valid is None else ~valid
        group.stored = _StoredRound(current, numbered, padding, cause, self._state_of(calls, group))

    def _state_of(self, calls: Calls, group: _Group) -> bytes:
        tracker, (_, _, numbers, slots) = calls.memory(EpisodeEngine).tracker, group.columns
        sources = calls.streams.environments.progress(self.evaluation).source[numbers]
        return b"".join(column.tobytes() for column in (tracker.episode[slots], tracker.length[slots], sources))

    def _count(self, calls: Calls, steps: int, rl_step: int) -> None:
        if not self.evaluation:
            calls.memory(EpisodeEngine).step_counter.add(calls, self._count_labels, steps, rl_step)

    def _add_group(self, calls: Calls, env_ids: tuple[str, ...]) -> _Group:
        """An environment that has no slot gets one, and carries on after the run's latest episode in it."""
        is_large = len(self._groups) >= 2 * _MOST_ROUNDS and self._grouped > _MOST_GROUPED_ENVIRONMENTS
        if is_large or len(self._groups) >= _MOST_GROUPS:
            self._forget_groups(calls)
        numbers = calls.streams.environments.numbers_of(env_ids)
        progress = calls.streams.environments.progress(self.evaluation)
        if len(new := np.flatnonzero(progress.rollout_slot[numbers] < 0)):
            episodes = progress.tracked_episode[numbers[new]]
            if len(unmet := np.flatnonzero(episodes < 0)):
                episodes[unmet] = calls.latest_of(pick(env_ids, new[unmet]))[1]
            if not (self._groups or self.evaluation):
                self._count_labels = _count_labels(calls, env_ids[0], resumed=bool((episodes >= 0).any()))
            progress.rollout_slot[numbers[new]] = calls.memory(EpisodeEngine).tracker.allocate(episodes + 1)
        columns = Columns(self._source, env_ids, numbers, as_slice(progress.rollout_slot[numbers]))
        group = self._groups[env_ids] = _Group(self, columns)
        self._grouped += len(env_ids)
        return group

    def _forget_groups(self, calls: Calls) -> None:
        """Keep only the latest groups, and give back the slots of the other environments that are between episodes."""
        groups, tracker = list(self._groups.values()), calls.memory(EpisodeEngine).tracker
        kept = [group for group in groups[:-_MOST_ROUNDS] if group.waiting] + groups[-_MOST_ROUNDS:]
        self._groups = {group.columns.env_ids: group for group in kept}
        self._grouped = sum(map(len, self._groups))
        self._joinable = deque(group for group in self._joinable if group in kept)
        before, after = (np.concatenate([group.columns.numbers for group in some]) for some in (groups, kept))
        numbers = np.setdiff1d(before, after)
        slot_of = calls.streams.environments.progress(self.evaluation).rollout_slot
        slots = slot_of[numbers]
        is_idle = (tracker.length[slots] == 0) & ~tracker.restarting[slots]
        tracker.release(np.sort(slots[is_idle]))
        slot_of[numbers[is_idle]] = -1


class _EvaluationRollouts(_Rollouts):
    """Evaluation has episodes of its own, and is not counted in `total_env_steps`."""

    evaluation = True


def _too_late(rollout: Rollout) -> MetranaValidationError:
    return MetranaValidationError(
        f"labels={dict(rollout.labels)} comes after the other agents have settled this rollout's steps and "
        "episodes, and does not fit them. Log every agent in every rollout, with valid=False where it is "
        "absent, and do not flush between them."
    )


def _count_labels(calls: Calls, first_id: str, *, resumed: bool) -> CountLabels:
    """A process that joins a run counts its steps in a series of its own."""
    labels = {"first_env": first_id}
    is_apart = calls.past.shared and (not resumed or last_point(calls, TOTAL_ENV_STEPS, labels)[0] is not None)
    return labels if is_apart else None


def _report(subject: str, error: Exception) -> None:
    """For a round whose calls have returned, so that there is nobody to raise to."""
    _log.warning("Could not store %s of a rollout: %s", subject, error)
