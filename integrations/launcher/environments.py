"""Watching the Gymnasium environments and vectors that a script steps itself.

A wrapper would have to be put where the script builds them, and would change their types. So `reset` is hooked in every
class. The outermost object that the script resets gets a tap, which decides at its next step whether to record.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from metrana.recording.values import USUAL_NUMBERS, snapshot

from .. import _gymnasium_vector
from .._clocked import Clocked
from . import session
from .hooks import guard, hook
from .rewards import RewardTap, VectorRewardTap, layers_of, may_change_rewards
from .roles import Member, is_owned, is_surplus, variable_says_evaluation
from .seats import Seat, Shape


class _Nesting(threading.local):
    is_inside = False  # a reset, or a tapped environment's step


_nesting = _Nesting()
_taps: dict[int, "_Tap"] = {}


class _Tap:
    """Follows one environment or vector. It holds no reference to it, so that it is freed as before."""

    def __init__(self, outermost: Any, is_vector: bool) -> None:
        self.is_busy = False  # in a call, which may be made of others
        self.member = Member(is_vector)
        self._outermost = weakref.ref(outermost)
        self._rewards: RewardTap | VectorRewardTap | None = None
        self._seat: Seat | None = None
        self._recording: session.Recording | None = None
        self._reset: tuple[Any, Any] | None = None  # its result, until the next step
        self._reset_arguments: dict[str, Any] = {}
        self._is_owned, self._size = False, 1
        self._actions: Any = None

    def before_reset(self, env: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        options = keywords.get("options", arguments[1] if len(arguments) > 1 else None)
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None  # the vector removes it
        partly = {"options": None if mask is None else {"reset_mask": mask}, "env_ids": keywords.get("env_ids")}
        self._reset_arguments = {name: value for name, value in partly.items() if value is not None}

    def after_reset(self, env: Any, result: Any) -> None:
        if not (self.member.is_vector and self._reset_arguments):
            observation, info = result
            self._reset, self.member.is_reset, self.member.is_gone = (snapshot(observation), info), True, False
        elif self._reset is not None:
            self._reset = snapshot(result[0]), result[1]
        elif self._seat is not None and self._recording is session.get().recording:
            self._seat.reset(result, self._reset_arguments)

    def before_step(self, env: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        current = session.get()
        if self._reset is not None:
            self._is_owned = is_owned(self.member.is_vector) or is_surplus()
            self._choose(env)
        elif not self._is_owned and self._recording is not current.recording:
            self._choose(env)
        if self._is_owned:
            return
        if current.roles.count(self.member, self._size) and self.member.is_vector:
            self._choose(env)
        if self._seat is not None:
            actions = arguments[0] if arguments else next(iter(keywords.values()))
            self._actions = actions if type(actions) in USUAL_NUMBERS else snapshot(actions)
            if isinstance(self._rewards, RewardTap):
                self._rewards.clear()

    def after_step(self, env: Any, result: Any) -> None:
        if self._seat is None or self._rewards is None:
            return
        unwrapped = None
        if self._rewards.is_needed:
            reward, unwrapped = self._rewards.read(env, result[1])
            result = result[0], reward, *result[2:]
        self._seat.step(self._actions, result, unwrapped if self._rewards.placement.after else None)

    def closed(self, env: Any) -> None:
        self.member.is_gone = True
        if self._seat is not None and _gymnasium_vector.is_batched(env):
            self._seat.close()  # Isaac Sim then ends the process without running `atexit`
        self._leave_seat()

    def fail(self, error: Exception) -> None:
        """Its episodes may lack a step now, so nothing is recorded until the next reset."""
        self._leave_seat()
        self._reset, self._is_owned = None, True
        guard.report("an environment", error)

    def _choose(self, env: Any) -> None:
        """Where this episode goes: to which run, and as training or evaluation."""
        reset, self._reset, current = self._reset, None, session.get()
        if self._is_owned or (self._rewards is None and not self._look_at(env)):
            self._is_owned = True
            self._leave_seat()
            return
        recording = current.recording_for(self.member)
        seat, self._recording = self._seat, current.recording
        if seat is not None and (seat.recording, seat.is_evaluation) != (recording, self.member.is_evaluation):
            self._leave_seat()
        # A vector's episodes can be picked up as they begin. A single environment waits for its reset.
        if recording is None or (reset is None and (self._seat is not None or not self.member.is_vector)):
            return
        outermost = self._outermost() or env
        if self._seat is None:
            self._seat = Seat.take(recording, self.member, Shape.of(env, self.member.is_vector))
            current.announce(recording, *self._description(env, outermost))
        self._seat.follow_normalisers(outermost)
        if reset is None:
            self._seat.reset((None, {}), {"options": {"reset_mask": np.zeros(self._size, dtype=bool)}})
        else:
            self._seat.reset(reset, {})

    def _look_at(self, env: Any) -> bool:
        """At its first step. False if the script has wrapped it in an adapter."""
        outermost = self._outermost() or env
        if any(isinstance(layer, Clocked) for layer in layers_of(outermost)):
            return False
        self._size = int(env.num_envs) if self.member.is_vector else 1
        self._rewards = VectorRewardTap(env) if self.member.is_vector else RewardTap(env)
        self.member.by_variable = variable_says_evaluation(outermost)
        return True

    def _leave_seat(self) -> None:
        if self._seat is not None:
            self._seat.holder, self._seat = None, None

    def _description(self, env: Any, outermost: Any) -> tuple[str, list[str]]:
        assert self._rewards is not None
        first = next(iter(vars(env).get("envs") or ()), env).unwrapped
        name = getattr(getattr(first, "spec", None), "id", None) or type(first).__name__
        layers, placement = layers_of(outermost), self._rewards.placement
        outside = layers[next(place for place, one in enumerate(layers) if one is env) + 1 :]
        if (changer := next(filter(may_change_rewards, outside), None)) is not None and not placement.before:
            placement = placement._replace(before=type(changer).__name__)
        what = f"{self._size} x {name}" if self.member.is_vector else name
        return f"{what} as evaluation" if self.member.is_evaluation else what, placement.remarks


def _tap(outermost: Any) -> None:
    """A vector is tapped beneath its wrappers, and an environment beneath any that resets it."""
    base = outermost.unwrapped
    is_vector = isinstance(base, gymnasium.vector.VectorEnv) or _gymnasium_vector.is_batched(outermost)
    env = base
    for layer in () if is_vector else layers_of(outermost):
        if "autoreset" in type(layer).__name__.lower():
            break
        env = layer
    if id(env) in _taps or is_owned(is_vector):
        return
    for name, around in _AROUNDS.items():
        hook(type(env), name, around)
    hook(type(env), "close", _close)
    _taps[id(env)] = _Tap(outermost, is_vector)
    weakref.finalize(env, _forget, id(env)).atexit = False


def _forget(key: int) -> None:
    _taps.pop(key).member.is_gone = True


def _call(
    before: Callable[..., None] | None,
    after: Callable[..., None] | None,
    original: Callable[..., Any],
    env: Any,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """`before` and `after` are methods of the environment's tap, if it has one."""
    was_inside, is_reset = _nesting.is_inside, before is _Tap.before_reset or after is _Tap.after_reset
    if is_reset and not was_inside:
        with guard.watch("an environment"):
            _tap(env)
    tap = _taps.get(id(env))
    if tap is not None and (tap.is_busy or (was_inside and not is_reset)):
        tap = None
    if tap is None and (was_inside or not is_reset):
        return original(env, *arguments, **keywords)
    _nesting.is_inside = True
    if tap is not None:
        tap.is_busy = True
    try:
        try:
            if tap is not None and before is not None:
                before(tap, env, arguments, keywords)
        except Exception as error:
            tap.fail(error)  # type: ignore[union-attr]
        result = original(env, *arguments, **keywords)
        try:
            if tap is not None and after is not None:
                after(tap, env, result)
        except Exception as error:
            tap.fail(error)  # type: ignore[union-attr]
        return result
    finally:
        _nesting.is_inside = was_inside
        if tap is not None:
            tap.is_busy = False


def _close(original: Callable[..., Any], env: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if (tap := _taps.get(id(env))) is not None:
        with guard.watch("an environment"):
            tap.closed(env)
    return original(env, *arguments, **keywords)


_AROUNDS = {
    "reset": functools.partial(_call, _Tap.before_reset, _Tap.after_reset),
    "reset_async": functools.partial(_call, _Tap.before_reset, None),
    "reset_wait": functools.partial(_call, None, _Tap.after_reset),
    "step": functools.partial(_call, _Tap.before_step, _Tap.after_step),
    "step_async": functools.partial(_call, _Tap.before_step, None),
    "step_wait": functools.partial(_call, None, _Tap.after_step),
}


def hook_gymnasium(_: object) -> None:
    vector = gymnasium.vector.VectorEnv
    for root in (gymnasium.Env,) if issubclass(vector, gymnasium.Env) else (gymnasium.Env, vector):
        _hook_resets(root)
        root.__init_subclass__ = classmethod(functools.partial(_note_subclass, root))


def _hook_resets(cls: type[object]) -> None:
    for name in ("reset", "reset_async"):
        hook(cls, name, _AROUNDS[name])
    for subclass in cls.__subclasses__():
        _hook_resets(subclass)


def _note_subclass(root: type[Any], cls: type[Any], /, **keywords: Any) -> None:
    super(root, cls).__init_subclass__(**keywords)
    _hook_resets(cls)
