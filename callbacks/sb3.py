"""The callback that records a Stable-Baselines3 training."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import metrana
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.keep import Keep
from metrana.recording import InfoKeys, Names, RecordingOptions
from metrana.recording.known_versions import require_known_version

with needs_extra("sb3"):
    from stable_baselines3.common.callbacks import BaseCallback

from ._sb3_checkpoints import RUN_NAME, line_up_with_model
from ._sb3_training import Training

__all__ = ["MetranaSB3Callback"]

_TRAININGS: "weakref.WeakKeyDictionary[Any, tuple[Any, Training]]" = weakref.WeakKeyDictionary()


class MetranaSB3Callback(BaseCallback):
    """Records every step of every training environment, and all of the model's logger values.

    Args:
        run: An open run to log to, which stays open. Without one, the callback opens a run when `learn` starts and
            closes it when `learn` ends.
        metrics: Names to metrics, or to functions of one unwrapped environment.
        info_keys: The `info` entries to keep: a list, `True` for every number, or a mapping from keys to reductions.
        env_attributes: A function of one unwrapped environment and its reset `info` that returns a mapping.
        record: The traces to keep: "observation", "action", or parts such as "observation/position".
        terms: The `info` entries that are parts of the reward, or dicts of them.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        step_every: Keep the steps of one episode in this many. Episode series are always kept.
        strict: Raise on a fault instead of warning once.
        env_prefix: The start of the environments' ids, for models that share a run. By default "env".
        rewind_to_model: If the model was saved before its run's last RL step, move what came after to a sibling run.
            By default that gives a warning, and training is recorded after the last RL step.
        **init_arguments: Those of `metrana.init`, such as `run_name` and `store`, if no `run` is given.

    Attributes:
        run: The run given, or the one opened by the latest `learn`.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> from metrana.callbacks.sb3 import MetranaSB3Callback
        >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, device="cpu")
        >>> _ = model.learn(64, callback=MetranaSB3Callback(run_name="ppo-1"))
    """

    def __init__(
        self,
        run: metrana.Run | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        info_keys: InfoKeys = None,
        env_attributes: Callable[[Any, Any], Mapping[str, Any] | None] | None = None,
        record: Names = None,
        terms: Names = None,
        keep: Keep | str | None = None,
        step_every: int = 1,
        strict: bool = False,
        env_prefix: str | None = None,
        rewind_to_model: bool = False,
        **init_arguments: Any,
    ) -> None:
        super().__init__()
        require_known_version("stable_baselines3", "MetranaSB3Callback")
        if run is not None and not isinstance(run, metrana.Run):
            raise MetranaValidationError(f"run must be what metrana.init returned, not {run!r}. A name is run_name=.")
        if run is not None and init_arguments:
            raise MetranaValidationError(f"Give either run or {', '.join(init_arguments)}, not both.")
        inspect.signature(metrana.init).bind(**init_arguments)  # a misspelt argument fails here, not in `learn`
        self.run = run
        self._given_run = run
        self._init_arguments = init_arguments
        self._options = RecordingOptions(
            metrics, info_keys, env_attributes, step_every, strict, False, env_prefix, record, terms, keep
        )
        self._rewind_to_model = rewind_to_model
        self._training: Training | None = None

    def _on_training_start(self) -> None:
        destination = self._given_run or [
            self._init_arguments.get(name) for name in ("store", "workspace_name", "project_name", "run_name")
        ]
        earlier = self._training
        known_destination, known = _TRAININGS.get(self.model, (None, None))
        if known_destination == destination and (earlier or self._init_arguments.get("rewind_to_rl_step") is None):
            earlier = known
        if earlier is not None and earlier.active:  # an exception left its `learn`
            earlier.stop()
        self.run = run = self._given_run or self._open(earlier)
        if known is None and line_up_with_model(run, self.model, self._options, rewind=self._rewind_to_model):
            earlier = None
        self._training = earlier if earlier and earlier.adopt(self._options) else Training(run, self._options)
        self._training.start(self.model, run, was_reset=bool(self.locals.get("reset_num_timesteps")))
        _TRAININGS[self.model] = destination, self._training
        if not run.disabled:
            setattr(self.model, RUN_NAME, run.name)

    def _on_rollout_start(self) -> None:
        assert self._training is not None
        self._training.begin_rollout(self.model)

    def _on_step(self) -> bool:
        assert self._training is not None
        self._training.record_step(self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        assert self._training is not None
        self._training.stop(self.model)
        with self._training.guard.watch("to the run"):
            if self._given_run is None:
                self._training.run.close()

    def _open(self, earlier: Training | None) -> metrana.Run:
        if earlier is not None and not earlier.run.closed:
            return earlier.run
        arguments = dict(self._init_arguments)
        if earlier is not None:
            arguments.update(run_name=earlier.run.name, resume_strategy="allow", rewind_to_rl_step=None)
        elif arguments.get("run_name") and arguments["run_name"] == getattr(self.model, RUN_NAME, None):
            arguments.setdefault("resume_strategy", "allow")
        return metrana.init(**arguments)
