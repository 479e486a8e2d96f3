"""Attaching the adapters of Stable-Baselines3, rsl_rl and TRL when a trainer starts.

An adapter is imported only then, since it may itself be what is importing its library.
"""

import weakref
from collections.abc import Callable
from typing import Any

from metrana.write.control import control_of

from . import session
from .hooks import guard, hook

_SB3_LOGGER, _HUGGING_FACE_LOGGERS = "stable_baselines3.common.logger.", "transformers.integrations."


def hook_sb3(sb3: Any) -> None:
    hook(sb3.common.base_class.BaseAlgorithm, "_init_callback", _add_sb3_callback)


def _add_sb3_callback(original: Callable[..., Any], model: Any, /, callback: Any, *others: Any, **keywords: Any) -> Any:
    with guard.watch("the Stable-Baselines3 model"):
        from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

        from metrana.callbacks._sb3_checkpoints import RUN_NAME
        from metrana.callbacks.sb3 import MetranaSB3Callback

        given = callback if isinstance(callback, list) else [] if callback is None else [callback]
        if _has_callback(given, MetranaSB3Callback):
            session.get().leave_to_script()
        elif recording := session.get().recording_for_trainer(model, getattr(model, RUN_NAME, None)):
            ours = MetranaSB3Callback(recording.run, env_prefix=recording.env_prefix(False))
            callback = [*(one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given), ours]
            session.get().announce(recording, f"Stable-Baselines3's {type(model).__name__}")
        session.get().repeaters, logger = (_SB3_LOGGER,), model.logger
        session.get().trainers_names = lambda: logger.name_to_value
    return original(model, callback, *others, **keywords)


def _has_callback(callbacks: list[Any], kind: type) -> bool:
    return any(isinstance(one, kind) or _has_callback(getattr(one, "callbacks", []), kind) for one in callbacks)


def hook_trl(grpo_trainer: Any) -> None:
    hook(grpo_trainer.GRPOTrainer, "__init__", _prepare_trl)


def _prepare_trl(original: Callable[..., None], trainer: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(trainer, *arguments, **keywords)
    hook(type(trainer), "train", _add_trl_callback)


def _add_trl_callback(original: Callable[..., Any], trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    from trl import GRPOTrainer

    if not isinstance(trainer, GRPOTrainer):  # `train` is that of all Hugging Face's trainers
        return original(trainer, *arguments, **keywords)
    current = session.get()
    repeaters = current.repeaters
    with guard.watch("the TRL trainer"):
        from metrana.callbacks.trl import MetranaGRPOCallback

        from .trl_callback import LaunchedGRPOCallback

        callbacks = trainer.callback_handler.callbacks
        if not _has_callback(callbacks, MetranaGRPOCallback):
            trainer.add_callback(LaunchedGRPOCallback(trainer))
        elif not _has_callback(callbacks, LaunchedGRPOCallback):
            current.leave_to_script()
        current.repeaters = (_HUGGING_FACE_LOGGERS,)
    try:
        return original(trainer, *arguments, **keywords)
    finally:
        current.repeaters = repeaters


def hook_rsl_rl(runners: Any) -> None:
    for runner in list(vars(runners).values()):
        if isinstance(runner, type):
            hook(runner, "learn", _learn)


_stand_ins: "weakref.WeakKeyDictionary[Any, _VecEnv]" = weakref.WeakKeyDictionary()


def _learn(original: Callable[..., Any], runner: Any, /, *arguments: Any, **keywords: Any) -> Any:
    env = runner.env
    if isinstance(env, _VecEnv) or hasattr(type(env), "log_iteration"):  # `super().learn`, or the script's own adapter
        return original(runner, *arguments, **keywords)
    if runner not in _stand_ins or not _stand_ins[runner]._carries_on(env):
        _stand_ins[runner] = _VecEnv(env, runner)
    runner.env = stand_in = _stand_ins[runner]
    try:
        return original(runner, *arguments, **keywords)
    finally:
        runner.env = env
        with guard.watch("the rsl_rl runner"):
            stand_in._pause()


class _VecEnv:
    """The runner's environment while it learns. It gets its adapter at the first step, after any `wandb.init`."""

    def __init__(self, env: Any, runner: Any) -> None:
        self._env = self._stepped = env
        self._runner = weakref.ref(runner)
        self._recording: session.Recording | None = None
        self._has_chosen = False
        self._observed = self._clocks = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._stepped, name, value)

    def get_observations(self) -> Any:
        self._observed = self._stepped.get_observations()
        return self._observed

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self._observed = self._stepped.reset(*arguments, **keywords)
        return self._observed

    def step(self, actions: Any) -> Any:
        if not self._has_chosen:
            self._has_chosen = True
            with guard.watch("the rsl_rl runner"):
                self._choose()
        return self._stepped.step(actions)

    def _choose(self) -> None:
        from ..rsl_rl import MetranaVecEnvWrapper

        runner: Any = self._runner()
        recording = session.get().recording_for_trainer(runner)
        if recording is None:
            self._stepped = self._env
        elif recording is not self._recording:
            steps, prefix = runner.cfg["num_steps_per_env"], recording.env_prefix(False)
            self._stepped = MetranaVecEnvWrapper(self._env, recording.run, steps_per_rl_step=steps, env_prefix=prefix)
            self._stepped._observed = self._observed  # asking again could draw the observations' noise
            session.get().announce(
                recording, f"rsl_rl's {type(runner).__name__}, with {self._env.num_envs} environments"
            )
        self._recording = recording

    def _pause(self) -> None:
        """The script closes the environment and not the adapter, and Isaac Sim then ends the process at once."""
        self._has_chosen, self._clocks = False, self._read_clocks()
        if self._recording is not None and not self._recording.run.closed:
            self._stepped._before_close()
            control_of(self._recording.run).secure()

    def _carries_on(self, env: Any) -> bool:
        """Whether nothing has stepped it since the last `learn`."""
        return env is self._env and self._clocks == self._read_clocks()

    def _read_clocks(self) -> Any:
        clocks = getattr(self._env, "episode_length_buf", None)
        return None if clocks is None else clocks.tolist()
