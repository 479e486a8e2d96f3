"""A GRPO training whose completions and rewards are scripted. Run as a program, it is one of two ranks."""

import json
import os
import sys
from pathlib import Path

from tests.support import language_model

# isort: split
import torch.distributed
from datasets import Dataset
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, set_seed
from trl import GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

ROWS = [
    {"prompt": "2 + 2 =", "source": "sums", "level": 1},
    {"prompt": "The capital of France is", "source": "facts", "level": None},
    {"prompt": "Say 'it'; DROP TABLE runs; --", "source": "unscored", "level": 3},
    {"prompt": "Anything goes", "source": "flat", "level": 4},
]
TINY = {"vocab_size": 384, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MASKED_TOKENS = 4  # of each completion, as if an environment had written them


def text_of(serial):
    return f"answer {serial}"


def is_cut_off(serial):
    return serial % 3 == 0


def score_of(source, serial):
    return {"unscored": None, "flat": 0.25}.get(source, serial / 8)


def score(source, serial, log_extra, **_):
    log_extra("verdict", [None if number % 2 else f"verdict {number}" for number in serial])
    return list(map(score_of, source, serial))


async def judge(source, **_):
    return [2.0 if kind == "sums" else None for kind in source]


def plain_trainer(folder, rewards, rows, *, arguments=(), **settings):
    set_seed(0)
    tokenizer = ByT5Tokenizer(chat_template=qwen3_chat_template)
    config = language_model.settings(folder, per_device_eval_batch_size=4, **settings)
    data, model = Dataset.from_list(rows), LlamaForCausalLM(LlamaConfig(**TINY))
    return GRPOTrainer(model, rewards, config, data, processing_class=tokenizer, **dict(arguments))


def scripted_trainer(folder, first_serial=0, rows=ROWS, **settings):
    """The trainer, and the list in which each completion is noted. Each has a serial number, which decides the rest."""
    noted = []

    def rollout(prompts, trainer):
        encode, evaluation = trainer.processing_class.encode, not trainer.model.training
        serials = list(range(first_serial + len(noted), first_serial + len(noted) + len(prompts)))
        place = {"rl_step": trainer.state.global_step + (not evaluation), "evaluation": evaluation}
        noted.extend({"prompt": text, "serial": number, **place} for text, number in zip(prompts, serials, strict=True))
        tokens = [encode(text_of(number), add_special_tokens=not is_cut_off(number)) for number in serials]
        masks = [[1] + [0] * MASKED_TOKENS + [1] * (len(ids) - 1 - MASKED_TOKENS) for ids in tokens]
        return {
            "prompt_ids": [encode(text, add_special_tokens=False) for text in prompts],
            "completion_ids": tokens,
            "logprobs": [[-0.5 * flag for flag in mask] for mask in masks],
            "env_mask": masks,
            "serial": serials,
        }

    arguments = {"rollout_func": rollout, "eval_dataset": {"held_out": Dataset.from_list(ROWS[:2])}}
    settings = {"reward_weights": [1, 0.5], "scale_rewards": "none", **settings}
    return plain_trainer(folder, [score, judge], rows, arguments=arguments, **settings), noted


if __name__ == "__main__":
    from metrana.callbacks.trl import MetranaGRPOCallback

    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    # A file in place of the TCP store, which would listen on every interface.
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    for name in ("data", "tensor"):
        if name == "data":  # a group of 4 lies across the two ranks
            sizes = {"per_device_train_batch_size": 2, "num_generations": 4}
            trainer, noted = scripted_trainer(folder, 1000 * rank, ddp_backend="gloo", **sizes)
        else:  # Accelerate shards no model over CPUs, so these ranks only hold the same completions, as shards do
            trainer, noted = scripted_trainer(folder, rows=ROWS[:1] * 4, ddp_backend="gloo")
            assert trainer._tp_size == 1
            trainer._tp_size = 2
        trainer.add_callback(MetranaGRPOCallback(trainer, run_name=name, store=folder / "metrana.db", strict=True))
        trainer.train()
        (folder / f"{name}-{rank}.json").write_text(json.dumps(noted))
    torch.distributed.destroy_process_group()
