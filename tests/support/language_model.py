"""A real tokenizer with a tiny model, and the settings that keep Hugging Face's libraries off the network."""

import os
import sys
from pathlib import Path

from tests.support.parts import missing_part

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", TOKENIZERS_PARALLELISM="false")

FOLDER = Path(sys.prefix, "share", "metrana-test-model")
TINY = {"n_layer": 1, "n_embd": 16, "n_head": 2}


def tokenizer():
    from transformers import AutoTokenizer

    if not (FOLDER / "tokenizer.json").exists():
        missing_part("The test model is missing: run scripts/fetch_test_model.py")
    return AutoTokenizer.from_pretrained(FOLDER, pad_token="<|endoftext|>")


def model(kind="AutoModelForCausalLM", **settings):
    """DistilGPT2's architecture with random weights, changed by `settings`."""
    import transformers

    transformers.set_seed(0)
    return getattr(transformers, kind).from_config(transformers.AutoConfig.from_pretrained(FOLDER, **settings))


def settings(folder, **others):
    from trl import GRPOConfig

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1000}
    cheap = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_completion_length": 4}
    batch = {"per_device_train_batch_size": 4, "num_generations": 2, "max_steps": 3}
    return GRPOConfig(str(folder), **{**quiet, **cheap, **batch, **others})
