"""Download the tokenizer and configuration that the tests of TRL build their tiny model from. No weights are needed.

They go into the virtual environment that runs this script, so that the tests themselves run offline.
"""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import hf_hub_download

FOLDER = Path(sys.prefix, "share", "metrana-test-model")

for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
    if not (FOLDER / name).exists():
        hf_hub_download("distilbert/distilgpt2", name, local_dir=FOLDER)
