"""Recording a step of a whole vector at once, for as long as no episode ends. `RewardShortcut` says why."""

from collections.abc import Sequence
from time import time
from typing import Any

import numpy as np

from metrana.recording import EnvironmentRecorder, Recorder
from metrana.write.gathering.shortcut import RewardShortcut

_MOST_STEPS = 256  # after which one goes the long way, with all its checks
_LEAST_STEPS = 4  # for fewer, opening it costs more than it saves
_ARRAY = np.ndarray


class VectorShortcut:
    """For single agents in mid-episode, whose observations are arrays and of which only the rewards are stored."""

    def __init__(self, recorder: Recorder, environments: Sequence[EnvironmentRecorder], steps: int) -> None:
        self._environments = environments
        self._plains = [environment.plain for environment in environments if environment.plain is not None]
        self._none_ended = [False] * len(environments)
        self._form = (self._plains[0].dtype, (len(environments), *self._plains[0].shape)) if self._plains else None
        self._rewards = RewardShortcut(
            range(len(environments)), [recorder.channels().reward], 1, recorder.rl_step, steps
        )
        self._rewards.is_counted = False
        recorder.put((self._rewards,))
        recorder.shortcut = self._rewards

    @classmethod
    def open(cls, recorder: Recorder, environments: Sequence[EnvironmentRecorder]) -> "VectorShortcut | None":
        """`environments` are all of the recorder's, in order."""
        steps = min(_MOST_STEPS, *(environment.shortcut_room() for environment in environments))
        forms = {(one.plain.dtype, one.plain.shape) for one in environments if one.plain is not None}
        return cls(recorder, environments, steps) if steps >= _LEAST_STEPS and len(forms) <= 1 else None

    def take(self, actions: Any, result: Sequence[Any]) -> bool:
        """`actions` must be a copy. False, with nothing recorded, if this step must go the long way."""
        observations, rewards, terminated, truncated, _ = result
        shortcut = self._rewards
        if not (
            type(rewards) is type(terminated) is type(truncated) is _ARRAY
            and terminated.tolist() == truncated.tolist() == self._none_ended
            and rewards.shape == terminated.shape
            and rewards.dtype.kind == "f"
            and len(shortcut) < shortcut.room
        ):
            return False
        if self._form is not None:
            if (
                not (type(observations) is type(actions) is _ARRAY)
                or (observations.dtype, observations.shape) != self._form
            ):
                return False
            data, start = observations.tobytes(), 0
            size = len(data) // len(self._plains)
            for plain, action in zip(self._plains, actions.tolist() if actions.ndim == 1 else actions, strict=True):
                plain.actions.values.append(action)
                plain.observations.values.append(data[start : (start := start + size)])
        shortcut += [time(), *rewards.tolist()]
        return True

    def close(self) -> int:
        """Returns how many steps each environment took in it."""
        self._rewards.room = 0
        for environment in self._environments:
            environment.length += self._rewards.calls
        return self._rewards.calls
