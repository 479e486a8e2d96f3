"""The backlog that turns a recorder's events into numbered steps, episode results, attributes and traces."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.tracker import EpisodeTracker, Steps
from metrana.write.calls.attribute_calls import log_attribute_rows
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import log_block
from metrana.write.gathering.events import Afterthought, Arrival, Channel, Ending, Opening, Restart, VectorStep
from metrana.write.gathering.recent import RecentPositions
from metrana.write.gathering.stacking import Columns, Pile, alike
from metrana.write.gathering.stretch import Stretch
from metrana.write.gathering.tracing import Tracing

_LENGTH, _TRUNCATED = Channel("episode_length"), Channel("episode_truncated")


class StepBacklog:
    """Append events to `waiting`. The steps must be either all of single environments or all of one vector.

    Attributes:
        weight: The values that wait, for the appender to count. A drain sets it to 0.
        faults: What could not be stored, and why, for the appender to take and report.
        recent: Set it before the first step, if there may be `Afterthought`s.
        echo: If it is a list, it gets `(episode, env_step or None, channel, value)` for every point.
    """

    def __init__(self, evaluation: bool, step_every: int, keep: Keep, first_slot: int = 0) -> None:
        self.waiting: list[Any] = []
        self.weight = 0
        self.faults: list[tuple[str, Exception]] = []
        self.recent: RecentPositions | None = None
        self.echo: list[tuple[int, int | None, Channel, float]] | None = None
        self._evaluation = evaluation
        self._tracker = EpisodeTracker(step_every=step_every, first_slot=first_slot)
        self._env_ids: tuple[str, ...] = ()
        self._attribute_paths: dict[str, None] = {}
        self._tracing = Tracing(self._tracker, keep, evaluation)
        self._growing: list[Stretch] = []  # the latest event taken, if that is a stretch

    def drain(self, calls: Calls, ending: bool) -> None:
        self.weight = 0
        events = self.waiting[:]  # the training loop may go on appending
        del self.waiting[: len(events)]
        if events := self._growing + events:
            self._growing = events[-1:] if type(events[-1]) is Stretch else []
            self._take(calls, events)
        if ending and self.faults:  # there may be no further step at which to report it
            raise self.faults.pop()[1]

    def _take(self, calls: Calls, events: list[Any]) -> None:
        pile = Pile()
        afterthoughts: list[tuple[int, Afterthought]] = []
        for event in events:
            kind = type(event)
            if kind is tuple:
                pile.add(event)
            elif kind is Stretch:
                event.add_to(pile)
            elif kind is VectorStep:
                pile.vector_steps.append(event)
            elif kind is Opening:
                pile.openings.append((pile.latest_row(event.slots), event))
            elif kind is Ending:
                place = pile.latest_row([event.slot]), event.slot
                if place[0] >= 0 and place not in pile.endings:
                    pile.endings[place] = event
                else:
                    pile = self._store(calls, pile) if place[0] >= 0 else pile
                    self._end_late(calls, event)
            elif kind is Restart:
                pile = self._store(calls, pile) if pile.latest_row(event.slots) >= 0 else pile
                self._tracker.reset(event.slots, from_step=event.from_step)
            elif kind is Arrival:
                self._env_ids += tuple(event.env_ids)
                self._tracker.grow(event.first_episodes)
            elif self.recent is not None:
                afterthoughts.append((self.recent.rows + pile.latest_row([0]) + 1, event))
        if pile:
            self._store(calls, pile)
        if afterthoughts:
            self._store_afterthoughts(calls, afterthoughts)

    def _store(self, calls: Calls, pile: Pile) -> Pile:
        """Log a pile's steps, and return an empty pile."""
        block, tracker = pile.stacked(self._note_fault), self._tracker
        everyone = len(block.slots) == len(tracker)
        steps = tracker.advance(block.terminated, block.truncated, block.valid, slots=None if everyone else block.slots)
        env_ids = self._env_ids if everyone else tuple(self._env_ids[slot] for slot in block.slots.tolist())
        for channel, (values, present) in block.values.items():
            if channel.how:
                tracker.add(channel, values, present, channel.how)
        if self.recent is not None:
            self.recent.add(steps, block.rl_step)
        rl_step = np.broadcast_to(block.rl_step, block.valid.shape)
        self._store_attributes(calls, pile.openings, block.slots, steps, rl_step)
        series = block.of_kind("series")
        self._store_steps(
            calls, env_ids, series, steps.episode, steps.env_step, steps.sampled, block.rl_step, block.time
        )
        last = steps.ended.row, steps.ended.column
        places = zip(last[0].tolist(), block.slots[last[1]].tolist(), strict=True) if pile.endings else ()
        endings = {index: pile.endings[place] for index, place in enumerate(places) if place in pile.endings}
        time = np.broadcast_to(block.time, block.valid.shape)[last]
        results = self._store_results(calls, block.slots[last[1]], steps, endings, rl_step[last], time)
        self._store_traces(calls, env_ids, steps, block.rl_step, results, endings, block, pile.openings)
        return Pile()

    def _end_late(self, calls: Calls, ending: Ending) -> None:
        """End an episode whose last step went out with an earlier block."""
        steps = self._tracker.end([ending.slot], ending.truncated)
        rl_step, time = np.array([[ending.rl_step], [ending.time]])
        results = self._store_results(calls, steps.ended.column, steps, {0: ending}, rl_step, time)
        self._store_traces(calls, self._env_ids, steps, ending.rl_step, results, {0: ending})

    def _store_steps(
        self,
        calls: Calls,
        env_ids: Any,
        series: Columns,
        episode: Any,
        env_step: Any,
        kept: Any,
        rl_step: Any,
        time: Any,
    ) -> None:
        for _, present, columns in alike(series, any_labels=True):
            valid = kept if present is None else kept & present

            def log(columns: Mapping[Channel, Any], valid: Any = valid) -> None:
                names = [(channel.name, channel.labels, self._evaluation) for channel in columns]
                values = [own.T for own in columns.values()]
                log_block(calls, names, values, env_ids, episode.T, env_step.T, rl_step.T, time.T, valid.T)

            if valid.any():
                self._log_sparing_the_rest(log, columns)
            if self.echo is not None:
                for channel, values in columns.items():
                    points = zip(episode[valid], env_step[valid], values[valid], strict=True)
                    self.echo += [(number, step, channel, value) for number, step, value in points]

    def _store_afterthoughts(self, calls: Calls, afterthoughts: list[tuple[int, Afterthought]]) -> None:
        """Each comes with the number of rows there were by then."""
        assert self.recent is not None
        parts = defaultdict(list)
        for end, (time, columns) in afterthoughts:
            for channel, values in columns.items():
                parts[channel].append((np.arange(end - len(values), end), np.full((len(values), 1), time), values))
        for channel, own in parts.items():
            rows, times, values = map(np.concatenate, zip(*own, strict=True))
            self._store_steps(calls, self._env_ids, {channel: (values, None)}, *self.recent.at(rows), times)

    def _store_results(
        self, calls: Calls, slots: Any, steps: Steps, endings: Mapping[int, Ending], rl_step: Any, time: Any
    ) -> Columns:
        """`slots`, `rl_step` and `time` have an entry for each episode that ended, and `endings` is by that index."""
        ended = steps.ended
        if not len(slots):
            return {}
        totals: dict[Any, Any] = self._tracker.totals()
        results = {
            channel: (values, known & ~totals[channel.fault][1] if channel.fault in totals else known)
            for channel, (values, known) in totals.items()
            if channel.kind != "fault"
        }
        results |= {_LENGTH: (ended.length, ended.whole), _TRUNCATED: (ended.truncated, ended.whole)}
        for index, ending in endings.items():
            ending.episode = int(ended.episode[index])
            for channel, value in ending.results.items():
                if channel.kind == "fault":
                    continue
                if channel not in results:
                    results[channel] = np.zeros(len(slots)), np.zeros(len(slots), dtype=bool)
                results[channel][0][index], results[channel][1][index] = value, ended.whole[index]
        for labels, known, columns in alike(results):

            def log(columns: Mapping[Channel, Any], labels: Any = labels, known: Any = known) -> None:
                named = {channel.episode_name: values[known].astype(np.float64) for channel, values in columns.items()}
                rows = slots[known], ended.episode[known], rl_step[known]
                log_episode_rows(calls, self._env_ids, *rows, named, labels, self._evaluation, time[known])

            if known.any():
                self._log_sparing_the_rest(log, columns)
        if self.echo is not None:
            for channel, (values, known) in results.items():
                self.echo += [(ended.episode[at], None, channel, values[at]) for at in np.flatnonzero(known)]
        return results

    def _store_attributes(
        self, calls: Calls, openings: list[tuple[int, Opening]], slots: Any, steps: Steps, rl_step: Any
    ) -> None:
        """A path that an episode lacks is unset: it described another episode."""
        given = [(row, own.slots, own.attributes) for row, own in openings if own.attributes is not None]
        self._attribute_paths.update((path, None) for _, _, attributes in given for path in attributes)
        if not (given and self._attribute_paths):
            return
        rows = np.repeat([row for row, _, _ in given], [len(own) for _, own, _ in given])
        opened = np.concatenate([own for _, own, _ in given])
        columns = {
            path: _joined([attributes.get(path, [None] * len(own)) for _, own, attributes in given])
            for path in self._attribute_paths
        }
        at = rows, slots.searchsorted(opened)
        try:
            log_attribute_rows(calls, self._env_ids, opened, steps.episode[at], rl_step[at], columns, self._evaluation)
        except Exception as error:
            self.faults.append(("env_attributes", error))

    def _store_traces(self, calls: Calls, *arguments: Any) -> None:
        try:
            self._tracing.store(calls, *arguments)
        except Exception as error:
            self.faults.append(("the traces", error))

    def _log_sparing_the_rest(self, log: Callable[[Any], None], columns: Mapping[Channel, Any]) -> None:
        """A refused call stores nothing, so its series are tried again one by one."""
        try:
            log(columns)
        except Exception as error:
            if len(columns) == 1 or not isinstance(error, MetranaValidationError):
                self._note_fault(next(iter(columns)), error)
            else:
                for channel, values in columns.items():
                    self._log_sparing_the_rest(log, {channel: values})

    def _note_fault(self, channel: Channel, error: Exception) -> None:
        self.faults.append((f"{channel.kind} {channel.name!r}", error))


def _joined(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    return list(chain.from_iterable(part.tolist() if isinstance(part, np.ndarray) else part for part in parts))
