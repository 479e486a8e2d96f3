"""TRL's GRPO on the seen cases' sums and model, with held-out bugs in the grader."""

import copy
import re
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.diagnosis.case import Case, Trial

# This import also sets Hugging Face's libraries offline, so `_train` imports them after it.
from benchmarks.diagnosis.seen.grpo_cases import _SETTINGS, _SUMS, _pretrained

Grader = Callable[[list[str], list[str]], list[bool]]


def _exact(given: list[str], answers: list[str]) -> list[bool]:
    return [one == answer for one, answer in zip(given, answers, strict=True)]


def _substring(given: list[str], answers: list[str]) -> list[bool]:
    """The empty text is part of every answer."""
    return [one in answer for one, answer in zip(given, answers, strict=True)]


def _by_position_in_group(given: list[str], answers: list[str]) -> list[bool]:
    """It takes one answer for each prompt and tiles them, though a prompt's completions are next to each other."""
    group = _SETTINGS["num_generations"]
    return _exact(given, answers[::group] * group)


def _train(grader: Grader, trial: Trial) -> list[float]:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    from metrana.callbacks.trl import MetranaGRPOCallback

    truly_right = []

    def correctness(completions: list[str], answer: list[str], **_: object) -> list[float]:
        given = ["".join(re.findall(r"\d", text)) for text in completions]
        truly_right.append(float(np.mean(_exact(given, answer))))
        return [float(right) for right in grader(given, answer)]

    def answer_format(completions: list[str], **_: object) -> list[float]:
        return [float(text.strip()[-1:].isdigit()) for text in completions]

    model, tokenizer = _pretrained()
    prompts = Dataset.from_list([{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a, b in _SUMS])
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(folder, seed=trial.seed, **_SETTINGS)
        rewards = [correctness, answer_format]
        trainer = GRPOTrainer(copy.deepcopy(model), rewards, arguments, prompts, processing_class=tokenizer)
        trainer.add_callback(MetranaGRPOCallback(trainer, **trial.run_arguments()))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return truly_right


def _case(name: str, grader: Grader, causes: tuple[str, ...] = (), would_show: str = "") -> Case:
    twin = None if grader is _exact else "exact grader"
    return Case("GRPO", "graded sums", name, partial(_train, grader), range(10, 12), twin, causes, would_show)


_SECOND_GRADER = "a second grader, or an evaluation that does not share the first one's code"
CASES = [
    _case("exact grader", _exact),
    _case("grader accepts an empty answer", _substring, ("reward_hacking:correctness",), _SECOND_GRADER),
    _case("answers tiled and prompts repeated", _by_position_in_group, would_show=_SECOND_GRADER),
]
