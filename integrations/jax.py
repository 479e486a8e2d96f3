"""Logging from inside `jax.jit`, `lax.scan`, `jax.vmap` and `jax.pmap`."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.keep import Keep, as_keep
from metrana.recording import Guard
from metrana.recording.options import checked_run
from metrana.write.control import control_of

with needs_extra("jax"):
    import jax

from ._jax_host_calls import call_on_host
from ._jax_images import add_images, without_images
from ._rollout_logging import as_rollout, store_rollout

__all__ = ["log", "log_rollout"]

Arguments = dict[str, Any]
Parts = list[Arguments | None]  # a call's arguments on each device of one run; None where `when` is false

_GUARDS: "weakref.WeakKeyDictionary[Run, Guard]" = weakref.WeakKeyDictionary()


def log_rollout(
    run: Run | Sequence[Run],
    rewards: ArrayLike,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
    *,
    rl_step: ArrayLike,
    time_axis: int | None,
    done: ArrayLike | None = None,
    run_index: ArrayLike | None = None,
    when: ArrayLike | None = None,
    keep: Keep | str | None = None,
    strict: bool = False,
    **options: Any,
) -> None:
    """`Run.log_rollout` for traced arrays. The calls reach the run in the order of the program.

    Arrays that do not fit each other are refused while the function is traced, before it trains.

    Args:
        run: What `metrana.init` returned, or a list with a run for each seed.
        rewards: `[T, N]` or `[N, T]`, for T steps of N environments.
        terminated: Shaped like `rewards`: True at the last step of an episode that reached its end.
        truncated: Likewise, for an episode that was cut short.
        rl_step: The training iteration, such as the counter of the outer `lax.scan`.
        time_axis: 0 or 1. None says that the arrays are one step, `[N]`.
        done: In place of `terminated`, for a flag that is also true at a time limit, as Brax's is.
        run_index: Which run of the list is meant. Under `jax.vmap`, map it together with the seeds.
        when: One boolean: where it is false, nothing is logged. Under `jax.vmap`, a call in a `while_loop` or a `cond`
            whose condition is mapped needs that condition here.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        strict: Raise on a fault during training instead of warning once.
        **options: Those of `Run.log_rollout`, such as `terms` and `attributes`. A trace or a summarised
            value may be any pytree.

    Examples:
        >>> import jax
        >>> def iteration(_, rl_step):
        ...     rewards = jax.numpy.ones((5, 2))
        ...     return log_rollout(run, rewards, rewards.cumsum(0) == 5, rl_step=rl_step, time_axis=0), None
        >>> with metrana.init("ppo-1") as run:
        ...     _ = jax.lax.scan(iteration, None, jax.numpy.arange(3))
        >>> QueryClient().fetch_episode("ppo-1", "env-1", 2).results["episode_reward"]
        5.0
    """
    keep = None if keep is None else as_keep(keep)
    options |= {name: _as_mappings(options[name]) for name in ("traces", "finals", "summaries") if name in options}
    arguments = dict(rewards=rewards, terminated=terminated, truncated=truncated, done=done, rl_step=rl_step, **options)
    size = len(as_rollout(time_axis=time_axis, **jax.tree.map(_stand_in, arguments)).env_ids)
    arguments, images = without_images(arguments, leading_axes=np.ndim(rewards))

    def store(run: Run, parts: Parts) -> None:
        for device, part in enumerate(parts):
            if part is None:
                continue
            image_steps = part.pop("image_steps", {})
            if len(parts) > 1:
                part["env_id"] = _ids_on_device(as_rollout(time_axis=time_axis, **part).env_ids, device, size, options)
            rollout = as_rollout(time_axis=time_axis, **part)
            add_images(rollout, images, image_steps, time_axis)
            store_rollout(run, rollout, keep)

    _log_from_program(store, "a rollout", run, run_index, when, arguments, strict)


def log(
    run: Run | Sequence[Run],
    values: Mapping[str, ArrayLike],
    *,
    step: ArrayLike,
    run_index: ArrayLike | None = None,
    when: ArrayLike | None = None,
    strict: bool = False,
) -> None:
    """`Run.log` for traced numbers, such as losses.

    Args:
        run, run_index, when, strict: As for `log_rollout`.
        values: Names to single numbers. If several devices each have one for the same run, their mean is stored.
        step: Their step, which is usually the RL step.

    Examples:
        >>> import jax
        >>> with metrana.init("ppo-1") as run:
        ...     jax.jit(lambda error: log(run, {"loss": error**2}, step=0))(3.0)
        >>> QueryClient().fetch_float_series("ppo-1", "loss").values.tolist()
        [[9.0]]
    """
    if not isinstance(values, Mapping) or any(np.ndim(leaf) for leaf in jax.tree.leaves([dict(values), step])):
        raise MetranaValidationError("values must map names to single numbers, and step must be one number too.")

    def store(run: Run, parts: Parts) -> None:
        given = [part for part in parts if part is not None]
        run.log(jax.tree.map(_mean, *(part["values"] for part in given)), step=given[0]["step"])

    _log_from_program(store, "the values", run, run_index, when, {"values": dict(values), "step": step}, strict)


def _as_mappings(tree: object) -> object:
    """Any pytree, such as a tuple or a dataclass of observations, as nested dicts."""
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if tree is None or isinstance(tree, list) or (children and children[0][1] is tree):
        return tree
    return {
        jax.tree_util.keystr(path, simple=True): _as_mappings(child) for path, child in children if child is not None
    }


def _mean(first: Any, *others: Any) -> Any:
    return np.mean([first, *others], dtype=float) if any(other != first for other in others) else first


def _stand_in(leaf: object) -> object:
    """Zeros of a traced array's shape and type, which take no memory."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if isinstance(leaf, jax.Array) else leaf


def _ids_on_device(ids: Sequence[str], device: int, size: int, options: Arguments) -> list[str]:
    """Every device runs the same call on environments of its own, so the call's ids must be made distinct."""
    if options.get("env_id") is not None:
        return [f"{name}-device{device}" for name in ids]
    return [f"{name.partition('-')[0]}-{device * size + slot}" for slot, name in enumerate(ids)]


def _log_from_program(
    store: Callable[[Run, Parts], None],
    subject: str,
    given: Run | Sequence[Run],
    run_index: ArrayLike | None,
    when: ArrayLike | None,
    arguments: Arguments,
    strict: bool,
) -> None:
    runs = [checked_run(run) for run in (given if isinstance(given, list | tuple) else [given])]
    if run_index is None and len(runs) != 1:
        raise MetranaValidationError(f"There are {len(runs)} runs, so run_index must say which one is meant.")
    traced_index = _scalar("run_index", 0 if run_index is None else run_index, "iu", "integer")
    condition = None if when is None else _scalar("when", when, "b", "boolean")
    if all(run.disabled for run in runs):
        return
    leaves, structure = jax.tree.flatten(arguments)
    traced = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    constants = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]  # a kept tracer would be a leak

    def with_values(arrays: list[np.ndarray]) -> Arguments:
        values = dict(zip(traced, arrays, strict=True))
        return dict(jax.tree.unflatten(structure, [values.get(at, leaf) for at, leaf in enumerate(constants)]))

    def receive(index: int, parts: list[list[np.ndarray] | None]) -> None:
        known = 0 <= index < len(runs)
        run = runs[index if known else 0]
        with (Guard(strict) if strict else _GUARDS.setdefault(run, Guard())).watch(subject):
            if not known:
                raise MetranaValidationError(f"run_index is {index}, but must be from 0 to {len(runs) - 1}.")
            if not run.disabled:
                store(run, [None if arrays is None else with_values(arrays) for arrays in parts])

    for run in runs:
        control_of(run).before_close(_wait_for_callbacks)
    call_on_host(receive, traced_index, condition, [jax.lax.stop_gradient(leaves[at]) for at in traced])


def _scalar(name: str, value: ArrayLike, kinds: str, wanted: str) -> jax.Array:
    array = jax.numpy.asarray(value)
    if array.shape or array.dtype.kind not in kinds:
        raise MetranaValidationError(f"{name} must be one {wanted}, not {array.dtype} of shape {list(array.shape)}.")
    return array


def _wait_for_callbacks() -> None:
    """A jitted function can return before it has run. Whoever presses Ctrl-C does not want to wait for it."""
    if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
        jax.effects_barrier()
