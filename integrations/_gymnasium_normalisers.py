"""Following the state of Gymnasium's `NormalizeObservation` and `NormalizeReward`, on either side of a wrapper."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from metrana.recording import Recorder
from metrana.recording.normaliser import running_moments_state

_MOMENTS = ("obs_rms", "return_rms")


class Normalisers:
    """Call `note` from the wrapper's `step`, whenever the recorder is no longer at `rl_step`."""

    def __init__(self, recorder: Recorder) -> None:
        self.rl_step: int | None = None
        self._recorder = recorder
        self._holders: dict[str, Any] | None = None  # the wrappers, since loading a checkpoint replaces their moments

    def note(self, env: Any) -> None:
        """Store the state with which this RL step begins."""
        recorder = self._recorder
        self.rl_step = recorder.rl_step
        if self._holders == {} or recorder.options.evaluation:
            return
        with recorder.guard.watch("the normaliser's state"):
            if self._holders is None:
                self._holders = holders_among([*_stepping_callers(), *layers_inside(env)])
            if state := running_moments_state(*(getattr(self._holders.get(name), name, None) for name in _MOMENTS)):
                recorder.log_results(state, prefix=recorder.options.env_prefix or "")


def holders_among(layers: Iterable[Any]) -> dict[str, Any]:
    """By the attribute that holds a normaliser's moments, the wrapper that has it."""
    return {name: one for one in layers for name in _MOMENTS if name in vars(one)}


def layers_inside(env: Any) -> Iterator[Any]:
    """The wrappers inside. A sync vector's first environment stands for all of them."""
    while hasattr(env, "__dict__"):
        yield env
        env = vars(env).get("env", next(iter(vars(env).get("envs") or ()), None))


def _stepping_callers() -> Iterator[Any]:
    """The wrappers outside. Nothing refers to them, but their `step` has called ours."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "step":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name == "step":
        if hasattr(caller := frame.f_locals.get("self"), "__dict__"):
            yield caller
        frame = frame.f_back
