"""One environment of a runner."""

from time import time_ns
from typing import Any

from metrana.recording import EnvironmentRecorder, Recorder
from metrana.rllib.taps import Step

_LONGEST_HOLD_MILLIS = 500


class SlotLog:
    """Hands an environment's steps to its recorder. Call `release` before the RL step changes, and before a commit.

    Where only the reward is wanted, rewards are held and logged together: between a policy's forward passes the
    processor's caches are cold, and a call for each step costs several times what it does in a loop.

    Attributes:
        next_step: The `env_step` that would continue the open episode; None if there is none.
    """

    def __init__(self, recorder: Recorder, env_id: str, slot: int) -> None:
        self.next_step: int | None = None
        self._recorder = EnvironmentRecorder(recorder, env_id, slot)
        self._only_rewards = not (recorder.options.metrics or recorder.options.info_keys)
        self._is_whole = self._cut_short = False
        self._rewards: list[float] = []
        self._times: list[int] = []

    def begin(self, env: Any, info: Any, env_step: int) -> None:
        """An episode may have begun out of this run's sight, as before a rewind. Its rest is stored, with no return."""
        self.release()
        self.next_step, self._is_whole = env_step, env_step == 0
        self._recorder.reset(env, info)
        self._recorder.length = env_step

    def add(self, env: Any, step: Step) -> None:
        env_step, reward, info, self._cut_short, policies = step
        self.next_step = env_step + 1
        if policies is not None:
            self._recorder.step_agents(env, reward, info, policies)
        elif self._only_rewards and isinstance(reward, float):
            self._rewards.append(reward)
            self._times.append(now := time_ns() // 1_000_000)
            if now - self._times[0] > _LONGEST_HOLD_MILLIS:
                self.release()
        else:
            self.release()
            self._recorder.step(env, reward, info)

    def end(self, *, failed: bool) -> None:
        self.release()
        was_open, self.next_step = self.next_step is not None, None
        if was_open and self._is_whole and not failed:
            self._recorder.end(self._cut_short)

    def release(self) -> None:
        if self._rewards:
            rewards, times, self._rewards, self._times = self._rewards, self._times, [], []
            self._recorder.steps(rewards, times)
