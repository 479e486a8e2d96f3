"""The episode engine, which owns a writer's one tracker and its one step counter."""

import logging
from collections.abc import Callable
from functools import partial
from time import time_ns
from typing import cast

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.tracker import EpisodeTracker, Steps
from metrana.store.names import pick
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import REWARD, is_evaluation
from metrana.write.episodes.late_terms import EndedEpisodes, LateTerms
from metrana.write.episodes.step_block import (
    EndedAggregates,
    Finals,
    NumberedBlock,
    Result,
    Results,
    Starts,
    StepBlock,
    Totals,
)
from metrana.write.episodes.step_counter import StepCounter
from metrana.write.episodes.storing import store_results, store_series, store_traces
from metrana.write.episodes.summarising import Summariser

_log = logging.getLogger("metrana")

_Ends = tuple[Ints, Ints]  # the RL step and the time of each episode that ended

_LENGTH, _TRUNCATED = Result("episode_length"), Result("episode_truncated")


class EpisodeEngine:
    """Get it with `calls.memory(EpisodeEngine)`. Give each block to `advance`, and what that returns to `finish`.

    Each source has slots of its own in the tracker, but an environment's episode numbers are shared: a new episode
    takes a number that neither another source nor the user's own `reward` and `episode_reward` have taken.
    """

    def __init__(self) -> None:
        self.tracker = EpisodeTracker()
        self.step_counter = StepCounter()
        self.summariser = Summariser(self.tracker)
        self._late_terms = LateTerms()
        self._warned_of_sharing = False

    def advance(self, calls: Calls, block: StepBlock, *, revisable: bool = False) -> NumberedBlock:
        """Number a block's steps, store its series, and add its values to their episodes' totals."""
        first_unused = self._avoid_taken_episodes(calls, block)
        before = self.tracker.save(block.slots) if revisable else None
        steps = self._number(block, first_unused, partial(_store_series, calls, block))
        numbered = NumberedBlock(block, steps, _kept(block, steps), first_unused, before)
        self._note_steps(calls, numbered)
        self._add_totals(block, steps)
        return numbered

    def add_agent(self, calls: Calls, numbered: NumberedBlock, block: StepBlock) -> NumberedBlock:
        """Store more values for the latest steps of these slots, which keep their numbers."""
        _store_series(calls, block, numbered.steps)
        self._add_totals(block, numbered.steps)
        return NumberedBlock(block, numbered.steps, numbered.kept)

    def revise(self, calls: Calls, numbered: NumberedBlock, whole: StepBlock, added: StepBlock) -> NumberedBlock | None:
        """Number the latest steps of these slots again, now that `whole` also has the agent of `added`.

        Stored steps cannot be moved. So if any would get another position, this changes nothing and returns None.
        """
        assert numbered.before is not None
        earlier, now = numbered.steps, self.tracker.save(whole.slots)

        def accept(steps: Steps) -> None:
            same = steps.stepped & (steps.episode == earlier.episode) & (steps.env_step == earlier.env_step)
            acted = True if numbered.block.valid is None else numbered.block.valid
            if (acted & np.where(earlier.stepped, ~same, steps.stepped)).any():
                raise _MovedError
            _store_series(calls, added, steps)

        self.tracker.restore(whole.slots, numbered.before)
        try:
            steps = self._number(whole, numbered.first_unused, accept)
        except BaseException as error:
            self.tracker.restore(whole.slots, now)
            if isinstance(error, _MovedError):
                return None
            raise
        revised = NumberedBlock(whole, steps, _kept(whole, steps), numbered.first_unused, numbered.before)
        self._note_steps(calls, revised)
        self._add_totals(whole, steps)
        return revised

    def end_episodes(self, block: StepBlock, truncated: bool) -> NumberedBlock:
        """In place of `advance`, with a block of no rows: end episodes whose last steps came in an earlier block."""
        steps = self.tracker.end(cast(Ints, block.slots), truncated)
        return NumberedBlock(block, steps, steps.stepped)

    def finish(
        self,
        calls: Calls,
        numbered: NumberedBlock,
        *,
        results: Results | None = None,
        finals: Finals = (),
        starts: Starts = (),
        aggregates: EndedAggregates = (),
        traced: StepBlock | None = None,
    ) -> Results:
        """Store the results and summaries of the episodes that ended, and hand over the traces. Returns those results.

        Args:
            results: Any besides the totals of the block's channels.
            finals: An index into `steps.ended`, and what that episode's traces were after its last step.
            starts: A column, an episode whose first step is in this block, and what repeats its reset.
            aggregates: Those of ended episodes' observations and actions, besides the block's own.
            traced: The part of the block whose traces have not been handed over yet, if that is not all of it.
        """
        block = numbered.block
        ends = _when_ended(numbered) if len(numbered.steps.ended.column) else None
        results = self._store_results(calls, numbered, ends, results or {}) if ends else {}
        if block.source.has_summaries or aggregates:
            block.guarded("the summaries", partial(self._store_summaries, calls, numbered, ends, aggregates))
        work = partial(store_traces, calls, self.tracker, numbered, traced or block, results, finals, starts)
        block.guarded("the traces", work)
        return results

    def end(self, calls: Calls) -> None:
        """Is called once, when the writer closes."""
        self._late_terms.add_stored_terms(calls, only_if_due=False)

    def _number(self, block: StepBlock, first_unused: Ints | None, accept: Callable[[Steps], None]) -> Steps:
        flags = block.terminated, block.truncated, block.valid
        return self.tracker.advance(
            block.slots, *flags, next_step_reset=block.next_step_reset, first_unused=first_unused, accept=accept
        )

    def _add_totals(self, block: StepBlock, steps: Steps) -> None:
        for channel, (values, present) in block.values.items():
            if (total := channel.total) is not None:
                self.tracker.add(steps, total, values, present, total.how)
        block.guarded("the summaries", partial(self.summariser.add, block, steps))

    def _note_steps(self, calls: Calls, numbered: NumberedBlock) -> None:
        block, steps = numbered.block, numbered.steps
        progress, numbers = calls.streams.environments.progress(block.source.evaluation), block.numbers
        latest, rl_step = steps.episode[-1], block.rl_step
        if not steps.stepped[-1].all():
            latest = np.where(steps.stepped, steps.episode, -1).max(axis=0)
            numbers, latest = numbers[latest >= 0], latest[latest >= 0]
        rl_step = rl_step if isinstance(rl_step, int) else int(rl_step.max())
        progress.tracked_episode[numbers], progress.tracked_rl_step[numbers] = latest, rl_step
        progress.source[numbers] = block.source.number

    def _avoid_taken_episodes(self, calls: Calls, block: StepBlock) -> Ints | None:
        """Each column's first episode number that nobody else has taken; None if nobody else has been there.

        Steps are stored in order, so an open episode cannot go on after somebody else's steps. It is split.
        """
        streams, source, numbers = calls.streams, block.source, block.numbers
        progress = streams.environments.progress(source.evaluation)
        by_others = progress.source[numbers] != source.number
        if not (streams.by_hand or by_others.any()):
            return None
        episode, length = self.tracker.episode[block.slots], self.tracker.length[block.slots]
        taken = np.where(by_others, progress.tracked_episode[numbers], -1)
        is_overtaken = taken >= episode
        rewards = streams.by_engine | {
            source.identity(REWARD, Scale.ENVIRONMENT_STEP, channel.result.labels)
            for channel in (block.values if streams.by_hand else ())
            if channel.name == REWARD
        }
        for identity in streams.by_hand:
            # Under labels that the engine never writes, such as a team's, a reward only adds to the engine's episodes.
            reward = SeriesIdentity(REWARD, Scale.ENVIRONMENT_STEP, identity.labels)
            if reward in rewards and is_evaluation(identity) == source.evaluation:
                series_group = streams.by_identity[identity]
                at = series_group.slots_of(numbers)
                taken = np.maximum(taken, reached := series_group.episode[at])
                if identity == reward:
                    is_overtaken |= (reached > episode) | ((reached == episode) & (series_group.env_step[at] >= length))
        is_overtaken &= (length > 0) & (True if block.valid is None else block.valid.any(axis=0))
        if is_overtaken.any():
            slots = np.arange(len(self.tracker.episode))[block.slots][is_overtaken]
            if self.tracker.whole[slots].any() and not self._warned_of_sharing:
                self._warned_of_sharing = True
                _log.warning(
                    "%s was in the middle of an episode of %r when other steps were logged under that id. The "
                    "episode is stored in two parts, with no results. Give each its own env_id or env_prefix.",
                    source.name,
                    block.env_ids[is_overtaken.argmax()],
                )
            self.tracker.split(slots, taken[is_overtaken] + 1)
        return taken + 1

    def _store_summaries(
        self, calls: Calls, numbered: NumberedBlock, ends: _Ends | None, given: EndedAggregates
    ) -> None:
        self.summariser.note_size(numbered)
        if ends:
            self.summariser.store(calls, numbered, *ends, given)
        if numbered.steps.bins.summarised:
            rl_step = int(np.max(numbered.block.rl_step))
            self.summariser.store_open_non_finite(calls, numbered, rl_step, time_ns() // 1_000_000)

    def _store_results(self, calls: Calls, numbered: NumberedBlock, ends: _Ends, given: Results) -> Results:
        block, steps = numbered.block, numbered.steps
        ended, (rl_step, time) = steps.ended, ends
        totals = cast(Totals, self.tracker.totals(steps))
        results = {
            total.result: (values, known & ~totals[total.fault][1] if total.fault in totals else known)
            for total, (values, known) in totals.items()
            if not total.is_fault
        }
        if block.source.has_terms:
            episodes = EndedEpisodes(pick(block.env_ids, ended.column), ended.episode, rl_step, time)
            block.guarded(
                "the terms", partial(self._late_terms.complete, calls, block.source, episodes, totals, results)
            )
        results |= {_LENGTH: (ended.length, ended.whole), _TRUNCATED: (ended.truncated, ended.whole)}
        for result, (values, known) in given.items():
            earlier, was_known = results.get(result, (values, False))
            results[result] = np.where(known, values, earlier), (known & ended.whole) | was_known
        store_results(calls, block, ended.column, ended.episode, rl_step, time, results)
        if block.source.has_terms:
            block.guarded("the terms", partial(self._late_terms.add_stored_terms, calls, only_if_due=True))
        return results


class _MovedError(Exception):
    """Numbering a block again would move steps that are stored."""


def _when_ended(numbered: NumberedBlock) -> _Ends:
    block, ended = numbered.block, numbered.steps.ended
    shape = max(len(numbered.steps.stepped), 1), len(block.env_ids)
    rl_step, time = (
        np.full(len(ended.row), column)
        if isinstance(column, int)
        else np.broadcast_to(column, shape)[ended.row, ended.column]
        for column in (block.rl_step, time_ns() // 1_000_000 if block.time is None else block.time)
    )
    return rl_step, time


def _kept(block: StepBlock, steps: Steps) -> np.ndarray:
    if block.step_every == 1:
        return steps.stepped
    return steps.stepped & ((steps.episode + block.phases) % block.step_every == 0)


def _store_series(calls: Calls, block: StepBlock, steps: Steps) -> None:
    positions = steps.episode, steps.env_step, block.rl_step, block.time
    series = block.of_kind("series")
    store_series(calls, block.source, block.env_ids, series, positions, _kept(block, steps), block.report)
