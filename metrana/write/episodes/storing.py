"""Turning a numbered block into buffer entries: its series of steps, its episodes' results and its traces."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale
from metrana.model.tracker import EpisodeTracker
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.state import Calls
from metrana.write.calls.step_calls import commit_plans, plan_block
from metrana.write.calls.step_positions import Plan
from metrana.write.calls.streams import REWARD
from metrana.write.episodes.step_block import (
    Channel,
    Column,
    Finals,
    NumberedBlock,
    ReportFault,
    Result,
    Results,
    Source,
    Starts,
    StepBlock,
    by_labels,
    by_mask,
)
from metrana.write.traces.blocks import TraceBlock, Traced, log_traces, note_values

_Named = TypeVar("_Named", Channel, Result)


def store_series(
    calls: Calls,
    source: Source,
    env_ids: tuple[str, ...],
    series: Mapping[Channel, Column],
    positions: tuple[Ints, Ints, int | Ints, Ints | None],
    kept: np.ndarray,
    report: ReportFault | None,
) -> None:
    """`positions` are the episodes, env steps, RL steps and times. With no `report`, it stores all series or none."""
    episode, env_step, rl_step, time = positions
    by_environment = (
        episode.T,
        env_step.T,
        rl_step if isinstance(rl_step, int) else rl_step.T,
        None if time is None else time.T,
    )

    def plan(valid: np.ndarray, arrays: Mapping[Channel, np.ndarray]) -> list[Plan]:
        identities = tuple(source.identity(one.name, Scale.ENVIRONMENT_STEP, one.result.labels) for one in arrays)
        values = [array.T for array in arrays.values()]
        return plan_block(calls, identities, values, env_ids, *by_environment, valid.T)

    def store(valid: np.ndarray, arrays: Mapping[Channel, np.ndarray]) -> None:
        commit_plans(calls, plan(valid, arrays))

    groups = [(kept if present is None else kept & present, arrays) for present, arrays in by_mask(series)]
    if report is None:
        commit_plans(calls, [one for valid, arrays in groups for one in plan(valid, arrays)])
        return
    for valid, arrays in groups:
        _store_or_retry_each(partial(store, valid), arrays, report)


def store_results(
    calls: Calls, block: StepBlock, columns: Ints, episode: Ints, rl_step: Ints, time: Ints, results: Results
) -> None:
    """The arrays have an entry for each episode that ended."""

    def store(known: np.ndarray, arrays: Mapping[Result, np.ndarray]) -> None:
        chosen = slice(None) if known.all() else known
        identities = tuple(block.source.identity(name, Scale.EPISODE, labels) for name, labels in arrays)
        place = columns[chosen], episode[chosen], rl_step[chosen], time[chosen]
        log_episode_rows(calls, identities, [values[chosen] for values in arrays.values()], block.env_ids, *place)

    for known, arrays in by_mask(results):
        if known is not None and known.any():
            _store_or_retry_each(partial(store, known), arrays, block.report)


def store_traces(
    calls: Calls,
    tracker: EpisodeTracker,
    numbered: NumberedBlock,
    block: StepBlock,
    results: Results,
    finals: Finals,
    starts: Starts,
) -> None:
    """Hand the traces of `block`, which may be only a part of the numbered one, to those that choose what is kept."""
    kept = None if block.step_every == 1 else numbered.kept
    traced = [
        Traced(arrays, labels, kept if present is None else present if kept is None else kept & present)
        for present, channels in by_mask(block.of_kind("trace"))
        for labels, arrays in by_labels(channels)
    ]
    block.source.has_traces |= bool(traced)
    if not block.source.has_traces:
        return
    calls.note_values = note_values
    while calls.nans_before_traces:
        note_values(calls, *calls.nans_before_traces.pop(0))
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
    if returns := [tracker.sum_so_far(one.total, block.slots) for one in series if one.name == REWARD]:
        traces.returns = reduce(np.fmin, returns)  # an open episode is judged by its worst agent
    log_traces(calls, traces)


def _store_or_retry_each(
    store: Callable[[Mapping[_Named, np.ndarray]], None],
    arrays: Mapping[_Named, np.ndarray],
    report: ReportFault | None,
) -> None:
    """A refused call stores nothing, so its series are tried again one by one."""
    try:
        store(arrays)
    except Exception as error:
        if report is None:
            raise
        if len(arrays) == 1 or not isinstance(error, MetranaValidationError):
            report(f"series {next(iter(arrays)).name!r}", error)
            return
        for named, values in arrays.items():
            _store_or_retry_each(store, {named: values}, report)
