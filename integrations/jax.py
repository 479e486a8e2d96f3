"""Logging from inside `jax.jit`, `lax.scan` and `jax.vmap`."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.keep import Keep, as_keep
from metrana.recording import Guard
from metrana.write.control import control_of

with needs_extra("jax"):
    import jax

from ._rollout_logging import as_rollout, check_run, store_rollout

__all__ = ["log", "log_rollout"]

_GUARDS: "weakref.WeakKeyDictionary[Run, Guard]" = weakref.WeakKeyDictionary()


def log_rollout(
    run: Run | Sequence[Run],
    rewards: Any,
    terminated: Any,
    truncated: Any = None,
    *,
    rl_step: Any,
    time_axis: int | None,
    run_index: Any = None,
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
        run_index: Which run of the list is meant. Under `jax.vmap`, map it together with the seeds.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        strict: Raise on a fault during training instead of warning once.
        **options: Those of `Run.log_rollout`, such as `terms`, `traces` and `attributes`.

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
    arguments = dict(rewards=rewards, terminated=terminated, truncated=truncated, rl_step=rl_step, **options)
    as_rollout(time_axis=time_axis, **jax.tree.map(_stand_in, arguments))

    def store(run: Run, arguments: dict[str, Any]) -> None:
        store_rollout(run, as_rollout(time_axis=time_axis, **arguments), keep)

    _call_on_host(store, "a rollout", run, run_index, arguments, strict)


def log(
    run: Run | Sequence[Run], values: Mapping[str, Any], *, step: Any, run_index: Any = None, strict: bool = False
) -> None:
    """`Run.log` for traced numbers, such as losses.

    Args:
        run, run_index, strict: As for `log_rollout`.
        values: Names to single numbers.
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

    def store(run: Run, arguments: dict[str, Any]) -> None:
        run.log(arguments["values"], step=arguments["step"])

    _call_on_host(store, "the values", run, run_index, {"values": dict(values), "step": step}, strict)


def _stand_in(leaf: Any) -> Any:
    """Zeros of a traced array's shape and type, which take no memory."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if isinstance(leaf, jax.Array) else leaf


def _call_on_host(
    store: Callable[[Run, Any], None], subject: str, given: Any, run_index: Any, arguments: Any, strict: bool
) -> None:
    runs = [check_run(run) for run in (given if isinstance(given, list | tuple) else [given])]
    if run_index is None and len(runs) != 1:
        raise MetranaValidationError(f"There are {len(runs)} runs, so run_index must say which one is meant.")
    index = jax.numpy.asarray(0 if run_index is None else run_index)
    if index.shape or index.dtype.kind not in "iu":
        raise MetranaValidationError(f"run_index must be one integer, not {index.dtype} of shape {list(index.shape)}.")
    if all(run.disabled for run in runs):
        return
    leaves, structure = jax.tree.flatten(arguments)
    traced = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    constants = [None if at in traced else leaf for at, leaf in enumerate(leaves)]  # a kept tracer would be a leak

    def call(index: Any, arrays: dict[int, Any]) -> None:
        known = 0 <= int(index) < len(runs)
        run = runs[int(index) if known else 0]
        with (Guard(strict) if strict else _GUARDS.setdefault(run, Guard())).watch(subject):
            if not known:
                raise MetranaValidationError(f"run_index is {int(index)}, but must be from 0 to {len(runs) - 1}.")
            if not run.disabled:
                own = (np.asarray(arrays[at])[()] if at in arrays else leaf for at, leaf in enumerate(constants))
                store(run, jax.tree.unflatten(structure, own))

    for run in runs:
        control_of(run).before_close(_wait_for_callbacks)
    jax.debug.callback(call, *_one_run_each(index, jax.lax.stop_gradient(traced)), ordered=True)


def _wait_for_callbacks() -> None:
    """A jitted function can return before it has run. Whoever presses Ctrl-C does not want to wait for it."""
    if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
        jax.effects_barrier()


@jax.custom_batching.custom_vmap
def _one_run_each(index: Any, arrays: Any) -> Any:
    """Changes nothing. Its rule for `vmap` is the one place that learns of a `vmap` around a `jit` or a `scan`."""
    return index, arrays


@_one_run_each.def_vmap
def _refuse_shared_run(size: int, mapped: Any, index: Any, arrays: Any) -> Any:
    if size > 1 and not mapped[0]:
        raise MetranaValidationError(
            f"This call is under a jax.vmap of size {size}, whose members would all be logged to one run as one. "
            "For seeds, pass a list of runs and map run_index too. For environments, call it outside their vmap."
        )
    return _one_run_each(index, arrays), tuple(mapped)
