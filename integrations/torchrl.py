"""A hook that records the batches of a TorchRL collector."""

import inspect
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np
from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import Recorder
from metrana.recording.normaliser import normaliser_state
from metrana.recording.options import (
    RecordingKeywords,
    RecordingOptions,
    checked_names,
    checked_run,
    is_metric,
    whole_number,
)
from metrana.recording.values import as_array, leaves
from metrana.write.control import control_of

with needs_extra("torchrl"):
    from tensordict import TensorDictBase
    from torchrl.envs import EnvBase

from ._rollout_logging import as_rollout, store_rollout
from ._torchrl_batches import Actor, Arrays, Batch, entries, has, look_up
from ._torchrl_trajectories import Placement, StepFlags, Trajectories

__all__ = ["MetranaCollectorHook"]

_IN_WORKERS = (
    "A collector with worker processes would run a copy of this hook in each. Leave out post_collect_hook, and call "
    "hook(batch) in your loop."
)
_TRAINING_RL_STEPS: "weakref.WeakKeyDictionary[Run, int]" = weakref.WeakKeyDictionary()  # each run's latest


@dataclass
class _ActorSteps:
    """What is recorded of one actor, in the arguments of `log_rollout`. The first axis is the batch's steps."""

    labels: dict[str, str] | None
    rewards: np.ndarray
    valid: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    series: Arrays = field(default_factory=dict)
    terms: Arrays = field(default_factory=dict)
    traces: Arrays = field(default_factory=dict)
    finals: Arrays = field(default_factory=dict)
    results: Arrays = field(default_factory=dict)
    summaries: dict[str, Any] = field(default_factory=dict)
    action_bounds: dict[str, tuple[Any, Any]] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    reductions: dict[str, str] = field(default_factory=dict)

    def at(self, index: np.ndarray) -> dict[str, Any]:
        """The arguments for these `[N, T]` steps, of which -1 is padding."""
        in_order = np.array_equal(index.ravel(), np.arange(len(self.rewards))) and index.shape[1] > 1

        def arranged(value: Any) -> Any:
            if hasattr(value, "shape"):
                return value.reshape(*index.shape, *value.shape[1:]) if in_order else value[index]
            return {name: arranged(item) for name, item in value.items()} if isinstance(value, dict) else value

        arguments: dict[str, Any] = arranged(vars(self))
        valid = arguments["valid"] & (index >= 0)
        return arguments | {"valid": None if valid.all() else valid}


class MetranaCollectorHook:
    """Records every batch that it is called with. Pass it to a `Collector` as `post_collect_hook`.

    Args:
        run: What `metrana.init` returned.
        env: For the bounds of its actions and the state of its `VecNormV2`. By default that of the collector whose
            `post_collect_hook` this is.
        asynchronous: Whether each batch is one worker's, as from a `MultiAsyncCollector`.
        **options: The recording options, which `RecordingKeywords` lists. `record`, `terms` and `info_keys` name keys
            of the batch. `env_attributes` and each of `metrics` is a function of the batch, and gives tensors shaped
            like it.

    Examples:
        >>> from torchrl.collectors import Collector
        >>> from torchrl.envs import GymEnv
        >>> with metrana.init("ppo-1") as run:
        ...     hook = MetranaCollectorHook(run, record="action")
        ...     batches = list(Collector(GymEnv("Pendulum-v1"), frames_per_batch=5, total_frames=10,
        ...                              post_collect_hook=hook))
        >>> len(QueryClient().fetch_episode("ppo-1", "env-0", 0).steps)
        10
    """

    def __init__(
        self, run: Run, *, asynchronous: bool = False, env: EnvBase | None = None, **options: Unpack[RecordingKeywords]
    ) -> None:
        self._traced = checked_names("record", options.pop("record", None))  # any key, not only the usual two
        self._options = RecordingOptions.of("MetranaCollectorHook", options)
        if self._options.info_keys is True:
            raise MetranaValidationError("info_keys must name the batch's keys: a batch has no info to take whole.")
        for name, metric in (self._options.metrics or {}).items():
            if is_metric(metric):
                raise MetranaValidationError(
                    f"metrics[{name!r}] reads an environment, which no batch holds. Give a function of the batch."
                )
        self._recorder = Recorder(checked_run(run), replace(self._options, metrics=None))
        self._env = self._stepped_env = env
        self._trajectories = Trajectories(asynchronous)
        self._held: tuple[np.ndarray, int, list[dict[str, Any]]] | None = None  # slots, RL step, actors' last steps
        self._process = os.getpid()
        stored = self._recorder.stored_positions([f"{self._options.prefix}-0"])[0][0]
        self._rl_step = 0 if stored is None else stored + (not self._options.evaluation)

    def __call__(self, batch: TensorDictBase, *, rl_step: int | None = None, after_reset: bool | None = None) -> None:
        """Record a batch.

        Args:
            batch: A collector's batch, or the result of `env.rollout`.
            rl_step: By default one more than that of the previous batch, from 0.
            after_reset: Whether all the environments were reset just before it. A collector's batch says so itself.
        """
        if os.getpid() != self._process:
            raise MetranaValidationError(_IN_WORKERS)
        if not isinstance(batch, TensorDictBase) or not batch.ndim or "next" not in batch:
            raise MetranaValidationError("The hook takes a TensorDict with a time axis and the key 'next'.")
        if after_reset is None and not has(batch, "collector/traj_ids") and "env_index" not in batch:
            raise MetranaValidationError(
                "With no trajectory ids, say whether a batch begins new episodes, as in hook(batch, after_reset=True)."
            )
        recorder, evaluation = self._recorder, self._options.evaluation
        if rl_step is not None:
            self._rl_step = whole_number("rl_step", rl_step, least=0)
        if recorder.disabled or not batch.numel():
            return
        with recorder.guard.watch("a batch, nor the rest of its open episodes"):
            if not evaluation:
                _TRAINING_RL_STEPS[recorder.run] = self._rl_step
            elif rl_step is None:
                stored = recorder.run.get_last_step(TOTAL_ENV_STEPS) or 0
                self._rl_step = max(self._rl_step, stored, _TRAINING_RL_STEPS.get(recorder.run, 0))
            env = self._stepped_env = _env_of_calling_collector() if self._env is None else self._env
            if env is not None and not evaluation:
                with recorder.guard.watch("the normaliser's state"):
                    recorder.log_results(_normalisers(env), self._rl_step, prefix=self._options.env_prefix or "")
            try:
                self._record(Batch(batch), bool(after_reset))
            except Exception:
                self._trajectories.lose_open_episodes()
                raise
        self._rl_step += not evaluation

    def __reduce__(self) -> NoReturn:
        raise MetranaValidationError(_IN_WORKERS)

    def _record(self, batch: Batch, after_reset: bool) -> None:
        flags = batch.flags()
        if not flags.real.any():
            return
        placement = self._trajectories.place(flags, after_reset)
        if placement.warning:
            self._recorder.guard.warn(placement.warning, placement.warning)
        self._store_held(placement)
        actors, slots = self._read(batch, flags), placement.slots
        for was_reset in (False, True):
            if (rows := placement.after_reset == was_reset).any():
                index = placement.index[rows] if placement.index.size else np.full((rows.sum(), 1), -1)
                self._store([actor.at(index) for actor in actors], slots[rows], self._rl_step, was_reset)
        if placement.doubtful is not None:
            self._held = slots, self._rl_step, [actor.at(placement.doubtful[:, None]) for actor in actors]
            control_of(self._recorder.run).before_close(self._store_held_at_close)

    def _store_held(self, following: Placement | None) -> None:
        """Store the previous batch's last steps, now that it is known which of their truncations were ends."""
        held, self._held = self._held, None
        if held is not None:
            slots, rl_step, actors = held
            if following is None:
                goes_on = np.full(len(slots), self._trajectories.sets_truncated)
            else:
                goes_on = np.isin(slots, list(following.continued))
            for arguments in actors:
                arguments["truncated"] &= ~goes_on[:, None]
            self._store(actors, slots, rl_step, False)

    def _store_held_at_close(self) -> None:
        with self._recorder.guard.watch("the last step of a batch"):
            self._store_held(None)

    def _store(self, actors: list[dict[str, Any]], slots: np.ndarray, rl_step: int, after_reset: bool) -> None:
        options = self._options
        shared = {
            "env_id": [f"{options.prefix}-{slot}" for slot in slots.tolist()],
            "evaluation": options.evaluation,
            "step_every": options.step_every,
            "summarises_traces": False,
        }
        rollouts = [
            as_rollout(**arguments, **shared, rl_step=rl_step, time_axis=1, after_reset=after_reset)
            for arguments in actors
        ]
        for rollout in rollouts:  # only after all have been checked, so that no agent is stored without the others
            store_rollout(self._recorder.run, rollout, options.keep)

    def _read(self, batch: Batch, flags: StepFlags) -> list[_ActorSteps]:
        actors, read = batch.actors(), []
        for actor in actors:
            reward = batch.reward(actor)
            present = batch.presence(actor, reward)
            read.append(_ActorSteps(actor.labels, reward, present, flags.terminated, flags.done & ~flags.terminated))
        if actors[-1].labels:
            _let_agents_end_early(batch, actors, read, flags)
        for actor, steps in zip(actors, read, strict=True):
            self._add_options(batch, actor, steps, actors)
        self._add_functions(batch, read)
        return read

    def _add_options(self, batch: Batch, actor: Actor, steps: _ActorSteps, actors: list[Actor]) -> None:
        """Read the keys that the options name. One that cannot be read leaves the others alone."""
        watch = self._recorder.guard.watch

        def is_for_others(key: str) -> bool:
            holders = [one for one in actors if has(one.after, key) or has(one.before, key)]
            return bool(holders) and all(one is not actor for one in holders)

        for key, how in cast("dict[str, str | None]", self._options.info_keys).items():
            with watch(f"info key {key!r}"):
                if not is_for_others(key):
                    is_input = has(actor.before, key) and not has(actor.after, key)
                    arrays = batch.arrays(key, look_up(actor.before, key)) if is_input else batch.after_step(actor, key)
                    series = {f"info/{name}": values for name, values in entries(arrays).items()}
                    steps.series |= series
                    steps.reductions |= dict.fromkeys(series, how) if how else {}
        for key in self._options.terms or ():
            with watch(f"term {key!r}"):
                if not is_for_others(key):
                    group = f"{key}/" if isinstance(look_up(actor.after, key), Mapping) else ""
                    terms = entries(batch.after_step(actor, key))
                    steps.terms |= {name.removeprefix(group): values for name, values in terms.items()}
        with watch("the summaries"):
            steps.summaries = batch.summarised(actor) if self._options.summaries else {}
            if "action" in steps.summaries and (bounds := _bounds(self._stepped_env, actor, steps.summaries["action"])):
                steps.action_bounds = {"action": bounds}
        for key in self._options.success_keys:
            for path in filter(partial(has, actor.after), (key, f"info/{key}")):
                with watch(f"result {key!r}"):
                    if len(values := entries(batch.after_step(actor, path))) == 1:
                        steps.results[key] = values.popitem()[1]
        for key in self._traced:
            with watch(f"trace {key!r}"):
                if not is_for_others(key):
                    steps.traces |= batch.arrays(key, look_up(actor.before, key))
                    if has(actor.after, key):
                        steps.finals |= batch.arrays(key, look_up(actor.after, key))

    def _add_functions(self, batch: Batch, read: list[_ActorSteps]) -> None:
        """Call `metrics` and `env_attributes`, which are about the environment and not about one agent."""
        watch, function = self._recorder.guard.watch, cast("Any", self._options.env_attributes)
        series: Arrays = {}
        for name, metric in (self._options.metrics or {}).items():
            with watch(f"metric {name!r}"):
                series |= entries(batch.arrays(name, metric(batch.steps)))
        attributes: dict[str, Any] = {}
        with watch("env_attributes"):
            for path, value in leaves("", function and function(batch.steps)):
                attributes |= entries(batch.arrays(path, value)) if getattr(value, "ndim", 0) else {path: value}
        read[0].attributes = attributes
        for steps in read if read[0].labels else read[:1]:  # with no reward of its own, the environment has no series
            steps.series |= series
            steps.reductions |= dict.fromkeys(series, "last")


def _env_of_calling_collector() -> EnvBase | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    is_torchrls = frame is not None and frame.f_globals.get("__name__", "").startswith("torchrl.")
    env = getattr(frame.f_locals.get("self"), "env", None) if frame and is_torchrls else None
    return env if isinstance(env, EnvBase) else None


def _normalisers(env: EnvBase) -> dict[str, float]:
    """One for each key that a `VecNormV2` normalises. That of "observation" needs no name."""
    state: dict[str, float] = {}
    for transform in env.modules():
        if type(transform).__name__ == "VecNormV2" and transform.stateful and transform._count is not None:
            means, scales = (dict(leaves("", one)) for one in (transform.loc, transform.scale))
            for key, count in leaves("", transform._count):
                state |= normaliser_state(count, means[key], scales[key].square(), key if key != "observation" else "")
    return state


def _bounds(env: EnvBase | None, actor: Actor, actions: Any) -> tuple[Any, Any] | None:
    """One actor's. A spec has the batch's shape in front, and that of a group of agents ends with theirs."""
    key = (actor.labels["policy"], "action") if actor.labels else "action"
    spec = None if env is None else env.full_action_spec.get(key, None)
    if spec is None or not hasattr(spec, "low"):
        return None
    index = int(actor.labels["agent"].rpartition("_")[2]) if actor.labels else 0
    low, high = (as_array(side).reshape(-1, *actions.shape[1:]) for side in (spec.low, spec.high))
    return low[index % len(low)], high[index % len(high)]


def _let_agents_end_early(batch: Batch, actors: list[Actor], read: list[_ActorSteps], flags: StepFlags) -> None:
    """Mark where an agent is done before its environment. The environment still steps, and ends, by its own flags."""
    nobody = ~np.any([steps.valid for steps in read], axis=0)
    done = [batch.flag(actor.after, "done", False) & ~flags.done for actor in actors]
    someone_goes_on = np.any([steps.valid & ~flag for steps, flag in zip(read, done, strict=True)], axis=0)
    for steps, flag in zip(read, done, strict=True):
        steps.valid, steps.terminated = steps.valid | nobody, steps.terminated | (flag & someone_goes_on)
