"""A small GRPO training whose reward functions note what they are shown. Run as a script, it is one of two ranks."""

import json
import sys
from pathlib import Path

from tests.support import language_model

ROWS = [
    {"prompt": "2 + 2 =", "source": "sums", "level": 1},
    {"prompt": "The capital of France is", "source": "facts", "level": None},
    {"prompt": "Say 'it'; DROP TABLE runs; --", "source": "unscored", "level": 3},
    {"prompt": "Anything goes", "source": "flat", "level": 4},
]


def trainer_of(folder, *, rows=ROWS, others=(), **settings):
    """The trainer, and the list in which each completion is noted."""
    from datasets import Dataset
    from trl import GRPOTrainer

    noted = []

    def letters(prompts, completions, completion_ids, source, trainer_state, **_):
        rewards = [
            {"unscored": None, "flat": 0.1}.get(kind, sum(ids) / 1000)
            for kind, ids in zip(source, completion_ids, strict=True)
        ]
        place = {"step": trainer_state.global_step, "evaluation": not trainer.model.training}
        for prompt, text, ids, kind, reward in zip(prompts, completions, completion_ids, source, rewards, strict=True):
            noted.append({"prompt": prompt, "text": text, "ids": ids, "source": kind, "letters": reward, **place})
        return rewards

    async def judge(source, **_):
        return [2.0 if kind == "sums" else None for kind in source]

    model, tokenizer = language_model.model(**language_model.TINY), language_model.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    data = Dataset.from_list(rows)
    settings = {"reward_weights": [1, 0.1, *(1 for _ in others)], "per_device_eval_batch_size": 4, **settings}
    trainer = GRPOTrainer(
        model,
        [letters, judge, *others],
        language_model.settings(folder, **settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        reward_processing_classes=[None, None, *(tokenizer for _ in others)],
    )
    return trainer, noted


if __name__ == "__main__":
    import os

    import torch.distributed

    from metrana.callbacks.trl import MetranaGRPOCallback

    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    # A file in place of the TCP store, which would listen on every interface.
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    trainer, noted = trainer_of(folder, per_device_train_batch_size=3, num_generations=6, ddp_backend="gloo")
    trainer.add_callback(MetranaGRPOCallback(trainer, run_name="run", store=folder / "metrana.db", strict=True))
    trainer.train()
    (folder / f"{rank}.json").write_text(json.dumps(noted))
    torch.distributed.destroy_process_group()
