"""Seeing each batch that a `GRPOTrainer` generates and scores.

No public hook shows a batch whole. Reward functions see neither a reward model's scores, nor the advantages, nor the
data set's own prompts. So this wraps three private methods of the trainer, and changes nothing that they return.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from trl import GRPOTrainer

from metrana.recording.known_versions import require_known_version


@dataclass
class ScoredBatch:
    """One rank's part of a batch. Each list has an entry for each completion."""

    rows: list[dict[str, Any]]  # as the data set has them
    eval_dataset: str | None  # its name, if the trainer has several
    prompts: list[Any] = field(default_factory=list)  # as the model saw them, with images and an environment's text
    completions: list[Any] = field(default_factory=list)
    prompt_ids: list[list[int]] = field(default_factory=list)
    completion_ids: list[list[int]] = field(default_factory=list)
    model_masks: list[list[int]] | None = None  # 0 for each token that a tool or an environment wrote
    logprobs: list[list[float | None]] | None = None  # the sampler's
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra` and `rollout_func`, by column
    advantages: torch.Tensor = field(default_factory=torch.Tensor)
    all_rewards: torch.Tensor = field(default_factory=torch.Tensor)  # `[completions of all ranks, reward functions]`


class BatchWatcher:
    """Has `receive` called once for each batch, on every rank, before the trainer learns from it."""

    def __init__(self, trainer: GRPOTrainer, receive: Callable[[ScoredBatch], None]) -> None:
        require_known_version("trl", "Recording a GRPOTrainer")
        self._trainer, self._receive = trainer, receive
        self._batch = ScoredBatch([], None)
        self._eval_dataset: str | None = None
        self._inner: dict[str, Callable[..., Any]] = {}
        for name in ("evaluation_loop", "_generate_and_score_completions", "_generate", "_calculate_rewards"):
            self._inner[name] = getattr(trainer, name)
            setattr(trainer, name, getattr(self, name))

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        prefix = keywords.get("metric_key_prefix", "eval")
        self._eval_dataset = None if prefix == "eval" else prefix.removeprefix("eval_")
        try:
            return self._inner["evaluation_loop"](*arguments, **keywords)
        finally:
            self._eval_dataset = None

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        # The trainer adds to the rows, and may put images into their messages.
        rows = [{**row, "prompt": copy.deepcopy(row.get("prompt"))} for row in inputs]
        batch = self._batch = ScoredBatch(rows, self._eval_dataset)
        output = self._inner["_generate_and_score_completions"](inputs)
        batch.advantages = output["advantages"]
        self._receive(batch)
        self._batch = ScoredBatch([], None)
        return output

    def _generate(self, *arguments: Any, **keywords: Any) -> Any:
        output, batch = self._inner["_generate"](*arguments, **keywords), self._batch
        batch.prompt_ids, _, batch.model_masks, _, batch.logprobs, _, extra_fields, *_ = output
        batch.extras |= extra_fields
        return output

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Any:
        rewards, batch = self._inner["_calculate_rewards"](inputs, prompts, completions, completion_ids), self._batch
        batch.prompts, batch.completions, batch.completion_ids = prompts, completions, completion_ids
        batch.all_rewards = rewards
        batch.extras |= self._trainer._pending_extra_logs
        return rewards
