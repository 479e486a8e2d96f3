"""The episode engine, which owns a writer's one tracker and its one step counter."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from time import time_ns
from typing import Any, cast

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.tracker import EpisodeTracker, SavedEpisodes, Steps
from metrana.store.names import pick
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import RETURN, REWARD, is_evaluation
from metrana.write.calls.validation import CheckedLabels
from metrana.write.episodes.late_terms import EndedEpisodes, Terms
from metrana.write.episodes.step_block import Channel, Result, Results, StepBlock, Total, by_labels, by_mask
from metrana.write.episodes.step_counter import StepCounter
from metrana.write.episodes.storing import store_results, store_series
from metrana.write.traces.blocks import TraceBlock, Traced, log_traces

_log = logging.getLogger("metrana")

_LENGTH, _TRUNCATED = Result("episode_length"), Result("episode_truncated")


@dataclass
class NumberedBlock:
    """A block whose steps have their numbers, and whose series are stored.

    Attributes:
        kept: `[T, N]`, the entries that are steps of an episode that `step_every` keeps.
        first_unused: What the tracker was told of the episode numbers that others have taken.
        before: The tracker's slots as they were, if the block may be numbered again.
    """

    block: StepBlock
    steps: Steps
    kept: np.ndarray
    first_unused: Ints | None = None
    before: SavedEpisodes | None = None


class EpisodeEngine:
    """Get it with `calls.memory(EpisodeEngine)`. Give each block to `advance`, and what that returns to `finish`.

    Each source has slots of its own in the tracker, but an environment's episode numbers are shared: a new episode
    takes a number that neither another source nor the user's own `reward` and `episode_reward` have taken.
    """

    def __init__(self) -> None:
        self.tracker = EpisodeTracker()
        self.step_counter = StepCounter()
        self._terms: dict[tuple[bool, CheckedLabels], Terms] = defaultdict(Terms)
        self._warned_of_sharing = False

    def advance(self, calls: Calls, block: StepBlock, *, revisable: bool = False) -> NumberedBlock:
        """Number a block's steps, store its series, and add its values to their episodes' totals."""
        first_unused = self._make_way(calls, block)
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
        finals: Sequence[tuple[int, Mapping[Channel, np.ndarray]]] = (),
        starts: Sequence[tuple[int, int, Mapping[str, Any]]] = (),
        traced: StepBlock | None = None,
    ) -> Results:
        """Store the results of the episodes that ended, and hand over the traces. Returns those results.

        Args:
            results: Any besides the totals of the block's channels.
            finals: An index into `steps.ended`, and what that episode's traces were after its last step.
            starts: A column, an episode whose first step is in this block, and what repeats its reset.
            traced: The part of the block whose traces have not been handed over yet, if that is not all of it.
        """
        block = numbered.block
        results = self._store_results(calls, numbered, results or {}) if len(numbered.steps.ended.column) else {}
        work = partial(self._store_traces, calls, numbered, traced or block, results, finals, starts)
        block.guarded("the traces", work)
        return results

    def _number(self, block: StepBlock, first_unused: Ints | None, accept: Any) -> Steps:
        flags = block.terminated, block.truncated, block.valid
        return self.tracker.advance(
            block.slots, *flags, next_step_reset=block.next_step_reset, first_unused=first_unused, accept=accept
        )

    def _add_totals(self, block: StepBlock, steps: Steps) -> None:
        for channel, (values, present) in block.values.items():
            if (total := channel.total) is not None:
                self.tracker.add(steps, total, values, present, total.how)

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

    def _make_way(self, calls: Calls, block: StepBlock) -> Ints | None:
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
                track = streams.by_identity[identity]
                at = track.slots_of(numbers)
                taken = np.maximum(taken, reached := track.episode[at])
                if identity == reward:
                    is_overtaken |= (reached > episode) | ((reached == episode) & (track.env_step[at] >= length))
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

    def _store_results(self, calls: Calls, numbered: NumberedBlock, given: Results) -> Results:
        block, steps = numbered.block, numbered.steps
        ended, shape = steps.ended, (max(len(steps.stepped), 1), len(block.env_ids))
        rl_step, time = (
            np.full(len(ended.row), column)
            if isinstance(column, int)
            else np.broadcast_to(column, shape)[ended.row, ended.column]
            for column in (block.rl_step, time_ns() // 1_000_000 if block.time is None else block.time)
        )
        totals = cast(dict[Total, tuple[np.ndarray, np.ndarray]], self.tracker.totals(steps))
        results = {
            total.result: (values, known & ~totals[total.fault][1] if total.fault in totals else known)
            for total, (values, known) in totals.items()
            if not total.is_fault
        }
        if block.source.has_terms:
            episodes = EndedEpisodes(pick(block.env_ids, ended.column), ended.episode, rl_step, time)
            block.guarded("the terms", partial(self._complete_terms, calls, block, episodes, totals, results))
        results |= {_LENGTH: (ended.length, ended.whole), _TRUNCATED: (ended.truncated, ended.whole)}
        for result, (values, known) in given.items():
            earlier, was_known = results.get(result, (values, False))
            results[result] = np.where(known, values, earlier), (known & ended.whole) | was_known
        store_results(calls, block, ended.column, ended.episode, rl_step, time, results)
        return results

    def _complete_terms(
        self,
        calls: Calls,
        block: StepBlock,
        episodes: EndedEpisodes,
        totals: Mapping[Total, tuple[np.ndarray, np.ndarray]],
        results: Results,
    ) -> None:
        """Give a 0 for each of an agent's terms to every episode that has its return but not that term."""
        source = block.source
        by_agent: dict[CheckedLabels, list[Total]] = defaultdict(list)
        for total in totals:
            by_agent[total.result.labels].append(total)
        for labels, own in by_agent.items():
            if (returns := results.get(Result(RETURN, labels))) is None:
                continue
            # Where something could not be read, a term that is missing may not have been 0.
            measured = reduce(np.logical_and, (~totals[total][1] for total in own if total.is_fault), returns[1])
            terms = self._terms[source.evaluation, labels]
            if new := [total.result.name for total in own if total.is_term and total.result.name not in terms.names]:
                terms.names.update(dict.fromkeys(new))
                identities = tuple(source.identity(name, Scale.EPISODE, labels) for name in new)
                for env_ids, *place in terms.earlier_episodes():
                    distinct = tuple(dict.fromkeys(env_ids))
                    column_of = dict(zip(distinct, range(len(distinct)), strict=True))
                    columns = np.array([column_of[name] for name in env_ids])
                    log_episode_rows(calls, identities, [np.zeros(len(columns))] * len(new), distinct, columns, *place)
            for name in terms.names:
                values, known = results.get(Result(name, labels)) or (np.zeros(len(measured)), measured)
                results[Result(name, labels)] = values, known | measured
            if measured.all():
                terms.remember(episodes)
            elif len(chosen := measured.nonzero()[0]):
                terms.remember(EndedEpisodes(pick(episodes.env_ids, chosen), *(at[chosen] for at in episodes[1:])))

    def _store_traces(
        self,
        calls: Calls,
        numbered: NumberedBlock,
        block: StepBlock,
        results: Results,
        finals: Sequence[tuple[int, Mapping[Channel, np.ndarray]]],
        starts: Sequence[tuple[int, int, Mapping[str, Any]]],
    ) -> None:
        kept = None if block.step_every == 1 else numbered.kept
        traced = [
            Traced(arrays, labels, kept if present is None else present if kept is None else kept & present)
            for present, channels in by_mask(block.of_kind("trace"))
            for labels, arrays in by_labels(channels)
        ]
        block.source.has_traces |= bool(traced)
        if not block.source.has_traces:
            return
        calls.has_traces = True
        traces = TraceBlock(
            env_ids=block.env_ids,
            steps=numbered.steps,
            rl_step=block.rl_step,
            traced=traced,
            keep=block.keep,
            evaluation=block.source.evaluation,
            results=[(result.name, *column) for result, column in results.items()],
            finals=[(index, arrays, labels) for index, final in finals for labels, arrays in by_labels(final)],
            starts=starts,
        )
        series = block.of_kind("series")
        traces.series = [(channel.name, *column) for channel, column in series.items()]
        if returns := [self.tracker.sum_so_far(one.total, block.slots) for one in series if one.name == REWARD]:
            traces.returns = reduce(np.fmin, returns)  # an open episode is judged by its worst agent
        log_traces(calls, traces)


class _MovedError(Exception):
    """Numbering a block again would move steps that are stored."""


def _kept(block: StepBlock, steps: Steps) -> np.ndarray:
    if block.step_every == 1:
        return steps.stepped
    return steps.stepped & ((steps.episode + block.phases) % block.step_every == 0)


def _store_series(calls: Calls, block: StepBlock, steps: Steps) -> None:
    positions = steps.episode, steps.env_step, block.rl_step, block.time
    series = block.of_kind("series")
    store_series(calls, block.source, block.env_ids, series, positions, _kept(block, steps), block.report)
