"""The callback that records every completion of TRL's `GRPOTrainer`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import metrana
from metrana.model import prompts
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording import Guard, Names, Recorder, RecordingOptions
from metrana.recording.options import checked_names
from metrana.write.calls.flattening import flatten_attributes

with needs_extra("trl"):
    from accelerate.utils import gather_object
    from transformers import TrainerCallback
    from trl import GRPOTrainer
    from trl.trainer.utils import redact_secrets

from ._trl_completions import Completion, add_group_spread, as_text, reward_results, write_completions
from ._trl_rewards import Scored, watch_rewards

__all__ = ["MetranaGRPOCallback", "prompt_id"]

_PICTURES = ("image", "images")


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
    return prompts.prompt_id(as_text(prompt))


class MetranaGRPOCallback(TrainerCallback):
    """Records every completion of every batch as an episode of its prompt, and all that the trainer logs.

    Add it on every rank: `trainer.add_callback(MetranaGRPOCallback(trainer))`. Only rank 0 writes.

    Args:
        trainer: A `GRPOTrainer`.
        run: An open run to log to, which stays open. Without one, rank 0 opens a run when training starts and closes
            it when training ends.
        columns: The data set's columns that become attributes. By default all but the prompt and images.
        strict: Raise on a fault instead of warning once.
        **init_arguments: Those of `metrana.init`, such as `run_name` and `store`, if no `run` is given.

    Attributes:
        run: The run given, or the latest one opened. On other ranks than 0, none is opened.
    """

    def __init__(
        self,
        trainer: Any,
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
        self._recorder: Recorder | None = None
        self._training = self._has_trained = False
        self._waiting: list[tuple[int, bool, list[Completion] | Exception]] = []
        watch_rewards(trainer, self._receive)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Open the run. If training resumes from a checkpoint, what the run has beyond it moves to a sibling run."""
        self._training, self._waiting = True, []
        if not state.is_world_process_zero:
            return
        if self._owns_run and self._has_trained and not state.global_step:  # the steps begin again, so the run must
            self._close()
            self.run = None
        self._has_trained = True
        resumes = state.global_step and (self.run is not None or self._init_arguments.get("run_name"))
        run = self._open(rewind=state.global_step if resumes else None).run
        with self._guard.watch("the trainer's settings"):
            run.log_attributes("config/trl", args.to_dict())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Gather the completions that wait. All ranks come here with the same batches."""
        waiting, self._waiting = self._waiting, []
        for rl_step, evaluation, own in waiting:
            parts = gather_object([own if isinstance(own, list) else None])
            if isinstance(own, Exception):
                self._guard.report("a batch of completions", own)
            elif state.is_world_process_zero and None not in parts:
                with self._guard.watch("a batch of completions"):
                    self._write([completion for part in parts for completion in part], rl_step, evaluation)

    on_prediction_step = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Store the trainer's numbers under `train/` and `eval/`, as its own loggers do."""
        if state.is_world_process_zero and logs:
            named = {
                f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value for key, value in logs.items()
            }
            with self._guard.watch("the trainer's logs"):
                self._open().log_results(named, state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Close the run that an evaluation outside `train` has opened."""
        if not self._training:
            self._close()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Close the run, unless it was given."""
        self.on_step_end(args, state, control)
        self._training = False
        self._close()

    def _receive(self, scored: Scored) -> None:
        """Runs inside the trainer's scoring, perhaps on its thread for async functions, so it only takes notes."""
        evaluation = not self._trainer.model.training
        try:
            own: list[Completion] | Exception = self._completions(scored)
        except Exception as error:
            own = error
        # A training batch belongs to the step that learns from it, under which the trainer logs its averages too.
        self._waiting.append((self._trainer.state.global_step + (not evaluation), evaluation, own))

    def _completions(self, scored: Scored) -> list[Completion]:
        trainer, given = self._trainer, self._trainer.reward_func_names
        names = [name if given.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(given)]
        weights = [float(str(weight)) for weight in trainer.reward_weights.cpu().numpy()]  # 0.1, not float32's 0.1
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        endings = {*trainer.eos_token_ids, tokenizer.pad_token_id}
        asked, answered = [as_text(one) for one in scored.prompts], [_answer(one) for one in scored.completions]
        shown = redact_secrets([asked, answered])  # as in the trainer's own table
        columns = self._chosen(scored.columns)
        completions = []
        for at, tokens in enumerate(scored.completion_ids):
            results = reward_results(names, weights, [rewards[at] for rewards in scored.rewards])
            truncated = len(tokens) > 0 and tokens[-1] not in endings
            results |= {"episode_length": 1, "episode_truncated": truncated, "completion_length": len(tokens)}
            attributes = flatten_attributes({name: values[at] for name, values in columns.items()}, lenient=True)
            completions.append(Completion(prompt_id(asked[at]), shown[0][at], shown[1][at], results, attributes))
        return completions

    def _chosen(self, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if self._columns is None:
            return {name: values for name, values in columns.items() if name not in _PICTURES}
        for name in set(self._columns) - set(columns):
            self._guard.warn(("columns", name), f"columns names {name!r}, but a batch has only {sorted(columns)}.")
        return {name: columns[name] for name in self._columns if name in columns}

    def _write(self, completions: list[Completion], rl_step: int, evaluation: bool) -> None:
        trainer, recorder = self._trainer, self._open()
        if not recorder.disabled:
            add_group_spread(completions, trainer.num_generations_eval if evaluation else trainer.num_generations)
            write_completions(recorder, completions, rl_step, evaluation)

    def _open(self, rewind: int | None = None) -> Recorder:
        if self._owns_run and (self._recorder is None or rewind is not None):
            self._close()
            arguments = dict(self._init_arguments)
            if self.run is not None:
                arguments.update(run_name=self.run.name, resume_strategy="allow", rewind_to_rl_step=rewind)
            elif rewind is not None:
                arguments = {"resume_strategy": "allow", "rewind_to_rl_step": rewind, **arguments}
            self.run = metrana.init(**arguments)
        if self._recorder is None:
            assert self.run is not None
            self._recorder = Recorder(self.run, RecordingOptions(), guard=self._guard)
        return self._recorder

    def _close(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None and self._owns_run:
            with self._guard.watch("to the run"):
                recorder.run.close()


def _answer(completion: Any) -> str:
    """A completion that is just one message reads like a plain one."""
    text = as_text(completion)
    return text if isinstance(completion, str) or len(completion) != 1 else text.removeprefix("assistant: ")
