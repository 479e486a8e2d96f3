"""A language model's prompts as environments."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any


def prompt_id(text: str) -> str:
    """The id of a prompt's environment: the same in every run, whether it was logged or imported."""
    return "prompt-" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:12]


def as_text(content: str | Sequence[Mapping[str, Any]]) -> str:
    """Text as it is, and a conversation with a paragraph for each message."""
    if isinstance(content, str):
        return content
    return "\n\n".join(map(_message, content))


def _message(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or f"<{part.get('type')}>" for part in content)
    others = {key: value for key, value in message.items() if key not in ("role", "content") and value}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in sorted(others.items())]
    return "\n".join([f"{message.get('role')}: {content}", *lines])
