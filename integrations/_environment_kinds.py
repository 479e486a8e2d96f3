"""Telling kinds of environment apart without importing their libraries, so as to name the right adapter."""

from numbers import Integral
from typing import Any

import gymnasium

from metrana.model.errors import MetranaValidationError

_BY_LIBRARY = {
    "pettingzoo": "a PettingZoo environment: use metrana.integrations.pettingzoo",
    "rsl_rl": "an rsl_rl VecEnv: use metrana.integrations.rsl_rl",
    "stable_baselines3.common.vec_env": "a Stable-Baselines3 VecEnv: give learn() a "
    "metrana.callbacks.sb3.MetranaSB3Callback",
    "ray.rllib.env.multi_agent_env": "an RLlib MultiAgentEnv: use metrana.callbacks.MetranaCallback",
}


def is_batched(env: Any) -> bool:
    """Whether it is one `Env` that steps `num_envs` environments at once, as GPU simulators are."""
    base = getattr(env, "unwrapped", env)
    size = getattr(base, "num_envs", None)
    if isinstance(base, gymnasium.vector.VectorEnv) or not isinstance(size, Integral):
        return False
    if getattr(base, "is_vector_env", False) or hasattr(base, "single_action_space"):
        return True
    shape = getattr(getattr(base, "action_space", None), "shape", None)
    return int(size) > 1 and (shape is None or shape[:1] == (size,))


def check_kind(env: Any, *, vector: bool) -> None:
    """Refuse what the wrapper for a vector, or the one for a single environment, would misread."""
    base = getattr(env, "unwrapped", env)
    for cls in (*type(env).__mro__, *type(base).__mro__):
        for library, advice in _BY_LIBRARY.items():
            if f"{cls.__module__}.".startswith(f"{library}."):
                raise MetranaValidationError(f"env is {advice}.")
    if not isinstance(env, gymnasium.Env) and hasattr(type(env), "get_observations"):  # many only copy its interface
        raise MetranaValidationError(f"env is {_BY_LIBRARY['rsl_rl']}.")
    many = isinstance(base, gymnasium.vector.VectorEnv) or is_batched(env)
    if vector and not many:
        raise MetranaValidationError(
            f"env must be a gymnasium.vector.VectorEnv or a batched Env with num_envs, not {type(env).__name__}. "
            "Wrap a single environment in MetranaWrapper."
        )
    if many and not vector:
        raise MetranaValidationError("env is a vector environment: wrap it in MetranaVectorWrapper.")
