"""A wrapper that records every step of an rsl_rl `VecEnv`, such as those of Isaac Lab, mjlab and Legged Gym."""

from collections.abc import Callable, Mapping
from typing import Any

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.keep import Keep
from metrana.recording import InfoKeys, Names, RecordingOptions
from metrana.recording.channels import is_under
from metrana.recording.readings import Failed
from metrana.recording.values import VECTOR_INFO_KEYS, leaves, look_up
from metrana.write.control import control_of

with needs_extra("rsl-rl"):
    from rsl_rl.env import VecEnv

from ._clocked import Clocked
from ._device_steps import DeferredMetric, DeviceSteps, Row
from ._managers import Managers
from ._rsl_rl_rows import RolloutRecorder, RowRecording

__all__ = ["MetranaVecEnvWrapper"]

_MOST_WAITING_STEPS = 128  # bounds the memory taken on the device, if an RL step is long


class MetranaVecEnvWrapper(Clocked):
    """Records a `VecEnv` as `env-0`, `env-1` and so on, and changes nothing that it returns.

    It finds a simulator's reward terms, terminations and terrain by itself. Steps are gathered on the device, and
    copied to the host once a rollout.

    Args:
        env: What you would give the runner. It must be at the start of its episodes, or be reset through this wrapper.
        run: What `metrana.init` returned. Closing the wrapper leaves it open.
        steps_per_rl_step: The runner's `num_steps_per_env`. With None, you set `rl_step` yourself.
        env_attributes: A function of the unwrapped environment and the latest `extras` that returns a mapping. A
            tensor with a first axis of `num_envs` has a value for each environment. It is called at every step.
        metrics: Names to metrics, or to functions of the unwrapped environment, that give such tensors.
        info_keys: The entries of `extras` to keep: a list, `True`, or a mapping from keys to reductions.
        record: The traces to keep: "observation", "action", or a group such as "observation/policy".
        terms: The entries of `extras` that are parts of the reward, or dicts of them.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        step_every: Keep the steps of one episode in this many. Episode series are always kept.
        strict: Raise on a fault instead of warning once.
        evaluation: Record as evaluation.
        env_prefix: The start of the ids, by default "env", or "eval" for evaluation. Each wrapper needs its own.

    Examples:
        >>> import torch
        >>> class Treadmill:
        ...     num_envs, get_observations = 2, dict
        ...     def step(self, actions):
        ...         return {}, actions, actions > 2, {}
        >>> with metrana.init("walk") as run:
        ...     env = MetranaVecEnvWrapper(Treadmill(), run, steps_per_rl_step=24)
        ...     _ = env.step(torch.tensor([1.0, 3.0]))
        >>> QueryClient().fetch_episode("walk", "env-1", 0).results["episode_reward"]
        3.0
    """

    _recorder: RolloutRecorder
    _recorder_type = RolloutRecorder

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None,
        env_attributes: Callable[[Any, Any], Mapping[str, Any] | None] | None = None,
        metrics: Mapping[str, Any] | None = None,
        info_keys: InfoKeys = None,
        record: Names = None,
        terms: Names = None,
        keep: Keep | str | None = None,
        step_every: int = 1,
        strict: bool = False,
        evaluation: bool = False,
        env_prefix: str | None = None,
    ) -> None:
        _check_kind(env)
        options = RecordingOptions(
            metrics, info_keys, env_attributes, step_every, strict, evaluation, env_prefix, record, terms, keep
        )
        self._env, self._simulator = env, getattr(env, "unwrapped", env)
        self._managers = Managers(self._simulator, env.num_envs)
        self._env_ids = self._set_up(run, options, env.num_envs, steps_per_rl_step)
        self._metrics = [DeferredMetric(name, metric, evaluation) for name, metric in (options.metrics or {}).items()]
        self._recorder.metrics = list(self._metrics)
        self._period, self._steps = steps_per_rl_step, 0
        self._waiting = DeviceSteps()
        self._recording: RowRecording | None = None
        self._observed: Any = None
        self._latest_rl_step = self.rl_step
        control_of(run).before_close(self._hand_over)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The runner sets `episode_length_buf`, which must reach the simulator."""
        if name == "rl_step":
            self._hand_over()
            self._steps = self._steps if value == self.rl_step else 0
        if name == "rl_step" or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._env, name, value)

    def get_observations(self) -> Any:
        """The environment's observations."""
        self._observed = observations = self._env.get_observations()
        return observations

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        """Reset every environment. Episodes that had not ended keep their steps, and get no episode series."""
        self._observed = result = self._env.reset(*arguments, **keywords)
        self._begin()
        return result

    def step(self, actions: Any) -> Any:
        """Step the environments. The step is recorded when its rollout is complete."""
        if self._recorder.disabled:
            return self._env.step(actions)
        if self._recording is None:
            self._begin()
        before = self._before_step(actions)
        self._observed = result = self._env.step(actions)
        try:
            # Legged Gym's version of rsl_rl has one more observation in front.
            self._waiting.add(self._row(*result[-3:]), before)
        except Exception as error:
            self._hand_over()
            self._fail(error)
        self._steps += 1
        if (self._period and self._steps % self._period == 0) or len(self._waiting.rows) >= _MOST_WAITING_STEPS:
            self._hand_over()
        self._clock.tock()
        return result

    def log_iteration(self, runner: Any, iteration: int, losses: Mapping[str, Any], stats: Mapping[str, Any]) -> None:
        """Store an update's losses at the RL step of its rollout. Append it to `runner.iteration_callbacks`."""
        self._recorder.log_results({"Loss": losses, **stats}, self._latest_rl_step)

    def close(self) -> Any:
        """Record the steps that wait, and close the environment."""
        self._stop()
        self._recording = None
        return self._env.close() if hasattr(self._env, "close") else None

    def _begin(self) -> None:
        if self._clock.start():
            self._recorder.forget_environments()
            self._recording = RowRecording(self._recorder, self._clock, self._env_ids, self._managers.term_names)
        if self._recording is not None:
            with self._recorder.guard.watch("a reset"):
                self._waiting.add({"attributes": self._attributes({})})

    def _before_step(self, actions: Any) -> Row:
        """Copied now, since simulators clip actions and overwrite observations in place."""
        if self._recorder.options.record:
            with self._recorder.guard.watch("the traces"):
                observed = self._observed[0] if isinstance(self._observed, tuple) else self._observed
                chosen = {
                    "observation": self._chosen("observation", observed),
                    "action": self._chosen("action", actions),
                }
                return self._waiting.copied({name: value for name, value in chosen.items() if value is not None})
        return {}

    def _row(self, rewards: Any, dones: Any, extras: Mapping[str, Any]) -> Row:
        options = self._recorder.options
        row = {"rewards": rewards, "dones": dones, "attributes": self._attributes(extras)}
        row |= self._managers.after_step()
        if "time_outs" in extras:
            row["time_outs"] = extras["time_outs"]
        if options.info_keys or options.terms:
            row["info"] = self._info(extras)
        if self._metrics:
            row["metrics"] = {metric.name: metric.take(self._simulator) for metric in self._metrics}
        if (final := self._chosen("observation", extras.get("final_obs"))) is not None:
            row["final"] = final
        return row

    def _chosen(self, root: str, value: Any) -> Any:
        """What `record` names of an action or of the groups of observations; None if nothing."""
        paths = self._recorder.options.record or ()
        if not isinstance(value, Mapping):
            return value if root in paths else None
        names = {key: f"{root}/{key}" for key in value.keys()}  # noqa: SIM118 (iterating a TensorDict gives its rows)
        wanted = [key for key, name in names.items() if any(is_under(name, at) or is_under(at, name) for at in paths)]
        return {key: value[key] for key in wanted} or None

    def _info(self, extras: Mapping[str, Any]) -> Row:
        options: Any = self._recorder.options
        keys = [*options.terms, *(() if options.info_keys is True else options.info_keys)]
        if options.info_keys is True:
            own = {key: value for key, value in extras.items() if key not in VECTOR_INFO_KEYS and key != "time_outs"}
            keys += [path for path, value in leaves("", own) if getattr(value, "shape", None) == (len(self._env_ids),)]
        return {key: look_up(extras, key) for key in keys}

    def _attributes(self, extras: Mapping[str, Any]) -> Any:
        function = self._recorder.options.env_attributes
        try:
            return {**self._managers.attributes(), **((function(self._simulator, extras) if function else None) or {})}
        except Exception as error:
            return Failed(error)

    def _hand_over(self) -> None:
        if self._recording is not None and self._waiting.rows:
            self._latest_rl_step = self.rl_step
            try:
                rows = self._waiting.take()
            except Exception as error:
                self._fail(error)
            else:
                self._recording.record(rows)

    def _fail(self, error: Exception) -> None:
        assert self._recording is not None
        self._recording.abandon(error)


VecEnv.register(MetranaVecEnvWrapper)  # not a subclass: its abstract methods differ from one version to the next


def _check_kind(env: Any) -> None:
    if any(cls.__module__.startswith("pettingzoo.") for cls in type(env).__mro__):
        raise MetranaValidationError("env is a PettingZoo environment: use metrana.integrations.pettingzoo.")
    # mjlab's own environment has `get_observations` too, but its `step` is Gymnasium's.
    is_gym = hasattr(type(env), "unwrapped") and env.unwrapped is env and hasattr(env, "action_space")
    if not isinstance(env, VecEnv) and (is_gym or not hasattr(type(env), "get_observations")):
        raise MetranaValidationError(
            f"env must be an rsl_rl VecEnv, not {type(env).__name__}. Put this wrapper outside the simulator's "
            "RslRlVecEnvWrapper. To train without rsl_rl, use metrana.integrations.gymnasium.MetranaVectorWrapper."
        )
