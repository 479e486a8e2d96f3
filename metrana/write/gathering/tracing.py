"""Handing a block's traces to those that choose which episodes keep them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from metrana.model.keep import Keep
from metrana.model.tracker import EpisodeTracker, Steps
from metrana.write.calls.state import Calls
from metrana.write.gathering.events import Channel, Ending, Opening
from metrana.write.gathering.stacking import Columns, Stacked, alike
from metrana.write.traces.blocks import TraceBlock, Traced, log_traces


class Tracing:
    """Does nothing until a block has a trace."""

    def __init__(self, tracker: EpisodeTracker, keep: Keep, evaluation: bool) -> None:
        self._tracker, self._keep, self._evaluation = tracker, keep, evaluation
        self._begun = False

    def store(
        self,
        calls: Calls,
        env_ids: Sequence[str],
        steps: Steps,
        rl_step: Any,
        results: Columns,
        endings: Mapping[int, Ending],
        block: Stacked | None = None,
        openings: Sequence[tuple[int, Opening]] = (),
    ) -> None:
        """`endings` is by the index in `steps.ended`. There is no `block` for an ending that came by itself."""
        traced = [
            Traced(_by_name(arrays), labels, steps.sampled if present is None else steps.sampled & present)
            for labels, present, arrays in alike(block.of_kind("trace") if block else {})
        ]
        self._begun |= bool(traced)
        if not self._begun:
            return
        traces = TraceBlock(
            env_ids=env_ids,
            steps=steps,
            rl_step=rl_step,
            traced=traced,
            keep=self._keep,
            evaluation=self._evaluation,
            results=[(channel.episode_name, *column) for channel, column in results.items()],
            finals=list(_take_finals(endings)),
        )
        if block is not None:
            traces.starts = list(_starts(openings, block, steps))
            traces.non_finite = np.zeros_like(block.valid)
            traces.returns = np.zeros(len(block.slots))
            for channel, (values, present) in block.of_kind("series").items():
                traces.non_finite |= ~np.isfinite(values) if present is None else ~np.isfinite(values) & present
                if channel.name == "reward":
                    with np.errstate(all="ignore"):  # a diverged return is data, and not our warning to give
                        traces.returns += self._tracker.so_far(channel)[block.slots]
        log_traces(calls, traces)


def _by_name(arrays: Mapping[Channel, np.ndarray]) -> dict[str, np.ndarray]:
    return {channel.name: array for channel, array in arrays.items()}


def _take_finals(endings: Mapping[int, Ending]) -> Iterator[tuple[int, dict[str, np.ndarray], Any]]:
    for index, ending in endings.items():
        final, ending.final = ending.final, {}  # an adapter may hold on to the ending, for its number
        for labels, _, arrays in alike({channel: (array, None) for channel, array in final.items()}):
            yield index, _by_name(arrays), labels


def _starts(openings: Sequence[tuple[int, Opening]], block: Stacked, steps: Steps) -> Iterator[tuple[int, int, Any]]:
    for row, opening in openings:
        for column, reset in zip(block.slots.searchsorted(opening.slots).tolist(), opening.resets or (), strict=False):
            if reset is not None and steps.stepped[row, column]:
                yield column, int(steps.episode[row, column]), reset
