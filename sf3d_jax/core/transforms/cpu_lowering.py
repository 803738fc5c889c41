"""A checkpoint whose backward pass is restructured when it is lowered for a CPU.

The barriers of `materialize_arrays` are placed for the forward pass. A backward pass reuses other
values, namely residuals and cotangents, and has a sum wherever the forward pass has a broadcast.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, create_call_primitive
from jax.interpreters import mlir

from sf3d_jax.core.transforms import gpu_rewriter
from sf3d_jax.core.transforms.barrier_placement import select_stored_values
from sf3d_jax.core.transforms.calls import bind_closure
from sf3d_jax.core.transforms.jaxprs import bind_to_list, interpret_jaxpr

MAX_ROW_COUNT = 16  # of an axis whose sum is unrolled

_checkpoint_primitive = create_call_primitive(gpu_rewriter.CHECKPOINT)
_INLINED_CALLS = gpu_rewriter.INLINED_CALLS | {gpu_rewriter.REGION: "call_jaxpr"}


def checkpoint_with_barriers[Result](
    function: Callable[..., Result], policy: Callable[..., bool] | None = None
) -> Callable[..., Result]:
    """Like `jax.checkpoint`, with barriers from `select_stored_values` in a CPU's backward pass."""
    call_checkpoint = jax.checkpoint(function, policy=policy)
    return lambda *arguments: bind_closure(
        _checkpoint_primitive, partial(call_checkpoint, *arguments)
    )


def _evaluate_checkpoint(*operands: Array, call_jaxpr: Jaxpr) -> list[Array]:
    if any(equation.params.get("differentiated") for equation in call_jaxpr.eqns):
        return _evaluate_with_barriers(call_jaxpr, *operands)
    return _evaluate_jaxpr(call_jaxpr, bind_to_list, *operands)


def _evaluate_with_barriers(jaxpr: Jaxpr, *operands: Array) -> list[Array]:
    inlined_jaxpr = jax.make_jaxpr(partial(_evaluate_jaxpr, jaxpr, _inline_equation))(*operands)
    stored_values = select_stored_values(inlined_jaxpr)

    def apply_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        if equation.primitive.name == "reduce_sum":
            return [_sum_rows(operands[0], equation.params["axes"])]
        results = zip(equation.outvars, bind_to_list(equation, operands), strict=True)
        return [
            lax.optimization_barrier(result) if variable in stored_values else result
            for variable, result in results
        ]

    return _evaluate_jaxpr(inlined_jaxpr, apply_equation, *operands)


def _inline_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    """Inline what XLA inlines before it fuses, and add barriers to other loops and branches."""
    name, params = equation.primitive.name, equation.params
    if name == "remat2" and params["differentiated"]:
        operands = lax.optimization_barrier(operands)  # as JAX's lowering does, to prevent CSE
    if name in _INLINED_CALLS:
        return _evaluate_jaxpr(params[_INLINED_CALLS[name]], _inline_equation, *operands)
    if name == "scan" and params["length"] == 1:
        constants, carry, inputs = map(list, params["ft_in"].update(operands).unpack())
        operands = [*constants, *carry, *(rows[0] for rows in inputs)]
        results = _evaluate_jaxpr(params["jaxpr"], _inline_equation, *operands)
        return [
            *results[: len(carry)],
            *(jnp.expand_dims(result, 0) for result in results[len(carry) :]),
        ]
    if name == "scan":
        params = params | {"jaxpr": _insert_barriers(params["jaxpr"])}
    if name == "cond":
        params = params | {"branches": tuple(map(_insert_barriers, params["branches"]))}
    return bind_to_list(equation.replace(params=params), operands)


def _insert_barriers(jaxpr: Jaxpr) -> Jaxpr:
    return jax.make_jaxpr(partial(_evaluate_with_barriers, jaxpr))(*jaxpr.in_avals)


def _sum_rows(array: Array, axes: Sequence[int]) -> Array:
    """Sum over `axes`, by adding the rows of each short axis that is not the last.

    For `reduce_sum` XLA calls a library, which takes several times as long and cannot be fused.
    """
    for summed_count, original_axis in enumerate(sorted(axes)):
        axis = original_axis - summed_count
        row_count = array.shape[axis]
        if axis < array.ndim - 1 and isinstance(row_count, int) and 0 < row_count <= MAX_ROW_COUNT:
            # XLA copies a producer's code for each row, which is faster only in a long loop.
            if row_count > 1 and (summed_count or array.ndim == 2):
                array = lax.optimization_barrier(array)
            array = reduce(lax.add, jnp.unstack(array, axis=axis))
        else:
            array = lax.reduce_sum(array, (axis,))
    return array


def _evaluate_jaxpr(
    jaxpr: Jaxpr, apply_equation: Callable[[JaxprEqn, list[Array]], list[Array]], *operands: Array
) -> list[Array]:
    return interpret_jaxpr(jaxpr, operands, apply_equation, lambda constant: constant)


mlir.register_lowering(
    _checkpoint_primitive, mlir.lower_fun(_evaluate_checkpoint), "cpu", cacheable=False
)
