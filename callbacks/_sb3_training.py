"""The recording of one Stable-Baselines3 training, across its calls of `learn`."""

import dataclasses
import inspect
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from metrana import Run
from metrana.recording import EnvironmentRecorder, LoopClock, Recorder, RecordingOptions
from metrana.write.control import control_of
from metrana.write.gathering.events import EpisodeEnd
from metrana.write.gathering.shortcut import NO_SHORTCUT
from metrana.write.traces.blocks import end_open_episodes

from ._sb3_checkpoints import note_rl_step, watch_saves
from ._sb3_learner import LearnerWatch
from ._sb3_logger import LoggerWatch
from ._sb3_tap import Episode, Tap

_MONITOR_REWARD = "monitor_reward"
_MAX_MATCHING_SCORES = 10_000  # more would reach further back once a score differs, at about 400 bytes each
_NOT_SETTINGS = {"self", "env", "policy", "verbose", "tensorboard_log"}


class Training:
    """Each rollout, with the update that follows it, is one RL step."""

    def __init__(self, run: Run, options: RecordingOptions) -> None:
        self.active = False
        self._recorder = Recorder(run, options)
        self.guard = self._recorder.guard
        self._reward_channels = [self._recorder.channels().reward]
        self._tap: Tap | None = None
        self._learner: LearnerWatch | None = None
        self._logger = LoggerWatch(self._recorder)
        self._newly_logged = self._logger.new
        self._environments: list[EnvironmentRecorder] = []
        self._episodes: list[Episode | None] = []  # the one that each recorder is following
        self._shortcut = NO_SHORTCUT  # whose steps the environments' lengths do not count yet
        self._next_rl_step = 0
        self._in_rollout = False
        # Monitor's scores while they have all equalled `episode_reward`; None once one has not.
        self._matching_scores: deque[tuple[float, str, EpisodeEnd]] | None = deque(maxlen=_MAX_MATCHING_SCORES)

    @property
    def run(self) -> Run:
        return self._recorder.run

    def adopt(self, options: RecordingOptions) -> bool:
        """Carry on under options that differ at most in their functions, as those of a callback made in a loop do."""
        if _without_functions(options) != _without_functions(self._recorder.options):
            return False
        self._recorder.options = options
        for reader, metric in zip(self._recorder.metrics, (options.metrics or {}).values(), strict=True):
            reader.use(metric)
        return True

    def start(self, model: Any, run: Run, *, was_reset: bool) -> None:
        recorder = self._recorder
        recorder.run, self.active, self._in_rollout = run, True, False
        earlier_tap, self._tap = self._tap, None
        if recorder.disabled:
            return
        env_ids = [f"{recorder.options.prefix}-{slot}" for slot in range(model.n_envs)]
        self._clock = LoopClock(recorder, env_ids, first=1)
        self._clock.start()
        recorder.collect()
        with self.guard.watch("the model's settings"):
            run.log_config({"sb3": _settings(model)})
        with self.guard.watch("the logger's values"):
            self._logger.start(model, self._clock.total)
            control_of(run).before_close(self._logger.store)  # those of an update that raised
        with self.guard.watch("the learner's state"):
            self._learner = LearnerWatch(model)
            watch_saves(model, run)
        with self.guard.watch("the environments"):
            self._tap = Tap.of(model, was_reset)
            self._tap.before_close(self._store_everything)
            # Episodes carry on only if nothing else has written these environments, or rewound them, meanwhile.
            if self._tap is not earlier_tap or recorder.rl_step != self._next_rl_step:
                recorder.forget_environments()
                self._environments = [EnvironmentRecorder(recorder, env_id, summarises=False) for env_id in env_ids]
                recorder.environments.add(self)
                self._episodes, self._shortcut = [None] * len(env_ids), NO_SHORTCUT
            self._tap.start_reading(recorder)

    def begin_rollout(self, model: Any) -> None:
        if self._recorder.disabled:
            return
        if self._in_rollout:
            self._store_learner_state()
            self._logger.store()
            self._clock.rl_step += 1
        self._in_rollout = True
        note_rl_step(model, self._recorder.rl_step - 1, trains_on=True)

    def record_step(self, num_timesteps: int) -> None:
        tap, shortcut = self._tap, self._shortcut
        if tap is None:
            return
        if tap.held is not None and len(shortcut) < shortcut.room:
            shortcut += tap.held
            tap.held = None
        else:
            self._record_in_full(tap, num_timesteps)
        if self._newly_logged:
            self._logger.store()

    def stop(self, model: Any = None) -> None:
        """`model` is given if its `learn` ended well."""
        if model is None:
            self._recorder.report_non_finite()
        self.active = False
        if self._recorder.disabled:
            return
        if model is not None:
            self._store_learner_state(is_last=True)
        self._learner = None
        self._logger.stop()
        self._clock.close()
        self._next_rl_step = self._recorder.rl_step + self._in_rollout
        if model is not None:
            note_rl_step(model, self._next_rl_step - 1)
        if self._tap is not None:
            with self.guard.watch("the environments"):
                self._tap.stop_reading()
        self._recorder.warn_of_unseen_names()

    def report_non_finite(self) -> None:
        """SB3 raises over a NaN observation, so the episode that has one never ends."""
        for slot, episode in enumerate(self._tap.open_episodes()) if self._tap and self.active else ():
            is_followed = episode is self._episodes[slot] or not self._environments[slot].running
            if episode is not None and episode.held is not None and is_followed:
                self._recorder.put_open_aggregates(np.array([slot]), episode.held.so_far())

    def _store_learner_state(self, *, is_last: bool = False) -> None:
        if self._learner is not None and self._in_rollout:
            with self.guard.watch("the learner's state"):
                if state := self._learner.read(is_last=is_last):
                    self._recorder.log_results(state)

    def _store_everything(self) -> None:
        """The environment is being closed, after which Isaac Sim ends the process without running `atexit`."""
        if self.active:  # an exception left `learn`, as Ctrl-C does
            self.stop()
        if not self.run.closed:
            with self.guard.watch("to the run"):
                self._recorder.stop()
                control = control_of(self.run)
                control.log(end_open_episodes, [environment.env_id for environment in self._environments], False)
                control.secure()

    def _record_in_full(self, tap: Tap, num_timesteps: int) -> None:
        if tap.shortcut is not NO_SHORTCUT:
            tap.leave_shortcut()
        skipped, self._shortcut = self._shortcut.calls, NO_SHORTCUT
        for environment in self._environments if skipped else ():
            environment.length += skipped
        steps = tap.steps.pop(num_timesteps, None)  # other callbacks may have stepped the environment since
        self._clock.tick(len(self._environments))
        if tap.fault is not None or steps is None:
            fault, tap.fault = tap.fault, None
            self.guard.report("a step", fault or RuntimeError("the environment was stepped without its step_wait()"))
        goes_on = bool(steps)
        for slot, (episode, env_step, reward, done, info, readings, traced) in enumerate(steps or ()):
            environment = self._environments[slot]
            continues = episode is self._episodes[slot] and env_step == environment.length and environment.running
            if continues or self._follow(slot, episode, env_step):
                if traced:
                    environment.observe(traced[0])
                    environment.act(traced[1])
                environment.step(None, reward, info, readings=readings)
                if done and episode is not None:
                    if traced:
                        environment.observe(traced[2])
                    self._end(environment, episode, info)
            goes_on = goes_on and environment.only_rewards and tap.is_at(slot, episode, environment.length)
        if goes_on:
            self._shortcut = self._clock.open_shortcut(range(len(self._environments)), self._reward_channels)
            tap.enter_shortcut(self._shortcut, num_timesteps)

    def _follow(self, slot: int, episode: Episode | None, env_step: int) -> bool:
        """Turn to another episode, if it is known how far along that is."""
        self._episodes[slot] = episode
        if episode is None:
            self.guard.warn(
                "joined late",
                "An environment was in mid-episode when recording began, so it is recorded from its next episode.",
            )
            return False
        self._environments[slot].reset(reading=episode.attributes or {}, from_step=env_step, start=episode.start)
        return True

    def _end(self, environment: EnvironmentRecorder, episode: Episode, info: Mapping[str, Any]) -> None:
        environment.held = {} if episode.held is None else {None: episode.held}
        ending = environment.end(truncated=info.get("TimeLimit.truncated", False))
        summary = info.get("episode")
        if ending and environment.whole and isinstance(summary, dict) and "r" in summary:
            with self.guard.watch(_MONITOR_REWARD):
                self._store_score(float(summary["r"]), episode.reward, environment.env_id, ending)

    def _store_score(self, score: float, reward: float, env_id: str, ending: EpisodeEnd) -> None:
        """Once one score differs, all are stored: leaving out the equal ones, often the zeros, would bias the curve."""
        matching = self._matching_scores
        # `Monitor` rounds to six places, and `VecMonitor` sums in float32.
        if matching is not None and (math.isclose(score, reward, rel_tol=1e-4, abs_tol=1e-4) or math.isnan(score)):
            matching.append((score, env_id, ending))
            return
        self._matching_scores = None
        self._recorder.collect()  # which numbers the episodes
        for value, env_name, ended in (*(matching or ()), (score, env_id, ending)):
            if ended.episode is not None:
                self.run.log_rl_episode(_MONITOR_REWARD, value, ended.rl_step, episode=ended.episode, env_id=env_name)


def _without_functions(options: RecordingOptions) -> tuple[list[tuple[str, type]], RecordingOptions]:
    kinds = [(name, type(metric)) for name, metric in (options.metrics or {}).items()]
    return kinds, dataclasses.replace(options, metrics=None, env_attributes=None)


def _settings(model: Any) -> dict[str, Any]:
    """The model's constructor arguments, as it holds them."""
    names = inspect.signature(type(model).__init__).parameters.keys() - _NOT_SETTINGS
    settings = {name: getattr(model, name) for name in sorted(names) if name in vars(model)}
    for name, value in settings.items():
        if name in ("clip_range", "clip_range_vf") and callable(value):
            settings[name] = value(1.0)  # a number that the model has turned into a schedule
    return {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
        "n_envs": model.n_envs,
        **settings,
    }
