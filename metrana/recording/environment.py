"""Recording one environment, a step at a time."""

from collections.abc import Callable, Mapping
from typing import Any

from metrana.recording.attributes import AttributeLog, read_attributes
from metrana.recording.episode_metrics import EpisodeMetric
from metrana.recording.infos import FOLDS, PLUMBING, look_up
from metrana.recording.metric_reading import Failed
from metrana.recording.recorder import Labels, Recorder
from metrana.recording.values import as_float, entries, flatten_results, is_absent, leaves

Policies = Mapping[Any, Any] | Callable[[Any], Any] | None


class _Actor:
    """An episode's running totals for one agent, or for an environment that has no agents."""

    __slots__ = ("infos", "labels", "reward", "spoiled")

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.reward: float | None = None
        self.infos: dict[str, tuple[str, str, float, int]] = {}  # series: key, reduction, value so far, count
        self.spoiled: set[str | None] = set()  # the info keys, or None for the reward, that lack a step


class EnvironmentRecorder:
    """Records one environment: `reset`, then `step` or `step_agents` for each step, then `end`.

    `env` is what metrics and `env_attributes` are given, so pass the unwrapped one. Episodes are numbered on from the
    run's latest for `env_id`, which is read at the first `reset`. After a rewind, make a new recorder.

    Attributes:
        episode: The current or latest episode's number; None before the first.
        length: That episode's steps so far, and so the next `env_step`.
        running: Whether an episode is open. Steps outside one are ignored.
        whole: Whether that episode has been recorded from its first step.
    """

    def __init__(self, recorder: Recorder, env_id: str, slot: int = 0) -> None:
        self.env_id = env_id
        self.episode: int | None = None
        self.length = 0
        self.running = False
        self._recorder = recorder
        self._slot = slot
        self._keep = True
        self.whole = True
        self._actors: dict[Any, _Actor] = {}
        self._attributes = AttributeLog(recorder)
        self._info_keys: Any = recorder.options.info_keys
        self._metrics = [EpisodeMetric(recorder, metric, env_id) for metric in recorder.metrics]

    def reset(
        self,
        env: Any = None,
        info: Any = None,
        *,
        attributes: Mapping[str, Any] | None = None,
        reading: Mapping[str, Any] | Failed | None = None,
        from_step: int = 0,
    ) -> None:
        """Begin an episode. One still running is abandoned: it keeps its steps and gets no `EPISODE` point.

        Args:
            attributes: The adapter's own, such as a sampled supertype, stored beside those of `env_attributes`.
            reading: What `read_attributes` gave, where the environment is out of reach.
            from_step: How many steps of this episode were missed. If any were, it gets no `EPISODE` point.
        """
        recorder = self._recorder
        if recorder.disabled:
            return
        if self.episode is None:
            self.episode = recorder.stored_position(self.env_id)[1]
        elif self.length or not self.running:  # a reset that no step followed uses up no number
            self.episode += 1
        self.length, self.running, self._actors = from_step, True, {}
        self.whole = from_step == 0
        self._keep = (self.episode + self._slot) % recorder.options.step_every == 0
        for metric in self._metrics:
            metric.clear()
        if reading is None and recorder.options.env_attributes is not None:
            reading = read_attributes(recorder.options.env_attributes, env, info)
        current = dict(leaves("", attributes)) if attributes else {}
        self._attributes.update(self.env_id, self.episode, current, reading)

    def step(self, env: Any, reward: Any, info: Any = None, *, readings: Mapping[str, Any] | None = None) -> None:
        """Record a single-agent step, while `env` is as that step left it.

        `readings` gives the metrics' values by name, where they were taken elsewhere; `env` is then not used.
        """
        if self.running:
            self.length += 1
            self._record(self._actors.get(None) or self._actors.setdefault(None, _Actor(None)), reward, info)
            if self._metrics:
                self._record_metrics(env, readings)

    def step_agents(
        self,
        env: Any,
        rewards: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        policies: Policies = None,
        *,
        readings: Mapping[str, Any] | None = None,
    ) -> None:
        """Record one tick of a multi-agent environment's clock, even one in which nobody acted.

        An agent that is missing from `rewards`, or has None there, gets a gap. `policies`, a mapping or a function,
        is asked once an episode for each agent's `policy` label; None leaves the label out.
        """
        if not self.running:
            return
        self.length += 1
        infos = infos if infos and self._info_keys else {}
        for agent in {**rewards, **infos} if infos else rewards:
            if agent not in ("__all__", "__common__"):
                actor = self._actors.get(agent) or self._add_agent(agent, policies)
                self._record(actor, rewards.get(agent), infos.get(agent))
        if self._metrics:
            self._record_metrics(env, readings)

    def end(self, truncated: bool = False, *, values: Mapping[str, Any] | None = None) -> None:
        """End the episode after its last step. `values` are further `EPISODE` points, by name."""
        was_running, self.running = self.running, False
        if not (was_running and self.whole) or self.episode is None:
            return
        recorder, env_id, episode = self._recorder, self.env_id, self.episode
        for actor in self._actors.values():
            if actor.reward is not None and None not in actor.spoiled:
                recorder.log_episode("episode_reward", actor.reward, env_id, episode, actor.labels)
            for name, (key, reduction, value, count) in actor.infos.items():
                if key not in actor.spoiled:
                    reduced = value / count if reduction == "mean" else value
                    recorder.log_episode(name, reduced, env_id, episode, actor.labels)
        recorder.log_episode("episode_length", self.length, env_id, episode)
        recorder.log_episode("episode_truncated", float(bool(truncated)), env_id, episode)
        for name, value in (values or {}).items():
            for entry, number in self._entries(name, value, f"series {name!r}")[0].items():
                recorder.log_episode(entry, number, env_id, episode)
        for metric in self._metrics:
            metric.end(episode)

    def abandon(self) -> None:
        """Drop the episode without beginning another, as when some of its steps could not be seen."""
        self.running = False

    @property
    def total_reward(self) -> float:
        """The sum of the episode's rewards so far, over all agents."""
        return sum(actor.reward or 0.0 for actor in self._actors.values())

    def _add_agent(self, agent: Any, policies: Policies) -> _Actor:
        labels = {"agent": str(agent)}
        with self._recorder.guard.watch("the policy label"):
            policy = policies(agent) if callable(policies) else (policies or {}).get(agent)
            if policy is not None:
                labels["policy"] = str(policy)
        return self._actors.setdefault(agent, _Actor(labels))

    def _record(self, actor: _Actor, reward: Any, info: Any) -> None:
        if reward is not None:
            try:
                reward = reward if type(reward) is float else as_float(reward)
            except Exception as error:
                actor.spoiled.add(None)
                self._recorder.guard.report("the reward", error)
            else:
                actor.reward = reward if actor.reward is None else actor.reward + reward
                if self._keep:
                    self._recorder.log_step("reward", reward, self.env_id, self.episode, self.length - 1, actor.labels)
        if self._info_keys and isinstance(info, Mapping):
            try:
                self._record_info(actor, info)
            except Exception as error:
                self._recorder.guard.report("the info", error)

    def _record_info(self, actor: _Actor, info: Mapping[Any, Any]) -> None:
        if self._info_keys is True:
            if self._keep:
                own = {key: value for key, value in info.items() if key not in PLUMBING}
                self._log_steps(flatten_results(own, "info"), actor.labels)
            return
        for key, reduction in self._info_keys.items():
            value = look_up(info, key)
            if is_absent(value):
                continue
            self._recorder.unseen_info_keys.discard(key)
            numbers, whole = self._entries(f"info/{key}", value, f"info key {key!r}")
            if not whole:
                actor.spoiled.add(key)
            if self._keep:
                self._log_steps(numbers, actor.labels)
            if reduction:
                for name, number in numbers.items():
                    _, _, so_far, count = actor.infos.get(name, (key, reduction, number, 0))
                    folded = FOLDS[reduction](so_far, number) if count else number
                    actor.infos[name] = (key, reduction, folded, count + 1)

    def _log_steps(self, numbers: Mapping[str, float], labels: Labels) -> None:
        for name, number in numbers.items():
            self._recorder.log_step(name, number, self.env_id, self.episode, self.length - 1, labels)

    def _entries(self, name: str, value: Any, subject: str) -> tuple[dict[str, float], bool]:
        """A value's numbers, and whether they are all of it."""
        faults: list[Exception] = []
        numbers = entries(name, value, faults)
        for fault in faults:
            self._recorder.guard.report(subject, fault)
        return numbers, not faults

    def _record_metrics(self, env: Any, readings: Mapping[str, Any] | None) -> None:
        assert self.episode is not None
        for tracked in self._metrics:
            value = tracked.metric.read(env) if readings is None else readings.get(tracked.metric.name)
            tracked.add(value, self.episode, self.length - 1, self._keep)
