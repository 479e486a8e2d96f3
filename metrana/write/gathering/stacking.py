"""From steps as they came to arrays of rows by environments."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from metrana.model.aggregates import Reduced
from metrana.model.tracker import Steps
from metrana.write.episodes.step_block import Channel, Column, ReportFault
from metrana.write.gathering.events import MAX_WAITING_VALUES, STEP_WEIGHT, EpisodeEnd, EpisodeStart, Step, VectorStep


@dataclass
class StackedSteps:
    """`[T, N]` arrays, or ones that broadcast to that. A channel's mask is None if it has every valid entry."""

    slots: np.ndarray  # of the columns, ascending
    rl_step: np.ndarray
    time: np.ndarray
    valid: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    values: dict[Channel, Column]

    def put(self, channel: Channel, where: Any, values: Any, present: Any, report: ReportFault) -> None:
        try:
            values = np.array(values)
        except ValueError:
            report(f"{channel.kind} {channel.name!r}", ValueError("its shape changes from step to step"))
            return
        mask = np.zeros_like(self.valid)
        mask[where] = present
        if isinstance(where, tuple) or len(where) < len(mask):  # single entries, or only some of the rows
            spread = np.zeros(mask.shape + values.shape[mask[where].ndim :], values.dtype)
            spread[where], values = values, spread
        self.values[channel] = values, None if np.array_equal(mask, self.valid) else mask


class StepStack:
    """The steps that wait to be stacked: those of single environments, or those of one vector."""

    def __init__(self) -> None:
        self.openings: list[tuple[int, EpisodeStart]] = []  # each with the row of its first step
        self.endings: dict[tuple[int, int], EpisodeEnd] = {}  # by row and slot
        self.reduced: list[Reduced] = []
        self.vector_steps: list[VectorStep] = []
        # For each step of a single environment: its slot, RL step and time, and how many points it has.
        self.slots: list[int] = []
        self.rl_steps: list[int] = []
        self.times: list[int] = []
        self.sizes: list[int] = []
        # All their points in one line, so that no Python code runs for each.
        self.channels: list[Channel] = []
        self.values: list[Any] = []
        self.heights: dict[int, int] = defaultdict(int)  # how many such steps each slot has

    def __bool__(self) -> bool:
        return bool(self.slots or self.vector_steps)

    def add(self, step: Step) -> None:
        slot, rl_step, time, points = step
        self.slots.append(slot)
        self.rl_steps.append(rl_step)
        self.times.append(time)
        self.sizes.append(len(points))
        self.channels += points
        self.values += points.values()
        self.heights[slot] += 1

    def latest_row(self, slots: Iterable[int]) -> int:
        """The row of these environments' latest step, or -1 if there is none."""
        return (len(self.vector_steps) or max(self.heights.get(slot, 0) for slot in slots)) - 1

    def stacked(self, report: ReportFault) -> StackedSteps:
        return self._of_vector(report) if self.vector_steps else self._of_singles(report)

    def _of_vector(self, report: ReportFault) -> StackedSteps:
        *parts, values = zip(*self.vector_steps, strict=True)
        rl_step, time, valid, terminated, truncated = map(np.array, parts)
        stacked = StackedSteps(
            np.arange(valid.shape[1]), rl_step[:, None], time[:, None], valid, terminated, truncated, {}
        )
        for channel in dict.fromkeys(channel for step in values for channel in step):
            rows = [row for row, step in enumerate(values) if channel in step]
            arrays, masks = zip(*(values[row][channel] for row in rows), strict=True)
            stacked.put(channel, rows, arrays, masks, report)
        return stacked

    def _of_singles(self, report: ReportFault) -> StackedSteps:
        """Each environment's steps fill its column from the top, and the rest is padding."""
        count, channels, values = len(self.slots), self.channels, self.values
        slots, columns, heights = np.unique(self.slots, return_inverse=True, return_counts=True)
        rows = np.empty_like(columns)
        rows[columns.argsort(kind="stable")] = np.arange(count) - np.repeat(heights.cumsum() - heights, heights)
        rl_step, time = np.zeros((2, heights.max(), len(slots)), dtype=np.int64)
        valid, terminated, truncated = np.zeros((3, *time.shape), dtype=bool)
        rl_step[rows, columns], time[rows, columns], valid[rows, columns] = self.rl_steps, self.times, True
        column_of = dict(zip(slots.tolist(), range(len(slots)), strict=True))
        for (row, slot), ending in self.endings.items():
            (truncated if ending.truncated else terminated)[row, column_of[slot]] = True
        stacked = StackedSteps(slots, rl_step, time, valid, terminated, truncated, {})
        numbers = {channel: number for number, channel in enumerate(dict.fromkeys(channels))}
        codes = np.fromiter(map(numbers.get, channels), np.int64, len(channels))
        steps = np.repeat(np.arange(count), self.sizes)
        parts = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())
        for channel, at in zip(numbers, parts, strict=False):
            where = rows[steps[at]], columns[steps[at]]
            stacked.put(channel, where, list(map(values.__getitem__, at.tolist())), True, report)
        return stacked


class RecentPositions:
    """Where the latest rows of steps were stored, so that values which come later can be put beside them.

    Attributes:
        reach: How many rows back values may go: two million steps in all, and from 64 to 65,536 rows.
        rows: How many have been added.
    """

    def __init__(self, size: int) -> None:
        self.reach = min(max(2**21 // size, 64), 2**16)
        self.rows = 0
        self._height = self.reach + MAX_WAITING_VALUES // (size + STEP_WEIGHT) + 1  # later steps share the drain
        self._episode = np.zeros((self._height, size), dtype=np.int64)
        self._env_step = np.zeros((self._height, size), dtype=np.int32)
        self._kept = np.zeros((self._height, size), dtype=bool)
        self._rl_step = np.zeros((self._height, 1), dtype=np.int64)

    def add(self, steps: Steps, kept: np.ndarray, rl_step: np.ndarray) -> None:
        rows = np.arange(self.rows, self.rows + len(rl_step)) % self._height
        self._episode[rows], self._env_step[rows], self._kept[rows] = steps.episode, steps.env_step, kept
        self._rl_step[rows] = rl_step
        self.rows += len(rows)

    def at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The episodes, the env steps, which entries were stored, and the RL steps."""
        rows = rows % self._height
        return self._episode[rows], self._env_step[rows], self._kept[rows], self._rl_step[rows]
