"""The backlog that turns a recorder's events into blocks for the episode engine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.keep import Keep
from metrana.model.summaries import Bounds
from metrana.model.tracker import SavedEpisodes, Steps
from metrana.store.names import pick
from metrana.write.calls.attribute_calls import log_attribute_rows
from metrana.write.calls.environments import as_slice
from metrana.write.calls.state import Calls, Cause
from metrana.write.episodes.engine import EpisodeEngine, NumberedBlock
from metrana.write.episodes.step_block import Channel, Column, Result, Results, Source, StepBlock
from metrana.write.episodes.step_counter import CountLabels
from metrana.write.episodes.storing import store_series
from metrana.write.gathering.events import (
    EpisodeEnd,
    EpisodeStart,
    LateValues,
    NewEnvironments,
    NoResults,
    OpenAggregates,
    ReducedEpisodes,
    Restart,
    StepCount,
    VectorStep,
)
from metrana.write.gathering.held_steps import aggregates_of
from metrana.write.gathering.shortcut import RewardShortcut
from metrana.write.gathering.stacking import RecentPositions, StackedSteps, StepStack
from metrana.write.traces.blocks import note_values

_NO_SLOTS = np.zeros(0, dtype=np.int64)


class StepBacklog:
    """Append events to `waiting`. The steps must be either all of single environments or all of one vector.

    It outlives a writer: when its run is reopened, or its process forks, it takes its open episodes to the new one.

    Attributes:
        weight: The values that wait, for the appender to count. A drain sets it to 0.
        count: The latest `StepCount` that was appended.
        faults: What could not be stored, and why, for the appender to take and report.
        recent: Set it before the first step, if there may be `LateValues`.
        bounds: Those of the actions in channels of the kind "summary".
        echo: If it is a list, it gets `(episode, env_step or None, channel, value)` for every point.
    """

    def __init__(
        self, source: Source, keep: Keep, step_every: int = 1, first_slot: int = 0, count_labels: CountLabels = None
    ) -> None:
        self.waiting: list[Any] = []
        self.weight = 0
        self.count = StepCount(-1)
        self.faults: list[tuple[str, Exception]] = []
        self.recent: RecentPositions | None = None
        self.echo: list[tuple[int, int | None, Channel, float]] | None = None
        self.bounds: Mapping[Result, Bounds] = {}
        self._source, self._keep, self._count_labels = source, keep, count_labels
        self._step_every, self._first_slot = step_every, first_slot
        self._env_ids: tuple[str, ...] = ()
        self._attribute_paths: dict[str, None] = {}
        self._growing: list[RewardShortcut | StepCount] = []  # events that were taken, and may have grown since
        self._uncounted: dict[int, int] = defaultdict(int)  # steps by RL step
        # The environments' slots in the engine's tracker; or between two writers, a copy of those slots.
        self._engine: EpisodeEngine | None = None
        self._tracker_slots = _NO_SLOTS
        self._saved: SavedEpisodes | None = None

    def drain(self, calls: Calls, ending: bool) -> None:
        self.weight = 0
        events = self.waiting[:]  # the training loop may go on appending
        del self.waiting[: len(events)]
        if events or any(event.has_grown for event in self._growing):
            events = self._growing + events
            self._growing = [event for event in events[-1:] if type(event) is RewardShortcut]
            if calls.waiting_rounds:  # they were logged before these steps
                calls.store_rounds(Cause.AUTOMATIC, lambda waiting: not waiting.names.isdisjoint(self._env_ids))
            self._take(calls, self._join(calls.memory(EpisodeEngine)), events)
        if self._uncounted:
            self._count_steps(calls)
        if ending:
            self._leave()
            if self.faults:  # there may be no further step at which to report it
                raise self.faults.pop()[1]

    def _join(self, engine: EpisodeEngine) -> EpisodeEngine:
        if engine is not self._engine:
            self._leave()
            self._engine = engine
            if self._saved is not None:
                self._tracker_slots = engine.tracker.allocate(self._saved.episode)
                engine.tracker.restore(self._tracker_slots, self._saved)
        return engine

    def _leave(self) -> None:
        if self._engine is not None:
            self._saved = self._engine.tracker.save(self._tracker_slots)
            self._engine.tracker.release(self._tracker_slots)
            self._engine, self._tracker_slots = None, _NO_SLOTS

    def _take(self, calls: Calls, engine: EpisodeEngine, events: list[Any]) -> None:
        stack, count = StepStack(), None
        late: list[tuple[int, LateValues]] = []
        for event in events:
            kind = type(event)
            if kind is tuple:
                stack.add(event)
            elif kind is VectorStep:
                stack.vector_steps.append(event)
            elif kind is RewardShortcut:
                if (steps := event.add_to(stack)) and event.is_counted:
                    self._uncounted[event.rl_step] += steps
            elif kind is EpisodeStart:
                stack.openings.append((stack.latest_row(event.slots), event))
            elif kind is EpisodeEnd:
                place = stack.latest_row([event.slot]), event.slot
                if place[0] >= 0 and place not in stack.endings:
                    stack.endings[place] = event
                else:
                    stack = self._store(calls, engine, stack) if place[0] >= 0 else stack
                    self._end_late(calls, engine, event)
            elif kind is Restart or kind is NoResults:
                stack = self._store(calls, engine, stack) if stack.latest_row(event.slots) >= 0 else stack
                if kind is Restart:
                    engine.tracker.reset(self._tracker_slots[event.slots], from_step=event.from_step)
                else:
                    engine.tracker.whole[self._tracker_slots[event.slots]] = False
            elif kind is ReducedEpisodes:
                row = stack.latest_row([0])
                stack.reduced += [one._replace(rows=np.full(len(one.columns), row)) for one in event.reduced]
            elif kind is OpenAggregates:
                stack = self._store(calls, engine, stack) if stack else stack
                self._store_unfinished(calls, engine, event)
            elif kind is StepCount:
                count = event
                if count.has_grown:
                    self._uncounted[count.rl_step] += count.take()
            elif kind is NewEnvironments:
                self._env_ids += tuple(event.env_ids)
                self._tracker_slots = np.append(self._tracker_slots, engine.tracker.allocate(event.first_episodes))
            elif self.recent is not None:
                late.append((self.recent.rows + stack.latest_row([0]) + 1, event))
        if count is not None:
            self._growing.insert(0, count)
        if stack:
            self._store(calls, engine, stack)
        if late:
            self._store_late_values(calls, late)

    def _count_steps(self, calls: Calls) -> None:
        counter = calls.memory(EpisodeEngine).step_counter
        try:
            for rl_step in () if self._source.evaluation else sorted(self._uncounted):
                counter.add(calls, self._count_labels, self._uncounted[rl_step], rl_step)
                del self._uncounted[rl_step]
            self._uncounted.clear()
        except Exception as error:  # the store cannot say where the count stands, so the next drain tries again
            self._report("total_env_steps", error)

    def _store(self, calls: Calls, engine: EpisodeEngine, stack: StepStack) -> StepStack:
        """Log a stack's steps, and return an empty stack."""
        stacked = stack.stacked(self._report)
        try:
            block = self._block(calls, stacked)
        except Exception as error:  # the ids are refused
            self._report("the steps", error)
            return StepStack()
        block.bounds, block.reduced = self.bounds, stack.reduced
        numbered = engine.advance(calls, block)
        steps, ended = numbered.steps, numbered.steps.ended
        if self.recent is not None:
            self.recent.add(steps, numbered.kept, stacked.rl_step)
        if self.echo is not None:
            self._echo_steps(block.of_kind("series"), steps.episode, steps.env_step, numbered.kept)
        self._store_attributes(calls, stack.openings, stacked, steps)
        places = zip(ended.row.tolist(), stacked.slots[ended.column].tolist(), strict=True) if stack.endings else ()
        endings = {index: stack.endings[place] for index, place in enumerate(places) if place in stack.endings}
        self._finish(calls, engine, numbered, endings, list(_starts(stack.openings, stacked, steps)))
        return StepStack()

    def _end_late(self, calls: Calls, engine: EpisodeEngine, ending: EpisodeEnd) -> None:
        """End an episode whose last step went out with an earlier block."""
        no_rows, (rl_step, time) = np.zeros((0, 1), dtype=bool), np.array([[[ending.rl_step]], [[ending.time]]])
        try:
            block = self._block(
                calls, StackedSteps(np.array([ending.slot]), rl_step, time, no_rows, no_rows, no_rows, {})
            )
        except Exception as error:
            self._report("the steps", error)
            return
        block.slots, block.rl_step = self._tracker_slots[[ending.slot]], ending.rl_step
        self._finish(calls, engine, engine.end_episodes(block, ending.truncated), {0: ending})

    def _store_unfinished(self, calls: Calls, engine: EpisodeEngine, event: OpenAggregates) -> None:
        try:
            env_ids = pick(self._env_ids, event.slots)
            episodes = engine.tracker.episode[self._tracker_slots[event.slots]]
            place = env_ids, calls.streams.environments.numbers_of(env_ids), episodes, event.rl_step
            engine.summariser.store_unfinished(
                calls, self._source, event.layout, event.aggregates, *place, time_ns() // 1_000_000
            )
        except Exception as error:
            self._report("the summaries", error)

    def _block(self, calls: Calls, stacked: StackedSteps) -> StepBlock:
        env_ids = self._env_ids if len(stacked.slots) == len(self._env_ids) else pick(self._env_ids, stacked.slots)
        self._source.has_terms |= any(channel.total.is_term for channel in stacked.values if channel.total)
        return StepBlock(
            source=self._source,
            env_ids=env_ids,
            numbers=calls.streams.environments.numbers_of(env_ids),
            slots=as_slice(self._tracker_slots[stacked.slots]),
            terminated=stacked.terminated,
            truncated=stacked.truncated,
            valid=stacked.valid,
            values=stacked.values,
            rl_step=stacked.rl_step,
            keep=self._keep,
            time=stacked.time,
            step_every=self._step_every,
            phases=stacked.slots + self._first_slot,
            report=self._report,
        )

    def _finish(
        self,
        calls: Calls,
        engine: EpisodeEngine,
        numbered: NumberedBlock,
        endings: Mapping[int, EpisodeEnd],
        starts: Sequence[tuple[int, int, Mapping[str, Any]]] = (),
    ) -> None:
        """`endings` is by the index in `steps.ended`."""
        episodes, finals = numbered.steps.ended.episode, []
        given: Results = {}
        held = [(index, steps) for index, ending in endings.items() for steps in ending.held]
        for index, ending in endings.items():
            ending.episode, ending.held = int(episodes[index]), ()
            if ending.final:
                finals.append((index, ending.final))
                ending.final = {}  # an adapter may hold on to the ending, for its number
            for channel, value in ending.results.items():
                if channel.kind != "fault":
                    if channel.result not in given:
                        given[channel.result] = np.zeros(len(episodes)), np.zeros(len(episodes), dtype=bool)
                    given[channel.result][0][index], given[channel.result][1][index] = value, True
        results = engine.finish(
            calls, numbered, results=given, finals=finals, starts=starts, aggregates=list(aggregates_of(held))
        )
        if self.echo is not None:
            for (name, labels), (values, known) in results.items():
                channel = Channel(name, dict(labels))
                self.echo += [(episodes[at], None, channel, values[at]) for at in np.flatnonzero(known)]

    def _store_late_values(self, calls: Calls, late: list[tuple[int, LateValues]]) -> None:
        """Each comes with the number of rows there were by then."""
        assert self.recent is not None
        parts = defaultdict(list)
        for end, (time, columns) in late:
            for channel, values in columns.items():
                parts[channel].append((np.arange(end - len(values), end), np.full((len(values), 1), time), values))
        for channel, pieces in parts.items():
            rows, times, values = map(np.concatenate, zip(*pieces, strict=True))
            episode, env_step, kept, rl_step = self.recent.at(rows)
            positions = episode, env_step, rl_step, times
            store_series(calls, self._source, self._env_ids, {channel: (values, None)}, positions, kept, self._report)
            if self._source.has_traces:
                place = self._env_ids, np.arange(len(self._env_ids)), episode, rl_step
                note_values(calls, channel.name, np.where(kept, values, 0), *place, self._source.evaluation)

    def _store_attributes(
        self, calls: Calls, openings: list[tuple[int, EpisodeStart]], stacked: StackedSteps, steps: Steps
    ) -> None:
        """A path that an episode lacks is unset: it described another episode."""
        given = [(row, one.slots, one.attributes) for row, one in openings if one.attributes is not None]
        self._attribute_paths.update((path, None) for _, _, attributes in given for path in attributes)
        if not (given and self._attribute_paths):
            return
        rows = np.repeat([row for row, _, _ in given], [len(slots) for _, slots, _ in given])
        opened = np.concatenate([slots for _, slots, _ in given])
        columns = {
            path: _joined([attributes.get(path, [None] * len(slots)) for _, slots, attributes in given])
            for path in self._attribute_paths
        }
        at = rows, stacked.slots.searchsorted(opened)
        place = opened, steps.episode[at], np.broadcast_to(stacked.rl_step, stacked.valid.shape)[at]
        try:
            log_attribute_rows(calls, self._env_ids, *place, columns, self._source.evaluation)
        except Exception as error:
            self._report("env_attributes", error)

    def _echo_steps(self, series: Mapping[Channel, Column], episode: Ints, env_step: Ints, kept: np.ndarray) -> None:
        assert self.echo is not None
        for channel, (values, present) in series.items():
            valid = kept if present is None else kept & present
            points = zip(episode[valid], env_step[valid], values[valid], strict=True)
            self.echo += [(number, step, channel, value) for number, step, value in points]

    def _report(self, subject: str, error: Exception) -> None:
        self.faults.append((subject, error))


def _starts(
    openings: Sequence[tuple[int, EpisodeStart]], stacked: StackedSteps, steps: Steps
) -> Iterator[tuple[int, int, Mapping[str, Any]]]:
    for row, opening in openings:
        if opening.resets is not None:
            for column, reset in zip(stacked.slots.searchsorted(opening.slots).tolist(), opening.resets, strict=False):
                if reset is not None and steps.stepped[row, column]:
                    yield column, int(steps.episode[row, column]), reset


def _joined(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    return list(chain.from_iterable(part.tolist() if isinstance(part, np.ndarray) else part for part in parts))
