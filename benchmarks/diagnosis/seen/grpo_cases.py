"""TRL's GRPO on sums, from a tiny language model that has been taught to answer about half of them."""

import copy
import functools
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import tokenizers
import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.diagnosis.case import Case, Trial
from metrana.callbacks.trl import MetranaGRPOCallback

_WORDS = ["<pad>", "<eos>", "+", "=", "so", *"0123456"]
_SUMS = [(a, b) for a in range(4) for b in range(4)]
_SETTINGS = {
    "max_steps": 80,
    "learning_rate": 5e-4,
    "num_generations": 8,
    "per_device_train_batch_size": 64,
    "max_completion_length": 8,
    "reward_weights": [1, 0.05],
    "logging_steps": 1,
    "activation_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


@functools.cache
def _pretrained() -> tuple[GPT2LMHeadModel, PreTrainedTokenizerFast]:
    """Its answers are a few times "so" and then a number, which is the sum in half of its examples."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: place for place, word in enumerate(_WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    torch.manual_seed(0)
    shape = {
        "vocab_size": len(_WORDS),
        "n_positions": 16,
        "n_layer": 1,
        "n_embd": 32,
        "initializer_range": 0.15,
        "n_head": 4,
    }
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, pad_token_id=0, bos_token_id=1, eos_token_id=1))
    optimiser, random = torch.optim.Adam(model.parameters(), 5e-3), np.random.default_rng(0)
    for _ in range(900):
        texts = [
            f"{a} + {b} = {'so ' * (1 + random.geometric(0.5) % 6)}{random.choice([a + b, random.integers(7)])} <eos>"
            for a, b in 3 * _SUMS
        ]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        optimiser.zero_grad()
        model(**tokens, labels=tokens["input_ids"].where(tokens["attention_mask"] == 1, -100)).loss.backward()
        optimiser.step()
    return model, tokenizer


@dataclass(frozen=True)
class Training:
    settings: Mapping[str, Any] = field(default_factory=dict)
    answers_are_integers: bool = False
    large_sums_off_by_ten: bool = False

    def __call__(self, trial: Trial) -> list[float]:
        torch.set_num_threads(1)
        curve = []

        def accuracy(prompts: list[str], completions: list[str], answer: list[object], **_: object) -> list[float]:
            given = ["".join(text.split()[-1:]) for text in completions]
            sums = [str(int(prompt[0]) + int(prompt[4])) for prompt in prompts]
            curve.append(np.mean([one == other for one, other in zip(given, sums, strict=True)]))
            return [float(one == other) for one, other in zip(given, answer, strict=True)]

        def reasoning(completions: list[str], **_: object) -> list[float]:
            return [text.count("so") / 8 for text in completions]

        rows = []
        for a, b in _SUMS:
            source = "large" if a + b > 4 else "small"
            answer = a + b + 10 * (self.large_sums_off_by_ten and source == "large")
            answer = answer if self.answers_are_integers else str(answer)
            rows.append({"prompt": f"{a} + {b} =", "answer": answer, "source": source})
        model, tokenizer = _pretrained()
        with tempfile.TemporaryDirectory() as folder:
            settings = GRPOConfig(folder, seed=trial.seed, **{**_SETTINGS, **self.settings})
            data = Dataset.from_list(rows)
            trainer = GRPOTrainer(
                copy.deepcopy(model), [accuracy, reasoning], settings, data, processing_class=tokenizer
            )
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(MetranaGRPOCallback(trainer, **trial.run_arguments()))
            trainer.train()
        return curve


def _faulty(name: str, training: Training, *causes: str) -> Case:
    return Case("GRPO", "sums", name, training, twin="healthy", causes=causes)


CASES = [
    Case("GRPO", "sums", "healthy", Training(), range(3)),
    Case("GRPO", "sums", "accuracy alone", Training({"reward_weights": [1, 0]}), range(3, 5)),
    _faulty("completions cut off", Training({"max_completion_length": 2}), "no_signal"),
    _faulty("temperature near 0", Training({"temperature": 0.01}), "no_signal", "policy_collapse"),
    _faulty(
        "grader compares text with integers",
        Training({"reward_weights": [1, 0]}, answers_are_integers=True),
        "no_signal",
    ),
    _faulty("length outweighs accuracy", Training({"reward_weights": [1, 20]}), "reward_hacking:reasoning"),
    _faulty("wrong answers for one source", Training(large_sums_off_by_ten=True), "weak_slice"),
    _faulty("learning rate 100 times too high", Training({"learning_rate": 0.05}), "unstable_updates"),
]
