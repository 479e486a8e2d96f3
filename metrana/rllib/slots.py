"""One environment of a runner."""

from typing import Any

from metrana.recording import EnvironmentRecorder, Recorder
from metrana.rllib.taps import Step, Tap


class SlotLog:
    """Hands an environment's steps to its recorder.

    Attributes:
        next_step: The `env_step` that would continue the open episode; None if there is none.
    """

    def __init__(self, recorder: Recorder, env_id: str, slot: int) -> None:
        self.next_step: int | None = None
        self._recorder = EnvironmentRecorder(recorder, env_id)
        self._slot = slot
        self._cut_short = False
        self._policies: Any = None

    def begin(self, env: Any, info: Any, env_step: int) -> None:
        """An episode may have begun out of this run's sight, as before a rewind. Its rest is stored, with no return."""
        self.next_step = env_step
        self._recorder.reset(env, info, from_step=env_step)

    def add(self, tap: Tap, env: Any, step: Step) -> None:
        env_step, reward, info, self._cut_short, self._policies = step
        self.next_step = env_step + 1
        for agent, observation, action in tap.sightings.acted.pop(self._slot, ()) if tap.sightings else ():
            self._recorder.observe(observation, agent, self._policies)
            self._recorder.act(action, agent, self._policies)
        if self._policies is None:
            self._recorder.step(env, reward, info)
        else:
            self._recorder.step_agents(env, reward, info, self._policies)

    def end(self, tap: Tap, *, failed: bool) -> None:
        was_open, self.next_step = self.next_step is not None, None
        if was_open and not failed:
            for agent, observation in tap.sightings.pending.get(self._slot, {}).items() if tap.sightings else ():
                self._recorder.observe(observation, agent, self._policies)
            self._recorder.end(self._cut_short)
