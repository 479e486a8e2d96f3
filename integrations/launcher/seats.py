"""Giving what a tap saw to the Gymnasium adapters, under ids that pass from one environment to the next."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from metrana.model.series import EXACT_RL_STEPS
from metrana.write.control import control_of

from .. import _gymnasium_normalisers, _gymnasium_vector
from .. import gymnasium as adapters  # by module, since it may be what is importing Gymnasium
from .roles import Member, script_line
from .session import Recording
from .step_limits import StepLimit


class Shape(NamedTuple):
    size: int | None  # None for a single environment
    autoreset_mode: str | None
    observation_space: Any
    action_space: Any

    @classmethod
    def of(cls, env: Any, is_vector: bool) -> "Shape":
        spaces = (getattr(env, f"{'single_' * is_vector}{part}_space", None) for part in ("observation", "action"))
        if is_vector:
            return cls(int(env.num_envs), _gymnasium_vector.stated_mode(env, None), *spaces)
        return cls(None, None, *spaces)


class _Echo:
    """Stands for the script's environment inside an adapter, and returns what that has just returned."""

    result: Any = None

    def reset(self, **_: Any) -> Any:
        return self.result

    def step(self, actions: Any) -> Any:
        return self.result


class _EchoEnv(_Echo, gymnasium.Env):
    def __init__(self, shape: Shape) -> None:
        self.observation_space, self.action_space = shape.observation_space, shape.action_space


class _EchoVector(_Echo, gymnasium.vector.VectorEnv):
    def __init__(self, shape: Shape) -> None:
        self.num_envs, self.autoreset_mode, self.viewer, self.closed = shape.size, shape.autoreset_mode, None, False
        self.single_observation_space, self.single_action_space = shape.observation_space, shape.action_space


class Seat:
    """An adapter. A script that builds an environment for each episode or each evaluation still needs only one."""

    def __init__(self, recording: Recording, is_evaluation: bool, number: int, shape: Shape) -> None:
        self.holder: Member | None = None
        self.recording, self.is_evaluation, self._shape = recording, is_evaluation, shape
        self._echo = _EchoEnv(shape) if shape.size is None else _EchoVector(shape)
        kind: Any = adapters.MetranaWrapper if shape.size is None else adapters.MetranaVectorWrapper
        prefix = recording.env_prefix(is_evaluation, number)
        self._adapter = kind(self._echo, recording.run, evaluation=is_evaluation, env_prefix=prefix)
        self._rl_step = self._adapter.rl_step if is_evaluation else -1
        self._limit = StepLimit() if shape.size is None else None
        control_of(recording.run).before_close(self._end_last_episode)
        if not (is_evaluation or recording.clock.has_trained):
            recording.clock.begin_at(self._adapter.rl_step)
            recording.run.log_attributes(EXACT_RL_STEPS, True)

    @classmethod
    def take(cls, recording: Recording, member: Member, shape: Shape) -> "Seat":
        seats = recording.seats
        with recording.lock:
            for number in itertools.count():
                seat = seats.get((member.is_evaluation, number))
                if seat is None or seat.holder is None or seat.holder.is_gone:
                    break
            if seat is None or seat._shape != shape:
                seat = seats[member.is_evaluation, number] = cls(recording, member.is_evaluation, number, shape)
            seat.holder = member
            return seat

    def follow_normalisers(self, env: Any) -> None:
        for name, holder in _gymnasium_normalisers.holders_among(_gymnasium_normalisers.layers_inside(env)).items():
            setattr(self._echo, name, getattr(holder, name))

    def reset(self, result: Any, arguments: Mapping[str, Any]) -> None:
        """Call just before the first step."""
        if self._limit is not None:
            self._limit.before_reset(self._adapter._environment, script_line())
        self._echo.result = result
        self._adapter.reset(**arguments)

    def step(self, actions: Any, result: Any, unwrapped_reward: Any) -> None:
        clock = self.recording.clock
        rl_step = clock.count_evaluation() if self.is_evaluation else clock.count_training(self._shape.size or 1)
        if rl_step > self._rl_step and not self.recording.has_trainer:  # which evaluation follows by itself
            self._adapter.rl_step = self._rl_step = rl_step
        self._echo.result = result
        self._adapter.step(actions)
        if unwrapped_reward is not None:
            self._adapter.log_policy({"unwrapped_reward": unwrapped_reward})

    def close(self) -> None:
        self._adapter.close()

    def _end_last_episode(self) -> None:
        if self._limit is not None:
            self._limit.end_if_reached(self._adapter._environment)
