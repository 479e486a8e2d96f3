"""The way in for traces, whose steps an episode tracker has numbered."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.tracker import Steps
from metrana.store.records.trace_faults import TraceFault, TraceFaults
from metrana.store.traces.trace_packing import (
    MAX_LAYOUT_BYTES,
    MAX_RESET_STATE_BYTES,
    MAX_STEP_BYTES,
    MAX_TRACES,
    Field,
    Layout,
    Section,
    layout_of,
)
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import check_name, series_identity
from metrana.write.traces.open_episodes import OpenEpisode, OpenEpisodes, Shelves

Labels = Mapping[str, str] | None

_CACHE_BYTES = 500_000  # rows are filled in pieces of this size, which stay in the processor's cache
_MOST_COMPONENTS = 16  # that are named at a trace's first non-finite step
_FAULT_WEIGHT = 16


class Traced(NamedTuple):
    """One agent's traces: arrays `[T, N, ...]` by name, which count only where `present`."""

    arrays: Mapping[str, np.ndarray]
    labels: Labels = None
    present: np.ndarray | None = None


@dataclass(kw_only=True)
class TraceBlock:
    """What goes with one `advance` or `end` of an episode tracker.

    Attributes:
        env_ids: One for each column.
        steps: Of shape `[T, N]`.
        rl_step: One, or an array that broadcasts to `[T, N]`.
        results: For `steps.ended`: a result's name, its values, and which are known; once for each agent.
        finals: An index into `steps.ended`, the values after that episode's last step, and their labels.
        starts: A column, an episode whose first step is in this block, and what repeats its reset, as plain JSON.
        non_finite: Where a series was NaN or infinite.
        returns: The return so far of each column's open episode.
    """

    env_ids: Sequence[str]
    steps: Steps
    rl_step: Any
    traced: Sequence[Traced]
    keep: Keep
    evaluation: bool = False
    results: Sequence[tuple[str, np.ndarray, np.ndarray]] = ()
    finals: Sequence[tuple[int, Mapping[str, np.ndarray], Labels]] = ()
    starts: Sequence[tuple[int, int, Mapping[str, Any]]] = ()
    non_finite: np.ndarray | None = None
    returns: np.ndarray | None = None


def log_traces(calls: Calls, block: TraceBlock) -> None:
    """Add a copy of the traces to their episodes, and store or let go of the episodes that are over."""
    shape, ended = block.steps.stepped.shape, block.steps.ended
    traced = [(one, checked_layout(one.arrays, one.labels, shape)) for one in block.traced if one.arrays]
    finals = [(index, _final_step(arrays), labels) for index, arrays, labels in block.finals if arrays]
    final_layouts = [checked_layout(arrays, labels, (1, 1)) for _, arrays, labels in finals]
    starts = [(column, episode, _checked_reset_state(state)) for column, episode, state in block.starts]
    shelf = calls.memory(Shelves).shelf(block.keep, block.evaluation)
    if not traced and not shelf.latest:
        return
    taking = _Taking(block, shelf, calls.now() // 1000)
    for one, layout in traced:
        taking.add_steps(one, layout)
    for (index, arrays, labels), layout in zip(finals, final_layouts, strict=True):
        taking.add_final(
            int(ended.column[index]), int(ended.episode[index]), int(ended.length[index]), arrays, labels, layout
        )
    for column, number, state in starts:
        if episode := shelf.find(block.env_ids[column], int(number)):
            episode.reset_state = state
    taking.note_outcomes()
    if taking.faults:
        calls.add([(TraceFaults, _FAULT_WEIGHT, fault) for fault in taking.faults])
    places = zip(ended.column.tolist(), ended.episode.tolist(), strict=True)
    shelf.finish(calls, [(block.env_ids[column], number) for column, number in places], *_ranks(block, shelf))


def checked_layout(arrays: Mapping[str, np.ndarray], labels: Labels, shape: tuple[int, ...]) -> Layout:
    """The row for these traces, whose first two axes must have this shape."""
    if len(arrays) > MAX_TRACES:
        raise MetranaValidationError(f"there are {len(arrays):,} traces in one call; the limit is {MAX_TRACES:,}")
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise MetranaValidationError(f"the trace {name!r} must hold numbers, not values of type {array.dtype}")
        if array.shape[:2] != shape:
            raise MetranaValidationError(
                f"the trace {name!r} has shape {list(array.shape)}, but must begin with {list(shape)}"
            )
    if (size := sum(array.itemsize * math.prod(array.shape[2:]) for array in arrays.values())) > MAX_STEP_BYTES:
        raise MetranaValidationError(
            f"the traces take {size:,} bytes a step in each environment; the limit is {MAX_STEP_BYTES:,}"
        )
    fields = tuple((name, array.dtype.str, array.shape[2:]) for name, array in arrays.items())
    return _labelled_layout(fields, named("trace", labels).labels)


def named(name: Any, labels: Any) -> SeriesIdentity:
    """The name of a trace, a text or a video. Whether it is of evaluation is its episode's matter, and no label."""
    identity = series_identity(check_name("a name", name), Scale.ENVIRONMENT_STEP, labels)
    return SeriesIdentity.of(identity.metric, identity.scale, {**dict(identity.labels), "evaluation": "false"})


@lru_cache(maxsize=1024)
def _labelled_layout(fields: tuple[tuple[str, str, tuple[int, ...]], ...], labels: Any) -> Layout:
    layout = layout_of(tuple(Field(named(name, dict(labels)).key, dtype, shape) for name, dtype, shape in fields))
    if layout.header_bytes > MAX_LAYOUT_BYTES:
        raise MetranaValidationError(f"the traces' names and labels pass the limit of {MAX_LAYOUT_BYTES:,} bytes")
    return layout


def _final_step(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(array)[None, None] for name, array in arrays.items()}


def _checked_reset_state(state: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(state, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise MetranaValidationError(f"the reset's state must be plain JSON: {error}") from error
    if len(text) > MAX_RESET_STATE_BYTES:
        raise MetranaValidationError(
            f"the reset's state has {len(text):,} bytes; the limit is {MAX_RESET_STATE_BYTES:,}"
        )
    return text


def _ranks(block: TraceBlock, shelf: OpenEpisodes) -> tuple[list[float], list[float]]:
    """Each ended episode's worst and best result among its agents, turned so that lower is worse; NaN for none."""
    ended, keep = block.steps.ended, block.keep
    results = [*block.results, ("episode_length", ended.length, ended.whole)]
    results.append(("episode_truncated", ended.truncated, ended.whole))
    low = high = np.full(len(ended.column), math.nan)
    for name, values, known in results:
        if name == keep.rank_by:
            turned = np.where(known, values, math.nan) * (1 if keep.worst == "lowest" else -1)
            low, high = np.fmin(low, turned), np.fmax(high, turned)
    if len(ended.column):
        shelf.check_ranking({name for name, _, _ in results})
    return low.tolist(), high.tolist()


class _Taking:
    """Sorts one block's values into its episodes."""

    def __init__(self, block: TraceBlock, shelf: OpenEpisodes, timestamp: int) -> None:
        self.faults: list[TraceFault] = []
        self._block, self._shelf, self._timestamp = block, shelf, timestamp
        self._rl_step = np.broadcast_to(block.rl_step, block.steps.stepped.shape)

    def add_steps(self, traced: Traced, layout: Layout) -> None:
        steps, ids = self._block.steps, self._block.env_ids
        counted = steps.stepped if traced.present is None else steps.stepped & traced.present
        if not counted.any():
            return
        sources = [steps.env_step, self._rl_step, *traced.arrays.values()]
        width = max(_CACHE_BYTES // (layout.row_bytes * len(counted)), 1)
        for first in range(0, len(ids), width):
            some = np.s_[:, first : first + width]
            data = _rows(layout, [source[some] for source in sources], counted[some])
            for column, number, start, end in _stretches(steps.episode[some], counted[some], layout.row_bytes):
                self._shelf.append(ids[first + column], number, layout, data[start:end])
        for name, array in traced.arrays.items():
            if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
                identity = named(name, traced.labels)
                for row, column, episode in self._firsts(counted & ~finite.reshape(*counted.shape, -1).all(axis=2)):
                    at = int(steps.env_step[row, column]), int(self._rl_step[row, column])
                    self._note_fault(episode, identity, array[row, column], *at)

    def add_final(
        self, column: int, number: int, length: int, arrays: Mapping[str, np.ndarray], labels: Labels, layout: Layout
    ) -> None:
        if episode := self._shelf.find(self._block.env_ids[column], number):
            rl_step = episode.last_step()[1]
            sources = [np.array([[length]]), np.array([[rl_step]]), *arrays.values()]
            row = np.frombuffer(_rows(layout, sources, np.ones((1, 1), dtype=bool)), layout.dtype)
            episode.finals += (Section(layout, row, final=True),)
            for name, array in arrays.items():
                if not np.isfinite(array).all():
                    self._note_fault(episode, named(name, labels), array[0, 0], length, rl_step)

    def note_outcomes(self) -> None:
        block = self._block
        if block.non_finite is not None:
            for _, _, spoiled in self._firsts(block.steps.stepped & block.non_finite):
                spoiled.non_finite = True
        if block.returns is not None:
            for episode, so_far in zip(map(self._shelf.latest.get, block.env_ids), block.returns.tolist(), strict=True):
                if episode:
                    episode.so_far = so_far

    def _firsts(self, marked: np.ndarray) -> Iterator[tuple[int, int, OpenEpisode]]:
        """The row and column of each episode's first marked entry."""
        rows = marked.T.nonzero()[1]
        for column, number, start, _ in _stretches(self._block.steps.episode, marked, 1):
            if episode := self._shelf.find(self._block.env_ids[column], number):
                yield rows[start], column, episode

    def _note_fault(self, episode: OpenEpisode, name: SeriesIdentity, value: Any, env_step: int, rl_step: int) -> None:
        episode.non_finite = True
        if name in episode.faulty:
            return
        episode.faulty += (name,)
        value, components = np.asarray(value), {}
        for index in map(tuple, np.argwhere(~np.isfinite(value))[:_MOST_COMPONENTS].tolist()):
            number = value[index].imag if np.isfinite(value[index].real) else value[index].real
            components[str(list(index)) if index else ""] = str(float(number))
        place = episode.environment, episode.number, int(self._block.evaluation), name.digest
        details = env_step, rl_step, self._timestamp, json.dumps(components)
        self.faults.append(TraceFault(*place, name.metric, name.labels_json, *details))


def _rows(layout: Layout, sources: Sequence[np.ndarray], counted: np.ndarray) -> memoryview:
    """The counted entries as rows of bytes, one column's after another's."""
    rows = np.empty(counted.shape[::-1], layout.dtype)
    by_time = rows.T
    for name, source in zip(layout.dtype.names or (), sources, strict=True):
        by_time[name] = source
    flat = rows.view(np.uint8).reshape(-1, layout.row_bytes)
    return (flat if counted.all() else flat.compress(counted.T.ravel(), axis=0)).ravel().data


def _stretches(episode: np.ndarray, counted: np.ndarray, unit: int) -> Iterator[tuple[int, int, int, int]]:
    """Each episode's column and number, and where it starts and ends among the counted entries, column after column."""
    numbers = episode.T.ravel() if counted.all() else episode.T[counted.T]
    column_ends = counted.sum(axis=0).cumsum()
    is_edge = np.ones(len(numbers) + 1, dtype=bool)
    is_edge[1:-1] = numbers[1:] != numbers[:-1]
    is_edge[column_ends] = True
    (edges,) = is_edge.nonzero()
    columns, places = np.searchsorted(column_ends, edges[:-1], side="right"), (edges * unit).tolist()
    return zip(columns.tolist(), numbers[edges[:-1]].tolist(), places, places[1:], strict=False)
