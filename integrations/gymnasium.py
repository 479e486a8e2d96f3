"""Wrappers that record every step of a Gymnasium environment, or of a vector of them.

Example:
    >>> run = metrana.init("ppo-1")
    >>> envs = MetranaVectorWrapper(gymnasium.make_vec("CartPole-v1", 8), run, steps_per_rl_step=128)
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording import EnvironmentRecorder, InfoKeys, LoopClock, Recorder, RecordingOptions

with needs_extra("gymnasium"):
    import gymnasium

from ._gymnasium_vector import BEFORE_1_0, VectorRecording, VectorWrapper

__all__ = ["MetranaVectorWrapper", "MetranaWrapper"]


class _Recording:
    """What the two wrappers share."""

    env: Any
    _recorder: Recorder
    _clock: LoopClock

    def _set_up(self, run: Run, options: RecordingOptions, size: int, steps_per_rl_step: int | None) -> Sequence[str]:
        if not isinstance(run, Run):
            raise MetranaValidationError(f"run must be what metrana.init returned, not {run!r}.")
        env_ids = [f"{options.prefix}-{slot}" for slot in range(size)]
        self._recorder = Recorder(run, options)
        self._clock = LoopClock(self._recorder, env_ids, steps_per_rl_step=steps_per_rl_step)
        return env_ids

    @property
    def rl_step(self) -> int:
        """The RL step of the steps to come. Set it as training advances; it cannot go back."""
        return self._clock.rl_step

    @rl_step.setter
    def rl_step(self, rl_step: int) -> None:
        self._clock.rl_step = rl_step

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, such as a planner's, has no wrapper: its steps would be taken for the original's."""
        return copy.deepcopy(self.env, memo)

    def _stop(self) -> None:
        if self._clock.started:
            self._clock.close()
            self._recorder.warn_of_unseen_info_keys()


class MetranaWrapper(_Recording, gymnasium.Wrapper):
    """Records one environment as `env-0`, and changes nothing that it returns.

    Args:
        env: The environment, whose rewards are stored as this wrapper sees them.
        run: What `metrana.init` returned. Closing the wrapper leaves it open.
        steps_per_rl_step: Advance `rl_step` after this many calls of `step`. By default you set it yourself.
        metrics: Names to metrics, or to functions of the unwrapped environment.
        info_keys: The `info` entries to keep: a list, `True` for every number, or a mapping from keys to reductions.
        env_attributes: A function of the unwrapped environment and its reset `info` that returns a mapping.
        step_every: Keep the steps of one episode in this many. Episode series are always kept.
        strict: Raise on a fault instead of warning once.
        evaluation: Record as evaluation, at the RL step of the run's training unless `rl_step` is set.
        env_prefix: The start of the id, by default "env", or "eval" for evaluation. Each wrapper needs its own.
    """

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        info_keys: InfoKeys = None,
        env_attributes: Callable[[Any, Any], Mapping[str, Any] | None] | None = None,
        step_every: int = 1,
        strict: bool = False,
        evaluation: bool = False,
        env_prefix: str | None = None,
    ) -> None:
        if isinstance(getattr(env, "unwrapped", None), gymnasium.vector.VectorEnv):
            raise MetranaValidationError("env is a vector environment: wrap it in MetranaVectorWrapper.")
        super().__init__(env)
        options = RecordingOptions(metrics, info_keys, env_attributes, step_every, strict, evaluation, env_prefix)
        (env_id,) = self._set_up(run, options, 1, steps_per_rl_step)
        self._environment = EnvironmentRecorder(self._recorder, env_id)
        self._unwrapped = env.unwrapped

    def reset(self, **kwargs: Any) -> Any:
        """Reset the environment. An episode that had not ended keeps its steps, and gets no episode series."""
        result = self.env.reset(**kwargs)
        if self._clock.start():
            self._environment = EnvironmentRecorder(self._recorder, self._environment.env_id)
        self._environment.reset(self._unwrapped, result[1])
        return result

    def step(self, action: Any) -> Any:
        """Step the environment, and record the step."""
        result = self.env.step(action)
        environment = self._environment
        if self._clock.tick(int(environment.running)):
            _, reward, terminated, truncated, info = result
            if not environment.running:
                problem = MetranaValidationError("its episode had ended. Call reset() on this wrapper or outside it.")
                self._recorder.guard.report("a step", problem)
            environment.step(self._unwrapped, reward, info)
            if terminated or truncated:
                environment.end(truncated=not terminated)
            self._clock.tock()
        return result

    def close(self) -> Any:
        """Close the environment."""
        self._stop()
        return self.env.close()


class MetranaVectorWrapper(_Recording, VectorWrapper):
    """Records a vector environment as `env-0`, `env-1` and so on, and changes nothing that it returns.

    It takes the arguments of `MetranaWrapper`, with these differences.

    Args:
        autoreset_mode: "NextStep", "SameStep", "Disabled" or an `AutoresetMode`, where the environment does not say.
        metrics: Each is given the unwrapped vector, and a leading axis of `num_envs` in its value means environments.
            One that asks a sync or async vector for an attribute that it lacks is given each sub-environment.
        env_attributes: Is given each sub-environment of a sync or async vector and its own `info`. Any other vector
            is given whole, with the batched `info`, and a leading axis of `num_envs` means environments.
    """

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None = None,
        autoreset_mode: Any = None,
        metrics: Mapping[str, Any] | None = None,
        info_keys: InfoKeys = None,
        env_attributes: Callable[[Any, Any], Mapping[str, Any] | None] | None = None,
        step_every: int = 1,
        strict: bool = False,
        evaluation: bool = False,
        env_prefix: str | None = None,
    ) -> None:
        # Before 1.0, a vector's usual wrappers are not vectors themselves.
        if not isinstance(getattr(env, "unwrapped", None) if BEFORE_1_0 else env, gymnasium.vector.VectorEnv):
            raise MetranaValidationError(
                f"env must be a gymnasium.vector.VectorEnv, not {type(env).__name__}. "
                "Wrap a single environment in MetranaWrapper."
            )
        if BEFORE_1_0:
            self.env = env
        else:
            super().__init__(env)
        options = RecordingOptions(metrics, info_keys, env_attributes, step_every, strict, evaluation, env_prefix)
        env_ids = self._set_up(run, options, env.num_envs, steps_per_rl_step)
        self._recording = VectorRecording(env, self._recorder, self._clock, env_ids, autoreset_mode)

    def reset(self, **kwargs: Any) -> Any:
        """Reset every environment, or those of `options["reset_mask"]`."""
        return self._recording.reset(self.env.reset, kwargs)

    def step(self, actions: Any) -> Any:
        """Step the environments, and record the steps."""
        return self._recording.step(self.env.step(actions))

    def close(self, **kwargs: Any) -> Any:
        """Close the environments."""
        self._stop()
        return self.env.close(**kwargs)

    if BEFORE_1_0:

        def reset_async(self, **kwargs: Any) -> Any:
            """Begin a reset."""
            self._recording.prepare()
            return self.env.reset_async(**kwargs)

        def reset_wait(self, **kwargs: Any) -> Any:
            """Finish a reset."""
            return self._recording.reset(self.env.reset_wait, kwargs)

        def step_wait(self, **kwargs: Any) -> Any:
            """Finish a step, and record it."""
            return self._recording.step(self.env.step_wait(**kwargs))

        def __del__(self) -> None:
            """The inherited one closes the environment, which its owner may still be using."""
