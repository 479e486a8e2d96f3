"""The cheapest way to leave steps for the writer: one append each, for steps that have nothing but rewards.

Between a policy's calls our code and data are out of the processor's cache, so each function and object that a step
touches costs microseconds. A shortcut is one list, whose steps are counted and taken apart later, many at a time. It
more than halves what recording adds to a step of Stable-Baselines3's PPO.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from metrana.write.episodes.step_block import Channel
from metrana.write.gathering.stacking import StepStack


class RewardShortcut(list[Any]):
    """An event that goes on growing: steps in the middle of episodes, at one RL step.

    While `len(shortcut) < shortcut.room`, extend it in one call by `time.time()` and the rewards of one step of each
    slot. It is a flat list of numbers, which gives the garbage collector no work.

    Args:
        channels: Those of the rewards in order, over and over.
        per_step: How many rewards one step of one environment has.
        calls: How many times it may be extended.

    Attributes:
        room: Set to 0 by a drain and by any later event, so that the next step goes the long way, with all its checks.
        is_counted: Whether its steps add to `total_env_steps`. Unset it where the framework keeps that count.
    """

    __slots__ = ("_channels", "_per_step", "_taken", "_width", "is_counted", "rl_step", "room", "slots")

    def __init__(
        self, slots: Sequence[int], channels: Sequence[Channel], per_step: int, rl_step: int, calls: int
    ) -> None:
        self.slots, self._channels, self._per_step, self.rl_step = slots, channels, per_step, rl_step
        self._width = 1 + per_step * len(slots)
        self.room = calls * self._width
        self._taken, self.is_counted = 0, True

    @property
    def calls(self) -> int:
        """How many times it has been extended."""
        return len(self) // self._width

    @property
    def has_grown(self) -> bool:
        return len(self) > self._taken

    def rewards_at(self, place: int) -> list[Any]:
        """Those that had this place among the rewards of each call."""
        return self[1 + place :: self._width]

    def add_to(self, stack: StepStack) -> int:
        """Give it the steps that are new, and return their number.

        One may still be on its way, so call this again until another event has come.
        """
        self.room = 0
        numbers, slots, width = self[self._taken :], self.slots, self._width
        if not numbers:
            return 0
        first = self._taken // width * (width - 1) % len(self._channels)
        self._taken += len(numbers)
        times = [int(time * 1000) for time in numbers[::width]]
        del numbers[::width]
        count = len(times) * len(slots)
        stack.slots += list(slots) * len(times)
        stack.rl_steps += [self.rl_step] * count
        stack.times += times if len(slots) == 1 else np.repeat(times, len(slots)).tolist()
        stack.sizes += [self._per_step] * count
        stack.channels += islice(cycle(self._channels), first, first + len(numbers))
        stack.values += map(float, numbers)
        for slot in slots:
            stack.heights[slot] += len(times)
        return count


NO_SHORTCUT = RewardShortcut((), (), 0, 0, 0)
