"""Reading a TorchRL batch as NumPy arrays whose first axis is all of its steps, row after row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from metrana.model.device_aggregates import is_on_device
from metrana.recording.options import SUCCESS_KEYS
from metrana.recording.values import as_array, entry_names, leaves

from ._torchrl_trajectories import StepFlags

Arrays = dict[str, np.ndarray]

_FLAGS = ("done", "terminated", "truncated")
_NOT_OBSERVED = (
    *_FLAGS,
    *SUCCESS_KEYS,
    "reward",
    "episode_reward",
    "step_count",
    "is_init",
    "mask",
    "action_mask",
    "info",
)


@dataclass
class Actor:
    """The environment as a whole, or one agent of a group."""

    labels: dict[str, str] | None
    before: TensorDictBase  # its entries at the root of the batch
    after: TensorDictBase  # those under "next"


class Batch:
    """A collector's batch, or the result of `env.rollout`.

    Attributes:
        steps: The TensorDict, with time as its last axis.
    """

    def __init__(self, steps: TensorDictBase) -> None:
        if "time" in steps.names[:-1]:
            time = steps.names.index("time")
            steps = steps.permute(*(axis for axis in range(steps.ndim) if axis != time), time)
        self.steps, self._size = steps, steps.numel()
        self._groups = [
            name
            for name, inner in steps["next"].items()
            if isinstance(inner, TensorDictBase) and _is_group(inner, steps)
        ]
        skipped = steps.get("steps_to_next_obs", None)
        self._looks_ahead = None if skipped is None or (skipped <= 1).all() else self._one_each(skipped) > 1

    def flags(self) -> StepFlags:
        steps, after = self.steps, self.steps["next"]
        agents_after, agents_before = (self._agent_flags(place, "done") for place in (after, steps))
        done = self._one_each(after["done"]) if "done" in after else np.asarray(agents_after.all(axis=1))
        if "terminated" in after:
            terminated = done & self._one_each(after["terminated"])
        else:
            terminated = done & (self._agent_flags(after, "terminated").all(axis=1) | ("done" in after))
        truncated = done & (self._one_each(after["truncated"]) if "truncated" in after else ~terminated)
        ids, mask = (steps.get(("collector", key), None) for key in ("traj_ids", "mask"))
        ids = None if ids is None else self._one_each(ids)
        real = np.ones(self._size, dtype=bool) if mask is None else self._one_each(mask)
        # A worker that was stopped early pads with the id -1, while `split_trajs` pads with zeros.
        has_zero_padding = ids is not None and bool((~real & (ids >= 0)).any())
        real = real & (~self._repeated_ends(done) if ids is None else ids >= 0)
        env_index = self._one_each(np.asarray(_as_list(steps["env_index"]))) if "env_index" in steps else None
        return StepFlags(
            row_length=steps.shape[-1],
            real=real,
            done=done,
            terminated=terminated,
            truncated=truncated,
            agent_was_done=np.asarray(agents_before.any(axis=1)),
            agent_is_done=np.asarray(agents_after.any(axis=1)),
            ids=ids if env_index is None else None,
            env_index=env_index,
            is_split=mask is not None,
            row_is_trajectory=has_zero_padding,
            states=self._states,
        )

    def actors(self) -> list[Actor]:
        """The environment if it has a reward of its own, and each agent of a group that has rewards."""
        steps, after = self.steps, self.steps["next"]
        actors = [Actor(None, steps, after)] if "reward" in after else []
        for group in self._groups:
            for index in range(after[group].shape[-1] if "reward" in after[group] else 0):
                labels = {"agent": f"{group}_{index}", "policy": group}
                actors.append(Actor(labels, steps[group][..., index], after[group][..., index]))
        if not actors:
            raise LookupError("it has no reward, neither at ('next', 'reward') nor in a group of agents")
        return actors

    def reward(self, actor: Actor) -> np.ndarray:
        # `MultiStep` puts a discounted sum in the place of the environment's reward.
        given = actor.after.get("original_reward", None)
        rewards = entries(self.after_step(actor, "reward") if given is None else self.arrays("reward", given))
        if len(rewards) != 1:
            raise ValueError(f"a reward must be one number, not {len(rewards)}")
        return rewards.popitem()[1]

    def presence(self, actor: Actor, reward: np.ndarray) -> np.ndarray:
        """Where the actor takes part. In a game of turns, an agent can be paid while another acts."""
        if actor.labels is None:
            return np.ones(self._size, dtype=bool)
        return np.asarray(
            (self.flag(actor.before, "mask", True) & ~self.flag(actor.before, "done", False)) | (reward != 0)
        )

    def flag(self, place: TensorDictBase, key: str, default: bool) -> np.ndarray:
        value = place.get(key, None)
        if value is None or value.numel() != self._size:  # an entry of that name for another purpose
            return np.full(self._size, default)
        return self._one_each(value).astype(bool)

    def after_step(self, actor: Actor, key: str) -> Arrays:
        """An entry of "next" as the environment gave it. `MultiStep` has put a later step's value in its place."""
        arrays = self.arrays(key, look_up(actor.after, key))
        if self._looks_ahead is None:
            return arrays
        if not has(actor.before, key):
            raise LookupError(f"MultiStep has overwritten ('next', {key!r}), and the batch has no other copy of it")
        for path, before in self.arrays(key, look_up(actor.before, key)).items():
            (places,) = self._looks_ahead.nonzero()
            arrays[path] = arrays[path].copy()
            arrays[path][places] = before[places + 1]  # what one step leaves is what the next begins with
        return arrays

    def arrays(self, name: str, value: Any) -> Arrays:
        """A tensor, or each one of a group, by path. Text within a group is left out."""
        shape, arrays = tuple(self.steps.shape), {}
        for path, leaf in leaves(name, value):
            if isinstance(leaf, torch.Tensor | np.ndarray) or not isinstance(value, Mapping):
                array = as_array(leaf)
                if array.shape[: len(shape)] != shape:
                    raise ValueError(f"{path!r} has shape {list(array.shape)}, which must begin with {list(shape)}")
                arrays[path] = array.reshape(self._size, *array.shape[len(shape) :])
        return arrays

    def summarised(self, actor: Actor) -> dict[str, Any]:
        """The actor's action and observation, each left on its device.

        Without the key "observation", it is made of the entries that both the root and "next" have, flags apart.
        """
        before = actor.before
        keys = ["observation"]
        if not has(before, "observation"):
            shared = sorted(set(before.keys()) & set(actor.after.keys()))
            keys = [key for key in shared if key not in (*_NOT_OBSERVED, *self._groups) and not key.startswith("_")]
        named = {key if key == "observation" else f"observation/{key}": before.get(key) for key in keys}
        parts = {}
        for path, leaf in leaves("", {**named, "action": before.get("action", None)}):
            if isinstance(leaf, torch.Tensor) and not (leaf.is_nested or leaf.is_complex()):
                steps = leaf.detach().reshape(self._size, *leaf.shape[self.steps.ndim :])
                parts[path] = steps if is_on_device(steps) else as_array(steps)
        return parts

    def _states(self, places: np.ndarray, after: bool) -> list[int]:
        before, following = self.steps, self.steps["next"]
        shared = set(before.keys(True, True)) & set(following.keys(True, True))
        keys = sorted((key for key in shared if key not in (*_FLAGS, "reward")), key=str)
        arrays = self.arrays("", {str(key): (following if after else before)[key] for key in keys}).values()
        return [hash(b"".join(array[at].tobytes() for array in arrays)) for at in places]

    def _one_each(self, value: Any) -> np.ndarray:
        return as_array(value).reshape(self._size)

    def _agent_flags(self, place: TensorDictBase, key: str) -> np.ndarray:
        """`[steps, agents]`, for the groups that have this flag."""
        flags = [place.get((group, key), None) for group in self._groups]
        arrays = [as_array(flag).reshape(self._size, -1) for flag in flags if flag is not None]
        return np.concatenate([np.zeros((self._size, 0), dtype=bool), *arrays], axis=1)

    def _repeated_ends(self, done: np.ndarray) -> np.ndarray:
        """Under `break_when_all_done`, a row repeats its last step until the longest row has ended."""
        rows = done.reshape(-1, self.steps.shape[-1])
        repeats = (rows.cumsum(axis=1) > rows).ravel()  # every step after a row's first end
        if not repeats.any() or not done[repeats].all() or rows[:, :-1].any(axis=1).all():
            return np.zeros_like(done)
        (places,) = repeats.nonzero()
        is_padding = all(
            np.array_equal(array[places], array[places - 1], equal_nan=True)
            for array in self.arrays("", self.steps).values()
        )
        return np.asarray(repeats & is_padding)


def has(place: TensorDictBase, key: str) -> bool:
    return place.get(tuple(key.split("/")), None) is not None


def look_up(place: TensorDictBase, key: str) -> Any:
    if not has(place, key):
        raise LookupError(f"the batch has no such key. It has: {', '.join(sorted(place.keys()))}")
    return place.get(tuple(key.split("/")))


def entries(arrays: Arrays) -> Arrays:
    """One number a step for each entry of these arrays. TorchRL gives single numbers a last axis of length 1."""
    numbers: Arrays = {}
    for path, array in arrays.items():
        columns = array.reshape(len(array), -1).T
        numbers.update(zip([path] if len(columns) == 1 else entry_names(path, array.shape[1:]), columns, strict=True))
    return numbers


def _is_group(inner: TensorDictBase, steps: TensorDictBase) -> bool:
    return bool(inner.ndim == steps.ndim + 1) and any(key in inner for key in ("reward", *_FLAGS))


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
