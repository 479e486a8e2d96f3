"""Recording one environment, a step at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.summaries import Bounds
from metrana.recording.channels import REWARD, Channels, term_subject
from metrana.recording.episode_metrics import EpisodeMetric
from metrana.recording.readings import ATTRIBUTES_SUBJECT, Failed, Reading, copied, read_attributes
from metrana.recording.recorder import Recorder
from metrana.recording.summaries import EpisodeSteps, PlainEpisode, bounds_of, copied_parts
from metrana.recording.values import (
    VECTOR_INFO_KEYS,
    as_float,
    as_success,
    entries,
    flatten_results,
    is_absent,
    look_up,
)
from metrana.write.episodes.step_block import Channel
from metrana.write.gathering.events import STEP_WEIGHT, EpisodeEnd, EpisodeStart, Restart

Policies = Mapping[Any, Any] | Callable[[Any], Any] | None
Points = dict[Channel, Any]

_NOT_AGENTS = ("__all__", "__common__")
_NOTHING: Mapping[str, Any] = {}
_ARRAY, _INTS = np.ndarray, (int, np.int64, np.int32)


class EnvironmentRecorder:
    """Records one environment: `reset`, then `step` or `step_agents` for each step, then `end`.

    `env` is what metrics and `env_attributes` are given, so pass the unwrapped one. If `options.watches`,
    call `observe` after the reset and after each step, and `act` before each step. Environments take their slots in
    the order they are made in.

    Attributes:
        length: The current or latest episode's steps so far, and so the next `env_step`.
        running: Whether an episode is open. Steps outside one are ignored.
        whole: Whether that episode has been recorded from its first step.
        spaces: The observation space and the action space, if they are known.
        action_space_of: Gives an agent's action space, if that is known.
        held: By agent, what it has seen and done in this episode, for its summaries.
        plain: Stands in for `held` after `observe_first`, while the values fit. Append an int to its actions, or `act`.
        only_rewards: Whether the options ask nothing else of `step`, so that steps may go into a `RewardShortcut`.
    """

    def __init__(self, recorder: Recorder, env_id: str, *, summarises: bool = True) -> None:
        """With `summarises=False`, the adapter fills `held` itself before `end`."""
        self.env_id = env_id
        self.length = 0
        self.running = False
        self.whole = True
        self.spaces: tuple[Any, Any] = None, None
        self.action_space_of: Callable[[Any], Any] | None = None
        self.held: dict[Any, EpisodeSteps] = {}
        self.plain: PlainEpisode | None = None
        self._example_action: np.ndarray | None = None
        self._bounds: dict[Any, Mapping[str, Bounds]] = {}
        self._room = 0  # of the latest `EpisodeSteps`, which the next will need too
        self._traces, self._summarises = bool(recorder.options.record), summarises and recorder.options.summaries
        self._policies: Policies = None
        self._infos: dict[Any, Any] = {}  # each agent's latest
        self._recorder = recorder
        recorder.environments.add(self)
        self._slot = recorder.add_environments([env_id])
        self._unlabelled = recorder.channels()  # for an environment without agents
        self._agents: dict[Any, Channels] = {}
        self._observed: dict[Any, Points] = {}  # by agent, what it has seen and not yet acted on
        self._acted: Points = {}
        self._opening: EpisodeStart | None = None
        self._info_keys: Any = recorder.options.info_keys
        self._terms: Any = recorder.options.terms
        self._reads_info = bool(self._info_keys or self._terms)
        self._metrics = [EpisodeMetric(recorder, metric) for metric in recorder.metrics]
        self.only_rewards = not (self._reads_info or self._metrics or recorder.options.record)

    def reset(
        self,
        env: Any = None,
        info: Any = None,
        *,
        attributes: Mapping[str, Any] | None = None,
        reading: Reading = None,
        from_step: int = 0,
        start: Mapping[str, Any] | None = None,
    ) -> None:
        """Begin an episode. One still running is abandoned: it keeps its steps and gets no `EPISODE` point.

        Args:
            attributes: The adapter's own, such as a sampled supertype, stored beside those of `env_attributes`.
            reading: What `read_attributes` gave, where the environment is out of reach.
            from_step: How many steps of this episode were missed. If any were, it gets no `EPISODE` point.
            start: What `describe_reset` gave just before this reset.
        """
        recorder = self._recorder
        if recorder.disabled:
            return
        self.report_non_finite()
        self.held, self._infos = {}, {}
        if self.running or from_step:
            recorder.put((Restart([self._slot], from_step),))
        self.length, self.running, self.whole = from_step, True, from_step == 0
        self._agents, self._observed, self._acted, self._opening = {}, {}, {}, None
        for metric in self._metrics:
            metric.clear()
        function = recorder.options.env_attributes
        if function is not None or attributes is not None or start is not None:
            if reading is None and function is not None:
                reading = read_attributes(function, env, info)
            known = {} if isinstance(reading, Failed) else reading or {}
            with recorder.guard.watch("the attributes"):
                known = {**copied(attributes), **known} if attributes else known
            self._opening = EpisodeStart(
                np.array([self._slot]), {path: [value] for path, value in known.items()}, [start]
            )
            if isinstance(reading, Failed):
                recorder.guard.report(ATTRIBUTES_SUBJECT, reading.error)

    def observe_first(self, observation: Any) -> None:
        """`observe` after a reset, for a single agent whose calls of `act` and `observe` will take turns."""
        is_numbers = type(observation) is _ARRAY and observation.dtype.kind in "biuf" and observation.size
        if not (is_numbers and self.running and self.whole and self._summarises and not self._traces):
            self.observe(observation)
            return
        if self._example_action is None:
            self._example_action = np.empty(getattr(self.spaces[1], "shape", None) or (), np.float32)
        self.plain = PlainEpisode(observation, self._bounds_of(None).get("action"), self._example_action)

    def observe(self, observation: Any, agent: Any = None, policies: Policies = None) -> None:
        """Note what the next action will be chosen from, or what the last step returned."""
        if (plain := self.plain) is not None:
            if type(observation) is _ARRAY and observation.dtype is plain.dtype and observation.shape == plain.shape:
                observations = plain.observations
                if len(observations.values) > observations.room:
                    plain.fold()
                observations.values.append(observation.tobytes())
                return
            self._leave_plain(has_acted=True)
        if self.running and agent not in _NOT_AGENTS:
            if self._summarises:
                held = self.held.get(agent)
                held = self._begin_held(agent, policies) if held is None else held
                is_array = type(observation) is _ARRAY
                held.seen = observation.copy() if is_array else copied_parts("observation", observation, self.spaces[0])
            if self._traces:
                channels = self._unlabelled if agent is None else self._channels(agent, policies)
                self._observed[agent] = channels.traces("observation", observation, self.spaces[0])

    def act(self, action: Any, agent: Any = None, policies: Policies = None) -> None:
        """Note an action of the coming step. With it goes the observation that it was chosen from."""
        if self.plain is not None:
            if (kind := type(action)) is _ARRAY or kind in _INTS:
                self.plain.actions.values.append(action.copy() if kind is _ARRAY else action)
                return
            self._leave_plain(has_acted=False)
        if self.running and action is not None:
            if self._summarises:
                held = self.held.get(agent)
                held = self._begin_held(agent, policies) if held is None else held
                if (kind := type(action)) is _ARRAY:
                    made = action.copy()
                else:
                    made = action if kind in _INTS else copied_parts("action", action, self.spaces[1])
                held.pairs.append((held.seen, made))
                held.seen = _NOTHING
                if len(held.pairs) > held.room:
                    held.sort_pairs()
                    self._room = held.room
            if self._traces:
                channels = self._unlabelled if agent is None else self._channels(agent, policies)
                self._acted |= self._observed.pop(agent, {}) | channels.traces("action", action, self.spaces[1])

    def report_non_finite(self) -> None:
        self._leave_plain(has_acted=False)
        for held in self.held.values() if self.running else ():
            self._recorder.put_open_aggregates(np.array([self._slot]), held.so_far())

    def step(self, env: Any, reward: Any, info: Any = None, *, readings: Mapping[str, Any] | None = None) -> None:
        """Record a single-agent step, while `env` is as that step left it.

        `readings` gives the metrics' values by name, where they were taken elsewhere; `env` is then not used.
        """
        if not self.running:
            return
        self._infos[None] = info
        if self.only_rewards and self._opening is None and isinstance(reward, float):
            self.length += 1  # the common case, in as few calls as can be
            recorder = self._recorder
            recorder.put(((self._slot, recorder.rl_step, time_ns() // 1_000_000, {self._unlabelled.reward: reward}),))
        else:
            points: Points = {}
            self._read(points, self._unlabelled, reward, info)
            self._put(points, env, readings)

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
        points: Points = {}
        self._infos.update(infos or ())
        self._policies = policies
        infos = infos if infos and self._reads_info else {}
        for agent in {**rewards, **infos} if infos else rewards:
            if agent not in _NOT_AGENTS:
                self._read(points, self._channels(agent, policies), rewards.get(agent), infos.get(agent))
        self._put(points, env, readings)

    def end(
        self, truncated: bool = False, *, results: Points | None = None, infos: Mapping[Any, Any] | None = None
    ) -> EpisodeEnd | None:
        """End the episode after its last step. `results` are further `EPISODE` points.

        `infos` has the agents' last, where those have not been given to `step_agents`.
        """
        if not self.running:
            return None
        recorder, results = self._recorder, results or {}
        self._infos.update(infos or ())
        self._read_success(results)
        for metric in self._metrics if self.whole else ():
            results |= metric.end()
        final: Points = {}
        for observed in self._observed.values():
            final |= observed
        ending = EpisodeEnd(self._slot, bool(truncated), recorder.rl_step, time_ns() // 1_000_000, results, final)
        if not self.whole:
            self.report_non_finite()
        held = [] if self.plain is None else self.plain.end()
        for agent in self.held.values() if self.whole else ():
            agent.sort_pairs()
            held += agent.values()
        ending.held, self.held, self.plain = held, {}, None
        self.running = False
        recorder.put((ending,), STEP_WEIGHT + (_weight(final) if final else 0) + sum(steps.weight for steps in held))
        return ending

    def abandon(self) -> None:
        """Drop the episode without beginning another, as when some of its steps could not be seen."""
        if self.running:
            self.report_non_finite()
            self.running = False
            self._recorder.put((Restart([self._slot]),))

    def reward_channels(self, agents: Iterable[Any], policies: Policies) -> list[Channel]:
        """The agents' channels for a `RewardShortcut` of this episode. Keys such as "__all__" are left out."""
        self._policies = policies
        return [self._channels(agent, policies).reward for agent in agents if agent not in _NOT_AGENTS]

    def shortcut_room(self) -> int:
        """How many of a single agent's next steps may go into a `RewardShortcut`, and their values into `plain`."""
        if not (self.running and self.only_rewards) or self._opening is not None or self._recorder.disabled:
            return 0
        if self.plain is None:
            return 0 if self._summarises else sys.maxsize
        return self.plain.observations.room - len(self.plain.observations.values)

    def _leave_plain(self, *, has_acted: bool) -> None:
        plain, self.plain = self.plain, None
        if plain is not None:
            self._recorder.shortcut.room = 0
            plain.move_to(self._begin_held(None, None), has_acted=has_acted)

    def _bounds_of(self, agent: Any) -> Mapping[str, Bounds]:
        if agent not in self._bounds:
            self._bounds[agent] = {}
            with contextlib.suppress(LookupError, NotImplementedError, AttributeError):  # it has none for this agent
                self._bounds[agent] = bounds_of(self.action_space_of(agent) if self.action_space_of else self.spaces[1])
        return self._bounds[agent]

    def _begin_held(self, agent: Any, policies: Policies) -> EpisodeSteps:
        labels = () if agent is None else self._channels(agent, policies).labels
        held = self.held[agent] = EpisodeSteps(labels, self._bounds_of(agent), self._room)
        return held

    def _read_success(self, results: Points) -> None:
        for agent, info in self._infos.items():
            for key in self._recorder.success_keys if info and isinstance(info, Mapping) else ():
                if key in info and (value := as_success(info[key])) is not None:
                    is_shared = agent is None or agent in _NOT_AGENTS
                    channels = self._unlabelled if is_shared else self._channels(agent, self._policies)
                    results.setdefault(channels.result(key), value)

    def _channels(self, agent: Any, policies: Policies) -> Channels:
        if agent not in self._agents:
            labels = {"agent": str(agent)}
            try:
                policy = policies(agent) if callable(policies) else (policies or {}).get(agent)
                if policy is not None:
                    labels["policy"] = str(policy)
            except Exception as error:
                self._recorder.guard.report("the policy label", error)
            self._agents[agent] = self._recorder.channels(labels)
        return self._agents[agent]

    def _put(self, points: Points, env: Any, readings: Mapping[str, Any] | None) -> None:
        recorder = self._recorder
        try:
            for episode_metric in self._metrics:
                metric = episode_metric.metric
                points |= episode_metric.add(metric.read(env) if readings is None else readings.get(metric.name))
        finally:  # under `strict` too, the step was taken
            self.length += 1
            weight = STEP_WEIGHT + 8 * len(points)
            if self._acted:
                points, weight, self._acted = points | self._acted, weight + _weight(self._acted), {}
            events: Any = ((self._slot, recorder.rl_step, time_ns() // 1_000_000, points),)
            if self._opening is not None:
                events, self._opening = (*events, self._opening), None
            recorder.put(events, weight)

    def _read(self, points: Points, channels: Channels, reward: Any, info: Any) -> None:
        recorder = self._recorder
        try:
            if reward is not None:
                points[channels.reward] = float(reward) if isinstance(reward, float) else as_float(reward)
        except Exception as error:
            self._withhold_result(points, channels, REWARD, [error])
        try:
            if self._reads_info and isinstance(info, Mapping):
                self._read_info(points, channels, info)
        except Exception as error:
            recorder.guard.report("the info", error)
        for channel in channels.terms.values() if reward is not None else ():
            points.setdefault(channel, 0.0)

    def _read_info(self, points: Points, channels: Channels, info: Mapping[Any, Any]) -> None:
        recorder = self._recorder
        if self._info_keys is True:
            try:
                numbers = flatten_results(
                    {key: value for key, value in info.items() if key not in VECTOR_INFO_KEYS}, "info"
                )
                points.update((channels.series(name), number) for name, number in numbers.items())
            except Exception as error:  # the terms must still be read
                recorder.guard.report("the info", error)
        for key, how in () if self._info_keys is True else self._info_keys.items():
            if not is_absent(value := look_up(info, key)):
                recorder.unseen_info_keys.discard(key)
                subject, faults = f"info key {key!r}", list[Exception]()
                for name, number in entries(f"info/{key}", value, faults).items():
                    points[channels.series(name, how, subject)] = number
                self._withhold_result(points, channels, subject, faults)
        for key in self._terms:
            if not is_absent(value := look_up(info, key)):
                recorder.unseen_terms.discard(key)
                for name, number in entries(key, value, faults := []).items():
                    points[channels.term(key, name)] = number
                self._withhold_result(points, channels, term_subject(key), faults)

    def _withhold_result(self, points: Points, channels: Channels, subject: str, faults: list[Exception]) -> None:
        """A sum that lacks a step would be a wrong number, so after a fault the episode gets none for `subject`."""
        for fault in faults:
            points[channels.fault(subject)] = 1.0
            self._recorder.guard.report(subject, fault)


def _weight(traces: Points) -> int:
    """About how many 8-byte values these arrays take, with their headers."""
    return sum(16 + array.nbytes // 8 for array in traces.values())
