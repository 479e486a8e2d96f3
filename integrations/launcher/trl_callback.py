"""The TRL adapter, made to ask for its run only once the trainer's own `wandb.init` has had its turn."""

from typing import Any

from metrana import Run
from metrana.callbacks._trl_writing import CompletionWriter
from metrana.callbacks.trl import MetranaGRPOCallback

from . import session

_NOWHERE = Run("not recorded")


class LaunchedGRPOCallback(MetranaGRPOCallback):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, _NOWHERE)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            recording = session.get().recording_for_trainer(self._trainer)
            self.run, self._writer = _NOWHERE if recording is None else recording.run, None
            if recording is not None:
                session.get().announce(recording, f"TRL's {type(self._trainer).__name__}")
        super().on_train_begin(args, state, control)

    def _open(self, resumes: bool = False) -> CompletionWriter:
        if self.run is not None and self.run.closed:  # an evaluation after `wandb.finish`
            self.run, self._writer = _NOWHERE, None
        return super()._open(resumes)
