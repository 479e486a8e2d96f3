"""Supertypes and rollout parameters as environment attributes, under the same paths on every route."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from metrana.model.limits import MAX_ATTRIBUTE_NESTING


def sampled_types(env: Any) -> dict[str, Any]:
    """What the environment and its agents drew from their supertypes at the latest reset."""
    agents = getattr(env, "agents", None)
    agents = agents if isinstance(agents, Mapping) else {}
    agent_types = {agent_id: getattr(agent, "type", None) for agent_id, agent in agents.items()}
    return _plain({"env_type": getattr(env, "env_type", None), "agent_type": agent_types})


def rollout_attributes(rollout: Any) -> dict[str, Any]:
    """A rollout's place in its sweep. Its supertypes hold plain values, since Phantom allows no sampler there."""
    config = dict(rollout.env_config or {})
    return _plain(
        {
            "rollout_id": rollout.rollout_id,
            "repeat_id": rollout.repeat_id,
            "params": rollout.rollout_params,
            "env_type": config.pop("env_supertype", None),
            "agent_type": config.pop("agent_supertypes", None),
            "env_config": config,
        }
    )


def _plain(value: Any, depth: int = 0) -> Any:
    """Dataclasses become dicts, and so one attribute a field. Containers are copied: the episode may change them."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) and depth < MAX_ATTRIBUTE_NESTING:
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, list | set) or hasattr(value, "__array__") else value
