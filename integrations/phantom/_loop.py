"""Recording environments that the user's own loop, or a Phantom `Trainer`, steps."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale, SeriesIdentity
from metrana.recording import EnvironmentRecorder, LoopClock, Recorder
from metrana.recording.options import RecordingKeywords, RecordingOptions, checked_run
from metrana.recording.readings import read_attributes
from metrana.recording.values import snapshot
from metrana.write.control import control_of

from ._attributes import sampled_types
from ._calls import after_each_call

_TRAINER_METHODS = ("setup_policy_specs_and_mapping", "tbx_write_scalar", "tbx_write_values")


def record(  # type: ignore[misc]  # `metrics` is a recording option, and positional here as in Phantom
    env: Any,
    metrics: Mapping[str, Any] | None,
    run: Run,
    *,
    trainer: Any = None,
    policies: Mapping[Any, str] | None = None,
    print_metrics: bool | Literal["episodes"] = False,
    steps_per_rl_step: int | None = None,
    **options: Unpack[RecordingKeywords],
) -> Recording:
    """Record every `reset()` and `step()` of a multi-agent environment, for the length of a `with` block.

    Args:
        env: The environment; or its class, to record every instance, as those that a `Trainer` makes for itself.
        metrics: Names to metrics, Phantom's or ours, or to functions of the environment.
        run: The run to write to, which stays open.
        trainer: A Phantom `Trainer`. Each of its iterations is then an RL step, its policies label the rewards, and
            what it writes to TensorBoard is stored too.
        policies: Agent ids to the names for their `policy` label.
        print_metrics: Print what is stored: a line for each step and episode, or with `"episodes"` only the latter.
        steps_per_rl_step: Go on to the next RL step after this many calls of `step()`.
        **options: The other recording options, which `RecordingKeywords` lists. `info_keys` and `terms` are read
            from each agent's `info`, and `env_attributes` adds to the supertypes.

    Returns:
        A context manager, whose `rl_step` you may set.

    Examples:
        >>> from metrana.integrations.phantom import record
        >>> class Shop:
        ...     def reset(self):
        ...         return {"SHOP": 2}, {}
        ...     def step(self, actions):
        ...         return {"SHOP": 1}, {"SHOP": 1.5}, {"__all__": False}, {"__all__": False}, {}
        >>> env = Shop()
        >>> with metrana.init("shop") as run, record(env, None, run, print_metrics=True):
        ...     _ = env.reset()
        ...     _ = env.step({"SHOP": 1})
        env-0 episode 0 step 0: reward{agent=SHOP}=1.5
    """
    if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
        raise MetranaValidationError(f"env must be an environment or its class, with reset and step, not {env!r}.")
    if trainer is not None:
        if isinstance(trainer, type) or not all(hasattr(type(trainer), method) for method in _TRAINER_METHODS):
            raise MetranaValidationError(f"trainer must be an instance of phantom.Trainer, not {trainer!r}.")
        if steps_per_rl_step is not None:
            raise MetranaValidationError("Give trainer or steps_per_rl_step, not both: each of them sets the RL step.")
    if print_metrics not in (True, False, "episodes"):
        raise MetranaValidationError(f"print_metrics must be True, False or 'episodes', not {print_metrics!r}.")
    policies = checked_policies(policies)
    given = RecordingOptions.of("record", {**options, "metrics": metrics})
    recorder = Recorder(checked_run(run), given)
    return Recording(env, recorder, trainer, policies, steps_per_rl_step, print_metrics)


@dataclass
class _Instance:
    """One environment. Its episode begins with the first step, so one that is only ever reset leaves no trace."""

    episodes: EnvironmentRecorder | None = None
    reset: dict[str, Any] | None = None  # the arguments of the reset that is yet to be passed on
    observations: Any = None  # of that reset


class Recording:
    """What `record` returns: a context manager, whose end puts the environment back and flushes the run."""

    def __init__(
        self,
        env: Any,
        recorder: Recorder,
        trainer: Any,
        policies: dict[Any, str],
        steps_per_rl_step: int | None,
        print_metrics: bool | str = False,
    ) -> None:
        self._print_metrics = print_metrics
        recorder.backlog.echo = [] if print_metrics else None
        self._target = env
        self._recorder = recorder
        self._trainer = trainer
        self._policies = policies
        self._clock = LoopClock(recorder, self._stored_ids(), steps_per_rl_step=steps_per_rl_step)
        self._instances: dict[int, _Instance] = {}
        self._slots = 0
        self._stepped_in: int | None = None
        self._exits: ExitStack | None = None

    @property
    def rl_step(self) -> int:
        """The RL step of what is recorded next: 0 at first, or the next one in a run that has these environments."""
        return self._clock.rl_step

    @rl_step.setter
    def rl_step(self, rl_step: int) -> None:
        self._clock.rewind_if_resuming(rl_step)
        self._clock.rl_step = rl_step

    def __enter__(self) -> Recording:
        if self._exits is not None:
            raise MetranaValidationError("A recording serves one with block. Call record() again for another.")
        with ExitStack() as exits:
            if not self._recorder.disabled:
                exits.enter_context(self._listening())
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        assert self._exits is not None
        self._exits.__exit__(*exception)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        env, recorder = self._target, self._recorder
        cls = env if isinstance(env, type) else type(env)
        calls: list[tuple[type, str, Any]] = [(cls, "reset", self._on_reset), (cls, "step", self._on_step)]
        if self._trainer is not None:
            listeners = (self._on_policies, self._on_scalar, self._on_iteration)
            calls += [(type(self._trainer), *pair) for pair in zip(_TRAINER_METHODS, listeners, strict=True)]
        with ExitStack() as patches:
            for call in calls:
                patches.enter_context(after_each_call(*call))
            self._clock.start()
            patches.callback(self._clock.close)
            if env is not cls and getattr(env, "current_step", None) == 0:  # It may have been reset just before.
                self._on_reset(env, None)
            yield
        if self._stepped_in is None:
            what = f"an instance of exactly the class {cls.__name__}" if env is cls else "this environment"
            recorder.guard.warn("idle", f"record() stored nothing: it saw no reset() and step() of {what}.")
        else:
            recorder.warn_of_unseen_names()
        with recorder.guard.watch("to the run"):
            control_of(recorder.run).secure()

    def _stored_ids(self) -> list[str]:
        if self._recorder.disabled:
            return []
        ids = map(self._env_id, itertools.count() if isinstance(self._target, type) else [0])
        return list(
            itertools.takewhile(lambda env_id: self._recorder.stored_positions([env_id])[0][0] is not None, ids)
        )

    def _env_id(self, slot: int) -> str:
        return f"{self._recorder.options.prefix}-{slot}"

    def _watches(self, env: Any) -> bool:
        return env is self._target or type(env) is self._target

    def _on_reset(self, env: Any, result: Any, /, *_: Any, **__: Any) -> None:
        if not self._watches(env):
            return
        recorder = self._recorder
        with recorder.guard.watch("a reset"):
            if id(env) not in self._instances:
                if env is not self._target:  # Another object may be given its id.
                    weakref.finalize(env, self._instances.pop, id(env), None)
                self._instances[id(env)] = _Instance()
            reset = self._instances[id(env)].reset = {}
            if (function := recorder.options.env_attributes) is not None:
                info = result[1] if isinstance(result, tuple) else None
                reset["reading"] = read_attributes(function, _unwrapped(env), info)
            if recorder.options.watches and isinstance(result, tuple):
                self._instances[id(env)].observations = snapshot(result[0])
            reset["attributes"] = sampled_types(_unwrapped(env))

    def _on_step(self, env: Any, result: Any, /, actions: Any = None, *_: Any, **__: Any) -> None:
        if not self._watches(env):
            return
        if not self._clock.started:
            self._clock.tick()  # It reports who has taken the ids.
            return
        instance = self._instances.get(id(env)) or _Instance()
        try:
            self._record_step(instance, _unwrapped(env), actions, result)
        except Exception as error:
            # The rest of this episode could be neither numbered nor summed.
            instance.reset = None
            if instance.episodes is not None:
                instance.episodes.abandon()
            self._recorder.guard.report("a step", error)

    def _record_step(self, instance: _Instance, env: Any, actions: Any, result: Any) -> None:
        rewards, infos, terminated, truncated = _outcome(env, result)
        episodes = self._running_episode(instance, env)
        self._clock.tick()
        self._stepped_in = self._recorder.rl_step
        watches = self._recorder.options.watches
        for agent, action in actions.items() if watches and isinstance(actions, Mapping) else ():
            episodes.act(action, agent, self._policies)
        episodes.step_agents(env, rewards, infos, self._policies)
        self._observe(episodes, result[0] if watches else None)
        if terminated or truncated:
            episodes.end(truncated and not terminated)
        if self._print_metrics:
            with self._recorder.guard.watch("to the terminal"):
                _print_stored(self._recorder, episodes.env_id, steps=self._print_metrics != "episodes")
        self._clock.tock()

    def _running_episode(self, instance: _Instance, env: Any) -> EnvironmentRecorder:
        if instance.reset is not None:
            if instance.episodes is None:
                instance.episodes = EnvironmentRecorder(self._recorder, self._env_id(self._slots))
                self._slots += 1
            reset, instance.reset = instance.reset, None
            instance.episodes.reset(env, **reset)
            self._observe(instance.episodes, instance.observations)
        if instance.episodes is None or not instance.episodes.running:
            raise MetranaValidationError("it belongs to no episode. Recording goes on from the next reset().")
        return instance.episodes

    def _observe(self, episodes: EnvironmentRecorder, observations: Any) -> None:
        for agent, observation in (observations or {}).items():
            episodes.observe(observation, agent, self._policies)

    def _on_policies(self, trainer: Any, result: Any, /, *_: Any, **__: Any) -> None:
        if trainer is self._trainer:
            with self._recorder.guard.watch("the policy label"):
                self._policies = {**result[0], **self._policies}

    def _on_scalar(self, trainer: Any, _: Any, /, name: str, value: Any, *__: Any, **___: Any) -> None:
        if trainer is self._trainer:
            self._recorder.log_results({name: value}, self._stepped_in)

    def _on_iteration(self, trainer: Any, /, *_: Any, **__: Any) -> None:
        if trainer is self._trainer:
            self.rl_step += 1


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _outcome(env: Any, result: Any) -> tuple[Mapping[Any, Any], Any, bool, bool]:
    """A step's rewards and infos, and whether it terminated or truncated the episode."""
    if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(part, Mapping) for part in result[1:4])):
        raise TypeError(
            "step() must return observations, rewards, terminations, truncations and infos, each by agent. "
            "For a single-agent environment, use metrana.integrations.gymnasium."
        )
    _, rewards, terminations, truncations, infos = result
    if getattr(env, "strategic_agent_ids", None) == []:  # Phantom says that all of no agents are done, at every step.
        return rewards, infos, False, env.current_step == env.num_steps
    return rewards, infos, bool(terminations["__all__"]), bool(truncations["__all__"])


def checked_policies(policies: Any) -> dict[Any, str]:
    if policies is None:
        return {}
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies.values()):
        raise MetranaValidationError(f"policies must map agent ids to policy names, not be {policies!r}.")
    return dict(policies)


def _print_stored(recorder: Recorder, env_id: str, *, steps: bool) -> None:
    """Print what this environment's latest step has stored: a line for the step if wanted, and one for the episode."""
    recorder.collect()
    echo, lines = recorder.backlog.echo or [], dict[str, list[str]]()
    while echo:
        episode, env_step, channel, value = echo.pop(0)
        if env_step is None or steps:
            name = channel.episode_name if env_step is None else channel.name
            heading = f"{env_id} episode {episode}{'' if env_step is None else f' step {env_step}'}"
            key = SeriesIdentity.of(name, Scale.EPISODE, channel.labels or {}).key
            lines.setdefault(heading, []).append(f"{key}={float(value):g}")
    for heading, points in lines.items():
        print(f"{heading}: {'  '.join(points)}")
