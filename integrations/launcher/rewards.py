"""Finding an environment's rewards beneath the wrappers that clip or normalise them."""

import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from metrana.recording.values import as_floats

from .hooks import hook

_RESCALING = re.compile(r"^(?!.*(?:obs|act|state|frame|image)).*(?:clip|norm|scal|transformrew)", re.IGNORECASE)
_COUNTING = ("RecordEpisodeStatistics", "Monitor")  # what these see is what the script calls its return
_IN_WORKER = "metrana_rewards"  # with no underscore: Gymnasium before 1.0 hides those


class Placement(NamedTuple):
    """Where an environment's rewards are taken."""

    before: str | None = None  # the wrapper that they have not been through, if it may change them
    after: str | None = None  # a wrapper of the script's own that they have been through
    has_lives: bool = False

    @property
    def remarks(self) -> list[str]:
        remarks = (
            self.before and f"rewards before {self.before}",
            self.after and f"rewards after {self.after}, and unwrapped_reward before it",
            self.has_lives and "each life an episode",
        )
        return [remark for remark in remarks if isinstance(remark, str)]


def layers_of(env: Any) -> list[Any]:
    """The unwrapped environment, then each wrapper around it."""
    layers = [env]
    while (inner := vars(layers[0]).get("env")) is not None and layers[0] is not env.unwrapped:
        layers.insert(0, inner)
    return layers


def may_change_rewards(wrapper: Any) -> bool:
    return _rescales(wrapper) or _is_unknown(wrapper)


def _rescales(wrapper: Any) -> bool:
    is_reward_wrapper = any(cls.__name__.endswith("RewardWrapper") for cls in type(wrapper).__mro__[1:])
    return is_reward_wrapper or (_sees_rewards(wrapper) and bool(_RESCALING.search(type(wrapper).__name__)))


def _sees_rewards(wrapper: Any) -> bool:
    return type(wrapper).step.__module__ != "gymnasium.core"


def _is_unknown(wrapper: Any) -> bool:
    return not type(wrapper).step.__module__.startswith(("gymnasium.", "stable_baselines3."))


class _Sum:
    """The rewards that one layer has given. A wrapper outside it may step it several times, and in a reset too."""

    def __init__(self) -> None:
        self.total: Any = None
        self.is_busy = False

    def around(self, step: Callable[[], Any]) -> Any:
        result = step()
        self.total = result[1] if self.total is None else self.total + result[1]
        return result


_listeners: dict[int, "_Sum | RewardTap"] = {}


def _listen(layer: Any, listener: "_Sum | RewardTap") -> Any:
    hook(type(layer), "step", _step)
    weakref.finalize(layer, _listeners.pop, id(layer), None).atexit = False
    _listeners[id(layer)] = listener
    return listener


def _step(original: Callable[..., Any], env: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if (listener := _listeners.get(id(env))) is None or listener.is_busy:
        return original(env, *arguments, **keywords)
    listener.is_busy = True  # for `super().step`
    try:
        return listener.around(lambda: original(env, *arguments, **keywords))
    finally:
        listener.is_busy = False


class RewardTap:
    """Reads one wrapped environment. Call `clear` before its step, and `read` after it."""

    def __init__(self, env: Any) -> None:
        layers = layers_of(env)
        source = 0
        while source + 1 < len(layers) and not _rescales(layers[source + 1]):
            source += 1
            if type(layers[source]).__name__ in _COUNTING:
                break
        outside = [one for one in layers[source + 1 :] if may_change_rewards(one)]
        named = next(filter(_rescales, outside), next(iter(outside), None))
        inside = next(filter(_is_unknown, layers[1 : source + 1]), None)
        self.placement = Placement(
            None if named is None else type(named).__name__,
            None if inside is None else type(inside).__name__,
            any(type(one).__name__.startswith("EpisodicLife") for one in layers),
        )
        self._source: _Sum = _listen(layers[source], _Sum()) if outside else _Sum()
        self._unwrapped: _Sum = _Sum() if inside is None else _listen(layers[0], _Sum())
        self.is_needed, self.is_busy = bool(outside) or inside is not None, False
        self.latest: tuple[float, float] | None = None

    def clear(self) -> None:
        self._source.total = self._unwrapped.total = None

    def read(self, env: Any, given: Any) -> tuple[Any, Any]:
        """The reward to record and the unwrapped environment's, given the one that came out of the last wrapper."""
        reward = given if self._source.total is None else self._source.total
        return reward, reward if self._unwrapped.total is None else self._unwrapped.total

    def around(self, step: Callable[[], Any]) -> Any:
        """In a vector, which may reset the environment before anyone can read."""
        self.clear()
        result = step()
        self.latest = self.read(None, result[1])
        return result


class _SubEnvironment:
    """Its first call puts a tap on an environment of a vector, and the others read it."""

    _tap: RewardTap | None = None

    def __call__(self, env: Any = None) -> Any:
        if self._tap is not None:
            latest, self._tap.latest = self._tap.latest, None
            return latest
        # A worker can only be told to call an attribute, and does not pass its environment. It has it in this local.
        env = sys._getframe(1).f_locals.get("env") if env is None else env
        if not isinstance(env, gymnasium.Env):
            return None
        self._tap = RewardTap(env)
        return _listen(env, self._tap).placement if self._tap.is_needed else self._tap.placement


class VectorRewardTap:
    """The same for the environments of a vector, which may be in other processes."""

    def __init__(self, vector: Any) -> None:
        self._taps: Sequence[_SubEnvironment] = ()
        placements: Sequence[Placement | None] = ()
        if isinstance(vector, gymnasium.vector.SyncVectorEnv):
            self._taps = [_SubEnvironment() for _ in vector.envs]
            placements = [tap(env) for tap, env in zip(self._taps, vector.envs, strict=True)]
        elif isinstance(vector, gymnasium.vector.AsyncVectorEnv):
            vector.set_attr(_IN_WORKER, _SubEnvironment())
            placements = vector.call(_IN_WORKER)
        self.placement = max(filter(None, placements), key=lambda one: len(one.remarks), default=Placement())
        self.is_needed = bool(self.placement.before or self.placement.after)

    def read(self, vector: Any, given: Any) -> tuple[np.ndarray, np.ndarray]:
        rewards = np.tile(as_floats(given), (2, 1))
        for slot, latest in enumerate([tap() for tap in self._taps] or vector.call(_IN_WORKER)):
            if latest is not None:
                rewards[:, slot] = [as_floats(one).item() for one in latest]
        return rewards[0], rewards[1]
