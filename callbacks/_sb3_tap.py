"""Watching a Stable-Baselines3 `VecEnv` from beneath its `VecNormalize`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from metrana.recording import Recorder
from metrana.recording.attributes import read_batched_attributes
from metrana.recording.columns import as_batched_info, split
from metrana.recording.metric_reading import Failed, MetricReader
from metrana.recording.probe import Report, Reports, probe_locally, probe_workers

_TAP = "_metrana_tap"
_NO_READINGS: Mapping[str, Any] = {}


class Episode:
    """An episode that the tap saw begin."""

    __slots__ = ("attributes", "steps")

    def __init__(self, attributes: Any) -> None:
        self.attributes = attributes
        self.steps = 0


# One environment's part in a step of the vector: its episode, env step, reward, done, info and metrics' readings.
Step = tuple[Episode | None, int, float, bool, Mapping[str, Any], Mapping[str, Any]]


class Tap:
    """Sees every step and reset of a `VecEnv`, by whomever, and changes nothing that they return.

    A callback alone sees only training's steps, with normalised rewards. It would not notice an evaluation on the same
    environment, or a reset between two calls of `learn`, and would join the halves of two episodes.
    """

    def __init__(self, venv: Any, fresh: Sequence[bool]) -> None:
        self._venv, self._step_wait, self._reset = venv, venv.step_wait, venv.reset
        self._episodes = [Episode(None) if is_fresh else None for is_fresh in fresh]
        self._reports: Callable[[Sequence[bool]], Sequence[Report]] | None = None  # given who has just been reset
        self._model: Any = None  # a weak reference, while a model learns
        self._rounds = isinstance(venv.unwrapped, DummyVecEnv)
        self._steps: dict[int, list[Step]] = {}  # the latest at each of the model's last two `num_timesteps`
        self.fault: Exception | None = None
        venv.step_wait, venv.reset = self.step_wait, self.reset
        setattr(venv, _TAP, self)

    @classmethod
    def of(cls, model: Any, was_reset: bool) -> "Tap":
        """The tap on a model's environment. It stays there, to follow the episodes between calls of `learn`."""
        normalize = model.get_vec_normalize_env()
        venv = model.get_env() if normalize is None else normalize.venv
        tap = vars(venv).get(_TAP) or cls(venv, _at_episode_start(model, venv, was_reset))
        tap._model = weakref.ref(model)
        tap._steps.clear()
        return tap

    def start_reading(self, recorder: Recorder) -> None:
        """Take that recorder's metrics and attributes from now on."""
        base, function = self._venv.unwrapped, recorder.options.env_attributes
        wanted = bool(recorder.metrics) or function is not None
        if self._rounds or (wanted and isinstance(base, SubprocVecEnv)):
            collect = _probe(base, recorder.metrics, function)
            self._reports = lambda _: collect()
        elif wanted:
            self._reports = _WholeVector(base, recorder).reports
        self._read_attributes()

    def stop_reading(self) -> None:
        """Only count steps from now on, and run none of the user's code."""
        base, reports = self._venv.unwrapped, self._reports
        self._reports = self._model = None
        if reports and isinstance(base, DummyVecEnv | SubprocVecEnv) and not getattr(base, "closed", False):
            _probe(base, [], None)

    def training_step(self) -> list[Step] | None:
        """The step that the model has just counted. Other callbacks may have stepped the environment since."""
        return self._steps.pop(self._model().num_timesteps - len(self._episodes), None)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reset(*args, **kwargs)
        self._episodes[:] = [Episode(None) for _ in self._episodes]
        try:
            self._read_attributes()
        except Exception as error:
            self.fault = error
        return result

    def step_wait(self) -> Any:
        result = self._step_wait()
        try:
            self._note(np.asarray(result[1]), np.asarray(result[2]), result[3])
        except Exception as error:
            self.fault = error
            self._episodes[:] = [None] * len(self._episodes)
        return result

    def _read_attributes(self) -> None:
        """Those of the episodes that have yet to take a step."""
        fresh = {slot: episode for slot, episode in enumerate(self._episodes) if episode and not episode.steps}
        if self._reports:
            reports = self._reports([slot in fresh for slot in range(len(self._episodes))])
            for slot, episode in fresh.items():
                episode.attributes = reports[slot].attributes

    def _note(self, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Mapping[str, Any]]) -> None:
        # This runs cache-cold between the policy's calls, where every Python call shows.
        episodes, ended, steps = self._episodes, dones.tolist(), []
        reports = self._reports(ended) if self._reports else None
        for slot, reward in enumerate(rewards.tolist()):
            episode, readings, attributes = episodes[slot], _NO_READINGS, None
            if reports:
                _, exact, readings, attributes = reports[slot]
                # `DummyVecEnv` rounds to float32. Any other difference is a wrapper's work, and stands.
                if self._rounds and exact != reward and np.float32(exact) == reward:
                    reward = exact
            steps.append((episode, episode.steps if episode else 0, reward, ended[slot], infos[slot], readings))
            if ended[slot]:
                episodes[slot] = Episode(attributes)
            elif episode:
                episode.steps += 1
        if self._model and (model := self._model()) is not None:
            self._steps[model.num_timesteps] = steps
            if len(self._steps) > 2:
                del self._steps[next(iter(self._steps))]


class _WholeVector:
    """Reads a `VecEnv` that has no sub-environments: a leading axis of `num_envs` means environments."""

    def __init__(self, venv: Any, recorder: Recorder) -> None:
        self._venv, self._recorder = venv, recorder
        self._stepping = False

    def reports(self, was_reset: Sequence[bool]) -> list[Report]:
        size, recorder = self._venv.num_envs, self._recorder
        fresh = np.flatnonzero(was_reset).tolist()
        attributes = {}
        if fresh and (function := recorder.options.env_attributes) is not None:
            info = as_batched_info(getattr(self._venv, "reset_infos", None), size)
            attributes = dict(zip(fresh, read_batched_attributes(function, self._venv, info, fresh, size), strict=True))
        readings: list[dict[str, Any]] = [{} for _ in range(size)]
        for metric in recorder.metrics:
            value = metric.read(self._venv)
            values = [value] * size if isinstance(value, Failed) else split(value, range(size), size)
            for own, share in zip(readings, values, strict=True):
                own[metric.name] = share
            if fresh and self._stepping:
                recorder.warn_of_unseen_last_step(metric)
        self._stepping = True
        for slot in fresh:
            readings[slot] = {}
        return [Report(True, None, readings[slot], attributes.get(slot)) for slot in range(size)]


def _probe(base: Any, metrics: Sequence[MetricReader], env_attributes: Any) -> Reports:
    def set_each(name: str, values: list[Any]) -> None:
        for slot, value in enumerate(values):
            base.set_attr(name, value, indices=slot)

    settings = [(metrics, env_attributes, info) for info in base.reset_infos]
    if isinstance(base, DummyVecEnv):
        return probe_locally(base.envs, settings)
    return probe_workers(set_each, base.env_method, settings)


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
