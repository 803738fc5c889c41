"""An interpreter that batches a jaxpr as `jax.vmap` does, with the mapped axis last throughout.

A primitive in neither `ARRAY_RULES` nor `JAXPR_RULES` uses JAX's own batching rule, and its results
are transposed if that rule moved the mapped axis. A missing rule therefore costs only speed.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core, linear_util
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import batching

from sf3d_jax.core.transforms.array_batching import ARRAY_RULES, Operand
from sf3d_jax.core.transforms.jaxprs import bind_equation, bind_to_list, interpret_jaxpr

BatchedMask = tuple[bool, ...]


class JaxprBatcher:
    """Batches jaxprs over the axis that `axis_data`, JAX's record of one `vmap`, describes."""

    def __init__(self, axis_data: Any) -> None:
        self.axis_data = axis_data
        self._cache: dict[tuple[Jaxpr, BatchedMask, BatchedMask], tuple[Jaxpr, BatchedMask]] = {}

    def batch_jaxpr(
        self, jaxpr: Jaxpr, mapped_inputs: BatchedMask, forced_outputs: BatchedMask = ()
    ) -> tuple[Jaxpr, BatchedMask]:
        """Return `jaxpr` with a last axis added to `mapped_inputs`, and which outputs have one.

        The outputs in `forced_outputs`, a mask over the first outputs, are always mapped.
        """
        key = jaxpr, mapped_inputs, forced_outputs
        if key not in self._cache:
            self._cache[key] = self._trace_batched(*key)
        return self._cache[key]

    def evaluate_jaxpr(self, jaxpr: Jaxpr, operands: Sequence[Operand]) -> list[Operand]:
        """Apply the batched equations of `jaxpr` to `operands` in the current trace."""
        return interpret_jaxpr(
            jaxpr, operands, self._evaluate_equation, lambda constant: Operand(constant, False)
        )

    def apply_default_rule(self, equation: JaxprEqn, operands: Sequence[Operand]) -> list[Operand]:
        """Batch `equation` by JAX's own rule, and move the mapped axis of each result last."""
        axes = [operand.array.ndim - 1 if operand.is_mapped else None for operand in operands]
        function = linear_util.wrap_init(
            lambda *arrays: bind_to_list(equation, arrays),
            debug_info=core.DebugInfo("vmap", equation.primitive.name, None, None),
        )
        function, get_result_axes = batching.batch_subtrace(
            function, core.TraceTag(), self.axis_data, axes
        )
        results = function.call_wrapped(*(operand.array for operand in operands))
        return list(map(move_axis_last, results, get_result_axes(), strict=True))

    def _evaluate_equation(self, equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        name = equation.primitive.name
        if not any(get_mask(operands)):
            results = bind_to_list(equation, [operand.array for operand in operands])
            return [Operand(result, False) for result in results]
        if name in ARRAY_RULES:
            return [Operand(ARRAY_RULES[name](equation, operands, self.axis_data.size), True)]
        return JAXPR_RULES.get(name, JaxprBatcher.apply_default_rule)(self, equation, operands)

    def _trace_batched(
        self, jaxpr: Jaxpr, mapped_inputs: BatchedMask, forced_outputs: BatchedMask
    ) -> tuple[Jaxpr, BatchedMask]:
        mapped_outputs: list[bool] = []

        def evaluate_batched(*arrays: Array) -> list[Array]:
            results = self.evaluate_jaxpr(jaxpr, make_operands(arrays, mapped_inputs))
            mapped_outputs.extend(_merge_masks(get_mask(results), forced_outputs))
            return _broadcast_operands(results, mapped_outputs, self.axis_data.size)

        avals = [
            core.unmapped_aval(self.axis_data.size, aval.ndim, aval) if is_mapped else aval
            for aval, is_mapped in zip(jaxpr.in_avals, mapped_inputs, strict=True)
        ]
        return jax.make_jaxpr(evaluate_batched)(*avals), tuple(mapped_outputs)


def move_axis_last(array: Any, axis: int | None) -> Operand:
    """Return the operand for an `array` that is mapped along `axis`, or unmapped for None."""
    if axis is None:
        return Operand(array, False)
    other_axes = [index for index in range(array.ndim) if index != axis]
    return Operand(lax.transpose(array, (*other_axes, axis)), True)


def make_operands(arrays: Sequence[Any], mask: Sequence[bool]) -> list[Operand]:
    return [Operand(*pair) for pair in zip(arrays, mask, strict=True)]


def get_mask(operands: Sequence[Operand]) -> BatchedMask:
    return tuple(operand.is_mapped for operand in operands)


def batch_call(
    batcher: JaxprBatcher, equation: JaxprEqn, operands: Sequence[Operand]
) -> list[Operand]:
    """Batch a primitive that applies its parameter `jaxpr` or `call_jaxpr` to its operands."""
    name = "jaxpr" if "jaxpr" in equation.params else "call_jaxpr"
    body, mapped_outputs = batcher.batch_jaxpr(equation.params[name], get_mask(operands))
    if body.consts and not equation.params[name].consts:
        # A batching rule has added constants, which `jax.checkpoint` does not accept in its body.
        return batcher.apply_default_rule(equation, operands)
    params: dict[str, Any] = {name: body}
    if "thread_shape" in equation.params:  # of `rewrite_on_gpu`
        params["thread_shape"] = (*equation.params["thread_shape"], batcher.axis_data.size)
    results = bind_equation(equation, *(operand.array for operand in operands), **params)
    return make_operands(results, mapped_outputs)


def batch_scan(
    batcher: JaxprBatcher, equation: JaxprEqn, operands: Sequence[Operand]
) -> list[Operand]:
    constant_count, carry_count, _ = map(len, equation.params["ft_in"].unpack())
    carry_slice = slice(constant_count, constant_count + carry_count)
    mapped_inputs = list(get_mask(operands))
    while True:  # Each iteration but the last marks at least one more carried value as mapped.
        mapped_carry = tuple(mapped_inputs[carry_slice])
        body, mapped_outputs = batcher.batch_jaxpr(
            equation.params["jaxpr"], tuple(mapped_inputs), mapped_carry
        )
        if mapped_outputs[:carry_count] == mapped_carry:
            break
        mapped_inputs[carry_slice] = mapped_outputs[:carry_count]
    arrays = _broadcast_operands(operands, mapped_inputs, batcher.axis_data.size)
    return make_operands(bind_equation(equation, *arrays, jaxpr=body), mapped_outputs)


def batch_cond(
    batcher: JaxprBatcher, equation: JaxprEqn, operands: Sequence[Operand]
) -> list[Operand]:
    branches, mapped_inputs = equation.params["branches"], get_mask(operands[1:])
    if operands[0].is_mapped:
        if "branches_platforms" in equation.params:  # Only one of these branches can be lowered.
            return batcher.apply_default_rule(equation, operands)
        avals = [variable.aval for variable in equation.invars]
        selection_jaxpr = jax.make_jaxpr(lambda *arrays: _select_branch(branches, *arrays))(*avals)
        return batcher.evaluate_jaxpr(selection_jaxpr, operands)
    mapped_outputs: BatchedMask = (False,) * len(equation.outvars)
    batched_branches = [batcher.batch_jaxpr(branch, mapped_inputs) for branch in branches]
    for _, mask in batched_branches:
        mapped_outputs = _merge_masks(mapped_outputs, mask)
    bodies = tuple(
        body
        if mask == mapped_outputs
        else batcher.batch_jaxpr(branch, mapped_inputs, mapped_outputs)[0]
        for branch, (body, mask) in zip(branches, batched_branches, strict=True)
    )
    results = bind_equation(equation, *(operand.array for operand in operands), branches=bodies)
    return make_operands(results, mapped_outputs)


JAXPR_RULES: dict[str, Callable[[JaxprBatcher, JaxprEqn, Sequence[Operand]], list[Operand]]] = {
    **dict.fromkeys(("jit", "remat2", "eval_jaxpr"), batch_call),
    **dict.fromkeys(("trailing_batch_call", "gpu_region", "checkpoint_call"), batch_call),
    "scan": batch_scan,
    "cond": batch_cond,
}


def _select_branch(branches: Sequence[Jaxpr], index: Array, *arrays: Array) -> list[Array]:
    """Evaluate all `branches` and select the results of the one at `index`.

    The others get no gradient, so that a NaN in them cannot reach the cotangents of `arrays`.
    """
    results = []
    for branch_index, branch in enumerate(branches):
        inputs = [
            lax.select(index == branch_index, array, lax.stop_gradient(array))
            if jnp.issubdtype(array.dtype, jnp.inexact)
            else array
            for array in arrays
        ]
        results.append(core.jaxpr_as_fun(branch)(*inputs))
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _merge_masks(mask: BatchedMask, prefix: BatchedMask) -> BatchedMask:
    """Return the elementwise OR of `mask` and `prefix`, which may be shorter."""
    return tuple(any(pair) for pair in zip_longest(mask, prefix))


def _broadcast_operands(
    operands: Sequence[Operand], mask: Sequence[bool], axis_size: int
) -> list[Array]:
    return [
        operand.ensure_mapped_axis(axis_size) if is_mapped else operand.array
        for operand, is_mapped in zip(operands, mask, strict=True)
    ]
