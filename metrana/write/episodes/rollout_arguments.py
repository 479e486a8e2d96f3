"""Checks of `log_rollout`'s arguments. They come out as NumPy arrays with time as the first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from metrana.model.aggregates import Reduced
from metrana.model.device_aggregates import is_on_device
from metrana.model.errors import MetranaValidationError
from metrana.model.series import EVALUATION_LABEL
from metrana.model.summaries import Bounds, as_bounds, is_action, is_summarised
from metrana.model.tracker import NEXT_STEP, SAME_STEP, autoreset_mode
from metrana.write.calls.arrays import check_size
from metrana.write.calls.flattening import check_expanded_size
from metrana.write.calls.validation import (
    CheckedLabels,
    as_numbers,
    as_position,
    check_environment_ids,
    check_labels,
    check_name,
    mapping_leaves,
    refuse,
    warn_caller,
)
from metrana.write.traces.blocks import checked_layout

Arrays = dict[str, np.ndarray]

_LEAST_ENDS_WITH_BOTH_FLAGS = 4  # fewer may be real ends that fell on the last step of a time limit


@dataclass
class Rollout:
    """One call's arguments. The arrays are `[T, N, ...]`, and may share the caller's memory."""

    env_ids: tuple[str, ...]
    rl_step: int
    autoreset: str
    after_reset: bool
    evaluation: bool
    labels: CheckedLabels  # without that of evaluation
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None
    series: Arrays  # with the reward
    terms: Arrays  # named in full
    traces: Arrays
    finals: Arrays
    attributes: Arrays
    has_terms: bool  # even if none is named in this call
    has_truncated: bool  # given beside `terminated`
    step_every: int
    reductions: Mapping[str, str]
    results: Arrays
    summarised: Arrays  # observations and actions; those on a GPU stay tensors
    bounds: Mapping[str, Bounds]
    reduced: Sequence[Reduced] = ()  # observations that an adapter has reduced on their device

    def without_traces(self) -> "Rollout":
        """With all that its episodes' results and summaries are made from."""
        return replace(self, traces={}, finals={})

    def copy(self) -> "Rollout":
        copies: dict[int, Any] = {}  # a trace is among the summarised too

        def copied(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: copied(array) for name, array in value.items()}
            if id(value) not in copies and hasattr(value, "shape"):
                copies[id(value)] = value.copy() if isinstance(value, np.ndarray) else value.clone()
            return copies.get(id(value), value)

        return replace(self, **{name: copied(value) for name, value in vars(self).items()})


def checked_rollout(
    rewards: object,
    terminated: object,
    truncated: object,
    *,
    rl_step: object,
    time_axis: int | None,
    env_id: object,
    autoreset: object,
    valid: object,
    series: object,
    terms: object,
    traces: object,
    finals: object,
    attributes: object,
    evaluation: object,
    labels: object,
    after_reset: object,
    done: object = None,
    results: object = None,
    action_bounds: object = None,
    summaries: object = None,
    summarises_traces: bool = True,
    step_every: int = 1,
    reductions: Mapping[str, str] | None = None,
) -> Rollout:
    """Takes the arguments of `Run.log_rollout`, and some for adapters, which have checked them.

    Args:
        summarises_traces: Whether traces named as observations and actions are summarised.
        step_every: Store the steps and traces of the episodes where `(episode + column) % step_every == 0`.
        reductions: For some of `series`, how to reduce an episode's values to a result of the same name.
    """
    reward_array = as_numbers("rewards", rewards)
    shape = _Shape(reward_array.shape, time_axis)
    agent_labels = dict(check_labels(labels, evaluation))
    is_evaluation = agent_labels.pop(EVALUATION_LABEL, None) is not None
    ends, cut_short = _end_flags(shape, terminated, truncated, done)
    rollout = Rollout(
        env_ids=shape.environments(env_id, "eval" if is_evaluation else "env"),
        rl_step=as_position("rl_step", rl_step),
        # A loop that resets by hand leaves no row for the reset.
        autoreset=NEXT_STEP if autoreset_mode(autoreset) == NEXT_STEP else SAME_STEP,
        after_reset=bool(after_reset),
        evaluation=is_evaluation,
        labels=tuple(agent_labels.items()),
        terminated=ends,
        truncated=cut_short,
        valid=None if valid is None else shape.flags("valid", valid),
        series={name: shape.reals(at, one) for name, at, one in _entries("series", series)},
        terms={f"terms/{name}": shape.reals(at, one) for name, at, one in _entries("terms", terms)},
        traces={name: shape.trace(at, one) for name, at, one in _entries("traces", traces)},
        finals={name: shape.trace(at, one) for name, at, one in _entries("finals", finals)},
        attributes={name: shape.attribute(at, one) for name, at, one in _entries("attributes", attributes)},
        has_terms=terms is not None,
        has_truncated=truncated is not None and done is None,
        step_every=step_every,
        reductions=reductions or {},
        results={name: shape.reals(at, one) for name, at, one in _entries("results", results)},
        summarised={name: shape.summarised(at, one) for name, at, one in _entries("summaries", summaries)},
        bounds={},
    )
    if others := [name for name in rollout.summarised if not is_summarised(name)]:
        raise MetranaValidationError(f"summaries takes 'observation', 'action' and their parts, not {others[0]!r}")
    for name, array in rollout.traces.items() if summarises_traces else ():
        if is_summarised(name) and array.dtype.kind != "c":
            rollout.summarised.setdefault(name, array)
    if action_bounds is not None:
        rollout.bounds = _checked_bounds(action_bounds, rollout.summarised)
    taken = {"reward", "episode_reward", "episode_length", "episode_truncated", *rollout.terms, *rollout.reductions}
    if shared := sorted(rollout.results.keys() & taken):
        raise MetranaValidationError(f"results cannot use the name {shared[0]!r}, which log_rollout writes itself")
    check_expanded_size("attributes", [one.tolist() for one in rollout.attributes.values() if one.dtype.kind == "O"])
    if "reward" in rollout.series:
        raise MetranaValidationError("series cannot use the name 'reward', under which rewards are stored")
    if shared := sorted(rollout.traces.keys() & rollout.terms.keys()):
        raise MetranaValidationError(f"traces cannot use the name {shared[0]!r}, under which a term is stored")
    rollout.series = {"reward": shape.reals("rewards", reward_array), **rollout.series}
    for arrays in filter(None, ({**rollout.terms, **rollout.traces}, rollout.finals)):
        checked_layout(arrays, agent_labels, ends.shape)
    return rollout


class EndFlagCheck:
    """Brax's `done` includes its `truncation`. Passed as `terminated`, it makes every time-out a real end."""

    def __init__(self) -> None:
        self._ends_with_both = 0
        self._is_settled = False

    def check(self, rollout: Rollout) -> None:
        if self._is_settled:
            return
        truncated = rollout.truncated if rollout.valid is None else rollout.truncated & rollout.valid
        self._is_settled = bool((truncated & ~rollout.terminated).any())
        self._ends_with_both += int(np.count_nonzero(truncated))
        if not self._is_settled and self._ends_with_both >= _LEAST_ENDS_WITH_BOTH_FLAGS:
            self._is_settled = True
            warn_caller(
                "Every episode that was truncated so far was also terminated, and so counts as terminated. If that "
                "flag includes time limits, as Brax's done does, pass it as done= in place of terminated."
            )


def _entries(argument: str, given: object) -> list[tuple[str, str, object]]:
    """Each entry's name, how a message calls it, and its value. The names in nested mappings are joined by "/"."""
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise refuse(argument, "a mapping of names to arrays", given)
    leaves = mapping_leaves(argument, given).items()
    return [(check_name(f"a name in {argument}", name), f"{argument}[{name!r}]", value) for name, value in leaves]


def _checked_bounds(given: object, traces: Arrays) -> dict[str, Bounds]:
    """From one pair for all actions, or from a mapping with one for each of some traces."""
    actions = {name: tuple(array.shape[2:]) for name, array in traces.items() if is_action(name)}
    bounds = {}
    for name, pair in (given if isinstance(given, Mapping) else dict.fromkeys(actions or ["action"], given)).items():
        if name not in actions:
            raise MetranaValidationError(f"action_bounds is for {name!r}, which is not among the traces or summaries")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise refuse("action_bounds", "a pair (low, high)", pair)
        sides = [as_numbers("action_bounds", side) for side in pair]
        try:
            low, high = (np.broadcast_to(side, actions[name]) for side in sides)
        except ValueError:
            shapes = " and ".join(str(list(side.shape)) for side in sides)
            raise MetranaValidationError(
                f"action_bounds has the shapes {shapes}, but one step of {name!r} has {list(actions[name])}"
            ) from None
        if "c" in (low.dtype.kind, high.dtype.kind) or not (low <= high).all():
            raise MetranaValidationError("action_bounds must be real numbers (low, high), with no low above its high")
        bounds[name] = as_bounds(low, high)
    return bounds


def _end_flags(shape: "_Shape", terminated: object, truncated: object, done: object) -> tuple[np.ndarray, np.ndarray]:
    if (terminated is None) == (done is None):
        raise MetranaValidationError(
            "pass either terminated, which is true only at a real end, or done, which is also true at a time limit"
        )
    ends = shape.flags("terminated", terminated) if done is None else shape.flags("done", done)
    if truncated is None:
        return ends, np.zeros_like(ends)
    cut_short = shape.flags("truncated", truncated)
    return (ends, cut_short) if done is None else (ends & ~cut_short, cut_short)


@lru_cache(maxsize=16)
def _numbered_ids(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}-{slot}" for slot in range(count))


@lru_cache(maxsize=16)
def _checked_names(env_ids: tuple[str, ...]) -> tuple[str, ...]:
    """A trainer passes the same thousands of ids in every call."""
    return check_environment_ids(env_ids)[0]


class _Shape:
    """The shape of `rewards`, which the other arrays must have too."""

    def __init__(self, shape: tuple[int, ...], time_axis: int | None) -> None:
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

    def environments(self, env_id: object, prefix: str) -> tuple[str, ...]:
        if env_id is None:
            return _numbered_ids(prefix, self._count)
        is_text = isinstance(env_id, list | tuple) and len(env_id) == self._count and set(map(type, env_id)) == {str}
        ids = _checked_names(tuple(env_id)) if is_text else check_environment_ids(env_id)[0]  # type: ignore[arg-type]
        if len(ids) != self._count:
            raise MetranaValidationError(
                f"env_id has shape [{len(ids)}], but rewards has shape {list(self._shape)}, which with "
                f"time_axis={self._time_axis} is {self._count} environments"
            )
        return ids

    def reals(self, argument: str, value: object) -> np.ndarray:
        array = as_numbers(argument, value)
        if array.shape != self._shape:
            raise self._misfit(argument, array, "be that of")
        if array.dtype.kind == "c":
            raise MetranaValidationError(f"{argument} must hold real numbers, not complex ones")
        return self._by_time(array)

    def flags(self, argument: str, value: object) -> np.ndarray:
        array = self.reals(argument, value)
        if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
            raise MetranaValidationError(f"{argument} must hold only True and False, or 1 and 0")
        return array.astype(bool, copy=False)

    def trace(self, argument: str, value: object) -> np.ndarray:
        array = as_numbers(argument, value)
        if array.shape[: len(self._shape)] != self._shape:
            raise self._misfit(argument, array, "begin with that of")
        return self._by_time(array)

    def summarised(self, argument: str, value: Any) -> np.ndarray:
        if is_on_device(value) and not value.is_complex():
            array = value.detach()
            if tuple(array.shape[: len(self._shape)]) != self._shape:
                raise self._misfit(argument, array, "begin with that of")
            return self._by_time(array)
        if (array := self.trace(argument, value)).dtype.kind == "c":
            raise MetranaValidationError(f"{argument} must hold real numbers, not complex ones")
        return array

    def attribute(self, argument: str, value: object) -> np.ndarray:
        """A value for each entry, or in a single row one for each environment."""
        if isinstance(value, list | tuple | str) or value is None:
            check_size(argument, value)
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
