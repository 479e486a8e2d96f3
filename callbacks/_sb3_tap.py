"""Watching a Stable-Baselines3 `VecEnv` from beneath its `VecNormalize`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from time import time
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from metrana.model.summaries import Bounds
from metrana.recording import Recorder
from metrana.recording.batches import as_batched_info, shares, split
from metrana.recording.probe import LocalProbes, Probe, ProbeReading, ProbeRequest, ReadProbes, probe_workers
from metrana.recording.readings import Failed, read_batched_attributes
from metrana.recording.summaries import EpisodeSteps, bounds_of, copied_parts
from metrana.recording.values import as_array, as_float, snapshot
from metrana.write.gathering.shortcut import NO_SHORTCUT, RewardShortcut

_TAP = "_metrana_tap"
_MOST_TAPED_BYTES = 1 << 20  # a longer tape is shared out less often, and takes more memory
_MOST_TAPED_STEPS = 256
_ARRAY = np.ndarray
_NOTHING: Mapping[str, Any] = {}
# Not in the tap itself, which is pickled with its environment.
_CLOSE_LISTENERS: "weakref.WeakKeyDictionary[Tap, Callable[[], Callable[[], None] | None]]" = (
    weakref.WeakKeyDictionary()
)


class Episode:
    """An episode that the tap saw begin."""

    __slots__ = ("attributes", "held", "reward", "start", "steps")

    def __init__(self, attributes: Any = None, start: Any = None) -> None:
        self.attributes, self.start = attributes, start
        self.steps, self.reward = 0, 0.0
        self.held: EpisodeSteps | None = None


# One environment's part in a step of the vector: its episode, env step, reward, done, info and metrics' readings.
# Last, if anything is traced: the observation before the step, the action, and the observation that ended the episode.
Step = tuple[Episode | None, int, float, bool, Mapping[str, Any], Mapping[str, Any], tuple[Any, Any, Any] | None]


class Tap:
    """Sees every step and reset of a `VecEnv`, by whomever, and changes nothing that they return.

    A callback alone sees only training's steps, with normalised rewards. It would not notice an evaluation on the same
    environment, or a reset between two calls of `learn`, and would join the halves of two episodes. A
    `VecEnvWrapper` would miss those too, since others hold the `VecEnv` itself. So this replaces its methods.

    Attributes:
        steps: The steps that led to the model's last two values of `num_timesteps`, by that value. Training takes them.
        shortcut: While this has room, a step that ends no episode is only put in `held`, and training appends it.
    """

    def __init__(self, venv: Any, fresh: Sequence[bool]) -> None:
        self._venv, self._step_wait, self._reset = venv, venv.step_wait, venv.reset
        self._step_async: Any = None  # replaced only for traces and summaries
        self._observations: Any = None  # the latest, while they are traced or summarised
        self._is_tracing = False
        self._tape: list[tuple[Any, Any]] | None = None  # observations and actions that no episode has been given yet
        self._tape_room = 0
        self._bounds: Mapping[str, Bounds] = {}
        self._actions: Any = None
        self._size = len(fresh)
        self._episodes = [Episode() if is_fresh else None for is_fresh in fresh]
        # It is told which environments have just been reset.
        self._read_probes: Callable[[Sequence[bool]], Sequence[ProbeReading]] | None = None
        self._model: Any = None  # a weak reference, while a model learns
        self._probes: Sequence[tuple[int, Probe]] = ()  # of a `DummyVecEnv`, which rounds rewards to float32
        self._reads_each_step = False
        self.steps: dict[int, list[Step]] = {}
        self.fault: Exception | None = None
        self.shortcut = NO_SHORTCUT
        self.held: list[float] | None = None  # the time, then the rewards
        self._shortcut_began_at = 0  # in the model's timesteps
        venv.step_wait, venv.reset = self.step_wait, self.reset
        base = venv.unwrapped  # the user may hold any layer, and each passes `close` down to this one
        self._close, base.close = base.close, self.close
        setattr(venv, _TAP, self)

    @classmethod
    def of(cls, model: Any, was_reset: bool) -> "Tap":
        """The tap on a model's environment. It stays there, to follow the episodes between calls of `learn`."""
        normalize = model.get_vec_normalize_env()
        venv = model.get_env() if normalize is None else normalize.venv
        tap = vars(venv).get(_TAP) or cls(venv, _at_episode_start(model, venv, was_reset))
        tap._model = weakref.ref(model)
        tap.leave_shortcut()
        tap.steps.clear()
        return tap

    def start_reading(self, recorder: Recorder) -> None:
        """Take that recorder's metrics, attributes and traces from now on."""
        base, options = self._venv.unwrapped, recorder.options
        wanted = bool(recorder.metrics) or options.env_attributes is not None
        self._is_tracing, self._tape = bool(options.record), [] if options.summaries else None
        self._bounds = bounds_of(self._venv.action_space)
        if options.watches:
            model = self._model()
            normalize = model.get_vec_normalize_env()
            self._observations = snapshot(model._last_obs if normalize is None else normalize.get_original_obs())
            size = sum(part.nbytes for part in copied_parts("observation", self._observations).values())
            self._tape_room = min(_MOST_TAPED_STEPS, _MOST_TAPED_BYTES // max(size, 1))
            if self._step_async is None:
                self._step_async, self._venv.step_async = self._venv.step_async, self.step_async
        self._reads_each_step = bool(recorder.metrics)
        if isinstance(base, DummyVecEnv) or ((wanted or options.replays) and isinstance(base, SubprocVecEnv)):
            collect = _probe(base, ProbeRequest(recorder.metrics, options.env_attributes, options.replays))
            self._read_probes = lambda _: collect()
            self._probes = tuple(enumerate(collect)) if isinstance(collect, LocalProbes) else ()
        elif wanted:
            self._read_probes = _WholeVector(base, recorder).read
        self._read_attributes()

    def stop_reading(self) -> None:
        """Only count steps from now on, and run none of the user's code."""
        self.leave_shortcut()
        self._share_tape()
        self._tape, self._is_tracing = None, False
        base, had_probes = self._venv.unwrapped, self._read_probes is not None
        self._read_probes = self._model = self._observations = None
        if had_probes and isinstance(base, DummyVecEnv | SubprocVecEnv) and not getattr(base, "closed", False):
            _probe(base, ProbeRequest())

    def open_episodes(self) -> list[Episode | None]:
        """Each environment's, with all that it has seen and done so far."""
        self._share_tape()
        latest = copied_parts("observation", self._observations) if self._tape is not None else {}
        for slot, episode in enumerate(self._episodes) if latest else ():
            if episode is not None:
                self._held_by(episode).seen = {name: part[slot] for name, part in latest.items()}
        return self._episodes

    def is_at(self, slot: int, episode: Episode | None, env_step: int) -> bool:
        return episode is not None and episode is self._episodes[slot] and episode.steps == env_step

    def enter_shortcut(self, shortcut: RewardShortcut, num_timesteps: int) -> None:
        self.shortcut, self._shortcut_began_at = shortcut, num_timesteps

    def leave_shortcut(self) -> None:
        """Count the shortcut's steps in their episodes. A step still in `held` is moved to `steps`."""
        shortcut, held, self.shortcut, self.held = self.shortcut, self.held, NO_SHORTCUT, None
        shortcut.room = 0
        calls, size = shortcut.calls, self._size
        for slot, episode in enumerate(self._episodes) if calls else ():
            assert episode is not None
            episode.steps, episode.reward = episode.steps + calls, sum(shortcut.rewards_at(slot), episode.reward)
        if held is not None:
            steps = self._advance(held[1:], [False] * size, [_NOTHING] * size, None, None)
            self.steps[self._shortcut_began_at + (calls + 1) * size] = steps

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self.leave_shortcut()
        self._share_tape()
        result = self._reset(*args, **kwargs)
        self._episodes[:] = [Episode() for _ in self._episodes]
        if self._observations is not None:
            self._observations = snapshot(result)
        try:
            self._read_attributes()
        except Exception as error:
            self.fault = error
        return result

    def close(self, *args: Any, **kwargs: Any) -> Any:
        listener = _CLOSE_LISTENERS.pop(self, lambda: None)()
        if listener is not None:
            listener()
        return self._close(*args, **kwargs)

    def before_close(self, method: Callable[[], None]) -> None:
        """Have this bound method called when the environment is closed, in place of any earlier one."""
        _CLOSE_LISTENERS[self] = weakref.WeakMethod(method)

    def step_async(self, actions: Any) -> None:
        self._actions = actions.copy() if type(actions) is _ARRAY else snapshot(actions)
        self._step_async(actions)

    def step_wait(self) -> Any:
        # This runs between the policy's calls, with a cold processor cache, where every Python call shows.
        if self.held is not None:
            self.leave_shortcut()
        result = self._step_wait()
        try:
            rewards, ended = result[1], result[2]
            rewards = (rewards if type(rewards) is _ARRAY else as_array(rewards)).tolist()
            ended = (ended if type(ended) is _ARRAY else as_array(ended)).tolist()
            for slot, probe in self._probes:
                # Any difference other than the rounding is a wrapper's work, and stands.
                if probe.reward != rewards[slot] and np.float32(probe.reward) == rewards[slot]:
                    rewards[slot] = as_float(probe.reward)
            before = self._observations
            if before is not None:
                self._observations = result[0].copy() if type(result[0]) is _ARRAY else snapshot(result[0])
                if (tape := self._tape) is not None:
                    tape.append((before, self._actions))
                    if True in ended or len(tape) > self._tape_room:
                        self._share_tape()
            if self.shortcut.room and True not in ended and type(rewards[-1]) is float and len(rewards) == self._size:
                self.held = [time(), *rewards]
            else:
                self._note_step(before, rewards, ended, result[3])
        except Exception as error:
            self.leave_shortcut()
            self.fault = error
            self._episodes[:] = [None] * len(self._episodes)
        return result

    def _note_step(self, observations: Any, rewards: list[float], ended: list[bool], infos: Any) -> None:
        if self.shortcut is not NO_SHORTCUT:
            self.leave_shortcut()
        probed = self._read_probes(ended) if self._read_probes and (self._reads_each_step or True in ended) else None
        traced = self._trace(observations, ended, infos) if self._is_tracing and observations is not None else None
        steps = self._advance(rewards, ended, infos, probed, traced)
        if self._model and (model := self._model()) is not None:
            self.steps[model.num_timesteps + len(steps)] = steps
            while len(self.steps) > 2:
                del self.steps[next(iter(self.steps))]

    def _advance(
        self, rewards: list[float], ended: list[bool], infos: Any, probed: Sequence[ProbeReading] | None, traced: Any
    ) -> list[Step]:
        episodes, steps = self._episodes, []
        for slot, reward in enumerate(rewards):
            episode, readings = episodes[slot], probed[slot].readings if probed else _NOTHING
            env_step = episode.steps if episode else 0
            steps.append((episode, env_step, reward, ended[slot], infos[slot], readings, traced and traced[slot]))
            if episode:
                episode.steps, episode.reward = env_step + 1, episode.reward + reward
            if ended[slot]:
                episodes[slot] = Episode(probed[slot].attributes, probed[slot].start) if probed else Episode()
        return steps

    def _read_attributes(self) -> None:
        """Read the attributes of the episodes that have yet to take a step."""
        fresh = {slot: episode for slot, episode in enumerate(self._episodes) if episode and not episode.steps}
        if self._read_probes:
            probed = self._read_probes([slot in fresh for slot in range(len(self._episodes))])
            for slot, episode in fresh.items():
                episode.attributes, episode.start = probed[slot].attributes, probed[slot].start

    def _share_tape(self) -> None:
        """Give each episode its own environment's steps."""
        if not self._tape:
            return
        taped, self._tape = self._tape, []
        for root, batches in zip(("observation", "action"), zip(*taped, strict=True), strict=True):
            if set(map(type, batches)) == {_ARRAY}:
                by_name: Mapping[str, Sequence[Any]] = {root: batches}
            else:
                each = [copied_parts(root, batch) for batch in batches]
                by_name = {name: [parts[name] for parts in each] for name in each[0]}
            for name, parts in by_name.items():
                steps = np.array(parts)
                for slot, episode in enumerate(self._episodes) if steps.shape[1:2] == (self._size,) else ():
                    if episode is not None:
                        self._held_by(episode).extend(name, steps[:, slot])

    def _held_by(self, episode: Episode) -> EpisodeSteps:
        if episode.held is None:
            episode.held = EpisodeSteps((), self._bounds)
        return episode.held

    def _trace(self, before: Any, ended: list[bool], infos: Sequence[Mapping[str, Any]]) -> Any:
        finals = [info.get("terminal_observation") if done else None for done, info in zip(ended, infos, strict=True)]
        slots = list(range(len(ended)))
        observed = shares(before, slots, self._venv.observation_space)
        return list(zip(observed, shares(self._actions, slots), snapshot(finals), strict=True))


class _WholeVector:
    """Reads a `VecEnv` that has no sub-environments: a leading axis of `num_envs` means environments."""

    def __init__(self, venv: Any, recorder: Recorder) -> None:
        self._venv, self._recorder = venv, recorder
        self._stepping = False

    def read(self, was_reset: Sequence[bool]) -> list[ProbeReading]:
        size, recorder = self._venv.num_envs, self._recorder
        fresh = np.flatnonzero(was_reset).tolist()
        attributes: dict[int, Any] = {}
        if fresh and (function := recorder.options.env_attributes) is not None:
            info = as_batched_info(getattr(self._venv, "reset_infos", None), size)
            read = read_batched_attributes(function, self._venv, info, fresh, size)
            for index, slot in enumerate(fresh):
                attributes[slot] = (
                    read if isinstance(read, Failed) else {path: column[index] for path, column in read.items()}
                )
        readings: list[dict[str, Any]] = [{} for _ in range(size)]
        for metric in recorder.metrics:
            value = metric.read(self._venv)
            values = [value] * size if isinstance(value, Failed) else split(value, range(size), size)
            for by_metric, share in zip(readings, values, strict=True):
                by_metric[metric.name] = share
            if fresh and self._stepping:
                recorder.warn_of_unseen_last_step(metric)
        self._stepping = True
        for slot in fresh:
            readings[slot] = {}
        return [ProbeReading(True, None, readings[slot], attributes.get(slot)) for slot in range(size)]


def _probe(base: Any, request: ProbeRequest) -> ReadProbes:
    def set_each(name: str, values: list[Any]) -> None:
        for slot, value in enumerate(values):
            base.set_attr(name, value, indices=slot)

    each = [request._replace(reset_info=info) for info in base.reset_infos]
    if isinstance(base, DummyVecEnv):
        return LocalProbes("stable_baselines3", base.envs, each)
    return probe_workers("stable_baselines3", set_each, base.env_method, each)


def _at_episode_start(model: Any, venv: Any, was_reset: bool) -> list[bool]:
    """Which environments are known to have taken no step since their reset, when no tap was there to see."""
    buffer = getattr(model, "replay_buffer", None)
    if was_reset or (buffer is not None and buffer.size() == 0):
        return [True] * venv.num_envs
    if all(venv.env_is_wrapped(Monitor)):
        untouched = [not rewards for rewards in venv.get_attr("rewards")]
    else:
        untouched = [False] * venv.num_envs
    # Off-policy algorithms do not keep `_last_episode_starts` current.
    return untouched if buffer is not None else list(np.logical_or(untouched, model._last_episode_starts))
