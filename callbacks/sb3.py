"""The callback that records a Stable-Baselines3 training."""

import weakref
from typing import Any

import metrana
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording.known_versions import require_known_version
from metrana.recording.options import RecordingOptions, checked_run

with needs_extra("sb3"):
    from stable_baselines3.common.callbacks import BaseCallback

from ._sb3_checkpoints import RUN_NAME, line_up_with_model
from ._sb3_training import Training

__all__ = ["MetranaSB3Callback"]

_REFUSED = {"evaluation": "Wrap the evaluation environment in MetranaWrapper(env, run, evaluation=True)."}
# By model: where it was last recorded to, and that recording, for a `learn` that is given a new callback.
_TRAININGS: "weakref.WeakKeyDictionary[Any, tuple[Any, Training]]" = weakref.WeakKeyDictionary()


class MetranaSB3Callback(BaseCallback):
    """Records every step of every training environment, and all of the model's logger values.

    Args:
        run: An open run to log to, which stays open. Without one, the callback opens a run when `learn` starts and
            closes it when `learn` ends.
        rewind_to_model: Whether to move the RL steps that the run has beyond the model's to a sibling run, when
            training resumes from an earlier checkpoint or starts again. By default it does, unless `env_prefix` is set.
        **arguments: The recording options, which `RecordingKeywords` lists, except `evaluation`. If no `run` is
            given, also those of `metrana.init`, such as `run_name` and `store`.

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
        rewind_to_model: bool | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        require_known_version("stable_baselines3", "MetranaSB3Callback")
        self._options, init_arguments = RecordingOptions.split(arguments, adapter=type(self).__name__, refused=_REFUSED)
        self.run = self._given_run = None if run is None else checked_run(run)
        if run is not None and init_arguments:
            raise MetranaValidationError(f"Give either run or {', '.join(init_arguments)}, not both.")
        self._init_arguments = init_arguments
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
        # A rewind that the user has placed stands, wherever the model is.
        rewind = self._rewind_to_model if self._init_arguments.get("rewind_to_rl_step") is None else False
        if known is None and line_up_with_model(run, self.model, self._options, rewind=rewind):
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
