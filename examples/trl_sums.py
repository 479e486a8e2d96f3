"""Train a language model on sums with TRL's GRPO, then read its answers to one prompt. It downloads the model.

python examples/trl_sums.py
"""

import argparse
import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from metrana.callbacks.trl import MetranaGRPOCallback, prompt_id
from metrana.query import QueryClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--steps", type=int, default=12)
options = parser.parse_args()

rows = [
    {"prompt": f"{a} + {b} =", "answer": str(a + b), "source": "small" if a + b < 10 else "large"}
    for a, b in [(1, 1), (2, 2), (7, 8), (9, 4)]
]


def correct(completions, answer, **_):
    return [float(text.split()[:1] == [right]) for text, right in zip(completions, answer, strict=True)]


def begins_with_a_number(completions, **_):
    return [float(text.strip()[:1].isdigit()) for text in completions]


with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        max_steps=options.steps,
        learning_rate=1e-5,
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=4,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = GRPOTrainer(options.model, [correct, begins_with_a_number], settings, Dataset.from_list(rows))
    trainer.add_callback(callback := MetranaGRPOCallback(trainer))
    trainer.train()

with QueryClient() as client:
    name, prompt = callback.run.name, prompt_id("2 + 2 =")
    print("The answers to 2 + 2:")
    answers = client.fetch_rl_episodes(name, environments=prompt, texts="completion", series_summaries="terms/*:last")
    print(answers.to_string())
    print("\nThe groups that taught nothing:")
    print(client.fetch_rl_episodes(name, filter="group_reward_std:last == 0", texts="prompt"))
    print("\nThe reward by source:")
    print(client.aggregate_rl_episodes(name, "episode_reward:last", group_by="source"))
