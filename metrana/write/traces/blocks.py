"""Splitting a block's traces among its episodes, once the episode engine has numbered the steps."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metrana.model.errors import MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.series import Scale, SeriesIdentity
from metrana.model.tracker import Steps
from metrana.store.records.kind import ENTRY_WEIGHT
from metrana.store.records.trace_parts import TraceFault, TraceFaults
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
from metrana.write.traces.choosing import EpisodeId
from metrana.write.traces.keeping import Keeper, Keepers, Onset, Outcome
from metrana.write.traces.open_episodes import OpenEpisode

Labels = Mapping[str, str] | None

_CACHE_BYTES = 500_000  # rows are filled in pieces of this size, which stay in the processor's cache
_MOST_COMPONENTS = 16  # named at a trace's first non-finite step: an image could have a million
_MOST_MILLIS_AHEAD = 1000  # of a fault's timestamp: beyond it, the right time matters more than the order of faults
_FAULT_WEIGHT = 2 * ENTRY_WEIGHT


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
        series: Each series of the steps, once for each agent: its name, its values, and where it has one, or None.
        returns: The return so far of each column's open episode.
    """

    env_ids: Sequence[str]
    steps: Steps
    rl_step: int | np.ndarray
    traced: Sequence[Traced]
    keep: Keep
    evaluation: bool = False
    results: Sequence[tuple[str, np.ndarray, np.ndarray]] = ()
    finals: Sequence[tuple[int, Mapping[str, np.ndarray], Labels]] = ()
    starts: Sequence[tuple[int, int, Mapping[str, object]]] = ()
    series: Sequence[tuple[str, np.ndarray, np.ndarray | None]] = ()
    returns: np.ndarray | None = None


def log_traces(calls: Calls, block: TraceBlock) -> None:
    """Add a copy of the traces to their episodes, and store or let go of the episodes that are over."""
    shape = block.steps.stepped.shape
    traced = [(one, checked_layout(one.arrays, one.labels, shape)) for one in block.traced if one.arrays]
    finals = [(index, _final_step(arrays), labels) for index, arrays, labels in block.finals if arrays]
    final_layouts = [checked_layout(arrays, labels, (1, 1)) for _, arrays, labels in finals]
    starts = [(column, episode, _checked_reset_state(state)) for column, episode, state in block.starts]
    keepers = calls.memory(Keepers)
    keeper = keepers.get(block.keep, block.evaluation, create=bool(traced))
    if keeper is None or not (traced or keeper.running):
        return
    keeper.begin_block()
    splitter = _BlockSplitter(block, keeper)
    for one, layout in traced:
        splitter.add_steps(one, layout)
    for (index, arrays, labels), layout in zip(finals, final_layouts, strict=True):
        splitter.add_final(index, arrays, labels, layout)
    for column, number, state in starts:
        if episode := keeper.find(block.env_ids[column], int(number)):
            episode.reset_state = state
    splitter.check_series_and_results()
    if splitter.faults:
        calls.memory(_FaultClock).log(calls, splitter.faults)

    outcomes = _outcomes(block, keeper)
    waiting = keepers.take_waiting(keeper, block.env_ids, block.evaluation)
    if outbreak := keeper.note_onsets([*splitter.onsets, *waiting]):
        row = outbreak[1]
        keeper.keep_the_worst([one for one in outcomes if one.row <= row], splitter.reward_rates_until(row))
        outcomes = [one for one in outcomes if one.row > row]
    if block.returns is not None:
        for episode, so_far in zip(map(keeper.running.get, block.env_ids), block.returns.tolist(), strict=True):
            if episode:
                episode.return_so_far = so_far
    keeper.end_block(calls, outcomes, keepers.open_bytes_besides(keeper))


def end_open_episodes(calls: Calls, env_ids: Sequence[str], evaluation: bool) -> None:
    """These environments are closed, and the process may end without closing the run."""
    calls.memory(Keepers).end_running(calls, env_ids, evaluation)


def has_traces(calls: Calls) -> bool:
    """Whether the writer has been given any, so that `note_values` is worth calling."""
    return bool(calls.memory(Keepers))


def note_values(
    calls: Calls,
    name: str,
    values: ArrayLike,
    env_ids: Sequence[str],
    columns: ArrayLike,
    episodes: ArrayLike,
    rl_step: ArrayLike,
    evaluation: bool,
) -> None:
    """Take values that were logged for episodes outside any block, so that one that is not finite keeps its traces.

    `values`, `columns` (which index `env_ids`), `episodes` and `rl_step` broadcast together. Each environment's
    values are in the order of time. An episode may be running, may just have ended, or may have no traces yet.
    """
    if np.isfinite(values).all():
        return
    value, column, episode, rl_steps = map(np.ravel, np.broadcast_arrays(values, columns, episodes, rl_step))
    by_column = np.argsort(column, kind="stable")
    nth = np.empty_like(by_column)  # in its environment
    nth[by_column] = np.arange(len(column)) - np.searchsorted(column[by_column], column[by_column])
    in_time = np.lexsort((nth, rl_steps))
    marked = in_time[~np.isfinite(value[in_time])]
    kinds = zip(column[marked].tolist(), episode[marked].tolist(), np.isnan(value[marked]).tolist(), strict=True)
    firsts: dict[tuple[int, int, bool], int] = {}
    for kind, at in zip(kinds, rl_steps[marked].tolist(), strict=True):
        firsts.setdefault(kind, at)
    noted = (((env_ids[index], number), (name, is_nan), at) for (index, number, is_nan), at in firsts.items())
    calls.memory(Keepers).note_non_finite(calls, noted, bool(evaluation))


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


def named(name: object, labels: object) -> SeriesIdentity:
    """The name of a trace, a text or a video. Whether it is of evaluation is its episode's matter, and no label."""
    identity = series_identity(check_name("a name", name), Scale.ENVIRONMENT_STEP, labels)
    return SeriesIdentity.of(identity.metric, identity.scale, {**dict(identity.labels), "evaluation": "false"})


@lru_cache(maxsize=1024)
def _labelled_layout(
    fields: tuple[tuple[str, str, tuple[int, ...]], ...], labels: tuple[tuple[str, str], ...]
) -> Layout:
    layout = layout_of(tuple(Field(named(name, dict(labels)).key, dtype, shape) for name, dtype, shape in fields))
    if layout.header_bytes > MAX_LAYOUT_BYTES:
        raise MetranaValidationError(f"the traces' names and labels pass the limit of {MAX_LAYOUT_BYTES:,} bytes")
    return layout


def _final_step(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.asarray(array)[None, None] for name, array in arrays.items()}


def _checked_reset_state(state: Mapping[str, object]) -> str:
    try:
        text = json.dumps(state, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise MetranaValidationError(f"the reset's state must be plain JSON: {error}") from error
    if len(text) > MAX_RESET_STATE_BYTES:
        raise MetranaValidationError(
            f"the reset's state has {len(text):,} bytes; the limit is {MAX_RESET_STATE_BYTES:,}"
        )
    return text


def _outcomes(block: TraceBlock, keeper: Keeper) -> list[Outcome]:
    """The ended episodes that have traces, with their worst and best finite result among their agents."""
    ended, keep = block.steps.ended, block.keep
    if not len(ended.column):
        return []
    results = [*block.results, ("episode_length", ended.length, ended.whole)]
    results.append(("episode_truncated", ended.truncated, ended.whole))
    keeper.check_ranking({name for name, _, _ in results})
    low = high = np.full(len(ended.column), math.nan)
    for name, values, known in results:
        if name == keep.rank_by:
            turned = np.where(known & np.isfinite(values), values, math.nan) * (1 if keep.worst == "lowest" else -1)
            low, high = np.fmin(low, turned), np.fmax(high, turned)
    listed = (array.tolist() for array in (ended.row, ended.column, ended.episode, low, high))
    return [
        Outcome(row, episode, worst, best)
        for row, column, number, worst, best in zip(*listed, strict=True)
        if (episode := keeper.find(block.env_ids[column], number))
    ]


class _FaultClock:
    """Gives faults at later rows later timestamps, so that `find_non_finite` lists the first NaN first."""

    def __init__(self) -> None:
        self._latest = 0

    def log(self, calls: Calls, faults: Sequence[tuple[int, TraceFault]]) -> None:
        now, timestamps = calls.now() // 1000, {}
        for row in sorted({row for row, _ in faults}):
            timestamps[row] = self._latest = min(max(now, self._latest + 1), now + _MOST_MILLIS_AHEAD)
        calls.add([(TraceFaults, _FAULT_WEIGHT, fault._replace(timestamp=timestamps[row])) for row, fault in faults])


class _BlockSplitter:
    """Splits one block's values among its episodes, and finds those that are not finite."""

    def __init__(self, block: TraceBlock, keeper: Keeper) -> None:
        self.faults: list[tuple[int, TraceFault]] = []  # each with its row, and no timestamp yet
        self.onsets: list[Onset] = []
        self._block, self._keeper = block, keeper
        self._rl_step = np.broadcast_to(block.rl_step, block.steps.stepped.shape)

    def add_steps(self, traced: Traced, layout: Layout) -> None:
        steps, ids, counted = self._block.steps, self._block.env_ids, self._counted(traced.present)
        if not counted.any():
            return
        sources = [steps.env_step, self._rl_step, *traced.arrays.values()]
        width = max(_CACHE_BYTES // (layout.row_bytes * len(counted)), 1)
        for first in range(0, len(ids), width):
            some = np.s_[:, first : first + width]
            data = _rows(layout, [source[some] for source in sources], counted[some])
            for column, number, start, end in _episode_ranges(steps.episode[some], counted[some], layout.row_bytes):
                self._keeper.append(ids[first + column], number, layout, data[start:end])
        for name, array in traced.arrays.items():
            if array.dtype.kind in "fc" and not np.isfinite(array).all():
                identity = named(name, traced.labels)
                for row, column, episode in self._note_onsets(name, array, counted):
                    at = int(steps.env_step[row, column]), int(self._rl_step[row, column])
                    self._note_fault(episode, identity, array[row, column], row, *at)

    def add_final(self, index: int, arrays: Mapping[str, np.ndarray], labels: Labels, layout: Layout) -> None:
        if episode := self._ended_episode(index):
            length, rl_step = int(self._block.steps.ended.length[index]), episode.last_step()[1]
            sources = [np.array([[length]]), np.array([[rl_step]]), *arrays.values()]
            row = np.frombuffer(_rows(layout, sources, np.ones((1, 1), dtype=bool)), layout.dtype)
            episode.finals += (Section(layout, row, final=True),)
            for name, array in arrays.items():
                if not np.isfinite(array).all():
                    self._note_onset_at_end(index, episode, name, array)
                    last_row = int(self._block.steps.ended.row[index])
                    self._note_fault(episode, named(name, labels), array[0, 0], last_row, length, rl_step)

    def check_series_and_results(self) -> None:
        for name, values, present in self._block.series:
            if not np.isfinite(values).all():
                self._note_onsets(name, values, self._counted(present))
        for name, values, known in self._block.results:
            if not (finite := np.isfinite(values)).all():
                for index in np.flatnonzero(known & ~finite).tolist():
                    if episode := self._ended_episode(index):
                        self._note_onset_at_end(index, episode, name, values[index])

    def reward_rates_until(self, last_row: int) -> dict[EpisodeId, float]:
        """The reward per step of the block's episodes up to and with a row; NaN for those that begin after it."""
        steps = self._block.steps
        rewards = np.zeros(steps.stepped.shape)
        is_early = steps.stepped & (np.arange(len(rewards)) <= last_row)[:, None]
        rates = {}
        with np.errstate(all="ignore"):  # a return that overflows is the user's data, and no warning of ours
            for name, values, present in self._block.series:
                if name == "reward":
                    rewards += np.where(is_early & self._counted(present) & np.isfinite(values), values, 0)
            by_column = [array.T[steps.stepped.T] for array in (rewards, is_early, steps.env_step)]
            for column, number, start, end in _episode_ranges(steps.episode, steps.stepped, 1):
                if episode := self._keeper.find(self._block.env_ids[column], number):
                    reward, early, env_step = (array[start:end] for array in by_column)
                    count = int(env_step[0] + early.sum())
                    rates[episode.id] = (episode.return_so_far + float(reward.sum())) / count if count else math.nan
        return rates

    def _counted(self, present: np.ndarray | None) -> np.ndarray:
        return self._block.steps.stepped if present is None else self._block.steps.stepped & present

    def _ended_episode(self, index: int) -> OpenEpisode | None:
        ended = self._block.steps.ended
        return self._keeper.find(self._block.env_ids[ended.column[index]], int(ended.episode[index]))

    def _note_onsets(self, name: str, array: np.ndarray, counted: np.ndarray) -> list[tuple[int, int, OpenEpisode]]:
        """Returns the row and column of each episode's first NaN and of its first infinity, the earlier one first."""
        firsts = []
        for is_nan, test in ((True, np.isnan), (False, np.isinf)):
            marked = counted & test(array).reshape(*counted.shape, -1).any(axis=2)
            rows = marked.T.nonzero()[1]
            for column, number, start, _ in _episode_ranges(self._block.steps.episode, marked, 1) if len(rows) else ():
                if episode := self._keeper.find(self._block.env_ids[column], number):
                    firsts.append((row := int(rows[start]), column, episode))
                    if (name, is_nan) not in episode.causes:
                        self.onsets.append(Onset((int(self._rl_step[row, column]), row), (name, is_nan), episode))
        return sorted(firsts, key=lambda first: first[0])

    def _note_onset_at_end(self, index: int, episode: OpenEpisode, name: str, value: np.ndarray) -> None:
        moment = episode.last_step()[1], int(self._block.steps.ended.row[index])
        self.onsets.append(Onset(moment, (name, bool(np.isnan(value).any())), episode))

    def _note_fault(
        self, episode: OpenEpisode, name: SeriesIdentity, value: np.ndarray, row: int, env_step: int, rl_step: int
    ) -> None:
        if name in episode.faulty_traces:
            return
        episode.faulty_traces += (name,)
        value, components = np.asarray(value), {}
        for index in map(tuple, np.argwhere(~np.isfinite(value))[:_MOST_COMPONENTS].tolist()):
            number = value[index].imag if np.isfinite(value[index].real) else value[index].real
            components[str(list(index)) if index else ""] = str(float(number))
        place = *episode.id, int(self._block.evaluation), name.digest
        details = env_step, rl_step, 0, json.dumps(components)
        self.faults.append((row, TraceFault(*place, name.metric, name.labels_json, *details)))


def _rows(layout: Layout, sources: Sequence[np.ndarray], counted: np.ndarray) -> memoryview:
    """The counted entries as rows of bytes, one column's after another's."""
    rows = np.empty(counted.shape[::-1], layout.dtype)
    by_time = rows.T
    for name, source in zip(layout.dtype.names or (), sources, strict=True):
        by_time[name] = source
    flat = rows.view(np.uint8).reshape(-1, layout.row_bytes)
    return (flat if counted.all() else flat.compress(counted.T.ravel(), axis=0)).ravel().data


def _episode_ranges(episode: np.ndarray, counted: np.ndarray, unit: int) -> Iterator[tuple[int, int, int, int]]:
    """Each episode's column and number, and where it starts and ends among the counted entries, column after column."""
    numbers = episode.T.ravel() if counted.all() else episode.T[counted.T]
    column_ends = counted.sum(axis=0).cumsum()
    is_edge = np.ones(len(numbers) + 1, dtype=bool)
    is_edge[1:-1] = numbers[1:] != numbers[:-1]
    is_edge[column_ends] = True
    (edges,) = is_edge.nonzero()
    columns, places = np.searchsorted(column_ends, edges[:-1], side="right"), (edges * unit).tolist()
    return zip(columns.tolist(), numbers[edges[:-1]].tolist(), places, places[1:], strict=False)
