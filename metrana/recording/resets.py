"""What it takes to repeat a Gymnasium environment's reset, as plain data."""

import json
from collections.abc import Mapping
from typing import Any


def describe_reset(env: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Call just before `env.reset(**arguments)`. It draws no random number. None if the reset cannot be described."""
    try:
        seed = arguments.get("seed")
        state = env.unwrapped.np_random.bit_generator.state if seed is None else None
        env_id = getattr(env.unwrapped.spec, "id", None)
        start = {"seed": seed, "options": arguments.get("options"), "np_random": state, "env_id": env_id}
        return json.loads(json.dumps(start, default=lambda array: array.tolist()))
    except Exception:  # options that are no plain data, or a generator of the environment's own kind
        return None
