"""What is stored of each completion in a batch that a `GRPOTrainer` has scored."""

import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import torch
from trl import GRPOTrainer
from trl.trainer.utils import nanstd, redact_secrets

from metrana.model.attributes import StoredAttribute
from metrana.model.prompts import as_text, prompt_id
from metrana.recording import Guard
from metrana.recording.values import leaves
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import check_name

from ._trl_batches import ScoredBatch

_IMAGE_COLUMNS = ("image", "images")
_NOT_ATTRIBUTES = ("prompt", "completion", "completion_ids")
_NO_PROMPT = [{"role": "user", "content": ""}]  # the trainer's stand-in, where an environment gives the whole prompt


@dataclass
class Completion:
    """Plain data, which can be sent from one rank to another. `results` lacks `episode_reward` if nothing scored it."""

    env_id: str
    texts: dict[str, str]
    results: dict[str, float]
    attributes: dict[str, StoredAttribute]


def read_completions(
    trainer: GRPOTrainer, batch: ScoredBatch, columns: Sequence[str] | None, guard: Guard
) -> list[Completion]:
    """This rank's completions. `columns` chooses the data set's columns that become attributes."""
    count, prompts = len(batch.rows), [_NO_PROMPT if row["prompt"] is None else row["prompt"] for row in batch.rows]
    rewards = _reward_results(trainer, batch.all_rewards)[trainer.accelerator.process_index * count :][:count]
    advantages = _as_decimals(batch.advantages)
    asked, answered = redact_secrets([list(batch.prompts), list(batch.completions)])
    completions = []
    for at, results in enumerate(rewards):
        if "episode_reward" in results:
            results["advantage"] = advantages[at]
        results |= _token_results(trainer, batch, at)
        texts = {"prompt": as_text(asked[at]), "completion": _answer(answered[at])}
        completions.append(Completion(prompt_id(as_text(prompts[at])), texts, results, {}))
    for name, values in batch.extras.items():
        with guard.watch(f"the extra column {name!r}"):
            _add_extra(completions, f"extra/{name}", values)
    for name in set(columns or ()) - batch.rows[0].keys():
        guard.warn(("columns", name), f"columns names {name!r}, but a batch has only {sorted(batch.rows[0])}.")
    with guard.watch("the data set's columns"):
        for completion, row in zip(completions, batch.rows, strict=True):
            completion.attributes = redacted_attributes(_columns(row, columns, batch.eval_dataset))
    return completions


def redacted_attributes(values: dict[str, Any]) -> dict[str, StoredAttribute]:
    """With secrets hidden as in the trainer's own table, also those that show only once an object is made text."""
    return {
        path: stored._replace(text_value=redact_secrets(stored.text_value))
        for path, stored in flatten_attributes(redact_secrets(values), lenient=True).items()
    }


def _answer(completion: Any) -> str:
    """A completion that is just one message reads like a plain one."""
    text = as_text(completion)
    return text if isinstance(completion, str) or len(completion) != 1 else text.removeprefix("assistant: ")


def _reward_results(trainer: GRPOTrainer, rewards: torch.Tensor) -> list[dict[str, float]]:
    """For the completions of all ranks. The arithmetic is the trainer's, in float32, so that what ties there ties here.

    NaN says that a function does not apply.
    """
    rewards, weights, given = rewards.cpu(), trainer.reward_weights.cpu(), trainer.reward_func_names
    names = [name if given.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(given)]
    group_size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    applies = ~rewards.isnan()
    scored, terms = applies.any(dim=1), rewards * weights
    columns = {"episode_reward": (terms.nansum(dim=1), scored)}
    for at, name in enumerate(names):
        columns[f"terms/{name}"] = terms[:, at], applies[:, at]
        if weights[at] != 1:
            columns[f"unweighted/{name}"] = rewards[:, at], applies[:, at]
    compared = "episode_reward"  # what the trainer compares within a group
    if trainer.multi_objective_aggregation == "normalize_then_sum":
        compared = "normalized_reward"
        columns[compared] = (_normalized(rewards, group_size) * weights).nansum(dim=1), scored
    results: list[dict[str, float]] = [{} for _ in rewards]
    for name, (values, present) in columns.items():
        for one, value, is_present in zip(results, _as_decimals(values), present.tolist(), strict=True):
            if is_present:
                one[name] = value
    for start in range(0, len(results), group_size):
        group = [one[compared] for one in results[start : start + group_size] if compared in one]
        if len(group) > 1 and all(map(math.isfinite, group)):
            results[start]["group_reward_std"] = statistics.stdev(group)  # exactly 0 if they are equal
    return results


def _normalized(rewards: torch.Tensor, group_size: int) -> torch.Tensor:
    """Each function's rewards as deviations from their group's mean, as under `normalize_then_sum`."""
    groups = rewards.view(-1, group_size, rewards.shape[1])
    scaled = (groups - groups.nanmean(dim=1, keepdim=True)) / (nanstd(groups, dim=1, keepdim=True) + 1e-4)
    highest = groups.masked_fill(groups.isnan(), -torch.inf).amax(dim=1, keepdim=True)
    are_equal = ((groups == highest) | groups.isnan()).all(dim=1, keepdim=True)
    return scaled.masked_fill(are_equal, 0).view(rewards.shape)


def _as_decimals(values: torch.Tensor) -> list[float]:
    """The shortest decimals that name these float32 values: 0.1, not 0.10000000149."""
    return [float(str(value)) for value in values.float().cpu().numpy()]


def _token_results(trainer: GRPOTrainer, batch: ScoredBatch, at: int) -> dict[str, float]:
    tokens = batch.completion_ids[at]
    by_model = np.ones(len(tokens), dtype=bool) if batch.model_masks is None else np.array(batch.model_masks[at], bool)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    results: dict[str, float] = {
        "episode_length": 1,
        "episode_truncated": len(tokens) > 0 and tokens[-1] not in (*trainer.eos_token_ids, tokenizer.pad_token_id),
        "completion_length": int(by_model.sum()),
        "prompt_length": len(batch.prompt_ids[at]),
    }
    if batch.logprobs is not None:
        known = [value for value in compress(batch.logprobs[at], by_model) if value is not None]
        results |= {"mean_logprob": math.fsum(known) / len(known)} if known else {}
    if trainer.tools:
        results["tool_calls"] = sum(len(message.get("tool_calls") or ()) for message in batch.completions[at])
    return results


def _add_extra(completions: list[Completion], name: str, values: Any) -> None:
    """A number becomes a result, and anything else a text. They are outcomes, so they must not pass for causes."""
    count = len(completions)
    values = values if isinstance(values, list) else [values] * count
    if len(values) % count:
        raise ValueError(f"it has {len(values)} values for {count} completions")
    for at, value in enumerate(values):
        repeat, place = divmod(at, count)  # several reward functions may log one column
        for path, given in leaves(f"{name}_{repeat}" if repeat else name, value):
            check_name("its name", path)  # or it would cost the completion's other results
            leaf = given.tolist() if hasattr(given, "tolist") else given
            if isinstance(leaf, Real):
                completions[place].results[path] = float(leaf)
            else:
                completions[place].texts[path] = redact_secrets(leaf if isinstance(leaf, str) else _as_json(leaf))


def _as_json(value: object) -> str:
    return json.dumps(redact_secrets(value), ensure_ascii=False, default=str)  # quoting could disguise a secret


def _columns(row: dict[str, Any], chosen: Sequence[str] | None, eval_dataset: str | None) -> dict[str, Any]:
    names = [name for name in row if name not in _NOT_ATTRIBUTES] if chosen is None else set(chosen) & row.keys()
    columns = {name: _image_id(row[name]) if name in _IMAGE_COLUMNS else row[name] for name in names}
    return columns if eval_dataset is None else {"eval_dataset": eval_dataset, **columns}


def _image_id(images: Any) -> str | None:
    """Tells apart the rows that ask the same question of different images."""
    given = images if isinstance(images, list) else [] if images is None else [images]
    digest = hashlib.sha256()
    for image in given:
        digest.update(image.tobytes() if hasattr(image, "tobytes") else str(image).encode())
    return f"image-{digest.hexdigest()[:12]}" if given else None
