"""A wrapper that records every step of an rsl_rl `VecEnv`, such as those of Isaac Lab, mjlab and Legged Gym."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording import LoopClock
from metrana.recording.channels import is_under
from metrana.recording.options import RecordingKeywords, RecordingOptions
from metrana.recording.readings import Failed
from metrana.recording.values import VECTOR_INFO_KEYS, leaves, look_up
from metrana.write.control import control_of

with needs_extra("rsl-rl"):
    from rsl_rl.env import VecEnv

from ._clocked import Clocked
from ._device_steps import DeferredMetric, DeviceSteps, Row
from ._managers import Managers
from ._rsl_rl_learner import LearnerWatch
from ._rsl_rl_rows import RolloutRecorder, RowRecording
from ._rsl_rl_runner import progress_of, rank, runner_iteration

__all__ = ["MetranaVecEnvWrapper"]


class MetranaVecEnvWrapper(Clocked):
    """Records a `VecEnv` as `env-0`, `env-1` and so on, and changes nothing that it returns.

    It finds a simulator's reward terms, terminations and terrain by itself. Steps are gathered on the device, and
    copied to the host once a rollout.

    Args:
        env: What you would give the runner.
        run: What `metrana.init` returned. Closing the wrapper stores all that waits, and leaves the run open.
        steps_per_rl_step: The runner's `num_steps_per_env`. The RL step is then the runner's iteration, and a run that
            has gone further than the runner is rewound. With None, you set `rl_step` yourself.
        **keywords: The recording options, which `RecordingKeywords` lists. `extras` stands for `info`. `metrics` and
            `env_attributes` are called at every step, and give tensors with a first axis of `num_envs`.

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
        self, env: Any, run: Run, *, steps_per_rl_step: int | None, **keywords: Unpack[RecordingKeywords]
    ) -> None:
        _check_kind(env)
        self._rank = rank()
        if self._rank and keywords.get("env_prefix") is None:
            keywords["env_prefix"] = f"{'eval-' if keywords.get('evaluation') else ''}rank{self._rank}"
        options = RecordingOptions.of("MetranaVecEnvWrapper", keywords)
        self._env, self._simulator = env, getattr(env, "unwrapped", env)
        self._managers = Managers(self._simulator, env.num_envs)
        self._env_ids = self._set_up(run, options, env.num_envs, steps_per_rl_step)
        self._metrics = [DeferredMetric(*named, options.evaluation) for named in (options.metrics or {}).items()]
        self._recorder.metrics = list(self._metrics)
        self._period, self._steps = steps_per_rl_step, 0
        self._waiting = DeviceSteps()
        self._recording: RowRecording | None = None
        self._observed: Any = None
        self._follows_runner = steps_per_rl_step is not None and not options.evaluation
        self._has_stepped = False
        self._latest_rl_step = self.rl_step - 1  # of these environments' latest steps; -1 if the run has none
        control_of(run).before_close(self._before_close)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The runner sets `episode_length_buf`, which must reach the simulator."""
        if name == "rl_step":
            self._hand_over()
            self._steps = self._steps if value == self.rl_step else 0
            self._follows_runner = False
        elif name == "episode_length_buf" and self._recording is not None:
            with self._recorder.guard.watch("which episodes were shortened"):
                self._waiting.add({"fragments": value != self._env.episode_length_buf})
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
        if self._follows_runner:
            with self._recorder.guard.watch("the runner's iteration"):
                self._follow_runner()
        if self._recording is None:
            self._begin()
            self._note_fragments()
        before = self._before_step(actions)
        self._observed = result = self._env.step(actions)
        try:
            # Legged Gym's version of rsl_rl has one more observation in front.
            self._waiting.add(self._row(*result[-3:]), before)
        except Exception as error:
            self._hand_over()
            self._fail(error)
        self._steps += 1
        self._latest_rl_step, self._has_stepped = self._clock.rl_step, True
        if (self._period and self._steps % self._period == 0) or self._waiting.is_full:
            self._hand_over()
        self._clock.tock()
        return result

    def log_iteration(self, runner: Any, iteration: int, losses: Mapping[str, Any], stats: Mapping[str, Any]) -> None:
        """Store an update's losses at the RL step of its rollout. For a runner that the wrapper does not follow."""
        if not LearnerWatch.is_attached(runner):
            self._log_update({"Loss": losses, **stats})

    def close(self) -> Any:
        """Store the steps that wait, and close the environment."""
        self._before_close()
        self._stop()
        self._recording = None
        return self._env.close() if hasattr(self._env, "close") else None

    def _log_update(self, results: Mapping[str, Any]) -> None:
        prefix = f"rank{self._rank}" if self._rank else ""  # each rank has losses of its own
        self._recorder.log_results(results, self._rl_step_of_update(), prefix=prefix)

    def _rl_step_of_update(self) -> int:
        return max(self._latest_rl_step, 0)

    def _follow_runner(self) -> None:
        iteration = runner_iteration()
        if iteration is None or iteration.steps != self._period:
            return
        progress = progress_of(self._recorder.run, self._recorder.options.prefix)
        previous, progress.iteration = progress.iteration, iteration.number
        if iteration.number == 0 and previous:
            progress.offset = self._latest_rl_step + 1
        elif not self._has_stepped if previous is None else iteration.number < previous:
            checkpoint = iteration.checkpoint + progress.offset
            # One rank's rewind would cut off the others, so all take part, whether or not their own steps go further.
            if self._latest_rl_step > checkpoint or self._rank is not None:
                self._rewind(checkpoint)
        rl_step = max(iteration.number + progress.offset, self._latest_rl_step)
        if rl_step != self._clock.rl_step:
            self._hand_over()
            self._clock.rl_step, self._steps = rl_step, 0
        LearnerWatch.attach(iteration.runner, self)

    def _rewind(self, rl_step: int) -> None:
        self._hand_over()
        self._clock.close()
        self._recording = None
        control = control_of(self._recorder.run)
        try:
            if self._rank is None:
                control.reopen(rl_step)
            else:
                control.rewind_with_other_ranks(rl_step, self._env_ids)
        finally:
            self._clock = LoopClock(self._recorder, self._env_ids, steps_per_rl_step=self._period)
            self._latest_rl_step = self._clock.rl_step - 1
            control.before_close(self._before_close)

    def _note_fragments(self) -> None:
        """An episode whose clock is already running has lost some of its steps, as under `init_at_random_ep_len`."""
        if (clocks := getattr(self._env, "episode_length_buf", None)) is not None:
            with self._recorder.guard.watch("which episodes were shortened"):
                self._waiting.add({"fragments": clocks != 0})

    def _begin(self) -> None:
        if self._clock.start():
            self._recorder.forget_environments()
            self._recording = RowRecording(
                self._recorder,
                self._clock,
                self._env_ids,
                self._managers.term_names,
                getattr(self._simulator, "single_action_space", None),
            )
        if self._recording is not None:
            with self._recorder.guard.watch("a reset"):
                self._waiting.add({"attributes": self._attributes({})})

    def _before_step(self, actions: Any) -> Row:
        """Copied now, since simulators clip actions and overwrite observations in place."""
        row: Row = {}
        observed = self._observed[0] if isinstance(self._observed, tuple) else self._observed
        if self._recorder.options.record:
            with self._recorder.guard.watch("the traces"):
                chosen = {
                    "observation": self._chosen("observation", observed),
                    "action": self._chosen("action", actions),
                }
                row = self._waiting.copied({name: value for name, value in chosen.items() if value is not None})
        if self._recorder.options.summaries:
            with self._recorder.guard.watch("the summaries"):
                row["on_device"] = self._waiting.kept_on_device(observed), self._waiting.kept_on_device(actions)
        return row

    def _row(self, rewards: Any, dones: Any, extras: Mapping[str, Any]) -> Row:
        options = self._recorder.options
        row = {"rewards": rewards, "dones": dones, "attributes": self._attributes(extras)}
        row |= self._managers.after_step()
        if "time_outs" in extras:
            row["time_outs"] = extras["time_outs"]
        if options.info_keys or options.terms:
            row["info"] = self._info(extras)
        if success := {key: extras[key] for key in self._recorder.success_keys if key in extras}:
            row["success"] = success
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
            shape = (len(self._env_ids),)
            given = {key: value for key, value in extras.items() if key not in VECTOR_INFO_KEYS and key != "time_outs"}
            keys += [path for path, value in leaves("", given) if getattr(value, "shape", None) == shape]
        return {key: look_up(extras, key) for key in keys}

    def _attributes(self, extras: Mapping[str, Any]) -> Any:
        function = self._recorder.options.env_attributes
        try:
            return {**self._managers.attributes(), **((function(self._simulator, extras) if function else None) or {})}
        except Exception as error:
            return Failed(error)

    def _hand_over(self) -> None:
        if self._recording is not None and self._waiting.rows:
            try:
                rows = self._waiting.take()
            except Exception as error:
                self._fail(error)
            else:
                self._recording.record(rows)

    def _before_close(self) -> None:
        self._hand_over()
        if self._recording is not None:
            self._recording.report_non_finite()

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
