"""The adapters that the `wandb` library has for trainers."""
