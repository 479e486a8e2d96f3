"""Wrappers that record every step of a Gymnasium environment, or of a vector of them."""

import copy
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording import EnvironmentRecorder
from metrana.recording.options import RecordingKeywords, RecordingOptions
from metrana.recording.policy_values import PolicyValues
from metrana.recording.readings import describe_reset

with needs_extra("gymnasium"):
    import gymnasium

from ._clocked import Clocked
from ._gymnasium_normalisers import Normalisers
from ._gymnasium_vector import BEFORE_1_0, VectorRecording, VectorWrapper, is_batched

__all__ = ["MetranaVectorWrapper", "MetranaWrapper"]


# By module, so that these libraries need not be imported in order to name the right adapter.
_BY_LIBRARY = {
    "pettingzoo": "a PettingZoo environment: use metrana.integrations.pettingzoo",
    "rsl_rl": "an rsl_rl VecEnv: use metrana.integrations.rsl_rl",
    "stable_baselines3.common.vec_env": "a Stable-Baselines3 VecEnv: give learn() a "
    "metrana.callbacks.sb3.MetranaSB3Callback",
    "ray.rllib.env.multi_agent_env": "an RLlib MultiAgentEnv: use metrana.callbacks.MetranaCallback",
}


class _Recording(Clocked):
    """What the two wrappers share."""

    env: Any
    _policy: PolicyValues

    def log_policy(self, values: Mapping[str, Any], *, time_axis: int | None = None) -> None:
        """Store what only the policy knows, such as values or advantages, beside the steps that were just taken.

        Give a row for each call of `step`, as your buffer has it. A row in which an environment was only reset is
        left out for that environment. Each name becomes an `ENVIRONMENT_STEP` series.

        Args:
            values: Names to NumPy, torch or JAX arrays. A last axis of length 1 is ignored.
            time_axis: None for the latest call of `step`: `[N]`, or a number for a single environment. For the
                latest T calls, 0 if the arrays are `[T, N]` or `[T]`, and 1 if they are `[N, T]`.

        Examples:
            >>> import gymnasium
            >>> from metrana.integrations.gymnasium import MetranaVectorWrapper
            >>> with metrana.init("ppo-1") as run:
            ...     envs = MetranaVectorWrapper(gymnasium.make_vec("CartPole-v1", 4), run)
            ...     _ = envs.reset(seed=0)
            ...     for _ in range(32):
            ...         _ = envs.step(envs.action_space.sample())
            ...     envs.log_policy({"advantage": np.zeros((32, 4))}, time_axis=0)
        """
        self._policy.log(values, time_axis)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, such as a planner's, has no wrapper: its steps would be taken for the original's."""
        return copy.deepcopy(self.env, memo)


class MetranaWrapper(_Recording, gymnasium.Wrapper):
    """Records one environment as `env-0`, and changes nothing that it returns.

    Args:
        env: The environment, whose rewards are stored as this wrapper sees them.
        run: What `metrana.init` returned. Closing the wrapper leaves it open.
        steps_per_rl_step: Advance `rl_step` after this many calls of `step`. By default you set it yourself.
        **options: The recording options, which `RecordingKeywords` lists. With `record="action"`, episodes can be
            replayed.

    Examples:
        >>> import gymnasium
        >>> from metrana.integrations.gymnasium import MetranaWrapper
        >>> with metrana.init("lake") as run:
        ...     env = MetranaWrapper(gymnasium.make("FrozenLake-v1"), run, record=["observation", "action"])
        ...     _ = env.reset(seed=0)
        ...     _ = env.step(1)
    """

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None = None,
        **options: Unpack[RecordingKeywords],
    ) -> None:
        _check_kind(env, vector=False)
        if not isinstance(env, gymnasium.Env):
            raise MetranaValidationError(f"env must be a gymnasium.Env, not {type(env).__name__}.")
        super().__init__(env)
        (env_id,) = self._set_up(run, RecordingOptions.of(type(self).__name__, options), 1, steps_per_rl_step)
        self._policy, self._normalisers = PolicyValues(self._recorder, ()), Normalisers(self._recorder)
        self._environment = EnvironmentRecorder(self._recorder, env_id)
        self._unwrapped, self._watches = env.unwrapped, self._recorder.options.watches

    @property
    def spec(self) -> Any:
        """The inner environment's spec, so that an environment made from it is not recorded."""
        return self.env.spec

    def reset(self, **kwargs: Any) -> Any:
        """Reset the environment. An episode that had not ended keeps its steps, and gets no episode series."""
        recorder = self._recorder
        start = describe_reset(self.env, kwargs) if recorder.options.replays else None
        result = self.env.reset(**kwargs)
        if self._clock.start():
            recorder.forget_environments()
            self._policy.begin()
            self._environment = EnvironmentRecorder(recorder, self._environment.env_id)
            self._environment.spaces = (
                getattr(self.env, "observation_space", None),
                getattr(self.env, "action_space", None),
            )
        self._environment.reset(self._unwrapped, result[1], start=start)
        if recorder.options.watches:
            self._environment.observe_first(result[0])
        return result

    def step(self, action: Any) -> Any:
        """Step the environment, and record the step."""
        environment, watches = self._environment, self._watches
        if self._normalisers.rl_step != self._recorder.rl_step:
            self._normalisers.note(self.env)
        if environment.plain is not None and type(action) is int:  # the common case, without a call
            environment.plain.actions.values.append(action)
        elif watches:
            environment.act(action)
        result = self.env.step(action)
        self._policy.calls += 1
        if not self._clock.tick(int(environment.running)):
            self._policy.miss()
            return result
        observation, reward, terminated, truncated, info = result
        if not environment.running:
            self._policy.miss()
            self._report_step_after_end()
        environment.step(self._unwrapped, reward, info)
        if watches:
            environment.observe(observation)
        if terminated or truncated:
            environment.end(truncated=not terminated)
        self._clock.tock()
        return result

    def close(self) -> Any:
        """Store all that was recorded, then close the environment."""
        self._stop()
        return self.env.close()


class MetranaVectorWrapper(_Recording, VectorWrapper):
    """Records a vector environment as `env-0`, `env-1` and so on, and changes nothing that it returns.

    It takes the arguments of `MetranaWrapper`, with these differences.

    Args:
        env: A `gymnasium.vector.VectorEnv`, or one batched `Env` with `num_envs`, as GPU simulators have.
        autoreset_mode: "NextStep", "SameStep", "Disabled" or an `AutoresetMode`, where the environment does not say.
        metrics: Each is given the unwrapped vector, and a leading axis of `num_envs` in its value means environments.
            One that asks a sync or async vector for an attribute that it lacks is given each sub-environment.
        env_attributes: Is given each sub-environment of a sync or async vector and its own `info`. Any other vector
            is given whole, with the batched `info`, and a leading axis of `num_envs` means environments.

    Examples:
        >>> import gymnasium
        >>> from metrana.integrations.gymnasium import MetranaVectorWrapper
        >>> with metrana.init("ppo-1") as run:
        ...     envs = MetranaVectorWrapper(gymnasium.make_vec("CartPole-v1", 8), run, steps_per_rl_step=128)
        ...     _ = envs.reset(seed=0)
        ...     _ = envs.step(envs.action_space.sample())
    """

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None = None,
        autoreset_mode: Any = None,
        **options: Unpack[RecordingKeywords],
    ) -> None:
        _check_kind(env, vector=True)
        if not BEFORE_1_0:  # this constructor only keeps its argument, but refuses a batched `Env`
            super().__init__(env if isinstance(env, gymnasium.vector.VectorEnv) else gymnasium.vector.VectorEnv())
        self.env = env
        env_ids = self._set_up(run, RecordingOptions.of(type(self).__name__, options), self.num_envs, steps_per_rl_step)
        self._policy, self._normalisers = PolicyValues(self._recorder, (self.num_envs,)), Normalisers(self._recorder)
        self._recording = VectorRecording(env, self._recorder, self._clock, self._policy, env_ids, autoreset_mode)

    @property
    def num_envs(self) -> int:
        """How many environments there are."""
        return int(getattr(self.env, "num_envs", None) or self.env.unwrapped.num_envs)

    def reset(self, **kwargs: Any) -> Any:
        """Reset every environment, or those of `options["reset_mask"]`."""
        return self._recording.reset(self.env.reset, kwargs)

    def step(self, actions: Any) -> Any:
        """Step the environments, and record the steps."""
        if self._normalisers.rl_step != self._recorder.rl_step:
            self._normalisers.note(self.env)
        return self._recording.step(self._recording.copy_of(actions), self.env.step(actions))

    def close(self, **kwargs: Any) -> Any:
        """Store all that was recorded, then close the environments."""
        self._stop()
        return self.env.close(**kwargs)

    def __del__(self) -> None:
        """Do nothing. The inherited method would close the environment, which its owner may still be using."""

    if BEFORE_1_0:
        _actions: Any = None

        def reset_async(self, **kwargs: Any) -> Any:
            """Begin a reset."""
            self._recording.prepare()
            return self.env.reset_async(**kwargs)

        def reset_wait(self, **kwargs: Any) -> Any:
            """Finish a reset."""
            return self._recording.reset(self.env.reset_wait, kwargs)

        def step_async(self, actions: Any) -> Any:
            """Begin a step."""
            if self._normalisers.rl_step != self._recorder.rl_step:
                self._normalisers.note(self.env)
            self._actions = self._recording.copy_of(actions)
            return self.env.step_async(actions)

        def step_wait(self, **kwargs: Any) -> Any:
            """Finish a step, and record it."""
            return self._recording.step(self._actions, self.env.step_wait(**kwargs))


def _check_kind(env: Any, *, vector: bool) -> None:
    """Refuse what the wrapper for a vector, or the one for a single environment, would misread."""
    base = getattr(env, "unwrapped", env)
    for cls in (*type(env).__mro__, *type(base).__mro__):
        for library, advice in _BY_LIBRARY.items():
            if f"{cls.__module__}.".startswith(f"{library}."):
                raise MetranaValidationError(f"env is {advice}.")
    if not isinstance(env, gymnasium.Env) and hasattr(type(env), "get_observations"):  # many only copy its interface
        raise MetranaValidationError(f"env is {_BY_LIBRARY['rsl_rl']}.")
    many = isinstance(base, gymnasium.vector.VectorEnv) or is_batched(env)
    if vector and not many:
        raise MetranaValidationError(
            f"env must be a gymnasium.vector.VectorEnv or a batched Env with num_envs, not {type(env).__name__}. "
            "Wrap a single environment in MetranaWrapper."
        )
    if many and not vector:
        raise MetranaValidationError("env is a vector environment: wrap it in MetranaVectorWrapper.")
