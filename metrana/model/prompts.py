"""A language model's prompts as environments."""

import hashlib


def prompt_id(text: str) -> str:
    """The id of a prompt's environment: the same in every run, whether it was logged or imported."""
    return "prompt-" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:12]
