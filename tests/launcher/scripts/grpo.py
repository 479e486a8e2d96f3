"""TRL's GRPO on a tiny model, reporting to wandb and to TensorBoard."""

import json
import sys

import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

folder, rewards = sys.argv[1], []


def length(completions, **_):
    rewards.extend(scores := [float(len(text)) for text in completions])
    return scores


transformers.set_seed(0)
config = transformers.AutoConfig.from_pretrained(folder, n_layer=1, n_embd=16, n_head=2)
settings = GRPOConfig(
    "out",
    run_name="sums",
    report_to=["wandb", "tensorboard"],
    max_steps=3,
    logging_steps=1,
    per_device_train_batch_size=4,
    num_generations=2,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    max_completion_length=4,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = GRPOTrainer(
    transformers.AutoModelForCausalLM.from_config(config),
    length,
    settings,
    Dataset.from_list([{"prompt": "1 + 1 ="}, {"prompt": "2 + 2 ="}]),
    processing_class=transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>"),
)
trainer.train()
print(json.dumps(rewards))
