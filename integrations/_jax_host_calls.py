"""Calling Python from a traced JAX program: once each time that the program reaches the call, and in its order.

Neither of JAX's own callbacks does that. `jax.debug.callback` keeps order on one device only, and runs again when
`jax.checkpoint` recomputes. `io_callback` is refused under `jax.checkpoint`, `jax.grad` and `jax.vmap`. So this module
defines a primitive, which becomes an ordered `io_callback` only when the program is compiled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import effects  # the sets in which an effect declares where it may stand have no public name
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from metrana.model.errors import MetranaValidationError

Receiver = Callable[[int, list[list[np.ndarray] | None]], None]

_SHARED_RUN = (
    "This call is under a jax.vmap of size {size}, whose members would all be logged to one run as one. For seeds, "
    "pass a list of runs and map run_index too. For environments, call it outside their vmap."
)
_MAPPED_CONDITION = (
    "This call is in a {construct} whose condition differs between the members of a jax.vmap. JAX then runs it for "
    "every member, whether the condition holds or not, so steps that never happened would be logged. Pass the "
    "condition as when=."
)


def call_on_host(receive: Receiver, run_index: jax.Array, when: jax.Array | None, arrays: Sequence[jax.Array]) -> None:
    """Have the program call `receive(run_index, parts)`.

    `parts` has the arrays as each of that run's devices holds them, or None where `when` is false. There is one part,
    except under `pmap` and `shard_map`.
    """
    operands = [run_index, jax.numpy.asarray(True if when is None else when), *arrays]
    call = partial(_host_call.bind, callback=partial(_deliver, receive), conditional=when is not None)
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        call(*(operand[None] for operand in operands))
        return
    if others := set(mesh.axis_names) - set(mesh.manual_axes):
        raise MetranaValidationError(
            f"JAX cannot call Python from a shard_map that leaves the axes {sorted(others)} automatic. Log outside it."
        )
    axes = _varying_axes(mesh.manual_axes, operands)
    gathered = [jax.lax.all_gather(operand, axes) if axes else operand[None] for operand in operands]
    jax.lax.cond(jax.lax.axis_index(mesh.manual_axes) == 0, lambda: call(*gathered), list)


def _varying_axes(axes: tuple[str, ...], operands: list[jax.Array]) -> tuple[str, ...]:
    """The axes of the mesh along which the operands differ. Along the others, the devices hold copies."""
    if not jax.typeof(jax.lax.axis_index(axes)).mat.varying:  # `pmap` does not track which values vary
        return axes
    return tuple(axis for axis in axes if any(axis in jax.typeof(operand).mat.varying for operand in operands))


def _deliver(receive: Receiver, *operands: jax.Array) -> None:
    run_indices, wanted, *arrays = map(np.asarray, operands)
    for run_index in np.unique(run_indices[wanted]):
        devices = np.flatnonzero(run_indices == run_index)
        receive(int(run_index), [[array[at] for array in arrays] if wanted[at] else None for at in devices])


class _Logging(core.Effect):  # type: ignore[misc, unused-ignore]
    def __str__(self) -> str:
        return "MetranaLogging"


_LOGGING = _Logging()
for _allowed in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_Logging)

_host_call = core.Primitive("metrana_host_call")
_host_call.multiple_results = True
_host_call.def_effectful_abstract_eval(lambda *_, **__: ([], {_LOGGING}))


@_host_call.def_impl
def _call_now(*operands: jax.Array, callback: Callable[..., None], conditional: bool) -> list[jax.Array]:
    jax.effects_barrier()  # a jitted function that was called earlier may not have made its calls yet
    callback(*operands)
    return []


def _lower(context: Any, *operands: Any, callback: Callable[..., None], conditional: bool) -> list[Any]:
    """An ordered `io_callback`, to which this primitive lends the token that keeps its calls in order."""

    def call(*arrays: jax.Array) -> list[jax.Array]:
        io_callback(callback, None, *arrays, ordered=True)
        return []

    (io_effect,) = jax.make_jaxpr(call)().effects
    inner = context.replace(tokens_in=mlir.TokenSet({io_effect: context.tokens_in.get(_LOGGING)}), tokens_out=None)
    mlir.lower_fun(call)(inner, *operands)
    token = mlir.TokenSet({_LOGGING: inner.tokens_out.get(io_effect)})
    context.set_tokens_out(context.tokens_in.update_tokens(token))
    return []


def _differentiate(primals: Any, tangents: Any, **parameters: Any) -> tuple[list[Any], list[Any]]:
    return _host_call.bind(*primals, **parameters), []


def _call_for_each_member(axis: Any, operands: Any, dims: Any, **parameters: Any) -> tuple[list[Any], list[Any]]:
    is_mapped = any(dim is not None for dim in dims)
    if axis.size > 1 and is_mapped and dims[0] is None:
        raise MetranaValidationError(_SHARED_RUN.format(size=axis.size))
    for member in range(axis.size if is_mapped else 1):
        parts = [
            operand if dim is None else jax.lax.index_in_dim(operand, member, dim, keepdims=False)
            for operand, dim in zip(operands, dims, strict=True)
        ]
        _host_call.bind(*parts, **parameters)
    return [], []


mlir.register_lowering(_host_call, _lower, cacheable=False)
ad.primitive_jvps[_host_call] = _differentiate
batching.fancy_primitive_batchers[_host_call] = _call_for_each_member


# Under `vmap`, a loop or a branch with a mapped condition runs for every member, and only JAX's rule for that loop or
# branch can tell. These two rules add a check to JAX's own. Programs that log nothing there pass through unchanged.


def _map_while(rule: Callable[..., Any], axis: Any, operands: Any, dims: Any, **parameters: Any) -> Any:
    def check(*abstract: jax.Array) -> None:
        _, state_dims = rule(axis, abstract, dims, **parameters)
        _, is_read = partial_eval.dce_jaxpr(parameters["cond_jaxpr"].jaxpr, [True])
        condition_dims = *dims[: parameters["cond_nconsts"]], *state_dims
        if any(read and dim is not None for read, dim in zip(is_read, condition_dims, strict=True)):
            raise MetranaValidationError(_MAPPED_CONDITION.format(construct="loop"))

    if _logs_unconditionally(parameters["body_jaxpr"].jaxpr):
        jax.eval_shape(check, *operands)  # outside `jit`, the rule itself would run the loop
    return rule(axis, operands, dims, **parameters)


def _map_cond(rule: Callable[..., Any], axis: Any, operands: Any, dims: Any, **parameters: Any) -> Any:
    if dims[0] is not None and any(_logs_unconditionally(branch.jaxpr) for branch in parameters["branches"]):
        raise MetranaValidationError(_MAPPED_CONDITION.format(construct="lax.cond or lax.switch"))
    return rule(axis, operands, dims, **parameters)


def _logs_unconditionally(jaxpr: core.Jaxpr) -> bool:
    return _LOGGING in jaxpr.effects and (
        any(equation.primitive is _host_call and not equation.params["conditional"] for equation in jaxpr.eqns)
        or any(map(_logs_unconditionally, core.subjaxprs(jaxpr)))
    )


for _primitive, _checked in ((core.primitives.while_p, _map_while), (core.primitives.cond_p, _map_cond)):
    batching.fancy_primitive_batchers[_primitive] = partial(_checked, batching.fancy_primitive_batchers[_primitive])
