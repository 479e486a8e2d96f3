"""Storing the `Rollout` objects of Phantom's `rollout` helper."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.recording import EnvironmentRecorder, Recorder
from metrana.recording.options import RecordingKeywords, RecordingOptions, checked_run, whole_number
from metrana.recording.readings import MetricReader
from metrana.recording.values import entries
from metrana.write.control import control_of

from ._attributes import rollout_attributes
from ._loop import checked_policies

_FIELDS = ("rollout_id", "repeat_id", "env_config", "rollout_params", "steps", "metrics")


def export_rollouts(
    rollouts: Iterable[Any],
    run: Run,
    rl_step: int = 0,
    *,
    policies: Mapping[Any, str] | None = None,
    **options: Unpack[RecordingKeywords],
) -> list[str]:
    """Store each rollout as an evaluation environment of one episode, with its parameters as attributes.

    Args:
        rollouts: What `phantom.utils.rllib.rollout` returns. They are read one at a time.
        run: The run to write to, which stays open.
        rl_step: Where they stand in training: usually the checkpoint's iteration.
        policies: Agent ids to the names for their `policy` label.
        **options: The recording options, which `RecordingKeywords` lists, except `evaluation`. `env_prefix` is by
            default "rollout", and `env_attributes` is given the rollout and an empty `info`. `metrics` are those that
            `rollout` was given. The values come from the rollouts with or without them; they add the `agent` labels
            and descriptions, and tell a reduced array from a list of steps.

    Returns:
        The environments' ids: `rollout-<rollout_id>`, followed by `.2`, `.3` and so on where the run has that one.

    Examples:
        >>> from metrana.integrations.phantom import export_rollouts
        >>> from types import SimpleNamespace as Record  # in place of what Phantom's rollout() returns
        >>> step = Record(rewards={"SHOP": 1.5}, infos={}, terminations={"__all__": True}, truncations={})
        >>> rollout = Record(rollout_id=0, repeat_id=0, env_config={}, rollout_params={}, steps=[step], metrics={})
        >>> with metrana.init("sweep") as run:
        ...     export_rollouts([rollout], run, rl_step=100)
        ['rollout-0']
    """
    if not isinstance(rollouts, Iterable) and hasattr(rollouts, "steps"):
        rollouts = [rollouts]
    if not isinstance(rollouts, Iterable):
        raise MetranaValidationError(f"rollouts must be an iterable of Phantom rollouts, not {rollouts!r}.")
    rl_step = whole_number("rl_step", rl_step, least=0)
    policies = checked_policies(policies)
    given = RecordingOptions.of("export_rollouts", options, refused={"evaluation": "Rollouts are always evaluation."})
    metrics, prefix = given.metrics or {}, given.env_prefix or "rollout"
    given = dataclasses.replace(given, metrics=None, evaluation=True, env_prefix=prefix)
    recorder = Recorder(checked_run(run), given, rl_step=rl_step)
    env_ids = []
    for position, rollout in enumerate(rollouts):
        if missing := [field for field in _FIELDS if not hasattr(rollout, field)]:
            raise MetranaValidationError(
                f"Item {position} of rollouts is no Phantom rollout: a {type(rollout).__name__} has no {missing[0]}."
            )
        if not recorder.disabled:
            with recorder.guard.watch("a rollout"):
                env_ids.append(_export(recorder, rollout, metrics, policies))
    if env_ids:
        recorder.warn_of_unseen_names()
    elif not recorder.disabled:
        recorder.guard.warn("idle", "export_rollouts() stored nothing. A generator of rollouts can be read only once.")
    with recorder.guard.watch("to the run"):
        recorder.stop()
        control_of(run).secure()
    return env_ids


def _export(recorder: Recorder, rollout: Any, metrics: Mapping[str, Any], policies: Mapping[Any, str]) -> str:
    recorder.forget_environments(first_slot=rollout.rollout_id)
    episode = EnvironmentRecorder(recorder, _unused_id(recorder, rollout.rollout_id))
    episode.reset(rollout, attributes=rollout_attributes(rollout))
    truncated = True
    for step in rollout.steps:
        if recorder.options.watches:  # a rollout's step holds the observations that its actions were chosen from
            for agent, action in step.actions.items():
                episode.observe(step.observations.get(agent), agent, policies)
                episode.act(action, agent, policies)
        episode.step_agents(None, step.rewards, step.infos, policies)
        truncated = not step.terminations.get("__all__")
        if not truncated or step.truncations.get("__all__"):
            break  # Phantom steps on to `num_steps`, and may repeat the last rewards all the way.
    episode.end(truncated)
    where: dict[str, Any] = {"rl_step": recorder.rl_step, "episode": 0, "env_id": episode.env_id, "evaluation": True}
    for name, value in rollout.metrics.items():
        with recorder.guard.watch(f"metric {name!r}"):
            RecordingOptions(metrics={name: id})  # Refuses the names of the series above.
            metric = metrics.get(name)
            reader = MetricReader(name, metric, evaluation=True)
            if not _is_each_step(value, len(rollout.steps), metric):
                for entry, number in _numbers(recorder, reader, value).items():
                    recorder.run.log_rl_episode(entry, number, labels=reader.labels, **where)
            elif rollout.rollout_id % recorder.options.step_every == 0:
                _log_steps(recorder, reader, value[: episode.length], where)
    return episode.env_id


def _unused_id(recorder: Recorder, rollout_id: int) -> str:
    first = f"{recorder.options.prefix}-{rollout_id}"
    ids = itertools.chain([first], (f"{first}.{number}" for number in itertools.count(2)))
    return next(env_id for env_id in ids if recorder.stored_positions([env_id])[0][0] is None)


def _is_each_step(value: Any, steps: int, metric: Any) -> bool:
    """Whether Phantom left a metric's values unreduced."""
    if (action := getattr(metric, "eval_reduce_action", None)) is not None:
        return bool(action == "none")
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_sequence and len(value) == steps


def _log_steps(recorder: Recorder, reader: MetricReader, values: Sequence[Any], where: dict[str, Any]) -> None:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for env_step, value in enumerate(values):
        for entry, number in _numbers(recorder, reader, value).items():
            series[entry][env_step] = number
    for entry, points in series.items():
        recorder.run.log_rl_environment_step(
            entry, [*points.values()], env_step=[*points], labels=reader.labels, **where
        )


def _numbers(recorder: Recorder, reader: MetricReader, value: Any) -> dict[str, float]:
    faults: list[Exception] = []
    numbers = entries(reader.name, value, faults)
    for entry in numbers:
        recorder.describe(entry, reader)
    for fault in faults:
        recorder.guard.report(reader.subject, fault)
    return numbers
