"""The callback that records every completion of TRL's `GRPOTrainer`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import metrana
from metrana.model import prompts
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import Guard, Names, Recorder, RecordingOptions
from metrana.recording.options import checked_names
from metrana.store.records.events import CHECKPOINT
from metrana.write.control import control_of

with needs_extra("trl"):
    from accelerate.utils import gather_object
    from transformers import TrainerCallback, TrainerControl, TrainerState
    from trl import GRPOConfig, GRPOTrainer

from ._trl_batches import BatchWatcher, ScoredBatch
from ._trl_completions import Completion, read_completions, redacted_attributes
from ._trl_writing import CompletionWriter

__all__ = ["MetranaGRPOCallback", "prompt_id"]


def prompt_id(prompt: str | Sequence[Mapping[str, Any]]) -> str:
    """The id of a prompt's environment, which is the same in every run.

    Args:
        prompt: As the data set has it: text, or a list of messages.

    Returns:
        `prompt-` and 12 hex digits.

    Examples:
        >>> prompt_id("2 + 2 =")
        'prompt-...'
    """
    return prompts.prompt_id(prompts.as_text(prompt))


class MetranaGRPOCallback(TrainerCallback):
    """Records every completion of every batch as an episode of its prompt, and all that the trainer logs.

    Add it on every rank: `trainer.add_callback(MetranaGRPOCallback(trainer))`. Only rank 0 writes.

    Args:
        trainer: A `GRPOTrainer`.
        run: An open run to log to, which stays open. Without one, rank 0 opens a run when training starts and closes
            it when training ends.
        columns: The data set's columns that become attributes. By default all but the prompt.
        strict: Raise on a fault instead of warning once.
        **init_arguments: Those of `metrana.init`, such as `run_name` and `store`, if no `run` is given.

    Attributes:
        run: The run given, or the latest one opened. On other ranks than 0, none is opened.
    """

    def __init__(
        self,
        trainer: GRPOTrainer,
        run: metrana.Run | None = None,
        *,
        columns: Names = None,
        strict: bool = False,
        **init_arguments: Any,
    ) -> None:
        if not isinstance(trainer, GRPOTrainer):
            raise MetranaValidationError(f"trainer must be TRL's GRPOTrainer, not {type(trainer).__name__}.")
        if run is not None and not isinstance(run, metrana.Run):
            raise MetranaValidationError(f"run must be what metrana.init returned, not {run!r}. A name is run_name=.")
        if run is not None and init_arguments:
            raise MetranaValidationError(f"Give either run or {', '.join(init_arguments)}, not both.")
        inspect.signature(metrana.init).bind(**init_arguments)  # a misspelt argument fails here, not in `train`
        self.run = run
        self._trainer, self._owns_run, self._init_arguments = trainer, run is None, init_arguments
        self._columns = None if columns is None else checked_names("columns", columns)
        self._guard = Guard(strict)
        self._writer: CompletionWriter | None = None
        self._training = self._has_trained = False
        BatchWatcher(trainer, self._receive)

    def on_train_begin(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Open the run. What it has beyond the step at which training begins moves to a sibling run."""
        self._training = True
        if not state.is_world_process_zero:
            return
        if self._owns_run and self._has_trained and not state.global_step:  # a further training, not a second attempt
            self._close()
            self.run = None
        self._has_trained = True
        run = self._open(resumes=state.global_step > 0).recorder.run
        with self._guard.watch("the position to resume from"):
            # The trainer logs the epoch at steps that generate no batch too.
            reached = max(run.get_last_step(name) or 0 for name in (TOTAL_ENV_STEPS, "train/epoch"))
            if reached > state.global_step:
                evaluates_again = args.eval_on_start and not state.global_step
                self._writer = None
                control_of(run).reopen(-1 if evaluates_again else state.global_step)
        with self._guard.watch("the trainer's settings"):
            run.log_attributes("config/trl", redacted_attributes(args.to_dict()))

    def on_log(
        self,
        args: GRPOConfig,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """Store the trainer's numbers under `train/` and `eval/`, as its own loggers do."""
        if state.is_world_process_zero and logs:
            named = {
                f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value for key, value in logs.items()
            }
            with self._guard.watch("the trainer's logs"):
                self._open().recorder.log_results(named, state.global_step)

    def on_save(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Put the checkpoint on the run's timeline."""
        if state.is_world_process_zero:
            with self._guard.watch("the checkpoint"):
                path = os.path.join(args.output_dir or "", f"checkpoint-{state.global_step}")
                self._open().recorder.run.log_event(CHECKPOINT, path, state.global_step)

    def on_evaluate(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Close the run that an evaluation outside `train` has opened."""
        if not self._training:
            self._close()

    def on_train_end(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Close the run, unless it was given."""
        self._training = False
        self._close()

    def _receive(self, batch: ScoredBatch) -> None:
        """Every rank comes here, and must join the gathering even if it could not read its part."""
        trainer, evaluation = self._trainer, not self._trainer.model.training
        completions: list[Completion] = []
        try:
            # The ranks of a tensor-parallel group hold the same completions.
            if trainer.accelerator.process_index % getattr(trainer, "_tp_size", 1) == 0:
                with self._guard.watch("a batch of completions"):
                    completions = read_completions(trainer, batch, self._columns, self._guard)
        finally:
            completions = gather_object(completions)
        if completions and trainer.is_world_process_zero():
            with self._guard.watch("a batch of completions"):
                # A training batch belongs to the step that learns from it, where the trainer logs its averages too.
                if not (writer := self._open()).recorder.disabled:
                    writer.write(completions, trainer.state.global_step + (not evaluation), evaluation)

    def _open(self, resumes: bool = False) -> CompletionWriter:
        if self._owns_run and (self.run is None or control_of(self.run).closed):
            arguments = dict(self._init_arguments)
            if self.run is not None:
                arguments.update(run_name=self.run.name, resume_strategy="allow", rewind_to_rl_step=None)
            elif resumes and arguments.get("run_name"):
                arguments.setdefault("resume_strategy", "allow")
            self.run, self._writer = metrana.init(**arguments), None
        if self._writer is None:
            assert self.run is not None
            self._writer = CompletionWriter(Recorder(self.run, RecordingOptions(), guard=self._guard))
        return self._writer

    def _close(self) -> None:
        self._writer = None
        if self.run is not None and self._owns_run:
            with self._guard.watch("to the run"):
                self.run.close()
