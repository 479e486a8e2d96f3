"""Checks of `log_rollout`'s arguments. They come out as NumPy arrays with time as the first axis."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_ATTRIBUTE_NESTING
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.model.tracker import NEXT_STEP, SAME_STEP, autoreset_mode
from metrana.write.calls.validation import as_position, check_environments, check_name, refuse, series_identity
from metrana.write.traces.blocks import checked_layout

Arrays = dict[str, np.ndarray]


@dataclass
class Rollout:
    """One call's arguments. The arrays are `[T, N, ...]`, and may share the caller's memory."""

    env_ids: tuple[str, ...]
    rl_step: int
    autoreset: str
    after_reset: bool
    evaluation: bool
    labels: tuple[tuple[str, str], ...]  # without that of evaluation
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None
    series: Arrays  # with the reward
    terms: Arrays  # named in full
    traces: Arrays
    finals: Arrays
    attributes: Arrays

    def copy(self) -> "Rollout":
        def copied(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: array.copy() for name, array in value.items()}
            return value.copy() if isinstance(value, np.ndarray) else value

        return replace(self, **{name: copied(value) for name, value in vars(self).items()})


def checked_rollout(
    rewards: Any,
    terminated: Any,
    truncated: Any,
    *,
    rl_step: Any,
    time_axis: Any,
    env_id: Any,
    autoreset: Any,
    valid: Any,
    series: Any,
    terms: Any,
    traces: Any,
    finals: Any,
    attributes: Any,
    evaluation: Any,
    labels: Any,
    after_reset: Any,
) -> Rollout:
    rewards = as_numbers("rewards", rewards)
    shape = _Shape(rewards.shape, time_axis)
    own_labels = dict(series_identity("reward", Scale.ENVIRONMENT_STEP, labels, evaluation).labels)
    evaluation = own_labels.pop(EVALUATION_LABEL, None) is not None
    terminated = shape.flags("terminated", terminated)
    rollout = Rollout(
        env_ids=shape.environments(env_id, "eval" if evaluation else "env"),
        rl_step=as_position("rl_step", rl_step),
        # A loop that resets by hand leaves no row for the reset.
        autoreset=NEXT_STEP if autoreset_mode(autoreset) == NEXT_STEP else SAME_STEP,
        after_reset=bool(after_reset),
        evaluation=evaluation,
        labels=tuple(own_labels.items()),
        terminated=terminated,
        truncated=np.zeros_like(terminated) if truncated is None else shape.flags("truncated", truncated),
        valid=None if valid is None else shape.flags("valid", valid),
        series={name: shape.reals(*given) for name, *given in _entries("series", series)},
        terms={f"terms/{name}": shape.reals(*given) for name, *given in _entries("terms", terms)},
        traces={name: shape.trace(*given) for name, *given in _entries("traces", traces)},
        finals={name: shape.trace(*given) for name, *given in _entries("finals", finals)},
        attributes={name: shape.attribute(*given) for name, *given in _entries("attributes", attributes)},
    )
    if "reward" in rollout.series:
        raise MetranaValidationError("series cannot use the name 'reward', under which rewards are stored")
    if shared := sorted(rollout.traces.keys() & rollout.terms.keys()):
        raise MetranaValidationError(f"traces cannot use the name {shared[0]!r}, under which a term is stored")
    rollout.series = {"reward": shape.reals("rewards", rewards), **rollout.series}
    for arrays in filter(None, ({**rollout.terms, **rollout.traces}, rollout.finals)):
        checked_layout(arrays, own_labels, terminated.shape)
    return rollout


def as_numbers(argument: str, value: Any) -> np.ndarray:
    """An array in the value's own type. Floats that NumPy lacks, such as bfloat16, become float32, which is exact."""
    try:
        array = _on_host(value)
        if (array.dtype.kind not in "biufc" and np.can_cast(array.dtype, np.float32)) or array.dtype.str == "<f1":
            array = array.astype(np.float32)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MetranaValidationError(f"{argument} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise refuse(argument, "a rectangular array of numbers", value)
    return array


def _on_host(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor: on any device, or with a gradient
        value = value.detach().cpu()
        in_numpy = not value.is_floating_point() or str(value.dtype) in ("torch.float16", "torch.float64")
        return np.asarray((value if in_numpy else value.float()).numpy())
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return np.array([_on_host(item) for item in value])
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked entries; use valid for padding")
    return np.asarray(value)


def _entries(argument: str, given: Any) -> list[tuple[str, str, Any]]:
    """Each entry's name, how a message calls it, and its value. The names in nested mappings are joined by "/"."""
    if given is not None and not isinstance(given, Mapping):
        raise refuse(argument, "a mapping of names to arrays", given)

    def walk(mapping: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
        if len(path) > MAX_ATTRIBUTE_NESTING:
            raise MetranaValidationError(f"{argument} is nested more than {MAX_ATTRIBUTE_NESTING} deep")
        for key, value in mapping.items():
            own = (*path, check_name(f"a name in {argument}", key))
            if isinstance(value, Mapping):
                yield from walk(value, own)
            else:
                name = check_name(f"a name in {argument}", "/".join(own))
                yield name, f"{argument}[{name!r}]", value

    entries = list(walk({} if given is None else given, ()))
    if len({name for name, _, _ in entries}) < len(entries):
        raise MetranaValidationError(f"{argument} has the same name twice, once in a nested mapping")
    return entries


@lru_cache(maxsize=16)
def _numbered_ids(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}-{slot}" for slot in range(count))


@lru_cache(maxsize=16)
def _checked_ids(ids: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(check_environments(ids))


class _Shape:
    """The shape of `rewards`, which the other arrays must have too."""

    def __init__(self, shape: tuple[int, ...], time_axis: Any) -> None:
        if time_axis is not None and not (
            (type(time_axis) is int or isinstance(time_axis, np.integer)) and time_axis in (0, 1)
        ):
            raise refuse("time_axis", "0 for [T, N], 1 for [N, T], or None for one step [N]", time_axis)
        if len(shape) != (1 if time_axis is None else 2):
            expected = "[N]" if time_axis is None else ("[T, N]", "[N, T]")[time_axis]
            raise MetranaValidationError(
                f"rewards has shape {list(shape)}, but with time_axis={time_axis} it must be {expected}"
            )
        self._shape, self._time_axis = shape, time_axis
        self._count = shape[1] if time_axis == 0 else shape[0]

    def environments(self, env_id: Any, prefix: str) -> tuple[str, ...]:
        if env_id is None:
            return _numbered_ids(prefix, self._count)
        try:
            ids = _checked_ids((env_id,) if isinstance(env_id, str) else tuple(env_id))
        except TypeError:
            raise refuse("env_id", "a list of strings", env_id) from None
        if len(ids) != self._count:
            raise MetranaValidationError(
                f"env_id has shape [{len(ids)}], but rewards has shape {list(self._shape)}, which with "
                f"time_axis={self._time_axis} is {self._count} environments"
            )
        return ids

    def reals(self, argument: str, value: Any) -> np.ndarray:
        array = as_numbers(argument, value)
        if array.shape != self._shape:
            raise self._misfit(argument, array, "be that of")
        if array.dtype.kind == "c":
            raise MetranaValidationError(f"{argument} must hold real numbers, not complex ones")
        return self._by_time(array)

    def flags(self, argument: str, value: Any) -> np.ndarray:
        array = self.reals(argument, value)
        if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
            raise MetranaValidationError(f"{argument} must hold only True and False, or 1 and 0")
        return array.astype(bool, copy=False)

    def trace(self, argument: str, value: Any) -> np.ndarray:
        array = as_numbers(argument, value)
        if array.shape[: len(self._shape)] != self._shape:
            raise self._misfit(argument, array, "begin with that of")
        return self._by_time(array)

    def attribute(self, argument: str, value: Any) -> np.ndarray:
        """A value for each entry, or in a single row one for each environment."""
        if isinstance(value, list | tuple | str) or value is None:
            array = np.array(value, dtype=object)  # or one text would turn its neighbours' numbers into text
        elif getattr(getattr(value, "dtype", None), "kind", "") in ("U", "O", "T"):
            array = np.asarray(value)
        else:
            array = as_numbers(argument, value)
        if array.shape == self._shape:
            return self._by_time(array)
        if array.shape not in ((), (self._count,)):
            raise self._misfit(argument, array, f"be [{self._count}] or that of")
        return np.broadcast_to(array, (1, self._count))

    def _by_time(self, array: np.ndarray) -> np.ndarray:
        return array[None] if self._time_axis is None else array.swapaxes(0, self._time_axis)

    def _misfit(self, argument: str, array: np.ndarray, rule: str) -> MetranaValidationError:
        return MetranaValidationError(
            f"{argument} has shape {list(array.shape)}, which must {rule} rewards, {list(self._shape)}"
        )
