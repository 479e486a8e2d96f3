"""Hooks where RLlib offers no callback, and the versions of RLlib that they fit."""

from collections.abc import Callable
from functools import partial
from typing import Any

from metrana.model.errors import MetranaValidationError
from metrana.recording import RecordingOptions
from metrana.recording.known_versions import require_known_version, version_of


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one object's method to `wrapper(original, ...)`. Its class is left alone.

    Never use this on a user's environment: a copy of it would step the original.
    """
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


def watch(owner: Any, method: str, receiver: Callable[[Any], None]) -> None:
    """Show `receiver` what each call of one object's method returns."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        receiver(result)
        return result

    wrap(owner, method, call)


def check_support(config: Any, options: RecordingOptions) -> None:
    """Refuse a configuration that this version of RLlib would have recorded wrongly, or not at all."""
    require_known_version("ray", "MetranaCallback")
    if not getattr(config, "enable_env_runner_and_connector_v2", False) or version_of("ray") >= (2, 43):
        return
    is_multi_agent = config.is_multi_agent() if callable(config.is_multi_agent) else config.is_multi_agent
    # Before Gymnasium 1.0 a runner's vector resets within the last step, and returns the reset's results for it.
    reading = [name for name in ("info_keys", "terms", "record", "metrics", "env_attributes") if getattr(options, name)]
    if is_multi_agent:  # its runner has no vector to watch
        refused = "a multi-agent environment"
    elif reading and version_of("gymnasium") < (1, 0):
        refused = " and ".join(reading)
    else:
        return
    raise MetranaValidationError(
        f"On RLlib's new API stack, recording {refused} needs Ray 2.43 or later. Upgrade Ray, or use the old stack: "
        "config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)."
    )
