"""Episodes' summaries of observations and actions: adding a block's steps to them, and storing them."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from metrana.model.aggregates import Aggregates
from metrana.model.arrays import Ints
from metrana.model.series import Scale
from metrana.model.summaries import SummaryLayout
from metrana.model.tracker import EpisodeTracker, Steps
from metrana.store.names import pick
from metrana.store.records.events import SAMPLING
from metrana.store.records.summaries import Summaries, SummaryBlock
from metrana.write.calls.event_calls import log_event
from metrana.write.calls.state import Calls
from metrana.write.episodes.sampling import EpisodeSampler
from metrana.write.episodes.step_block import EndedAggregates, NumberedBlock, Result, Source, StepBlock

_log = logging.getLogger("metrana")

_MOST_SHAPES = 8  # of one name; with more it is ragged data, whose components mean nothing from one step to the next
_MOST_INFINITE = 100  # episodes kept just for an infinity; past that it is likely a sensor's "out of range"
_ROW_BYTES = 70  # that a stored summary takes besides its values, with its index entry

_SAMPLED = (
    "Summaries of observations and actions could add more than a quarter to this run's size, so only some episodes "
    "keep them: at least one in ten, and every one with a NaN."
)


class Summariser:
    """The engine's part that deals with summaries. The running aggregates are in its tracker."""

    def __init__(self, tracker: EpisodeTracker) -> None:
        self._tracker = tracker
        self._sampler = EpisodeSampler()
        self._shapes: dict[Result, set[tuple[int, ...]]] = defaultdict(set)
        self._stored_unfinished: dict[tuple[SummaryLayout, int, int], int] = {}  # the episode, by source and number
        self._infinite = 0
        self._has_sampled = False

    def add(self, block: StepBlock, steps: Steps) -> None:
        for channel, (values, present) in block.of_kind("summary").items():
            shape, is_bytes = tuple(values.shape[2:]), str(values.dtype).endswith("uint8")
            layout = SummaryLayout.of(*channel.result, shape, is_bytes, block.bounds.get(channel.result))
            if all(shape) and self._admits(layout):
                block.source.has_summaries = True
                self._tracker.add_steps(steps, layout, values, present)
        for reduced in block.reduced:
            if self._admits(reduced.layout):
                block.source.has_summaries = True
                self._tracker.add_reduced(steps, reduced)

    def store(
        self,
        calls: Calls,
        numbered: NumberedBlock,
        rl_step: Ints,
        time: Ints,
        given: EndedAggregates,
    ) -> None:
        """Store the summaries of the episodes that ended."""
        block, ended, bins = numbered.block, numbered.steps.ended, numbered.steps.bins
        for layout, at, aggregates in given:
            block.source.has_summaries = True
            if self._admits(layout):
                bins.ended_aggregates_of(layout).add(at, aggregates)
        admitted = {layout: one for layout, one in bins.ended_aggregates.items() if self._admits(layout)}
        usable = _usable(admitted, ended.whole)
        sizes = (
            int(known.sum()) * (_ROW_BYTES + _values_bytes(layout, admitted[layout]))
            for layout, known in usable.items()
        )
        chosen = self._sampler.choose(block.numbers[ended.column], ended.episode, sum(sizes))
        for layout, aggregates in admitted.items():
            known, non_finite = usable[layout], aggregates.has_non_finite()
            kept = known & chosen
            if non_finite.any():
                kept |= self._worth_keeping(aggregates, non_finite & ~kept)
            is_sampled = bool((known & ~kept).any())
            if is_sampled and not self._has_sampled:
                self._has_sampled = True
                _log.info(_SAMPLED)
                log_event(calls, SAMPLING, _SAMPLED, int(rl_step.max()))
            if len(at := kept.nonzero()[0]):
                place = np.array([ended.episode, rl_step, time, known, ~non_finite])[:, at]
                self._buffer(calls, block.source, layout, pick(block.env_ids, ended.column[at]), place, aggregates, at)

    def note_size(self, numbered: NumberedBlock) -> None:
        """Count what the block adds to the run, of which summaries may take a share."""
        series = [values for values, _ in numbered.block.of_kind("series").values()]
        self._sampler.earn(series, int(np.count_nonzero(numbered.kept)), len(numbered.steps.ended.column))

    def store_open_non_finite(self, calls: Calls, numbered: NumberedBlock, rl_step: int, time: int) -> None:
        """A NaN often ends the process before it ends its episode, so such an episode is stored at once."""
        block, slots = numbered.block, numbered.block.slots
        for layout in numbered.steps.bins.summarised:
            if (running := self._tracker.aggregates.get(layout)) is None:
                continue
            with np.errstate(all="ignore"):
                (columns,) = (~np.isfinite(running.columns[2][slots].sum(axis=1))).nonzero()
            if len(columns):
                at = np.arange(len(running.counts))[slots][columns]
                place = pick(block.env_ids, columns), block.numbers[columns], self._tracker.episode[at], rl_step, time
                self.store_unfinished(calls, block.source, layout, running.take(at), *place)

    def store_unfinished(
        self,
        calls: Calls,
        source: Source,
        layout: SummaryLayout,
        aggregates: Aggregates,
        env_ids: Sequence[str],
        numbers: Ints,
        episodes: Ints,
        rl_step: int,
        time: int,
    ) -> None:
        """Store those of these open episodes that have a NaN or an infinity, once each."""
        keys, stored = [(layout, source.number, number) for number in numbers.tolist()], self._stored_unfinished
        is_new = np.array([stored.get(key) != episode for key, episode in zip(keys, episodes.tolist(), strict=True)])
        (at,) = self._worth_keeping(aggregates, aggregates.has_non_finite() & is_new).nonzero()
        if len(at) and self._admits(layout):
            stored.update(zip(pick(keys, at), episodes[at].tolist(), strict=True))
            place = np.array(np.broadcast_arrays(episodes[at], rl_step, time, 0, 0))
            self._buffer(calls, source, layout, pick(env_ids, at), place, aggregates, at)

    def _buffer(
        self,
        calls: Calls,
        source: Source,
        layout: SummaryLayout,
        env_ids: Sequence[str],
        place: Ints,
        aggregates: Aggregates,
        rows: Ints,
    ) -> None:
        labels = source.identity(layout.name, Scale.EPISODE, layout.labels).labels
        values = aggregates.take(rows).summaries()
        block = SummaryBlock(_as_json(layout._replace(labels=labels)), self._has_sampled, env_ids, place, values)
        calls.add([(Summaries, block.weight, block)])

    def _worth_keeping(self, aggregates: Aggregates, non_finite: np.ndarray) -> np.ndarray:
        has_nan = non_finite & aggregates.has_nan()
        infinite = non_finite & ~has_nan
        infinite &= self._infinite + infinite.cumsum() <= _MOST_INFINITE
        self._infinite += int(infinite.sum())
        return has_nan | infinite

    def _admits(self, layout: SummaryLayout) -> bool:
        shapes = self._shapes[Result(layout.name, layout.labels)]
        if len(shapes) <= _MOST_SHAPES:
            shapes.add(layout.shape)
            if len(shapes) > _MOST_SHAPES:
                _log.info("%r has had more than %d shapes, so it gets no more summaries.", layout.name, _MOST_SHAPES)
        return len(shapes) <= _MOST_SHAPES


def _usable(ended: Mapping[SummaryLayout, Aggregates], whole: np.ndarray) -> dict[SummaryLayout, np.ndarray]:
    """For each layout, the episodes all of whose steps it covers. Those in which a shape changed have none."""
    layouts: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(len(whole), dtype=int))
    for layout, aggregates in ended.items():
        layouts[layout[:2]] += aggregates.counts > 0
    return {layout: whole & (one.counts > 0) & (layouts[layout[:2]] == 1) for layout, one in ended.items()}


def _values_bytes(layout: SummaryLayout, aggregates: Aggregates) -> int:
    return layout.width * len(aggregates.columns) * aggregates.columns[0].itemsize


_as_json = lru_cache(maxsize=1024)(SummaryLayout.to_json)
